"""Asynchronous checkpointing: training waits for a snapshot, and a thread writes, hashes and commits it."""

import copy
import shutil
import threading
from pathlib import Path

from loguru import logger

from pretrain import files
from pretrain.backend.engine import Engine
from pretrain.backend.shards import StateWriter
from pretrain.checkpoint import checkpoints
from pretrain.checkpoint.store import Store
from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.distributed.context import DistContext
from pretrain.errors import RunDiverged

THREAD_NAME = "checkpoint"


class Saver:
    """All ranks make the same calls. One save is under way at a time, and its threads talk through `thread_ctx`."""

    def __init__(self, store: Store, thread_ctx: DistContext, folder: Path | None = None) -> None:
        """Checkpoints go into the store's run, or into the `folder` that is about to become it."""
        self._store, self._owns_folder, self._run = store, store.owns_folder, folder or store.run.path
        self._ctx, self._thread_ctx = store.ctx, thread_ctx
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None

    @property
    def has_failed(self) -> bool:
        return bool(self._failure or self._store.failure)

    def raise_failure(self) -> None:
        """Raise on all ranks what one has seen by `has_failed`."""
        with self._ctx.synchronized():
            self.wait()
            if self._store.failure:
                raise self._store.failure

    def save(self, engine: Engine, state: TrainerState, in_background: bool) -> None:
        self.wait()
        ctx, folder = self._ctx, checkpoints.folder_of(self._run, state.step)
        draft = self._run / ctx.all_gather(files.partial_beside(folder).name)[0] / folder.name
        with ctx.synchronized():
            if not engine.has_finite_weights():
                raise RunDiverged(
                    f"The weights are no longer finite at step {state.step}, so they were not saved; resume with a "
                    "lower --lr, and the run goes back to its last healthy checkpoint"
                )
        with ctx.synchronized(), checkpoints.writing(f"The checkpoint of step {state.step}", self._run):
            draft.mkdir(parents=True, exist_ok=True)
        writer = engine.save(draft)
        if not (in_background and writer.take_snapshot(ctx.local_size)):
            writer.write()
        arguments = (writer, draft, copy.deepcopy(state))
        self._thread = threading.Thread(target=self._complete, args=arguments, name=THREAD_NAME, daemon=True)
        self._thread.start()
        if not in_background:
            self.wait()

    def wait(self) -> None:
        """Return when the last checkpoint is whole, or raise why it is not."""
        self.close()
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """Let a save that is under way end, so that even a job that fails keeps it."""
        if self._thread:
            self._thread.join()

    def _complete(self, writer: StateWriter, draft: Path, state: TrainerState) -> None:
        ctx, what = self._thread_ctx, f"The checkpoint of step {state.step}"
        try:
            with ctx.synchronized(), checkpoints.writing(what, self._run):
                own = checkpoints.manifest_entries(writer.finish(draft, ctx.rank))
            entries = {name: entry for part in ctx.all_gather(own) for name, entry in part.items()}
            # Rank 0 commits last, so what it has, every machine with a copy of its own has too.
            for is_mains_turn in (False, True):
                with ctx.synchronized(), checkpoints.writing(what, self._run):
                    if self._owns_folder and ctx.is_main == is_mains_turn:
                        checkpoints.commit(draft, checkpoints.folder_of(self._run, state.step), state, entries)
            kept = ctx.on_main(lambda: self._prune(what))
            if self._owns_folder and not ctx.is_main:
                checkpoints.keep_only(self._run, kept)
            logger.debug(f"Saved the checkpoint of step {state.step}")
        except Exception as error:
            self._failure = error
        finally:
            if self._owns_folder:
                shutil.rmtree(draft.parent, ignore_errors=True)

    def _prune(self, what: str) -> list[int]:
        with checkpoints.writing(what, self._run):
            if self._run == self._store.run.path:  # a draft has one checkpoint
                self._store.prune()
            return checkpoints.kept_steps(self._run)
