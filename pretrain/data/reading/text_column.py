"""Choosing a table's text column, and reading it."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from pretrain.data.reading.formats.detection import is_utf8
from pretrain.data.reading.formats.table import Broken, Row, Table, folded
from pretrain.data.reading.options import Reading
from pretrain.errors import UsageError

_USUAL_NAMES = frozenset({"content", "contents", "body", "document", "sentence", "paragraph", "article", "raw content"})
_MIN_WORDS_OF_PROSE = 2.5
_UNSPACED_SCRIPTS = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]")
_LISTED_COLUMNS = 30


def column_texts(table: Table, reading: Reading) -> Iterator[tuple[int, str | Broken]]:
    """Each record's number and text. A record with no text gives the empty string."""
    column = text_column(table, reading) if table.columns else "text"
    for number, row in table.records([column]):
        if isinstance(row, Broken):
            yield number, row
        else:
            value = row.get(column)
            yield number, value if type(value) is str else _as_text(row, column)


def find_column(table: Table, name: str, place: str) -> str | None:
    """The column of this name, or else the one that differs from it only in case and spacing."""
    matches = [column for column in table.columns if column == name]
    matches = matches or [column for column in table.columns if folded(column) == folded(name)]
    # JSON records may each spell the name their own way; two spellings in one record are two columns.
    share_a_row = any(sum(column in row for column in matches) > 1 for row in table.sample)
    if share_a_row:
        raise UsageError(
            f"{place} has {len(matches)} columns named {listed_columns(matches)}; rename one, "
            "or give --text_column with the exact spelling if they differ"
        )
    return matches[0] if matches else None


def text_column(table: Table, reading: Reading) -> str:
    asked = reading.options.text_column
    if (column := find_column(table, asked or "text", reading.name)) is not None:
        return column
    if asked:
        names = listed_columns(table.columns)
        raise UsageError(f"{reading.name} has no column {asked!r}; give --text_column one of its columns: {names}")
    words = {column: _mean_words(table, column) for column in table.columns}
    if table.is_empty:
        return table.columns[0]
    worded = [column for column, count in words.items() if count]
    likely = [column for column in worded if words[column] >= _MIN_WORDS_OF_PROSE or folded(column) in _USUAL_NAMES]
    candidates = likely or worded
    if len(candidates) != 1:
        cause = f"the text could be in any of {listed_columns(candidates)}" if candidates else "no column holds text"
        others = f" (its columns are {listed_columns(table.columns)})" if len(candidates) < len(table.columns) else ""
        raise UsageError(f"{reading.name}: {cause}; choose one with --text_column{others}")
    if len(table.columns) > 1:
        reading.notices.say("column", f"Reading the text from column {candidates[0]!r}", "INFO")
    return find_column(table, candidates[0], reading.name) or candidates[0]


def _mean_words(table: Table, column: str) -> float:
    cells = (row.get(column) for row in table.sample)
    texts = (cell.decode(errors="ignore") if isinstance(cell, bytes) and is_utf8(cell) else cell for cell in cells)
    values = [text[:400] for text in texts if isinstance(text, str) and text.strip()]
    spaced = sum(any(map(str.isalpha, word)) for value in values for word in value.split())
    unspaced = sum(len(_UNSPACED_SCRIPTS.findall(value)) for value in values)
    return (spaced + unspaced / 3) / max(1, len(values))


def cell_of(row: Row, column: str) -> Any:
    if column in row:
        return row[column]
    return next((row[key] for key in row if folded(key) == folded(column)), None)


def _as_text(row: Row, column: str) -> str | Broken:
    value = cell_of(row, column)
    if value is None or value != value:  # NaN is how pandas leaves a cell empty
        return ""
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    if isinstance(value, bool | list | dict):
        kind = "an object" if isinstance(value, dict) else "a list" if isinstance(value, list) else str(value).lower()
        return Broken(f"{column!r} is {kind}, not text (--text_column names another column)")
    return str(value)


def listed_columns(columns: Sequence[str]) -> str:
    more = f" and {len(columns) - _LISTED_COLUMNS} more" if len(columns) > _LISTED_COLUMNS else ""
    return ", ".join(repr(column[:60]) for column in columns[:_LISTED_COLUMNS]) + more
