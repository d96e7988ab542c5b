"""Retrieval ranks the whole corpus for each query, and may rerank the first results. It is scored as in trec_eval."""

import heapq
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
from loguru import logger

from pretrain import files
from pretrain.data.labelled.beir import BeirFolder
from pretrain.data.sources import read_options
from pretrain.errors import UsageError
from pretrain.inference.bm25 import Bm25Index
from pretrain.inference.evaluation.base import EvaluateFlags, Evaluation
from pretrain.terminal import ProgressBar

if TYPE_CHECKING:
    from pretrain.model.loading.pretrained import StoredModel

_NDCG_DEPTH, _RECALL_DEPTH = 10, 100
_DOCUMENTS_AT_ONCE = 256
_FOR_VECTORS = ("query_prompt", "document_prompt", "dimensions")
_DISTANCES = {"euclidean": "euclidean", "manhattan": "cityblock"}


class Retrieval(Evaluation):
    metrics = ("ndcg_at_10", "recall_at_100")
    own_flags = (*_FOR_VECTORS, "reranker", "rerank_top")

    def __init__(self, flags: EvaluateFlags) -> None:
        super().__init__(flags)
        self._data, self._reranker = BeirFolder(Path(flags.dataset), read_options(flags)), None
        self.identity = self._data.identity
        # One more is kept, since a query's own document may be among them.
        self._depth = max(_RECALL_DEPTH, flags.rerank_top) + 1
        if flags.reranker:
            from pretrain.inference.reranker import stored_reranker

            self._reranker = stored_reranker(flags.reranker, "--reranker")
            weights = sorted(Path(self._reranker.location).glob("*.safetensors"))
            self.identity = files.digest(self.identity, list(map(files.checksum, weights)))
        elif flags.rerank_top != EvaluateFlags.rerank_top:
            raise UsageError("--rerank_top needs a --reranker; give one, or drop the flag")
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

        settings = vector_settings(model, self.flags.max_seq_length).with_prompts(self.flags)
        data, encoder = self._data, SentenceEncoder(model, device, replace(settings, dimensions=self.flags.dimensions))
        queries, top = encoder(list(data.queries.values()), "query"), TopDocuments(len(data.queries), self._depth)
        documents, done = data.documents(), 0
        with ProgressBar("Searching", data.size) as progress:
            while chunk := dict(islice(documents, _DOCUMENTS_AT_ONCE)):
                scores = _similarities(queries, encoder(list(chunk.values()), "document"), encoder.settings.similarity)
                top.add(list(chunk), scores.astype(np.float32))  # trec_eval too ranks in single precision
                done += len(chunk)
                progress.show(done)
        encoder.encoder.warn_of_truncation()
        return self._result(top.rankings(), device)

    def run_bm25(self, device: str) -> dict[str, Any]:
        """A document that shares no word with a query is not found."""
        for name in (name for name in _FOR_VECTORS if getattr(self.flags, name)):
            raise UsageError(f"BM25 takes no --{name}; drop it, or give an embedding model")
        ids, rankings = [id_ for id_, _ in self._data.documents()], []
        index = Bm25Index(document for _, document in self._data.documents())
        for query in self._data.queries.values():
            top, (scores,) = TopDocuments(1, self._depth), index.scores([query])
            found = np.flatnonzero(scores >= max(np.finfo(np.float32).tiny, _nth_highest(scores, self._depth)))
            top.add([ids[number] for number in found], scores[None, found])
            rankings += top.rankings()
        return self._result(rankings, device)

    def _result(self, rankings: list[list[str]], device: str) -> dict[str, Any]:
        data = self._data
        found = {x: _without_own(x, own, data.judgements[x]) for x, own in zip(data.queries, rankings, strict=True)}
        scores: dict[str, Any] = self._scores(found)
        if self._reranker:
            scores = self._scores(self._reranked(found, self._reranker, device)) | {"before_reranking": scores}
        counts = {"queries": len(found), "documents": data.size}
        return scores | counts | ({"missing_documents": len(data.missing_documents)} if data.missing_documents else {})

    def _scores(self, found: Mapping[str, list[str]]) -> dict[str, float]:
        judged = [(ranking[:_RECALL_DEPTH], self._data.judgements[id_]) for id_, ranking in found.items()]
        return {
            "ndcg_at_10": fmean(ndcg(ranking, relevance, _NDCG_DEPTH) for ranking, relevance in judged),
            "recall_at_100": fmean(recall(ranking, relevance) for ranking, relevance in judged),
        }

    def _reranked(self, found: Mapping[str, list[str]], model: "StoredModel", device: str) -> dict[str, list[str]]:
        """The results beyond --rerank_top keep their places."""
        from pretrain.inference.reranker import Reranker

        data, count, reranker = self._data, self.flags.rerank_top, Reranker(model, device, self.flags.max_seq_length)
        wanted = {id_ for ranking in found.values() for id_ in ranking[:count]}
        documents, reranked = {id_: document for id_, document in data.documents() if id_ in wanted}, {}
        with ProgressBar("Reranking", len(found)) as progress:
            for id_, ranking in found.items():
                query = data.queries[id_].texts
                scores = reranker([replace(documents[x], texts=query + documents[x].texts) for x in ranking[:count]])
                reranked[id_] = [ranking[place] for place in np.argsort(-scores, kind="stable")] + ranking[count:]
                progress.show(len(reranked))
        reranker.encoder.warn_of_truncation()
        return reranked


def _nth_highest(scores: np.ndarray, count: int) -> float:
    return float(np.partition(scores, -count)[-count]) if len(scores) > count else -math.inf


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
