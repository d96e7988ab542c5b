"""A probe scores a language model on a few fixed batches, so that one checkpoint's loss compares with another's.

The logged loss would not do: each step has other text, and a mean over steps lags behind the weights.
"""

from itertools import islice
from typing import Any

from pretrain import files
from pretrain.config.batch import BatchPlan
from pretrain.tasks.base import MicroBatch, Task

_BATCHES, _TOKENS_A_BATCH = 16, 512


class Probe:
    def __init__(self, task: Task, max_seq_length: int) -> None:
        """The batches are held-out text, or else the stream's first. They don't depend on the ranks or the batch."""
        self._task, tokens = task, max(_TOKENS_A_BATCH, max_seq_length)
        batches = task.held_out_batches(tokens)
        if batches is None:
            loader = task.loader(BatchPlan(tokens, True, 1, 1), 0)
            batches = (task.collate(sequences) for (sequences,) in loader)
        self._batches: list[MicroBatch] = list(islice(batches, max(1, _BATCHES * _TOKENS_A_BATCH // tokens)))

    def phase(self, fraction: float) -> str:
        """Name the text and the objective at `fraction` of the run. Losses compare only within one phase."""
        task = self._task
        return files.digest(task.data_identity, task.validation_identity, task.trains_for_validation(fraction))

    def loss(self, model: Any, fraction: float) -> float:
        batches = [self._task.for_phase(batch, fraction) for batch in self._batches]
        total = sum(float(model(batch, predict=True)[0]) for batch in batches)
        return total / max(1, sum(batch.num_targets for batch in batches))
