import json
import os
import random
import re
import shutil
import socket
import string
import subprocess
import sys

import pytest
from loguru import logger

from pretrain.experiment.provenance import describe_environment, record_git

needs_git = pytest.mark.skipif(shutil.which("git") is None, reason="needs git")

AWKWARD_CONFIG = """
[color]
    ui = always
[core]
    pager = false
[diff]
    noprefix = true
    mnemonicPrefix = true
    context = 0
    relative = true
    external = false
    suppressBlankEmpty = true
[diff "shout"]
    textconv = tr a-z A-Z <
"""


def git(*arguments):
    return subprocess.check_output(["git", "-c", "user.name=a", "-c", "user.email=a@example.invalid", *arguments])


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    (tmp_path / "my [project] 语").mkdir()
    monkeypatch.chdir(tmp_path / "my [project] 语")
    return tmp_path / "my [project] 语"


@pytest.fixture
def notices():
    messages = []
    sink = logger.add(messages.append, level="INFO", format="{message}")
    yield messages
    logger.remove(sink)


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {path.relative_to(folder): (path.read_bytes(), path.stat().st_mode & 0o100) for path in paths}


@needs_git
def test_the_patch_rebuilds_the_working_tree_whatever_the_config(project, tmp_path, monkeypatch, notices):
    before = {"edited.txt": b"a\n\nb\nc\nd\n", "latin": b"caf\xe9\r\n", "blob": b"\0\1", "gone": b"x\n", "HEAD": b"h"}
    for name, content in (before | {".gitattributes": b"*.txt diff=shout\n"}).items():
        (project / name).write_bytes(content)
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "first")
    git("clone", "-q", ".", tmp_path / "clone")
    (project / "sub").mkdir()
    after = {"edited.txt": b"a\n\nB\nc\nd\n", "latin": b"th\xe9\r\n", "sub/staged 语": b"new"}
    for name, content in after.items():
        (project / name).write_bytes(content)
    (project / "gone").unlink()
    (project / "HEAD").chmod(0o755)
    git("add", "sub")
    (tmp_path / "gitconfig").write_text(AWKWARD_CONFIG)
    monkeypatch.setenv("GIT_DIFF_OPTS", "-u0")
    monkeypatch.chdir(project / "sub")

    record_git(tmp_path)

    assert (tmp_path / "githash.log").read_bytes() == git("rev-parse", "HEAD")
    git("-C", tmp_path / "clone", "apply", "--whitespace=nowarn", tmp_path / "gitdiff.log")
    assert contents(tmp_path / "clone") == contents(project)
    assert notices == ["gitdiff.log holds the uncommitted changes to HEAD, edited.txt, gone, latin, sub/staged 语\n"]


@needs_git
def test_the_patch_leaves_out_secrets_binaries_and_what_is_too_large(project, tmp_path, notices):
    secrets = [".env", "a b/.env.local", "KEY.PEM", "id_rsa", ".aws/config", "credentials.json", '"x"/secrets.yaml']
    changes = dict.fromkeys(secrets, b"private\n") | {"notes": b"-----BEGIN RSA PRIVATE KEY-----\nprivate\n"}
    changes |= {"weights": b"\0private", "corpus": b"private\n" * 400_000, "dump": b"private " * 1_100_000}
    kept = {"tokenizer.py": b"diff --git a/.env b/.env\nBinary files a and b differ\n", "a b/env.py": b"new\n"}
    for name in (*changes, *kept, "link", "gone.key", "touched"):
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_bytes({"gone.key": b"private\n", "touched": b"\0"}.get(name, b"old\n"))
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "first")
    git("clone", "-q", ".", clone := tmp_path / "clone")
    for name, content in (changes | kept).items():
        (project / name).write_bytes(content)
    (project / "gone.key").unlink()
    (project / "link").unlink()
    (project / "link").symlink_to("tokenizer.py")
    os.utime(project / "touched", (1, 1))

    record_git(tmp_path)

    assert b"private" not in (tmp_path / "gitdiff.log").read_bytes()
    git("-C", clone, "apply", tmp_path / "gitdiff.log")
    assert {name: (clone / name).read_bytes() for name in kept} == kept and (clone / "link").is_symlink()
    held, left_out = notices
    assert held.endswith("changes to a b/env.py, link, tokenizer.py\n")
    assert left_out.count(" (") == len(changes) + 1
    for part in (".env (may hold secrets)", "weights (binary", "corpus (beyond the limit of 2 MB)", "dump (binary or"):
        assert part in left_out


# These are made up, and put together here so that no scanner takes this file for a leak.
MADE_UP = "".join(random.Random(0).choices(string.ascii_letters + string.digits, k=40))
LEAKS = {
    "aws.yaml": "id: AKIA" + MADE_UP[:16].upper(),
    "signed.yaml": f"dataset: https://example.invalid/a.txt?{MADE_UP[:8]}",
    "login.json": '{"dataset": "s3://me:otters@bucket/a"}',
    "plain.yaml": "password: otters",
    "job.sh": "export WANDB_API_KEY=" + MADE_UP.encode().hex()[:40],
    "hub.py": f'login("hf_{MADE_UP[:34]}")',
    "unnamed.txt": "x " * 3000 + MADE_UP,
}
HARMLESS = {
    "config.yaml": "dataset: s3://bucket/corpus/part-?.txt\ntokenizer: FacebookAI/roberta-base\napi_key: ${KEY}",
    "train.py": "password = read_password(arguments)\n# See https://example.invalid/docs#usage\nversion = '1.2.3.4'",
}


@needs_git
@pytest.mark.parametrize("where", ["added", "removed", "beside"])
def test_a_file_with_a_secret_in_its_diff_is_left_out_and_named(project, tmp_path, notices, monkeypatch, where):
    def write(template):
        for name, line in (LEAKS | HARMLESS).items():
            (project / name).write_text(template.format(line))

    before, after = {"added": ("a\n", "a\n{}\n"), "removed": ("{}\n", "b\n"), "beside": ("{}\na\n", "{}\nb\n")}[where]
    write(before)
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "first")
    write(after)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("the scan uses the network"))

    record_git(tmp_path)

    patch = (tmp_path / "gitdiff.log").read_text()
    assert set(re.findall(r"(?m)^diff --git a/(\S+)", patch)) == set(HARMLESS)
    assert all(f"{name} (may hold secrets: " in notices[1] for name in LEAKS)
    assert not any(secret in patch + "".join(notices) for secret in ("otters", MADE_UP[:8]))


@needs_git
def test_a_file_that_was_only_touched_is_no_change(project, tmp_path):
    (project / "a").write_text("a")
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "first")
    os.utime(project / "a", (1, 1))
    record_git(tmp_path)
    assert (tmp_path / "gitdiff.log").read_bytes() == b""


@needs_git
@pytest.mark.parametrize("reason", ["not in a git repository", "no commit", "not installed", "bad config"])
def test_without_a_commit_there_is_one_notice_and_two_empty_files(tmp_path, monkeypatch, notices, reason):
    if reason == "no commit":
        git("init", "-q")
    elif reason == "not installed":
        monkeypatch.setenv("PATH", str(tmp_path))
    elif reason == "bad config":
        (tmp_path / "gitconfig").write_text("[[[")
    record_git(tmp_path)
    assert (tmp_path / "githash.log").read_bytes() == (tmp_path / "gitdiff.log").read_bytes() == b""
    assert len(notices) == 1 and reason in notices[0]


def test_the_environment_is_json_and_holds_no_variables(monkeypatch):
    import torch

    monkeypatch.setenv("SOME_SETTING", "not-for-the-record")
    environment = describe_environment(3)
    assert "not-for-the-record" not in json.dumps(environment, allow_nan=False)
    assert environment["world_size"] == 3
    assert environment["threads"] == torch.get_num_threads()
    assert environment["command"] == sys.orig_argv
    assert torch.__version__.startswith(environment["versions"]["torch"])
    assert environment["devices"][0]["memory_gb"] > 0
