"""A resume chooses the checkpoint to go on from, and sets the later ones aside."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from loguru import logger

from pretrain import files
from pretrain.checkpoint.checkpoints import folder_of, kept_steps, lowest_before_a_rise, read_state
from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.errors import UsageError
from pretrain.experiment import layout

if TYPE_CHECKING:
    from pretrain.checkpoint.store import CheckpointSource


@dataclass
class ResumePoint:
    state: TrainerState | None = None  # None to start from the first weights
    # The later checkpoints by step, each with a word for its new name and the reason why it is passed over.
    passed_over: dict[int, tuple[str, str]] = field(default_factory=dict)

    @property
    def step(self) -> int:
        return self.state.step if self.state else 0


def newest(source: "CheckpointSource", needs_healthy: bool) -> ResumePoint:
    """Find the newest checkpoint that is whole and, if need be, from before the run diverged. Nothing changes."""
    run = source.run.path
    steps, latest = source.ctx.on_main(lambda: (kept_steps(run), _latest(run)))
    point = ResumePoint()
    for step in reversed(steps):
        if fault := source.damage(step):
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
        raise UsageError(f"The checkpoints of {source.run.name} {cause}. Restore one from a copy, or start a new run")
    return point


def before_a_rise(source: "CheckpointSource") -> ResumePoint | None:
    """Take the checkpoint with the lowest loss, if the later ones are clearly worse. Nothing changes."""
    run = source.run.path
    steps, lowest = source.ctx.on_main(lambda: (kept_steps(run), lowest_before_a_rise(run)))
    if lowest is None or source.damage(lowest):
        return None
    why = ("abandoned", "is later than the one with the lowest loss, which has clearly risen since")
    return ResumePoint(read_state(folder_of(run, lowest)), {x: why for x in steps[::-1] if x > lowest})


def chosen(source: "CheckpointSource", step: int) -> ResumePoint:
    """Take the checkpoint that the user named. Nothing changes."""
    run = source.run.path
    steps, folder = source.ctx.on_main(lambda: kept_steps(run)), folder_of(run, step)
    name = f"{source.run.name}/{folder.name}"
    choices = f"the run keeps steps {', '.join(map(str, steps))}" if steps else "the run has no checkpoint"
    if step not in steps:
        raise UsageError(f"--load_checkpoint_dir {name} is not there: {choices}; name one of those, or the run")
    if fault := source.damage(step):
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


def _latest(run: Path) -> str | None:
    """`latest` is for DeepSpeed's tools. Here it only shows that there has been a checkpoint."""
    try:
        text = (run / layout.LATEST).read_text(errors="replace").strip()
    except OSError:
        return None
    return text if re.fullmatch(r"\w{1,40}", text) else ""
