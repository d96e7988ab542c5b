"""A fork is a new run that goes on from another's checkpoint, as the phases of ModernBERT's training do.

It counts on from its parent's step, so a fork that changes nothing is the same run.
"""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from loguru import logger

from pretrain.checkpoint import checkpoints
from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.config.flags import ScheduleFlags
from pretrain.errors import UsageError
from pretrain.experiment.directory import RunDirectory, RunMetadata, find_run

_SCHEDULE_SHAPE = {"num_iterations", "epochs", "train_minutes", "lr_schedule", "warmup", "decay_fraction"}
# With other values, a position in the same corpus means another place.
_DATA_ORDER = {"seed", "max_seq_length", "concatenate", "dataset_weights", "streaming", "validation_fraction"}
_DATA_ORDER |= {"validation_dataset", "max_validation_documents"}


def parent_of(location: str, step: int | None) -> tuple[RunDirectory, int | None]:
    """Find the run that --fork_from names, and the step that it or --fork_step asks for."""
    run = find_run(location, "--fork_from")
    if not run.exists and (named := checkpoints.step_named(run.path)) is not None:
        if step not in (None, named):
            raise UsageError(f"--fork_step {step} contradicts --fork_from {location}; drop it")
        run, step = find_run(run.name.rpartition("/")[0], "--fork_from"), named
    run.require("--fork_from")
    if run.task():
        raise UsageError(
            f"--fork_from {run.name} is a fine-tuning run, and only pretraining forks; go on from its model with "
            "`pretrain finetune`"
        )
    steps = checkpoints.kept_steps(run.path)
    if not steps:
        raise UsageError(f"--fork_from {run.name} has no checkpoint; wait for its first, or use --init_from its model")
    if step not in (None, *steps):
        raise UsageError(
            f"--fork_from {run.name} has no checkpoint of step {step}; give --fork_step one of "
            f"{', '.join(map(str, steps))}"
        )
    return run, step


def first_state(parent: TrainerState, changed: Mapping[str, Any]) -> TrainerState:
    """Keep all that training depends on, and nothing about the parent's files."""
    state = replace(parent, best_score=None, best_step=None, validated_step=None, validations_without_gain=0)
    state.went_back_to, state.is_decay_start = None, False
    state.phase = state.probe_loss = state.lowest_loss = state.lowest_step = None
    if changed.keys() & _DATA_ORDER:
        state.positions = []
    return state


def require_steps_left(flags: ScheduleFlags, state: TrainerState, changed: Mapping[str, Any]) -> None:
    """A fork with nothing left to do is only a copy, and is made only if it changes nothing."""
    changes_the_run = any(x in changed for x in (*_SCHEDULE_SHAPE, *_DATA_ORDER, "dataset", "lr", "mask_prob"))
    if flags.train_minutes and 60 * flags.train_minutes <= state.clock and changes_the_run:
        length, done = f"--train_minutes {flags.train_minutes:g}", f"{state.clock / 60:.3g} minutes"
    elif flags.num_iterations and flags.num_iterations < state.step + changes_the_run:
        length, done = f"--num_iterations {flags.num_iterations}", f"{state.step} steps"
    else:
        return
    raise UsageError(
        f"A fork counts on from its parent's {done}, so {length} leaves it nothing to train; give the length of both "
        "together, or the fork's own as --epochs, or an earlier --fork_step"
    )


def warmup_span(
    flags: ScheduleFlags, parent: RunMetadata, state: TrainerState, changed: Mapping[str, Any]
) -> tuple[int, int]:
    """Return the steps after which the warm-up starts and ends. No decay begins before its end."""
    if not changed.keys() & _SCHEDULE_SHAPE:
        return parent.warmup_start, parent.warmup_steps
    if parent.scheduler and changed.keys() & {"lr_schedule", "warmup", "decay_fraction"}:
        raise UsageError(
            "The parent follows the scheduler of its --ds_config, and so does a fork; leave out --lr_schedule, "
            "--warmup and --decay_fraction, or start from its weights alone with --init_from"
        )
    if "warmup" not in changed:
        is_warming = state.step < parent.warmup_steps or (
            flags.train_minutes and not parent.warmup_steps and state.furthest_share < flags.warmup
        )
        return parent.warmup_start, parent.warmup_steps if is_warming or parent.scheduler else state.step
    if 0 < flags.warmup < 1 and not flags.num_iterations:
        raise UsageError(f"--warmup {flags.warmup} is a share, but a timed fork's steps are unknown; give it in steps")
    own_steps = (flags.num_iterations or 0) - state.step
    return state.step, state.step + (int(flags.warmup) if flags.warmup >= 1 else round(flags.warmup * own_steps))


def suggest_decay_start(run: RunDirectory, flags: ScheduleFlags, step: int) -> None:
    """Say how a wsd run that has begun to decay is extended without a jump in its learning rate."""
    starts = [x for x, state in checkpoints.kept_states(run.path).items() if state.is_decay_start and x < step]
    if starts and flags.lr_schedule == "wsd":
        logger.warning(
            "To extend the run from where its decay began, with no jump, start a new one with "
            f"--fork_from {shlex.quote(run.name)} --fork_step {starts[-1]}"
        )
