"""Any split of the work gives the same run: ranks, micro-steps, ZeRO stages, tensor parallelism."""

import json

import pytest
import torch

from pretrain.commands.runs import export
from pretrain.config.deepspeed_file import shipped_configs
from pretrain.train import train
from tests.case_runner import run_case
from tests.jobs import assert_same_run, column, rows, run_cases, tiny, weights

COMMON = {"num_iterations": 20, "weight_decay": 0.1, "lr_schedule": "linear", "warmup": 3, "lr": 5e-4, "eval_every": 9}
ON_TWO_RANKS = {
    **{name: {"ds_config": name, "batch_size": 4} for name in shipped_configs()},
    **{f"{name}+micro": {"ds_config": name, "batch_size": 2, "global_batch_size": 8} for name in shipped_configs()},
    **{f"{name}+tensor": {"ds_config": name, "tensor_parallel": 2} for name in ("zero0", "zero1", "zero1_offload")},
    "offload as on a GPU": {
        "batch_size": 2,
        "global_batch_size": 8,
        "fault": "tests.faults:deepspeeds_own_gradient_path",
    },
    "zero3+recompute": {"ds_config": "zero3", "batch_size": 4, "gradient_checkpointing": True},
}
# MOVES trains under the other stages as well.
QUICK = ["zero1_offload", "zero3_offload", "zero1+tensor"]
# Each starts as the first, stops, and goes on as the second.
MOVES = {
    "zero1_offload>zero3": ({"batch_size": 4}, {"ds_config": "zero3"}),
    "zero3>zero0": ({"batch_size": 4, "ds_config": "zero3"}, {"ds_config": "zero0"}),
    "tensor>zero2": ({"tensor_parallel": 2, "ds_config": "zero1"}, {"tensor_parallel": 1, "ds_config": "zero2"}),
    "zero0>tensor": ({"batch_size": 4, "ds_config": "zero0"}, {"tensor_parallel": 2}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("splits")


@pytest.fixture(scope="module")
def reference(folder):
    return train(**tiny(folder, "reference", **COMMON))


def resume(folder, name, **flags):
    return {"load_checkpoint_dir": str(folder / name), **flags}


def launch(folder, names):
    cases = {}
    for name in names:
        flags = COMMON | ON_TWO_RANKS[name]
        cases[name] = tiny(folder, name, **flags)
        cases[f"{name} stop"] = tiny(folder, f"{name}.resumed", **flags, stop_at=8)
        cases[f"{name} resume"] = resume(folder, f"{name}.resumed", **{x: flags[x] for x in flags.keys() & {"fault"}})
    return cases


@pytest.fixture(scope="module")
def quick(folder):
    cases = launch(folder, QUICK)
    for name, (first, second) in MOVES.items():
        cases[f"{name} stop"] = tiny(folder, name, **COMMON, **first, stop_at=8)
        cases[f"{name} resume"] = resume(folder, name, **second)
    assert run_case(tiny(folder, "1to2", **COMMON, stop_at=8))[0] == 143
    cases["1to2"] = tiny(folder, "1to2", **COMMON, batch_size=8, auto_resume=True)
    cases["2to1"] = tiny(folder, "2to1", **COMMON, batch_size=4, stop_at=8)
    return run_cases(folder, cases)


@pytest.fixture(scope="module")
def rest(folder):
    return run_cases(folder, launch(folder, [name for name in ON_TWO_RANKS if name not in QUICK]))


@pytest.mark.parametrize("name", [pytest.param(x, marks=[] if x in QUICK else pytest.mark.full) for x in ON_TWO_RANKS])
def test_two_ranks_give_the_one_rank_run_and_resume_exactly(name, folder, reference, request):
    results = request.getfixturevalue("quick" if name in QUICK else "rest")
    assert [results[name + part][0] for part in ("", " stop", " resume")] == [0, 143, 0]
    assert_same_run(folder / name, reference, 1e-4)
    assert_same_run(folder / f"{name}.resumed", folder / name)
    export(str(folder / name), output=str(folder / f"{name}.export"))
    torch.testing.assert_close(weights(folder / f"{name}.export"), weights(folder / name), atol=0, rtol=0)


@pytest.mark.parametrize("name", MOVES)
def test_a_run_resumes_under_another_stage(name, folder, reference, quick):
    assert (quick[f"{name} stop"][0], quick[f"{name} resume"][0]) == (143, 0)
    assert_same_run(folder / name, reference, 1e-4)


def test_one_rank_to_two_with_the_original_command(folder, reference, quick):
    assert quick["1to2"][0] == 0
    assert_same_run(folder / "1to2", reference, 1e-4)
    assert json.loads((folder / "1to2" / "hparams.json").read_text())["batch_size"] == 8
    assert json.loads((folder / "1to2" / "ds_config.json").read_text())["train_micro_batch_size_per_gpu"] == 4


def test_two_ranks_to_one(folder, reference, quick):
    assert quick["2to1"][0] == 143
    assert_same_run(train(load_checkpoint_dir=folder / "2to1"), reference, 1e-4)


def test_accumulation_gives_the_same_run(folder, reference):
    run = train(**tiny(folder, "accumulated", **COMMON, batch_size=4, gradient_accumulation_steps=2))
    assert_same_run(run, reference, 1e-4)


def test_validation_is_the_same_on_two_ranks_though_it_divides_unevenly(folder, reference, quick):
    assert [row["step"] for row in rows(reference, "val_loss")] == [9, 18, 20]
    for key in ("val_loss", "val_accuracy"):
        assert column(folder / "zero3_offload", key) == pytest.approx(column(reference, key), abs=1e-5)


def test_deepspeeds_own_tool_reads_a_checkpoint(folder, quick):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    for name in ("zero1_offload", "zero3_offload"):
        converted = get_fp32_state_dict_from_zero_checkpoint(str(folder / name))
        for key, weight in weights(folder / name).items():
            assert torch.equal(converted[key], weight)
