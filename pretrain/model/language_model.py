"""A stock language model, run on packed batches."""

from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.batch import Batch
from pretrain.model.architecture import Architecture, architecture_of
from pretrain.model.head import summed_cross_entropy
from pretrain.model.packing import Packed

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class LanguageModel(nn.Module):
    def __init__(self, stock: "PreTrainedModel") -> None:
        super().__init__()
        # The stock model's parts keep their names, so a checkpoint's weights load into the stock class.
        for name, part in stock.named_children():
            self.add_module(name, part)
        self.stock: PreTrainedModel
        object.__setattr__(self, "stock", stock)
        self.architecture = architecture_of(stock.config)

    def train(self, mode: bool = True) -> "LanguageModel":
        self.stock.train(mode)
        self.training = mode
        return self

    def forward(self, batch: Batch, guess: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """The loss summed over the predicted tokens; with `guess`, the likeliest token at each of them too."""
        # A rank with nothing to predict must still pass through every module, since ZeRO works in lockstep.
        is_empty = len(batch.predicted) == 0
        packed = Packed(_STAND_IN if is_empty else batch, self.stock.device)
        if not guess:
            return summed_loss(self.stock, self.architecture, packed) * (not is_empty)
        scores = logits(self.stock, self.architecture, packed)[: len(batch.predicted)].float()
        return F.cross_entropy(scores, packed.targets[: len(scores)], reduction="sum"), scores.argmax(-1)

    def borrowed_parameters(self) -> list[nn.Parameter]:
        """Those used without calling the module that owns them, which ZeRO 3 must be told of."""
        return list(self.stock.get_output_embeddings().parameters()) if self.architecture else []

    def flops(self, batch: Batch) -> float:
        """Of a forward and backward pass, by the usual count: six for each weight that a token meets."""
        config, embedding = self.stock.config, self.stock.get_input_embeddings()
        attention = 2 * config.num_hidden_layers * config.hidden_size * float(np.square(batch.lengths).sum())
        head = embedding.num_embeddings * embedding.embedding_dim * len(batch.predicted)
        return 6 * (self._layer_weights * len(batch.ids) + attention + head)

    def count_weights(self) -> int:
        """Call before ZeRO 3 takes the weights apart."""
        tables = {id(module.weight) for module in self.modules() if isinstance(module, nn.Embedding)}
        self._layer_weights = sum(x.numel() for x in self.parameters() if x.dim() > 1 and id(x) not in tables)
        return sum(x.numel() for x in self.parameters())


_STAND_IN = Batch(np.zeros(2, np.int64), np.array([2]), np.array([0]), np.array([0]))


def summed_loss(stock: "PreTrainedModel", architecture: Architecture | None, packed: Packed) -> Tensor:
    if architecture is None:
        return F.cross_entropy(_padded_logits(stock, packed).float(), packed.targets, reduction="sum")
    embedding, projection = stock.get_input_embeddings(), stock.get_output_embeddings()
    # A tied embedding's few rows are then added to the projection's gradient, with no second dense one made.
    embedding.sparse = packed.device.type == "cpu" and embedding.weight is projection.weight
    try:
        hidden = architecture.transform(stock, architecture.encode(stock, packed))
    finally:
        embedding.sparse = False
    return summed_cross_entropy(hidden, projection.weight, projection.bias, packed.targets)


def logits(stock: "PreTrainedModel", architecture: Architecture | None, packed: Packed) -> Tensor:
    """Of the predicted tokens."""
    if architecture is None:
        return _padded_logits(stock, packed)
    projection = stock.get_output_embeddings()
    hidden = architecture.transform(stock, architecture.encode(stock, packed))
    return F.linear(hidden, projection.weight, projection.bias)


def _padded_logits(stock: "PreTrainedModel", packed: Packed) -> Tensor:
    is_real = np.arange(packed.lengths.max()) < packed.lengths[:, None]
    ids = np.full(is_real.shape, getattr(stock.config, "pad_token_id", None) or 0, np.int64)
    ids[is_real] = packed.batch.ids
    output = stock(input_ids=packed.send(ids), attention_mask=packed.send(is_real).to(torch.int64))
    return output.logits.flatten(0, 1).index_select(0, packed.send(np.flatnonzero(is_real)[packed.batch.predicted]))
