"""Texts become vectors: pooled hidden states, or what sentence-transformers makes of a model with further modules."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain import hub
from pretrain.batch import Batch, ranges, starts_of
from pretrain.data.labelled.casing import CasingEncoder
from pretrain.data.labelled.examples import Examples
from pretrain.data.labelled.items import Item
from pretrain.data.tokenization import shortened_input
from pretrain.distributed.hardware import named_device
from pretrain.errors import RunFailed, UsageError
from pretrain.inference.untrained import UntrainedModel
from pretrain.model.architectures import architecture_of
from pretrain.model.heads.pooling import POOLINGS
from pretrain.model.loading.hf_models import quiet_transformers
from pretrain.model.loading.pretrained import StoredModel
from pretrain.model.loading.vector_settings import Role, VectorSettings
from pretrain.model.packing import PackedBatch, padded
from pretrain.tasks.base.prediction import tokens_at_once


class _Recording(PackedBatch):
    """It keeps what goes into the wanted layers, which is what came out of the ones before them."""

    def __init__(self, batch: Batch, device: torch.device, wanted: Sequence[int]) -> None:
        super().__init__(batch, device)
        self._wanted = wanted
        self.states: list[Tensor | None] = []

    def run_layer(self, layer: Callable[..., Tensor], hidden: Tensor, *arguments: Any) -> Tensor:
        self.states.append(hidden if len(self.states) in self._wanted else None)
        return super().run_layer(layer, hidden, *arguments)


class SentenceEncoder:
    def __init__(self, stored: StoredModel, device: str, settings: VectorSettings, layers: Sequence[int] = ()) -> None:
        """The hidden states of `layers` are put side by side. By default, the last layer's are taken."""
        self._stored, self.device, self.settings = stored, named_device(device), settings
        self.encoder = CasingEncoder(stored.tokenizer, stored.config, settings.max_length, settings.lower_case)
        if settings.unsupported:
            self._model = _sentence_transformer(stored, self.device, settings.max_length)
            self._whole_width: int = self._model.encode([""], show_progress_bar=False).shape[1]
        else:
            self._model = stored.load("AutoModel").to(self.device).eval()
            self._layers = list(layers) or [stored.config.num_hidden_layers]
            self._architecture = architecture_of(self._model.config)
            self._whole_width = len(range(len(self._layers) * stored.config.hidden_size)[: settings.truncate_dim])
        self.width = settings.dimensions or self._whole_width
        if self.width > self._whole_width:
            raise UsageError(
                f"--dimensions {self.width} is more than {stored.what} has; give {self._whole_width} or less"
            )

    def __call__(self, items: Sequence[Item], role: Role = None) -> np.ndarray:
        """Return each item's vector, with the prompt of its role."""
        prompt, examples = self.settings.prompt(role), self.examples(items, role)
        if not self.settings.unsupported:
            return self.vectors(examples)
        texts = [shortened_input(self._stored.tokenizer, item.texts, self.settings.max_length)[0] for item in items]
        return self._finished(self._model.encode(texts, prompt=prompt, task=role, show_progress_bar=False))

    def examples(self, items: Sequence[Item], role: Role = None) -> Examples:
        prompt = self.settings.prompt(role)
        return self.encoder.encode([replace(item, texts=(prompt + item.texts[0],)) for item in items])

    @torch.no_grad()
    def vectors(self, examples: Examples) -> np.ndarray:
        """Return a row for each sequence, or under the pooling `none` for each token."""
        settings = self.settings
        counts = examples.lengths if settings.pooling == "none" else examples.counts
        found, starts = np.empty((counts.sum(), self._whole_width), "<f4"), starts_of(counts)
        for group in examples.groups(tokens_at_once(self.device)):
            batch = examples.batch(group)
            packed = _Recording(replace(batch, predicted=np.arange(len(batch.ids))), self.device, self._layers)
            states = self._states(packed)
            if settings.pooling != "none":
                states = POOLINGS[settings.pooling](packed, states)
            if settings.normalize:
                states = F.normalize(states)
            found[ranges(starts[group], counts[group])] = states[:, : self._whole_width].cpu().numpy()
        return self._finished(found)

    def _states(self, packed: _Recording) -> Tensor:
        """Return every token's hidden states, with the chosen layers side by side."""
        if self._architecture is None:
            inputs, places = padded(packed, self._model.config)
            layers = self._model(**inputs, output_hidden_states=True).hidden_states
            return torch.cat([layers[number].flatten(0, 1)[packed.to_device(places)] for number in self._layers], 1)
        last = self._architecture.encode(self._model, packed)
        states: list[Any] = [*packed.states, last]
        return torch.cat([states[number] for number in self._layers], 1)

    def _finished(self, vectors: np.ndarray) -> np.ndarray:
        """Unit vectors that are cut to fewer dimensions are made unit vectors again."""
        if not np.isfinite(vectors).all():
            raise RunFailed(f"{self._stored.what} gives vectors that are not numbers; check its weights")
        if self.settings.dimensions:
            vectors = vectors[:, : self.width]
            vectors = unit_vectors(vectors) if self.settings.normalize else vectors
        return np.ascontiguousarray(vectors, "<f4")


def unit_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scale each row to length one, in double precision, so that a dot product is a cosine."""
    vectors = vectors.astype(np.float64)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.finfo(np.float32).tiny)


def _sentence_transformer(stored: StoredModel, device: torch.device, max_length: int) -> Any:
    from sentence_transformers import SentenceTransformer

    loader = partial(SentenceTransformer, device=str(device), model_kwargs={"dtype": torch.float32})
    with quiet_transformers():
        model = hub.load(stored.location, loader, what=stored.what, remedy="give a whole copy, with its subfolders")
    if isinstance(stored, UntrainedModel):
        model[0].model = stored.load("AutoModel").to(device).eval()
    model.max_seq_length = max_length
    return model
