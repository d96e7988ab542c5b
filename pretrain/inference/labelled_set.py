"""A fine-tuned classifier is scored on further labelled rows, such as MNLI's two development sets."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pretrain.config.finetune_flags import LabelledFlags
from pretrain.data.labelled.classes import ClassReader, require_known, without_decimals
from pretrain.data.labelled.columns import ColumnRequest
from pretrain.data.labelled.dataset import identity_of
from pretrain.data.labelled.items import LabelledData
from pretrain.data.sources import open_for_evaluation
from pretrain.errors import UsageError
from pretrain.inference.predict import Predictor
from pretrain.tasks.base.scores import classification_scores


class LabelledSet:
    def __init__(self, task: str, flags: LabelledFlags, source: Mapping[str, Any], trained_on: LabelledData) -> None:
        """Read and check the rows. `flags` are the training data's, and `source` says where these rows are."""
        if task != "classification" or flags.label_names:
            raise UsageError("`test_sets` is for classification without label_names; give validation_dataset instead")
        flags = replace(
            flags, dataset=source.get("dataset", flags.dataset), dataset_config=source.get("dataset_config")
        )
        self._sources, self._labels = open_for_evaluation(flags), trained_on.labels
        self._columns = ColumnRequest(False, flags.text_column, flags.text_pair_column)
        reader = ClassReader.for_finetuning(flags)
        reader.request = replace(reader.request, trained_on=trained_on.text_columns)
        rows = list(reader.items(self._sources))
        reader.skips_minus_one = not reader.keeps_all and "-1" not in self._labels
        kept = ((number, item) for number, item in enumerate(rows) if any(item.texts) and not reader.is_skipped(item))
        items = {number: replace(item, labels=(self._as_trained(item.labels[0]),)) for number, item in kept}
        if not items:
            raise UsageError(f"The test set {flags.dataset} holds no labelled text; name data that does")
        require_known(items.values(), self._labels, "the training data")
        self._truth = {number: item.labels[0] for number, item in items.items()}
        self.identity = identity_of(items.values())

    def _as_trained(self, label: str) -> str:
        return label if label in self._labels else without_decimals(label)

    def scores(self, model: str, device: str) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(prefix="pretrain-compare-") as folder:
            output = Path(folder, "predictions.jsonl")
            Predictor(model, device, None).write(self._sources, output, self._columns)
            guesses = [json.loads(line)["label"] for line in output.read_bytes().splitlines()]
        return classification_scores(list(self._truth.values()), [guesses[row] for row in self._truth], self._labels)
