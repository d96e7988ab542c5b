"""The engine trains a stock model through this wrapper, which calls it on packed batches."""

import math
import weakref
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from pretrain.batch import Batch
from pretrain.model import kernels
from pretrain.model.architectures import architecture_of
from pretrain.model.packing import ForwardOptions, PackedBatch, shaped_for

_STAND_IN = Batch(np.zeros(2, np.int64), np.array([2]), np.array([0]), np.array([0]))


class PackedModel(nn.Module):
    """A subclass's `forward(batch)` gives the loss, summed over what is predicted."""

    copies_ahead: ClassVar[bool] = False  # for a subclass whose `forward` gives its batch to `pack_padded`

    def __init__(self, hf_model: Any) -> None:
        super().__init__()
        # The stock model's parts keep their names, so a checkpoint's weights load into the stock class.
        for name, part in hf_model.named_children():
            self.add_module(name, part)
        self.hf_model: Any
        object.__setattr__(self, "hf_model", hf_model)
        self.architecture = architecture_of(hf_model.config)
        self.options = ForwardOptions()
        self._copied: dict[int, PackedBatch] = {}  # by the id of a batch, for as long as that lives
        # Noted now, since ZeRO 3 and tensor parallelism leave each rank a part of a weight.
        self.shapes = {name: tuple(x.shape) for name, x in self.named_parameters()}
        tables = {f"{name}.weight" for name, module in self.named_modules() if isinstance(module, nn.Embedding)}
        output = _output_weight(hf_model)
        heads = {name for name, weight in self.named_parameters() if weight is output}
        self.matrices = [name for name, shape in self.shapes.items() if len(shape) == 2 and name not in tables | heads]
        self._layer_weights = sum(math.prod(self.shapes[name]) for name in self.matrices)

    @property
    def weight_count(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def kernels(self) -> kernels.Kernels:
        return self.options.kernels or kernels.for_device(self.hf_model.device)

    def train(self, mode: bool = True) -> "PackedModel":
        self.hf_model.train(mode)
        self.training = mode
        return self

    def pack(self, batch: Batch) -> PackedBatch:
        """A rank with nothing to predict must still pass through every module, since ZeRO works in lockstep."""
        return PackedBatch(batch if len(batch.predicted) else _STAND_IN, self.hf_model.device, self.options)

    def lr_group(self, name: str) -> str | None:
        """Name the group of `Task.lr_groups` that a weight is in, or return None if it follows --lr."""
        return None

    def pack_padded(self, batch: Batch) -> PackedBatch:
        """Pack the batch with the padding that suits the device, unless `copy_ahead` has done so."""
        if id(batch) in self._copied:
            return self._copied[id(batch)].under(self.options)
        return self._pack_padded(batch, self.options.fixed_shape if self.training else None)

    def copy_ahead(self, batch: Any) -> Any:
        """Queue a batch's copies to the device, from another thread while the step before it runs, and return it.

        They go into the stream that the step uses, so they are in order without any event.
        """
        if self.copies_ahead and batch.num_targets:
            packed = self._copied[id(batch)] = self._pack_padded(replace(batch), self.options.fixed_shape)
            _ = packed.positions
            weakref.finalize(batch, self._copied.pop, id(batch))
        return batch

    def _pack_padded(self, batch: Batch, fixed_shape: tuple[int, int] | None) -> PackedBatch:
        return self.pack(shaped_for(batch, self.kernels, fixed_shape) if self.architecture else batch)

    def external_parameters(self) -> list[nn.Parameter]:
        """List the parameters that are used outside their own module, which ZeRO 3 must be told of."""
        return []

    def flops(self, batch: Batch) -> float:
        """Count the FLOPs of a forward and backward pass as PaLM does: six for each weight that a token meets."""
        config = self.hf_model.config
        attention = 2 * config.num_hidden_layers * config.hidden_size * float(np.square(batch.lengths).sum())
        return 6 * (self._layer_weights * len(batch.ids) + attention)


def _output_weight(hf_model: Any) -> Tensor | None:
    """Find the matrix that has a row for each token or label. Like an embedding, it is no hidden layer."""
    body = set(hf_model.base_model.modules())
    heads = [module for module in hf_model.modules() if isinstance(module, nn.Linear) and module not in body]
    last = hf_model.get_output_embeddings() or (heads[-1] if heads else None)
    return None if last is None else last.weight
