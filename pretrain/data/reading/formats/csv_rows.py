"""Lines to rows of cells. A broken row costs its own first line and no other."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pretrain.data.reading.formats.lines import BYTE_ORDER_MARK, MAX_RECORD_BYTES, Pieces
from pretrain.data.reading.formats.table import Broken
from pretrain.data.reading.options import Reading

NO_SEPARATOR = "\udc00"  # for a file of one column; decoded text never holds it


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool = True


@dataclass(slots=True)
class CsvRow:
    line: int
    cells: list[str] | Broken
    text: str
    """The row as the file has it."""


def csv_rows(lines: Iterable[str], dialect: Dialect, reading: Reading) -> Iterator[CsvRow]:
    if csv.field_size_limit() < MAX_RECORD_BYTES:
        csv.field_size_limit(MAX_RECORD_BYTES)  # the module has no limit per reader
    source = _Lines(lines)
    parser = _Parser(dialect.separator)
    for number, line in source:
        if dialect.quoted and '"' in line:
            yield parser.row(number, line, source, reading)
        else:
            yield CsvRow(number, line.lstrip(BYTE_ORDER_MARK).split(dialect.separator), line)


class _Lines:
    """Numbered lines that can be put back."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._stack: list[Iterator[tuple[int, str]]] = [enumerate(lines, 1)]

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> tuple[int, str]:
        while self._stack:
            if line := next(self._stack[-1], None):
                return line
            self._stack.pop()
        raise StopIteration

    def put_back_all_but_first(self, text: str, number: int) -> None:
        self._stack.append(enumerate((match[1] for match in re.finditer("\n(.*)", text)), number + 1))


class _Parser:
    """Finds where a row with quotes ends, which `csv` can't do in bounded memory, and lets `csv` split it."""

    def __init__(self, separator: str) -> None:
        self._separator = separator
        between = re.escape(separator)
        inside = '(?:[^"]++|"")*+'
        whole_cells = f'(?:(?: *+"{inside}" *+|(?! *+")[^{between}]*+){between})*+'
        self._opens_a_cell = re.compile(f'{whole_cells} *+"{inside}').fullmatch
        self._leaves_it_open = re.compile(f'{inside}(?:" *+{between}{whole_cells} *+"{inside})?').fullmatch
        self._padded_cell = re.compile(f'(^|{between}) *+("{inside}") *+(?={between}|$)')

    def row(self, number: int, line: str, source: _Lines, reading: Reading) -> CsvRow:
        text = line.lstrip(BYTE_ORDER_MARK)
        cells = self._cells(text)
        if cells is not None:
            return CsvRow(number, cells, line)
        if not self._opens_a_cell(text):
            return CsvRow(number, Broken('text follows a closing quote; a quote within a cell is written ""'), line)
        row = Pieces(reading, "\n", "a quote that opens on this line is probably never closed")
        row.add(text, number)
        for _, following in source:
            following = following.lstrip(BYTE_ORDER_MARK)
            row.add(following, number)
            if '"' in following and not self._leaves_it_open(following):
                break
        text = row.take()
        if (cells := self._cells(text)) is not None:
            return CsvRow(number, cells, text)
        source.put_back_all_but_first(text, number)
        return CsvRow(number, Broken("a quote opens on this line and is not closed at the end of a cell"), line)

    def _cells(self, text: str) -> list[str] | None:
        try:
            return self._split(text)
        except csv.Error:
            if '" ' not in text:
                return None
        try:
            return self._split(self._padded_cell.sub(r"\1\2", text))
        except csv.Error:
            return None

    def _split(self, text: str) -> list[str]:
        return next(csv.reader([text], delimiter=self._separator, skipinitialspace=True, strict=True))
