"""BM25 (Robertson et al., 1994) is the lexical baseline of search. It comes from bm25s, with Lucene's formula."""

import os
from collections.abc import Iterable, Sequence

import numpy as np

from pretrain.data.labelled.items import Item
from pretrain.data.stemming import stems

BM25 = "bm25"


def is_bm25(model: str) -> bool:
    """A folder of that name is a model like any other."""
    return model.lower() == BM25 and not os.path.isdir(model)


class Bm25Index:
    """It is held in memory."""

    def __init__(self, documents: Iterable[Item]) -> None:
        import bm25s
        from bm25s.stopwords import STOPWORDS_EN

        self._stop_words = set(stems(" ".join(STOPWORDS_EN)))
        self._ids = ids = {"": 0}  # which a document without words has, since bm25s divides by the mean length
        numbered = [[ids.setdefault(word, len(ids)) for word in self._words(item)] or [0] for item in documents]
        self._index, self._size = bm25s.BM25(), len(numbered)
        self._index.index((numbered, ids), show_progress=False)

    def scores(self, queries: Sequence[Item]) -> np.ndarray:
        """Return a row for each query, with a column for each document."""
        scores = np.zeros((len(queries), self._size), np.float32)
        for row, query in zip(scores, queries, strict=True):
            if known := [self._ids[word] for word in self._words(query) if word in self._ids]:
                row[:] = self._index.get_scores_from_ids(known)
        return scores

    def _words(self, item: Item) -> list[str]:
        return [word for word in stems(item.texts[0]) if word not in self._stop_words]
