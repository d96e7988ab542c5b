"""The packed path runs a model only if it knows every key of its config. Any other key may change the stock layers."""

import functools
from typing import Any

from pretrain.experiment import layout

# These entries are in a run's config, and in no export.
IS_PACKED = "pretrain_is_packed"  # settles the path, whatever the other keys say
SOURCE = "pretrain_source"  # what the export takes over from the model of --init_from

# Published configs have these, and no layer's arithmetic depends on them.
_INERT = {
    *(layout.INPUTS, SOURCE, "finetuning_task", "task_specific_params", "tokenizer_class", "prefix", "eos_token_ids"),
    *("gradient_checkpointing", "output_past", "use_cache", "torchscript", "reference_compile", "n_ctx", "n_special"),
    *("directionality", "pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers", "pooler_type"),
    *("pooler_size_per_head", "sbert_ce_default_activation_function", "sentence_transformers"),
    *("model_type", "predict_special_tokens", "repad_logits_with_grad"),
    # The classes that read these declare them, or turn them into keys that they declare.
    *("global_attn_every_n_layers", "layer_norm_eps", "intermediate_size"),
}
_USUAL_POSITIONS = ("absolute", "sans_pos")


def unknown_keys(config: Any, is_causal: bool) -> list[str]:
    """List the keys that are switched on, and that the config's class doesn't declare."""

    def is_unknown(key: str, value: Any) -> bool:
        if key == "is_causal":
            return value not in (None, is_causal)
        if key == "position_embedding_type":
            return value not in (None, *_USUAL_POSITIONS)
        return bool(value) and key not in _INERT and not key.startswith("_") and not key.endswith("_token_id")

    declared = _declared_keys(config.__class__)
    return [key for key, value in vars(config).items() if key not in declared and is_unknown(key, value)]


@functools.cache
def _declared_keys(config_class: Any) -> set[str]:
    return set(vars(config_class()))
