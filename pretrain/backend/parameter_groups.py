"""A model's weights fall into the optimizer's groups by their decay, their optimizer, their rate and their bucket."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

Shapes = Mapping[str, tuple[int, ...]]


def grouped(
    shapes: Shapes, by_muon: Collection[str], bucket: float, lr_group: Callable[[str], str | None] = lambda name: None
) -> Iterator[tuple[list[str], dict[str, Any]]]:
    """Yield each group's names and settings. Biases and norms, known by their one dimension, don't decay."""
    kinds: list[tuple[list[str], dict[str, Any]]] = [
        ([name for name, shape in shapes.items() if len(shape) > 1 and name not in by_muon], {}),
        ([name for name, shape in shapes.items() if len(shape) <= 1], {"weight_decay": 0.0}),
        ([name for name in shapes if name in by_muon], {"muon": True}),
    ]
    for names, settings in kinds:
        for group in dict.fromkeys(map(lr_group, names)):
            for members in _buckets([name for name in names if lr_group(name) == group], shapes, bucket):
                yield members, settings | ({"lr_group": group} if group else {})


def _buckets(names: list[str], shapes: Shapes, most: float) -> list[list[str]]:
    """Cut the list into runs of at most that many elements. A larger weight stands alone."""
    buckets: list[list[str]] = []
    room = 0.0
    for name in names:
        if math.prod(shapes[name]) > room or not buckets:
            buckets.append([])
            room = most
        buckets[-1].append(name)
        room -= math.prod(shapes[name])
    return buckets
