"""Files that are often given as data, but hold no plain text, are known by their magic bytes."""

import re

_NOT_TEXT = {
    rb"PK\x03\x04": "a zip archive or an office document; unpack it, or save it as CSV or plain text",
    rb"\xd0\xcf\x11\xe0": "an office document; save it as CSV or plain text",
    rb"\0{16}": "a binary file, or the zero bytes that a crash leaves; copy or download it again",
    rb"%PDF-\d": "a PDF; extract its text first",
    rb"\{\\rtf1": "an RTF document; save it as plain text",
    rb"(?s).{257}ustar(?:\x00|  \x00)": "a tar archive; unpack it and name the folder",
    rb"version https://git-lfs\S+\r?\noid ": "a Git LFS pointer, not the data; run `git lfs pull`",
}


def why_not_text(head: bytes) -> str | None:
    """Say what such a file is, with the remedy."""
    return next((description for magic, description in _NOT_TEXT.items() if re.match(magic, head)), None)
