"""A document is contaminated if it shares 13 words in a row with test data, as for GPT-3 (Brown et al., 2020).

A shorter test text counts whole: anywhere in a document from 6 words on, and below that only as the whole document.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from pretrain import files
from pretrain.data.cleaning.words import bare_words, ngrams
from pretrain.data.labelled.columns import ColumnRequest
from pretrain.data.labelled.sentences import SentenceReader
from pretrain.data.reading import Source
from pretrain.data.reading.data_file import CONLL_SUFFIXES, stem_and_suffix
from pretrain.data.reading.source import FileSource
from pretrain.errors import UsageError

_LONGEST, _SHORTEST = 13, 6
_SAMPLED_SENTENCES = 20


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode())


def index_of(sources: Iterable[Source]) -> dict[str, np.ndarray]:
    """Hash the runs of words to look for, and their beginnings, by which most places are passed over quickly."""
    runs, beginnings = set[int](), set[int]()
    for words in (bare_words(text) for source in sources for text in _texts_of(source)):
        starts = range(max(1, len(words) - _LONGEST + 1)) if words else ()
        runs.update(_hash(" ".join(words[start : start + _LONGEST])) for start in starts)
        beginnings.update(_hash(" ".join(words[start : start + _SHORTEST])) for start in starts)
    return {name: np.array(sorted(x), np.uint64) for name, x in {"runs": runs, "beginnings": beginnings}.items()}


def save_index(index: dict[str, np.ndarray], folder: Path) -> None:
    with files.replacing_file(folder / "test_data.npz") as file:
        np.savez(file, runs=index["runs"], beginnings=index["beginnings"])


def shared_words(text: str, folder: Path) -> str | None:
    """Return the first run of words that the text shares with the index in `folder`."""
    runs, beginnings = _loaded(folder)
    words = bare_words(text)
    if len(words) < _SHORTEST:
        return whole if _hash(whole := " ".join(words)) in runs else None
    for start, beginning in enumerate(ngrams(words, _SHORTEST)):
        if _hash(beginning) in beginnings:
            candidates = (" ".join(words[start : start + size]) for size in range(_LONGEST, _SHORTEST - 1, -1))
            if found := next((x for x in candidates if _hash(x) in runs), None):
                return found
    return None


@cache
def _loaded(folder: Path) -> tuple[set[int], set[int]]:
    with np.load(folder / "test_data.npz") as index:
        return set(index["runs"].tolist()), set(index["beginnings"].tolist())


def _texts_of(source: Source) -> Iterator[str]:
    """Yield every text of every column, whatever the task."""
    paths = source.paths if isinstance(source, FileSource) else []
    is_conll = any(stem_and_suffix(path.name)[1] in CONLL_SUFFIXES for path in paths)
    if is_conll or _has_a_word_on_each_line(source):
        yield from (" ".join(item.texts) for item in SentenceReader(ColumnRequest(False)).items([source]))
        return
    for row in source.rows(lambda columns: list(columns.names), any_may_nest=True, by_line=True):
        yield from _texts_in([*row.originals, *(x for x in row.fields.values() if x not in row.originals)])


def _has_a_word_on_each_line(source: Source) -> bool:
    """Tell whether the source is CoNLL under another name, or a table with a word on each row."""
    reader = SentenceReader(ColumnRequest(True))
    try:
        return any(len(item.label_places) > 1 for item in islice(reader.items([source]), _SAMPLED_SENTENCES))
    except UsageError:
        return False


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list) and value and all(isinstance(x, str) and " " not in x.strip() for x in value):
        yield " ".join(value)  # a sentence's tokens
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
