"""One file of a corpus: its format, and its content."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from pretrain.data.reading.formats import compression
from pretrain.data.reading.formats.csv_records import csv_table
from pretrain.data.reading.formats.decoding import text_chunks
from pretrain.data.reading.formats.json_records import json_table
from pretrain.data.reading.formats.table import Table
from pretrain.data.reading.options import Reading

# The values enter stored fingerprints, so they never change.
FORMATS = {
    **dict.fromkeys([".txt", ".text", ".md", ".markdown", ".rst", ".raw", ".tokens"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonlines"], "jsonl"),
    ".json": "json",
    ".csv": "csv",
    **dict.fromkeys([".tsv", ".tab"], "tsv"),
    **dict.fromkeys([".parquet", ".pq", ".arrow", ".feather", ".ipc"], "columnar"),
}
_COLUMNAR_SIGNATURE = re.compile(rb"PAR1\x15|ARROW1\0\0|\xff\xff\xff\xff..\0\0", re.DOTALL)

Content = Table | Iterator[str]  # plain text comes in chunks


def stem_and_suffix(name: str) -> tuple[str, str]:
    """A file's name in lower case, without its compression: Train.JSONL.gz gives train and .jsonl."""
    path = Path(name.lower())
    if path.suffix in compression.SUFFIXES:
        path = Path(path.stem)
    if path.suffix[1:].isdigit():  # a part or a shard, as in corpus.txt.001 and train.1
        inner = Path(path.stem)
        return (inner.stem + path.suffix, inner.suffix) if inner.suffix in FORMATS else (path.name, "")
    return path.stem, path.suffix


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str
    """For messages."""

    @property
    def format(self) -> str:
        return FORMATS.get(stem_and_suffix(self.path.name)[1], "text")

    @property
    def size(self) -> int:
        try:
            return self.path.stat().st_size
        except OSError as error:
            raise compression.unreadable(self.name, error) from None

    @contextmanager
    def open(self, reading: Reading) -> Iterator[Content]:
        with closing(compression.byte_chunks(self.path, reading)) as rest:
            head = next(rest, b"")
            text = text_chunks(chain([head], rest), reading)
            kind = self.format
            if _COLUMNAR_SIGNATURE.match(head) or (kind == "columnar" and not head.startswith(b"version https:")):
                from pretrain.data.reading.formats.columnar import columnar_table

                with columnar_table(self.path, reading) as table:
                    yield table
            elif kind in ("json", "jsonl"):
                yield json_table(text, reading, one_per_line=kind == "jsonl")
            elif kind in ("csv", "tsv"):
                yield csv_table(text, reading, "," if kind == "csv" else "\t")
            else:
                yield text
        reading.reached(self.size)
