"""JSON Lines and JSON arrays are read a record at a time."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from pretrain.data.reading.formats.compression import CHUNK_BYTES
from pretrain.data.reading.formats.lines import BOM, check_size, split_lines, utf8_size
from pretrain.data.reading.formats.table import BadRecord, Fields, Table, column_names, folded, table_of
from pretrain.data.reading.options import ReadContext, ReadOptions
from pretrain.errors import UsageError

_PADDING = f" \t\n\xa0{BOM}\x1a\x1e"
_NOT_PADDING = re.compile(f"[^{_PADDING}]")
_LOOKAHEAD = 16  # characters; no token but a string or a number is longer
# Numbers stay as they were written: a text of 1e3 is not 1000.0. NaN is how pandas writes a missing value.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)


def json_table(chunks: Iterator[str], context: ReadContext, *, one_per_line: bool) -> Table:
    """Read a file by its content, as a .json file often holds lines and a .jsonl file an array."""
    head = next(chunks, "")
    chunks = chain([head], chunks)
    options = context.options
    first_line, _, later_lines = head.lstrip(_PADDING).partition("\n")
    if first_line.startswith("["):
        is_stray = one_per_line and later_lines.startswith("{") and first_line.rstrip().endswith("]")
        by_line = is_stray or (options.version > 1 and _are_array_rows(head, one_per_line, options))
    else:
        by_line = first_line.strip() != "{" and (one_per_line or not isinstance(_parse_line(first_line), BadRecord))
    lines = enumerate((line.lstrip(_PADDING) for line in split_lines(chunks, context.name)), 1)
    values = ((number, _parse_line(line)) for number, line in lines if line)
    table = _table(values if by_line else _stream_values(chunks, context.name), options)
    return _unwrap(table, context) if len(table.sample) == 1 and not table.is_positional else table


def _are_array_rows(head: str, one_per_line: bool, options: ReadOptions) -> bool:
    """Tell one array a line from arrays that hold a file's records."""
    lines = filter(None, (line.strip(_PADDING) for line in head.split("\n")))
    rows = [row for row in map(_parse_line, islice(lines, 20)) if isinstance(row, list)]
    if not rows or not isinstance(_parse_line(head.lstrip(_PADDING).partition("\n")[0]), list):
        return False
    if all(isinstance(item, dict) for item in rows[0]):
        return False
    if len(rows) == 1:
        return len(rows[0]) == len(options.columns) and not all(isinstance(item, list) for item in rows[0])
    return one_per_line or bool(options.columns) or len(set(map(len, rows))) == 1


def _table(values: Iterator[tuple[int, Any]], options: ReadOptions, unit: str = "line") -> Table:
    """Make a table of JSON values. Its records are arrays if most of the first ones are."""
    head = list(islice(values, 3))
    has_arrays = options.version > 1 and 2 * sum(isinstance(value, list) for _, value in head) > len(head)
    names = options.columns if has_arrays else None
    table = table_of(((number, _as_fields(value, names)) for number, value in chain(head, values)), unit=unit)
    return replace(table, is_positional=has_arrays and not names)


def _unwrap(table: Table, context: ReadContext) -> Table:
    """Take the records out of a file that is one object, like {"version": 2, "data": [...]}."""
    (wrapper,) = table.sample
    if wrapper.keys() & {"tokens", "qas", "choices"}:  # one sentence for a tagger, or one row of questions
        return table
    strings = [folded(key) for key, value in wrapper.items() if isinstance(value, str)]
    lists = [value for value in wrapper.values() if isinstance(value, list) and value]
    if len(lists) != 1 or folded(context.options.text_column or "text") in strings:
        return table
    if (strings or context.text_may_be_list) and not isinstance(lists[0][0], dict):
        return table
    outside = (number for number, fields in table.records(table.columns) if fields is not wrapper)
    strays = (BadRecord(f"line {number} lies outside the object that holds the records") for number in outside)
    return _table(enumerate(chain(lists[0], strays), 1), context.options, "item")


def _as_fields(value: Any, names: tuple[str, ...] | None) -> Fields | BadRecord:
    """`names` is None unless the file's records are arrays."""
    if value is None or isinstance(value, BadRecord):
        return value or {}
    if names is None:
        value = {"text": value} if isinstance(value, str) else value
        return value if isinstance(value, dict) else BadRecord("the record is neither a JSON object nor a string")
    if not isinstance(value, list):
        return BadRecord("the record is not a JSON array, as the first ones are")
    if names and value and (len(value) > len(names) or any(names[len(value) :])):
        return BadRecord(f"the array has {len(value)} item(s) where --columns names {len(names)}")
    return dict(zip(column_names(names, len(value)), value, strict=False))


def _parse_line(line: str) -> Any:
    try:
        return _DECODER.decode(line.rstrip(_PADDING + ","))
    except json.JSONDecodeError as error:
        return BadRecord(f"not valid JSON ({_describe(error)} at column {error.colno})")
    except RecursionError:
        return BadRecord("the JSON is nested too deeply")


def _describe(error: json.JSONDecodeError) -> str:
    return error.msg[0].lower() + error.msg[1:].removesuffix(" at")


def _stream_values(chunks: Iterator[str], name: str) -> Iterator[tuple[int, Any]]:
    """Yield top-level values, and the items of top-level arrays, holding little more than one in memory.

    ijson can't serve: it gives no line numbers, rewrites numbers, and turns half a surrogate pair into "?".
    """
    text, at, line, in_array = "", 0, 1, False
    while True:
        start = _skip_padding(text, at)
        line, at = line + text.count("\n", at, start), start
        if text.startswith("]" if in_array else "[", at):
            at, in_array = at + 1, not in_array
            continue
        try:
            value, end = _DECODER.raw_decode(text, at)
            end = _skip_padding(text, end)
            if in_array and not text.startswith((",", "]"), end):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, end)
        except RecursionError:
            raise UsageError(f"{name}, line {line}: the JSON is nested too deeply; mend the file") from None
        except json.JSONDecodeError as error:
            may_be_cut = error.msg.startswith("Unterminated") or len(text) - error.pos < _LOOKAHEAD
            check_size(utf8_size(text[at:]), f"{name}, line {line}", "save the records as JSON Lines or as one array")
            # The unread text is doubled, so that a long value is parsed only a few times.
            if may_be_cut and (more := "".join(islice(chunks, 1 + (len(text) - at) // CHUNK_BYTES))):
                text, at = text[at:] + more, 0
                continue
            if at == len(text) and not in_array:
                return
            line += text.count("\n", at, error.pos)
            raise UsageError(
                f"{name}, line {line}: not valid JSON ({_describe(error)}); mend the file. "
                "--max_bad_records can skip broken JSON only in JSON Lines, where the next record's start is known"
            ) from None
        yield line, value
        line, at = line + text.count("\n", at, end), end + (in_array and text[end] == ",")


def _skip_padding(text: str, at: int) -> int:
    return match.start() if (match := _NOT_PADDING.search(text, at)) else len(text)
