"""The training loop."""

import math
import shutil
import signal
import time
from dataclasses import dataclass, replace

import numpy as np
from loguru import logger

from pretrain import files
from pretrain.config.batch import Split
from pretrain.data.noise import mix
from pretrain.errors import RunFailed
from pretrain.training import checkpoints
from pretrain.training.engine import Engine
from pretrain.training.progress import Progress
from pretrain.training.ranks import Ranks
from pretrain.training.reporting import Reporter
from pretrain.training.schedule import Schedule
from pretrain.training.stopping import StopRequests
from pretrain.training.supply import Delivery, Supply
from pretrain.training.task import Task

_MOST_SKIPPED_IN_A_ROW = 10
# fp16 skips steps as a matter of course, until its loss scale has come down far enough.
_MOST_SKIPPED_IN_FP16 = 50


@dataclass(frozen=True)
class _Agreement:
    """What the ranks tell each other between two steps, in one message."""

    delivery: Delivery
    predicted: int
    tokens: int
    flops: float
    stop_signal: int


def is_finished(progress: Progress, schedule: Schedule) -> bool:
    patience = schedule.flags.patience or math.inf
    return schedule.share(progress.step, progress.clock) >= 1 or progress.validations_without_gain >= patience


class Loop:
    def __init__(
        self,
        task: Task,
        engine: Engine,
        split: Split,
        schedule: Schedule,
        progress: Progress,
        ranks: Ranks,
        reporter: Reporter,
        stops: StopRequests,
    ) -> None:
        self._task, self._engine, self._split, self._schedule = task, engine, split, schedule
        self._progress, self._ranks, self._reporter, self._stops = progress, ranks, reporter, stops
        self._flags, self._run = schedule.flags, reporter.run
        feed = task.feed(split, ranks.data_rank)
        if progress.positions:
            feed.position = progress.positions[ranks.data_rank % len(progress.positions)]
        self._position = feed.position
        self._supply = Supply(task, feed)
        self._origin = time.perf_counter() - progress.elapsed
        self._saved_at = progress.elapsed

    def run(self) -> int:
        """Train to the end and return 0, or until asked to stop and return the signal's number."""
        flags, progress = self._flags, self._progress
        if progress.step == 0 and flags.init_from and not self._task.is_finetuning:
            self._save()  # from here on the run needs no source model
            self._validate()
        upcoming = self._agree()
        while not is_finished(progress, self._schedule):
            upcoming = self._step(upcoming)
            if progress.step % flags.log_every == 0 or is_finished(progress, self._schedule):
                self._reporter.log_training()
            if flags.validation_interval and progress.step % flags.validation_interval == 0:
                self._validate()
            if is_finished(progress, self._schedule):
                break
            is_overdue = progress.elapsed - self._saved_at >= 60 * (flags.checkpoint_minutes or math.inf)
            if progress.step % flags.checkpoint_every == 0 or is_overdue or upcoming.stop_signal:
                self._save()
            if upcoming.stop_signal:
                return upcoming.stop_signal
        self._reporter.log_training()
        self._validate()
        self._save()
        if self._task.is_finetuning and progress.best_step is not None:
            self._ranks.on_first(self._end_on_best)
        else:
            self._write_model("model")
        return 0

    def close(self) -> None:
        self._supply.close()

    def _step(self, agreed: _Agreement) -> _Agreement:
        progress, began = self._progress, time.perf_counter()
        progress.step += 1
        progress.clock = progress.elapsed + progress.step_seconds
        share = self._schedule.share(progress.step, progress.clock)
        progress.furthest_share = max(progress.furthest_share, share)
        progress.lr = self._schedule.rate(progress.step, share)
        self._set_manner(validating=False)
        seed = int(mix(self._flags.seed, progress.step)[0] >> 1)
        outcome = self._engine.step(agreed.delivery.batches, agreed.predicted, progress.lr, seed)
        self._position = agreed.delivery.position
        progress.tokens += agreed.tokens
        progress.skipped_steps += outcome.is_skipped
        progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if outcome.is_skipped else 0
        upcoming = self._agree(outcome.forward_seconds, began)
        self._reporter.add_step(outcome, agreed.predicted, agreed.tokens, agreed.flops)
        most_skipped = _MOST_SKIPPED_IN_FP16 if self._engine.dtype == "fp16" else _MOST_SKIPPED_IN_A_ROW
        if outcome.is_scale_at_floor or progress.skipped_in_a_row >= most_skipped:
            self._reporter.log_training()
            raise _diverged(progress, outcome.is_scale_at_floor)
        return upcoming

    def _agree(self, forward_seconds: float = 0.0, step_began: float | None = None) -> _Agreement:
        delivery, ranks, progress = self._supply.take(), self._ranks, self._progress
        now = time.perf_counter()
        own = {
            "predicted": sum(len(batch.predicted) for batch in delivery.batches),
            "tokens": sum(len(batch.ids) for batch in delivery.batches),
            "flops": sum(map(self._engine.model.flops, delivery.batches)),
            "signal": self._stops.signal_number(self._run / "STOP" if ranks.is_first else None),
            "elapsed": now - self._origin,
            "seconds": now - (step_began or now),
            "waited": delivery.waited,
            "alone": delivery.waited + forward_seconds,
        }
        told = dict(zip(own, ranks.exchange(list(own.values())).T, strict=True))
        progress.elapsed = float(told["elapsed"][0])
        if step_began:
            progress.step_seconds = float(told["seconds"][0])  # the schedule reads it, so all ranks need the same
            *rest, slowest = np.sort(told["alone"]).tolist()
            progress.sums.seconds += progress.step_seconds + time.perf_counter() - now
            progress.sums.data_wait += float(told["waited"].max())
            progress.sums.rank_gap += slowest - float(np.median(rest)) if rest else 0.0
        predicted, tokens, flops = (told[name][:: ranks.tensor_size].sum() for name in ("predicted", "tokens", "flops"))
        # The launcher follows a Ctrl-C with a SIGTERM of its own.
        numbers = sorted(told["signal"].tolist(), key=lambda number: (number == 0, number == signal.SIGTERM))
        return _Agreement(delivery, int(predicted), int(tokens), float(flops), int(numbers[0]))

    def _set_manner(self, validating: bool) -> None:
        model = self._engine.model
        manner = self._task.manner(self._progress.step, self._progress.furthest_share, validating)
        model.manner = replace(manner, fast_kernel=model.manner.fast_kernel)

    def _validate(self) -> None:
        progress = self._progress
        is_on = self._flags.validation_interval and self._task.validation_identity
        if not is_on or progress.validated_step == progress.step:
            return
        self._set_manner(validating=True)
        with self._engine.evaluating() as model:
            scores = self._task.validate(model, self._split, self._ranks)
        is_best = scores.to_lower < (math.inf if progress.best_score is None else progress.best_score)
        self._reporter.log_validation(scores, is_best)
        progress.validated_step = progress.step
        progress.validations_without_gain = 0 if is_best else progress.validations_without_gain + 1
        if is_best:
            progress.best_score, progress.best_step = scores.to_lower, progress.step
            self._write_model("best")

    def _save(self) -> None:
        progress, ranks = self._progress, self._ranks
        if ranks.on_first(checkpoints.folder_of(self._run, progress.step).exists):
            return
        positions = ranks.gather(self._position)[:: ranks.tensor_size]
        progress.positions = positions[:1] if all(x == positions[0] for x in positions) else positions
        progress.loss_scaler = self._engine.scaler_state()
        self._reporter.sync()
        checkpoints.save(self._run, self._engine, progress, ranks, self._flags.keep_checkpoints)
        self._saved_at = ranks.gather(time.perf_counter() - self._origin)[0]
        logger.debug(f"Saved the checkpoint of step {progress.step}")

    def _end_on_best(self) -> None:
        with checkpoints.writing("model/", self._run), files.replacing_folder(self._run / "model") as folder:
            shutil.copytree(self._run / "best", folder, dirs_exist_ok=True)

    def _write_model(self, name: str) -> None:
        progress, weights = self._progress, self._engine.weights()
        with self._ranks.together(), checkpoints.writing(f"{name}/", self._run):
            if self._ranks.is_first:
                with files.replacing_folder(self._run / name) as folder:
                    self._task.write_model(folder, weights, self._run, progress.step, progress.furthest_share)


def _diverged(progress: Progress, is_scale_at_floor: bool) -> RunFailed:
    cause = f"the loss or gradient was not finite for {progress.skipped_in_a_row} steps in a row"
    remedy = "a lower --lr, or start anew with a longer --warmup"
    if is_scale_at_floor:
        cause, remedy = (
            "the gradient overflows even with the fp16 loss scale at its floor",
            f"--dtype bf16 or fp32 or {remedy}",
        )
    return RunFailed(
        f"Training diverged at step {progress.step}: {cause}. Resume from the last checkpoint with {remedy}"
    )
