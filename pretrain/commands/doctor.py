"""`pretrain doctor` checks the machine, and trains one real step on it."""

import os
import platform
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from loguru import logger

from pretrain import hub
from pretrain.commands import Command, parsed
from pretrain.config.paths import cache_folder, require_writable
from pretrain.config.spec import flag
from pretrain.errors import PretrainError, RunFailed

_REINSTALL = "in a checkout, run `pip install -c constraints.txt .`"
_ROOMY_GB = 5


@dataclass(frozen=True)
class DoctorFlags:
    """Doctor"""

    checkpoint_dir: str = flag(".", "Where runs will go, to check its disk.")
    cache_dir: str | None = flag(None, "Token cache; else $PRETRAIN_CACHE, else ~/.cache/pretrain.")


class Finding(NamedTuple):
    text: str
    remedy: str | None = None  # it marks a warning: training works, but less well. A check that raises has failed.


def doctor(**values: Any) -> None:
    flags = parsed(DoctorFlags, values)
    checks: dict[str, Callable[[], Finding]] = {
        "versions": _versions,
        "devices": _devices,
        "precisions": _precisions,
        "compiler": _compiler,
        "hub": _hub,
        "run disk": lambda: _disk(Path(os.path.abspath(flags.checkpoint_dir)), "--checkpoint_dir"),
        "cache disk": lambda: _disk(cache_folder(flags.cache_dir), "--cache_dir"),
        "training step": _training_step,
    }
    failed = []
    for name, check in checks.items():
        try:
            finding = check()
            verdict = "warning" if finding.remedy else "ok"
        except Exception as error:  # a broken installation raises anything
            is_explained = isinstance(error, PretrainError)
            finding = Finding(str(error)) if is_explained else Finding(f"{type(error).__name__}: {error}", _REINSTALL)
            verdict = "FAILED"
            failed.append(name)
        remedy = f"\n{'':<23}remedy: {finding.remedy}" if finding.remedy else ""
        print(f"{verdict:<8}{name:<15}{finding.text}{remedy}", flush=True)
    if failed:
        raise RunFailed(f"This machine is not ready to train: see {', '.join(failed)} above")


def _versions() -> Finding:
    import torch

    versions = {"python": platform.python_version(), "torch": torch.__version__}  # only this names its CUDA build
    versions |= {name: metadata.version(name) for name in ("deepspeed", "transformers", "datasets", "tokenizers")}
    return Finding(", ".join(f"{name} {version}" for name, version in versions.items()))


def _devices() -> Finding:
    import torch

    from pretrain.experiment.provenance import describe_environment

    found = ", ".join(f"{x['name']} ({x['memory_gb']} GB)" for x in describe_environment(1)["devices"])
    if not torch.cuda.is_available() and shutil.which("nvidia-smi"):
        remedy = "install a CUDA build of torch that suits the driver, and check CUDA_VISIBLE_DEVICES"
        return Finding(f"{found}; there is an NVIDIA driver, but torch sees no GPU", remedy)
    return Finding(found if torch.cuda.is_available() else f"{found}, {os.cpu_count()} cores; no GPU")


def _precisions() -> Finding:
    import torch

    from pretrain.distributed import hardware

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    native = hardware.native_precisions(device)
    return Finding(f"native: {', '.join(native)}; --dtype auto takes {hardware.choose_dtype('auto', native, device)}")


def _compiler() -> Finding:
    from pretrain.backend import cpu_adam

    if problem := cpu_adam.problem():
        remedy = "install g++ and Python's headers (build-essential and python3-dev on Debian)"
        return Finding(f"torch's Adam will stand in for DeepSpeed's CPU Adam: {problem}", remedy)
    return Finding("DeepSpeed's CPU Adam is built")


def _hub() -> Finding:
    if problem := hub.problem():
        return Finding(problem, "set HTTPS_PROXY or HF_ENDPOINT, or train offline: --dataset PATH --new_tokenizer bpe")
    return Finding("the Hugging Face hub answers")


def _disk(folder: Path, name: str) -> Finding:
    require_writable(folder, name)
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free / 1e9
    return Finding(
        f"{free:,.1f} GB free at {folder}", f"make room, or choose another {name}" if free < _ROOMY_GB else None
    )


def _training_step() -> Finding:
    from pretrain.experiment.metrics import read_rows
    from pretrain.train import train

    data = {"dataset": "sample", "new_tokenizer": "bpe", "vocab_size": 300, "max_seq_length": 32, "eval_every": 0}
    logger.disable("pretrain")
    try:
        with tempfile.TemporaryDirectory() as folder:
            run = train(checkpoint_dir=folder, cache_dir=folder, model_size="tiny", num_iterations=1, **data)
            return Finding(f"trained, saved and exported a tiny model; loss {read_rows(run)[0]['loss']:.2f}")
    finally:
        logger.enable("pretrain")


DOCTOR = Command("Check this machine, and say how to mend what is wrong.", DoctorFlags, doctor)
