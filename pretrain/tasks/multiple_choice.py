"""Multiple choice reads a text with each of its choices, and takes the softmax over their logits, as for SWAG."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pretrain.batch import Batch, positions_of, ranges, starts_of
from pretrain.config.finetune_flags import FinetuneFlags
from pretrain.data.labelled.choices import ChoiceReader
from pretrain.data.labelled.examples import Examples, TextEncoder
from pretrain.data.labelled.items import Item
from pretrain.experiment.card import CardText
from pretrain.model.heads.classifier import NEVER, ChoiceScorer
from pretrain.tasks.base.finetuning import Finetuning, LogitsOf
from pretrain.tasks.base.scores import rounded

_EXAMPLE = """from transformers import AutoModelForMultipleChoice, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")
model = AutoModelForMultipleChoice.from_pretrained("path/to/this/folder")


def choose(text, choices):
    length = model.config.finetuning_inputs["max_seq_length"]
    pairs = tokenizer([text] * len(choices), choices, padding=True, truncation=True, max_length=length)
    inputs = pairs.convert_to_tensors("pt")
    return model(**{name: rows[None] for name, rows in inputs.items()}).logits.argmax().item()


print(choose("Put the question here.", ["One choice.", "And another."]))"""


@dataclass(frozen=True)
class _ChoiceBatch(Batch):
    """`targets` has a row for each choice: its index in its question, and 1 if it is right."""

    @property
    def num_targets(self) -> int:
        return int((self.targets[:, 0] == 0).sum())


class _Questions(Examples):
    """An example is a question, which has a sequence for each of its choices."""

    def __init__(self, choices: Examples, counts: np.ndarray) -> None:
        super().__init__([], [], [], choices.targets)
        self._choices, self.counts, self._first_predicted = choices, counts, starts_of(counts)
        self.lengths = np.add.reduceat(choices.lengths, self._first_predicted)

    @property
    def num_targets(self) -> int:
        return len(self)

    def batch(self, indices: np.ndarray) -> Batch:
        return _ChoiceBatch(**vars(self._choices.batch(ranges(self._first_predicted[indices], self.counts[indices]))))


class _ChoiceEncoder(TextEncoder):
    def encode(self, items: Sequence[Item], targets: np.ndarray | None = None) -> Examples:
        """A blank row gets one empty choice."""
        pairs = [Item(item.place, (item.texts[0], choice)) for item in items for choice in item.texts[1:] or [""]]
        counts = _counts(items)
        is_right = positions_of(counts) == np.repeat(np.zeros(len(items)) if targets is None else targets, counts)
        return _Questions(super().encode(pairs, np.stack([positions_of(counts), is_right], 1)), counts)


class MultipleChoice(Finetuning):
    auto_class = "AutoModelForMultipleChoice"
    reader, encoder, module = ChoiceReader, _ChoiceEncoder, ChoiceScorer
    item_noun, has_labels = "questions", False
    logged_metrics = compared_metrics = ("accuracy",)
    main_metric = "accuracy"
    card = CardText(
        "multiple-choice model",
        "multiple-choice",
        _EXAMPLE,
        note="Losses are in nats per question.",
        has_pipeline=False,
        loading="None of this needs `pretrain`.",
    )

    @classmethod
    def recognises(cls, config: Any) -> bool:
        return cls.has_head(config)

    @classmethod
    def reads_pairs(cls, text_columns: Sequence[str]) -> bool:
        return True

    @classmethod
    def recorded_inputs(cls, config: Any, items: Sequence[Item], flags: FinetuneFlags) -> dict[str, Any]:
        return {"choice_columns": flags.choice_columns}

    def targets(self, items: Sequence[Item]) -> np.ndarray:
        return np.array([int(item.labels[0]) for item in items], np.int64)

    @staticmethod
    def loss(logits: Tensor, targets: Tensor) -> Tensor:
        places, is_right = targets.T
        questions = (places == 0).cumsum(0) - 1
        table = logits.new_full((int(questions[-1]) + 1, int(places.max()) + 1), NEVER)
        table = table.index_put((questions, places), logits[:, 0])
        return ((table.logsumexp(1)[questions] - logits[:, 0]) * is_right).sum()

    def scores(self, items: Sequence[Item], logits: np.ndarray) -> dict[str, Any]:
        """A tie counts as wrong."""
        parts = zip(np.split(logits[:, 0], np.cumsum(_counts(items))[:-1]), self.targets(items), strict=True)
        return {"accuracy": float(np.mean([np.sum(own < own[right]) == len(own) - 1 for own, right in parts]))}

    @staticmethod
    def predictions(items: Sequence[Item], logits_of: LogitsOf, labels: Sequence[str]) -> Iterator[dict[str, Any]]:
        for item, logits in zip(items, torch.split(logits_of(items)[:, 0], _counts(items).tolist()), strict=True):
            best, row = int(logits.argmax()), rounded(logits.softmax(0))
            if any(item.texts):
                yield {"label": best, "choice": item.texts[best + 1], "probability": row[best], "probabilities": row}
            else:
                yield {"label": None, "choice": None, "probability": None, "probabilities": []}


def _counts(items: Sequence[Item]) -> np.ndarray:
    return np.array([max(1, len(item.texts) - 1) for item in items], np.int64)


TASK = MultipleChoice
