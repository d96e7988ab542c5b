"""DistilBERT is BERT without token types, so as a BERT it runs unpadded and can be cut like one."""

from typing import Any

import torch
import transformers

from pretrain.model.loading.hf_models import filled_model

_BERT_NAMES = {
    "distilbert.": "bert.",
    "transformer.": "encoder.",
    "q_lin": "self.query",
    "k_lin": "self.key",
    "v_lin": "self.value",
    "out_lin": "output.dense",
    "sa_layer_norm": "attention.output.LayerNorm",
    "ffn.lin1": "intermediate.dense",
    "ffn.lin2": "output.dense",
    "output_layer_norm": "output.LayerNorm",
    "vocab_transform": "cls.predictions.transform.dense",
    "vocab_layer_norm": "cls.predictions.transform.LayerNorm",
    "vocab_projector": "cls.predictions.decoder",
}


def as_bert_config(config: Any) -> Any:
    """Return any other model's config as it is."""
    if config.model_type != "distilbert":
        return config
    shared = ("vocab_size", "max_position_embeddings", "pad_token_id", "tie_word_embeddings")
    return transformers.BertConfig(
        **{name: getattr(config, name) for name in shared},
        num_hidden_layers=config.n_layers,
        num_attention_heads=config.n_heads,
        hidden_size=config.dim,
        intermediate_size=config.hidden_dim,
        hidden_act=config.activation,
        hidden_dropout_prob=config.dropout,
        attention_probs_dropout_prob=config.attention_dropout,
    )


def as_bert(model: Any) -> Any:
    """Return any other model as it is."""
    config = as_bert_config(model.config)
    if config is model.config:
        return model
    weights = {
        "bert.embeddings.token_type_embeddings.weight": torch.zeros(config.type_vocab_size, config.hidden_size),
        "cls.predictions.bias": model.vocab_projector.bias.data,
    }
    for name, weight in model.state_dict().items():
        for old, new in _BERT_NAMES.items():
            name = name.replace(old, new)
        weights[name] = weight
    return filled_model(config, weights)
