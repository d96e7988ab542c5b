"""CSV and TSV. Every cell is text, whatever it looks like."""

from collections.abc import Iterator
from itertools import chain

from pretrain.data.reading.formats.csv_layout import Layout, find_layout, fits, is_declaration, is_empty
from pretrain.data.reading.formats.csv_rows import NO_SEPARATOR, CsvRow, csv_rows
from pretrain.data.reading.formats.lines import BYTE_ORDER_MARK, split_lines
from pretrain.data.reading.formats.table import SAMPLE_CHARACTERS, SAMPLE_RECORDS, Broken, Record, Table, table_of
from pretrain.data.reading.options import Reading


def csv_table(chunks: Iterator[str], reading: Reading, usual_separator: str) -> Table:
    lines = split_lines(chunks, reading)
    head = _head(lines)
    if all(map(is_empty, head)):
        return table_of(iter([]))
    layout = find_layout(head, usual_separator, reading)
    above = head[: layout.header_line - 1]
    if any(not is_empty(line) and not is_declaration(line) for line in above):
        reading.notices.say(
            "title", f"{reading.name}: the header is on line {layout.header_line}; what is above it is left out", "INFO"
        )
    below = chain([""] * len(above), head[len(above) :], lines)
    rows = (row for row in csv_rows(below, layout.dialect, reading) if row.line > layout.header_line)
    return table_of(_records(rows, layout, reading), _column_names(layout))


def _head(lines: Iterator[str]) -> list[str]:
    head: list[str] = []
    size = filled = 0
    for line in lines:
        head.append(line)
        size += len(line) + 1
        filled += not is_empty(line)
        if filled == SAMPLE_RECORDS or (filled and size > SAMPLE_CHARACTERS):
            break
    return head


def _column_names(layout: Layout) -> list[str]:
    return [name or f"column {number}" for number, name in enumerate(layout.columns, 1)]


def _records(rows: Iterator[CsvRow], layout: Layout, reading: Reading) -> Iterator[Record]:
    names = _column_names(layout)
    for row in rows:
        cells = row.cells
        if isinstance(cells, Broken):
            yield row.line, cells
        elif len(cells) == len(names) or fits(cells, layout.columns):
            if "\n" in row.text:
                _warn_if_rows_may_be_merged(row, layout, reading)
            if cells[0].strip() != layout.columns[0] or not _repeats_header(row, cells, layout):
                yield row.line, dict(zip(names, cells, strict=False))
        elif not "".join(cells).strip():
            yield row.line, {}
        elif not is_declaration(row.text):
            count = f"{len(cells)} cells" if len(cells) > 1 else "1 cell"
            why = f"{count} where the header has {len(names)}; a cell with a separator or a line end needs quotes"
            yield row.line, Broken(why)


def _repeats_header(row: CsvRow, cells: list[str], layout: Layout) -> bool:
    """Joined files repeat the header. In one column, only a byte-order mark tells that from a document."""
    is_same = [cell.strip() for cell in cells] == layout.columns
    return is_same and (len(cells) > 1 or row.text.startswith(BYTE_ORDER_MARK))


def _warn_if_rows_may_be_merged(row: CsvRow, layout: Layout, reading: Reading) -> None:
    """Two stray quotes make a valid cell out of the rows between them."""
    separator = layout.dialect.separator
    lines = [line.split(separator) for line in row.text.split("\n")]
    if separator == NO_SEPARATOR or any(len(cells) != len(layout.columns) for cells in lines):
        return
    if separator == "\t" or all(cells[0].isdigit() for cells in lines) or all(cells[-1].isdigit() for cells in lines):
        reading.notices.say(
            "merged",
            f"{reading.name}, line {row.line}: quotes join {len(lines)} lines into one row, though each looks like a "
            'row; if they are, put each such cell in quotes and write its own quotes as ""',
        )
