"""Real signals to real jobs."""

import os
import signal
import sys

import pytest

from pretrain.checkpoint import checkpoints
from pretrain.experiment.directory import RunDirectory
from tests import jobs
from tests.chaos import Job, chaos, last_step, send

full = pytest.mark.full


@pytest.fixture
def training():
    """Starts a job without end. It is killed afterwards, should the test fail to stop it."""
    started = []

    def start(folder, launcher):
        job = Job(launcher, jobs.tiny(folder, num_iterations=10**6, checkpoint_every=10**6), folder / "output.log")
        started.append(job)
        assert job.wait_until(lambda: last_step(folder / "run") >= 2), (folder / "output.log").read_text()
        job.family()
        return job

    yield start
    for job in started:
        send(signal.SIGKILL, job.family())


def assert_stopped(folder):
    run = folder / "run"
    assert RunDirectory(run).state() == "stopped", (folder / "output.log").read_text()
    assert checkpoints.kept_steps(run) == [last_step(run)]
    assert checkpoints.damage(checkpoints.folder_of(run, last_step(run))) is None


WAYS = {
    "SIGTERM to the deepspeed command": lambda job: job.process.terminate(),
    "SIGUSR1 to one rank": lambda job: job.ranks()[1].send_signal(signal.SIGUSR1),
    "SIGTERM to one rank": lambda job: job.ranks()[0].terminate(),
    "SIGTERM to the group": lambda job: os.killpg(job.process.pid, signal.SIGTERM),
    "Ctrl-C": lambda job: os.killpg(job.process.pid, signal.SIGINT),
}


@pytest.mark.parametrize("way", [pytest.param(x, marks=[full] if number else []) for number, x in enumerate(WAYS)])
def test_all_ranks_save_and_leave_nothing_behind(way, training, tmp_path):
    job = training(tmp_path, jobs.deepspeed(2))
    WAYS[way](job)
    code = job.wait_for_all()
    assert_stopped(tmp_path)
    if way == "SIGUSR1 to one rank":
        assert code == 128 + signal.SIGUSR1


@full
def test_ctrl_c_without_a_launcher_saves_and_leaves_no_temporary_files(training, tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    job = training(tmp_path, [sys.executable])
    shared = [x.path for x in job.family()[0].memory_maps() if x.path.startswith("/dev/shm/")]
    job.process.send_signal(signal.SIGINT)
    assert job.wait_for_all() == 130
    assert_stopped(tmp_path)
    assert "Traceback" not in (tmp_path / "output.log").read_text()
    assert not list((tmp_path / "tmp").iterdir()) and not any(map(os.path.exists, shared))


def test_a_second_sigint_quits_at_once():
    script = (
        "import signal\nfrom pretrain.training.stopping import StopRequests\nstops = StopRequests()\n"
        "with stops.listening():\n"
        "    for number in (signal.SIGTERM, signal.SIGTERM, signal.SIGINT, signal.SIGINT):\n"
        "        signal.raise_signal(number)\n"
        "        print(stops.signal_number(None), flush=True)"
    )
    result = jobs.run([sys.executable, "-c", script])
    assert (result.returncode, result.stdout.split()) == (-signal.SIGINT, ["15"] * 3)


@full
def test_when_one_rank_dies_the_job_ends(training, tmp_path):
    job = training(tmp_path, jobs.deepspeed(2))
    send(signal.SIGKILL, job.ranks()[1:])
    assert job.wait_for_all(seconds=60) != 0
    assert RunDirectory(tmp_path / "run").state() == "failed"
    assert "Traceback" not in (tmp_path / "output.log").read_text()


@full
@pytest.mark.parametrize("launcher", [None, "torchrun"])
def test_chaos(launcher, tmp_path):
    chaos(kills=2, folder=tmp_path, spare_steps=12, forked=not launcher)
