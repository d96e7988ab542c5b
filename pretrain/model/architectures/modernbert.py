"""ModernBERT (Warner et al., 2024) has rotary positions, pre-LayerNorm, GeGLU and sliding-window attention."""

import copy
from typing import Any

import numpy as np
import transformers
from torch import Tensor

from pretrain.config.flags import ModelFlags
from pretrain.model.architectures import Architecture, split_heads, token_settings
from pretrain.model.architectures.bert import sizes
from pretrain.model.attention import Attention
from pretrain.model.attention.rotary import require_even_heads, rotation
from pretrain.model.kernels import Kernels, kernels_of
from pretrain.model.packing import AttentionPattern, PackedBatch


class ModernBert(Architecture):
    model_types = ("modernbert",)
    dropout_keys = ("embedding_dropout", "attention_dropout", "mlp_dropout")

    def configure(self, flags: ModelFlags, length: int, tokenizer: Any) -> Any:
        require_even_heads(flags)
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
        rotations = {
            kind: rotation(body.rotary_emb, hidden, packed, kind) for kind in dict.fromkeys(model.config.layer_types)
        }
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

    def answer_logits(self, model: Any, hidden: Tensor) -> Tensor:
        return self.token_logits(model, hidden)

    def stock_window(self, config: Any) -> int:
        return int(config.sliding_window)

    def with_window(self, config: Any, window: int) -> Any:
        narrowed = copy.deepcopy(config)
        narrowed.local_attention = 2 * window
        return narrowed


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
