"""The run's log collects rank 0's messages, and the error of each rank that fails."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from loguru import logger

from pretrain.config.urls import redacted
from pretrain.errors import PretrainError
from pretrain.experiment import layout


class RunLog:
    """Lines logged before the run has a directory are kept until it has."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._run: Path | None = None
        self._waiting: list[str] = []

    @contextmanager
    def collecting(self) -> Iterator["RunLog"]:
        """Only rank 0 logs."""
        layout = "{time:YYYY-MM-DD HH:mm:ss} {level} {message}"
        sink = logger.add(self._write, level="DEBUG", format=layout, filter="pretrain")
        if self._rank:
            logger.disable("pretrain")
        try:
            yield self
        finally:
            logger.remove(sink)
            if self._rank:
                logger.enable("pretrain")

    def open_in(self, run: Path) -> None:
        self._run = run
        if self._rank == 0:
            self._write("")

    def record_failure(self, error: BaseException) -> None:
        if self._run is None or (self._rank and isinstance(error, PretrainError) and error.is_shared):
            return
        text = f"{error}\n" if isinstance(error, PretrainError) else "".join(traceback.format_exception(error))
        with suppress(OSError):
            (self._run / layout.ERRORS).mkdir(exist_ok=True)
            _append(self._run / layout.ERRORS / f"rank{self._rank}.log", f"{datetime.now():%Y-%m-%d %H:%M:%S} {text}")
        if self._rank == 0:
            self._write(f"{datetime.now():%Y-%m-%d %H:%M:%S} ERROR {text}")

    def _write(self, line: str) -> None:
        self._waiting.append(str(line))
        if self._run:
            # A full disk is reported by the write that matters, a checkpoint's or a row's.
            with suppress(OSError):
                _append(self._run / layout.LOG, "".join(self._waiting))
            self._waiting.clear()


def _append(path: Path, text: str) -> None:
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(redacted(text))  # a library's traceback can hold a signed URL
