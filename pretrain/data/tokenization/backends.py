"""One batch of passages to ids, through a Rust tokenizer or a Python one, with special tokens read as plain text."""

from __future__ import annotations

import copy
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from pretrain.data.tokenization import words

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer
    from transformers import PreTrainedTokenizerBase

# The first sets each character of an unspaced script apart, which fails where a token spans several of them.
_WORD_PATTERNS = (
    re.compile(rf"\s*(?:{words.UNSPACED.pattern}|(?:(?!{words.UNSPACED.pattern})\S)+)|\s+"),
    re.compile(r"\s*\S+|\s+"),
)


@dataclass(frozen=True)
class Encoded:
    ids: np.ndarray  # int32: every document's tokens end to end, with no special tokens added
    lengths: np.ndarray  # int64, per document; may be 0
    word_starts: np.ndarray | None  # bool, per token


class RustBackend:
    """Runs the caller's model in pipelines of its own, which have no special tokens, truncation or padding."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, specials: dict[int, str], unknown_id: int | None, word_starts: bool
    ) -> None:
        source = tokenizer.backend_tokenizer
        added = {id_: token for id_, token in sorted(source.get_added_tokens_decoder().items()) if id_ not in specials}
        self._word_starts = word_starts
        self._added = list(added.values())
        self._plain = self._pipeline(source)
        self._literals = [token for token in specials.values() if token and len(token) > 1]
        self._unknown_id = unknown_id
        self._unknown_text = _folded(specials[unknown_id]) if unknown_id is not None else ""
        # Only those in the model's own vocabulary: the ids of the others go to the plain added tokens here.
        self._matchable_ids = [id_ for id_ in specials if source.model.id_to_token(id_) is not None]
        own_ids = {self._plain.token_to_id(token.content): id_ for id_, token in added.items()}
        self._moved = np.array(sorted((own, id_) for own, id_ in own_ids.items() if own != id_), np.int32)
        splitter = source.pre_tokenizer
        spaced = source.normalizer.normalize_str("a b") if source.normalizer else "a b"
        self._splits_at_spaces = splitter is not None and len(splitter.pre_tokenize_str(spaced)) > 1

    def __call__(self, texts: list[str]) -> Encoded:
        encodings = self._encode(self._plain, texts)
        ids, lengths = _flatten(encodings)
        if suspects := self._with_special_pieces(texts, ids, lengths):
            again = self._encode(self._guarded(), [texts[index] for index in suspects])
            for index, encoding in zip(suspects, again, strict=True):
                encodings[index] = encoding
            ids, lengths = _flatten(encodings)
        if len(self._moved):
            own_ids, real_ids = self._moved.T
            moved = np.isin(ids, own_ids)
            ids[moved] = real_ids[np.searchsorted(own_ids, ids[moved])]
        if not self._word_starts:
            return Encoded(ids, lengths, None)
        return Encoded(ids, lengths, words.word_starts(texts, encodings, splits_at_spaces=self._splits_at_spaces))

    def _encode(self, pipeline: Tokenizer, texts: list[str]) -> list[Encoding]:
        encode = pipeline.encode_batch if self._word_starts else pipeline.encode_batch_fast
        return encode(texts, add_special_tokens=False)

    def _pipeline(self, source: Tokenizer) -> Tokenizer:
        from tokenizers import Tokenizer

        model = source.model  # shared, not copied
        if getattr(model, "dropout", None):
            model = copy.deepcopy(model)
            model.dropout = None
        pipeline = Tokenizer(model)
        pipeline.normalizer = source.normalizer
        pipeline.pre_tokenizer = source.pre_tokenizer
        pipeline.add_tokens(self._added)
        return pipeline

    def _with_special_pieces(self, texts: list[str], ids: np.ndarray, lengths: np.ndarray) -> list[int]:
        """The texts in which the model itself matched a special token, as a Unigram model does."""
        positions = np.flatnonzero(np.isin(ids, self._matchable_ids))
        owners = np.searchsorted(np.cumsum(lengths), positions, side="right")
        unknown = ids[positions] == self._unknown_id
        spelt_out = [index for index in set(owners[unknown].tolist()) if self._unknown_text in _folded(texts[index])]
        return sorted({*owners[~unknown].tolist(), *spelt_out}) if self._literals else []

    def _guarded(self) -> Tokenizer:
        """A slower pipeline that parts each special token after its first character, so that none can match."""
        from tokenizers import Regex, pre_tokenizers

        pattern = "|".join(f"{_escaped(token[0])}(?={_escaped(token[1:])})" for token in self._literals)
        guard = pre_tokenizers.Split(Regex(pattern), "merged_with_previous")
        pipeline = self._pipeline(self._plain)
        steps = [] if pipeline.pre_tokenizer is None else [pipeline.pre_tokenizer]
        pipeline.pre_tokenizer = pre_tokenizers.Sequence([*steps, guard])
        return pipeline


class PythonBackend:
    """Runs a tokenizer that has no Rust implementation, on one core."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, specials: dict[int, str], word_starts: bool) -> None:
        self._tokenizer = tokenizer
        self._word_starts = word_starts
        # `split_special_tokens` would also turn off the plain added tokens, so the text is parted instead.
        inside = [f"(?<={re.escape(token[0])})(?={re.escape(token[1:])})" for token in specials.values() if token[1:]]
        self._inside_special = re.compile("|".join(inside) or "(?!)")

    def __call__(self, texts: list[str]) -> Encoded:
        tokens = [self._tokenize(text) for text in texts]
        ids = np.array(self._tokenizer.convert_tokens_to_ids(list(chain.from_iterable(tokens))), np.int32)
        lengths = np.array([len(row) for row in tokens], np.int64)
        if not self._word_starts:
            return Encoded(ids, lengths, None)
        return Encoded(ids, lengths, np.fromiter(chain.from_iterable(map(self._starts, texts, tokens)), bool))

    def _tokenize(self, text: str) -> list[str]:
        return [token for part in self._inside_special.split(text) for token in self._tokenizer.tokenize(part)]

    def _starts(self, text: str, tokens: list[str]) -> Iterable[bool]:
        """There are no word ids, so the words are tokenised one by one and their tokens counted."""
        for pattern in _WORD_PATTERNS:
            counts = [len(self._tokenize(word)) for word in pattern.findall(text)]
            if sum(counts) == len(tokens):
                firsts = (index == 0 for count in counts for index in range(count))
                return [first or bool(words.UNSPACED.search(t)) for first, t in zip(firsts, tokens, strict=True)]
        return [True] * len(tokens)


def _flatten(encodings: list[Encoding]) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.fromiter(map(len, encodings), np.int64, len(encodings))
    ids = np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.int32, int(lengths.sum()))
    return ids, lengths


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).lower()


def _escaped(text: str) -> str:
    """For the Rust library's regular expressions, whose escapes differ from Python's."""
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)
