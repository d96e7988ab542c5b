"""A CPU's kernels work on blocks that stay in its cache, with backward passes that write each result once."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pretrain.batch import Batch
from pretrain.model.attention import Attention, blocks, buckets, fused
from pretrain.model.dropout import dropout
from pretrain.model.kernels.base import Kernels
from pretrain.model.losses import blocked_cross_entropy, fused_cross_entropy
from pretrain.model.main_grad import MainGrad
from pretrain.model.packing import AttentionPattern, PackedBatch, rounded

# Beyond this length, blockwise attention stores too many weights; torch's fused kernel stores none.
_LONGEST_BLOCK = 1024
# Below this mean length, a call for each sequence costs more than stacking them.
_SHORTEST_FUSED = 24
_ELEMENTS_PER_CHUNK = 2**17  # in fp32 these stay in a core's own cache


class CpuKernels(Kernels):
    compiles = False
    sparse_gradients = True

    def padded(self, batch: Batch) -> Batch:
        return rounded(batch)

    def attention(
        self, packed: PackedBatch, pattern: AttentionPattern, only_predicted: bool, dtype: torch.dtype
    ) -> Attention:
        predicted = packed.predicted if only_predicted else None
        # The fused kernel has no dropout, and in bf16 each of its shapes would be generated anew.
        is_fused = dtype == torch.float32 and not pattern.dropout and packed.lengths.mean() >= _SHORTEST_FUSED
        if not is_fused and pattern.window is None and not pattern.dropout and packed.lengths.max() > _LONGEST_BLOCK:
            return Attention(buckets.kernel(packed, pattern), predicted, needs_all_queries=True)
        attend = (fused if is_fused else blocks).attend
        kernel = partial(attend, packed=packed, pattern=pattern, only_predicted=only_predicted)
        return Attention(kernel, predicted, needs_all_queries=False)

    def dropout(self, hidden: Tensor, module: nn.Module) -> Tensor:
        return dropout(hidden, module)

    def rotate(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if qkv.dtype != torch.float32:  # 16 bits have no complex type
            return super().rotate(qkv, cos, sin)
        half = qkv.shape[2] // 2
        query, key, value = _Rotation.apply(qkv, torch.complex(cos[..., half:], sin[..., half:]))
        return query, key, value

    def cross_entropy(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, packed: PackedBatch, main_grad: MainGrad | None
    ) -> Tensor:
        if hidden.dtype == torch.float32:
            return blocked_cross_entropy.summed_cross_entropy(hidden, weight, bias, packed.targets, main_grad)
        return fused_cross_entropy.summed_cross_entropy(hidden, weight, bias, packed.targets)

    def log_sum_exp(self, hidden: Tensor, rows: Tensor, bias: Tensor, places: Tensor, lowered: Tensor) -> Tensor:
        is_fp16 = hidden.dtype == torch.float16  # it is too narrow to store probabilities
        sums: Tensor = (super().log_sum_exp if is_fp16 else _LinearLogSumExp.apply)(hidden, rows, bias, places, lowered)
        return sums


class _Rotation(torch.autograd.Function):
    """Rotary positions (Su et al., 2021) are one complex product, once each pair of features lies side by side."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, turns: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(turns)
        both, value = qkv.split(2 * qkv.shape[1] // 3, 1)
        rotated = torch.view_as_real(torch.complex(*both.chunk(2, 2)).mul_(turns)).flatten(2)
        return *rotated.chunk(2, 1), value

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        back, (tokens, heads, size) = ctx.saved_tensors[0].conj_physical(), gradients[2].shape
        result = gradients[2].new_empty(tokens, 3, heads, size)
        for number in range(2):
            pairs = torch.view_as_complex(gradients[number].contiguous().unflatten(2, (-1, 2))) * back
            result[:, number, :, : size // 2], result[:, number, :, size // 2 :] = pairs.real, pairs.imag
        result[:, 2] = gradients[2]
        return result.flatten(1, 2), None


class _LinearLogSumExp(torch.autograd.Function):
    """A chunk at a time, the logits turn into probabilities in place."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, rows: Tensor, bias: Tensor, places: Tensor, lowered: Tensor) -> Tensor:
        probs, log_sums = nn.functional.linear(hidden, rows), []
        size = max(1, _ELEMENTS_PER_CHUNK // len(rows))
        for chunk, at, amounts in zip(probs.split(size), places.split(size), lowered.split(size), strict=True):
            logits = chunk.float().add_(bias).scatter_add_(1, at, amounts)
            highest = logits.amax(-1)
            log_sums.append(highest - torch.softmax(logits, -1, out=logits).amax(-1).log())
            chunk.copy_(logits)
        ctx.save_for_backward(hidden, rows, probs)
        return torch.cat(log_sums)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, rows, probs = ctx.saved_tensors
        # The factors go onto the small operands, which spares a pass over the probabilities.
        factors = output_grad.to(probs.dtype)[:, None]
        return (probs @ rows) * factors, probs.T @ (hidden * factors), (factors.T @ probs)[0].float(), None, None
