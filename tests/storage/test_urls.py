"""Data, runs and models are read from URLs; credentials are kept nowhere; a bad URL is refused before any work."""

import functools
import json
import os
import shlex
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from pretrain import cli, terminal
from pretrain.config import urls
from pretrain.train import train
from tests import s3
from tests.jobs import tiny, weights, words

WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "log", "tree", "red", "old"]
TEXT = "".join(f"{a} {b} {c}\n" for a in WORDS for b in WORDS for c in WORDS[:3]).encode()
PASSWORD = s3.SECRET.partition("/")[2]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in this process and an empty folder. Returns its exit code, output and error."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setattr(terminal, "show_logs", lambda: None)
    monkeypatch.setattr(urls, "_secrets", {})

    def call(line):
        with pytest.raises(SystemExit) as ending:
            cli.main(shlex.split(line))
        return ending.value.code, *capsys.readouterr()

    return call


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("s3://key:a/b+c@bucket/runs", "s3://bucket/runs"),
        ("--dataset=sftp://me:p@ss,word@host:22/a@b.txt", "--dataset=sftp://host:22/a@b.txt"),
        ("https://token@host/a.txt?X-Amz-Signature=1&b=2,sample", "https://host/a.txt,sample"),
        ("s3://a/x,gs://k:s@b/y", "s3://a/x,gs://b/y"),
        ("See https://host/a.txt?hidden; then", "See https://host/a.txt; then"),
        ("'https://host/a,b.txt?fields=a,hidden#hidden'", "'https://host/a,b.txt'"),
        ("https://host?mail=hidden@example.invalid", "https://host"),
        ("az://box/a.txt?hiddenhiddenhidden", "az://box/a.txt"),
        ("https:/host/a?hidden host.example/a?hidden a.txt?sig=hidden", "https:/host/a host.example/a a.txt"),
        ("me:hidden@host.example/a https:/me:hidden@host/a", "host.example/a https:/host/a"),
        *((x, x) for x in ("did you mean a/b.txt?", "part-?.txt", "s3://b/?/year=1/a", "--lr: 1, or a@b.example")),
        *((x, x) for x in ("http://host:80/a@b", "abfs://box@account/x", "s3://b/part-?.txt", "hf://datasets/a/b@v1")),
    ],
)
def test_only_credentials_are_dropped(given, kept):
    assert urls.redacted(given) == kept


def test_a_run_from_and_to_urls_keeps_no_credentials_and_serves_the_other_commands(
    url, server, command, monkeypatch, tmp_path, log
):
    server.files.pipe(f"{url}/text.txt", TEXT)
    signed = url.replace("://", f"://made-up:{s3.SECRET}@")
    line = ["train", *words(tiny(f"{signed}/runs/", dataset=f"{signed}/text.txt", num_iterations=2, vocab_size=280))]
    monkeypatch.setattr(sys, "orig_argv", line)
    with monkeypatch.context() as without_keys:
        without_keys.delenv("AWS_ACCESS_KEY_ID")
        without_keys.delenv("AWS_SECRET_ACCESS_KEY")
        assert command(shlex.join(line))[0] == 0
    stored = server.files.cat(f"{url}/runs", recursive=True, on_error="omit")
    assert f"{url}/text.txt".encode() in stored[f"{url[5:]}/runs/run/environment.json"]
    kept = [*stored.values(), *(x.read_bytes() for x in tmp_path.rglob("*") if x.is_file()), "".join(log).encode()]
    assert not any(PASSWORD.encode() in content for content in kept)

    monkeypatch.setenv("PRETRAIN_CACHE", str(tmp_path / "blank"))
    assert "finished  2/2" in command(f"runs {url}/runs")[1]
    assert command(f"export {url}/runs/run --output out")[0] == 0
    assert command(f"export {url}/runs/run --step best --output best")[0] == 0
    torch.testing.assert_close(weights("out"), weights("best"), atol=0, rtol=0)
    filled = {command(f"fill {x} 'the <mask> sat'")[:2] for x in ("out", f"{url}/runs/run", f"{url}/runs/run/best")}
    assert len(filled) == 1 and filled.pop()[0] == 0
    code, _, error = command(f"train {shlex.join(line[1:])}")
    assert code == 2 and f"{url}/runs/run exists already" in error


@pytest.mark.full
def test_training_and_fine_tuning_start_from_a_url(url, server, command, tmp_path):
    train(**tiny(url, "base", num_iterations=1))
    flags = {"dataset": "sample", "init_from": f"{url}/base", "num_iterations": 1, "max_validation_documents": 5}
    run = train(checkpoint_dir=url, **flags)
    assert f"from `{url}/base`" in (run / "model/README.md").read_text()
    train(checkpoint_dir=tmp_path, config=run / "hparams.json")
    rows = (json.dumps({"text": f"{word} sat", "label": "ab"[n % 2]}) for n, word in enumerate(WORDS * 4))
    server.files.pipe(f"{url}/rows.jsonl", "\n".join(rows).encode())
    data = f"--dataset {url}/rows.jsonl --validation_dataset {url}/rows.jsonl --epochs 1"
    line = f"finetune {url}/base --task classification {data} --checkpoint_dir {url} --run_name t"
    code, output, error = command(line)
    assert code == 0, error
    assert "accuracy" in output and server.files.exists(f"{url}/t/model/scores.json")


def test_a_folder_a_glob_and_a_file_follow_the_bucket(url, server, command):
    def read(name):
        return [json.loads(line) for line in command(f"preview --limit 0 --dataset '{url}/{name}'")[1].splitlines()]

    server.files.pipe({f"{url}/c/train/{n:02d}.txt": f"doc {n}".encode() for n in range(25)})
    server.files.pipe({f"{url}/c/test.txt": b"held", f"{url}/c2/other.txt": b"other", f"{url}/[1].txt": b"odd"})
    assert read("c") == [f"doc {n}" for n in range(25)]
    assert (read("c/train/2?.txt"), read("c/test.txt")) == ([f"doc {n}" for n in range(20, 25)], ["held"])
    assert read("[1].txt") == ["odd"]
    server.files.pipe(f"{url}/c/train/00.txt", b"new 0")
    server.files.rm_file(f"{url}/c/train/01.txt")
    server.requests.clear()
    assert read("c/")[:2] == ["new 0", "doc 2"]
    assert [x.rpartition("/")[2] for x in server.requests if x.endswith(".txt")] == ["00.txt"]
    server.files.pipe(f"{url}/bad.jsonl", b'{"text": "a"}\n{"text":\n')
    assert f"{url}/bad.jsonl, line 2" in command(f"preview --dataset {url}/bad.jsonl")[2]


def test_a_signed_web_address_is_sent_whole_and_shown_bare(command, tmp_path, log):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    (tmp_path / "a.jsonl").write_text('{"text": "from the web"}\n')
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as web:
        threading.Thread(target=web.serve_forever, args=[0.02], daemon=True).start()
        address = f"http://127.0.0.1:{web.server_port}"
        found, missing = (command(f"preview --dataset {address}/{x}.jsonl?sig=hidden") for x in "ab")
        web.shutdown()
    assert found[:2] == (0, '"from the web"\n') and asked[0] == "/a.jsonl?sig=hidden"
    assert missing[0] == 2 and "hidden" not in missing[2] + "".join(log)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train --dataset sample --checkpoint_dir s3://key:hidden@absent/runs", "make the bucket first"),
        ("train --dataset sample --checkpoint_dir {url}/readonly", "set credentials that allow"),
        ("train --dataset sample --checkpoint_dir {url} --run_name taken", "exists and is not a run"),
        ("train --dataset sample --checkpoint_dir nonesuch://bucket/runs", "can't be opened"),
        ("train --dataset sample --checkpoint_dir gs://bucket/runs", 'pip install ".[gcs]"'),
        ("train --dataset sample --checkpoint_dir s3://", "is a URL"),
        ("train --load_checkpoint_dir {url}/taken", "is not a run"),
        ("train --dataset {url}/none.txt --checkpoint_dir runs", "does not exist"),
        ("preview --dataset {url}/*.csv", "matches no files"),
        ("export {url}/taken --output x", "is not a run"),
        ("fill {url}/taken '<mask>'", "neither a run nor a model"),
        ("runs {url}", "holds no runs"),
        ("runs {url} s3://key:hidden@bucket/x", "belongs to no flag"),
    ],
)
def test_a_bad_url_is_refused_and_leaves_nothing(line, cause, url, server, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    server.files.pipe(f"{url}/taken/notes.txt", b"mine")
    server.admits = lambda request: not (request.startswith("PUT") and "readonly" in request)
    code, _, error = command(line.format(url=url))
    assert code == 2 and cause in error and "hidden" not in error
    assert not os.listdir() and len(server.files.find(url)) == 1


def test_without_credentials_or_a_server_nothing_starts(url, server, command, monkeypatch):
    line = f"train --dataset sample --checkpoint_dir {url}"
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    code, _, error = command(line)
    assert code == 2 and "set credentials" in error
    server.stop()
    try:
        code, _, error = command(line.replace("://", "://made-up:made-up@"))
    finally:
        server.start()
    assert code == 2 and "check the URL, the endpoint and the network" in error
