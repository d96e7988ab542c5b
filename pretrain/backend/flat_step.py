"""This module takes the place of DeepSpeed's step under ZeRO 1, with a flat gradient buffer for each parameter group.

DeepSpeed stages each gradient through buckets and copies, and waits for a GPU several times a step. Here a gradient is
written once, and its group is reduce-scattered while the backward pass goes on, as in Megatron-LM's distributed
optimizer. The partitions, the optimizer's state and the checkpoints stay DeepSpeed's own.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pretrain.distributed.collectives import collectives_for
from pretrain.model.main_grad import MainGrad, MainGrads
from pretrain.model.packed_model import PackedModel

_NORM_BLOCK = 4096
_ELEMENTS_PER_COPY = 2**26  # each copy to the host is first converted to fp32 on the device
# A bucket is about as large as those of torch's DDP, unless a rank's part of it would be too small to send fast.
_BUCKET_ELEMENTS, _BUCKET_ELEMENTS_PER_RANK = 2**24, 2**18


def applies(config: dict[str, Any]) -> bool:
    return not config.keys() & {"tensor_parallel", "communication_data_type"}


def bucket_size(ranks: int, largest: float) -> float:
    """Return the most elements of a parameter group. One rank has nothing to overlap."""
    return math.inf if ranks == 1 else min(largest, max(_BUCKET_ELEMENTS, _BUCKET_ELEMENTS_PER_RANK * ranks))


@dataclass
class _Bucket:
    weights: Tensor  # flat, in the model's precision
    sums: Tensor  # their gradient
    master: Tensor  # this rank's part of the weights, in fp32
    staging: Tensor | None  # on the host, for offloaded weights on their way back
    main_grads: MainGrads = field(default_factory=MainGrads)
    arrived: int = 0  # gradients of the last micro-step


class FlatStep:
    """It replaces the gradient handling and the step of one ZeRO optimizer, and of no other."""

    def __init__(self, engine: Any, model: PackedModel) -> None:
        self._zero = zero = engine.optimizer
        self._is_last_micro_step, self._ranks = engine.is_gradient_accumulation_boundary, dist.get_world_size()
        self._collectives = collectives_for(engine.device)
        # A loss scale and an offloaded optimizer live on the host, which must then know of an overflow at once.
        self.skips_on_device = not (engine.fp16_enabled() or zero.cpu_offload)
        is_direct = model.kernels.sparse_gradients
        dtype = (
            torch.float32 if is_direct or engine.gradient_accumulation_steps() > 1 else zero.bit16_groups_flat[0].dtype
        )
        self._terms = 1 if dtype == torch.float16 else self._ranks  # fp16 is averaged first, lest the sum overflow
        while zero._grad_acc_hooks:
            zero._grad_acc_hooks.pop().remove()
        places = {weight: place for place, weight in enumerate(model.parameters())}
        # The backward pass is done with a bucket when it reaches the weight that the model uses first.
        order = sorted(range(len(zero.bit16_groups)), key=lambda x: -min(map(places.__getitem__, zero.bit16_groups[x])))
        self._buckets = [self._bucket(number, dtype, is_direct) for number in order]
        self._started = 0
        self._reductions: list[Callable[[], object]] = []
        if zero.cpu_offload:
            zero.offload_gradient_dict.clear()  # its views would keep the replaced buffers alive
            zero.temp_grad_buffer_for_cpu_offload = zero.temp_grad_buffer_for_gpu_offload = None
            zero.param_buffer_of_bit16_for_cpu_offload_groups.clear()
        zero.reduce_gradients, zero.step, zero.use_grad_accum_attribute = self._reduce, self._step, False

    def _bucket(self, number: int, dtype: torch.dtype, is_direct: bool) -> _Bucket:
        zero = self._zero
        weights, master = zero.bit16_groups_flat[number].detach(), zero.single_partition_of_fp32_groups[number]
        is_away = master.device != weights.device
        staging = zero.param_buffer_of_bit16_for_cpu_offload_groups[number] if is_away else None
        bucket = _Bucket(weights, torch.zeros_like(weights, dtype=dtype), master, staging)
        if not is_away:
            master.grad = self._collectives.own(bucket.sums) if dtype == master.dtype else torch.zeros_like(master)
        for weight in zero.bit16_groups[number]:
            total = bucket.sums.narrow(0, weight.storage_offset(), weight.numel()).view(weight.shape)
            bucket.main_grads[weight] = MainGrad(total)
            if is_direct:
                bucket.main_grads[weight].attach_to(weight)
            zero._grad_acc_hooks.append(weight.register_post_accumulate_grad_hook(lambda x: self._take(bucket, x)))
        return bucket

    def _take(self, bucket: _Bucket, weight: Tensor) -> None:
        bucket.main_grads.take(weight)
        bucket.arrived += self._is_last_micro_step()
        # All ranks start the buckets in one order, even where a batch leaves a weight without a gradient.
        while self._started < len(self._buckets):
            if (bucket := self._buckets[self._started]).arrived < len(bucket.main_grads):
                return
            self._start_next()

    def _start_next(self) -> None:
        bucket = self._buckets[self._started]
        self._started += 1
        bucket.main_grads.end_step()
        if self._ranks > 1:
            sums = bucket.sums if self._terms > 1 else bucket.sums.div_(self._ranks)
            self._reductions.append(self._collectives.start_reduce_scatter(sums))

    def _reduce(self, pipeline_parallel: bool = False) -> None:
        while self._started < len(self._buckets):
            self._start_next()
        for finish in self._reductions:
            finish()
        self._started, self._reductions = 0, []
        for bucket in self._buckets:
            assert bucket.arrived <= len(bucket.main_grads), "a gradient came after its bucket had been sent"
            bucket.arrived, own, gradient = 0, self._collectives.own(bucket.sums), bucket.master.grad
            assert gradient is not None
            if (own.dtype, own.device) != (gradient.dtype, gradient.device):
                for target, source in zip(*(x.split(_ELEMENTS_PER_COPY) for x in (gradient, own)), strict=True):
                    target.copy_(source, non_blocking=True)

    @torch.no_grad()
    def _step(self, closure: None = None) -> None:
        zero, scale = self._zero, self._zero.loss_scale * self._terms
        norm = self._norm() / scale
        if self.skips_on_device:
            zero.optimizer.found_inf = (~norm.isfinite()).float()
        else:
            # This waits for the device, and so for the offloaded gradients too.
            on_host = norm.cpu()
            norm, zero.overflow = on_host if zero.cpu_offload else norm, not math.isfinite(on_host)
            zero._update_scale(zero.overflow)
        zero._global_grad_norm = norm
        if self.skips_on_device or not zero.overflow:
            excess = ((norm + 1e-6) / zero.clip_grad).clamp(min=1) if zero.clip_grad else torch.ones_like(norm)
            self._update(excess * scale)

    def _norm(self) -> Tensor:
        """Sum in blocks, since one fp32 sum of millions of squares is neither exact nor spread over the threads."""
        norms = []
        for own in (self._collectives.own(bucket.sums) for bucket in self._buckets):
            blocks, rest = own.tensor_split([len(own) - len(own) % _NORM_BLOCK])
            for rows in (blocks.view(-1, _NORM_BLOCK), rest[None]):
                norms.append(torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32))
        squares = torch.cat(norms).double().square().sum()
        if self._ranks > 1:
            dist.all_reduce(squares)
        return squares.sqrt().float()

    def _update(self, divisor: Tensor) -> None:
        """Both Adams can scale the gradient as they read it."""
        optimizer = self._zero.optimizer
        if isinstance(optimizer, torch.optim.AdamW):
            optimizer.grad_scale = divisor  # type: ignore[attr-defined]
            optimizer.step()
        elif optimizer.grad_scale_supported():
            optimizer.step(grad_scale=1 / float(divisor))
        else:
            torch._foreach_div_([bucket.master.grad for bucket in self._buckets], float(divisor))  # type: ignore[misc]
            optimizer.step()
        for bucket in self._buckets:
            updated = bucket.master if bucket.staging is None else bucket.staging.copy_(bucket.master)
            self._collectives.own(bucket.weights).copy_(updated, non_blocking=True)
            if self._ranks > 1:
                self._collectives.all_gather(bucket.weights)
