"""A stock language model, run on packed batches."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.batch import Batch
from pretrain.model import blocked_head, head
from pretrain.model.architecture import Architecture
from pretrain.model.gradient_home import home_of, sparse_gradient
from pretrain.model.packed_model import PackedModel
from pretrain.model.packing import Packed, padded
from pretrain.model.rounding import rounded
from pretrain.model.sampled_loss import sampled_cross_entropy

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class LanguageModel(PackedModel):
    def forward(self, batch: Batch, guess: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """The loss summed over the predicted tokens; with `guess`, the likeliest token at each of them too."""
        packed = self.pack(rounded(batch) if self.architecture else batch)
        if not guess:
            return summed_loss(self.stock, self.architecture, packed) * bool(len(batch.predicted))
        scores = logits(self.stock, self.architecture, packed)[: len(batch.predicted)].float()
        return F.cross_entropy(scores, packed.targets[: len(scores)], reduction="sum"), scores.argmax(-1)

    def borrowed_parameters(self) -> list[nn.Parameter]:
        return list(self.stock.get_output_embeddings().parameters()) if self.architecture else []

    def flops(self, batch: Batch) -> float:
        embedding = self.stock.get_input_embeddings()
        scored = len(self.manner.sample.ids) if self.manner.sample else embedding.num_embeddings
        return super().flops(batch) + 6 * scored * embedding.embedding_dim * len(batch.predicted)


def summed_loss(stock: "PreTrainedModel", architecture: Architecture | None, packed: Packed) -> Tensor:
    if architecture is None:
        return F.cross_entropy(_padded_logits(stock, packed).float(), packed.targets, reduction="sum")
    embedding, projection = stock.get_input_embeddings(), stock.get_output_embeddings()
    is_on_cpu, is_tied = packed.device.type == "cpu", embedding.weight is projection.weight
    # A tied embedding's few rows are added to the projection's gradient, with no second dense one made.
    with sparse_gradient(embedding, is_on_cpu and is_tied):
        hidden = architecture.transform(stock, architecture.encode(stock, packed))
    if sample := packed.manner.sample:
        return sampled_cross_entropy(hidden, projection.weight, projection.bias, packed, sample)
    if is_on_cpu and hidden.dtype == torch.float32:
        # DeepSpeed waits for a gradient of each weight, which a tied one still gets from the embedding.
        home = home_of(projection.weight) if is_tied else None
        return blocked_head.summed_cross_entropy(hidden, projection.weight, projection.bias, packed.targets, home)
    return head.summed_cross_entropy(hidden, projection.weight, projection.bias, packed.targets)


def logits(stock: "PreTrainedModel", architecture: Architecture | None, packed: Packed) -> Tensor:
    """Of the predicted tokens."""
    if architecture is None:
        return _padded_logits(stock, packed)
    projection = stock.get_output_embeddings()
    hidden = architecture.transform(stock, architecture.encode(stock, packed))
    return F.linear(hidden, projection.weight, projection.bias)


def _padded_logits(stock: "PreTrainedModel", packed: Packed) -> Tensor:
    inputs, places = padded(packed, stock.config)
    return stock(**inputs).logits.flatten(0, 1).index_select(0, packed.send(places[packed.batch.predicted]))
