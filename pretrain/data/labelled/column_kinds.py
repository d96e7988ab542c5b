"""A column's kind follows from the majority of its first cells, and its likely role from its name."""

import re
from collections import Counter
from collections.abc import Sequence
from enum import Enum
from typing import Any

from pretrain.data.labelled.cells import is_missing, is_number, truth_value, whole_number, written_list
from pretrain.data.reading.formats.table import folded
from pretrain.data.reading.text_column import count_words

_WORDS_OF_PROSE = 3
_FEW_GRADES, _FEW_NAMES, _MANY_PHRASES = 11, 3, 30


def _ending_in(words: str) -> re.Pattern[str]:
    return re.compile(rf"(.* )?({words})( ?\d+)?")


_ID = _ending_in("ids?|idx|index|[gu]?uid|[dpq]id|docid|hash|unnamed:")
_METADATA = _ending_in(
    "meta|metadata|url|link|date|time|timestamp|utc|year|created|updated|(created|updated) (at|by)|authors?|username|"
    "(user|screen|file) name|annotator|worker|langs?|split|filename|path|location|licen[cs]e|count|votes|length|"
    "country|city|region|publisher|journal|venue|reviewer|lemma"
)
_METADATA_OR_TEXT = _ending_in("source|user|set|dataset|file|genre|domain|site|subreddit|language|version|page|rank")
_UNCLEAR = "example very unclear"  # GoEmotions marks its rows with this beside their labels
TEXT_NAME = _ending_in(
    "q|search|text|query|question|title|headline|sentence|passage|premise|hypothesis|claim|aspect|term|keyword"
)
CLASS_NAME = _ending_in(
    "labels?|class(es)?|categor(y|ies)|targets?|tags?|sentiment|emotions?|topics?|intent|stance|polarity|judge?ment|"
    "verdict|relevance|relevant|duplicate|match"
)
SCORE_NAME = _ending_in("labels?|targets?|score|rating|stars|grade|similarity|relatedness|relevance")
_DERIVED = re.compile(r"(binary )?parse|original|tokeni[sz]ed|tokens|lemmas?|scores|text|names?|str|string")


class Kind(Enum):
    EMPTY = "nothing"
    PROSE = "text"
    LIST = "lists"
    BINARY = "0 and 1"
    WHOLE = "whole numbers"
    FRACTION = "numbers"
    NAME = "names"


def kind_of(name: str, values: Sequence[Any]) -> Kind:
    filled = [value for value in values if _cell_kind(value) is not Kind.EMPTY]
    if not filled:
        return Kind.EMPTY
    counts = Counter(map(_cell_kind, filled))
    if 2 * counts[Kind.BINARY] > len(filled):
        return Kind.BINARY
    if 2 * (counts[Kind.BINARY] + counts[Kind.WHOLE] + counts[Kind.FRACTION]) > len(filled):
        return Kind.FRACTION if counts[Kind.FRACTION] else Kind.WHOLE
    if 2 * counts[Kind.LIST] > len(filled):
        return Kind.LIST
    # Search queries are short, but unlike labels they vary, and unlike people's names they are in lower case.
    phrases = {x for x in filled if isinstance(x, str) and x[0].islower() and (" " in x or x.isalpha())}
    are_queries = len(phrases) > min(_MANY_PHRASES, len(filled) / 4 + 2)
    is_prose = mean_words(filled) >= _WORDS_OF_PROSE or 2 * counts[Kind.PROSE] > len(filled)
    return Kind.PROSE if is_prose or are_queries or TEXT_NAME.fullmatch(folded(name)) else Kind.NAME


def mean_words(values: Sequence[Any]) -> float:
    counts = [count_words(value) for value in values if value]
    return sum(counts) / max(1, len(counts))


def is_id(name: str) -> bool:
    return bool(_ID.fullmatch(folded(re.sub("(?<=[a-z])(?=I[Dd]$)", " ", name))))


def is_metadata(name: str, values: Sequence[Any]) -> bool:
    """A column such as `source` names where a row is from, unless it holds whole texts."""
    if is_id(name) or folded(name) == _UNCLEAR:
        return True
    if _METADATA.fullmatch(folded(name)):
        return (
            not {"0", "1"} <= {str(value) for value in values} <= {"-1", "0", "1"}
        )  # or it is a label, such as `link`
    return bool(_METADATA_OR_TEXT.fullmatch(folded(name))) and not is_running_text(values)


def is_running_text(values: Sequence[Any]) -> bool:
    """Labels and sources can be phrases too, but those repeat."""
    return mean_words(values) >= _WORDS_OF_PROSE and is_varied(values)


def is_varied(values: Sequence[Any]) -> bool:
    filled = [str(value) for value in values if value]
    return 2 * len(set(filled)) > len(filled)


def could_judge(kind: Kind, values: Sequence[Any]) -> bool:
    """Tell whether a column could say which pairs match, whatever its name."""
    most = {Kind.WHOLE: _FEW_GRADES, Kind.NAME: _FEW_NAMES}.get(kind, 0)
    distinct = len(set(map(str, values)))
    return kind in (Kind.BINARY, Kind.FRACTION) or (1 < distinct <= most and distinct < len(values))


def repeats(name: str, values: Sequence[Any], used_name: str, used_values: Sequence[Any]) -> bool:
    """Tell whether a column says what a used one does: its parse tree, its tokens, or the names of its numbers."""
    own, other = folded(name), folded(used_name)
    if own.startswith(f"{other} ") and _DERIVED.fullmatch(own.removeprefix(f"{other} ")):
        return not own.endswith(" text") or bool(CLASS_NAME.fullmatch(other))
    pairs = [(_letters(x), _letters(y)) for x, y in zip(values, used_values, strict=True)]
    distinct = len(set(pairs))
    is_one_to_one = distinct == len({x for x, _ in pairs}) == len({y for _, y in pairs})
    is_same = 2 * sum(x == y and len(x) > 8 for x, y in pairs) > len(pairs)
    return is_same or (is_one_to_one and 2 <= distinct <= len(pairs) / 2 and bool(CLASS_NAME.fullmatch(other)))


def _letters(value: Any) -> str:
    return re.sub(r"[^\w-]", "", str(value)).casefold()


def _cell_kind(value: Any) -> Kind:
    if isinstance(value, dict):
        return Kind.PROSE if count_words(value) >= _WORDS_OF_PROSE else Kind.NAME if value else Kind.EMPTY
    if isinstance(value, list):
        return Kind.LIST if value else Kind.EMPTY
    text = "" if value is None else str(value).strip()[:2000]
    if text in ("", "[]") or is_missing(text):
        return Kind.EMPTY
    if text.startswith(("['", '["', "[[", "[{", "[(")) or written_list(text):
        return Kind.LIST
    if truth_value(text) is not None or whole_number(text) == -1:
        return Kind.BINARY
    if is_number(text):
        return Kind.FRACTION if whole_number(text) is None else Kind.WHOLE
    return Kind.PROSE if count_words(text) >= _WORDS_OF_PROSE else Kind.NAME
