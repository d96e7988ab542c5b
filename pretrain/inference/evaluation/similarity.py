"""Semantic textual similarity is Spearman's correlation of the pairs' cosines with their scores, as in STS-B."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pretrain import files
from pretrain.data.labelled.columns import ColumnRequest
from pretrain.data.labelled.items import Item, refuse_total
from pretrain.data.labelled.scores import ScoreReader
from pretrain.data.sources import open_for_evaluation
from pretrain.errors import UsageError
from pretrain.inference.evaluation.base import EvaluateFlags, Evaluation
from pretrain.terminal import ProgressBar

if TYPE_CHECKING:
    from pretrain.model.loading.pretrained import StoredModel

_PAIRS_AT_ONCE = 512
# Rounding keeps the float error of equal cosines from ranking them.
_DECIMALS = 10


class Similarity(Evaluation):
    metrics = ("spearman",)
    own_flags = ("dataset_config", "text_column", "text_pair_column", "label_column", "dimensions")

    def __init__(self, flags: EvaluateFlags) -> None:
        super().__init__(flags)
        reader = ScoreReader(ColumnRequest(True, flags.text_column, flags.text_pair_column, flags.label_column))
        self._pairs = [item for item in reader.items(open_for_evaluation(flags)) if any(item.texts) or item.labels]
        for pair in self._pairs:
            if len(pair.texts) != 2:
                raise UsageError(
                    f"{pair.place}: the row has one text; name two by --text_column and --text_pair_column"
                )
            if not all(pair.texts):
                raise UsageError(f"{pair.place}: a text of the pair is missing; mend the row")
        refuse_total(self._pairs)
        self._scores = reader.scores(self._pairs)
        if len(set(self._scores)) < 2:
            cause = f"every score is {self._scores[0]:g}" if self._scores else "it holds no pairs"
            raise UsageError(f"{flags.dataset} has nothing to rank: {cause}; give pairs with different scores")
        self.identity = files.digest([pair.texts for pair in self._pairs], self._scores)

    def check(self, model: "StoredModel") -> None:
        from pretrain.model.loading.vector_settings import require_bi_encoder

        require_bi_encoder(model, self.flags.max_seq_length)

    def run(self, model: "StoredModel", device: str) -> dict[str, Any]:
        from scipy.stats import spearmanr

        from pretrain.inference.sentence_vectors import SentenceEncoder, unit_vectors
        from pretrain.model.loading.vector_settings import vector_settings

        settings = replace(vector_settings(model, self.flags.max_seq_length), dimensions=self.flags.dimensions)
        encoder, cosines = SentenceEncoder(model, device, settings), []
        with ProgressBar("Embedding", len(self._pairs)) as progress:
            for first in range(0, len(self._pairs), _PAIRS_AT_ONCE):
                pairs = self._pairs[first : first + _PAIRS_AT_ONCE]
                vectors = unit_vectors(encoder([Item(pair.place, (text,)) for pair in pairs for text in pair.texts]))
                cosines += np.sum(vectors[::2] * vectors[1::2], axis=1).round(_DECIMALS).tolist()
                progress.show(len(cosines))
        encoder.encoder.warn_of_truncation()
        # A model that gives every pair the same cosine ranks nothing.
        spearman = float(spearmanr(cosines, self._scores).statistic) if len(set(cosines)) > 1 else 0.0
        return {"spearman": spearman, "pairs": len(cosines)}


EVALUATION = Similarity
