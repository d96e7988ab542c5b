"""Masked language modelling (Devlin et al., 2019) predicts the tokens that were hidden in a text."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from loguru import logger

from pretrain.batch import Batch
from pretrain.config.flags import Flags, ObjectiveFlags
from pretrain.data.duplicates import with_duplicates
from pretrain.data.masking import Masking, as_causal, from_the_token_before, unmasked
from pretrain.data.reading import Corpus
from pretrain.data.sequences import Sequences
from pretrain.data.tokenization import Vocabulary
from pretrain.errors import UsageError
from pretrain.experiment.card import CardText
from pretrain.model.loading.model_init import ModelSpec
from pretrain.tasks.base.pretraining import Pretraining

_CAUSAL, _NEXT_TOKEN = "causal", "next_token"


class MaskedLM(Pretraining):
    objective = Masking
    auto_class = "AutoModelForMaskedLM"
    card = CardText(
        "masked language model",
        "fill-mask",
        'print(pipe(f"Put your own {pipe.tokenizer.mask_token} here."))',
        validation_note="Validation masks a fixed 15% of the tokens, and scores those alone.",
    )

    def __init__(self, flags: Flags, spec: ModelSpec, corpora: list[Corpus]) -> None:
        self._objective_flags = flags.part(ObjectiveFlags)  # first, since fitting a teacher collates batches
        self._next_token_fraction = flags.next_token_fraction if flags.bidirectional else 0.0
        super().__init__(flags, spec, corpora)

    def collate(self, sequences: Sequences) -> Batch:
        return self._with_duplicates(super().collate(sequences))

    def phase(self, fraction: float) -> str:
        if fraction < self._objective_flags.causal_fraction:
            return _CAUSAL
        return _NEXT_TOKEN if fraction < self._next_token_fraction else ""

    def for_phase(self, batch: Batch, fraction: float) -> Batch:
        """A causal first phase (Gisserot-Boukhlef et al., 2025) learns from every token, not just the masked ones.

        Masked next-token prediction (BehnamGhader et al., 2024) asks where a decoder has learnt to answer.
        """
        if self.phase(fraction) == _CAUSAL:
            return self._with_duplicates(as_causal(batch))
        return self.for_validation(batch, fraction)

    def for_validation(self, batch: Batch, fraction: float) -> Batch:
        """A causal phase is scored on the same tokens as masking, which keeps it as quick."""
        phase = self.phase(fraction)
        return from_the_token_before(unmasked(batch) if phase == _CAUSAL else batch) if phase else batch

    def note_progress(self, step: int, before: float, after: float) -> None:
        if (phase := self.phase(before)) and not self.phase(after):
            logger.info(f"step {step}: the {phase.replace('_', '-')} phase ends, so the loss will jump and fall again")

    def forward_options(self, step: int, fraction: float, validating: bool = False) -> dict[str, Any]:
        weight = self._objective_flags.duplicate_token_weight
        return super().forward_options(step, fraction, validating) | {"duplicate_token_weight": weight}

    def _with_duplicates(self, batch: Batch) -> Batch:
        if not self._objective_flags.duplicate_token_weight:
            return batch
        return with_duplicates(batch, self._data.objective.vocabulary.is_ordinary)

    @staticmethod
    def prompt(tokenizer: Any, text: str) -> tuple[np.ndarray, np.ndarray]:
        text = text.replace("<mask>", tokenizer.mask_token or "<mask>")
        ids = np.array(tokenizer.encode(text, split_special_tokens=False), np.int64)
        return ids, np.flatnonzero(ids == tokenizer.mask_token_id)

    @staticmethod
    def scored_sequences(vocabulary: Vocabulary, ids: Sequence[int]) -> Iterator[tuple[list[Any], ...]]:
        """Pseudo-log-likelihood (Salazar et al., 2020) masks each token of a sentence in turn.

        Yields each sequence with its predicted places and their targets.
        """
        if vocabulary.mask_id is None:
            raise UsageError("The tokenizer has no mask token to hide a word with; give it a mask_token")
        framed = [*vocabulary.prefix, *ids, *vocabulary.suffix]
        for place, token in enumerate(ids, len(vocabulary.prefix)):
            yield [*framed[:place], vocabulary.mask_id, *framed[place + 1 :]], [place], [token]


TASK = MaskedLM
