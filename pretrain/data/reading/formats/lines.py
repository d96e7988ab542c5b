"""Text is split into lines, and plain text into documents, with a limit on the size of each."""

import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby

from pretrain.data.reading.formats.wrapping import is_hard_wrapped
from pretrain.data.reading.options import ReadContext
from pretrain.errors import UsageError

BOM = "\ufeff"
MAX_RECORD_BYTES = 256 << 20
_DOS_END_OF_FILE = "\x1a"


def utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-8", "replace"))


def check_size(size: int, place: str, remedy: str) -> None:
    if size > MAX_RECORD_BYTES:
        raise UsageError(f"{place}: one document or record is past the limit of {MAX_RECORD_BYTES >> 20} MB; {remedy}")


def split_lines(chunks: Iterator[str], name: str) -> Iterator[str]:
    """Yield the lines without their ends."""
    unfinished, size, number = [], 0, 1
    for chunk in chunks:
        first, *others = chunk.split("\n")
        unfinished.append(first)
        size += utf8_size(first)
        check_size(size, f"{name}, line {number}", "split it into shorter lines")
        if others:
            yield "".join(unfinished)
            yield from others[:-1]
            unfinished, size, number = others[-1:], utf8_size(others[-1]), number + len(others)
    if last := "".join(unfinished).removesuffix(_DOS_END_OF_FILE):
        yield last


def plain_documents(chunks: Iterator[str], context: ReadContext) -> Iterator[tuple[int, str]]:
    """Yield each document, untrimmed, with the number of its first line."""
    unit = context.options.documents
    if unit == "auto":
        start = next(chunks, "")
        chunks, unit = chain([start], chunks), "paragraph" if is_hard_wrapped(start) else "line"
        if unit == "paragraph":
            notice = f"{context.name} is hard-wrapped, so a paragraph is a document; --documents line reads its lines"
            context.notify("wrapped", notice, "INFO")
    if unit == "file":
        text = _join(chunks, f"{context.name}, line 1", "use --documents paragraph or --documents line")
        yield 1, re.sub(f"(?m)^{BOM}+", "", text.removesuffix(_DOS_END_OF_FILE))
    elif unit == "line":
        yield from enumerate(split_lines(chunks, context.name), 1)
    else:
        lines: Iterator[tuple[int, str]] = enumerate((x.lstrip(BOM) for x in split_lines(chunks, context.name)), 1)
        if context.options.documents == "auto":
            lines = ((number, line.rstrip()) for number, line in lines)
        remedy = "put blank lines between paragraphs, or use --documents line"
        for paragraph in (group for has_text, group in groupby(lines, lambda pair: bool(pair[1].strip())) if has_text):
            number, first = next(paragraph)
            parts = chain([first], (f"\n{line}" for _, line in paragraph))
            yield number, _join(parts, f"{context.name}, line {number}", remedy)


def _join(parts: Iterable[str], place: str, remedy: str) -> str:
    joined, size = io.StringIO(), 0
    for part in parts:
        size += utf8_size(part)
        check_size(size, place, remedy)
        joined.write(part)
    return joined.getvalue()
