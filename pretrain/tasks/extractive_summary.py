"""Extractive summarisation scores each sentence in the context of its document (BertSum; Liu and Lapata, 2019).

A sentence's logits are the mean of its tokens'. BertSum reads its [CLS] alone, which must first learn which sentence
is its own, and in a short run doesn't.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pretrain.config.finetune_flags import LabelledFlags
from pretrain.data.labelled.items import Item, LabelledData
from pretrain.data.labelled.summaries import joined
from pretrain.data.stemming import words
from pretrain.experiment.card import CardText
from pretrain.model.heads.classifier import SpanClassifier
from pretrain.tasks.base.prediction import LogitsPredictor
from pretrain.tasks.base.scores import rounded
from pretrain.tasks.summarization import Summarization
from pretrain.tasks.summarization.examples import SentenceEncoder
from pretrain.tasks.summarization.rouge import greedy_oracle, ngrams

_EXAMPLE = """import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")
model = AutoModelForTokenClassification.from_pretrained("path/to/this/folder")

sentences = ["Put the first sentence here.", "And the others after it."]  # together, no longer than one window
pieces = [torch.tensor(ids) for ids in tokenizer(sentences).input_ids]  # each has its own special tokens
logits = model(torch.cat(pieces)[None]).logits[0].split([len(ids) for ids in pieces])
probabilities = [rows.mean(0).softmax(0)[1].item() for rows in logits]
print(probabilities)"""


class ExtractingPredictor(LogitsPredictor):
    flags = ("summary_sentences",)

    def lines(self, items: Sequence[Item]) -> Iterator[dict[str, Any]]:
        for item, chosen, scores in _extracts(items, self.logits(items), self._inputs["summary_sentences"]):
            summary = _summary(item, chosen)
            yield {"summary": summary, "sentences": item.texts, "chosen": chosen, "probabilities": scores}


class ExtractiveSummary(Summarization):
    kind = "extractive"
    auto_class = "AutoModelForTokenClassification"
    encoder, module, predictor = SentenceEncoder, SpanClassifier, ExtractingPredictor
    card = CardText(
        "sentence scorer for extractive summaries",
        "summarization",
        _EXAMPLE,
        note="Losses are in nats per sentence.",
        has_pipeline=False,
        loading="`pretrain predict` also splits the sentences, reads a long text in windows, and picks the summary.",
    )

    @classmethod
    def read(cls, flags: LabelledFlags, is_version_1: bool = False) -> LabelledData:
        return replace(super().read(flags), labels=["other", "summary"])

    @classmethod
    def recognises(cls, config: Any) -> bool:
        return cls.has_head(config) and super().recognises(config)

    def targets(self, items: Sequence[Item]) -> np.ndarray:
        return np.concatenate([np.isin(range(len(item.texts)), self._oracle(item)) for item in items]).astype(np.int64)

    def scores(self, items: Sequence[Item], logits: np.ndarray) -> dict[str, Any]:
        extracts = _extracts(items, torch.from_numpy(logits), self._inputs["summary_sentences"])
        return self._scores_of([_summary(item, chosen) for item, chosen, _ in extracts])

    def _oracle(self, item: Item) -> list[int]:
        return greedy_oracle(item.texts, item.labels, self._inputs["summary_sentences"])

    def _baseline_summaries(self) -> dict[str, list[str]]:
        oracle = [_summary(item, self._oracle(item)) for item in self._data.validation]
        return super()._baseline_summaries() | {"oracle": oracle}


def best_sentences(sentences: Sequence[str], scores: Sequence[float], count: int) -> list[int]:
    """Take the best sentences, in the document's order. Trigram blocking skips one that repeats three words."""
    chosen: list[int] = []
    seen: set[tuple[str, ...]] = set()
    for number in sorted(range(len(sentences)), key=lambda number: -scores[number]):
        if len(chosen) == count:
            break
        trigrams = _trigrams(sentences[number])
        if seen.isdisjoint(trigrams):
            chosen.append(number)
            seen |= trigrams
    return sorted(chosen)


def _trigrams(sentence: str) -> set[tuple[str, ...]]:
    """A sentence of fewer than three words stands for itself, so that its copy is skipped too."""
    tokens = words(sentence)
    return set(ngrams(tokens, 3)) or {tuple(tokens)}


def _extracts(items: Sequence[Item], logits: Tensor, count: int) -> Iterator[tuple[Item, list[int], list[float]]]:
    """Yield each item with its chosen sentences, and the probability of every sentence."""
    margins, probabilities = iter((logits[:, 1] - logits[:, 0]).tolist()), iter(rounded(logits.softmax(1)[:, 1]))
    for item in items:
        size = len(item.texts)
        yield item, best_sentences(item.texts, list(islice(margins, size)), count), list(islice(probabilities, size))


def _summary(item: Item, chosen: Sequence[int]) -> str:
    return joined(item.texts[number] for number in chosen)


TASK = ExtractiveSummary
