"""Runs many cases in one process, or in each rank of one job."""

import json
import os
import pkgutil
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from loguru import logger

from pretrain import PretrainError
from pretrain.train import train


@contextmanager
def stopping_at(flags, step):
    """Make a STOP file, as a user would, once the step before `step` is logged."""
    run = Path(flags.get("load_checkpoint_dir") or Path(flags["checkpoint_dir"], flags["run_name"]))

    def watch(line):
        if line.record["message"].startswith((f"step {step - 1}/", f"step {step - 1}:")):
            (run / "STOP").touch()

    sink = logger.add(watch)
    try:
        yield
    finally:
        logger.remove(sink)


def run_case(case):
    flags = {name: value for name, value in case.items() if name not in ("stop_at", "fault")}
    with ExitStack() as stack:
        if "stop_at" in case:
            stack.enter_context(stopping_at(flags, case["stop_at"]))
        if "fault" in case:
            stack.enter_context(pkgutil.resolve_name(case["fault"])())
        try:
            return [0, str(train(**flags))]
        except PretrainError as error:
            return [error.exit_code, str(error)]


def run_all(cases, output):
    results = {name: run_case(case) for name, case in cases.items()}
    if os.environ["RANK"] == "0":
        output.write_text(json.dumps(results))


if __name__ == "__main__":  # on another host, where no rank can be forked
    run_all(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[1]).with_suffix(".out"))
