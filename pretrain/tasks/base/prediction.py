"""A task's predictor holds a stored model on its device, and turns items into the lines that `predict` writes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from pretrain.data.labelled.items import Item
from pretrain.experiment import layout
from pretrain.model.loading.pretrained import StoredModel


def tokens_at_once(device: torch.device) -> int:
    return 2**14 if device.type == "cuda" else 2**11


def labels_of(config: Any) -> list[str]:
    return [config.id2label[number] for number in range(config.num_labels)]


class TaskPredictor(ABC):
    flags: ClassVar[tuple[str, ...]] = ()  # those of `predict` that it takes beyond the common ones

    def __init__(
        self, task: Any, stored: StoredModel, device: torch.device, max_length: int, given: Mapping[str, Any]
    ) -> None:
        """The values of `flags` that are not `given` are those that the model was fine-tuned with."""
        self._task, self._device, self._inputs = task, device, stored.inputs | dict(given)
        setattr(stored.config, layout.INPUTS, self._inputs)
        self.labels = labels_of(stored.config)
        self.encoder = task.encoder(stored.tokenizer, stored.config, max_length)

    @abstractmethod
    def lines(self, items: Sequence[Item]) -> Iterator[dict[str, Any]]: ...


class LogitsPredictor(TaskPredictor):
    def __init__(
        self, task: Any, stored: StoredModel, device: torch.device, max_length: int, given: Mapping[str, Any]
    ) -> None:
        super().__init__(task, stored, device, max_length, given)
        self._model = task.module(stored.load(task.auto_class).to(device), task.loss).eval()

    def lines(self, items: Sequence[Item]) -> Iterator[dict[str, Any]]:
        yield from self._task.predictions(items, self.logits, self.labels)

    @torch.no_grad()
    def logits(self, items: Sequence[Item]) -> Tensor:
        examples = self.encoder.encode(items)
        logits = torch.empty(len(examples.targets), len(self.labels))
        for group in examples.groups(tokens_at_once(self._device)):
            logits[examples.target_indices(group)] = self._model(examples.batch(group), predict=True).cpu()
        return logits
