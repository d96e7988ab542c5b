"""A labelled data set is read, checked, and split into training and validation items."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from loguru import logger

from pretrain import files
from pretrain.data.labelled.items import Item, ItemReader, LabelledData, Tally, refuse_total, tallies
from pretrain.data.reading import Source
from pretrain.data.reading.formats.table import folded
from pretrain.errors import UsageError

_RARE, _FEW = 0.1, 3  # as a share of the rows, and as a count
_ROWS_A_BLOCK = 10_000


@dataclass
class LaterRows:
    """These training rows follow those in memory. They are read and checked a block at a time."""

    reader: ItemReader
    sources: list[Source]
    first: int
    labels: dict[str, Tally]  # of all rows so far
    is_held_out: bool = False  # the validation rows were taken from those in memory
    skipped: int = 0

    def blocks(self) -> Iterator[list[Item]]:
        reader = self.reader
        items = islice(reader.items(self.sources), self.first, None)
        while block := list(islice(items, _ROWS_A_BLOCK)):
            for label, tally in tallies(item for item in block if any(item.texts)).items():
                self.labels.setdefault(label, Tally(tally.place)).count += tally.count
            reader.review_all_labels(self.labels)
            reader.skipped = [item.place for item in block if reader.is_skipped(item)]
            kept = [item for item in block if any(item.texts) and not reader.is_skipped(item)]
            yield reader.checked_block(kept, self.labels)
            self.skipped += len(set(reader.skipped))
        _check_flags(reader, self.labels)


def identity_of(items: Iterable[Item]) -> str:
    return files.digest([(item.texts, item.labels, *item.values) for item in items])


def read_labelled(reader: ItemReader) -> LabelledData:
    """Read and check the data of a reader's flags, and hold some out if there is none to validate on."""
    data = read_splits(reader, reader.rows_in_memory if reader.is_strict else None)
    if data.validation:
        return data
    if data.later_rows:
        data.later_rows.is_held_out = True
    training, validation = reader.hold_out(data.training)
    return replace(data, training=training, validation=validation)


def read_splits(reader: ItemReader, most: int | None = None) -> LabelledData:
    """Read and check the data, or its `most` first training rows. Nothing is held out yet."""
    sources = reader.open_splits()
    first = list(islice(reader.items(sources[0]), most and most + 1))
    splits = [first[:most], list(reader.items(sources[1])) if sources[1] else []]
    every = [item for items in splits for item in items]
    labels = tallies(item for item in every if any(item.texts))
    reader.review_all_labels(labels)
    (training, validation) = (_kept(reader, *split) for split in zip(splits, sources, strict=True))
    if skipped := [item.place for item in every if reader.is_skipped(item)]:
        reader.skipped += skipped
        logger.info(f"Skipped {len(set(skipped)):,} row(s) by their label; the first is {skipped[0]}")
    later = LaterRows(reader, sources[0], most, labels) if most and len(first) > most else None
    if reader.is_strict and not later:
        _check_flags(reader, labels)
    data = reader.checked(LabelledData(training, validation, [], reader.request.trained_on, 0))
    return replace(data, skipped=len(set(reader.skipped)), later_rows=later)


def _kept(reader: ItemReader, items: list[Item], sources: Sequence[Source]) -> list[Item]:
    kept = [item for item in items if not reader.is_skipped(item)]
    besides = " besides the rows that are skipped" if len(kept) < len(items) else ""
    if textless := [item.place for item in kept if item.labels and not any(item.texts)]:
        reader.skipped += textless
        logger.warning(
            f"Skipped {len(textless):,} row(s) with a {reader.label_noun} but no text; the first is {textless[0]}"
        )
    if not (kept := [item for item in kept if any(item.texts)]) and sources:
        noun = "labelled text" if reader.request.is_labelled else "text"
        raise UsageError(f"{', '.join(x.name for x in sources)} holds no {noun}{besides}; name data that does")
    if reader.is_strict and reader.has_pairs and reader.request.is_labelled:
        refuse_total(kept)
        return _whole_pairs(reader, kept)
    return kept


def _whole_pairs(reader: ItemReader, items: list[Item]) -> list[Item]:
    """A pair with an empty text is a broken record, unless that is common, as with a title and an optional body."""
    halves = [item for item in items if not all(item.texts)]
    for column, name in enumerate(reader.request.trained_on if len(halves) == len(items) > 0 else ()):
        if not any("".join(item.texts[column : column + 1]) for item in items):
            raise UsageError(f"{items[0].place}: {name!r} is empty in every row; fill it, or give --ignore_columns")
    if not halves or len(halves) > max(_RARE * len(items), min(_FEW, len(items) / 2)):
        return items
    if (room := reader.flags.max_bad_records - len(reader.report.bad_records)) < len(halves):
        raise UsageError(
            f"{halves[max(0, room)].place}: one text of the pair is empty; fill it in, remove the row, or skip such "
            f"rows with --max_bad_records {len(reader.report.bad_records) + len(halves)}"
        )
    reader.report.bad_records += [item.place for item in halves]
    reader.skipped += [item.place for item in halves]
    logger.info(f"Skipped {len(halves):,} pair(s) with an empty text; the first is {halves[0].place}")
    return [item for item in items if all(item.texts)]


def _check_flags(reader: ItemReader, labels: Iterable[str]) -> None:
    """A misspelt name would leave in what the user meant to leave out."""
    for name in reader.request.ignore_columns or ():
        if folded(name) not in reader.column_names:
            raise UsageError(f"--ignore_columns names {name!r}, which no file has; correct it, or drop it")
    asked = "" if reader.keeps_all else reader.flags.ignore_label or ""
    kept = {label.casefold(): label for label in labels if not reader.is_ignored(label)} if asked else {}
    for name in (name.strip() for name in asked.split(",") if any(map(str.isalpha, name))):
        near = difflib.get_close_matches(name.casefold(), kept, 1, 0.8)
        if near and name not in labels and name not in reader.class_names and asked not in labels:
            raise UsageError(f"No row has the label {name!r} of --ignore_label; did you mean {kept[near[0]]!r}?")
