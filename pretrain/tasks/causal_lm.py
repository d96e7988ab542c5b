"""Causal language modelling predicts each token from those before it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pretrain.config.flags import Flags
from pretrain.data.masking import NextToken
from pretrain.data.reading import Corpus
from pretrain.data.tokenization import Vocabulary
from pretrain.errors import UsageError
from pretrain.experiment.card import CardText
from pretrain.model.loading.model_init import ModelSpec
from pretrain.tasks.base.pretraining import Pretraining


class CausalLM(Pretraining):
    objective = NextToken
    auto_class = "AutoModelForCausalLM"
    card = CardText(
        "causal language model", "text-generation", 'print(pipe("Begin your own text here, and", max_new_tokens=20))'
    )

    def __init__(self, flags: Flags, spec: ModelSpec, corpora: list[Corpus]) -> None:
        for name in ("attention_window", "frequency_bias"):
            if getattr(flags, name):
                raise UsageError(f"--{name} is for masked models, which --arch {flags.arch} is not; drop it")
        super().__init__(flags, spec, corpora)

    @staticmethod
    def prompt(tokenizer: Any, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Predict the word that follows the text, or the one at its first mask."""
        start, before = Vocabulary.of(tokenizer).start_id, text.partition("<mask>")[0].rstrip(" ")
        ids = np.array([start] * (start is not None) + tokenizer.encode(before, add_special_tokens=False), np.int64)
        return ids, np.arange(len(ids))[-1:]

    @staticmethod
    def scored_sequences(vocabulary: Vocabulary, ids: Sequence[int]) -> Iterator[tuple[list[Any], ...]]:
        """A sentence's log-likelihood takes one sequence, whose start token lets the first word count too.

        Yields that sequence with its predicted places and their targets.
        """
        if vocabulary.start_id is None:
            raise UsageError("The tokenizer has no start or end token to put before a sentence; give it a bos_token")
        yield [vocabulary.start_id, *ids[:-1]], list(range(len(ids))), list(ids)


TASK = CausalLM
