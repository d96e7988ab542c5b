"""Words are split without a model of their language. In a script that has no spaces, each character is a word."""

from collections.abc import Iterator, Sequence

import regex

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_HAS_UNSPACED = regex.compile(f"[{_UNSPACED}]")
_WITH_MARKS = regex.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_BARE = regex.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_MARKS_APART = regex.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+(?:['’.,-][^\W{_UNSPACED}]+)*|\.\.\.|\S")


def words_with_marks(text: str) -> list[str]:
    """Digits and punctuation stay, since they are what tells one record, or one line of code, from another."""
    text = text.lower()
    return text.split() if text.isascii() or not _HAS_UNSPACED.search(text) else _WITH_MARKS.findall(text)


def bare_words(text: str) -> list[str]:
    """Punctuation goes, since test data is often tokenised or quoted in another way than its source."""
    return _BARE.findall(text.lower())


def words_and_marks(text: str) -> list[str]:
    return _MARKS_APART.findall(text)


def is_mostly_unspaced(words: Sequence[str]) -> bool:
    return 2 * len(_HAS_UNSPACED.findall("".join(words))) > len(words)


def ngrams(words: Sequence[str], size: int) -> Iterator[str]:
    return map(" ".join, zip(*(words[start:] for start in range(size)), strict=False))
