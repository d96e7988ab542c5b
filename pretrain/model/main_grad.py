"""A weight's gradient accumulates straight into the optimizer's fp32 buffer, like `main_grad` in Megatron-LM.

The embedding matrix is most of a small model, and each copy of its gradient costs a CPU as much as a layer.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor, nn

_ATTRIBUTE = "main_grad"


@dataclass
class MainGrad:
    total: Tensor  # fp32, in the weight's shape
    is_stale: bool = True  # still holds the previous step's gradient

    def attach_to(self, weight: Tensor) -> None:
        setattr(weight, _ATTRIBUTE, self)

    def claim(self) -> bool:
        """Mark the buffer as written, and return whether the caller must overwrite it instead of adding to it."""
        was_stale, self.is_stale = self.is_stale, False
        return was_stale

    def add(self, gradient: Tensor) -> None:
        is_first = self.claim()
        if gradient.is_sparse:
            total = self.total.zero_() if is_first else self.total
            total.index_add_(0, gradient._indices()[0], gradient._values().float())
        elif is_first:
            self.total.copy_(gradient)
        else:
            self.total.add_(gradient)


class MainGrads(dict[Tensor, MainGrad]):
    """This maps weights to their buffers."""

    def take(self, weight: Tensor) -> None:
        """Move a gradient into its buffer as soon as it is ready."""
        if weight.grad is not None:
            self[weight].add(weight.grad)
            weight.grad = None

    def end_step(self) -> None:
        """Zero the buffers of the weights that got no gradient, and let the next step overwrite all."""
        for main_grad in self.values():
            if main_grad.is_stale:
                main_grad.total.zero_()
            main_grad.is_stale = True


def main_grad_of(weight: Tensor) -> MainGrad | None:
    """Return the weight's gradient buffer, if it has one. Only such a weight may get a sparse gradient."""
    return getattr(weight, _ATTRIBUTE, None)


@contextmanager
def sparse_gradient(embedding: nn.Embedding, is_wanted: bool) -> Iterator[None]:
    """Give the embedding lookups inside this block sparse gradients, if `is_wanted`."""
    embedding.sparse = is_wanted
    try:
        yield
    finally:
        embedding.sparse = False
