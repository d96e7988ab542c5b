"""The size flags say which smaller model --shrink cuts from a stored one."""

import copy
from collections.abc import Mapping
from typing import Any

from pretrain.config.checks import check_heads
from pretrain.config.levels import SIZE_FLAGS
from pretrain.errors import UsageError
from pretrain.model.adaptation.distilbert import as_bert_config
from pretrain.model.architectures import family_of
from pretrain.model.loading.hf_models import size_flags

_CUTTABLE = ("bert", "roberta", "modernbert", "eurobert", "gpt2")


def with_sizes(config: Any, asked: Mapping[str, Any], what: str) -> Any:
    """Return the smaller model's config. Sizes that are not given follow from the others."""
    config = copy.deepcopy(as_bert_config(config))
    architecture = family_of(config)
    if architecture is None or architecture.name not in _CUTTABLE:
        raise UsageError(
            f"--shrink can't cut {what}, a {config.model_type} model; start from a BERT, DistilBERT, RoBERTa, "
            "ModernBERT, EuroBERT or GPT-2, or train a new small model with this one as its --teacher"
        )
    sizes = _sizes(size_flags(config), {x: asked[x] for x in SIZE_FLAGS if asked.get(x)}, what)
    if getattr(config, "head_dim", None) not in (None, config.hidden_size // config.num_attention_heads):
        raise UsageError(f"--shrink can't cut {what}, whose heads don't add up to its width; drop the flag")
    head_size, own_head_size = sizes["h_dim"] // sizes["num_heads"], config.hidden_size // config.num_attention_heads
    # A rotary head's channels each have their own frequency, which depends on the head's size.
    is_rotary = bool(getattr(config, "rope_parameters", None))
    if head_size > own_head_size or (is_rotary and head_size != own_head_size):
        heads = -(-sizes["h_dim"] // own_head_size)
        raise UsageError(
            f"--h_dim {sizes['h_dim']} and --num_heads {sizes['num_heads']} make heads of {head_size} channels, which "
            f"can't be cut from the {'rotary ' * is_rotary}heads of {own_head_size} that {what} has; try --h_dim "
            f"{heads * own_head_size} --num_heads {heads}"
        )
    if hasattr(config, "num_key_value_heads") and not keeps_whole_layers(size_flags(config), sizes):
        config.num_key_value_heads = sizes["num_heads"]
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[: sizes["num_layers"]]
    config.num_hidden_layers, config.num_attention_heads = sizes["num_layers"], sizes["num_heads"]
    config.hidden_size = sizes["h_dim"]
    setattr(config, "n_inner" if hasattr(config, "n_inner") else "intermediate_size", sizes["ff_dim"])
    return config


def keeps_whole_layers(before: dict[str, int], after: dict[str, int]) -> bool:
    """A cut that changes only the number of layers copies those that stay exactly."""
    return before | {"num_layers": 0} == after | {"num_layers": 0}


def _sizes(own: dict[str, int], asked: dict[str, int], what: str) -> dict[str, int]:
    if not asked:
        listed = " ".join(f"--{name} {size}" for name, size in own.items())
        raise UsageError(f"--shrink needs a size; give --model_size, or less than {what} has of any of {listed}")
    for name, size in asked.items():
        if size > own[name]:
            raise UsageError(f"--{name} {size} can't be cut from {what}, which has {own[name]}; give that or less")
    head_size = own["h_dim"] // own["num_heads"]
    width = asked.get("h_dim", asked.get("num_heads", own["num_heads"]) * head_size)
    derived = {"h_dim": width, "num_heads": -(-width // head_size), "ff_dim": -(-own["ff_dim"] * width // own["h_dim"])}
    sizes = own | derived | asked
    check_heads(sizes["h_dim"], sizes["num_heads"])
    return sizes
