"""A pre-LayerNorm model's matrices are scaled down and its norms' gains up, which leaves its function as it is.

Adam moves each weight by about the learning rate, whatever its size. Pretraining at a high rate leaves large weights,
which the usual fine-tuning rates then hardly change (van Laarhoven, 2017, on the effective learning rate).
"""

import copy
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

# With post-LayerNorm, a gain scales the residual stream too, so only these can be rescaled.
_EPSILON_KEYS = {"modernbert": "norm_eps", "eurobert": "rms_norm_eps", "gpt2": "layer_norm_epsilon"}
_MATRICES = tuple(f"{x}.weight" for x in ("Wqkv", "Wi", "Wo", "_proj", "c_attn", "c_fc"))
_TABLES = tuple(f"{x}.weight" for x in ("tok_embeddings", "decoder", "embed_tokens", "wte", "wpe", "lm_head"))
_STREAM_BIASES = tuple(f"{x}.bias" for x in ("Wo", "o_proj", "down_proj", "c_proj"))
_NORMS = ("attn_norm", "mlp_norm", "head.norm", "_layernorm", "model.norm", "ln_1", "ln_2", "ln_f")
# The powers of the factor by which weights are multiplied. The residual stream shrinks with the matrices that write
# it, and a norm hides that from all but ModernBERT's first attention, which has none before it.
_POWERS = {
    "layers.0.attn.Wqkv.weight": 1,
    **dict.fromkeys((*_MATRICES, *_TABLES, *_STREAM_BIASES), -1),
    **dict.fromkeys(("embeddings.norm.weight", "embeddings.norm.bias"), -1),
    **{f"{norm}.{part}": 1 for norm in _NORMS for part in ("weight", "bias")},
}


def rescaled(config: Any, weights: Mapping[str, Tensor]) -> tuple[Any, Mapping[str, Tensor]]:
    """Bring the matrices back to about their initial size, by a power of two so that no weight is rounded."""
    if not (epsilon := _EPSILON_KEYS.get(config.model_type)):
        return config, weights
    sizes = [float(weight.square().mean().sqrt()) for name, weight in weights.items() if name.endswith(_MATRICES)]
    growth = sum(sizes) / len(sizes) / config.initializer_range
    if not 2 <= growth < math.inf:
        return config, weights
    factor, config = 2.0 ** math.floor(math.log2(growth)), copy.deepcopy(config)
    setattr(config, epsilon, getattr(config, epsilon) / factor**2)
    powers = {name: next((x for end, x in _POWERS.items() if name.endswith(end)), 0) for name in weights}
    return config, {name: weight * factor ** powers[name] for name, weight in weights.items()}
