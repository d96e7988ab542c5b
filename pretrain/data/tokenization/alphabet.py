"""A tokenizer's alphabet may lack characters of a corpus, which it then reads as unknown or drops."""

from collections import Counter
from typing import Any

from tokenizers import Tokenizer


def missing_characters(backend: Tokenizer, model: dict[str, Any], sample: list[str]) -> list[str]:
    """List the one-character tokens without which the sample can't be spelt, the commonest first.

    `model` is that part of tokenizer.json. The forms that a new character has elsewhere in a word come last.
    """
    if model.get("byte_fallback"):
        return []
    ids, prefix, suffix = (
        backend.get_vocab(),
        model.get("continuing_subword_prefix") or "",
        model.get("end_of_word_suffix") or "",
    )

    def missing(text: str) -> list[tuple[str, str]]:
        """Return each character that can't be spelt where it stands, with the token that it needs there."""
        forms = [
            (character, prefix * (place > 0) + character + suffix * (place == len(word) - 1))
            for word in _words(backend, text)
            if model["type"] != "WordPiece" or _lacks_a_piece(backend.model, word)
            for place, character in enumerate(word)
        ]
        return [(character, form) for character, form in forms if form not in ids]

    counts: Counter[tuple[str, str]] = Counter()
    for text, times in Counter(text for passage in sample for text in passage.split(" ")).items():
        for entry in missing(text):
            counts[entry] += times
    seen = sorted(counts, key=lambda entry: (-counts[entry], entry))
    elsewhere = [entry for x, _ in seen if x not in ids for entry in missing(f"{x} {x * 3}") if entry[0] == x]
    return list(dict.fromkeys(form for _, form in seen + elsewhere))


def _words(backend: Tokenizer, text: str) -> list[str]:
    text = backend.normalizer.normalize_str(text) if backend.normalizer else text
    return [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)] if backend.pre_tokenizer else [text]


def _lacks_a_piece(wordpiece: Any, word: str) -> bool:
    """WordPiece may spell a word by longer pieces alone, and reads an overlong one as unknown in any case."""
    pieces = [piece.value for piece in wordpiece.tokenize(word)]
    return len(word) <= wordpiece.max_input_chars_per_word and pieces == [wordpiece.unk_token]
