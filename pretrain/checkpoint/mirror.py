"""A mirror ties a job's local copy of a run to the run's bucket. All ranks make the same calls."""

import itertools
import platform
import shlex
import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from loguru import logger

from pretrain import files
from pretrain.checkpoint import checkpoints
from pretrain.checkpoint.local_copy import LocalCopy
from pretrain.checkpoint.uploader import Uploader, delete_folder
from pretrain.distributed.context import DistContext
from pretrain.errors import RunFailed, UsageError
from pretrain.experiment import layout, remote_layout
from pretrain.experiment.directory import RunDirectory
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


class Mirror:
    def __init__(self, copy: LocalCopy, ctx: DistContext, keep: int, timeout_seconds: float, held: ExitStack) -> None:
        """Take the run for as long as `held` is open, and bring every machine's copy level with the bucket."""
        self._copy, self._ctx, self._keep, self._held = copy, ctx, keep, held
        self._patience = min(timeout_seconds, _PATIENCE_SECONDS)
        machines = ctx.all_gather((platform.node(), copy.cache))
        first_here = machines.index(machines[ctx.rank])
        self.url, self.path, self.is_first_here = copy.url, copy.path(first_here), first_here == ctx.rank
        self._has_several_machines = len(set(machines)) > 1
        self._uploader: Uploader | None = None
        self._bucket, self._lease = Bucket(copy.url, copy.flag), Lease(copy.url, copy.flag)
        self._bucket.before_change = self._lease.check
        with ctx.synchronized(), checkpoints.writing("The run's local copy", self.path):
            self._take()
        self._lease.number = ctx.all_gather(self._lease.number)[0]
        self._thread_ctx = held.enter_context(ctx.for_thread()) if self._has_several_machines else replace(ctx, size=1)
        if self._has_several_machines:
            self._gather_the_machines_files()

    @property
    def failure(self) -> Exception | None:
        """What has made it pointless to train on."""
        return self._lease.loss or (self._uploader.failure if self._uploader else None)

    def _take(self) -> None:
        if not self.is_first_here:
            return
        self._held.enter_context(cache_entries.held(self._copy.entry, self.url))
        self.path.parent.mkdir(parents=True, exist_ok=True)
        lock = files.Lock(self.path.parent / layout.LOCK)
        if not lock.acquire(_LOCK_WAIT_SECONDS):
            raise UsageError(
                f"The run {self.url} is in use by another job on this machine; wait for that to end, or stop it by "
                "making a file named STOP in the run"
            )
        self._held.callback(lock.release)
        if self._ctx.is_main:
            with self._bucket.refusing():
                self._lease.acquire()
            self._held.callback(lambda: self._lease.release(RunDirectory(self.path).exists))
            self._copy.pull(self._bucket)

    def _gather_the_machines_files(self) -> None:
        """Machines resume from the bucket, so they first upload what the last job left on them."""
        self.upload_what_is_left()
        with self._ctx.synchronized(), checkpoints.writing("The run's local copy", self.path):
            if self._ctx.is_main and self.path.is_dir():
                whole = remote_layout.whole_steps(self._bucket.listing())
                for step in set(checkpoints.kept_steps(self.path)) - set(whole):
                    logger.warning(f"The checkpoint of step {step} is dropped: a part of it was on a machine now gone")
                    (self.path / layout.LATEST).unlink(missing_ok=True)
                    files.remove_folder(checkpoints.folder_of(self.path, step))
            elif self.is_first_here:
                shutil.rmtree(self.path, ignore_errors=True)
        self.share()

    def share(self) -> None:
        """Give the other machines rank 0's small files, and its list of checkpoints."""
        if not self._has_several_machines:
            return

        def read() -> dict[Path, bytes]:
            paths = (path for pattern in _SHARED for path in self.path.glob(pattern) if path.is_file())
            return {path.relative_to(self.path): path.read_bytes() for path in paths}

        contents = self._ctx.on_main(read)
        with self._ctx.synchronized(), checkpoints.writing("The run's local copy", self.path):
            if self.is_first_here and not self._ctx.is_main and contents:
                for name, content in contents.items():
                    (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                    files.write_bytes(self.path / name, content)
                checkpoints.keep_only(self.path, [checkpoints.step_named(name.parent) for name in contents])

    def fetch(self, step: int) -> str | None:
        """Complete a checkpoint on every machine, and say what is wrong with it."""
        folder, fault = checkpoints.folder_of(self.path, step), None
        with self._ctx.synchronized(), checkpoints.writing(f"The checkpoint of step {step}", self.path):
            if self.is_first_here and (fault := checkpoints.damage(folder)):
                listing = self._bucket.listing(folder.name)
                if layout.CHECKPOINT_MANIFEST in listing:
                    logger.info(f"Downloading the checkpoint of step {step} from {self.url}")
                    for name in (name for name in listing if "/" not in name and not name.startswith(".")):
                        self._bucket.download(f"{folder.name}/{name}", folder / name)
                    fault = checkpoints.damage(folder)
        return next(filter(None, self._ctx.all_gather(fault)), None)

    def begin_writing(self) -> None:
        """Rank 0 calls this before the job's first change to the run."""
        self._copy.begin_writing(self._bucket)

    def set_aside(self, moves: Iterable[tuple[str, str | None]]) -> None:
        """Rank 0 repeats in the bucket what a resume does to some folders: give each a prefix, or else delete it."""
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

    def start(self) -> None:
        if self.is_first_here:
            (self._copy.entry / cache_entries.NOT_UPLOADED).touch()
        self._start_uploader()

    def _start_uploader(self) -> None:
        if self._ctx.is_main or self._has_several_machines:
            self._uploader = Uploader(self.path, self._bucket, self._thread_ctx, self.is_first_here, self._keep)

    def after_save(self) -> None:
        """Rank 0 calls this in place of pruning."""
        if self._uploader:  # a fork's first checkpoint comes before the run is there to upload
            self._uploader.after_save()

    def finish(self) -> None:
        """Wait for the upload, and raise on all ranks if it fails."""
        with self._ctx.synchronized():
            if failure := self._wait():
                raise failure
        if self.is_first_here:
            (self._copy.entry / cache_entries.NOT_UPLOADED).unlink(missing_ok=True)
        self.share()

    def finish_after_failure(self, with_all_ranks: bool) -> None:
        """Save what can be saved of a job that has failed. Without all ranks, rank 0 tries alone."""
        if (self._ctx.is_main or with_all_ranks) and (failure := self._wait()) and not self._lease.loss:
            logger.warning(str(failure))
        if with_all_ranks:
            self._ctx.all_gather(None)

    def upload_what_is_left(self) -> None:
        """Finish the upload of an earlier job."""
        if self._ctx.on_main(lambda: not self._copy.is_uploaded and RunDirectory(self.path).exists):
            logger.info(f"Uploading what the last job left in {self.path}")
            self._ctx.on_main(self.begin_writing)
            self._start_uploader()
            self.finish()

    def _wait(self) -> RunFailed | None:
        uploader, self._uploader = self._uploader, None
        if uploader is None:
            return None
        uploader.finish(self._patience)
        if uploader.failure is None or isinstance(uploader.failure, LeaseLost):
            return uploader.failure
        run = RunDirectory(self.path)
        command = f"pretrain {run.command() if run.exists else 'train'} --load_checkpoint_dir {shlex.quote(self.url)}"
        return RunFailed(
            f"The run's result is not uploaded: {uploader.failure}. It is safe in {self.path} while this machine "
            f"lasts; the same command with --auto_resume finishes the upload, and so does `{command}`"
        )
