"""A document is judged by its language, with langid (Lui and Baldwin, 2012), and by datatrove's rules for web text.

The rules are Gopher's (Rae et al., 2021) and FineWeb's (Penedo et al., 2024).
"""

import difflib
from collections.abc import Sequence
from functools import cache
from typing import Any

from pretrain.data.cleaning.words import is_mostly_unspaced, words_and_marks
from pretrain.errors import UsageError

_JUDGED_CHARACTERS = 2000


def language_of(text: str) -> str:
    """Judge by the middle of a long text, since a page begins and ends with its menus."""
    import py3langid

    start = max(0, (len(text) - _JUDGED_CHARACTERS) // 2)
    return str(py3langid.classify(text[start : start + _JUDGED_CHARACTERS])[0])


def check_languages(codes: Sequence[str]) -> None:
    import py3langid

    known = sorted(code for code, _ in py3langid.rank("Any text will do."))
    for code in (code for code in codes if code not in known):
        nearest = difflib.get_close_matches(code[:2], known, n=1, cutoff=1)
        remedy = f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(known)}"
        raise UsageError(f"--language has no {code!r}; {remedy}")


def broken_web_rule(text: str, language: str) -> str | None:
    """Name the first rule that the text breaks. Stop words and word lengths don't count in every language."""
    from datatrove.data import Document

    document = Document(text, "")
    for rules in _web_rules(language == "en", is_mostly_unspaced(words_and_marks(text[:_JUDGED_CHARACTERS]))):
        if (verdict := rules.filter(document)) is not True:
            return str(verdict[1])
    return None


@cache
def _web_rules(is_english: bool, is_unspaced: bool) -> list[Any]:
    from datatrove.pipeline.filters import FineWebQualityFilter, GopherQualityFilter, GopherRepetitionFilter

    lifted: dict[str, Any] = {} if is_english else {"min_stop_words": None}
    lifted |= {"min_avg_word_length": None} if is_unspaced else {}
    words = _word_tokenizer()
    return [
        GopherRepetitionFilter(language=words),
        GopherQualityFilter(language=words, **lifted),
        FineWebQualityFilter(language=words),
    ]


@cache
def _word_tokenizer() -> Any:
    """datatrove's own tokenizers need spaCy, and one more package for each script."""
    from datatrove.utils.word_tokenizers import WordTokenizer

    methods = {"word_tokenize": staticmethod(words_and_marks), "sent_tokenize": None, "span_tokenize": None}
    return type("Words", (WordTokenizer,), methods)()
