"""This module builds DeepSpeed's CPU Adam, which is compiled on first use."""

import os
import platform
import re
import shutil
import sys
import sysconfig
from contextlib import redirect_stdout
from functools import cache
from importlib import metadata
from pathlib import Path

import torch
from loguru import logger

from pretrain import files
from pretrain.backend import compat
from pretrain.distributed.context import environment

_CPUINFO = Path("/proc/cpuinfo")


def build_folder() -> Path:
    """Each kind of CPU has its own folder, since the build uses -march=native."""
    lines = _CPUINFO.read_text(errors="replace").splitlines() if _CPUINFO.exists() else []
    cpu = sorted({line for line in lines if line.startswith(("model name", "flags", "Features", "CPU part"))})
    kind = files.digest(cpu, platform.machine(), sys.prefix, torch.__version__, metadata.version("deepspeed"))
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or Path.home() / ".cache" / "torch_extensions"
    return Path(root) / f"pretrain-{kind[:16]}"


@cache
def problem() -> str | None:
    """Say why CPU Adam can't be used, or return None once it is built and loaded."""
    compat.import_deepspeed()
    from deepspeed.git_version_info import installed_ops
    from deepspeed.ops.adam import DeepSpeedCPUAdam
    from deepspeed.ops.op_builder import CPUAdamBuilder

    compiler = (os.environ.get("CXX") or "c++").split()[0]
    if not installed_ops.get("cpu_adam") and not shutil.which(compiler):
        return f"there is no C++ compiler ({compiler} is not on PATH)"
    folder = build_folder()
    # ninja lies beside Python, also in an environment that was never activated.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
    try:
        with (
            files.holding(folder / "pretrain.lock", "building DeepSpeed's CPU Adam"),
            environment({"TORCH_EXTENSIONS_DIR": folder, "PATH": path}),
            redirect_stdout(sys.stderr),
        ):
            # torch's own lock is a file's mere existence, so a killed build leaves it behind. ninja's log keeps it
            # from trusting what that build left half written.
            for stale in folder.glob("*/lock"):
                stale.unlink()
            if not installed_ops.get("cpu_adam") and not any(folder.glob("*/*.so")):
                logger.info("Compiling DeepSpeed's CPU Adam, once for this machine; that takes up to a minute")
            CPUAdamBuilder().load(verbose=False)
        with compat.starting_an_engine():
            DeepSpeedCPUAdam([torch.zeros(1)])
    except Exception as error:  # DeepSpeed and torch raise many kinds
        lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
        cause = next((line for line in lines if re.search(r"\berror:|not found", line)), lines[0])
        return f"its build failed ({cause[-300:]})"
    return None
