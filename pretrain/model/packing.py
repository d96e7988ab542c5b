"""A batch on its device, with what attention needs to know of its sequences."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from pretrain.batch import Batch, positions_of, starts_of

T = TypeVar("T")


class Packed:
    """Shapes are worked out on the host, so nothing here waits for a GPU."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        self.batch, self.device = batch, device
        self.lengths = batch.lengths
        self.starts = starts_of(batch.lengths)
        self.host_positions = positions_of(batch.lengths)
        self.ids, self.predicted, self.targets = map(self.send, (batch.ids, batch.predicted, batch.targets))
        self._plans: dict[Hashable, Any] = {}

    def send(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return (tensor.pin_memory() if self.device.type == "cuda" else tensor).to(self.device, non_blocking=True)

    @cached_property
    def positions(self) -> Tensor:
        return self.send(self.host_positions)

    def plan(self, key: Hashable, make: Callable[[], T]) -> T:
        """Something that all layers need, made once."""
        if key not in self._plans:
            self._plans[key] = make()
        plan: T = self._plans[key]
        return plan
