"""Kill a real two-rank run at seeded random moments, restart it each time, and compare it with an undisturbed one.

With --wipe the run is in a bucket on localhost, and each kill also deletes all that the machine had.
"""

import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import fire
import psutil

from pretrain.cli import main
from pretrain.run.stores.local_copy import LocalCopy
from pretrain.storage.cache_entries import NOT_UPLOADED
from tests import forks, jobs

STEPS_A_KILL = 12
STEPS_A_WIPE = 60  # training runs ahead of its uploads
FLAGS = {
    "dropout": 0.1,
    "adam_beta2": 0.98,
    "lr_schedule": "cosine",
    "warmup": 0.1,
    "batch_size": 4,
    "gradient_accumulation_steps": 2,
    "checkpoint_every": 3,
    "keep_checkpoints": 2,
    "log_every": 2,
    "eval_every": 10,
    "auto_resume": True,
}


class Job:
    def __init__(self, launcher, flags, log):
        with log.open("a") as output:
            command = [*launcher, str(jobs.SCRIPT), *jobs.words(flags)]
            self.process = subprocess.Popen(
                command, env=jobs.environment(), stdout=output, stderr=output, start_new_session=True
            )
        self._log, self._family = log, [psutil.Process(self.process.pid)]

    def family(self):
        """Remembered, since orphans can't be found from the launcher."""
        with suppress(psutil.Error):
            self._family += [x for x in self._family[0].children(recursive=True) if x not in self._family]
        return self._family

    def ranks(self):
        found = {}
        for process in self.family():
            with suppress(psutil.Error):
                if "RANK" in process.environ() and "RANK" not in process.parent().environ():
                    found[int(process.environ()["RANK"])] = process
        return [found[rank] for rank in sorted(found)]

    def is_over(self):
        return self.process.poll() is not None

    def exit_code(self):
        return self.process.wait()

    def output(self):
        return self._log.read_text()[-3000:]

    def wait_until(self, condition, pause=0.02):
        """False if the job ended first."""
        deadline = time.monotonic() + 600
        while not condition():
            if self.is_over():
                return False
            assert time.monotonic() < deadline, self.output()
            time.sleep(pause)
        return True

    def wait_for_all(self, seconds=120):
        family, deadline = self.family(), time.monotonic() + seconds
        while survivors := [process for process in family if is_alive(process)]:
            if time.monotonic() > deadline:
                send(signal.SIGKILL, survivors)
                raise AssertionError(f"{survivors} outlived the job\n{self.output()}")
            time.sleep(0.05)
        return self.exit_code()


class ForkedJob(Job):
    """Ranks that have no launcher, and so must notice by themselves when another is gone."""

    def __init__(self, ranks):
        self._forks, self._family = ranks, [psutil.Process(rank.process.pid) for rank in ranks]

    def ranks(self):
        return self._family[: len(self._forks)]

    def is_over(self):
        return not all(rank.process.is_alive() for rank in self._forks)

    def exit_code(self):
        for rank in self._forks:
            rank.process.join()
        return max((rank.process.exitcode for rank in self._forks), key=abs)

    def output(self):
        return "".join(rank.output[-3000:] for rank in self._forks)


def is_alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def send(number, processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def last_step(run):
    return max((row["step"] for row in jobs.rows(run)), default=0)


def is_saving(run):
    return run.exists() and any(name.startswith(".global_step") for name in os.listdir(run))


def disturb(job, run, chance, number, has_to_download=False):
    """Returns what was done."""
    moment = ("during a save", "between saves", "during a save", "during a save", "while starting")[number % 5]
    signal_number = signal.SIGKILL if number == 0 else chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
    if has_to_download and moment != "while starting":
        job.wait_until(lambda: (run.parent / NOT_UPLOADED).exists())
    goal = last_step(run) + chance.randint(2, STEPS_A_KILL // 2)
    if moment == "while starting":
        job.wait_until(lambda: len(job.ranks()) == 2)
        time.sleep(chance.uniform(0, 1 if has_to_download else 5))
    else:
        job.wait_until(lambda: last_step(run) >= goal)
    ranks, family = job.ranks(), job.family()
    if moment == "during a save":
        job.wait_until(lambda: is_saving(run), pause=0.001)
    time.sleep(chance.uniform(0, 0.01))
    was_saving = is_saving(run)
    assert not job.is_over(), "the run ended before it could be disturbed"
    whom = chance.choice(["one rank", "every process"])
    if moment == "while starting" and isinstance(job, ForkedJob):
        whom = "every process"  # before the ranks have met, only a launcher can tell that one is gone
    send(signal_number, [chance.choice(ranks)] if whom == "one rank" else family)
    assert job.wait_for_all() != 0
    return f"{signal_number.name} to {whom} " + (
        "during a save" if was_saving else moment.replace("during a", "after a")
    )


class Uploads:
    """What the server has seen of the checkpoints."""

    def __init__(self, server):
        self.begun = []
        self._answered, server.admits = server.requests, self._note

    def _note(self, request):
        if request.startswith("PUT") and "/global_step" in request:
            self.begun.append(request)
        return True

    def count_whole(self):
        return sum(x.startswith("PUT") and "/global_step" in x and "manifest" in x for x in self._answered)


def disturb_an_upload(job, uploads, chance):
    """Let a checkpoint arrive, so that the run gets on, and kill the job at one of the next one's files."""
    whole = uploads.count_whole()
    job.wait_until(lambda: uploads.count_whole() > whole)
    ranks, family, goal = job.ranks(), job.family(), len(uploads.begun) + chance.randint(1, 7)
    job.wait_until(lambda: len(uploads.begun) >= goal, pause=0.001)
    assert not job.is_over(), "the run ended before it could be disturbed"
    whom = chance.choice(["one rank", "every process"])
    send(signal.SIGKILL, [chance.choice(ranks)] if whom == "one rank" else family)
    assert job.wait_for_all() != 0
    return f"SIGKILL to {whom} during an upload"


def chaos(kills=30, seed=0, folder=None, spare_steps=150, forked=False, wipe=False):
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as started:
        folder, chance, done = Path(folder or scratch), random.Random(seed), Counter()
        steps = kills * (STEPS_A_WIPE if wipe else STEPS_A_KILL) + spare_steps
        run, remote = folder / "disturbed", {}
        if wipe:
            from tests import s3

            server = started.enter_context(s3.serving())
            uploads, url, machine = Uploads(server), f"s3://bucket/{uuid.uuid4().hex}", folder / "machine"
            run, remote = (
                LocalCopy(f"{url}/disturbed", machine, "").path(),
                {"checkpoint_dir": url, "cache_dir": machine},
            )

        def start(name):
            flags = jobs.tiny(folder, name, **FLAGS, num_iterations=steps) | (remote if name == "disturbed" else {})
            if forked:
                return ForkedJob(started.enter_context(forks.ranks(2, main, ["train", *jobs.words(flags)])))
            return Job(jobs.torchrun(2), flags, folder / "output.log")

        def finish(name):
            job = start(name)
            assert job.wait_for_all(900) == 0, job.output()

        finish("undisturbed")
        for number in range(kills):
            job = start("disturbed")
            if wipe and number % 2 == 0:
                what = disturb_an_upload(job, uploads, chance)
            else:
                what = disturb(job, run, chance, number, has_to_download=wipe)
            done[what] += 1
            print(f"{number + 1}: {what}, at step {last_step(run)}", flush=True)
            if wipe:
                shutil.rmtree(machine, ignore_errors=True)
        finish("disturbed")
        assert not list(run.glob(".*.partial"))
        if wipe:
            server.files.get(f"{url}/disturbed", str(folder / "disturbed"), recursive=True)
        jobs.assert_same_run(folder / "disturbed", folder / "undisturbed")
        busy = sum(count for what, count in done.items() if "during a" in what)
        moment = "a save or an upload" if wipe else "a save"
        print(f"After {kills} kills, {busy} of them during {moment}, weights and losses are bit-identical")


if __name__ == "__main__":
    fire.Fire(chaos)
