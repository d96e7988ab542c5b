"""A file is opened as a table, in the format that its name or its first bytes give."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

from pretrain.data.reading.formats import compression
from pretrain.data.reading.formats.csv_records import csv_table, holds_table
from pretrain.data.reading.formats.decoding import text_chunks
from pretrain.data.reading.formats.json_records import json_table
from pretrain.data.reading.formats.lines import plain_documents
from pretrain.data.reading.formats.signatures import why_not_text
from pretrain.data.reading.formats.table import Table, table_of
from pretrain.data.reading.formats.wet import WARC_MAGIC, wet_table
from pretrain.data.reading.formats.wiki_dump import OPENING_TAG, wiki_table
from pretrain.data.reading.options import ReadContext, ReadOptions, ReadReport
from pretrain.errors import UsageError

# The values enter stored fingerprints, so they never change.
FORMATS = {
    **dict.fromkeys([".txt", ".text", ".md", ".markdown", ".rst", ".raw", ".tokens"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonlines"], "jsonl"),
    ".json": "json",
    ".csv": "csv",
    **dict.fromkeys([".tsv", ".tab"], "tsv"),
    **dict.fromkeys([".parquet", ".pq", ".arrow", ".feather", ".ipc"], "columnar"),
}
CONLL_SUFFIXES = (".conll", ".conllu", ".conllup", ".bio", ".iob", ".iob2", ".bioes", ".bmes")
_COLUMNAR_MAGIC = re.compile(rb"PAR1\x15|ARROW1\0\0|\xff\xff\xff\xff..\0\0", re.DOTALL)
_JSON_RECORD = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')
_SNIFFED_BYTES = 4096


def stem_and_suffix(name: str) -> tuple[str, str]:
    """Split a file's name, in lower case and without its compression: Train.JSONL.gz gives train and .jsonl."""
    path = Path(name.lower())
    if path.suffix in compression.SUFFIXES:
        path = Path(path.stem)
    if path.suffix[1:].isdigit():  # a part or a shard, as in corpus.txt.001 and train.1
        inner = Path(path.stem)
        return (inner.stem + path.suffix, inner.suffix) if inner.suffix in FORMATS else (path.name, "")
    return path.stem, path.suffix


def format_of(path: Path) -> str:
    return FORMATS.get(stem_and_suffix(path.name)[1], "text")


def format_by_content(path: Path) -> str:
    """Return the format that a file is read in, which for plain text takes a look at its start."""
    if format_of(path) != "text":
        return format_of(path)
    context = ReadContext(str(path), ReadOptions(), ReadReport(), {})
    with closing(compression.byte_chunks(path, context, _SNIFFED_BYTES)) as chunks:
        return _sniff(path, next(chunks, b""))


def _sniff(path: Path, head: bytes) -> str:
    """Tell plain text from a WikiExtractor dump, and from JSON that was saved with no extension."""
    if OPENING_TAG.match(_ascii_start(head)):
        return "wikiextractor"
    return "jsonl" if _JSON_RECORD.match(_ascii_start(head)) and not stem_and_suffix(path.name)[1] else "text"


def _ascii_start(head: bytes) -> str:
    """Keep a file's first ASCII characters, which are the same in any encoding once zero bytes are dropped."""
    return head[:_SNIFFED_BYTES].replace(b"\0", b"").decode("ascii", "ignore").lstrip()


def text_table(chunks: Iterator[str], context: ReadContext) -> Table:
    """Read plain text as a table of one column, `text`."""
    records = ((number, {"text": text}) for number, text in plain_documents(chunks, context))
    return table_of(records, ["text"], is_plain_text=True)


@contextmanager
def open_file(path: Path, context: ReadContext) -> Iterator[Table]:
    def reread() -> Iterator[str]:
        again = replace(context, report=ReadReport())
        return text_chunks(compression.byte_chunks(path, again), again)

    with closing(compression.byte_chunks(path, context)) as rest:
        head, kind = next(rest, b""), format_of(path)
        kind = _sniff(path, head) if kind == "text" else kind
        is_open = context.options.version > 1 and (context.options.documents == "auto" or context.wants_columns)
        if kind == "text" and is_open and _JSON_RECORD.match(_ascii_start(head)):
            kind = "jsonl"
        if WARC_MAGIC.match(head) and context.options.version > 1:
            yield wet_table(chain([head], rest), context.name)
            return
        if description := why_not_text(head):
            raise UsageError(f"{context.name} is {description}")
        text = text_chunks(chain([head], rest), context)
        if kind in ("text", "tsv") and not _COLUMNAR_MAGIC.match(head):
            start = next(text, "")
            is_table = kind == "tsv" or (context.options.version > 1 and holds_table(start, context))
            is_table = is_table and not (context.is_plain_text and context.is_plain_text(start))
            text, kind = chain([start], text), "tsv" if is_table else "text"
        if _COLUMNAR_MAGIC.match(head) or kind == "columnar":
            from pretrain.data.reading.formats.columnar import columnar_table

            with columnar_table(path, context) as table:
                yield table
        elif kind in ("json", "jsonl"):
            yield json_table(text, context, one_per_line=kind == "jsonl")
        elif kind in ("csv", "tsv"):
            yield csv_table(text, context, "," if kind == "csv" else "\t", reread)
        elif kind == "wikiextractor":
            yield wiki_table(text, context.name)
        else:
            yield text_table(text, context)
