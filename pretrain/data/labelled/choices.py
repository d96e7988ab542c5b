"""A multiple-choice row has a text, its choices in a list or in a column each, and a label that names the right one."""

import re
import string
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from pretrain.data.labelled.cells import whole_number, without_arrays, written_list, written_value
from pretrain.data.labelled.column_kinds import Kind
from pretrain.data.labelled.columns import ColumnReader, UsualColumns
from pretrain.data.labelled.held_out import hold_out
from pretrain.data.labelled.items import Item, ItemReader, LabelledData, Tally, is_minus_one, nested_cell
from pretrain.data.labelled.label_names import read_label_names
from pretrain.data.reading import Row
from pretrain.data.reading.formats.table import folded
from pretrain.data.reading.text_column import listed_columns
from pretrain.errors import UsageError

_CONTEXTS = ("article", "passage", "context", "ctx", "premise", "sent1", "paragraph", "story")
_QUESTIONS = ("question", "question_stem", "goal", "sentence", "query", "prompt")
_LISTS = ("choices", "options", "endings", "candidates", "alternatives")
_NUMBERED = re.compile(r"((?:ending|choice|option|sol|solution|answer|alternative) ?|op)(\d{1,2}|[a-j])|()([a-j])")
_LABELS = ("label", "labels", "answerKey", "answer_key", "answer", "answer_index", "gold", "correct", "target")
# Public sets have these beside the columns that are read.
_UNUSED = (
    "startphrase",
    "gold-source",
    "fold-ind",
    "ctx_a",
    "ctx_b",
    "activity_label",
    "split_type",
    "ind",
    "question_concept",
    "subject",
)
_SWAG, _COPA = ("sent1", "sent2"), {"cause": "What was the cause?", "effect": "What happened as a result?"}

Form = Callable[[str, Sequence[str]], int | None]  # takes a label and the choices


def _counting_from(first: int) -> Form:
    return lambda label, _: None if (number := whole_number(label)) is None else number - first


def _among(names: Sequence[str]) -> Form:
    return lambda label, _: names.index(label) if label in names else None


_FROM_ZERO = "numbers from 0"
_FORMS: dict[str, Form] = {
    _FROM_ZERO: _counting_from(0),
    "numbers from 1": _counting_from(1),
    "letters": lambda label, choices: _among(list(string.ascii_uppercase))(label.strip("().").upper(), choices),
    "the choices' texts": lambda label, choices: _among(choices)(label, choices),
}


class ChoiceReader(ItemReader):
    """An item's texts are its text and then its choices. Once checked, its label is the right one's index."""

    usual_columns = UsualColumns(
        label_name=re.compile("labels?|answer( ?key)?"), label_kinds=(Kind.NAME, Kind.BINARY, Kind.WHOLE)
    )
    has_pairs = False
    _counts_from_zero = False  # as a file's names show

    def record(self, item: Item) -> dict[str, Any]:
        return {"text": item.texts[0], "choices": list(item.texts[1:]), "label": int(item.labels[0])}

    def review_all_labels(self, labels: dict[str, Tally]) -> None:
        """Test sets give their rows -1."""
        self.skips_minus_one = not self.keeps_all and any(map(is_minus_one, labels))

    def is_skipped(self, item: Item) -> bool:
        return super().is_skipped(item) and not (item.labels[0] in item.texts[1:] and is_minus_one(item.labels[0]))

    def checked(self, data: LabelledData) -> LabelledData:
        name, form = self._form([item for item in data.training + data.validation if not item.values])

        def with_index(item: Item) -> Item:
            if (index := int(item.values[0]) if item.values else _index(form, item)) is None:
                raise UsageError(
                    f"{item.place}: the label {item.labels[0][:40]!r} names none of the {len(item.texts) - 1} choices, "
                    f"where the labels are {name}; mend it, or list the choices' labels in order in --label_names"
                )
            return replace(item, labels=(str(index),), values=())

        training, validation = (list(map(with_index, items)) for items in (data.training, data.validation))
        return replace(data, training=training, validation=validation, labels=["score"])

    def hold_out(self, items: list[Item]) -> tuple[list[Item], list[Item]]:
        """Questions on one passage stay together."""
        return hold_out(items, self.flags.validation_fraction, False, lambda item: (item.raw_text or item.texts[0],))

    def _form(self, items: list[Item]) -> tuple[str, Form]:
        """Take the form that fits the most labels, unless another fits as many and reads them otherwise."""
        if self.flags.label_names:
            return "those of --label_names", _among(read_label_names(self.flags.label_names, self.flags.encoding))
        readings = {name: [_index(form, item) for item in items] for name, form in _FORMS.items()}
        best = min(readings, key=lambda name: readings[name].count(None))
        rivals = [name for name, x in readings.items() if None not in x and x != readings[best]]
        if rivals and not (best == _FROM_ZERO and self._counts_from_zero):
            raise UsageError(
                f"{items[0].place}: the labels could be {best} or {rivals[0]}; list the choices' labels in order, as "
                "in --label_names 0,1,2,3 or 1,2,3,4, or write them as letters"
            )
        return best, _FORMS[best]

    def _reading_options(self) -> dict[str, Any]:
        return {"any_may_nest": True}

    def _choose(self, columns: ColumnReader) -> list[str]:
        request, labels = self.request, []
        self._choices = choices = self._choice_columns(columns)
        if request.is_labelled:
            asked = request.label_column
            labels = [columns.require(asked, "--label_column")] if asked else columns.found(_LABELS)[:1]
            if not labels:
                raise UsageError(
                    f"{columns.file}: no column holds labels; give --label_column one of its columns: "
                    f"{listed_columns(columns.names)}"
                )
        self._texts = texts = self._text_columns(columns, choices + labels)
        columns.require_distinct(texts + choices + labels, "--choice_columns and --label_column")
        is_own_layout = [*map(folded, choices + labels)] == ["choices", "label"]
        self._counts_from_zero |= is_own_layout or choices[0].endswith("0")
        self._remember(columns, texts, [])
        columns.leave_out([name for name in _UNUSED if name not in texts + choices + labels])
        return texts + choices + labels

    def _choice_columns(self, columns: ColumnReader) -> list[str]:
        if asked := self.flags.choice_columns or self.request.choice_columns:
            names = [asked] if columns.found([asked]) else [name.strip() for name in asked.split(",")]
            if self.flags.choice_columns or len(columns.found(names)) == len(names):
                return [columns.require(name, "--choice_columns") for name in names]
        if lists := columns.found(_LISTS):
            return lists[:1]
        matches = {name: match for name in columns.names if (match := _NUMBERED.fullmatch(folded(name)))}
        if len(matches) > 1 and len({match[1] or "" for match in matches.values()}) == 1:
            return sorted(matches, key=lambda name: (matches[name][2] or matches[name][4]).rjust(2))
        raise UsageError(
            f"{columns.file}: no column holds the choices; give --choice_columns one with lists, or one for each "
            f"choice, from {listed_columns(columns.names)}"
        )

    def _text_columns(self, columns: ColumnReader, taken: list[str]) -> list[str]:
        request = self.request
        asked = {"--text_column": request.text_column, "--text_pair_column": request.text_pair_column}
        if named := [columns.require(name, flag) for flag, name in asked.items() if name]:
            return named
        for names in (request.trained_on, _SWAG):
            if names and len(found := columns.found(names)) == len(names):
                return found
        usual = (columns.found(names)[:1] for names in (_CONTEXTS, ("text",), _QUESTIONS))
        return [name for found in usual for name in found if name not in taken] or [columns.only_text(taken)]

    def _items_of_file(self, rows: Iterable[Row]) -> Iterator[Item]:
        count, is_swag = len(self._texts), tuple(map(folded, self._texts)) == _SWAG
        last = count + len(self._choices)
        for row in rows:
            if any(isinstance(value, list | dict) for value in row.originals[:count]):
                raise UsageError(f"{row.place}: the text is a list or an object; write it as one text")
            parts = [str(cell) for cell in row.cells[:count]]
            choices, keys = _choices_of(row, count, last)
            if is_swag:  # its second sentence begins each ending
                choices, parts = [f"{parts[1]} {choice}".strip() if choice else "" for choice in choices], parts[:1]
            text = " ".join(filter(None, [parts[0], *(_COPA.get(part, part) for part in parts[1:])]))
            if not (text or choices):
                yield Item(row.place, ("",))
                continue
            if not text or len(choices) < 2 or not all(choices):
                fault = "the text is empty" if not text else "a choice is empty, or there is only one"
                raise UsageError(f"{row.place}: {fault}; fill it in, or remove the row")
            labels = self._labels(row, True) if self.request.is_labelled else ()
            indices = tuple(keys.index(label) for label in labels if label in keys)
            yield Item(row.place, (text, *choices), labels, raw_text=parts[0], values=indices)

    def _stands_for_none(self, label: str) -> bool:
        """`None` may be a choice's text. If it is not, the row is refused all the same."""
        return False


def _index(form: Form, item: Item) -> int | None:
    index = form(item.labels[0], item.texts[1:])
    return index if index is not None and 0 <= index < len(item.texts) - 1 else None


def _choices_of(row: Row, first: int, last: int) -> tuple[list[str], list[str]]:
    """Return the choices, and their labels where the row gives them, as in ARC. Trailing columns may be empty."""
    if last - first > 1:
        value: Any = list(row.originals[first:last])
        while value and not isinstance(value[-1], list | dict) and not nested_cell(value[-1], row.place):
            value.pop()
    elif isinstance(value := row.originals[first], str):
        value = written_list(value.strip()) or written_value(without_arrays(value.strip())) or value.strip() or []
    keys: Any = []
    if isinstance(value, list) and value and all(isinstance(part, dict) for part in value):
        value = {name: [part.get(name) for part in value] for name in ("text", "label")}
    if isinstance(value, dict):
        value, keys = (value["text"], value.get("label") or []) if "text" in value else ([*value.values()], [*value])
    if not all(isinstance(x, list) and not any(isinstance(y, list | dict) for y in x) for x in (value or [], keys)):
        raise UsageError(f"{row.place}: the choices are not a list of texts; write them as one, or in a column each")
    return [nested_cell(x, row.place) for x in value or []], [
        nested_cell(x, row.place) for x in keys[: len(value or [])]
    ]
