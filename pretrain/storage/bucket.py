"""A bucket here is a folder in any store that fsspec reaches. Each failure is one BucketError, free of credentials."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from pretrain import files, hub
from pretrain.config import urls
from pretrain.errors import RunFailed, UsageError
from pretrain.storage import clients

_VERSION_KEYS = ("ETag", "etag", "Last-Modified", "mtime", "created")
# A client may wait for ever on a server that has stopped reading, so each call has a time limit.
_SECONDS_A_CALL, _LEAST_BYTES_A_SECOND = 60, 100_000


class BucketError(RunFailed):
    """The store did not do what it was asked."""


class Object(NamedTuple):
    size: int
    version: str | None  # changes with the content, if the store tells


Listing = dict[str, Object]


class Bucket:
    def __init__(self, url: str, what: str) -> None:
        """`what` is the flag or argument that gave the URL. Nothing is asked of the store yet."""
        self.url, self._what = urls.without_credentials(url).rstrip("/"), what
        self.before_change: Callable[[], None] = lambda: None
        scheme = self.url.partition("://")[0]
        try:
            self._store, self._root = clients.connect(self.url)
        except ImportError as error:
            remedy = f'run pip install ".[{clients.EXTRAS.get(scheme)}]" in the pretrain checkout'
            remedy = remedy if scheme in clients.EXTRAS else hub.summary(error)
            raise UsageError(f"{what} {self.url} needs a package that is not installed; {remedy}") from None
        except Exception as error:
            raise UsageError(f"{what} {self.url} can't be opened ({_summary(error)}); check the URL") from None

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """Before any work, a store that fails is bad input."""
        try:
            yield
        except BucketError as error:
            remedy = "check the URL, the endpoint and the network"
            if isinstance(error.__context__, FileNotFoundError):
                remedy = "check the name, or make the bucket first"
            elif isinstance(error.__context__, PermissionError) or "credentials" in str(error).lower():
                remedy = "set credentials that allow this, in the cloud's own environment variables or files"
            raise UsageError(f"{self._what} {error}; {remedy}") from None

    def listing(self, folder: str = "") -> Listing:
        """List the files under `folder`, by their names within it. If the URL is that of a file, its name is ""."""
        path = self._path(folder)
        if self.url.startswith(("http://", "https://")):  # the web has files, and no folders
            return {"": _described(self._call("read", "info", path))}
        listing = {}
        for key, info in self._call("read", clients.find, path).items():
            name = key.removeprefix(path.rstrip("/")).lstrip("/")
            if info["type"] != "directory" and not key.endswith("/") and ".." not in PurePosixPath(name).parts:
                listing[name] = _described(info)
        return listing

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self._call("read", "cat_file", self._path(name)))
        except BucketError as error:
            if isinstance(error.__context__, FileNotFoundError):
                return None
            raise

    def download(self, name: str, path: Path) -> None:
        """The file appears whole, or not at all."""
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = files.partial_beside(path)
        try:
            self._call("read", clients.get_file, self._path(name), str(partial))
            files.sync(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def write(self, name: str, content: bytes | Path, exclusive: bool = False) -> None:
        """Store some bytes or a file, as one whole. An exclusive write fails if the name is taken."""
        self.before_change()
        path, mode = self._path(name), {"mode": "create"} if exclusive else {}
        if isinstance(content, bytes):
            method, size = "pipe_file", len(content)
        else:
            method, size = "put_file", os.path.getsize(content)

        def send(to: str, **options: str) -> None:
            arguments = (to, content) if isinstance(content, bytes) else (str(content), to)
            self._call("written", method, *arguments, size=size, **options)

        if self._store.async_impl:
            send(path, **mode)
            return
        # A file system has real folders, and shows a file while it is being written.
        self._call("written", "makedirs", self._store._parent(path), exist_ok=True)
        if exclusive and isinstance(content, bytes) and self._call("read", "exists", path):
            raise BucketError(f"{self.url} can't be written ({name} exists)")
        partial = str(files.partial_beside(Path(path)))
        send(partial)
        self._call("written", "mv", partial, path)

    def copy(self, name: str, to: str, size: int) -> None:
        self.before_change()
        if not self._store.async_impl:
            self._call("written", "makedirs", self._store._parent(self._path(to)), exist_ok=True)
        self._call("written", "cp_file", self._path(name), self._path(to), size=size)

    def delete(self, name: str) -> None:
        self.before_change()
        try:
            self._call("written", "rm_file", self._path(name))
        except BucketError as error:
            if not isinstance(error.__context__, FileNotFoundError):
                raise
        if not self._store.async_impl and "/" in name:
            with suppress(OSError):  # the folder goes with its last file
                self._store.rmdir(self._store._parent(self._path(name)))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def _call(self, verb: str, method: str | Callable, *arguments: Any, size: int = 0, **options: Any) -> Any:
        if self._store.async_impl and method is not clients.get_file:
            options["timeout"] = _SECONDS_A_CALL + size / _LEAST_BYTES_A_SECOND
        try:
            if callable(method):
                return method(self._store, *arguments, **options)
            return getattr(self._store, method)(*arguments, **options)
        except Exception as error:  # each store's library has errors of its own
            if method is clients.get_file and getattr(error, "errno", None) in files.NO_ROOM:
                raise
            raise BucketError(f"{self.url} can't be {verb} ({_summary(error)})") from None


def _described(info: dict[str, Any]) -> Object:
    return Object(info.get("size") or 0, next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), None))


def _summary(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time"
    text = urls.redacted(hub.summary(error, length=10_000))[:240]
    return f"not found: {text}" if isinstance(error, FileNotFoundError) else text
