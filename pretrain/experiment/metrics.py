"""metrics.jsonl is the record of a run's numbers, and TensorBoard and the trackers mirror it."""

import io
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from numbers import Integral
from pathlib import Path
from typing import Any

from pretrain.experiment import layout, log_tails
from pretrain.experiment.trackers import Trackers


class Metrics:
    """The writer logs the steps after `step`, once it has dropped what an earlier attempt logged about them.

    At step 0 nothing is kept, since the validation before the first step is done again too.
    """

    def __init__(self, run: Path, step: int, hparams: dict[str, Any], trackers: Sequence[str] = ()) -> None:
        from pretrain.experiment.tensorboard_writer import (
            TensorBoardWriter,  # tensorboard takes a second to import, which readers can skip
        )

        first_step = step + 1 if step else 0
        kept = _drop_rows_from(run / layout.METRICS, first_step)
        with ExitStack() as opened:
            self._file = opened.enter_context((run / layout.METRICS).open("ab"))
            self._board = TensorBoardWriter(run / layout.TENSORBOARD, first_step, hparams)
            opened.callback(self._board.close)
            self._trackers = Trackers(trackers, run / layout.METRICS, kept, hparams)
            opened.pop_all()

    def log_training(self, row: Mapping[str, float | int | None]) -> None:
        self._log(row, {key: f"Train/{key}" for key in row})

    def log_validation(self, row: Mapping[str, float | int | None]) -> None:
        self._log(row, {key: f"Validation/{key.removeprefix('val_')}" for key in row})

    def log_suite(self, step: int, scores: Mapping[str, float]) -> None:
        row = {f"eval_{name}": score for name, score in scores.items()}
        self._log({"step": step, **row}, {f"eval_{name}": f"Eval/{name}" for name in scores})

    def log_guesses(self, step: int, examples: list[tuple[str, list[tuple[str, str]]]]) -> None:
        """Show masked sentences in TensorBoard, each with its (right token, model's guess) pairs."""
        table = [
            (sentence, " | ".join(right for right, _ in pairs), " | ".join(guess for _, guess in pairs))
            for sentence, pairs in examples
        ]
        if table:
            self._board.add_table("Validation/guesses", step, ("Sentence", "Right", "Guessed"), table)

    def sync(self) -> None:
        """Force the rows onto the disk, so that no checkpoint outlives the rows that lead up to it."""
        os.fsync(self._file.fileno())
        self._board.sync()

    def close(self, state: str) -> None:
        """End as `finished`, `stopped` or `failed`. It runs while other errors are handled, so it raises none."""
        for output in (self._file, self._board):
            with suppress(OSError):
                output.close()
        self._trackers.close(state)

    def _log(self, row: Mapping[str, float | int | None], tags: dict[str, str]) -> None:
        values = {key: _json_number(value) for key, value in row.items()}
        self._file.write(json.dumps(values, allow_nan=False).encode() + b"\n")
        self._file.flush()
        scalars = {tags[key]: value for key, value in values.items() if key != "step" and value is not None}
        self._board.add_scalars(int(values["step"] or 0), scalars)
        self._trackers.report_failures()


def read_rows(run: Path) -> list[dict[str, Any]]:
    """Return every whole row, in order. A run that has logged nothing has none."""
    return [row for row, _ in _rows_with_ends(run / layout.METRICS)]


def number(row: Mapping[str, Any], key: str) -> float | None:
    """Return the row's value for `key`, if it has a finite one."""
    value = row.get(key)
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def _json_number(value: float | int | None) -> float | int | None:
    if value is None or not math.isfinite(value):
        return None
    return int(value) if isinstance(value, Integral) else float(value)


def _rows_with_ends(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield each row and the offset just past it. Torn and damaged lines are passed over."""
    with suppress(FileNotFoundError):
        end = 0
        for line in io.BytesIO(b"".join(part.read_bytes() for part in log_tails.parts(path))):
            end += len(line)
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n") and isinstance(row, dict) and isinstance(row.get("step"), int):
                yield row, end


def _drop_rows_from(path: Path, first_step: int) -> int:
    """Cut the file before its first row of `first_step` or later. Returns the number of lines left."""
    size = 0
    for row, end in _rows_with_ends(path):
        if row["step"] >= first_step:
            break
        size = end
    with path.open("a+b") as file:
        file.truncate(size)
        file.seek(0)
        return sum(1 for _ in file)
