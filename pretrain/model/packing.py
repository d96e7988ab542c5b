"""A packed batch lies on its device, with what attention needs to know of its sequences."""

import copy
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pretrain.batch import NOT_SCORED, Batch, positions_of, starts_of
from pretrain.distributed import transfers
from pretrain.model import compilation

if TYPE_CHECKING:
    from pretrain.model.kernels import Kernels

T = TypeVar("T")
_SMALLEST_STEP = 16
_LONGEST_PADDING = 32
_ALIGNMENT = 64


@dataclass(frozen=True)
class AttentionPattern:
    scale: float
    dropout: float = 0.0
    window: int | None = None  # tokens seen to each side
    causal: bool = False

    def allows(self, query_positions: Tensor, key_positions: Tensor) -> Tensor | None:
        """Return a (queries, keys) mask, or None for full attention."""
        if self.window is None and not self.causal:
            return None
        distance = key_positions - query_positions[:, None]
        if self.window is None:
            return distance <= 0
        return (distance >= -self.window) & (distance <= (0 if self.causal else self.window))


@dataclass(frozen=True)
class VocabularySample:
    """A step's sampled softmax scores this part of the vocabulary."""

    ids: np.ndarray  # ascending
    corrections: np.ndarray  # to their logits


@dataclass(frozen=True)
class ForwardOptions:
    """These options say how the layers are run in one step."""

    window: int | None = None  # narrows two layers in three, while that is less than the stock model sees
    sample: VocabularySample | None = None
    duplicate_token_weight: float = 0.0
    recompute: bool = False
    is_partitioned: bool = False  # ZeRO 3 holds a weight whole only while its module runs
    compiler: compilation.Compiler | None = None
    kernels: "Kernels | None" = None  # else the device's own
    fixed_shape: tuple[int, int] | None = None  # a training batch is padded to this many tokens and predictions


class PackedBatch:
    """Shapes are worked out on the host, so nothing here waits for a GPU."""

    def __init__(self, batch: Batch, device: torch.device, options: ForwardOptions | None = None) -> None:
        self.batch, self.device, self.options = batch, device, options or ForwardOptions()
        self.lengths = batch.lengths
        self.starts = starts_of(batch.lengths)
        self.host_positions = positions_of(batch.lengths)
        self.ids, self.predicted, self.targets = map(self.to_device, (batch.ids, batch.predicted, batch.targets))
        self._plans: dict[Hashable, Any] = {}

    def to_device(self, array: np.ndarray) -> Tensor:
        return transfers.to_device(torch.from_numpy(array), self.device)

    @cached_property
    def positions(self) -> Tensor:
        return self.to_device(self.host_positions)

    def under(self, options: ForwardOptions) -> "PackedBatch":
        """Return the same tensors, to be run with other options."""
        packed = copy.copy(self)
        packed.options, packed._plans = options, {}
        return packed

    def plan(self, key: Hashable, make: Callable[[], T]) -> T:
        """Make something that all layers need, once for the batch."""
        if key not in self._plans:
            self._plans[key] = make()
        plan: T = self._plans[key]
        return plan

    def mean_pool(self, hidden: Tensor) -> Tensor:
        """Average each sequence's hidden states, in fp32."""
        return torch.segment_reduce(hidden.float(), "mean", lengths=self.to_device(self.lengths), unsafe=True)

    def run_layer(self, layer: Callable[..., Tensor], hidden: Tensor, *arguments: Any) -> Tensor:
        """Run a layer, with activation checkpointing (Chen et al., 2016) if the options ask for it."""
        if self.options.recompute and torch.is_grad_enabled():
            # The other kind of checkpoint takes an emptied weight for a changed shape.
            output: Tensor = checkpoint(layer, hidden, self, *arguments, use_reentrant=self.options.is_partitioned)
            return output
        return layer(hidden, self, *arguments)

    @property
    def is_compiled(self) -> bool:
        return self.options.compiler is not None and torch.is_grad_enabled()

    def maybe_compile(self, part: Callable[..., T]) -> Callable[..., T]:
        """Compile a function that takes tensors and modules, and nothing that is worked out on the host."""
        compiler = self.options.compiler
        return compiler.wrap(part, bool(self.options.fixed_shape)) if compiler and self.is_compiled else part


def padded(packed: PackedBatch, config: Any) -> tuple[dict[str, Tensor], np.ndarray]:
    """Return a stock model's padded inputs, and the index of each real token in its flattened output."""
    is_real = np.arange(packed.lengths.max()) < packed.lengths[:, None]

    def spread(values: np.ndarray | int, filler: int) -> Tensor:
        rows = np.full(is_real.shape, filler, np.int64)
        rows[is_real] = values
        return packed.to_device(rows)

    batch, pad_id = packed.batch, getattr(config, "pad_token_id", None) or 0
    inputs = {"input_ids": spread(batch.ids, pad_id), "attention_mask": spread(1, 0)}
    return inputs | ({} if batch.types is None else {"token_type_ids": spread(batch.types, 0)}), np.flatnonzero(is_real)


def padded_logits(hf_model: Any, packed: PackedBatch) -> Tensor:
    """Run a stock model on the padded batch, and return the logits of the predicted tokens."""
    inputs, indices = padded(packed, hf_model.config)
    return hf_model(**inputs).logits.flatten(0, 1).index_select(0, packed.to_device(indices[packed.batch.predicted]))


def round_up(size: int, sizes_per_doubling: int) -> int:
    """Bucket a size, since a CPU generates a bf16 kernel for each new shape, and allocators reuse few sizes best."""
    step = max(_SMALLEST_STEP, 2 ** (size.bit_length() - 1) // sizes_per_doubling)
    return -(-size // step) * step


def aligned(size: int) -> int:
    """Round a size up to the multiple at which a GPU's tensor cores run at full speed."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def rounded(batch: Batch) -> Batch:
    """Append padding sequences that round up the counts of tokens and of predictions. They have no targets."""
    predicted = round_up(batch.num_targets, 8)
    # One token holds all added predictions. More would push a full batch of 2,048 tokens into the next size, 2,304.
    return extended(batch, round_up(batch.num_tokens + (predicted > batch.num_targets), 8), predicted)


def fixed_shape_for(most_tokens: int, their_targets: int) -> tuple[int, int]:
    """Return counts of tokens and predictions that hold any batch of a run. Masking varies the second a little."""
    tokens = aligned(most_tokens + 1)
    return tokens, min(tokens, aligned(their_targets + 3 * math.isqrt(their_targets)))


def shaped_for(batch: Batch, kernels: "Kernels", fixed_shape: tuple[int, int] | None) -> Batch:
    """Pad a batch to the fixed shape, or else as little as suits the kernels."""
    tokens, predicted = fixed_shape or (0, 0)
    if batch.num_tokens < tokens:
        if batch.is_causal:  # nearly every token is predicted, also in the first phase of a masked run
            return extended(batch, tokens, tokens)
        # Very short sequences can have more predictions than the shape allows for, and get one of a few larger ones.
        return extended(batch, tokens, predicted if batch.num_targets <= predicted else round_up(batch.num_targets, 8))
    return kernels.padded(batch)


def extended(batch: Batch, tokens: int, predicted: int) -> Batch:
    """Pad to these counts. The added predictions lie on the added tokens, and have no targets."""
    if not batch.num_targets:
        return batch
    extra, longest = tokens - batch.num_tokens, min(_LONGEST_PADDING, int(batch.lengths.max()))
    padding, places = np.zeros(extra, np.int64), batch.num_tokens + np.arange(predicted - batch.num_targets)
    return Batch(
        np.concatenate([batch.ids, padding]),
        np.concatenate([batch.lengths, np.diff(np.arange(0, extra, longest), append=extra)]),
        np.concatenate([batch.predicted, places.clip(max=tokens - 1)]),
        batch.targets,
        None if batch.types is None else np.concatenate([batch.types, padding]),
        batch.is_causal,
        None if batch.duplicates is None else np.pad(batch.duplicates, (0, extra), constant_values=NOT_SCORED),
    )
