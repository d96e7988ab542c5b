"""A reranker's rows are gathered by query. Each passage gets a target from 0, for irrelevant, to 1."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from pretrain.data.labelled.cells import is_number, number, truth_value
from pretrain.data.labelled.columns import ColumnReader
from pretrain.data.labelled.items import Item, LabelledData, Tally, tallies, unclear_minus_one
from pretrain.data.labelled.pairs import PairReader
from pretrain.data.labelled.teacher_scores import Shape, TeacherScores, are_cosines
from pretrain.errors import UsageError


class RankingReader(PairReader):
    """An item's texts are a query and its passages, the best first, and its values are their targets."""

    rows_in_memory = None

    def record(self, item: Item) -> dict[str, Any]:
        return {"query": item.texts[0], "passages": list(item.texts[1:]), "labels": list(item.values)}

    def review_all_labels(self, labels: dict[str, Tally]) -> None:
        """Labels are 1 and 0, grades, or scores."""
        kept = {label: tally for label, tally in labels.items() if not self.is_ignored(label)}
        for label in (label for label in kept if truth_value(label) is None and not is_number(label)):
            raise UsageError(
                f"{labels[label].place}: the label is {label[:40]!r}; give 1 for a relevant passage and 0 for another, "
                "or a grade or a score, or skip such rows with --ignore_label"
            )
        if {-1, 0, 1} == set(map(_value, kept)) and not self.keeps_all:
            raise unclear_minus_one(next(kept[label] for label in kept if _value(label) == -1), "grade")

    def checked(self, data: LabelledData) -> LabelledData:
        every = data.training + data.validation
        if lone := next((item for item in every if len(item.texts) < 2), None):
            raise UsageError(
                f"{lone.place}: the row has one text, but a reranker learns from pairs; name them by --text_column and "
                "--text_pair_column"
            )
        of_label = _scale([_value(label) for label in tallies(every)])
        of_score = (lambda score: min(1, max(0, score))) if are_cosines(every) else _sigmoid
        training, validation = (_by_query(x, of_label, of_score) for x in (data.training, data.validation))
        if all(target >= 0.5 for item in training for target in item.values):
            raise UsageError(
                f"{self.flags.dataset} has no irrelevant passage, so a reranker has nothing to learn; add negatives "
                "with `pretrain mine`, or give pairs with labels of 1 and 0"
            )
        if not any(target for item in training for target in item.values):
            raise UsageError(f"{self.flags.dataset} has no relevant passage; give pairs with labels of 1 and 0")
        return LabelledData(training, validation, ["score"], data.text_columns[:2], data.skipped)

    def _teacher_scores(self, columns: ColumnReader) -> TeacherScores | None:
        """A score on each row is that pair's label."""
        scores = super()._teacher_scores(columns)
        return None if scores and scores.shape is Shape.PAIR else scores


def _value(label: str) -> float:
    return number(label) if (truth := truth_value(label)) is None else float(truth)


def _sigmoid(logit: float) -> float:
    return (1 + math.tanh(logit / 2)) / 2


def _scale(values: list[float]) -> Callable[[float], float]:
    """Grades are divided by the highest. Fractions on both sides of zero, and beyond 1, are logits."""
    if any(x % 1 for x in values) and min(values) < 0 and max(map(abs, values)) > 1:
        return _sigmoid
    highest = max([1.0, *values])
    return lambda value: max(0.0, value) / highest


def _by_query(
    items: Iterable[Item], of_label: Callable[[float], float], of_score: Callable[[float], float]
) -> list[Item]:
    """Of two targets for one pair, the higher counts, since a mined negative may be another row's positive."""
    queries: dict[str, tuple[Item, dict[str, float]]] = {}
    for item in items:
        _, targets = queries.setdefault(item.texts[0], (item, {}))
        for passage, target in zip(item.texts[1:], _targets(item, of_label, of_score), strict=True):
            targets[passage] = max(target, targets.get(passage, 0.0))
    ranked = ((first, sorted(own, key=lambda x: -own[x]), own) for first, own in queries.values())
    return [
        replace(first, texts=(first.texts[0], *passages), labels=(), values=tuple(own[x] for x in passages))
        for first, passages, own in ranked
    ]


def _targets(item: Item, of_label: Callable[[float], float], of_score: Callable[[float], float]) -> Iterator[float]:
    """With a teacher, a target is the mean of the label and the teacher's probability (Hinton et al., 2015)."""
    labels = [of_label(_value(item.labels[0])) if item.labels else 1.0, *[0.0] * (len(item.texts) - 2)]
    if not item.values:
        return iter(labels)
    return ((label + of_score(score)) / 2 for label, score in zip(labels, item.values, strict=True))
