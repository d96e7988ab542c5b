"""A source: one split of one data set, read as clean documents."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Any
from unicodedata import normalize

from loguru import logger

from pretrain.data.reading.data_file import DataFile, Texts
from pretrain.data.reading.fingerprints import content_hashes, digest_of, edge_hash
from pretrain.data.reading.formats.lines import BYTE_ORDER_MARK, MAX_RECORD_BYTES, check_size, utf8_size
from pretrain.data.reading.formats.table import Broken
from pretrain.data.reading.options import Notices, Reading, ReadOptions, ReadReport
from pretrain.errors import UsageError

# Raise it when the same bytes and options come to give other documents, so that token caches are rebuilt.
_READER_VERSION = 1
_PADDING = BYTE_ORDER_MARK + "".join(filter(str.isspace, map(chr, range(0x3001))))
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

    def fingerprint(self, cache_dir: Path) -> str:
        """A hash of the content and of how it is read, wherever it lies."""
        return digest_of([_READER_VERSION, asdict(self._options), self._identity(cache_dir)])

    def quick_fingerprint(self) -> str:
        """Like `fingerprint`, without reading it all. Runs store it, so its recipe never changes."""
        options = self._options
        return digest_of([options.text_column, options.encoding, options.documents, self._quick_identity()])

    @abstractmethod
    def _texts(self, index: int, reading: Reading) -> AbstractContextManager[tuple[str, Texts]]:
        """Open a shard: what its numbers count, and its numbered texts."""

    @abstractmethod
    def _quick_identity(self) -> Any:
        """A JSON value that changes with the data."""

    def _identity(self, cache_dir: Path) -> Any:
        return self._quick_identity()

    def _shard_name(self, index: int) -> str:
        return self.name

    def _cleaned(self, index: int, report: ReadReport, skipped: set[str]) -> Iterator[str]:
        name = self._shard_name(index)
        with self._texts(index, Reading(name, self._options, report, self._notices)) as (unit, texts):
            for number, text in texts:
                if isinstance(text, Broken):
                    self._skip(f"{name}, {unit} {number}: {text.why}", report, skipped)
                    continue
                if len(text) > _SURELY_SHORT:
                    check_size(utf8_size(text), f"{name}, {unit} {number}", "split it into shorter documents")
                if text.isascii():
                    document = text.strip()
                elif _is_unicode(text):
                    document = normalize("NFC", text.strip(_PADDING))
                else:
                    self._skip(f"{name}, {unit} {number}: {self._why_undecodable()}", report, skipped)
                    continue
                if not document:
                    report.blank += 1
                elif "\0\0" in document:  # one may be a stray; a run is a hole in the file, or binary data
                    self._skip(f"{name}, {unit} {number}: it holds zero bytes, not text", report, skipped)
                else:
                    report.documents += 1
                    yield document

    def _why_undecodable(self) -> str:
        if self._options.encoding:
            return f"it has bytes or escapes that are not valid text in --encoding {self._options.encoding}"
        return "it has bytes or escapes that are not valid in the encoding of the rest (--encoding names another)"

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

    def _texts(self, index: int, reading: Reading) -> AbstractContextManager[tuple[str, Texts]]:
        return self.files[index].texts(reading)

    def _identity(self, cache_dir: Path) -> Any:
        hashes = content_hashes([file.path for file in self.files], cache_dir)
        return [[file.format, digest] for file, digest in zip(self.files, hashes, strict=True)]

    def _quick_identity(self) -> Any:
        return [[file.format, edge_hash(file.path)] for file in self.files]


def _is_unicode(text: str) -> bool:
    """Lone surrogates come from undecodable bytes or from half of a JSON escape, and no tokenizer takes them."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _log_skipped(name: str, bad_records: list[str]) -> None:
    if bad_records:
        noun = "record" if len(bad_records) == 1 else "records"
        logger.warning("{}: skipped {:,} broken {}:\n  {}", name, len(bad_records), noun, "\n  ".join(bad_records))
