"""A model takes longer texts once its learned positions are tiled, or its rotary base is raised."""

import copy
from typing import Any

import torch
from torch import Tensor

from pretrain.errors import UsageError
from pretrain.model.architectures import family_of
from pretrain.model.loading.hf_models import longest_input, weights_sized_by

_TABLES = ("position_embeddings.weight", "wpe.weight")
# `longest_input` knows an unfamiliar model's padding rows only beside a multiple of this.
_ROUND_LENGTH = 64


def position_tables(config: Any) -> list[str]:
    if not hasattr(config, "max_position_embeddings"):
        return []
    return [name for name in weights_sized_by(config, "max_position_embeddings") if name.endswith(_TABLES)]


def with_length(config: Any, length: int, what: str) -> Any:
    """Return a config that takes at least `length` tokens. `what` names the model in a refusal."""
    longest, longer = longest_input(config), copy.deepcopy(config)
    if length <= longest:
        return longer
    if family_of(config) is None:
        length = -(-length // _ROUND_LENGTH) * _ROUND_LENGTH
    if rope := getattr(longer, "rope_parameters", None):
        # NTK-aware scaling (Peng et al., 2023): the slowest rotation stretches with the length, and the fastest stays.
        # Layers with a sliding window see no farther than before.
        head_size = config.hidden_size // config.num_attention_heads
        rope.get("full_attention", rope)["rope_theta"] *= (length / longest) ** (head_size / max(1, head_size - 2))
    elif not position_tables(config):
        raise UsageError(
            f"--extend_positions needs learned or rotary positions, and {what} has neither; give --max_seq_length "
            f"{longest} or less"
        )
    longer.max_position_embeddings += length - longest
    return longer


def tiled(table: Tensor, old: Any, new: Any) -> Tensor:
    """Repeat the learned positions as Longformer does (Beltagy et al., 2020), so short texts are read as before.

    RoBERTa's positions start after its pad id, so they also move when that changes.
    """
    old_first, new_first = (x.max_position_embeddings - longest_input(x) for x in (old, new))
    padding = torch.arange(old_first - new_first, old_first).clamp(min=0)
    return table[torch.cat([padding, old_first + torch.arange(longest_input(new)) % longest_input(old)])]
