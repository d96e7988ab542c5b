"""Fused linear cross-entropy for a CPU in fp32 computes the logits one block of the vocabulary at a time.

A block stays in the CPU's cache from matmul to exp. Logits are (vocabulary, tokens), which makes the matmuls faster.
"""

from typing import Any

import torch
from torch import Tensor

from pretrain.model.main_grad import MainGrad

_WORDS_PER_BLOCK = 2048
# Below this, exp gives subnormal numbers, on which a CPU is many times slower.
_LOWEST_EXPONENT = -60.0


def summed_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, main_grad: MainGrad | None
) -> Tensor:
    """Return the summed loss, ignoring rows beyond the targets. The weight's gradient goes to `main_grad`, if given."""
    loss: Tensor = _CrossEntropy.apply(hidden, weight, bias, targets, main_grad)
    return loss


def _blocks(*tensors: Tensor) -> "zip[tuple[Tensor, ...]]":
    return zip(*(x.split(_WORDS_PER_BLOCK) for x in tensors), strict=True)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, main_grad: MainGrad | None
    ) -> Tensor:
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        exps = hidden.new_empty(len(weight), len(hidden))
        maxima, sums = [], []
        for block, rows, biases in _blocks(exps, weight, bias):
            maxima.append(torch.mm(rows, hidden.T, out=block).add_(biases[:, None]).amax(0))
            sums.append(block.sub_(maxima[-1]).clamp_(min=_LOWEST_EXPONENT).exp_().sum(0))
        log_total = (torch.stack(maxima) + torch.stack(sums).log()).logsumexp(0)
        # A block's exponentials times its scale are the probabilities.
        scales = (torch.stack(maxima) - log_total).exp()
        scales[:, len(targets) :] = 0
        ctx.main_grad = main_grad
        ctx.save_for_backward(hidden, weight, targets, exps, scales)
        target_logits = (hidden[: len(targets)] * weight[targets]).sum(1) + bias[targets]
        return (log_total[: len(targets)] - target_logits).sum()

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, exps, scales = ctx.saved_tensors
        main_grad = ctx.main_grad or MainGrad(torch.empty_like(weight))
        beta = 0 if main_grad.claim() else 1
        hidden_grad, bias_grad = torch.zeros_like(hidden), weight.new_empty(len(weight))
        parts = _blocks(exps, weight, main_grad.total, bias_grad)
        for scale, (block, rows, rows_grad, biases_grad) in zip(scales * loss_grad, parts, strict=True):
            torch.mv(block, scale, out=biases_grad)
            rows_grad.addmm_(block, hidden * scale[:, None], beta=beta)
            hidden_grad.addcmul_(block.T @ rows, scale[:, None])
        hidden_grad[: len(targets)] -= weight[targets] * loss_grad
        main_grad.total.index_add_(0, targets, hidden[: len(targets)] * -loss_grad)
        bias_grad.index_add_(0, targets, -loss_grad.expand(len(targets)))
        weight_grad = None if ctx.main_grad else main_grad.total
        return hidden_grad, weight_grad, bias_grad if ctx.needs_input_grad[2] else None, None, None
