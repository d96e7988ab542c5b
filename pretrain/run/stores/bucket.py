"""A run in a bucket is trained in a local copy on each machine, which is mirrored to the bucket as it changes."""

import itertools
import platform
import shlex
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from loguru import logger

from pretrain import files
from pretrain.checkpoint import checkpoints
from pretrain.checkpoint.store import CheckpointSource, Store
from pretrain.distributed.context import DistContext
from pretrain.errors import PretrainError, RunFailed, UsageError
from pretrain.experiment import layout, remote_layout
from pretrain.experiment.directory import RunDirectory
from pretrain.run.stores.local_copy import LocalCopy
from pretrain.run.stores.uploader import Uploader, delete_folder
from pretrain.storage import cache_entries
from pretrain.storage.bucket import Bucket
from pretrain.storage.lease import Lease, LeaseLost

_LOCK_WAIT_SECONDS = 3
_PATIENCE_SECONDS = 120.0
# What ranks other than 0 read of a run.
_SHARED = (
    *("*.json", f"{layout.TOKENIZER}/*", f"{layout.FINAL_MODEL}/{layout.SCORES}"),
    *(f"{layout.CHECKPOINT_PREFIX}*/{name}" for name in (layout.CHECKPOINT_MANIFEST, layout.TRAINER_STATE)),
)


class BucketSource(CheckpointSource):
    def __init__(self, run: RunDirectory, ctx: DistContext) -> None:
        self.run, self.ctx = run, ctx

    def _fetch(self, step: int) -> str | None:
        with self.ctx.synchronized():
            folder = self.run.fetch(checkpoints.folder_of(self.run.path, step).name)
        return None if self.ctx.local_rank else checkpoints.damage(folder)


class BucketStore(Store):
    def __init__(
        self, copy: LocalCopy, exists: bool, ctx: DistContext, keep: int, timeout_seconds: float, held: ExitStack
    ) -> None:
        """Take the run for as long as `held` is open, and bring every machine's copy level with the bucket."""
        copy = replace(copy, url=ctx.all_gather(copy.url)[0])  # a new run's name is rank 0's to settle
        self._copy, self.ctx, self._keep, self._held = copy, ctx, keep, held
        self._patience = min(timeout_seconds, _PATIENCE_SECONDS)
        machines = ctx.all_gather((platform.node(), copy.cache))
        first_here = machines.index(machines[ctx.rank])
        self._url, self._path, self.owns_folder = copy.url, copy.path(first_here), first_here == ctx.rank
        self.run, self.least_share = RunDirectory(self._path, self._url), 1 / ctx.size
        self._has_several_machines = len(set(machines)) > 1
        self._uploader: Uploader | None = None
        self._bucket, self._lease = Bucket(copy.url, copy.flag), Lease(copy.url, copy.flag)
        self._bucket.before_change = self._lease.check
        with ctx.synchronized(), checkpoints.writing("The run's local copy", self._path):
            self._take()
        self._lease.number = ctx.all_gather(self._lease.number)[0]
        self._thread_ctx = held.enter_context(ctx.for_thread()) if self._has_several_machines else replace(ctx, size=1)
        if self._has_several_machines:
            self._gather_the_machines_files()
        if set(ctx.all_gather(exists)) != {ctx.on_main(lambda: self.run.exists)}:
            raise UsageError(f"The run {self._url} changed while this job was starting; give the command again")

    @property
    def failure(self) -> Exception | None:
        return self._lease.loss or (self._uploader.failure if self._uploader else None)

    def _take(self) -> None:
        if not self.owns_folder:
            return
        self._held.enter_context(cache_entries.held(self._copy.entry, self._url))
        self._path.parent.mkdir(parents=True, exist_ok=True)
        lock = files.Lock(self._path.parent / layout.LOCK)
        if not lock.acquire(_LOCK_WAIT_SECONDS):
            raise UsageError(
                f"The run {self._url} is in use by another job on this machine; wait for that to end, or stop it by "
                "making a file named STOP in the run"
            )
        self._held.callback(lock.release)
        if self.ctx.is_main:
            with self._bucket.refusing():
                self._lease.acquire()
            self._held.callback(lambda: self._lease.release(self.run.exists))
            self._copy.pull(self._bucket)

    def _gather_the_machines_files(self) -> None:
        """Machines resume from the bucket, so they first upload what the last job left on them."""
        self.complete()
        with self.ctx.synchronized(), checkpoints.writing("The run's local copy", self._path):
            if self.ctx.is_main and self._path.is_dir():
                whole = remote_layout.whole_steps(self._bucket.listing())
                for step in set(checkpoints.kept_steps(self._path)) - set(whole):
                    logger.warning(f"The checkpoint of step {step} is dropped: a part of it was on a machine now gone")
                    (self._path / layout.LATEST).unlink(missing_ok=True)
                    files.remove_folder(checkpoints.folder_of(self._path, step))
            elif self.owns_folder:
                shutil.rmtree(self._path, ignore_errors=True)
        self._share()

    def _share(self) -> None:
        """Give the other machines rank 0's small files, and its list of checkpoints."""
        if not self._has_several_machines:
            return

        def read() -> dict[Path, bytes]:
            paths = (path for pattern in _SHARED for path in self._path.glob(pattern) if path.is_file())
            return {path.relative_to(self._path): path.read_bytes() for path in paths}

        contents = self.ctx.on_main(read)
        with self.ctx.synchronized(), checkpoints.writing("The run's local copy", self._path):
            if self.owns_folder and not self.ctx.is_main and contents:
                for name, content in contents.items():
                    (self._path / name).parent.mkdir(parents=True, exist_ok=True)
                    files.write_bytes(self._path / name, content)
                checkpoints.keep_only(self._path, [checkpoints.step_named(name.parent) for name in contents])

    def require_visible(self, folder: Path) -> None:
        """Each machine has its own copy."""

    def _fetch(self, step: int) -> str | None:
        folder, fault = checkpoints.folder_of(self._path, step), None
        with self.ctx.synchronized(), checkpoints.writing(f"The checkpoint of step {step}", self._path):
            if self.owns_folder and (fault := checkpoints.damage(folder)):
                listing = self._bucket.listing(folder.name)
                if layout.CHECKPOINT_MANIFEST in listing:
                    logger.info(f"Downloading the checkpoint of step {step} from {self._url}")
                    for name in (name for name in listing if "/" not in name and not name.startswith(".")):
                        self._bucket.download(f"{folder.name}/{name}", folder / name)
                    fault = checkpoints.damage(folder)
        return fault

    def begin_writing(self) -> None:
        self._copy.begin_writing(self._bucket)

    def set_aside(self, moves: Iterable[tuple[str, str | None]]) -> None:
        listing = self._bucket.listing()
        for folder, word in moves:
            names = [name for name in listing if name.startswith(f"{folder}/")]
            if names and folder.startswith(layout.CHECKPOINT_PREFIX):
                self._bucket.delete(layout.LATEST)
            if word and remote_layout.manifest_of(folder) in listing:
                choices = (f"{word}.{folder}" + (f".{number}" if number else "") for number in itertools.count())
                aside = next(name for name in choices if name not in map(remote_layout.top, listing))
                for name in names:
                    self._bucket.copy(name, aside + name.removeprefix(folder), listing[name].size)
            delete_folder(self._bucket, folder, listing)

    @contextmanager
    def training(self) -> Iterator[None]:
        self._share()
        logger.info(f"The run is {self._url}, and is trained in a local copy")
        if self.owns_folder:
            (self._copy.entry / cache_entries.NOT_UPLOADED).touch()
        self._start_uploader()
        try:
            yield
        except Exception as error:
            logger.debug(f"The job has failed: {type(error).__name__}: {error}")  # errors/ is written too late
            self._finish_after_failure(isinstance(error, PretrainError) and error.is_shared)
            raise
        self._finish()

    def note_stop(self, step: int) -> None:
        logger.info(
            f"The checkpoint of step {step} is safe in {self._path}, and is being uploaded. If the job is killed "
            "first, its next start on this machine finishes the upload"
        )

    def _start_uploader(self) -> None:
        if self.ctx.is_main or self._has_several_machines:
            self._uploader = Uploader(self._path, self._bucket, self._thread_ctx, self.owns_folder, self._keep)

    def prune(self) -> None:
        """The uploader prunes, since it knows what has arrived."""
        assert self._uploader
        self._uploader.after_save()

    def _finish(self) -> None:
        """Wait for the upload, and raise on all ranks if it fails."""
        with self.ctx.synchronized():
            if failure := self._wait():
                raise failure
        if self.owns_folder:
            (self._copy.entry / cache_entries.NOT_UPLOADED).unlink(missing_ok=True)
        self._share()

    def _finish_after_failure(self, with_all_ranks: bool) -> None:
        """Save what can be saved of a job that has failed. Without all ranks, rank 0 tries alone."""
        if (self.ctx.is_main or with_all_ranks) and (failure := self._wait()) and not self._lease.loss:
            logger.warning(str(failure))
        if with_all_ranks:
            self.ctx.all_gather(None)

    def complete(self) -> None:
        if self.ctx.on_main(lambda: not self._copy.is_uploaded and self.run.exists):
            logger.info(f"Uploading what the last job left in {self._path}")
            self.ctx.on_main(self.begin_writing)
            self._start_uploader()
            self._finish()

    def _wait(self) -> RunFailed | None:
        uploader, self._uploader = self._uploader, None
        if uploader is None:
            return None
        uploader.finish(self._patience)
        if uploader.failure is None or isinstance(uploader.failure, LeaseLost):
            return uploader.failure
        run = self.run
        command = f"pretrain {run.command() if run.exists else 'train'} --load_checkpoint_dir {shlex.quote(self._url)}"
        return RunFailed(
            f"The run's result is not uploaded: {uploader.failure}. It is safe in {self._path} while this machine "
            f"lasts; the same command with --auto_resume finishes the upload, and so does `{command}`"
        )
