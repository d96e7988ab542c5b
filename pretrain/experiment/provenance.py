"""Provenance is what it takes to repeat a run: the state of the user's code, and the machine."""

import os
import platform
import shutil
import sys
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import sh
from loguru import logger

from pretrain import files
from pretrain.config.urls import redacted, without_credentials
from pretrain.experiment import layout
from pretrain.experiment.git_patch import shareable_patch

_PACKAGES = ("pretrain", "torch", "deepspeed", "transformers", "tokenizers", "datasets", "numpy", "tensorboard")
_GIT_SECONDS = 60

# Plumbing, unlike `git diff`, ignores the settings that make a patch unfit for `git apply`: colours, prefixes,
# context lines, relative paths, external drivers and text conversion.
_DIFF = ("diff-index", "--patch", "--unified=3", "HEAD", "--")
# Git takes a file above the threshold for binary, and doesn't compare its lines.
_SETTINGS = ("-c", "diff.suppressBlankEmpty=false", "-c", "core.quotePath=false", "-c", "core.bigFileThreshold=8m")
_MOST_NAMES = 50


def record_git(run: Path) -> None:
    """Write githash.log and gitdiff.log for the working directory's repository; without one, both are empty."""
    head = diff = b""
    try:
        head = _git("rev-parse", "--verify", "--quiet", "HEAD")
        diff = _git(*_SETTINGS, *_DIFF)
    except (sh.CommandNotFound, sh.ErrorReturnCode, sh.TimeoutException, sh.ForkException, OSError) as error:
        missing = "gitdiff.log is" if head else "githash.log and gitdiff.log are"
        logger.warning("{} empty: {}", missing, _reason(error))
    files.write_bytes(run / layout.GIT_HASH, head)
    patch = shareable_patch(diff)
    files.write_bytes(run / layout.GIT_DIFF, patch.content)
    if patch.held:
        logger.info(f"gitdiff.log holds the uncommitted changes to {_listed(patch.held)}")
    if patch.left_out:
        logger.warning(f"gitdiff.log leaves out the uncommitted changes to {_listed(patch.left_out)}")


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(sorted(names)[:_MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")


def describe_environment(world_size: int) -> dict[str, Any]:
    """Return the content of environment.json. Environment variables hold secrets, so none is included."""
    import psutil
    import torch

    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return {
        "command": [redacted(without_credentials(word)) for word in sys.orig_argv],
        "working_directory": _working_directory(),
        "hostname": platform.node(),
        "platform": platform.platform(),
        "versions": {
            "python": platform.python_version(),
            **{package: _version(package) for package in _PACKAGES},
            "cuda": torch.version.cuda,
        },
        "devices": [{"name": gpu.name, "memory_gb": round(gpu.total_memory / 1e9, 1)} for gpu in gpus]
        or [{"name": processor, "memory_gb": round(psutil.virtual_memory().total / 1e9, 1)}],
        "cpu_count": os.cpu_count(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "world_size": world_size,
    }


def _git(*arguments: str) -> bytes:
    program = shutil.which("git")
    if program is None:
        raise sh.CommandNotFound("git")
    # GIT_DIFF_OPTS overrides the number of context lines, and `_reason` reads git's messages in English.
    environment = {name: value for name, value in os.environ.items() if name != "GIT_DIFF_OPTS"} | {"LC_ALL": "C"}
    command = sh.Command(program)(*arguments, _env=environment, _tty_out=False, _timeout=_GIT_SECONDS, _return_cmd=True)
    return command.stdout


def _reason(error: Exception) -> str:
    if isinstance(error, sh.CommandNotFound):
        return "git is not installed"
    if isinstance(error, sh.TimeoutException):
        return f"git took more than {_GIT_SECONDS} seconds"
    if not isinstance(error, sh.ErrorReturnCode):
        return f"git could not be run ({str(error).strip().splitlines()[-1]})"
    message = error.stderr.decode(errors="replace").strip()
    if "not a git repository" in message:
        return "the working directory is not in a git repository"
    return f"git says: {message.splitlines()[0]}" if message else "the git repository has no commit yet"


def _working_directory() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


@cache
def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
