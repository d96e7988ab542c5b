"""A tokenizer is extended by continued BPE training: its commonest pairs of neighbouring tokens become new tokens.

These are merges or pieces of its model. Unlike transformers' added tokens, they never match across a word's own split.
"""

import json
import tempfile
from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

from loguru import logger
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from pretrain import files
from pretrain.data.tokenization.alphabet import missing_characters
from pretrain.data.tokenization.loading import load_tokenizer
from pretrain.data.tokenization.passages import sample_passages
from pretrain.data.tokenization.vocabulary import special_tokens
from pretrain.errors import UsageError

_SAMPLE_BYTES = 16 << 20
_PASSAGES_AT_ONCE = 1000
# The library's trainer merges characters, so each id stands in as one from here on, where none is whitespace.
_FIRST_CHARACTER = 0x10000
_CANDIDATES_PER_TOKEN = 3
_WORDS_PER_LINE = 1000
# A Unigram piece scores this much above its two parts, so it wins only where they would have.
_MARGIN = 2.0**-8

Words = Counter[tuple[str, ...]]  # each as its pieces
Merge = tuple[str, str, str]  # left, right, and what they make


def extend_tokenizer(tokenizer: Any, documents: Iterable[str], count: int) -> Any:
    """Return a copy with up to `count` more tokens: a sample's unknown characters, then what shortens it most."""
    state: Any = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {"model": {"type": None}}
    model = state["model"]
    kinds = {"BPE": _extend_bpe, "WordPiece": _extend_wordpiece, "Unigram": _extend_unigram}
    if model["type"] not in kinds:
        raise UsageError(
            "--add_tokens can extend a BPE, WordPiece or Unigram tokenizer with a tokenizer.json, and this is none; "
            "replace it with --new_tokenizer instead"
        )
    logger.info(f"Looking for the {count:,} tokens that shorten the corpus most")
    ids, sample = tokenizer.get_vocab(), sample_passages(documents, _SAMPLE_BYTES)
    missing = missing_characters(tokenizer.backend_tokenizer, model, sample)
    if len(missing) > count:
        logger.info(f"The text's unknown characters need {len(missing):,} tokens; the commonest {count:,} are added")
    new = missing[:count]
    ids = _add_characters(model, ids, new)
    if room := count - len(new):
        words = _split_words(tokenizer, state, sample)
        merges = _merges(words, ids, _CANDIDATES_PER_TOKEN * room, model.get("continuing_subword_prefix") or "")
        added = {token["content"] for token in state["added_tokens"]}
        new += kinds[model["type"]](model, ids, _without(merges, ids, added), words, room)
    if len(new) < count:
        logger.info(f"The text gives {len(new):,} new tokens, fewer than --add_tokens {count}")
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files.write_json(Path(folder, "tokenizer.json"), state)
        return load_tokenizer(folder)


def _add_characters(model: dict[str, Any], ids: dict[str, int], characters: list[str]) -> dict[str, int]:
    """Put them into the model, after its added tokens, and return all the ids."""
    ids = _numbered(ids, characters)
    if model["type"] == "Unigram":
        lowest = min(score for _, score in model["vocab"])
        model["vocab"] += [(token, lowest) for token, id_ in ids.items() if id_ >= len(model["vocab"])]
    else:
        model["vocab"] = ids
    return ids


def _split_words(tokenizer: Any, state: dict[str, Any], sample: list[str]) -> Words:
    """Count the words that take several tokens. Special, added and fallback tokens join nothing."""
    backend = Tokenizer.from_str(json.dumps(state | {"truncation": None, "padding": None}))
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    runs: Counter[tuple[int, ...]] = Counter()
    for first in range(0, len(sample), _PASSAGES_AT_ONCE):
        for encoding in backend.encode_batch(sample[first : first + _PASSAGES_AT_ONCE], add_special_tokens=False):
            ids, word_ids = encoding.ids, encoding.word_ids
            ends = [end for end in range(1, len(ids)) if word_ids[end] != word_ids[end - 1]]
            spans = zip([0, *ends], [*ends, len(ids)], strict=True)
            runs.update(tuple(ids[start:end]) for start, end in spans if end - start > 1)
    apart = {*special_tokens(tokenizer), *tokenizer.added_tokens_decoder}
    if state["model"].get("byte_fallback"):
        apart |= {backend.token_to_id(f"<0x{byte:02X}>") for byte in range(256)}
    words: Words = Counter()
    for run, count in runs.items():
        for is_apart, part in groupby(run, apart.__contains__):
            if not is_apart and len(pieces := tuple(map(backend.id_to_token, part))) > 1:
                words[pieces] += count
    return words


def _merges(words: Words, ids: dict[str, int], most: int, prefix: str) -> list[Merge]:
    """Run BPE training (Sennrich et al., 2016) with the old tokens as its alphabet."""
    characters = {piece: chr(_FIRST_CHARACTER + ids[piece]) for word in words for piece in word}
    pieces = {character: piece for piece, character in characters.items()}
    lines = (
        ("".join(map(characters.__getitem__, word)) + " ") * min(_WORDS_PER_LINE, count - done)
        for word, count in words.items()
        for done in range(0, count, _WORDS_PER_LINE)
    )
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    size = len(pieces) + min(most, sum(map(len, words)))
    learner.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=size, min_frequency=2, show_progress=False))

    def token(text: str) -> str:
        return _joined([pieces[character] for character in text], prefix)

    return [(token(a), token(b), token(a + b)) for a, b in json.loads(learner.to_str())["model"]["merges"]]


def _joined(pieces: Iterable[str], prefix: str) -> str:
    first, *rest = pieces
    return first + "".join(piece.removeprefix(prefix) for piece in rest)


def _without(merges: list[Merge], ids: dict[str, int], added: set[str]) -> list[Merge]:
    """Drop the merges that would spell an added token, and those that build on them."""
    known, kept = set(ids), []
    for left, right, token in merges:
        if token not in added and left in known and right in known:
            known.add(token)
            kept.append((left, right, token))
    return kept


def _extend_bpe(model: dict[str, Any], ids: dict[str, int], merges: list[Merge], words: Words, count: int) -> list[str]:
    """The new merges come last, so they only ever join what the old ones leave."""
    new: dict[str, None] = {}
    known = {tuple(pair) for pair in model["merges"]}
    for left, right, token in merges:
        if len(new) < count and (left, right) not in known:
            known.add((left, right))
            model["merges"].append([left, right])
            new |= {} if token in ids else {token: None}
    model["vocab"] = _numbered(ids, new)
    return list(new)


def _extend_wordpiece(
    model: dict[str, Any], ids: dict[str, int], merges: list[Merge], words: Words, count: int
) -> list[str]:
    prefix = model["continuing_subword_prefix"]
    settings = {"unk_token": model["unk_token"], "continuing_subword_prefix": prefix}
    candidates = [token for *_, token in merges if token not in ids]
    new = _most_useful(candidates, words, count, prefix, lambda x: models.WordPiece(_numbered(ids, x), **settings))
    model["vocab"] = _numbered(ids, new)
    return new


def _extend_unigram(
    model: dict[str, Any], ids: dict[str, int], merges: list[Merge], words: Words, count: int
) -> list[str]:
    old = [(piece, score) for piece, score in model["vocab"]]
    scores = dict(old)
    for left, right, token in merges:
        scores.setdefault(token, scores[left] + scores[right] + _MARGIN)

    def pieces(tokens: list[str]) -> list[tuple[str, float]]:
        return old + [(token, scores[token]) for token in tokens]

    candidates = [token for *_, token in merges if token not in ids]
    new = _most_useful(candidates, words, count, "", lambda x: models.Unigram(pieces(x), model["unk_id"], False))
    model["vocab"] = pieces(new)
    return new


def _numbered(ids: dict[str, int], tokens: Iterable[str]) -> dict[str, int]:
    """The added tokens join the model's vocabulary too, or loading would number them after the new ones."""
    numbered = ids | {token: id_ for id_, token in enumerate(tokens, max(ids.values()) + 1)}
    return dict(sorted(numbered.items(), key=lambda item: item[1]))


def _most_useful(candidates: list[str], words: Words, count: int, prefix: str, make_model: Any) -> list[str]:
    """Prune the candidates by the tokens that each saves, until `count` are left and no word has become longer.

    WordPiece and Unigram reach a long piece without the steps that BPE took to it, which would be wasted.
    """
    kept = list(dict.fromkeys(candidates))
    while True:
        model, savings, harmful = make_model(kept), dict.fromkeys(kept, 0.0), set()
        unknown = getattr(model, "unk_token", None)
        for word, times in words.items():
            text = _joined(word, prefix)
            pieces = [piece.value for piece in model.tokenize(text)]
            used = [piece for piece in pieces if piece in savings]
            if unknown in pieces:  # a new piece has led into a dead end
                harmful |= {token for token in kept if token.removeprefix(prefix) in text}
            elif len(pieces) > len(word):
                harmful.update(used[:1])
            for piece in used:
                savings[piece] += times * (len(word) - len(pieces)) / len(used)
        if len(kept) <= count and not harmful:
            return kept
        ranked = sorted((token for token in kept if token not in harmful), key=lambda token: -savings[token])
        # The last few go one round at a time, since each that goes hands its words to others.
        surplus = len(kept) - count
        kept = ranked[: count + (surplus // 2 if surplus > 1 else 0)]
