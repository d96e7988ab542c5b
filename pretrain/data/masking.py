"""An objective decides what is predicted in a sequence, and what the model sees of it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from pretrain.batch import Batch, positions_of, starts_of
from pretrain.config.flags import DataFlags
from pretrain.data.rng import splitmix64, uniform
from pretrain.data.sequences import Sequences, SequenceTemplate
from pretrain.data.tokenization import Vocabulary
from pretrain.errors import UsageError

_ROUNDING, _ACTION, _REPLACEMENT = -1, -2, -3  # salts, apart from every position
_ORDER_BITS = np.uint64(40)


@dataclass(frozen=True)
class Objective(ABC):
    """Made from a vocabulary alone, an objective has the fixed settings that validation uses."""

    vocabulary: Vocabulary
    validated_fraction: ClassVar[float] = 1.0  # of the tokens

    @classmethod
    @abstractmethod
    def for_training(cls, vocabulary: Vocabulary, flags: DataFlags) -> "Objective": ...

    @abstractmethod
    def template(self, max_length: int) -> SequenceTemplate: ...

    @abstractmethod
    def __call__(self, sequences: Sequences) -> Batch: ...


@dataclass(frozen=True)
class Masking(Objective):
    """This is BERT's masking (Devlin et al., 2019), drawn anew each epoch as in RoBERTa."""

    validated_fraction: ClassVar[float] = 0.15
    mask_prob: float = validated_fraction
    random_replace_prob: float = 0.1
    unmask_replace_prob: float = 0.1

    def __post_init__(self) -> None:
        require_mask_token(self.vocabulary)

    @classmethod
    def for_training(cls, vocabulary: Vocabulary, flags: DataFlags) -> "Masking":
        return cls(vocabulary, flags.mask_prob, flags.random_replace_prob, flags.unmask_replace_prob)

    def template(self, max_length: int) -> SequenceTemplate:
        return SequenceTemplate(self.vocabulary.prefix, self.vocabulary.suffix, max_length)

    def __call__(self, sequences: Sequences) -> Batch:
        ordinary = np.flatnonzero(self.vocabulary.is_ordinary[sequences.ids])
        owners = np.repeat(np.arange(len(sequences)), sequences.lengths)[ordinary]
        noise = splitmix64(sequences.keys[owners] + positions_of(sequences.lengths)[ordinary].astype(np.uint64))
        chosen = self._choose(sequences, ordinary, owners, noise)
        predicted, noise = ordinary[chosen], noise[chosen]

        action = uniform(splitmix64(noise, _ACTION))
        pool = self.vocabulary.ordinary_ids
        ids = sequences.ids.copy()
        ids[predicted[action >= self.random_replace_prob + self.unmask_replace_prob]] = self.vocabulary.mask_id
        swapped = action < self.random_replace_prob
        ids[predicted[swapped]] = pool[splitmix64(noise[swapped], _REPLACEMENT) % np.uint64(len(pool))]
        return Batch(ids, sequences.lengths, predicted, sequences.ids[predicted])

    def _choose(self, sequences: Sequences, ordinary: np.ndarray, owners: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Take words in random order up to each sequence's quota; without word starts, each token is a word.

        The word that crosses the quota is taken with the chance that keeps the expected rate exact.
        """
        begins_word = np.ones(len(ordinary), bool)
        if sequences.word_starts is not None:
            begins_word[1:] = sequences.word_starts[ordinary[1:]] | (np.diff(ordinary) > 1) | (np.diff(owners) > 0)
        firsts = np.flatnonzero(begins_word)
        sizes = np.diff(firsts, append=len(ordinary))
        word_owners = owners[firsts]
        order = np.argsort(word_owners.astype(np.uint64) << _ORDER_BITS | noise[firsts] >> (64 - _ORDER_BITS))

        counts = np.bincount(owners, minlength=len(sequences))
        taken_before = starts_of(sizes[order]) - starts_of(counts)[word_owners]
        rounding = uniform(splitmix64(sequences.keys, _ROUNDING))[word_owners]
        is_within = taken_before + rounding * sizes[order] < self.mask_prob * counts[word_owners]
        chosen = np.empty(len(firsts), bool)
        chosen[order] = is_within | (taken_before == 0)
        return np.repeat(chosen, sizes)


class NextToken(Objective):
    """This is causal language modelling: each token predicts the one after it."""

    @classmethod
    def for_training(cls, vocabulary: Vocabulary, flags: DataFlags) -> "NextToken":
        if flags.whole_word_masking:
            raise UsageError("--whole_word_masking has no meaning for a model that predicts the next token; drop it")
        return cls(vocabulary)

    def template(self, max_length: int) -> SequenceTemplate:
        # The end token is predicted, so it must follow a document's last chunk and no other.
        start = () if self.vocabulary.start_id is None else (self.vocabulary.start_id,)
        return SequenceTemplate(start, (), max_length, keeps_separator=self.vocabulary.separator_id is not None)

    def __call__(self, sequences: Sequences) -> Batch:
        return _next_tokens(sequences.ids, sequences.lengths)


def _next_tokens(ids: np.ndarray, lengths: np.ndarray) -> Batch:
    has_next = np.ones(len(ids), bool)
    has_next[np.cumsum(lengths) - 1] = False
    predicted = np.flatnonzero(has_next)
    return Batch(ids, lengths, predicted, ids[predicted + 1], is_causal=True)


def unmasked(masked: Batch) -> Batch:
    """Put the hidden tokens back, and let each token see only those before it."""
    ids = masked.ids.copy()
    ids[masked.predicted] = masked.targets
    return replace(masked, ids=ids, is_causal=True)


def as_causal(masked: Batch) -> Batch:
    """Put the hidden tokens back, and have each token predict the one after it."""
    return _next_tokens(unmasked(masked).ids, masked.lengths)


def from_the_token_before(batch: Batch) -> Batch:
    """Have each target predicted at the position before its own. A sequence's first token has none."""
    has_one = positions_of(batch.lengths)[batch.predicted] > 0
    return replace(batch, predicted=batch.predicted[has_one] - 1, targets=batch.targets[has_one])


def require_mask_token(vocabulary: Vocabulary) -> None:
    for name, token in (("mask", vocabulary.mask_id), ("pad", vocabulary.pad_id)):
        if token is None:
            raise UsageError(
                f"The tokenizer has no {name} token, which masked training needs; choose another --tokenizer, "
                "train one with --new_tokenizer bpe, or predict the next token with --arch gpt2"
            )
