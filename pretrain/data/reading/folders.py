"""The data files of a folder or a glob are found, and assigned to splits by their names."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from loguru import logger

from pretrain.data.reading.cleaned import without_removed
from pretrain.data.reading.data_file import CONLL_SUFFIXES, FORMATS, stem_and_suffix
from pretrain.data.reading.formats.compression import MAGIC, refuse_unreadable
from pretrain.data.reading.formats.decoding import likely_encodings
from pretrain.data.reading.formats.signatures import why_not_text
from pretrain.errors import UsageError

UNMARKED = ""
Splits = dict[str, list[Path]]

_SPLIT_NAME = re.compile(
    r"(?:(?P<train>train)|(?P<validation>validation|valid|val|dev)|(?P<test>test))"
    r"(?:[-_. ]?\d+(?:[-_]of[-_]\d+(?:-[0-9a-f]{8,})?)?)?"
)
# These are the keywords and separators of `datasets`, which takes seconds to import.
_KEYWORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "dev", "val"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_BETWEEN_WORDS = re.compile("[-._ 0-9/]+")
_PAPERWORK = re.compile(r"read[-_ ]?me(?:[-_. ].*)?|licen[cs]e|copying|changelog|(?:md5|sha\d+)sums?")
_METADATA = frozenset({"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "_success", "_metadata"})
_HIDDEN = (".", "~$", "__MACOSX", "__pycache__")
_LISTED_FILES = 8


def split_named(name: str) -> str:
    match = _SPLIT_NAME.fullmatch(name.lower())
    return str(match.lastgroup) if match else UNMARKED


def folder_splits(folder: Path, version: int) -> Splits:
    paths = list(_walk(folder))
    is_data = {path: _is_data(path, version) for path in _without_clutter(paths, folder)}
    if not any(is_data.values()):  # beside a corpus, annotated files stay out of it
        is_data = {path: stem_and_suffix(path.name)[1] in (*CONLL_SUFFIXES, ".story") for path in is_data}
    if not any(is_data.values()):
        found = f", only {listed(paths, folder)}" if paths else ""
        raise UsageError(
            f"{folder} holds no data files{found}; a folder's files are read if they end in "
            f"{', '.join(FORMATS)}, .wet, and any other if it is named directly or by a glob"
        )
    if unknown := listed([path for path in is_data if not is_data[path]], folder):
        logger.warning("{}: skipped {}, not of a known format; a glob reads files of any name", folder, unknown)
    return _by_split([path for path in is_data if is_data[path]], folder, version)


def glob_splits(pattern: str, version: int) -> Splits:
    """Split a glob's matches, whatever their extension. Matches that are all of one split are simply the data."""
    # The longest leading folder that exists is taken literally, brackets and all.
    root = next(filter(os.path.isdir, Path(pattern).parents))
    matches = [root / match for match in glob.glob(str(Path(pattern).relative_to(root)), root_dir=root, recursive=True)]
    paths = in_order({path for match in matches for path in (_walk(match) if match.is_dir() else [match])})
    splits = _by_split(_without_clutter(paths, root), root, version)
    return {UNMARKED: next(iter(splits.values()))} if len(splits) == 1 else splits


def in_order(paths: Iterable[Path]) -> list[Path]:
    """Sort paths the same way in every locale and on every file system."""
    return sorted(paths, key=lambda path: [os.fsencode(part) for part in path.parts])


def listed(paths: Sequence[Path], root: Path | None = None) -> str:
    names = [str(path.relative_to(root)) if root else path.name for path in paths[:_LISTED_FILES]]
    more = f" and {len(paths) - _LISTED_FILES:,} more" if len(paths) > _LISTED_FILES else ""
    return ", ".join(names) + more


def _walk(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield every file, and hidden folders unopened. Links are followed, but not in circles."""
    with refuse_unreadable(folder):
        real = folder.resolve()
        for path in in_order(folder.iterdir()) if real not in ancestors else ():
            is_open = path.is_dir() and not path.name.startswith(_HIDDEN)
            yield from _walk(path, (*ancestors, real)) if is_open else [path]


def _without_clutter(paths: list[Path], root: Path) -> list[Path]:
    paths = without_removed(paths, root)
    if clutter := set(filter(_is_clutter, paths)):
        logger.info("{}: skipped {} (hidden, or not data)", root, listed(in_order(clutter), root))
    return [path for path in paths if path not in clutter]


def _is_clutter(path: Path) -> bool:
    name = path.name.lower()
    return (
        path.name.startswith(_HIDDEN)
        or name in _METADATA
        or bool(_PAPERWORK.fullmatch(stem_and_suffix(name)[0]))
        or (name == "state.json" and path.with_name("dataset_info.json").exists())
        or (path.exists() and not path.is_file())
    )


def _is_data(path: Path, version: int) -> bool:
    if suffix := stem_and_suffix(path.name)[1]:
        return suffix in FORMATS or (suffix == ".wet" and version > 1)
    with refuse_unreadable(path), path.open("rb") as file:
        head = file.read(4096)
    return bool(
        MAGIC.match(head)
        or (not why_not_text(head) and (likely_encodings(head) or (head.isascii() and b"\0" not in head)))
    )


def _by_split(paths: Sequence[Path], root: Path, version: int) -> Splits:
    """Group files by split. The outermost name that is wholly a split's decides, so train/test.txt is training data.

    Failing that, a keyword within a name does, as in c4-validation.00000-of-00008.json.
    """
    names = {path: [*path.relative_to(root).parts[:-1], stem_and_suffix(path.name)[0]] for path in paths}
    whole = {path: next(filter(None, map(split_named, names[path])), UNMARKED) for path in paths}
    hinted = {path: _splits_within(names[path]) if version > 1 else set() for path in paths}
    in_all = set.intersection(*hinted.values()) if paths else set()  # as "test" is in test-run.train.txt and so on
    splits = defaultdict(list)
    for path in paths:
        hints = hinted[path] - in_all or hinted[path]
        splits[whole[path] or next((x for x in ("test", "validation", "train") if x in hints), UNMARKED)].append(path)
    if UNMARKED in splits and "train" in splits:
        if "train" in whole.values() or len(splits["train"]) >= len(splits[UNMARKED]):
            raise UsageError(
                f"{root} has a train split ({listed(splits['train'], root)}) beside data files of no split "
                f"({listed(splits[UNMARKED], root)}); move those into a train folder or elsewhere, or name the files "
                "to read"
            )
        splits[UNMARKED] = in_order(splits[UNMARKED] + splits.pop("train"))  # a title such as night-train.txt
    return dict(splits)


def _splits_within(names: list[str]) -> set[str]:
    return {_KEYWORDS[word] for word in _BETWEEN_WORDS.split("/".join(names).lower()) if word in _KEYWORDS}
