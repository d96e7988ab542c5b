"""Character spans, as doccano, Label Studio, Prodigy and spaCy write them, become IOB2 tags of words."""

import unicodedata
from bisect import bisect_left, bisect_right
from typing import Any, NamedTuple

from pretrain.data.labelled.cells import whole_number, written_value
from pretrain.errors import UsageError

_KEYS = (
    ("start", "start_offset", "begin"),
    ("end", "end_offset"),
    ("label", "labels", "type", "tag", "entity", "entity_group"),
)


class Span(NamedTuple):
    start: int
    end: int
    label: str
    text: str | None = None


def holds_spans(value: Any) -> bool:
    return bool(_entries(value))


def read_spans(value: Any, place: str) -> list[Span] | None:
    """Return the spans of a label cell, or None if it holds tags instead."""
    entries = _entries(value)
    return None if entries is None else [_span(entry, place) for entry in entries]


def _entries(value: Any) -> list[Any] | None:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = written_value(value.strip())
    if isinstance(value, dict):
        value = value.get("entities", [value])
    return value if isinstance(value, list) and all(isinstance(x, list | tuple | dict) for x in value) else None


def _span(entry: Any, place: str) -> Span:
    is_named = isinstance(entry, dict)
    parts = [next((entry[key] for key in keys if key in entry), None) for keys in _KEYS] if is_named else entry
    if len(parts) == 3:
        start, end = (whole_number(str(offset)) for offset in parts[:2])
        label = parts[2][0] if isinstance(parts[2], list) and len(parts[2]) == 1 else parts[2]
        if start is not None and end is not None and isinstance(label, str | int) and str(label).strip():
            text = entry.get("text") if is_named else None
            return Span(start, end, unicodedata.normalize("NFC", str(label).strip()), text)
    raise UsageError(
        f"{place}: {str(entry)[:60]} is not a span; write [start, end, label], or an object with those three keys"
    )


def span_tags(
    spans: list[Span], text: str, offsets: list[tuple[int, int]], place: str, is_strict: bool = True
) -> tuple[list[str], bool]:
    """Tag the words at `offsets`, and tell whether a span had to be widened to whole words."""
    starts, ends = [start for start, _ in offsets], [end for _, end in offsets]
    tags, is_widened = ["O"] * len(offsets), False
    for start, end, label, quoted in dict.fromkeys(spans):
        first, after = bisect_right(ends, start), bisect_left(starts, end)
        name = f"{place}: the span {start} to {end}"
        if not 0 <= start < end <= len(text) or first >= after:
            raise UsageError(f"{name} marks no word of a text of {len(text)} characters; mend its offsets")
        if quoted and quoted.split() != text[start:end].split():
            raise UsageError(f"{name} marks {text[start:end]!r}, not its text {quoted!r}; count offsets in characters")
        if set(tags[first:after]) != {"O"}:
            raise UsageError(f"{name} shares a word with another, but a word takes one tag; remove one of them")
        if is_strict and not quoted and after - first > 1 and starts[first] < start and end < ends[after - 1]:
            raise UsageError(
                f"{name} marks {text[start:end]!r}, which cuts two words, as if its offsets were shifted; count them "
                "in characters of the text as it is saved"
            )
        tags[first:after] = [f"B-{label}"] + [f"I-{label}"] * (after - first - 1)
        is_widened |= starts[first] < start or end < ends[after - 1]
    return tags, is_widened
