"""A run's model is new, or comes from --init_from, or from the copy of its config and tokenizer in the run."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from loguru import logger
from torch import Tensor, nn

from pretrain import files
from pretrain.config.flags import Flags, ModelFlags, ModelOverrides
from pretrain.data.reading import Corpus
from pretrain.data.sources import log_length_change, tokenizer_for, with_added_tokens
from pretrain.data.tokenization import first_changed_token, load_tokenizer, save_tokenizer, tokenizer_fingerprint
from pretrain.errors import UsageError
from pretrain.experiment import layout
from pretrain.experiment.directory import RunDirectory
from pretrain.model.adaptation.decoder import source_model
from pretrain.model.adaptation.positions import with_length
from pretrain.model.adaptation.sizes import with_sizes
from pretrain.model.adaptation.source import own_tokenizer
from pretrain.model.adaptation.vocabulary import with_vocabulary
from pretrain.model.architectures import architecture_of, family_of, token_settings
from pretrain.model.loading import hf_models, source_settings
from pretrain.model.loading.config_keys import IS_PACKED, unknown_keys
from pretrain.model.loading.pretrained import StoredModel


@dataclass(frozen=True)
class ModelSpec:
    """A spec is all that defines a model but its weights."""

    config: Any
    tokenizer: Any
    flag_values: dict[str, Any] = field(default_factory=dict)  # those that the model decides, such as its sizes


def from_pretrained(flags: Flags, overrides: ModelOverrides, corpora: list[Corpus]) -> ModelSpec:
    """Take --init_from's model for further pretraining, at the size, length and vocabulary that the flags ask for."""
    stored = source_model(flags)
    tokenizer_name, length, is_causal = str(flags.tokenizer), flags.max_seq_length, hf_models.is_causal(stored.config)
    if is_causal and getattr(stored.config, "is_causal", None) is False:
        raise UsageError(
            f"{stored.what} has is_causal false, so it would see each token that it is to predict; remove that key "
            "from its config.json"
        )
    _resized_config(stored, flags, overrides)  # bad flags are refused before any weights are read
    stored.settle_path("AutoModelForCausalLM" if is_causal else "AutoModelForMaskedLM")
    config = _resized_config(stored, flags, overrides)
    source_settings.record(config, stored, length if flags.extend_positions else 0)
    vars(config).pop(layout.INPUTS, None)  # else `predict` would take the result for the fine-tuned model
    if tokenizer_name == flags.init_from and not flags.add_tokens:
        return adopt(config, stored.tokenizer, flags, overrides, length)
    if flags.new_tokenizer or tokenizer_name == flags.init_from:
        old = stored.tokenizer
        tokenizer = tokenizer_for(flags, corpora) if flags.new_tokenizer else with_added_tokens(old, flags, corpora)
    else:
        old = own_tokenizer(stored, named := load_tokenizer(tokenizer_name))
        tokenizer = with_added_tokens(named, flags, corpora)
    config = with_vocabulary(config, old, tokenizer, stored.what)
    if old.get_vocab() != tokenizer.get_vocab():
        log_length_change(old, tokenizer, corpora)
    return adopt(config, tokenizer, flags, overrides, length)


def planned(flags: Flags, overrides: ModelOverrides) -> ModelSpec:
    """Size the model of `from_pretrained` without reading any text. The tokenizer is not the run's, if that is new."""
    stored = source_model(flags)
    config = _resized_config(stored, flags, overrides)
    tokenizer = stored.tokenizer if flags.tokenizer in (None, flags.init_from) else load_tokenizer(str(flags.tokenizer))
    config = with_vocabulary(config, own_tokenizer(stored, tokenizer), tokenizer, stored.what)
    spec = adopt(config, tokenizer, flags, overrides, flags.max_seq_length)
    config.vocab_size += flags.add_tokens or 0
    if flags.new_tokenizer:
        config.vocab_size, config.pad_token_id = flags.vocab_size, 1
    return spec


def _resized_config(stored: StoredModel, flags: Flags, overrides: ModelOverrides) -> Any:
    """Apply --shrink and --extend_positions, and refuse what contradicts the result. This needs no text."""
    config = with_sizes(stored.config, asdict(overrides), stored.what) if flags.shrink else stored.config
    if flags.extend_positions:
        if overrides.max_seq_length is None:
            raise UsageError("--extend_positions needs the new length; give --max_seq_length")
        config = with_length(config, flags.max_seq_length, stored.what)
    _settled_flags(config, flags, overrides)
    return config


def _settled_flags(config: Any, flags: ModelFlags, overrides: ModelOverrides) -> dict[str, Any]:
    """Return the architecture and the sizes, and refuse the flags that contradict the model."""
    family, longest = family_of(config), hf_models.longest_input(config)
    values = {"arch": family.name if family else None, **hf_models.size_flags(config)}
    for name, value in values.items():
        if (asked := getattr(overrides, name)) not in (None, value):
            origin = f" (from --model_size {flags.model_size})" if flags.model_size and name != "arch" else ""
            raise UsageError(
                f"--{name} {asked}{origin} contradicts --init_from {flags.init_from}, which has "
                f"{value or config.model_type}; drop the flag"
                + (", or add --shrink to cut a smaller model" if name != "arch" and asked < value else "")
            )
    if (overrides.max_seq_length or 0) > longest:
        raise UsageError(
            f"--max_seq_length {overrides.max_seq_length} is beyond the {longest} positions of --init_from "
            f"{flags.init_from}; give {longest} or less, or add --extend_positions"
        )
    return values if architecture_of(config) else values | {"arch": None}


def adopt(config: Any, tokenizer: Any, flags: ModelFlags, overrides: ModelOverrides, max_seq_length: int) -> ModelSpec:
    """Fit a stored model's config to the tokenizer and to --dropout, and refuse the flags that contradict it."""
    values, longest = _settled_flags(config, flags, overrides), hf_models.longest_input(config)
    dropout = next((float(getattr(config, key)) for key in hf_models.dropout_keys(config)), 0.0)
    if overrides.dropout is not None:
        hf_models.with_dropout(config, dropout := overrides.dropout)
    config.vocab_size = max(config.vocab_size, token_settings(tokenizer)["vocab_size"])
    if architecture_of(config) is None:
        keys = unknown_keys(config, family.causal) if (family := family_of(config)) else []
        kind = f"{config.model_type} models" + (f" whose config has {', '.join(keys)}" if keys else "")
        logger.warning(f"{kind} train on padded batches, which is slower than the unpadded path")
    values |= {"max_seq_length": min(max_seq_length, longest), "dropout": dropout}
    return ModelSpec(config, tokenizer, values)


def store(run: Path, spec: ModelSpec) -> str:
    """Keep in the run what a resume needs of the model, and return the checksum of the tokenizer's files."""
    save_tokenizer(spec.tokenizer, run / layout.TOKENIZER)
    spec.config.to_json_file(run / layout.MODEL_CONFIG, use_diff=False)
    return _checksum(run / layout.TOKENIZER)


def from_run(run: RunDirectory, tokenizer_name: str | None = None) -> ModelSpec:
    """Read the run's own copy. A tokenizer that is named anew, or is still at hand, must be the same."""
    folder, flags = run.path / layout.TOKENIZER, run.read_flags()
    if _checksum(folder) != run.read_metadata().tokenizer_files:
        raise UsageError(f"The run's tokenizer, {folder}, has changed since the run began; restore it from a copy")
    with run.reading(layout.MODEL_CONFIG) as values:
        config = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)
    if flags.arch and not architecture_of(config):  # a run keeps the path that it began on
        setattr(config, IS_PACKED, True)
    tokenizer, name = load_tokenizer(str(folder), "The run's tokenizer"), tokenizer_name
    is_checked = name and name != flags.init_from and (name != flags.tokenizer or os.path.isdir(name))
    if is_checked and not _is_origin(load_tokenizer(str(name)), tokenizer, bool(flags.add_tokens)):
        raise UsageError(
            f"--tokenizer {name} is not the one that this run began with, and a model can't change its tokens; "
            f"give the run's own copy, --tokenizer {folder}"
        )
    return ModelSpec(config, tokenizer)


def _is_origin(named: Any, own: Any, was_extended: bool) -> bool:
    if was_extended:
        return first_changed_token(named, own) is None
    return tokenizer_fingerprint(named) == tokenizer_fingerprint(own)


def _checksum(folder: Path) -> str:
    return files.digest([(path.name, files.checksum(path)) for path in sorted(folder.glob("[!.]*")) if path.is_file()])


def init_weights(config: Any, seed: int, token_counts: np.ndarray | None = None) -> Iterator[tuple[str, Tensor]]:
    """Yield the stock initialisation one layer at a time, so that no rank needs room for the whole model.

    `token_counts` set the output bias to the log of the unigram distribution.
    """
    with torch.device("meta"):
        model = hf_models.new_model(config)
    prefix, stack = next((name, x) for name, x in model.named_modules() if isinstance(x, nn.ModuleList))
    layers = list(stack)
    del stack[:]
    torch.manual_seed(seed)
    model.to_empty(device="cpu").apply(model._init_weights).tie_weights()
    if token_counts is not None:
        smoothed = token_counts + 0.5
        model.get_output_embeddings().bias.data.copy_(torch.from_numpy(np.log(smoothed / smoothed.sum())))
    yield from ((name, weight.data) for name, weight in model.named_parameters())
    model.to("meta")
    for number, layer in enumerate(layers):
        layer.to_empty(device="cpu").apply(model._init_weights)
        yield from ((name, weight.data) for name, weight in layer.named_parameters(f"{prefix}.{number}"))
        layer.to("meta")
