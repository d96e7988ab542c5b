"""--eval_suite scores the weights of each validation in a process of its own, which can't change or end the run."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from loguru import logger
from torch import Tensor

from pretrain import files
from pretrain.backend.engine import Engine
from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.config.flags import Flags
from pretrain.config.paths import cache_folder
from pretrain.distributed.context import DistContext
from pretrain.distributed.launch_env import without_launcher
from pretrain.errors import PretrainError
from pretrain.experiment import layout
from pretrain.experiment.metrics import read_rows
from pretrain.tasks.base import Task
from pretrain.training.reporting import Reporter
from pretrain.training.stopping import StopRequests

_SECONDS_BETWEEN_LOOKS = 0.2


@dataclass
class SuiteScorer:
    """Rank 0's machine does the work, while all ranks wait."""

    flags: Flags
    task: Task
    engine: Engine
    state: TrainerState
    ctx: DistContext
    reporter: Reporter
    stops: StopRequests
    _scored_step: int | None = None

    def score(self) -> int:
        """Log the suite's scores and return 0, or give them up and return the signal that asks for a stop."""
        if self._scored_step == self.state.step or self.ctx.on_main(self._is_logged):
            return 0
        weights, run, ctx = self.engine.weights(), self.reporter.run, self.ctx
        folder = files.partial_beside(run / "eval_suite")
        with ExitStack() as running:
            process = self._start(weights, folder, running) if ctx.is_main else None
            while True:
                is_busy = process is not None and process.poll() is None
                stop = self.stops.signal_number(run / layout.STOP if ctx.is_main else None)
                is_busy, stop = ctx.all_gather_floats([is_busy, stop]).max(0).astype(int).tolist()
                if not is_busy:
                    break
                if stop:
                    return int(stop)
                time.sleep(_SECONDS_BETWEEN_LOOKS)
            self.reporter.log_suite(self._scores(process, folder) if process else {})
        self._scored_step = self.state.step
        return 0

    def _is_logged(self) -> bool:
        rows = (row for row in read_rows(self.reporter.run) if row["step"] == self.state.step)
        return any(key.startswith("eval_") for row in rows for key in row)

    def _start(self, weights: Mapping[str, Tensor], folder: Path, running: ExitStack) -> subprocess.Popen | None:
        logger.info(f"step {self.state.step}: running --eval_suite {self.flags.eval_suite}")
        running.callback(shutil.rmtree, folder, ignore_errors=True)
        arguments = [self.flags.eval_suite, folder / "model", folder, cache_folder(self.flags.cache_dir)]
        try:
            with files.replacing_folder(folder / "model") as model:
                self.task.save_model(model, weights, self.reporter.run, self.state)
            torch.cuda.empty_cache()
            with (folder / "scores").open("wb") as scores, (folder / "log").open("wb") as log:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "pretrain.comparison.scoring_process", *map(str, arguments)],
                    env=without_launcher(),
                    stdin=subprocess.PIPE,  # its end tells the process that this one is gone
                    stdout=scores,
                    stderr=log,
                    start_new_session=True,
                )
        except (OSError, PretrainError) as error:
            self._warn("--eval_suite could not start", str(error))
            return None
        running.enter_context(process)
        running.callback(_kill, process)
        return process

    def _scores(self, process: subprocess.Popen, folder: Path) -> dict[str, float]:
        scores = {}
        for line in (folder / "scores").read_bytes().splitlines():
            with suppress(ValueError, LookupError, TypeError):  # a library may print too
                result = json.loads(line)
                if "error" in result:
                    self._warn(f"the task {result['name']} of --eval_suite failed", result["error"])
                else:
                    scores[result["name"]] = result["score"]
        if process.returncode:
            last_lines = (folder / "log").read_text(errors="replace").splitlines()[-1:]
            self._warn(f"--eval_suite ended early, with exit code {process.returncode}", "".join(last_lines))
        return scores

    def _warn(self, event: str, cause: str) -> None:
        logger.warning(f"step {self.state.step}: {event}, and training goes on. {cause}")


def _kill(process: subprocess.Popen) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
