"""Token classification gives each word of a sentence a tag, as in named-entity recognition."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.data.labelled.examples import Examples, TextEncoder, WordEncoder
from pretrain.data.labelled.items import Item
from pretrain.data.labelled.sentences import SentenceReader
from pretrain.data.labelled.tags import TagScheme
from pretrain.data.labelled.words import WORD_PATTERN, split_words, word_tokenizer
from pretrain.data.tokenization import Vocabulary
from pretrain.experiment import layout
from pretrain.experiment.card import CardText
from pretrain.model.heads.classifier import TokenClassifier
from pretrain.model.loading.model_init import ModelSpec
from pretrain.tasks.base.finetuning import Finetuning, LogitsOf, is_version_1
from pretrain.tasks.base.scores import rounded, tagging_scores

_EXAMPLE = '''import unicodedata

import regex
import torch

tokenizer, config = pipe.tokenizer, pipe.model.config
settings = config.finetuning_inputs


@torch.no_grad()
def tags(words):
    """Tag each word by its first piece. A long text is read in overlapping windows."""
    ids, firsts, found = [], [], []
    for number, word in enumerate(words):
        firsts.append(len(ids))
        pieces = tokenizer.encode(f" {word}" if number else word, add_special_tokens=False)
        ids += pieces or [tokenizer.unk_token_id or 0]
    before, after = settings["special_ids"]
    room = settings["max_seq_length"] - len(before) - len(after)
    while len(found) < len(words):
        start = max(0, min(firsts[len(found)] - room // 8, len(ids) - room))
        end = start + room - room // 8 if start + room < len(ids) else len(ids)
        window = torch.tensor([before + ids[start : start + room] + after], device=pipe.device)
        best = pipe.model(window).logits[0, len(before) :].argmax(1).tolist()
        while len(found) < len(words) and firsts[len(found)] < end:
            found.append(config.id2label[best[firsts[len(found)] - start]])
    return found


def entities(text):
    """Find the entities that `pretrain predict` finds."""
    words = list(regex.finditer(settings["word_pattern"], text))
    found, last_mark, last_label = [], "O", ""
    for word, tag in zip(words, tags([unicodedata.normalize("NFC", word[0]) for word in words])):
        mark, label = settings["bioes"][tag]
        if mark in "IE" and label == last_label and (last_mark in "BI" or word.start() == found[-1]["end"]):
            found[-1]["end"] = word.end()
        elif mark != "O":
            found.append({"label": label, "start": word.start(), "end": word.end()})
        last_mark, last_label = mark, label
    return [{"text": text[x["start"] : x["end"]], **x} for x in found]


text = $input
print(entities(text))'''


class Tagging(Finetuning):
    auto_class = "AutoModelForTokenClassification"
    reader, encoder, module = SentenceReader, WordEncoder, TokenClassifier
    item_noun = "sentences"
    card = CardText("word tagger", "token-classification", _EXAMPLE)

    @staticmethod
    def adapted_tokenizer(tokenizer: Any) -> Any:
        return word_tokenizer(tokenizer)

    def training_examples(self, encoder: TextEncoder, items: Sequence[Item]) -> Examples:
        """A word's later pieces are trained too, since the stock pipeline reads a tag from every piece."""
        if is_version_1(self.spec.config):
            return super().training_examples(encoder, items)
        assert isinstance(encoder, WordEncoder)
        scheme, targets = TagScheme(self.labels), self.targets(items)
        continuations = np.array([self.labels.index(scheme.continuation(tag)) for tag in self.labels], np.int64)
        return encoder.encode(items, targets, continuations[targets])

    def scores(self, items: Sequence[Item], logits: np.ndarray) -> dict[str, Any]:
        guesses = (self.labels[number] for number in logits.argmax(1).tolist())
        by_sentence = [list(islice(guesses, len(item.labels))) for item in items]
        return tagging_scores([item.labels for item in items], by_sentence, self.labels)

    @staticmethod
    def predictions(items: Sequence[Item], logits_of: LogitsOf, labels: Sequence[str]) -> Iterator[dict[str, Any]]:
        """`tokens` are split at spaces, but entities are found with punctuation apart, which may take a second pass."""
        scheme, located = TagScheme(labels), [_located(item) for item in items]
        finer = [replace(x, texts=words) for x, (_, words, _) in zip(items, located, strict=True) if words != x.texts]
        tagged = _tagged(items, logits_of, labels) | _tagged(finer, logits_of, labels)
        for item, (text, words, offsets) in zip(items, located, strict=True):
            tags, probabilities = tagged[item.texts]
            entities = _entities(text, offsets, *tagged[words], scheme)
            yield {"tokens": item.texts, "labels": tags, "probabilities": probabilities, "entities": entities}

    @classmethod
    def export(
        cls, folder: Path, spec: ModelSpec, weights: Mapping[str, Tensor], run: Path, state: TrainerState
    ) -> None:
        """The config also gets what the card's example needs to find entities."""
        config, vocabulary = copy.deepcopy(spec.config), Vocabulary.of(spec.tokenizer)
        getattr(config, layout.INPUTS).update(
            word_pattern=WORD_PATTERN,
            bioes=TagScheme(config.label2id).parts,
            special_ids=[vocabulary.prefix, vocabulary.suffix],
        )
        super().export(folder, replace(spec, config=config), weights, run, state)


def _located(item: Item) -> tuple[str, tuple[str, ...], list[tuple[int, int]]]:
    """Return a text, its words, and their offsets in it. Given tokens stay as they are, with a space between them."""
    if item.raw_text is not None:
        return item.raw_text, *split_words(item.raw_text)
    starts = accumulate((len(word) + 1 for word in item.texts), initial=0)
    offsets = [(start, start + len(word)) for start, word in zip(starts, item.texts, strict=False)]
    return " ".join(item.texts), item.texts, offsets


def _tagged(
    items: Sequence[Item], logits_of: LogitsOf, labels: Sequence[str]
) -> dict[tuple[str, ...], tuple[list[str], list[float]]]:
    """Return the tags and their probabilities for each sentence's words."""
    parts = logits_of(items).split([len(item.texts) for item in items]) if items else ()
    return {
        item.texts: ([labels[number] for number in logits.argmax(1).tolist()], rounded(logits.softmax(1).amax(1)))
        for item, logits in zip(items, parts, strict=True)
    }


def _entities(
    text: str, offsets: list[tuple[int, int]], tags: list[str], probabilities: list[float], scheme: TagScheme
) -> list[dict[str, Any]]:
    touching = {number for number in range(1, len(offsets)) if offsets[number - 1][1] == offsets[number][0]}
    entities = []
    for label, first, last in scheme.entities(tags, touching):
        start, end, probability = offsets[first][0], offsets[last][1], round(fmean(probabilities[first : last + 1]), 6)
        entities.append(
            {"text": text[start:end], "label": label, "start": start, "end": end, "probability": probability}
        )
    return entities


TASK = Tagging
