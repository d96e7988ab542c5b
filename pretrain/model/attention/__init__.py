"""Attention for packed (unpadded) batches stays within each sequence, by the backend that the kernels choose."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Attention:
    """This is one layer's attention over one batch. The host has done its part, so a compiler can trace the rest."""

    kernel: Callable[[Tensor, Tensor, Tensor], Tensor]
    predicted: Tensor | None  # the tokens that have a query, if not all do
    needs_all_queries: bool

    def select(self, tokens: Tensor) -> Tensor:
        """Keep the rows of the tokens that have a query."""
        return tokens if self.predicted is None else tokens.index_select(0, self.predicted)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Map a query, key and value of (tokens, heads, head size) to an output of (tokens, hidden size)."""
        if self.predicted is None or not self.needs_all_queries:
            return self.kernel(query, key, value).flatten(1)
        query = query.new_zeros(key.shape).index_copy(0, self.predicted, query)
        return self.select(self.kernel(query, key, value).flatten(1))
