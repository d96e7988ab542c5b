"""Regression gives a text, or a pair of texts, one score, as in semantic textual similarity.

The head learns standardised scores, so that one learning rate suits any unit. The export folds the mean and the scale
into its last layer, and so gives the data's own unit.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from loguru import logger
from torch import Tensor

from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.config.finetune_flags import FinetuneFlags
from pretrain.data.labelled.items import Item
from pretrain.data.labelled.scores import ScoreReader
from pretrain.experiment import layout
from pretrain.experiment.card import CardText
from pretrain.model.heads.classifier import output_layer
from pretrain.model.loading.hf_models import empty_model
from pretrain.model.loading.model_init import ModelSpec
from pretrain.model.loading.pretrained import StoredModel
from pretrain.tasks.base.finetuning import Finetuning, LogitsOf
from pretrain.tasks.base.scores import regression_scores

_FITTED_ITEMS, _FITTED_AT_ONCE = 256, 8


class Regression(Finetuning):
    reader = ScoreReader
    problem_type = "regression"
    logged_metrics = compared_metrics = ("spearman", "pearson", "mse")
    main_metric = "spearman"
    fits_first_weights = True
    card = CardText(
        "text scorer",
        "text-classification",
        'print(pipe($input, function_to_apply="none"))',
        note="Losses are mean squared errors of standardised scores.",
    )

    @classmethod
    def recognises(cls, config: Any) -> bool:
        return cls.has_head(config) and config.num_labels == 1 and config.problem_type in (None, cls.problem_type)

    @classmethod
    def recorded_inputs(cls, config: Any, items: Sequence[Item], flags: FinetuneFlags) -> dict[str, Any]:
        values = _values(items)
        has_bias = output_layer(empty_model(config, cls.auto_class)).bias is not None  # GPT-2's has none
        mean = float(values.mean()) if has_bias else 0.0
        return {"score_mean": mean, "score_scale": float(np.sqrt(np.square(values - mean).mean())) or 1.0}

    def targets(self, items: Sequence[Item]) -> np.ndarray:
        mean, scale = _standardisation(self.spec)
        return ((_values(items) - mean) / scale).astype(np.float32)

    @staticmethod
    def loss(logits: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(logits[:, 0], targets, reduction="sum")

    def scores(self, items: Sequence[Item], logits: np.ndarray) -> dict[str, Any]:
        mean, scale = _standardisation(self.spec)
        return regression_scores(_values(items), logits[:, 0].astype(np.float64) * scale + mean)

    @staticmethod
    def predictions(items: Sequence[Item], logits_of: LogitsOf, labels: Sequence[str]) -> Iterator[dict[str, Any]]:
        for item, score in zip(items, logits_of(items)[:, 0].tolist(), strict=True):
            yield {"score": float(f"{score:.7g}") if any(item.texts) else None}

    def matching_rows(self, stored_labels: list[str]) -> dict[int, int]:
        return {0: 0}

    @torch.no_grad()
    def _init_output_layer(self, model: Any, stored: StoredModel) -> None:
        """A stored head in another unit, such as a reranker's logits, is rescaled to the scores by least squares."""
        super()._init_output_layer(model, stored)
        if self._new_head or not self.recognises(stored.config):
            return
        examples, scorer = self._training, self.module(model, self.loss).eval()
        sample = np.random.default_rng(self._seed).permutation(len(examples))[:_FITTED_ITEMS]
        groups = np.array_split(sample, -(-len(sample) // _FITTED_AT_ONCE))
        guesses = torch.cat([scorer(examples.batch(group), predict=True)[:, 0] for group in groups]).double().numpy()
        targets = examples.targets[sample]
        if np.square(guesses - targets).mean() > np.square(targets).mean():  # worse than guessing the mean
            layer = output_layer(model)
            terms = np.stack([guesses, np.full(len(sample), layer.bias is not None)], 1)
            slope, shift = np.linalg.lstsq(terms, targets, rcond=None)[0].tolist()
            layer.weight.mul_(slope)
            if layer.bias is not None:
                layer.bias.mul_(slope).add_(shift)
            logger.info("Its scores are in another unit than the data's, so the head is rescaled to fit")

    def stored_head(self, stored: StoredModel) -> dict[str, Tensor]:
        mean, scale = _standardisation(self.spec)
        return {name: (x - mean * (name == "bias")) / scale for name, x in super().stored_head(stored).items()}

    @classmethod
    def export(
        cls, folder: Path, spec: ModelSpec, weights: Mapping[str, Tensor], run: Path, state: TrainerState
    ) -> None:
        model, (mean, scale) = empty_model(spec.config, cls.auto_class), _standardisation(spec)
        layer = output_layer(model)
        folded = {
            name: weights[name] * scale + mean * (parameter is layer.bias)
            for name, parameter in model.named_parameters()
            if parameter is layer.weight or parameter is layer.bias
        }
        super().export(folder, spec, {**weights, **folded}, run, state)


def _values(items: Sequence[Item]) -> np.ndarray:
    return np.array([float(item.labels[0]) for item in items])


def _standardisation(spec: ModelSpec) -> tuple[float, float]:
    inputs = getattr(spec.config, layout.INPUTS)
    return inputs["score_mean"], inputs["score_scale"]


TASK = Regression
