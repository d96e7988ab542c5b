"""Questions with a context are read as SQuAD has them, nested or flat. An answer is a span of the context, or none."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pretrain.data.labelled.cells import truth_value, whole_number, without_arrays, written_value
from pretrain.data.labelled.column_kinds import Kind
from pretrain.data.labelled.columns import ColumnReader, UsualColumns
from pretrain.data.labelled.held_out import hold_out
from pretrain.data.labelled.items import Item, ItemReader, LabelledData, nested_cell
from pretrain.data.reading import Row
from pretrain.data.reading.text_column import listed_columns
from pretrain.errors import UsageError

_QUESTIONS, _CONTEXTS = ("question", "query"), ("context", "passage", "paragraph", "document", "text")
_ANSWERS = ("answers", "answer", "answer_text", "answers.text")
_STARTS, _IMPOSSIBLE = ("answer_start", "answers.answer_start", "start"), ("is_impossible",)
_UNUSED = ("title", "plausible_answers", "context_tokens", "question_tokens", "header", "answer_end", "end")


class QuestionReader(ItemReader):
    """An item's texts are a question and its context, its labels the answers, and its value the first one's start."""

    usual_columns = UsualColumns(
        label_name=re.compile("answers?"),
        label_kinds=(Kind.PROSE, Kind.NAME, Kind.LIST),
        takes_pairs=False,
        label_noun="answers",
        labels_are_text=True,
    )
    label_noun = "answer"
    _roles: list[str]  # of the chosen columns, in the file being read

    def record(self, item: Item) -> dict[str, Any]:
        start = int(item.values[0]) if item.values else None
        return {"question": item.texts[0], "context": item.texts[1], "answers": list(item.labels), "start": start}

    def checked(self, data: LabelledData) -> LabelledData:
        if not any(item.labels for item in data.training):
            raise UsageError(f"{data.training[0].place}: neither this question nor any other has an answer; add them")
        return data

    def hold_out(self, items: list[Item]) -> tuple[list[Item], list[Item]]:
        return hold_out(items, self.flags.validation_fraction, False, lambda item: item.texts[1:])

    def _reading_options(self) -> dict[str, Any]:
        return {"any_may_nest": True}

    def _choose(self, columns: ColumnReader) -> list[str]:
        request = self.request

        def column(asked: str | None, flag: str, usual: Iterable[str], noun: str) -> str:
            if found := [columns.require(asked, flag)] if asked else columns.found(list(usual)):
                return found[0]
            raise UsageError(
                f"{columns.file}: no column holds {noun}; give {flag} one of its columns: "
                f"{listed_columns(columns.names)}"
            )

        known = request.trained_on if len(request.trained_on) == 2 else ("question", "context")
        if nested := columns.found(["paragraphs"]):
            chosen = {"paragraphs": nested[0]}
        else:
            questions = dict(zip(["qas"], columns.found(["qas"]), strict=False))
            chosen = questions or {
                "question": column(request.text_column, "--text_column", (known[0], *_QUESTIONS), "the questions")
            }
            contexts = (name for name in (known[1], *_CONTEXTS) if name not in chosen.values())
            chosen["context"] = column(request.text_pair_column, "--text_pair_column", contexts, "the contexts")
        if "question" in chosen and request.is_labelled:
            chosen |= {names[0]: x for names in (_STARTS, _IMPOSSIBLE) for x in columns.found(names)[:1]}
            chosen["answers"] = column(request.label_column, "--label_column", _ANSWERS, "the answers")
        columns.require_distinct(list(chosen.values()), "--text_pair_column and --label_column")
        self._remember(columns, [chosen.get(role, role) for role in ("question", "context")], [])
        columns.leave_out([name for name in _UNUSED if name not in chosen.values()])
        self._roles = list(chosen)
        return list(chosen.values())

    def _items_of_file(self, rows: Iterable[Row]) -> Iterator[Item]:
        roles = self._roles
        for row in rows:
            fields = dict(zip(roles, row.originals, strict=True))
            if "question" in fields:
                yield self._question(row.place, fields, fields["context"])
                continue
            paragraphs = _objects(fields["paragraphs"], "paragraphs", row.place) if "paragraphs" in fields else [fields]
            for number, paragraph in enumerate(paragraphs, 1):
                place = f"{row.place}, paragraph {number}" if "paragraphs" in fields else row.place
                if "qas" not in paragraph:
                    raise UsageError(f"{place}: it has no `qas`; give each paragraph its list of questions")
                for count, question in enumerate(_objects(paragraph["qas"], "qas", place), 1):
                    yield self._question(f"{place}, question {count}", question, paragraph.get("context"))

    def _question(self, place: str, fields: Mapping[str, Any], raw_context: Any) -> Item:
        if any(isinstance(value, list | dict) for value in (fields.get("question"), raw_context)):
            raise UsageError(f"{place}: the question or its context is a list or an object; write each as one text")
        question, context = (nested_cell(value, place) for value in (fields.get("question"), raw_context))
        raw = raw_context if isinstance(raw_context, str) else context
        if not self.request.is_labelled or not (question or context):
            return Item(place, (question, context), raw_text=raw)
        if not (question and context):
            raise UsageError(f"{place}: the {'context' if question else 'question'} is empty; fill it in, or remove it")
        is_impossible = truth_value(str(fields.get("is_impossible")))
        if "answers" not in fields and not is_impossible and "question" not in self._roles:
            raise UsageError(f"{place}: it has no `answers`; give them, or an empty list if the context has none")
        answers = [] if is_impossible else _answers(fields.get("answers"), fields.get("answer_start"), place)
        if not answers and is_impossible is False:
            raise UsageError(f"{place}: it has no answer, though `is_impossible` is false; mend one of the two")
        if not answers:
            return Item(place, (question, context))
        located = [(text, start) for text, hint in answers if (start := _located(text, hint, raw, context)) is not None]
        if not located:
            raise UsageError(
                f"{place}: the answer {answers[0][0][:60]!r} is not in its context; copy it from there, or leave it "
                "empty if the context has none"
            )
        texts = dict.fromkeys([located[0][0], *(text for text, _ in answers)])
        return Item(place, (question, context), tuple(texts), values=(located[0][1],))


def _spelt_out(value: Any) -> Any:
    """A CSV file holds lists and objects as Python or JSON prints them."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        parsed = written_value(without_arrays(value.strip()))
        return parsed if isinstance(parsed, dict | list) else value
    return value


def _objects(value: Any, name: str, place: str) -> list[dict[str, Any]]:
    value = _spelt_out(value) or []
    if not (isinstance(value, list) and all(isinstance(part, dict) for part in value)):
        raise UsageError(f"{place}: `{name}` is not a list of objects; write it as SQuAD does")
    return value


def _answers(value: Any, starts: Any, place: str) -> list[tuple[str, int | None]]:
    """Return each answer's text, and its start if that is given."""
    parsed = _spelt_out(value)
    # An answer such as [1] is text.
    value = value if isinstance(parsed, list) and any(isinstance(x, int | float) for x in parsed) else parsed
    if isinstance(value, dict):
        if "text" not in value:
            raise UsageError(f"{place}: an answer has no `text`; write it as SQuAD does, with `answer_start` beside it")
        value, starts = value["text"], value.get("answer_start")
    if isinstance(value, list) and value and all(isinstance(part, dict) for part in value):
        return [answer for part in value for answer in _answers(part, None, place)]
    texts, hints = (x if isinstance(x, list) else [x] for x in (value, _spelt_out(starts)))
    if any(isinstance(part, list | dict) for part in (*texts, *hints)):
        raise UsageError(f"{place}: the answers are nested; give texts, or objects with `text` and `answer_start`")
    numbers = [whole_number(nested_cell(hint, place)) for hint in hints] + [None] * len(texts)
    return [(text, hint) for raw, hint in zip(texts, numbers, strict=False) if (text := nested_cell(raw, place))]


def _located(answer: str, hint: int | None, raw: str, context: str) -> int | None:
    """Find the occurrence that is nearest to the given start, which line ends or UTF-16 may have shifted.

    Without a start, take the first that is whole words.
    """
    starts = list(_occurrences(answer, context))
    if hint is None:
        return min(starts, key=lambda start: _cuts_a_word(context, start, start + len(answer)), default=None)
    near = len(unicodedata.normalize("NFC", raw[: max(0, hint)].lstrip()))
    return min(starts, key=lambda start: abs(start - near), default=None)


def _occurrences(part: str, text: str) -> Iterator[int]:
    start = -1
    while (start := text.find(part, start + 1)) >= 0:
        yield start


def _cuts_a_word(text: str, start: int, end: int) -> bool:
    return text[max(0, start - 1) : start].isalnum() or text[end : end + 1].isalnum()
