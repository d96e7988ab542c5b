"""The trainer runs the training loop, for any task."""

import math
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from loguru import logger

from pretrain import files
from pretrain.backend.engine import Engine, StepOutput
from pretrain.checkpoint import checkpoints, exports
from pretrain.checkpoint.saver import Saver
from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.config.flags import TrainerFlags
from pretrain.data.rng import splitmix64
from pretrain.data.sampler import DataLoader
from pretrain.distributed.context import DistContext
from pretrain.errors import RunDiverged
from pretrain.experiment import layout
from pretrain.experiment.directory import RunDirectory
from pretrain.model.heads.language_model import LanguageModel
from pretrain.run.next_steps import Examples
from pretrain.tasks.base import EvalResult, Task
from pretrain.training import auto_compile
from pretrain.training.advice import way_back
from pretrain.training.prefetch import BatchPrefetcher, StepBatches
from pretrain.training.probe import Probe
from pretrain.training.reporting import Reporter
from pretrain.training.schedule import Schedule
from pretrain.training.stopping import StopRequests

_MOST_SKIPPED_IN_A_ROW = 10
# fp16 skips steps as a matter of course, until its loss scale has come down far enough.
_MOST_SKIPPED_IN_FP16 = 50
# A loss has diverged when it is twice that of guessing, and this many nats above it.
_LEAST_EXCESS = 8.0
# A healthy model can lose this much on a few hard targets, which counts when a batch has no others.
_UNLUCKY_LOSS = 30.0


@dataclass(frozen=True)
class _NextStep:
    """This holds a rank's batches, with the totals that the ranks tell each other in one message between steps."""

    data: StepBatches
    num_targets: int
    num_tokens: int
    flops: float
    stop_signal: int


def is_finished(state: TrainerState, schedule: Schedule, patience: int | None) -> bool:
    return schedule.fraction(state.step, state.clock) >= 1 or state.is_out_of(patience)


@dataclass
class Trainer:
    flags: TrainerFlags
    seed: int
    max_seq_length: int
    task: Task
    engine: Engine
    loader: DataLoader
    schedule: Schedule
    state: TrainerState
    ctx: DistContext
    reporter: Reporter
    stops: StopRequests
    saver: Saver

    def __post_init__(self) -> None:
        state, loader = self.state, self.loader
        self._run, self._position = self.reporter.run, loader.position
        self._group_schedules = {name: self.schedule.with_peak(*x) for name, x in self.task.lr_groups().items()}
        self.prefetcher = BatchPrefetcher(loader, lambda x: self.engine.model.copy_ahead(self.task.collate(x)))
        self._checked_step, self._is_finite = 0, True
        self.examples: Examples = []
        self._uncounted: list[tuple[int, StepOutput]] = []
        self._origin, self._saved_at = time.perf_counter() - state.elapsed, state.elapsed

    def train(self) -> int:
        """Train to the end and return 0, or until asked to stop and return the signal's number."""
        flags, state = self.flags, self.state
        self._begin()
        self._upcoming = self._next_step()
        self._set_forward_options(validating=False)
        auto_compile.check_first_step(self.engine, self._upcoming.data.batches[0], self.ctx)
        while not self._is_finished():
            self._train_step()
            if state.step % flags.log_every == 0 or self._is_finished():
                self._log_training()
            if flags.validation_interval and state.step % flags.validation_interval == 0:
                self._validate()
            if self._is_finished():
                break
            stop_signal = self._upcoming.stop_signal
            is_overdue = state.elapsed - self._saved_at >= 60 * (flags.checkpoint_minutes or math.inf)
            if state.step % flags.checkpoint_every == 0 or is_overdue or state.is_decay_start or stop_signal:
                self._save_checkpoint(in_background=not stop_signal)
            if stop_signal:
                return stop_signal
        self._finish()
        return 0

    def _begin(self) -> None:
        """Score the first weights, with which the later ones are compared."""
        state, task = self.state, self.task
        is_pretraining = isinstance(self.engine.model, LanguageModel) and not task.load_best_model_at_end
        self._probe = Probe(task, self.max_seq_length, self._run, self.ctx) if is_pretraining else None
        if state.step == 0 and task.eval_on_start:
            self._save_checkpoint()  # from here on the run needs no source model
        if state.step == 0 and (task.eval_on_start or task.load_best_model_at_end):
            self._validate()
        is_saved = self.ctx.on_main(checkpoints.folder_of(self._run, state.step).exists)
        if self._probe and is_saved and state.phase != self._probe.phase(state.furthest_share):
            self._score_on_probe()  # as in a fork, or after a change of corpus
        if task.load_best_model_at_end and not self.ctx.on_main((self._run / layout.BEST_MODEL).is_dir):
            state.best_score = state.validated_step = None  # it is lost, so the next one takes its place

    def _finish(self) -> None:
        state, best = self.state, self._run / layout.BEST_MODEL
        self.saver.wait()
        self.reporter.log_training()
        self._check_health()
        if state.diverged_at is not None and (state.skipped_in_a_row or not self._is_finite):
            raise self._diverged("give a loss or a gradient that is not finite")
        self._validate()
        self._save_checkpoint()
        if state.has_lost_its_start:
            raise self._diverged("score far worse than those that it began with, and no others scored better")
        if state.diverged_at is not None:
            raise self._diverged("give a loss far above that of guessing")
        if self.task.load_best_model_at_end and state.best_step == 0:
            logger.warning("No validation beat that of step 0, so the model has the weights that the run began with")
        if self.task.load_best_model_at_end and self.ctx.on_main(best.is_dir):
            with self.ctx.synchronized(), checkpoints.writing(f"{layout.FINAL_MODEL}/", self._run):
                if self.ctx.is_main:
                    exports.copy(best, self._run / layout.FINAL_MODEL)
        else:
            self._save_model(layout.FINAL_MODEL)

    def _diverged(self, fault: str) -> RunDiverged:
        state, best = self.state, self._run / layout.BEST_MODEL
        earlier = f"; {layout.BEST_MODEL}/ has those of step {state.best_step}" * self.ctx.on_main(best.is_dir)
        return RunDiverged(
            f"Training diverged at step {state.diverged_at}: its last weights {fault}, so no model was written"
            f"{earlier}. {way_back(self._run)}"
        )

    def _is_finished(self) -> bool:
        return is_finished(self.state, self.schedule, self.flags.patience)

    def _train_step(self) -> None:
        state, step, began = self.state, self._upcoming, time.perf_counter()
        state.step += 1
        state.clock = state.elapsed + state.step_seconds
        fraction = self.schedule.fraction(state.step, state.clock)
        was_scored = self.task.trains_for_validation(state.furthest_share)
        state.furthest_share = max(state.furthest_share, fraction)
        if not was_scored and self.task.trains_for_validation(state.furthest_share):
            logger.info(f"step {state.step}: the causal phase ends, so the loss will jump and then fall again")
        if state.step == self.schedule.warmup_steps:
            state.warmup_clock = state.clock
        state.lr = self.schedule.lr(state.step, fraction, state.warmup_clock)
        self._set_forward_options(validating=False)
        seed = int(splitmix64(self.seed, state.step)[0] >> 1)
        group_lrs = {name: x.lr(state.step, fraction, state.warmup_clock) for name, x in self._group_schedules.items()}
        step_losses = partial(self.task.step_losses, ctx=self.ctx)
        output = self.engine.step(step.data.batches, step.num_targets, state.lr, seed, step_losses, group_lrs)
        self._position = step.data.position
        state.tokens += step.num_tokens
        self._uncounted.append((state.step, output))
        self._upcoming = self._next_step(output.forward_seconds, began)
        state.is_decay_start = self.schedule.is_decay_start(state.step, state.clock, state.elapsed + state.step_seconds)
        self.reporter.add_step(output, step.num_targets, step.num_tokens, step.flops)
        self._count_skips(leave_newest=output.is_pending)

    def _count_skips(self, leave_newest: bool = False) -> None:
        """A skip that the device decides is read a step late, so that its queue never drains."""
        state, is_fp16 = self.state, self.engine.dtype == "fp16"
        while len(self._uncounted) > leave_newest:
            step, output = self._uncounted.pop(0)
            state.skipped_steps += output.is_skipped
            state.skipped_in_a_row = state.skipped_in_a_row + 1 if output.is_skipped else 0
            if output.is_skipped and not is_fp16:
                logger.warning(f"Step {step} was skipped: its loss or gradient is not finite")
            is_at_floor = output.is_skipped and output.has_lowest_scale
            if is_at_floor or state.skipped_in_a_row >= (_MOST_SKIPPED_IN_FP16 if is_fp16 else _MOST_SKIPPED_IN_A_ROW):
                state.skipped_steps += sum(later.is_skipped for _, later in self._uncounted)
                self.reporter.log_training()
                self.saver.wait()
                raise _skipped_too_often(replace(state, step=step), is_at_floor, self._run)

    def _log_training(self) -> None:
        self._count_skips()
        loss = self.reporter.log_training()
        if self.state.diverged_at is not None or loss > self._highest_sane_loss():
            self._check_health()

    def _highest_sane_loss(self) -> float:
        """A model that is new to its task can start far above chance, which is no divergence."""
        usual = max(self.task.chance_loss, self.state.lowest_loss or 0.0)
        return usual + max(usual, _LEAST_EXCESS)

    def _check_health(self) -> None:
        """Score the present weights on the next micro-batch, since a step's own loss is from before its update."""
        state = self.state
        self._count_skips()
        if self._checked_step == state.step:
            return
        batch = self._upcoming.data.batches[0]
        self._set_forward_options(validating=False)
        with self.engine.evaluating() as model:
            total, targets = self.ctx.sum([float(model(batch)), batch.num_targets])
        self._checked_step, self._is_finite = state.step, math.isfinite(total)
        is_sane = self._is_finite and total <= self._highest_sane_loss() * targets + _UNLUCKY_LOSS
        if not state.has_lost_its_start:  # only a validation can tell that it is back
            self._note_health(None if is_sane else self._against_guessing(total / max(1, targets)))

    def _against_guessing(self, loss: float) -> str:
        return f"its loss is {loss:,.4g}, where guessing gives {self.task.chance_loss:,.3g}"

    def _note_health(self, fault: str | None) -> None:
        state, before = self.state, self.state.diverged_at
        state.diverged_at = (before or state.step) if fault else None
        if state.diverged_at == before:
            return
        if fault:
            self.saver.wait()  # the advice names the last healthy checkpoint
            logger.warning(f"The run has diverged at step {state.step}: {fault}. {way_back(self._run)}")
        else:
            logger.info(f"step {state.step}: the loss is back in its usual range")
        if self.ctx.is_main:
            with suppress(OSError):  # a full disk is reported by the write that matters
                RunDirectory(self._run).write_status("running", state.step, state.diverged_at)

    def _next_step(self, forward_seconds: float = 0.0, step_began: float | None = None) -> _NextStep:
        data, ctx, state = self.prefetcher.take(), self.ctx, self.state
        data = replace(data, batches=[self.task.for_phase(x, state.furthest_share) for x in data.batches])
        now = time.perf_counter()
        own = {
            "targets": sum(batch.num_targets for batch in data.batches),
            "tokens": sum(batch.num_tokens for batch in data.batches),
            "flops": sum(map(self.engine.model.flops, data.batches)),
            "signal": self.stops.signal_number(self._run / layout.STOP if ctx.is_main else None),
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
        return _NextStep(data, int(targets), int(tokens), float(flops), int(numbers[0]))

    def _set_forward_options(self, validating: bool) -> None:
        options = self.task.forward_options(self.state.step, self.state.furthest_share, validating)
        self.engine.model.options = replace(self.engine.model.options, **options)

    def _validate(self) -> None:
        state = self.state
        is_on = self.flags.validation_interval and self.task.validation_identity
        if not is_on or state.validated_step == state.step:
            return
        self._check_health()
        self._set_forward_options(validating=True)
        with self.engine.evaluating() as model:
            result = self.task.validate(model, self.ctx)
        is_learning = self.task.load_best_model_at_end and self._judge_finetuning(result)
        is_best = state.diverged_at is None and result.score < (
            math.inf if state.best_score is None else state.best_score
        )
        self.reporter.log_validation(result, is_best)
        state.validated_step, self.examples = state.step, result.examples
        is_stalled = not (is_best or is_learning) and self._is_validated_as_trained()
        state.validations_without_gain = state.validations_without_gain + 1 if is_stalled else 0
        if is_best:
            self.saver.wait()  # that checkpoint may need the best model that is about to go
            with self.ctx.synchronized(), checkpoints.writing(f"{layout.BEST_MODEL}/", self._run):
                if self.ctx.is_main:
                    exports.retire_best(self._run, state.best_step)
            state.best_score, state.best_step = result.score, state.step
            self._save_model(layout.BEST_MODEL)

    def _is_validated_as_trained(self) -> bool:
        """It is not in a causal first phase, nor while training has an attention window that the export lacks."""
        task, step, share = self.task, self.state.step, self.state.furthest_share
        trained, validated = (task.forward_options(step, share, x).get("window") for x in (False, True))
        return trained == validated and task.trains_for_validation(share)

    def _judge_finetuning(self, result: EvalResult) -> bool:
        """Note whether the run has diverged. Return whether its loss is falling while the start still scores best."""
        state, loss = self.state, result.metrics.get("val_loss", math.nan)
        start = state.best_score if state.best_step == 0 else None
        state.has_lost_its_start = start is not None and result.score > start + result.leeway
        if state.has_lost_its_start:
            self._note_health("it scores far worse than at step 0")
        elif self._is_finite and loss <= self._highest_sane_loss():  # one odd label can spoil a micro-batch's loss
            self._note_health(None)
        if is_lowest := state.is_lowest(loss):
            state.lowest_loss = loss
        return is_lowest and start is not None

    def _score_on_probe(self) -> None:
        if self._probe is None:
            return
        state, had_risen = self.state, self.state.has_risen
        self._set_forward_options(validating=False)
        with self.engine.evaluating() as model:
            loss = self.ctx.all_gather(self._probe.loss(model, state.furthest_share))[0]
        state.note_probe(self._probe.phase(state.furthest_share), loss)
        if state.has_risen and state.is_healthy and not had_risen:
            logger.warning(
                f"step {state.step}: the loss has risen to {loss:.4f}, from {state.lowest_loss:.4f} at step "
                f"{state.lowest_step}. That checkpoint is kept, and a resume with a lower --lr goes back to it"
            )

    def _save_checkpoint(self, in_background: bool = False) -> None:
        state, ctx = self.state, self.ctx
        self.saver.wait()
        if ctx.on_main(checkpoints.folder_of(self._run, state.step).exists):
            return
        self._check_health()
        self._score_on_probe()
        positions = ctx.all_gather(self._position)[:: ctx.tensor_size]
        state.positions = positions[:1] if all(x == positions[0] for x in positions) else positions
        state.loss_scaler = self.engine.scaler_state()
        self.reporter.sync()
        self.saver.save(self.engine, state, in_background)
        self._saved_at = ctx.all_gather(time.perf_counter() - self._origin)[0]

    def _save_model(self, name: str) -> None:
        weights = self.engine.weights()
        with self.ctx.synchronized(), checkpoints.writing(f"{name}/", self._run):
            if self.ctx.is_main:
                with files.replacing_folder(self._run / name) as folder:
                    self.task.save_model(folder, weights, self._run, self.state)
                    exports.write_manifest(folder, self.state.step)


def _skipped_too_often(state: TrainerState, is_scale_at_floor: bool, run: Path) -> RunDiverged:
    cause = f"the loss or gradient was not finite for {state.skipped_in_a_row} steps in a row"
    if is_scale_at_floor:
        cause = "the gradient overflows even with the fp16 loss scale at its floor, so try --dtype bf16 or fp32"
    return RunDiverged(f"Training diverged at step {state.step}: {cause}. {way_back(run)}")
