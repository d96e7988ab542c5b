"""A row's labels are a list, a text with separators, a multi-hot vector, or a column of 0 and 1 for each."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import compress
from typing import Any

from loguru import logger

from pretrain.data.labelled.cells import SEPARATORS, is_unknown, truth_value, written_list
from pretrain.data.labelled.classes import IF_A_CLASS, ClassReader
from pretrain.data.labelled.column_kinds import Kind, is_metadata
from pretrain.data.labelled.columns import ColumnReader, UsualColumns
from pretrain.data.labelled.items import Item, Tally, is_minus_one, joined_texts, require_flat
from pretrain.data.reading import Row
from pretrain.errors import UsageError

# These are common within a label too, as in C#, so a cell must be made of labels that also occur alone.
_RARER_SEPARATORS = "#/+ "
_NO_SEPARATOR = "\n"
_UNSCORED = ("-1",)


class LabelSetReader(ClassReader):
    usual_columns = UsualColumns(
        ("labels", "label", "tags", "categories", "category", "classes", "class", "target"),
        label_kinds=(*UsualColumns.label_kinds, Kind.LIST),
    )
    # What the training data has also holds for later files.
    _separator: str | None = None
    _width: int | None = None  # of the multi-hot vectors, or 0 if the labels are not written so
    _indicators: Sequence[str] = ()

    def record(self, item: Item) -> dict[str, Any]:
        return dict(zip(("text", "text_pair"), item.texts, strict=False)) | {"labels": list(item.labels)}

    def review_all_labels(self, labels: dict[str, Tally]) -> None:
        self.skips_minus_one = not self._is_literal("-1")

    def _stands_for_none(self, label: str) -> bool:
        return super()._stands_for_none(label) and not is_unknown(label)

    def _choose(self, columns: ColumnReader) -> list[str]:
        earlier = self._indicators
        self._indicators = self._indicator_columns(columns) if self.request.is_labelled else []
        if self._indicators and earlier and self.is_strict:
            self._indicators = [columns.require(name, "--label_column") for name in earlier]
        if not self._indicators:
            return super()._choose(columns)
        texts = columns.texts(list(self._indicators))
        self._remember(columns, texts, [])
        self.class_names = list(dict.fromkeys([*self.class_names, *self._indicators]))
        return [*texts, *self._indicators]

    def _indicator_columns(self, columns: ColumnReader) -> list[str]:
        if asked := self.request.label_column:
            names = [] if "," not in asked or columns.found([asked]) else asked.split(",")
            return [columns.require(name.strip(), "--label_column") for name in names]
        usual = columns.found(self.usual_columns.labels)
        if any(not self.is_strict or columns.kind(name) is not Kind.BINARY for name in usual):
            return []
        others = columns.others(columns.texts(usual))
        if not self.is_strict:
            cells = (cell.strip() for name in others for cell in columns.values(name) if cell and isinstance(cell, str))
            return others if len(others) > 1 and all(truth_value(cell) is not None for cell in cells) else []
        # Where a blank stands for 0, a rare label's first cells are all blank.
        has_zeros = any(str(cell).strip() == "0" for name in others for cell in columns.values(name))
        kinds = (Kind.BINARY,) if has_zeros else (Kind.BINARY, Kind.EMPTY)
        named = (x for x in others if not (is_metadata(x, columns.values(x)) and len(others) > 2))
        found = [x for x in named if columns.kind(x) in kinds[: 1 if x.startswith("column ") else None]]
        return found if len(found) > 1 and any(columns.kind(name) is Kind.BINARY for name in found) else []

    def _items_of_file(self, rows: Iterable[Row]) -> Iterator[Item]:
        if not self.request.is_labelled:
            return super()._items_of_file(rows)
        indicators, rows = self._indicators, list(rows)
        if indicators:
            return self._items_of_indicators(rows, indicators)
        lists = self._label_lists(rows)
        if not self.is_strict:
            self._width = None
        if self._width is None and not self._class_names:
            self._width = _vector_width(lists, self.is_strict)
            self.class_names = self.class_names or list(map(str, range(self._width)))
        return (self._item_of_list(row, labels) for row, labels in zip(rows, lists, strict=True))

    def _label_lists(self, rows: list[Row]) -> list[list[str]]:
        cells = [row.cells[-1] for row in map(require_flat, rows)]
        cells = [x if isinstance(x, list) or (listed := written_list(x)) is None else listed for x in cells]
        if self.is_strict:
            cells = [x if isinstance(x, list) else "" if self._stands_for_none(x) else self._trimmed(x) for x in cells]
        texts = Counter(cell for cell in cells if cell and isinstance(cell, str))
        are_lists = self.is_strict and sum(bool(x) and isinstance(x, list) for x in cells) > texts.total()
        if not (self._separator or are_lists):
            self._separator = _likeliest_separator(texts) if self.is_strict else _first_separator(texts)
            if self._separator:
                logger.info(f"{rows[0].place} and the rows after it: labels are split at {self._separator!r}")
        lists = [x if isinstance(x, list) else _split(x, self._separator or _NO_SEPARATOR) for x in cells]
        lists = [[self._trimmed(x) for x in labels if x and not self._stands_for_none(x)] for labels in lists]
        if self.is_strict and not self.keeps_all:
            known = {label for labels in lists for label in labels}
            for row, cell, labels in zip(rows, cells, lists, strict=True):
                if isinstance(cell, str):
                    self._refuse_odd_cell(row.place, labels, known, are_lists)
            if self._width != 0 and not self._separator and _are_bit_strings(texts):
                return [list(cell) if isinstance(cell, str) else cell for cell in cells]
        return lists

    def _refuse_odd_cell(self, place: str, labels: list[str], known: Collection[str], are_lists: bool) -> None:
        for label in (label for label in labels if not self._is_literal(label)):
            if is_unknown(label):
                raise UsageError(f"{place}: {label!r} is no label; mend it, or skip such rows with --ignore_label")
            is_odd = label.count("[") != label.count("]")
            for mark in (mark for mark in SEPARATORS if mark in label):
                are_known = [part.strip() in known for part in label.split(mark)]
                is_odd |= are_lists or (all if mark in ",，、" else any)(are_known)
            if is_odd:
                form = "lists" if are_lists else f"split at {self._separator!r}"
                raise UsageError(
                    f"{place}: {label[:60]!r} is not written as the other rows' labels are, which are {form}; mend "
                    f"it, {IF_A_CLASS}"
                )

    def _item_of_list(self, row: Row, stored: list[str]) -> Item:
        texts = joined_texts(row.cells[:-1])
        if self._width and stored:
            if len(stored) != self._width and not all(map(is_minus_one, stored)):
                raise UsageError(
                    f"{row.place}: the vector has {len(stored)} entries, where most have {self._width}; give it a 0 or "
                    "1 for each label"
                )
            return Item(row.place, texts, self._marked(row.place, list(map(str, range(len(stored)))), stored))
        if not self._is_literal("-1") and 0 < sum(map(is_minus_one, stored)) < len(stored):
            raise UsageError(f"{row.place}: -1 stands beside labels; remove it, or skip the row by --ignore_label=-1")
        labels = list(map(self._named, stored))
        if "" in labels:
            number = stored[labels.index("")]
            raise UsageError(
                f"{row.place}: the label {number} has no name; skip such rows with --ignore_label={number}"
            )
        return Item(row.place, texts, tuple(sorted(set(labels))))

    def _items_of_indicators(self, rows: list[Row], names: Sequence[str]) -> Iterator[Item]:
        count = len(names)
        marks = [["" if self._stands_for_none(str(x)) else str(x) for x in row.cells[-count:]] for row in rows]
        has_zeros = self.is_strict and 2 * sum(map(all, marks)) > len(marks)
        for row, cells in zip(rows, marks, strict=True):
            texts = joined_texts(row.cells[:-count])
            if has_zeros and any(texts) and not any(cells):
                raise UsageError(
                    f"{row.place}: the row has no 0 or 1, as most have; fill them in, or write -1 in each to skip it"
                )
            yield Item(row.place, texts, self._marked(row.place, names, cells))

    def _marked(self, place: str, names: Sequence[str], cells: Sequence[str]) -> tuple[str, ...]:
        """Return the names whose cell is 1. A row that is to be skipped gets the label that says so."""
        if self.is_strict and not self.keeps_all and all(map(is_minus_one, cells)):
            return _UNSCORED
        ignored = [
            cell for cell in cells if cell and self.is_ignored(cell) and (not self._width or truth_value(cell) is None)
        ]
        for name, cell in zip(names, cells, strict=True):
            if cell and cell not in ignored and truth_value(cell) is None:
                remedy = "give --label_column the labels' columns, with commas between them" * (not self._width)
                raise UsageError(
                    f"{place}: {name!r} is {cell[:40]!r}, not 0 or 1; {remedy or 'mend it'}, or skip such rows with "
                    f"--ignore_label={cell[:40]}"
                )
        return tuple(sorted({*ignored, *compress(names, map(truth_value, cells))}))


def _split(cell: str, separator: str) -> list[str]:
    is_bracketed = cell.startswith("[") and cell.endswith("]") and cell.count("[") == 1
    return [label for part in (cell[1:-1] if is_bracketed else cell).split(separator) if (label := part.strip())]


def _joins_labels(cell: str, mark: str, cells: Collection[str]) -> bool:
    return all(x.strip() and (x.strip() in cells or x.isdecimal()) for x in cell.split(mark))


def _likeliest_separator(cells: Counter[str]) -> str | None:
    """The right separator leaves the fewest different labels. Of two that tie, the one in more cells wins."""
    holding = {mark: [cell for cell in cells if mark in cell] for mark in SEPARATORS + _RARER_SEPARATORS}
    marks = [mark for mark in SEPARATORS if holding[mark]]
    for mark in _RARER_SEPARATORS:
        joined = sum(cells[cell] for cell in holding[mark] if _joins_labels(cell, mark, cells))
        marks += [mark] * (2 * joined > sum(cells[cell] for cell in holding[mark]))

    def cost(mark: str) -> tuple[int, int]:
        return len({x for cell in cells for x in _split(cell, mark)}), -sum(cells[cell] for cell in holding[mark])

    return min(marks, key=cost, default=None)


def _first_separator(cells: Collection[str]) -> str | None:
    """Earlier releases took the first mark that any cell has."""
    usual = (mark for mark in SEPARATORS if any(mark in cell for cell in cells))
    rarer = (mark for mark in _RARER_SEPARATORS if any(mark in x and _joins_labels(x, mark, cells) for x in cells))
    return next(usual, None) or next(rarer, None)


def _are_bit_strings(cells: Counter[str]) -> bool:
    bits = [cell for cell in cells if re.fullmatch("[01]{3,}", cell)]
    return 2 * sum(cells[cell] for cell in bits) > cells.total()


def _vector_width(lists: list[list[str]], by_majority: bool) -> int:
    """Return the length of multi-hot vectors such as [0, 1, 1], or 0 if the lists hold the labels themselves."""
    filled = [labels for labels in lists if labels and not (by_majority and all(map(is_minus_one, labels)))]
    vectors = [vector for labels in filled if None not in (vector := list(map(truth_value, labels)))]
    width, count = next(iter(Counter(map(len, vectors)).most_common(1)), (0, 0))
    # The only longer list of label numbers that could be a vector is [0, 1].
    is_clear = 2 * sum(len(x) == width and x != [False, True] for x in vectors) > len(filled) - count
    is_usual = count == len(filled) or (by_majority and 2 * count > len(filled) and is_clear)
    return width if is_usual and width > 1 else 0
