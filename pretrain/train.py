"""This is the entry point that pretrains a language encoder."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

if not __package__:
    # As a script, this folder comes first on the path: its modules would shadow libraries, and the package be missing.
    _HERE = Path(__file__).resolve().parent
    sys.path[:] = [str(_HERE.parent), *(entry for entry in sys.path if Path(entry).resolve() != _HERE)]

__all__ = ["train"]


def train(**flags: Any) -> Path:
    """Start a run under `checkpoint_dir`, or resume `load_checkpoint_dir`, and return the run's directory.

    For a run in a bucket, that is its local copy.
    Takes the flags of `pretrain train --help`. Raises UsageError for bad input, RunFailed when training can't go on,
    and RunStopped after a requested stop.
    """
    from pretrain.config.flags import DataFlags
    from pretrain.data.sources import open_corpora
    from pretrain.distributed.launch_env import launch_env
    from pretrain.experiment.logs import RunLog
    from pretrain.run.job_config import read_job_config
    from pretrain.storage.cache_entries import used_by_a_job

    env = launch_env()
    with RunLog(env.rank).collecting() as log, ExitStack() as held:
        job = read_job_config(flags)
        held.enter_context(used_by_a_job(job.flags.cache_dir))
        data = job.flags.part(DataFlags)
        # A mistyped path is refused before torch is imported. A finished run needs no corpus.
        corpora = None if job.is_resume else open_corpora(data, data.streaming)

        from pretrain.run.job import run_job
        from pretrain.tasks.base.pretraining import build_task

        def make_task(resumed: Any) -> Any:
            return build_task(job.flags, job.given, corpora or open_corpora(data, data.streaming), resumed)

        return run_job(job, make_task, env, log)


if __name__ == "__main__":
    from pretrain.cli import main

    main(["train", *sys.argv[1:]])
