"""The CPU's way: plain matrix products, sequence by sequence, which beat the fused kernel."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pretrain.model.attention.pattern import Pattern
from pretrain.model.dropout import MaskSource
from pretrain.model.packing import Packed
from pretrain.model.rounding import round_up

_QUERIES_PER_BLOCK = 128
_SIZES_PER_DOUBLING = 4


@dataclass(frozen=True)
class _Block:
    """Some rows of the query, and the keys that any of them may see.

    Both ranges are rounded up, into whatever tokens follow. The surplus gets a weight of zero.
    """

    first_query: int
    first_key: int
    queries: int
    keys: int
    rounded_queries: int
    rounded_keys: int
    bias: Tensor | None

    def of_queries(self, by_head: Tensor) -> Tensor:
        return by_head.narrow(1, self.first_query, self.rounded_queries)

    def of_keys(self, by_head: Tensor) -> Tensor:
        return by_head.narrow(1, self.first_key, self.rounded_keys)


def attend(query: Tensor, key: Tensor, value: Tensor, packed: Packed, pattern: Pattern, only_predicted: bool) -> Tensor:
    blocks = packed.plan(
        ("blocks", pattern.window, pattern.causal, only_predicted),
        lambda: _plan(packed, pattern, only_predicted, query.dtype),
    )
    output: Tensor = _Attention.apply(query, key, value, blocks, pattern)
    return output


def _plan(packed: Packed, pattern: Pattern, only_predicted: bool, dtype: torch.dtype) -> list[_Block]:
    places = packed.batch.predicted if only_predicted else np.arange(len(packed.batch.ids))
    bounds = np.searchsorted(places, np.append(packed.starts, len(packed.batch.ids))).tolist()
    blocks = []
    for number, (start, length) in enumerate(zip(packed.starts.tolist(), packed.lengths.tolist(), strict=True)):
        reach = length if pattern.window is None else pattern.window
        is_limited = pattern.causal or reach < length - 1
        most = _QUERIES_PER_BLOCK if is_limited else length
        for first in range(bounds[number], bounds[number + 1], most):
            own = places[first : min(first + most, bounds[number + 1])]
            low = max(start, int(own[0]) - reach)
            high = min(start + length, int(own[-1]) + 1 + (0 if pattern.causal else reach))
            allowed = pattern.allows(torch.from_numpy(own), torch.arange(low, high)) if is_limited else None
            sizes = (len(own), high - low)
            rows, columns = (round_up(size, _SIZES_PER_DOUBLING) for size in sizes)
            bias = None
            if allowed is not None:
                bias = torch.full((rows, columns), -math.inf, dtype=dtype)
                bias[: sizes[0], : sizes[1]].masked_fill_(allowed, 0)
            blocks.append(_Block(first, low, *sizes, rows, columns, bias))
    return blocks


def _by_head(tokens: Tensor, room: int, factor: float = 1.0) -> Tensor:
    """(heads, room, head size), with zeros after the tokens."""
    result = tokens.new_empty(tokens.shape[1], room, tokens.shape[2])
    result[:, len(tokens) :] = 0
    if factor == 1:
        result[:, : len(tokens)] = tokens.transpose(0, 1)
    else:
        torch.mul(tokens.transpose(0, 1), factor, out=result[:, : len(tokens)])
    return result


def _by_token(by_head: Tensor, count: int, factor: float = 1.0) -> Tensor:
    tokens = by_head[:, :count].transpose(0, 1)
    return tokens.contiguous() if factor == 1 else torch.mul(tokens, factor, out=tokens.new_empty(tokens.shape))


class _Attention(torch.autograd.Function):
    """One node for all blocks: autograd's own slicing would fill a whole batch with zeros for each sequence.

    Blocks are in order, so the surplus rows that one writes are overwritten by those after it.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[_Block], pattern: Pattern) -> Tensor:
        masks = MaskSource(pattern.dropout) if pattern.dropout else None
        q = _by_head(query, round_up(max(x.first_query + x.rounded_queries for x in blocks), 16), pattern.scale)
        room = round_up(max(len(key), *(x.first_key + x.rounded_keys for x in blocks)), 16)
        k, v, out = _by_head(key, room), _by_head(value, room), torch.empty_like(q)
        stored = []
        for block in blocks:
            weights = torch.bmm(block.of_queries(q), block.of_keys(k).mT)
            if block.bias is not None:
                weights += block.bias
            elif block.keys < block.rounded_keys:
                weights[:, :, block.keys :] = -math.inf
            torch.softmax(weights, -1, out=weights)
            if block.queries < block.rounded_queries:
                weights[:, block.queries :] = 0
            kept = masks.applied(weights) if masks else weights
            block.of_queries(out).copy_(torch.bmm(kept, block.of_keys(v)))
            if any(ctx.needs_input_grad):
                stored += [weights, kept]
        ctx.blocks, ctx.keys, ctx.scale, ctx.kept_scale = blocks, len(key), pattern.scale, masks.scale if masks else 1.0
        output = _by_token(out, len(query), ctx.kept_scale)
        ctx.save_for_backward(q, k, v, output, *stored)
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, *stored = ctx.saved_tensors
        dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        dout = _by_head(output_grad, q.shape[1], ctx.kept_scale)
        # Softmax's backward needs each row's sum of weight x gradient, which equals this much smaller sum.
        sums = _by_head((output_grad * output).sum(-1, keepdim=True), q.shape[1])
        for block, weights, kept in zip(ctx.blocks, stored[::2], stored[1::2], strict=True):
            own_dout = block.of_queries(dout)
            block.of_keys(dv).add_(torch.bmm(kept.mT, own_dout))
            scores_grad = torch.bmm(own_dout, block.of_keys(v).mT)
            scores_grad.mul_(kept).addcmul_(weights, block.of_queries(sums), value=-1)
            block.of_queries(dq).copy_(torch.bmm(scores_grad, block.of_keys(k)))
            block.of_keys(dk).add_(torch.bmm(scores_grad.mT, block.of_queries(q)))
        return _by_token(dq, len(output), ctx.scale), _by_token(dk, ctx.keys), _by_token(dv, ctx.keys), None, None
