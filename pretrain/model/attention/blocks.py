"""Blockwise attention uses plain batched matmuls, which on a CPU allow dropout and stack short sequences."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pretrain.model.dropout import MaskSource, as_mask
from pretrain.model.packing import AttentionPattern, PackedBatch, round_up

_QUERIES_PER_BLOCK = 128
_SIZES_PER_DOUBLING = 4
# Up to this many scores per head, a matmul's call overhead exceeds its arithmetic.
_LARGEST_STACKED = 64 * 64
_FEWEST_STACKED = 3


@dataclass(frozen=True)
class Block:
    """A block is a range of queries and the keys that they attend to. Padding up to `shape` gets zero weight."""

    first_query: int
    first_key: int
    queries: int
    keys: int
    shape: tuple[int, int]  # the queries and keys, rounded up
    bias: Tensor | None

    def query_rows(self, by_head: Tensor) -> Tensor:
        return by_head.narrow(1, self.first_query, self.shape[0])

    def key_rows(self, by_head: Tensor) -> Tensor:
        return by_head.narrow(1, self.first_key, self.shape[1])

    def set_queries(self, by_head: Tensor, values: Tensor) -> None:
        self.query_rows(by_head).copy_(values)

    def add_to_keys(self, by_head: Tensor, values: Tensor) -> None:
        self.key_rows(by_head).add_(values)

    def softmax_(self, scores: Tensor) -> None:
        if self.bias is not None:
            scores += self.bias
        elif self.keys < self.shape[1]:
            scores[:, :, self.keys :] = -math.inf
        torch.softmax(scores, -1, out=scores)
        if self.queries < self.shape[0]:
            scores[:, self.queries :] = 0


class Stack:
    """A stack batches small blocks of one shape into one product, of (heads x blocks, rows, columns)."""

    def __init__(self, blocks: list[Block], plan: "BlockPlan", dtype: torch.dtype) -> None:
        rows, columns = self._shape = blocks[0].shape
        first_query, first_key, queries, keys = np.array(
            [(x.first_query, x.first_key, x.queries, x.keys) for x in blocks]
        ).T[:, :, None]
        is_query, is_key = np.arange(rows) < queries, np.arange(columns) < keys
        self._queries = _row_indices(first_query, is_query, plan.query_capacity, plan.heads)
        self._keys = _row_indices(first_key, is_key, plan.key_capacity, plan.heads)
        self._is_query = torch.from_numpy(is_query[:, :, None]).to(dtype)
        self._bias = torch.zeros(len(blocks), rows, columns, dtype=dtype)
        self._bias.masked_fill_(torch.from_numpy(~is_key[:, None]), -math.inf)
        for bias, block in zip(self._bias, blocks, strict=True):
            if block.bias is not None:
                bias[: block.queries] = block.bias[: block.queries]

    def query_rows(self, by_head: Tensor) -> Tensor:
        return by_head.flatten(0, 1).index_select(0, self._queries).unflatten(0, (-1, self._shape[0]))

    def key_rows(self, by_head: Tensor) -> Tensor:
        return by_head.flatten(0, 1).index_select(0, self._keys).unflatten(0, (-1, self._shape[1]))

    def set_queries(self, by_head: Tensor, values: Tensor) -> None:
        by_head.flatten(0, 1).index_copy_(0, self._queries, values.flatten(0, 1))

    def add_to_keys(self, by_head: Tensor, values: Tensor) -> None:
        by_head.flatten(0, 1).index_add_(0, self._keys, values.flatten(0, 1))

    def softmax_(self, scores: Tensor) -> None:
        by_block = scores.unflatten(0, (-1, len(self._bias)))
        by_block += self._bias
        torch.softmax(scores, -1, out=scores)
        by_block *= self._is_query


def _row_indices(starts: np.ndarray, is_real: np.ndarray, capacity: int, heads: int) -> Tensor:
    """Return indices into a flattened (heads, capacity) buffer. Padding points at each head's spare last row."""
    positions = np.where(is_real, starts + np.arange(is_real.shape[1]), capacity - 1)
    return torch.from_numpy((np.arange(heads)[:, None] * capacity + positions.ravel()).ravel())


class BlockPlan:
    def __init__(self, packed: PackedBatch, pattern: AttentionPattern, only_predicted: bool, query: Tensor) -> None:
        self.blocks = blocks_of(
            packed, pattern, only_predicted, query.dtype, lambda x: round_up(x, _SIZES_PER_DOUBLING)
        )
        self.heads = query.shape[1]
        self.query_capacity = round_up(1 + max(x.first_query + x.shape[0] for x in self.blocks), 16)
        self.key_capacity = round_up(1 + max(len(packed.ids), *(x.first_key + x.shape[1] for x in self.blocks)), 16)
        by_shape = defaultdict(list)
        for number, block in enumerate(self.blocks):
            if math.prod(block.shape) <= _LARGEST_STACKED:
                by_shape[block.shape].append(number)
        stacked = [numbers for numbers in by_shape.values() if len(numbers) >= _FEWEST_STACKED]
        single = sorted(set(range(len(self.blocks))).difference(*stacked))
        # Each part comes with its blocks' numbers. In this order, later parts overwrite a block's padding rows.
        self.parts: list[tuple[Block | Stack, list[int]]] = [(self.blocks[number], [number]) for number in single]
        self.parts += [(Stack([self.blocks[x] for x in numbers], self, query.dtype), numbers) for numbers in stacked]


def blocks_of(
    packed: PackedBatch,
    pattern: AttentionPattern,
    only_predicted: bool,
    dtype: torch.dtype,
    padded: Callable[[int], int],
) -> list[Block]:
    """Cut the queries into blocks. `padded` rounds up a count of queries or keys."""
    positions = packed.batch.predicted if only_predicted else np.arange(len(packed.batch.ids))
    bounds = np.searchsorted(positions, np.append(packed.starts, len(packed.batch.ids))).tolist()
    blocks = []
    for number, (start, length) in enumerate(zip(packed.starts.tolist(), packed.lengths.tolist(), strict=True)):
        window = length if pattern.window is None else pattern.window
        is_masked = pattern.causal or window < length - 1
        block_size = _QUERIES_PER_BLOCK if is_masked else length
        for first in range(bounds[number], bounds[number + 1], block_size):
            queries = positions[first : min(first + block_size, bounds[number + 1])]
            low = max(start, int(queries[0]) - window)
            high = min(start + length, int(queries[-1]) + 1 + (0 if pattern.causal else window))
            allowed = pattern.allows(torch.from_numpy(queries), torch.arange(low, high)) if is_masked else None
            sizes = (len(queries), high - low)
            rows, columns = map(padded, sizes)
            bias = None
            if allowed is not None:
                bias = torch.full((rows, columns), -math.inf, dtype=dtype)
                bias[: sizes[0], : sizes[1]].masked_fill_(allowed, 0)
            blocks.append(Block(first, low, *sizes, (rows, columns), bias))
    return blocks


def attend(
    query: Tensor, key: Tensor, value: Tensor, packed: PackedBatch, pattern: AttentionPattern, only_predicted: bool
) -> Tensor:
    plan = packed.plan(
        ("blocks", pattern.window, pattern.causal, only_predicted),
        lambda: BlockPlan(packed, pattern, only_predicted, query),
    )
    output: Tensor = _Attention.apply(query, key, value, plan, pattern)
    return output


def _by_head(tokens: Tensor, capacity: int, factor: float = 1.0) -> Tensor:
    """Transpose to (heads, capacity, head size), padded with zeros after the tokens."""
    result = tokens.new_empty(tokens.shape[1], capacity, tokens.shape[2])
    result[:, len(tokens) :] = 0
    if factor == 1:
        result[:, : len(tokens)] = tokens.transpose(0, 1)
    else:
        torch.mul(tokens.transpose(0, 1), factor, out=result[:, : len(tokens)])
    return result


def _by_token(by_head: Tensor, count: int, factor: float = 1.0) -> Tensor:
    tokens = by_head[:, :count].transpose(0, 1)
    return tokens.contiguous() if factor == 1 else torch.mul(tokens, factor, out=tokens.new_empty(tokens.shape))


def _dropout_masks(masks: MaskSource, plan: BlockPlan) -> Iterator[np.ndarray]:
    """Yield each part's dropout mask. Masks are drawn in block order, so stacking doesn't change a run."""
    draws = (masks.draw((plan.heads, *block.shape)) for block in plan.blocks)
    drawn: list[np.ndarray] = []
    for _, numbers in plan.parts:
        drawn += islice(draws, max(0, numbers[-1] + 1 - len(drawn)))
        yield np.stack([drawn[number] for number in numbers], 1) if len(numbers) > 1 else drawn[numbers[0]]


class _Attention(torch.autograd.Function):
    """All blocks share one autograd node, as autograd's slicing would zero a whole batch for each sequence."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: BlockPlan, pattern: AttentionPattern
    ) -> Tensor:
        masks = MaskSource(pattern.dropout) if pattern.dropout else None
        is_kept = _dropout_masks(masks, plan) if masks else None
        q = _by_head(query, plan.query_capacity, pattern.scale)
        k, v, out = _by_head(key, plan.key_capacity), _by_head(value, plan.key_capacity), torch.empty_like(q)
        saved = []
        for part, _ in plan.parts:
            weights = torch.bmm(part.query_rows(q), part.key_rows(k).mT)
            part.softmax_(weights)
            kept = as_mask(next(is_kept), weights).mul_(weights) if is_kept else weights
            part.set_queries(out, torch.bmm(kept, part.key_rows(v)))
            if any(ctx.needs_input_grad):
                saved += [weights, kept]
        ctx.plan, ctx.keys, ctx.scale, ctx.dropout_scale = plan, len(key), pattern.scale, masks.scale if masks else 1.0
        output = _by_token(out, len(query), ctx.dropout_scale)
        ctx.save_for_backward(q, k, v, output, *saved)
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, *saved = ctx.saved_tensors
        dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        dout = _by_head(output_grad, q.shape[1], ctx.dropout_scale)
        # As in FlashAttention (Dao et al., 2022), softmax's backward takes its row sums from output x gradient.
        delta = _by_head((output_grad * output).sum(-1, keepdim=True), q.shape[1])
        for (part, _), weights, kept in zip(ctx.plan.parts, saved[::2], saved[1::2], strict=True):
            part_dout = part.query_rows(dout)
            part.add_to_keys(dv, torch.bmm(kept.mT, part_dout))
            scores_grad = torch.bmm(part_dout, part.key_rows(v).mT)
            scores_grad.mul_(kept).addcmul_(weights, part.query_rows(delta), value=-1)
            part.set_queries(dq, torch.bmm(scores_grad, part.key_rows(k)))
            part.add_to_keys(dk, torch.bmm(scores_grad.mT, part.query_rows(q)))
        return _by_token(dq, len(output), ctx.scale), _by_token(dk, ctx.keys), _by_token(dv, ctx.keys), None, None
