"""This module scores predictions: by accuracy, precision, recall and F1 of rows or entities, and by correlation."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from scipy import stats
from sklearn.metrics import matthews_corrcoef

from pretrain.data.labelled.tags import TagScheme
from pretrain.text import table

MEASURES = ("precision", "recall", "f1")

Found = set[tuple[Any, ...]]  # each a label, then where it is


def classification_scores(
    truth: Sequence[str], guesses: Sequence[str], all_labels: Sequence[str] = ()
) -> dict[str, Any]:
    """The overall figures are macro averages, over the labels that either side has. Of two, the last is positive."""
    by_label = _by_label(*({(label, row) for row, label in enumerate(labels)} for labels in (truth, guesses)))
    matthews = float(matthews_corrcoef(truth, guesses)) if len(by_label) > 1 else 0.0
    overall = {"accuracy": _accuracy(truth, guesses), **_macro_means(by_label), "matthews": matthews}
    if len(all_labels) == 2:
        overall["binary_f1"] = by_label.get(all_labels[-1], {"f1": 0.0})["f1"]
    return overall | {"labels": by_label}


def multilabel_scores(truth: Sequence[Collection[str]], guesses: Sequence[Collection[str]]) -> dict[str, Any]:
    """Accuracy counts the rows whose labels are all right. `micro_f1` pools the labels; the rest are macro averages."""
    true, guessed = ({(label, row) for row, labels in enumerate(side) for label in labels} for side in (truth, guesses))
    by_label, pooled = _by_label(true, guessed), _measures(len(true & guessed), len(true), len(guessed))
    accuracy = _accuracy(list(map(set, truth)), list(map(set, guesses)))
    return {"accuracy": accuracy, **_macro_means(by_label), "micro_f1": pooled["f1"], "labels": by_label}


def regression_scores(truth: np.ndarray, guesses: np.ndarray) -> dict[str, float]:
    """A correlation with values that are all the same counts as 0."""
    varies = all(0 < np.ptp(x) < np.inf for x in (truth, guesses))
    return {
        "spearman": float(stats.spearmanr(truth, guesses).statistic) if varies else 0.0,
        "pearson": float(stats.pearsonr(truth, guesses).statistic) if varies else 0.0,
        "mse": float(np.square(truth - guesses).mean()),
    }


def tagging_scores(
    truth: Sequence[Sequence[str]], guesses: Sequence[Sequence[str]], all_tags: Collection[str] = ()
) -> dict[str, Any]:
    """Accuracy counts words. The rest counts entities, each right only if its type and both its ends are."""
    true_tags, guessed_tags = ([tag for tags in side for tag in tags] for side in (truth, guesses))
    scheme = TagScheme({*all_tags, *true_tags, *guessed_tags})
    true, guessed = _entities(truth, scheme), _entities(guesses, scheme)
    overall = _measures(len(true & guessed), len(true), len(guessed))
    return {"accuracy": _accuracy(true_tags, guessed_tags), **overall, "labels": _by_label(true, guessed)}


def rounded(probabilities: Any) -> list[Any]:
    """Turn a tensor into lists of numbers that are short enough for a line of predictions."""
    return probabilities.double().numpy().round(6).tolist()


def _entities(sentences: Sequence[Sequence[str]], scheme: TagScheme) -> Found:
    return {(*entity, number) for number, tags in enumerate(sentences) for entity in scheme.entities(tags)}


def _by_label(true: Found, guessed: Found) -> dict[str, dict[str, float]]:
    right, support, tries = (Counter(found[0] for found in side) for side in (true & guessed, true, guessed))
    return {
        label: _measures(right[label], support[label], tries[label]) | {"support": support[label]}
        for label in sorted(support | tries)
    }


def _measures(right: int, support: int, tries: int) -> dict[str, float]:
    return {
        "precision": right / (tries or 1),
        "recall": right / (support or 1),
        "f1": 2 * right / (support + tries or 1),
    }


def _macro_means(by_label: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    return {name: fmean([scores[name] for scores in by_label.values()] or [0]) for name in MEASURES}


def _accuracy(truth: Sequence[Any], guesses: Sequence[Any]) -> float:
    return fmean(true == guess for true, guess in zip(truth, guesses, strict=True))


def score_table(scores: Mapping[str, Any], overall: Sequence[str]) -> str:
    """Lay out each label's scores or, where a task has no labels, the overall ones beside any baselines'."""
    if baselines := scores.get("baselines"):
        rows = [[name, *(f"{x[key]:.4f}" for key in overall)] for name, x in {"model": scores, **baselines}.items()]
        return table([["", *overall], *rows])
    if not (by_label := scores.get("labels")):
        return table([[name, f"{scores[name]:.4f}"] for name in overall])
    rows = [[label, *(f"{x[name]:.4f}" for name in MEASURES), f"{x['support']:,}"] for label, x in by_label.items()]
    return table([["label", *MEASURES, "support"], *rows])
