"""BERT (Devlin et al., 2019) has learned positions and post-LayerNorm."""

from typing import Any, ClassVar

import transformers
from torch import Tensor

from pretrain.config.flags import ModelFlags
from pretrain.model.architectures import Architecture, split_heads, token_settings
from pretrain.model.attention import Attention
from pretrain.model.dropout import rate_of
from pretrain.model.kernels import Kernels, kernels_of
from pretrain.model.packing import AttentionPattern, PackedBatch


class Bert(Architecture):
    model_types: ClassVar[tuple[str, ...]] = ("bert",)

    def configure(self, flags: ModelFlags, length: int, tokenizer: Any) -> Any:
        return transformers.BertConfig(**sizes(flags), **token_settings(tokenizer), max_position_embeddings=length)

    def can_run(self, config: Any) -> bool:
        return super().can_run(config) and not config.is_decoder

    def first_position(self, config: Any) -> int:
        return 0

    def longest(self, config: Any) -> int:
        return int(config.max_position_embeddings) - self.first_position(config)

    def encode(self, model: Any, packed: PackedBatch) -> Tensor:
        embeddings, layers = model.base_model.embeddings, model.base_model.encoder.layer
        types = packed.ids.new_zeros(1) if packed.batch.types is None else packed.to_device(packed.batch.types)
        hidden = embeddings.word_embeddings(packed.ids) + embeddings.token_type_embeddings(types)
        hidden = hidden + embeddings.position_embeddings(packed.positions + self.first_position(model.config))
        hidden = kernels_of(packed).dropout(embeddings.LayerNorm(hidden), embeddings.dropout)
        for number, layer in enumerate(layers):
            window = packed.options.window if number % 3 else None
            hidden = packed.run_layer(_layer, hidden, layer, window, layer is layers[-1])
        return hidden

    def transform(self, model: Any, hidden: Tensor) -> Tensor:
        return model.cls.predictions.transform(hidden)

    def sequence_logits(self, model: Any, hidden: Tensor, packed: PackedBatch) -> Tensor:
        return model.classifier(model.dropout(model.bert.pooler(hidden[:, None])))


def sizes(flags: ModelFlags) -> dict[str, int]:
    return {
        "num_hidden_layers": flags.num_layers,
        "num_attention_heads": flags.num_heads,
        "hidden_size": flags.h_dim,
        "intermediate_size": flags.ff_dim,
    }


def _layer(hidden: Tensor, packed: PackedBatch, layer: Any, window: int | None, only_predicted: bool) -> Tensor:
    head_size = layer.attention.self.attention_head_size
    pattern = AttentionPattern(head_size**-0.5, rate_of(layer.attention.self.dropout), window)
    kernels = kernels_of(packed)
    attention = kernels.attention(packed, pattern, only_predicted, hidden.dtype)
    return packed.maybe_compile(_forward)(hidden, layer, kernels, attention)


def _forward(hidden: Tensor, layer: Any, kernels: Kernels, attention: Attention) -> Tensor:
    linears, head_size = layer.attention.self, layer.attention.self.attention_head_size
    key, value = split_heads(linears.key, hidden, head_size), split_heads(linears.value, hidden, head_size)
    hidden = attention.select(hidden)
    attended = attention(split_heads(linears.query, hidden, head_size), key, value)
    hidden = _add_and_norm(layer.attention.output, attended, hidden, kernels)
    return _add_and_norm(layer.output, layer.intermediate(hidden), hidden, kernels)


def _add_and_norm(output: Any, hidden: Tensor, residual: Tensor, kernels: Kernels) -> Tensor:
    return output.LayerNorm(kernels.dropout(output.dense(hidden), output.dropout) + residual)


ARCHITECTURE = Bert()
