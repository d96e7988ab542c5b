"""Every format is read into a table: numbered records with named columns, whose values are cleaned as text."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from pretrain.data.reading.formats.lines import BOM

SAMPLE_RECORDS = 1000
SAMPLE_CHARACTERS = 4 << 20
_PADDING = BOM + "".join(filter(str.isspace, map(chr, range(0x3001))))
_HOLE = "\0" * 16  # what a crash or an unfinished download leaves in a file


class BadRecord(Exception):
    """This is raised for a record that can't be read. A parser yields it instead, so that it can go on."""


Fields = Mapping[str, Any]
Record = tuple[int, Fields | BadRecord]


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    sample: Sequence[Fields]  # the first records, which show what the columns hold
    records: Callable[[Sequence[str]], Iterator[Record]]  # called once, with the columns that are needed
    unit: str = "line"  # what a record's number counts
    is_empty: bool = False
    is_plain_text: bool = False
    is_positional: bool = False  # the records are arrays, and nothing names their items
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the names of each ClassLabel column


def table_of(records: Iterator[Record], columns: Sequence[str] = (), **details: Any) -> Table:
    """Make a table of records that can be read only once. Its columns default to the keys of the first records."""
    head, sample, size = [], [], 0
    for number, fields in records:
        head.append((number, fields))
        if fields and not isinstance(fields, BadRecord):
            sample.append(fields)
            size += len(str(fields))
        if len(sample) == SAMPLE_RECORDS or size > SAMPLE_CHARACTERS or len(head) == 100 * SAMPLE_RECORDS:
            break
    columns = columns or list(dict.fromkeys(chain.from_iterable(sample)))
    return Table(columns, sample, lambda _: chain(head, records), is_empty=not sample, **details)


def column_names(names: Sequence[str], count: int = 0) -> list[str]:
    """Name `count` columns or more. One that has no name is called by its position."""
    return [name or f"column {number}" for number, name in enumerate([*names, *[""] * (count - len(names))], 1)]


def folded(column: str) -> str:
    """Normalise a column's name, so that names match in any case and spacing."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", " ", unicodedata.normalize("NFKC", column)).strip().casefold()


def value_of(fields: Fields | BadRecord, column: str) -> Any:
    if isinstance(fields, BadRecord):
        raise fields
    if column in fields:
        return fields[column]
    return next((fields[key] for key in fields if folded(key) == folded(column)), None)


def as_document(value: Any, column: str, encoding: str | None) -> str:
    if isinstance(value, bool | list | dict):
        kind = "an object" if isinstance(value, dict) else "a list" if isinstance(value, list) else str(value).lower()
        raise BadRecord(f"{column!r} is {kind}, not text (--text_column names another column)")
    return _as_text(value, column, encoding)


def is_nested(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(isinstance(x, list | dict) for x in value))


def as_cell(value: Any, column: str, encoding: str | None) -> str | list[str]:
    if isinstance(value, list):
        return [_as_text(item, column, encoding) for item in value]
    return _as_text(value, column, encoding)


def _as_text(value: Any, column: str, encoding: str | None) -> str:
    """Return a value as text, trimmed and in Unicode NFC. `encoding` is the one that the user named."""
    if isinstance(value, list | dict):
        raise BadRecord(f"{column!r} holds an object or nested lists, not text")
    if value is None or value != value:  # NaN is how pandas leaves a cell empty
        return ""
    text = value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else str(value)
    if _HOLE in text:
        raise BadRecord("it holds zero bytes, not text")
    if text.isascii():
        return text.lower() if isinstance(value, bool) else text.strip()
    try:
        text.encode()
    except UnicodeEncodeError:  # lone surrogates, from undecodable bytes or from half of a JSON escape
        expected = f"--encoding {encoding}" if encoding else "the encoding of the rest (--encoding names another)"
        raise BadRecord(f"it has bytes or escapes that are not valid in {expected}") from None
    return unicodedata.normalize("NFC", text.strip(_PADDING))
