"""A GPU's kernels are plain operators on aligned shapes, which torch.compile can fuse, and FlashAttention."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.batch import Batch
from pretrain.model.attention import Attention, buckets, varlen
from pretrain.model.dropout import rate_of
from pretrain.model.kernels.base import Kernels
from pretrain.model.losses import fused_cross_entropy
from pretrain.model.main_grad import MainGrad
from pretrain.model.packing import AttentionPattern, PackedBatch, aligned, extended


@dataclass(frozen=True)
class GpuKernels(Kernels):
    compiles = True
    sparse_gradients = False

    has_varlen: bool = False

    def checked(self, config: Any, device: torch.device, dtype: torch.dtype) -> Kernels:
        return GpuKernels(varlen.trusts_fast_kernel(config, device, dtype))

    def padded(self, batch: Batch) -> Batch:
        predicted = aligned(batch.num_targets)
        return extended(batch, aligned(batch.num_tokens + (predicted > batch.num_targets)), predicted)

    def attention(
        self, packed: PackedBatch, pattern: AttentionPattern, only_predicted: bool, dtype: torch.dtype
    ) -> Attention:
        kernel = (varlen if self.has_varlen else buckets).kernel(packed, pattern)
        return Attention(kernel, packed.predicted if only_predicted else None, needs_all_queries=True)

    def dropout(self, hidden: Tensor, module: nn.Module) -> Tensor:
        rate = rate_of(module)
        return F.dropout(hidden, rate) if rate else hidden

    def cross_entropy(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, packed: PackedBatch, main_grad: MainGrad | None
    ) -> Tensor:
        weight, bias = fused_cross_entropy.with_aligned_vocabulary(weight, bias)
        if not packed.is_compiled:
            # Each chunk costs its launches, and only fp16 has a copy to keep small.
            return fused_cross_entropy.summed_cross_entropy(
                hidden, weight, bias, packed.targets, hidden.dtype == torch.float16
            )
        targets = packed.to_device(np.resize(packed.batch.targets, len(hidden)))
        return packed.maybe_compile(_losses)(hidden, weight, bias, targets)[: len(packed.targets)].sum()


def _losses(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """The compiler fuses this plain form, and stores no fp32 logits."""
    return F.cross_entropy(F.linear(hidden, weight, bias).float(), targets, reduction="none")
