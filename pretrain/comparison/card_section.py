"""A suite's table has a section of its own in a model card, between two comments. The rest of the card is kept."""

import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from loguru import logger

from pretrain import files
from pretrain.comparison.records import Record, suite_columns
from pretrain.config.paths import require_writable
from pretrain.errors import RunFailed, UsageError
from pretrain.experiment.card import code_span, markdown_table


class CardSection:
    def __init__(self, path: Path, suite: str) -> None:
        """Refuse a card that couldn't be written later."""
        self._path, self._suite = path, suite
        key = quote(suite, errors="backslashreplace").replace("--", "-%2D")
        self._start, self._end = (f"<!-- {edge} of pretrain compare: {key} -->" for edge in ("start", "end"))
        require_writable(path.parent, "--model_card:")
        self._surroundings()

    def write(self, records: Sequence[Record], names: Sequence[str], seeds: int) -> None:
        """Write the table of the records, in which the models go by `names`."""
        *columns, means = suite_columns(records)
        header = ("Model", *(f"{code_span(title)} ({metric})" for title, metric, *_ in columns), "Mean")
        rows = zip(map(code_span, names), *(column[2::2] for column in (*columns, means)), strict=True)
        note = f"{seeds} seeds; ± marks the standard deviation" if seeds > 1 else "one seed"
        parts = [
            self._start,
            f"## Scores on {code_span(self._suite)}",
            markdown_table(header, list(rows)),
            f"`pretrain compare` measured these scores with {note}.",
            self._end,
        ]
        before, after = self._surroundings()
        try:
            files.write_bytes(self._path, before + "\n\n".join(parts).encode() + after)
        except OSError as error:
            raise RunFailed(f"{self._path} can't be written: {error.strerror or error}; make room there") from error
        logger.info(f"Wrote the table into {self._path}")

    def _surroundings(self) -> tuple[bytes, bytes]:
        """Return what goes before and after the section, as bytes, so that none of it changes."""
        try:
            card = self._path.read_bytes() if self._path.exists() else b""
        except OSError as error:
            raise UsageError(f"--model_card: {self._path} can't be read: {error.strerror}; mend it") from None
        if b"\0" in card:
            raise UsageError(f"--model_card: {self._path} is not in UTF-8; save it so")
        starts, ends = (
            list(re.finditer(b"^" + re.escape(marker.encode()), card, re.MULTILINE))
            for marker in (self._start, self._end)
        )
        if not (starts or ends):
            return card + b"\n" * (1 if card.endswith(b"\n") else 2 * bool(card)), b"\n"
        if len(starts) != 1 or len(ends) != 1 or ends[0].start() < starts[0].start():
            raise UsageError(
                f"--model_card: {self._path} must have the line {self._start} once, and {self._end} once after it; "
                "restore them, or remove the section"
            )
        return card[: starts[0].start()], card[ends[0].end() :]
