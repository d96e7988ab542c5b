"""The CPU's way: plain matrix products, sequence by sequence, which beat the fused kernel and waste nothing."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pretrain.model.attention.pattern import Pattern
from pretrain.model.dropout import MaskSource
from pretrain.model.packing import Packed

_QUERIES_PER_BLOCK = 128


@dataclass(frozen=True)
class _Block:
    """Some rows of the query, and the keys that any of them may see."""

    queries: slice
    keys: slice
    bias: Tensor | None


def attend(query: Tensor, key: Tensor, value: Tensor, packed: Packed, pattern: Pattern, only_predicted: bool) -> Tensor:
    blocks = packed.plan(
        ("blocks", pattern.window, pattern.causal, only_predicted),
        lambda: _plan(packed, pattern, only_predicted, query.dtype),
    )
    output: Tensor = _Attention.apply(query * pattern.scale, key, value, blocks, pattern.dropout)
    return output


def _plan(packed: Packed, pattern: Pattern, only_predicted: bool, dtype: torch.dtype) -> list[_Block]:
    places = packed.batch.predicted if only_predicted else np.arange(len(packed.batch.ids))
    bounds = np.searchsorted(places, np.append(packed.starts, len(packed.batch.ids))).tolist()
    blocks = []
    for number, (start, length) in enumerate(zip(packed.starts.tolist(), packed.lengths.tolist(), strict=True)):
        reach = length if pattern.window is None else pattern.window
        is_limited = pattern.causal or reach < length - 1
        for first in range(bounds[number], bounds[number + 1], _QUERIES_PER_BLOCK if is_limited else length):
            rows = slice(first, min(first + (_QUERIES_PER_BLOCK if is_limited else length), bounds[number + 1]))
            low = max(start, int(places[rows][0]) - reach)
            high = min(start + length, int(places[rows][-1]) + 1 + (0 if pattern.causal else reach))
            allowed = pattern.allows(torch.from_numpy(places[rows]), torch.arange(low, high)) if is_limited else None
            bias = None if allowed is None else torch.where(allowed, 0.0, -math.inf).to(dtype)
            blocks.append(_Block(rows, slice(low, high), bias))
    return blocks


class _Attention(torch.autograd.Function):
    """One node for all blocks: autograd's own slicing would fill a whole batch with zeros for each sequence."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[_Block], rate: float) -> Tensor:
        masks = MaskSource(rate) if rate else None
        output = torch.empty_like(query)
        q, k, v, out = (x.transpose(0, 1) for x in (query, key, value, output))
        stored = []
        for block in blocks:
            weights = torch.bmm(q[:, block.queries], k[:, block.keys].mT)
            if block.bias is not None:
                weights += block.bias
            torch.softmax(weights, -1, out=weights)
            kept = masks.like(weights).mul_(weights) if masks else weights
            out[:, block.queries] = torch.bmm(kept, v[:, block.keys])
            if any(ctx.needs_input_grad):
                stored += [weights, kept]
        ctx.blocks, ctx.scale = blocks, masks.scale if masks else 1.0
        if masks:
            output *= masks.scale
        ctx.save_for_backward(query, key, value, output, *stored)
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, *stored = ctx.saved_tensors
        grads = torch.empty_like(query), key.new_zeros(key.shape), value.new_zeros(value.shape)
        # Softmax's backward needs each row's sum of weight x gradient, which equals this much smaller sum.
        row_sums = (output_grad * output).sum(-1, keepdim=True)
        q, k, v, dq, dk, dv, dout, sums = (
            x.transpose(0, 1) for x in (query, key, value, *grads, output_grad * ctx.scale, row_sums)
        )
        for block, weights, kept in zip(ctx.blocks, stored[::2], stored[1::2], strict=True):
            rows, keys = block.queries, block.keys
            dv[:, keys].add_(torch.bmm(kept.mT, dout[:, rows]))
            scores_grad = torch.bmm(dout[:, rows], v[:, keys].mT).mul_(kept).addcmul_(weights, sums[:, rows], value=-1)
            dq[:, rows] = torch.bmm(scores_grad, k[:, keys])
            dk[:, keys].add_(torch.bmm(scores_grad.mT, q[:, rows]))
        return *grads, None, None
