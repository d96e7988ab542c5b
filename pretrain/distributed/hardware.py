"""This module finds what the hardware can do, and tunes threads, precision and the CPU's allocator for it."""

import ctypes
import os
import platform
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from pretrain.distributed.context import DistContext, environment
from pretrain.errors import UsageError

TORCH_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_MATMUL_SECONDS = 0.005
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # mallopt's parameters
_USUAL_MMAP_MAX, _LARGEST_MMAP_THRESHOLD = 65536, 32 << 20
_NEVER = 2**31 - 1
_HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"


def native_precisions(device: torch.device) -> list[str]:
    if device.type == "cuda":
        return ["bf16"] * torch.cuda.is_bf16_supported(including_emulation=False) + ["fp16", "fp32"]
    # DeepSpeed calls bf16 supported on every CPU, though most emulate it.
    abilities = torch.cpu.get_capabilities()
    has_bf16 = abilities.get("avx512_bf16") or abilities.get("amx_bf16")
    return ["bf16"] * bool(has_bf16) + ["fp16"] * bool(abilities.get("avx512_fp16")) + ["fp32"]


def choose_dtype(asked: str, native: list[str], device: torch.device) -> str:
    if asked == "auto":
        return "bf16" if "bf16" in native else "fp16" if device.type == "cuda" else "fp32"
    better = choose_dtype("auto", native, device)
    if asked not in native and (asked == "fp16" or device.type == "cuda"):
        raise UsageError(f"--dtype {asked} needs hardware that this job doesn't have; give --dtype {better}")
    return asked


def named_device(name: str) -> torch.device:
    """Return the device that a --device flag names."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    known = ["auto", "cpu", *(["cuda", *gpus] if gpus else [])]
    if name not in known:
        raise UsageError(f"--device {name} is not on this machine; choose from {', '.join(known)}")
    return torch.device(name if name != "auto" else "cuda" if gpus else "cpu")


def gpu_memory(device: torch.device) -> int | None:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU, {torch.get_num_threads()} thread(s) a rank"


@contextmanager
def tuned(ctx: DistContext) -> Iterator[None]:
    """Share out the cores and allow TF32. The caller gets its own settings and random state back."""
    device, local_size = ctx.device, ctx.local_size
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    sharers = sum(
        host == platform.node() and bool(cores & own) for host, cores in ctx.all_gather((platform.node(), own))
    )
    threads, precision = torch.get_num_threads(), torch.get_float32_matmul_precision()
    # torchrun sets one thread for all by itself, which is no wish of the user's.
    is_users = "OMP_NUM_THREADS" in os.environ and not (
        os.environ["OMP_NUM_THREADS"] == "1" and "TORCHELASTIC_RUN_ID" in os.environ and local_size > 1
    )
    if not is_users:
        share = threads_for(len(own), sharers, local_size)
        torch.set_num_threads(share if local_size > 1 else min(threads, share))
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_float32_matmul_precision(precision)


def threads_for(cores: int, sharers: int, local_size: int) -> int:
    """A launcher may have bound ranks to cores of their own, so that only `sharers` compete for these."""
    machine = psutil.cpu_count(logical=False) or cores
    return max(1, min(cores // sharers, min(machine, _cpu_quota() or machine) // local_size))


def _cpu_quota() -> int | None:
    try:
        with open("/sys/fs/cgroup/cpu.max") as file:
            quota, period = file.read().split()
        return -(-int(quota) // int(period))
    except (OSError, ValueError):
        return None


def peak_memory_gb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    # Linux's getrusage starts from the peak of the process that launched this one.
    with suppress(OSError, StopIteration), open("/proc/self/status", "rb") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(b"VmHWM")) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


@cache
def matmul_flops(device: torch.device, dtype: str) -> float:
    """Measure the peak FLOP/s, as the best of a few square matrix products, each just large enough to time."""
    size, rate = 256, 0.0
    while True:
        matrix = torch.rand(size, size, device=device, dtype=TORCH_TYPES[dtype])
        seconds = min(_time_product(matrix) for _ in range(4))
        rate = max(rate, 2 * size**3 / seconds)
        if seconds > _MATMUL_SECONDS / 2 or size == 8192:
            return rate
        size *= 2


def _time_product(matrix: torch.Tensor) -> float:
    began = time.perf_counter()
    (matrix @ matrix)[0, 0].item()
    return time.perf_counter() - began


def prefer_huge_pages() -> None:
    """Huge pages fault in faster and miss the TLB less. torch reads this setting at its first allocation."""
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        with environment({_HUGE_PAGES: os.environ.get(_HUGE_PAGES, 1)}):
            torch.empty(1)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Keep glibc from returning large blocks, since faulting them in again costs more than the arithmetic on them."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):  # not glibc
        yield
        return
    libc.malloc_trim(0)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, _NEVER)
    try:
        yield
    finally:
        # Any mallopt ends glibc's own tuning, so leave the values at which that would have arrived.
        libc.mallopt(_MMAP_MAX, _USUAL_MMAP_MAX)
        libc.mallopt(_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
        libc.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_MMAP_THRESHOLD)
        libc.malloc_trim(0)
