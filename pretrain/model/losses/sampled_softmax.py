"""Sampled softmax (Jean et al., 2015) spares the full projection, which outweighs all of a small model's layers."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.model.kernels import Kernels, kernels_of
from pretrain.model.main_grad import main_grad_of
from pretrain.model.packing import PackedBatch, VocabularySample

# As in word2vec, the unigram distribution is flattened: the words that a context makes likely are often rare.
_UNIGRAM_POWER = 0.75


@dataclass(frozen=True)
class VocabularySampler:
    chances: np.ndarray  # each token's inclusion probability, which is 1 for the commonest

    @classmethod
    def of(cls, token_counts: np.ndarray, size: int) -> "VocabularySampler":
        weights = (token_counts + 1.0) ** _UNIGRAM_POWER
        descending = np.sort(weights)[::-1]
        # With the first k tokens certain, this factor on the weights of the rest fills the sample.
        factors = (size - np.arange(size)) / np.cumsum(descending[::-1])[::-1][:size]
        return cls(np.minimum(1.0, weights * factors[np.argmax(factors * descending[:size] <= 1)]))

    def sample(self, offset: float) -> VocabularySample:
        """Draw a fixed number of tokens by systematic sampling. `offset` is uniform in [0, 1)."""
        ends = np.cumsum(self.chances)
        ids = np.unique(np.searchsorted(ends, np.arange(round(ends[-1])) + offset, "right").clip(max=len(ends) - 1))
        return VocabularySample(ids, -np.log(self.chances[ids]).astype(np.float32))


def sampled_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, packed: PackedBatch, sample: VocabularySample
) -> Tensor:
    """Return the summed loss. The log-Q correction makes the estimate of the softmax's denominator unbiased."""
    ids = packed.to_device(np.concatenate([sample.ids, np.resize(packed.batch.targets, len(hidden))]))
    rows = F.embedding(ids, weight, sparse=main_grad_of(weight) is not None)
    biases = (hidden.new_zeros(len(ids)) if bias is None else bias[ids]).float()
    corrections = packed.to_device(sample.corrections)
    losses = packed.maybe_compile(_losses)(hidden, ids, rows, biases, corrections, kernels_of(packed))
    return losses[: len(packed.targets)].sum()  # rows beyond the real ones are padding


def _losses(hidden: Tensor, ids: Tensor, rows: Tensor, biases: Tensor, corrections: Tensor, kernels: Kernels) -> Tensor:
    """`ids`, `rows` and `biases` hold the sample's entries, and then the targets'."""
    sizes = [len(corrections), len(hidden)]
    (sampled, targets), (sampled_rows, target_rows) = ids.split(sizes), rows.split(sizes)
    sampled_bias, target_bias = biases.split(sizes)
    positives = (hidden.float() * target_rows).sum(-1) + target_bias
    # A target must not be its own negative.
    places = torch.searchsorted(sampled, targets).clamp(max=len(sampled) - 1)[:, None]
    lowered = torch.where(sampled[places] == targets[:, None], torch.finfo(torch.float32).min, 0.0)
    return F.softplus(
        kernels.log_sum_exp(hidden, sampled_rows, sampled_bias + corrections, places, lowered) - positives
    )
