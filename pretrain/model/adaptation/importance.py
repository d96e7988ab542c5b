"""Structured pruning keeps what matters most on the corpus.

Heads and feed-forward channels are ranked by their Fisher information (Molchanov et al., 2019). The residual stream
keeps its principal components, as in SliceGPT (Ashkboos et al., 2024).
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.batch import Batch
from pretrain.model.adaptation.calibration import CPU
from pretrain.model.adaptation.modules import NORMS, WRITERS, Role, layer_of, normalised, roles_of, watching
from pretrain.model.architectures import family_of
from pretrain.model.heads.language_model import logits
from pretrain.model.loading.hf_models import size_flags
from pretrain.model.packing import PackedBatch

# The embedding's weight in the principal components, against 1 for all the layers together.
_EMBEDDING_WEIGHT = 0.2


@dataclass(frozen=True)
class LayerChannels:
    """These are the indices that a layer keeps."""

    queries: Tensor  # the keys' too
    values: Tensor
    feed_forward: Tensor


@dataclass(frozen=True)
class Selection:
    basis: Tensor  # (old width, new width), orthonormal
    readout: Tensor  # the same shape; it takes the last hidden state to the one that gives the nearest logits
    layers: list[LayerChannels]  # none if the layers stay whole

    @classmethod
    def of_full_width(cls, config: Any, layers: list[LayerChannels]) -> "Selection":
        return cls(torch.eye(config.hidden_size), torch.eye(config.hidden_size), layers)


def select(source: Any, config: Any, batches: list[Batch]) -> Selection:
    """Choose what a model of `config` keeps of the source's first layers."""
    layers = range(config.num_hidden_layers)
    moments, fisher = _measure(source, layers, batches)
    kept = [_channels(fisher, layer, source.config, config) for layer in layers]
    if config.hidden_size == source.config.hidden_size:
        return Selection.of_full_width(config, kept)
    table = source.get_output_embeddings().weight.data
    centred = table - table.mean(0)
    spread = (centred.T @ centred).double()
    _, vectors = torch.linalg.eigh(moments / moments.trace() + _EMBEDDING_WEIGHT * spread / spread.trace())
    basis = vectors.flip(1)[:, : config.hidden_size]
    basis = basis * basis.gather(0, basis.abs().argmax(0, keepdim=True)).sign()  # eigh leaves the sign to chance
    readout = spread @ basis @ torch.linalg.pinv(basis.T @ spread @ basis, hermitian=True)
    return Selection(basis.float(), readout.float(), kept)


def _measure(source: Any, layers: range, batches: list[Batch]) -> tuple[Tensor, dict[tuple[Any, Role], Any]]:
    """Return the second moments of the normalised residual stream, and each channel's Fisher information."""
    width = source.config.hidden_size
    roles = {name: role for name, role in roles_of(source).items() if layer_of(name) in (None, *layers)}
    moments = torch.zeros(width, width, dtype=torch.float64)
    fisher: dict[tuple[Any, Role], Any] = defaultdict(float)
    seen: dict[tuple[Any, Role], Tensor] = {}

    def watch(name: str, module: Any, inputs: Tensor, output: Tensor) -> Tensor | None:
        if roles[name] in NORMS:
            rows = normalised(module, inputs.detach())
            moments.add_(rows.T @ rows / max(1, len(rows)))
            return output.requires_grad_()
        if roles[name] in WRITERS:
            seen[layer_of(name), roles[name]] = inputs
        elif roles[name] in (Role.QUERY, Role.QKV):
            seen[layer_of(name), Role.QUERY] = output
        return None

    source.requires_grad_(False)
    with watching(source, list(roles), watch), torch.enable_grad():
        for batch in batches:
            packed = PackedBatch(batch, CPU)
            scores = logits(source, family_of(source.config), packed)
            loss = F.cross_entropy(scores, packed.targets, reduction="sum")
            gradients = torch.autograd.grad(loss, list(seen.values()))
            for (key, values), gradient in zip(seen.items(), gradients, strict=True):
                # A channel's mean costs nothing to lose, since a bias takes its place.
                fisher[key] += ((values - values.mean(0)).detach() * gradient).square().sum(0)
    return moments, fisher


def _channels(fisher: dict[tuple[Any, Role], Any], layer: int, old: Any, new: Any) -> LayerChannels:
    values = fisher[layer, Role.ATTENTION_OUT].view(old.num_attention_heads, -1)
    queries = fisher[layer, Role.QUERY][: old.hidden_size].view_as(values)
    heads = _highest(values.sum(1), new.num_attention_heads)

    def within_heads(scores: Tensor) -> Tensor:
        channels = _highest(scores[heads], new.hidden_size // new.num_attention_heads)
        return (heads[:, None] * scores.shape[1] + channels).flatten()

    feed_forward = _highest(fisher[layer, Role.FF_OUT], size_flags(new)["ff_dim"])
    return LayerChannels(within_heads(queries), within_heads(values), feed_forward)


def _highest(scores: Tensor, count: int) -> Tensor:
    """Return the indices of the highest scores, in their own order."""
    return scores.topk(count).indices.sort().values
