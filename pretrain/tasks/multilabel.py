"""Multi-label classification gives a text, or a pair of texts, any number of labels, each by its own sigmoid."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.data.labelled.classes import require_known
from pretrain.data.labelled.items import Item
from pretrain.data.labelled.label_sets import LabelSetReader
from pretrain.experiment.card import CardText
from pretrain.model.heads.classifier import output_layer
from pretrain.tasks.base.finetuning import Finetuning, LogitsOf
from pretrain.tasks.base.scores import multilabel_scores, rounded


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
