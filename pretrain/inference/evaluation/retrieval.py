"""Dense retrieval ranks the whole corpus for each query, and is scored as trec_eval scores it."""

import heapq
import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
from loguru import logger

from pretrain.data.labelled.beir import BeirFolder
from pretrain.data.sources import read_options
from pretrain.inference.evaluation.base import EvaluateFlags, Evaluation
from pretrain.terminal import ProgressBar

if TYPE_CHECKING:
    from pretrain.model.loading.pretrained import StoredModel

_NDCG_DEPTH, _RECALL_DEPTH = 10, 100
_DOCUMENTS_AT_ONCE = 256
_DISTANCES = {"euclidean": "euclidean", "manhattan": "cityblock"}


class Retrieval(Evaluation):
    metrics = ("ndcg_at_10", "recall_at_100")

    def __init__(self, flags: EvaluateFlags) -> None:
        super().__init__(flags)
        self._data = BeirFolder(Path(flags.dataset), read_options(flags))
        self.identity = self._data.identity
        if missing := self._data.missing_documents:
            id_, place = next(iter(missing.items()))
            logger.warning(
                f"{len(missing):,} judged document(s) are not in the corpus, and count as not found; the first is "
                f"{id_!r}, at {place}"
            )

    def check(self, model: "StoredModel") -> None:
        from pretrain.model.loading.vector_settings import require_bi_encoder

        require_bi_encoder(model, self.flags.max_seq_length)

    def run(self, model: "StoredModel", device: str) -> dict[str, Any]:
        from pretrain.inference.sentence_vectors import SentenceEncoder
        from pretrain.model.loading.vector_settings import vector_settings

        data, encoder = self._data, SentenceEncoder(model, device, vector_settings(model, self.flags.max_seq_length))
        # One more is kept, since a query's own document may be among them.
        queries, top = encoder(list(data.queries.values()), "query"), TopDocuments(len(data.queries), _RECALL_DEPTH + 1)
        documents, done = data.documents(), 0
        with ProgressBar("Searching", data.size) as progress:
            while chunk := dict(islice(documents, _DOCUMENTS_AT_ONCE)):
                scores = _similarities(queries, encoder(list(chunk.values()), "document"), encoder.settings.similarity)
                top.add(list(chunk), scores.astype(np.float32))  # trec_eval too ranks in single precision
                done += len(chunk)
                progress.show(done)
        encoder.encoder.warn_of_truncation()
        judged = [
            (_without_own(id_, ranking, data.judgements[id_])[:_RECALL_DEPTH], data.judgements[id_])
            for id_, ranking in zip(data.queries, top.rankings(), strict=True)
        ]
        return {
            "ndcg_at_10": fmean(ndcg(ranking, relevance, _NDCG_DEPTH) for ranking, relevance in judged),
            "recall_at_100": fmean(recall(ranking, relevance) for ranking, relevance in judged),
            "queries": len(judged),
            "documents": data.size,
        } | ({"missing_documents": len(data.missing_documents)} if data.missing_documents else {})


def _similarities(queries: np.ndarray, documents: np.ndarray, kind: str) -> np.ndarray:
    from scipy.spatial.distance import cdist

    from pretrain.inference.sentence_vectors import unit_vectors

    if kind in _DISTANCES:
        return -cdist(queries, documents, _DISTANCES[kind])
    if kind in ("dot", "dot_product"):
        return queries.astype(np.float64) @ documents.T
    return unit_vectors(queries) @ unit_vectors(documents).T


def _without_own(query_id: str, ranking: list[str], relevance: Mapping[str, int]) -> list[str]:
    """ArguAna and Quora have each query in the corpus, under its id. It counts only if it is judged relevant."""
    return [id_ for id_ in ranking if id_ != query_id or relevance.get(id_, 0) > 0]


class TopDocuments:
    """It keeps each query's best documents so far. Of two with one score, the later id ranks first, as in trec_eval."""

    def __init__(self, queries: int, depth: int) -> None:
        self._heaps: list[list[tuple[float, str]]] = [[] for _ in range(queries)]
        self._depth = depth

    def add(self, ids: Sequence[str], scores: np.ndarray) -> None:
        """Take a row of scores for each query, with a column for each of these documents."""
        for heap, row in zip(self._heaps, scores, strict=True):
            lowest = heap[0][0] if len(heap) == self._depth else -math.inf
            for column in np.flatnonzero(row >= lowest).tolist():
                push = heapq.heappushpop if len(heap) == self._depth else heapq.heappush
                push(heap, (float(row[column]), ids[column]))

    def rankings(self) -> list[list[str]]:
        return [[id_ for _, id_ in sorted(heap, reverse=True)] for heap in self._heaps]


def ndcg(ranking: Sequence[str], relevance: Mapping[str, int], depth: int) -> float:
    """Normalised discounted cumulative gain (Järvelin and Kekäläinen, 2002) takes the relevance as the gain."""
    ideal = _discounted_gain(sorted(relevance.values(), reverse=True)[:depth])
    return _discounted_gain(relevance.get(id_, 0) for id_ in ranking[:depth]) / ideal if ideal else 0.0


def _discounted_gain(gains: Iterable[int]) -> float:
    return sum(max(0, gain) / math.log2(rank + 1) for rank, gain in enumerate(gains, 1))


def recall(ranking: Sequence[str], relevance: Mapping[str, int]) -> float:
    relevant = {id_ for id_, grade in relevance.items() if grade > 0}
    return len(relevant.intersection(ranking)) / len(relevant) if relevant else 0.0


EVALUATION = Retrieval
