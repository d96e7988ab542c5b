"""A text is cut before it is tokenised and truncated, since a tokenizer needs some hundred bytes for each character."""

from collections.abc import Sequence
from typing import Any

from pretrain.data.tokenization.encoder import BatchTokenizer

# Below this many characters for each token, looking for a cut costs more than it saves.
_WORTH_CUTTING = 16
# A cut changes the tokens of its own word, and WordPiece reads up to 100 characters as one.
_SPARE_TOKENS = 128


def shortened(tokenizer: Any, text: str, tokens: int) -> str:
    """Return the text, or a beginning of it that has more than `tokens` tokens and the same first ones."""
    return _cut(tokenizer, text, tokens, "right") if _is_long(text, tokens) else text


def shortened_input(tokenizer: Any, texts: Sequence[str], tokens: int) -> Sequence[str]:
    """Shorten a text or a pair, so that the tokenizer's own truncation to `tokens` gives the same ids."""
    if not any(_is_long(text, tokens) for text in texts):
        return texts
    side = tokenizer.truncation_side
    parts = [_cut(tokenizer, text, tokens, side) for text in texts]
    if len(parts) == 2 and min(counts := [_count(tokenizer, part) for part in parts]) > tokens:
        # Where both are truncated, the longer one gets the odd token, so it must stay the longer.
        first, second = BatchTokenizer(tokenizer)(list(texts)).lengths
        longer = int(second >= first)
        parts[longer] = _cut(tokenizer, texts[longer], counts[1 - longer], side)
    return parts


def _is_long(text: str, tokens: int) -> bool:
    return len(text) > _WORTH_CUTTING * (tokens + _SPARE_TOKENS)


def _cut(tokenizer: Any, text: str, tokens: int, side: str) -> str:
    size = tokens + _SPARE_TOKENS
    while size < len(text):
        # A word's pieces depend on where it begins, so an end is taken from a space on.
        part = text[:size] if side == "right" else text[text.find(" ", -size) :]
        if _count(tokenizer, part) > tokens + _SPARE_TOKENS:
            return part
        size *= 2
    return text


def _count(tokenizer: Any, text: str) -> int:
    return len(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
