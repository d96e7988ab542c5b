"""A fine-tuned model's task writes a prediction for each row of the input."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from pretrain import tasks
from pretrain.data.labelled.columns import ColumnRequest
from pretrain.data.labelled.items import Item
from pretrain.data.reading import Source
from pretrain.distributed.hardware import named_device
from pretrain.errors import UsageError
from pretrain.inference.io import chunks, json_line, replacing_file
from pretrain.inference.sentence_vectors import SentenceEncoder
from pretrain.model.loading.pretrained import StoredModel
from pretrain.model.loading.vector_settings import VectorSettings, stated_settings, vector_settings
from pretrain.tasks.embedding import Embedding


class _VectorPredictor:
    """It writes what `embed` does, for any sentence-transformers model."""

    def __init__(self, stored: StoredModel, device: str, settings: VectorSettings) -> None:
        self._model = SentenceEncoder(stored, device, settings)
        self.encoder, self.labels = self._model.encoder, list[str]()

    def lines(self, items: Sequence[Item]) -> Iterator[dict[str, Any]]:
        return Embedding.predictions(items, lambda texts: torch.from_numpy(self._model(texts)), self.labels)


class Predictor:
    def __init__(
        self, name: str, device: str, max_length: int | None, overrides: Mapping[str, Any] | None = None
    ) -> None:
        """`overrides` are flags that only some tasks take. None stands for the value that the model has."""
        chosen_device, stored = named_device(device), StoredModel(name, any_kind=True).checked()
        config = stored.config
        task = tasks.finetuned_task(config) or (Embedding if stated_settings(stored) else None)
        if task is None and any(name.endswith("Classification") for name in config.architectures or ()):
            raise UsageError(f"{stored.what} has a head of another kind; give one that picks labels or gives one score")
        if task is None:
            raise UsageError(f"{stored.what} has no labels to predict; teach it some with `pretrain finetune` first")
        given = {flag: value for flag, value in (overrides or {}).items() if value is not None}
        if unused := sorted(given.keys() - task.predictor.flags):
            raise UsageError(f"{stored.what} is a {task.card.noun}, which has no use for --{unused[0]}; drop it")
        self._task: Any = task
        self._trained_on = tuple(stored.inputs.get("text_columns", ("text",) if task is Embedding else ()))
        self._choice_columns = stored.inputs.get("choice_columns")
        self._predictor = (
            _VectorPredictor(stored, device, vector_settings(stored, max_length))
            if issubclass(task, Embedding)
            else task.predictor(task, stored, chosen_device, stored.max_length(max_length), given)
        )

    def write(self, sources: Sequence[Source], output: Path, columns: ColumnRequest) -> dict[str, Any]:
        predictor, rows = self._predictor, 0
        request = replace(columns, trained_on=self._trained_on, choice_columns=self._choice_columns)
        reader = self._task.reader(request, predictor.labels)
        with replacing_file(output) as file:
            for items in chunks(reader, sources, "Predicting"):
                file.writelines(map(json_line, predictor.lines(items)))
                rows += len(items)
        predictor.encoder.warn_of_truncation()
        return {"rows": rows, "truncated": predictor.encoder.truncated, "output": str(output)}
