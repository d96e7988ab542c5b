"""Contrastive examples are encoded and batched. Each text is a sequence of its own, with its role and its identity."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, ClassVar

import numpy as np
import xxhash

from pretrain import files
from pretrain.batch import Batch, starts_of
from pretrain.data.labelled.casing import CasingEncoder
from pretrain.data.labelled.examples import EpochLoader, Examples
from pretrain.data.labelled.items import Item
from pretrain.data.rng import splitmix64, uniform
from pretrain.data.tokenization import Vocabulary, tokenizer_fingerprint

ANCHOR, POSITIVE, NEGATIVE = range(3)
_TEXTS_AT_ONCE, _ROWS_AT_ONCE = 1024, 20_000
_SHORTEST_CROP, _LONGEST_CROP, _DELETED = 0.1, 0.5, 0.1  # as fractions of the document, and of the crop
_FEWEST_CROPPED_TOKENS = 8
_CROP = 3  # keeps these random numbers apart from the shuffle's


@dataclass(frozen=True)
class ContrastiveBatch(Batch):
    """`targets` has a row for each sequence: its role, a key that copies of its text share, and its score or NaN."""

    @property
    def num_targets(self) -> int:
        return int((self.targets[:, 0] == ANCHOR).sum())


@dataclass(frozen=True)
class TokenRows:
    """A row is a document, or else an anchor, its positive and its hard negatives. The arrays may be mapped files."""

    tokens: np.ndarray
    text_offsets: np.ndarray  # into `tokens`
    scores: np.ndarray  # of each text
    row_offsets: np.ndarray  # into the texts
    lengths: np.ndarray  # of each row, in tokens

    DTYPES: ClassVar = {"tokens": "<i4", "text_offsets": "<i8", "scores": "<f4", "row_offsets": "<i8", "lengths": "<i8"}

    @classmethod
    def of(cls, rows: list[list[np.ndarray]], scores: list[float]) -> "TokenRows":
        texts = list(chain.from_iterable(rows))
        text_offsets, row_offsets = (np.cumsum([0, *map(len, parts)], dtype=np.int64) for parts in (texts, rows))
        tokens = np.concatenate([np.empty(0, np.int32), *texts])
        return cls(tokens, text_offsets, np.array(scores, np.float32), row_offsets, np.diff(text_offsets[row_offsets]))

    def texts(self, row: int) -> list[np.ndarray]:
        first, last = self.row_offsets[row : row + 2]
        return [self.tokens[start:end] for start, end in pairwise(self.text_offsets[first : last + 1])]

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield the rows' numbers, few enough at a time for a pass over all of them to need little memory."""
        count = len(self.lengths)
        return (np.arange(first, min(first + _ROWS_AT_ONCE, count)) for first in range(0, count, _ROWS_AT_ONCE))


class ContrastiveExamples(Examples):
    def __init__(self, rows: TokenRows, vocabulary: Vocabulary, seed: int, prompts: list[np.ndarray]) -> None:
        """`prompts` go before a document's two crops. The texts of pairs have theirs already."""
        super().__init__([], [], [], None)
        self.rows, self.lengths, self._seed, self._prompts = rows, rows.lengths, seed, prompts
        self._prefix, self._suffix = (np.array(ids, np.int64) for ids in (vocabulary.prefix, vocabulary.suffix))

    @cached_property
    def kinds(self) -> list[int]:
        """These are the counts of documents, of pairs, and of pairs with hard negatives."""
        offsets = self.rows.row_offsets
        sizes = (np.minimum(offsets[block + 1] - offsets[block], 3) for block in self.rows.blocks())
        counts: list[int] = np.sum([np.bincount(x, minlength=4) for x in sizes], 0)[1:].tolist()
        return counts

    def longest(self, count: int) -> np.ndarray:
        best = np.empty(0, np.int64)
        for block in self.rows.blocks():
            both = np.concatenate([best, block])
            best = both[np.argsort(self.lengths[both])[-count:]]
        return best

    def has_negative(self) -> bool:
        """Tell whether a batch of the first examples would give any anchor a negative."""
        rows = [list(map(_key, self.rows.texts(row))) for row in range(min(len(self), _ROWS_AT_ONCE))]
        matches: dict[int, set[int]] = {}
        for row in rows:
            matches.setdefault(row[0], set()).update(row[:2])
        candidates = {key for row in rows for key in row[1:] or row}
        return any(not candidates <= own for own in matches.values())

    def batch(self, indices: np.ndarray) -> ContrastiveBatch:
        """Indices count on over the epochs, and each draws its own crops."""
        sequences, targets = [], []
        for index in indices.tolist():
            texts, first = self.rows.texts(index % len(self)), self.rows.row_offsets[index % len(self)]
            own = list(zip(map(_key, texts), self.rows.scores[first : first + len(texts)].tolist(), strict=True))
            if len(texts) == 1:
                crops = [crop(texts[0], key) for key in splitmix64(self._seed, _CROP, index, np.arange(2))]
                own, texts = own * 2, [np.concatenate(parts) for parts in zip(self._prompts, crops, strict=True)]
            sequences += [np.concatenate([self._prefix, text, self._suffix]) for text in texts]
            targets += [(min(place, NEGATIVE), *rest) for place, rest in enumerate(own)]
        ids = np.concatenate([self._prefix[:0], *sequences])
        lengths = np.array([len(sequence) for sequence in sequences], np.int64)
        return ContrastiveBatch(ids, lengths, starts_of(lengths), np.array(targets, np.float64).reshape(-1, 3))


def _key(tokens: np.ndarray) -> int:
    """Hash a text to as many bits as a float64 holds."""
    return xxhash.xxh3_64_intdigest(tokens.tobytes()) >> 11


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
        self._original = tokenizer
        self._prompts = [prompt.lower() if lower_case else prompt for prompt in prompts]
        self._vocabulary = Vocabulary.of(self._tokenizer)
        self._room = max_length - len(self._vocabulary.prefix) - len(self._vocabulary.suffix)
        encoded = self._bare_ids([prompt.rstrip() for prompt in self._prompts], self._room)
        self._prompt_ids = [np.array(ids[: self._room // 2], np.int32) for ids in encoded]

    def fingerprint(self) -> str:
        """Hash all that the tokens depend on, besides the texts."""
        return files.digest(tokenizer_fingerprint(self._original), self._room, self._prompts, self._lower_case)

    def encode(self, items: Sequence[Item], targets: np.ndarray | None = None, seed: int = 0) -> ContrastiveExamples:
        return self.examples(self.token_rows(items), seed)

    def examples(self, rows: TokenRows, seed: int) -> ContrastiveExamples:
        """`seed` chooses the crops."""
        return ContrastiveExamples(rows, self._vocabulary, seed, self._prompt_ids)

    def token_rows(self, items: Sequence[Item]) -> TokenRows:
        items, room = list(map(self._prompted, self._cased(items))), self._room
        documents = dict.fromkeys(item.texts[0] for item in items if len(item.texts) == 1)
        others = dict.fromkeys(text for item in items for text in item.texts if text not in documents)
        tokens = dict(chain(self._tokens(list(documents), sys.maxsize), self._tokens(list(others), room)))
        document_room = room - max(map(len, self._prompt_ids))
        rows: list[list[np.ndarray]] = []
        scores: list[float] = []
        for item in items:
            texts = [tokens[text] for text in item.texts]
            if len(texts) == 1:
                parts = np.array_split(texts[0], -(-len(texts[0]) // document_room))
                rows += [[part] for part in parts]
                scores += [math.nan] * len(parts)
                continue
            if long := sum(len(ids) > room for ids in texts):
                self.truncated += long
                self.first_truncated = self.first_truncated or item.place
            rows.append([ids[:room] for ids in texts])
            scores += [math.nan, *item.values] if len(item.values) > 1 else [math.nan] * len(texts)
        return TokenRows.of(rows, scores)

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
