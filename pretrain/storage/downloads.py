"""What a URL names is read from a copy in the cache, which is brought up to date file by file."""

import filecmp
import glob
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from loguru import logger
from tqdm import tqdm

from pretrain import files
from pretrain.config import urls
from pretrain.errors import UsageError
from pretrain.storage import cache_entries
from pretrain.storage.bucket import Bucket, Listing

_INDEX = ".index.json"
_BYTES_WORTH_A_NOTICE = 10**7


def copy_of(bucket: Bucket, listing: Listing, wanted: Iterable[str]) -> Path:
    """Return the local copy, with the `wanted` files as they are in the `listing`, and none that is stale."""
    entry, copy = _places(bucket.url)
    if not listing and not entry.exists():
        return copy
    lock = entry.with_name(f"{entry.name}.lock")
    with cache_entries.using(entry, bucket.url), files.holding(lock, f"downloading {bucket.url}"), bucket.refusing():
        index: dict[str, Any] = {}
        with suppress(OSError, ValueError, TypeError):
            index = dict(files.read_json(entry / _INDEX))
        wanted = set(wanted)
        present = {"" if x == copy else str(x.relative_to(copy)) for x in [copy, *copy.rglob("*")] if x.is_file()}
        current = {x for x in present & listing.keys() if index.get(x) == [*listing[x], *_stamp(copy / x)]}
        for stale in present - current - wanted:
            _remove(copy / stale, entry)
        missing = sorted(x for x in wanted if x not in current or listing[x].version is None)
        if (size := sum(listing[x].size for x in missing)) > _BYTES_WORTH_A_NOTICE:
            logger.info(f"Downloading {tqdm.format_sizeof(size, 'B')} from {bucket.url} into {entry}")
        try:
            for name in missing:
                _download(bucket, name, copy / name, entry)
                index[name] = [*listing[name], *_stamp(copy / name)]
        finally:
            if missing and entry.exists():
                files.write_json(entry / _INDEX, {name: index[name] for name in index.keys() & listing.keys()})
    return copy


def data_at(url: str, flag: str) -> tuple[str, Path, str]:
    """Download a file, a folder or a glob's matches. Return the file's or folder's URL, its copy, and any glob."""
    from fsspec.utils import glob_translate

    parts = urls.without_credentials(url).rstrip("/").split("/")
    if urls.lacks_credentials(url := "/".join(parts)):
        entry, copy = _places(url)
        if not copy.is_file():
            raise UsageError(
                f"{flag} {url} had a query or a password, which is never stored; give the whole address again"
            )
        with cache_entries.using(entry, url):
            return url, copy, ""
    bucket, pattern = Bucket(url, flag), ""
    with bucket.refusing():
        listing = bucket.listing()
    first_magic = next((n for n, part in enumerate(parts) if n > 2 and glob.has_magic(part)), None)
    if not listing and first_magic:
        bucket, pattern = Bucket("/".join(parts[:first_magic]), flag), "/".join(parts[first_magic:])
        with bucket.refusing():
            listing = bucket.listing()
    # A folder that matches is taken whole.
    matches = re.compile(f"{glob_translate(pattern)}|{glob_translate(f'{pattern}/**')}" if pattern else "").match
    if not (wanted := [name for name in listing if matches(name) and "/." not in f"/{name}"]):
        raise UsageError(
            f"{flag} {'/'.join(parts)} {'matches no files' if pattern else 'does not exist'}; check the URL"
        )
    return bucket.url, copy_of(bucket, listing, wanted), pattern


def _places(url: str) -> tuple[Path, Path]:
    """Return a URL's entry in the cache, and its copy within that."""
    entry = cache_entries.download_folder() / files.digest(url)
    name = url.rpartition("/")[2]
    name = unquote(name.partition("#")[0]).replace("/", "_") if url.startswith("http") else name
    return entry, entry / ("files" if name in ("", ".", "..", _INDEX) else name)


def _download(bucket: Bucket, name: str, path: Path, entry: Path) -> None:
    """An unchanged file is left alone, since another job may be reading it."""
    fresh = entry / ".download"
    files.clear_leftovers(entry)
    bucket.download(name, fresh)
    if path.is_file() and filecmp.cmp(fresh, path, shallow=False):
        fresh.unlink()
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        fresh.replace(path)


def _remove(path: Path, entry: Path) -> None:
    path.unlink()
    for folder in path.parents:
        if folder == entry or any(folder.iterdir()):
            return
        folder.rmdir()


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]
