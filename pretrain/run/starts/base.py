"""All that differs between a new run, a resume and a fork is behind this interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.config import checks
from pretrain.config.batch import BatchPlan
from pretrain.config.deepspeed_file import DeepSpeedFile, naming_keys, zero_stage
from pretrain.config.deepspeed_scheduler import check_scheduler
from pretrain.config.flags import Flags, ScheduleFlags
from pretrain.config.spec import Resume, show, specs_of
from pretrain.training.schedule import Schedule

if TYPE_CHECKING:
    from pretrain.checkpoint.store import Store
    from pretrain.run.records import Records
    from pretrain.run.resolve import Devices, Subject
    from pretrain.run.task_makers import TaskMaker
    from pretrain.tasks.base import Task

_PATHS_THAT_MAY_DIFFER = ("cache_dir", "ds_config", "init_from", "fork_from", "eval_suite")


@dataclass(frozen=True)
class Start(ABC):
    """A job calls its methods in the order in which they stand here."""

    flags: Flags  # as far as the command line decides them
    given: Mapping[str, Any]  # the values that the user chose for this job
    ds_file: DeepSpeedFile

    def checked(self, knows_architecture: bool = True) -> Self:
        with naming_keys(self.ds_file.keys):
            checks.check_flags(self.flags)
        check_scheduler(self.ds_file.scheduler, self.flags)
        if knows_architecture:
            checks.check_combinations(self.flags, zero_stage(self.ds_file.template))
        return self

    def common_values(self) -> dict[str, Any]:
        """Return what all ranks must agree on. Flags that locate something may differ; their content is compared."""
        specs, skipped = specs_of(type(self.flags)), (Resume.PER_JOB, Resume.BY_CONTENT)  # type: ignore[arg-type]
        names = [name for name in specs if specs[name].resume not in skipped and name not in _PATHS_THAT_MAY_DIFFER]
        values = {f"--{name}": show(getattr(self.flags, name)) for name in names}
        return values | {"the content of --ds_config": self.ds_file.template, "the checkpoint": None}

    def at_checkpoint(self, store: "Store") -> Self:
        """Choose the checkpoint to go on from."""
        return self

    def has_nothing_to_do(self, store: "Store") -> bool:
        return False

    @property
    def dtype(self) -> str:
        """This is the precision to ask for. `auto` is settled once for a run."""
        return self.flags.dtype

    @property
    def knows_length_of_sequences(self) -> bool:
        return True

    @abstractmethod
    def task(self, maker: "TaskMaker") -> "Task": ...

    def with_task(self, task: "Task", store: "Store") -> Self:
        """Refuse a task that doesn't fit the run, and allow for the time that making it has taken."""
        return self

    def fitted(self, flags: Flags, subject: "Subject", devices: "Devices") -> Flags:
        """Apply the scaling rules that depend on the data and the devices."""
        return flags

    @abstractmethod
    def batch_plan(self, flags: Flags, ranks: int) -> BatchPlan: ...

    def with_defaults(self, flags: Flags, defaults: Mapping[str, Any]) -> Flags:
        """Take the task's defaults for the flags that are still open."""
        return replace(flags, **{name: value for name, value in defaults.items() if getattr(flags, name) is None})

    def with_steps(self, flags: Flags, steps_for: Callable[[float], int]) -> Flags:
        """Turn --epochs into steps, which a fork counts from its own start."""
        return (
            replace(flags, num_iterations=(flags.fork_step or 0) + steps_for(flags.epochs)) if flags.epochs else flags
        )

    @abstractmethod
    def warmup_span(self, flags: ScheduleFlags) -> tuple[int, int]:
        """Return the steps after which the warm-up starts and ends. No decay begins before its end."""

    @property
    def keeps_torch_adam(self) -> bool:
        """The two Adams round differently, so a run stays with the one that it has."""
        return False

    @property
    def checkpoint(self) -> Path | None:
        """This folder has the weights and the optimizer's state, unless the task makes the first weights."""
        return None

    def first_state(self, task: "Task", schedule: Schedule) -> TrainerState:
        return TrainerState(data=task.data_identity, validation_data=task.validation_identity)

    @abstractmethod
    def record(self, records: "Records") -> None:
        """Make the job's first change to the run."""

    def announce(self, state: TrainerState, schedule: Schedule) -> None:  # noqa: B027
        """Log where the job goes on from."""
