"""Lines are split into cells. A TSV may have quoting, as spreadsheets write it, or none, as most programs do."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from pretrain.data.reading.formats.lines import BOM, MAX_RECORD_BYTES, check_size, utf8_size

_DECISIVE_ROWS = 50
_QUOTED_TAB = re.compile(r'(?:^|\t)"(?:[^"\t]|"")*+\t(?:[^"]|"")*+"(?:\t|$)')


def split_rows(
    lines: Iterable[str], separator: str, is_quoted: Callable[[], bool], name: str
) -> Iterator[tuple[int, list[str], str]]:
    """Yield each row's line number, cells and text. A row with bad quotes has no cells, and costs only one line.

    `is_quoted` is asked only at a quote, since its answer may take a pass over the file.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))  # the module has no limit per reader
    # The module's strict mode would also refuse spaces after a closing quote.
    cell = f'(?: *+"(?:[^"]++|"")*+" *+|(?! *+")[^{re.escape(separator)}]*+)'
    well_quoted = re.compile(f"{cell}(?:{re.escape(separator)}{cell})*+")
    numbered = enumerate(lines, 1)
    put_back: deque[tuple[int, str]] = deque()

    def next_line() -> tuple[int, str] | None:
        return put_back.popleft() if put_back else next(numbered, None)

    def feed(first: tuple[int, str], taken: list[str]) -> Iterator[str]:
        size = 0
        for _, line in chain([first], iter(next_line, None)):
            size += utf8_size(line) + 1
            check_size(size, f"{name}, line {first[0]}", "a quote that opens on this line is probably never closed")
            taken.append(line.lstrip(BOM))
            yield taken[-1] + "\n"

    for number, line in iter(next_line, None):
        if '"' not in line or not is_quoted():
            yield number, line.lstrip(BOM).split(separator), line
            continue
        taken: list[str] = []
        cells = next(csv.reader(feed((number, line), taken), delimiter=separator, skipinitialspace=True))
        if well_quoted.fullmatch("\n".join(taken)):
            yield number, cells, "\n".join([line, *taken[1:]])
        else:
            put_back.extendleft(reversed(list(enumerate(taken[1:], number + 1))))
            yield number, [], line


def has_quoting(lines: Iterable[str], width: int) -> bool:
    """Tell whether a TSV of this many columns quotes its cells, by a vote of the lines that hold a quote."""
    lead = 0
    for cells in (line.lstrip(BOM).split("\t") for line in lines if '"' in line):
        holds_a_tab = len(cells) > width and _QUOTED_TAB.search("\t".join(cells))
        lead += 1 if len(cells) < width or holds_a_tab else sum(_vote(cell.strip()) for cell in cells if '"' in cell)
        if abs(lead) >= _DECISIVE_ROWS:
            break
    return lead >= 0


def _vote(cell: str) -> int:
    """Return 1 for a cell that only quoting explains, -1 for one that no quoting writes, and else 0."""
    if re.fullmatch('"(?:[^"]++|"")*+"', cell):
        return int('""' in cell)
    return -1
