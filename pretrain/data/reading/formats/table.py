"""What every table format is read into: numbered records with named columns."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

SAMPLE_RECORDS = 1000
SAMPLE_CHARACTERS = 4 << 20


@dataclass(frozen=True)
class Broken:
    """Stands in for a record that can't be read."""

    why: str


Row = Mapping[str, Any]
Record = tuple[int, Row | Broken]


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    sample: Sequence[Row]
    """The first rows, for telling what the columns hold."""
    records: Callable[[Sequence[str]], Iterator[Record]]
    """Call once, with the columns needed. A row may hold others too, and lacks those it has no value for."""
    unit: str = "line"
    """What a record's number counts."""
    is_empty: bool = False
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By column, what its numbers stand for."""


def table_of(records: Iterator[Record], columns: Sequence[str] | None = None, unit: str = "line") -> Table:
    """A table over records that can be read only once. Its columns default to the keys of the first rows."""
    head: list[Record] = []
    sample: list[Row] = []
    size = 0
    for record in records:
        head.append(record)
        if not isinstance(row := record[1], Broken) and row:
            sample.append(row)
            size += len(str(row))
        if len(sample) == SAMPLE_RECORDS or size > SAMPLE_CHARACTERS or len(head) == 100 * SAMPLE_RECORDS:
            break
    if columns is None:
        columns = list(dict.fromkeys(chain.from_iterable(sample)))
    return Table(columns, sample, lambda _: chain(head, records), unit, is_empty=not sample)


def folded(column: str) -> str:
    """A column's name, whatever its case and spacing."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", " ", unicodedata.normalize("NFKC", column)).strip().casefold()
