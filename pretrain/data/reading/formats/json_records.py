"""JSON Lines, and JSON arrays of any length."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from pretrain.data.reading.formats.lines import BYTE_ORDER_MARK, MAX_RECORD_BYTES, split_lines, too_large, utf8_size
from pretrain.data.reading.formats.table import Broken, Record, Row, Table, folded, table_of
from pretrain.data.reading.options import Reading
from pretrain.errors import UsageError

_PADDING = f" \t\n\xa0{BYTE_ORDER_MARK}\x1a\x1e"
_SKIP_PADDING = re.compile(f"[{_PADDING}]*")
_LONGEST_CUT_TOKEN = 16
# Numbers stay as they were written: a text of 1e3 is not 1000.0. NaN is how pandas writes a missing value.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)


def json_table(chunks: Iterator[str], reading: Reading, *, one_per_line: bool) -> Table:
    """Read by content, as a .json file often holds lines and a .jsonl file an array."""
    head = next(chunks, "")
    chunks = chain([head], chunks)
    first_line, _, later_lines = head.lstrip(_PADDING).partition("\n")
    if first_line.startswith("["):
        by_line = one_per_line and later_lines.startswith("{") and first_line.rstrip().endswith("]")
    elif first_line.strip() == "{":
        by_line = False
    else:
        by_line = one_per_line or not isinstance(_parsed(first_line), Broken)
    records = _line_records(chunks, reading) if by_line else _ValueStream(chunks, reading).records()
    table = table_of(records)
    if len(table.sample) == 1 and (items := _wrapped_items(table.sample[0], reading.options.text_column)):
        return table_of(_unwrapped(table, items), unit="item")
    return table


def _wrapped_items(row: Row, text_column: str | None) -> list | None:
    """The records inside a file that is one object, like {"version": 2, "data": [...]}."""
    strings = [folded(key) for key, value in row.items() if isinstance(value, str)]
    lists = [value for value in row.values() if isinstance(value, list) and value]
    if len(lists) != 1 or folded(text_column or "text") in strings:
        return None
    return lists[0] if isinstance(lists[0][0], dict) or not strings else None


def _unwrapped(wrapper: Table, items: list) -> Iterator[Record]:
    yield from enumerate(map(_as_row, items), 1)
    for number, row in wrapper.records(wrapper.columns):
        if row is not wrapper.sample[0]:
            yield len(items) + 1, Broken(f"line {number} lies outside the object that holds the records")


def _as_row(value: Any) -> Row | Broken:
    if isinstance(value, dict):
        return value
    if isinstance(value, str):
        return {"text": value}
    return {} if value is None else Broken("the record is neither a JSON object nor a string")


def _parsed(line: str) -> Row | Broken:
    try:
        value, end = _DECODER.raw_decode(line)
    except json.JSONDecodeError as error:
        return Broken(f"not valid JSON ({_described(error)} at column {error.colno})")
    except RecursionError:
        return Broken("the JSON is nested too deeply")
    if end < len(line) and line[end:].strip(_PADDING + ","):
        return Broken(f"not valid JSON (more follows the record at column {end + 1})")
    return value if type(value) is dict else _as_row(value)


def _described(error: json.JSONDecodeError) -> str:
    return error.msg[0].lower() + error.msg[1:].removesuffix(" at")


def _line_records(chunks: Iterator[str], reading: Reading) -> Iterator[Record]:
    for number, line in enumerate(split_lines(chunks, reading), 1):
        if line := line.lstrip(_PADDING):
            yield number, _parsed(line)


class _ValueStream:
    """Top-level values, and the items of top-level arrays, holding little more than one of them in memory."""

    def __init__(self, chunks: Iterator[str], reading: Reading) -> None:
        self._chunks = chunks
        self._name = reading.name
        self._text = ""
        self._at = 0
        self._line = 1

    def records(self) -> Iterator[Record]:
        while opening := self._peek():
            if opening == "[":
                yield from self._items()
            else:
                yield self._record()

    def _items(self) -> Iterator[Record]:
        self._at += 1
        while self._peek() != "]":
            yield self._record()
            if self._peek() == ",":
                self._at += 1
            elif self._peek() != "]":
                raise self._fault("expecting ',' or ']'" if self._peek() else "the file ends inside the array")
        self._at += 1

    def _record(self) -> Record:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < _LONGEST_CUT_TOKEN
                if may_be_cut and self._read_more():
                    continue
                self._move_to(error.pos)
                raise self._fault(_described(error)) from None
            except RecursionError:
                raise self._fault("nested too deeply") from None
            # A number at the edge of the buffer may go on in the next chunk.
            if len(self._text) - end < _LONGEST_CUT_TOKEN and self._read_more():
                continue
            line = self._line
            self._move_to(end)
            return line, _as_row(value)

    def _peek(self) -> str:
        """The next character that is not padding, or none at the end."""
        while True:
            padding = _SKIP_PADDING.match(self._text, self._at)
            assert padding
            self._move_to(padding.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        """Double the unread text, so that a long value is parsed only a few times."""
        parts = [self._text[self._at :]]
        held = size = utf8_size(parts[0])
        if held > MAX_RECORD_BYTES:
            raise too_large(f"{self._name}, line {self._line}", "save the records as JSON Lines or as one array")
        for chunk in self._chunks:
            parts.append(chunk)
            size += utf8_size(chunk)
            if size > min(2 * held, MAX_RECORD_BYTES):
                break
        if len(parts) > 1:
            self._text, self._at = "".join(parts), 0
        return len(parts) > 1

    def _fault(self, why: str) -> UsageError:
        return UsageError(
            f"{self._name}, line {self._line}: not valid JSON ({why}); mend the file. "
            "--max_bad_records can skip broken JSON only in JSON Lines, where the next record's start is known"
        )
