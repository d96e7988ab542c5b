import json

import pytest
import torch

from pretrain import UsageError, files
from pretrain.backend.compat import import_deepspeed
from pretrain.distributed.hardware import named_device, native_precisions
from pretrain.run.starts import read_start
from pretrain.train import train
from pretrain.training.schedule import Schedule, warmup_steps
from tests.case_runner import run_case
from tests.jobs import assert_same_run, column, tiny

FLOORED = {"total_num_steps": 6, "warmup_num_steps": 3, "warmup_min_ratio": 0.5, "cos_min_ratio": 0.1}
SCALING = {"loss_scale": 0, "loss_scale_window": 1000, "initial_scale_power": 16, "hysteresis": 2, "min_loss_scale": 1}
OFFLOAD = {"device": "cpu", "pin_memory": True}


def auto(names):
    return dict.fromkeys(names.split(), "auto")


TRAINER_STYLE = {
    "fp16": {"enabled": "auto", **SCALING},
    "bf16": {"enabled": "auto", **SCALING},
    "amp": auto("enabled opt_level"),
    "optimizer": {"type": "AdamW", "params": auto("lr betas eps weight_decay")},
    "scheduler": {"type": "WarmupLR", "params": auto("warmup_min_lr warmup_max_lr warmup_num_steps")},
    **auto("gradient_accumulation_steps gradient_clipping train_batch_size train_micro_batch_size_per_gpu"),
    "steps_per_print": 2,
    "wall_clock_breakdown": False,
}
ZERO = {
    2: {"allgather_partitions": True, "allgather_bucket_size": 2e4, "reduce_scatter": True, "reduce_bucket_size": 2e4},
    3: {
        "offload_param": OFFLOAD,
        **dict.fromkeys(("sub_group_size", "stage3_max_live_parameters", "stage3_max_reuse_distance"), 1e9),
        **auto("reduce_bucket_size stage3_prefetch_bucket_size stage3_param_persistence_threshold"),
        "stage3_gather_16bit_weights_on_model_save": True,
    },
}


def scheduler(kind, **params):
    return {"scheduler": {"type": kind, "params": params}}


def with_file(folder, config, name="run", **flags):
    (folder / "own.json").write_text(config if isinstance(config, str) else json.dumps(config))
    return tiny(folder / "runs", name, ds_config=str(folder / "own.json"), **flags)


def deepspeeds_rates(kind, params, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1e-3)
    own = getattr(import_deepspeed().runtime.lr_schedules, kind)(optimizer, **params)
    return [own.step() or own.get_last_lr()[0] for _ in range(steps)]


def our_rates(flags):
    start, _ = read_start(flags)
    schedule = Schedule(start.flags, warmup_steps(start.flags), start.ds_file.scheduler)
    return [schedule.lr(step, schedule.fraction(step, 0)) for step in range(1, 7)]


@pytest.mark.parametrize("warmup_type", [{}, {"warmup_type": "linear"}])
@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("WarmupLR", {"warmup_num_steps": 4, "warmup_min_lr": 2e-4}),
        ("WarmupLR", {"warmup_num_steps": 1, "warmup_max_lr": 1e-3}),
        ("WarmupDecayLR", {"warmup_num_steps": 3, "warmup_min_lr": 2e-4, "warmup_max_lr": 1e-3, "total_num_steps": 6}),
        ("WarmupCosineLR", {"warmup_num_steps": 3, "total_num_steps": 6}),
        ("WarmupCosineLR", FLOORED),
    ],
)
def test_the_rates_are_those_of_deepspeeds_scheduler(tmp_path, kind, params, warmup_type):
    params = params | warmup_type
    assert our_rates(with_file(tmp_path, scheduler(kind, **params))) == deepspeeds_rates(kind, params, 6)


def test_flags_fill_in_a_scheduler(tmp_path):
    config = scheduler("WarmupCosineLR", **auto("total_num_steps warmup_num_steps cos_min_ratio"), warmup_min_ratio=0.5)
    found = our_rates(with_file(tmp_path, config, warmup=0.5, min_lr=1e-4))
    assert found == pytest.approx(deepspeeds_rates("WarmupCosineLR", FLOORED, 6))


def test_a_resumed_run_keeps_its_scheduler(tmp_path):
    flags = with_file(tmp_path, scheduler("WarmupCosineLR", **FLOORED))
    assert run_case(flags | {"stop_at": 2})[0] == 143
    with pytest.raises(UsageError, match=r"can't change the scheduler.*cos_min_ratio"):
        train(**with_file(tmp_path, scheduler("WarmupCosineLR", **FLOORED | {"cos_min_ratio": 0}), auto_resume=True))
    run = train(load_checkpoint_dir=tmp_path / "runs" / "run")
    assert column(run, "lr") == deepspeeds_rates("WarmupCosineLR", FLOORED, 6)


def test_a_run_that_stored_no_scheduler_keeps_the_schedule_of_its_flags(tmp_path, log):
    flags = with_file(tmp_path, scheduler("WarmupCosineLR", **FLOORED), auto_resume=True)
    assert run_case(flags | {"stop_at": 2})[0] == 143
    metadata = files.read_json(path := tmp_path / "runs" / "run" / "run.json")
    del metadata["scheduler"]
    files.write_json(path, metadata)
    assert column(train(**flags), "lr")[2:] == pytest.approx([1e-3, 7.5e-4, 2.5e-4, 0])
    assert any("keeps the schedule that it began with" in line for line in log)


@pytest.mark.parametrize("stage", ZERO)
def test_a_config_for_hugging_face_trainer_trains_as_the_flags_say(tmp_path, stage):
    zero = {"stage": stage, "offload_optimizer": OFFLOAD, "overlap_comm": True, "contiguous_gradients": True}
    run = train(**with_file(tmp_path, TRAINER_STYLE | {"zero_optimization": zero | ZERO[stage]}, num_iterations=3))
    assert_same_run(run, train(**tiny(tmp_path, num_iterations=3)), 1e-4)
    # What a run stores is a valid file too.
    assert read_start({"checkpoint_dir": tmp_path, "ds_config": run / "ds_config.json"})[0].flags.lr == 1e-3


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({"zero_optimisation": {"stage": 2}}, {}, "zero_optimisation .* did you mean zero_optimization"),
        ({"gradient_cliping": "auto", "x": {}}, {}, "did you mean gradient_clipping.*\n  x is not a key"),
        ({"zero_optimization.stage": 2}, {}, "zero_optimization.stage has a dot"),
        ('{"gradient_clipping": 1, "gradient_clipping": 2}', {}, "gradient_clipping more than once"),
        ({"zero_optimization": True}, {}, "zero_optimization must hold"),
        ({"zero_optimization": {"stage": True}}, {}, "stage can't be true"),
        ({"zero_optimization": {"reduce_bucket_size": 0.5}}, {}, "reduce_bucket_size can't be 0.5"),
        ({"zero_optimization": {"stage": 2, "offload_param": OFFLOAD}}, {}, "offload_param.device does nothing"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, {}, "offload_param.device.*NVMe"),
        ({"fp16": {"enabled": "false"}}, {}, 'fp16.enabled can\'t be "false"'),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, {"dtype": None}, "bf16.enabled .* fp16.enabled"),
        ({"bf16": {"loss_scale": 128}}, {}, "bf16.loss_scale"),
        ({"bfloat16": {"enabled": True}}, {}, "bfloat16.*call it bf16"),
        ({"optimizer": {"type": "Lamb"}}, {}, "optimizer.type"),
        ({"optimizer": {"params": {"amsgrad": True}}}, {}, "amsgrad"),
        ({"optimizer": {"params": {"betas": [0.9]}}}, {}, "betas"),
        ({"optimizer": {"params": {"max_grad_norm": 1}}}, {}, "max_grad_norm"),
        ({"activation_checkpointing": {"partition_activations": True}}, {}, "--gradient_checkpointing"),
        ({"train_micro_batch_size_per_gpu": 4}, {"tokens_per_batch": 64}, "train_micro_batch_size_per_gpu sets"),
        ({"train_batch_size": 12}, {}, "train_batch_size sets --global_batch_size"),
        (scheduler("OneCycle"), {}, "scheduler.type"),
        (scheduler("WarmupLR", warmup_num_steps=2, cos_min_ratio=0.1), {}, "cos_min_ratio is not a parameter"),
        (scheduler("WarmupLR", warmup_num_steps=2, warmup_type="cosine"), {}, "warmup_type"),
        (scheduler("WarmupLR"), {}, "warmup_num_steps is missing"),
        (scheduler("WarmupCosineLR", **FLOORED), {"min_lr": 1e-5}, "--min_lr .* scheduler.params.cos_min_ratio"),
        (scheduler("WarmupCosineLR", **FLOORED), {"train_minutes": 1}, "counts steps"),
        (scheduler("WarmupCosineLR", **FLOORED), {"epochs": 1, "num_iterations": None}, "total_num_steps sets"),
    ],
)
def test_a_key_that_would_not_be_honoured_is_refused_by_name(tmp_path, config, flags, message):
    with pytest.raises(UsageError, match=message):
        train(**with_file(tmp_path, config, **flags))
    assert not (tmp_path / "runs").exists()


def test_fp16_from_a_file_is_blamed_on_the_file(tmp_path):
    if "fp16" in native_precisions(named_device("auto")):
        pytest.skip("needs a machine without fp16")
    with pytest.raises(UsageError, match=r"own\.json, fp16\.enabled asks for fp16") as refusal:
        train(**with_file(tmp_path, {"fp16": {"enabled": True}}, dtype=None))
    assert "--dtype" not in str(refusal.value)
