"""A stored cross-encoder scores pairs of a query and a passage, to rerank a search or to teach another model."""

from collections.abc import Sequence

import numpy as np

from pretrain.data.labelled.items import Item
from pretrain.distributed.hardware import named_device
from pretrain.errors import RunFailed, UsageError
from pretrain.model.loading.hf_models import longest_input
from pretrain.model.loading.pretrained import StoredModel
from pretrain.tasks.base.prediction import LogitsPredictor
from pretrain.tasks.regression import Regression


def stored_reranker(name: str, flag: str) -> StoredModel:
    stored = StoredModel(name, flag, any_kind=True).checked()
    takes_one_text = len(stored.inputs.get("text_columns", ())) == 1
    if not Regression.has_head(stored.config) or stored.config.num_labels > 2 or takes_one_text:
        raise UsageError(
            f"{stored.what} doesn't give a pair of texts one score; give a cross-encoder, such as one from `pretrain "
            "finetune --task reranking`"
        )
    return stored


class Reranker:
    def __init__(self, stored: StoredModel, device: str, max_length: int | None) -> None:
        length = stored.max_length(max_length and min(max_length, longest_input(stored.config)))
        self._what, self._model = stored.what, LogitsPredictor(Regression, stored, named_device(device), length, {})
        self.encoder = self._model.encoder

    def __call__(self, pairs: Sequence[Item]) -> np.ndarray:
        """Return each pair's logit. Of a model's two classes, the second is the relevant one."""
        logits = self._model.logits(pairs).numpy()
        if not np.isfinite(logits).all():
            raise RunFailed(f"{self._what} gives scores that are not numbers; check its weights")
        return logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
