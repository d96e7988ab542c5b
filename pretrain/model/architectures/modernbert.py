"""ModernBERT (Warner et al., 2024) has rotary positions, pre-LayerNorm, GeGLU and sliding-window attention."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from pretrain.config.flags import ModelFlags
from pretrain.errors import UsageError
from pretrain.model.architectures import Architecture, split_heads, token_settings
from pretrain.model.architectures.bert import sizes
from pretrain.model.attention import Attention
from pretrain.model.kernels import Kernels, kernels_of
from pretrain.model.packing import AttentionPattern, PackedBatch


class ModernBert(Architecture):
    model_types = ("modernbert",)
    dropout_keys = ("embedding_dropout", "attention_dropout", "mlp_dropout")

    def configure(self, flags: ModelFlags, length: int, tokenizer: Any) -> Any:
        if flags.h_dim % (2 * flags.num_heads):
            raise UsageError(
                f"--arch modernbert rotates pairs of numbers in each head, so --h_dim {flags.h_dim} must be a multiple "
                f"of twice --num_heads {flags.num_heads}; try {flags.h_dim + flags.num_heads}"
            )
        tokens = token_settings(tokenizer)
        ends = {"cls_token_id": tokens["bos_token_id"], "sep_token_id": tokens["eos_token_id"]}
        # No objective trains the first token to stand for its text, so classifiers take the mean.
        return transformers.ModernBertConfig(
            **sizes(flags), **tokens, **ends, max_position_embeddings=length, classifier_pooling="mean"
        )

    def encode(self, model: Any, packed: PackedBatch) -> Tensor:
        return self.last_two_states(model, packed)[1]

    def last_two_states(self, model: Any, packed: PackedBatch) -> tuple[Tensor, Tensor]:
        """Return the last layer's input for all tokens, and the final hidden states of the predicted ones."""
        body = model.base_model
        hidden = kernels_of(packed).dropout(
            body.embeddings.norm(body.embeddings.tok_embeddings(packed.ids)), body.embeddings.drop
        )
        rotations = {}
        for kind in dict.fromkeys(model.config.layer_types):
            with _without_tf32():
                cos, sin = (x[0, :, None] for x in body.rotary_emb(hidden, packed.positions[None], kind))
            half = sin.shape[-1] // 2
            rotations[kind] = cos, torch.cat([-sin[..., :half], sin[..., half:]], -1)
        # Predicting the next token has no first plateau for a narrow window to help with.
        sliding = (not packed.batch.is_causal and packed.options.window) or model.config.sliding_window
        for layer, kind in zip(body.layers, model.config.layer_types, strict=True):
            before, window = hidden, sliding if kind == "sliding_attention" else None
            hidden = packed.run_layer(_layer, hidden, layer, *rotations[kind], window, layer is body.layers[-1])
        return before, body.final_norm(hidden)

    def transform(self, model: Any, hidden: Tensor) -> Tensor:
        return model.head(hidden)

    def pooled_tokens(self, config: Any, packed: PackedBatch) -> np.ndarray:
        return np.arange(len(packed.ids)) if config.classifier_pooling == "mean" else packed.starts

    def sequence_logits(self, model: Any, hidden: Tensor, packed: PackedBatch) -> Tensor:
        is_mean = model.config.classifier_pooling == "mean"
        return self.token_logits(model, packed.mean_pool(hidden).to(hidden.dtype) if is_mean else hidden)

    def token_logits(self, model: Any, hidden: Tensor) -> Tensor:
        return model.classifier(model.drop(model.head(hidden)))

    def stock_window(self, config: Any) -> int:
        return int(config.sliding_window)

    def with_window(self, config: Any, window: int) -> Any:
        narrowed = copy.deepcopy(config)
        narrowed.local_attention = 2 * window
        return narrowed


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Older transformers compute the rotary angles by a matrix product, which TF32 would round to ten bits."""
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)


def _layer(
    hidden: Tensor, packed: PackedBatch, layer: Any, cos: Tensor, sin: Tensor, window: int | None, only_predicted: bool
) -> Tensor:
    head_size, rate = layer.attn.head_dim, layer.attn.attention_dropout if layer.training else 0.0
    pattern = AttentionPattern(head_size**-0.5, rate, window, packed.batch.is_causal)
    kernels = kernels_of(packed)
    attention = kernels.attention(packed, pattern, only_predicted, hidden.dtype)
    return packed.maybe_compile(_forward)(hidden, layer, kernels, attention, cos, sin)


def _forward(hidden: Tensor, layer: Any, kernels: Kernels, attention: Attention, cos: Tensor, sin: Tensor) -> Tensor:
    qkv = split_heads(layer.attn.Wqkv, layer.attn_norm(hidden), layer.attn.head_dim)
    query, key, value = kernels.rotate(qkv, cos, sin)
    query, hidden = attention.select(query), attention.select(hidden)
    hidden = hidden + kernels.dropout(layer.attn.Wo(attention(query, key, value)), layer.attn.out_drop)
    inner, gate = layer.mlp.Wi(layer.mlp_norm(hidden)).chunk(2, -1)
    return hidden + layer.mlp.Wo(kernels.dropout(layer.mlp.act(inner.contiguous()) * gate, layer.mlp.drop))


ARCHITECTURE = ModernBert()
