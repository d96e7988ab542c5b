"""The trainer's state is all that a run must remember besides its tensors. Its fields are a checkpoint's JSON keys."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

# In nats a token. A healthy run's loss on the probe wanders by far less.
_CLEAR_RISE = 0.2


@dataclass
class MetricSums:
    """These sums cover the steps since the last row of metrics."""

    steps: int = 0
    loss: float = 0.0
    predicted: int = 0
    tokens: int = 0
    flops: float = 0.0
    seconds: float = 0.0
    data_wait: float = 0.0
    rank_gap: float = 0.0


@dataclass
class TrainerState:
    step: int = 0
    tokens: int = 0
    elapsed: float = 0.0
    step_seconds: float = 0.0  # of the last step, as a guess at the next
    clock: float = 0.0  # the time at which the last step stood in the schedule
    warmup_clock: float = 0.0  # the same for the last step of the warm-up, at which a decay begins
    furthest_share: float = 0.0  # extending a run doesn't narrow its window again
    trained_share: float | None = None  # the share before the last step, which decided that step's objective
    lr: float = 0.0
    grad_norm: float | None = None
    data: str | None = None  # the identity of the corpus in which `positions` lie
    positions: list[Any] = field(default_factory=list)  # one for all ranks, or one each when streaming
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    loss_scaler: dict[str, float] = field(default_factory=dict)
    sums: MetricSums = field(default_factory=MetricSums)
    validated_step: int | None = None
    validation_data: str | None = None
    best_score: float | None = None  # lower is better
    best_step: int | None = None
    validations_without_gain: int = 0
    diverged_at: int | None = None  # the step since which the loss has been far above chance, or the start lost
    has_lost_its_start: bool = False  # no validation has beaten that of step 0, and the last is clearly worse
    phase: str | None = None  # the probe's text and objective, within which the next three compare
    probe_loss: float | None = None  # as of the last checkpoint
    lowest_loss: float | None = None  # on the probe, or in a fine-tuning run's validations
    lowest_step: int | None = None  # the checkpoint with that loss on the probe, which is kept
    went_back_to: int | None = None  # the checkpoint that the user last chose to go on from
    is_decay_start: bool = False  # the last step of a wsd schedule's stable phase, whose checkpoint is kept

    @property
    def is_healthy(self) -> bool:
        """One skipped step may be a bad batch, and fp16 skips several while it finds its loss scale."""
        return self.diverged_at is None and (self.skipped_in_a_row < 2 or bool(self.loss_scaler))

    @property
    def validated_share(self) -> float:
        """Validation scores the last step's objective, or at the run's end the one that the model is for."""
        return self.furthest_share if self.trained_share is None or self.furthest_share >= 1 else self.trained_share

    @property
    def has_risen(self) -> bool:
        """Tell whether the loss is clearly above the lowest of its phase."""
        return self.probe_loss is not None and not self.is_lowest(self.probe_loss - _CLEAR_RISE)

    def note_probe(self, phase: str, loss: float) -> None:
        if phase != self.phase:
            self.phase, self.lowest_loss, self.lowest_step = phase, None, None
        self.probe_loss = loss if math.isfinite(loss) else None
        if self.is_healthy and self.is_lowest(loss):
            self.lowest_loss, self.lowest_step = loss, self.step

    def is_lowest(self, loss: float) -> bool:
        return loss < (math.inf if self.lowest_loss is None else self.lowest_loss)

    def is_out_of(self, patience: int | None) -> bool:
        return patience is not None and self.validations_without_gain >= patience

    @classmethod
    def of(cls, values: dict[str, Any]) -> "TrainerState":
        return replace(cls(**values), sums=MetricSums(**values["sums"]))
