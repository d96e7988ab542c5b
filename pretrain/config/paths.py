"""Local paths in flags are made absolute, so that a run resumes from any directory."""

import glob
import os
import pkgutil
import re
from pathlib import Path
from typing import Any

from pretrain.config.urls import is_url, redacted, without_credentials
from pretrain.errors import UsageError

_ALWAYS_PATHS = ("checkpoint_dir", "load_checkpoint_dir", "fork_from", "config", "cache_dir")
_PATHS_OR_NAMES = ("tokenizer", "init_from", "teacher", "reranker", "ds_config", "eval_suite")
_SOURCE_LISTS = ("dataset", "validation_dataset", "corpus")
# These may be URLs too.
_RUNS_AND_MODELS = ("checkpoint_dir", "load_checkpoint_dir", "fork_from", "init_from", "teacher", "reranker")
_OUTPUTS = ("output", "plot")
# One slash will do, as pathlib drops the second.
_URL = re.compile(r"\s*[a-z][a-z0-9+.:-]+:/", re.IGNORECASE)


def modules_in(package: str) -> list[str]:
    """List the modules in a folder of this package, without importing any."""
    return sorted(module.name for module in pkgutil.iter_modules([str(Path(__file__).parents[1] / package)]))


def python_path() -> str:
    """Return a PYTHONPATH by which another process finds this package, even in a checkout."""
    return os.pathsep.join(filter(None, [str(Path(__file__).absolute().parents[2]), os.environ.get("PYTHONPATH")]))


def refuse_url(path: str, what: str) -> None:
    """Refuse a URL, which would otherwise be taken for a local folder called `s3:` or the like."""
    if _URL.match(path):
        shown = redacted(re.sub(":/+", "://", path, count=1))
        raise UsageError(
            f"{what} {shown} is a URL, which can't be used here; give a local path. Runs, models and data may be "
            "URLs, as plain text such as s3://bucket/runs"
        )


def absolute(path: str) -> str:
    return os.path.abspath(path if os.path.exists(path) else os.path.expanduser(path))


def absolute_if_local(name: str) -> str:
    return absolute(name) if os.path.exists(absolute(name)) else name


def _absolute_source(name: str) -> str | None:
    if os.path.exists(absolute(name)):
        return absolute(name)
    pattern = os.path.normpath(os.path.join(glob.escape(os.getcwd()), os.path.expanduser(name)))
    return pattern if glob.has_magic(name) and next(glob.iglob(pattern, recursive=True), None) else None


def split_sources(value: str) -> list[str]:
    """Split at commas, except those inside a URL's query or the name of something that exists."""
    parts = without_credentials(value).split(",")
    sources = []
    while parts:
        candidates = ((count, ",".join(parts[:count]).strip()) for count in range(len(parts), 0, -1))
        located = ((count, _absolute_source(name)) for count, name in candidates if name)
        count, source = next(((count, path) for count, path in located if path), (1, parts[0].strip()))
        if source:
            sources.append(source)
        del parts[:count]
    if not sources:
        raise UsageError(f"{value!r} names no data; give a file, a folder, a hub name or `sample`")
    return sources


def with_absolute_paths(values: dict[str, Any]) -> dict[str, Any]:
    located = dict(values)
    for name, value in values.items():
        if value is None:
            continue
        # In a run's hparams.json, the tokenizer repeats --init_from.
        may_be_url = name in _RUNS_AND_MODELS or (name == "tokenizer" and value == values.get("init_from"))
        if may_be_url and is_url(value):
            located[name] = without_credentials(value).rstrip("/")
            continue
        if name in (*_ALWAYS_PATHS, *_PATHS_OR_NAMES, *_OUTPUTS):
            refuse_url(value, f"--{name}")
        if name in _ALWAYS_PATHS:
            located[name] = absolute(value)
        elif name in _PATHS_OR_NAMES:
            located[name] = absolute_if_local(value)
        elif name in _SOURCE_LISTS:
            located[name] = ",".join(split_sources(value))
    return located


def cache_folder(cache_dir: str | None) -> Path:
    name = cache_dir or os.environ.get("PRETRAIN_CACHE") or "~/.cache/pretrain"
    refuse_url(str(name), "--cache_dir" if cache_dir else "$PRETRAIN_CACHE")
    folder = Path(absolute(name))
    require_writable(folder, "--cache_dir")
    return folder


def require_writable(folder: Path, flag: str) -> None:
    """Refuse a folder that can't be made or written to, without making it."""
    refuse_url(str(folder), flag)
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise UsageError(f"{flag} {folder} can't be a folder, since {existing} is a file; choose another path")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise UsageError(f"{flag} {folder} can't be written: no write access to {existing}; choose another path")
