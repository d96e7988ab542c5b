"""Files are written so that a crash can't leave them half done, and locked so that a crash lets go of them."""

import ctypes
import errno
import fcntl
import glob
import hashlib
import itertools
import json
import math
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from loguru import logger

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def sync(path: Path) -> None:
    """Force a file's content, or a folder's entries, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        sync(path)


def partial_beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


@contextmanager
def replacing_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a file to fill. It takes the place of `path` in one move, and only if the block succeeds."""
    partial = partial_beside(path)
    try:
        with partial.open("wb") as file:
            yield file
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing_file(path) as file:
        file.write(content)


def write_json(path: Path, value: Any) -> None:
    text = json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n"
    # A path that isn't UTF-8 holds lone surrogates, whose backslash form is also their JSON escape.
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


@contextmanager
def plain_os_errors() -> Iterator[None]:
    """Turn the Rust errors in which safetensors and tokenizers report a full disk into OSError."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) or not (found := re.search(r"\(os error (\d+)\)", str(error))):
            raise
        raise OSError(int(found[1]), os.strerror(int(found[1]))) from error


@contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder to fill. It takes the place of `folder` only if the block succeeds."""
    partial = partial_beside(folder)
    partial.mkdir(parents=True)
    try:
        with plain_os_errors():
            yield partial
        sync_tree(partial)
        if not folder.exists():
            partial.rename(folder)
        elif not _exchange(partial, folder):
            previous = folder.with_name(f".{folder.name}.previous")
            shutil.rmtree(previous, ignore_errors=True)
            folder.rename(previous)
            partial.rename(folder)
            previous.rename(partial)
        sync(folder.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders atomically, or return False where that is impossible, as on NFS and outside Linux."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename is None:
        return False
    return bool(rename(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0)


def rename_aside(path: Path, word: str) -> Path:
    """Rename `path` to `word.name`, with a number after it if that is taken."""
    names = (f"{word}.{path.name}" + (f".{number}" if number else "") for number in itertools.count())
    return path.rename(next(aside for aside in map(path.with_name, names) if not aside.exists()))


def remove_folder(folder: Path) -> None:
    """Delete a folder so that no part of it is ever seen under its name."""
    shutil.rmtree(folder.rename(partial_beside(folder)), ignore_errors=True)


def clear_leftovers(parent: Path, name: str | None = None) -> None:
    """Tidy up after writers that were killed. The caller must hold the lock that those writers held."""
    pattern = glob.escape(name) if name else "*"
    for previous in parent.glob(f".{pattern}.previous"):
        folder = previous.with_name(previous.name[1:].removesuffix(".previous"))
        previous.rename(partial_beside(folder) if folder.exists() else folder)
    for partial in parent.glob(f".{pattern}.{'?' * 8}.partial"):
        if partial.is_dir():
            shutil.rmtree(partial, ignore_errors=True)
        else:
            partial.unlink(missing_ok=True)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(*values: Any) -> str:
    """Return a short hash of some JSON values."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


class Lock:
    """Unlike the filelock package's, this lock can be tested without writing, and survives its folder's renaming."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None
        self.is_supported = True  # where the file system has no locks, acquiring one always succeeds

    def acquire(self, seconds: float) -> bool:
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        deadline = time.monotonic() + seconds
        while not self._try(descriptor, fcntl.LOCK_EX):
            if time.monotonic() >= deadline:
                os.close(descriptor)
                return False
            time.sleep(0.05)
        self._descriptor = descriptor
        return True

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def is_held(self) -> bool:
        try:
            with self._path.open("rb") as file:
                return not self._try(file.fileno(), fcntl.LOCK_SH)
        except OSError:
            return False

    def _try(self, descriptor: int, mode: int) -> bool:
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            self.is_supported = False
        return True


@contextmanager
def holding(path: Path, task: str) -> Iterator[None]:
    """Hold the lock for the block, waiting for as long as another process is busy with `task`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = Lock(path)
    if not lock.acquire(1):
        logger.info(f"Waiting for another process that is {task}")
        lock.acquire(math.inf)
    if not lock.is_supported:
        logger.warning(f"The file system of {path.parent} has no locks, so this job may fail if another is {task} too")
    try:
        yield
    finally:
        lock.release()
