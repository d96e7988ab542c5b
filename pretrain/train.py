"""This is the entry point that pretrains a language encoder."""

import sys
from contextlib import ExitStack
from functools import cache, partial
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
    from pretrain.comparison.suite import check_eval_suite
    from pretrain.config.flags import DataFlags
    from pretrain.data.sources import open_corpora
    from pretrain.distributed.launch_env import launch_env
    from pretrain.experiment.logs import RunLog
    from pretrain.run.starts import read_start
    from pretrain.storage.cache_entries import used_by_a_job

    env = launch_env()
    with RunLog(env.rank).collecting() as log, ExitStack() as held:
        start, location = read_start(flags)
        held.enter_context(used_by_a_job(start.flags.cache_dir))
        if suite := start.given.get("eval_suite"):
            check_eval_suite(suite)
        corpora = cache(partial(open_corpora, start.flags.part(DataFlags), start.flags.streaming))
        if not location.exists:  # a mistyped path is refused before torch is imported; a finished run needs no corpus
            corpora()

        from pretrain.run.job import run_job
        from pretrain.run.task_makers import PretrainingMaker

        return run_job(start, location, PretrainingMaker(corpora), env, log)


if __name__ == "__main__":
    from pretrain.cli import main

    main(["train", *sys.argv[1:]])
