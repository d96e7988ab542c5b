"""This process scores one model on a suite, for `train --eval_suite`, and prints a line of JSON for each task."""

import json
import os
import signal
import sys
import threading
from contextlib import redirect_stdout
from datetime import timedelta
from pathlib import Path
from typing import Any

from pretrain import hub, terminal
from pretrain.comparison.records import suite_record
from pretrain.comparison.suite import SuiteTask, read_suite
from pretrain.config.finetune_flags import FinetuneFlags
from pretrain.errors import PretrainError


def main(suite: str, model: str, folder: str, cache_dir: str) -> None:
    os.environ["PRETRAIN_CACHE"] = cache_dir
    threading.Thread(target=_end_with_the_trainer, daemon=True).start()
    terminal.show_logs()
    try:
        tasks = read_suite(suite, None, {}).tasks
    except PretrainError as error:
        sys.exit(str(error))
    for task in tasks:
        try:
            with redirect_stdout(sys.stderr):
                line: dict[str, Any] = {"score": _score(task, model, Path(folder))}
        except Exception as error:  # whatever it is, the other tasks go on
            line = {"error": str(error) if isinstance(error, PretrainError) else hub.summary(error)}
        print(json.dumps({"name": task.name} | line), flush=True)


def _score(task: SuiteTask, model: str, folder: Path) -> float:
    """Measure as `pretrain compare --seeds 1` does."""
    from pretrain.comparison.trials import Entry, Workspace, trial_of
    from pretrain.model.loading.pretrained import StoredModel

    stored = StoredModel(model, any_kind=True)
    trial, workspace = trial_of(task, [stored], folder), Workspace(folder, True, timedelta(minutes=1))
    outcome = trial.measure(Entry(model, stored, []), [FinetuneFlags.seed], workspace)
    return float(suite_record(model, {trial: outcome})["mean"])


def _end_with_the_trainer() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
