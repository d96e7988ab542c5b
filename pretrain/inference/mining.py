"""Hard negatives are the passages that a retriever ranks highest for an anchor, apart from those that may be right.

A candidate that scores nearly as high as the positive is taken for an unlabelled answer, as in NV-Retriever (Moreira
et al., 2024).
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.data.labelled.held_out import text_key
from pretrain.data.labelled.items import Item
from pretrain.inference.reranker import Reranker
from pretrain.inference.sentence_vectors import SentenceEncoder
from pretrain.terminal import ProgressBar

_USUAL_MARGIN = 0.05  # as a share of the positive's score
_SCORES_AT_ONCE, _FEWEST_QUERIES, _MOST_QUERIES = 1 << 24, 16, 512
_PASSAGES_AT_ONCE = 1024
_MOST_ROUNDS = 8  # in each, a teacher scores as many candidates as there are negatives to find
_NORMS = {"euclidean": 2, "manhattan": 1}


class Index(Protocol):
    def scores(self, queries: Sequence[Item]) -> np.ndarray | Tensor: ...


class Pool:
    """It holds each distinct passage once: first the candidates, and then the positives that are not among them."""

    def __init__(self, candidates: Iterable[Item], pairs: Sequence[Item]) -> None:
        self.passages: list[Item] = []
        self._numbers: dict[int, int] = {}
        for passage in candidates:
            self._add(passage)
        self.candidates = len(self.passages)
        self.positives = [self._add(Item(pair.place, pair.texts[1:2])) for pair in pairs]
        self._matches: dict[int, set[int]] = defaultdict(set)
        for pair, number in zip(pairs, self.positives, strict=True):
            anchor = text_key(pair.texts[0])
            self._matches[anchor] |= {number, self._numbers.get(anchor, number)}

    def matches(self, pair: Item) -> list[int]:
        """Number all the positives of a pair's anchor, and the anchor itself if it is a passage."""
        return list(self._matches[text_key(pair.texts[0])])

    def _add(self, passage: Item) -> int:
        if (number := self._numbers.setdefault(text_key(passage.texts[0]), len(self.passages))) == len(self.passages):
            self.passages.append(passage)
        return number


class DenseIndex:
    """It holds the passages' vectors on the encoder's device."""

    def __init__(self, encoder: SentenceEncoder, passages: Sequence[Item]) -> None:
        self._encoder, self._kind = encoder, encoder.settings.similarity
        self._vectors = torch.empty(len(passages), encoder.width, device=encoder.device)
        with ProgressBar("Embedding", len(passages)) as progress:
            for first in range(0, len(passages), _PASSAGES_AT_ONCE):
                part = passages[first : first + _PASSAGES_AT_ONCE]
                self._vectors[first : first + len(part)] = self._on_device(encoder(part, "document"))
                progress.show(first + len(part))

    def scores(self, queries: Sequence[Item]) -> Tensor:
        vectors = self._on_device(self._encoder(queries, "query"))
        if self._kind in _NORMS:
            return -torch.cdist(vectors, self._vectors, _NORMS[self._kind])
        return vectors @ self._vectors.T

    def _on_device(self, vectors: np.ndarray) -> Tensor:
        moved = torch.from_numpy(vectors).to(self._encoder.device)
        return F.normalize(moved) if self._kind == "cosine" else moved


@dataclass(frozen=True)
class Miner:
    pool: Pool
    index: Index
    count: int
    margin: float | None
    teacher: Reranker | None

    def rows(self, pairs: Sequence[Item]) -> Iterator[dict[str, Any]]:
        """Search for a block of anchors at a time."""
        size = min(max(_SCORES_AT_ONCE // len(self.pool.passages), _FEWEST_QUERIES), _MOST_QUERIES)
        with ProgressBar("Mining", len(pairs)) as progress:
            for first in range(0, len(pairs), size):
                block = pairs[first : first + size]
                ranked = self._ranked(block, self.pool.positives[first : first + size])
                found = (
                    self._judged(block, ranked, self.teacher) if self.teacher else [{"negatives": x} for x in ranked]
                )
                for pair, own in zip(block, found, strict=True):
                    yield {"anchor": pair.texts[0], "positive": pair.texts[1], **own}
                progress.show(first + len(block))

    def _ranked(self, pairs: Sequence[Item], positives: list[int]) -> list[list[str]]:
        scores = torch.as_tensor(self.index.scores([Item(pair.place, pair.texts[:1]) for pair in pairs]))
        if not self.teacher:
            scores.masked_fill_(scores >= self._ceiling(scores[range(len(pairs)), positives][:, None]), -torch.inf)
        matches = [self.pool.matches(pair) for pair in pairs]
        scores[[row for row, own in enumerate(matches) for _ in own], list(chain.from_iterable(matches))] = -torch.inf
        depth = self.count * (_MOST_ROUNDS if self.teacher else 1)
        values, numbers = (x.cpu() for x in scores[:, : self.pool.candidates].topk(min(depth, self.pool.candidates)))
        kept = (own[is_allowed].tolist() for own, is_allowed in zip(numbers, values.isfinite(), strict=True))
        return [[self.pool.passages[number].texts[0] for number in own] for own in kept]

    def _judged(self, pairs: Sequence[Item], ranked: list[list[str]], teacher: Reranker) -> list[dict[str, Any]]:
        """The margin applies to the teacher's scores. It sees only as many candidates as it takes."""
        positives = teacher([Item(pair.place, pair.texts[:2]) for pair in pairs]).tolist()
        rows: list[dict[str, Any]] = [{"negatives": [], "scores": [score]} for score in positives]
        waiting = [candidates[::-1] for candidates in ranked]
        while tried := [
            (number, waiting[number].pop())
            for number, row in enumerate(rows)
            for _ in range(min(self.count - len(row["negatives"]), len(waiting[number])))
        ]:
            scores = teacher([Item(pairs[number].place, (pairs[number].texts[0], text)) for number, text in tried])
            for (number, text), score in zip(tried, scores.tolist(), strict=True):
                if score < self._ceiling(positives[number]):
                    rows[number]["negatives"].append(text)
                    rows[number]["scores"].append(score)
        return [row | {"scores": [float(f"{score:.7g}") for score in row["scores"]]} for row in rows]

    def _ceiling(self, positive: Any) -> Any:
        return positive - (_USUAL_MARGIN * abs(positive) if self.margin is None else self.margin)
