"""A stage runs on SLURM as a job array. The partition, account and limits come from sbatch's own variables."""

import os
import shlex
import subprocess
import sys
import time
from typing import Any

from datatrove.executor import SlurmPipelineExecutor

from pretrain import files
from pretrain.data.workers.stages import Stage

_JOBS_A_WORKER = 4  # short jobs fit into gaps, and each costs the scheduler little
_MOST_JOBS = 1000
_SECONDS_BETWEEN_LOOKS, _LOOKS_BETWEEN_QUESTIONS = 0.5, 20
_OWN_OPTIONS = ("cpus-per-task", "job-name", "array", "requeue")


class _Executor(SlurmPipelineExecutor):
    """datatrove's own needs a partition, a QOS and its scripts on PATH, and writes paths into the shell unquoted."""

    def get_launch_file_contents(self, sbatch_args: dict[str, Any], run_script: str) -> str:
        folder = self.logging_dir.path
        command = [sys.executable, "-P", "-m", "datatrove.tools.launch_pickled_pipeline", f"{folder}/executor.pik"]
        log = shlex.quote(f"{folder}/slurm_logs/") + "$SLURM_JOB_ID.log"
        options = {name: sbatch_args[name] for name in _OWN_OPTIONS} | {"output": os.devnull}
        return str(super().get_launch_file_contents(options, f"exec {shlex.join(command)} >>{log} 2>&1"))

    def launch_merge_stats(self) -> None:
        """Nothing reads datatrove's statistics."""


def run(stage: Stage, settings: dict[str, Any]) -> None:
    """Submit the unfinished tasks, and wait until they are done or no job is left."""
    os.environ.pop("SLURM_ARRAY_TASK_ID", None)  # by which datatrove would take this process for one of the jobs
    cancel(stage)
    left = settings["tasks"] - stage.finished_tasks
    per_job = -(-left // min(_MOST_JOBS, _JOBS_A_WORKER * settings["workers"]))
    try:
        _Executor(**settings, time="", partition="", job_name=_name(stage), tasks_per_job=per_job).run()
    except subprocess.CalledProcessError:
        sys.exit(1)  # sbatch has said why
    looks = 0
    while stage.finished_tasks < settings["tasks"]:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        if (looks := looks + 1) % _LOOKS_BETWEEN_QUESTIONS == 0 and not _has_jobs(stage):
            print(f"SLURM's jobs have ended; their logs are in {stage.folder / 'slurm_logs'}")
            return


def cancel(stage: Stage) -> None:
    """Cancel the jobs of all stages beside this one, which a machine that was lost may have left behind."""
    subprocess.run(["scancel", f"--user={os.getuid()}", f"--name={_name(stage)}"], check=False)


def _has_jobs(stage: Stage) -> bool:
    answer = subprocess.run(["squeue", "--noheader", f"--name={_name(stage)}"], capture_output=True, check=False)
    return bool(answer.returncode or answer.stdout.strip())  # a busy controller is asked again


def _name(stage: Stage) -> str:
    return f"pretrain-{files.digest(str(stage.folder.parent))[:12]}"
