"""A rise in loss that stays near chance loses nothing: the checkpoint from before it is kept, and named."""

import shutil

import pytest

from pretrain.checkpoint import checkpoints
from pretrain.commands.runs import export
from pretrain.train import train
from tests.case_runner import run_case
from tests.jobs import assert_same_run, column, run_cases, tiny

LR, TOO_HIGH = 0.01, 0.1
FLAGS = {"lr": LR, "num_iterations": 32, "checkpoint_every": 4, "keep_checkpoints": 1, "eval_every": 0}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """The corpus is soon learnt, so the loss has far to rise before it is that of guessing."""
    folder = tmp_path_factory.mktemp("lowest")
    (folder / "corpus.txt").write_text("".join(f"one two three four five six seven {x}\n" for x in range(200)))
    flags = FLAGS | {"dataset": str(folder / "corpus.txt")}
    train(**tiny(folder, "steady", **flags))
    assert run_case(tiny(folder, "stopped", **flags, stop_at=20))[0] == 143
    train(load_checkpoint_dir=shutil.copytree(folder / "stopped", folder / "risen"), lr=TOO_HIGH)
    return folder


@pytest.fixture
def risen(originals, tmp_path):
    return shutil.copytree(originals / "risen", tmp_path / "run")


def test_the_checkpoint_from_before_a_rise_is_kept_and_named(risen, originals, tmp_path, log):
    assert checkpoints.kept_steps(originals / "steady") == [32] and checkpoints.kept_steps(risen) == [20, 32]
    assert "far above" not in (originals / "steady" / "train.log").read_text()
    assert checkpoints.read_state(risen / "global_step32").is_healthy
    written = (risen / "train.log").read_text()
    assert written.count("the loss has risen") == 1
    assert "ends far above its best" in written and f"{originals}/risen/global_step20" in written
    export(str(risen), output=str(tmp_path / "exported"))
    assert "--step 20" in log[-2]


def test_a_lower_rate_goes_back_to_it_once(risen, originals, log):
    for _ in range(2):
        train(load_checkpoint_dir=risen, lr=LR)
    assert "Resuming from step 20" in log and "already finished" in log[-1]
    assert_same_run(risen, originals / "steady")
    assert (risen / "abandoned.global_step32").is_dir() and checkpoints.kept_steps(risen) == [32]


def test_without_a_rise_or_a_lower_rate_a_run_goes_on(risen, originals, tmp_path, log):
    train(load_checkpoint_dir=risen, num_iterations=33)
    train(load_checkpoint_dir=shutil.copytree(originals / "steady", tmp_path / "steady"), num_iterations=33, lr=1e-4)
    assert log.count("Resuming from step 32") == 2


def test_a_fork_keeps_its_first_checkpoint_and_a_slower_one_starts_before_the_rise(originals, tmp_path):
    hasty = train(fork_from=originals / "stopped", checkpoint_dir=tmp_path, lr=TOO_HIGH)
    assert checkpoints.kept_steps(hasty) == [20, 32]
    assert column(train(fork_from=hasty, checkpoint_dir=tmp_path, lr=LR), "step")[0] == 21


@pytest.mark.full
@pytest.mark.parametrize("ds_config", ["zero1_offload", "zero3"])
def test_other_ranks_measure_the_same_loss_and_go_back_together(ds_config, risen, originals, tmp_path):
    case = {"load_checkpoint_dir": str(risen), "ds_config": ds_config, "lr": LR}
    assert run_cases(tmp_path, {"mended": case})["mended"][0] == 0
    found, expected = (checkpoints.read_state(x / "global_step32").probe_loss for x in (risen, originals / "steady"))
    assert column(risen, "lr") == [LR] * 32 and found == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("held_out", [0.1, pytest.param(0, marks=pytest.mark.full)])
def test_the_jump_after_the_causal_phase_is_no_rise(held_out, originals, tmp_path, log):
    flags = {"dataset": str(originals / "corpus.txt"), "recipe": "fast", "lr_schedule": "constant", "lr": 0.01}
    flags |= {"causal_fraction": 0.8, "keep_checkpoints": 0, "validation_fraction": held_out, "num_iterations": 24}
    flags |= {"whole_word_masking": True}
    run = train(**tiny(tmp_path, **FLAGS | flags))
    states = checkpoints.kept_states(run)
    assert states[24].probe_loss > states[16].probe_loss + 0.5
    assert not any("risen" in line or "far above" in line for line in log)
    train(load_checkpoint_dir=run, lr=0, num_iterations=25, keep_checkpoints=1)
    assert "Resuming from step 24" in log and min(checkpoints.kept_steps(run)) >= 20
    assert checkpoints.read_state(run / "global_step25").probe_loss == states[24].probe_loss
