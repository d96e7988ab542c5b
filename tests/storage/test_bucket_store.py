"""A run in a bucket outlives its machine, an outage and a rival."""

import errno
import os
import re
import shutil
import signal
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pretrain import RunFailed, UsageError, files
from pretrain.checkpoint import checkpoints
from pretrain.cli import main
from pretrain.experiment import remote_layout
from pretrain.experiment.directory import RunDirectory
from pretrain.run.stores import bucket, uploader
from pretrain.run.stores.local_copy import LocalCopy
from pretrain.storage import cache_entries, lease
from pretrain.storage.bucket import Bucket
from pretrain.train import train
from tests import faults, forks, jobs
from tests.case_runner import run_case
from tests.chaos import Job, chaos, last_step, send
from tests.jobs import assert_same_run, column, tiny, weights

full = pytest.mark.full
FLAGS = {"num_iterations": 8, "checkpoint_every": 4, "dropout": 0.1, "auto_resume": True, "max_validation_documents": 5}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return train(**tiny(tmp_path_factory.mktemp("local"), **FLAGS))


def local(url, cache=None):
    return LocalCopy(f"{url}/run", Path(cache or os.environ["PRETRAIN_CACHE"]), "").path()


def wipe(url):
    shutil.rmtree(local(url).parent)


def steps_in(url):
    return remote_layout.whole_steps(Bucket(f"{url}/run", "").listing())


def copied(server, url, folder):
    """As `aws s3 sync` would."""
    server.files.get(f"{url}/run", str(folder / "copy"), recursive=True)
    return folder / "copy"


def until(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def before_steps(actions):
    def change(call, _, loss):
        actions.get(call, lambda: None)()
        return loss

    return faults.changed_forward(change)


def stopped(url, step, **flags):
    with before_steps({step: lambda: (local(url) / "STOP").touch()}):
        assert run_case(tiny(url, **FLAGS | flags))[0] == 143


def test_a_blank_machine_goes_on_to_the_same_weights(url, server, undisturbed, tmp_path, log):
    stopped(url, 5, keep_checkpoints=1)
    assert steps_in(url) == [5]
    wipe(url)
    train(**tiny(url, **FLAGS))
    assert f"--load_checkpoint_dir {url}/run " in log[-1] and "Resuming from step 5" in log
    run = copied(server, url, tmp_path)
    assert_same_run(run, undisturbed)
    assert [path.name for path in run.glob("global_step*")] == [(run / "latest").read_text()] == ["global_step8"]
    assert checkpoints.damage(run / "global_step8") is None
    assert files.read_json(run / "status.json") == {"state": "finished", "step": 8}

    changes = [x.partition("/run/")[2] for x in server.requests if x.startswith(("PUT", "DELETE"))]
    of_step_8 = [number for number, name in enumerate(changes) if name.startswith("global_step8/")]
    assert changes[of_step_8[-1]] == "global_step8/manifest.json"
    assert next(x for x in changes[of_step_8[-1] :] if x.startswith("global_step5/")).endswith("manifest.json")
    assert sum(x.startswith("DELETE") and "global_step5/" in x for x in server.requests) == len(of_step_8)

    curves = EventAccumulator(f"{url}/run/tb_dir").Reload().Scalars("Train/loss")
    assert [point.value for point in curves] == pytest.approx(column(run, "loss"))


@full
def test_the_bucket_keeps_the_lowest_loss_and_a_blank_machine_goes_back_to_it(url, server, tmp_path, log):
    (tmp_path / "corpus.txt").write_text("".join(f"one two three four five six seven {x}\n" for x in range(200)))
    flags = FLAGS | {"dataset": tmp_path / "corpus.txt", "keep_checkpoints": 1, "eval_every": 0, "num_iterations": 28}
    stopped(url, 20, **flags, lr=0.01)
    train(**tiny(url, **flags, lr=0.1))
    assert steps_in(url) == [20, 28]
    wipe(url)
    log.clear()
    train(**tiny(url, **flags, lr=0.01))
    assert "Resuming from step 20" in log and steps_in(url) == [28]


@full
def test_an_outage_costs_a_warning_and_a_bounded_disk(url, server, undisturbed, tmp_path, log):
    on_disk = []

    def go_away():
        until(lambda: steps_in(url) == [1])
        server.stop()

    def come_back():
        faults.wait_for_the_save()
        on_disk.extend(checkpoints.kept_steps(local(url)))
        until(lambda: any("will be tried again" in line for line in log))
        server.start()

    with before_steps({2: go_away, 8: come_back}):
        train(**tiny(url, **FLAGS | {"checkpoint_every": 1, "keep_checkpoints": 1, "eval_every": 4}))
    assert on_disk == [1, 7] and steps_in(url) == checkpoints.kept_steps(local(url)) == [8]
    assert_same_run(copied(server, url, tmp_path), undisturbed)


def test_a_result_that_is_not_uploaded_is_kept_and_the_same_command_sends_it(url, server, monkeypatch, tmp_path):
    monkeypatch.setattr(bucket, "_PATIENCE_SECONDS", 0)
    server.admits = lambda request: not request.startswith("PUT") or "/model/" not in request
    with pytest.raises(RunFailed, match=r"not uploaded.*Access Denied"):
        train(**tiny(url, **FLAGS | {"num_iterations": 1}))
    assert b"finished" not in server.files.cat(f"{url}/run/status.json")
    (entry,) = [x for x in cache_entries.entries(tmp_path / "cache") if x.kind == "runs"]
    assert not cache_entries.remove(entry)
    server.admits = lambda request: True
    train(**tiny(url, **FLAGS | {"num_iterations": 1}))
    assert_same_run(copied(server, url, tmp_path), local(url))
    assert b"finished" in server.files.cat(f"{url}/run/status.json") and cache_entries.remove(entry)


@pytest.mark.parametrize(
    "held", ["global_step8/manifest.json", *(pytest.param(x, marks=full) for x in ("best/.export", "model/model.safe"))]
)
def test_a_kill_during_an_upload_loses_nothing(held, url, server, undisturbed, tmp_path):
    is_held, is_killed = threading.Event(), threading.Event()

    def admits(request):
        if request.startswith("PUT") and f"/run/{held}" in request:
            is_held.set()
            return not is_killed.wait(600)
        return True

    stopped(url, 4)
    server.admits = admits
    with forks.Fork(main, ["train", *jobs.words(tiny(url, **FLAGS))]) as job:
        assert is_held.wait(600), job.output
    is_killed.set()
    server.admits = lambda request: True
    wipe(url)
    train(**tiny(url, **FLAGS))
    run = copied(server, url, tmp_path)
    assert_same_run(run, undisturbed)
    assert checkpoints.damage(run / "global_step8") is None
    assert files.checksum(run / "best/model.safetensors") == files.checksum(undisturbed / "best/model.safetensors")


@pytest.mark.parametrize("launcher", [None, pytest.param("deepspeed", marks=full)])
def test_a_stop_that_a_slow_store_outlasts_is_safe_on_disk(launcher, url, server, tmp_path):
    """The store takes no tensors until the job is dead, which `deepspeed` sees to 30 seconds after SIGTERM."""
    flags = FLAGS | {"num_iterations": 10**6, "checkpoint_every": 10**6, "keep_checkpoints": 1, "dropout": 0}
    run, is_killed = local(url), threading.Event()
    stopped(url, 2, **flags)
    server.admits = lambda request: not re.match(r"PUT .*\.pt", request) or not is_killed.wait(600)
    with ExitStack() as stack:
        stack.callback(is_killed.set)
        if launcher:
            job = Job(jobs.deepspeed(2), tiny(url, **flags), tmp_path / "output.log")
            stack.callback(lambda: send(signal.SIGKILL, job.family()))
            assert job.wait_until(lambda: last_step(run) > 3), job.output()
            job.ranks()[0].parent().terminate()
            job.wait_for_all()
        else:
            fork = stack.enter_context(forks.Fork(main, ["train", *jobs.words(tiny(url, **flags))]))
            until(lambda: last_step(run) > 3)
            fork.process.terminate()
            until(lambda: "is safe in" in fork.output)
    server.admits = lambda request: True
    step = last_step(run)
    assert steps_in(url) == [2] and checkpoints.damage(copied(server, url, tmp_path / "old") / "global_step2") is None
    assert checkpoints.damage(checkpoints.folder_of(run, step)) is None

    with before_steps({1: lambda: until(lambda: step in steps_in(url))}):
        train(**tiny(url, **flags | {"num_iterations": step + 1}))
    whole = train(**tiny(tmp_path, **flags | {"num_iterations": step + 1}))
    assert_same_run(copied(server, url, tmp_path), whole, 1e-4 if launcher else 0)


def on_its_own_machine(folder, words):
    os.environ |= {"PRETRAIN_CACHE": str(folder / os.environ["RANK"]), "LOCAL_RANK": "0"}
    bucket._PATIENCE_SECONDS = 0
    main(words)


def two_machines(folder, flags, code=0):
    with forks.ranks(2, on_its_own_machine, folder, ["train", *jobs.words(flags)]) as ranks:
        return [rank.ends_with(code) for rank in ranks]


@full
@pytest.mark.parametrize("ds_config", ["zero1_offload", "zero3"])
def test_machines_need_no_shared_disk(ds_config, url, server, undisturbed, tmp_path):
    flags = FLAGS | {"dropout": 0, "batch_size": 4, "ds_config": ds_config}
    server.admits = lambda request: not request.startswith("PUT") or "rank_1" not in request
    assert "not uploaded" in two_machines(tmp_path / "old", tiny(url, **flags | {"num_iterations": 4}), 1)[0]
    assert steps_in(url) == [] and not list((tmp_path / "old/0").rglob("*rank_1*"))
    server.admits = lambda request: True
    assert "already finished" in two_machines(tmp_path / "old", tiny(url, **flags | {"num_iterations": 4}))[0]
    assert "Resuming from step 4" in two_machines(tmp_path / "new", tiny(url, **flags))[0]
    assert_same_run(copied(server, url, tmp_path), train(**tiny(tmp_path, **FLAGS | {"dropout": 0})), 1e-4)


@full
def test_a_checkpoint_of_which_a_machine_took_a_part_with_it_is_dropped(url, server, tmp_path):
    server.admits = lambda request: not request.startswith("PUT") or "rank_1" not in request
    two_machines(tmp_path, tiny(url, **FLAGS), 1)
    server.admits = lambda request: True
    shutil.rmtree(tmp_path / "1")
    output = two_machines(tmp_path, tiny(url, **FLAGS))[0]
    assert "step 8 is dropped" in output and "resumes from step 0" in output and steps_in(url) == [4, 8]


def test_a_second_job_is_refused_while_the_lease_is_renewed(url, server, monkeypatch):
    monkeypatch.setattr(lease, "_RENEW_SECONDS", 0.05)
    first = lease.Lease(f"{url}/run", "")
    first.acquire()
    with pytest.raises(UsageError, match="in use by another job"):
        train(**tiny(url, **FLAGS))
    first.release(leaves_a_run=False)
    assert not server.files.find(url)


def test_a_lease_guards_a_local_run_on_a_file_system_without_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_RENEW_SECONDS", 0.05)
    monkeypatch.setattr(files.fcntl, "flock", Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented")))
    run, seen = tmp_path / "a run [1]", []

    def start_another():
        seen.extend([RunDirectory(run).state(), run_case({"load_checkpoint_dir": run})])

    with before_steps({2: start_another}):
        train(**tiny(tmp_path, run.name, num_iterations=2))
    assert seen[0] == "running" and seen[1][0] == 2 and "in use by another job" in seen[1][1]
    assert column(train(load_checkpoint_dir=run, num_iterations=3), "step")[-1] == 3


def test_of_jobs_that_start_at_once_one_gets_the_lease(url, server):
    all_have_looked, outcomes = threading.Barrier(3), []

    def admits(request):
        is_first = not any(x.startswith("PUT") for x in server.requests)
        return not (is_first and request.startswith("PUT")) or all_have_looked.wait(600) >= 0

    server.requests.clear()
    server.admits = admits

    def start():
        try:
            (own := lease.Lease(url, "")).acquire()
            outcomes.append(own)
        except UsageError:
            outcomes.append(None)

    for thread in [threading.Thread(target=start) for _ in range(3)]:
        thread.start()
    until(lambda: len(outcomes) == 3)
    server.admits = lambda request: True
    (winner,) = filter(None, outcomes)
    winner.release(leaves_a_run=False)


@pytest.mark.parametrize("answer", [(400, "InvalidArgument"), (412, "PreconditionFailed"), (501, "NotImplemented")])
def test_a_store_that_refuses_conditional_writes_is_named_as_the_cause(answer, url, server):
    server.on_condition = answer
    with pytest.raises(UsageError, match="in a store without conditional writes") as refusal:
        train(**tiny(url, **FLAGS))
    assert "another job" not in str(refusal.value) and not server.files.find(url)


def test_where_the_condition_is_ignored_one_of_two_holders_goes_on(url, server, monkeypatch, log):
    server.on_condition = "ignore"
    first, second = lease.Lease(url, ""), lease.Lease(url, "")
    first.acquire()
    assert "ignores conditional writes" in log[-1]
    monkeypatch.setattr(second, "_numbers", list)  # it looked before the first one wrote
    second.acquire()
    with pytest.raises(lease.LeaseLost):
        first.check()
    second.check()
    for holder in (first, second):
        holder.release(leaves_a_run=False)


@full
def test_a_job_that_was_paused_leaves_the_run_to_its_successor(url, server, monkeypatch, tmp_path):
    monkeypatch.setattr(lease, "_EXPIRY_SECONDS", 0.1)
    endless = tiny(url, **FLAGS | {"num_iterations": 10**6, "keep_checkpoints": 1, "cache_dir": tmp_path / "paused"})
    with forks.Fork(main, ["train", *jobs.words(endless)]) as job:
        until(lambda: any(x.endswith("/run/latest") for x in server.requests))
        os.kill(job.process.pid, signal.SIGSTOP)
        run = train(**tiny(url, **FLAGS | {"num_iterations": steps_in(url)[-1] + 1}))
        step = checkpoints.kept_steps(run)[-1]
        os.kill(job.process.pid, signal.SIGCONT)
        assert "Another job has taken over" in job.ends_with(1)
    copy = copied(server, url, tmp_path)
    assert steps_in(url) == [step] and checkpoints.damage(checkpoints.folder_of(copy, step)) is None
    assert files.checksum(copy / "model/model.safetensors") == files.checksum(run / "model/model.safetensors")


@full
def test_a_machine_that_comes_back_follows_the_bucket(url, server, undisturbed, tmp_path, log):
    stopped(url, 2)
    train(**tiny(url, **FLAGS, cache_dir=tmp_path / "other"))
    train(**tiny(url, **FLAGS))
    assert "already finished" in log[-1]
    assert_same_run(local(url), undisturbed)


@full
@pytest.mark.parametrize("way", ["damaged", "abandoned"])
def test_a_checkpoint_that_is_passed_over_is_set_aside_in_the_bucket(way, url, server, undisturbed, tmp_path):
    train(**tiny(url, **FLAGS))
    wipe(url)
    if way == "damaged":
        name = f"{url}/run/global_step8/mp_rank_00_model_states.pt"
        server.files.pipe(name, server.files.cat(name)[:-9] + b"123456789")
    train(load_checkpoint_dir=f"{url}/run" + "/global_step4" * (way == "abandoned"))
    run = copied(server, url, tmp_path)
    assert_same_run(run, undisturbed)
    assert (run / f"{way}.global_step8/manifest.json").exists() and (run / "abandoned.model/config.json").exists()
    assert checkpoints.damage(run / "global_step8") is None


@full
def test_a_fork_goes_from_bucket_to_bucket_and_is_no_run_without_its_checkpoint(url, server, undisturbed, tmp_path):
    train(**tiny(url, "parent", **FLAGS))
    fork = {"checkpoint_dir": url, "run_name": "run", "fork_from": f"{url}/parent/global_step4", "auto_resume": True}
    server.admits = lambda request: not request.startswith("PUT") or "rank_1" not in request
    two_machines(tmp_path / "old", fork, 1)
    assert not server.files.exists(f"{url}/run/hparams.json")
    server.admits = lambda request: True
    two_machines(tmp_path / "new", fork)
    run = train(checkpoint_dir=url, fork_from=f"{url}/run", fork_step=4)
    torch.testing.assert_close(weights(run), weights(undisturbed), atol=0, rtol=0)


@full
def test_a_stop_file_in_the_bucket_stops_the_run(url, server, monkeypatch):
    monkeypatch.setattr(uploader, "_SECONDS_BETWEEN_ROUNDS", 0.05)
    stop, store = f"{url}/run/STOP", server.files
    with before_steps({1: lambda: store.pipe(stop, b""), 2: lambda: until(lambda: not store.exists(stop))}):
        assert run_case(tiny(url, **FLAGS))[0] == 143
    assert steps_in(url) in ([1], [2])


@full
def test_a_failed_job_still_uploads_its_checkpoint_and_its_error(url, server):
    assert run_case(tiny(url, **FLAGS, fault="tests.faults:out_of_memory_in_fifth_step"))[0] == 1
    assert steps_in(url) == [4] and b"The job has failed" in server.files.cat(f"{url}/run/train.log")


@full
@pytest.mark.parametrize("scheme", ["file", "memory"])
def test_other_stores_work_too(scheme, undisturbed, tmp_path):
    url = f"{scheme}://{tmp_path}/store"
    stopped(url, 5, keep_checkpoints=1)
    wipe(url)
    assert_same_run(train(**tiny(url, **FLAGS)), undisturbed)
    assert steps_in(url) == [8]


@full
def test_chaos_with_wiping(tmp_path):
    chaos(kills=3, folder=tmp_path, forked=True, wipe=True)
