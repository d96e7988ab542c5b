"""The rows of a table become items: a text or a pair, with its label."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pretrain.config.finetune_flags import LabelledFlags
from pretrain.data.labelled.cells import is_missing, is_number, number, written_list
from pretrain.data.labelled.column_check import ColumnCheck
from pretrain.data.labelled.columns import ColumnReader, ColumnRequest, UsualColumns
from pretrain.data.labelled.held_out import hold_out
from pretrain.data.reading import Columns, ReadReport, Row, Source
from pretrain.data.reading.formats.table import BadRecord, as_cell, folded, is_nested
from pretrain.data.sources import open_corpora, open_validation_sources
from pretrain.errors import UsageError

if TYPE_CHECKING:
    from pretrain.data.labelled.dataset import LaterRows

KEEP_ALL = "none"  # as --ignore_label
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|average|avg|mean|median|count|summe|gesamt|somme|合计|合計)\W*")


@dataclass(frozen=True)
class Item:
    place: str  # the file and line, for messages
    texts: tuple[str, ...]  # a text, a pair, or a sentence's words
    labels: tuple[str, ...] = ()  # the row's, or one for each word
    label_places: tuple[str, ...] = ()  # where each word has a line of its own
    raw_text: str | None = None  # what the words were split from, or a context, exactly as the file has it
    values: tuple[float, ...] = ()  # a score for each text after the first, or where the answer is


@dataclass(frozen=True)
class LabelledData:
    training: list[Item]
    validation: list[Item]
    labels: list[str]
    text_columns: tuple[str, ...]
    skipped: int  # rows without a label, or with that of --ignore_label
    later_rows: "LaterRows | None" = None  # the training rows that are not in memory


@dataclass
class Tally:
    place: str  # where a label first occurs
    count: int = 0


class ItemReader:
    """Unlabelled rows all become items, blank or not, so that output lines up with input."""

    usual_columns = UsualColumns()
    label_noun = "label"
    is_stratified: ClassVar[bool] = False  # in its held-out share
    has_pairs: ClassVar[bool] = True  # an item with two texts is a pair, and not two words or sentences
    rows_in_memory: ClassVar[int | None] = None  # if set, the training rows after these are streamed

    def __init__(
        self,
        request: ColumnRequest,
        known_labels: Collection[str] = (),
        flags: LabelledFlags | None = None,
        is_version_1: bool = False,
    ) -> None:
        """`flags` are those of a fine-tuning, if the rows are for one. `is_version_1` is the first release's."""
        self.request, self.report, self._known_labels = request, ReadReport(), known_labels
        self.flags, self.is_version_1 = flags or LabelledFlags(), is_version_1
        # Runs of earlier releases resume on the same items: with columns and cells unchecked, and no groups held out.
        self.is_strict = self.flags.reader_version > 1 and not is_version_1
        self.skipped: list[str] = []  # the places of the rows that are left out
        self.class_names: list[str] = []  # those of every ClassLabel column so far, in order
        self.column_names: set[str] = set()  # those of every file so far, folded
        self.keeps_all = self.flags.ignore_label == KEEP_ALL
        self.skips_minus_one = False
        asked = None if self.keeps_all else self.flags.ignore_label
        values = [asked, *asked.split(",")] if asked else []
        self._ignored = {_comparable(unicodedata.normalize("NFC", x.strip())) for x in values if x.strip()}
        self._is_for_learning = request.is_labelled or flags is not None
        # A model that knows its columns reads just those. Another might want a second text.
        may_want_pair = self.usual_columns.takes_pairs and not request.trained_on
        self._checks_columns = self.is_strict and (self._is_for_learning or may_want_pair)
        self._files_opened = 0
        self._check: ColumnCheck | None = None
        self._class_names: Sequence[str] = ()

    @classmethod
    def for_finetuning(cls, flags: LabelledFlags, is_version_1: bool = False) -> Self:
        unwanted = tuple(name.strip() for name in (flags.ignore_columns or "").split(",") if name.strip())
        label_column = flags.summary_column or flags.label_column
        request = ColumnRequest(True, flags.text_column, flags.text_pair_column, label_column, (), unwanted)
        return cls(request, (), flags, is_version_1)

    def open_splits(self) -> tuple[list[Source], list[Source]]:
        """Open the sources to train on, and those to validate on."""
        flags, corpora = self.flags, open_corpora(self.flags)
        own = [corpus.validation for corpus in corpora if corpus.validation]
        held = open_validation_sources(flags.validation_dataset, flags) if flags.validation_dataset else own
        return [corpus.train for corpus in corpora], held

    def items(self, sources: Iterable[Source]) -> Iterator[Item]:
        for source in sources:
            rows = source.rows(self._open, self.report, **self._reading_options())
            for _, rows_of_file in groupby(rows, lambda _: self._files_opened):
                yield from self._items_of_file(self._checked_rows(rows_of_file))

    def is_ignored(self, label: str) -> bool:
        """Tell whether --ignore_label names a label."""
        return bool(self._ignored) and _comparable(label) in self._ignored

    def is_skipped(self, item: Item) -> bool:
        return any(self.is_ignored(x) or (self.skips_minus_one and is_minus_one(x)) for x in item.labels)

    def ignore_either_way(self, names: Sequence[str]) -> None:
        """Let --ignore_label give one of these labels by its name or by its number."""
        for position, name in enumerate(names):
            if not is_number(name) and self._ignored & {position, name}:
                self._ignored |= {position, name}

    def review_all_labels(self, labels: dict[str, Tally]) -> None:
        """See the labels of all rows, before any is skipped, and settle what -1 means."""

    def checked(self, data: LabelledData) -> LabelledData:
        """Check the items as a whole, and give them the labels that the task learns."""
        return data

    def checked_block(self, items: list[Item], labels: dict[str, Tally]) -> list[Item]:
        """Do as `checked` does for a block of streamed rows, given the labels of all rows so far."""
        return items

    def hold_out(self, items: list[Item]) -> tuple[list[Item], list[Item]]:
        def texts_of(item: Item) -> tuple[str, ...]:
            return item.texts if self.has_pairs else (" ".join(item.texts),)

        return hold_out(items, self.flags.validation_fraction, self.is_stratified, texts_of if self.is_strict else None)

    def record(self, item: Item) -> dict[str, Any]:
        """Return what `preview` prints of an item."""
        return dict(zip(("text", "text_pair"), item.texts, strict=False))

    def _reading_options(self) -> dict[str, Any]:
        return {"last_may_nest": self.request.is_labelled and not self.is_version_1}

    def _open(self, columns: Columns) -> list[str]:
        self._files_opened += 1
        self.column_names.update(map(folded, columns.names))
        self._columns = ColumnReader(columns, self.request, self.usual_columns, self.is_strict)
        chosen = self._choose(self._columns)
        self._check = None
        if self._checks_columns and not columns.is_plain_text:
            self._check = ColumnCheck(self._columns, chosen, self._wants_labels())
            self._check.require_all_used()
        return chosen

    def _wants_labels(self) -> bool:
        return self.request.is_labelled

    def _choose(self, columns: ColumnReader) -> list[str]:
        chosen = columns.choose()
        self._remember(columns, chosen[: len(chosen) - self.request.is_labelled], chosen[-1:])
        return chosen

    def _remember(self, columns: ColumnReader, texts: Sequence[str], labels: Sequence[str]) -> None:
        self.request = replace(self.request, trained_on=self.request.trained_on or tuple(texts))
        self._class_names = [name.strip() for label in labels for name in columns.source.class_names.get(label, ())]
        self.ignore_either_way(self._class_names)
        self.class_names = list(dict.fromkeys([*self.class_names, *filter(None, self._class_names)]))

    def _checked_rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            if self._check and self._is_for_learning:
                self._check.require_no_new_column(row)
            yield row

    def _items_of_file(self, rows: Iterable[Row]) -> Iterator[Item]:
        """Once `rows` are exhausted, the reader has opened the next file, and its columns are that file's."""
        return map(self._item, rows)

    def _item(self, row: Row) -> Item:
        texts = joined_texts(row.cells[: len(row.cells) - self.request.is_labelled])
        return Item(row.place, texts, self._labels(row, any(texts)) if self.request.is_labelled else ())

    def _labels(self, row: Row, has_text: bool) -> tuple[str, ...]:
        cell = require_flat(row).cells[-1]
        if isinstance(cell, str) and not self.is_version_1 and cell.startswith(("['", '["', "[]")):
            cell = cell if (listed := written_list(cell)) is None else listed
        if isinstance(cell, list) and len(cell) > 1:
            raise UsageError(
                f"{row.place}: the label is a list of {len(cell)}; use --task multilabel if they are the row's, or "
                "--task tagging if they are its words'"
            )
        stored = "".join(cell)
        label = self._named(self._trimmed(stored))
        if has_text and (not label or self._stands_for_none(label)):
            # A comma keeps None and null from being read as "no value".
            remedy = f"skip such rows with --ignore_label={stored}{',' * (stored in ('None', 'null'))}"
            remedy += f", or make {label!r} a class with --ignore_label none" * bool(label and self.is_stratified)
            raise UsageError(f"{row.place}: the row has no label; give it one, or {remedy if stored else 'remove it'}")
        return (label,) if label else ()

    def _is_literal(self, label: str) -> bool:
        """Tell whether a label is to be taken just as it is written."""
        return self.keeps_all or not self.is_strict or label in self.class_names or self.is_ignored(label)

    def _trimmed(self, label: str) -> str:
        """Drop a trailing separator."""
        is_trimmed = label.endswith(tuple("|;,")) and not self._is_literal(label)
        return (label.rstrip("|;, ") or label) if is_trimmed else label

    def _stands_for_none(self, label: str) -> bool:
        return is_missing(label) and not self._is_literal(label)

    def _named(self, label: str) -> str:
        """Look up the name of a label that is stored as a ClassLabel's number. There, -1 stands for none."""
        names = self._class_names
        if not names:
            return label
        if label.isdecimal() and int(label) < len(names):
            return names[int(label)]
        if self.is_strict and is_minus_one(label) and label not in names:
            self.skips_minus_one = not self.keeps_all
            return label
        return label if self.is_ignored(label) else ""


def tallies(items: Iterable[Item]) -> dict[str, Tally]:
    found: dict[str, Tally] = {}
    for item in items:
        for position, label in enumerate(item.labels):
            if label not in found:
                found[label] = Tally(item.label_places[position] if item.label_places else item.place)
            found[label].count += 1
    return found


def is_minus_one(label: str) -> bool:
    return _comparable(label) == -1


def unclear_minus_one(tally: Tally, noun: str) -> UsageError:
    return UsageError(
        f"{tally.place}: {tally.count:,} row(s), such as this, have -1, which could be a {noun} or mean that a row has "
        "none; give --ignore_label=-1 to skip them, or --ignore_label none to keep them"
    )


def refuse_total(items: Sequence[Item]) -> None:
    """Refuse a spreadsheet's closing row, which has a word such as Total, or the sum of the numbers above it."""
    numbered = [item for item in items if len(item.labels) == 1 and isinstance(_comparable(item.labels[0]), float)]
    values = [float(_comparable(item.labels[0])) for item in numbered]
    are_sentences = 2 * sum(len(" ".join(item.texts).split()) > 3 for item in numbered[:99]) > len(numbered[:99])
    for end in range(max(2, len(numbered) - 3), len(numbered)):
        item, value, above = numbered[end], values[end], values[:end]
        text = " ".join(item.texts).strip()
        is_sum = are_sentences and len(text.split()) < 3 and value > max(above) and math.isclose(value, sum(above))
        if is_sum or (_TOTAL.fullmatch(text.casefold()) and (value not in above or not all(item.texts))):
            raise UsageError(
                f"{item.place}: {text!r} with {item.labels[0]} looks like a total of the rows above; remove the row, "
                "or move it up if it is an example"
            )


def joined_texts(cells: Iterable[str | list[str]]) -> tuple[str, ...]:
    return tuple(cell if isinstance(cell, str) else " ".join(cell) for cell in cells)


def nested_cell(value: Any, place: str) -> str:
    """Clean a text or a number from within a list or an object, as the cells of a table are cleaned."""
    try:
        return str(as_cell(value, "text", None))
    except BadRecord as error:
        raise UsageError(f"{place}: {error}; mend the row") from None


def require_flat(row: Row) -> Row:
    if is_nested(row.originals[-1]):
        raise UsageError(
            f"{row.place}: the label holds objects or nested lists; learn spans with --task tagging, or give another "
            "--label_column"
        )
    return row


@lru_cache(1024)
def _comparable(label: str) -> str | float:
    return number(label) if is_number(label) else label
