"""A ModernBERT's matrices are scaled down and its LayerNorm gains up, which leaves its function as it is.

Adam moves each weight by about the learning rate, whatever its size. Pretraining at a high rate leaves large weights,
which the usual fine-tuning rates then hardly change (van Laarhoven, 2017, on the effective learning rate).
"""

import copy
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

_MATRICES = ("Wqkv.weight", "Wi.weight", "Wo.weight")
# The powers of the factor by which weights are multiplied. The residual stream shrinks with the matrices that write
# it, and a LayerNorm hides that from all but the first layer's attention, which has none before it.
_POWERS = {
    "layers.0.attn.Wqkv.weight": 1,
    **dict.fromkeys((*_MATRICES, "Wo.bias", "tok_embeddings.weight", "decoder.weight"), -1),
    **dict.fromkeys(("embeddings.norm.weight", "embeddings.norm.bias"), -1),
    **{f"{norm}.{part}": 1 for norm in ("attn_norm", "mlp_norm", "head.norm") for part in ("weight", "bias")},
}


def rescaled(config: Any, weights: Mapping[str, Tensor]) -> tuple[Any, Mapping[str, Tensor]]:
    """Bring the matrices back to about their initial size, by a power of two so that no weight is rounded."""
    if config.model_type != "modernbert":  # with post-LayerNorm, a gain scales the residual stream too
        return config, weights
    sizes = [float(weight.square().mean().sqrt()) for name, weight in weights.items() if name.endswith(_MATRICES)]
    growth = sum(sizes) / len(sizes) / config.initializer_range
    if not 2 <= growth < math.inf:
        return config, weights
    factor, config = 2.0 ** math.floor(math.log2(growth)), copy.deepcopy(config)
    config.norm_eps /= factor**2
    powers = {name: next((x for end, x in _POWERS.items() if name.endswith(end)), 0) for name in weights}
    return config, {name: weight * factor ** powers[name] for name, weight in weights.items()}
