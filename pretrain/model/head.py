"""The vocabulary projection and its loss, in one buffer: the logits become their own gradient, in place."""

from typing import Any

import torch
from torch import Tensor

_ELEMENTS_PER_CHUNK = 2**24
# Most probabilities are below fp16's smallest normal number, so they are stored this much larger.
_FP16_HEADROOM = 1024.0


def summed_cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """Rows of `hidden` beyond the targets are filler."""
    loss: Tensor = _CrossEntropy.apply(hidden, weight, bias, targets)
    return loss


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
        is_fp16 = hidden.dtype == torch.float16
        ctx.headroom = _FP16_HEADROOM if is_fp16 else 1.0
        logits = torch.nn.functional.linear(hidden, weight, bias)
        logits[len(targets) :] = 0
        loss = torch.zeros((), device=hidden.device)
        rows = max(1, _ELEMENTS_PER_CHUNK // len(weight))
        for chunk, answers in zip(logits[: len(targets)].split(rows), targets.split(rows), strict=True):
            shares = chunk.float() if is_fp16 else chunk
            places = (torch.arange(len(answers), device=hidden.device), answers)
            right = torch.softmax(shares, -1, out=shares)[places]
            # A share too small for fp32 counts as 87 nats. Its gradient is exact.
            loss -= right.float().clamp(min=torch.finfo(torch.float32).tiny).log().sum()
            shares[places] = right - 1
            if is_fp16:
                torch.mul(shares, ctx.headroom, out=chunk)
        ctx.save_for_backward(hidden, weight, logits)
        return loss

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, logits_grad = ctx.saved_tensors
        # The factor goes onto the small operands, which spares a pass over the large ones.
        factor = loss_grad / ctx.headroom
        bias_grad = None
        if ctx.needs_input_grad[2]:
            bias_grad = (factor.to(hidden.dtype).repeat(1, len(hidden)) @ logits_grad)[0]
        return (logits_grad @ weight) * factor, logits_grad.T @ (hidden * factor), bias_grad, None
