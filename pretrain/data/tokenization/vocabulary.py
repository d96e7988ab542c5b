"""What batching and masking need to know of a tokenizer, as plain numbers."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Listing a large vocabulary takes a tenth of a second, too long to repeat for each text that a caller masks.
_known: WeakKeyDictionary[PreTrainedTokenizerBase, tuple[object, Vocabulary]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Vocabulary:
    size: int  # the highest id + 1, added tokens included
    prefix: tuple[int, ...]  # what the tokenizer itself puts before one sequence
    suffix: tuple[int, ...]
    start_id: int | None
    separator_id: int | None
    pad_id: int | None
    mask_id: int | None
    unknown_id: int | None
    special_ids: tuple[int, ...]
    unused_ids: tuple[int, ...] = ()  # below `size`, but with no token

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase) -> Vocabulary:
        specials = special_tokens(tokenizer)
        prefix, suffix = _frame(tokenizer)
        state = (
            tokenizer.vocab_size,
            tuple(tokenizer.added_tokens_decoder),
            tokenizer.special_tokens_map,
            specials,
            prefix,
            suffix,
        )
        known_state, vocabulary = _known.get(tokenizer, (None, None))
        if vocabulary is not None and known_state == state:
            return vocabulary
        used = np.fromiter(tokenizer.get_vocab().values(), np.int64)
        vocabulary = cls(
            size=int(used.max()) + 1,
            prefix=prefix,
            suffix=suffix,
            start_id=_first(tokenizer.bos_token_id, tokenizer.cls_token_id, tokenizer.eos_token_id),
            separator_id=_first(tokenizer.sep_token_id, tokenizer.eos_token_id),
            pad_id=tokenizer.pad_token_id,
            mask_id=tokenizer.mask_token_id,
            unknown_id=unknown_id(tokenizer),
            special_ids=tuple(sorted(specials)),
            unused_ids=tuple(np.flatnonzero(np.bincount(used) == 0).tolist()),
        )
        _known[tokenizer] = state, vocabulary
        return vocabulary

    @cached_property
    def is_ordinary(self) -> np.ndarray:
        """For each id, whether text can hold it: it has a token, and that token is not special."""
        ordinary = np.ones(self.size, bool)
        ordinary[[*self.special_ids, *self.unused_ids]] = False
        return ordinary

    @cached_property
    def ordinary_ids(self) -> np.ndarray:
        return np.flatnonzero(self.is_ordinary).astype(np.int64)


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, str]:
    """By id: the tokens with a role, the added ones flagged special, and those put around a sequence."""
    flagged = [id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special]
    prefix, suffix = _frame(tokenizer)
    ids = {*tokenizer.all_special_ids, *flagged, *prefix, *suffix, unknown_id(tokenizer)}
    return {id_: tokenizer.convert_ids_to_tokens(id_) for id_ in ids if id_ is not None}


def unknown_id(tokenizer: PreTrainedTokenizerBase) -> int | None:
    if tokenizer.unk_token is not None or not tokenizer.is_fast:
        return tokenizer.unk_token_id
    backend = tokenizer.backend_tokenizer
    token = getattr(backend.model, "unk_token", None)
    return None if token is None else backend.token_to_id(token)


def _frame(tokenizer: PreTrainedTokenizerBase) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ids before and after a sequence. Calling the tokenizer would reset its truncation and padding."""
    if not tokenizer.is_fast:
        ids = tokenizer.build_inputs_with_special_tokens([-1])
        middle = ids.index(-1)
    else:
        from tokenizers import Tokenizer, models

        probe = Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
        if tokenizer.backend_tokenizer.post_processor is not None:
            probe.post_processor = tokenizer.backend_tokenizer.post_processor
        encoding = probe.encode("a")
        ids, middle = encoding.ids, encoding.special_tokens_mask.index(0)
    return tuple(ids[:middle]), tuple(ids[middle + 1 :])


def _first(*ids: int | None) -> int | None:
    return next((id_ for id_ in ids if id_ is not None), None)
