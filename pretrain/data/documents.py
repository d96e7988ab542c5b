"""Tokenised documents lie end to end in flat arrays, in memory or mapped from the cache."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from pretrain.batch import ranges
from pretrain.data.tokenization import BatchTokenizer, Vocabulary


@dataclass(frozen=True)
class Documents:
    tokens: np.ndarray  # each document is followed by a separator, so that joining them is slicing
    offsets: np.ndarray  # where each document begins, and where the last separator ends
    hashes: np.ndarray  # of the texts
    word_starts: np.ndarray | None

    def __len__(self) -> int:
        return len(self.hashes)

    def select(self, indices: np.ndarray) -> "Documents":
        sizes = self.offsets[indices + 1] - self.offsets[indices]
        positions = ranges(self.offsets[indices], sizes)
        word_starts = None if self.word_starts is None else self.word_starts[positions]
        return Documents(self.tokens[positions], _offsets(sizes), self.hashes[indices], word_starts)


def join(parts: list[Documents]) -> Documents:
    """Concatenate the parts' documents, dropping their word starts."""
    sizes = np.concatenate([np.diff(part.offsets) for part in parts])
    tokens, hashes = np.concatenate([x.tokens for x in parts]), np.concatenate([x.hashes for x in parts])
    return Documents(tokens, _offsets(sizes), hashes, None)


def token_type(vocabulary: Vocabulary) -> np.dtype:
    return np.dtype("<u2" if vocabulary.size <= 2**16 else "<u4")


def text_hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode("utf-8", "replace"))


def utf8_bytes(texts: Iterable[str]) -> int:
    return sum(len(text.encode("utf-8", "replace")) for text in texts)


def tokenise(texts: list[str], tokenizer: BatchTokenizer, vocabulary: Vocabulary) -> Documents:
    """Tokenise texts. One that yields no token, such as a lone control character, gives no document."""
    encoded = tokenizer(texts)
    kept = encoded.lengths > 0
    ends = np.cumsum(encoded.lengths[kept])
    tokens = np.insert(encoded.ids, ends, vocabulary.separator_id or 0).astype(token_type(vocabulary))
    word_starts = None if encoded.word_starts is None else np.insert(encoded.word_starts, ends, True)
    hashes = np.fromiter(map(text_hash, texts), "<u8", len(texts))[kept]
    return Documents(tokens, _offsets(encoded.lengths[kept] + 1), hashes, word_starts)


def in_blocks(texts: Iterable[str], max_texts: int, max_characters: int) -> Iterator[list[str]]:
    block: list[str] = []
    characters = 0
    for text in texts:
        block.append(text)
        characters += len(text)
        if len(block) >= max_texts or characters >= max_characters:
            yield block
            block, characters = [], 0
    if block:
        yield block


def _offsets(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes)]).astype("<i8")
