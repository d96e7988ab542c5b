"""A teacher's scores are read in the shapes that sentence-transformers, FlagEmbedding and `pretrain mine` write."""

import re
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from itertools import groupby, pairwise

from loguru import logger

from pretrain.data.labelled.cells import number
from pretrain.data.labelled.column_kinds import Kind
from pretrain.data.labelled.columns import ColumnReader
from pretrain.data.labelled.items import Item
from pretrain.data.reading import Row
from pretrain.data.reading.formats.table import folded, is_nested
from pretrain.errors import UsageError

_BY_ROLE = [re.compile(f"{role} scores?") for role in ("pos(itive)?", "neg(ative)?")]
_NAMES = ("scores", "score", "label", "labels")


class Shape(Enum):
    BY_ROLE = "a column for the positives, and one for the negatives"
    ROW = "the scores of a row's positive and negatives, or the positive's margin over each negative"
    LIST = "a score, or 1 or 0, for each passage of one list"
    PAIR = "a row for each passage, with those of one anchor together"


class TeacherScores:
    """It reads the scores of one file, which are the last cells of its rows."""

    def __init__(self, shape: Shape, columns: list[str]) -> None:
        self.shape, self.columns = shape, columns
        self._are_margins: bool | None = None

    @classmethod
    def find(cls, columns: ColumnReader, texts: Sequence[str]) -> "TeacherScores | None":
        """`texts` are the columns of the anchor, the positive and the negatives."""
        filled = [name for name in columns.names if columns.kind(name) is not Kind.EMPTY and name not in texts]
        by_role = [name for pattern in _BY_ROLE for name in filled if pattern.fullmatch(folded(name))]
        if len(by_role) == 2 and len(texts) > 2:
            return cls(Shape.BY_ROLE, by_role)
        asked = columns.request.label_column
        name = next((name for name in columns.found([asked] if asked else _NAMES) if name in filled), None)
        if name is None or columns.kind(name) not in (Kind.LIST, Kind.FRACTION):
            return None
        if len(texts) > 2:
            return cls(Shape.ROW, [name])
        if columns.kind(name) is Kind.LIST:
            return cls(Shape.LIST, [name])
        anchors = columns.values(texts[0])
        are_grouped = 2 * sum(before == after for before, after in pairwise(anchors)) >= len(anchors)
        return cls(Shape.PAIR, [name]) if are_grouped and folded(name) == "score" else None

    def items(self, row: Row, anchor: str, positives: list[str], negatives: list[str]) -> list[Item]:
        """Return an item for each positive. One without scores is trained by its labels."""
        scores = [_numbers(row, column) for column in range(-len(self.columns), 0)]
        if self.shape in (Shape.LIST, Shape.PAIR):
            _require_count(row, scores[0], len(positives), "passage")
            return self._listed(row.place, anchor, positives, scores[0])
        if not any(scores):
            return [Item(row.place, (anchor, positive, *negatives)) for positive in positives]
        own, others = scores if self.shape is Shape.BY_ROLE else self._split(row, scores[0], positives, negatives)
        _require_count(row, own, len(positives), "positive")
        _require_count(row, others, len(negatives), "negative")
        pairs = zip(positives, own, strict=True)
        return [Item(row.place, (anchor, text, *negatives), values=(score, *others)) for text, score in pairs]

    def merged(self, items: Iterable[Item], skipped: list[str]) -> Iterator[Item]:
        """Join each anchor's scored pairs. A score says nothing alone, so the place of a lone one is noted."""
        for anchor, group in groupby(items, lambda item: item.texts[0]):
            best, *others = own = sorted(group, key=lambda item: -item.values[0])
            if others:
                yield Item(best.place, (anchor, *(x.texts[1] for x in own)), values=tuple(x.values[0] for x in own))
            else:
                skipped.append(best.place)
                logger.debug(f"{best.place}: skipped the only scored pair of its anchor")

    def _listed(self, place: str, anchor: str, passages: list[str], scores: list[float]) -> list[Item]:
        if self.shape is Shape.LIST and set(scores) <= {0, 1}:
            pairs = zip(passages, scores, strict=True)
            return [Item(place, (anchor, text), (str(int(score)),)) for text, score in pairs]
        order = sorted(range(len(passages)), key=lambda index: -scores[index])
        return [Item(place, (anchor, *(passages[x] for x in order)), values=tuple(scores[x] for x in order))]

    def _split(self, row: Row, scores: list[float], positives: list[str], negatives: list[str]) -> list[list[float]]:
        """The file's first row shows whether the numbers are margins, by having one for each negative."""
        if self._are_margins is None:
            self._are_margins = len(scores) == len(negatives) and folded(self.columns[0]) != "scores"
        if not self._are_margins:
            _require_count(row, scores, len(positives) + len(negatives), "passage")
            return [scores[: len(positives)], scores[len(positives) :]]
        middle = max(scores) / 2  # so that the scores lie round zero, as logits do
        return [[middle] * len(positives), [middle - margin for margin in scores]]


def are_cosines(items: Iterable[Item]) -> bool:
    """Tell scores from -1 to 1, such as cosines or probabilities, from logits."""
    return all(abs(score) <= 1.001 for item in items for score in item.values)


def _numbers(row: Row, column: int) -> list[float]:
    cell = row.cells[column]
    if isinstance(cell, str):
        is_list = cell.startswith(("[", "(")) and cell.endswith(("]", ")"))
        cell = cell[1:-1].replace(",", " ").split() if is_list else [cell] * bool(cell)
    try:
        if is_nested(row.originals[column]):
            raise ValueError("is nested")
        return [number(text) for text in cell]
    except ValueError as error:
        shown = str(row.originals[column])[:60]
        raise UsageError(f"{row.place}: a score in {shown} {error}; mend it, or remove the row") from None


def _require_count(row: Row, scores: list[float], count: int, noun: str) -> None:
    if len(scores) != count:
        raise UsageError(
            f"{row.place}: the row has {len(scores)} score(s) for {count} {noun}(s); give one for each, or leave the "
            "scores out with --ignore_columns"
        )
