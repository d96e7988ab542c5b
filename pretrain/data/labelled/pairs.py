"""Rows for contrastive learning are read: an anchor with its positive and any hard negatives, or a document alone."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import median
from typing import Any, ClassVar, Self

from loguru import logger

from pretrain.config.finetune_flags import LabelledFlags
from pretrain.data.labelled.beir import beir_pairs, refuse_loose_beir_files
from pretrain.data.labelled.cells import truth_value, whole_number
from pretrain.data.labelled.column_kinds import CLASS_NAME, SCORE_NAME, Kind
from pretrain.data.labelled.columns import MORE_PAIRS, PAIRS, ColumnReader, UsualColumns
from pretrain.data.labelled.held_out import hold_out, text_key
from pretrain.data.labelled.items import Item, ItemReader, LabelledData, Tally, joined_texts, tallies
from pretrain.data.labelled.negatives import with_judged_negatives, without_negatives
from pretrain.data.labelled.passages import anchor_of, holds_ids, passages_of, positional_texts
from pretrain.data.labelled.teacher_scores import Shape, TeacherScores
from pretrain.data.reading import Row, Source
from pretrain.data.reading.formats.table import folded
from pretrain.data.reading.text_column import listed_columns
from pretrain.errors import UsageError

_QUERIES = ("anchor", "query", "question")
_POSITIVES = ("positive", "pos", "positives")
_ANSWERS = ("passage", "document", "answer", "context", "text", "passages", "documents", "docs")
_PAIRS = (*PAIRS, ("sent0", "sent1"))
_NEGATIVE = re.compile(r"(hard )?neg(atives?)?( ?\d+)?")
# Tevatron and DPR name their columns so.
_PASSAGES = re.compile(r"(?:hard )?(pos|neg)(?:itive|ative)? (?:passage|ctx|context|doc|document|text|sentence)s?")
_LABELS = ("label", "labels", "gold_label", "is_duplicate", "score", "similarity_score", "relatedness_score")
_GRADES = ("relevance", "rel")  # as in qrels, where any grade above 0 is relevant
_JUDGEMENTS = (*_GRADES, "relevant", "is_relevant", "match", "is_match", "is_selected")
_FEWEST_HELD_OUT = 2
# A premise is about twice as long as what it entails, and is rightly the anchor.
_SWAPPED_RATIO = 4


class PairReader(ItemReader):
    """An item's texts are a document, or else an anchor, its positive and its hard negatives."""

    usual_columns = UsualColumns(
        label_name=re.compile(f"{CLASS_NAME.pattern}|{SCORE_NAME.pattern}"),
        label_kinds=(Kind.NAME, Kind.BINARY, Kind.WHOLE, Kind.FRACTION),
    )
    rows_in_memory: ClassVar[int | None] = 20_000
    _texts: list[str]  # the columns, in the file being read
    _scores: TeacherScores | None = None
    _is_graded = _is_judged = False

    @classmethod
    def for_finetuning(cls, flags: LabelledFlags, is_version_1: bool = False) -> Self:
        if flags.label_names:
            raise UsageError("--label_names names classes, but --task embedding learns none; drop it")
        reader = super().for_finetuning(flags)
        reader.request = replace(reader.request, is_labelled=False)
        return reader

    def open_splits(self) -> tuple[list[Source], list[Source]]:
        if self.is_strict and (splits := beir_pairs(self.flags)):
            return splits
        splits = super().open_splits()
        if self.is_strict:
            refuse_loose_beir_files(splits[0])
        return splits

    def record(self, item: Item) -> dict[str, Any]:
        if len(item.texts) == 1:
            return {"text": item.texts[0]}
        texts = {"anchor": item.texts[0], "positive": item.texts[1], "negatives": list(item.texts[2:])}
        return texts | ({"scores": list(item.values)} if item.values else {})

    def review_all_labels(self, labels: dict[str, Tally]) -> None:
        """Labels judge the pairs if they say yes or no, or are grades of relevance."""

        def is_judgement(label: str) -> bool:
            return truth_value(label) is not None or (self._is_graded and whole_number(label) is not None)

        odd = [label for label in labels if not is_judgement(label) and set(labels) != {"1", "-1"}]
        rows = sum(tally.count for tally in labels.values())
        self._is_judged = self.is_strict and 2 * sum(labels[label].count for label in odd) < rows
        # Class numbers, as entailment data has, start with 0 and 1 too.
        self._is_judged &= not any((whole_number(label) or 0) > 1 for label in odd)
        for label in (label for label in odd if self._is_judged and not self.is_skipped(Item("", (), (label,)))):
            raise UsageError(
                f"{labels[label].place}: the label is {label[:40]!r}, though most pairs have 1 for a match and 0 for "
                f"none; mend it, or skip such rows with --ignore_label={label[:40]}"
            )

    def checked(self, data: LabelledData) -> LabelledData:
        """The items keep no labels."""
        training, validation = (self._matches(items, tallies(items)) for items in (data.training, data.validation))
        for items, matches in ((data.training, training), (data.validation, validation)):
            if items and not matches:
                raise UsageError(
                    f"{items[0].place}: no pair is judged to match, of the {len(items):,} from here on; give data "
                    "that has some with a 1, with each anchor's pairs together"
                )
        ratios = [len(item.texts[0]) / len(item.texts[1]) for item in training if len(item.texts) > 1]
        if len(columns := data.text_columns) > 1 and (ratio := median(ratios or [0])) >= _SWAPPED_RATIO:
            logger.warning(
                f"The anchors in {columns[0]!r} are about {ratio:.0f} times as long as their positives in "
                f"{columns[1]!r}. A query usually comes first; if the columns are swapped, give --text_column and "
                "--text_pair_column"
            )
        return replace(data, training=training, validation=validation)

    def checked_block(self, items: list[Item], labels: dict[str, Tally]) -> list[Item]:
        return self._matches(items, {label: tally for label, tally in labels.items() if not self.is_ignored(label)})

    def hold_out(self, items: list[Item]) -> tuple[list[Item], list[Item]]:
        """Copies of a row count once, so that the rows held out are one another's negatives."""
        distinct = list({item.texts: item for item in reversed(items)}.values())[::-1]
        if len(distinct) <= _FEWEST_HELD_OUT:
            raise UsageError(
                f"{self.flags.dataset} has too few different rows to hold some out; give --validation_dataset"
            )
        fraction = max(self.flags.validation_fraction, _FEWEST_HELD_OUT / len(distinct))
        if not self.is_strict:
            kept, held = hold_out(distinct, fraction, by_label=False)
        else:
            # Two anchors are each other's negatives. Among a few triples, one has enough in its own.
            groups = 1 if all(len(item.texts) > 2 for item in distinct) and len(distinct) < 20 else _FEWEST_HELD_OUT
            kept, held = hold_out(distinct, fraction, False, lambda item: item.texts[:2], groups)
        texts = {item.texts for item in kept}
        training = [item for item in items if item.texts in texts]
        if self.is_strict:  # a negative gives way, since it may be any other row's passage
            training = without_negatives(training, {text_key(text) for item in held for text in item.texts[:2]})
            held = without_negatives(held, {text_key(text) for item in training for text in item.texts})
        return training, held

    def _reading_options(self) -> dict[str, Any]:
        return {"any_may_nest": self.is_strict}

    def _wants_labels(self) -> bool:
        return len(self._texts) > 1

    def _choose(self, columns: ColumnReader) -> list[str]:
        request, self._has_title = self.request, False
        self._texts = texts = self._pair_columns(columns)
        if texts:
            texts += self._negative_columns(columns, texts)
        elif self.flags.negative_column and not request.trained_on:
            raise UsageError(f"{columns.file}: --negative_column needs a pair; name its positive by --text_pair_column")
        else:
            texts.append(self._document_column(columns))
        self._scores = self._teacher_scores(columns) if self.is_strict and len(texts) > 1 else None
        if self._scores:
            labels = self._scores.columns
        elif request.label_column:
            labels = [columns.require(request.label_column, "--label_column")]
        else:
            usual = (*_LABELS, *_JUDGEMENTS * self.is_strict)
            may_skip = self.flags.ignore_label and not self.keeps_all
            labels = [x for x in columns.found(usual) if x not in texts][: len(texts) > 1 or bool(may_skip)]
        columns.require_distinct(texts + labels, "--negative_column")
        for name in (name for name in texts[1:] if self.is_strict and holds_ids(columns.values(name))):
            raise UsageError(f"{columns.file}: {name!r} holds ids, not texts; put the texts in, or give a BEIR folder")
        self._is_graded |= any(folded(label) in _GRADES for label in labels)
        self._remember(columns, texts, labels)
        if len(texts) > 1 and _PASSAGES.fullmatch(folded(texts[1])):
            columns.leave_out(["answers"])  # DPR's are spans of its passages
        if texts[:3] == ["query", "pos", "neg"]:
            columns.leave_out(["prompt", "type"])  # FlagEmbedding's are for its language models
        return texts + ["title"] * self._has_title + labels

    def _teacher_scores(self, columns: ColumnReader) -> TeacherScores | None:
        return TeacherScores.find(columns, self._texts)

    def _pair_columns(self, columns: ColumnReader) -> list[str]:
        """Return the anchor's column and the positive's, or none if the file has no pairs."""
        request = self.request
        asked = [columns.require(request.text_column, "--text_column")] if request.text_column else []
        queries = columns.found(_QUERIES)
        if request.text_pair_column:
            positives = [columns.require(request.text_pair_column, "--text_pair_column")]
        elif columns.source.is_positional and not asked and len(columns.names) > 1:
            return positional_texts(columns)[:2]
        else:
            positives = [x for x in columns.found(_POSITIVES) + self._passage_columns(columns, "pos") if x not in asked]
        if positives:
            usual = asked + queries + columns.found([first for first, _ in _PAIRS])
            others = [positives[0], *self._negative_columns(columns, positives[:1])]
            anchor = next((x for x in usual if asked or x not in others), None)
            return [anchor or columns.only_text(others), positives[0]]
        pairs = [columns.found(pair) for pair in _PAIRS]
        pairs += [[query, answer] for query in queries for answer in columns.found(_ANSWERS)]
        pairs += map(columns.found, MORE_PAIRS * self.is_strict)
        return next((pair for pair in pairs if len(pair) == 2 and asked in ([], pair[:1])), [])

    def _passage_columns(self, columns: ColumnReader, role: str) -> list[str]:
        matches = ((name, _PASSAGES.fullmatch(folded(name))) for name in columns.names if self.is_strict)
        return [name for name, match in matches if match and match[1] == role]

    def _negative_columns(self, columns: ColumnReader, taken: Sequence[str]) -> list[str]:
        if not (asked := self.flags.negative_column):
            named = [name for name in columns.names if _NEGATIVE.fullmatch(folded(name))]
            if columns.source.is_positional:
                named = [] if self.request.text_column else positional_texts(columns)
            found = named + self._passage_columns(columns, "neg")
            return [name for name in found if name not in taken and name != self.request.label_column]
        names = [asked] if columns.found([asked]) else [name.strip() for name in asked.split(",")]
        if self.request.trained_on and not columns.found(names):  # validation pairs may have none
            return []
        return [columns.require(name, "--negative_column") for name in names]

    def _document_column(self, columns: ColumnReader) -> str:
        if not columns.source.is_plain_text:
            if self.is_strict and not self.request.text_column and (judged := columns.found(_JUDGEMENTS)):
                raise UsageError(
                    f"{columns.file}: {judged[0]!r} judges pairs, but no pair of columns has usual names; give "
                    "--text_column and --text_pair_column, or --text_column alone for raw text"
                )
            # A passage of BEIR's corpus is its title and its text.
            is_passage = {"_id", "title", "text"} <= set(columns.names) and not self.request.text_column
            self._has_title = self.is_strict and is_passage
            return columns.only_text()
        lines = [text for value in columns.values("text") for text in str(value).split("\n") if text.strip()]
        is_tabular = 10 * sum("\t" in line.strip() for line in lines) > 9 * len(lines)
        if self.is_strict and is_tabular and self.flags.documents == LabelledFlags.documents:
            raise UsageError(
                f"{columns.file} has tabs between the texts of a line; name its columns, as in --columns "
                "anchor,positive, or give --documents line if it is raw text"
            )
        return "text"

    def _items_of_file(self, rows: Iterable[Row]) -> Iterator[Item]:
        items, scores = self._items_of_rows(rows), self._scores
        return scores.merged(items, self.skipped) if scores and scores.shape is Shape.PAIR else items

    def _items_of_rows(self, rows: Iterable[Row]) -> Iterator[Item]:
        count, scores, is_table = len(self._texts), self._scores, not self._columns.source.is_plain_text
        notes: dict[str, Tally] = {}

        def note(what: str, row: Row) -> None:
            notes.setdefault(what, Tally(row.place)).count += 1

        for row in rows:
            cells = () if scores else joined_texts(row.cells[count + self._has_title :])
            labels, first = tuple(self._named(label) or label for label in cells), anchor_of(row)
            others = [passages_of(row, column, self.is_strict) for column in range(1, count)]
            if self.is_skipped(item := Item(row.place, (first,), labels)):
                yield item
            elif not (first.strip() or any(others)):
                if is_table:
                    note("are skipped, being without text", row)
            elif not others:
                title = joined_texts(row.cells[1:2]) * self._has_title
                yield Item(row.place, (" ".join(filter(None, (*title, first))),))
            elif first.strip() and row.originals[1] == [] and _PASSAGES.fullmatch(folded(self._texts[1])):
                note("are skipped, being without a positive", row)  # DPR's files have many
                self.skipped.append(row.place)
            elif not (first.strip() and others[0]):
                empty = self._texts[bool(first.strip())]
                raise UsageError(f"{row.place}: the text in {empty!r} is empty; fill it in, or remove the row")
            elif self.is_strict and "" in labels:
                raise UsageError(f"{row.place}: the pair has no label, as others have; give it one, or remove it")
            else:
                negatives = [text for texts in others[1:] for text in texts]
                if count > 2 and not negatives:
                    note("have no negative, and count as pairs", row)
                if scores:
                    yield from scores.items(row, first, others[0], negatives)
                else:
                    yield from (Item(row.place, (first, positive, *negatives), labels) for positive in others[0])
        for what, tally in notes.items():
            logger.info(f"{tally.count:,} row(s) {what}; the first is {tally.place}")

    def _matches(self, items: list[Item], found: dict[str, Tally]) -> list[Item]:
        """Labelled pairs, as in entailment or similarity data, mostly don't match."""
        # With --ignore_label 1, a user says that 0 marks the matches, as it does in GLUE's RTE.
        if self._is_judged and found and (len(found) > 1 or not self.is_ignored("1")):
            matches, unused = with_judged_negatives(items)
            self.skipped += unused
            return matches
        if len(found) > 1 and (self.is_strict or not self.flags.text_pair_column):
            raise UsageError(
                f"{list(found.values())[1].place}: the pairs have different labels ({listed_columns(sorted(found)[:5])}"
                f"{' and more' * (len(found) > 5)}), yet each would count as a match; skip the others with "
                "--ignore_label A,B, or give --ignore_columns the labels' column if all pairs match"
            )
        return [replace(item, labels=()) if item.labels else item for item in items]
