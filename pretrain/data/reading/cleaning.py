"""The one form that every text takes, whatever file it came from."""

from unicodedata import normalize

from pretrain.data.reading.formats.lines import BYTE_ORDER_MARK
from pretrain.data.reading.formats.table import Broken

_PADDING = BYTE_ORDER_MARK + "".join(filter(str.isspace, map(chr, range(0x3001))))
_HOLE = "\0" * 16  # what a crash or an unfinished download leaves in a file


def cleaned(text: str, encoding: str | None) -> str | Broken:
    """Trimmed and in NFC. `encoding` is the one that the user named."""
    if _HOLE in text:
        return Broken("it holds zero bytes, not text")
    if text.isascii():
        return text.strip()
    try:
        text.encode()
    except UnicodeEncodeError:  # lone surrogates, from undecodable bytes or from half of a JSON escape
        if encoding:
            return Broken(f"it has bytes or escapes that are not valid text in --encoding {encoding}")
        return Broken(
            "it has bytes or escapes that are not valid in the encoding of the rest (--encoding names another)"
        )
    return normalize("NFC", text.strip(_PADDING))
