"""Merging defaults, a --config file and the command line into one set of flags."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pretrain.config.flags import DEFAULT_DATASET, DEFAULT_DATASET_CONFIG, Flags
from pretrain.config.paths import absolute_if_local, with_absolute_paths
from pretrain.config.spec import Resume, parse_values, specs_of
from pretrain.errors import UsageError

SIZE_FLAGS = ("num_layers", "num_heads", "h_dim", "ff_dim")
_FROM_THE_MODEL = ("arch", "model_size", *SIZE_FLAGS, "dropout", "max_seq_length")

# Giving the flag on the left drops the lower levels' values of those on the right.
_DROPS = {
    "dataset": ("dataset_config", "dataset_weights", "text_column", "encoding", "documents"),
    "tokenizer": ("new_tokenizer", "vocab_size"),
    "new_tokenizer": ("tokenizer",),
    "init_from": (*_FROM_THE_MODEL, "tokenizer", "new_tokenizer", "vocab_size"),
    "num_iterations": ("epochs",),
    "epochs": ("num_iterations",),
    "batch_size": ("tokens_per_batch",),
    "tokens_per_batch": ("batch_size", "global_batch_size"),
    "gradient_accumulation_steps": ("global_batch_size",),
    "global_batch_size": ("gradient_accumulation_steps",),
}

# In an hparams.json, the flags on the right only echo what the one on the left decided.
_DERIVED = {
    "epochs": ("num_iterations",),
    "tokens_per_batch": ("batch_size",),
    "global_batch_size": ("gradient_accumulation_steps",),
    "init_from": ("arch", *SIZE_FLAGS),
}


@dataclass(frozen=True)
class Request:
    """The flags that the user gave, on the command line or in a file, parsed."""

    given: dict[str, Any]

    def flags(self) -> Flags:
        """The flags of a new run."""
        values = {"dataset": absolute_if_local(DEFAULT_DATASET), **self.given}
        is_default_dataset = values["dataset"] in (DEFAULT_DATASET, absolute_if_local(DEFAULT_DATASET))
        values.setdefault("dataset_config", DEFAULT_DATASET_CONFIG if is_default_dataset else None)
        if values.get("new_tokenizer"):
            values.setdefault("tokenizer", None)
        elif not values.get("tokenizer"):
            values["tokenizer"] = values.get("init_from") or Flags.tokenizer
        return Flags(**values)


def read_request(values: Mapping[str, Any]) -> Request:
    command_line = with_absolute_paths(parse_values(Flags, values))
    levels = [_read_config(Path(command_line["config"]))] if command_line.get("config") else []
    levels.append(command_line)
    arch = next((level["arch"] for level in reversed(levels) if level.get("arch")), Flags.arch)
    given: dict[str, Any] = {}
    for level in levels:
        for name in level.keys() & _DROPS.keys():
            if level[name] is not None:
                given = {key: value for key, value in given.items() if key not in _DROPS[name]}
        given |= sizes(level.get("model_size"), arch) | level
    return Request(given)


def sizes(model_size: str | None, arch: str | None) -> dict[str, int]:
    if model_size is None:
        return {}
    table = yaml.safe_load(Path(__file__).with_name("sizes.yaml").read_bytes())
    return dict((table["common"] | table.get(arch, {}))[model_size])


def read_mapping(path: Path, flag: str) -> dict[str, Any]:
    """Read a JSON or YAML file that holds names and values."""
    try:
        content = path.read_bytes()
        try:
            values = json.loads(content)
        except ValueError:
            if path.suffix.lower() == ".json":
                raise
            # Scalars stay text, since YAML's own typing turns 007 into 7 and `no` into false.
            values = yaml.load(content, Loader=yaml.BaseLoader) or {}
    except OSError as error:
        raise UsageError(f"{flag} {path} can't be read: {error.strerror}; check the path") from None
    except (ValueError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())
        raise UsageError(f"{flag} {path} is not valid JSON or YAML: {cause}; mend it and save it as UTF-8") from None
    if not isinstance(values, dict):
        raise UsageError(f"{flag} {path} must hold names and values, not a {type(values).__name__}")
    return values


def _read_config(path: Path) -> dict[str, Any]:
    values = {name: None if value in ("", "~") else value for name, value in read_mapping(path, "--config").items()}
    if values.pop("format_version", None) is not None:
        ignored = {name for name, spec in specs_of(Flags).items() if spec.resume is Resume.PER_JOB}
        ignored |= {name for cause, names in _DERIVED.items() if values.get(cause) for name in names}
        values = {name: value for name, value in values.items() if name not in ignored and value is not None}
    try:
        parsed = with_absolute_paths(parse_values(Flags, values))
    except UsageError as error:
        raise UsageError(f"In --config {path}: {error}") from None
    if parsed.pop("config", None):
        raise UsageError(f"--config {path} names another config file; put all the flags in one")
    return parsed
