"""This module checks at start-up for the internals of DeepSpeed that the backend uses, and works around its faults.

Each workaround says why it is there, so that it can go when the library is mended.
"""

import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from functools import cache
from importlib import metadata
from operator import attrgetter
from typing import Any

import torch
from loguru import logger

from pretrain.errors import UsageError

TESTED_VERSION = "0.20.3"

# All are paths from the engine. A bar separates names of which one is enough.
_ALWAYS = (
    "basic_optimizer checkpoint_engine.save global_steps skipped_steps was_step_applied get_global_grad_norm "
    "clip_fp32_gradients _copy_recovery_script tput_timer.start"
)
_ZERO_1_AND_2 = (
    "optimizer.update_lp_params optimizer.single_partition_of_fp32_groups|optimizer.fp32_groups_flat_partition"
)
_ZERO_3 = (
    "optimizer.grad_position optimizer.get_param_id optimizer.dp_process_group optimizer.fp16_groups "
    "optimizer.fp32_partitioned_groups_flat optimizer.persistent_parameters optimizer._partition_all_parameters "
    "optimizer._reassign_or_swap_out_partitioned_parameters"
)
_HALF_WITHOUT_ZERO = "optimizer.fp16_groups optimizer.fp32_groups"
_FP16 = "optimizer.loss_scaler.cur_scale|optimizer.loss_scale_config.cur_scale"
_OF_A_PARAMETER = {0: "", 1: "_hp_mapping", 2: "_hp_mapping", 3: "ds_shape ds_numel"}


def first_missing(owner: Any, paths: str) -> str | None:
    """Return the first of these attribute paths, separated by spaces, that `owner` lacks."""
    return next((path for path in paths.split() if not any(_has(owner, x) for x in path.split("|"))), None)


def allows_fast_step(missing: str | None) -> bool:
    """Warn if an internal that a shortened step replaces is missing."""
    if missing:
        logger.warning(f"{describe_missing(missing)}, so training takes its plain, slower step; {remedy()}")
    return not missing


def require(owner: Any, paths: str) -> None:
    if missing := first_missing(owner, paths):
        raise UsageError(f"{describe_missing(missing)}, and training can't do without it; {remedy()}")


def require_engine_internals(engine: Any) -> None:
    stage, is_half = engine.zero_optimization_stage(), engine.fp16_enabled() or engine.bfloat16_enabled()
    by_stage = _ZERO_3 if stage == 3 else _ZERO_1_AND_2 if stage else _HALF_WITHOUT_ZERO if is_half else ""
    require(engine, f"{_ALWAYS} {by_stage} {_FP16 if engine.fp16_enabled() else ''}")
    for parameter in engine.module.parameters():
        require(parameter, _OF_A_PARAMETER[stage])
        if mapping := getattr(parameter, "_hp_mapping", None):
            require(mapping, "param_group_index lp_fragment_address.numel hp_fragment_address.start")


def describe_missing(path: str) -> str:
    return f"DeepSpeed {metadata.version('deepspeed')} has no `{path.partition('|')[0]}`"


def remedy() -> str:
    return f"run `pip install deepspeed=={TESTED_VERSION}`, the version that works"


@contextmanager
def replacing(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute of one of DeepSpeed's modules for the block."""
    names = vars(owner)  # getattr would make a lazy attribute do its work
    original = {name: names[name]} if name in names else {}
    names[name] = value
    try:
        yield
    finally:
        del names[name]
        names.update(original)


def _has(owner: Any, path: str) -> bool:
    try:
        attrgetter(path)(owner)
    except AttributeError:
        return False
    return True


@cache
def import_deepspeed() -> Any:
    """Import DeepSpeed quietly: it logs to standard output, which is where commands put their results."""
    with _errors_only(), redirect_stdout(sys.stderr):
        import deepspeed
    for name in ("DeepSpeed", "torch.utils.cpp_extension"):  # the second warns of a missing GPU when it builds CPU Adam
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "`torch.distributed.*is deprecated", FutureWarning)  # its own calls, in stage 3
    return deepspeed


@contextmanager
def _errors_only() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


@contextmanager
def starting_an_engine() -> Iterator[None]:
    import cpuinfo

    ops = import_deepspeed().ops
    with (
        # CPU Adam asks for the CPU's maker, which takes a second, only to warn about fp16 master weights.
        replacing(cpuinfo, "get_cpu_info", dict),
        # On CPU it would probe every op with a compiler, then build an unused one that leaves files in /dev/shm.
        replacing(ops, "__compatible_ops__", {"deepspeed_shm_comm": False}),
        _errors_only(),
        redirect_stdout(sys.stderr),
    ):
        yield


@contextmanager
def plain_zero_optimizer() -> Iterator[None]:
    """bf16 with fp32 sums would get another optimizer class, which all-reduces its gradients and waits for the GPU."""
    from deepspeed.runtime import engine

    with replacing(engine, "BFLOAT16", engine.ZERO_OPTIMIZATION):
        yield


def patch_engine(engine: Any) -> None:
    # Its conversion scripts would be copied beside each checkpoint, and a full disk would fail on rank 0 alone.
    engine._copy_recovery_script = lambda path: None
    # Without ZeRO in fp32 it reports no norm and skips no step, so the clipping is done where those are.
    engine.clip_fp32_gradients = lambda: None
    # Its throughput timer waits for the GPU twice a micro-step, for a figure that nothing reads.
    engine.tput_timer.start = lambda: None
    # Its check that a tensor-parallel group shares its data takes tensors only.
    if getattr(engine, "first_dataloader_check", None):
        engine.first_dataloader_check.remove()
    # At the floor it raises a bare Exception in the middle of a step.
    if hasattr(scaler := loss_scaler(engine), "raise_error_at_min_scale"):
        scaler.raise_error_at_min_scale = False


def set_timeout(timeout: timedelta) -> None:
    """DeepSpeed makes its process groups without a timeout, so they would keep NCCL's ten minutes."""
    from deepspeed.utils import groups

    for group in vars(groups).values():
        if isinstance(group, torch.distributed.ProcessGroup):
            torch.distributed.distributed_c10d._set_pg_timeout(timeout, group)


def move_buffers(model: torch.nn.Module, device: torch.device) -> None:
    """ZeRO 3 moves a model's parameters to the device, and leaves buffers such as position ids on the host."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


def loss_scaler(engine: Any) -> Any:
    """ZeRO and the plain fp16 optimizer keep the same fields in different places."""
    return getattr(engine.optimizer, "loss_scaler", None) or getattr(engine.optimizer, "loss_scale_config", None)


def missing_loss_scale(engine: Any) -> float:
    """Without ZeRO, fp16's gradient is divided by the loss scale, but `backward` never multiplies the loss by it."""
    return float(loss_scaler(engine).cur_scale) if engine.fp16_enabled() and not engine.zero_optimization() else 1.0


def forget_beta_powers(optimizer: Any) -> None:
    """CPU Adam keeps running powers of the betas, which a restart recomputes with other rounding.

    An empty update at step 0 makes it compute them afresh at every step, so a resumed run gets the same ones.
    """
    if hasattr(optimizer, "ds_opt_adam"):
        group = optimizer.param_groups[0]
        settings = (0, 0.0, *group["betas"], group["eps"], 0.0, False)
        optimizer.ds_opt_adam.adam_update(optimizer.opt_id, *settings, *torch.zeros(4, 1))


@contextmanager
def restoring_globals() -> Iterator[None]:
    """ZeRO 3 replaces torch's `linear` for good, and tensor parallelism's groups would bind every later engine."""
    from deepspeed.module_inject import layers
    from deepspeed.utils import groups

    require(layers, "set_autotp_mode")
    linear = torch.nn.functional.linear
    kept = {name: value for name, value in vars(groups).items() if re.search("PARALLEL|^mpu$|^mesh_device$", name)}
    try:
        yield
    finally:
        torch.nn.functional.linear = linear
        vars(groups).update(kept)
        layers.set_autotp_mode(training=False)
