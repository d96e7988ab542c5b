"""From text to lines, and to the documents of a plain text file."""

import re
from collections.abc import Iterator
from itertools import chain

from pretrain.data.reading.options import Reading
from pretrain.errors import UsageError

BYTE_ORDER_MARK = "\ufeff"
MAX_RECORD_BYTES = 256 << 20
_PARTS_IN_A_BLOCK = 4096
_DOS_END_OF_FILE = "\x1a"
_MARKS_OPENING_A_LINE = re.compile(f"^{BYTE_ORDER_MARK}+", re.MULTILINE)


class Pieces:
    """The parts of one record, refused as soon as they pass the size limit."""

    def __init__(self, reading: Reading, separator: str, remedy: str) -> None:
        self._name = reading.name
        self._separator = separator
        self._remedy = remedy
        self._blocks: list[str] = []
        self._parts: list[str] = []
        self.size = 0

    def add(self, part: str, line: int) -> None:
        self.size += 1 + utf8_size(part)
        if self.size > MAX_RECORD_BYTES:
            raise too_large(f"{self._name}, line {line}", self._remedy)
        if len(self._parts) == _PARTS_IN_A_BLOCK:  # a short string takes many times its length in memory
            self._blocks.append(self._separator.join(self._parts))
            self._parts = []
        self._parts.append(part)

    def take(self) -> str:
        parts = self._blocks + self._parts
        self._blocks, self._parts, self.size = [], [], 0
        return self._separator.join(parts)


def utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-8", "replace"))


def too_large(place: str, remedy: str) -> UsageError:
    return UsageError(f"{place}: one document or record is past the limit of {MAX_RECORD_BYTES >> 20} MB; {remedy}")


def split_lines(chunks: Iterator[str], reading: Reading) -> Iterator[str]:
    """The lines, without their ends."""
    return chain.from_iterable(_line_blocks(chunks, reading))


def _line_blocks(chunks: Iterator[str], reading: Reading) -> Iterator[list[str]]:
    unfinished = Pieces(reading, "", "split it into shorter lines")
    number = 1
    for chunk in chunks:
        lines = chunk.split("\n")
        unfinished.add(lines[0], number)
        if len(lines) > 1:
            lines[0] = unfinished.take()
            number += len(lines) - 1
            unfinished.add(lines.pop(), number)
            yield lines
    if last := unfinished.take().removesuffix(_DOS_END_OF_FILE):
        yield [last]


def plain_documents(chunks: Iterator[str], reading: Reading) -> Iterator[tuple[int, str]]:
    """Each document, untrimmed, with the number of its first line."""
    if reading.options.documents == "file":
        return _whole_file(chunks, reading)
    lines = enumerate(split_lines(chunks, reading), 1)
    return lines if reading.options.documents == "line" else _paragraphs(lines, reading)


def _whole_file(chunks: Iterator[str], reading: Reading) -> Iterator[tuple[int, str]]:
    document = Pieces(reading, "", "use --documents paragraph or --documents line")
    for chunk in chunks:
        document.add(chunk, 1)
    text = document.take().removesuffix(_DOS_END_OF_FILE)
    yield 1, _MARKS_OPENING_A_LINE.sub("", text) if BYTE_ORDER_MARK in text else text


def _paragraphs(lines: Iterator[tuple[int, str]], reading: Reading) -> Iterator[tuple[int, str]]:
    paragraph = Pieces(reading, "\n", "put blank lines between paragraphs, or use --documents line")
    first = 1
    for number, line in chain(lines, [(0, "")]):
        line = line.lstrip(BYTE_ORDER_MARK)
        if line and not line.isspace():
            first = first if paragraph.size else number
            paragraph.add(line, first)
        elif paragraph.size:
            yield first, paragraph.take()
