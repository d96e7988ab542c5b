"""The learning rate and the attention window, as functions of how far the run has come."""

import math
from dataclasses import dataclass

from pretrain.config.flags import Flags


@dataclass(frozen=True)
class Schedule:
    flags: Flags
    warmup_steps: int

    def share(self, step: int, seconds: float) -> float:
        """Of the run that is done after `step`, at `seconds` on its clock. The run ends at 1."""
        steps, minutes = self.flags.num_iterations, self.flags.train_minutes
        return min(1.0, max(step / steps if steps else 0.0, seconds / (60 * minutes) if minutes else 0.0))

    def rate(self, step: int, share: float) -> float:
        """Of the step with this number, counted from 1."""
        flags = self.flags
        if step <= self.warmup_steps:
            return flags.lr * step / self.warmup_steps
        decay_start = self.warmup_steps / flags.num_iterations if flags.num_iterations else 0.0
        if flags.train_minutes and not self.warmup_steps and flags.warmup < 1:
            decay_start = flags.warmup
            if share < flags.warmup:
                return flags.lr * share / flags.warmup
        if flags.lr_schedule == "constant":
            return flags.lr
        if flags.lr_schedule == "wsd":
            decay_start = max(decay_start, 1 - flags.decay_fraction)
        decayed = max(0.0, (share - decay_start) / (1 - decay_start)) if share < 1 else 1.0
        left = (1 + math.cos(math.pi * decayed)) / 2 if flags.lr_schedule == "cosine" else 1 - decayed
        return flags.lr if left == 1 else flags.min_lr + (flags.lr - flags.min_lr) * left


def warmup_steps(flags: Flags) -> int:
    """Fixed when the run starts. 0 for a share of a run by the clock, which stays a share."""
    if flags.warmup >= 1:
        return int(flags.warmup)
    return 0 if flags.train_minutes else round(flags.warmup * (flags.num_iterations or 0))


def window_at(flags: Flags, step: int, share: float, stock_window: int) -> int | None:
    """None once attention is the stock model's."""
    if flags.widen_within:
        share = max(share, flags.widen_until * (step / flags.widen_within))
    if flags.attention_window is None or share >= flags.widen_until:
        return None
    widened = (share - flags.widen_from) / (flags.widen_until - flags.widen_from) if share > flags.widen_from else 0
    window = round(flags.attention_window * (stock_window / flags.attention_window) ** widened)
    return window if window < stock_window else None
