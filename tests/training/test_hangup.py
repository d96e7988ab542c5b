"""A closed terminal stops a run with a checkpoint, unless it is under nohup."""

import os
import pty
import signal
import subprocess
import sys
import time

import pytest

from pretrain.checkpoint import checkpoints
from pretrain.experiment.directory import RunDirectory
from pretrain.training.stopping import StopRequests
from tests import jobs
from tests.chaos import last_step


@pytest.mark.full
def test_closing_the_terminal_saves_the_run(tmp_path):
    flags = jobs.tiny(tmp_path, num_iterations=10**6, checkpoint_every=10**6)
    terminal, line = pty.openpty()
    # If the tests run under nohup, the job would inherit that.
    command = ["env", "--default-signal=HUP", "setsid", "--ctty", sys.executable, jobs.SCRIPT, *jobs.words(flags)]
    with subprocess.Popen(command, env=jobs.environment(), stdin=line, stdout=line, stderr=line) as job:
        try:
            deadline = time.monotonic() + 600
            while last_step(tmp_path / "run") < 2:
                assert job.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            os.close(line)
            os.close(terminal)
            assert job.wait(120) == 128 + signal.SIGHUP
        finally:
            job.kill()
    assert RunDirectory(tmp_path / "run").state() == "stopped"
    assert checkpoints.kept_steps(tmp_path / "run") == [last_step(tmp_path / "run")]


def test_under_nohup_a_hangup_is_ignored():
    stops, before = StopRequests(), signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with stops.listening():
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert stops.signal_number(None) == 0
