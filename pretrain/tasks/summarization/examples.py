"""Documents become token sequences: windows of sentences to score, or a text followed by its summary."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
from loguru import logger

from pretrain.batch import starts_of
from pretrain.data.labelled.examples import Examples, TextEncoder
from pretrain.data.labelled.items import Item
from pretrain.data.tokenization import Vocabulary
from pretrain.experiment import layout
from pretrain.model.loading.hf_models import longest_input

_DOCUMENTS_AT_ONCE = 512


class SentenceEncoder(TextEncoder):
    """Each sentence has special tokens of its own, as in BertSum, and is predicted once, in one of the windows."""

    def encode(self, items: Sequence[Item], targets: np.ndarray | None = None) -> Examples:
        vocabulary = Vocabulary.of(self._tokenizer)
        sequences, places = [], []
        for sentences in self._framed_sentences(items, list(vocabulary.prefix), list(vocabulary.suffix)):
            sizes = np.array(list(map(len, sentences)), np.int64)
            for start, first, end in sentence_windows(sizes.tolist(), self._max_length):
                sequences.append(list(chain.from_iterable(sentences[start:end])))
                places.append(starts_of(sizes[start:end])[first - start :].tolist())
        return Examples(sequences, places, [], targets)

    def _framed_sentences(
        self, items: Sequence[Item], prefix: list[int], suffix: list[int]
    ) -> Iterator[list[list[int]]]:
        room = self._max_length - len(prefix) - len(suffix)
        for first in range(0, len(items), _DOCUMENTS_AT_ONCE):
            part = items[first : first + _DOCUMENTS_AT_ONCE]
            encoded = iter(self._bare_ids([text for item in part for text in item.texts], room))
            for item in part:
                sentences = list(islice(encoded, len(item.texts)))
                if any(len(ids) > room for ids in sentences):
                    self.truncated += 1
                    self.first_truncated = self.first_truncated or item.place
                yield [prefix + (ids[:room] or self._stand_in) + suffix for ids in sentences]


def sentence_windows(sizes: Sequence[int], room: int) -> Iterator[tuple[int, int, int]]:
    """Yield each window's first sentence, the first that it predicts, and its end. One before that is context."""
    first = 0
    while first < len(sizes):
        has_context = first > 0 and sizes[first - 1] <= min(room // 2, room - sizes[first])
        start, end = first - has_context, first + 1
        used = sum(sizes[start:end])
        while end < len(sizes) and used + sizes[end] <= room:
            used, end = used + sizes[end], end + 1
        yield start, first, end
        first = end


class SummaryEncoder(TextEncoder):
    """A sequence is the text, the start token and the summary. From the start token on, each predicts the next."""

    def __init__(self, tokenizer: Any, config: Any, max_length: int) -> None:
        inputs = getattr(config, layout.INPUTS)
        self._max_summary_length = inputs["max_summary_length"]
        self._start_id, self._end_id = inputs["start_token_id"], inputs["end_token_id"]
        if inputs["decoder"] == "none":  # the text and its summary share the model's positions
            max_length = min(max_length, longest_input(config) - self._max_summary_length)
        super().__init__(tokenizer, config, max_length)
        self._cut_summaries: list[str] = []

    def truncation_counts(self) -> dict[str, int]:
        return super().truncation_counts() | {"truncated_summaries": len(self._cut_summaries)}

    def warn_of_truncation(self) -> None:
        super().warn_of_truncation()
        if self._cut_summaries:
            logger.warning(
                f"{len(self._cut_summaries):,} summary(ies) are truncated to --max_summary_length "
                f"{self._max_summary_length}; the first is {self._cut_summaries[0]}"
            )

    def encode(self, items: Sequence[Item], targets: np.ndarray | None = None) -> Examples:
        """The targets are the items' own summaries: of several references, the first."""
        texts, _ = self._sequences([replace(item, texts=(item.raw_text or "",)) for item in items])
        summaries = list(self._summaries(items))
        sequences = [[*text, self._start_id, *summary[:-1]] for text, summary in zip(texts, summaries, strict=True)]
        places = [list(range(len(text), len(whole))) for text, whole in zip(texts, sequences, strict=True)]
        return Examples(sequences, places, [], np.fromiter(chain.from_iterable(summaries), np.int64))

    def _summaries(self, items: Sequence[Item]) -> Iterator[list[int]]:
        """A summary that is cut has no end token, so that the model doesn't learn to stop in mid-sentence."""
        for first in range(0, len(items), _DOCUMENTS_AT_ONCE):
            part = items[first : first + _DOCUMENTS_AT_ONCE]
            texts = ["".join(item.labels[:1]) for item in part]
            encoded = self._bare_ids(texts, self._max_summary_length, split_special_tokens=True)
            for item, ids in zip(part, encoded, strict=True):
                if len(ids) > self._max_summary_length:
                    self._cut_summaries.append(item.place)
                yield [*ids, self._end_id][: self._max_summary_length]
