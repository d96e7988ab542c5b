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

    def like(self, tensor: Tensor) -> Tensor:
        count = math.prod(tensor.shape)
        draws = self._generator.random_raw(-(-count // 4)).view(np.int16)[:count]
        return torch.from_numpy((draws >= self._threshold).view(np.uint8)).view(tensor.shape).to(tensor.dtype)

    def applied(self, tensor: Tensor) -> Tensor:
        return self.like(tensor).mul_(tensor)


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
    return hidden * masks.like(hidden).mul_(masks.scale)
