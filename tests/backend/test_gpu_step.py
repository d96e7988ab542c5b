"""The step that a GPU takes: its results on a CPU, and what it asks of the device on meta tensors."""

import contextlib
import datetime
import re

import pytest
import torch
import transformers

from benchmarks import gpu_estimate, operations
from pretrain import files
from pretrain.backend import compat
from pretrain.backend.engine import Engine
from pretrain.config import zero_choice
from pretrain.config.deepspeed_file import offloads
from pretrain.config.flags import Flags
from pretrain.distributed import hardware
from pretrain.distributed.collectives import Collectives
from pretrain.model.loading import hf_models
from pretrain.model.main_grad import MainGrad, MainGrads
from pretrain.train import train
from tests.backend.gpu_paths import gpu_step
from tests.case_runner import run_case
from tests.jobs import assert_same_run, column, run_cases, tiny

HERE = "tests.backend.gpu_paths"
COMMON = {"optimizer": "muon", "weight_decay": 0.1, "max_grad_norm": 0.5}
ON_TWO_RANKS = {
    "zero1": {"ds_config": "zero1", "batch_size": 4},
    "offload+micro": {"batch_size": 2, "global_batch_size": 8},
    "zero1+micro": {"ds_config": "zero1", "batch_size": 2, "global_batch_size": 8, "gradient_checkpointing": True},
    "zero3": {"ds_config": "zero3", "batch_size": 4, "fault": f"{HERE}:batched_muon"},
}
TIMEOUT_MINUTES = 17


@contextlib.contextmanager
def checking_timeouts():
    """Check the timeouts of the groups that the engine has, as it closes."""
    close = Engine.close

    def checking(self):
        inner = self._engine
        groups = [inner.data_parallel_group, inner.seq_data_parallel_group, inner.optimizer.dp_process_group]
        groups += [inner.mpu.get_model_parallel_group()] if inner.mpu else []
        minutes = [x._get_backend(self._ctx.device).options._timeout / datetime.timedelta(minutes=1) for x in groups]
        assert minutes == [TIMEOUT_MINUTES] * len(groups)
        close(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "close", checking)
        yield


@contextlib.contextmanager
def checking_overlap():
    """Check that the buckets leave once a step, and the first of them before the first layer has its gradients."""
    events, take, start = [], MainGrads.take, Collectives.start_reduce_scatter
    with gpu_step(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(MainGrads, "take", lambda *x: events.append("g") or take(*x))
        patch.setattr(Collectives, "start_reduce_scatter", lambda *x: events.append("S") or start(*x))
        yield
    step = "".join(events[: len(events) // 6])
    weights = step.count("g") // 2
    assert "".join(events) == 6 * step and step.count("S") > 4 and weights < step.index("S") < 1.6 * weights


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder, fault = tmp_path_factory.mktemp("gpu_step"), {"fault": f"{HERE}:gpu_step"}
    cases = {name: tiny(folder, name, **COMMON | fault | flags) for name, flags in ON_TWO_RANKS.items()}
    cases["stop"] = cases["zero1"] | {"run_name": "resumed", "stop_at": 3}
    cases["resume"] = {"load_checkpoint_dir": str(folder / "resumed"), **fault}
    cases["nan"] = tiny(folder, "nan", ds_config="zero1", dtype="bf16", fault=f"{HERE}:gpu_step_with_a_nan")
    for name in ("zero1", "zero1_offload"):
        nan = {"ds_config": name, "log_every": 6, "fault": f"{HERE}:gpu_step_with_a_nan"}
        cases[f"nan_{name}"] = tiny(folder, f"nan_{name}", **COMMON | nan)
    cases["overlap"] = cases["zero1+micro"] | {"run_name": "overlap", "fault": f"{__name__}:checking_overlap"}
    timed = {"timeout_minutes": TIMEOUT_MINUTES, "num_iterations": 1, "fault": f"{__name__}:checking_timeouts"}
    cases |= {f"timeout{n}": tiny(folder, f"timeout{n}", ds_config="zero1", tensor_parallel=n, **timed) for n in (1, 2)}
    return folder, run_cases(folder, cases), train(**tiny(folder, "reference", **COMMON))


@pytest.mark.parametrize("name", ON_TWO_RANKS)
def test_two_ranks_give_the_cpus_own_run(name, job):
    folder, results, reference = job
    assert results[name][0] == 0
    assert_same_run(folder / name, reference, 1e-5)


def test_it_resumes_exactly(job):
    folder, results, _ = job
    assert (results["stop"][0], results["resume"][0]) == (143, 0)
    assert_same_run(folder / "resumed", folder / "zero1")


def test_a_nan_on_one_rank_skips_the_step_on_all(job):
    assert column(job[0] / "nan", "skipped_steps") == [0, 0, 1, 1, 1, 1]


def test_a_skip_on_the_device_that_is_read_late_equals_the_hosts(job):
    late, at_once = job[0] / "nan_zero1", job[0] / "nan_zero1_offload"
    assert column(late, "skipped_steps") == [1] and "Step 3 was skipped" in (late / "train.log").read_text()
    assert_same_run(late, at_once, 1e-6)


def test_steps_that_are_read_late_still_end_a_run_that_skips_them_all(tmp_path):
    flags = {"ds_config": "zero1", "num_iterations": 30, "log_every": 30, "fault": "tests.faults:nan_from_third_step"}
    code, message = run_case(tiny(tmp_path, **flags))
    assert code == 1 and "at step 12" in message and "10 steps in a row" in message


def test_gradients_travel_during_the_last_backward_pass(job):
    assert job[1]["overlap"][0] == 0


def test_bf16_micro_steps_add_up_in_fp32(tmp_path, monkeypatch):
    kinds, add = set(), MainGrad.add
    monkeypatch.setattr(MainGrad, "add", lambda self, x: kinds.add((x.dtype, self.total.dtype)) or add(self, x))
    with gpu_step():
        train(**tiny(tmp_path, ds_config="zero1", dtype="bf16", gradient_accumulation_steps=2, num_iterations=1))
    assert kinds == {(torch.bfloat16, torch.float32)}


def test_the_timeout_reaches_the_groups_that_deepspeed_makes(job):
    assert [job[1][f"timeout{n}"][0] for n in (1, 2)] == [0, 0]


@pytest.mark.parametrize(
    ("dtype", "ds_config", "micro_steps"),
    [
        ("bf16", "zero1", 2),
        pytest.param("bf16", "zero1_offload", 2, marks=pytest.mark.full),
        pytest.param("fp16", "zero1", 1, marks=pytest.mark.full),
        pytest.param("bf16", "zero1", 1, marks=pytest.mark.full),
        pytest.param("fp16", "zero1_offload", 2, marks=pytest.mark.full),
    ],
)
def test_half_precision_follows_fp32(dtype, ds_config, micro_steps, tmp_path):
    flags = {"dtype": dtype, "ds_config": ds_config, "batch_size": 8 // micro_steps, "global_batch_size": 8}
    assert run_case(tiny(tmp_path, "half", **flags, fault=f"{HERE}:gpu_step_in_fp16"))[0] == 0
    exact = train(**tiny(tmp_path, "exact"))
    assert column(tmp_path / "half", "loss") == pytest.approx(column(exact, "loss"), abs=0.01)
    assert column(tmp_path / "half", "grad_norm") == pytest.approx(column(exact, "grad_norm"), rel=0.02)


def small(**flags):
    sizes = {"num_layers": 2, "h_dim": 64, "ff_dim": 96, "max_seq_length": 64, "tokens_per_batch": 256}
    return Flags(**sizes | flags)


# These call `alertNotDeterministic` in torch's CUDA source, for some or all arguments. Of the NLL losses, only the
# spatial one does.
NEVER_DETERMINISTIC = re.compile(
    "pool|upsample|reflection_pad|grid_sampler|nll_loss2d|ctc_loss|embedding_bag|^put_|histc|bincount|median|kthvalue"
    "|cumsum|scatter_reduce|index_reduce"
)


@pytest.mark.parametrize(
    "flags",
    [
        {"arch": "modernbert", "optimizer": "muon", "sampled_vocabulary": 512, "gradient_accumulation_steps": 2},
        *(pytest.param({"arch": arch}, marks=pytest.mark.full) for arch in ("roberta", "gpt2")),
        pytest.param({"gradient_accumulation_steps": 2, "ds_config": "zero1_offload"}, marks=pytest.mark.full),
    ],
)
def test_a_step_is_deterministic_and_waits_for_the_device_only_with_offload(flags):
    step = gpu_estimate.our_step(small(**flags), flags.get("ds_config", "zero1"))
    assert [x.name for x in step if x.is_sync] == ["transfer"] * ("ds_config" in flags)
    assert not [x.name for x in step if NEVER_DETERMINISTIC.search(x.name)]
    assert sum(x.name == "_flash_attention_forward" for x in step) == 2 * flags.get("gradient_accumulation_steps", 1)


@pytest.mark.full
def test_muons_launches_do_not_grow_with_the_layers():
    def products(layers):
        step = gpu_estimate.our_step(small(arch="modernbert", optimizer="muon", num_layers=layers), "zero1")
        return sum(x.name in ("bmm", "baddbmm") for x in step)

    assert products(2) == products(4) == 3 * 15  # three shapes, and five iterations of three products


@pytest.mark.full
def test_compiling_moves_fewer_bytes_for_the_same_products_and_trainer_moves_more():
    flags = small(arch="modernbert", dropout=0, num_layers=1, tokens_per_batch=65536)
    steps = [gpu_estimate.our_step(flags, "zero1", x) for x in (True, False)] + [gpu_estimate.trainer_step(flags)]
    (compiled, eager, trainer), flops = (
        [sum(getattr(x, key) for x in step) for step in steps] for key in ("moved", "flops")
    )
    assert compiled < eager < trainer
    assert flops[0] == pytest.approx(flops[1], rel=0.01) and flops[1] < flops[2]


def test_the_recorder_counts_a_known_computation():
    left, right = torch.empty(8, 16, device="meta"), torch.empty(16, 4, device="meta")
    with operations.Recorder() as recorder:
        (left @ right).T.relu()[0, 0].item()
    found = [(x.name, x.flops, x.moved, x.is_sync) for x in recorder.operations]
    assert found == [("mm", 2 * 8 * 16 * 4, 4 * (128 + 64 + 32), False), ("relu", 0, 256, False), ("item", 0, 0, True)]
    gpu = operations.Gpu(matmul_flops=1, attention_flops=1, bandwidth=2, launch_seconds=10)
    assert operations.step_seconds(recorder.operations, gpu) == 10 + 1024 + 128


@pytest.mark.parametrize("kind", ["distilbert", "electra", "albert"])
def test_buffers_move_to_the_device(kind):
    sizes = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = hf_models.empty_model(transformers.AutoConfig.for_model(kind, **sizes))
    saved = model.state_dict().keys()
    compat.move_buffers(model, torch.device("meta"))
    assert {x.device.type for x in model.buffers()} == {"meta"} and model.state_dict().keys() == saved


@pytest.mark.gpu
def test_zero3_trains_a_model_with_buffers(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(train(**tiny(tmp_path, "first")) / "model")
    config = transformers.DistilBertConfig(vocab_size=len(tokenizer), dim=32, n_layers=1, n_heads=2, hidden_dim=48)
    hf_models.new_model(config).save_pretrained(tmp_path / "source")
    tokenizer.save_pretrained(tmp_path / "source")
    flags = {"dataset": "sample", "max_seq_length": 48, "num_iterations": 2, "ds_config": "zero3"}
    assert column(train(**flags, init_from=tmp_path / "source", checkpoint_dir=tmp_path), "step")[-1] == 2


@pytest.mark.parametrize(
    ("weights", "ranks", "flags", "expected"),
    [
        (150e6, 1, {}, "zero1"),
        (2e9, 1, {}, "zero1_offload"),
        (2e9, 8, {}, "zero1"),
        (5e9, 8, {}, "zero2"),
        (12e9, 8, {}, "zero3"),
        (12e9, 8, {"compile": True}, "zero2_offload"),
        (12e9, 8, {"tensor_parallel": 2}, "zero1_offload"),
        (40e9, 8, {}, "zero3_offload"),
    ],
)
def test_the_fastest_config_that_fits_80_gb(weights, ranks, flags, expected):
    assert zero_choice.fastest_that_fits(Flags(**flags), int(weights), ranks, 80 * 10**9) == expected


def test_the_fast_recipe_takes_that_config_unless_given_one_and_a_resume_keeps_it(tmp_path, monkeypatch, log):
    monkeypatch.setattr(hardware, "gpu_memory", lambda device: 80 * 10**9)
    flags = {"recipe": "fast", "tokens_per_batch": 128, "num_iterations": 1, "eval_every": 0}
    chosen = train(**tiny(tmp_path, "chosen", **flags))
    train(load_checkpoint_dir=chosen, num_iterations=2)
    assert files.read_json(chosen / "hparams.json")["ds_config"] == "zero1"
    assert not offloads(files.read_json(chosen / "ds_config.json")) and not any("Offload" in line for line in log)
    given = train(**tiny(tmp_path, "given", **flags, ds_config="zero1_offload"))
    assert offloads(files.read_json(given / "ds_config.json")) and any("Offload trades" in line for line in log)


def test_a_note_names_the_faster_config_only_where_there_is_room():
    def note(stage, offload, room):
        config = {"zero_optimization": {"stage": stage, "offload_optimizer": {"device": offload}}}
        return zero_choice.note_on_speed(config, 10**9, 2, room * 10**9)

    assert "--ds_config zero2 " in note(2, "cpu", 20) and "--ds_config zero1 " in note(0, "none", 0)
    assert note(2, "cpu", 8) is None and note(1, "none", 20) is None
