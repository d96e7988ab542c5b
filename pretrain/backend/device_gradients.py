"""This module shortens DeepSpeed's step for ZeRO 1 on a GPU, with a flat gradient buffer on the device.

DeepSpeed launches a dozen kernels for each weight's gradient, and with offload it waits for the GPU at each one. Here a
gradient is copied once, and each parameter group is reduce-scattered whole. The host waits once a step, for the norm
that decides whether the step is skipped. The update, the partitions and the checkpoints stay DeepSpeed's own.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pretrain.backend import compat
from pretrain.model.main_grad import MainGrad, MainGrads

_ELEMENTS_PER_COPY = 2**26  # each copy to the host is first converted to fp32 on the device
_INTERNALS = (
    "process_gradients reduce_gradients scaled_global_norm has_overflow averaged_gradients bit16_groups "
    "bit16_groups_flat single_partition_of_fp32_groups gradient_accumulation_dtype cpu_offload overlap_comm "
    "dp_process_group"
)


def suits(device: torch.device) -> bool:
    return device.type != "cpu"


def applies(engine: Any) -> bool:
    if not (suits(engine.device) and engine.zero_optimization_stage() == 1 and engine.mp_world_size == 1):
        return False
    # bf16 with accumulation and no offload gets another of DeepSpeed's optimizers, whose gradients are flat already.
    if hasattr(engine.optimizer, "fp32_groups_flat_partition") or "communication_data_type" in engine.config:
        return False
    # Without contiguous gradients it may set no hook on the weights.
    if not engine.zero_contiguous_gradients():
        return False
    missing = compat.first_missing(engine.optimizer, _INTERNALS)
    return compat.allows_fast_step(missing) and not engine.optimizer.overlap_comm


class DeviceGradients:
    """It replaces the gradient handling of one ZeRO optimizer, and of no other."""

    def __init__(self, zero: Any) -> None:
        self._zero, self._rank, self._ranks = zero, dist.get_rank(), dist.get_world_size()
        self._sums = [torch.zeros_like(x, dtype=zero.gradient_accumulation_dtype) for x in zero.bit16_groups_flat]
        self._partitions = [sums.chunk(self._ranks)[self._rank] for sums in self._sums]
        self._main_grads = MainGrads(
            (x, MainGrad(sums.narrow(0, x.storage_offset(), x.numel()).view(x.shape)))
            for sums, parameters in zip(self._sums, zero.bit16_groups, strict=True)
            for x in parameters
        )
        zero.process_gradients, zero.reduce_gradients = self._main_grads.take, self._reduce
        # A gradient that overflows has a norm that is not finite, and DeepSpeed skips the step for that too.
        zero.scaled_global_norm, zero.has_overflow = self._norm, lambda *arguments, **options: False

    def _reduce(self, pipeline_parallel: bool = False) -> None:
        """Leave the mean over the ranks where DeepSpeed's update reads it."""
        self._main_grads.end_step()
        zero = self._zero
        for number, (sums, own) in enumerate(zip(self._sums, self._partitions, strict=True)):
            if self._ranks > 1:
                dist.reduce_scatter_tensor(own, sums.div_(self._ranks), group=zero.dp_process_group)
            if not zero.cpu_offload:
                zero.averaged_gradients[number] = [own]
                continue
            on_host = zero.single_partition_of_fp32_groups[number].grad
            for target, source in zip(on_host.split(_ELEMENTS_PER_COPY), own.split(_ELEMENTS_PER_COPY), strict=True):
                target.copy_(source, non_blocking=True)

    def _norm(self) -> Tensor:
        """Return the norm on the host. That waits for the device, and so for the offloaded gradients too."""
        squares = torch.stack([torch.linalg.vector_norm(x, dtype=torch.float32) for x in self._partitions]).square()
        if self._ranks > 1:
            dist.all_reduce(squares, group=self._zero.dp_process_group)
        return squares.cpu().sum().sqrt()
