"""A model card lists the settings that a run really used, and none that had no effect on its model."""

from pathlib import Path
from typing import Any

from pretrain import files
from pretrain.config.finetune_flags import FINETUNE_FLAGS
from pretrain.config.flags import BatchFlags, ObjectiveFlags, WindowFlags
from pretrain.config.levels import SIZE_FLAGS
from pretrain.config.spec import specs_of
from pretrain.experiment import layout
from pretrain.experiment.directory import RunDirectory, RunMetadata
from pretrain.experiment.overview import INCIDENTAL_FLAGS

_JOB_FLAGS = (
    *("log_every", "checkpoint_every", "checkpoint_minutes", "keep_checkpoints", "trackers", "profile"),
    *("timeout_minutes", "accept_changed_data"),
)
_MASKING_FLAGS = ("mask_prob", "random_replace_prob", "unmask_replace_prob", "whole_word_masking")
_NEUTRAL_VALUES = {"recipe": "classic", "documents": "line", "max_bad_records": 0, "tensor_parallel": 1}
_NEUTRAL_VALUES |= dict.fromkeys(specs_of(ObjectiveFlags), 0)
_DECIDED_FOR_FINETUNING = ("init_from", "arch", *SIZE_FLAGS, "num_iterations", "optimizer")


def used_settings(run: Path, vocab_size: int, is_masked: bool) -> dict[str, Any]:
    flags = files.read_json(run / layout.HPARAMS)
    metadata = RunDirectory(run).read_metadata()
    unused = {*INCIDENTAL_FLAGS, *_JOB_FLAGS, *specs_of(BatchFlags), *(() if is_masked else _MASKING_FLAGS)}
    unused |= {name for name, value in _NEUTRAL_VALUES.items() if flags.get(name) == value}
    if flags.get("task"):
        unused |= flags.keys() - specs_of(FINETUNE_FLAGS).keys() - set(_DECIDED_FOR_FINETUNING)
    is_validated = metadata.validation_data and flags.get("eval_every") != 0
    is_used = {
        "documents": flags.get("documents") != "auto",
        "min_lr": flags.get("lr_schedule") != "constant" and (flags.get("min_lr") or not metadata.scheduler),
        "decay_fraction": flags.get("lr_schedule") == "wsd",
        "tokenizer": flags.get("tokenizer") != flags.get("init_from"),
        "teacher_weight": flags.get("teacher"),
        "sampled_vocabulary": (flags.get("sampled_vocabulary") or 0) < vocab_size,
        "validation_fraction": metadata.validation_data and not flags.get("validation_dataset"),
        "max_validation_documents": metadata.validation_data,
        "eval_every": is_validated,
        **dict.fromkeys(specs_of(WindowFlags), flags.get("attention_window")),
    }
    used = {name: value for name, value in flags.items() if name not in unused and is_used.get(name, True)}
    used |= {"vocab_size": vocab_size, **_resolved(metadata)}
    return {name: value for name, value in used.items() if value is not None and value is not False}


def _resolved(metadata: RunMetadata) -> dict[str, Any]:
    """Return the precision, the batch split and DeepSpeed's scheduler, as the last job had them."""
    plan = metadata.split
    return {
        "dtype": metadata.dtype,
        "tokens_per_batch" if plan.by_tokens else "batch_size": plan.micro_batch_size,
        "gradient_accumulation_steps": plan.accumulation,
        "global_batch_size": None if plan.by_tokens else plan.per_step,
        "data-parallel ranks": plan.ranks,
        "DeepSpeed scheduler": metadata.scheduler,
    }
