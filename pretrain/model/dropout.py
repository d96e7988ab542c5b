"""Dropout. torch draws its CPU masks slowly, on one thread; slices of a fast generator's raw output are cheaper."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEVELS = 2**16


class MaskSource:
    """Masks of ones and zeros on the CPU. Seeded from torch's generator, so torch.manual_seed governs them."""

    def __init__(self, rate: float) -> None:
        dropped = min(round(rate * _LEVELS), _LEVELS - 1)
        self.scale = _LEVELS / (_LEVELS - dropped)
        self._threshold = dropped - _LEVELS // 2
        self._generator = np.random.SFC64(int(torch.randint(2**62, ())))

    def draw(self, shape: tuple[int, ...]) -> np.ndarray:
        """True where a value is kept."""
        count = math.prod(shape)
        return (self._generator.random_raw(-(-count // 4)).view(np.int16)[:count] >= self._threshold).reshape(shape)


def as_mask(is_kept: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(is_kept.view(np.uint8)).view(like.shape).to(like.dtype)


def rate_of(module: nn.Module) -> float:
    """The rate in force in a stock dropout module; ModernBERT has an Identity where it is 0."""
    return float(getattr(module, "p", 0.0)) if module.training else 0.0


def dropout(hidden: Tensor, module: nn.Module) -> Tensor:
    rate = rate_of(module)
    if not rate:
        return hidden
    if hidden.device.type != "cpu" or torch.compiler.is_compiling():
        return F.dropout(hidden, rate)
    masks = MaskSource(rate)
    return hidden * as_mask(masks.draw(hidden.shape), hidden).mul_(masks.scale)
