"""Tagged sentences are read from CoNLL files, or from a table's words, lists of tokens or character spans."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

from loguru import logger

from pretrain.data.labelled.cells import whole_number, written_list
from pretrain.data.labelled.classes import IF_A_CLASS, ClassReader, refuse_twins
from pretrain.data.labelled.column_kinds import Kind
from pretrain.data.labelled.columns import TAG_COLUMNS, WORD_COLUMNS, ColumnReader, UsualColumns
from pretrain.data.labelled.conll import ConllLayout, DetectedLayout, is_conll_as_tsv
from pretrain.data.labelled.items import Item, Tally
from pretrain.data.labelled.spans import Span, holds_spans, read_spans, span_tags
from pretrain.data.labelled.tags import looks_like_entity_tag
from pretrain.data.labelled.words import split_words
from pretrain.data.reading import Columns, Row
from pretrain.data.reading.data_file import CONLL_SUFFIXES, stem_and_suffix
from pretrain.errors import UsageError

_SPAN_COLUMNS = ("entities", "spans")
_SENTENCE_COLUMNS = ("sentence_id", "sent_id", "sentence #", "sentence_idx", "sentence")
_WRITTEN_WORDS = re.compile(r"""\[\s*['"]""")


class SentenceReader(ClassReader):
    usual_columns = UsualColumns(
        ("tags", "ner_tags", "labels", "label", "ner"),
        rarer_labels=_SPAN_COLUMNS,
        label_kinds=(Kind.NAME, Kind.PROSE, Kind.LIST),
        texts=("tokens", "words"),
        takes_pairs=False,
        label_noun="tags",
    )
    has_pairs = False
    _has_warned_of_widening = False

    def record(self, item: Item) -> dict[str, Any]:
        return {"tokens": list(item.texts), "labels": list(item.labels)}

    def _review(self, labels: Mapping[str, Tally]) -> None:
        numbers = sum(tally.count for tag, tally in labels.items() if whole_number(tag) is not None)
        if 2 * numbers > sum(tally.count for tally in labels.values()):
            raise UsageError(
                f"{next(iter(labels.values())).place}: the tags are numbers, which don't say where an entity starts "
                "or which words are outside one; name them in order, as in --label_names O,B-LOC,I-LOC"
            )
        if self.keeps_all:
            return
        strays = [tag for tag in labels if not looks_like_entity_tag(tag)]
        if strays and {"O"} < labels.keys() - set(strays):
            raise UsageError(
                f"{labels[strays[0]].place}: the tag {strays[0]!r} has no mark such as B-, though others have; mend "
                f"that line, {IF_A_CLASS}"
            )
        # Some sets of part-of-speech tags tell `n` from `N`.
        refuse_twins({tag: tally for tag, tally in labels.items() if not strays})
        for tag in (tag for tag in labels if tag in ("nan", "NaN", "None", "null")):
            raise UsageError(f"{labels[tag].place}: {tag!r} is no tag; give the token one, {IF_A_CLASS}")

    def _reading_options(self) -> dict[str, Any]:
        return super()._reading_options() | {"is_plain_text": self._is_plain_text, "by_line": True}

    def _is_plain_text(self, start: str) -> bool:
        is_named = bool(self.flags.columns)
        return not (self.is_version_1 or is_named) and is_conll_as_tsv(
            start, self.request.is_labelled, self._known_labels
        )

    def _choose(self, reader: ColumnReader) -> list[str]:
        columns = reader.source
        if self.request.text_pair_column:
            raise UsageError("--text_pair_column is for classification, but this task tags words; drop it")
        self._layout = self._conll_layout(columns) if columns.is_plain_text else None
        by_word = [] if columns.is_plain_text or self.is_version_1 else self._columns_of_words(reader)
        self._has_word_rows = bool(by_word)
        chosen = list(columns.names) if self._layout else by_word or super()._choose(reader)
        sampled = [row.get(chosen[-1]) for row in columns.sample] if self.request.is_labelled else []
        is_named_for_spans = chosen[-1] in reader.found(_SPAN_COLUMNS)
        self._has_spans = not self.is_version_1 and (is_named_for_spans or any(map(holds_spans, sampled)))
        self._has_tag_lists = any(sampled) and not self._has_spans
        return chosen

    def _conll_layout(self, columns: Columns) -> ConllLayout | None:
        if self.is_version_1:
            return ConllLayout()
        layout, suffix = (
            DetectedLayout([_line(row["text"]) for row in columns.sample]),
            stem_and_suffix(columns.file)[1],
        )
        if not (self.request.is_labelled or suffix in CONLL_SUFFIXES or layout.has_tags(self._known_labels)):
            return None
        layout.choose(self.request, columns.file)
        if self.request.is_labelled and layout.tag_field >= 0:
            logger.info(f"{columns.file}: words from field {layout.word_field + 1}, tags from {layout.tag_field + 1}")
        return layout

    def _columns_of_words(self, columns: ColumnReader) -> list[str]:
        """For a table with a word on each row, return its columns: the word's, the sentence's if any, and the tag's."""
        request = self.request
        word = columns.found([request.text_column] if request.text_column else WORD_COLUMNS)[:1]
        tag = columns.found([request.label_column] if request.label_column else TAG_COLUMNS)[:1]
        cells = [str(x) if isinstance(x, int) else x or "" for name in word + tag for x in columns.values(name)]
        if not (word and tag and any(cells)) or not all(isinstance(cell, str) for cell in cells):
            return []
        if 10 * sum(len(cell.split()) > 1 or written_list(cell) is not None for cell in cells) > len(cells):
            return []
        sentence = [name for name in columns.found(_SENTENCE_COLUMNS) if name not in word][:1]
        self._class_names = ()
        return word + sentence + tag

    def _items_of_file(self, rows: Iterable[Row]) -> Iterator[Item]:
        if self._layout:
            return self._conll_sentences(rows, self._layout)
        return self._joined_words(rows) if self._has_word_rows else map(self._item, rows)

    def _item(self, row: Row) -> Item:
        cell = self._listed(row.cells[0], _WRITTEN_WORDS)
        text = None if isinstance(cell, list) else row.originals[0] if isinstance(row.originals[0], str) else cell
        words = _split(cell)
        if not self.request.is_labelled:
            return Item(row.place, words, raw_text=text)
        spans = None if self.is_version_1 else read_spans(row.originals[-1], row.place)
        if spans is None and self._has_spans and not row.originals[-1]:
            spans = []
        if spans and text is None:
            raise UsageError(f"{row.place}: spans count characters; give --text_column the column of the raw text")
        if text is not None and spans is not None and (spans or not self._has_tag_lists):
            return self._item_of_spans(text, spans, row.place)
        tags = tuple(map(self._named, _split(self._listed(row.cells[-1]))))
        if len(words) != len(tags):
            raise UsageError(f"{row.place}: {len(words)} tokens but {len(tags)} tags; give each token one tag")
        if "" in tags:
            raise UsageError(f"{row.place}: token {tags.index('') + 1} has no tag; give each token one")
        return Item(row.place, words, tags)

    def _listed(self, cell: str | list[str], start: re.Pattern[str] | None = None) -> str | list[str]:
        if isinstance(cell, list) or self.is_version_1 or (start and not start.match(cell) and cell != "[]"):
            return cell
        return cell if (listed := written_list(cell)) is None else listed

    def _item_of_spans(self, text: str, spans: list[Span], place: str) -> Item:
        words, offsets = split_words(text)
        tags, is_widened = span_tags(spans, text, offsets, place, self.is_strict)
        if is_widened and not self._has_warned_of_widening:
            self._has_warned_of_widening = True
            logger.warning(f"{place}: a span starts or ends inside a word; such spans are widened to whole words")
        return Item(place, words, tuple(tags))

    def _conll_sentences(self, rows: Iterable[Row], layout: ConllLayout) -> Iterator[Item]:
        for is_filled, group in groupby(rows, lambda row: bool(row.cells[0])):
            lines = (
                (row.place, layout.fields(_line(row.originals[0], str(row.cells[0])))) for row in group if is_filled
            )
            if words := [(place, *self._word_and_tag(fields, layout, place)) for place, fields in lines if fields]:
                yield _sentence(words)

    def _word_and_tag(self, fields: list[str], layout: ConllLayout, place: str) -> tuple[str, str]:
        is_labelled = self.request.is_labelled
        if len(fields) <= max(layout.word_field + (is_labelled and layout.tag_field < 0), layout.tag_field):
            raise UsageError(
                f"{place}: {' '.join(fields)[:40]!r} has no tag; a CoNLL line is a token, a tab or a space, and its tag"
            )
        return fields[layout.word_field], fields[layout.tag_field]

    def _joined_words(self, rows: Iterable[Row]) -> Iterator[Item]:
        """A sentence ends at an empty row, or where the next one's number is given."""
        words: list[tuple[str, str, str]] = []
        current: list[str] = []
        for row in rows:
            word, *sentence, tag = map(str, row.cells)
            is_next = any(sentence) and sentence != current
            if words and (is_next or not (word or tag)):
                yield _sentence(words)
                words = []
            if word and not tag and self.request.is_labelled:
                raise UsageError(f"{row.place}: {word[:40]!r} has no tag; give each token one")
            current = sentence if is_next else current
            words += [(row.place, word, tag)] if word or tag else []
        if words:
            yield _sentence(words)


def _sentence(lines: list[tuple[str, str, str]]) -> Item:
    places, words, tags = zip(*lines, strict=True)
    return Item(places[0], words, tags, places)


def _line(original: str, trimmed: str | None = None) -> str:
    """Trim a line. Its word may be a blank, which only a tab can then set off."""
    trimmed = original.strip().lstrip("\ufeff") if trimmed is None else trimmed
    return "\t" + trimmed if trimmed and original.partition("\t")[0].isspace() else trimmed


def _split(cell: str | list[str]) -> tuple[str, ...]:
    return tuple(cell.split() if isinstance(cell, str) else cell)
