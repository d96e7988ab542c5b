"""Without ZeRO, every rank has all the weights, gradients and moments, as in plain data parallelism."""

import math
from typing import Any

import torch
from torch import Tensor

from pretrain.backend import compat
from pretrain.backend.stages.base import Place, Stage


class Zero0(Stage):
    is_sharded = False

    @property
    def _has_masters(self) -> bool:
        """In fp32 the weights are their own masters, and DeepSpeed doesn't wrap the optimizer."""
        return self._engine.optimizer is not self._engine.basic_optimizer

    def _locate(self, parameter: Any) -> Place:
        master, optimizer = parameter, self._engine.optimizer
        if self._has_masters:
            groups = zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True)
            pairs = (pair for halves, masters in groups for pair in zip(halves, masters, strict=True))
            master = next(master for half, master in pairs if half is parameter)
        return Place(master, 0, parameter.numel(), 0)

    def publish_masters(self) -> None:
        for name, parameter in self._engine.module.named_parameters():
            parameter.copy_(self.shards[name].master)

    @property
    def missing_loss_scale(self) -> float:
        """fp16's gradient is divided by the loss scale, but `backward` never multiplies the loss by it."""
        return float(compat.loss_scaler(self._engine).cur_scale) if self._engine.fp16_enabled() else 1.0

    def finish_step(self) -> Tensor | float:
        if self._has_masters:
            return super().finish_step()
        norm = self._clip_or_drop_gradient()
        self._engine.step()
        return norm

    def _clip_or_drop_gradient(self) -> float:
        """Clip the gradient and return its norm, which DeepSpeed leaves undone in fp32."""
        ctx, model = self._ctx, self._engine.module
        own = [x.master.grad for x in self.shards.values() if ctx.tensor_rank == 0 or x.fragment.slices > 1]
        norms = torch.stack([torch.linalg.vector_norm(x, dim=-1).double().norm() for x in own if x is not None])
        squares = float(norms.square().sum())
        if ctx.tensor_size > 1:
            squares = float(ctx.all_gather_floats([squares])[: ctx.tensor_size].sum())
        norm = math.sqrt(squares)
        if not math.isfinite(norm):
            model.zero_grad()
        elif limit := self._config["gradient_clipping"]:
            torch.nn.utils.clip_grads_with_norm_(model.parameters(), limit, torch.tensor(norm))
        return norm
