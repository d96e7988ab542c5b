import math

import pytest
import torch

from pretrain import files
from pretrain.backend.muon import orthogonalised
from pretrain.config.flags import Flags
from pretrain.model.attention.window import window_at
from pretrain.train import train
from pretrain.training.schedule import Schedule, warmup_steps
from tests.case_runner import run_case
from tests.jobs import column, tiny, weights


def rates(**values):
    flags = Flags(lr=1.0, num_iterations=10, **values)
    schedule = Schedule(flags, warmup_steps(flags))
    return [schedule.lr(step, schedule.fraction(step, 0)) for step in range(1, 11)]


def test_each_schedule():
    assert rates() == [1] * 10
    assert rates(warmup=4) == rates(warmup=0.4) == [0.25, 0.5, 0.75] + [1] * 7
    assert rates(lr_schedule="linear", warmup=2) == pytest.approx([0.5, *(x / 8 for x in range(8, -1, -1))])
    cosine = [0.1 + 0.45 * (1 + math.cos(math.pi * x / 10)) for x in range(1, 11)]
    assert rates(lr_schedule="cosine", min_lr=0.1) == pytest.approx(cosine)
    assert rates(lr_schedule="wsd", decay_fraction=0.4) == pytest.approx([1] * 6 + [0.75, 0.5, 0.25, 0])
    assert rates(lr_schedule="linear", warmup=20) == [x / 20 for x in range(1, 11)]


def test_by_the_clock_a_share_of_warm_up_is_a_share_of_the_time():
    flags = Flags(lr=1.0, num_iterations=None, train_minutes=1, lr_schedule="wsd", warmup=0.1)
    schedule = Schedule(flags, warmup_steps(flags))
    assert [schedule.lr(9, schedule.fraction(9, x)) for x in (3, 30, 54, 61)] == pytest.approx([0.5, 1, 0.5, 0])


def test_the_window_widens_geometrically_to_the_stock_one():
    flags = Flags(attention_window=2)
    assert [window_at(flags, x, x / 10, 32) for x in (0, 3, 4, 5, 6, 7, 10)] == [2, 2, 4, 8, 16, None, None]
    assert window_at(Flags(), 0, 0, 32) is None


@pytest.mark.parametrize(
    ("length", "expected"),
    [(500, [2, 16, None, None, None]), (1000, [2, 2, 4, 16, None]), (10**6, [2, 2, 4, 16, None])],
)
def test_widen_within_hastens_long_runs_alone(length, expected):
    flags = Flags(attention_window=2, widen_within=700)
    assert [window_at(flags, step, step / length, 32) for step in (1, 300, 400, 600, 700)] == expected


def test_a_run_by_the_clock_counts_across_resumes_and_ends_decayed(tmp_path, log):
    flags = tiny(tmp_path, num_iterations=None, train_minutes=0.04, auto_resume=True)
    assert run_case(flags | {"stop_at": 3})[0] == 143
    run = train(**flags)
    assert "--train_minutes N" in log[-1]
    hparams, elapsed = files.read_json(run / "hparams.json"), column(run, "elapsed")
    assert (hparams["lr_schedule"], hparams["num_iterations"]) == ("wsd", None)
    assert elapsed == sorted(elapsed) and column(run, "lr")[0] == 1e-3 and column(run, "lr")[-1] == 0
    assert column(run, "tokens")[:4] == column(train(**tiny(tmp_path, "by steps", num_iterations=4)), "tokens")
    train(**flags)
    assert "already finished" in log[-1]


def test_epochs_set_the_number_of_steps(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(f"line {x}" for x in range(20)))
    flags = {"dataset": tmp_path / "text.txt", "num_iterations": None, "validation_fraction": 0}
    assert column(train(**tiny(tmp_path, **flags, epochs=2)), "step")[-1] == 5
    assert column(train(load_checkpoint_dir=tmp_path / "run", epochs=4), "step")[-1] == 10


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_weight_decay_spares_biases_and_norms(optimizer, tmp_path):
    flags = {"num_iterations": 1, "optimizer": optimizer}
    plain, decayed = (weights(train(**tiny(tmp_path, str(x), **flags, weight_decay=x))) for x in (0, 10))
    assert {name for name in plain if plain[name].equal(decayed[name])} == {x for x in plain if plain[x].dim() == 1}


def test_muon_moves_each_matrix_by_its_orthogonalised_gradient(tmp_path):
    start, moved = (
        weights(train(**tiny(tmp_path, str(x), optimizer="muon", num_iterations=1, lr=x))) for x in (0, 0.01)
    )
    name = "roberta.encoder.layer.0.intermediate.dense.weight"
    singular_values = torch.linalg.svdvals(start[name] - moved[name]) / (0.01 * 0.2 * 64**0.5)
    assert singular_values.max() < 1.25 and singular_values[24] > 0.65


def test_orthogonalising_agrees_with_torchs_muon():
    torch.manual_seed(0)
    weight = torch.zeros(24, 40, requires_grad=True)
    weight.grad = torch.randn(24, 40)
    expected = orthogonalised(weight.grad, torch.float32)
    torch.optim.Muon([weight], lr=1, weight_decay=0).step()
    torch.testing.assert_close(-weight.data, expected, atol=0.03, rtol=0)
