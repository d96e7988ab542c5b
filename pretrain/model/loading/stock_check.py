"""A stored model's first batch is run both packed and by its stock class, and a model that differs is run by that."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.batch import Batch, positions_of, starts_of
from pretrain.model.architectures import Architecture, architecture_of
from pretrain.model.heads.classifier import AnswerExtractor, ChoiceScorer, SequenceClassifier, TokenClassifier
from pretrain.model.heads.language_model import logits
from pretrain.model.packing import PackedBatch

_LENGTHS = (80, 5)  # the first is beyond ModernBERT's sliding window
_TOLERANCE = 1e-3  # as a share of the largest output


@torch.no_grad()
def differs_from_stock(model: Any) -> bool:
    """Compare the logits, or a headless model's hidden states, for random tokens. The model is in evaluation mode."""
    config = model.config
    if (architecture := architecture_of(config)) is None:
        return False
    lengths = np.minimum(_LENGTHS, architecture.longest(config))
    choices = np.setdiff1d(np.arange(config.vocab_size), config.pad_token_id or 0)
    ids = np.random.default_rng(0).choice(choices, sum(lengths))
    types = positions_of(lengths) // 3 % 2 if getattr(config, "type_vocab_size", 0) > 1 else None
    batch = Batch(ids, lengths, np.arange(len(ids)), np.zeros_like(ids), types)
    columns = {"input_ids": ids} | ({} if types is None else {"token_type_ids": types})
    shape = (1, 1, -1) if type(model).__name__.endswith("ForMultipleChoice") else (1, -1)
    stock = [
        model(
            **{name: torch.from_numpy(x[start : start + size]).view(shape) for name, x in columns.items()},
            return_dict=True,
        )
        for start, size in zip(starts_of(lengths), lengths, strict=True)
    ]
    expected = torch.cat([output[0].flatten() for output in stock])
    return bool(
        (_packed_output(model, architecture, batch).flatten() - expected).abs().max()
        > _TOLERANCE * expected.abs().max()
    )


def _packed_output(model: Any, architecture: Architecture, batch: Batch) -> Tensor:
    name = type(model).__name__
    if name.endswith("ForQuestionAnswering"):
        starts = AnswerExtractor(model, F.cross_entropy).forward(batch, predict=True)[..., 0]
        return torch.cat([row[:length] for row, length in zip(starts, batch.lengths, strict=True)])
    if name.endswith(("ForSequenceClassification", "ForMultipleChoice")):
        batch = replace(batch, predicted=starts_of(batch.lengths), targets=batch.targets[: len(batch.lengths)])
        module = ChoiceScorer if name.endswith("Choice") else SequenceClassifier
        return module(model, F.cross_entropy).forward(batch, predict=True)
    if name.endswith("ForTokenClassification"):
        return TokenClassifier(model, F.cross_entropy).forward(batch, predict=True)
    packed = PackedBatch(batch, model.device)
    return architecture.encode(model, packed) if model is model.base_model else logits(model, architecture, packed)
