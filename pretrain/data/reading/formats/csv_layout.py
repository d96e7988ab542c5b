"""Finding a delimited file's separator and header from its first lines."""

import re
from dataclasses import dataclass
from itertools import islice

from pretrain.data.reading.formats.csv_rows import NO_SEPARATOR, Dialect, csv_rows
from pretrain.data.reading.formats.lines import BYTE_ORDER_MARK
from pretrain.data.reading.formats.table import SAMPLE_CHARACTERS, SAMPLE_RECORDS, Broken, folded
from pretrain.data.reading.options import Reading
from pretrain.errors import UsageError

_SEPARATORS = ",\t;|"
_SAMPLE_ROWS = 200
_MAX_TITLE_ROWS = 20
_DECLARED_SEPARATOR = re.compile(r'"?sep=(\\t|[^"\w ])"?[,;\t ]*', re.IGNORECASE)
_NUMBER_OR_DATE = re.compile(r"[-+]?\d[\d\s.,:/TZ+-]*")


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    header_line: int
    columns: list[str]


@dataclass(frozen=True)
class _Candidate:
    layout: Layout
    names_the_text: bool
    opens_the_file: bool
    fit: float
    """The share of the rows below that have the header's width."""

    @property
    def rank(self) -> tuple[bool, bool, float]:
        # One column fits any file, so it must not beat a header that splits, even above broken rows.
        splits = len(self.layout.columns) > 1 and (self.fit > 0.5 or self.opens_the_file)
        return self.names_the_text, splits, self.fit


def is_empty(line: str) -> bool:
    return not line.strip(f" {_SEPARATORS}{BYTE_ORDER_MARK}")


def is_declaration(line: str) -> bool:
    """Excel's `sep=;` line."""
    return bool(_DECLARED_SEPARATOR.fullmatch(line.lstrip(BYTE_ORDER_MARK)))


def find_layout(head: list[str], usual_separator: str, reading: Reading) -> Layout:
    separators = [*dict.fromkeys(usual_separator + _SEPARATORS), NO_SEPARATOR]
    first = next(index for index, line in enumerate(head) if not is_empty(line))
    if declared := _DECLARED_SEPARATOR.fullmatch(head[first].lstrip(BYTE_ORDER_MARK)):
        separators = [declared[1].replace("\\t", "\t"), NO_SEPARATOR]
        head = [*head[:first], "", *head[first + 1 :]]
    candidates = [candidate for separator in separators if (candidate := _candidate(head, separator, reading))]
    if candidates:
        return max(candidates, key=lambda candidate: candidate.rank).layout
    raise UsageError(
        f"{reading.name}, line {first + 1}: this looks like data, not a header; add a first line that names the "
        "columns, or give --text_column if it is a header. A file of one document a line should end in .txt"
    )


def _candidate(head: list[str], separator: str, reading: Reading) -> _Candidate | None:
    dialect = Dialect(separator, quoted=separator != "\t" or not _has_literal_quotes(head, reading))
    rows = [
        (row.line, [cell.strip() for cell in row.cells])
        for row in islice(csv_rows(head, dialect, reading), _SAMPLE_ROWS)
        if not isinstance(row.cells, Broken) and any(cell.strip() for cell in row.cells)
    ]
    cells = [row for _, row in rows]
    index = _row_naming_the_text(cells, reading.options.text_column)
    names_the_text = index is not None
    if index is None:
        index = _first_row_of_names(cells, separator)
    if index is None or (len(cells[index]) == 1) != (separator == NO_SEPARATOR):
        return None
    line, columns = rows[index]
    below = cells[index + 1 :]
    fit = sum(fits(row, columns) for row in below) / len(below) if below else 1.0
    return _Candidate(Layout(dialect, line, columns), names_the_text, index == 0, fit)


def fits(cells: list[str], columns: list[str]) -> bool:
    """Whether a row is as wide as the header, empty cells and unnamed columns at the right edge aside."""
    if len(cells) >= len(columns):
        return not any(cell.strip() for cell in cells[len(columns) :])
    return not any(columns[len(cells) :])


def _has_literal_quotes(head: list[str], reading: Reading) -> bool:
    """Spreadsheets quote a TSV's cells as in CSV; most programs write quotes as ordinary characters."""
    widths = {line.count("\t") for line in head if "\t" in line and not is_empty(line)}
    # The sample may end inside a cell, so its last quote can be open and still be sound.
    is_cut = len(head) >= SAMPLE_RECORDS or sum(map(len, head)) + len(head) > SAMPLE_CHARACTERS
    rows = csv_rows([*head, '"'] if is_cut else head, Dialect("\t"), reading)
    return len(widths) == 1 and any(isinstance(row.cells, Broken) and row.line <= len(head) for row in rows)


def _row_naming_the_text(rows: list[list[str]], text_column: str | None) -> int | None:
    wanted = folded(text_column or "text")
    for index, row in enumerate(rows[: _MAX_TITLE_ROWS + 1]):
        names = [folded(cell[:1000]) for cell in row]
        if wanted in names and (index == 0 or text_column or _heads_a_column(rows, index, names.index(wanted))):
            return index
    return None


def _heads_a_column(rows: list[list[str]], index: int, column: int) -> bool:
    """Below the first row, the word "text" may be a value under an earlier header."""
    row = rows[index]
    if not _are_names(row):
        return False
    above = [other for other in rows[:index] if len(other) == len(row) and _filled(other) >= _filled(row)]
    if not above or not _are_names(above[0]):
        return True
    below = [other[column] for other in rows[index + 1 :] if len(other) > column]
    has_prose_below = any(" " in cell or not cell.isascii() for cell in below)
    return has_prose_below and not any(_is_sentence(other[column]) for other in above)


def _first_row_of_names(rows: list[list[str]], separator: str) -> int | None:
    if separator == NO_SEPARATOR:
        return 0 if rows and _are_names(rows[0]) else None
    for index, row in enumerate(rows[: _MAX_TITLE_ROWS + 1]):
        below = rows[index + 1 :]
        # pandas leaves the name of its index column empty; a title leaves the others so.
        is_title = _filled(row) < 2 and not (len(row) == 2 and row[1])
        is_narrow = sum(_filled(later) > _filled(row) + (not row[0]) for later in below) > len(below) / 2
        if not is_title and not is_narrow and not row[0].startswith("# "):
            return index if _are_names(row) else None
    return None


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _are_names(row: list[str]) -> bool:
    return not any(_NUMBER_OR_DATE.fullmatch(cell) or _is_sentence(cell) for cell in row)


def _is_sentence(cell: str) -> bool:
    if len(cell) > 48 or len(cell.split()) > 4 or cell.endswith(("。", "！", "？")):
        return True
    return cell.endswith((".", "!", "?")) and " " in cell and len(cell) > 10  # unlike "Item no."
