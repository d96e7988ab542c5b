"""The rows of a table, or CNN/Daily Mail's stories, become documents, split into sentences, with their summaries."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import regex
import sentencex
from loguru import logger

from pretrain.data.labelled.cells import is_missing, written_list, written_value
from pretrain.data.labelled.columns import ColumnReader, UsualColumns
from pretrain.data.labelled.items import Item, ItemReader, LabelledData, nested_cell
from pretrain.data.reading import Row
from pretrain.data.reading.data_file import stem_and_suffix
from pretrain.data.reading.formats.table import folded, is_nested
from pretrain.errors import UsageError

_REFERENCES = ("summaries", "references", "targets", "tldrs")
_SUMMARY_NAME = re.compile(r"(summary|highlights|tldr|target|reference|tgt)( ?\d+)?|" + "|".join(_REFERENCES))
_NUMBERED = re.compile(r"(summary|reference) ?\d+")
# SciTLDR has these beside its `target`, which lists several references.
_SCITLDR = ("source_labels", "rouge_scores")
_HIGHLIGHT = "@highlight"
_WRITTEN_SENTENCES = re.compile(r"""\[\s*['"\]]""")
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\u3001-\u303f\uff01-\uff65]")


class SummaryReader(ItemReader):
    """An item's `texts` are its sentences, its `raw_text` is the whole text, and its labels are its references."""

    usual_columns = UsualColumns(
        labels=("summary", "highlights", "tldr", "target"),
        rarer_labels=(*_REFERENCES, "tgt"),
        label_name=_SUMMARY_NAME,
        texts=("text", "article", "document", "dialogue", "body", "content", "source"),
        rarer_texts=("src",),
        takes_pairs=False,
        label_flag="--summary_column",
        label_noun="summaries",
        labels_are_text=True,
    )
    label_noun = "summary"
    has_pairs = False

    def record(self, item: Item) -> dict[str, Any]:
        return {"text": item.raw_text, "summaries": list(item.labels)}

    def checked(self, data: LabelledData) -> LabelledData:
        are_named = self.flags.text_column and self.flags.summary_column
        for items in (data.training, data.validation):
            longer = [item for item in items if len(item.labels[0]) > len(item.raw_text or "")]
            if 2 * len(longer) > len(items) and self.is_strict and not are_named:
                raise UsageError(
                    f"{longer[0].place}: in {len(longer):,} of {len(items):,} rows, such as this, the summary is "
                    "longer than the text, as if the columns were swapped; give --text_column and --summary_column"
                )
        return data

    def hold_out(self, items: list[Item]) -> tuple[list[Item], list[Item]]:
        if len({item.texts for item in items}) == 1:
            raise UsageError(
                f"{self.flags.dataset} has one text, so none can be held out; give more, or --validation_dataset"
            )
        return super().hold_out(items)

    def _reading_options(self) -> dict[str, Any]:
        return {"last_may_nest": self.request.is_labelled, "any_may_nest": self.is_strict, "text_may_be_list": True}

    def _choose(self, columns: ColumnReader) -> list[str]:
        request = self.request
        if request.text_pair_column:
            raise UsageError("--text_pair_column is for classification, but this task summarises one text; drop it")
        is_marked = request.is_labelled and any(_HIGHLIGHT in str(line) for line in columns.values("text"))
        self._is_story = columns.source.is_plain_text and (is_marked or stem_and_suffix(columns.file)[1] == ".story")
        if self._is_story:
            return ["text"]
        several = self._reference_columns(columns) if request.is_labelled else []
        chosen = columns.texts(several) + several if several else columns.choose()
        self._remember(columns, chosen[:1], [])
        self._are_words = [self.is_strict and _lists_words(columns.values(name)) for name in chosen]
        is_scitldr = len(columns.found(_SCITLDR)) == len(_SCITLDR)
        is_plural = folded(chosen[-1]) in _REFERENCES or is_scitldr
        asked = self.flags.summary_list
        self._lists_references = self.is_strict and (is_plural if asked == "auto" else asked == "references")
        if request.is_labelled and self.is_strict and asked == "auto" and not is_plural:
            _review_lists(columns, chosen[-1])
        if is_scitldr and self.is_strict:
            columns.leave_out([*_SCITLDR, "title"])
        return chosen

    def _reference_columns(self, columns: ColumnReader) -> list[str]:
        """List the columns of a table that has one for each reference."""
        if asked := self.request.label_column:
            names = [] if "," not in asked or columns.found([asked]) else asked.split(",")
            return [columns.require(name.strip(), "--summary_column") for name in names]
        numbered = [name for name in columns.names if _NUMBERED.fullmatch(folded(name))]
        return numbered if len(numbered) > 1 and not columns.found(self.usual_columns.labels) else []

    def _items_of_file(self, rows: Iterable[Row]) -> Iterator[Item]:
        return iter([self._story(self._columns.file, rows)]) if self._is_story else map(self._item, rows)

    def _story(self, file: str, rows: Iterable[Row]) -> Item:
        """A story is its paragraphs, and then each sentence of its summary below a line of @highlight."""
        article, *highlights = re.split(f"(?m)^{_HIGHLIGHT}$", "\n".join(str(row.cells[0]) for row in rows))
        sentences = [sentence for line in article.split("\n") for sentence in split_sentences(line)]
        # Highlights have no full stop, and would run into one another.
        parts = (" ".join(highlight.split()) for highlight in highlights)
        summary = joined(part + "." * part[-1].isalnum() for part in parts if part)
        return self._document(file, sentences, joined(sentences), [summary])

    def _item(self, row: Row) -> Item:
        cell, *others = (self._listed(row, column) for column in range(len(row.cells)))
        sentences, text = (split_sentences(cell), cell) if isinstance(cell, str) else (cell, joined(cell))
        summaries = []
        for other in others:
            summaries += [other] if isinstance(other, str) else other if self._lists_references else [joined(other)]
        return self._document(row.place, sentences, text, summaries)

    def _document(self, place: str, sentences: list[str], text: str, summaries: list[str]) -> Item:
        summaries = [x for x in summaries if x and not (self.is_strict and is_missing(x))] * self.request.is_labelled
        if text and not summaries and self.request.is_labelled:
            raise UsageError(f"{place}: the row has no summary; give it one, or remove it")
        return Item(place, tuple(sentences), tuple(summaries), raw_text=text)

    def _listed(self, row: Row, column: int) -> str | list[str]:
        """Read a list of sentences or of words, or of lists of words. A CSV file holds one as Python prints it."""
        cell, original = row.cells[column], row.originals[column]
        if self.is_strict and isinstance(cell, str) and cell.startswith(("[['", '[["')):
            original = written_value(cell)
        if is_nested(original):
            if isinstance(original, dict) or any(is_nested(part) for part in original):
                noun, flag = ("summary", "--summary_column") if column else ("text", "--text_column")
                raise UsageError(f"{row.place}: the {noun} holds objects or nested lists; give another {flag}")
            parts = ([nested_cell(x, row.place) for x in (p if isinstance(p, list) else [p])] for p in original)
            return [text for words in parts if (text := joined(filter(None, words)))]
        if isinstance(cell, str) and _WRITTEN_SENTENCES.match(cell) and (listed := written_list(cell)) is not None:
            cell = listed
        if isinstance(cell, str):
            return cell
        return joined(filter(None, cell)) if self._are_words[column] else list(filter(None, cell))


def split_sentences(text: str) -> list[str]:
    # These rules know English abbreviations, and the sentence ends of every script.
    return [sentence for part in sentencex.segment("en", text) if (sentence := part.strip())]


def joined(sentences: Iterable[str]) -> str:
    """Put a space between sentences, but none in Chinese and Japanese."""
    pairs = pairwise(["", *sentences])
    return "".join(x if not before or _UNSPACED.match(before[-1]) else f" {x}" for before, x in pairs)


def _review_lists(columns: ColumnReader, name: str) -> None:
    """A list under a singular name is one summary's sentences, so each of its items should be one sentence."""
    cells = (written_list(cell) if isinstance(cell, str) else cell for cell in columns.values(name)[:100])
    if lists := [cell for cell in cells if isinstance(cell, list) and len(cell) > 1]:
        longer = sum(any(isinstance(x, str) and len(split_sentences(x)) > 1 for x in cell) for cell in lists)
        if 2 * longer > len(lists):
            raise UsageError(
                f"{columns.file}: the lists in {name!r} could be one summary or several; give --summary_list sentences "
                "or --summary_list references"
            )
        logger.info(f"{columns.file}: a list in {name!r} is one summary; --summary_list references makes it several")


def _lists_words(cells: Sequence[Any]) -> bool:
    lists = (written_list(cell) if isinstance(cell, str) else cell for cell in cells[:100])
    parts = [part for cell in lists if isinstance(cell, list) for part in cell if isinstance(part, str)]
    words = sum(" " not in part and not (len(part) > 4 and _UNSPACED.search(part)) for part in parts)
    return 10 * words > 9 * len(parts) and len(parts) > 3 * len(cells[:100])
