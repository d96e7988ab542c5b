"""A run goes from the causal phase to masking once, whatever stops it and however it is split."""

import pytest

from pretrain import UsageError
from pretrain.checkpoint import exports
from pretrain.train import train
from tests.case_runner import run_case
from tests.jobs import assert_same_run, column, rows, run_cases, tiny

FLAGS = {"arch": "modernbert", "causal_fraction": 0.5, "duplicate_token_weight": 0.4, "num_iterations": 8}
FLAGS |= {"log_every": 1, "dropout": 0, "batch_size": 4, "lr": 1e-3}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(**tiny(tmp_path_factory.mktemp("whole"), **FLAGS))


def test_the_first_share_of_the_steps_is_causal(tmp_path, log):
    """At rate 0 the weights stay, so a step's loss tells its objective."""
    losses = {
        share: column(train(**tiny(tmp_path, f"{share}", **FLAGS | {"causal_fraction": share, "lr": 0})), "loss")
        for share in (0, 0.5, 0.9)
    }
    assert losses[0.5] == losses[0.9][:4] + losses[0][4:]
    assert all(masked != causal for masked, causal in zip(losses[0], losses[0.9], strict=True))
    assert sum("step 4: the causal phase ends" in line for line in log) == 1


def test_duplicate_detection_changes_the_gradient_and_not_the_logged_loss(whole, tmp_path):
    plain = train(**tiny(tmp_path, **FLAGS | {"duplicate_token_weight": 0}))
    assert column(plain, "loss")[0] == column(whole, "loss")[0]
    assert column(plain, "grad_norm")[0] != pytest.approx(column(whole, "grad_norm")[0], rel=1e-3)
    cards = [(run / "model" / "README.md").read_text() for run in (plain, whole)]
    assert ["duplicate_token_weight" in card for card in cards] == [False, True]


@pytest.mark.parametrize("step", [3, 4, 5])
def test_it_resumes_exactly_around_the_change_of_phase(step, whole, tmp_path):
    assert run_case(tiny(tmp_path, **FLAGS, stop_at=step))[0] == 143
    assert_same_run(train(load_checkpoint_dir=tmp_path / "run"), whole)


def test_a_run_that_is_made_longer_does_not_turn_causal_again(tmp_path):
    runs = [train(**tiny(tmp_path, f"{x}", **FLAGS | {"causal_fraction": x, "lr": 0})) for x in (0.5, 0)]
    extended, masked = (column(train(load_checkpoint_dir=run, num_iterations=20), "loss") for run in runs)
    assert extended[4:] == masked[4:] and len(masked) == 20


def test_patience_waits_for_the_masked_phase(tmp_path):
    flags = FLAGS | {"lr": 0, "num_iterations": 20, "eval_every": 1, "patience": 2, "validation_dataset": "sample"}
    assert column(train(**tiny(tmp_path, **flags, max_validation_documents=5)), "step")[-1] == 13


@pytest.mark.full
def test_two_ranks_equal_one_under_every_zero_stage(whole, tmp_path):
    flags = FLAGS | {"batch_size": 1, "gradient_accumulation_steps": 2}
    cases = {x: tiny(tmp_path, x, **flags, ds_config=x) for x in ("zero0", "zero1", "zero2_offload", "zero3")}
    cases["recomputed"] = tiny(tmp_path, "recomputed", **flags, ds_config="zero3", gradient_checkpointing=True)
    assert [code for code, _ in run_cases(tmp_path, cases).values()] == [0] * len(cases)
    for name in cases:
        for key in ("loss", "grad_norm"):
            assert column(tmp_path / name, key) == pytest.approx(column(whole, key), rel=1e-4), name


@pytest.mark.parametrize("name", ["causal_fraction", "duplicate_token_weight"])
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"arch": "roberta"}, "works with --arch modernbert only"),
        ({"arch": "modernbert", "teacher": "m"}, "--teacher can't teach"),
        ({"init_from": "m"}, "is for training from scratch"),
    ],
)
def test_what_it_does_not_suit_is_refused(name, flags, cause, tmp_path):
    with pytest.raises(UsageError, match=f"--{name} .*{cause}"):
        train(checkpoint_dir=tmp_path / "runs", dataset="sample", **flags, **{name: 0.5})
    assert not (tmp_path / "runs").exists()


def test_each_phase_is_validated_on_its_own_objective_and_only_masking_gives_the_best(tmp_path):
    flags = tiny(tmp_path, **FLAGS | {"eval_every": 2, "lr": 1e-2})
    assert run_case(flags | {"stop_at": 4})[0] == 143 and not (tmp_path / "run" / "best").exists()
    run = train(load_checkpoint_dir=tmp_path / "run")
    assert [[row["step"] for row in rows(run, key)] for key in ("val_causal_loss", "val_loss")] == [[2, 4], [6, 8]]
    first, second = column(run, "val_causal_loss")
    assert second < first and second == pytest.approx(column(run, "loss")[4 - 1], abs=0.4)
    assert exports.step_of(run / "best") in (6, 8)
