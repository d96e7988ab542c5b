"""A sequence-to-sequence model learns to continue a text, and generates through transformers' own search.

In a batch, each sequence is a text and then its continuation, whose tokens are the predicted ones.
"""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from pretrain.batch import Batch, starts_of
from pretrain.model.packed_model import PackedModel
from pretrain.model.packing import PackedBatch


class Seq2Seq(PackedModel):
    def __init__(self, hf_model: Any, label_smoothing: float = 0.0) -> None:
        super().__init__(hf_model)
        self._label_smoothing = label_smoothing

    def forward(self, batch: Batch, search: Any = None, is_synced: bool = False) -> Any:
        """Return the summed loss; with `search`, a GenerationConfig, the ids that it finds for each text instead.

        With `is_synced`, all ranks go on until the last has finished, since ZeRO 3 works in lockstep.
        """
        packed = self.pack(batch)
        if search is not None:
            rows = self._generate(self._parts(packed)[0], search, is_synced)
            return rows[: len(batch.lengths), 1:].tolist()
        logits = self._logits(packed).float()
        loss = F.cross_entropy(logits, packed.targets, reduction="sum", label_smoothing=self._label_smoothing)
        return loss * bool(batch.num_targets)

    @abstractmethod
    def _logits(self, packed: PackedBatch) -> Tensor:
        """Return the logits of the predicted tokens."""

    @abstractmethod
    def _generate(self, texts: PackedBatch, search: Any, is_synced: bool) -> Tensor:
        """Return a padded row for each text, which begins with the start token."""

    def _parts(self, packed: PackedBatch) -> list[PackedBatch]:
        """Split a batch into its texts and their continuations."""
        batch, is_predicted = packed.batch, np.zeros(packed.batch.num_tokens, bool)
        is_predicted[batch.predicted] = True
        parts = []
        for is_kept in (~is_predicted, is_predicted):
            ids, lengths = batch.ids[is_kept], np.add.reduceat(is_kept.astype(np.int64), starts_of(batch.lengths))
            parts.append(PackedBatch(Batch(ids, lengths, np.arange(len(ids)), ids), packed.device, packed.options))
        return parts


@contextmanager
def projecting_only(hf_model: Any, indices: Tensor) -> Iterator[None]:
    """Make a stock language model's logits those of these tokens alone, counted through the padded rows."""
    projection = hf_model.get_output_embeddings()
    with projection.register_forward_pre_hook(lambda _, inputs: inputs[0].flatten(0, 1).index_select(0, indices)):
        yield
