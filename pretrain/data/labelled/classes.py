"""Labels that are classes are named, put in order, and checked against the form that most of them have."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from loguru import logger

from pretrain.data.labelled.cells import SEPARATORS, is_number, number, whole_number
from pretrain.data.labelled.items import Item, ItemReader, LabelledData, Tally, is_minus_one, tallies, unclear_minus_one
from pretrain.data.labelled.label_names import new_names, read_label_names
from pretrain.data.reading import Source
from pretrain.data.reading.text_column import listed_columns
from pretrain.errors import UsageError

_ROWS_TO_JUDGE_BY = 50
IF_A_CLASS = "or, if every label is meant as written, give --ignore_label none or list them in --label_names"


class ClassReader(ItemReader):
    """A row has one class."""

    is_stratified = True

    @cached_property
    def _names(self) -> list[str]:
        flags = self.flags
        return read_label_names(flags.label_names, flags.encoding) if flags.label_names else []

    def open_splits(self) -> tuple[list[Source], list[Source]]:
        self.ignore_either_way(self._names)
        return super().open_splits()

    def record(self, item: Item) -> dict[str, Any]:
        return super().record(item) | {"label": item.labels[0]}

    def review_all_labels(self, labels: dict[str, Tally]) -> None:
        """-1 means "no label" beside 0, 1, 2 and so on, and is a class beside one other or on a scale from below it."""
        odd = next(filter(is_minus_one, labels), None)
        if odd is None or self.skips_minus_one or self._is_literal(odd):
            return
        others = {label: whole_number(label) for label in labels if not is_minus_one(label)}
        numbers = {value for value in others.values() if value is not None}
        if None in others.values() and all(map(is_number, others)):
            return  # these are scores, and are refused as such
        if None not in others.values() and numbers:
            if min(numbers) < -1 or len(self._names) == len(numbers) + 1:
                return
            self.skips_minus_one = min(numbers) == 0 and max(numbers) >= 2
        if not self.skips_minus_one and sum(not self.is_ignored(label) for label in others) > 1:
            raise unclear_minus_one(labels[odd], "class")

    def checked(self, data: LabelledData) -> LabelledData:
        names, every = self._names, tallies(data.training + data.validation)
        if names:
            data = _renamed(data, new_names(every, names, self.class_names))
        elif self.is_strict and not self.class_names:
            self._review(every)
            data = _renamed(data, {label: without_decimals(label) for label in every})
        found = tallies(data.training)
        if len(found) < 2:
            cause = next((f"{x.place}: this and every other label is {label!r}" for label, x in found.items()), None)
            raise UsageError(
                f"{cause or f'{self.flags.dataset} has no labels'}, so there is nothing to learn; give data with two "
                "labels or more, or another --label_column"
            )
        self._review_count(data.training, len(found))
        listed = [name for name in names or self.class_names if not self.is_ignored(name)]
        labels = list(dict.fromkeys([*listed, *_in_order(found)]))
        require_known(data.validation, labels, "the training data")
        return replace(data, labels=labels)

    def _is_literal(self, label: str) -> bool:
        return super()._is_literal(label) or label in self._names

    def _review(self, labels: Mapping[str, Tally]) -> None:
        """Refuse unnamed labels that are probably not what the task needs."""
        numbers = [label for label in labels if is_number(label)]
        are_numbers = 2 * sum(labels[label].count for label in numbers) > sum(x.count for x in labels.values())
        if are_numbers and (score := next((label for label in numbers if number(label) % 1), None)):
            raise UsageError(
                f"{labels[score].place}: the label {score} is a score; learn scores with --task regression, or list "
                "them all in --label_names if they are classes"
            )
        if not self.keeps_all:
            _refuse_other_form(labels, are_numbers)
            refuse_twins(labels)
            for label, tally in labels.items():
                parts = next((label.split(mark) for mark in SEPARATORS if mark in label), [])
                if parts and all(part.strip() in labels for part in parts):
                    raise UsageError(
                        f"{tally.place}: {label!r} joins {len(parts)} labels; keep one, use --task multilabel, "
                        f"{IF_A_CLASS}"
                    )

    def _review_count(self, items: list[Item], classes: int) -> None:
        if len(items) < _ROWS_TO_JUDGE_BY or 2 * classes <= sum(len(item.labels) for item in items):
            return
        cause = f"{len(items):,} rows have {classes:,} different labels"
        if self.is_strict and not (self.flags.label_column or self._names or self.class_names):
            raise UsageError(f"{items[0].place}: {cause}, which look like no classes; give --label_column their column")
        logger.info(cause)


def require_known(items: Iterable[Item], labels: Collection[str], owner: str) -> None:
    for label, tally in tallies(items).items():
        if label not in labels:
            raise UsageError(
                f"{tally.place}: the label {label!r} is not in {owner}, which has {listed_columns(sorted(labels))}; "
                "mend it, train on rows that have it, or skip its rows with --ignore_label"
            )


def refuse_twins(labels: Mapping[str, Tally]) -> None:
    alike: dict[str, Counter[str]] = defaultdict(Counter)
    for label, tally in labels.items():
        alike[" ".join(unicodedata.normalize("NFKC", label).casefold().split()).strip(".'\"") or label][label] = (
            tally.count
        )
    for twins in (twins for twins in alike.values() if len(twins) > 1):
        (usual, _), (odd, _) = twins.most_common(2)
        raise UsageError(
            f"{labels[odd].place}: the label {odd!r} differs from {usual!r} only in case, spacing or punctuation; "
            f"spell them alike, {IF_A_CLASS}"
        )


def _refuse_other_form(labels: Mapping[str, Tally], are_numbers: bool) -> None:
    for label, tally in labels.items():
        if is_number(label) != are_numbers:
            raise UsageError(
                f"{tally.place}: the label is {label[:40]!r}, though most are {'numbers' if are_numbers else 'names'}; "
                f"mend it, skip such rows with --ignore_label, {IF_A_CLASS}"
            )


def without_decimals(label: str) -> str:
    """pandas writes 1 as 1.0 in a column that has a gap. A code such as 007 keeps its zeros."""
    return label if (label.isascii() and label.isdecimal()) or not is_number(label) else f"{number(label):.15g}"


def _renamed(data: LabelledData, names: Mapping[str, str]) -> LabelledData:
    if all(old == new for old, new in names.items()):
        return data
    training, validation = (
        [replace(item, labels=tuple(names[label] for label in item.labels)) for item in items]
        for items in (data.training, data.validation)
    )
    return replace(data, training=training, validation=validation)


def _in_order(labels: Collection[str]) -> list[str]:
    """Sort numbers by value, before names. Beside a 0, negative ones go last, so that 0 to N are their own ids."""
    numbers = {label: value for label in labels if (value := whole_number(label)) is not None}
    has_zero = 0 in numbers.values()
    by_value = sorted(numbers, key=lambda label: (has_zero and numbers[label] < 0, numbers[label], label))
    return by_value + sorted(label for label in labels if label not in numbers)
