"""What a caller asks of the readers, and what it learns from them."""

from collections import Counter
from dataclasses import dataclass, field

from loguru import logger

from pretrain.errors import UsageError

_NOTICES_OF_A_KIND = 5


@dataclass(frozen=True)
class ReadOptions:
    text_column: str | None = None
    encoding: str | None = None
    documents: str = "line"
    max_bad_records: int = 0

    def __post_init__(self) -> None:
        if self.documents not in ("line", "paragraph", "file"):
            raise UsageError(f"--documents {self.documents} is not known; choose line, paragraph or file")
        if self.max_bad_records < 0:
            raise UsageError(f"--max_bad_records {self.max_bad_records} is negative; 0 allows no broken record")
        if self.encoding is not None:
            try:
                b"a".decode(self.encoding, "ignore")
            except (LookupError, ValueError):
                raise UsageError(
                    f"--encoding {self.encoding} is not a text encoding; try utf-8, utf-16, cp1252, gbk or shift_jis"
                ) from None


@dataclass
class ReadReport:
    """Filled while reading."""

    documents: int = 0
    blank: int = 0
    bad_records: list[str] = field(default_factory=list)
    bytes_read: int = 0


class Notices:
    """Logs each remark about a source once, and only the first few of a kind: a folder may hold a million files."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._counts: Counter[str] = Counter()

    def say(self, kind: str, message: str, level: str = "WARNING") -> None:
        if message in self._said or self._counts[kind] == _NOTICES_OF_A_KIND:
            return
        self._said.add(message)
        self._counts[kind] += 1
        is_last = self._counts[kind] == _NOTICES_OF_A_KIND
        logger.log(level, "{}{}", message, " (further notices like this are left out)" if is_last else "")


@dataclass
class Reading:
    """One pass over one file."""

    name: str
    options: ReadOptions
    report: ReadReport = field(default_factory=ReadReport)
    notices: Notices = field(default_factory=Notices)
    _position: int = 0

    def reached(self, position: int) -> None:
        """Note how far into the file, as it lies on disk, the reader has come."""
        self.report.bytes_read += max(0, position - self._position)
        self._position = max(position, self._position)
