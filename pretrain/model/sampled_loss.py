"""Sampled softmax (Jean et al., 2015) spares the full projection, which outweighs all of a small model's layers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.model.main_grad import main_grad_of
from pretrain.model.packing import PackedBatch, VocabularySample

# As in word2vec, the unigram distribution is flattened: the words that a context makes likely are often rare.
_UNIGRAM_POWER = 0.75
_ELEMENTS_PER_CHUNK = 2**17  # in fp32 these stay in a core's own cache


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
    losses = packed.maybe_compile(_losses)(hidden, ids, rows, biases, packed.to_device(sample.corrections))
    return losses[: len(packed.targets)].sum()  # rows beyond the real ones are padding


def _losses(hidden: Tensor, ids: Tensor, rows: Tensor, biases: Tensor, corrections: Tensor) -> Tensor:
    """`ids`, `rows` and `biases` hold the sample's entries, and then the targets'."""
    sizes = [len(corrections), len(hidden)]
    (sampled, targets), (sampled_rows, target_rows) = ids.split(sizes), rows.split(sizes)
    sampled_bias, target_bias = biases.split(sizes)
    positives = (hidden.float() * target_rows).sum(-1) + target_bias
    # A target must not be its own negative.
    places = torch.searchsorted(sampled, targets).clamp(max=len(sampled) - 1)[:, None]
    lowered = torch.where(sampled[places] == targets[:, None], torch.finfo(torch.float32).min, 0.0)
    # fp16 is too narrow to store probabilities, and a compiler fuses the plain form by itself.
    is_fused = hidden.device.type == "cpu" and hidden.dtype != torch.float16 and not torch.compiler.is_compiling()
    log_sum = _LinearLogSumExp.apply if is_fused else _linear_log_sum_exp
    return F.softplus(log_sum(hidden, sampled_rows, sampled_bias + corrections, places, lowered) - positives)


def _linear_log_sum_exp(hidden: Tensor, rows: Tensor, bias: Tensor, places: Tensor, lowered: Tensor) -> Tensor:
    return (F.linear(hidden, rows) + bias).scatter_add_(1, places, lowered).logsumexp(-1)


class _LinearLogSumExp(torch.autograd.Function):
    """This fuses `_linear_log_sum_exp` for a CPU: a chunk at a time, the logits turn into probabilities in place."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, rows: Tensor, bias: Tensor, places: Tensor, lowered: Tensor) -> Tensor:
        probs, log_sums = F.linear(hidden, rows), []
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
