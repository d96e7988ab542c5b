"""Checkpoints are written atomically. One counts only when its manifest is in place and all its files match it."""

import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from loguru import logger

from pretrain import files
from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.errors import RunFailed, UsageError
from pretrain.experiment import layout

_MANIFEST, _STATE = layout.CHECKPOINT_MANIFEST, layout.TRAINER_STATE


def folder_of(run: Path, step: int) -> Path:
    return run / f"{layout.CHECKPOINT_PREFIX}{step}"


def step_named(folder: Path) -> int | None:
    name = re.fullmatch(f"{layout.CHECKPOINT_PREFIX}(0|[1-9][0-9]*)", folder.name)
    return int(name[1]) if name else None


def kept_steps(run: Path) -> list[int]:
    return sorted(step for path in run.iterdir() if path.is_dir() and (step := step_named(path)) is not None)


def read_state(folder: Path) -> TrainerState:
    return TrainerState.of(files.read_json(folder / _STATE))


def kept_states(run: Path) -> dict[int, TrainerState]:
    """Read the state of each checkpoint that has a readable one, oldest first."""
    states = {}
    for step in kept_steps(run):
        with suppress(OSError, ValueError, LookupError, TypeError):
            states[step] = read_state(folder_of(run, step))
    return states


def last_healthy_step(run: Path) -> int | None:
    return max((step for step, state in kept_states(run).items() if state.is_healthy), default=None)


def lowest_before_a_rise(run: Path) -> int | None:
    """Return the checkpoint with the lowest loss, if the last healthy one's is clearly higher."""
    states = kept_states(run)
    last = next((state for state in reversed(states.values()) if state.is_healthy), None)
    return last.lowest_step if last and last.has_risen and last.lowest_step in states else None


def last_good_step(run: Path) -> int | None:
    """Return the checkpoint to which a resume with a lower learning rate goes back."""
    lowest = lowest_before_a_rise(run)
    return last_healthy_step(run) if lowest is None else lowest


def worth_keeping(states: dict[int, TrainerState]) -> list[int | None]:
    """Return the last healthy one of these checkpoints, and the one that had the lowest loss by then."""
    last = max((step for step, state in states.items() if state.is_healthy), default=None)
    return [] if last is None else [last, states[last].lowest_step]


@contextmanager
def writing(what: str, run: Path) -> Iterator[None]:
    try:
        with files.plain_os_errors():
            yield
    except OSError as error:
        raise RunFailed(
            f"{what} can't be written to {run}: {error.strerror or error}. Earlier checkpoints are whole; make room "
            "on that disk, or lower --keep_checkpoints, and resume"
        ) from error


def manifest_entries(paths: list[Path]) -> dict[str, dict[str, Any]]:
    for path in paths:
        files.sync(path)
    return {path.name: {"size": path.stat().st_size, "sha256": files.checksum(path)} for path in paths}


def commit(draft: Path, folder: Path, state: TrainerState, entries: dict[str, dict[str, Any]]) -> None:
    files.write_json(draft / _STATE, asdict(state))
    files.write_json(draft / _MANIFEST, {"step": state.step, "files": entries | manifest_entries([draft / _STATE])})
    draft.rename(folder)
    files.write_bytes(folder.parent / layout.LATEST, folder.name.encode())


def prune(run: Path, keep: int, spared: Iterable[int | None] = ()) -> None:
    """Keep the newest ones, the last healthy one, the one with the lowest loss, and any at the start of a decay.

    Step 0 stands in for --init_from only until there is a better one.
    """
    steps, states = kept_steps(run), kept_states(run)
    newest = [step for step in steps[-keep:] if step] or steps[-1:]
    decay_starts = [step for step, state in states.items() if state.is_decay_start]
    keep_only(run, [*newest, *worth_keeping(states), *decay_starts, *spared])


def keep_only(run: Path, steps: Iterable[int | None]) -> None:
    for step in set(kept_steps(run)) - set(steps):
        files.remove_folder(folder_of(run, step))


def damage(folder: Path, rank: int = 0, ranks: int = 1) -> str | None:
    """Say what is wrong with this rank's part of a checkpoint's files."""
    try:
        manifest = files.read_json(folder / _MANIFEST)
        entries = {name: (entry["size"], entry["sha256"]) for name, entry in manifest["files"].items()}
        if folder != folder_of(folder.parent, manifest["step"]) or _STATE not in entries:
            return f"its {_MANIFEST} is not its own"
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return f"its {_MANIFEST} is missing or unreadable"
    for name in sorted(entries, key=lambda name: str(entries[name][0]).zfill(20))[rank::ranks]:
        size, checksum = entries[name]
        try:
            if (found := (folder / name).stat().st_size) != size:
                return f"{name} has {found} bytes, not {size}"
            if files.checksum(folder / name) != checksum:
                return f"{name} doesn't match its checksum"
        except OSError as error:
            return f"{name} can't be read ({error.strerror})"
    return None


def require_room(run: Path, weight_count: int) -> None:
    """Refuse a disk that can't take even the weights and one moment, or all training until a save would be lost."""
    disk = shutil.disk_usage(next(path for path in (run, *run.parents) if path.exists()))
    if disk.total and disk.free < 8 * weight_count:  # some network file systems report no sizes
        raise UsageError(
            f"A checkpoint needs about {16 * weight_count / 1e9:,.2f} GB, but the disk of {run} has "
            f"{disk.free / 1e9:,.2f} GB free; make room there, or train on another disk"
        )


def warn_if_disk_is_short(run: Path, weight_count: int, checkpoints: int) -> None:
    """Each checkpoint holds the weights twice and two moments; model/ and best/ hold them once, and a draft."""
    needed = weight_count * (16 * checkpoints + 12)
    used = sum(path.stat().st_size for path in run.glob(f"{layout.CHECKPOINT_PREFIX}*/*"))
    if needed - used > (free := shutil.disk_usage(run).free):
        logger.warning(
            f"This run's checkpoints will need about {needed / 1e9:,.2f} GB, but its disk has {free / 1e9:,.2f} GB "
            "free; make room, or lower --keep_checkpoints"
        )
