"""A job is a list of stages, each of numbered tasks. A task that has finished is never run again.

datatrove's executors run in a child process, since they take over the log and leave their workers behind when killed.
"""

import multiprocessing
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil
from loguru import logger

from pretrain import files, hub
from pretrain.data.workers.flags import WorkerFlags
from pretrain.errors import PretrainError, RunFailed, UsageError
from pretrain.terminal import ProgressBar

_SECONDS_BETWEEN_LOOKS = 0.1
_MOST_MESSAGES = 20
_LOG = "executor.log"


@dataclass(frozen=True)
class Stage:
    name: str
    folder: Path
    work: Callable[[int], Any]  # takes a task's number, and returns a JSON value
    count: Callable[[], int]  # is called once the stages before it are done

    def results(self) -> list[Any]:
        return [record["result"] for record in self._records()]

    def run_task(self, _: Any, number: int, count: int) -> None:
        """This is a step of a datatrove pipeline. What the task logs and raises is kept for the user's terminal."""
        messages: list[tuple[str, str]] = []
        sink = logger.add(
            lambda x: messages.append((x.record["level"].name, x.record["message"])), level="INFO", filter="pretrain"
        )
        running = self.folder / "running" / f"{number}.{os.getpid()}"
        running.touch()
        try:
            with self.reporting_errors():
                result = {"result": self.work(number), "log": messages}
                files.write_json(self.folder / "results" / f"{number}.json", result)
        finally:
            running.unlink(missing_ok=True)
            logger.remove(sink)

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, PretrainError) else f"{self.name} failed ({hub.summary(error)})"
            with suppress(OSError):
                files.write_json(self.folder / "error.json", [isinstance(error, UsageError), cause])
            raise

    @property
    def finished_tasks(self) -> int:
        return len(os.listdir(self.folder / "completions"))

    def _records(self) -> list[dict[str, Any]]:
        count = files.read_json(self.folder / "count.json")
        return [files.read_json(self.folder / "results" / f"{number}.json") for number in range(count)]


def run_stages(stages: Sequence[Stage], flags: WorkerFlags) -> None:
    from pretrain.data.workers.executors import drive

    for stage in stages:
        shutil.rmtree(stage.folder / "running", ignore_errors=True)
        (stage.folder / "error.json").unlink(missing_ok=True)
        for name in ("running", "results", "completions"):
            (stage.folder / name).mkdir(parents=True, exist_ok=True)
    log, context = stages[0].folder.with_name(_LOG), multiprocessing.get_context("fork")
    theirs, lifeline = context.Pipe(duplex=False)
    driver = context.Process(target=drive, args=(stages, flags, log, theirs, lifeline))
    driver.start()
    try:
        for stage in stages:
            _follow(stage, driver, flags, log)
    finally:
        lifeline.close()  # which ends the driver and its workers, as this process's death would
        driver.join()


def _follow(stage: Stage, driver: BaseProcess, flags: WorkerFlags, log: Path) -> None:
    def wait() -> None:
        has_ended = not driver.is_alive()
        if (stage.folder / "error.json").exists():
            is_users, cause = files.read_json(stage.folder / "error.json")
            raise UsageError(cause) if is_users else _failure(cause, log)
        if has_ended and not _is_done(stage):
            last_lines = log.read_text(errors="replace").splitlines()[-1:]
            raise _failure(f"{stage.name} has unfinished tasks ({''.join(last_lines)[:300]})", log)
        if flags.executor == "local" and _has_lost_a_worker(stage):
            raise _failure(f"A worker was killed during {stage.name.lower()}, perhaps for lack of memory", log)
        driver.join(_SECONDS_BETWEEN_LOOKS)

    while not (stage.folder / "count.json").exists():
        wait()
    with ProgressBar(stage.name, files.read_json(stage.folder / "count.json"), done=stage.finished_tasks) as progress:
        while not _is_done(stage):
            wait()
            progress.show(stage.finished_tasks)
    messages = dict.fromkeys(tuple(message) for record in stage._records() for message in record["log"])
    for level, text in list(messages)[:_MOST_MESSAGES]:
        logger.log(level, "{}", text)


def _is_done(stage: Stage) -> bool:
    count = stage.folder / "count.json"
    return count.exists() and stage.finished_tasks >= files.read_json(count)


def _has_lost_a_worker(stage: Stage) -> bool:
    """A process pool would wait for ever for the task of a worker that was killed."""
    return any(not psutil.pid_exists(int(x.suffix[1:])) and x.exists() for x in (stage.folder / "running").iterdir())


def _failure(cause: str, log: Path) -> RunFailed:
    return RunFailed(f"{cause}. {log} has the details, and the same command goes on from the tasks that are finished")
