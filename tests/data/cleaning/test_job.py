"""The output is the same however the job is run or killed, and bad input leaves nothing."""

import json
import os
import shutil
import signal
import sys
import time

import psutil
import pytest

from pretrain import RunFailed, UsageError
from pretrain.commands.clean import clean
from pretrain.commands.data import prepare
from pretrain.data.cleaning.steps import Steps
from pretrain.data.workers import pieces
from tests import forks, jobs
from tests.data.cleaning.conftest import contents, documents, prose, written
from tests.launch.background import wait_until

TEXTS = [prose(number % 70) + " again" * (number > 90) for number in range(100)]


def stalling_at_the_last_piece(flags):
    write = Steps.write

    def stalling(self, number):
        if number == len(pieces.pieces_in(self.folder)) - 1:
            (self.output.parent / "stalled").write_text(str(os.getpid()))
            time.sleep(600)
        return write(self, number)

    Steps.write, pieces._SMALLEST_BYTES = stalling, 20_000
    clean(**flags)


def test_a_killed_job_goes_on_to_the_output_of_any_number_of_workers(cleaned, tmp_path):
    cleaned(TEXTS, "whole", workers=2)
    flags = {"dataset": tmp_path / "in.jsonl", "output": tmp_path / "a 'b' $c::[d]", "workers": 1}
    with forks.Fork(stalling_at_the_last_piece, flags) as job:
        wait_until(lambda: (tmp_path / "stalled").exists() or not job.process.is_alive())
        assert job.process.is_alive(), job.output
    worker = int((tmp_path / "stalled").read_text())
    wait_until(lambda: not psutil.pid_exists(worker) or psutil.Process(worker).status() == psutil.STATUS_ZOMBIE)
    with pytest.raises(UsageError, match="unfinished output of `pretrain clean`"):
        documents(flags["output"])
    with pytest.raises(UsageError, match=r"begun with --similarity 0\.8"):
        clean(**flags, similarity=0.9)
    first = flags["output"] / "train-00000.jsonl.zst"
    stamp = first.stat().st_mtime_ns
    assert clean(**flags) == clean(**flags) and first.stat().st_mtime_ns == stamp
    assert contents(flags["output"]) == contents(tmp_path / "whole")
    written(flags["dataset"], TEXTS[1:])
    with pytest.raises(UsageError, match="other data"):
        clean(**flags)


@pytest.mark.full
def test_a_killed_worker_ends_the_job(cleaned, monkeypatch):
    monkeypatch.setattr(pieces, "as_line", lambda text: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(RunFailed, match="same command goes on"):
        cleaned(TEXTS, workers=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dataset": "in"}, r"b\.jsonl, line 2"),
        ({"dataset": "in", "max_bad_records": 1}, r"c\.jsonl, line 2.*from 1"),
        ({"dataset": "in", "output": "in/out"}, "would become part of the input"),
        ({"dataset": "blank.txt"}, "holds no documents"),
        ({"output": "in"}, "would become part|holds other files"),
        ({"output": None}, "--output DIR is missing"),
        ({"similarity": 80}, "from 0.5 to 1, or none"),
        ({"language": "english"}, "did you mean en"),
        ({"decontaminate": "nothing.csv"}, r"--decontaminate nothing\.csv does not exist"),
    ],
)
def test_bad_input_leaves_nothing(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written(tmp_path / "in" / "a.jsonl", TEXTS)
    for name in "bc":
        (tmp_path / "in" / f"{name}.jsonl").write_text(json.dumps({"text": prose(name, 5000)}) + "\n{\n")
    (tmp_path / "blank.txt").write_text("\n \n")
    before = contents(tmp_path), sorted(tmp_path.rglob("*"))
    with pytest.raises(UsageError, match=message):
        clean(**{"dataset": "sample", "output": "out", "workers": 1} | flags)
    assert (contents(tmp_path), sorted(tmp_path.rglob("*"))) == before


def prepared(folder, name, capsys, **flags):
    data = {"new_tokenizer": "bpe", "vocab_size": 300, "whole_word_masking": True}
    prepare(dataset=folder / "in.jsonl", cache_dir=folder / name, **data, **flags)
    entries = {path: x for path, x in contents(folder / name / "tokens").items() if path.suffix == ".bin"}
    return entries, json.loads(capsys.readouterr().out) | {"cache": None}


def test_workers_prepare_the_cache_entry_of_one_process(tmp_path, capsys):
    written(tmp_path / "in.jsonl", [*TEXTS, "", "\x01"])
    entry, summary = prepared(tmp_path, "one", capsys)
    assert len(entry) == 4 and prepared(tmp_path, "two", capsys, workers=2) == (entry, summary)
    assert sum(path.is_dir() for path in (tmp_path / "two" / "tokens").iterdir()) == 1


@pytest.mark.full
def test_ray_gives_the_local_result(tmp_path):
    """Ray asks the clouds' metadata services where it runs, so it gets a network of its own, with nothing in it."""
    pytest.importorskip("ray")
    offline = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or jobs.run([*offline, "true"]).returncode:
        pytest.skip("needs network namespaces and iproute2")
    data = written(tmp_path / "in.jsonl", [prose(number % 5000) for number in range(7000)])  # two pieces
    for name in ("local", "ray"):
        flags, tokenizer = ["--dataset", data, "--executor", name, "--workers", 2], ["--new_tokenizer", "bpe"]
        for words in (
            ["clean", "--output", tmp_path / name, "--similarity", 1],
            ["prepare", "--cache_dir", tmp_path / f"{name}_cache", *tokenizer, "--vocab_size", 300],
        ):
            result = jobs.run([*offline, sys.executable, "-m", "pretrain", *words, *flags])
            assert result.returncode == 0, result.stderr
    assert contents(tmp_path / "ray") == contents(tmp_path / "local")
    local, by_ray = (
        [x.read_bytes() for x in sorted(tmp_path.glob(f"{y}_cache/tokens/*/*.bin"))] for y in ("local", "ray")
    )
    assert len(local) == 3 and by_ray == local
