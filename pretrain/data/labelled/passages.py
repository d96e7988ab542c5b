"""A cell of pairs holds a text, several, or objects with a title and a text, as Tevatron's and DPR's do."""

from collections.abc import Sequence
from typing import Any

from pretrain.data.labelled.cells import written_list, written_value
from pretrain.data.labelled.column_kinds import Kind, mean_words
from pretrain.data.labelled.columns import ColumnReader
from pretrain.data.labelled.items import joined_texts, nested_cell
from pretrain.data.reading import Row
from pretrain.data.reading.formats.table import folded, is_nested
from pretrain.errors import UsageError

_NO_TEXT = ("nan", "NaN", "None", "null")


def anchor_of(row: Row) -> str:
    return " ".join(passages_of(row, 0, True)) if is_nested(row.originals[0]) else joined_texts(row.cells[:1])[0]


def passages_of(row: Row, column: int, is_strict: bool) -> list[str]:
    """A CSV file spells out lists and objects as Python or JSON prints them."""
    cell, original = row.cells[column], row.originals[column]
    if is_strict and isinstance(cell, str) and cell.startswith(("[{", "{'", '{"')) and "text" in cell:
        original = written_value(cell)
    if is_nested(original):
        passages = original if isinstance(original, list) else [original]
        return [text for passage in passages if (text := _passage(passage, row.place))]
    if isinstance(cell, str):
        written = written_list(cell) if cell.startswith(("['", '["', "[]")) else None
        cell = [cell] if written is None else written
    return [text for text in cell if text and not (is_strict and text in _NO_TEXT)]


def positional_texts(columns: ColumnReader) -> list[str]:
    """An array is an anchor, its positive and its negatives. One with ids or labels needs names."""
    has_prose = any(columns.kind(name) is Kind.PROSE for name in columns.names)
    for name in columns.names:
        kind = columns.kind(name)
        is_word = kind is Kind.NAME and mean_words(columns.values(name)) <= 1
        if kind in (Kind.BINARY, Kind.WHOLE, Kind.FRACTION) or (is_word and has_prose):
            raise UsageError(
                f"{columns.file}: {name!r} of the arrays holds {kind.value}, not texts; name the items, as in "
                "--columns anchor,positive,label"
            )
    return list(columns.names)


def holds_ids(cells: Sequence[Any]) -> bool:
    texts = [str(text) for cell in cells for text in (cell if isinstance(cell, list) else [cell]) if text]
    return 10 * sum(text.isdecimal() for text in texts) > 9 * len(texts)


def _passage(value: Any, place: str) -> str:
    if isinstance(value, dict):
        named = {folded(key): part for key, part in value.items()}
        text: Any = next((named[key] for key in ("text", "passage text", "passage", "contents") if key in named), [])
        parts = [named.get("title"), text]
    else:
        parts = [value]
    if any(isinstance(part, list | dict) for part in parts):
        raise UsageError(f"{place}: {str(value)[:60]} is no passage; write a text, or an object with a `text`")
    return " ".join(filter(None, (nested_cell(part, place) for part in parts)))
