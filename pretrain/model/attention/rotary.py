"""Rotary position embeddings (RoPE; Su et al., 2021) turn each pair of a head's features by its token's position."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pretrain.config.flags import ModelFlags
from pretrain.errors import UsageError
from pretrain.model.packing import PackedBatch


def require_even_heads(flags: ModelFlags) -> None:
    if flags.h_dim % (2 * flags.num_heads):
        raise UsageError(
            f"--arch {flags.arch} rotates pairs of numbers in each head, so --h_dim {flags.h_dim} must be a multiple "
            f"of twice --num_heads {flags.num_heads}; try {flags.h_dim + flags.num_heads}"
        )


def rotation(stock_module: Any, hidden: Tensor, packed: PackedBatch, *layer_type: str) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines in the form that `Kernels.rotate` takes."""
    with _without_tf32():
        cos, sin = (x[0, :, None] for x in stock_module(hidden, packed.positions[None], *layer_type))
    half = sin.shape[-1] // 2
    return cos, torch.cat([-sin[..., :half], sin[..., half:]], -1)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Older transformers compute the rotary angles by a matrix product, which TF32 would round to ten bits."""
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)
