"""`clean` and `prepare` take these flags."""

import importlib.util
import os
import shutil
from dataclasses import dataclass
from typing import Literal

from pretrain.config.spec import at_least, flag
from pretrain.errors import UsageError

_MOST_AT_ONCE = 1000  # SLURM's usual limit on a job array


@dataclass(frozen=True)
class WorkerFlags:
    """Workers"""

    workers: int | None = flag(
        None, "Processes at once; else all cores, or all a cluster gives.", at_least(1, up_to=_MOST_AT_ONCE)
    )
    executor: Literal["local", "slurm", "ray"] = flag("local", "Where they run; a cluster needs a shared disk.")

    @property
    def worker_count(self) -> int:
        return self.workers or (len(os.sched_getaffinity(0)) if self.executor == "local" else _MOST_AT_ONCE)

    def require_executor(self, what: str) -> None:
        require_extra("clean", what, "datatrove")
        if self.executor == "ray":
            require_extra("ray", "--executor ray", "ray")
        if self.executor == "slurm" and not shutil.which("sbatch"):
            raise UsageError(
                "--executor slurm needs sbatch, which is not on PATH; run this on the cluster's login node"
            )


def require_extra(extra: str, what: str, *packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise UsageError(
                f'{what} needs the package {package}, which is not installed; run pip install ".[{extra}]" in the '
                "pretrain checkout"
            )
