"""A local store is a folder that all ranks see, on one machine or on a shared file system."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from pretrain.checkpoint import checkpoints, exports
from pretrain.checkpoint.store import CheckpointSource, Store
from pretrain.distributed import consistency
from pretrain.distributed.context import DistContext
from pretrain.experiment.directory import RunDirectory


class LocalSource(CheckpointSource):
    def __init__(self, run: RunDirectory, ctx: DistContext) -> None:
        self.run, self.ctx = run, ctx

    def _fetch(self, step: int) -> str | None:
        return checkpoints.damage(checkpoints.folder_of(self.run.path, step), self.ctx.rank, self.ctx.size)


class LocalStore(LocalSource, Store):
    least_share = 1.0

    def __init__(self, path: Path, exists: bool, ctx: DistContext, keep: int) -> None:
        """A new run's name is rank 0's to settle."""
        paths, seen = zip(*ctx.all_gather((path, exists)), strict=True)
        if len(set(seen)) > 1:
            raise consistency.unseen(paths[0], f"Rank {seen.index(not seen[0])}")
        super().__init__(RunDirectory(paths[0]), ctx)
        self.owns_folder, self._keep = ctx.is_main, keep

    def require_visible(self, folder: Path) -> None:
        consistency.require_visible(self.ctx, folder, self.run.path)

    def prune(self) -> None:
        checkpoints.prune(self.run.path, self._keep)
        exports.prune_retired(self.run.path)

    def training(self) -> AbstractContextManager[None]:
        return nullcontext()

    def begin_writing(self) -> None:
        """The run's lock is all that a folder needs."""

    def set_aside(self, moves: Iterable[tuple[str, str | None]]) -> None:
        """There is no other copy in which to repeat them."""

    def note_stop(self, step: int) -> None:
        """A checkpoint is stored once it is written."""

    def complete(self) -> None:
        """A folder is never half stored."""
