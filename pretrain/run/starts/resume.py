"""A resume goes on with a run's own flags and data, and may change only what is safe to change."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from loguru import logger

from pretrain import files
from pretrain.checkpoint import checkpoints, exports, recovery
from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.config.checks import resumed_flags
from pretrain.config.deepspeed_file import naming_keys
from pretrain.config.flags import Flags
from pretrain.config.levels import Request
from pretrain.errors import RunDiverged, UsageError
from pretrain.experiment import layout, log_tails
from pretrain.experiment.directory import RunDirectory
from pretrain.run.starts.continuation import Continuation, inherited_ds_file
from pretrain.training import advice
from pretrain.training.schedule import Schedule

if TYPE_CHECKING:
    from pretrain.checkpoint.store import Store
    from pretrain.run.records import Records
    from pretrain.tasks.base import Task


@dataclass(frozen=True)
class Resume(Continuation):
    @classmethod
    def of(cls, request: Request, run: RunDirectory, step: int | None) -> "Resume":
        run.require("--load_checkpoint_dir")
        if bool(run.task()) != hasattr(request.flags_class, "task"):
            raise UsageError(
                f"{run.name} is a {'fine-tuning' if run.task() else 'pretraining'} run; resume it with "
                f"`pretrain {run.command()} --load_checkpoint_dir {shlex.quote(run.name)}`"
            )
        ds_file, request = inherited_ds_file(run, request)
        before = run.read_flags(request.flags_class)
        with naming_keys(ds_file.keys):
            flags = resumed_flags(before, request.typed)
        return cls(flags, request.typed, ds_file, run, before, run.read_metadata(), step).checked()

    def at_checkpoint(self, store: "Store") -> Self:
        run, ctx = store.run, store.ctx
        with ctx.synchronized(), checkpoints.writing("The lock", run.path):
            if ctx.is_main:
                run.lock()
                files.clear_leftovers(run.path)
                log_tails.join(run.path)
        store.require_visible(run.path)
        # Another job may have written the records since they were first read.
        locked = replace(self, source=run, before=run.read_flags(type(self.flags)), metadata=run.read_metadata())
        point = locked._choose_point(store)
        if self.before.fork_from and point.state is None:
            raise UsageError(f"The fork {run.name} has lost its first checkpoint; fork anew under another name")
        return replace(locked, point=point)

    def _choose_point(self, store: "Store") -> recovery.ResumePoint:
        run, ctx = store.run, store.ctx
        if self.asked_step is not None:
            # A job that is requeued has the same command, and must not go back a second time.
            went_back = ctx.on_main(lambda: [x.went_back_to for x in checkpoints.kept_states(run.path).values()][-1:])
            if not (self.given.get("auto_resume") and went_back == [self.asked_step]):
                return recovery.chosen(store, self.asked_step)
        has_failed, is_slower = ctx.on_main(run.status).state == "failed", self.flags.lr < self.before.lr
        if is_slower and (point := recovery.before_a_rise(store)):
            return point
        return recovery.newest(store, has_failed or is_slower)

    def has_nothing_to_do(self, store: "Store") -> bool:
        flags, state, run, ctx = self.flags, self.point.state, store.run, store.ctx
        if state is None or self.point.passed_over or (flags.epochs or 0) > (self.before.epochs or 0):
            return False
        if not self._stored_schedule(flags).has_ended(state, flags.patience):
            return False
        if not ctx.on_main(lambda: _has_whole_result(run, state.step)):
            return False
        store.complete()
        if fault := ctx.on_main(lambda: advice.on_the_last_weights(run, state)):
            if state.diverged_at is not None:  # an earlier release let such a run finish
                raise RunDiverged(fault)
            logger.warning(fault)
        limit = "--train_minutes" if flags.train_minutes else "--epochs" if flags.epochs else "--num_iterations"
        if state.is_out_of(flags.patience):
            limit = "--patience"
        logger.info(f"The run {run.name} is already finished, at step {state.step}; a higher {limit} takes it further")
        return True

    def with_task(self, task: "Task", store: "Store") -> Self:
        flags, stored = self.flags, self.metadata
        if stored.teacher != task.teacher_identity:
            remedy = "give --teacher the model that it began with" if stored.teacher else "drop the flag"
            raise UsageError(f"A resumed run can't change its teacher; {remedy}, or start a new run with --fork_from")
        changed = None
        if stored.data != task.data_identity:
            changed = f"the corpus ({flags.dataset})"
        elif stored.validation_data not in (task.validation_identity, None):
            changed = f"the validation text ({flags.validation_dataset or flags.dataset})"
        if changed and not flags.accept_changed_data:
            raise UsageError(
                f"Since this run began, {changed} has changed; point to the original with --dataset or "
                "--validation_dataset, or go on with the new one by --accept_changed_data"
            )
        return self

    def with_steps(self, flags: Flags, steps_for: Callable[[float], int]) -> Flags:
        flags = super().with_steps(flags, steps_for)
        if flags.num_iterations and flags.num_iterations < self.point.step:
            raise UsageError(
                f"The run is at step {self.point.step}, past the {flags.num_iterations} steps asked for; give "
                "more, or name an earlier checkpoint, as in --load_checkpoint_dir RUN/global_stepN"
            )
        return flags

    def record(self, records: "Records") -> None:
        records.roll_back(self.point, self.metadata.tokenizer_files)

    def announce(self, state: TrainerState, schedule: Schedule) -> None:
        if self.point.state is None:
            logger.warning("The run has no checkpoint to go on from, so it resumes from step 0")
            return
        if self.point.state.data not in (None, state.data):
            logger.warning("The corpus has changed; the run goes on from the start of the new one")
        logger.info(f"Resuming from step {state.step}")
        self._warn_if_lr_moves(state, schedule)


def _has_whole_result(run: RunDirectory, step: int) -> bool:
    status, final, best = run.status(), run.path / layout.FINAL_MODEL, run.path / layout.BEST_MODEL
    is_damaged = exports.damage(final) or (best.is_dir() and exports.damage(best))
    return (status.state, status.step) == ("finished", step) and not is_damaged
