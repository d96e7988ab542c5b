"""A smaller model is cut from a larger one, and then mended by layer-wise reconstruction (He et al., 2017).

Each module in turn is fitted by least squares, so that from what the smaller model gives it, it makes the kept part of
what the source's module made. That takes one forward pass of each model.
"""

import copy
import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pretrain.batch import Batch
from pretrain.model.adaptation.calibration import CPU, Calibration, joined
from pretrain.model.adaptation.importance import Selection, select
from pretrain.model.adaptation.modules import NORMS, WRITERS, Role, layer_of, matrix_of, normalised, roles_of, watching
from pretrain.model.adaptation.sizes import keeps_whole_layers
from pretrain.model.architectures import family_of
from pretrain.model.loading.hf_models import empty_model, filled_model, size_flags
from pretrain.model.packing import PackedBatch

_RANKING_TOKENS, _FITTING_TOKENS = 4096, 16384
_RIDGE = 0.1  # of the inputs' mean variance; it pulls towards the weights as they were cut
# The head's activation can't be rotated, so its inputs are made small enough for it to be nearly linear.
_HEAD_SCALE = 0.3


@torch.no_grad()
def pruned(source: Any, config: Any, calibration: Calibration) -> Any:
    """Cut a model of `config` from the source's first layers, as Weight Selection does (Xu et al., 2023)."""
    if _groups(config) < _groups(source.config):
        source = _ungrouped(source)
    model, weights = empty_model(config).eval(), source.eval().state_dict()
    for name, weight in model.named_parameters():
        weight.copy_(weights[name] if weights[name].shape == weight.shape else torch.zeros(()))
    if keeps_whole_layers(size_flags(source.config), size_flags(config)):
        selection = Selection.of_full_width(config, [])
    else:
        selection = select(source, config, calibration.batches(_RANKING_TOKENS))
    _Reconstruction(source, model, selection).run(calibration.batches(_FITTING_TOKENS))
    calibration.fit_output_bias(model, list(range(config.vocab_size)))
    return model


def _groups(config: Any) -> int:
    """Count the query heads that share a key and a value."""
    return int(config.num_attention_heads // getattr(config, "num_key_value_heads", config.num_attention_heads))


def _ungrouped(source: Any) -> Any:
    """Give each head a copy of its key and value, so that heads can be cut one by one."""
    config, weights = copy.deepcopy(source.config), source.state_dict()
    config.num_key_value_heads = config.num_attention_heads
    for name in (name for name in weights if name.split(".")[-2] in ("k_proj", "v_proj")):
        by_head = weights[name].unflatten(0, (-1, config.head_dim))
        weights[name] = by_head.repeat_interleave(_groups(source.config), 0).flatten(0, 1)
    return filled_model(config, weights)


class _Reconstruction:
    def __init__(self, source: Any, model: Any, selection: Selection) -> None:
        self._source, self._model, self._selection = source, model, selection
        self._is_narrower = model.config.hidden_size < source.config.hidden_size
        self._roles = roles_of(model)
        if not selection.layers:  # whole layers stay as they are, and only what follows them is fitted
            self._roles = {x: role for x, role in self._roles.items() if layer_of(x) is None and "embeddings" not in x}
        names = list(self._roles)
        self._last = names[-1]  # the norm whose output the vocabulary projection reads
        self._next_norm = {
            name: next(x for x in names[number:] if self._roles[x] in NORMS)
            for number, name in enumerate(names)
            if self._roles[name] in WRITERS
        }
        self._inputs: dict[str, list[Tensor]] = defaultdict(list)
        self._outputs: dict[str, list[Tensor]] = defaultdict(list)
        self._residual = torch.empty(0)

    def run(self, batches: list[Batch]) -> None:
        tables = [name for name, module in self._model.named_modules() if isinstance(module, nn.Embedding)]
        pairs = [(self._model.get_submodule(name), self._source.get_submodule(name)) for name in tables]
        for table, own in [*pairs, (self._model.get_output_embeddings(), self._source.get_output_embeddings())]:
            table.weight.copy_(own.weight @ self._selection.basis)
        with watching(self._source, list(self._roles), self._record):
            for batch in batches:
                _forward(self._source, batch)
        with watching(self._model, list(self._roles), self._fit):
            _forward(self._model, joined(batches))

    def _record(self, name: str, _: Any, inputs: Tensor, output: Tensor) -> None:
        if name in self._next_norm.values():
            self._inputs[name].append(inputs @ self._selection.basis)
        if self._roles[name] not in WRITERS:
            self._outputs[name].append(self._kept_outputs(name, output))

    def _kept_outputs(self, name: str, values: Tensor) -> Tensor:
        role, layer, old, new = self._roles[name], layer_of(name), self._source.config, self._model.config
        if layer is None or role in (*NORMS, *WRITERS):
            return values @ (self._selection.readout if name == self._last else self._selection.basis)
        kept = self._selection.layers[layer]
        if role is Role.FF_IN:  # a gated layer has two halves
            return values.unflatten(-1, (-1, size_flags(old)["ff_dim"]))[..., kept.feed_forward].flatten(-2)
        # Attention divides by the root of the head's size, which may have changed.
        scale = math.sqrt(new.hidden_size * old.num_attention_heads / (old.hidden_size * new.num_attention_heads))
        parts = {Role.QUERY: (kept.queries, scale), Role.KEY: (kept.queries, 1.0), Role.VALUE: (kept.values, 1.0)}
        wanted = parts.values() if role is Role.QKV else [parts[role]]
        chunks = values.chunk(len(wanted), -1)
        return torch.cat([chunk[..., indices] * x for chunk, (indices, x) in zip(chunks, wanted, strict=True)], -1)

    def _kept_inputs(self, name: str, matrix: Tensor) -> Tensor:
        role, layer = self._roles[name], layer_of(name)
        if layer is None or role not in WRITERS:
            return matrix @ self._selection.basis
        kept = self._selection.layers[layer]
        return matrix[:, kept.values if role is Role.ATTENTION_OUT else kept.feed_forward]

    def _fit(self, name: str, module: Any, inputs: Tensor, _: Tensor) -> Tensor:
        """Set a module's weights just as its inputs are known, and return its new output."""
        role = self._roles[name]
        if role is Role.HEAD and self._is_narrower:
            targets = torch.cat(self._outputs[self._last])
            matrix_of(module).zero_()
            _fit_linear(module, inputs, _HEAD_SCALE * (targets - targets.mean(0)) / (targets.std(0) + 1e-6))
        elif role in (*NORMS, Role.HEAD_NORM):
            _fit_norm(module, inputs, torch.cat(self._outputs.pop(name)))
        else:
            own = matrix_of(self._source.get_submodule(name))
            matrix_of(module).copy_(self._kept_outputs(name, self._kept_inputs(name, own).T).T)
            if role in WRITERS:
                # Aiming at the whole stream makes up for what was dropped before. Its rare huge rows count as one.
                stream = self._stream_at(self._next_norm[name])
                _fit_linear(module, inputs, stream - self._residual, 1 / (stream.norm(dim=1) + 1e-6))
            else:
                _fit_linear(module, inputs, torch.cat(self._outputs.pop(name)))
        output: Tensor = module.forward(inputs)
        if role in NORMS:
            self._residual = output if role is Role.POST_NORM else inputs
        return output

    def _stream_at(self, norm: str) -> Tensor:
        """Return the source's residual stream where this norm reads it."""
        stream = torch.cat(self._inputs.pop(norm))
        if layer_of(norm) is None and self._model.config.num_hidden_layers < self._source.config.num_hidden_layers:
            # A pre-norm stream grows with depth. At its last size, one module's output would drown all the others.
            stream *= self._residual.norm(dim=1).median() / stream.norm(dim=1).median()
        return stream


def _forward(model: Any, batch: Batch) -> None:
    """Run every layer on all the tokens, and the head on the predicted ones."""
    architecture = family_of(model.config)
    assert architecture
    hidden = architecture.encode(model, PackedBatch(replace(batch, predicted=np.arange(batch.num_tokens)), CPU))
    architecture.transform(model, hidden[batch.predicted])


def _fit_linear(linear: Any, inputs: Tensor, targets: Tensor, row_weights: Tensor | None = None) -> None:
    """Correct the weight by ridge regression."""
    matrix, weights = matrix_of(linear), torch.ones(len(inputs)) if row_weights is None else row_weights
    shares = weights.square() / weights.square().sum() * (linear.bias is not None)
    input_mean, target_mean = shares @ inputs, shares @ targets
    inputs, targets = (inputs - input_mean) * weights[:, None], (targets - target_mean) * weights[:, None]
    gram = (inputs.T @ inputs).double()
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-12)
    matrix += torch.linalg.solve(gram, (inputs.T @ (targets - inputs @ matrix.T)).double()).T.float()
    if linear.bias is not None:
        linear.bias.copy_(target_mean - matrix @ input_mean)


def _fit_norm(norm: Any, inputs: Tensor, targets: Tensor) -> None:
    """Fit each channel's gain and bias."""
    inputs, bias = normalised(norm, inputs), getattr(norm, "bias", None)
    input_mean, target_mean = (x.mean(0) * (bias is not None) for x in (inputs, targets))
    inputs, targets = inputs - input_mean, targets - target_mean
    norm.weight.copy_((inputs * targets).sum(0) / (inputs.square().sum(0) + 1e-6))
    if bias is not None:
        bias.copy_(target_mean - norm.weight * input_mean)
