"""A run that diverges, or whose results are damaged, is neither lost nor called finished."""

import shutil

import pytest
import torch

from pretrain import RunFailed, UsageError, files
from pretrain.checkpoint import checkpoints, exports
from pretrain.commands.runs import export
from pretrain.experiment.directory import RunDirectory
from pretrain.experiment.overview import describe_runs, format_runs
from pretrain.train import train
from tests.case_runner import run_case
from tests.jobs import assert_same_run, column, run_cases, tiny, weights

LONG = {
    "num_iterations": 18,
    "checkpoint_every": 1,
    "keep_checkpoints": 1,
    "eval_every": 6,
    "max_validation_documents": 5,
}
SHORT = {"num_iterations": 8, "checkpoint_every": 4, "eval_every": 2, "max_validation_documents": 5}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recovery")
    assert run_case(tiny(folder, "stopped", **LONG, stop_at=4))[0] == 143
    train(**tiny(folder, "long", **LONG))
    train(**tiny(folder, "finished", **SHORT))
    return folder


@pytest.fixture
def stopped(originals, tmp_path):
    return shutil.copytree(originals / "stopped", tmp_path / "run")


@pytest.fixture
def finished(originals, tmp_path):
    return shutil.copytree(originals / "finished", tmp_path / "run")


def assert_same_weights(found, expected):
    torch.testing.assert_close(weights(found), weights(expected), atol=0, rtol=0)


@pytest.mark.parametrize("typo", [1e12, 10])
def test_a_lower_rate_goes_back_to_the_last_healthy_checkpoint(typo, stopped, originals, log):
    assert run_case({"load_checkpoint_dir": str(stopped), "lr": typo})[0] == 1
    assert any("diverged at step 5" in line and "goes back to step 4" in line for line in log)
    assert checkpoints.kept_steps(stopped)[0] == 4 and len(checkpoints.kept_steps(stopped)) == 2
    assert_same_run(train(load_checkpoint_dir=stopped, lr=1e-3), originals / "long")
    assert_same_weights(stopped / "best", originals / "long" / "best")
    assert len(list(stopped.glob("diverged.global_step*"))) == 1 and checkpoints.kept_steps(stopped) == [18]
    assert "diverged" not in format_runs(describe_runs(stopped))


@pytest.mark.parametrize("ds_config", ["zero1_offload", pytest.param("zero3", marks=pytest.mark.full)])
def test_two_ranks_go_back_together(ds_config, stopped, originals, tmp_path):
    resume = {"load_checkpoint_dir": str(stopped), "ds_config": ds_config}
    results = run_cases(tmp_path, {"typo": resume | {"lr": 1e12}, "mended": resume | {"lr": 1e-3}})
    assert [code for code, _ in results.values()] == [1, 0]
    assert_same_run(stopped, originals / "long", 1e-4)


def test_a_run_that_ends_on_non_finite_logits_has_failed_and_can_start_again(originals, tmp_path):
    with pytest.raises(RunFailed, match=r"no model was written.*starts again from step 0"):
        train(**tiny(tmp_path, **SHORT, lr=1e12))
    run = tmp_path / "run"
    assert RunDirectory(run).state() == "failed" and not (run / "model").exists() and not (run / "best").exists()
    assert_same_run(train(load_checkpoint_dir=run, lr=1e-3), originals / "finished")


def test_a_finite_divergence_fails_the_run_and_gives_no_model(tmp_path, log):
    with pytest.raises(RunFailed, match="far above that of guessing, so no model was written"):
        train(**tiny(tmp_path, **SHORT, lr=10))
    run = tmp_path / "run"
    assert min(column(run, "val_loss")) > 50 and not (run / "best").exists() and not (run / "model").exists()
    assert not any("best so far" in line for line in log)
    assert sum("has diverged at step" in line for line in log) == 1
    assert "failed, diverged at step" in format_runs(describe_runs(run))
    with pytest.raises(UsageError, match=r"after the run diverged.*give --step 8"):
        export(str(run), output=str(tmp_path / "exported"))
    export(str(run), output=str(tmp_path / "exported"), step=8)
    assert "after the run diverged" in log[-2]


def test_a_chosen_checkpoint_abandons_the_later_steps_and_their_models(finished, originals, tmp_path):
    """At rate 0 nothing improves, so best/ must be the one of step 4 again."""
    export(str(finished), output=str(tmp_path / "step4"), step=4)
    assert exports.step_of(finished / "best") == 8
    train(load_checkpoint_dir=finished / "global_step4", lr=0)
    for name in ("best", "model"):
        assert_same_weights(finished / name, tmp_path / "step4")
        assert_same_weights(finished / f"abandoned.{name}", originals / "finished" / name)
    assert column(finished, "lr") == [1e-3] * 4 + [0] * 4 and (finished / "abandoned.global_step8").is_dir()


def test_a_requeued_job_goes_back_only_once(finished, originals, log):
    for _ in range(2):
        train(load_checkpoint_dir=finished / "global_step4", auto_resume=True)
    assert "already finished" in log[-1] and len(list(finished.glob("abandoned.global_step*"))) == 1
    assert_same_run(finished, originals / "finished")


def test_a_checkpoint_that_is_missing_or_damaged_cannot_be_chosen(finished):
    with pytest.raises(UsageError, match="keeps steps 4, 8"):
        train(load_checkpoint_dir=finished / "global_step6")
    (finished / "global_step4" / "progress.json").write_text("{}")
    with pytest.raises(UsageError, match="is damaged"):
        train(load_checkpoint_dir=finished / "global_step4")
    assert checkpoints.kept_steps(finished) == [4, 8]


@pytest.mark.parametrize("fall", ["damaged", "never saved"])
def test_best_follows_a_fall_back_to_an_older_checkpoint(fall, finished, tmp_path):
    export(str(finished), output=str(tmp_path / "step4"), step=4)
    if fall == "damaged":
        (finished / "global_step8" / "manifest.json").unlink()
    else:
        shutil.rmtree(finished / "global_step8")
    train(load_checkpoint_dir=finished, lr=0)
    assert_same_weights(finished / "best", tmp_path / "step4")


def test_copies_of_old_best_models_go_with_their_checkpoints(finished):
    assert [path.name for path in finished.glob(".best.*")] == [".best.step4"]
    train(load_checkpoint_dir=finished, num_iterations=9, keep_checkpoints=1)
    assert not list(finished.glob(".best.*"))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-100] + bytes(100))


@pytest.mark.parametrize(
    ("name", "harm", "is_released"),
    [
        ("model/model.safetensors", cut_short, False),
        ("model/model.safetensors", cut_short, True),
        ("model/model.safetensors", zero_the_end, False),
        ("model/tokenizer.json", cut_short, True),
        ("model/tokenizer.json", lambda path: path.unlink(), False),
        ("best/model.safetensors", cut_short, False),
    ],
)
def test_a_finished_runs_damaged_model_is_written_again(name, harm, is_released, finished, originals, log):
    if is_released:
        (finished / "model" / ".export.json").unlink()
    harm(finished / name)
    train(load_checkpoint_dir=finished)
    assert files.checksum(finished / name) == files.checksum(originals / "finished" / name)
    assert any(f"/ is damaged: {name.partition('/')[2]}" in line for line in log)
    assert_same_run(finished, originals / "finished")


def test_an_edited_card_is_no_damage(finished, log):
    (finished / "model" / "README.md").write_text("Mine")
    train(load_checkpoint_dir=finished)
    assert "already finished" in log[-1] and (finished / "model" / "README.md").read_text() == "Mine"


def test_progress_lines_give_the_learning_rate_and_the_gradient_norm(finished):
    norm = column(finished, "grad_norm")[-1]
    assert f"lr 0.001, grad norm {norm:.3g}, " in (finished / "train.log").read_text()
