"""An answer is the span with the highest sum of logits over all windows. It is scored as in SQuAD's own script."""

import math
import re
import string
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.data.labelled.items import Item
from pretrain.data.stemming import spaced
from pretrain.model.heads.classifier import NEVER
from pretrain.tasks.question_answering.windows import Window

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


def best_spans(logits: Tensor, windows: Sequence[Window], longest: int) -> np.ndarray:
    """Return a row for each window, about its best span and about no answer, for which the first token stands.

    It holds the span's start and end in characters, and then the score and the probability of each of the two.
    """
    if not windows:
        return np.empty((0, 6))
    logits, places = logits.cpu(), torch.arange(logits.shape[1])
    firsts, sizes = torch.tensor([(x.first, len(x.offsets)) for x in windows]).T[..., None]
    is_context = (places >= firsts) & (places < firsts + sizes)
    starts, ends = logits.masked_fill(~is_context[..., None], NEVER).unbind(2)
    sums = starts[..., None] + F.pad(ends, (0, longest - 1), value=NEVER).unfold(1, longest, 1)
    scores, best = sums.flatten(1).max(1)
    totals = logits.masked_fill(~(is_context | (places == 0))[..., None], NEVER).logsumexp(1).sum(1)
    none, spans = logits[:, 0].sum(1), []
    for window, index in zip(windows, best.tolist(), strict=True):
        first, last = np.array([index // longest, index // longest + index % longest]) - window.first
        is_span = first >= 0 and last < len(window.offsets)
        spans.append((window.offsets[first, 0], window.offsets[last, 1]) if is_span else (0, 0))
    return np.hstack([spans, torch.stack([scores, (scores - totals).exp(), none, (none - totals).exp()], 1).numpy()])


def answers(spans: np.ndarray, windows: Sequence[Window], threshold: float | None) -> np.ndarray:
    """Return each item's start, end and probability. No answer is 0 to 0, and must win in every window."""
    found = []
    for _, own in groupby(range(len(windows)), lambda number: windows[number].item):
        rows = spans[list(own)]
        best, doubt = rows[rows[:, 2].argmax()], rows[rows[:, 4].argmin()]
        has_none = doubt[4] - best[2] > (math.inf if threshold is None else threshold)
        found.append((0, 0, doubt[5]) if has_none else best[[0, 1, 3]])
    return np.array(found, np.float64)


def trimmed(context: str, start: int, end: int) -> tuple[int, int]:
    """Some tokenizers count the space before a word as its own."""
    text = context[start:end]
    return (end - len(text.lstrip()), start + len(text.rstrip())) if text.strip() else (0, 0)


def place_in_raw_text(item: Item, offset: int) -> int:
    """Map an offset in the context, which is trimmed and in NFC, to one in the text that the file has."""
    raw, context = item.raw_text or "", item.texts[1]
    if (lead := raw.find(context)) >= 0:
        return lead + offset
    lead = unicodedata.normalize("NFC", raw).find(context)
    places = range(len(raw) + 1)
    return bisect_right(places, lead + offset, key=lambda end: len(unicodedata.normalize("NFC", raw[:end]))) - 1


def squad_scores(references: Sequence[Sequence[str]], guesses: Sequence[str]) -> dict[str, float]:
    """A question counts with its best reference. In a script without spaces, each character is a word."""
    exact, f1 = [], []
    for own, guess in zip(references, map(_words, guesses), strict=True):
        wanted = [words for words in map(_words, own) if words] or [[]]
        exact.append(guess in wanted)
        f1.append(max(_f1(words, guess) for words in wanted))
    return {"exact_match": fmean(exact), "f1": fmean(f1)}


def _words(text: str) -> list[str]:
    return spaced(_ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION))).split()


def _f1(wanted: list[str], found: list[str]) -> float:
    shared = (Counter(wanted) & Counter(found)).total()
    return 2 * shared / (len(wanted) + len(found)) if wanted or found else 1.0
