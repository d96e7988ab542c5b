"""EuroBERT (Boizard et al., 2025) is a Llama without the causal mask: RMSNorm, RoPE, SwiGLU and grouped queries."""

from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from pretrain.config.flags import ModelFlags
from pretrain.model.architectures import Architecture, split_heads, token_settings
from pretrain.model.architectures.bert import sizes
from pretrain.model.attention import Attention
from pretrain.model.attention.rotary import require_even_heads, rotation
from pretrain.model.kernels import Kernels, kernels_of
from pretrain.model.packing import AttentionPattern, PackedBatch


class EuroBert(Architecture):
    model_types = ("eurobert",)
    dropout_keys = ("attention_dropout",)

    def configure(self, flags: ModelFlags, length: int, tokenizer: Any) -> Any:
        require_even_heads(flags)
        tokens = token_settings(tokenizer) | {"mask_token_id": getattr(tokenizer, "mask_token_id", 0)}
        return transformers.EuroBertConfig(
            **sizes(flags), **tokens, max_position_embeddings=length, tie_word_embeddings=True
        )

    def encode(self, model: Any, packed: PackedBatch) -> Tensor:
        body = model.base_model
        hidden = body.embed_tokens(packed.ids)
        cos, sin = rotation(body.rotary_emb, hidden, packed)
        for number, layer in enumerate(body.layers):
            window = packed.options.window if number % 3 else None
            hidden = packed.run_layer(_layer, hidden, layer, cos, sin, window, layer is body.layers[-1])
        return body.norm(hidden)

    def pooled_tokens(self, config: Any, packed: PackedBatch) -> np.ndarray:
        return packed.starts if config.classifier_pooling == "bos" else np.arange(len(packed.ids))

    def sequence_logits(self, model: Any, hidden: Tensor, packed: PackedBatch) -> Tensor:
        """Late pooling averages the tokens' logits, which is the classifier of their mean activation."""
        pooling = model.config.classifier_pooling
        hidden = packed.mean_pool(hidden).to(hidden.dtype) if pooling == "mean" else hidden
        hidden = model.activation(model.dense(hidden))
        return model.classifier(packed.mean_pool(hidden).to(hidden.dtype) if pooling == "late" else hidden)

    def token_logits(self, model: Any, hidden: Tensor) -> Tensor:
        return model.classifier(hidden)


def _layer(
    hidden: Tensor, packed: PackedBatch, layer: Any, cos: Tensor, sin: Tensor, window: int | None, only_predicted: bool
) -> Tensor:
    pattern = AttentionPattern(layer.self_attn.scaling, layer.self_attn.attention_dropout * layer.training, window)
    kernels = kernels_of(packed)
    attention = kernels.attention(packed, pattern, only_predicted, hidden.dtype)
    return packed.maybe_compile(_forward)(hidden, layer, kernels, attention, cos, sin)


def _forward(hidden: Tensor, layer: Any, kernels: Kernels, attention: Attention, cos: Tensor, sin: Tensor) -> Tensor:
    own, normed = layer.self_attn, layer.input_layernorm(hidden)
    query, *shared = (split_heads(linear, normed, own.head_dim) for linear in (own.q_proj, own.k_proj, own.v_proj))
    repeated = (x[:, :, None].expand(-1, -1, own.num_key_value_groups, -1).flatten(1, 2) for x in shared)
    query, key, value = kernels.rotate(torch.cat([query, *repeated], 1), cos, sin)
    hidden = attention.select(hidden) + own.o_proj(attention(attention.select(query), key, value))
    return hidden + layer.mlp(layer.post_attention_layernorm(hidden))


ARCHITECTURE = EuroBert()
