"""Which files of a folder or a glob are data, and which split each belongs to."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from loguru import logger

from pretrain.data.reading.data_file import FORMATS, stem_and_suffix
from pretrain.data.reading.formats import detection
from pretrain.data.reading.formats.compression import compression_of, unreadable
from pretrain.errors import UsageError

UNMARKED = ""
Splits = dict[str, list[Path]]

_SPLIT_NAME = re.compile(
    r"(?:(?P<train>train)|(?P<validation>validation|valid|val|dev)|(?P<test>test))"
    r"(?:[-_. ]?\d+(?:[-_]of[-_]\d+(?:-[0-9a-f]{8,})?)?)?"
)
_HELD_OUT_WORD = re.compile(r"(?:^|[-_. ])(?:validation|valid|val|dev|test)(?:$|[-_. ])")
_PAPERWORK = re.compile(r"read[-_ ]?me(?:[-_. ].*)?|licen[cs]e|copying|changelog|(?:md5|sha\d+)sums?")
_METADATA = frozenset({"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "_success", "_metadata"})
_HIDDEN = (".", "~$", "__MACOSX", "__pycache__")
_LISTED_FILES = 8


def split_named(name: str) -> str:
    match = _SPLIT_NAME.fullmatch(name.lower())
    return str(match.lastgroup) if match else UNMARKED


def folder_splits(folder: Path) -> Splits:
    data, skipped, unknown = [], [], []
    for path in _walk(folder, frozenset()):
        if _is_clutter(path):
            skipped.append(path)
        elif _is_data(path):
            data.append(path)
        else:
            unknown.append(path)
    _log_left_out(folder, skipped)
    if not data:
        found = f", only {listed(unknown + skipped, folder)}" if unknown or skipped else ""
        raise UsageError(
            f"{folder} holds no data files{found}; a folder's files are read if they end in "
            f"{', '.join(FORMATS)}, and any other if it is named directly or by a glob"
        )
    if unknown:
        logger.warning(
            "{}: skipped {}, not of a known format; a glob reads files of any name", folder, listed(unknown, folder)
        )
    return _by_split(data, folder)


def glob_splits(pattern: str) -> Splits:
    """A glob's matches are read whatever their extension. Matches that are all of one split are simply the data."""
    root, rest = _fixed_part(pattern)
    found: set[Path] = set()
    for match in glob.glob(rest, root_dir=root, recursive=True):
        path = root / match
        found.update(_walk(path, frozenset()) if path.is_dir() else [path])
    paths = in_order(found)
    skipped = {path for path in paths if _is_clutter(path)}
    _log_left_out(root, in_order(skipped))
    splits = _by_split([path for path in paths if path not in skipped], root)
    return {UNMARKED: next(iter(splits.values()))} if len(splits) == 1 else splits


def _fixed_part(pattern: str) -> tuple[Path, str]:
    """The folder where a glob starts, and the rest. A folder that exists is taken literally, brackets and all."""
    parts = Path(pattern).parts
    depth = len(list(takewhile(lambda count: os.path.isdir(Path(*parts[:count])), range(1, len(parts)))))
    return Path(*parts[:depth]), os.path.join(*parts[depth:])


def in_order(paths: Iterable[Path]) -> list[Path]:
    """The same order in every locale and on every file system."""
    return sorted(paths, key=lambda path: [os.fsencode(part) for part in path.parts])


def listed(paths: Sequence[Path], root: Path | None = None) -> str:
    names = [str(path.relative_to(root)) if root else path.name for path in paths[:_LISTED_FILES]]
    more = f" and {len(paths) - _LISTED_FILES:,} more" if len(paths) > _LISTED_FILES else ""
    return ", ".join(names) + more


def _log_left_out(root: Path, paths: Sequence[Path]) -> None:
    if paths:
        logger.info("{}: skipped {} (hidden, or not data)", root, listed(paths, root))


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Every file, and hidden folders unopened. Links are followed, but not in circles."""
    try:
        real = folder.resolve()
        if real in ancestors:
            return
        for path in in_order(folder.iterdir()):
            if path.is_dir() and not path.name.startswith(_HIDDEN):
                yield from _walk(path, ancestors | {real})
            else:
                yield path
    except OSError as error:
        raise unreadable(error.filename or folder, error) from None


def _is_clutter(path: Path) -> bool:
    name = path.name.lower()
    return (
        path.name.startswith(_HIDDEN)
        or name in _METADATA
        or bool(_PAPERWORK.fullmatch(stem_and_suffix(name)[0]))
        or (name == "state.json" and path.with_name("dataset_info.json").exists())
        or (path.exists() and not path.is_file())
    )


def _is_data(path: Path) -> bool:
    if suffix := stem_and_suffix(path.name)[1]:
        return suffix in FORMATS
    try:
        with path.open("rb") as file:
            head = file.read(4096)
    except OSError as error:
        raise unreadable(path, error) from None
    return bool(compression_of(head) or detection.marked_encoding(head) or not detection.why_not_text(head))


def _by_split(paths: Iterable[Path], root: Path) -> Splits:
    """The outermost name decides, so train/test.txt is training data."""
    splits = defaultdict(list)
    for path in paths:
        names = [*path.relative_to(root).parts[:-1], stem_and_suffix(path.name)[0]]
        splits[next(filter(None, map(split_named, names)), UNMARKED)].append(path)
    unmarked = splits.get(UNMARKED, [])
    if unmarked and "train" in splits:
        raise UsageError(
            f"{root} has a train split ({listed(splits['train'], root)}) beside data files of no split "
            f"({listed(unmarked, root)}); move those into a train folder or elsewhere, or name the files to read"
        )
    suspects = [path for path in unmarked if _HELD_OUT_WORD.search(stem_and_suffix(path.name)[0])]
    if suspects and len(suspects) < len(unmarked):
        logger.warning(
            "{}: reading {} with the rest; a file is held out only if its whole name is a split's, like test.txt",
            root,
            listed(suspects, root),
        )
    return dict(splits)
