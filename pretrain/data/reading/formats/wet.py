"""Common Crawl's WET files are WARC archives that hold each page's extracted text in a `conversion` record."""

import io
import re
from collections.abc import Iterator

from pretrain.data.reading.formats.lines import check_size
from pretrain.data.reading.formats.table import BadRecord, Record, Table, table_of
from pretrain.errors import UsageError

WARC_MAGIC = re.compile(rb"WARC/\d\.\d+\r?\n")


class _Stream:
    """This gives warcio the `read` that it asks of a file."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._chunk = chunks, io.BytesIO()

    def read(self, size: int = -1) -> bytes:
        if not (data := self._chunk.read(size)):
            self._chunk = io.BytesIO(next(self._chunks, b""))
        return data or self._chunk.read(size)


def wet_table(chunks: Iterator[bytes], name: str) -> Table:
    return table_of(_pages(chunks, name), ["text"], unit="record", is_plain_text=True)


def _pages(chunks: Iterator[bytes], name: str) -> Iterator[Record]:
    from warcio.archiveiterator import WARCIterator
    from warcio.exceptions import ArchiveLoadFailed

    records, number = WARCIterator(_Stream(chunks), no_record_parse=True), 0
    try:
        for number, record in enumerate(records, 1):
            if record.rec_type in ("request", "response"):
                raise UsageError(f"{name} is a web archive of raw pages; extract their text, or use its WET file")
            if record.length is None:
                raise ArchiveLoadFailed("no Content-Length")
            if record.rec_type != "conversion":
                continue
            check_size(record.length, f"{name}, record {number}", "leave it out")
            content = record.raw_stream.read()
            records.read_to_end()
            if records.err_count:
                raise ArchiveLoadFailed("a wrong Content-Length")
            if len(content) < record.length:
                yield number, BadRecord("the page is shorter than its Content-Length, as in a file that is cut off")
            else:
                yield number, {"text": re.sub(rb"\r\n?", b"\n", content)}
    except ArchiveLoadFailed:
        raise UsageError(f"{name} is a damaged WET file near record {number}; download it again, as it is") from None
