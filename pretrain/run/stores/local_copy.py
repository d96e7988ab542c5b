"""A run in a bucket is trained in a local copy, which a job first brings level with the bucket."""

import secrets
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from loguru import logger

from pretrain import files
from pretrain.checkpoint import checkpoints
from pretrain.errors import UsageError
from pretrain.experiment import layout, remote_layout
from pretrain.experiment.directory import RunDirectory
from pretrain.run.stores.uploader import delete_folder
from pretrain.storage import cache_entries, downloads, lease
from pretrain.storage.bucket import Bucket, Listing

# The values of the bucket's WRITER with which the bucket has nothing that this copy lacks.
_WRITERS = ".writers.json"


@dataclass(frozen=True)
class LocalCopy:
    url: str
    cache: Path
    flag: str

    @property
    def entry(self) -> Path:
        return self.cache / cache_entries.RUNS / files.digest(self.url)

    def path(self, first_rank: int = 0) -> Path:
        """Each machine has its own copy, known by its first rank, even if the machines share their cache."""
        name = self.url.rpartition("/")[2].lstrip(".") or "run"
        return self.entry / f".rank{first_rank}" / name if first_rank else self.entry / name

    @property
    def is_uploaded(self) -> bool:
        return not (self.entry / cache_entries.NOT_UPLOADED).exists()

    def records(self) -> RunDirectory:
        """Return the run as far as checking a job's flags needs it. Nothing changes, here or in the bucket."""
        bucket = Bucket(self.url, self.flag)
        with bucket.refusing():
            listing = bucket.listing()
            if self._is_level_or_ahead(bucket, listing):
                return RunDirectory(self.path(), self.url)
        if self.flag == "--checkpoint_dir" and layout.HPARAMS not in listing and not _is_vacant(listing):
            raise UsageError(f"{self.url} exists and is not a run; choose another --run_name")
        wanted = listing.keys() & {layout.HPARAMS, layout.METADATA, layout.DS_CONFIG}
        return RunDirectory(downloads.copy_of(bucket, listing, wanted), self.url)

    def pull(self, bucket: Bucket) -> None:
        """Download all but the checkpoints' tensors, which wait until one is chosen. The caller holds the lease."""
        listing, run = bucket.listing(), self.path()
        files.clear_leftovers(self.entry)
        if self._is_level_or_ahead(bucket, listing):
            files.clear_leftovers(run)
            for name in remote_layout.outline(listing):
                bucket.download(name, run / name)
            (run / layout.STOP).unlink(missing_ok=True)
            return
        self._discard(listing)
        if layout.HPARAMS in listing:
            names = [*filter(remote_layout.is_record, listing), *remote_layout.outline(listing)]
            names += [name for x in remote_layout.exports(listing) for name in remote_layout.files_of(listing, x)]
            with files.replacing_folder(run) as draft:
                for name in names:
                    bucket.download(name, draft / name)
        elif _is_vacant(listing):
            for folder in filter(remote_layout.manifest_of, set(map(remote_layout.top, listing))):
                delete_folder(bucket, folder, listing)

    def begin_writing(self, bucket: Bucket) -> None:
        """From here on this copy leads, until another job writes to the bucket."""
        writer = secrets.token_hex(8)
        (self.entry / cache_entries.NOT_UPLOADED).touch()
        files.write_json(self.entry / _WRITERS, [_writer(bucket), writer])
        bucket.write(remote_layout.WRITER, writer.encode())
        files.write_json(self.entry / _WRITERS, [writer])

    def _is_level_or_ahead(self, bucket: Bucket, listing: Listing) -> bool:
        if not RunDirectory(self.path()).exists:
            return False
        if layout.HPARAMS not in listing:  # either it never arrived, or somebody has deleted it
            return not self.is_uploaded
        with suppress(OSError, ValueError, TypeError):
            return _writer(bucket) in files.read_json(self.entry / _WRITERS)
        return False

    def _discard(self, listing: Listing) -> None:
        run = self.path()
        (self.entry / _WRITERS).unlink(missing_ok=True)
        if run.is_dir():
            own = max(checkpoints.kept_steps(run), default=-1)
            if own > max(remote_layout.whole_steps(listing), default=-1):
                aside = run.with_name(f"abandoned.{run.name}")
                shutil.rmtree(aside, ignore_errors=True)
                run.rename(aside)
                logger.warning(
                    f"{self.url} has changed since this machine trained it to step {own}; the bucket counts, and the "
                    f"old local copy is set aside as {aside}"
                )
            else:
                files.remove_folder(run)
        (self.entry / cache_entries.NOT_UPLOADED).unlink(missing_ok=True)


def _is_vacant(listing: Listing) -> bool:
    """A job that was killed while it made its run leaves nothing of value: `latest` only ever follows hparams.json."""
    is_half_made = remote_layout.WRITER in listing and layout.LATEST not in listing
    return is_half_made or all(remote_layout.top(name) == lease.FOLDER for name in listing)


def _writer(bucket: Bucket) -> str:
    return (bucket.read(remote_layout.WRITER) or b"").decode(errors="replace")
