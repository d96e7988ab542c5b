"""What the data side hands to the model side."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Batch:
    """Sequences laid end to end, with no padding. All arrays are int64."""

    ids: np.ndarray
    lengths: np.ndarray
    predicted: np.ndarray  # ascending places in `ids` whose output is scored
    targets: np.ndarray  # the right answer at each of them
    types: np.ndarray | None = None  # 1 at the tokens of a pair's second text


def starts_of(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths) - lengths


def positions_of(lengths: np.ndarray) -> np.ndarray:
    """Each token's place within its own sequence."""
    return np.arange(lengths.sum()) - np.repeat(starts_of(lengths), lengths)


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """range(start, start + length) for each pair, end to end."""
    return np.repeat(starts, lengths) + positions_of(lengths)
