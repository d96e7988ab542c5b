"""The defaults, a --config file and the command line are merged here, in that order of precedence."""

import functools
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pretrain.config.flags import DEFAULT_DATASET, DEFAULT_DATASET_CONFIG, Flags, ObjectiveFlags
from pretrain.config.paths import absolute_if_local, with_absolute_paths
from pretrain.config.scaling import for_size
from pretrain.config.spec import Resume, parse_values, specs_of
from pretrain.errors import UsageError

SIZE_FLAGS = ("num_layers", "num_heads", "h_dim", "ff_dim")
FROM_SCRATCH_FLAGS = ("frequency_bias", "attention_window", *specs_of(ObjectiveFlags))
_ADAPTATIONS = ("add_tokens", "bidirectional", "shrink", "extend_positions")
_TOKENIZER_FLAGS = ("tokenizer", "new_tokenizer", "vocab_size")
_FROM_THE_MODEL = ("arch", "model_size", *SIZE_FLAGS, "dropout", "max_seq_length")

# Giving the flag on the left drops the lower levels' values of those on the right.
_DROPS = {
    "dataset": (
        "dataset_config",
        "dataset_weights",
        "text_column",
        "columns",
        "ignore_columns",
        "summary_list",
        "encoding",
        "documents",
        "reader_version",
    ),
    "tokenizer": ("new_tokenizer", "vocab_size"),
    "new_tokenizer": ("tokenizer", "add_tokens"),
    "teacher": ("sampled_vocabulary", *specs_of(ObjectiveFlags)),
    "init_from": (*_FROM_THE_MODEL, *_TOKENIZER_FLAGS, "recipe", *FROM_SCRATCH_FLAGS, *_ADAPTATIONS),
    "widen_from": ("widen_within",),
    "widen_until": ("widen_within",),
    "num_iterations": ("epochs",),
    "epochs": ("num_iterations",),
    "batch_size": ("tokens_per_batch",),
    "tokens_per_batch": ("batch_size", "global_batch_size"),
    "gradient_accumulation_steps": ("global_batch_size",),
    "global_batch_size": ("gradient_accumulation_steps", "tokens_per_batch"),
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
    """A request holds the parsed flags that the user gave, on the command line or in a file."""

    typed: dict[str, Any]
    given: dict[str, Any]  # the same, with --recipe and --model_size expanded
    flags_class: type[Flags] = Flags

    def flags(self) -> Flags:
        """Build the flags of a new run."""
        values = {"dataset": absolute_if_local(DEFAULT_DATASET), **self.given}
        is_default_dataset = values["dataset"] in (DEFAULT_DATASET, absolute_if_local(DEFAULT_DATASET))
        values.setdefault("dataset_config", DEFAULT_DATASET_CONFIG if is_default_dataset else None)
        if values.get("new_tokenizer"):
            values.setdefault("tokenizer", None)
        elif not values.get("tokenizer"):
            values["tokenizer"] = values.get("init_from") or values.get("teacher") or Flags.tokenizer
        if values.get("train_minutes"):
            values.setdefault("num_iterations", None)
            values.setdefault("lr_schedule", "wsd")
        if values.get("tokens_per_batch") and "tokens_per_batch" not in self.typed:
            # A recipe's budget must hold the user's longest sequence.
            values["tokens_per_batch"] = max(values["tokens_per_batch"], values.get("max_seq_length", 0))
        return self.flags_class(**values)

    def with_values(self, values: dict[str, Any]) -> "Request":
        return Request(self.typed | values, overridden(self.given, values) | self.typed | values, self.flags_class)


def read_request(values: Mapping[str, Any], flags_class: type[Flags] = Flags) -> Request:
    command_line = with_absolute_paths(parse_values(flags_class, values))
    config = command_line.get("config")
    in_file, is_expanded = _read_config(Path(config), flags_class) if config else ({}, False)
    typed = overridden(in_file, command_line)
    arch, size = typed.get("arch"), typed.get("model_size")
    if not typed.get("init_from"):
        arch = arch or _recipe(typed.get("recipe"), [], size).get("arch")
    optimizer = typed.get("optimizer") or _recipe(typed.get("recipe"), [arch], size).get("optimizer")
    given: dict[str, Any] = {}
    for level in (in_file, command_line):
        if not (level is in_file and is_expanded):
            recipe = typed.get("recipe") if "recipe" in level else None
            if typed.get("init_from"):
                # This part joins the level, since --init_from would drop its dropout from a lower one.
                own = {name: value for name, value in level.items() if name != "init_from"}
                level = overridden(_recipe_for_going_on(recipe, bool(typed.get("shrink"))), own) | level
            else:
                tuned = _recipe(recipe, [arch, f"{arch} with {optimizer}"], size)
                given = overridden(given, tuned and tuned | for_size(tuned, sizes(size, arch) | typed, optimizer))
            level = sizes(level.get("model_size"), arch) | level
        given = overridden(given, level)
    return Request(typed, given, flags_class)


def overridden(lower: dict[str, Any], level: dict[str, Any]) -> dict[str, Any]:
    """Lay a level over the lower ones, and drop their values that depend on one of its flags."""
    dropped = {name for cause, names in _DROPS.items() if level.get(cause) is not None for name in names}
    return {name: value for name, value in lower.items() if name not in dropped} | level


def sizes(model_size: str | None, arch: str | None) -> dict[str, int]:
    if model_size is None:
        return {}
    table = _data_file("sizes.yaml")
    return dict((table["common"] | table.get(arch, {}))[model_size])


def _recipe(name: str | None, parts: list[str | None], model_size: str | None) -> dict[str, Any]:
    recipe = _data_file("recipes.yaml").get(name)
    if recipe is None:
        return {}
    values: dict[str, Any] = {}
    for part in (recipe.get(key, {}) for key in ["common", *parts]):
        values |= part.get("flags", {}) | part.get(model_size, {})
    return parse_values(Flags, values)


def _recipe_for_going_on(name: str | None, is_cut: bool) -> dict[str, Any]:
    part = _data_file("recipes.yaml").get(name, {}).get("init_from")
    return parse_values(Flags, part["flags"] | (part["shrink"] if is_cut else {})) if part else {}


@functools.cache
def _data_file(name: str) -> dict[str | None, Any]:
    return dict(yaml.safe_load(Path(__file__).with_name(name).read_bytes()))


def read_mapping(path: Path, flag: str) -> dict[str, Any]:
    """Read a JSON or YAML file that holds names and values."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for name, count in Counter(name for name, _ in pairs).items():
            if count > 1:
                raise UsageError(f"{flag} {path} has {name} more than once; keep one")
        return dict(pairs)

    try:
        content = path.read_bytes()
        try:
            values = json.loads(content, object_pairs_hook=without_repeats)
        except ValueError:
            if path.suffix.lower() == ".json":
                raise
            # Scalars stay text, since YAML's own typing turns 007 into 7 and `no` into false.
            values = yaml.load(content, Loader=yaml.BaseLoader) or {}
    except OSError as error:
        raise UsageError(f"{flag} {path} can't be read: {error.strerror}; check the path") from None
    except (ValueError, yaml.YAMLError) as error:
        # YAML's own message quotes a piece of the line, which may be part of a secret.
        mark = getattr(error, "problem_mark", None)
        cause = f"{getattr(error, 'problem', '')} at line {mark.line + 1}" if mark else " ".join(str(error).split())
        raise UsageError(f"{flag} {path} is not valid JSON or YAML: {cause}; mend it and save it as UTF-8") from None
    if not isinstance(values, dict):
        raise UsageError(f"{flag} {path} must hold names and values, not a {type(values).__name__}")
    return values


def _read_config(path: Path, flags_class: type[Flags]) -> tuple[dict[str, Any], bool]:
    """Return the file's flags, and whether it is a run's hparams.json, whose recipe and size are expanded already."""
    values = {name: None if value in ("", "~") else value for name, value in read_mapping(path, "--config").items()}
    is_of_a_run = values.pop("format_version", None) is not None
    if is_of_a_run:
        ignored = {name for name, spec in specs_of(Flags).items() if spec.resume is Resume.PER_JOB}
        ignored |= {name for cause, names in _DERIVED.items() if values.get(cause) for name in names}
        ignored -= set(SIZE_FLAGS) if values.get("shrink") else set()
        values = {name: value for name, value in values.items() if name not in ignored and value is not None}
    try:
        parsed = with_absolute_paths(parse_values(flags_class, values))
    except UsageError as error:
        raise UsageError(f"In --config {path}: {error}") from None
    if parsed.pop("config", None):
        raise UsageError(f"--config {path} names another config file; put all the flags in one")
    return parsed, is_of_a_run
