"""Each module here defines one `TASK`, which is found by its name. `base` and `summarization` hold what they share."""

import importlib
from typing import Any

from pretrain.config.finetune_flags import finetuning_task_names


def task_class(name: str) -> Any:
    return importlib.import_module(f"pretrain.tasks.{name}").TASK


def pretraining_task(config: Any) -> Any:
    """Find the task that pretrains a model of this config."""
    from pretrain.model.loading.hf_models import is_causal

    return task_class("causal_lm" if is_causal(config) else "masked_lm")


def finetuned_task(config: Any) -> Any:
    """Find the task that a model was fine-tuned for, or None."""
    return next((task for task in map(task_class, finetuning_task_names()) if task.recognises(config)), None)
