"""Contrastive examples are encoded and batched. Each text is a sequence of its own, with its role and its identity."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from pretrain.batch import Batch, starts_of
from pretrain.data.labelled.casing import CasingEncoder
from pretrain.data.labelled.examples import EpochLoader, Examples
from pretrain.data.labelled.items import Item
from pretrain.data.rng import splitmix64, uniform
from pretrain.data.tokenization import Vocabulary

ANCHOR, POSITIVE, NEGATIVE = range(3)
_TEXTS_AT_ONCE = 1024
_SHORTEST_CROP, _LONGEST_CROP, _DELETED = 0.1, 0.5, 0.1  # as fractions of the document, and of the crop
_FEWEST_CROPPED_TOKENS = 8
_CROP = 3  # keeps these random numbers apart from the shuffle's


@dataclass(frozen=True)
class ContrastiveBatch(Batch):
    """`targets` has a row for each sequence: its role, and a number that copies of its text share."""

    @property
    def num_targets(self) -> int:
        return int((self.targets[:, 0] == ANCHOR).sum())


class ContrastiveExamples(Examples):
    """An example lists its texts by number: a document, or else an anchor, its positive and its hard negatives."""

    def __init__(
        self,
        texts: list[np.ndarray],
        rows: list[tuple[int, ...]],
        vocabulary: Vocabulary,
        seed: int,
        prompts: list[np.ndarray],
    ) -> None:
        """`prompts` go before a document's two crops. The texts of pairs have theirs already."""
        super().__init__([], [], [], None)
        self.rows, self._texts, self._seed, self._prompts = rows, texts, seed, prompts
        self._prefix, self._suffix = (np.array(ids, np.int64) for ids in (vocabulary.prefix, vocabulary.suffix))
        self.lengths = np.array([sum(len(texts[number]) for number in row) for row in rows], np.int64)

    def has_negative(self) -> bool:
        """Tell whether a batch of all the examples would give any anchor a negative."""
        matches: dict[int, set[int]] = {}
        for row in self.rows:
            matches.setdefault(row[0], set()).update(row[:2])
        candidates = {number for row in self.rows for number in row[1:] or row}
        return any(not candidates <= own for own in matches.values())

    def batch(self, indices: np.ndarray) -> ContrastiveBatch:
        """Indices count on over the epochs, and each draws its own crops."""
        sequences, targets = [], []
        for index in indices.tolist():
            row = self.rows[index % len(self)]
            texts = [self._texts[number] for number in row]
            if len(row) == 1:
                crops = [crop(texts[0], key) for key in splitmix64(self._seed, _CROP, index, np.arange(2))]
                row, texts = row * 2, [np.concatenate(parts) for parts in zip(self._prompts, crops, strict=True)]
            sequences += [np.concatenate([self._prefix, text, self._suffix]) for text in texts]
            targets += [(min(place, NEGATIVE), number) for place, number in enumerate(row)]
        ids = np.concatenate([self._prefix[:0], *sequences])
        lengths = np.array([len(sequence) for sequence in sequences], np.int64)
        return ContrastiveBatch(ids, lengths, starts_of(lengths), np.array(targets, np.int64).reshape(-1, 2))


def crop(tokens: np.ndarray, key: int) -> np.ndarray:
    """Draw a span and delete some of its tokens: the independent cropping of Contriever (Izacard et al., 2022)."""
    draws = uniform(splitmix64(key, np.arange(len(tokens) + 2)))
    fraction = _SHORTEST_CROP + draws[0] * (_LONGEST_CROP - _SHORTEST_CROP)
    size = min(len(tokens), max(_FEWEST_CROPPED_TOKENS, round(fraction * len(tokens))))
    start, is_kept = int(draws[1] * (len(tokens) - size + 1)), draws[2 : size + 2] >= _DELETED
    return tokens[start : start + size][is_kept | ~is_kept.any()]


class ContrastiveEncoder(CasingEncoder):
    """A long document is split into several, and any other text is cut. Texts with the same tokens are copies."""

    def __init__(
        self,
        tokenizer: Any,
        config: Any,
        max_length: int,
        lower_case: bool = False,
        prompts: tuple[str, str] = ("", ""),
    ) -> None:
        """The first prompt goes before each anchor, and the second before the other texts."""
        super().__init__(tokenizer, config, max_length, lower_case)
        self._prompts = [prompt.lower() if lower_case else prompt for prompt in prompts]

    def encode(self, items: Sequence[Item], targets: np.ndarray | None = None, seed: int = 0) -> ContrastiveExamples:
        """`seed` chooses the crops."""
        items, vocabulary = list(map(self._prompted, self._cased(items))), Vocabulary.of(self._tokenizer)
        room = self._max_length - len(vocabulary.prefix) - len(vocabulary.suffix)
        documents = dict.fromkeys(item.texts[0] for item in items if len(item.texts) == 1)
        others = dict.fromkeys(text for item in items for text in item.texts if text not in documents)
        tokens = dict(chain(self._tokens(list(documents), sys.maxsize), self._tokens(list(others), room)))
        prompts = [
            np.array(ids[: room // 2], np.int32) for ids in self._bare_ids([x.rstrip() for x in self._prompts], room)
        ]
        document_room = room - max(map(len, prompts))
        numbers: dict[bytes, int] = {}
        rows: list[tuple[int, ...]] = []

        def number_of(ids: np.ndarray) -> int:
            return numbers.setdefault(ids.tobytes(), len(numbers))

        for item in items:
            texts = [tokens[text] for text in item.texts]
            if len(texts) == 1:
                rows += [(number_of(part),) for part in np.array_split(texts[0], -(-len(texts[0]) // document_room))]
                continue
            if long := sum(len(ids) > room for ids in texts):
                self.truncated += long
                self._first_truncated = self._first_truncated or item.place
            rows.append(tuple(number_of(ids[:room]) for ids in texts))
        return ContrastiveExamples([np.frombuffer(ids, np.int32) for ids in numbers], rows, vocabulary, seed, prompts)

    def _prompted(self, item: Item) -> Item:
        if len(item.texts) == 1 or not any(self._prompts):
            return item
        return replace(item, texts=tuple(self._prompts[place > 0] + text for place, text in enumerate(item.texts)))

    def _tokens(self, texts: list[str], wanted: int) -> Iterator[tuple[str, np.ndarray]]:
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            part = texts[first : first + _TEXTS_AT_ONCE]
            encoded = self._bare_ids(part, wanted)
            yield from zip(part, (np.array(ids or self._stand_in, np.int32) for ids in encoded), strict=True)


class CountingLoader(EpochLoader):
    """Its indices count on over the epochs, so that each epoch can crop a document anew."""

    def __iter__(self) -> Iterator[list[Any]]:
        drawn = self.position - self.position % len(self._lengths)
        return ([drawn + indices for indices in step] for step in super().__iter__())
