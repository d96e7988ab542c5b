"""The text that a model is scored on, with masks that are the same in every run."""

from collections.abc import Iterator

import numpy as np
import xxhash

from pretrain.batch import Batch
from pretrain.data.documents import Documents
from pretrain.data.masking import Objective
from pretrain.data.noise import mix
from pretrain.data.order import deal
from pretrain.data.sequences import Frame, table_in_memory


class ValidationSet:
    def __init__(self, documents: Documents, frame: Frame, objective: Objective) -> None:
        self.documents = len(documents)
        self.identity = xxhash.xxh3_128_hexdigest(documents.tokens.tobytes())
        self._table = table_in_memory(documents, frame)
        self._objective = objective
        self.lengths = self._table.lengths(np.arange(self._table.count))

    def batch(self, indices: np.ndarray) -> Batch:
        return self._objective(self._table.take(indices, mix(indices)))

    def batches(self, tokens: int, rank: int = 0, ranks: int = 1) -> Iterator[Batch]:
        """A rank's share. Every rank gets the same number of batches, as ZeRO 3 needs; one may be empty."""
        rounds = -(-self._table.tokens // (tokens * ranks))
        for hand in deal(self.lengths, rounds * ranks, same_counts=False)[rank::ranks]:
            yield self.batch(hand)
