"""A resume and a fork both go on from a stored run's checkpoint, and keep what that run has already worked out."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loguru import logger

from pretrain.checkpoint import checkpoints
from pretrain.checkpoint.recovery import ResumePoint
from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.config import deepspeed_file
from pretrain.config.batch import BatchPlan, resumed_plan
from pretrain.config.deepspeed_file import DeepSpeedFile
from pretrain.config.deepspeed_keys import find
from pretrain.config.deepspeed_scheduler import resumed_scheduler
from pretrain.config.flags import BatchFlags, Flags, ScheduleFlags
from pretrain.config.levels import Request
from pretrain.errors import UsageError
from pretrain.experiment import layout
from pretrain.experiment.directory import RunDirectory, RunMetadata
from pretrain.run.starts.base import Start
from pretrain.training.schedule import Schedule

if TYPE_CHECKING:
    from pretrain.run.task_makers import TaskMaker
    from pretrain.tasks.base import Task


def inherited_ds_file(run: RunDirectory, request: Request) -> tuple[DeepSpeedFile, Request]:
    """Take the run's DeepSpeed config unless another is given, and its scheduler in any case."""
    if "ds_config" in request.typed:
        ds_file, request = deepspeed_file.read_with_flags(request)
    else:
        with run.reading(layout.DS_CONFIG) as template:
            ds_file = DeepSpeedFile(template, {}, None)
        if find(template, "torch_autocast.lower_precision_safe_modules"):
            raise UsageError(
                f"{run.name}/{layout.DS_CONFIG} is refused as unsafe: its torch_autocast names modules, which "
                "DeepSpeed would import. Find out who can write to the run, and restore the file or give --ds_config"
            )
    return replace(ds_file, scheduler=resumed_scheduler(run.read_metadata().scheduler, ds_file.scheduler)), request


@dataclass(frozen=True)
class Continuation(Start):
    source: RunDirectory
    before: Flags  # the source's, as last stored
    metadata: RunMetadata
    asked_step: int | None  # if the flags name a checkpoint
    point: ResumePoint = field(default_factory=ResumePoint)

    def common_values(self) -> dict[str, Any]:
        return super().common_values() | {"the checkpoint": self.asked_step}

    @property
    def dtype(self) -> str:
        return self.metadata.dtype if self.flags.dtype == self.before.dtype else self.flags.dtype

    def task(self, maker: "TaskMaker") -> "Task":
        return maker.stored(self.flags, self.source)

    def batch_plan(self, flags: Flags, ranks: int) -> BatchPlan:
        last = self.metadata.split
        if flags.streaming and self.point.state and last.ranks != ranks:
            raise UsageError(
                f"A --streaming run has a place in the data for each rank, so it resumes on its {last.ranks} rank(s) "
                f"only, not on {ranks}; start it on those, or begin a new run with --init_from its export"
            )
        return self._split(flags, ranks)

    def _split(self, flags: Flags, ranks: int) -> BatchPlan:
        return resumed_plan(self.metadata.split, flags.part(BatchFlags), self.given, ranks)

    def with_steps(self, flags: Flags, steps_for: Callable[[float], int]) -> Flags:
        return flags if flags.epochs == self.before.epochs else super().with_steps(flags, steps_for)

    def warmup_span(self, flags: ScheduleFlags) -> tuple[int, int]:
        return self.metadata.warmup_start, self.metadata.warmup_steps

    @property
    def keeps_torch_adam(self) -> bool:
        return self.metadata.torch_adam and self.flags.ds_config == self.before.ds_config

    @property
    def checkpoint(self) -> Path | None:
        return checkpoints.folder_of(self.source.path, self.point.step) if self.point.state else None

    def first_state(self, task: "Task", schedule: Schedule) -> TrainerState:
        """A position in one corpus means nothing in another, nor does a best score on other text."""
        state = replace(self.point.state or TrainerState())
        if state.data not in (None, task.data_identity):
            state.positions = []
        if state.validation_data != task.validation_identity:
            state.best_score, state.validations_without_gain = None, 0
        state.data, state.validation_data = task.data_identity, task.validation_identity
        return state

    def _stored_schedule(self, flags: Flags) -> Schedule:
        stored = self.metadata
        return Schedule(flags.part(ScheduleFlags), stored.warmup_steps, stored.scheduler, stored.warmup_start)

    def _warn_if_lr_moves(self, state: TrainerState, schedule: Schedule) -> None:
        step, schedules = state.step + 1, (self._stored_schedule(self.before), schedule)
        old, new = (x.lr(step, x.fraction(step, state.clock), state.warmup_clock) for x in schedules)
        if old != new:
            logger.warning(f"The new flags move the learning rate at step {step} from {old:.3g} to {new:.3g}")
        if old >= new or self.flags.lr != self.before.lr or self.flags.lr_schedule != "wsd":
            return
        kept = checkpoints.kept_states(self.source.path)
        if starts := [x for x in kept if kept[x].is_decay_start and x < state.step]:
            logger.warning(
                "To extend the run from where its decay began, with no jump, start a new one with "
                f"--fork_from {shlex.quote(self.source.name)} --fork_step {starts[-1]}"
            )
