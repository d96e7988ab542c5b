"""Users' text, made fit for a table cell, a label or a proto."""

import json
import unicodedata
from typing import Any


def one_line(value: Any) -> str:
    """A string as it is and any other value as JSON, with escapes for line breaks and control characters."""
    text = _encodable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Zl", "Zp") else char for char in text)


def _encodable(text: str) -> str:
    """`text` as valid Unicode. A path holds the bytes that the locale can't decode as lone surrogates."""
    try:
        return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
    except UnicodeEncodeError:
        return text.encode("utf-8", "backslashreplace").decode()
