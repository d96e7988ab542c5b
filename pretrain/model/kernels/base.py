"""A set of kernels holds each operation whose fastest form depends on the device."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from pretrain.batch import Batch
from pretrain.model.attention import Attention
from pretrain.model.main_grad import MainGrad
from pretrain.model.packing import AttentionPattern, PackedBatch


class Kernels(ABC):
    compiles: ClassVar[bool]  # torch.compile can trace them, and makes them faster
    sparse_gradients: ClassVar[bool]  # an embedding's gradient is sparse, and goes straight into its `main_grad`

    def checked(self, config: Any, device: torch.device, dtype: torch.dtype) -> "Kernels":
        """Add the kernels that must first be tried with this model on this device."""
        return self

    @abstractmethod
    def padded(self, batch: Batch) -> Batch:
        """Pad the counts of tokens and predictions to sizes that run fast."""

    @abstractmethod
    def attention(
        self, packed: PackedBatch, pattern: AttentionPattern, only_predicted: bool, dtype: torch.dtype
    ) -> Attention:
        """With `only_predicted`, the query and the result have rows for the predicted tokens alone."""

    @abstractmethod
    def dropout(self, hidden: Tensor, module: nn.Module) -> Tensor: ...

    def rotate(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Split (tokens, 3 x heads, head size) into a query and key with rotary positions, and a value.

        The first half of `sin` is negated. The query's and key's features may come in any order that they share.
        """
        query, key, value = qkv.chunk(3, 1)
        query, key = (torch.addcmul(x * cos, x.roll(x.shape[2] // 2, -1), sin) for x in (query, key))
        return query, key, value

    @abstractmethod
    def cross_entropy(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, packed: PackedBatch, main_grad: MainGrad | None
    ) -> Tensor:
        """Sum the loss over the whole vocabulary. The weight's gradient may go to `main_grad`."""

    def log_sum_exp(self, hidden: Tensor, rows: Tensor, bias: Tensor, places: Tensor, lowered: Tensor) -> Tensor:
        """Return the log of sampled softmax's denominator. `lowered` is added to each token's logit at `places`."""
        return (nn.functional.linear(hidden, rows) + bias).scatter_add_(1, places, lowered).logsumexp(-1)
