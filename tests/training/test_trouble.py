"""Non-finite numbers, a full disk, too little memory, and a machine that isn't ready."""

import json
import math
import shutil

import pytest

from pretrain import files
from pretrain.backend import cpu_adam
from pretrain.checkpoint import checkpoints
from pretrain.cli import main
from pretrain.experiment.directory import RunDirectory
from pretrain.train import train
from tests import faults, forks, jobs
from tests.case_runner import run_case
from tests.jobs import assert_same_run, column, rows, run_cases, tiny, weights

SKIPS = {
    f"{config} {dtype} x{micro}": {"ds_config": config, "dtype": dtype, "gradient_accumulation_steps": micro}
    for config in ("zero1_offload", "zero0", "zero1", "zero2", "zero2_offload", "zero3", "zero3_offload")
    for dtype in ("fp32", "bf16")
    for micro in (1, 2)
}
QUICK_SKIPS = ["zero1_offload fp32 x1", "zero1_offload bf16 x2", "zero0 fp32 x1", "zero3 bf16 x1"]


def skipping(folder, names):
    return {name: tiny(folder, name, **SKIPS[name], fault="tests.faults:nan_in_third_step") for name in names}


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trouble")
    cases = skipping(folder, QUICK_SKIPS) | {
        "full": tiny(folder, "full", checkpoint_every=2, fault="tests.faults:files_limited_from_fourth_step"),
        "streak": tiny(folder, "streak", num_iterations=30, fault="tests.faults:nan_from_third_step"),
        "one word": tiny(folder, "one word", dataset=str(folder / "word.txt")),
        "indivisible": {"load_checkpoint_dir": str(train(**tiny(folder, "odd", batch_size=3))), "num_iterations": 9},
        "no room": tiny(folder, "no room", batch_size=4, fault="tests.faults:room_for_two_sequences"),
    }
    (folder / "word.txt").write_text("hello\n")
    return folder, run_cases(folder, cases)


@pytest.fixture(scope="module")
def rest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("skips")
    return folder, run_cases(folder, skipping(folder, [name for name in SKIPS if name not in QUICK_SKIPS]))


def assert_skipped_once(run, step):
    for line in (run / "metrics.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
    assert column(run, "skipped_steps") == [0] * (step - 1) + [1] * (7 - step)
    assert [row["step"] for row in rows(run) if row["loss"] is None or row["grad_norm"] is None] == [step]
    assert all(weight.isfinite().all() for weight in weights(run).values())


@pytest.mark.parametrize("name", [pytest.param(x, marks=[] if x in QUICK_SKIPS else pytest.mark.full) for x in SKIPS])
def test_a_nan_on_one_rank_skips_the_step_on_all(name, request):
    folder, results = request.getfixturevalue("quick" if name in QUICK_SKIPS else "rest")
    assert results[name][0] == 0
    assert_skipped_once(folder / name, 3 if name.endswith("x1") else 2)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_an_infinite_loss_is_skipped_and_the_run_resumes_exactly(dtype, tmp_path):
    flags = {"fault": "tests.faults:infinite_loss_with_finite_gradient", "dtype": dtype}
    assert run_case(tiny(tmp_path, "whole", **flags))[0] == 0
    assert_skipped_once(tmp_path / "whole", 3)
    assert run_case(tiny(tmp_path, "stopped", **flags, stop_at=4))[0] == 143
    resumed = weights(train(load_checkpoint_dir=tmp_path / "stopped"))
    assert all(weight.equal(resumed[name]) for name, weight in weights(tmp_path / "whole").items())


def test_a_streak_ends_the_run_with_advice(quick):
    folder, results = quick
    assert results["streak"][0] == 1 and "10 steps in a row" in results["streak"][1] and "--lr" in results["streak"][1]
    assert RunDirectory(folder / "streak").state() == "failed" and not (folder / "streak" / "model").exists()


def test_a_huge_rate_ends_the_run_and_saves_nothing_infinite(tmp_path):
    code, message = run_case(tiny(tmp_path, lr=1e39, num_iterations=30, checkpoint_every=1))
    assert code == 1 and "--lr" in message
    assert checkpoints.kept_steps(tmp_path / "run") == []


def test_fp16_lowers_its_scale_and_gives_up_at_the_floor(tmp_path):
    with faults.fp16_on_any_cpu():
        code, message = run_case(
            tiny(tmp_path, dtype="fp16", num_iterations=40, fault="tests.faults:nan_from_third_step")
        )
    assert code == 1 and "floor" in message and "--dtype" in message
    scales = column(tmp_path / "run", "loss_scale")
    assert (scales[0], scales[-1]) == (2**16, 1)


@pytest.mark.parametrize("config", ["zero1_offload", "zero0"])
def test_fp16_reports_the_unscaled_gradient(config, tmp_path):
    with faults.fp16_on_any_cpu():
        half = rows(train(**tiny(tmp_path, "half", dtype="fp16", ds_config=config, num_iterations=1)))[0]
    exact = rows(train(**tiny(tmp_path, "exact", num_iterations=1)))[0]
    assert (half["loss"], half["grad_norm"]) == pytest.approx((exact["loss"], exact["grad_norm"]), rel=0.01)


def test_a_failed_write_on_one_rank_ends_the_run_and_loses_no_checkpoint(quick, tmp_path):
    folder, results = quick
    code, message = results["full"]
    assert code == 1 and "step 4" in message and faults.FILE_TOO_LARGE in message
    run = shutil.copytree(folder / "full", tmp_path / "full")
    assert checkpoints.kept_steps(run) == [2] and not list(run.glob(".*.partial"))
    assert column(train(load_checkpoint_dir=run), "step")[-1] == 6


def test_one_word_trains_on_two_ranks(quick):
    assert all(map(math.isfinite, column(quick[0] / "one word", "loss"))) and quick[1]["one word"][0] == 0


def test_a_batch_that_cannot_be_split_names_the_rank_counts_that_work(quick):
    assert quick[1]["indivisible"][0] == 2 and "would work: 1, 3" in quick[1]["indivisible"][1]


def test_the_micro_batch_is_halved_until_it_fits_and_the_run_is_the_same(quick, tmp_path, log):
    assert run_case(tiny(tmp_path, "small", fault="tests.faults:room_for_two_sequences"))[0] == 0
    assert "--batch_size 2 --gradient_accumulation_steps 4" in [line for line in log if "out of memory" in line][1]
    assert files.read_json(tmp_path / "small" / "ds_config.json")["gradient_accumulation_steps"] == 4
    assert files.read_json(tmp_path / "small" / "hparams.json")["batch_size"] == 8
    roomy = train(**tiny(tmp_path, "roomy"))
    for run in (tmp_path / "small", quick[0] / "no room"):
        assert_same_run(run, roomy, 1e-4)


def test_running_out_later_names_a_split_that_resumes(tmp_path):
    code, message = run_case(tiny(tmp_path, checkpoint_every=2, fault="tests.faults:out_of_memory_in_fifth_step"))
    assert code == 1 and "--batch_size 4 --gradient_accumulation_steps 2" in message
    run = train(load_checkpoint_dir=tmp_path / "run", batch_size=4, gradient_accumulation_steps=2)
    assert_same_run(run, train(**tiny(tmp_path, "roomy", checkpoint_every=2)), 1e-4)


@pytest.mark.parametrize("compiler", ["missing", pytest.param("broken", marks=pytest.mark.full)])
def test_without_a_compiler_torchs_adam_takes_over(compiler, tmp_path):
    if compiler == "broken":
        (tmp_path / compiler).write_text(
            '#!/bin/sh\ncase "$*" in *" -c "*) echo "cc: error: no brain"; exit 1;; esac\nexec c++ "$@"\n'
        )
        (tmp_path / compiler).chmod(0o755)
    variables = {"CXX": str(tmp_path / compiler), "TORCH_EXTENSIONS_DIR": str(tmp_path / "builds")}
    output = forks.run(main, ["train", *jobs.words(tiny(tmp_path))], **variables)
    (warning,) = [line for line in output.splitlines() if "CPU Adam can't" in line]
    assert ("no brain" if compiler == "broken" else "no C++ compiler") in warning
    config = files.read_json(tmp_path / "run" / "ds_config.json")
    assert config["optimizer"]["params"]["torch_adam"] and config["zero_optimization"]["offload_optimizer"]
    assert_same_run(tmp_path / "run", train(**tiny(tmp_path, "compiled")), 1e-4)


def load_cpu_adam():
    assert cpu_adam.problem() is None


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_a_lock_left_by_a_killed_build_hangs_nobody(tmp_path):
    assert cpu_adam.problem() is None
    built = cpu_adam.build_folder()
    lock = next(built.glob("*/*.so")).with_name("lock")
    with files.holding(built / "pretrain.lock", "building"):
        lock.touch()
    forks.run(load_cpu_adam)
    assert not lock.exists()


def test_a_build_is_kept_for_its_own_kind_of_cpu(monkeypatch, tmp_path):
    own = cpu_adam.build_folder()
    (tmp_path / "cpuinfo").write_text("model name: Another\nflags: sse2\n")
    monkeypatch.setattr(cpu_adam, "_CPUINFO", tmp_path / "cpuinfo")
    assert cpu_adam.build_folder() != own


def test_a_failed_write_of_the_model_is_a_plain_message_too(tmp_path):
    flags = tiny(tmp_path, eval_every=2, checkpoint_every=3, fault="tests.faults:files_limited_from_fourth_step")
    code, message = run_case(flags)
    assert code == 1 and "best/" in message and faults.FILE_TOO_LARGE in message
    assert "for 2 steps" in (tmp_path / "run" / "best" / "README.md").read_text()
    assert checkpoints.kept_steps(tmp_path / "run") == [3]


def test_a_disk_without_room_for_one_checkpoint_is_refused_before_training(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    code, message = run_case(tiny(tmp_path))
    assert code == 2 and "A checkpoint needs" in message and not (tmp_path / "run").exists()
