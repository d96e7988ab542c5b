"""A stock language model is run on packed batches, with its head on the predicted tokens alone."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.batch import NOT_SCORED, Batch
from pretrain.model.architectures import Architecture
from pretrain.model.architectures.modernbert import ModernBert
from pretrain.model.kernels import kernels_of
from pretrain.model.losses.sampled_softmax import sampled_cross_entropy
from pretrain.model.main_grad import main_grad_of, sparse_gradient
from pretrain.model.packed_model import PackedModel
from pretrain.model.packing import PackedBatch, padded_logits

_DUPLICATE_SCALE, _DUPLICATE_PRIOR = 3.0, -1.0  # about three tokens in ten have a duplicate


class LanguageModel(PackedModel):
    copies_ahead = True

    def forward(self, batch: Batch, predict: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """Return the loss summed over the predicted tokens; with `predict`, the likeliest token at each of them too."""
        packed = self.pack_padded(batch)
        if not predict:
            return summed_loss(self.hf_model, self.architecture, packed) * bool(len(batch.predicted))
        scores = logits(self.hf_model, self.architecture, packed)[: len(batch.predicted)].float()
        return F.cross_entropy(scores, packed.targets[: len(scores)], reduction="sum"), scores.argmax(-1)

    def external_parameters(self) -> list[nn.Parameter]:
        return list(self.hf_model.get_output_embeddings().parameters()) if self.architecture else []

    def flops(self, batch: Batch) -> float:
        embedding = self.hf_model.get_input_embeddings()
        scored = len(self.options.sample.ids) if self.options.sample else embedding.num_embeddings
        return super().flops(batch) + 6 * scored * embedding.embedding_dim * len(batch.predicted)


def summed_loss(hf_model: Any, architecture: Architecture | None, packed: PackedBatch) -> Tensor:
    if architecture is None:
        return F.cross_entropy(padded_logits(hf_model, packed).float(), packed.targets, reduction="sum")
    embedding, projection = hf_model.get_input_embeddings(), hf_model.get_output_embeddings()
    is_tied = embedding.weight is projection.weight
    auxiliary = None
    # A tied embedding's few rows are added to the projection's gradient, with no second dense one made.
    with sparse_gradient(embedding, is_tied and kernels_of(packed).sparse_gradients):
        if packed.batch.duplicates is None:
            hidden = architecture.encode(hf_model, packed)
        else:
            assert isinstance(architecture, ModernBert)
            before, hidden = architecture.last_two_states(hf_model, packed)
            labels = packed.to_device(packed.batch.duplicates)
            auxiliary = packed.options.duplicate_token_weight * duplicate_token_loss(before, labels)
        hidden = packed.maybe_compile(architecture.transform)(hf_model, hidden)
    loss = _vocabulary_loss(hidden, projection, is_tied, packed)
    # It adds its gradient and not its value, so that the logged loss stays that of the predicted tokens.
    return loss if auxiliary is None else loss + (auxiliary - auxiliary.detach())


def duplicate_token_loss(hidden: Tensor, labels: Tensor) -> Tensor:
    """Sum the binary cross-entropy of each token's first normalised feature, so that no weights are added."""
    scores = _DUPLICATE_SCALE * F.layer_norm(hidden, hidden.shape[-1:])[:, 0].float() + _DUPLICATE_PRIOR
    return F.binary_cross_entropy_with_logits(
        scores, (labels == 1).float(), weight=(labels != NOT_SCORED).float(), reduction="sum"
    )


def _vocabulary_loss(hidden: Tensor, projection: nn.Linear, is_tied: bool, packed: PackedBatch) -> Tensor:
    if sample := packed.options.sample:
        return sampled_cross_entropy(hidden, projection.weight, projection.bias, packed, sample)
    # DeepSpeed waits for a gradient of each weight, which a tied one still gets from the embedding.
    main_grad = main_grad_of(projection.weight) if is_tied else None
    return kernels_of(packed).cross_entropy(hidden, projection.weight, projection.bias, packed, main_grad)


def logits(hf_model: Any, architecture: Architecture | None, packed: PackedBatch) -> Tensor:
    """Return the logits of the predicted tokens."""
    if architecture is None:
        return padded_logits(hf_model, packed)
    projection = hf_model.get_output_embeddings()
    hidden = architecture.transform(hf_model, architecture.encode(hf_model, packed))
    return F.linear(hidden, projection.weight, projection.bias)
