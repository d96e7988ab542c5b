"""GPT-2 (Radford et al., 2019) has causal attention and pre-LayerNorm."""

from typing import Any

import numpy as np
import torch.nn.functional as F
import transformers
from torch import Tensor

from pretrain.config.flags import ModelFlags
from pretrain.model.architectures import Architecture, split_heads, token_settings
from pretrain.model.attention import Attention
from pretrain.model.dropout import rate_of
from pretrain.model.kernels import Kernels, kernels_of
from pretrain.model.packing import AttentionPattern, PackedBatch


class Gpt2(Architecture):
    model_types = ("gpt2",)
    causal = True
    dropout_keys = ("resid_pdrop", "embd_pdrop", "attn_pdrop")

    def configure(self, flags: ModelFlags, length: int, tokenizer: Any) -> Any:
        return transformers.GPT2Config(
            n_layer=flags.num_layers,
            n_head=flags.num_heads,
            n_embd=flags.h_dim,
            n_inner=flags.ff_dim,
            n_positions=length,
            **token_settings(tokenizer),
        )

    def encode(self, model: Any, packed: PackedBatch) -> Tensor:
        body = model.base_model
        hidden = kernels_of(packed).dropout(body.wte(packed.ids) + body.wpe(packed.positions), body.drop)
        for block in body.h:
            hidden = packed.run_layer(_block, hidden, block, model.config.activation_function)
        return body.ln_f(hidden.index_select(0, packed.predicted))

    def pooled_tokens(self, config: Any, packed: PackedBatch) -> np.ndarray:
        """The stock class reads the last token that it doesn't take for padding."""
        last = packed.starts + packed.lengths - 1
        return last - ((packed.batch.ids[last] == config.pad_token_id) & (packed.lengths > 1))

    def sequence_logits(self, model: Any, hidden: Tensor, packed: PackedBatch) -> Tensor:
        return model.score(hidden)


def _block(hidden: Tensor, packed: PackedBatch, block: Any, activation: str) -> Tensor:
    pattern = AttentionPattern(block.attn.scaling, rate_of(block.attn.attn_dropout), causal=True)
    kernels = kernels_of(packed)
    attention = kernels.attention(packed, pattern, False, hidden.dtype)
    return packed.maybe_compile(_forward)(hidden, block, kernels, attention, activation)


def _forward(hidden: Tensor, block: Any, kernels: Kernels, attention: Attention, activation: str) -> Tensor:
    attn, mlp = block.attn, block.mlp
    attended = attention(*split_heads(attn.c_attn, block.ln_1(hidden), attn.head_dim).chunk(3, 1))
    hidden = hidden + kernels.dropout(attn.c_proj(attended), attn.resid_dropout)
    inner = mlp.c_fc(block.ln_2(hidden))
    # The stock "gelu_new" is this function, spelt out in eight operations.
    inner = F.gelu(inner, approximate="tanh") if activation == "gelu_new" else mlp.act(inner)
    return hidden + kernels.dropout(mlp.c_proj(inner), mlp.dropout)


ARCHITECTURE = Gpt2()
