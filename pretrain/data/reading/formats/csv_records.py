"""CSV and TSV cells are read as text. The header is found here, since `csv.Sniffer` fails on title lines."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import chain, islice
from statistics import mode
from typing import NamedTuple

from pretrain.data.reading.formats.csv_rows import has_quoting, split_rows
from pretrain.data.reading.formats.lines import BOM, split_lines
from pretrain.data.reading.formats.table import (
    SAMPLE_CHARACTERS,
    SAMPLE_RECORDS,
    BadRecord,
    Record,
    Table,
    column_names,
    folded,
    table_of,
)
from pretrain.data.reading.options import ReadContext
from pretrain.errors import UsageError

_SEPARATORS = ",\t;|"
_SAMPLE_ROWS = 200
_MAX_TITLE_ROWS = 20
_NUMBER_OR_DATE = re.compile(r"[-+]?\d[\d\s.,:/TZ+-]*")
_NO_SEPARATOR = "\udc00"  # for a file of one column; decoded text never holds it
_SEPARATOR_LINE = re.compile(rf'{BOM}*"?sep=(\\t|[^"\w ])"?[,;\t ]*', re.IGNORECASE)  # as Excel writes it


class Header(NamedTuple):
    line: int  # 0 where --columns stands in for it
    cells: list[str]
    separator: str
    is_quoted: bool  # as far as the first lines show
    optional: int = 0  # how many last columns a row may lack, all together

    @property
    def names(self) -> list[str]:
        return column_names(self.cells)

    def fits(self, row: list[str]) -> bool:
        """Tell whether a row is as wide as the header, empty cells and unnamed columns at the right edge aside."""
        extra = sum(bool(cell.strip()) for cell in row[len(self.cells) :])
        # Some rows of the STS benchmark go on with their sentences' sources. A stray tab makes only one more cell.
        has_notes = not self.line and self.separator == "\t" and extra > 1
        return (not extra or has_notes) and (
            not any(self.cells[len(row) :]) or len(row) + self.optional == len(self.cells)
        )


def holds_table(start: str, context: ReadContext) -> bool:
    """Tell whether a file that is named like plain text is a table, as SICK's are."""
    lines = [line for line in start.split("\n", _SAMPLE_ROWS)[:_SAMPLE_ROWS] if line.strip()]
    if count := len(context.options.columns):
        counts = ([line.count(each) + 1 == count for line in lines] for each in _SEPARATORS)
        return count > 1 and any(2 * sum(fits) > len(fits) for fits in counts)
    names, *rows = [line.split("\t") for line in lines] or [[]]
    is_regular = len(names) > 1 and 10 * sum(len(row) == len(names) for row in rows) >= 9 * len(rows)
    is_wanted = context.wants_columns or folded(context.options.text_column or "text") in map(folded, names)
    return is_wanted and is_regular and _are_names(names) and any(map(_is_sentence, chain.from_iterable(rows)))


def csv_table(
    chunks: Iterator[str], context: ReadContext, usual_separator: str, reread: Callable[[], Iterator[str]]
) -> Table:
    """`reread` gives the chunks again, from the start."""
    lines = split_lines(chunks, context.name)
    head, filled, size = [], [], 0
    for index, line in enumerate(lines):
        head.append(line)
        size += len(line) + 1
        if not _is_empty(line):
            filled.append(index)
        if len(filled) == SAMPLE_RECORDS or (filled and size > SAMPLE_CHARACTERS):
            break
    if not filled:
        return table_of(iter([]))
    separators = list(dict.fromkeys(usual_separator + _SEPARATORS))
    if declared := _SEPARATOR_LINE.fullmatch(head[filled[0]]):
        separators, head[filled[0]] = [declared[1].replace("\\t", "\t")], ""
    header = (_given_header if context.options.columns else _own_header)(head, separators, context)
    titles = head[: max(0, header.line - 1)]
    if not all(map(_is_empty, titles)):
        notice = f"{context.name}: the header is on line {header.line}; what is above it is left out"
        context.notify("title", notice, "INFO")

    @cache
    def is_quoted() -> bool:
        if header.separator != "\t" or context.options.version == 1:
            return header.is_quoted
        if header.line and head[header.line - 1].lstrip(BOM).startswith('"'):
            return True
        width = max(number for number, name in enumerate(header.cells, 1) if name) - header.optional
        return has_quoting(islice(split_lines(reread(), context.name), header.line, None), width)

    rows = split_rows(chain([""] * len(titles), head[len(titles) :], lines), header.separator, is_quoted, context.name)
    return table_of(_records(islice(rows, filled[0] + 1 if declared else 0, None), header, context), header.names)


def _own_header(head: list[str], separators: list[str], context: ReadContext) -> Header:
    candidates = [found for each in [*separators, _NO_SEPARATOR] if (found := _candidate(head, each, context))]
    if not candidates:
        line = next(number for number, text in enumerate([*head, "end"], 1) if not _is_empty(text))
        raise UsageError(
            f"{context.name}, line {line}: this looks like data, not a header; name the columns in order with "
            "--columns a,b,c, or give --text_column if it is a header. A file of one document a line should end in .txt"
        )
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _given_header(head: list[str], separators: list[str], context: ReadContext) -> Header:
    """Find the separator that gives rows as wide as --columns. A file that has those names in a header keeps it."""
    names = list(context.options.columns)
    parsed = {each: _first_rows(head, each, context.name) for each in separators}
    widths = {each: [len(row) for row in rows.values()] for each, (_, rows) in parsed.items()}
    # The STS benchmark's last two columns, its sentences' sources, are missing from most rows.
    usual = mode(widths.get("\t") or [0])
    optional = len(names) - usual if 1 < usual < len(names) - 1 else 0
    fewest = usual if optional else max(number for number, name in enumerate(names, 1) if name)

    def fit(each: str) -> float:
        rows = parsed[each][1].values()
        return sum(fewest <= len(row) and not any(row[len(names) :]) for row in rows) / max(1, len(rows))

    separator = max(separators, key=fit) if len(names) > 1 else separators[0]
    if not parsed[separator][1] or (fit(separator) < 0.5 and (len(names) > 1 or min(widths[separator]) > 1)):
        most = max(min(each, default=1) for each in widths.values())
        raise UsageError(
            f"--columns names {len(names)} column(s), but the rows of {context.name} have {most}; name each, in order"
        )
    is_quoted, by_line = parsed[separator]
    (line, first), below = next(iter(by_line.items())), list(by_line.values())[1:]
    if set(map(folded, filter(None, names))) <= set(map(folded, first)):
        return Header(line, first, separator, is_quoted)
    columns = [["".join(row[at : at + 1]) for row in below] for at in range(len(first))]
    stands_out = any(all(map(_NUMBER_OR_DATE.fullmatch, x)) or all(map(_is_sentence, x)) for x in columns)
    shares_a_name = any(cell and folded(cell) == folded(name) for cell, name in zip(first, names, strict=False))
    if _are_names(first) and (shares_a_name or (stands_out and len(below) > 1)):
        raise UsageError(
            f"{context.name}, line {line}: this looks like a header or a title, and --columns is for a table with "
            "none; drop the flag or the line. If it is data, put the names in a line above it"
        )
    return Header(0, names, separator if len(names) > 1 else _NO_SEPARATOR, is_quoted, optional)


def _records(rows: Iterable[tuple[int, list[str], str]], header: Header, context: ReadContext) -> Iterator[Record]:
    """Yield the records below the header."""
    names = header.names
    for number, cells, text in rows:
        if number <= header.line:
            continue
        if not cells:
            yield number, BadRecord('a quote is not closed at the end of a cell; a quote within a cell is written ""')
        elif "\n" in text and context.options.version > 1 and _are_merged_rows(text, header):
            why = "quotes join lines that each look like a row; put such a cell in quotes and write its own quotes"
            yield number, BadRecord(f'{why} as ""')
        elif len(cells) == len(names) or header.fits(cells):
            if len(cells) > len(names) and any(cell.strip() for cell in cells[len(names) :]):
                context.notify("notes", f"{context.name}: cells past the last of --columns are left out", "INFO")
            # Joined files repeat the header. In one column, only a byte-order mark tells that from a document.
            if [cell.strip() for cell in cells] != header.cells or (len(cells) == 1 and not text.startswith(BOM)):
                yield number, dict(zip(names, cells, strict=False))
        elif not "".join(cells).strip():
            yield number, {}
        elif not _SEPARATOR_LINE.fullmatch(text):
            count = f"{len(cells)} cells" if len(cells) > 1 else "1 cell"
            wanted = f"{'the header has' if header.line else '--columns names'} {len(names)}"
            yield number, BadRecord(f"{count} where {wanted}; a cell with a separator or a line end needs quotes")


def _are_merged_rows(text: str, header: Header) -> bool:
    """Tell whether two stray quotes have made one valid cell out of the rows between them."""
    rows = [line.split(header.separator) for line in text.split("\n")]
    is_tabular = any(all(row[edge].isdigit() for row in rows) for edge in (0, -1))
    return is_tabular and all(len(row) == len(header.cells) > 1 for row in rows)


def _is_empty(line: str) -> bool:
    return not line.strip(f" {_SEPARATORS}{BOM}")


def _first_rows(head: list[str], separator: str, name: str) -> tuple[bool, dict[int, list[str]]]:
    """Return whether the first lines have quoting, and their rows by line number."""
    is_quoted = separator != "\t" or not _has_literal_quotes(head, name)
    parsed = islice(split_rows(head, separator, lambda: is_quoted, name), _SAMPLE_ROWS)
    return is_quoted, {line: [cell.strip() for cell in cells] for line, cells, _ in parsed if "".join(cells).strip()}


def _candidate(head: list[str], separator: str, context: ReadContext) -> tuple[tuple[float, ...], Header] | None:
    """Return a score for this separator, and the header that it gives."""
    is_quoted, by_line = _first_rows(head, separator, context.name)
    rows = list(by_line.values())
    named = _row_naming_the_text(rows, context.options.text_column)
    index = _first_row_of_names(rows, separator) if named is None else named
    if index is None or (len(rows[index]) == 1) != (separator == _NO_SEPARATOR):
        return None
    others = _SEPARATORS if separator == _NO_SEPARATOR else "\t"
    splits_otherwise = any(each in "".join(rows[index]) and all(each in x for x in head if x) for each in others)
    if splits_otherwise and named is None and separator != "\t" and context.options.version > 1:
        return None  # short rows of several columns, with no header
    header, below = Header(list(by_line)[index], rows[index], separator, is_quoted), rows[index + 1 :]
    fit = sum(map(header.fits, below)) / len(below) if below else float(index == 0)
    # One column fits any file, so it must not beat a header that splits, even above broken rows.
    splits = len(header.cells) > 1 and (fit > 0.5 or index == 0)
    return (named is not None, splits, fit), header


def _has_literal_quotes(head: list[str], name: str) -> bool:
    """Tell whether a TSV's quotes are ordinary characters. Spreadsheets quote its cells; most programs don't."""
    widths = {line.count("\t") for line in head if "\t" in line and not _is_empty(line)}
    # The sample may end inside a cell, so its last quote can be open and still be sound.
    is_cut = len(head) >= SAMPLE_RECORDS or sum(map(len, head)) + len(head) > SAMPLE_CHARACTERS
    rows = split_rows([*head, '"'] if is_cut else head, "\t", lambda: True, name)
    return len(widths) == 1 and any(not cells and line <= len(head) for line, cells, _ in rows)


def _row_naming_the_text(rows: list[list[str]], text_column: str | None) -> int | None:
    wanted = folded(text_column or "text")
    for index, row in enumerate(rows[: _MAX_TITLE_ROWS + 1]):
        names = [folded(cell[:1000]) for cell in row]
        if wanted in names and (index == 0 or text_column or _heads_a_column(rows, index, names.index(wanted))):
            return index
    return None


def _heads_a_column(rows: list[list[str]], index: int, column: int) -> bool:
    """Tell whether the word "text" below the first row is a column's name, not a value under an earlier header."""
    row = rows[index]
    above = [other for other in rows[:index] if len(other) == len(row) and _filled(other) >= _filled(row)]
    below = [other[column] for other in rows[index + 1 :] if len(other) > column]
    has_prose_below = any(" " in cell or not cell.isascii() for cell in below)
    starts_the_prose = has_prose_below and not any(_is_sentence(other[column]) for other in above)
    return _are_names(row) and (not above or not _are_names(above[0]) or starts_the_prose)


def _first_row_of_names(rows: list[list[str]], separator: str) -> int | None:
    for index, row in enumerate(rows[: _MAX_TITLE_ROWS + 1]):
        below = rows[index + 1 :]
        # pandas leaves the name of its index column empty; a title leaves the others so.
        is_title = (_filled(row) < 2 and not (len(row) == 2 and row[1])) or row[0].startswith("# ")
        is_narrow = sum(_filled(later) > _filled(row) + (not row[0]) for later in below) > len(below) / 2
        if separator == _NO_SEPARATOR or not (is_title or is_narrow):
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
