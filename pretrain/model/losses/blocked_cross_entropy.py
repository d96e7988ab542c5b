"""Fused linear cross-entropy for a CPU in fp32 computes the logits one block of the vocabulary at a time.

A block stays in the CPU's cache from matmul to exp. Logits are (vocabulary, tokens), which makes the matmuls faster.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.model.main_grad import MainGrad

_WORDS_PER_BLOCK = 2048
# Below this, exp gives subnormal numbers, on which a CPU is many times slower.
_LOWEST_EXPONENT = -60.0
_LEFT_OUT = -1e30  # finite, since a block may hold nothing but a target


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
        maxima, sums, homes = [], [], targets // _WORDS_PER_BLOCK
        # The targets are left out of the sums, so that 1 - p keeps its digits when p is near 1.
        for number, (block, rows, biases) in enumerate(_blocks(exps, weight, bias)):
            torch.mm(rows, hidden.T, out=block).add_(biases[:, None])
            tokens = (homes == number).nonzero()[:, 0]
            exps[targets[tokens], tokens] = _LEFT_OUT
            maxima.append(block.amax(0))
            sums.append(block.sub_(maxima[-1]).clamp_(min=_LOWEST_EXPONENT).exp_().sum(0))
        log_others = (torch.stack(maxima) + torch.stack(sums).log()).logsumexp(0)
        log_odds = log_others[: len(targets)] - (hidden[: len(targets)] * weight[targets]).sum(1) - bias[targets]
        missing = F.pad(log_odds.sigmoid(), (0, len(hidden) - len(targets)))
        # A block's exponentials times its scale are the probabilities.
        scales = (torch.stack(maxima) - log_others).exp() * missing
        ctx.main_grad = main_grad
        ctx.save_for_backward(hidden, weight, targets, exps, scales, missing[: len(targets)])
        return F.softplus(log_odds).sum()

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, exps, scales, missing = ctx.saved_tensors
        main_grad = ctx.main_grad or MainGrad(torch.empty_like(weight))
        beta = 0 if main_grad.claim() else 1
        hidden_grad, bias_grad = torch.zeros_like(hidden), weight.new_empty(len(weight))
        parts = _blocks(exps, weight, main_grad.total, bias_grad)
        for scale, (block, rows, rows_grad, biases_grad) in zip(scales * loss_grad, parts, strict=True):
            torch.mv(block, scale, out=biases_grad)
            rows_grad.addmm_(block, hidden * scale[:, None], beta=beta)
            hidden_grad.addcmul_(block.T @ rows, scale[:, None])
        target_grad = missing * -loss_grad
        hidden_grad[: len(targets)].addcmul_(weight[targets], target_grad[:, None])
        main_grad.total.index_add_(0, targets, hidden[: len(targets)] * target_grad[:, None])
        bias_grad.index_add_(0, targets, target_grad)
        weight_grad = None if ctx.main_grad else main_grad.total
        return hidden_grad, weight_grad, bias_grad if ctx.needs_input_grad[2] else None, None, None
