"""Jobs that run while a test watches them."""

import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests import jobs

LAUNCH = jobs.ROOT / "launch"
# Dropout is on, so that a resumed run must also find its random state again.
STEADY = {"ds_config": "zero1", "dropout": 0.1, "checkpoint_every": 20, "eval_every": 0}
ENDLESS = {**STEADY, "num_iterations": 1_000_000}


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


def last_step(run):
    return max(jobs.column(run, "step"), default=0) if Path(run, "metrics.jsonl").exists() else 0


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def ranks_under(pid):
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            if process.cmdline()[1:2] == ["-u"] and process.cmdline()[2].endswith("train.py"):
                found.append(process)
    return found


class Job:
    def __init__(self, command, cwd=None, **variables):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [str(word) for word in command],
            cwd=cwd,
            env=jobs.environment(PYTHON=sys.executable, **variables),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            # Tests that were put in the background ignore it, and a shell can't undo that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    @property
    def ranks(self):
        return ranks_under(self.process.pid)

    def wait_for(self, condition):
        wait_until(lambda: self.process.poll() is not None or condition())
        assert self.process.poll() is None, self.output[-6000:]

    def reach(self, run, step):
        self.wait_for(lambda: last_step(run) >= step)

    def ends_with(self, code):
        assert self.process.wait(300) == code, self.output[-6000:]
        return self.output

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            for process in psutil.Process(self.process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
            self.process.kill()
            self.process.wait()
        print(self.output[-6000:])
        self._log.close()
