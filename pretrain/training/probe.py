"""A probe scores a language model on a few fixed batches, so that one checkpoint's loss compares with another's.

The logged loss would not do: each step has other text, and a mean over steps lags behind the weights.
"""

from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from pretrain import files
from pretrain.checkpoint import checkpoints
from pretrain.config.batch import BatchPlan
from pretrain.data.rng import splitmix64
from pretrain.data.sequences import Sequences
from pretrain.distributed.context import DistContext
from pretrain.experiment import layout
from pretrain.tasks.base import MicroBatch, Task

_BATCHES, _TOKENS_A_BATCH = 16, 512


class Probe:
    def __init__(self, task: Task, max_seq_length: int, run: Path, ctx: DistContext) -> None:
        """The batches are held-out text, or else the stream's first. They don't depend on the ranks or the batch."""
        self._task, tokens = task, max(_TOKENS_A_BATCH, max_seq_length)
        count = max(1, _BATCHES * _TOKENS_A_BATCH // tokens)
        batches = task.held_out_batches(tokens)
        if batches is None:
            batches = map(task.collate, ctx.on_main(lambda: _first_of_the_stream(task, tokens, count, run)))
        self._batches: list[MicroBatch] = list(islice(batches, count))

    def phase(self, fraction: float) -> str:
        """Name the text and the objective at `fraction` of the run. Losses compare only within one phase."""
        task = self._task
        return files.digest(task.data_identity, task.validation_identity, task.phase(fraction))

    def loss(self, model: Any, fraction: float) -> float:
        batches = [self._task.for_phase(batch, fraction) for batch in self._batches]
        total = sum(float(model(batch, predict=True)[0]) for batch in batches)
        return total / max(1, sum(batch.num_targets for batch in batches))


def _first_of_the_stream(task: Task, tokens: int, count: int, run: Path) -> list[Sequences]:
    """The run keeps them, so that a resume reads nothing from the start. Their masks are not those trained on."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = files.read_json(run / layout.PROBE)[task.data_identity]
        return [Sequences(**{name: np.array(*array) for name, array in fields.items()}) for fields in stored]
    loader = task.loader(BatchPlan(tokens, True, 1, 1), 0)
    taken = [replace(x, keys=splitmix64(x.keys)) for (x,) in islice(loader, count)]
    with checkpoints.writing(layout.PROBE, run):
        stored = [
            {name: [x.tolist(), x.dtype.str] for name, x in vars(part).items() if x is not None} for part in taken
        ]
        files.write_json(run / layout.PROBE, {task.data_identity: stored})
    return taken
