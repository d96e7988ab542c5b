"""Logs reach a bucket as tails, so the bytes that are sent grow with the log."""

import random
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pretrain.commands.runs import runs
from pretrain.experiment import log_tails
from pretrain.experiment.directory import find_run
from pretrain.experiment.metrics import read_rows
from pretrain.run.stores import uploader
from pretrain.storage.bucket import Bucket
from pretrain.train import train
from tests.jobs import assert_same_run, column, tiny
from tests.storage.test_bucket_store import before_steps, copied, local, until, wipe


class Store(dict):
    """It holds objects in memory, counts the bytes written, and fails a share of the changes, made or not."""

    def __init__(self, failing=0.0):
        self.written, self._failing, self._draw = 0, failing, random.Random(0)

    def write(self, name, content):
        self._may_fail()
        self[name] = content
        self.written += len(content)
        self._may_fail()

    def delete(self, name):
        self._may_fail()
        del self[name]

    def _may_fail(self):
        if self._draw.random() < self._failing:
            raise OSError

    def joined(self, folder):
        shutil.rmtree(folder / "run", ignore_errors=True)
        (folder / "run").mkdir()
        for name, content in self.items():
            (folder / "run" / name).write_bytes(content)
        log_tails.join(folder / "run")
        assert [path.name for path in (folder / "run").iterdir()] == ["log"]
        return (folder / "run" / "log").read_bytes()


def test_a_day_of_rounds_sends_each_byte_a_few_times_in_few_objects(tmp_path):
    store, draw, content, most = Store(), random.Random(0), b"", 0
    sender = log_tails.Sender(store)
    for _ in range(2880):
        content += draw.randbytes(draw.randint(1, 200))
        sender.send("log", content, list(store), is_last=False)
        most = max(most, len(store))
    assert store.joined(tmp_path) == content and store.written < 6 * len(content) and most < 40
    sender.send("log", content, list(store), is_last=True)
    assert store == {"log": content}


def test_failures_and_rewritten_logs_lose_no_byte_that_was_sent(tmp_path):
    store, draw, content, safe = Store(failing=0.1), random.Random(0), b"first", b""
    sender = log_tails.Sender(store)
    for number in range(1, 300):
        if number % 70 == 0:  # a resume drops rows
            content = content[: len(content) // 2]
            safe = safe[: len(content)]
        content += draw.randbytes(draw.randint(1, 20))
        try:
            sender.send("log", content, list(store), is_last=False)
        except OSError:
            assert not store or store.joined(tmp_path).startswith(safe)
        else:
            assert store.joined(tmp_path) == content
            safe = content


@pytest.mark.full
def test_readers_and_a_blank_machine_get_the_whole_log_of_a_live_run(url, server, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(uploader, "_SECONDS_BETWEEN_ROUNDS", 0.2)
    flags = {"num_iterations": 16, "checkpoint_every": 12, "eval_every": 0, "auto_resume": True}
    bucket, live = Bucket(f"{url}/run", ""), EventAccumulator(f"{url}/run/tb_dir")

    def is_sent():
        listing, names = bucket.listing(), ("metrics.jsonl", "tb_dir/")
        there = sum(x.size for name, x in listing.items() if name.startswith(names))
        return there == sum(x.stat().st_size for x in [local(url) / names[0], *local(url).glob("tb_dir/*")])

    def watch():
        until(is_sent)
        live.Reload()

    def lose_the_machine():
        until(lambda: "global_step12/manifest.json" in bucket.listing())
        watch()
        assert len(read_rows(find_run(f"{url}/run", "RUN").path)) == 15
        runs(url)
        assert "15/16" in capsys.readouterr().out
        server.files.copy(f"{url}/run", f"{url}/lost/run", recursive=True)

    with before_steps(dict.fromkeys(range(1, 16), watch) | {16: lose_the_machine}):
        whole = train(**tiny(url, **flags))
    assert [x.value for x in live.Reload().Scalars("Train/loss")] == pytest.approx(column(whole, "loss"))
    sent = sum(size for request, size in server.received.items() if f"{url[5:]}/run/metrics.jsonl" in request)
    assert sent < 4 * (whole / "metrics.jsonl").stat().st_size
    assert bucket.read("metrics.jsonl") == (whole / "metrics.jsonl").read_bytes()

    server.files.rm(f"{url}/lost/run/.leases", recursive=True)
    by_hand = copied(server, f"{url}/lost", tmp_path)
    assert list(by_hand.glob("metrics.jsonl.from*"))
    assert_same_run(train(load_checkpoint_dir=by_hand), whole)
    train(load_checkpoint_dir=f"{url}/lost/run")
    wipe(f"{url}/lost")
    assert_same_run(copied(server, f"{url}/lost", tmp_path / "again"), whole)
    curves = EventAccumulator(f"{url}/lost/run/tb_dir").Reload().Scalars("Train/loss")
    assert [point.step for point in curves] == list(range(1, 17))
