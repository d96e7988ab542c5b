"""A resume chooses the checkpoint to go on from, and sets the later ones aside."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from loguru import logger

from pretrain import files
from pretrain.backend import unpickling
from pretrain.checkpoint.checkpoints import damage, folder_of, kept_steps, lowest_before_a_rise, read_state
from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.distributed.context import DistContext
from pretrain.errors import UsageError
from pretrain.experiment import layout
from pretrain.experiment.directory import RunDirectory


@dataclass
class ResumePoint:
    state: TrainerState | None = None  # None to start from the first weights
    # The later checkpoints by step, each with a word for its new name and the reason why it is passed over.
    passed_over: dict[int, tuple[str, str]] = field(default_factory=dict)

    @property
    def step(self) -> int:
        return self.state.step if self.state else 0


class Remote(Protocol):
    """A run in a bucket has a local copy whose checkpoints lack their tensors until they are fetched."""

    url: str

    def fetch(self, step: int) -> str | None:
        """Complete a checkpoint on every machine, and say what is wrong with it."""


class Download:
    """This is a run in a bucket that is only read."""

    def __init__(self, run: RunDirectory, ctx: DistContext) -> None:
        self.url, self._run, self._ctx = run.name, run, ctx

    def fetch(self, step: int) -> str | None:
        with self._ctx.synchronized():
            folder = self._run.fetch(folder_of(self._run.path, step).name)
        return next(filter(None, self._ctx.all_gather(None if self._ctx.local_rank else damage(folder))), None)


def newest(run: Path, ctx: DistContext, needs_healthy: bool, remote: Remote | None = None) -> ResumePoint:
    """Find the newest checkpoint that is whole and, if need be, from before the run diverged. Nothing changes."""
    steps, latest = ctx.on_main(lambda: (kept_steps(run), _latest(run)))
    point = ResumePoint()
    for step in reversed(steps):
        if fault := _damage_on_any_rank(run, step, ctx, remote):
            point.passed_over[step] = ("damaged", f"is damaged: {fault}")
        elif (state := read_state(folder_of(run, step))).is_healthy or not needs_healthy:
            if latest and not (run / latest).exists():
                logger.warning(f"The file `latest` names {latest}, which is not there; going on from step {step}")
            return ResumePoint(state, point.passed_over)
        else:
            point.passed_over[step] = ("diverged", "was saved after the run diverged")
    words = {word for word, _ in point.passed_over.values()}
    if "damaged" in words or (not words and latest is not None):
        found = "; ".join(f"{folder_of(run, step).name} {why}" for step, (_, why) in point.passed_over.items())
        cause = (
            f"are all {' or '.join(sorted(words))} ({found})" if words else f"are gone, though `latest` names {latest}"
        )
        raise UsageError(
            f"The checkpoints of {remote.url if remote else run} {cause}. Restore one from a copy, or start a new run"
        )
    return point


def before_a_rise(run: Path, ctx: DistContext, remote: Remote | None = None) -> ResumePoint | None:
    """Take the checkpoint with the lowest loss, if the later ones are clearly worse. Nothing changes."""
    steps, lowest = ctx.on_main(lambda: (kept_steps(run), lowest_before_a_rise(run)))
    if lowest is None or _damage_on_any_rank(run, lowest, ctx, remote):
        return None
    why = ("abandoned", "is later than the one with the lowest loss, which has clearly risen since")
    return ResumePoint(read_state(folder_of(run, lowest)), {x: why for x in steps[::-1] if x > lowest})


def chosen(run: Path, step: int, ctx: DistContext, remote: Remote | None = None) -> ResumePoint:
    """Take the checkpoint that the user named. Nothing changes."""
    steps, folder = ctx.on_main(lambda: kept_steps(run)), folder_of(run, step)
    name = f"{remote.url}/{folder.name}" if remote else folder
    choices = f"the run keeps steps {', '.join(map(str, steps))}" if steps else "the run has no checkpoint"
    if step not in steps:
        raise UsageError(f"--load_checkpoint_dir {name} is not there: {choices}; name one of those, or the run")
    if fault := _damage_on_any_rank(run, step, ctx, remote):
        raise UsageError(f"The checkpoint {name} is damaged: {fault}; name another ({choices})")
    state = read_state(folder)
    state.went_back_to = step
    return ResumePoint(state, {x: ("abandoned", "is later than the chosen one") for x in steps[::-1] if x > step})


def set_aside(run: Path, point: ResumePoint) -> None:
    """Rename the later checkpoints, newest first, so that a kill in between leaves a run that resumes."""
    for step, (word, why) in point.passed_over.items():
        if point.state is None:
            (run / layout.LATEST).unlink(missing_ok=True)
        folder = folder_of(run, step)
        aside = files.rename_aside(folder, word)
        logger.warning(
            f"The checkpoint {folder.name} {why}. It is set aside as {aside.name}, and the run goes on from step "
            f"{point.step}"
        )
    if point.state and _latest(run) != (name := folder_of(run, point.step).name):
        files.write_bytes(run / layout.LATEST, name.encode())


def _damage_on_any_rank(run: Path, step: int, ctx: DistContext, remote: Remote | None) -> str | None:
    """Say what is wrong with a checkpoint. One that is whole, and holds anything but data, is refused."""
    folder = folder_of(run, step)
    faults = [remote.fetch(step)] if remote else ctx.all_gather(damage(folder, ctx.rank, ctx.size))
    if fault := next(filter(None, faults), None):
        return fault
    with ctx.synchronized():
        unpickling.check(folder, ctx.rank, ctx.size)
    return None


def _latest(run: Path) -> str | None:
    """`latest` is for DeepSpeed's tools. Here it only shows that there has been a checkpoint."""
    try:
        text = (run / layout.LATEST).read_text(errors="replace").strip()
    except OSError:
        return None
    return text if re.fullmatch(r"\w{1,40}", text) else ""
