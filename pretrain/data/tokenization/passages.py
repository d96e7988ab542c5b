"""Cutting a long document into passages that tokenise as the whole does."""

import re
from collections.abc import Iterator

# Best first. A tokenizer may join whitespace to the whitespace or the punctuation before it, but not a lone space.
_CUTS = (re.compile(r"(?<=\S) (?=\S)"), re.compile(r"(?<=\S)\s"), re.compile(r"(?<=\w)[^\w']"))


def passages(document: str, length: int) -> Iterator[str]:
    """Parts of at most `length` characters that join up to `document`. Whitespace goes with the part after a cut."""
    start = 0
    while len(document) - start > length:
        matches = (cut.search(document, start + (length + 1) // 2, start + length) for cut in _CUTS)
        end = next((match.start() for match in matches if match), start + length)
        yield document[start:end]
        start = end
    yield document[start:]
