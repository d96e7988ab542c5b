"""A bounded, repeatable sample of a corpus, to train a tokenizer on."""

import heapq
import random
from collections.abc import Iterable

from pretrain.data.tokenization.passages import passages

SAMPLE_BYTES = 32 << 20
# Also the longest word that a trainer meets; its time grows with the square of that.
_PASSAGE_LENGTH = 1024
# Python's own cost for a passage is about 150 bytes, so a corpus of tiny lines needs a bound on their number.
_LEAST_BYTES = 32


def sample_passages(documents: Iterable[str], budget: int = SAMPLE_BYTES) -> list[str]:
    """Passages of up to `budget` UTF-8 bytes in all. Every passage of the corpus has the same chance."""
    draw = random.Random(0).random
    kept: list[tuple[float, int, str]] = []
    total = 0
    lowest_ticket = 0.0
    for document in documents:
        for passage in passages(document, _PASSAGE_LENGTH):
            ticket = draw()
            if ticket < lowest_ticket or not passage.strip():
                continue
            encoded = passage.encode(errors="ignore")  # the library takes no lone surrogates
            size = max(len(encoded), _LEAST_BYTES)
            heapq.heappush(kept, (ticket, size, encoded.decode()))
            total += size
            while total > budget:
                lowest_ticket, size, _ = heapq.heappop(kept)
                total -= size
    return [passage for _, _, passage in kept]
