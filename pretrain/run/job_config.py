"""A job's config is what its command line asks for, checked before anything slow is imported."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pretrain.checkpoint.checkpoints import step_named
from pretrain.checkpoint.local_copy import LocalCopy
from pretrain.config import checks
from pretrain.config.checks import resumed_flags
from pretrain.config.deepspeed_file import (
    check_new_run,
    keys_of_flags,
    naming_keys,
    read_ds_config,
    with_file_values,
    zero_stage,
)
from pretrain.config.deepspeed_scheduler import Scheduler, check_scheduler, resumed_scheduler, scheduler_of
from pretrain.config.flags import Flags, RunFlags
from pretrain.config.forks import forked_flags
from pretrain.config.levels import read_request
from pretrain.config.paths import cache_folder, require_writable
from pretrain.config.spec import Resume, show, specs_of
from pretrain.config.urls import is_url
from pretrain.errors import UsageError
from pretrain.experiment import layout
from pretrain.experiment.directory import RunDirectory, new_run_name
from pretrain.experiment.trackers import check_trackers
from pretrain.run.fork import parent_of
from pretrain.storage.cache_entries import used_by_a_job

_PATHS_THAT_MAY_DIFFER = ("cache_dir", "ds_config", "init_from", "fork_from")


@dataclass(frozen=True)
class JobConfig:
    flags: Flags
    given: dict[str, Any]
    typed: dict[str, Any]  # those of the given flags that no recipe or size gave
    ds_template: dict[str, Any]
    ds_keys: dict[str, str]  # by flag, the key of --ds_config that set it
    scheduler: Scheduler | None
    path: Path  # a new run's name is rank 0's to settle
    is_resume: bool
    checkpoint_step: int | None = None  # if the flags name one checkpoint of the run, or of the parent
    auto_resume: bool = False
    parent: RunDirectory | None = None  # of a new fork, whose `given` flags are those that it changes
    local_copy: LocalCopy | None = None  # if the run is in a bucket; `path` then holds only its records

    def common_values(self) -> dict[str, Any]:
        """Return what all ranks must agree on. Flags that locate something may differ; their content is compared."""
        specs, skipped = specs_of(type(self.flags)), (Resume.PER_JOB, Resume.BY_CONTENT)  # type: ignore[arg-type]
        names = [name for name in specs if specs[name].resume not in skipped and name not in _PATHS_THAT_MAY_DIFFER]
        values = {f"--{name}": show(getattr(self.flags, name)) for name in names}
        return values | {"the content of --ds_config": self.ds_template, "the checkpoint": self.checkpoint_step}


def read_job_config(values: Mapping[str, Any], flags_class: type[Flags] = Flags) -> JobConfig:
    request = read_request(values, flags_class)
    asked = request.flags()
    checks.check_directories(asked.part(RunFlags))
    checks.check_alternatives(request.typed)
    is_remote = is_url(str(asked.load_checkpoint_dir or asked.checkpoint_dir))
    run, step, local_copy = _remote_run(asked) if is_remote else (*_local_run(asked), None)
    is_resume = bool(asked.load_checkpoint_dir or (asked.auto_resume and run.exists))
    if is_resume:
        run.require("--load_checkpoint_dir")
        if bool(run.task()) != hasattr(flags_class, "task"):
            raise UsageError(
                f"{run.name} is a {'fine-tuning' if run.task() else 'pretraining'} run; resume it with "
                f"`pretrain {run.command()} --load_checkpoint_dir {shlex.quote(run.name)}`"
            )
    parent = None
    if asked.fork_from and not is_resume:
        with used_by_a_job(asked.cache_dir):
            parent, step = parent_of(asked.fork_from, asked.fork_step)
    if (is_resume or parent) and "ds_config" not in request.typed:
        with (parent or run).reading(layout.DS_CONFIG) as stored:
            template, ds_keys = stored, {}
    else:
        template = read_ds_config(asked.ds_config)
        ds_keys, request = keys_of_flags(template), with_file_values(request, template)
    scheduler = scheduler_of(template)
    with naming_keys(ds_keys):
        if is_resume:
            flags, given = resumed_flags(run.read_flags(flags_class), request.typed), request.typed
            scheduler = resumed_scheduler(run.read_metadata().scheduler, scheduler)
        else:
            require_writable(run.path.parent, "--checkpoint_dir")
            run.refuse_if_taken()
            if parent:
                flags, given = forked_flags(parent.read_flags(), request.typed)
                scheduler = resumed_scheduler(parent.read_metadata().scheduler, scheduler)
            else:
                check_new_run(request, template)
                flags, given = request.flags(), request.given
        checks.check_flags(flags)
    check_scheduler(scheduler, flags)
    if is_resume or parent or not flags.init_from:
        checks.check_combinations(flags, zero_stage(template))
    check_trackers(flags.tracker_names)
    cache_folder(flags.cache_dir)
    start = (is_resume, step, asked.auto_resume, parent, local_copy)
    return JobConfig(flags, given, request.typed, template, ds_keys, scheduler, run.path, *start)


def _local_run(asked: Flags) -> tuple[RunDirectory, int | None]:
    """Return the run, and the step if --load_checkpoint_dir names one of its checkpoints."""
    path = Path(asked.load_checkpoint_dir or Path(str(asked.checkpoint_dir), asked.run_name or new_run_name()))
    step = step_named(path) if asked.load_checkpoint_dir and not RunDirectory(path).exists else None
    return RunDirectory(path if step is None else path.parent), step


def _remote_run(asked: Flags) -> tuple[RunDirectory, int | None, LocalCopy]:
    url = asked.load_checkpoint_dir or f"{asked.checkpoint_dir}/{asked.run_name or new_run_name()}"
    flag = "--load_checkpoint_dir" if asked.load_checkpoint_dir else "--checkpoint_dir"
    if url.startswith(("http://", "https://")):
        raise UsageError(f"{flag} {url} is on the web, which can't be written to; give a bucket, as in s3://name/runs")
    copy = LocalCopy(url, cache_folder(asked.cache_dir), flag)
    with used_by_a_job(asked.cache_dir):
        run = copy.records()
        step = step_named(Path(url)) if asked.load_checkpoint_dir and not run.exists else None
        if step is not None:
            copy = replace(copy, url=url.rpartition("/")[0])
            run = copy.records()
    return run, step, copy
