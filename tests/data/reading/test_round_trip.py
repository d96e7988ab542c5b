"""Any list of documents written in any supported format reads back the same."""

import bz2
import csv
import gzip
import io
import json
import lzma
import unicodedata

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstandard.compress}
AWKWARD = [*"\",;|\t\n\\' #{}[]é中\u2028\x85\x0c", '""', "null", "NaN", "007", "text", "sep=;", "e\u0301", "😀"]
PIECES = st.one_of(
    st.sampled_from(AWKWARD), st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="\ufeff")
)


def documents_of(pieces, tidy=str):
    texts = st.lists(pieces, min_size=1, max_size=12).map("".join).map(tidy)
    return st.lists(texts.map(lambda text: unicodedata.normalize("NFC", text.strip())).filter(bool), min_size=1)


def without_blank_lines(text):
    return "\n".join(line for line in text.split("\n") if line.strip())


def delimited(separator, columns, quoting=csv.QUOTE_MINIMAL):
    def render(documents):
        buffer = io.StringIO()
        writer = csv.DictWriter(
            buffer, columns, delimiter=separator, lineterminator="\n", quoting=quoting, extrasaction="ignore"
        )
        writer.writeheader()
        writer.writerows(rows(documents))
        return buffer.getvalue()

    return render


def rows(documents):
    return [{"id": number, "text": text} for number, text in enumerate(documents)]


def write_stream(table, sink):
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=3)


ANY = documents_of(PIECES)
TEXT_FORMATS = {
    "line.txt": ("\n".join, documents_of(PIECES, lambda text: text.replace("\n", " "))),
    "paragraph.txt": ("\n\n".join, documents_of(PIECES, without_blank_lines)),
    "file.txt": ("".join, ANY.map(lambda documents: documents[:1])),
    "raw.jsonl": (lambda texts: "\n".join(json.dumps(row, ensure_ascii=False) for row in rows(texts)), ANY),
    "escaped.jsonl": (lambda texts: "\n".join(map(json.dumps, rows(texts))), ANY),
    "objects.json": (lambda texts: json.dumps(rows(texts), ensure_ascii=False, indent=1), ANY),
    "strings.json": (json.dumps, ANY),
    "commas.csv": (delimited(",", ["id", "text"]), ANY),
    "semicolons.csv": (delimited(";", ["text", "id"], csv.QUOTE_ALL), ANY),
    "alone.csv": (delimited(",", ["text"]), ANY),
    "tabs.tsv": (delimited("\t", ["id", "text"]), ANY),
    "alone.tsv": (delimited("\t", ["text"]), ANY),
}
BINARY_FORMATS = {"a.parquet": pa.parquet.write_table, "a.feather": pa.feather.write_feather, "a.arrow": write_stream}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("round_trip")


@pytest.mark.parametrize("name", TEXT_FORMATS)
@given(
    data=st.data(),
    suffix=st.sampled_from(list(COMPRESSORS)),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_text_formats(folder, read, name, data, suffix, encoding, line_end):
    render, strategy = TEXT_FORMATS[name]
    documents = data.draw(strategy)
    path = folder / (name + suffix)
    path.write_bytes(COMPRESSORS[suffix](render(documents).replace("\n", line_end).encode(encoding)))
    assert read(path, documents=name.removesuffix(".txt") if name.endswith(".txt") else "line") == documents


@pytest.mark.parametrize("name", BINARY_FORMATS)
@given(documents=documents_of(PIECES | st.sampled_from("\r\0\x1a")), suffix=st.sampled_from(list(COMPRESSORS)))
def test_binary_formats(folder, read, name, documents, suffix):
    buffer = io.BytesIO()
    BINARY_FORMATS[name](pa.Table.from_pylist(rows(documents)), buffer)
    path = folder / (name + suffix)
    path.write_bytes(COMPRESSORS[suffix](buffer.getvalue()))
    assert read(path) == documents
