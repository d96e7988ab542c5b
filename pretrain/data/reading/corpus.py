"""From what the user typed to the sources that it names."""

import difflib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from loguru import logger

from pretrain.data.reading.data_file import FORMATS, DataFile, stem_and_suffix
from pretrain.data.reading.folders import UNMARKED, Splits, glob_splits, listed
from pretrain.data.reading.formats import compression
from pretrain.data.reading.hub_data import hub_sources
from pretrain.data.reading.options import ReadOptions
from pretrain.data.reading.sample import SampleSource
from pretrain.data.reading.saved_layouts import DEFAULT_CONFIG, local_splits
from pretrain.data.reading.source import FileSource, Source
from pretrain.errors import UsageError

_HUB_NAME = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_DEFAULT_DATASET = "Salesforce/wikitext"
_HUB_PREFIX = "hf://datasets/"
_FILE_SUFFIXES = {*FORMATS, *compression.SUFFIXES, ".zip", ".tar", ".xlsx", ".conll"}


@dataclass(frozen=True)
class Corpus:
    train: Source
    validation: Source | None


def open_corpus(
    name: str, config: str | None, options: ReadOptions, *, streaming: bool = False, flag: str = "--dataset"
) -> Corpus:
    """The training and validation splits of `sample`, a file, a folder, a glob or a hub data set."""
    sources = _sources(name, config, options, streaming, flag)
    train = _first_of(sources, "train", UNMARKED)
    if train is None:
        local = [source for source in sources.values() if isinstance(source, FileSource) and os.path.isdir(name)]
        example = f", as in {flag} {local[0].files[0].path}" if local and local[0].files else ""
        raise UsageError(
            f"{flag} {name} has no training data, only {' and '.join(sorted(sources)) or 'empty splits'}; "
            f"to train on such a split, name its file or subfolder{example}"
        )
    corpus = Corpus(train, sources.get("validation"))
    _log_choice(sources, [corpus.train, corpus.validation])
    return corpus


def open_validation(
    name: str, config: str | None, options: ReadOptions, *, streaming: bool = False, flag: str = "--validation_dataset"
) -> Source:
    """Data given to be evaluated on: its validation split, else what would be trained on, else its test split."""
    sources = _sources(name, config, options, streaming, flag)
    source = _first_of(sources, "validation", "train", UNMARKED, "test")
    if source is None:
        raise UsageError(f"{flag} {name} has no splits; name data that has text")
    _log_choice(sources, [source])
    return source


def _first_of(sources: dict[str, Source], *splits: str) -> Source | None:
    return next((sources[split] for split in splits if split in sources), None)


def _log_choice(sources: dict[str, Source], chosen: list[Source | None]) -> None:
    for source in sources.values():
        if isinstance(source, FileSource) and source.name != str(source.files[0].path if source.files else ""):
            names = listed([file.path for file in source.files])
            logger.info("{}: {} {}", source.name, "reading" if source in chosen else "skipped", names)


def _sources(name: str, config: str | None, options: ReadOptions, streaming: bool, flag: str) -> dict[str, Source]:
    if not name.strip():
        raise UsageError(f"{flag} is empty; give a file, a folder, a glob, a hub name or sample")
    if name == "sample":
        _refuse_config(config, name)
        return {UNMARKED: SampleSource()}
    path = Path(name if os.path.lexists(name) else os.path.expanduser(name))
    if _is_hub_name(name, path):
        near = _near_path(path)
        hint = f"did you mean {near}? " if near else ""
        return hub_sources(name.removeprefix(_HUB_PREFIX), config, options, streaming, flag, hint)
    return {
        split: FileSource(f"{path} ({split})" if split else str(path), [DataFile(at, str(at)) for at in paths], options)
        for split, paths in _local_files(name, path, config, flag).items()
    }


def _is_hub_name(name: str, path: Path) -> bool:
    if os.path.lexists(path):
        return False
    if name.startswith(_HUB_PREFIX) or name == _DEFAULT_DATASET:
        return True
    if not _HUB_NAME.fullmatch(name) or os.path.isdir(path.parts[0]):
        return False
    return path.suffix.lower() not in _FILE_SUFFIXES and stem_and_suffix(path.name)[1] not in FORMATS


def _local_files(name: str, path: Path, config: str | None, flag: str) -> Splits:
    if os.path.isdir(path):
        return local_splits(path, config)
    if os.path.isfile(path):
        _refuse_config(config, name)
        return {UNMARKED: [path]}
    if os.path.exists(path):
        raise UsageError(f"{flag} {name} is a pipe or a device, and data is read more than once; save it to a file")
    if os.path.islink(path):
        raise UsageError(f"{flag} {name} is a link to {os.readlink(path)}, which does not exist; mend the link")
    if "://" in name:
        raise UsageError(f"{flag} {name} is an address; download the file, or give a hub name like owner/name")
    if re.search(r"[*?]|\[.+\]", name):
        _refuse_config(config, name)
        if splits := glob_splits(str(path)):
            return splits
        raise UsageError(f"{flag} {name} matches no data files; check the pattern (** searches subfolders)")
    try:
        path.stat()
    except PermissionError as error:
        raise compression.unreadable(f"{flag} {name}", error) from None
    except (OSError, ValueError):
        pass
    near = _near_path(path)
    remedy = f"did you mean {near}?" if near else "give a file, a folder, a glob, a hub name or sample"
    raise UsageError(f"{flag} {name} does not exist; {remedy}")


def _refuse_config(config: str | None, name: str) -> None:
    if config and config != DEFAULT_CONFIG:
        raise UsageError(f"--dataset_config {config} has no meaning for {name}, which has no configs; leave it out")


def _near_path(path: Path) -> Path | None:
    """An existing path that differs from this one by slips of the hand."""
    found = Path()
    for part in path.parts:
        if not os.path.exists(found / part):
            try:
                entries = {entry.lower(): entry for entry in os.listdir(found)}
            except (OSError, ValueError):
                return None
            if len(path.parts) == 1:
                entries.setdefault("sample", "sample")
            if not (matches := difflib.get_close_matches(part.lower(), entries, 1, 0.7)):
                return None
            part = entries[matches[0]]
        found /= part
    return found
