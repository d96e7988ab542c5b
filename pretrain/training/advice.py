"""A run whose last weights are bad says so, and names the checkpoint that is better."""

import shlex
from pathlib import Path

from pretrain.checkpoint import checkpoints
from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.experiment.directory import RunDirectory


def way_back(run: Path) -> str:
    step, lowest = checkpoints.last_good_step(run), checkpoints.lowest_before_a_rise(run)
    which = "its last healthy checkpoint" if lowest is None else "its checkpoint with the lowest loss"
    where = "starts again from step 0" if step is None else f"goes back to step {step}, {which}"
    return f"Resume it with a lower --lr, and it {where}; or start anew with a longer --warmup"


def on_the_last_weights(run: RunDirectory, state: TrainerState) -> str:
    """Return an empty string if nothing is wrong with them."""
    if state.diverged_at is not None:
        return f"The run diverged at step {state.diverged_at}, so its last weights are useless. {way_back(run.path)}"
    if not state.has_risen or state.lowest_step is None:
        return ""
    folder = checkpoints.folder_of(run.path, state.lowest_step).name
    return (
        f"The run ends far above its best: its loss is {state.probe_loss:.4f}, and was {state.lowest_loss:.4f} at step "
        f"{state.lowest_step}. That checkpoint is kept as {run.name}/{folder}. A resume with a lower --lr goes back to "
        f"it, and `pretrain export {shlex.quote(run.name)} --step {state.lowest_step} --output DIR` makes a model of it"
    )
