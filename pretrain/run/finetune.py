"""A fine-tuning job takes flags, and returns the best epoch's scores."""

import os
from collections.abc import Mapping
from typing import Any

from loguru import logger

from pretrain import tasks
from pretrain.config.finetune_flags import (
    FINETUNE_FLAGS,
    FinetuneFlags,
    finetuning_task_names,
    refuse_flags_of_other_tasks,
)
from pretrain.config.spec import parse_values, specs_of
from pretrain.distributed.launch_env import launch_env
from pretrain.errors import UsageError
from pretrain.experiment import layout
from pretrain.experiment.directory import RunDirectory
from pretrain.experiment.logs import RunLog
from pretrain.run.starts import Start, read_start


def finetune(model: str | os.PathLike[str] | None = None, **flags: Any) -> dict[str, Any]:
    """Fine-tune `model` in a new run under `checkpoint_dir`, or resume `load_checkpoint_dir`.

    Takes the flags of `pretrain finetune --help`. Returns the best epoch's scores, with the paths of its `model`
    and of the `run`. Raises as `train` does.
    """
    env = launch_env()
    with RunLog(env.rank).collecting() as log:
        values = parse_values(FINETUNE_FLAGS, flags) | ({} if model is None else {"init_from": model})
        start, location = read_start(values, FinetuneFlags)
        name = _checked_task(start)
        if not location.exists:
            require_task_and_data(start.given)

        from pretrain.run.job import run_job
        from pretrain.run.task_makers import FinetuningMaker
        from pretrain.tasks.base.scores import score_table

        task = tasks.task_class(name)
        run = run_job(start, location, FinetuningMaker(task), env, log)
        with RunDirectory(run).reading(f"{layout.FINAL_MODEL}/{layout.SCORES}") as scores:
            logger.info(f"The best model is of step {scores['step']}:\n{score_table(scores, task.logged_metrics)}")
        return scores | {"model": str(run / layout.FINAL_MODEL), "run": str(run)}


def _checked_task(start: Start) -> str:
    """Refuse what fine-tuning doesn't take or can't do without, and return the task's name."""
    flags = start.flags
    assert isinstance(flags, FinetuneFlags)
    for name in start.given.keys() - specs_of(FINETUNE_FLAGS).keys() - {"init_from"}:
        if start.given[name] not in (getattr(FinetuneFlags, name), flags.init_from):
            raise UsageError(f"Fine-tuning takes no --{name}; remove it from the file of --config or --ds_config")
    if not flags.init_from:
        raise UsageError("MODEL is missing; give a run, a model folder or a hub name to fine-tune")
    refuse_flags_of_other_tasks(str(flags.task), start.given)
    return str(flags.task)


def require_task_and_data(given: Mapping[str, Any]) -> None:
    if not given.get("task"):
        raise UsageError(f"--task is missing; choose from {', '.join(finetuning_task_names())}")
    if not given.get("dataset"):
        raise UsageError("--dataset is missing; name the labelled data")
