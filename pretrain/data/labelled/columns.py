"""Every task finds its columns here: by a flag, by their usual names, or by what they hold."""

import copy
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache

from pretrain.data.labelled.column_kinds import (
    CLASS_NAME,
    Kind,
    is_id,
    is_metadata,
    is_running_text,
    kind_of,
    repeats,
)
from pretrain.data.reading import Columns
from pretrain.data.reading.formats.table import folded
from pretrain.data.reading.text_column import listed_columns
from pretrain.errors import UsageError

PAIRS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
)
MORE_PAIRS = (
    *((f"{stem}_a", f"{stem}_b") for stem in ("sentence", "question")),
    *((f"{stem}_1", f"{stem}_2") for stem in ("sentence", "question", "text")),
    ("sent1", "sent2"),
    ("claim", "evidence"),
    *(
        (query, passage)
        for query in ("query", "question")
        for passage in ("text", "passage", "document", "sentence", "context", "answer")
    ),
)
_ROW_NUMBERS = ("id", "idx", "index", "column 1")
# These head the columns of tagged data that has one word on each row.
WORD_COLUMNS = ("word", "token", "form", "words", "tokens", "text", "char")
TAG_COLUMNS = ("tag", "tags", "ner_tag", "ner_tags", "ner", "label", "labels", "upos", "pos")
AGREED_LABEL = "gold_label"  # SNLI and MNLI have each annotator's label beside it


@dataclass(frozen=True)
class UsualColumns:
    """A task describes its data with this: the names that its columns usually have, and what its labels look like."""

    labels: tuple[str, ...] = ("label", "labels", "class", "category", "target")
    rarer_labels: tuple[str, ...] = (AGREED_LABEL,)  # tried only if none of `labels` is there
    label_name: re.Pattern[str] = CLASS_NAME  # a column of such a name and of one of `label_kinds` holds labels
    label_kinds: tuple[Kind, ...] = (Kind.NAME, Kind.BINARY, Kind.WHOLE, Kind.PROSE)
    texts: tuple[str, ...] = ()
    rarer_texts: tuple[str, ...] = ()
    takes_pairs: bool = True
    label_flag: str = "--label_column"
    label_noun: str = "labels"
    labels_are_text: bool = False  # as summaries are


@dataclass(frozen=True)
class ColumnRequest:
    is_labelled: bool
    text_column: str | None = None
    text_pair_column: str | None = None
    label_column: str | None = None
    trained_on: tuple[str, ...] = ()  # the text columns of the training data, which are tried first
    ignore_columns: tuple[str, ...] | None = None  # None where the command has no such flag
    choice_columns: str | None = None  # those of a multiple-choice model's training data, which are tried first


class ColumnReader:
    """It chooses among the columns of one file."""

    def __init__(self, columns: Columns, request: ColumnRequest, usual: UsualColumns, is_strict: bool) -> None:
        """Without `is_strict`, it chooses as the runs of earlier releases did."""
        self.request, self.usual, self._is_strict = request, usual, is_strict
        self.unwanted = set(map(folded, request.ignore_columns or ()))
        self.source = copy.copy(columns)
        self.source.names = self.names = [name for name in columns.names if folded(name) not in self.unwanted]
        self.all_names = columns.names
        self.file, self.require = columns.file, self.source.require
        self.values = cache(lambda name: [row.get(name) for row in columns.sample])
        self.kind = cache(lambda name: kind_of(name, self.values(name)))

    def found(self, names: Sequence[str]) -> list[str]:
        return [column for name in names if (column := self.source.find(name)) is not None]

    def leave_out(self, names: Sequence[str]) -> None:
        """Let go of columns that a published layout has beside those that are read."""
        self.names = [name for name in self.names if name not in self.found(names)]

    def others(self, used: Collection[str]) -> list[str]:
        """List the columns that are neither used nor the row's number."""
        return [name for name in self.names if name not in used and folded(name) not in _ROW_NUMBERS]

    def substantial(self, used: Collection[str]) -> list[str]:
        """List the unused columns that are neither ids, metadata nor another form of a used column."""
        numbered = [x for x in self.names if folded(x) in _ROW_NUMBERS and self.kind(x) is not Kind.PROSE]
        unused = (x for x in self.names if x not in (*used, *numbered) and not is_metadata(x, self.values(x)))
        return [x for x in unused if not any(repeats(x, self.values(x), y, self.values(y)) for y in used)]

    def choose(self) -> list[str]:
        """Return the column of the text, then that of a second text if there is one, then the label's if requested."""
        request, usual = self.request, self.usual
        if not request.is_labelled:
            return self.texts([])
        if request.label_column:
            labels = [self.require(request.label_column, usual.label_flag)]
        else:
            named = self.found(usual.labels[:1]) or self.found(usual.labels) or self.found(usual.rarer_labels)
            labels = named[:1] if usual.labels_are_text else named
        texts = self.texts(labels)
        labels = labels or self._unnamed_labels(texts)
        labels = [] if usual.labels_are_text and labels == texts else labels
        if len(labels) != 1:
            could_be = f"the {usual.label_noun} could be in any of {listed_columns(labels)}"
            besides = f" besides {texts[0]!r}" * usual.labels_are_text
            cause = could_be if labels else f"no column{besides} holds {usual.label_noun}"
            raise UsageError(
                f"{self.file}: {cause}; give {usual.label_flag} one of its columns: {listed_columns(self.names)}"
            )
        self.require_distinct(texts + labels, usual.label_flag)
        return texts + labels

    def texts(self, labels: list[str]) -> list[str]:
        request, usual, known = self.request, self.usual, self.request.trained_on
        second = [self.require(request.text_pair_column, "--text_pair_column")] if request.text_pair_column else []
        if usual.takes_pairs and not (second or request.text_column or len(known) == 1):
            pairs = [self.found(pair) for pair in (known, *PAIRS)]
            pairs += [x for x in map(self.found, MORE_PAIRS * self._is_strict) if self._could_be_texts(x, labels)]
            if pair := next((pair for pair in pairs if len(pair) == 2), None):
                return pair
        if len(known) == 2 and not second:
            second = [self.require(known[1], "--text_pair_column")]
        if request.text_column:
            return [self.require(request.text_column, "--text_column"), *second]
        if usual.labels_are_text:
            first = self.found(known) + [name for name in self.found(usual.texts) if name not in labels]
        else:
            first = self.found((*usual.texts, *known[:1]))
        first += self.found(usual.rarer_texts * self._is_strict)
        return [first[0] if first else self.only_text(labels + second), *second]

    def only_text(self, besides: Collection[str] = ()) -> str:
        """Return the one column of prose. Metadata that reads like prose doesn't count against it."""
        try:
            return self.source.text(besides)
        except UsageError as error:
            prose = [name for name in self.substantial(besides) if self._holds_text(name)]
            if len(prose) == 1:
                return prose[0]
            hint = ". For pairs, name the second text too, by --text_pair_column" * self.usual.takes_pairs
            raise UsageError(f"{error}{hint}. If the first row is data, name the columns by --columns") from None

    def require_distinct(self, chosen: Sequence[str], last_flag: str) -> None:
        if len(set(chosen)) < len(chosen):
            flags = "--text_column, --text_pair_column" if self.usual.takes_pairs else "--text_column"
            raise UsageError(
                f"{self.file}: one column can't serve twice; give {flags} and {last_flag} different ones of "
                f"{listed_columns(self.names)}"
            )

    def _could_be_texts(self, pair: list[str], labels: list[str]) -> bool:
        """An `answer` may also be the label."""
        leaves_labels = bool(labels or self.others(pair) or not self.request.is_labelled)
        return leaves_labels and all(x not in labels and self.kind(x) in (Kind.PROSE, Kind.NAME) for x in pair)

    def _holds_text(self, name: str) -> bool:
        values = self.values(name)
        is_named_for_labels = self.usual.label_name.fullmatch(folded(name))
        return self.kind(name) is Kind.PROSE and not (is_named_for_labels and len(set(map(str, values))) < len(values))

    def _unnamed_labels(self, texts: list[str]) -> list[str]:
        others, usual = self.others(texts), self.usual
        if not self._is_strict:
            return others
        if len(others) > 1:
            others = [x for x in self.substantial(texts) if self.kind(x) is not Kind.EMPTY] or others
        fitting = [x for x in others if self.kind(x) in usual.label_kinds]
        others = [x for x in fitting if usual.label_name.fullmatch(folded(x))] or others
        if len(others) == 1 and usual.takes_pairs and self._is_second_text(others[0]):
            raise UsageError(
                f"{self.file}: no column holds {usual.label_noun}, and {others[0]!r} looks like a second text; add "
                f"them and give --text_pair_column, or give {usual.label_flag} {shlex.quote(others[0])}"
            )
        return [name for name in others if not is_id(name)]

    def _is_second_text(self, name: str) -> bool:
        return self._holds_text(name) and is_running_text(self.values(name))
