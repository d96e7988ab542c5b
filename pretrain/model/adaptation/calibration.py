"""A little of the corpus calibrates an adapted model before it trains."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pretrain.batch import Batch, starts_of
from pretrain.model.architectures import architecture_of
from pretrain.model.heads.language_model import logits
from pretrain.model.packing import PackedBatch

CPU = torch.device("cpu")
TOKENS_AT_ONCE = 1024
_BIAS_TARGETS, _MOST_LOGITS, _BIAS_ROUNDS = 1024, 2**26, 5


@dataclass(frozen=True)
class Calibration:
    sequences: Iterator[Batch]  # one in each batch, without end
    token_counts: np.ndarray

    def batches(self, tokens: int) -> list[Batch]:
        """Take about this many more tokens."""
        return [self._batch() for _ in range(-(-tokens // TOKENS_AT_ONCE))]

    def _batch(self) -> Batch:
        taken = [next(self.sequences)]
        while sum(sequence.num_tokens for sequence in taken) < TOKENS_AT_ONCE:
            taken.append(next(self.sequences))
        return joined(taken)

    @torch.no_grad()
    def fit_output_bias(self, model: Any, ids: list[int]) -> None:
        """Iterative scaling moves these tokens' biases until each is predicted as often as the corpus has it."""
        bias, architecture = model.get_output_embeddings().bias, architecture_of(model.config)
        if bias is None or not ids:
            return
        parts: list[torch.Tensor] = []
        for _ in range(_BIAS_TARGETS):
            parts.append(logits(model, architecture, PackedBatch(self._batch(), CPU)))
            if sum(map(len, parts)) >= min(_BIAS_TARGETS, _MOST_LOGITS / len(bias)):
                break
        scores, counts = torch.cat(parts), torch.full_like(bias, 0.5)
        counts[: len(self.token_counts)] += torch.from_numpy(self.token_counts[: len(bias)])
        shift = torch.zeros_like(bias)
        for _ in range(_BIAS_ROUNDS):
            predicted = (scores + shift).softmax(-1).mean(0).clamp(min=1e-30)
            shift[ids] += (counts / counts.sum() / predicted).log()[ids]
        bias += shift


def joined(batches: list[Batch]) -> Batch:
    starts = starts_of(np.array([batch.num_tokens for batch in batches]))
    return Batch(
        np.concatenate([batch.ids for batch in batches]),
        np.concatenate([batch.lengths for batch in batches]),
        np.concatenate([batch.predicted + start for batch, start in zip(batches, starts, strict=True)]),
        np.concatenate([batch.targets for batch in batches]),
    )
