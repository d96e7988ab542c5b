import bz2
import gzip
import io
import json
import lzma
import random
import tarfile
import tracemalloc

import pytest
import zstandard

from pretrain.data.reading import ReadOptions, ReadReport, open_corpus
from pretrain.data.reading.formats import lines
from pretrain.data.reading.formats.compression import CHUNK_BYTES
from pretrain.errors import UsageError

COMPRESSORS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstandard.compress}


def test_only_lf_crlf_and_cr_end_a_line(write, read):
    path = write("a.txt", "one\u2028a\u2029b\r\ntwo\x0cc\x0bd\x85e\x1cf\rthree\nfour\x1a")
    assert read(path) == ["one\u2028a\u2029b", "two\x0cc\x0bd\x85e\x1cf", "three", "four"]


def test_documents_are_trimmed_and_composed_and_blanks_counted(write, read, log):
    report = ReadReport()
    path = write("a.txt", "\ufeff  cafe\u0301\u3000\n\n \t\n\ufeff\n\ufeff<mask> stays\xa0\n")
    assert read(path, report=report) == ["café", "<mask> stays"]
    assert report == ReadReport(documents=2, blank=3, bytes_read=path.stat().st_size)
    assert "skipped 3 blank" in log[-1]


@pytest.mark.parametrize(
    ("documents", "expected"),
    [("line", ["a", "b", "c"]), ("paragraph", ["a\n  b", "c"]), ("file", ["a\n  b\n \n\nc"])],
)
def test_units(write, read, documents, expected):
    assert read(write("a.txt", "\r\na\r\n\ufeff  b\r\n \r\n\r\nc\r\n"), documents=documents) == expected


@pytest.mark.parametrize("offset", range(4))
def test_a_chunk_may_end_inside_a_character_or_a_line_end(write, read, offset):
    long = "x" * (CHUNK_BYTES - offset - 1)
    assert read(write("a.txt", f"{long}€\r\nnext"), documents="paragraph") == [f"{long}€\nnext"]


@pytest.mark.parametrize("content", ["", "\n  \n\t\n", "\ufeff"])
def test_a_source_without_documents_is_named(write, refusal, content):
    assert "nothing.txt holds no documents" in refusal(write("nothing.txt", content))


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files(write, read, refusal, suffix):
    compress = COMPRESSORS[suffix]
    joined = compress(b"one\n") + compress(b"two\n") + compress(b"three\n")
    assert read(write(f"A.TXT{suffix.upper()}", joined)) == ["one", "two", "three"]
    assert read(write("unmarked.txt", joined)) == ["one", "two", "three"]
    assert read(write(f"unpacked.txt{suffix}", "one")) == ["one"]
    assert f"cut.txt{suffix} is a damaged or cut-off" in refusal(write(f"cut.txt{suffix}", joined[:-3]))
    assert "damaged" in refusal(write(f"bad.txt{suffix}", joined[:10] + b"\xff" * 40))


def tar_archive():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (random.Random(0).randbytes(5000), "binary"),
        (bytes(5000), "binary"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + b"abc" * 99, "binary"),
        (b"PK\x03\x04rest", "zip"),
        (b"%PDF-1.7\nrest", "PDF"),
        (tar_archive(), "tar archive"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.bin"])
def test_what_is_not_text_is_refused(write, refusal, name, content, cause):
    message = refusal(write(name, content))
    assert name in message and cause in message


def test_a_hole_in_a_file_is_a_broken_record(write, refusal):
    assert "line 201: it holds zero bytes" in refusal(write("a.txt", b"some text\n" * 200 + bytes(64) + b"\nend"))


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.txt", "ok\n" + "é" * 600, {}),
        ("a.txt", "ok\n\n" + "line\n" * 300, {"documents": "paragraph"}),
        ("a.txt", "line\n" * 300, {"documents": "file"}),
        ("a.json", '["ok", "' + "x" * 2000, {}),
        ("a.csv", 'id,text\n1,"open\n' + "2,more\n" * 300, {}),
    ],
    ids=["line", "paragraph", "file", "json", "csv"],
)
def test_the_size_limit(write, refusal, monkeypatch, name, content, options):
    monkeypatch.setattr(lines, "MAX_RECORD_BYTES", 1000)
    assert "past the limit" in refusal(write(name, content), **options)


@pytest.mark.full
def test_an_endless_line_is_refused_in_bounded_memory(write, refusal):
    path = write("a.txt.zst", zstandard.compress(b"x" * (1 << 24)) * 4096)  # 64 GB
    tracemalloc.start()
    message = refusal(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "line 1" in message and "256 MB" in message
    assert peak < 400 << 20


@pytest.mark.parametrize(
    ("name", "opening", "record", "closing"),
    [
        ("a.txt", "", "{}\n", ""),
        ("a.json", "[", '{{"text": "{}"}},', "null]"),
        ("a.jsonl", "", '{{"text": "{}"}}\n', ""),
        ("a.csv", "text\n", "{}\n", ""),
    ],
)
def test_memory_does_not_grow_with_the_file(write, name, opening, record, closing):
    path = write(name, opening + record.format("word " * 2000) * 5000 + closing)
    tracemalloc.start()
    count = sum(1 for _ in open_corpus(str(path), None, ReadOptions()).train.documents())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 5000
    assert peak < path.stat().st_size / 2


@pytest.mark.parametrize(
    "options", [{"documents": "page"}, {"encoding": "klingon"}, {"encoding": "rot13"}, {"max_bad_records": -1}]
)
def test_bad_options_name_their_flag(options):
    with pytest.raises(UsageError, match=f"--{next(iter(options))}"):
        ReadOptions(**options)


ARTICLES = {
    "Tide": "A tide is the rise of the sea.\nMost coasts have two.",
    "Stub": "",
    'A & "B"': "Kelp is a seaweed.",
}
WIKI_DUMPS = {
    "doc": "".join(
        f'<doc id="7" url="https://example.org/wiki?curid=7" title="{title}">\n{title}\n\n{text}\n\n</doc>\n'
        for title, text in ARTICLES.items()
    ),
    "json": "".join(json.dumps({"id": "7", "title": title, "text": text}) + "\n" for title, text in ARTICLES.items()),
}


@pytest.mark.parametrize("kind", WIKI_DUMPS)
@pytest.mark.parametrize(
    ("suffix", "encoding"), [("", "utf-8"), (".bz2", "utf-8"), (".gz", "utf-8-sig"), ("", "utf-16")]
)
def test_a_wikiextractor_dump_gives_its_articles_alone(write, read, tmp_path, kind, suffix, encoding):
    write(f"AA/wiki_00{suffix}", COMPRESSORS.get(suffix, bytes)(WIKI_DUMPS[kind].encode(encoding)))
    assert read(tmp_path) == [text for text in ARTICLES.values() if text]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (WIKI_DUMPS["doc"][:-8], "line 14: this article has no </doc>"),
        (WIKI_DUMPS["doc"].replace("</doc>", "", 1), "line 1: this article has no </doc>"),
        (WIKI_DUMPS["doc"] + "More text", "line 20: this text lies outside"),
        (WIKI_DUMPS["json"][:-8], "line 3: not valid JSON"),
    ],
    ids=["cut", "unclosed", "outside", "cut json"],
)
def test_a_broken_dump_is_named(write, refusal, content, cause):
    assert cause in refusal(write("wiki_00", content))


def test_json_lines_are_read_as_such_under_any_name(write, read):
    line = '{"text": "one"}'
    assert read(write("wiki_00", line)) == read(write("a.txt", line), documents="auto") == ["one"]
    assert read(write("a.txt", line), documents="line") == [line]
    assert read(write("array", f"[{line}]")) == read(write("part.1", line)) == ["one"]
    assert read(write("notes", "{braces} and [brackets]"), documents="auto") == ["{braces} and [brackets]"]


@pytest.mark.parametrize("content", ["", "new\n" * CHUNK_BYTES], ids=["emptied", "rewritten"])
def test_a_file_that_changes_while_it_is_read_is_refused(write, content):
    documents = open_corpus(str(write("a.txt", "old\n" * (CHUNK_BYTES // 3))), None, ReadOptions()).train.documents()
    seen = {next(documents)}
    write("a.txt", content)
    with pytest.raises(UsageError, match=r"a\.txt changed while it was in use"):
        seen.update(documents)
    assert seen == {"old"}
