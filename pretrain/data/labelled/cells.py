"""A cell of a CSV file is text, which may spell a list or a number."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from typing import Any

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ELEMENT = re.compile(rf"{_QUOTED}|[-+]?\d+(?:\.\d*)?|(?i:true|false)")
# NumPy puts no commas between the elements, and Python would read its strings as one.
_FLAT_LIST = re.compile(rf"[\[({{]\s*(?:(?>{_ELEMENT.pattern})[\s,]*+)*+[\])}}]")
_ARRAY = re.compile(r"\barray(?=\(\[)|(?<=\]),\s*dtype=(?:\w+|'[^']+')(?=\))")
_TRUTH = dict.fromkeys(("1", "1.0", "1,0", "true", "yes"), True)
_TRUTH |= dict.fromkeys(("0", "0.0", "0,0", "false", "no"), False)
# Python, pandas, R, SQL, spreadsheets and SNLI write these for a missing value. `none` and `NONE` are common classes.
_MISSING = re.compile(r"nan|NaN|NAN|None|null|NULL|NA|#?N/A|n/a|<NA>|NaT|#(VALUE|REF|DIV/0)!|\\N|[-?]")
SEPARATORS = "|;,\t\n，；、"
_WHOLE_NUMBER = re.compile(r"([-+]?[0-9]{1,18})(?:\.0*)?")
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_WITH_DECIMAL_MARK = {
    mark: re.compile(rf"[-+]?(?:[1-9]\d{{0,2}}(?:[{other} '’]\d{{3}})+|\d*)(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?")
    for mark, other in (".,", ",.")
}


def written_list(text: str) -> list[str] | None:
    """Read a flat list as JSON, Python or NumPy prints it, or return None if the text is not one."""
    if not _FLAT_LIST.fullmatch(text):
        return None
    elements = [written_value(x) if x[0] in "'\"" else x.lower() for x in _ELEMENT.findall(text)]
    return None if None in elements else [unicodedata.normalize("NFC", x.strip()) for x in elements]


def written_value(text: str) -> Any:
    """Read a value as JSON or Python prints it, or return None if the text is not one."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return parse(text)
    return None


def without_arrays(text: str) -> str:
    """Make lists of the arrays within a cell, which pandas writes as NumPy prints them."""
    return _ARRAY.sub("", text)


def is_missing(text: str) -> bool:
    return bool(_MISSING.fullmatch(text))


def is_unknown(text: str) -> bool:
    """Tell a value that is not known, or that a formula failed to give, from one that is absent."""
    return text.startswith(("#", "?")) and is_missing(text)


@lru_cache(256)
def truth_value(text: str) -> bool | None:
    plain = _plain(text).casefold()
    return _TRUTH.get(re.sub(r"(?<=^[01])(\.0+)?(e[-+]?0+)?$", "", plain))  # NumPy saves 1 as 1.000e+00


def whole_number(text: str) -> int | None:
    """Read an integer, which pandas writes as 1.0 in a column that has a gap."""
    return int(match[1]) if (match := _WHOLE_NUMBER.fullmatch(_plain(text))) else None


def is_ambiguous(text: str) -> bool:
    """Tell whether a number's only mark could be a decimal mark or a thousands separator, as in 1,234."""
    return bool(_EITHER_WAY.fullmatch(_plain(text)))


def decimal_marks(texts: Collection[str]) -> set[str]:
    """Find the decimal marks that the numbers show beyond doubt. 1,234 and 1.234 show none."""
    certain = [text for text in map(_plain, texts) if not _EITHER_WAY.fullmatch(text)]
    fitting = ([mark for mark, form in _WITH_DECIMAL_MARK.items() if form.fullmatch(text)] for text in certain)
    return {marks[0] for marks in fitting if len(marks) == 1}


def number(text: str, marks: Collection[str] = ".") -> float:
    """Read a finite number, in a column that uses these decimal marks. A ValueError says what is wrong with it."""
    text = _plain(text)
    fitting = [mark for mark, form in _WITH_DECIMAL_MARK.items() if form.fullmatch(text)]
    if _EITHER_WAY.fullmatch(text):
        if "," in text and len(marks) != 1:
            raise ValueError("may have a decimal comma or a thousands separator")
        fitting = list(marks) if len(marks) == 1 else ["."]
    with suppress(IndexError, ValueError):
        mark = fitting[0]
        value = float(re.sub(rf"[^-+\deE{mark}]", "", text).replace(mark, "."))
        if math.isfinite(value):
            return value
    raise ValueError("is not a number")


def is_number(text: str) -> bool:
    with suppress(ValueError):
        return number(text) is not None
    return False


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\u2212", "-")
