"""`--compile auto` and `--deterministic`, with a GPU's kernels on the CPU."""

import os

import pytest
import torch

from pretrain import UsageError, files
from pretrain.config.batch import BatchPlan
from pretrain.config.flags import Flags
from pretrain.config.spec import parse_values, split_words
from pretrain.model import compilation
from pretrain.model.kernels import CpuKernels, GpuKernels
from pretrain.train import train
from pretrain.training import auto_compile, auto_microbatch
from tests.backend.gpu_paths import compiling, gpu_kernels
from tests.faults import changed_forward
from tests.jobs import assert_same_run, tiny

FLAGS = {"arch": "gpt2", "num_layers": 1, "ds_config": "zero1", "num_iterations": 3, "eval_every": 0}
BASE = {"num_layers": 12, "h_dim": 768, "ff_dim": 3072}


@pytest.mark.parametrize(
    ("flags", "stage", "kernels", "expected"),
    [
        ({}, 1, GpuKernels(), compilation.Compiler(is_optional=True)),
        ({"num_iterations": 500}, 1, GpuKernels(), None),
        ({"num_iterations": None, "train_minutes": 10}, 1, GpuKernels(), compilation.Compiler(is_optional=True)),
        ({"train_minutes": 2}, 1, GpuKernels(), None),
        ({}, 3, GpuKernels(), None),
        ({"tensor_parallel": 2}, 1, GpuKernels(), None),
        ({"arch": None}, 1, GpuKernels(), None),
        ({}, 1, CpuKernels(), None),
        ({"compile": False}, 1, GpuKernels(), None),
        ({"compile": True, "num_iterations": 1}, 1, GpuKernels(), compilation.Compiler()),
    ],
)
def test_auto_compiles_a_long_run_that_can_be_compiled(flags, stage, kernels, expected):
    plan = BatchPlan(8 * 32768, True, 8, 1)
    assert auto_compile.compiler_for(Flags(**BASE | flags), plan, stage, kernels) == expected


def test_the_flag_takes_auto_beside_what_a_switch_takes():
    lines = (["--compile"], ["--nocompile"], ["--compile", "auto"], ["--compile=False"])
    assert [parse_values(Flags, split_words(Flags, x)[1])["compile"] for x in lines] == [True, False, "auto", False]
    with pytest.raises(UsageError, match="--compile is auto, true or false"):
        parse_values(Flags, {"compile": "fast"})


@pytest.fixture
def long_run(monkeypatch):
    monkeypatch.setattr(auto_compile, "_FEWEST_MINUTES", 0)
    monkeypatch.setattr(auto_microbatch, "tries_first", lambda device: True)


@pytest.fixture(scope="module")
def eager(tmp_path_factory):
    with gpu_kernels():
        return train(**tiny(tmp_path_factory.mktemp("eager"), **FLAGS, compile=False))


def broken(graph, inputs):
    raise FileNotFoundError("no gcc")


def with_outputs(change):
    return lambda graph, inputs: lambda *x: [change(y) for y in graph(*x)]


@pytest.mark.parametrize(
    ("backend", "why"),
    [
        (None, None),
        (broken, "the compiler failed (FileNotFoundError: no gcc)"),
        pytest.param(with_outputs(lambda x: 1.1 * x), "the compiled loss is", marks=pytest.mark.full),
        (with_outputs(lambda x: x.detach() + 1.2 * (x - x.detach())), "the compiled gradient of"),
    ],
)
def test_a_fault_of_the_compiler_gives_the_eager_run_and_says_why(backend, why, long_run, eager, tmp_path, log):
    with compiling(backend) as graphs:
        run = train(**tiny(tmp_path, **FLAGS))
    notes = [line for line in log if "uncompiled" in line]
    assert (len(notes) == 1 and why in notes[0]) if why else (graphs and not notes)
    assert_same_run(run, eager, 0 if why else 1e-5)
    assert files.read_json(run / "hparams.json")["compile"] == "auto"


@pytest.mark.full
def test_a_compiler_that_fails_at_the_end_of_the_causal_phase_ends_nothing(long_run, tmp_path, log):
    flags = FLAGS | {"arch": "modernbert", "causal_fraction": 0.5, "num_iterations": 4, "tokens_per_batch": 200}
    flags |= {"fixed_shapes": True}

    def backend(graph, inputs):
        return broken(graph, inputs) if any("step 2/" in line for line in log) else graph

    with compiling(backend):
        run = train(**tiny(tmp_path, "auto", **flags))
        assert sum("the compiler failed" in line for line in log) == 1
        assert_same_run(run, train(**tiny(tmp_path, "eager", **flags, compile=False)), 1e-4)


@pytest.mark.full
@pytest.mark.parametrize("flags", [{"dropout": 0.1, "gradient_checkpointing": True}, {"dtype": "bf16"}])
def test_the_real_compiler_passes_the_check(flags, long_run, tmp_path, log):
    with compiling("inductor"):
        train(**tiny(tmp_path, **FLAGS | flags | {"arch": "modernbert"}))
    assert any(", compiled" in line for line in log) and not any("uncompiled" in line for line in log)


def test_true_still_raises_the_compilers_error(tmp_path):
    with compiling(broken), pytest.raises(RuntimeError, match="no gcc"):
        train(**tiny(tmp_path, **FLAGS, compile=True))


@pytest.mark.parametrize("is_on", [True, False])
def test_steps_run_under_torchs_strict_determinism_and_the_caller_gets_its_setting_back(is_on, tmp_path, monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    seen = set()

    def note(call, batch, loss):
        seen.add((torch.get_deterministic_debug_mode(), os.environ.get("CUBLAS_WORKSPACE_CONFIG")))
        return loss

    with changed_forward(note):
        train(**tiny(tmp_path, **FLAGS | ({} if is_on else {"deterministic": False})))
    assert seen == {(2, ":4096:8") if is_on else (0, None)}
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_model_with_an_operator_that_has_no_deterministic_form_still_trains(long_run, tmp_path, log):
    def put(call, batch, loss):
        return loss + torch.zeros(1).put_(torch.tensor([0]), torch.zeros(1)).sum()

    with changed_forward(put):
        train(**tiny(tmp_path, **FLAGS))
    assert sum("put_ has no deterministic form" in line for line in log) == 1
