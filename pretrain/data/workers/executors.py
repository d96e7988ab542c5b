"""The driver runs each stage through one of datatrove's executors: local processes, SLURM or Ray."""

import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pretrain import files
from pretrain.config.paths import python_path
from pretrain.data.workers.flags import WorkerFlags
from pretrain.data.workers.stages import Stage


def drive(stages: Sequence[Stage], flags: WorkerFlags, log: Path, alive: Connection, parents_end: Connection) -> None:
    """Run in a forked process, for as long as the parent keeps its end of the pipe open."""
    os.setsid()
    parents_end.close()
    sys.stdout = sys.stderr = log.open("a", buffering=1, errors="backslashreplace")
    for descriptor in (1, 2):
        os.dup2(sys.stdout.fileno(), descriptor)
    os.environ.update(PYTHONPATH=python_path(), TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1")
    ending = threading.Thread(target=_end_with_the_parent, args=(alive, flags, stages))
    ending.daemon = True
    ending.start()
    for stage in stages:
        with stage.reporting_errors():
            files.write_json(stage.folder / "count.json", count := stage.count())
        if stage.finished_tasks < count:
            _run(stage, count, flags)
        if stage.finished_tasks < count:
            sys.exit(1)
    ending.join()


def local_folder(path: Path) -> Any:
    """Name a folder for datatrove, which would read a plain path as a chain of URLs."""
    from fsspec.implementations.local import LocalFileSystem

    return str(path), LocalFileSystem()


def _run(stage: Stage, count: int, flags: WorkerFlags) -> None:
    from datatrove.executor import LocalPipelineExecutor, RayPipelineExecutor

    workers = min(count, flags.worker_count)
    settings = {
        "pipeline": [stage.run_task],
        "tasks": count,
        "workers": workers,
        "logging_dir": local_folder(stage.folder),
    }
    if flags.executor == "local":
        LocalPipelineExecutor(**settings, start_method="fork").run()
    elif flags.executor == "ray":
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        import ray

        ray.init(ignore_reinit_error=True)
        RayPipelineExecutor(**settings).run()
    else:
        from pretrain.data.workers import slurm

        slurm.run(stage, settings)


def _end_with_the_parent(alive: Connection, flags: WorkerFlags, stages: Sequence[Stage]) -> None:
    with suppress(EOFError):
        alive.recv()
    try:
        if flags.executor == "slurm":
            from pretrain.data.workers import slurm

            slurm.cancel(stages[0])
        elif flags.executor == "ray" and "ray" in sys.modules:
            sys.modules["ray"].shutdown()
    finally:
        os.killpg(0, signal.SIGKILL)
