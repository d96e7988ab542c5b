"""A location is where the flags put a run. Finding it changes nothing, and imports nothing slow."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pretrain.checkpoint.checkpoints import step_named
from pretrain.config.flags import Flags
from pretrain.config.paths import cache_folder
from pretrain.config.urls import is_url
from pretrain.errors import UsageError
from pretrain.experiment.directory import RunDirectory, new_run_name
from pretrain.run.stores.local_copy import LocalCopy
from pretrain.storage.cache_entries import used_by_a_job

if TYPE_CHECKING:
    from pretrain.checkpoint.store import CheckpointSource, Store
    from pretrain.distributed.context import DistContext


@dataclass(frozen=True)
class Location:
    run: RunDirectory  # of a run in a bucket, it holds only the records
    exists: bool
    step: int | None  # if --load_checkpoint_dir names one of the run's checkpoints
    _copy: LocalCopy | None = None

    def open(self, flags: Flags, ctx: "DistContext", held: ExitStack) -> "Store":
        """Take the run for as long as `held` is open."""
        from pretrain.distributed import consistency
        from pretrain.run.stores.bucket import BucketStore
        from pretrain.run.stores.local import LocalStore

        consistency.require_same(ctx, {"whether the run is in a bucket": self._copy is not None})
        if self._copy is None:
            return LocalStore(self.run.path, self.exists, ctx, flags.keep_checkpoints)
        return BucketStore(self._copy, self.exists, ctx, flags.keep_checkpoints, 60 * flags.timeout_minutes, held)


def source_of(run: RunDirectory, ctx: "DistContext") -> "CheckpointSource":
    """Open a run that is only read, and so may still be training."""
    from pretrain.run.stores.bucket import BucketSource
    from pretrain.run.stores.local import LocalSource

    return (BucketSource if run.url else LocalSource)(run, ctx)


def locate(flags: Flags) -> Location:
    name = flags.load_checkpoint_dir or f"{flags.checkpoint_dir}/{flags.run_name or new_run_name()}"
    return _in_a_bucket(name, flags) if is_url(name) else _on_disk(Path(name), flags)


def _on_disk(path: Path, flags: Flags) -> Location:
    step = step_named(path) if flags.load_checkpoint_dir and not RunDirectory(path).exists else None
    run = RunDirectory(path if step is None else path.parent)
    return Location(run, run.exists, step)


def _in_a_bucket(url: str, flags: Flags) -> Location:
    flag = "--load_checkpoint_dir" if flags.load_checkpoint_dir else "--checkpoint_dir"
    if url.startswith(("http://", "https://")):
        raise UsageError(f"{flag} {url} is on the web, which can't be written to; give a bucket, as in s3://name/runs")
    copy = LocalCopy(url, cache_folder(flags.cache_dir), flag)
    with used_by_a_job(flags.cache_dir):
        run = copy.records()
        step = step_named(Path(url)) if flags.load_checkpoint_dir and not run.exists else None
        if step is not None:
            copy = replace(copy, url=url.rpartition("/")[0])
            run = copy.records()
    return Location(run, run.exists, step, copy)
