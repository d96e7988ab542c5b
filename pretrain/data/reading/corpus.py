"""A data set's name is resolved to its sources: `sample`, a file, a folder, a glob or a hub data set."""

import difflib
import os
import re
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from loguru import logger

from pretrain import hub
from pretrain.config.urls import is_url
from pretrain.data.reading.data_file import FORMATS, stem_and_suffix, text_table
from pretrain.data.reading.fingerprints import digest_of
from pretrain.data.reading.folders import UNMARKED, Splits, glob_splits, listed
from pretrain.data.reading.formats import compression
from pretrain.data.reading.options import ReadContext, ReadOptions
from pretrain.data.reading.saved_layouts import DEFAULT_CONFIG, local_splits
from pretrain.data.reading.source import FileSource, Shard, Source
from pretrain.errors import UsageError
from pretrain.storage import downloads

_DEFAULT_DATASET = "Salesforce/wikitext"
_HUB_PREFIX = "hf://datasets/"
_FILE_SUFFIXES = {*FORMATS, *compression.SUFFIXES, ".zip", ".tar", ".xlsx", ".conll", ".wet"}


@dataclass(frozen=True)
class Corpus:
    train: Source
    validation: Source | None


def open_corpus(
    name: str, config: str | None, options: ReadOptions, *, streaming: bool = False, flag: str = "--dataset"
) -> Corpus:
    """Open a data set's training and validation splits."""
    sources = _sources(name, config, options, streaming, flag)
    train = sources.get("train") or sources.get(UNMARKED)
    if train is None:
        paths = [path for source in sources.values() if isinstance(source, FileSource) for path in source.paths]
        example = f", as in {flag} {paths[0]}" if paths and os.path.isdir(name) else ""
        raise UsageError(
            f"{flag} {name} has no training data, only {' and '.join(sorted(sources)) or 'empty splits'}; "
            f"to train on such a split, name its file or subfolder{example}"
        )
    _log_choice(sources, train, sources.get("validation"))
    return Corpus(train, sources.get("validation"))


def open_validation(
    name: str, config: str | None, options: ReadOptions, *, streaming: bool = False, flag: str = "--validation_dataset"
) -> Source:
    """Open data to evaluate on: its validation split, else what would be trained on, else its test split."""
    sources = _sources(name, config, options, streaming, flag)
    for split in ("validation", "train", UNMARKED, "test"):
        if split in sources:
            _log_choice(sources, sources[split])
            return sources[split]
    raise UsageError(f"{flag} {name} has no splits; name data that has text")


def open_test_splits(name: str, config: str | None, options: ReadOptions, flag: str) -> list[Source]:
    """Open a data set's validation and test splits, or all of it if it has neither."""
    sources = _sources(name, config, options, False, flag)
    return [sources[split] for split in ("validation", "test") if split in sources] or list(sources.values())


def _log_choice(sources: dict[str, Source], *chosen: Source | None) -> None:
    for source in sources.values():
        if isinstance(source, FileSource) and source.paths != [Path(source.name)]:
            logger.info("{}: {} {}", source.name, "reading" if source in chosen else "skipped", listed(source.paths))


def _sources(name: str, config: str | None, options: ReadOptions, streaming: bool, flag: str) -> dict[str, Source]:
    if not name.strip():
        raise UsageError(f"{flag} is empty; give a file, a folder, a glob, a hub name or sample")
    if is_url(name) and not name.startswith(_HUB_PREFIX):
        return _downloaded_sources(name, config, options, flag)
    path = Path(name if os.path.lexists(name) else os.path.expanduser(name))
    if name != "sample" and _is_hub_name(name, path):
        from pretrain.data.reading.hub_data import hub_sources  # `datasets` takes seconds to import

        return hub_sources(name.removeprefix(_HUB_PREFIX), config, options, streaming, flag, _suggestion(path))
    is_folder = name != "sample" and os.path.isdir(path)
    if config and config != DEFAULT_CONFIG and not is_folder:
        raise UsageError(f"--dataset_config {config} has no meaning for {name}, which is not a folder; leave it out")
    if name == "sample":
        return {UNMARKED: _sample()}
    splits = (
        local_splits(path, config, options.version) if is_folder else _file_splits(name, path, flag, options.version)
    )
    return {split: FileSource(f"{path} ({split})" if split else str(path), options, splits[split]) for split in splits}


def _downloaded_sources(name: str, config: str | None, options: ReadOptions, flag: str) -> dict[str, Source]:
    url, copy, pattern = downloads.data_at(name, flag)
    name, is_folder, version = f"{url}/{pattern}".rstrip("/"), copy.is_dir() and not pattern, options.version
    if config and config != DEFAULT_CONFIG and not is_folder:
        raise UsageError(f"--dataset_config {config} has no meaning for {name}, which is not a folder; leave it out")
    splits = local_splits(copy, config, version) if is_folder else _file_splits(name, copy / pattern, flag, version)
    return {
        split: FileSource(
            f"{name} ({split})" if split else name,
            options,
            paths,
            [url + str(x).removeprefix(str(copy)) for x in paths],
        )
        for split, paths in splits.items()
    }


def _sample() -> Source:
    """Return the language reference that comes with Python, a paragraph a document."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise UsageError("sample is pydoc_data.topics, which this Python lacks; use --dataset PATH") from None
    texts = [topics[name] + "\n\n" for name in sorted(topics)]
    size = len("".join(texts).encode())

    def open_shard(context: ReadContext) -> nullcontext:
        context.advance(size)
        return nullcontext(text_table(iter(texts), context))

    shards = [Shard("sample", open_shard, size)]
    return Source("sample", ReadOptions(documents="paragraph"), shards, size, digest_of(texts))


def _is_hub_name(name: str, path: Path) -> bool:
    if os.path.lexists(path):
        return False
    if name.startswith(_HUB_PREFIX) or name == _DEFAULT_DATASET:
        return True
    is_file_name = path.suffix.lower() in _FILE_SUFFIXES or stem_and_suffix(path.name)[1] in FORMATS
    return bool(hub.NAME.fullmatch(name)) and not os.path.isdir(path.parts[0]) and not is_file_name


def _file_splits(name: str, path: Path, flag: str, version: int) -> Splits:
    if os.path.isfile(path):
        return {UNMARKED: [path]}
    if os.path.exists(path):
        raise UsageError(f"{flag} {name} is a pipe or a device, and data is read more than once; save it to a file")
    if os.path.islink(path):
        raise UsageError(f"{flag} {name} is a link to {os.readlink(path)}, which does not exist; mend the link")
    if "://" in name and not is_url(name):
        raise UsageError(f"{flag} {name} is not a plain URL; write it like s3://bucket/corpus, or download the file")
    if re.search(r"[*?]|\[.+\]", name):
        if splits := glob_splits(str(path), version):
            return splits
        raise UsageError(f"{flag} {name} matches no data files; check the pattern (** searches subfolders)")
    with compression.refuse_unreadable(f"{flag} {name}"), suppress(FileNotFoundError, NotADirectoryError, ValueError):
        path.stat()
    remedy = _suggestion(path) or "give a file, a folder, a glob, a hub name or sample"
    raise UsageError(f"{flag} {name} does not exist; {remedy}")


def _suggestion(path: Path) -> str:
    """Suggest an existing path that differs from this one by typos, if there is one."""
    found = Path()
    for part in path.parts:
        if not os.path.exists(found / part):
            entries = {"sample": "sample"} if len(path.parts) == 1 else {}
            with suppress(OSError, ValueError):
                entries |= {entry.lower(): entry for entry in os.listdir(found)}
            if not (matches := difflib.get_close_matches(part.lower(), entries, 1, 0.7)):
                return ""
            part = entries[matches[0]]
        found /= part
    return f"did you mean {found}?"
