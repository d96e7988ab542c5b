"""These commands list runs, and export their checkpoints."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loguru import logger

from pretrain import tasks
from pretrain.checkpoint import checkpoints, exports
from pretrain.commands import Command, parsed
from pretrain.commands.outputs import new_folder
from pretrain.config.paths import absolute
from pretrain.config.spec import flag
from pretrain.errors import UsageError
from pretrain.experiment import layout
from pretrain.experiment.directory import RunDirectory, find_run, folder_of_runs
from pretrain.experiment.overview import describe_runs, format_runs


@dataclass(frozen=True)
class RunsFlags:
    """Runs"""

    plot: str | None = flag(None, "Also draw the loss curves into this .png file.")


def runs(folder: str, **values: Any) -> None:
    flags = parsed(RunsFlags, values)
    found = describe_runs(folder_of_runs(folder, "DIR"))
    if flags.plot:
        from pretrain.experiment.plot import plot_runs

        plot_runs(found, Path(absolute(flags.plot)))
    print(format_runs(found))


@dataclass(frozen=True)
class ExportFlags:
    """Export"""

    output: str | None = flag(None, "Folder to write; a model that is there already is replaced.")
    step: str = flag("latest", "A kept checkpoint's step, latest, or best.")


def export(run_path: str, **values: Any) -> None:
    flags, run = parsed(ExportFlags, values), find_run(run_path, "RUN")
    run.require("RUN")
    source = _best(run) if flags.step == "best" else _checkpoint(run, flags.step)
    with new_folder(flags.output, marker="config.json") as folder:
        if flags.step == "best":
            shutil.copytree(source, folder, ignore=shutil.ignore_patterns(layout.EXPORT_MANIFEST), dirs_exist_ok=True)
        else:
            _export_checkpoint(run, source, folder)
    logger.info(f"Wrote {source.name} as a Hugging Face model to {flags.output}")


def _export_checkpoint(run: RunDirectory, checkpoint: Path, folder: Path) -> None:
    from pretrain.backend import unpickling
    from pretrain.backend.shards import SavedState
    from pretrain.model.loading import hf_models, model_init

    unpickling.check(checkpoint)
    with hf_models.quiet_transformers():
        spec, name = model_init.from_run(run), run.task()
        task = tasks.task_class(name) if name else tasks.pretraining_task(spec.config)
        task.export(folder, spec, SavedState(checkpoint).weights(), run.path, checkpoints.read_state(checkpoint))


def _best(run: RunDirectory) -> Path:
    best = run.fetch(layout.BEST_MODEL)
    if not os.path.isdir(best):
        raise UsageError(
            f"The run {run.name} has not been validated on its final objective, so it has no best model; "
            "give --step latest"
        )
    if fault := exports.damage(best):
        raise UsageError(f"The best model of {run.name} is damaged: {fault}; give the --step of a checkpoint")
    return best


def _checkpoint(run: RunDirectory, step: str) -> Path:
    kept = checkpoints.kept_steps(run.path)
    if not kept:
        raise UsageError(f"The run {run.name} has no checkpoint yet; let it train as far as its --checkpoint_every")
    choices = f"the run keeps steps {', '.join(map(str, kept))}"
    if step != "latest" and not (step.isdecimal() and int(step) in kept):
        raise UsageError(f"--step {step} is not a checkpoint: {choices}; give one of those, latest or best")
    folder = run.fetch(checkpoints.folder_of(run.path, kept[-1] if step == "latest" else int(step)).name)
    if fault := checkpoints.damage(folder):
        name = f"{run.name}/{folder.name}"
        raise UsageError(f"The checkpoint {name} is damaged: {fault}; give another --step ({choices})")
    state, good = checkpoints.read_state(folder), checkpoints.last_good_step(run.path)
    if not state.is_healthy:
        cause = f"{folder.name} was saved after the run diverged, so its weights are useless"
        cause += "" if good is None else f"; --step {good} is from before that"
        if step == "latest":
            raise UsageError(f"{cause}; to export them all the same, give --step {state.step}")
        logger.warning(cause)
    elif state.has_risen and state.lowest_step in kept:
        logger.warning(f"The loss of {folder.name} is far above the run's lowest, that of --step {state.lowest_step}")
    return folder


RUNS = Command("List the runs in a folder, and draw their curves.", RunsFlags, runs, ("DIR",))
EXPORT = Command("Write a run's checkpoint as a Hugging Face model.", ExportFlags, export, ("RUN",))
