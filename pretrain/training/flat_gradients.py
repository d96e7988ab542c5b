"""A shorter way through DeepSpeed's step, for ZeRO 1 with offload on a CPU.

There the device is the host, yet DeepSpeed stages each gradient through buckets, an fp64 copy and offload buffers:
a dozen passes over memory, which take longer than a small batch. Here a gradient is written once, into the fp32
buffer that Adam reads. The partitions, the state and the checkpoints stay DeepSpeed's own.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_NORM_BLOCK = 4096


def applies(engine: Any) -> bool:
    is_plain_stage_one = engine.zero_optimization_stage() == 1 and engine.mp_world_size == 1
    if not (is_plain_stage_one and engine.device.type == "cpu" and engine.zero_cpu_offload()):
        return False
    masters = engine.optimizer.single_partition_of_fp32_groups
    return all(master.dtype == torch.float32 for master in masters) and not engine.optimizer.overlap_comm


class FlatGradients:
    """Takes the place of five methods of one ZeRO optimizer."""

    def __init__(self, zero: Any) -> None:
        self._zero, self._rank, self._ranks = zero, dist.get_rank(), dist.get_world_size()
        self._masters = zero.single_partition_of_fp32_groups
        # Each rank's partitions of all groups lie side by side, so one message carries them.
        sizes = [master.numel() for master in self._masters]
        self._sums = torch.zeros(self._ranks, sum(sizes))
        self._arrived = torch.empty(self._ranks - 1, sum(sizes))
        self._places: dict[Tensor, list[tuple[slice, Tensor]]] = {}
        for number, sums in enumerate(self._sums.split(sizes, dim=1)):
            self._masters[number].grad = sums[self._rank]
            for parameter in zero.bit16_groups[number]:
                self._places[parameter] = _places(parameter, sums)
            # DeepSpeed copies the new weights into this buffer and from there into the model.
            partition = zero.parallel_partitioned_bit16_groups[number][self._rank]
            zero.param_buffer_of_bit16_for_cpu_offload_groups[number] = partition
        zero.offload_gradient_dict.clear()  # its views would keep the replaced buffers alive
        zero.temp_grad_buffer_for_cpu_offload = zero.temp_grad_buffer_for_gpu_offload = None
        self._unwritten = set(self._places)
        self._factor = 1.0
        zero.process_gradients, zero.reduce_gradients = self._take, self._reduce
        zero.scaled_global_norm, zero.unscale_and_clip_grads = self._norm, self._note_factor
        zero.reset_cpu_buffers = lambda: None
        self._plain_step, zero._optimizer_step = zero._optimizer_step, self._step

    def _take(self, parameter: Tensor, group: int) -> None:
        """Called as each gradient is ready. Micro-steps add up in fp32."""
        if parameter.grad is not None:
            gradient = parameter.grad.to_dense().reshape(-1)
            for part, place in self._places[parameter]:
                place.copy_(gradient[part]) if parameter in self._unwritten else place.add_(gradient[part])
            self._unwritten.discard(parameter)
            parameter.grad = None

    def _reduce(self, pipeline_parallel: bool = False) -> None:
        """Leave the sum over the ranks, not the mean, in this rank's partitions."""
        for parameter in self._unwritten:
            for _, place in self._places[parameter]:
                place.zero_()
        self._unwritten = set(self._places)
        others = [rank for rank in range(self._ranks) if rank != self._rank]
        transfers = [dist.irecv(arrived, rank) for rank, arrived in zip(others, self._arrived, strict=True)]
        for transfer in [*transfers, *(dist.isend(self._sums[rank], rank) for rank in others)]:
            assert transfer is not None
            transfer.wait()
        for arrived in self._arrived:
            self._sums[self._rank] += arrived

    def _norm(self) -> Tensor:
        """In blocks, since one fp32 sum of millions of squares is neither exact nor spread over the threads."""
        own = self._sums[self._rank]
        blocks, rest = own.tensor_split([len(own) - len(own) % _NORM_BLOCK])
        squares = blocks.view(-1, _NORM_BLOCK).norm(dim=1).double().square().sum() + rest.double().square().sum()
        if self._ranks > 1:
            dist.all_reduce(squares)
        return (squares.sqrt() / self._ranks).float()

    def _note_factor(self, gradients: list[Tensor], scaled_norm: Tensor) -> None:
        scale, limit = self._zero.loss_scale, self._zero.clip_grad
        excess = (float(scaled_norm) / scale + 1e-6) / limit if limit else 1.0
        self._factor = 1 / (max(excess, 1.0) * scale * self._ranks)

    def _step(self, group: int) -> None:
        adam = self._zero.optimizer
        if not (hasattr(adam, "grad_scale_supported") and adam.grad_scale_supported()):
            self._masters[group].grad.mul_(self._factor)
            self._plain_step(group)
            return
        # CPU Adam can scale the gradient as it reads it.
        groups, adam.param_groups = adam.param_groups, [adam.param_groups[group]]
        try:
            adam.step(grad_scale=self._factor)
        finally:
            adam.param_groups = groups


def _places(parameter: Tensor, partitions: Tensor) -> list[tuple[slice, Tensor]]:
    """The parts of a flattened weight, each with its place in the partition that it falls into."""
    start, size, places = parameter.storage_offset(), partitions.shape[1], []
    for rank, partition in enumerate(partitions):
        low, high = max(start, rank * size), min(start + parameter.numel(), (rank + 1) * size)
        if low < high:
            places.append((slice(low - start, high - start), partition[low - rank * size : high - rank * size]))
    return places
