"""Writing weights as a stock Hugging Face model."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pretrain.errors import RunFailed
from pretrain.model.loading import longest_input, new_model

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


def with_weights(config: "PreTrainedConfig", weights: Mapping[str, Tensor]) -> "PreTrainedModel":
    """A stock model around the very tensors given. Tied weights may come under any one of their names."""
    with torch.device("meta"):
        model = new_model(config)
    tied: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        tied.setdefault(id(parameter), []).append(name)
    for names in tied.values():
        parameter = torch.nn.Parameter(next(weights[name] for name in names if name in weights))
        for name in names:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, parameter)
    return model


def write_model(
    folder: Path, config: "PreTrainedConfig", weights: Mapping[str, Tensor], tokenizer: "PreTrainedTokenizerBase"
) -> None:
    for name, weight in weights.items():
        if not weight.isfinite().all():
            raise RunFailed(f"The weight {name} is not finite, so no model was written; resume with a lower --lr")
    with_weights(config, weights).save_pretrained(folder)
    tokenizer = copy.copy(tokenizer)
    tokenizer.model_max_length = longest_input(config)
    tokenizer.save_pretrained(folder)
    # safetensors makes its files private, whatever the umask says.
    for path in folder.glob("*.safetensors"):
        path.chmod((folder / "config.json").stat().st_mode)
