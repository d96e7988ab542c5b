"""The batch file under a real SLURM of one node, which lives in a machine of the test's own."""

import os
import shutil
import sys

import pytest

from tests import jobs
from tests.data.cleaning.conftest import contents, documents, prose, written
from tests.launch.background import ENDLESS, LAUNCH, last_step, wait_until

pytestmark = pytest.mark.full

CONFIG = """
ClusterName=test
SlurmctldHost=alpha
SlurmUser=root
AuthInfo=socket=/run/munge.socket,cred_expire=5
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,requeue_delay=1
GresTypes=gpu
NodeName=alpha CPUs=2 Gres=gpu:2
PartitionName=all Nodes=alpha Default=YES
"""


@pytest.fixture
def slurm(hosts, tmp_path):
    """Runs a command on the node."""
    if missing := [name for name in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}, from the packages munge, slurmctld, slurmd and slurm-client")
    node, settings = hosts[0], {"SLURM_CONF": str(tmp_path / "slurm.conf")}
    (tmp_path / "slurm.conf").write_text(CONFIG)
    (key := tmp_path / "munge.key").write_bytes(os.urandom(128))
    key.chmod(0o600)
    node.run("mkdir", "/run/state", "/run/spool")
    # SLURM deals out any character device that it is told is a GPU. These two are copies of /dev/null.
    (tmp_path / "gres.conf").write_text("Name=gpu File=/run/nvidia[0-1]\n")
    for number in range(2):
        node.run("mknod", f"/run/nvidia{number}", "c", 1, 3)
    files = [f"--key-file={key}", "--socket=/run/munge.socket", "--pid-file=/run/munge.pid", "--seed-file=/run/seed"]
    node.start("munged", "--foreground", "--force", *files)
    wait_until(lambda: "munge.socket" in node.run("ls", "/run").split())
    node.start("slurmctld", "-D", **settings)
    node.wait_for_port(6817)
    node.start("slurmd", "-D", **settings)

    def run(*command, python=sys.executable):
        return node.run(*command, PYTHON=str(python), **settings)

    wait_until(lambda: run("sinfo", "--noheader", "--format=%T") == "idle", 60)
    return run


def test_a_job_is_warned_of_its_time_limit_saves_requeues_and_resumes(slurm, tmp_path):
    name, log = """a "b" 'c' $d""", tmp_path / "slurm.out"
    run, flags = tmp_path / name, jobs.tiny(tmp_path, name, **ENDLESS)
    allocation = ["--ntasks", 2, "--cpus-per-task", 1, "--time", 60, "--chdir", tmp_path, "--output", log]
    job = slurm("sbatch", "--parsable", *allocation, LAUNCH / "slurm.sbatch", *jobs.words(flags))

    def state():
        return slurm("squeue", "--noheader", "--states=all", "--format=%T", f"--job={job}")

    def wait_for(condition):
        wait_until(lambda: condition() or state() in ("FAILED", "COMPLETED", "CANCELLED", "TIMEOUT"))
        assert condition(), log.read_text()

    wait_for(lambda: last_step(run) >= 2)
    # Within five minutes of the limit now, so SLURM itself sends the signal that the file asked for.
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=5")
    wait_for(lambda: state() == "PENDING")
    stopped = last_step(run)
    assert f"Stopped on request (SIGUSR1) at step {stopped}," in log.read_text()

    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60", "StartTime=now")
    wait_for(lambda: f"Resuming from step {stopped}\n" in log.read_text() and last_step(run) > stopped)
    slurm("scancel", job)
    wait_until(lambda: state() == "CANCELLED")
    assert "Stopped on request (SIGTERM)" in log.read_text()
    assert "ranks        2 " in log.read_text()
    assert jobs.column(run, "step") == list(range(1, last_step(run) + 1))
    assert (run / "latest").read_text().strip() == f"global_step{last_step(run)}"


def rank_script(folder, text):
    """A script for the batch file to start in Python's place, where the test is of the batch file alone."""
    (path := folder / "rank").write_text(f"#!/usr/bin/env bash\n{text}\n")
    path.chmod(0o755)
    return path


def test_an_element_of_an_array_signals_and_requeues_only_itself(slurm, tmp_path):
    rank = rank_script(tmp_path, 'trap "exit 138" USR1; touch "${@: -1}"; while true; do sleep 0.2; done')
    allocation = ["--array", "0-1", "--ntasks", 1, "--cpus-per-task", 1, "--time", 60, "--chdir", tmp_path]
    array = slurm("sbatch", "--parsable", *allocation, LAUNCH / "slurm.sbatch", "--run_name", "seed%a", python=rank)

    def elements():
        lines = slurm("squeue", "--noheader", "--array", "--Format=ArrayTaskID,JobID,State").splitlines()
        return {index: (job, state) for index, job, state in map(str.split, lines)}

    wait_until(lambda: (tmp_path / "seed0").exists() and (tmp_path / "seed1").exists(), 60)
    assert elements()["1"] == (array, "RUNNING")  # the last element has the array's own id
    slurm("scancel", "--batch", "--signal=USR1", f"{array}_1")
    wait_until(lambda: elements()["1"][1] == "PENDING", 60)
    assert elements()["0"][1] == "RUNNING"
    assert not (tmp_path / f"slurm-{array}_0.out").read_text()


def test_ranks_see_all_the_machines_gpus_although_each_asked_for_one(slurm, tmp_path):
    rank = rank_script(tmp_path, 'echo "$SLURM_LOCALID sees $CUDA_VISIBLE_DEVICES"')
    allocation = ["--ntasks", 2, "--cpus-per-task", 1, "--gpus-per-task", 1, "--chdir", tmp_path]
    assert sorted(slurm("srun", *allocation, rank).splitlines()) == ["0 sees 0", "1 sees 1"]
    slurm("sbatch", "--wait", *allocation, "--output", "out", LAUNCH / "slurm.sbatch", python=rank)
    assert sorted((tmp_path / "out").read_text().splitlines()) == ["0 sees 0,1", "1 sees 0,1"]


def test_a_task_asks_for_four_cores_unless_told_otherwise(slurm, tmp_path):
    job = slurm("sbatch", "--parsable", "--hold", "--nodes", 1, "--chdir", tmp_path, LAUNCH / "slurm.sbatch")
    assert "CPUs/Task=4" in slurm("scontrol", "show", "job", job)


def test_clean_and_prepare_give_the_local_result(slurm, tmp_path):
    texts = [prose(number % 5000) for number in range(7000)]  # two pieces
    data, odd = written(tmp_path / "in.jsonl", texts), tmp_path / """a "b" 'c' $d %j"""
    for name, flags in {"local": [], "slurm": ["--executor", "slurm", "--workers", 2]}.items():
        command = [sys.executable, "-m", "pretrain"]
        slurm(*command, "clean", "--dataset", data, "--output", odd / name, "--similarity", 1, *flags)
        tokenizer = ["--new_tokenizer", "bpe", "--vocab_size", 300]
        slurm(*command, "prepare", "--dataset", data, "--cache_dir", odd / f"{name}_cache", *tokenizer, *flags)
    assert contents(odd / "slurm") == contents(odd / "local") and documents(odd / "slurm") == texts[:5000]
    local, by_slurm = (
        [x.read_bytes() for x in sorted(odd.glob(f"{y}_cache/tokens/*/*.bin"))] for y in ("local", "slurm")
    )
    assert len(local) == 3 and by_slurm == local
    assert len(slurm("squeue", "--noheader", "--states=all", "--array").splitlines()) >= 10
