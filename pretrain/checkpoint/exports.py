"""A run's model/ and best/ are kept whole, and in step with the checkpoint that the run goes on from."""

import re
import shutil
from pathlib import Path
from typing import Any

from loguru import logger
from safetensors import SafetensorError, safe_open

from pretrain import files
from pretrain.checkpoint.checkpoints import kept_states
from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.experiment import layout

_WITHOUT_MANIFEST = {"files": ("config.json", "tokenizer_config.json"), "sha256": {}}
_STEP_IN_OLD_CARDS = re.compile(r" for ([\d,]+) steps? with `pretrain`")


def write_manifest(folder: Path, step: int) -> None:
    """Only the weights get a checksum, since people edit the card and the config before they publish a model."""
    checksums = {path.name: files.checksum(path) for path in folder.glob("*.safetensors")}
    names = sorted({str(path.relative_to(folder)) for path in folder.rglob("*")} - {layout.CARD})
    files.write_json(folder / layout.EXPORT_MANIFEST, {"step": step, "files": names, "sha256": checksums})


def damage(folder: Path) -> str | None:
    """Say what is wrong with an exported model. Those of the first release have no manifest, and are only opened."""
    name = layout.EXPORT_MANIFEST
    try:
        manifest: Any = files.read_json(folder / name) if (folder / name).exists() else _WITHOUT_MANIFEST
        weights = [path.name for path in folder.glob("*.safetensors")] or ["model.safetensors"]
        for name in sorted({*manifest["files"], *weights, *(path.name for path in folder.glob("*.json"))}):
            if name.endswith(".json"):
                files.read_json(folder / name)
            elif name in manifest["sha256"] and files.checksum(folder / name) != manifest["sha256"][name]:
                return f"{name} doesn't match its checksum"
            elif name in weights:
                safe_open(folder / name, "numpy")
            else:
                (folder / name).stat()
    except (OSError, ValueError, LookupError, TypeError, SafetensorError):
        return f"{name} is missing or unreadable"
    return None


def step_of(folder: Path) -> int | None:
    try:
        if (folder / layout.EXPORT_MANIFEST).exists():
            return int(files.read_json(folder / layout.EXPORT_MANIFEST)["step"])
        found = _STEP_IN_OLD_CARDS.search((folder / layout.CARD).read_text("utf-8"))
        return int(found[1].replace(",", "")) if found else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def copy(source: Path, target: Path) -> None:
    with files.replacing_folder(target) as folder:
        shutil.copytree(source, folder, dirs_exist_ok=True)


def retire_best(run: Path, step: int | None) -> None:
    """Keep a hidden copy of best/, which is about to be replaced, if it is the best model of a kept checkpoint."""
    best, hidden = run / layout.BEST_MODEL, retired(run, step)
    if best.is_dir() and not hidden.exists() and step in (x.best_step for x in kept_states(run).values()):
        copy(best, hidden)


def prune_retired(run: Path) -> None:
    wanted = {retired(run, state.best_step) for state in kept_states(run).values()}
    for folder in set(run.glob(retired(run, "*").name)) - wanted:
        files.remove_folder(folder)


def roll_back(run: Path, state: TrainerState, keeps_abandoned: bool) -> list[tuple[str, str | None]]:
    """Make best/ the best model as of `state`, and set aside a model/ that is damaged or from a later step.

    Returns the folders that went, each with the word that it is set aside under, or None if it is deleted.
    """
    moves: list[tuple[str, str | None]] = []
    best, final = run / layout.BEST_MODEL, run / layout.FINAL_MODEL
    is_abandoned = {
        best: state.best_step is None or step_of(best) not in (None, state.best_step),
        final: (step_of(final) or 0) > state.step,
    }
    for folder in (best, final):
        if not folder.is_dir():
            continue
        if fault := damage(folder):
            aside = files.rename_aside(folder, "damaged")
            moves.append((folder.name, "damaged"))
            logger.warning(f"{folder.name}/ is damaged: {fault}. It is set aside as {aside.name}")
        elif is_abandoned[folder]:
            moves.append((folder.name, "abandoned" if keeps_abandoned else None))
            if keeps_abandoned:
                aside = files.rename_aside(folder, "abandoned")
                logger.warning(f"{folder.name}/ is from steps that are abandoned. It is set aside as {aside.name}")
            else:  # as with the rows of metrics, the run will do those steps again
                files.remove_folder(folder)
    if state.best_step is not None and not best.is_dir():
        copies = (x for x in (retired(run, state.best_step), final) if step_of(x) == state.best_step and not damage(x))
        if source := next(copies, None):
            copy(source, best)
        else:
            logger.warning(f"The best model, of step {state.best_step}, is lost; best/ returns with a better one")
    return moves


def retired(run: Path, step: int | str | None) -> Path:
    return run / f".{layout.BEST_MODEL}.step{step}"
