"""The internals of DeepSpeed that the backend reads or replaces. Run this first when the pinned version changes."""

from datetime import timedelta
from operator import attrgetter

import pytest
import torch

from benchmarks.gpu_estimate import Tokenizer
from pretrain import UsageError
from pretrain.backend import compat, cpu_adam
from pretrain.config import deepspeed_file
from pretrain.config.batch import BatchPlan
from pretrain.config.flags import Flags
from pretrain.distributed.context import init_distributed
from pretrain.distributed.launch_env import LaunchEnv
from pretrain.model.loading import hf_models
from tests.faults import fp16_on_any_cpu
from tests.jobs import ROOT

ENGINE = (
    "basic_optimizer checkpoint_engine.save global_steps skipped_steps was_step_applied get_global_grad_norm "
    "clip_fp32_gradients _copy_recovery_script tput_timer.start is_gradient_accumulation_boundary"
)
PARTITIONS = "update_lp_params single_partition_of_fp32_groups"
FLAT_STEP = (
    "reduce_gradients _grad_acc_hooks use_grad_accum_attribute bit16_groups bit16_groups_flat cpu_offload clip_grad "
    "loss_scale _update_scale optimizer"
)
OFFLOAD = (
    "offload_gradient_dict param_buffer_of_bit16_for_cpu_offload_groups temp_grad_buffer_for_cpu_offload "
    "temp_grad_buffer_for_gpu_offload"
)
ZERO_3 = (
    "grad_position get_param_id dp_process_group fp16_groups fp32_partitioned_groups_flat persistent_parameters "
    "_partition_all_parameters _reassign_or_swap_out_partitioned_parameters"
)
MAPPING = "_hp_mapping.param_group_index _hp_mapping.lp_fragment_address.numel _hp_mapping.hp_fragment_address.start"
SCALER = "cur_scale cur_iter last_overflow_iter"


def missing(owner, paths):
    def has(path):
        try:
            attrgetter(path)(owner)
        except AttributeError:
            return False
        return True

    return [path for path in paths.split() if not has(path)]


@pytest.mark.parametrize(
    ("ds_config", "dtype", "micro_steps", "of_optimizer", "of_parameter"),
    [
        ("zero0", "fp16", 1, "fp16_groups fp32_groups", ""),
        ("zero1_offload", "fp16", 1, f"{PARTITIONS} {FLAT_STEP} {OFFLOAD}", MAPPING),
        ("zero1", "bf16", 2, "update_lp_params fp32_groups_flat_partition", MAPPING),
        ("zero2", "fp32", 1, PARTITIONS, MAPPING),
        ("zero3", "fp16", 1, ZERO_3, "ds_shape ds_numel all_gather"),
    ],
    ids=["zero0", "zero1", "bf16 sums", "zero2", "zero3"],
)
def test_an_untouched_engine_has_them(ds_config, dtype, micro_steps, of_optimizer, of_parameter):
    deepspeed, flags = compat.import_deepspeed(), Flags(num_layers=1, h_dim=8, ff_dim=8, num_heads=1)
    model = hf_models.new_model(hf_models.new_config(flags, Tokenizer()))
    values = {"lr": 0.1, "dtype": dtype, "torch_adam": True, "bucket": 1000}
    plan = BatchPlan(micro_steps, False, 1, micro_steps)
    config = deepspeed_file.filled_in(deepspeed_file.read_ds_config(ds_config), flags, plan, **values)
    with (
        init_distributed(LaunchEnv(), timedelta(minutes=1)),
        fp16_on_any_cpu(),
        compat.starting_an_engine(),
        compat.restoring_globals(),
    ):
        engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
        lacking = missing(engine, ENGINE) + missing(engine.optimizer, of_optimizer)
        lacking += missing(next(model.parameters()), of_parameter)
        lacking += missing(compat.loss_scaler(engine), SCALER * (dtype == "fp16"))
        engine.destroy()
    assert not lacking


@pytest.mark.full
def test_cpu_adam_has_them():
    if cpu_adam.problem():
        pytest.skip(cpu_adam.problem())
    with compat.starting_an_engine():
        optimizer = compat.import_deepspeed().ops.adam.DeepSpeedCPUAdam([torch.zeros(1)])
    assert not missing(optimizer, "ds_opt_adam.adam_update opt_id grad_scale_supported")


def test_the_version_is_pinned_everywhere_and_another_is_refused(monkeypatch):
    pin = f"deepspeed=={compat.DEEPSPEED_VERSION}"
    assert f"{pin}\n" in (ROOT / "constraints.txt").read_text() and f'"{pin}"' in (ROOT / "setup.py").read_text()
    monkeypatch.setattr(compat.metadata, "version", lambda name: "0.21.0")
    with pytest.raises(UsageError, match=f"DeepSpeed 0.21.0 is installed.*pip install {pin}"):
        compat.import_deepspeed.__wrapped__()
