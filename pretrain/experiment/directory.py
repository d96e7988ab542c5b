"""An experiment directory has a name, a lock and a few small JSON records."""

import os
import re
import secrets
import shlex
import shutil
import string
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from datetime import datetime
from pathlib import Path
from typing import Any

import pytz

from pretrain import files
from pretrain.config.batch import BatchPlan
from pretrain.config.deepspeed_scheduler import Scheduler
from pretrain.config.flags import Flags
from pretrain.config.paths import absolute, refuse_url
from pretrain.config.spec import parse_values
from pretrain.config.urls import is_url, redacted
from pretrain.errors import UsageError
from pretrain.experiment import layout, log_tails, remote_layout
from pretrain.files import Lock
from pretrain.storage import downloads, lease
from pretrain.storage.bucket import Bucket, Listing

FORMAT_VERSION = 1
# Long enough for `pretrain runs` to let go of the lock, and for a killed job's ranks to be reaped.
_LOCK_WAIT_SECONDS = 3


@dataclass(frozen=True)
class RunMetadata:
    """These values are worked out when the run begins, and a resume must not work them out anew."""

    split: BatchPlan
    warmup_steps: int
    dtype: str
    torch_adam: bool
    data: str
    validation_data: str | None
    tokenizer_files: str
    scheduler: Scheduler | None = None
    warmup_start: int = 0  # the step after which a fork's own warm-up begins
    teacher: str | None = None


@dataclass(frozen=True)
class Status:
    state: str
    step: int
    diverged_at: int | None = None


def new_run_name() -> str:
    now = datetime.now(pytz.timezone("US/Pacific"))
    suffix = "".join(secrets.choice(string.ascii_lowercase + string.digits) for _ in range(8))
    return f"bert_pretrain.{now.year}.{now.month}.{now.day}.{now.hour}.{now.minute}.{now.second}.{suffix}"


class RunDirectory:
    def __init__(self, path: Path, url: str | None = None) -> None:
        """With a `url`, the `path` is a local copy of that run, and may lack its large files."""
        self.path, self.url, self.name = path, url, url or str(path)
        self._lock = Lock(path / layout.LOCK)
        self._lease: lease.Lease | None = None

    @property
    def exists(self) -> bool:
        return os.path.isfile(self.path / layout.HPARAMS)

    def require(self, flag: str) -> None:
        """Refuse a path that is not a run, and point to the runs that may have been meant."""
        if self.exists:
            return
        if self.url:
            raise UsageError(
                f"{flag} {self.url} is not a run: it has no {layout.HPARAMS}; `pretrain runs` lists those under a URL"
            )
        if RunDirectory(self.path.parent).exists:
            raise UsageError(f"{flag} {self.path} is not a run; give the run itself, {self.path.parent}")
        folder = self.path if os.path.isdir(self.path) else self.path.parent
        runs = sorted((file.parent for file in folder.glob(f"[!.]*/{layout.HPARAMS}")), key=os.path.getmtime)
        cause = f"has no {layout.HPARAMS}" if os.path.exists(self.path) else "does not exist"
        remedy = "give the directory that training printed"
        if runs:
            remedy = "choose one of these, newest last:" + "".join(f"\n  {run}" for run in runs[-20:])
        raise UsageError(f"{flag} {self.path} is not a run: it {cause}; {remedy}")

    def fetch(self, folder: str) -> Path:
        """Return the path of one of the run's checkpoints or models, downloading it if the run is in a bucket."""
        if self.url:
            bucket = Bucket(self.url, "The run")
            with bucket.refusing():
                listing = bucket.listing()
            downloads.copy_of(bucket, listing, remote_layout.files_of(listing, folder))
        return self.path / folder

    def refuse_if_taken(self) -> None:
        if self.exists:
            raise UsageError(
                f"The run {self.name} exists already; add --auto_resume to continue it, or choose another --run_name"
            )
        if not self.url and os.path.lexists(self.path) and (not self.path.is_dir() or any(self.path.iterdir())):
            raise UsageError(f"{self.path} exists and is not a run; choose another --run_name")

    @contextmanager
    def creating(self) -> Iterator["RunDirectory"]:
        """Yield a hidden run to fill. It appears under its name whole and locked, or not at all."""
        draft = RunDirectory(files.partial_beside(self.path))
        draft.path.mkdir(parents=True)
        try:
            draft._lock.acquire(0)
            yield draft
            files.sync_tree(draft.path)
            try:
                draft.path.rename(self.path)
            except OSError:
                self.refuse_if_taken()
                raise
            self._lock = draft._lock
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)
        self._lease_without_locks()
        files.clear_leftovers(self.path.parent, self.path.name)
        files.sync(self.path.parent)

    def lock(self) -> None:
        if not os.access(self.path, os.W_OK):
            raise UsageError(f"The run {self.path} can't be written to; copy it elsewhere and resume the copy")
        if not self._lock.acquire(_LOCK_WAIT_SECONDS):
            raise UsageError(
                f"The run {self.path} is in use by another job; wait for that to end, or stop it by making a "
                "file named STOP in the run"
            )
        self._lease_without_locks()

    def _lease_without_locks(self) -> None:
        """Lustre and NFS are often mounted without locks. A run in a bucket has its lease there."""
        if not (self._lock.is_supported or self.url):
            taken = lease.Lease(f"file://{self.path}", "The run")
            taken.acquire()
            self._lease = taken

    def unlock(self) -> None:
        if self._lease:
            self._lease.release(leaves_a_run=True)
            self._lease = None
        self._lock.release()

    def state(self) -> str:
        """Return running, finished, stopped or failed."""
        if self._lock.is_held() or lease.seems_held(self.path):
            return "running"
        state = self.status().state
        return "failed" if state == "running" else state

    def status(self) -> Status:
        """Return what the last job wrote."""
        try:
            values = files.read_json(self.path / layout.STATUS)
            return Status(str(values["state"]), int(values.get("step") or 0), values.get("diverged_at"))
        except (OSError, ValueError, KeyError, TypeError):
            return Status("failed", 0)

    def write_status(self, state: str, step: int, diverged_at: int | None = None) -> None:
        warning = {} if diverged_at is None else {"diverged_at": diverged_at}
        files.write_json(self.path / layout.STATUS, {"state": state, "step": step, **warning})

    def task(self) -> str | None:
        """Return the run's --task, or None if it pretrains."""
        with self.reading(layout.HPARAMS) as values:
            return values.get("task")

    def command(self) -> str:
        """Return the command that resumes the run."""
        return "finetune" if self.task() else "train"

    def read_flags(self, flags_class: type[Flags] = Flags) -> Flags:
        with self.reading(layout.HPARAMS) as values:
            if values.pop("format_version") > FORMAT_VERSION:
                raise UsageError(f"The run {self.path} was written by a newer release of pretrain; upgrade to open it")
            values.setdefault("reader_version", 1)  # a run that records none keeps the reading that it began with
            names = {item.name for item in fields(flags_class)}
            return flags_class(**parse_values(flags_class, {name: values[name] for name in values.keys() & names}))

    def write_flags(self, flags: Flags) -> None:
        files.write_json(self.path / layout.HPARAMS, {**asdict(flags), "format_version": FORMAT_VERSION})

    def read_metadata(self) -> RunMetadata:
        with self.reading(layout.METADATA) as values:
            return RunMetadata(BatchPlan(**values.pop("split")), **values)

    def write_metadata(self, metadata: RunMetadata) -> None:
        files.write_json(self.path / layout.METADATA, asdict(metadata))

    @contextmanager
    def reading(self, name: str) -> Iterator[dict[str, Any]]:
        """Yield one of the run's JSON files; what goes wrong in using it is reported as damage to it."""
        try:
            yield dict(files.read_json(self.path / name))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"{self.name}/{name} is missing or damaged ({type(error).__name__}: {error}); restore it from a copy"
            ) from None


def find_run(name: str, what: str) -> RunDirectory:
    """Look where a path or a URL says. Call the run's `fetch` before reading a checkpoint's tensors or a model."""
    if not is_url(name):
        refuse_url(name, what)
        return RunDirectory(Path(absolute(name)))
    bucket = Bucket(name, what)

    def small_files(listing: Listing) -> list[str]:
        names = [*filter(remote_layout.is_record, listing), *remote_layout.outline(listing)]
        return names if layout.HPARAMS in listing else []

    return RunDirectory(_copy_of_live(bucket, small_files), bucket.url)


def folder_of_runs(name: str, what: str) -> Path:
    """Return the folder that a path names, or a copy of a URL's with all that a table of its runs needs."""
    if not is_url(name):
        refuse_url(name, what)
        return Path(absolute(name))
    bucket = Bucket(name, what)
    metrics = f"{layout.METRICS}({log_tails.SUFFIX})?"
    needed = re.compile(rf"([^/]+/)?({layout.HPARAMS}|{layout.STATUS}|{metrics}|{lease.FOLDER}/\d+)")

    def needed_files(listing: Listing) -> list[str]:
        wanted = list(filter(needed.fullmatch, listing))
        if not any(file.endswith(layout.HPARAMS) for file in wanted):
            raise UsageError(
                f"{bucket.url} holds no runs (folders with hparams.json); give a run or a --checkpoint_dir"
            )
        return wanted

    return _copy_of_live(bucket, needed_files)


def _copy_of_live(bucket: Bucket, choose: Callable[[Listing], list[str]]) -> Path:
    """Download the chosen files, and choose again if a job prunes or merges one of them meanwhile."""
    with bucket.refusing():
        listing = bucket.listing()
        while True:
            wanted = choose(listing)
            try:
                return downloads.copy_of(bucket, listing, wanted)
            except UsageError:
                if (listing := bucket.listing()).keys() >= set(wanted):
                    raise


def model_location(name: str, what: str) -> str:
    """A run stands for its final model, and a URL for its download; any other name is left as it is."""
    if is_url(name):
        return str(_downloaded_model(name, what))
    refuse_url(name, what)
    run = RunDirectory(Path(absolute(name)))
    if not run.exists:
        return name
    if not (run.path / layout.FINAL_MODEL).is_dir():
        raise _unfinished(name, what)
    return str(run.path / layout.FINAL_MODEL)


def _downloaded_model(url: str, what: str) -> Path:
    if url.startswith("hf://"):
        raise UsageError(f"{what} {redacted(url)} is a URL of the hub; give the model's name, such as owner/name")
    bucket = Bucket(url, what)
    with bucket.refusing():
        listing = bucket.listing()
    if layout.HPARAMS in listing:
        if not (names := remote_layout.files_of(listing, layout.FINAL_MODEL)):
            raise _unfinished(bucket.url, what)
        return downloads.copy_of(bucket, listing, [*names, layout.HPARAMS]) / layout.FINAL_MODEL
    if "config.json" not in listing:
        raise UsageError(f"{what} {bucket.url} is neither a run nor a model's folder with a config.json; check the URL")
    return downloads.copy_of(bucket, listing, listing)


def _unfinished(name: str, what: str) -> UsageError:
    return UsageError(
        f"{what} {name} is a run that has not finished, so it has no model/ yet; give its best/, or write its "
        f"newest checkpoint as a model with `pretrain export {shlex.quote(name)} --output DIR`"
    )
