"""This module makes and saves stock Hugging Face models, and reads what the trainer needs from their configs."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.initialization import no_init_weights

from pretrain.config.flags import ModelFlags
from pretrain.config.levels import SIZE_FLAGS
from pretrain.data.tokenization import save_tokenizer
from pretrain.errors import RunDiverged
from pretrain.experiment.layout import INPUTS
from pretrain.model.architectures import USUAL_LENGTH, architecture_named, family_of
from pretrain.model.loading.causal_encoder import keep_causal_under_padding
from pretrain.model.loading.portable_config import make_portable

_USUAL_DROPOUT_KEYS = (
    *("hidden_dropout_prob", "attention_probs_dropout_prob", "dropout", "attention_dropout"),
    *("dropout_rate", "summary_last_dropout"),
)
# These count only where a model has turned them on.
_OPTIONAL_DROPOUT_KEYS = (
    *("classifier_dropout", "classifier_dropout_prob", "cls_dropout", "pooler_dropout", "qa_dropout"),
    *("seq_classif_dropout", "activation_dropout"),
)
_NO_LIMIT = 10**30  # as transformers' tokenizers write it


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence the reports and bars of transformers, which repeat what is checked and said here."""
    settings = transformers.utils.logging
    verbosity, has_bars = settings.get_verbosity(), settings.is_progress_bar_enabled()
    settings.set_verbosity_error()
    settings.disable_progress_bar()
    try:
        yield
    finally:
        settings.set_verbosity(verbosity)
        if has_bars:
            settings.enable_progress_bar()


def is_causal(config: Any) -> bool:
    architecture = family_of(config)
    return bool(architecture and architecture.causal)


def new_config(flags: ModelFlags, tokenizer: Any, max_seq_length: int = USUAL_LENGTH) -> Any:
    config = architecture_named(str(flags.arch)).configure(flags, max(USUAL_LENGTH, max_seq_length), tokenizer)
    return with_dropout(config, flags.dropout)


def new_model(config: Any, auto_class: str | None = None) -> Any:
    """Make a randomly initialised model of an Auto class: by default, the config's language model."""
    auto_class = auto_class or ("AutoModelForCausalLM" if is_causal(config) else "AutoModelForMaskedLM")
    model = getattr(transformers, auto_class).from_config(copy.deepcopy(config), dtype=torch.float32)
    keep_causal_under_padding(model)
    return model


def empty_model(config: Any, auto_class: str | None = None) -> Any:
    """Make a model whose weights are yet to be filled in."""
    with no_init_weights():
        model = new_model(config, auto_class)
    model.tie_weights()
    return model.requires_grad_()


def filled_model(config: Any, weights: Mapping[str, Tensor]) -> Any:
    """Make the config's language model, in evaluation mode, of these very tensors."""
    model = empty_model(config)
    for name, parameter in model.named_parameters():
        assert parameter.shape == weights[name].shape, name
        parameter.data = weights[name]
    return model.eval()


def weights_sized_by(config: Any, key: str) -> list[str]:
    """Name the weights that have a row for each of something that the config counts, such as `vocab_size`."""
    larger = copy.deepcopy(config)
    setattr(larger, key, getattr(config, key) + 1)
    with torch.device("meta"):
        before, after = (dict(empty_model(x).named_parameters()) for x in (config, larger))
    return [name for name, weight in before.items() if len(after[name]) == len(weight) + 1]


def longest_input(config: Any) -> int:
    if architecture := family_of(config):
        return architecture.longest(config)
    positions = getattr(config, "max_position_embeddings", -1)
    # The positions of XLNet, T5 and DeBERTa-v3 are relative.
    if positions < 0 or not getattr(config, "position_biased_input", True):
        return _NO_LIMIT
    # RoBERTa's relatives keep two positions for padding: 514 for 512 tokens.
    return int(positions - 2 if positions % 64 == 2 else positions)


def dropout_keys(config: Any) -> list[str]:
    architecture = family_of(config)
    keys = [key for key in (architecture.dropout_keys if architecture else _USUAL_DROPOUT_KEYS) if hasattr(config, key)]
    return keys + [key for key in _OPTIONAL_DROPOUT_KEYS if getattr(config, key, None)]


def with_dropout(config: Any, rate: float) -> Any:
    for key in dropout_keys(config):
        setattr(config, key, rate)
    return config


def size_flags(config: Any) -> dict[str, int]:
    ff_keys = ("intermediate_size", "n_inner", "hidden_dim", "d_inner", "d_ff", "encoder_ffn_dim")
    ff_dim = next(filter(None, (getattr(config, key, None) for key in ff_keys)), 4 * config.hidden_size)
    sizes = (config.num_hidden_layers, config.num_attention_heads, config.hidden_size, ff_dim)
    return dict(zip(SIZE_FLAGS, sizes, strict=True))


def write_model(folder: Path, empty: Any, weights: Mapping[str, Tensor], tokenizer: Any) -> None:
    """Fill `empty` with the weights and save it. Tied weights come under their first name."""
    for name, weight in weights.items():
        if not weight.isfinite().all():
            raise RunDiverged(f"The weight {name} is not finite, so no model was written; resume with a lower --lr")
    for name, parameter in empty.named_parameters():
        parameter.data = weights[name]
    empty.save_pretrained(folder)
    make_portable(folder / "config.json")
    tokenizer = copy.copy(tokenizer)
    if (longest := longest_input(empty.config)) < _NO_LIMIT:
        tokenizer.model_max_length = longest
    else:  # or `truncation=True` would cut nothing
        tokenizer.model_max_length = max(USUAL_LENGTH, getattr(empty.config, INPUTS, {}).get("max_seq_length", 0))
    save_tokenizer(tokenizer, folder)
    # safetensors makes its files private, whatever the umask says.
    for path in folder.glob("*.safetensors"):
        path.chmod((folder / "config.json").stat().st_mode)
