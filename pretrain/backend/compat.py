"""This module imports DeepSpeed, and works around its faults.

Each workaround says why it is there, so that it can go when the library is mended. The backend relies on the internals
of one version, which tests/backend/test_contract.py lists.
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
from typing import Any

import torch

from pretrain.errors import UsageError

DEEPSPEED_VERSION = "0.20.3"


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


@cache
def import_deepspeed() -> Any:
    """Import DeepSpeed quietly: it logs to standard output, which is where commands put their results."""
    if (found := metadata.version("deepspeed").partition("+")[0]) != DEEPSPEED_VERSION:
        raise UsageError(
            f"DeepSpeed {found} is installed, but checkpoints and the training step rely on the internals of "
            f"{DEEPSPEED_VERSION}; run `pip install deepspeed=={DEEPSPEED_VERSION}`"
        )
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

    linear = torch.nn.functional.linear
    kept = {name: value for name, value in vars(groups).items() if re.search("PARALLEL|^mpu$|^mesh_device$", name)}
    try:
        yield
    finally:
        torch.nn.functional.linear = linear
        vars(groups).update(kept)
        layers.set_autotp_mode(training=False)
