"""Fused linear cross-entropy needs one buffer, because the logits turn into their own gradient in place."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.model.packing import aligned

_ELEMENTS_PER_CHUNK = 2**24
# Most probabilities are below fp16's smallest normal number, so they are stored this much larger.
_FP16_HEADROOM = 1024.0


def with_aligned_vocabulary(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Append entries of no probability, since rows of 50,265 logits are misaligned for a GPU's fast matmul kernels."""
    extra = aligned(len(weight)) - len(weight)
    if not extra:
        return weight, bias
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    # Half of the lowest number stays finite when softmax subtracts the largest logit.
    return F.pad(weight, (0, 0, 0, extra)), F.pad(bias, (0, extra), value=torch.finfo(bias.dtype).min / 2)


def summed_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, is_chunked: bool = True
) -> Tensor:
    """Return the summed loss, ignoring the rows of `hidden` beyond the targets."""
    loss: Tensor = _CrossEntropy.apply(hidden, weight, bias, targets, is_chunked)
    return loss


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, is_chunked: bool
    ) -> Tensor:
        is_fp16 = hidden.dtype == torch.float16
        ctx.headroom = _FP16_HEADROOM if is_fp16 else 1.0
        logits = F.linear(hidden, weight, bias)
        logits[len(targets) :] = 0
        loss = torch.zeros((), device=hidden.device)
        rows = max(1, _ELEMENTS_PER_CHUNK // len(weight) if is_chunked else len(targets))
        for chunk, labels in zip(logits[: len(targets)].split(rows), targets.split(rows), strict=True):
            probs = chunk.float() if is_fp16 else chunk
            at_targets = (torch.arange(len(labels), device=hidden.device), labels)
            target_probs = torch.softmax(probs, -1, out=probs)[at_targets]
            # Rounding leaves nothing of 1 - p when p is near 1, so that is taken as the sum of the other probabilities.
            probs[at_targets] = torch.zeros_like(target_probs)
            other_probs = probs.sum(-1)
            probs[at_targets] = -other_probs
            # A probability too small for fp32 counts as 87 nats. Its gradient is exact.
            log_probs = target_probs.float().clamp(min=torch.finfo(torch.float32).tiny).log()
            loss -= torch.where(target_probs > 0.5, torch.log1p(-other_probs.float()), log_probs).sum()
            if is_fp16:
                torch.mul(probs, ctx.headroom, out=chunk)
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
        return (logits_grad @ weight) * factor, logits_grad.T @ (hidden * factor), bias_grad, None, None
