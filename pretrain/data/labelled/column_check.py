"""A column of prose, lists or labels is used, or a flag leaves it out, or its file is refused."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

from loguru import logger

from pretrain.data.labelled.column_kinds import (
    TEXT_NAME,
    Kind,
    could_judge,
    is_metadata,
    is_varied,
    kind_of,
)
from pretrain.data.labelled.columns import AGREED_LABEL, PAIRS, TAG_COLUMNS, ColumnReader
from pretrain.data.reading import Row
from pretrain.data.reading.formats.table import folded
from pretrain.data.reading.text_column import listed_columns
from pretrain.errors import UsageError

_PARTS = re.compile(r"[^\s,;|]+")


class ColumnCheck:
    """It accounts for every column of one file, once a task has chosen those that it reads."""

    def __init__(self, columns: ColumnReader, used: Sequence[str], wants_labels: bool) -> None:
        self._columns, self._used, self._wants_labels = columns, used, wants_labels
        self._is_for_learning = columns.request.is_labelled or columns.request.ignore_columns is not None
        self._accounted_for = set(columns.all_names)

    def require_all_used(self) -> None:
        """Refuse a leftover column of prose, lists or labels, unless a flag has chosen another for its role."""
        columns, used, wants_labels = self._columns, self._used, self._wants_labels
        self._review_used()
        left = [name for name in columns.substantial(used) if columns.kind(name) is not Kind.EMPTY]
        kinds, is_labelled = [columns.kind(name) for name in used], columns.request.is_labelled
        # Multi-label data has a column of 0 and 1 for each label.
        binary = [name for name in left if columns.kind(name) is Kind.BINARY]
        are_indicators = len(binary) > 1 and kinds[-1] is not Kind.FRACTION and not columns.usual.labels_are_text
        may_be_unnamed = kinds.count(Kind.BINARY) > 1 or not is_labelled
        is_raw_text = not (is_labelled or wants_labels) and self._is_for_learning
        for name in left:
            kind, values = columns.kind(name), columns.values(name)
            if is_raw_text and kind is Kind.NAME and is_varied(values):  # such as a product beside its description
                kind = Kind.PROSE
            holds_labels = (may_be_unnamed and could_judge(kind, values)) or (name in binary and are_indicators)
            self._account_for(name, kind, values, holds_labels, columns.file)
        if unused := [name for name in columns.names if name not in used]:
            logger.info(f"{columns.file}: reading {listed_columns(used)}, and leaving out {listed_columns(unused)}")
        self._accounted_for -= {name for name in unused if columns.kind(name) is Kind.EMPTY}

    def require_no_new_column(self, row: Row) -> None:
        """Check a row for columns that the file's first rows lack, or leave empty."""
        for name in sorted(row.fields.keys() - self._accounted_for):
            values = [row.fields[name]]
            if (kind := kind_of(name, values)) is not Kind.EMPTY:
                self._accounted_for.add(name)
                if folded(name) not in {*self._columns.unwanted, *map(folded, self._used)} and not is_metadata(
                    name, values
                ):
                    self._account_for(name, kind, values, False, f"{row.place}, unlike the first rows")

    def _account_for(self, name: str, kind: Kind, values: Sequence[Any], holds_labels: bool, place: str) -> None:
        """Refuse an unused column, with the flags that would settle it, unless one of them is given."""
        request, usual = self._columns.request, self._columns.usual
        holds_labels |= kind in usual.label_kinds and bool(usual.label_name.fullmatch(folded(name)))
        could_be_text = not holds_labels and (kind is Kind.PROSE or (kind is Kind.LIST and self._is_for_learning))
        could_be_labels = holds_labels or kind is Kind.LIST or (could_be_text and usual.labels_are_text)
        could_be_labels &= self._wants_labels
        are_labels_named = request.label_column or folded(self._used[-1]) == folded(AGREED_LABEL)
        is_settled = (could_be_text and request.text_column) or (could_be_labels and are_labels_named)
        if is_settled or not (could_be_text or could_be_labels):
            return
        remedies = []
        if could_be_text and usual.takes_pairs:
            remedies.append("--text_column and --text_pair_column the two texts of a pair")
        if could_be_text and self._wants_labels and not request.is_labelled:
            remedies.append("--negative_column its name if it holds hard negatives")
        if could_be_labels and (request.is_labelled or holds_labels):
            remedies.append(f"{usual.label_flag} the column of the {usual.label_noun}")
        if request.ignore_columns is None:
            remedies += ["--text_column the one text to read"] * could_be_text
        else:
            remedies.append(
                f"--ignore_columns {shlex.quote(','.join([*request.ignore_columns, name]))} to leave it out"
            )
        raise UsageError(
            f"{place}: the column {name!r} holds {usual.label_noun if holds_labels else kind.value}, but only "
            f"{listed_columns(self._used)} would be read; give {', or '.join(remedies)}"
        )

    def _review_used(self) -> None:
        """Refuse chosen columns whose names or cells show that the file is of another shape."""
        columns = self._columns
        request, usual, text, last = columns.request, columns.usual, self._used[0], self._used[-1]
        is_usual = usual.label_name.fullmatch(folded(last)) or (folded(last) in TAG_COLUMNS and not usual.takes_pairs)
        is_header = is_usual or request.label_column or TEXT_NAME.fullmatch(folded(text))
        if request.is_labelled and not (is_header or usual.labels_are_text):
            parts = {part for value in columns.values(last) for part in _PARTS.findall(str(value))}
            if parts.issuperset(_PARTS.findall(last)):
                raise UsageError(
                    f"{columns.file}: {last!r} heads a column and is also among its values, so the first row looks "
                    "like data; name the columns by --columns, or give --label_column if it is a header"
                )
        if request.text_column or request.ignore_columns or not usual.takes_pairs:
            return
        if firsts := [first for first, second in PAIRS if folded(second) == folded(text)]:
            cause = f"is the second text of a pair, but there is no {firsts[0]!r}; add that"
        elif columns.values(text) and all(_is_pair(value) for value in columns.values(text)):
            cause = "lists two texts in every row; put a pair in two columns"
        else:
            return
        raise UsageError(
            f"{columns.file}: {text!r} {cause}, or give --text_column {shlex.quote(text)} to read one text"
        )


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(" " in str(text) for text in value)
