import json
import os
import shutil
import signal

import pytest

from tests import jobs
from tests.launch.background import ENDLESS, LAUNCH, STEADY, Job, is_alive, last_step, wait_until

AWKWARD = """a "b" 'c' $$ ${local_rank} $(d) *; 中"""


def script(name, flags, *options):
    return [LAUNCH / name, *options, *jobs.words(flags)]


def stopped_at(run):
    status = json.loads((run / "status.json").read_text())
    assert status["state"] == "stopped"
    assert (run / "latest").read_text().strip() == f"global_step{status['step']}"
    return status["step"]


def test_the_scripts_pass_shellcheck():
    if not shutil.which("shellcheck", path=jobs.environment()["PATH"]):
        pytest.skip("needs shellcheck")
    result = jobs.run(["shellcheck", "-x", *LAUNCH.glob("*.sh"), LAUNCH / "slurm.sbatch"])
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("name", ["single_node.sh", "multi_node.sh", "torchrun.sh"])
def test_help_works_through_a_link(tmp_path, name):
    (tmp_path / "link").symlink_to(LAUNCH / name)
    result = jobs.run(["./link", "--help"], tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert f"  {name} " in result.stdout


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("single_node.sh", ["--num_gpus"], "--num_gpus needs a value"),
        ("single_node.sh", ["--num-gpus=two"], "--num_gpus takes a whole number"),
        ("single_node.sh", ["--num_gpus", "1", "--include", "localhost:0"], "exclude each other"),
        ("multi_node.sh", ["--hostfile", "missing"], "--hostfile must name a file"),
        ("multi_node.sh", ["--hostfile", __file__, "--no_ssh"], "--no_ssh and --node_rank go together"),
        ("torchrun.sh", ["--nnodes", "2"], "--nnodes needs --master_addr"),
    ],
)
def test_bad_options_are_refused(tmp_path, name, options, message):
    result = jobs.run([LAUNCH / name, *options], tmp_path, TMPDIR=str(tmp_path))
    assert result.returncode == 2
    assert message in result.stderr
    assert not os.listdir(tmp_path)


@pytest.mark.full
def test_flags_devices_and_a_signal_reach_the_rank(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    run = tmp_path / "my runs" / AWKWARD
    command = script("single_node.sh", jobs.tiny("my runs", AWKWARD, **ENDLESS), "--include", "localhost:1")
    with Job(command, tmp_path, CUDA_VISIBLE_DEVICES="GPU-a,GPU-b", TMPDIR=str(temporary)) as job:
        job.reach(run, 2)
        (rank,) = job.ranks
        assert rank.environ()["CUDA_VISIBLE_DEVICES"] == "GPU-b"
        job.process.send_signal(signal.SIGUSR1)
        job.ends_with(138)
    assert not is_alive(rank)
    assert stopped_at(run) >= 2
    assert not list(temporary.glob("tmp.*"))


@pytest.mark.full
@pytest.mark.parametrize(("name", "number"), [("single_node.sh", signal.SIGINT), ("torchrun.sh", signal.SIGTERM)])
def test_a_signal_to_the_process_group_stops_two_ranks_with_a_checkpoint(tmp_path, name, number):
    with Job(script(name, jobs.tiny(tmp_path, AWKWARD, **ENDLESS), "--num_gpus", 2)) as job:
        job.reach(tmp_path / AWKWARD, 2)
        ranks = job.ranks
        os.killpg(job.process.pid, number)
        assert "Traceback" not in job.ends_with(128 + number)
    assert [is_alive(rank) for rank in ranks] == [False, False]
    assert stopped_at(tmp_path / AWKWARD) >= 2


@pytest.mark.full
def test_the_rank_stops_when_the_script_is_killed(tmp_path):
    with Job(script("single_node.sh", jobs.tiny(tmp_path, **ENDLESS), "--num_gpus", 1)) as job:
        job.reach(tmp_path / "run", 2)
        (rank,) = job.ranks
        os.killpg(job.process.pid, signal.SIGKILL)
        wait_until(lambda: not is_alive(rank))
    assert stopped_at(tmp_path / "run") >= 2


@pytest.mark.full
def test_a_signal_before_any_rank_has_started_ends_the_launcher(tmp_path):
    with Job(script("single_node.sh", jobs.tiny(tmp_path, **ENDLESS)), TMPDIR=str(tmp_path)) as job:
        job.wait_for(lambda: job.output)  # DeepSpeed's first line
        job.process.terminate()
        job.ends_with(143)
    assert not (tmp_path / "run").exists()


@pytest.mark.full
@pytest.mark.parametrize("name", ["single_node.sh", "torchrun.sh"])
def test_a_bad_flag_is_refused_once_with_its_code(tmp_path, name):
    with Job(script(name, jobs.tiny(tmp_path, h_dim=33), "--num_gpus", 2)) as job:
        assert job.ends_with(2).count("--h_dim 33 is not a multiple") == 1


@pytest.mark.full
def test_torchrun_restarts_after_a_killed_rank_but_not_after_a_stop_file(tmp_path):
    run = tmp_path / "run"
    with Job(script("torchrun.sh", jobs.tiny(tmp_path, **ENDLESS), "--num_gpus", 2)) as job:
        job.reach(run, STEADY["checkpoint_every"] + 1)
        job.ranks[1].kill()
        job.wait_for(lambda: "Resuming from step" in job.output)
        job.reach(run, last_step(run) + 2)
        (run / "STOP").touch()
        assert job.ends_with(143).count("Resuming from step") == 1
    assert jobs.column(run, "step") == list(range(1, stopped_at(run) + 1))
