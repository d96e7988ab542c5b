"""An architecture configures a stock model, and runs it without padding. Each value of --arch has one file here."""

import functools
import importlib
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from pretrain.config.checks import architecture_names
from pretrain.config.flags import ModelFlags
from pretrain.model.loading.config_keys import IS_PACKED, unknown_keys
from pretrain.model.packing import PackedBatch

# Every model made here accepts at least this many tokens, whatever length it was trained on.
USUAL_LENGTH = 512


class Architecture(ABC):
    """It calls the modules of a stock transformers model on packed tokens."""

    name: str | None = None
    model_types: ClassVar[tuple[str, ...]] = ()
    causal: ClassVar[bool] = False
    dropout_keys: ClassVar[tuple[str, ...]] = ("hidden_dropout_prob", "attention_probs_dropout_prob")

    @abstractmethod
    def configure(self, flags: ModelFlags, length: int, tokenizer: Any) -> Any:
        """Make the config of a new model that accepts `length` tokens."""

    @abstractmethod
    def encode(self, model: Any, packed: PackedBatch) -> Tensor:
        """Return the final hidden states of the predicted tokens."""

    def transform(self, model: Any, hidden: Tensor) -> Tensor:
        """Apply the part of the LM head that comes before the vocabulary projection."""
        return hidden

    def pooled_tokens(self, config: Any, packed: PackedBatch) -> np.ndarray:
        """Return the indices of the tokens that the stock sequence classifier reads."""
        return packed.starts

    @abstractmethod
    def sequence_logits(self, model: Any, hidden: Tensor, packed: PackedBatch) -> Tensor:
        """Apply the stock sequence classifier's head to the hidden states of `pooled_tokens`."""

    def token_logits(self, model: Any, hidden: Tensor) -> Tensor:
        """Apply the stock token classifier's head."""
        return model.classifier(model.dropout(hidden))

    def choice_logits(self, model: Any, hidden: Tensor, packed: PackedBatch) -> Tensor:
        """Apply the stock multiple-choice head to the hidden states of `pooled_tokens`."""
        return self.sequence_logits(model, hidden, packed)

    def answer_logits(self, model: Any, hidden: Tensor) -> Tensor:
        """Apply the stock question-answering head."""
        return model.qa_outputs(hidden)

    def can_run(self, config: Any) -> bool:
        return config.model_type in self.model_types

    def longest(self, config: Any) -> int:
        return int(config.max_position_embeddings)

    def stock_window(self, config: Any) -> int:
        """Return the stock model's attention window, at which the window schedule ends."""
        return self.longest(config)

    def with_window(self, config: Any, window: int) -> Any:
        """Return the config of a stock model with that window, if the stock class can have one."""
        return None


@functools.cache
def architecture_named(name: str) -> Architecture:
    architecture: Architecture = importlib.import_module(f"pretrain.model.architectures.{name}").ARCHITECTURE
    architecture.name = name
    return architecture


def architecture_of(config: Any) -> Architecture | None:
    """Find the architecture that runs this config packed. A model that has none is run padded, by its stock class."""
    family = family_of(config)
    if family is None or hasattr(config, IS_PACKED):
        return family if getattr(config, IS_PACKED, False) else None
    return None if unknown_keys(config, family.causal) else family


def family_of(config: Any) -> Architecture | None:
    """Find the architecture that knows the config's sizes, positions and objective, even if it can't run it."""
    return next((x for x in map(architecture_named, architecture_names()) if x.can_run(config)), None)


def token_settings(tokenizer: Any) -> dict[str, Any]:
    """Return the entries of a config that follow from the tokenizer."""
    start, end = tokenizer.bos_token_id, tokenizer.eos_token_id
    return {
        "vocab_size": max(tokenizer.get_vocab().values()) + 1,
        "pad_token_id": tokenizer.pad_token_id,
        "bos_token_id": tokenizer.cls_token_id if start is None else start,
        "eos_token_id": tokenizer.sep_token_id if end is None else end,
    }


def split_heads(linear: nn.Module, hidden: Tensor, head_size: int) -> Tensor:
    projected: Tensor = linear(hidden)
    return projected.view(len(hidden), projected.shape[1] // head_size, head_size)
