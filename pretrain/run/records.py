"""A job's first change to its run is to write the records: of a new run whole, or of a resumed one in place."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from loguru import logger

from pretrain import files
from pretrain.backend.engine import Engine
from pretrain.checkpoint import checkpoints, exports, recovery
from pretrain.checkpoint.saver import Saver
from pretrain.checkpoint.store import Store
from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.config.deepspeed_file import asks_for_torch_adam
from pretrain.experiment import layout, provenance
from pretrain.experiment.directory import RunDirectory, RunMetadata
from pretrain.model.loading import model_init
from pretrain.run.resolve import RunSpec
from pretrain.tasks.base import Task


@dataclass(frozen=True)
class Records:
    """All ranks make the same call, and rank 0 writes."""

    store: Store
    spec: RunSpec
    task: Task
    engine: Engine
    state: TrainerState

    def create(self, with_checkpoint: bool) -> None:
        """The run appears under its name whole, or not at all."""
        store, run, ctx = self.store, self.store.run, self.store.ctx
        with ExitStack() as creating:
            with ctx.synchronized(), checkpoints.writing("The run's files", run.path):
                draft = creating.enter_context(run.creating()) if ctx.is_main else run
                if ctx.is_main:
                    store.begin_writing()
                    self._write(draft, model_init.store(draft.path, self.task.spec))
                    files.write_json(draft.path / layout.ENVIRONMENT, provenance.describe_environment(ctx.size))
                    provenance.record_git(draft.path)
            store.require_visible(draft.path)
            if with_checkpoint:
                drafts = dict(ctx.all_gather((run.path, draft.path))[::-1])  # the first of each copy of the run
                Saver(store, ctx, drafts[run.path]).save(self.engine, self.state, in_background=False)
            with ctx.synchronized(), checkpoints.writing("The run's files", run.path):
                creating.close()

    def roll_back(self, point: recovery.ResumePoint, tokenizer_files: str) -> None:
        """Set aside what is later than `point`, and store the job's flags."""
        store, path, ctx = self.store, self.store.run.path, self.store.ctx
        with ctx.synchronized(), checkpoints.writing("The run's files", path):
            if ctx.is_main:
                store.begin_writing()
                moves = exports.roll_back(path, self.state, bool(point.passed_over))
                later = [(checkpoints.folder_of(Path(), step).name, x[0]) for step, x in point.passed_over.items()]
                store.set_aside([*moves, *later])
                recovery.set_aside(path, point)
                exports.prune_retired(path)
                # The new flags come last: until they are stored, a resume that is killed here makes the same choice.
                self._write(store.run, tokenizer_files)
                logger.debug(f"This job's environment: {provenance.describe_environment(ctx.size)}")

    def _write(self, run: RunDirectory, tokenizer_files: str) -> None:
        spec, task = self.spec, self.task
        metadata = RunMetadata(
            split=spec.split,
            warmup_start=spec.schedule.warmup_start,
            warmup_steps=spec.schedule.warmup_steps,
            scheduler=spec.schedule.scheduler,
            dtype=spec.dtype,
            torch_adam=asks_for_torch_adam(self.engine.config),
            data=task.data_identity,
            validation_data=task.validation_identity,
            tokenizer_files=tokenizer_files,
            teacher=task.teacher_identity,
        )
        run.write_status("running", self.state.step)
        run.write_flags(replace(spec.flags, accept_changed_data=False))
        run.write_metadata(metadata)
        files.write_json(run.path / layout.DS_CONFIG, self.engine.config)
