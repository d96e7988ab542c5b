"""Hashes of files, remembered so that a restart doesn't read the corpus again."""

import hashlib
import json
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pretrain import files
from pretrain.data.reading.formats.compression import unreadable

_EDGE_BYTES = 1 << 20
# A file written this recently could change again without its time changing.
_CLOCK_RESOLUTION_NS = 2_000_000_000


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def edge_hash(path: Path) -> str:
    """A hash of the size and of the first and last megabyte."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            digest = hashlib.sha256(b"%d:" % size + file.read(_EDGE_BYTES))
            file.seek(max(_EDGE_BYTES, size - _EDGE_BYTES))
            digest.update(file.read(_EDGE_BYTES))
    except OSError as error:
        raise unreadable(path, error) from None
    return digest.hexdigest()


def content_hashes(paths: Sequence[Path], cache_dir: Path) -> list[str]:
    """Each file's SHA-256. There is one memo per folder; processes that race on it lose at worst an entry."""
    by_folder = defaultdict(list)
    for path in paths:
        by_folder[path.absolute().parent].append(path)
    hashes = {}
    for folder, members in by_folder.items():
        memo_path = cache_dir / "file-hashes" / f"{digest_of(str(folder))[:32]}.json"
        stored = _read_memo(memo_path)
        memo = dict(stored)
        try:
            for path in members:
                hashes[path] = _content_hash(path, memo)
        finally:
            if memo != stored:
                with suppress(OSError):  # a cache that is read-only or full only costs time
                    memo_path.parent.mkdir(parents=True, exist_ok=True)
                    files.write_json(memo_path, memo)
    return [hashes[path] for path in paths]


def _read_memo(path: Path) -> dict[str, Any]:
    try:
        memo = files.read_json(path)
    except (OSError, ValueError):
        return {}
    return memo if isinstance(memo, dict) else {}


def _content_hash(path: Path, memo: dict[str, Any]) -> str:
    try:
        stamp = _stamp(path)
        match memo.get(path.name):
            case {"stamp": known, "sha256": str(digest)} if known == stamp:
                return digest
        is_settled = abs(time.time_ns() - stamp["modified"]) > _CLOCK_RESOLUTION_NS
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if is_settled and _stamp(path) == stamp:
            memo[path.name] = {"stamp": stamp, "sha256": digest}
    except OSError as error:
        raise unreadable(path, error) from None
    return digest


def _stamp(path: Path) -> dict[str, int]:
    status = path.stat()
    # The change time catches an edit whose modification time was put back, as `cp -p` and rsync do.
    return {"size": status.st_size, "modified": status.st_mtime_ns, "changed": status.st_ctime_ns}
