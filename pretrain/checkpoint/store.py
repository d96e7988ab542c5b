"""A store holds a run, wherever that is. Unless a method says otherwise, all ranks make the same calls."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from pretrain.backend import unpickling
from pretrain.checkpoint import checkpoints
from pretrain.distributed.context import DistContext
from pretrain.experiment.directory import RunDirectory


class CheckpointSource(ABC):
    """A run's checkpoints can be read from it."""

    run: RunDirectory  # its `path` is on this machine
    ctx: DistContext

    @abstractmethod
    def _fetch(self, step: int) -> str | None:
        """Make sure that each machine has the checkpoint, and say what this rank finds wrong with it."""

    def damage(self, step: int) -> str | None:
        """Say what is wrong with a checkpoint. One that is whole, and holds anything but data, is refused."""
        if fault := next(filter(None, self.ctx.all_gather(self._fetch(step))), None):
            return fault
        with self.ctx.synchronized():
            unpickling.check(checkpoints.folder_of(self.run.path, step), self.ctx.rank, self.ctx.size)
        return None


class Store(CheckpointSource):
    """A job writes its run to it."""

    owns_folder: bool  # this rank commits and deletes the checkpoints in its `run.path`
    least_share: float  # of a checkpoint, that rank 0's disk must hold

    @property
    def failure(self) -> Exception | None:
        """This is what has made it pointless to train on."""
        return None

    @abstractmethod
    def require_visible(self, folder: Path) -> None:
        """Refuse a job in which some rank can't reach the run, or its draft."""

    @abstractmethod
    def begin_writing(self) -> None:
        """Rank 0 calls this before the job's first change to the run."""

    @abstractmethod
    def set_aside(self, moves: Iterable[tuple[str, str | None]]) -> None:
        """Rank 0 names the folders that a resume gives a prefix, or else deletes."""

    @abstractmethod
    def training(self) -> AbstractContextManager[None]:
        """The run changes during the block. After it, however it ends, all that can be kept is in the store."""

    @abstractmethod
    def prune(self) -> None:
        """Rank 0 calls this after each checkpoint."""

    @abstractmethod
    def note_stop(self, step: int) -> None:
        """Tell the user what is still to do for the checkpoint of a stop, since a launcher may not wait for it."""

    @abstractmethod
    def complete(self) -> None:
        """Store what an earlier job has left half stored."""
