"""Whole rows, for data with labels and for output that must line up with its input."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pretrain.data.reading.cleaning import cleaned
from pretrain.data.reading.data_file import Content
from pretrain.data.reading.formats.lines import plain_documents
from pretrain.data.reading.formats.table import Broken, Table, table_of
from pretrain.data.reading.options import Reading
from pretrain.data.reading.text_column import cell_of, find_column, listed_columns, text_column
from pretrain.errors import UsageError

Cell = str | list[str]


@dataclass(frozen=True)
class Row:
    place: str
    """For messages, as in `train.csv, line 7`."""
    cells: tuple[Cell, ...]
    """Cleaned like documents. Numbers and booleans are text too, and a missing value is the empty string."""
    originals: tuple[Any, ...]
    """The same cells as the file has them."""


class Columns:
    """One file's columns, to choose from. Names match in any case and spacing."""

    def __init__(self, table: Table, reading: Reading, is_plain_text: bool) -> None:
        self.file, self.names, self.is_plain_text = reading.name, table.columns, is_plain_text
        self.sample, self.class_names = table.sample, table.class_names
        self._table, self._reading = table, reading

    def find(self, name: str) -> str | None:
        return find_column(self._table, name, self.file)

    def require(self, name: str, flag: str) -> str:
        if (column := self.find(name)) is None:
            raise UsageError(
                f"{self.file} has no column {name!r}; give {flag} one of its columns: {listed_columns(self.names)}"
            )
        return column

    def text(self, besides: Collection[str] = ()) -> str:
        """The column that --text_column names, or else the one that evidently holds the text."""
        others = [name for name in self.names if name not in besides]
        if not others:
            raise UsageError(f"{self.file} has no column for the text, only {listed_columns(self.names)}; add one")
        return text_column(replace(self._table, columns=others), self._reading)


def as_table(content: Content, reading: Reading) -> Table:
    """Plain text is a table of one column, `text`."""
    if isinstance(content, Table):
        return content
    return table_of(((number, {"text": text}) for number, text in plain_documents(content, reading)), ["text"])


def cells_of(
    record: Mapping[str, Any] | Broken, columns: Sequence[str], encoding: str | None
) -> tuple[Cell, ...] | Broken:
    if isinstance(record, Broken):
        return record
    cells: list[Cell] = []
    for column in columns:
        value = cell_of(record, column)
        texts = []
        for item in value if isinstance(value, list) else [value]:
            if isinstance(text := _as_text(item, column, encoding), Broken):
                return text
            texts.append(text)
        cells.append(texts if isinstance(value, list) else texts[0])
    return tuple(cells)


def _as_text(value: Any, column: str, encoding: str | None) -> str | Broken:
    if isinstance(value, list | dict):
        return Broken(f"{column!r} holds an object or nested lists, not text")
    if value is None or value != value:  # NaN is how pandas leaves a cell empty
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    return cleaned(value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else str(value), encoding)
