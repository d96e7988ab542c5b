"""Scores and BM25 count the words of any script, with the English ones cut to their Porter stems."""

import unicodedata
from collections.abc import Callable
from functools import cache, lru_cache

import regex

# Scripts without spaces count by character. rouge-score's own tokenizer drops all but a to z and the digits.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_WORD = regex.compile(rf"(?=[\p{{L}}\p{{N}}]){_UNSPACED}\p{{M}}*|(?:(?!{_UNSPACED})[\p{{L}}\p{{N}}]\p{{M}}*)+")


def words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).lower())


def spaced(text: str) -> str:
    """Put spaces round each character of a script that has none."""
    return regex.sub(rf"{_UNSPACED}\p{{M}}*", r" \g<0> ", text)


def stems(text: str) -> list[str]:
    """ASCII text gets the tokens of rouge-score's own tokenizer with its stemmer."""
    return list(map(_stemmer(), words(text)))


@cache
def _stemmer() -> Callable[[str], str]:
    from rouge_score.tokenizers import DefaultTokenizer  # its NLTK is slow to import

    tokenizer = DefaultTokenizer(use_stemmer=True)
    return lru_cache(2**18)(lambda word: "".join(tokenizer.tokenize(word)) if word.isascii() else word)
