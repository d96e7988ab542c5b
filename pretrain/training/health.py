"""Health checks count the skipped steps, and notice when a run diverges, recovers or rises above its lowest loss."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from loguru import logger

from pretrain.backend.engine import Engine, StepOutput
from pretrain.checkpoint.saver import Saver
from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.distributed.context import DistContext
from pretrain.errors import RunDiverged
from pretrain.experiment import layout
from pretrain.experiment.directory import RunDirectory
from pretrain.tasks.base import EvalResult, Task
from pretrain.training.advice import way_back
from pretrain.training.probe import Probe
from pretrain.training.reporting import Reporter

_MOST_SKIPPED_IN_A_ROW = 10
# fp16 skips steps as a matter of course, until its loss scale has come down far enough.
_MOST_SKIPPED_IN_FP16 = 50
# A loss has diverged when it is twice that of guessing, and this many nats above it.
_LEAST_EXCESS = 8.0
# A healthy model can lose this much on a few hard targets, which counts when a batch has no others.
_UNLUCKY_LOSS = 30.0


@dataclass
class Health:
    task: Task
    engine: Engine
    state: TrainerState
    ctx: DistContext
    reporter: Reporter
    saver: Saver

    def __post_init__(self) -> None:
        self._run, self._checked_step, self._is_finite = self.reporter.run, 0, True
        self._uncounted: list[tuple[int, StepOutput]] = []

    def add_step(self, output: StepOutput) -> None:
        self._uncounted.append((self.state.step, output))
        self.count_skips(leave_newest=output.is_pending)

    def count_skips(self, leave_newest: bool = False) -> None:
        """A skip that the device decides is read a step late, so that its queue never drains."""
        state, is_fp16 = self.state, self.engine.dtype == "fp16"
        while len(self._uncounted) > leave_newest:
            step, output = self._uncounted.pop(0)
            state.skipped_steps += output.is_skipped
            state.skipped_in_a_row = state.skipped_in_a_row + 1 if output.is_skipped else 0
            if output.is_skipped and not is_fp16:
                logger.warning(f"Step {step} was skipped: its loss or gradient is not finite")
            cause = None
            if output.is_skipped and output.has_lowest_scale:
                cause = "the gradient overflows even with the fp16 loss scale at its floor, so try --dtype bf16 or fp32"
            elif state.skipped_in_a_row >= (_MOST_SKIPPED_IN_FP16 if is_fp16 else _MOST_SKIPPED_IN_A_ROW):
                cause = f"the loss or gradient was not finite for {state.skipped_in_a_row} steps in a row"
            if cause:
                state.skipped_steps += sum(later.is_skipped for _, later in self._uncounted)
                self.reporter.log_training()
                self.saver.wait()
                raise RunDiverged(f"Training diverged at step {step}: {cause}. {way_back(self._run)}")

    @property
    def highest_sane_loss(self) -> float:
        """A model that is new to its task can start far above chance, which is no divergence."""
        usual = max(self.task.chance_loss, self.state.lowest_loss or 0.0)
        return usual + max(usual, _LEAST_EXCESS)

    def check(self, batch: Any) -> None:
        """Score the present weights on the next micro-batch, since a step's own loss is from before its update."""
        state = self.state
        self.count_skips()
        if self._checked_step == state.step:
            return
        with self.engine.evaluating(self.task.forward_options(state.step, state.furthest_share)) as model:
            total, targets = self.ctx.sum([float(model(batch)), batch.num_targets])
        self._checked_step, self._is_finite = state.step, math.isfinite(total)
        is_sane = self._is_finite and total <= self.highest_sane_loss * targets + _UNLUCKY_LOSS
        fault = f"its loss is {total / max(1, targets):,.4g}, where guessing gives {self.task.chance_loss:,.3g}"
        if not state.has_lost_its_start:  # only a validation can tell that it is back
            self._note(None if is_sane else fault)

    def judge_finetuning(self, result: EvalResult) -> bool:
        """Note whether the run has diverged. Return whether its loss is falling while the start still scores best."""
        state, loss = self.state, result.metrics.get("val_loss", math.nan)
        start = state.best_score if state.best_step == 0 else None
        state.has_lost_its_start = start is not None and result.score > start + result.leeway
        if state.has_lost_its_start:
            self._note("it scores far worse than at step 0")
        elif self._is_finite and loss <= self.highest_sane_loss:  # one odd label can spoil a micro-batch's loss
            self._note(None)
        if is_lowest := state.is_lowest(loss):
            state.lowest_loss = loss
        return is_lowest and start is not None

    def score_on(self, probe: Probe) -> None:
        state, had_risen = self.state, self.state.has_risen
        with self.engine.evaluating(self.task.forward_options(state.step, state.furthest_share)) as model:
            loss = self.ctx.all_gather(probe.loss(model, state.furthest_share))[0]
        state.note_probe(probe.phase(state.furthest_share), loss)
        if state.has_risen and state.is_healthy and not had_risen:
            logger.warning(
                f"step {state.step}: the loss has risen to {loss:.4f}, from {state.lowest_loss:.4f} at step "
                f"{state.lowest_step}. That checkpoint is kept, and a resume with a lower --lr goes back to it"
            )

    def require_finite(self) -> None:
        if self.state.diverged_at is not None and (self.state.skipped_in_a_row or not self._is_finite):
            raise self._diverged("give a loss or a gradient that is not finite")

    def require_useful_weights(self) -> None:
        if self.state.has_lost_its_start:
            raise self._diverged("score far worse than those that it began with, and no others scored better")
        if self.state.diverged_at is not None:
            raise self._diverged("give a loss far above that of guessing")

    def _diverged(self, fault: str) -> RunDiverged:
        state, best = self.state, self._run / layout.BEST_MODEL
        earlier = f"; {layout.BEST_MODEL}/ has those of step {state.best_step}" * self.ctx.on_main(best.is_dir)
        return RunDiverged(
            f"Training diverged at step {state.diverged_at}: its last weights {fault}, so no model was written"
            f"{earlier}. {way_back(self._run)}"
        )

    def _note(self, fault: str | None) -> None:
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
