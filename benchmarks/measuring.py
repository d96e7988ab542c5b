"""These helpers run one process at a time, and measure its time and memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from pretrain.config.paths import python_path
from pretrain.experiment.metrics import read_rows

ROOT = Path(__file__).parents[1]
PRETRAIN = (sys.executable, "-m", "pretrain")


@dataclass(frozen=True)
class Measured:
    output: str
    seconds: float
    peak_gb: float  # resident memory
    peak_own_gb: float  # the same without mapped files, sampled

    @property
    def result(self) -> Any:
        return json.loads(self.output.splitlines()[-1])


def measure(command: Sequence[Any], **flags: Any) -> Measured:
    words = [*map(str, command), *(f"--{name}={value}" for name, value in flags.items())]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        began, own = time.perf_counter(), 0
        process = subprocess.Popen(words, stdout=output, stderr=log, env=os.environ | {"PYTHONPATH": python_path()})
        watched = psutil.Process(process.pid)
        while not (ending := os.wait4(process.pid, os.WNOHANG))[0]:
            memory = watched.memory_info()
            own = max(own, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.05)
        seconds = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(ending[1])
        output.seek(0)
        log.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(words)} failed:\n{log.read()[-4000:]}")
        return Measured(output.read(), seconds, ending[2].ru_maxrss * 1024 / 1e9, own / 1e9)


def trained(launcher: Sequence[Any] = (*PRETRAIN, "train"), **flags: Any) -> tuple[list[dict[str, Any]], Measured]:
    """Train in a temporary folder, and return the run's rows of metrics and what it cost."""
    with tempfile.TemporaryDirectory() as folder:
        measured = measure(launcher, checkpoint_dir=folder, run_name="run", **flags)
        return read_rows(Path(folder, "run")), measured


def speed_after(rows: list[dict[str, Any]], warm_up_steps: int) -> float:
    """Return the throughput in real (non-padding) tokens per second of wall-clock time, logging included."""
    first, last = next(row for row in rows if row["step"] == warm_up_steps), [x for x in rows if "loss" in x][-1]
    return float((last["tokens"] - first["tokens"]) / (last["elapsed"] - first["elapsed"]))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, ["-" * width for width in widths], *rows):
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |", flush=True)
