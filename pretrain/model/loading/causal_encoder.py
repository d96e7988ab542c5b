"""An encoder whose config sets `is_causal` gives a padded text what its stock class gives that text alone.

transformers follows that key only where a layer gets no mask, so any padding in a batch would switch it off.
"""

from typing import Any

import torch

from pretrain.model.architectures import family_of


def keep_causal_under_padding(model: Any) -> None:
    family = family_of(model.config)
    if family and not family.causal and getattr(model.config, "is_causal", False):
        model.base_model.register_forward_pre_hook(_with_causal_mask, with_kwargs=True)


def _with_causal_mask(body: Any, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    if (mask := options.get("attention_mask")) is None:
        return None
    is_real, positions = mask.bool()[:, None, None, :], torch.arange(mask.shape[1], device=mask.device)
    distances = positions[:, None] - positions
    masks = causal = is_real & (distances >= 0)
    if window := getattr(body.config, "sliding_window", None):
        # A sliding window needs its mask once the text is as long as it.
        sliding = torch.where(is_real.sum(-1, keepdim=True) < window, causal, is_real & (distances.abs() <= window))
        masks = {"full_attention": causal, "sliding_attention": sliding}
    return arguments, options | {"attention_mask": masks}
