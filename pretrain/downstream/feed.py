"""The order of the examples. Unlike pretraining's stream, no step spans two epochs, so that each can be scored."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pretrain.config.batch import Split
from pretrain.data.noise import mix, shuffled
from pretrain.data.order import deal


class EpochFeed:
    """Yields a rank's micro-batches, as the examples' numbers."""

    def __init__(self, lengths: np.ndarray, seed: int, split: Split, rank: int) -> None:
        self._lengths, self._seed, self._split, self._rank = lengths, seed, split, rank
        self.position = 0  # examples drawn, in all epochs

    def __iter__(self) -> Iterator[list[Any]]:
        count, split = len(self._lengths), self._split
        epoch, place = divmod(self.position, count)
        order = shuffled(np.arange(count), count, mix(self._seed, epoch))
        for first in range(place, count, split.per_step):
            picks = order[first : first + split.per_step]
            self.position += len(picks)
            hands = deal(self._lengths[picks], split.slots, same_counts=True)
            yield [picks[hand] for hand in hands[self._rank :: split.ranks]]
