"""A fork is a new run that goes on from another's checkpoint, as the phases of ModernBERT's training do.

It counts on from its parent's step, so a fork that changes nothing is the same run.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from loguru import logger

from pretrain.checkpoint import checkpoints, recovery
from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.config.batch import BatchPlan, initial_plan
from pretrain.config.deepspeed_file import naming_keys
from pretrain.config.flags import BatchFlags, Flags, ScheduleFlags
from pretrain.config.forks import forked_flags
from pretrain.config.levels import Request
from pretrain.errors import UsageError
from pretrain.experiment.directory import RunDirectory, find_run
from pretrain.run.starts.continuation import Continuation, inherited_ds_file
from pretrain.run.stores.location import source_of
from pretrain.storage.cache_entries import used_by_a_job
from pretrain.training.schedule import Schedule

if TYPE_CHECKING:
    from pretrain.checkpoint.store import Store
    from pretrain.run.records import Records
    from pretrain.tasks.base import Task

_SCHEDULE_SHAPE = {"num_iterations", "epochs", "train_minutes", "lr_schedule", "warmup", "decay_fraction"}
# With other values, a position in the same corpus means another place.
_DATA_ORDER = {"seed", "max_seq_length", "concatenate", "dataset_weights", "streaming", "validation_fraction"}
_DATA_ORDER |= {"validation_dataset", "max_validation_documents"}


@dataclass(frozen=True)
class Fork(Continuation):
    """Its source is the parent, and its given values are those that differ from the parent's."""

    @classmethod
    def of(cls, request: Request) -> "Fork":
        asked = request.flags()
        with used_by_a_job(asked.cache_dir):
            parent, step = _parent_of(str(asked.fork_from), asked.fork_step)
        ds_file, request = inherited_ds_file(parent, request)
        before = parent.read_flags()
        with naming_keys(ds_file.keys):
            flags, changed = forked_flags(before, request.typed)
        return cls(flags, changed, ds_file, parent, before, parent.read_metadata(), step).checked()

    def at_checkpoint(self, store: "Store") -> Self:
        with store.ctx.synchronized():
            parent, _ = _parent_of(self.source.name, self.asked_step)
        source, before = source_of(parent, store.ctx), parent.read_flags()
        if self.asked_step is not None:
            point = recovery.chosen(source, self.asked_step)
        else:
            lowest = recovery.before_a_rise(source) if self.flags.lr < before.lr else None
            point = lowest or recovery.newest(source, needs_healthy=True)
        if point.state is None:
            raise UsageError(f"--fork_from {parent.name} has no checkpoint from before it diverged; start a new run")
        for step, (_, why) in point.passed_over.items() if self.asked_step is None else ():
            logger.warning(f"The parent's checkpoint of step {step} {why}, so an earlier one is forked")
        return replace(self, source=parent, before=before, metadata=parent.read_metadata(), point=point)

    def with_task(self, task: "Task", store: "Store") -> Self:
        """The parent may have trained on, and pruned that checkpoint, while the corpus was tokenised."""
        is_kept = store.ctx.on_main(checkpoints.folder_of(self.source.path, self.point.step).exists)
        return self if is_kept else self.at_checkpoint(store)

    def _split(self, flags: Flags, ranks: int) -> BatchPlan:
        if flags.part(BatchFlags) == self.before.part(BatchFlags):
            return super()._split(flags, ranks)
        return initial_plan(flags.part(BatchFlags), self.given, ranks, flags.max_seq_length)

    @property
    def _parents_state(self) -> TrainerState:
        assert self.point.state
        return self.point.state

    def with_steps(self, flags: Flags, steps_for: Callable[[float], int]) -> Flags:
        """A fork with nothing left to do is only a copy, and is made only if it changes nothing."""
        state = self._parents_state
        flags = super().with_steps(replace(flags, fork_step=state.step), steps_for)
        changes_the_run = any(x in self.given for x in (*_SCHEDULE_SHAPE, *_DATA_ORDER, "dataset", "lr", "mask_prob"))
        if flags.train_minutes and 60 * flags.train_minutes <= state.clock and changes_the_run:
            length, done = f"--train_minutes {flags.train_minutes:g}", f"{state.clock / 60:.3g} minutes"
        elif flags.num_iterations and flags.num_iterations < state.step + changes_the_run:
            length, done = f"--num_iterations {flags.num_iterations}", f"{state.step} steps"
        else:
            return flags
        raise UsageError(
            f"A fork counts on from its parent's {done}, so {length} leaves it nothing to train; give the length of "
            "both together, or the fork's own as --epochs, or an earlier --fork_step"
        )

    def warmup_span(self, flags: ScheduleFlags) -> tuple[int, int]:
        parent, state, changed = self.metadata, self._parents_state, self.given.keys()
        if not changed & _SCHEDULE_SHAPE:
            return super().warmup_span(flags)
        if parent.scheduler and changed & {"lr_schedule", "warmup", "decay_fraction"}:
            raise UsageError(
                "The parent follows the scheduler of its --ds_config, and so does a fork; leave out --lr_schedule, "
                "--warmup and --decay_fraction, or start from its weights alone with --init_from"
            )
        if "warmup" not in changed:
            is_warming = state.step < parent.warmup_steps or (
                flags.train_minutes and not parent.warmup_steps and state.furthest_share < flags.warmup
            )
            return parent.warmup_start, parent.warmup_steps if is_warming or parent.scheduler else state.step
        if 0 < flags.warmup < 1 and not flags.num_iterations:
            raise UsageError(
                f"--warmup {flags.warmup} is a share, but a timed fork's steps are unknown; give it in steps"
            )
        own_steps = (flags.num_iterations or 0) - state.step
        return state.step, state.step + (int(flags.warmup) if flags.warmup >= 1 else round(flags.warmup * own_steps))

    def first_state(self, task: "Task", schedule: Schedule) -> TrainerState:
        """Keep all that training depends on, and nothing about the parent's files."""
        state = super().first_state(task, schedule)
        state.best_score = state.best_step = state.validated_step = state.went_back_to = None
        state.phase = state.probe_loss = state.lowest_loss = state.lowest_step = None
        state.validations_without_gain, state.is_decay_start = 0, False
        if self.given.keys() & _DATA_ORDER:
            state.positions = []
        if state.step == schedule.warmup_steps:
            state.warmup_clock = state.clock
        return state

    def record(self, records: "Records") -> None:
        """A fork appears with a checkpoint, and never needs its parent again."""
        records.create(with_checkpoint=True)

    def announce(self, state: TrainerState, schedule: Schedule) -> None:
        logger.info(f"Forking {self.source.name} from step {state.step}")
        self._warn_if_lr_moves(state, schedule)


def _parent_of(location: str, step: int | None) -> tuple[RunDirectory, int | None]:
    """Find the run that --fork_from names, and the step that it or --fork_step asks for."""
    run = find_run(location, "--fork_from")
    if not run.exists and (named := checkpoints.step_named(run.path)) is not None:
        if step not in (None, named):
            raise UsageError(f"--fork_step {step} contradicts --fork_from {location}; drop it")
        run, step = find_run(run.name.rpartition("/")[0], "--fork_from"), named
    run.require("--fork_from")
    if run.task():
        raise UsageError(
            f"--fork_from {run.name} is a fine-tuning run, and only pretraining forks; go on from its model with "
            "`pretrain finetune`"
        )
    steps = checkpoints.kept_steps(run.path)
    if not steps:
        raise UsageError(f"--fork_from {run.name} has no checkpoint; wait for its first, or use --init_from its model")
    if step not in (None, *steps):
        raise UsageError(
            f"--fork_from {run.name} has no checkpoint of step {step}; give --fork_step one of "
            f"{', '.join(map(str, steps))}"
        )
    return run, step
