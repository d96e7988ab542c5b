"""Dense retrieval ranks the whole corpus by cosine for each query, and is scored as trec_eval scores it."""

import heapq
import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from pretrain.data.labelled.beir import BeirFolder
from pretrain.data.sources import read_options
from pretrain.inference.evaluation.base import EvaluateFlags, Evaluation
from pretrain.terminal import ProgressBar

if TYPE_CHECKING:
    from pretrain.model.pretrained import StoredModel

_NDCG_DEPTH, _RECALL_DEPTH = 10, 100
_DOCUMENTS_AT_ONCE = 256


class Retrieval(Evaluation):
    metrics = ("ndcg_at_10", "recall_at_100")

    def __init__(self, flags: EvaluateFlags) -> None:
        super().__init__(flags)
        self._data = BeirFolder(Path(flags.dataset), read_options(flags))
        self.identity = self._data.identity

    def check(self, model: "StoredModel") -> None:
        from pretrain.model.vector_settings import vector_settings

        vector_settings(model, self.flags.max_seq_length)

    def run(self, model: "StoredModel", device: str) -> dict[str, Any]:
        from pretrain.inference.sentence_vectors import SentenceEncoder

        data, encoder = self._data, SentenceEncoder(model, device, self.flags.max_seq_length)
        queries, top = encoder(list(data.queries.values())), TopDocuments(len(data.queries), _RECALL_DEPTH)
        documents, done = data.documents(), 0
        with ProgressBar("Searching", data.size) as progress:
            while chunk := dict(islice(documents, _DOCUMENTS_AT_ONCE)):
                cosines = queries @ encoder(list(chunk.values())).T
                top.add(list(chunk), cosines.astype(np.float32))  # trec_eval too ranks in single precision
                done += len(chunk)
                progress.show(done)
        encoder.warn_of_truncation()
        judged = list(zip(top.rankings(), (data.judgements[id_] for id_ in data.queries), strict=True))
        return {
            "ndcg_at_10": fmean(ndcg(ranking, relevance, _NDCG_DEPTH) for ranking, relevance in judged),
            "recall_at_100": fmean(recall(ranking, relevance) for ranking, relevance in judged),
            "queries": len(judged),
            "documents": data.size,
        }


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
