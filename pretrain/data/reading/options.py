"""The readers take options from their caller, and report back what they read."""

from collections.abc import Callable
from dataclasses import dataclass, field

from loguru import logger

from pretrain.errors import UsageError

_MAX_NOTICES = 5


@dataclass(frozen=True)
class ReadOptions:
    text_column: str | None = None
    encoding: str | None = None
    documents: str = "line"
    max_bad_records: int = 0
    columns: tuple[str, ...] = ()  # for a table with no header; an empty name leaves its column unnamed
    version: int = 2  # of the rules of reading, which a run keeps from its start

    def __post_init__(self) -> None:
        if self.documents not in ("auto", "line", "paragraph", "file"):
            raise UsageError(f"--documents {self.documents} is not known; choose auto, line, paragraph or file")
        names = [name.casefold() for name in self.columns if name]
        if self.columns and not 0 < len(names) == len(set(names)):
            raise UsageError(f"--columns {','.join(self.columns)} must give different names, as in text,label")
        if self.max_bad_records < 0:
            raise UsageError(f"--max_bad_records {self.max_bad_records} is negative; 0 allows no broken record")
        try:
            b"a".decode("utf-8" if self.encoding is None else self.encoding, "ignore")
        except (LookupError, ValueError):
            raise UsageError(
                f"--encoding {self.encoding} is not a text encoding; try utf-8, utf-16, cp1252, gbk or shift_jis"
            ) from None


@dataclass
class ReadReport:
    documents: int = 0
    blank: int = 0
    bad_records: list[str] = field(default_factory=list)
    bytes_read: int = 0


@dataclass
class ReadContext:
    """A context holds the state of one pass over one file."""

    name: str
    options: ReadOptions
    report: ReadReport
    notices: dict[str, set[str]]  # the messages of each kind that the file's source has logged
    position: int = 0
    after_read: Callable[[], None] = lambda: None
    is_plain_text: Callable[[str], bool] | None = None  # is asked about the first characters of a TSV file
    wants_columns: bool = False  # so a plain text file that holds a table is read as one
    text_may_be_list: bool = False  # so a file's only object, with a list of strings, is one record

    def advance(self, position: int) -> None:
        """Count the file as read up to this byte on disk."""
        self.after_read()
        self.report.bytes_read += max(0, position - self.position)
        self.position = max(position, self.position)

    def notify(self, kind: str, message: str, level: str = "WARNING") -> None:
        """Log a message once, and only the first few of a kind, since a folder may hold a million files."""
        logged = self.notices.setdefault(kind, set())
        if message not in logged and len(logged) < _MAX_NOTICES:
            logged.add(message)
            ending = " (further notices like this are left out)" if len(logged) == _MAX_NOTICES else ""
            logger.log(level, "{}{}", message, ending)
