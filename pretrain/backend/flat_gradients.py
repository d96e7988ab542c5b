"""This module shortens DeepSpeed's step for ZeRO 1 with offload on a CPU, with a flat gradient buffer.

There the device is the host, yet DeepSpeed stages each gradient through buckets, an fp64 copy and offload buffers:
a dozen passes over memory, which take longer than a small batch. Here a gradient is written once, into the fp32
buffer that Adam reads. The partitions, the state and the checkpoints stay DeepSpeed's own.
"""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pretrain.backend import compat
from pretrain.model.main_grad import MainGrad, MainGrads

_NORM_BLOCK = 4096
_GATHER = "all_gather_dp_groups"
_INTERNALS = (
    "process_gradients reduce_gradients scaled_global_norm unscale_and_clip_grads reset_cpu_buffers _optimizer_step "
    "single_partition_of_fp32_groups bit16_groups parallel_partitioned_bit16_groups offload_gradient_dict overlap_comm "
    "param_buffer_of_bit16_for_cpu_offload_groups temp_grad_buffer_for_cpu_offload temp_grad_buffer_for_gpu_offload "
    "loss_scale clip_grad optimizer"
)


def applies(engine: Any) -> bool:
    is_plain_stage_one = engine.zero_optimization_stage() == 1 and engine.mp_world_size == 1
    if not (is_plain_stage_one and engine.device.type == "cpu" and engine.zero_cpu_offload()):
        return False
    if engine.config.get("communication_data_type", "fp32") != "fp32":
        return False
    module = sys.modules[type(engine.optimizer).__module__]
    missing = compat.first_missing(engine.optimizer, _INTERNALS) or compat.first_missing(module, _GATHER)
    if not compat.allows_fast_step(missing):
        return False
    masters = engine.optimizer.single_partition_of_fp32_groups
    return all(master.dtype == torch.float32 for master in masters) and not engine.optimizer.overlap_comm


class FlatGradients:
    """It replaces the gradient handling of one ZeRO optimizer, and of no other."""

    def __init__(self, zero: Any) -> None:
        self._zero, self._rank, self._ranks = zero, dist.get_rank(), dist.get_world_size()
        self._others = [rank for rank in range(self._ranks) if rank != self._rank]
        self._masters = zero.single_partition_of_fp32_groups
        self._sums = [torch.zeros(self._ranks, master.numel()) for master in self._masters]
        self._arrived = [torch.empty(self._ranks - 1, master.numel()) for master in self._masters]
        self._main_grads = MainGrads()
        for number, sums in enumerate(self._sums):
            self._masters[number].grad = sums[self._rank]
            for parameter in zero.bit16_groups[number]:
                total = sums.view(-1).narrow(0, parameter.storage_offset(), parameter.numel())
                self._main_grads[parameter] = MainGrad(total.view(parameter.shape))
                self._main_grads[parameter].attach_to(parameter)
            # DeepSpeed copies the new weights into this buffer and from there into the model.
            partition = zero.parallel_partitioned_bit16_groups[number][self._rank]
            zero.param_buffer_of_bit16_for_cpu_offload_groups[number] = partition
        zero.offload_gradient_dict.clear()  # its views would keep the replaced buffers alive
        zero.temp_grad_buffer_for_cpu_offload = zero.temp_grad_buffer_for_gpu_offload = None
        self._factor = 1.0
        zero.process_gradients, zero.reduce_gradients = self._main_grads.take, self._reduce
        zero.scaled_global_norm, zero.unscale_and_clip_grads = self._norm, self._note_factor
        zero.reset_cpu_buffers = lambda: None
        self._plain_step, zero._optimizer_step = zero._optimizer_step, self._step
        zero.step = compat.replacing(sys.modules[type(zero).__module__], _GATHER, self._all_gather_weights)(zero.step)

    def _reduce(self, pipeline_parallel: bool = False) -> None:
        """Reduce-scatter the gradient, leaving the sum over the ranks and not the mean."""
        self._main_grads.end_step()
        for sums, arrived in zip(self._sums, self._arrived, strict=True):
            self._swap([sums[rank] for rank in self._others], list(arrived))
            for part in arrived:
                sums[self._rank] += part

    def _all_gather_weights(self, partitioned_param_groups: list[list[Tensor]], **unused: Any) -> None:
        """Gather the new weights in place, where gloo's all-gather goes through a fresh buffer."""
        for parts in partitioned_param_groups:
            self._swap([parts[self._rank]] * len(self._others), [parts[rank] for rank in self._others])

    def _swap(self, outgoing: list[Tensor], incoming: list[Tensor]) -> None:
        """Each list has a tensor for each other rank."""
        transfers = [dist.irecv(part, rank) for rank, part in zip(self._others, incoming, strict=True)]
        transfers += [dist.isend(part, rank) for rank, part in zip(self._others, outgoing, strict=True)]
        for transfer in transfers:
            assert transfer is not None
            transfer.wait()

    def _norm(self) -> Tensor:
        squares = torch.stack([_summed_squares(sums[self._rank]) for sums in self._sums]).sum()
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


def _summed_squares(values: Tensor) -> Tensor:
    """Sum in blocks, since one fp32 sum of millions of squares is neither exact nor spread over the threads."""
    blocks, rest = values.tensor_split([len(values) - len(values) % _NORM_BLOCK])
    squares: Tensor = blocks.view(-1, _NORM_BLOCK).norm(dim=1).double().square().sum()
    return squares + rest.double().square().sum()
