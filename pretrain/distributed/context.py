"""The distributed context joins the process group. Its collectives run on the host, so that none waits for a GPU."""

import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from pretrain.distributed.launch_env import LaunchEnv, interface_towards, outside_address, wait_for_main
from pretrain.errors import PretrainError, RunFailed, UsageError

T = TypeVar("T")

# Tokenising a corpus takes as long as it takes; the heartbeat notices a peer that is really gone.
_PATIENCE = timedelta(days=20)
_GROUPS_TIMEOUT = timedelta(0)  # to torch, a wait of no time is one as long as the group allows


@dataclass(frozen=True)
class DistContext:
    rank: int
    size: int
    local_rank: int
    local_size: int
    device: torch.device
    tensor_size: int = 1
    _group: Any = None
    _step_group: Any = None  # gives up on a rank that is alive but stuck

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def data_rank(self) -> int:
        return self.rank // self.tensor_size

    @property
    def data_size(self) -> int:
        return self.size // self.tensor_size

    @property
    def tensor_rank(self) -> int:
        return self.rank % self.tensor_size

    @contextmanager
    def for_thread(self) -> Iterator["DistContext"]:
        """Yield a context with a process group of its own, since two threads can't share one. All ranks call it."""
        if self.size == 1:
            yield self
            return
        group = dist.new_group(backend="gloo", timeout=_PATIENCE)
        yield replace(self, _group=group, _step_group=group)
        dist.destroy_process_group(group)  # not after an error, when the thread may still be waiting in it

    def in_tensor_groups(self, tensor_size: int) -> "DistContext":
        if self.size % tensor_size:
            raise UsageError(
                f"--tensor_parallel {tensor_size} needs a multiple of {tensor_size} ranks, but the job has "
                f"{self.size}; start it with `deepspeed --num_gpus {tensor_size}`, or give --tensor_parallel 1"
            )
        return replace(self, tensor_size=tensor_size)

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    def all_gather_floats(self, numbers: list[float], within: timedelta | None = None) -> np.ndarray:
        """Return every rank's numbers, a row each, in log2(ranks) rounds (Bruck et al., 1997); a ring takes one a rank.

        It raises RuntimeError if a rank doesn't come `within` that time, and the job must then end.
        """
        rows = torch.tensor([numbers], dtype=torch.float64).repeat(self.size, 1)
        for known in (2**x for x in range((self.size - 1).bit_length())):
            arriving = rows[known : 2 * known]
            transfers: list[Any] = [
                dist.irecv(arriving, (self.rank + known) % self.size, self._step_group),
                dist.isend(rows[: len(arriving)], (self.rank - known) % self.size, self._step_group),
            ]
            for transfer in transfers:
                transfer.wait(within or _GROUPS_TIMEOUT)
        return rows.roll(self.rank, 0).numpy()

    def sum(self, numbers: list[float]) -> list[float]:
        """Sum the numbers over the data-parallel ranks."""
        return list(map(float, self.all_gather_floats(numbers)[:: self.tensor_size].sum(0)))

    def reduce_to_main(self, tensor: torch.Tensor) -> None:
        if self.size > 1:
            dist.reduce(tensor, 0, group=self._group)

    @contextmanager
    def synchronized(self) -> Iterator[None]:
        """All ranks leave the block at once, and a PretrainError that one meets in it is raised on all.

        The block itself must not talk to other ranks.
        """
        failure = None
        try:
            yield
        except PretrainError as error:
            failure = error
        first_failure = next(filter(None, self.all_gather(failure)), None)
        if failure or first_failure:
            raise failure or first_failure  # type: ignore[misc]

    def on_main(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and all get its result."""
        with self.synchronized():
            result: Any = work() if self.is_main else None
        shared: T = self.all_gather(result)[0]
        return shared

    def local_main_first(self, work: Callable[[], T]) -> T:
        """One rank of each machine does the work and fills the caches; then the others do it."""
        results = []
        for is_local_main_turn in (True, False):
            with self.synchronized():
                if is_local_main_turn == (self.local_rank == 0):
                    results.append(work())
        return results[0]


@contextmanager
def init_distributed(env: LaunchEnv, timeout: timedelta) -> Iterator[DistContext]:
    """The process group outlives the block, since DeepSpeed keeps hold of it for any later engine."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        # SLURM may show each task its own GPU alone. gpus.connect refuses ranks that end up on the same one.
        device = torch.device("cuda", env.local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    variables: dict[str, Any] = {"RANK": env.rank, "WORLD_SIZE": env.size, "LOCAL_RANK": device.index or 0}
    # NCCL would connect its rings and trees at their first use, when the activations have taken the memory.
    connecting = {"NCCL_RUNTIME_CONNECT": os.environ.get("NCCL_RUNTIME_CONNECT", 0)}
    variables |= connecting if device.type == "cuda" else {"LOCAL_RANK": env.local_rank}
    with environment({**variables, "MASTER_ADDR": env.address or "127.0.0.1", "MASTER_PORT": env.port or 0}):
        if not dist.is_initialized():
            _start_group(env, "nccl" if device.type == "cuda" else "gloo", timeout)
        ctx = DistContext(dist.get_rank(), dist.get_world_size(), env.local_rank, 1, device)
        if ctx.size > 1:
            ctx = replace(ctx, _group=_host_group(_PATIENCE), _step_group=_host_group(timeout))
            ctx = replace(ctx, local_size=ctx.all_gather(platform.node()).count(platform.node()))
        yield ctx


def _start_group(env: LaunchEnv, backend: str, timeout: timedelta) -> None:
    if env.size == 1:
        # A store in memory needs no port, so two runs on one machine can't clash.
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        return
    if not (env.address and env.port):
        raise UsageError(f"A job of {env.size} ranks needs MASTER_ADDR and MASTER_PORT, rank 0's address; set them")
    try:
        wait_for_main(env, timeout.total_seconds())
        store = _store(env, timeout)
        _choose_interface(env, store)
        dist.init_process_group(backend, store=store, rank=env.rank, world_size=env.size, timeout=timeout)
    except (RuntimeError, TimeoutError) as error:
        cause = str(error).splitlines()[0]
        if "EADDRINUSE" in cause:
            raise UsageError(
                f"Port {env.port} is in use by another job; give the launcher another --master_port"
            ) from None
        raise RunFailed(
            f"Not all {env.size} ranks arrived at {env.address}:{env.port} within --timeout_minutes "
            f"{timeout.total_seconds() / 60:g} ({cause}); check that each machine started and can reach that address"
        ) from None


def _store(env: LaunchEnv, timeout: timedelta) -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://", env.rank, env.size, timeout=timeout))
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return store
    # torchrun's store outlives a restart, and would hand out the addresses of the ranks that died.
    return dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _choose_interface(env: LaunchEnv, store: dist.Store) -> None:
    """gloo listens where the machine's own name points, which on Debian and Ubuntu is the loopback."""
    own = outside_address(str(env.address))
    store.set(f"first_address{env.rank}", own)
    seen = [own] if own else (store.get(f"first_address{rank}").decode() for rank in range(env.size))
    if interface := interface_towards(seen):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


@cache
def _host_group(timeout: timedelta) -> Any:
    return dist.new_group(backend="gloo", timeout=timeout)


@contextmanager
def environment(variables: dict[str, Any]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update({name: str(value) for name, value in variables.items()})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
