"""torch's FlashAttention for a CPU (Dao et al., 2022) reads each block where it lies, and stores no weights."""

from typing import Any

import torch
from torch import Tensor

from pretrain.model.attention.blocks import Block, blocks_of
from pretrain.model.packing import AttentionPattern, PackedBatch

_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def attend(
    query: Tensor, key: Tensor, value: Tensor, packed: PackedBatch, pattern: AttentionPattern, only_predicted: bool
) -> Tensor:
    blocks = packed.plan(
        ("fused", pattern.window, pattern.causal, only_predicted),
        lambda: blocks_of(packed, pattern, only_predicted, query.dtype, int),
    )
    output: Tensor = _Attention.apply(query, key, value, blocks, pattern.scale)
    return output


def _by_head(*tensors: Tensor) -> list[Tensor]:
    """View (tokens, heads, head size) as the kernel's (1, heads, tokens, head size)."""
    return [x.transpose(0, 1)[None] for x in tensors]


def _queries(block: Block, *by_head: Tensor) -> list[Tensor]:
    return [x.narrow(2, block.first_query, block.queries) for x in by_head]


def _keys(block: Block, *by_head: Tensor) -> list[Tensor]:
    return [x.narrow(2, block.first_key, block.keys) for x in by_head]


class _Attention(torch.autograd.Function):
    """All blocks share one autograd node, as autograd's slicing would zero a whole batch for each sequence."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], scale: float) -> Tensor:
        q, k, v = _by_head(query, key, value)
        results = [_FORWARD(*_queries(x, q), *_keys(x, k, v), attn_mask=x.bias, scale=scale) for x in blocks]
        output = torch.cat([out[0].transpose(0, 1) for out, _ in results])
        ctx.blocks, ctx.scale = blocks, scale
        ctx.save_for_backward(query, key, value, output, *(log_sums for _, log_sums in results))
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, *log_sums = ctx.saved_tensors
        gradients = query.new_empty(query.shape), key.new_zeros(key.shape), value.new_zeros(value.shape)
        q, k, v, out, dout, dq, dk, dv = _by_head(query, key, value, output, output_grad.contiguous(), *gradients)
        for block, sums in zip(ctx.blocks, log_sums, strict=True):
            inputs = *_queries(block, dout, q), *_keys(block, k, v), *_queries(block, out), sums
            query_grad, *key_grads = _BACKWARD(*inputs, 0.0, False, attn_mask=block.bias, scale=ctx.scale)
            _queries(block, dq)[0].copy_(query_grad)
            torch._foreach_add_(_keys(block, dk, dv), key_grads)
        return *gradients, None, None
