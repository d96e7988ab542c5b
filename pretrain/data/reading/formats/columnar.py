"""Parquet and Arrow files are read a batch at a time, and only the columns asked for."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pretrain.data.reading.formats.compression import MAGIC, byte_chunks
from pretrain.data.reading.formats.table import Fields, Table, table_of
from pretrain.data.reading.options import ReadContext
from pretrain.errors import UsageError

_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())


@contextmanager
def columnar_table(path: Path, context: ReadContext) -> Iterator[Table]:
    def rows(columns: Sequence[str]) -> Iterator[Fields]:
        reader, done = _open(file), 0
        total = reader.metadata.num_rows if isinstance(reader, pq.ParquetFile) else 0
        for batch in _batches(reader, list(columns)):
            done += batch.num_rows
            # Parquet is read column by column, so the position in the file says little.
            context.advance(size * done // total if total else min(file.tell(), size))
            step = _batch_rows(batch.num_rows, batch.nbytes)
            for start in range(0, batch.num_rows, step):
                yield from batch.slice(start, step).to_pylist()

    try:
        with ExitStack() as stack:
            size = path.stat().st_size
            file: Any = stack.enter_context(path.open("rb"))
            if MAGIC.match(file.peek(16)):  # both formats need to seek
                file = stack.enter_context(tempfile.TemporaryFile())
                file.writelines(byte_chunks(path, context))
            reader = _open(file)
            schema = reader.schema_arrow if isinstance(reader, pq.ParquetFile) else reader.schema
            types = (field.type.value_type if pa.types.is_dictionary(field.type) else field.type for field in schema)
            textual = [name for name, kind in zip(schema.names, types, strict=True) if kind in _TEXT_TYPES]
            sampled = textual
            if context.wants_columns and context.options.version > 1:
                sampled = [x.name for x in schema if x.name in textual or not _holds_bytes(x.type)]
            sample = table_of(enumerate(rows(sampled))).sample if sampled else []
            table = Table(schema.names, sample, lambda columns: enumerate(rows(columns), 1), unit="row")
            yield replace(table, is_empty=bool(sampled) and not sample, class_names=_class_names(schema))
            context.advance(size)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UsageError(
            f"{context.name} can't be read as Parquet or Arrow ({error}); if it is cut off, copy or download it again"
        ) from None


def _holds_bytes(kind: pa.DataType) -> bool:
    """Tell whether a type holds bytes at any depth, as images and audio do."""
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return kind in (pa.binary(), pa.large_binary()) or any(map(_holds_bytes, inner))


def _open(file: Any) -> Any:
    """Open Parquet, Arrow's file format (Feather), or the stream format that `datasets` writes."""
    file.seek(0)
    if file.peek(6).startswith(b"PAR1"):
        # Without a buffer size, a whole row group is read at once, and some files are a single one.
        return pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    return pa.ipc.open_file(file) if file.peek(6).startswith(b"ARROW1") else pa.ipc.open_stream(file)


def _batches(reader: Any, columns: list[str]) -> Iterator[Any]:
    if isinstance(reader, pq.ParquetFile):
        for index, group in enumerate(map(reader.metadata.row_group, range(reader.num_row_groups))):
            rows = _batch_rows(group.num_rows, group.total_byte_size)
            yield from reader.iter_batches(rows, [index], columns, use_threads=False)
    else:
        is_stream = isinstance(reader, pa.ipc.RecordBatchStreamReader)
        stored = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        yield from (batch.select(columns) for batch in stored)


def _batch_rows(rows: int, size: int) -> int:
    """Return how many rows, up to 1,024, make a batch of about 4 MB."""
    return min(1024, 1 + (4 << 20) * rows // max(1, size))


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Return the names of each ClassLabel column, which `datasets` notes in the schema."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        items = {name: x[0] if isinstance(x, list) else x.get("feature", x) for name, x in features.items()}
        return {name: list(map(str, x["names"])) for name, x in items.items() if x.get("_type") == "ClassLabel"}
    except (LookupError, TypeError, ValueError, AttributeError):
        return {}
