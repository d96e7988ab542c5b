"""The feed gives the trainer each step's batches, with the totals that the ranks exchange in one message a step."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pretrain.checkpoint.saver import Saver
from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.data.sampler import DataLoader
from pretrain.distributed.context import DistContext
from pretrain.experiment import layout
from pretrain.model.packed_model import PackedModel
from pretrain.tasks.base import Task
from pretrain.training.prefetch import BatchPrefetcher, StepBatches
from pretrain.training.stopping import StopRequests


@dataclass(frozen=True)
class Step:
    data: StepBatches  # this rank's
    num_targets: int
    num_tokens: int
    flops: float
    stop_signal: int


@dataclass
class Feed:
    """It is always one step ahead, and keeps the run's clock, which is rank 0's."""

    task: Task
    model: PackedModel
    loader: DataLoader
    state: TrainerState
    ctx: DistContext
    stops: StopRequests
    saver: Saver
    run: Path

    def __post_init__(self) -> None:
        self.upcoming: Step
        self.position = self.loader.position  # after the last step that was trained
        self._prefetcher = BatchPrefetcher(self.loader, lambda x: self.model.copy_ahead(self.task.collate(x)))
        self._origin = time.perf_counter() - self.state.elapsed

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._origin

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the run's clock for the block."""
        began = time.perf_counter()
        yield
        self._origin += time.perf_counter() - began

    def request_stop(self, signal_number: int) -> None:
        """Note a signal that all ranks have seen since their last exchange."""
        self.upcoming = replace(self.upcoming, stop_signal=self.upcoming.stop_signal or signal_number)

    def begin(self) -> None:
        self.upcoming = self._exchange(0.0, None)

    def advance(self, forward_seconds: float, step_began: float) -> None:
        """Note that the upcoming step is trained, and take the next."""
        self.position = self.upcoming.data.position
        self.upcoming = self._exchange(forward_seconds, step_began)

    def positions(self) -> list[Any]:
        """Return one position for all ranks, or one each if they differ."""
        positions = self.ctx.all_gather(self.position)[:: self.ctx.tensor_size]
        return positions[:1] if all(x == positions[0] for x in positions) else positions

    def close(self) -> None:
        self._prefetcher.close()

    def _exchange(self, forward_seconds: float, step_began: float | None) -> Step:
        data, ctx, state = self._prefetcher.take(), self.ctx, self.state
        data = replace(data, batches=[self.task.for_phase(x, state.furthest_share) for x in data.batches])
        now = time.perf_counter()
        own = {
            "targets": sum(batch.num_targets for batch in data.batches),
            "tokens": sum(batch.num_tokens for batch in data.batches),
            "flops": sum(map(self.model.flops, data.batches)),
            "signal": self.stops.signal_number(self.run / layout.STOP if ctx.is_main else None),
            "failed": self.saver.has_failed,
            "elapsed": now - self._origin,
            "seconds": now - (step_began or now),
            "waited": data.waited,
            "alone": data.waited + forward_seconds,
        }
        by_rank = dict(zip(own, ctx.all_gather_floats(list(own.values())).T, strict=True))
        if by_rank["failed"].any():
            self.saver.raise_failure()
        state.elapsed = float(by_rank["elapsed"][0])
        if step_began:
            state.step_seconds = float(by_rank["seconds"][0])  # the schedule reads it, so all ranks need the same
            *rest, slowest = np.sort(by_rank["alone"]).tolist()
            state.sums.seconds += state.step_seconds + time.perf_counter() - now
            state.sums.data_wait += float(by_rank["waited"].max())
            state.sums.rank_gap += slowest - float(np.median(rest)) if rest else 0.0
        targets, tokens, flops = (by_rank[name][:: ctx.tensor_size].sum() for name in ("targets", "tokens", "flops"))
        # The launcher follows a Ctrl-C with a SIGTERM of its own.
        numbers = sorted(by_rank["signal"].tolist(), key=lambda number: (number == 0, number == signal.SIGTERM))
        return Step(data, int(targets), int(tokens), float(flops), int(numbers[0]))
