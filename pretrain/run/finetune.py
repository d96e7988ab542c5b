"""A fine-tuning job takes flags, and returns the best epoch's scores."""

import os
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
from pretrain.run.job_config import JobConfig, read_job_config


def finetune(model: str | os.PathLike[str] | None = None, **flags: Any) -> dict[str, Any]:
    """Fine-tune `model` in a new run under `checkpoint_dir`, or resume `load_checkpoint_dir`.

    Takes the flags of `pretrain finetune --help`. Returns the best epoch's scores, with the paths of its `model`
    and of the `run`. Raises as `train` does.
    """
    env = launch_env()
    with RunLog(env.rank).collecting() as log:
        values = parse_values(FINETUNE_FLAGS, flags) | ({} if model is None else {"init_from": model})
        job = read_job_config(values, FinetuneFlags)
        _check(job)

        import torch

        from pretrain.run.job import run_job
        from pretrain.tasks.base.scores import score_table

        # Steps are short, so on a GPU most of the time would go into moving gradients to the host.
        if torch.cuda.is_available() and not job.is_resume and "ds_config" not in job.given:
            job = read_job_config(values | {"ds_config": "zero1"}, FinetuneFlags)
        task = tasks.task_class(_check(job))
        run = run_job(job, lambda resumed: task(job.flags, job.given, resumed), env, log)
        with RunDirectory(run).reading(f"{layout.FINAL_MODEL}/{layout.SCORES}") as scores:
            logger.info(f"The best model is of step {scores['step']}:\n{score_table(scores, task.logged_metrics)}")
        return scores | {"model": str(run / layout.FINAL_MODEL), "run": str(run)}


def _check(job: JobConfig) -> str:
    """Refuse what fine-tuning doesn't take or can't do without, and return the task's name."""
    flags = job.flags
    assert isinstance(flags, FinetuneFlags)
    for name in job.given.keys() - specs_of(FINETUNE_FLAGS).keys() - {"init_from"}:
        if job.given[name] not in (getattr(FinetuneFlags, name), flags.init_from):
            raise UsageError(f"Fine-tuning takes no --{name}; remove it from the file of --config or --ds_config")
    if not flags.init_from:
        raise UsageError("MODEL is missing; give a run, a model folder or a hub name to fine-tune")
    if not job.is_resume:
        require_task_and_data(job.given)
    refuse_flags_of_other_tasks(str(flags.task), job.given)
    return str(flags.task)


def require_task_and_data(given: dict[str, Any]) -> None:
    if not given.get("task"):
        raise UsageError(f"--task is missing; choose from {', '.join(finetuning_task_names())}")
    if not given.get("dataset"):
        raise UsageError("--dataset is missing; name the labelled data")
