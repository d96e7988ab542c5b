"""A thread uploads a run in rounds, in an order that leaves the bucket with a run that resumes, wherever it is cut off.

A round sends the records, the newest checkpoint that the bucket lacks, the models, and last the news that the job has
ended. Rank 0 leads it. With several machines, each sends the checkpoint's files that its own ranks wrote.
"""

import json
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from loguru import logger

from pretrain.checkpoint import checkpoints, exports
from pretrain.errors import PretrainError
from pretrain.experiment import layout, log_tails, remote_layout
from pretrain.storage.bucket import Bucket, BucketError, Listing
from pretrain.storage.lease import LeaseLost

if TYPE_CHECKING:
    from pretrain.distributed.context import DistContext

_SECONDS_BETWEEN_ROUNDS = 30.0
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 10.0
_SECONDS_BETWEEN_WARNINGS = 600


class _Replaced(Exception):
    """Training replaced a model while it was being uploaded."""


class Uploader:
    def __init__(self, run: Path, bucket: Bucket, ctx: "DistContext", is_first_here: bool, keep: int) -> None:
        """`ctx` is the thread's own, and `is_first_here` says that this rank uploads for its machine."""
        self._run, self._bucket, self._ctx, self._is_first_here, self._keep = run, bucket, ctx, is_first_here, keep
        self.failure: Exception | None = None
        self._pruning = threading.Lock()
        self._whole = checkpoints.kept_steps(run) if ctx.is_main else []  # the bucket's checkpoints, as last known
        self._uploading: int | None = None
        self._incomplete: set[int] = set()
        self._stamps: dict[str, tuple[int, int]] = {}
        self._sender = log_tails.Sender(bucket)
        self._contents: dict[str, bytes | None] = {}
        self._wake = threading.Event()
        self._patience: float | None = None
        self._thread = threading.Thread(target=self._work, name="uploader", daemon=True)
        self._thread.start()

    def after_save(self) -> None:
        self._prune_here()
        self._wake.set()

    def finish(self, patience: float) -> None:
        """Upload what is left, and give up when the store has failed for `patience` seconds."""
        self._patience = patience
        self._wake.set()
        self._thread.join()

    def _work(self) -> None:
        try:
            if self._ctx.is_main:
                try:
                    self._lead()
                finally:
                    self._ctx.all_gather(None)
            else:
                while order := self._ctx.all_gather(None)[0]:
                    with suppress(PretrainError):  # rank 0 has it too
                        self._send_tensors(*order)
        except Exception as error:
            self.failure = error

    def _lead(self) -> None:
        failures, warned_at, deadline = 0, 0.0, None
        while True:
            self._wake.clear()
            patience = self._patience
            try:
                has_more = self._round(is_last=patience is not None)
            except _Replaced:
                continue
            except LeaseLost:
                raise
            except (PretrainError, OSError) as error:
                now, failures = time.monotonic(), failures + 1
                if patience is not None and now >= (deadline := deadline or now + patience):
                    raise
                if failures == 1 or now - warned_at > _SECONDS_BETWEEN_WARNINGS:
                    warned_at = now
                    logger.warning(f"{error}. The upload will be tried again; meanwhile the run is in {self._run}")
                time.sleep(min(_FIRST_RETRY_SECONDS * failures, _LONGEST_RETRY_SECONDS))
                continue
            if failures:
                logger.info(f"{self._bucket.url} answers again")
            failures, deadline = 0, None
            if not has_more:
                if patience is not None:
                    return
                self._wake.wait(_SECONDS_BETWEEN_ROUNDS)

    def _round(self, is_last: bool) -> bool:
        """Return whether a checkpoint still waits."""
        status = (self._run / layout.STATUS).read_bytes()  # first: no checkpoint follows a job's last status
        listing = self._bucket.listing()
        if layout.STOP in listing and self._patience is None:
            (self._run / layout.STOP).touch()
            self._bucket.delete(layout.STOP)
        with self._pruning:
            self._whole = whole = remote_layout.whole_steps(listing)
            waiting = [x for x in checkpoints.kept_steps(self._run) if x not in whole and x not in self._incomplete]
            # What a resume would go back to comes first, or on a slow store it might never arrive.
            good = checkpoints.last_good_step(self._run)
            self._uploading = step = good if good in waiting else max(waiting, default=None)
        if max(waiting, default=-1) > max(whole, default=-1) or json.loads(status)["state"] == "running":
            self._send_small(layout.STATUS, _as_running(status), listing)
        # hparams.json makes the folder a run, so it comes after the rest, and after a fork's first checkpoint.
        is_new = layout.HPARAMS not in listing
        self._send_records([*sorted(self._records() - {layout.HPARAMS}), *[layout.HPARAMS] * (not is_new)], listing)
        if step is not None:
            self._send_checkpoint(step, listing)
        if is_new:
            self._send_records([layout.HPARAMS], listing)
        if step is not None:
            listing = self._bucket.listing()
        with self._pruning:
            self._whole, self._uploading = (whole := remote_layout.whole_steps(listing)), None
        if whole:
            self._send_small(layout.LATEST, checkpoints.folder_of(self._run, whole[-1]).name.encode(), listing)
            self._prune_here()
            self._prune_there(listing, whole)
        for name in (layout.FINAL_MODEL, layout.BEST_MODEL):
            self._send_model(self._run / name, name, listing)
        if is_last and len(waiting) < 2:
            self._send_records(sorted(self._records()), self._bucket.listing(), is_last=True)
        self._send_small(layout.STATUS, status, listing)
        return len(waiting) > 1

    def _send_small(self, name: str, content: bytes, listing: Listing) -> None:
        if name not in listing or self._contents.get(name) != content:
            self._contents.pop(name, None)
            self._bucket.write(name, content)
            self._contents[name] = content

    def _records(self) -> set[str]:
        tops = [path for path in self._run.iterdir() if remote_layout.is_record(path.name)]
        return set(filter(remote_layout.is_record, _files_under(tops, self._run))) - {layout.STATUS, layout.LATEST}

    def _send_records(self, names: list[str], listing: Listing, is_last: bool = False) -> None:
        """Logs grow while they are sent, so each is read in one go."""
        for name in names:
            with suppress(FileNotFoundError):
                found = (self._run / name).stat()
                stamp = (found.st_size, found.st_mtime_ns)
                if name not in listing or self._stamps.get(name) != stamp or (is_last and self._sender.has_tails(name)):
                    self._stamps.pop(name, None)
                    self._sender.send(name, (self._run / name).read_bytes(), listing, is_last)
                    self._stamps[name] = stamp

    def _send_checkpoint(self, step: int, listing: Listing) -> None:
        folder = checkpoints.folder_of(self._run, step)
        try:
            manifest = (folder / layout.CHECKPOINT_MANIFEST).read_bytes()
            sizes = {name: entry["size"] for name, entry in json.loads(manifest)["files"].items()}
            best_step = checkpoints.read_state(folder).best_step
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            self._leave_out(step)
            return
        if best_step is not None:
            # best/ may move on at any time, so the checkpoint's own best model has a name that stays.
            retired = exports.retired(self._run, best_step)
            sources = (self._run / layout.BEST_MODEL, retired, self._run / layout.FINAL_MODEL)
            if source := next((x for x in sources if exports.step_of(x) == best_step), None):
                self._send_model(source, retired.name, listing, best_step)
        order = (folder.name, manifest, sizes, folder.name in map(remote_layout.top, listing))
        self._ctx.all_gather(order)
        if self._send_tensors(*order):
            self._bucket.write(f"{folder.name}/{layout.CHECKPOINT_MANIFEST}", manifest)
            logger.debug(f"Uploaded the checkpoint of step {step}")
        else:
            self._leave_out(step)

    def _leave_out(self, step: int) -> None:
        self._incomplete.add(step)
        logger.warning(f"The checkpoint of step {step} is not uploaded, since some of its files are gone")

    def _send_tensors(self, folder: str, manifest: bytes, sizes: dict[str, int], has_remains: bool) -> bool:
        """Each file is sent by the first machine that has it. Return False if none has."""
        here, own = self._run / folder, []
        with suppress(OSError):
            if self._is_first_here and (here / layout.CHECKPOINT_MANIFEST).read_bytes() == manifest:
                own = [path.name for path in here.iterdir() if path.stat().st_size == sizes.get(path.name)]
        by_rank = self._ctx.all_gather(own)
        if set().union(*by_rank) != sizes.keys():
            return False
        with self._ctx.synchronized(), checkpoints.writing(f"The upload of {folder}", self._run):
            for name in sorted(set(own).difference(*by_rank[: self._ctx.rank])):
                if has_remains:
                    self._bucket.delete(f"{folder}/{name}")
                # Exclusive, so that an upload which a paused job completes late can't replace this one.
                self._bucket.write(f"{folder}/{name}", here / name, exclusive=True)
        return True

    def _send_model(self, source: Path, folder: str, listing: Listing, step: int | None = None) -> None:
        name, manifest = f"{folder}/{layout.EXPORT_MANIFEST}", _read(source / layout.EXPORT_MANIFEST)
        if name in listing and name not in self._contents:
            self._contents[name] = self._bucket.read(name)
        if step is not None and exports.step_of(source) != step:
            raise _Replaced
        if manifest is None or (name in listing and self._contents[name] == manifest):
            return
        self._contents.pop(name, None)
        if name in listing:
            self._bucket.delete(name)
        try:
            for part in set(_files_under([source], source)) - {layout.EXPORT_MANIFEST}:
                self._bucket.write(f"{folder}/{part}", source / part)
        except (BucketError, OSError):
            if _read(source / layout.EXPORT_MANIFEST) == manifest:
                raise
        if _read(source / layout.EXPORT_MANIFEST) != manifest:
            raise _Replaced
        self._send_small(name, manifest, listing)

    def _prune_here(self) -> None:
        """Besides the usual ones, keep what is being uploaded, and what the bucket must keep until that is whole."""
        with self._pruning:
            there = {x: state for x, state in checkpoints.kept_states(self._run).items() if x in self._whole}
            spared = {self._uploading, *self._whole[-1:], *checkpoints.worth_keeping(there)}
            checkpoints.prune(self._run, self._keep, spared)
            exports.prune_retired(self._run)

    def _prune_there(self, listing: Listing, whole: list[int]) -> None:
        """Delete the older checkpoints that are pruned here, and the remains of uploads that were cut off."""
        states = checkpoints.kept_states(self._run)
        if whole[-1] not in states:  # the local copy is no guide
            return
        kept = {checkpoints.folder_of(self._run, step).name for step in checkpoints.kept_steps(self._run)}
        kept |= {exports.retired(self._run, state.best_step).name for state in states.values()}
        kept |= {layout.FINAL_MODEL, layout.BEST_MODEL}
        for folder in sorted(set(map(remote_layout.top, listing)) - kept, reverse=True):
            if remote_layout.manifest_of(folder):
                delete_folder(self._bucket, folder, listing)


def delete_folder(bucket: Bucket, folder: str, listing: Listing) -> None:
    """The manifest goes first, so that the rest no longer counts."""
    names = (name for name in listing if name.startswith(f"{folder}/"))
    for name in sorted(names, key=lambda name: name != remote_layout.manifest_of(folder)):
        bucket.delete(name)


def _files_under(paths: Iterable[Path], root: Path) -> list[str]:
    return [str(x.relative_to(root)) for path in paths for x in (path, *path.rglob("*")) if x.is_file()]


def _read(path: Path) -> bytes | None:
    with suppress(FileNotFoundError):
        return path.read_bytes()
    return None


def _as_running(status: bytes) -> bytes:
    values = json.loads(status)
    return status if values["state"] == "running" else json.dumps(values | {"state": "running"}).encode()
