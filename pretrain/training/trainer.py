"""The trainer runs the training loop, for any task."""

import math
import time
from dataclasses import dataclass
from functools import partial

from pretrain.backend.engine import Engine
from pretrain.checkpoint import checkpoints
from pretrain.checkpoint.saver import Saver
from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.config.flags import Flags
from pretrain.data.rng import splitmix64
from pretrain.data.sampler import DataLoader
from pretrain.distributed.context import DistContext
from pretrain.tasks.base import Task
from pretrain.training import auto_compile
from pretrain.training.feed import Feed
from pretrain.training.health import Health
from pretrain.training.probe import Probe
from pretrain.training.reporting import Reporter
from pretrain.training.schedule import Schedule
from pretrain.training.stopping import StopRequests
from pretrain.training.suite_scores import SuiteScorer
from pretrain.training.validation import Validator


@dataclass
class Trainer:
    flags: Flags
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
        task, state, ctx, saver = self.task, self.state, self.ctx, self.saver
        self._run, self._saved_at = self.reporter.run, state.elapsed
        self._group_schedules = {name: self.schedule.with_peak(*x) for name, x in task.lr_groups().items()}
        self._feed = Feed(task, self.engine.model, self.loader, state, ctx, self.stops, saver, self._run)
        self._health = Health(task, self.engine, state, ctx, self.reporter, saver)
        self.validator = Validator(task, self.engine, state, ctx, self.reporter, saver, self._health)
        self._scorer = SuiteScorer(self.flags, task, self.engine, state, ctx, self.reporter, self.stops)

    def train(self) -> int:
        """Train to the end and return 0, or until asked to stop and return the signal's number."""
        flags, state = self.flags, self.state
        self._begin()
        while not self._is_finished():
            self._train_step()
            if state.step % flags.log_every == 0 or self._is_finished():
                self._log_training()
            if flags.validation_interval and state.step % flags.validation_interval == 0:
                self._validate()
                self._run_suite()
            if self._is_finished():
                break
            stop_signal = self._feed.upcoming.stop_signal
            is_overdue = state.elapsed - self._saved_at >= 60 * (flags.checkpoint_minutes or math.inf)
            if state.step % flags.checkpoint_every == 0 or is_overdue or state.is_decay_start or stop_signal:
                self._save_checkpoint(in_background=not stop_signal)
            if stop_signal:
                return stop_signal
        self._finish()
        return 0

    def close(self) -> None:
        self.saver.close()
        self._feed.close()

    def _begin(self) -> None:
        """Score the first weights, with which the later ones are compared."""
        state, task = self.state, self.task
        self._probe = Probe(task, self.flags.max_seq_length, self._run, self.ctx) if task.has_probe else None
        if state.step == 0 and task.eval_on_start:
            self._save_checkpoint()  # from here on the run needs no source model
        if state.step == 0 and (task.eval_on_start or task.load_best_model_at_end):
            self._validate()
        if self._is_saved() and self._probe and state.phase != self._probe.phase(state.furthest_share):
            self._health.score_on(self._probe)  # as in a fork, or after a change of corpus
        self.validator.replace_a_lost_best()
        self._feed.begin()
        interval = self.flags.validation_interval
        if interval and state.step % interval == 0 and (state.step or task.eval_on_start):
            self._run_suite()  # a stop may have cut it short
        self.engine.set_options(task.forward_options(state.step, state.furthest_share))
        auto_compile.check_first_step(self.engine, self._feed.upcoming.data.batches[0], self.ctx)

    def _train_step(self) -> None:
        state, step, began = self.state, self._feed.upcoming, time.perf_counter()
        state.step += 1
        state.clock = state.elapsed + state.step_seconds
        fraction = self.schedule.fraction(state.step, state.clock)
        self.task.note_progress(state.step, state.furthest_share, fraction)
        state.trained_share, state.furthest_share = state.furthest_share, max(state.furthest_share, fraction)
        if state.step == self.schedule.warmup_steps:
            state.warmup_clock = state.clock
        state.lr = self.schedule.lr(state.step, fraction, state.warmup_clock)
        group_lrs = {name: x.lr(state.step, fraction, state.warmup_clock) for name, x in self._group_schedules.items()}
        self.engine.set_options(self.task.forward_options(state.step, state.furthest_share))
        seed = int(splitmix64(self.flags.seed, state.step)[0] >> 1)
        step_losses = partial(self.task.step_losses, ctx=self.ctx)
        output = self.engine.step(step.data.batches, step.num_targets, state.lr, seed, step_losses, group_lrs)
        state.tokens += step.num_tokens
        self._feed.advance(output.forward_seconds, began)
        state.is_decay_start = self.schedule.is_decay_start(state.step, state.clock, state.elapsed + state.step_seconds)
        self.reporter.add_step(output, step.num_targets, step.num_tokens, step.flops)
        self._health.add_step(output)

    def _finish(self) -> None:
        self.saver.wait()
        self.reporter.log_training()
        self._check_health()
        self._health.require_finite()
        self._validate()
        self._run_suite()
        self._save_checkpoint()
        self._health.require_useful_weights()
        self.validator.save_final_model()

    def _is_finished(self) -> bool:
        return self.schedule.has_ended(self.state, self.flags.patience)

    def _is_saved(self) -> bool:
        return self.ctx.on_main(checkpoints.folder_of(self._run, self.state.step).exists)

    def _log_training(self) -> None:
        self._health.count_skips()
        loss = self.reporter.log_training()
        if self.state.diverged_at is not None or loss > self._health.highest_sane_loss:
            self._check_health()

    def _check_health(self) -> None:
        if self.state.step:
            self._health.check(self._feed.upcoming.data.batches[0])

    def _validate(self) -> None:
        is_on = self.flags.validation_interval and self.task.validation_identity
        if is_on and self.state.validated_step != self.state.step:
            self._check_health()
            self.validator.validate()

    def _run_suite(self) -> None:
        if self.flags.eval_suite and not self._feed.upcoming.stop_signal:
            with self._feed.paused():
                self._feed.request_stop(self._scorer.score())

    def _save_checkpoint(self, in_background: bool = False) -> None:
        state = self.state
        self.saver.wait()
        if self._is_saved():
            return
        self._check_health()
        if self._probe:
            self._health.score_on(self._probe)
        state.positions, state.loss_scaler = self._feed.positions(), self.engine.scaler_state()
        self.reporter.sync()
        self.saver.save(self.engine, state, in_background)
        self._saved_at = self.ctx.all_gather(self._feed.elapsed)[0]
