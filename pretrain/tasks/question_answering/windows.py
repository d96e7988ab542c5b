"""A long context is read in overlapping windows, each after its question, as in BERT (Devlin et al., 2019)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pretrain.data.labelled.examples import Examples, TextEncoder
from pretrain.data.labelled.items import Item
from pretrain.data.tokenization import shortened

_OVERLAP, _LONGEST_QUESTION = 128, 64  # in tokens
_QUESTIONS_AT_ONCE = 256


@dataclass(frozen=True)
class Window:
    item: int
    first: int  # the place of its context's first token
    offsets: np.ndarray  # the characters at which each of those tokens starts and ends


class Windows(Examples):
    """A window's target is the places of the answer's first and last token. Both are 0 if it lacks a part of it."""

    windows: list[Window]


class WindowEncoder(TextEncoder):
    def encode(self, items: Sequence[Item], targets: np.ndarray | None = None) -> Windows:
        sequences, types, spans, windows = [], [], [], []
        for start in range(0, len(items), _QUESTIONS_AT_ONCE):
            part = items[start : start + _QUESTIONS_AT_ONCE]
            questions = [shortened(self._tokenizer, item.texts[0], self._max_length) for item in part]
            encoded = self._tokenizer(questions, [item.texts[1] for item in part], verbose=False).encodings
            for number, (item, pair) in enumerate(zip(part, encoded, strict=True), start):
                ids, kinds, offsets = np.array(pair.ids, np.int64), np.array(pair.type_ids), np.array(pair.offsets)
                before, context, after = self._parts(pair.sequence_ids, item)
                answer = _answer_tokens(item, offsets[context])
                for first, last in _ranges(len(context), self._max_length - len(before) - len(after)):
                    kept = np.concatenate([before, context[first:last], after])
                    sequences.append(ids[kept].tolist() or self._stand_in)
                    types += [kinds[kept].tolist() or [0]] * self._has_types
                    is_within = len(answer) and first <= answer[0] and answer[-1] < last
                    spans.append(answer[[0, -1]] - first + len(before) if is_within else np.zeros(2, np.int64))
                    windows.append(Window(number, len(before), offsets[context[first:last]].astype(np.int32)))
        examples = Windows(sequences, [[0]] * len(sequences), types, np.array(spans, np.int64).reshape(-1, 2))
        examples.windows = windows
        return examples

    def _parts(self, sequence_ids: list[int | None], item: Item) -> list[np.ndarray]:
        """Return the places before the context, in it, and after it. Only a question is ever cut."""
        owners = np.array([-1 if x is None else x for x in sequence_ids], np.int64)
        context, most = np.flatnonzero(owners == 1), min(_LONGEST_QUESTION, (self._max_length - sum(owners < 0)) // 2)
        if len(owners) > self._max_length and len(excess := np.flatnonzero(owners == 0)[most:]):
            self.truncated += 1
            self.first_truncated = self.first_truncated or item.place
            owners[excess] = 1
        others = np.flatnonzero(owners != 1)
        before, after = np.split(others, [np.searchsorted(others, context[0]) if len(context) else len(others)])
        return [before, context, after]


def _ranges(size: int, room: int) -> list[tuple[int, int]]:
    step = room - min(_OVERLAP, room // 2)
    return [(first, min(size, first + room)) for first in range(0, max(1, size - room + step), step)]


def _answer_tokens(item: Item, offsets: np.ndarray) -> np.ndarray:
    if not (item.values and len(offsets)):
        return np.empty(0, np.int64)
    start = item.values[0]
    return np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < start + len(item.labels[0])))
