"""Hard-wrapped text is known by its line breaks: they fall at one margin, and in the middle of sentences."""

import re
from itertools import pairwise

_SAMPLE_CHARACTERS = 200_000
_NARROWEST, _WIDEST = 30, 135
_MOST_LINES = 200  # of a paragraph; more are a list
_LONGEST_WORD = 15  # Chinese and Japanese have no spaces
_ENDS_A_SENTENCE = re.compile(r"""[.!?:…。！？؟।][\s"'”’»«“」』)\]*_`]*$""")


def is_hard_wrapped(start: str) -> bool:
    """Judge by the paragraphs of several lines, since the others are read the same either way."""
    blocks = re.split(r"\n\s*\n", start[:_SAMPLE_CHARACTERS].strip())
    paragraphs = [[line.rstrip() for line in block.split("\n")] for block in blocks if "\n" in block]
    # Code, tables and lists may take up most of a README.
    wrapped = [line for lines in paragraphs if _is_wrapped(lines) for line in lines]
    return len(wrapped) > 2 and 3 * sum(map(len, wrapped)) > sum(len(line) for lines in paragraphs for line in lines)


def _is_wrapped(lines: list[str]) -> bool:
    breaks = len(lines) - 1
    margin = max(map(len, lines))
    if not (_NARROWEST <= margin <= _WIDEST and breaks < _MOST_LINES and _ENDS_A_SENTENCE.search(lines[-1])):
        return False
    next_words = ((line, below.split()[0][:_LONGEST_WORD]) for line, below in pairwise(lines))
    full = [line for line, word in next_words if len(line) + 1 + len(word) > 0.9 * margin and "\t" not in line.lstrip()]
    return 4 * len(full) >= 3 * breaks and 2 * sum(not _ENDS_A_SENTENCE.search(line) for line in full) >= breaks
