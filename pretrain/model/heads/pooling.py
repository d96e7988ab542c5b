"""Pooling turns the hidden states of each packed sequence into one vector."""

from collections.abc import Callable

import torch
from torch import Tensor

from pretrain.model.packing import PackedBatch

POOLINGS: dict[str, Callable[[PackedBatch, Tensor], Tensor]] = {
    "mean": PackedBatch.mean_pool,
    "mean_sqrt_len": lambda packed, states: packed.mean_pool(states) * packed.to_device(packed.lengths)[:, None].sqrt(),
    "max": lambda packed, states: torch.segment_reduce(states, "max", lengths=packed.to_device(packed.lengths)),
    "first": lambda packed, states: states[packed.to_device(packed.starts)],
    "last": lambda packed, states: states[packed.to_device(packed.starts + packed.lengths - 1)],
}
