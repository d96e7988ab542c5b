"""Stock models for sequence and token classification are run on packed batches."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pretrain.batch import Batch, ranges
from pretrain.model.architectures import architecture_of
from pretrain.model.main_grad import main_grad_of, sparse_gradient
from pretrain.model.packed_model import PackedModel
from pretrain.model.packing import PackedBatch, padded, padded_logits, rounded

NEVER = -1e9  # a logit; minus infinity would make NaN of a stand-in's loss


def output_layer(hf_model: Any) -> nn.Linear:
    """Find a stock classifier's last layer, which has a row for each label."""
    *_, last = (module for module in hf_model.modules() if isinstance(module, nn.Linear))
    return last


def fit_to_padded_path(config: Any, tokenizer: Any, has_pairs: bool) -> None:
    """Make the config and tokenizer of a model with no packed path say what training gives it, for its export too."""
    if architecture_of(config):
        return
    if getattr(config, "pad_token_id", None) is None:  # a causal model's classifier finds a text's end by it
        config.pad_token_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    if config.model_type == "xlnet":  # it has no default for the segments, which only a pair needs
        names = ["input_ids", *["token_type_ids"] * has_pairs, "attention_mask"]
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names


class Classifier(PackedModel):
    def __init__(self, hf_model: Any, loss: Callable[[Tensor, Tensor], Tensor]) -> None:
        """`loss` takes logits and targets, and sums over them."""
        super().__init__(hf_model)
        self._loss = loss

    def forward(self, batch: Batch, predict: bool = False) -> Tensor:
        """Return the loss summed over the predicted rows or words; with `predict`, their logits instead."""
        if not batch.num_targets:  # this rank still passes through every module, since ZeRO works in lockstep
            logits = self._logits(self.pack(batch)).float()
            return logits[:0] if predict else logits.sum() * 0
        packed = self.pack(batch)
        logits = self._logits(packed).float()
        return logits if predict else self._loss(logits, packed.targets)

    @abstractmethod
    def _logits(self, packed: PackedBatch) -> Tensor: ...

    def _hidden_states(self, batch: Batch, indices: np.ndarray) -> Tensor:
        assert self.architecture
        # A task's own kind of batch counts other things as its targets.
        plain = Batch(batch.ids, batch.lengths, indices, batch.targets, batch.types)
        embedding, packed = self.hf_model.get_input_embeddings(), self.pack(rounded(plain))
        with sparse_gradient(embedding, main_grad_of(embedding.weight) is not None):
            return self.architecture.encode(self.hf_model, packed)[: len(indices)]


class SequenceClassifier(Classifier):
    def pack(self, batch: Batch) -> PackedBatch:
        """A stand-in must reach the same weights as a real batch, and BART's and T5's heads need an end token."""
        if self.architecture is None and not batch.num_targets:
            end = getattr(self.hf_model.config, "eos_token_id", None)
            ids, first = np.array([0, end if isinstance(end, int) else 0]), np.zeros(1, np.int64)
            batch = Batch(ids, np.array([2]), first, first, None if batch.types is None else np.arange(2))
        return super().pack(batch)

    def _logits(self, packed: PackedBatch) -> Tensor:
        if self.architecture is None:
            return self.hf_model(**self._padded_inputs(packed)).logits
        return self.architecture.sequence_logits(self.hf_model, self._pooled_states(packed), packed)

    def _padded_inputs(self, packed: PackedBatch) -> dict[str, Tensor]:
        inputs, _ = padded(packed, self.hf_model.config)
        if self.hf_model.config.model_type != "xlnet":
            return inputs
        order = torch.argsort(inputs["attention_mask"], dim=1, stable=True)  # its head reads the last position
        return {name: rows.gather(1, order) for name, rows in inputs.items()}

    def _pooled_states(self, packed: PackedBatch) -> Tensor:
        assert self.architecture
        return self._hidden_states(packed.batch, self.architecture.pooled_tokens(self.hf_model.config, packed))


class ChoiceScorer(SequenceClassifier):
    """Each sequence gets one logit, so questions with any number of choices can share a batch."""

    def _logits(self, packed: PackedBatch) -> Tensor:
        if self.architecture is None:
            return self.hf_model(**{name: x[None] for name, x in self._padded_inputs(packed).items()}).logits.T
        return self.architecture.choice_logits(self.hf_model, self._pooled_states(packed), packed)


class AnswerExtractor(Classifier):
    """Its logits are (sequences, tokens, 2): for an answer's first token, and for its last."""

    def _logits(self, packed: PackedBatch) -> Tensor:
        is_real = np.arange(packed.lengths.max()) < packed.lengths[:, None]
        if self.architecture is None:
            output = self.hf_model(**padded(packed, self.hf_model.config)[0])
            logits = torch.stack([output.start_logits, output.end_logits], 2)
        else:
            hidden = self._hidden_states(packed.batch, np.arange(packed.batch.num_tokens))
            places = packed.to_device((np.cumsum(is_real) - 1).reshape(is_real.shape))
            logits = self.architecture.answer_logits(self.hf_model, hidden)[places]
        return logits.float().masked_fill(packed.to_device(~is_real)[..., None], NEVER)


class TokenClassifier(Classifier):
    def _logits(self, packed: PackedBatch) -> Tensor:
        if self.architecture is None:
            return padded_logits(self.hf_model, packed)
        return self.architecture.token_logits(self.hf_model, self._hidden_states(packed.batch, packed.batch.predicted))


class SpanClassifier(TokenClassifier):
    """A span runs from a predicted token to the next, or to its sequence's end. Its logits are its tokens' mean."""

    def _logits(self, packed: PackedBatch) -> Tensor:
        batch, ends = packed.batch, np.cumsum(packed.lengths)
        firsts = batch.predicted
        sizes = np.minimum(np.append(firsts[1:], ends[-1]), ends[np.searchsorted(ends, firsts, "right")]) - firsts
        logits = super()._logits(self.pack(replace(batch, predicted=ranges(firsts, sizes))))
        return torch.segment_reduce(logits.float(), "mean", lengths=packed.to_device(sizes), unsafe=True)
