"""Parquet and Arrow, a batch at a time and only the columns asked for."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pretrain.data.reading.formats.compression import byte_chunks, compression_of
from pretrain.data.reading.formats.table import Record, Table, table_of
from pretrain.data.reading.options import Reading
from pretrain.errors import UsageError

_BATCH_ROWS = 1024
_BATCH_BYTES = 4 << 20


@contextmanager
def columnar_table(path: Path, reading: Reading) -> Iterator[Table]:
    try:
        with ExitStack() as stack:
            size = path.stat().st_size
            file: Any = stack.enter_context(path.open("rb"))
            if compression_of(file.peek(16)):  # both formats need to seek
                file = stack.enter_context(tempfile.TemporaryFile())
                file.writelines(byte_chunks(path, reading))
                file.seek(0)
            reader = _Parquet(file) if file.read(4) == b"PAR1" else _Arrow(file)

            def records(columns: Sequence[str]) -> Iterator[Record]:
                number = 1
                for batch, share in reader.batches(list(columns)):
                    reading.reached(int(size * share))
                    yield from enumerate(batch.to_pylist(), number)
                    number += batch.num_rows

            textual = [field.name for field in reader.schema if _holds_text(field.type)]
            first_rows = (row for batch, _ in reader.batches(textual) for row in batch.to_pylist())
            sample = table_of(enumerate(islice(first_rows, _BATCH_ROWS) if textual else [])).sample
            is_empty = bool(textual) and not sample
            yield Table(reader.schema.names, sample, records, "row", is_empty, _class_names(reader.schema))
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UsageError(
            f"{reading.name} can't be read as Parquet or Arrow ({error}); if it is cut off, copy or download it again"
        ) from None


def _class_names(schema: Any) -> dict[str, list[str]]:
    """`datasets` stores a ClassLabel as a number, and notes the names in the schema."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        items = {name: x[0] if isinstance(x, list) else x.get("feature", x) for name, x in features.items()}
        return {name: list(map(str, x["names"])) for name, x in items.items() if x.get("_type") == "ClassLabel"}
    except (LookupError, TypeError, ValueError, AttributeError):
        return {}


def _holds_text(kind: Any) -> bool:
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    return kind in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())


class _Parquet:
    def __init__(self, file: Any) -> None:
        # Without a buffer size, a whole row group is read at once, and some files are a single one.
        self._file = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        self.schema = self._file.schema_arrow

    def batches(self, columns: list[str]) -> Iterator[tuple[Any, float]]:
        """Each batch, with the share of the file that is read after it."""
        metadata = self._file.metadata
        done = 0
        for index in range(metadata.num_row_groups):
            group = metadata.row_group(index)
            rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size))
            for batch in self._file.iter_batches(rows, [index], columns, use_threads=False):
                done += batch.num_rows
                yield batch, done / max(1, metadata.num_rows)


class _Arrow:
    """Arrow's file format (Feather), or the stream format that `datasets` writes."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._size = file.seek(0, 2)
        self.schema = self._open().schema

    def _open(self) -> Any:
        self._file.seek(0)
        is_stream = self._file.read(6) != b"ARROW1"
        self._file.seek(0)
        return pa.ipc.open_stream(self._file) if is_stream else pa.ipc.open_file(self._file)

    def batches(self, columns: list[str]) -> Iterator[tuple[Any, float]]:
        reader = self._open()
        if isinstance(reader, pa.ipc.RecordBatchFileReader):
            count = reader.num_record_batches
            stored = ((reader.get_batch(index), (index + 1) / count) for index in range(count))
        else:
            stored = ((batch, self._file.tell() / self._size) for batch in reader)
        for batch, share in stored:
            batch = batch.select(columns)
            rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES * batch.num_rows // max(1, batch.nbytes))
            for start in range(0, batch.num_rows, rows):
                yield batch.slice(start, rows), share
