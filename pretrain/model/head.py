"""The vocabulary projection and its loss, in one buffer: the logits become their own gradient, in place."""

from typing import Any

import torch
from torch import Tensor

_ELEMENTS_PER_CHUNK = {"cpu": 2**18, "cuda": 2**25}
# Most probabilities are below fp16's smallest normal number, so they are stored this much larger.
_FP16_HEADROOM = 1024.0


def summed_cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    loss: Tensor = _CrossEntropy.apply(hidden, weight, bias, targets)
    return loss


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
        ctx.headroom = _FP16_HEADROOM if hidden.dtype == torch.float16 else 1.0
        logits = torch.nn.functional.linear(hidden, weight, bias)
        loss = torch.zeros((), device=hidden.device)
        rows = max(1, _ELEMENTS_PER_CHUNK.get(hidden.device.type, 2**25) // len(weight))
        for chunk, answers in zip(logits.split(rows), targets[:, None].split(rows), strict=True):
            exact = chunk.float()
            torch.log_softmax(exact, -1, out=exact)
            right = exact.gather(1, answers)
            loss -= right.sum()
            exact.exp_().scatter_(1, answers, right.expm1())
            if exact is not chunk:
                torch.mul(exact, ctx.headroom, out=chunk)
        ctx.save_for_backward(hidden, weight, logits)
        return loss

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, logits_grad = ctx.saved_tensors
        # The factor goes onto the small operands, which spares a pass over the large ones.
        factor = loss_grad / ctx.headroom
        bias_grad = None
        if ctx.needs_input_grad[2]:
            bias_grad = logits_grad.T @ factor.to(hidden.dtype).repeat(len(hidden))
        return (logits_grad @ weight) * factor, logits_grad.T @ (hidden * factor), bias_grad, None
