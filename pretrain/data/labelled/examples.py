"""Items are encoded as token sequences with their predicted positions, and drawn in a new order each epoch."""

import copy
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
from loguru import logger

from pretrain.batch import Batch, ranges, starts_of
from pretrain.config.batch import BatchPlan
from pretrain.data.labelled.items import Item
from pretrain.data.rng import permute, splitmix64
from pretrain.data.sampler import balance_by_length
from pretrain.data.tokenization import Vocabulary, shortened, shortened_input

_TEXTS_AT_ONCE, _SHUFFLED_AT_ONCE = 512, 4096


class Examples:
    """The sequences are held in memory, with a target for each predicted position."""

    def __init__(
        self, sequences: list[list[int]], places: list[list[int]], types: list[list[int]], targets: np.ndarray | None
    ) -> None:
        self.lengths, self.counts = (np.array([len(x) for x in lists], np.int64) for lists in (sequences, places))
        self._ids, self._places, self._types = map(_joined, (sequences, places, types))
        self._starts, self._first_predicted = starts_of(self.lengths), starts_of(self.counts)
        self.targets = np.zeros(len(self._places), np.int64) if targets is None else targets

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def num_targets(self) -> int:
        return len(self.targets)

    def target_indices(self, indices: np.ndarray) -> np.ndarray:
        """Return the indices of these sequences' targets."""
        return ranges(self._first_predicted[indices], self.counts[indices])

    def batch(self, indices: np.ndarray) -> Batch:
        lengths, answers = self.lengths[indices], self.target_indices(indices)
        tokens = ranges(self._starts[indices], lengths)
        predicted = np.repeat(starts_of(lengths), self.counts[indices]) + self._places[answers]
        types = self._types[tokens] if len(self._types) else None
        return Batch(self._ids[tokens], lengths, predicted, self.targets[answers], types)

    def longest(self, count: int) -> np.ndarray:
        return np.argsort(self.lengths)[-count:]

    def groups(self, tokens: int) -> list[np.ndarray]:
        """Sort the sequences by length, and group them into batches of about this many tokens."""
        order = np.argsort(self.lengths, kind="stable")
        numbers = (np.cumsum(self.lengths[order]) - 1) // tokens
        return np.split(order, np.flatnonzero(np.diff(numbers)) + 1) if len(order) else []


class TextEncoder:
    """Each text or pair becomes one sequence, truncated if need be, and predicted at its first token."""

    def __init__(self, tokenizer: Any, config: Any, max_length: int) -> None:
        # A tokenizer remembers its last truncation, and would be saved with it.
        self._tokenizer, self._max_length = copy.deepcopy(tokenizer), max_length
        if config.is_encoder_decoder:  # BART's and T5's heads refuse a batch in which one text has a further </s>
            self._tokenizer.split_special_tokens = True
        takes_types = getattr(config, "type_vocab_size", 0) > 1 or config.model_type == "xlnet"
        self._has_types = takes_types and "token_type_ids" in tokenizer.model_input_names
        self._stand_in = [tokenizer.unk_token_id or 0]
        self.truncated = 0
        self.first_truncated = ""

    def truncation_counts(self) -> dict[str, int]:
        return {"truncated": self.truncated}

    def warn_of_truncation(self) -> None:
        if self.truncated:
            logger.warning(
                f"{self.truncated:,} text(s) are truncated to --max_seq_length {self._max_length}; the first is "
                f"{self.first_truncated}"
            )

    def encode(self, items: Sequence[Item], targets: np.ndarray | None = None) -> Examples:
        sequences, types = self._sequences(items)
        return Examples(sequences, [[0]] * len(items), types, targets)

    def _sequences(self, items: Sequence[Item]) -> tuple[list[list[int]], list[list[int]]]:
        """Return each item's ids and, where the model takes them for pairs, its token types."""
        sequences, types = [], []
        for first in range(0, len(items), _TEXTS_AT_ONCE):
            part = items[first : first + _TEXTS_AT_ONCE]
            # One token more than fits shows which are cut.
            encoded = self._tokenised(part, self._max_length + 1)
            if long := [number for number, (ids, _) in enumerate(encoded) if len(ids) > self._max_length]:
                self.truncated += len(long)
                self.first_truncated = self.first_truncated or part[long[0]].place
                for number, cut in zip(long, self._tokenised([part[n] for n in long], self._max_length), strict=True):
                    encoded[number] = cut
            sequences += [ids or self._stand_in for ids, _ in encoded]
            types += [kinds or [0] for _, kinds in encoded] if self._has_types and len(part[0].texts) > 1 else []
        return sequences, types

    def _tokenised(self, items: Sequence[Item], length: int) -> list[tuple[list[int], list[int]]]:
        columns = map(list, zip(*(shortened_input(self._tokenizer, x.texts, length) for x in items), strict=True))
        encoded = self._tokenizer(*columns, truncation=True, max_length=length, return_token_type_ids=True)
        return list(zip(encoded["input_ids"], encoded["token_type_ids"], strict=True))

    def _bare_ids(self, texts: Sequence[str], wanted: int, **options: Any) -> list[list[int]]:
        """Return ids without special tokens. Of a text that has more than `wanted`, the later ones are not exact."""
        parts = [shortened(self._tokenizer, text, wanted) for text in texts]
        return self._tokenizer(parts, add_special_tokens=False, verbose=False, **options)["input_ids"] if parts else []


class WordEncoder(TextEncoder):
    """Each sentence becomes overlapping windows, in which every word is predicted once, at its first piece."""

    def encode(
        self, items: Sequence[Item], targets: np.ndarray | None = None, later_targets: np.ndarray | None = None
    ) -> Examples:
        """With `later_targets`, one for each word, its later pieces are predicted too."""
        # As in running text, where byte-level tokenizers join a word with the space before it.
        spaced = [[f" {word}" if number else word for number, word in enumerate(item.texts)] for item in items]
        words = list(set(chain.from_iterable(spaced)))
        encoded = self._tokenizer(words, add_special_tokens=False, verbose=False)["input_ids"] if words else []
        pieces = {word: ids or self._stand_in for word, ids in zip(words, encoded, strict=True)}
        vocabulary = Vocabulary.of(self._tokenizer)
        prefix, suffix = list(vocabulary.prefix), list(vocabulary.suffix)
        room = self._max_length - len(prefix) - len(suffix)
        sequences, places = [], []
        for sentence in spaced:
            ids = [piece for word in sentence for piece in pieces[word]]
            firsts = starts_of(np.array([len(pieces[word]) for word in sentence], np.int64))
            for start, owned in windows(firsts if later_targets is None else np.arange(len(ids)), len(ids), room):
                sequences.append(prefix + ids[start : start + room] + suffix)
                places.append((owned - start + len(prefix)).tolist())
        if later_targets is not None:
            sizes = np.array([len(pieces[word]) for word in chain.from_iterable(spaced)], np.int64)
            first_targets, targets = targets, np.repeat(later_targets, sizes)
            targets[starts_of(sizes)] = first_targets
        return Examples(sequences, places, [], targets)


def windows(firsts: np.ndarray, size: int, room: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each sliding window's start, and the first pieces that it predicts. The overlap gives those context."""
    margin, done = room // 8, 0
    while done < len(firsts):
        start = max(0, min(int(firsts[done]) - margin, size - room))
        end = int(np.searchsorted(firsts, start + room - margin)) if start + room < size else len(firsts)
        yield start, firsts[done:end]
        done = end


def _joined(lists: list[list[int]]) -> np.ndarray:
    return np.fromiter(chain.from_iterable(lists), np.int64)


class EpochLoader:
    """The loader yields a rank's micro-batches, as indices. No step spans two epochs, so that each can be scored."""

    def __init__(self, lengths: np.ndarray, seed: int, plan: BatchPlan, rank: int) -> None:
        self._lengths, self._seed, self._plan, self._rank = lengths, seed, plan, rank
        self.position = 0  # examples drawn, in all epochs

    def __iter__(self) -> Iterator[list[Any]]:
        count, plan = len(self._lengths), self._plan
        epoch, offset = divmod(self.position, count)
        block = plan.per_step * -(-_SHUFFLED_AT_ONCE // plan.per_step)
        for start in range(offset, count, block):
            order = permute(np.arange(start, min(start + block, count)), count, splitmix64(self._seed, epoch))
            for indices in np.split(order, range(plan.per_step, len(order), plan.per_step)):
                self.position += len(indices)
                groups = balance_by_length(self._lengths[indices], plan.micro_batches, same_counts=True)
                yield [indices[group] for group in groups[self._rank :: plan.ranks]]
