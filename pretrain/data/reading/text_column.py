"""A table's columns are found by name, or by what they hold."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from pretrain.data.reading.formats.table import BadRecord, Fields, Table, folded, value_of
from pretrain.data.reading.options import ReadContext
from pretrain.errors import UsageError

_USUAL_NAMES = frozenset({"content", "contents", "body", "document", "sentence", "paragraph", "article", "raw content"})
_MIN_WORDS_OF_PROSE = 2.5
_UNSPACED_SCRIPTS = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]")
_LISTED_COLUMNS = 30


class Columns:
    """A caller chooses among one file's columns through this. Names match in any case and spacing."""

    def __init__(self, table: Table, context: ReadContext) -> None:
        self.file, self.names, self.is_plain_text = context.name, table.columns, table.is_plain_text
        self.sample, self.class_names = table.sample, table.class_names
        self.is_positional = table.is_positional
        self._is_empty, self._context = table.is_empty, context
        self._metadata: dict[str, set[str]] = {}  # for a column, the keys that other records fill beside it

    def find(self, name: str) -> str | None:
        matches = [column for column in self.names if column == name]
        matches = matches or [column for column in self.names if folded(column) == folded(name)]
        # JSON records may each spell the name their own way; two spellings in one record are two columns.
        if any(sum(column in row for column in matches) > 1 for row in self.sample):
            raise UsageError(
                f"{self.file} has {len(matches)} columns named {listed_columns(matches)}; rename one, "
                "or give --text_column with the exact spelling if they differ"
            )
        return matches[0] if matches else None

    def require(self, name: str, flag: str) -> str:
        if (column := self.find(name)) is None:
            names = listed_columns(self.names)
            raise UsageError(f"{self.file} has no column {name!r}; give {flag} one of its columns: {names}")
        return column

    def text(self, besides: Collection[str] = ()) -> str:
        """Return the column that --text_column names, else `text`, else the only one that holds prose."""
        names = [name for name in self.names if name not in besides]
        if not names:
            raise UsageError(f"{self.file} has no column for the text, only {listed_columns(self.names)}; add one")
        if asked := self._context.options.text_column:
            return self.require(asked, "--text_column")
        if (column := self.find("text")) and column in names:
            return column
        if self._is_empty:
            return names[0]
        words = {name: count for name in names if (count := self._mean_words(name))}
        likely = [name for name in words if words[name] >= _MIN_WORDS_OF_PROSE or folded(name) in _USUAL_NAMES]
        choices = likely or list(words)
        if len(choices) != 1:
            cause = f"the text could be in any of {listed_columns(choices)}" if choices else "no column holds text"
            others = f" (its columns are {listed_columns(names)})" if len(choices) < len(names) else ""
            raise UsageError(f"{self.file}: {cause}; choose one with --text_column{others}")
        if len(names) > 1:
            self._context.notify("column", f"Reading the text from column {choices[0]!r}", "INFO")
        return self.require(choices[0], "--text_column")

    def get(self, fields: Fields | BadRecord, column: str, others: Collection[str] = ()) -> Any:
        """Return a record's text. One that has its text under another key is a bad record, not a blank one."""
        value = value_of(fields, column)
        if value is not None or isinstance(fields, BadRecord):
            return value
        if column not in self._metadata:
            beside = {folded(key) for row in self.sample if value_of(row, column) for key in row if row[key]}
            self._metadata[column] = beside - _USUAL_NAMES - {"text"}
        ignored = self._metadata[column].union(map(folded, others))
        for key in (key for key in fields if folded(key) not in ignored):
            words = count_words(fields[key])
            if words >= _MIN_WORDS_OF_PROSE or (words and folded(key) in (*_USUAL_NAMES, "text")):
                keys = listed_columns(list(fields))
                raise BadRecord(f"its text seems to be under {key!r}, not {column!r} (its keys are {keys})")
        return None

    def _mean_words(self, column: str) -> float:
        cells = (row.get(column) for row in self.sample)
        texts = (_utf8_or_none(cell) if isinstance(cell, bytes) else cell for cell in cells)
        values = [text[:400] for text in texts if isinstance(text, str) and text.strip()]
        return count_words(values) / max(1, len(values))


def _utf8_or_none(cell: bytes) -> str | None:
    try:
        return cell.decode()
    except UnicodeDecodeError:  # an image, say
        return None


def count_words(value: Any) -> float:
    """Count the words in a string, or in all those of a list or an object. Three unspaced characters count as one."""
    if isinstance(value, list | dict):
        return sum(map(count_words, value.values() if isinstance(value, dict) else value))
    text = value[:400] if isinstance(value, str) else ""
    return sum(any(map(str.isalpha, word)) for word in text.split()) + len(_UNSPACED_SCRIPTS.findall(text)) / 3


def listed_columns(columns: Sequence[str]) -> str:
    more = f" and {len(columns) - _LISTED_COLUMNS} more" if len(columns) > _LISTED_COLUMNS else ""
    return ", ".join(repr(column[:60]) for column in columns[:_LISTED_COLUMNS]) + more
