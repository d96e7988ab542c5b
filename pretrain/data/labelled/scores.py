"""Scores are numbers, written with the decimal mark that most of their column has."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

from pretrain.data.labelled.cells import decimal_marks, is_ambiguous, is_number, number
from pretrain.data.labelled.column_kinds import SCORE_NAME, Kind
from pretrain.data.labelled.columns import UsualColumns
from pretrain.data.labelled.items import Item, ItemReader, LabelledData, Tally, unclear_minus_one
from pretrain.errors import UsageError

_MARK_NAMES = {".": "point", ",": "comma"}


class ScoreReader(ItemReader):
    usual_columns = UsualColumns(
        ("score", "label", "labels", "target", "similarity_score", "relatedness_score"),
        rarer_labels=(),
        label_name=SCORE_NAME,
        label_kinds=(Kind.BINARY, Kind.WHOLE, Kind.FRACTION),
        label_noun="scores",
    )

    def record(self, item: Item) -> dict[str, Any]:
        return super().record(item) | {"label": float(item.labels[0])}

    def review_all_labels(self, labels: dict[str, Tally]) -> None:
        """-1 is a score like any other, unless it stands further below the rest than any two of them are apart."""
        numbers = {number(label): label for label in reversed(labels) if is_number(label)}
        ordered = sorted(numbers)
        if len(ordered) > 3 and ordered[0] == -1 and ordered[1] >= 0 and not self._is_literal(numbers[-1]):
            first, *others = (after - before for before, after in pairwise(ordered))
            if first > max(others):
                raise unclear_minus_one(labels[numbers[-1]], "score")

    def checked(self, data: LabelledData) -> LabelledData:
        if self.flags.label_names:
            raise UsageError("--label_names names classes, but --task regression learns a number; drop it")
        items, count = data.training + data.validation, len(data.training)
        scores = self.scores(items, ", skip such rows with --ignore_label,")
        if len(set(scores[:count])) == 1:
            raise UsageError(
                f"{items[0].place}: this and every other score is {scores[0]}, so there is nothing to learn; give "
                "data with different scores, or another --label_column"
            )
        items = [replace(item, labels=(repr(score),)) for item, score in zip(items, scores, strict=True)]
        return replace(data, training=items[:count], validation=items[count:], labels=["score"])

    def scores(self, items: Sequence[Item], other_remedy: str = "") -> list[float]:
        cells = Counter(item.labels[0] for item in items)
        parse = _parser(cells) if self.is_strict else partial(number, marks=decimal_marks(cells))
        scores = []
        for item in items:
            try:
                scores.append(parse(item.labels[0]))
            except ValueError as error:
                raise UsageError(
                    f"{item.place}: the score {item.labels[0][:40]!r} {error}; write it as the others are, or all like "
                    f"1234.5{other_remedy} or give another --label_column"
                ) from None
        return scores


def _parser(cells: Counter[str]) -> Callable[[str], float]:
    """Take a vote on the decimal mark. 1.234 is read only where the other numbers show what its mark is."""
    plain = [cell for cell in cells if not is_ambiguous(cell)]
    proven = decimal_marks(plain)
    has_hundreds = any(abs(number(cell)) >= 100 for cell in plain if is_number(cell))
    voters = plain if any("." in cell and "," in cell for cell in plain) else cells
    votes = {mark: sum(cells[cell] for cell in voters if mark in _marks(cell)) for mark in _MARK_NAMES}
    mark = max(votes, key=lambda mark: (votes[mark], mark in proven))

    def parse(cell: str) -> float:
        if not is_ambiguous(cell):
            if _marks(cell) - {mark}:
                raise ValueError(f"has no decimal {_MARK_NAMES[mark]}, as most others have, but another mark")
        elif not (has_hundreds if mark not in cell else mark in proven or (mark == "." and not has_hundreds)):
            raise ValueError(f"may have a decimal {'comma' if ',' in cell else 'point'} or a thousands separator")
        return number(cell, mark)

    return parse


def _marks(cell: str) -> set[str]:
    return set(_MARK_NAMES) & set(cell) if is_ambiguous(cell) else decimal_marks([cell])
