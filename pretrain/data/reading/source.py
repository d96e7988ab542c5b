"""A source: one split of one data set, read as clean documents."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from loguru import logger

from pretrain.data.reading.cleaning import cleaned
from pretrain.data.reading.data_file import Content, DataFile
from pretrain.data.reading.fingerprints import content_hashes, digest_of, edge_hash
from pretrain.data.reading.formats.lines import MAX_RECORD_BYTES, plain_documents, too_large, utf8_size
from pretrain.data.reading.formats.table import Broken, Table
from pretrain.data.reading.options import Notices, Reading, ReadOptions, ReadReport
from pretrain.data.reading.rows import Columns, Row, as_table, cells_of
from pretrain.data.reading.text_column import cell_of, column_texts
from pretrain.errors import UsageError

# Raise it when the same bytes and options come to give other documents, so that token caches are rebuilt.
_READER_VERSION = 1
_SURELY_SHORT = MAX_RECORD_BYTES // 4


class Source(ABC):
    def __init__(self, name: str, options: ReadOptions, size: int | None, shard_count: int) -> None:
        self.name = name
        self.size = size
        self.shard_count = shard_count
        self._options = options
        self._notices = Notices()

    def documents(self, report: ReadReport | None = None) -> Iterator[str]:
        """All shards in order. Documents are trimmed, in NFC, and never blank."""
        report = ReadReport() if report is None else report
        documents_before, blank_before, bad_before = report.documents, report.blank, len(report.bad_records)
        skipped = set(report.bad_records)
        for index in range(self.shard_count):
            yield from self._cleaned(index, report, skipped)
        blank, bad_records = report.blank - blank_before, report.bad_records[bad_before:]
        _log_skipped(self.name, bad_records)
        if report.documents == documents_before:
            cause = "every record in it is blank" if blank else "it is empty"
            cause = "every record in it is blank or broken" if bad_records else cause
            raise UsageError(f"{self.name} holds no documents: {cause}; name data that has text")
        if blank:
            logger.info("{}: skipped {:,} blank {}", self.name, blank, "record" if blank == 1 else "records")

    def shard_documents(self, index: int, report: ReadReport | None = None) -> Iterator[str]:
        """One shard, which may be empty. Shards that share a report share `max_bad_records`, also over epochs."""
        report = ReadReport() if report is None else report
        bad_before = len(report.bad_records)
        yield from self._cleaned(index, report, set(report.bad_records))
        _log_skipped(self.name, report.bad_records[bad_before:])

    def rows(self, choose: Callable[[Columns], Sequence[str]], report: ReadReport | None = None) -> Iterator[Row]:
        """Every row, with the cells of the columns that `choose` picks in each file.

        Blank rows keep their place, and so do the broken ones that `max_bad_records` allows, as blank rows.
        """
        report = ReadReport() if report is None else report
        skipped, bad_before = set(report.bad_records), len(report.bad_records)
        for index in range(self.shard_count):
            reading = Reading(self._shard_name(index), self._options, report, self._notices)
            with self._open(index, reading) as content:
                table = as_table(content, reading)
                # A file with no columns is empty or wholly broken, and offers no choice.
                columns = choose(Columns(table, reading, table is not content)) if table.columns else []
                for number, record in table.records(list(dict.fromkeys(columns))):
                    place = f"{reading.name}, {table.unit} {number}"
                    cells = cells_of(record, columns, self._options.encoding)
                    if isinstance(cells, Broken):
                        self._skip(f"{place}: {cells.why}", report, skipped)
                        cells, record = ("",) * len(columns), {}
                    if not columns:
                        raise UsageError(f"{place}: the file has no record with a column; mend it or leave it out")
                    assert not isinstance(record, Broken)
                    yield Row(place, cells, tuple(cell_of(record, column) for column in columns))
        _log_skipped(self.name, report.bad_records[bad_before:])

    def fingerprint(self, cache_dir: Path) -> str:
        """A hash of the content and of how it is read, wherever it lies."""
        return digest_of([_READER_VERSION, asdict(self._options), self._identity(cache_dir)])

    def quick_fingerprint(self) -> str:
        """Like `fingerprint`, without reading it all. Runs store it, so its recipe never changes."""
        options = self._options
        return digest_of([options.text_column, options.encoding, options.documents, self._quick_identity()])

    @abstractmethod
    def _open(self, index: int, reading: Reading) -> AbstractContextManager[Content]:
        """Open a shard."""

    @abstractmethod
    def _quick_identity(self) -> Any:
        """A JSON value that changes with the data."""

    def _identity(self, cache_dir: Path) -> Any:
        return self._quick_identity()

    def _shard_name(self, index: int) -> str:
        return self.name

    def _cleaned(self, index: int, report: ReadReport, skipped: set[str]) -> Iterator[str]:
        reading = Reading(self._shard_name(index), self._options, report, self._notices)
        with self._open(index, reading) as content:
            unit = content.unit if isinstance(content, Table) else "line"
            texts = column_texts(content, reading) if isinstance(content, Table) else plain_documents(content, reading)
            for number, text in texts:
                if isinstance(text, str) and len(text) > _SURELY_SHORT and utf8_size(text) > MAX_RECORD_BYTES:
                    raise too_large(f"{reading.name}, {unit} {number}", "split it into shorter documents")
                document = text if isinstance(text, Broken) else cleaned(text, self._options.encoding)
                if isinstance(document, Broken):
                    self._skip(f"{reading.name}, {unit} {number}: {document.why}", report, skipped)
                elif document:
                    report.documents += 1
                    yield document
                else:
                    report.blank += 1

    def _skip(self, fault: str, report: ReadReport, skipped: set[str]) -> None:
        if fault in skipped:
            return
        allowed = self._options.max_bad_records
        if len(skipped) >= allowed:
            remedy = f"raise --max_bad_records from {allowed}" if allowed else "skip it with --max_bad_records N"
            first = f" (the first that was skipped is {report.bad_records[0]})" if allowed else ""
            raise UsageError(f"{fault}; mend it, or {remedy}{first}")
        skipped.add(fault)
        report.bad_records.append(fault)


class FileSource(Source):
    def __init__(self, name: str, files: Sequence[DataFile], options: ReadOptions) -> None:
        super().__init__(name, options, sum(file.size for file in files), len(files))
        self.files = files

    def _shard_name(self, index: int) -> str:
        return self.files[index].name

    def _open(self, index: int, reading: Reading) -> AbstractContextManager[Content]:
        return self.files[index].open(reading)

    def _identity(self, cache_dir: Path) -> Any:
        hashes = content_hashes([file.path for file in self.files], cache_dir)
        return [[file.format, digest] for file, digest in zip(self.files, hashes, strict=True)]

    def _quick_identity(self) -> Any:
        return [[file.format, edge_hash(file.path)] for file in self.files]


def _log_skipped(name: str, bad_records: list[str]) -> None:
    if bad_records:
        noun = "record" if len(bad_records) == 1 else "records"
        logger.warning("{}: skipped {:,} broken {}:\n  {}", name, len(bad_records), noun, "\n  ".join(bad_records))
