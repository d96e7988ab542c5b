"""A source is one split of one data set, read as documents or as rows."""

from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

from loguru import logger

from pretrain.data.reading.data_file import format_by_content, format_of, open_file, stem_and_suffix
from pretrain.data.reading.fingerprints import content_hashes, digest_of, edge_hash
from pretrain.data.reading.formats.compression import refuse_unreadable
from pretrain.data.reading.formats.lines import MAX_RECORD_BYTES, check_size, utf8_size
from pretrain.data.reading.formats.table import BadRecord, Fields, Table, as_cell, as_document, is_nested, value_of
from pretrain.data.reading.options import ReadContext, ReadOptions, ReadReport
from pretrain.data.reading.text_column import Columns
from pretrain.errors import UsageError

# Raise it when the same bytes and options come to give other documents, so that token caches are rebuilt.
_READER_VERSION = 2


class Shard(NamedTuple):
    name: str
    open: Callable[[ReadContext], AbstractContextManager[Table]]
    size: int = 0  # in bytes on disk, if known


@dataclass(frozen=True)
class Row:
    place: str  # for messages, as in "train.csv, line 7"
    cells: tuple[str | list[str], ...]  # numbers and booleans are text too, and a missing value is ""
    originals: tuple[Any, ...]  # the same cells as the file has them
    fields: Fields = field(default_factory=dict)  # the whole record; of Parquet and Arrow, only the chosen columns


class Source:
    """A source reads its shards in order. `identity` is a JSON value that changes with the data."""

    content_id: str | None = None  # for a source whose `identity` covers only the names of its files

    def __init__(self, name: str, options: ReadOptions, shards: list[Shard], size: int | None, identity: Any) -> None:
        self.name, self.size, self.shard_count = name, size, len(shards)
        self.max_bad_records = options.max_bad_records
        self.shard_sizes = [shard.size for shard in shards]
        self._options, self._shards, self._identity = options, shards, identity
        self._notices: dict[str, set[str]] = {}

    def documents(self, report: ReadReport | None = None) -> Iterator[str]:
        """Yield the documents of all shards in order. They are trimmed, in NFC, and never blank."""
        report = report or ReadReport()
        documents_before, blank_before, bad_before = report.documents, report.blank, len(report.bad_records)
        yield from self._documents(self._shards, report)
        blank = report.blank - blank_before
        if report.documents == documents_before:
            cause = "every record in it is blank" if blank else "it is empty"
            cause = "every record in it is blank or broken" if report.bad_records[bad_before:] else cause
            raise UsageError(f"{self.name} holds no documents: {cause}; name data that has text")
        if blank:
            logger.info("{}: skipped {:,} blank {}", self.name, blank, "record" if blank == 1 else "records")

    def shard_documents(self, index: int, report: ReadReport | None = None) -> Iterator[str]:
        """Yield one shard's documents. Shards that share a report share `max_bad_records`, also over epochs."""
        return self._documents([self._shards[index]], report or ReadReport())

    def rows(
        self,
        choose: Callable[[Columns], Sequence[str]],
        report: ReadReport | None = None,
        last_may_nest: bool = False,
        is_plain_text: Callable[[str], bool] | None = None,
        text_may_be_list: bool = False,
        any_may_nest: bool = False,
        by_line: bool = False,
    ) -> Iterator[Row]:
        """Yield the columns that `choose` picks in each file. Blank and skipped rows keep their place, as blanks.

        With `last_may_nest`, objects and nested lists in the last column are left to the caller, in `originals`;
        with `any_may_nest`, those in any column. With `by_line`, `--documents auto` never joins lines.
        """
        report, options = report or ReadReport(), self._options
        options = replace(options, documents="line") if by_line and options.documents == "auto" else options
        with self._skipping(report) as skip:
            for name, open_shard, _ in self._shards:
                context = ReadContext(
                    name,
                    options,
                    report,
                    self._notices,
                    is_plain_text=is_plain_text,
                    wants_columns=True,
                    text_may_be_list=text_may_be_list,
                )
                with open_shard(context) as table:
                    # A file with no columns is empty or wholly broken, and offers no choice.
                    choices = Columns(table, context)
                    columns = choose(choices) if table.columns else []
                    may_nest = columns if any_may_nest else columns[-1:] if last_may_nest else []
                    for number, fields in table.records(list(dict.fromkeys(columns))):
                        place = f"{name}, {table.unit} {number}"
                        try:
                            values = {column: value_of(fields, column) for column in columns}
                            choices.get(fields, columns[0] if columns else "text", columns[1:])
                            flat = values | {x: None for x in may_nest if is_nested(values[x])}
                            cells = tuple(as_cell(flat[column], column, options.encoding) for column in columns)
                        except BadRecord as error:
                            skip(f"{place}: {error}")
                            fields, values, cells = {}, {}, ("",) * len(columns)
                        if not columns:
                            raise UsageError(f"{place}: the file has no record with a column; mend it or leave it out")
                        yield Row(place, cells, tuple(map(values.get, columns)), cast(Fields, fields))

    def without(self, held_out: Set[Path]) -> "Source":
        """Leave out the files that are among or under these resolved paths, unless they all are."""
        return self

    def fingerprint(self, cache_dir: Path) -> str:
        """Hash the content and the options that it is read with. The path doesn't count."""
        return digest_of([_READER_VERSION, asdict(self._options), self._identify(cache_dir)])

    def quick_fingerprint(self) -> str:
        """Hash as `fingerprint` does, without reading everything. Runs store the result, so it must never change."""
        options = self._options
        named = [options.text_column, options.encoding, options.documents]
        return digest_of([*named, self._identify(None), *options.columns])

    def _identify(self, cache_dir: Path | None) -> Any:
        return self._identity

    def _documents(self, shards: list[Shard], report: ReadReport) -> Iterator[str]:
        with self._skipping(report) as skip:
            for name, open_shard, _ in shards:
                context = ReadContext(name, self._options, report, self._notices)
                with open_shard(context) as table:
                    choices = Columns(table, context)
                    column = choices.text() if table.columns and not table.is_plain_text else "text"
                    for number, fields in table.records([column]):
                        try:
                            document = as_document(choices.get(fields, column), column, self._options.encoding)
                        except BadRecord as error:
                            skip(f"{name}, {table.unit} {number}: {error}")
                            continue
                        if len(document) > MAX_RECORD_BYTES // 4:
                            check_size(utf8_size(document), f"{name}, {table.unit} {number}", "split it up")
                        if document:
                            report.documents += 1
                            yield document
                        else:
                            report.blank += 1

    @contextmanager
    def _skipping(self, report: ReadReport) -> Iterator[Callable[[str], None]]:
        """Yield a function that counts a bad record against `max_bad_records`, and log the new ones at the end."""
        allowed, skipped, before = self._options.max_bad_records, set(report.bad_records), len(report.bad_records)

        def skip(fault: str) -> None:
            if fault in skipped:
                return
            if len(skipped) >= allowed:
                remedy = f"raise --max_bad_records from {allowed}" if allowed else "skip it with --max_bad_records N"
                first = f" (the first that was skipped is {report.bad_records[0]})" if allowed else ""
                raise UsageError(f"{fault}; mend it, or {remedy}{first}")
            skipped.add(fault)
            report.bad_records.append(fault)

        yield skip
        if new := report.bad_records[before:]:
            noun = "record" if len(new) == 1 else "records"
            logger.warning("{}: skipped {:,} broken {}:\n  {}", self.name, len(new), noun, "\n  ".join(new))


class FileSource(Source):
    """Each file is a shard. Messages call it by its path, or by its entry in `names`."""

    def __init__(self, name: str, options: ReadOptions, paths: list[Path], names: Sequence[str] = ()) -> None:
        self.paths, shards = paths, []
        for path, label in zip(paths, names or map(str, paths), strict=True):
            stamp = _size_and_time(path)
            shards.append(Shard(label, partial(_open_unchanged, path, stamp), stamp[0]))
        super().__init__(name, options, shards, sum(shard.size for shard in shards), None)

    def without(self, held_out: Set[Path]) -> Source:
        names = {path: shard.name for path, shard in zip(self.paths, self._shards, strict=True)}
        kept = [path for path in self.paths if held_out.isdisjoint([path.resolve(), *path.resolve().parents])]
        if len(kept) in (0, len(self.paths)):
            return self
        logger.info(f"{self.name}: {len(self.paths) - len(kept):,} file(s) of --validation_dataset are not trained on")
        return FileSource(self.name, self._options, kept, [names[path] for path in kept])

    def _identify(self, cache_dir: Path | None) -> Any:
        if cache_dir is None:
            return [[format_by_content(path), edge_hash(path)] for path in self.paths]
        # The content hash and the extension settle the format, so a restart need not open the files.
        kinds = ([format_of(path), bool(stem_and_suffix(path.name)[1])] for path in self.paths)
        return list(zip(kinds, content_hashes(self.paths, cache_dir), strict=True))


def _size_and_time(path: Path) -> tuple[int, int]:
    with refuse_unreadable(path):
        status = path.stat()
    return status.st_size, status.st_mtime_ns


@contextmanager
def _open_unchanged(path: Path, stamp: tuple[int, int], context: ReadContext) -> Iterator[Table]:
    """Open a file, and check after every read that nobody has written to it since the source was opened."""

    def check() -> None:
        if _size_and_time(path) != stamp:
            raise UsageError(
                f"{context.name} changed while it was in use; let its writer finish and run the command again, "
                "with --accept_changed_data if a run should go on with the new text"
            )

    context.after_read = check
    try:
        with open_file(path, context) as table:
            yield table
    except UsageError:
        check()  # a file that is being rewritten looks broken
        raise
    check()
