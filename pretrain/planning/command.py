"""This module writes the shell command that starts a planned run."""

import shlex
from collections.abc import Mapping
from typing import Any

from pretrain import files
from pretrain.planning.flags import Machines

_SECONDS_BETWEEN_CHECKPOINTS, _FEWEST_CHECKPOINTS = 1800, 5


def checkpoint_interval(steps: int, step_seconds: float, run_seconds: float) -> dict[str, Any]:
    """Save and validate each half hour, or five times in a shorter run, unless every `steps` steps comes near that."""
    wanted = min(_SECONDS_BETWEEN_CHECKPOINTS, run_seconds / _FEWEST_CHECKPOINTS)
    if wanted / 2 <= steps * step_seconds <= 2 * _SECONDS_BETWEEN_CHECKPOINTS:
        return {}
    return {"checkpoint_every": max(1, int(float(f"{wanted / step_seconds:.2g}")))}


def launch_command(values: Mapping[str, Any], machines: Machines) -> str:
    """The command can be queued again, and then goes on with its run. Other flags give a run of another name."""
    name = values.get("run_name") or f"pretrain-{files.digest(sorted(values.items()))[:6]}"
    values = {"checkpoint_dir": "runs", **values, "run_name": name, "auto_resume": values.get("auto_resume", True)}
    launcher = "pretrain train"
    if machines.nodes > 1:
        gpus = "" if machines.is_cpu else f" --gpus-per-node {machines.gpus_per_node}"
        tasks = f"--nodes {machines.nodes} --ntasks {machines.num_gpus} --ntasks-per-node {machines.gpus_per_node}"
        launcher = f"sbatch {tasks}{gpus} launch/slurm.sbatch"
    elif machines.num_gpus > 1:
        launcher = f"deepspeed --num_gpus {machines.num_gpus} --module pretrain.train"
    return f"{launcher} {shlex.join(flag_words(values))}"


def flag_words(values: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in values.items():
        text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
        words += [f"--{name}"] if value is True else [f"--{name}={text}"] if text[0] == "-" else [f"--{name}", text]
    return words
