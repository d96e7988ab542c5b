"""Multi-label classification gives a text, or a pair of texts, any number of labels, each by its own sigmoid."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from loguru import logger
from torch import Tensor

from pretrain.data.labelled.cells import find_separator, truth_value, written_list
from pretrain.data.labelled.columns import UsualColumns, found_columns, other_columns, text_columns
from pretrain.data.labelled.dataset import require_known
from pretrain.data.labelled.items import Item, ItemReader, Tally, joined_texts, require_flat
from pretrain.data.reading import Columns, Row
from pretrain.errors import UsageError
from pretrain.experiment.card import CardText
from pretrain.model.classifier import output_layer
from pretrain.tasks.base.finetuning import Finetuning, LogitsOf
from pretrain.tasks.base.scores import multilabel_scores, rounded


class LabelSetReader(ItemReader):
    """A row's labels are a list, a text with separators, a multi-hot vector, or a column of 0 and 1 for each."""

    usual_columns = UsualColumns(("labels", "label", "tags", "categories", "category", "classes", "class", "target"))
    _separator: str | None = None  # the training data's also holds for later files

    def _choose(self, columns: Columns) -> list[str]:
        self._indicators = self._indicator_columns(columns) if self.request.is_labelled else []
        if not self._indicators:
            return super()._choose(columns)
        texts = text_columns(columns, self.request, self.usual_columns, self._indicators)
        self.request = replace(self.request, trained_on=self.request.trained_on or tuple(texts))
        self.class_names = list(dict.fromkeys([*self.class_names, *self._indicators]))
        return texts + self._indicators

    def _indicator_columns(self, columns: Columns) -> list[str]:
        if asked := self.request.label_column:
            names = [] if "," not in asked or columns.find(asked) else asked.split(",")
            return [columns.require(name.strip(), "--label_column") for name in names]
        if found_columns(columns, self.usual_columns.labels):
            return []
        others = other_columns(columns, text_columns(columns, self.request, self.usual_columns, []))
        values = (str(row[name]).strip() for row in columns.sample for name in others if row.get(name))
        return others if len(others) > 1 and all(truth_value(value) is not None for value in values) else []

    def _items_of_file(self, rows: Iterable[Row]) -> Iterator[Item]:
        if not self.request.is_labelled:
            return super()._items_of_file(rows)
        if self._indicators:
            return map(self._item_of_indicators, rows)
        rows = list(rows)
        lists = self._as_positions(self._label_lists(rows))
        return (self._item_of_list(row, labels) for row, labels in zip(rows, lists, strict=True))

    def _label_lists(self, rows: list[Row]) -> list[list[str]]:
        cells = [row.cells[-1] for row in map(require_flat, rows)]
        cells = [x if isinstance(x, list) or (listed := written_list(x)) is None else listed for x in cells]
        if not self._separator and (found := find_separator({x for x in cells if isinstance(x, str)})):
            self._separator = found
            logger.info(f"{rows[0].place} and the rows after it: labels are split at {found!r}")
        split = (x if isinstance(x, list) else _unbracketed(x).split(self._separator or "\n") for x in cells)
        return [[label.strip() for label in labels if label.strip()] for labels in split]

    def _as_positions(self, lists: list[list[str]]) -> list[list[str]]:
        """Turn multi-hot vectors, such as [0, 1, 1], into their labels' numbers. Other lists stay as they are."""
        vectors = [list(map(truth_value, labels)) for labels in lists]
        sizes = {len(vector) for vector in vectors if vector}
        if self._class_names or len(sizes) != 1 or sizes == {1} or any(None in vector for vector in vectors):
            return lists
        numbers = list(map(str, range(sizes.pop())))
        self.class_names = self.class_names or numbers
        return [list(compress(numbers, vector)) for vector in vectors]

    def _item_of_list(self, row: Row, stored: list[str]) -> Item:
        labels = list(map(self._named, stored))
        if "" in labels:
            number = stored[labels.index("")]
            raise UsageError(
                f"{row.place}: the label {number} has no name; skip such rows with --ignore_label={number}"
            )
        return Item(row.place, joined_texts(row.cells[:-1]), tuple(sorted(set(labels))))

    def _item_of_indicators(self, row: Row) -> Item:
        count, labels = len(self._indicators), []
        for name, cell in zip(self._indicators, map(str, row.cells[-count:]), strict=True):
            if cell and self.is_ignored(cell):
                labels.append(cell)
            elif cell and truth_value(cell) is None:
                raise UsageError(
                    f"{row.place}: {name!r} is {cell[:40]!r}, not 0 or 1; give --label_column the labels' columns, "
                    "with commas between them, or skip such rows with --ignore_label"
                )
            elif truth_value(cell):
                labels.append(name)
        return Item(row.place, joined_texts(row.cells[:-count]), tuple(sorted(labels)))

    def review_labels(self, labels: Mapping[str, Tally]) -> None:
        super().review_labels(labels)
        if spaced := [label for label in labels if " " in label and not self._separator]:
            logger.info(f"{spaced[0]!r} is taken as one label; put | between labels if it is several")


def _unbracketed(cell: str) -> str:
    return cell[1:-1] if cell.startswith("[") and cell.endswith("]") and cell.count("[") == 1 else cell


class Multilabel(Finetuning):
    reader = LabelSetReader
    problem_type = "multi_label_classification"
    logged_metrics = ("accuracy", "precision", "recall", "f1", "micro_f1")
    compared_metrics = ("f1", "micro_f1")
    card = CardText(
        "multi-label text classifier",
        "text-classification",
        'print([x for x in pipe($input, top_k=None) if x["score"] > 0.5])',
        note="Losses are in nats per row and label. Accuracy counts the rows whose labels are all right.",
    )

    @classmethod
    def recognises(cls, config: Any) -> bool:
        return cls.has_head(config) and config.problem_type == cls.problem_type

    def targets(self, items: Sequence[Item]) -> np.ndarray:
        ids = self.spec.config.label2id
        require_known(items, ids, "the run's model")
        targets = np.zeros((len(items), len(ids)), bool)
        for row, item in zip(targets, items, strict=True):
            row[[ids[label] for label in item.labels]] = True
        return targets

    def init_output_bias(self, model: Any) -> None:
        """Start each label at its frequency (Lin et al., 2017), or the encoder collapses to a constant to learn it."""
        if (bias := output_layer(model).bias) is not None:
            targets = self._training.targets
            bias.data.copy_(torch.from_numpy((targets.sum(0) + 0.5) / (len(targets) + 1)).logit())

    @staticmethod
    def loss(logits: Tensor, targets: Tensor) -> Tensor:
        """A row's loss is the mean over the labels, as in transformers."""
        return F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="sum") / logits.shape[1]

    def scores(self, items: Sequence[Item], logits: np.ndarray) -> dict[str, Any]:
        guesses = [list(compress(self.labels, row)) for row in logits > 0]
        return multilabel_scores([item.labels for item in items], guesses)

    @staticmethod
    def predictions(items: Sequence[Item], logits_of: LogitsOf, labels: Sequence[str]) -> Iterator[dict[str, Any]]:
        logits = logits_of(items)
        for item, chosen, row in zip(items, (logits > 0).tolist(), rounded(logits.sigmoid()), strict=True):
            if any(item.texts):
                yield {"labels": list(compress(labels, chosen)), "probabilities": dict(zip(labels, row, strict=True))}
            else:
                yield {"labels": [], "probabilities": {}}


TASK = Multilabel
