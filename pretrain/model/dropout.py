"""Dropout on a CPU takes its masks from NumPy's SFC64, because torch draws them slowly, on one thread."""

import math

import numpy as np
import torch
from torch import Tensor, nn

_LEVELS = 2**16


class MaskSource:
    """A source of CPU dropout masks is seeded from torch's generator, so torch.manual_seed governs it."""

    def __init__(self, rate: float) -> None:
        dropped = min(round(rate * _LEVELS), _LEVELS - 1)
        self.scale = _LEVELS / (_LEVELS - dropped)
        self._threshold = dropped - _LEVELS // 2
        self._generator = np.random.SFC64(int(torch.randint(2**62, ())))

    def draw(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return a mask that is True where a value is kept."""
        count = math.prod(shape)
        return (self._generator.random_raw(-(-count // 4)).view(np.int16)[:count] >= self._threshold).reshape(shape)


def as_mask(is_kept: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(is_kept.view(np.uint8)).view(like.shape).to(like.dtype)


def rate_of(module: nn.Module) -> float:
    """Return a module's dropout probability, which is 0 in evaluation and for ModernBERT's Identity."""
    return float(getattr(module, "p", 0.0)) if module.training else 0.0


def dropout(hidden: Tensor, module: nn.Module) -> Tensor:
    rate = rate_of(module)
    if not rate:
        return hidden
    masks = MaskSource(rate)
    return hidden * as_mask(masks.draw(hidden.shape), hidden).mul_(masks.scale)
