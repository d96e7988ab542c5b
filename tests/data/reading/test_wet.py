import gzip

import pytest

PAGES = ["Otters\nThey rest by the river.", "Grüße\nWARC/1.0\n" + "Aus Köln. " * 200_000 + "Ende."]


def record(kind, text):
    content = text.encode()
    head = f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: http://a.example/\r\nContent-Length: {len(content)}\r\n"
    return head.encode() + b"\r\n" + content + b"\r\n\r\n"


RECORDS = [record("warcinfo", "description: pages"), *(record("conversion", page) for page in PAGES)]


def test_a_page_is_a_document(write, read, tmp_path):
    path = write("a.warc.wet", b"".join(RECORDS))
    write("b.warc.wet.gz", b"".join(map(gzip.compress, RECORDS)))
    assert read(tmp_path) == PAGES * 2
    assert read(path, version=1)[0] == "WARC/1.0"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"".join(RECORDS)[:-50], "record 3: the page is shorter"),
        (b"".join(RECORDS[:2]) + RECORDS[2][:30], "damaged WET file"),
        (b"".join(RECORDS[:2]) + b"stray\r\nlines\r\n", "damaged WET file"),
        (b"".join(RECORDS).replace(b"Otters", b"Otters and herons"), "damaged WET file"),
        (record("response", "HTTP/1.1 200 OK\r\n\r\n<html>"), "raw pages"),
    ],
    ids=["cut page", "cut header", "stray lines", "wrong length", "raw"],
)
def test_a_damaged_or_raw_archive_is_refused(write, refusal, content, message):
    assert message in refusal(write("a.warc.wet", content))
