"""These checks cover the rules that span several flags, and what a resume may change."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pretrain.config.flags import DataFlags, Flags, ObjectiveFlags, RunFlags
from pretrain.config.levels import FROM_SCRATCH_FLAGS
from pretrain.config.paths import absolute, modules_in, split_sources
from pretrain.config.spec import Resume, show, specs_of
from pretrain.errors import UsageError

_EITHER_OR = (
    ("num_iterations", "epochs"),
    ("batch_size", "tokens_per_batch"),
    ("global_batch_size", "tokens_per_batch"),
    ("tokenizer", "new_tokenizer"),
    ("add_tokens", "new_tokenizer"),
)


def architecture_names() -> list[str]:
    """List the architectures by their files' names, so that a flag is checked without importing torch."""
    return modules_in("model/architectures")


def check_directories(flags: RunFlags) -> None:
    if bool(flags.checkpoint_dir) == bool(flags.load_checkpoint_dir):
        raise UsageError(
            "Give exactly one of --checkpoint_dir DIR, to start a run under DIR, and --load_checkpoint_dir RUN, "
            "to resume a run"
        )
    name = flags.run_name
    if name and (os.sep in name or name.startswith(".") or len(os.fsencode(name)) > 200):
        raise UsageError(f"--run_name {name} must be a short, plain folder name; its parent goes in --checkpoint_dir")
    if flags.fork_step is not None and not flags.fork_from and not flags.load_checkpoint_dir:
        raise UsageError("--fork_step names a checkpoint of the run that --fork_from names; give that too")
    if flags.auto_resume and flags.checkpoint_dir and not name:
        raise UsageError("--auto_resume needs --run_name NAME, by which it finds the run")


def check_alternatives(given: Mapping[str, Any]) -> None:
    for first, second in _EITHER_OR:
        if given.get(first) is not None and given.get(second) is not None:
            raise UsageError(f"--{first} and --{second} exclude each other; give only one")


def check_flags(flags: Flags) -> None:
    check_replace_probs(flags.random_replace_prob, flags.unmask_replace_prob)
    source_weights(flags)
    if flags.arch not in architecture_names() and not (flags.init_from and flags.arch is None):
        raise UsageError(f"--arch {flags.arch} is unknown; choose from {', '.join(architecture_names())}")
    if not flags.init_from:
        check_heads(flags.h_dim, flags.num_heads)
    if flags.min_lr > flags.lr:
        raise UsageError(f"--min_lr {flags.min_lr} is above --lr {flags.lr}; lower it")
    if flags.warmup > 1 and not flags.warmup.is_integer():
        raise UsageError(f"--warmup {flags.warmup} must be a whole number of steps, or a share of the run below 1")
    if not (flags.num_iterations or flags.epochs or flags.train_minutes):
        raise UsageError("The run has no length; give --num_iterations, --epochs or --train_minutes")
    if flags.widen_from > flags.widen_until:
        raise UsageError(f"--widen_from {flags.widen_from} is after --widen_until {flags.widen_until}; lower it")
    _check_adaptation(flags)
    _check_objectives(flags)
    if flags.fixed_shapes and not flags.tokens_per_batch:
        raise UsageError("--fixed_shapes pads each batch to a budget of tokens; give --tokens_per_batch, or drop it")
    if flags.epochs and flags.streaming:
        raise UsageError("--epochs needs the corpus's size, which --streaming doesn't know; give --num_iterations")
    for name in ("patience", "eval_suite"):
        if getattr(flags, name) and not flags.validation_interval:
            raise UsageError(f"--{name} goes by validations, but --eval_every 0 turns them off; drop one of the two")


def _check_adaptation(flags: Flags) -> None:
    for name in FROM_SCRATCH_FLAGS if flags.init_from else ():
        if getattr(flags, name) != getattr(Flags, name):
            raise UsageError(
                f"--{name} {show(getattr(flags, name))} is for training from scratch, and would undo what --init_from "
                "brings; drop one of the two"
            )
    if flags.bidirectional and not flags.init_from:
        raise UsageError("--bidirectional makes an encoder of a decoder; name that with --init_from")
    if flags.next_token_fraction not in (0, Flags.next_token_fraction) and not flags.bidirectional:
        raise UsageError("--next_token_fraction is for --bidirectional; give that too, or drop it")
    if flags.bidirectional and flags.teacher and flags.next_token_fraction:
        raise UsageError("--teacher predicts each mask in its own place, so give --next_token_fraction 0 with it")
    if flags.frequency_bias and flags.arch == "eurobert":
        raise UsageError("--frequency_bias sets the output bias, and --arch eurobert has none; drop one of the two")
    if flags.shrink and not flags.init_from:
        raise UsageError("--shrink cuts a smaller model from a trained one; name that with --init_from")
    if flags.extend_positions and not (flags.init_from or flags.teacher or flags.fork_from):
        raise UsageError("--extend_positions is for --init_from; a new model needs only --max_seq_length")
    if flags.teacher and flags.sampled_vocabulary:
        raise UsageError("--teacher scores the whole vocabulary, so --sampled_vocabulary would save nothing; drop it")


def _check_objectives(flags: Flags) -> None:
    for name in (name for name in specs_of(ObjectiveFlags) if getattr(flags, name)):
        if flags.arch != "modernbert":
            raise UsageError(f"--{name} works with --arch modernbert only, not {flags.arch}; drop one of the two")
        if flags.teacher:
            raise UsageError(f"--{name} has an objective that --teacher can't teach; drop one of the two")


def can_compile(flags: Flags, stage: int) -> bool:
    return flags.arch is not None and stage < 3 and flags.tensor_parallel == 1


def check_combinations(flags: Flags, stage: int) -> None:
    """Refuse what shows only once --init_from has settled the architecture and the ZeRO stage is known."""
    for name in ("compile", "fixed_shapes", "gradient_checkpointing", "sampled_vocabulary"):
        if getattr(flags, name) not in (False, None, "auto") and flags.arch is None:
            raise UsageError(f"--{name} works with {', '.join(architecture_names())} models only; drop it")
    if flags.compile is True and not can_compile(flags, stage):
        raise UsageError(
            "--compile can't see through the hooks that ZeRO stage 3 and --tensor_parallel put into each layer; drop it"
        )
    if flags.tensor_parallel == 1:
        return
    wording = f"--tensor_parallel {flags.tensor_parallel}"
    if flags.arch not in ("roberta", "bert"):
        raise UsageError(f"{wording} can split RoBERTa and BERT models only; drop it, or save memory with ZeRO stage 3")
    if flags.num_heads % flags.tensor_parallel or flags.ff_dim % flags.tensor_parallel:
        raise UsageError(f"{wording} must divide --num_heads {flags.num_heads} and --ff_dim {flags.ff_dim}; change it")
    if stage > 1:
        raise UsageError(f"{wording} works under ZeRO stages 0 and 1, not {stage}; try --ds_config zero1")
    if flags.optimizer == "muon":
        raise UsageError(f"{wording} cuts up the matrices that --optimizer muon needs whole; drop one of the two")


def check_replace_probs(random_replace_prob: float, unmask_replace_prob: float) -> None:
    if random_replace_prob + unmask_replace_prob > 1 + 1e-9:
        raise UsageError(
            f"--random_replace_prob {random_replace_prob} and --unmask_replace_prob {unmask_replace_prob} are shares "
            "of the chosen tokens, but add up to more than 1; lower one"
        )


def check_heads(h_dim: int, num_heads: int) -> None:
    if h_dim % num_heads:
        below = h_dim // num_heads * num_heads
        nearest = " or ".join(str(size) for size in (below, below + num_heads) if size)
        raise UsageError(f"--h_dim {h_dim} is not a multiple of --num_heads {num_heads}; try {nearest}")


def source_weights(flags: DataFlags) -> list[float] | None:
    """Return each source's fraction of the tokens, or None when they mix by their sizes."""
    if flags.dataset_weights is None:
        return None
    count = len(split_sources(flags.dataset))
    try:
        weights = [float(part) for part in flags.dataset_weights.split(",")]
    except ValueError:
        weights = []
    if len(weights) != count or not all(0 < weight < math.inf for weight in weights):
        raise UsageError(
            f"--dataset_weights {flags.dataset_weights} must be one positive number for each source in --dataset, "
            f"which names {count}; separate them with commas, as in 0.8,0.2"
        )
    return [weight / sum(weights) for weight in weights]


def resumed_flags(stored: Flags, given: Mapping[str, Any]) -> Flags:
    """Apply what is safe to change, and refuse the rest by name.

    Batch flags are left as first requested. Flags that locate the data apply, and the content is checked later.
    """
    specs = specs_of(type(stored))  # type: ignore[arg-type]
    changed = changed_flags(stored, given)
    refused = [name for name in changed if specs[name].resume is Resume.FIXED]
    if "dataset_weights" in refused and stored.dataset_weights and _same_weights(stored, changed["dataset_weights"]):
        refused.remove("dataset_weights")
    if refused:
        differences = "; ".join(f"--{x} {show(changed[x])} (the run has {show(getattr(stored, x))})" for x in refused)
        raise UsageError(
            f"A resumed run can't change {differences}. Leave that out, or start a new run: --config takes this "
            "run's hparams.json, --init_from its weights, and --fork_from a whole checkpoint"
        )
    applied = {x: value for x, value in changed.items() if specs[x].resume in (Resume.FREE, Resume.BY_CONTENT)}
    if "dataset" in applied and "dataset_config" not in given and not given["dataset"].endswith(Flags.dataset):
        applied["dataset_config"] = None
    if "num_iterations" in applied:
        applied["epochs"] = None
    applied |= {name: given.get(name, False) for name in ("accept_changed_data", "profile")}
    return replace(stored, **applied)


def changed_flags(stored: Flags, given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if not _is_repeated(value, getattr(stored, name))}


def _is_repeated(value: Any, stored: Any) -> bool:
    """A relative path is made absolute only while it exists, and a resume needs no --init_from or --tokenizer."""
    return bool(value == stored or (isinstance(value, str) and absolute(value) == stored))


def _same_weights(stored: Flags, weights: str | None) -> bool:
    return source_weights(replace(stored, dataset_weights=weights)) == source_weights(stored)
