"""A stock model without a head is run on packed batches, and gives a unit vector for each sequence."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from pretrain.experiment import layout
from pretrain.model.heads.classifier import Classifier
from pretrain.model.heads.pooling import POOLINGS
from pretrain.model.packing import PackedBatch, padded


class BiEncoder(Classifier):
    """It encodes each text alone, as Sentence-BERT does (Reimers and Gurevych, 2019). Its logits are the vectors."""

    def __init__(self, hf_model: Any, loss: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__(hf_model, loss)
        inputs = getattr(hf_model.config, layout.INPUTS)
        self._pool, self._width = POOLINGS[inputs["pooling"]], inputs.get("truncate_dim")

    def _logits(self, packed: PackedBatch) -> Tensor:
        if self.architecture is None:
            inputs, places = padded(packed, self.hf_model.config)
            states = self.hf_model(**inputs).last_hidden_state.flatten(0, 1)[packed.to_device(places)]
        else:
            states = self._hidden_states(packed.batch, np.arange(packed.batch.num_tokens))
        return F.normalize(self._pool(packed, states.float())[:, : self._width])
