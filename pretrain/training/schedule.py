"""The learning rate is a pure function of how far the run has come: a linear warm-up, then the chosen decay."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.config.deepspeed_scheduler import Scheduler, scheduler_params
from pretrain.config.flags import ScheduleFlags


@dataclass(frozen=True)
class Schedule:
    flags: ScheduleFlags
    warmup_steps: int
    scheduler: Scheduler | None = None  # from the DeepSpeed config
    warmup_start: int = 0

    def fraction(self, step: int, seconds: float) -> float:
        """Return the fraction of the run that is done after `step`, at `seconds` on its clock."""
        steps, minutes = self.flags.num_iterations, self.flags.train_minutes
        return min(1.0, max(step / steps if steps else 0.0, seconds / (60 * minutes) if minutes else 0.0))

    def has_ended(self, state: TrainerState, patience: int | None) -> bool:
        return self.fraction(state.step, state.clock) >= 1 or state.is_out_of(patience)

    def lr(self, step: int, fraction: float, warmup_seconds: float = 0.0) -> float:
        """Return the learning rate of a step, counted from 1. A warm-up in steps ended at `warmup_seconds`."""
        flags = self.flags
        if self._deepspeed_scheduler:
            return self._deepspeed_scheduler.lr(step)
        if step <= self.warmup_steps:
            return flags.lr * (step - self.warmup_start) / (self.warmup_steps - self.warmup_start)
        decay_start = self.fraction(self.warmup_steps, warmup_seconds)
        if flags.train_minutes and not self.warmup_steps and flags.warmup < 1:
            decay_start = flags.warmup
            if fraction < flags.warmup:
                return flags.lr * fraction / flags.warmup
        if flags.lr_schedule == "constant":
            return flags.lr
        if flags.lr_schedule == "wsd":
            decay_start = max(decay_start, 1 - flags.decay_fraction)
        if fraction <= decay_start and fraction < 1:
            return flags.lr
        decayed = (fraction - decay_start) / (1 - decay_start) if fraction < 1 else 1.0
        left = (1 + math.cos(math.pi * decayed)) / 2 if flags.lr_schedule == "cosine" else 1 - decayed
        return flags.lr if left == 1 else flags.min_lr + (flags.lr - flags.min_lr) * left

    def is_decay_start(self, step: int, seconds: float, next_seconds: float) -> bool:
        """Tell whether `step` is the last of a wsd schedule's stable phase."""
        if self.flags.lr_schedule != "wsd" or self.scheduler or step < self.warmup_steps:
            return False
        start = 1 - self.flags.decay_fraction
        has_not_decayed = self.fraction(step, seconds) <= start or step == self.warmup_steps
        return has_not_decayed and self.fraction(step + 1, next_seconds) > start

    def with_peak(self, lr: float, warmup_steps: int) -> "Schedule":
        """Return the same kind of schedule with another peak and warm-up."""
        return Schedule(replace(self.flags, lr=lr, min_lr=min(lr, self.flags.min_lr)), warmup_steps, self.scheduler)

    @cached_property
    def _deepspeed_scheduler(self) -> Any:
        if self.scheduler is None:
            return None
        from pretrain.backend.lr_scheduler import LRScheduler  # which imports torch

        params = scheduler_params(self.scheduler, self.flags)
        return LRScheduler(self.scheduler["type"], self.flags.lr, self.warmup_steps, params)


def warmup_steps(flags: ScheduleFlags) -> int:
    """Fix the warm-up's length when the run starts. It is 0 for a fraction of a timed run, which stays a fraction."""
    if flags.warmup >= 1:
        return int(flags.warmup)
    return 0 if flags.train_minutes else round(flags.warmup * (flags.num_iterations or 0))
