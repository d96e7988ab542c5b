"""A retrieval data set is read and checked in the folder layout of BEIR (Thakur et al., 2021)."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from loguru import logger

from pretrain import files
from pretrain.config.finetune_flags import LabelledFlags
from pretrain.config.paths import split_sources
from pretrain.data.labelled.items import Item
from pretrain.data.reading import Columns, ReadOptions, Row
from pretrain.data.reading.data_file import FORMATS, stem_and_suffix
from pretrain.data.reading.formats.table import Table, table_of
from pretrain.data.reading.source import FileSource, Shard, Source
from pretrain.data.reading.text_column import listed_columns
from pretrain.data.sources import open_corpora, open_validation_sources, read_options
from pretrain.errors import UsageError

_PAIR_COLUMNS = ("anchor", "positive", "relevance")
_LAYOUT = "a folder with corpus.jsonl, queries.jsonl and qrels/test.tsv"


class BeirFolder:
    """The judged queries are held in memory. The corpus is streamed, and checking it takes 8 bytes a document."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        """`path` is the folder, or the file in its qrels/ that is to be used."""
        is_qrels, options = _is_qrels(path), replace(options, columns=())
        folder = path.parents[1] if is_qrels else path
        if not folder.is_dir():
            raise UsageError(f"--dataset {path} is not a folder; give {_LAYOUT}, or one of the files in its qrels/")
        self._corpus, queries = (_source(_file_named(folder, name), options) for name in ("corpus", "queries"))
        qrels = path if is_qrels else _chosen_qrels(folder / "qrels")
        logger.info(f"Reading the judgements of {qrels}")
        self.judgements, query_places, document_places = _read_qrels(_source(qrels, options))
        self.queries: dict[str, Item] = {}
        for id_, query in _texts(queries):
            if id_ in self.queries:
                raise _repeated(id_, query)
            if id_ in self.judgements:
                if not any(query.texts):
                    raise UsageError(f"{query.place}: the query {id_!r} has no text; mend the row")
                self.queries[id_] = query
        _require_none({id_: x for id_, x in query_places.items() if id_ not in self.queries}, "query", queries.name)
        self.missing_documents = document_places  # by id, where each is first judged
        self.size, corpus_hash = self._check_corpus()
        self.identity = files.digest(corpus_hash, self.judgements, {id_: x.texts for id_, x in self.queries.items()})

    def documents(self) -> Iterator[tuple[str, Item]]:
        return _texts(self._corpus)

    def pairs(self) -> Iterator[dict[str, Any]]:
        """Yield each judgement with the texts of its query and its document, if the corpus has that."""
        judged = {id_ for own in self.judgements.values() for id_ in own}
        texts = {id_: document.texts[0] for id_, document in self.documents() if id_ in judged}
        if lacking := sum(not texts.get(id_) for own in self.judgements.values() for id_ in own):
            logger.info(f"Skipped {lacking:,} judgement(s) of documents that {self._corpus.name} has no text for")
        for query, own in self.judgements.items():
            rows = ((self.queries[query].texts[0], texts[id_], grade) for id_, grade in own.items() if texts.get(id_))
            yield from (dict(zip(_PAIR_COLUMNS, row, strict=True)) for row in rows)

    def _check_corpus(self) -> tuple[int, str]:
        """Refuse repeated ids, and a corpus without most relevant documents. Returns its size and its hash."""
        unseen, id_hashes, content = self.missing_documents, array("Q"), xxhash.xxh3_128()
        for id_, document in self.documents():
            unseen.pop(id_, None)
            id_hashes.append(xxhash.xxh3_64_intdigest(id_.encode()))
            content.update(f"{id_}\0{document.texts[0]}\0".encode())
        relevant = {id_ for judged in self.judgements.values() for id_, relevance in judged.items() if relevance > 0}
        if 2 * len(relevant & unseen.keys()) > len(relevant):  # another corpus, or ids that are written another way
            _require_none(unseen, "document", self._corpus.name)
        ordered = np.sort(id_hashes)
        suspects, seen = set(ordered[1:][ordered[1:] == ordered[:-1]].tolist()), set()
        for id_, document in self.documents() if suspects else ():
            if id_ in seen:
                raise _repeated(id_, document)
            if xxhash.xxh3_64_intdigest(id_.encode()) in suspects:
                seen.add(id_)
        return len(id_hashes), content.hexdigest()


def beir_pairs(flags: LabelledFlags) -> tuple[list[Source], list[Source]] | None:
    """If the flags name a BEIR folder, open the sources to train and to validate on. Test queries stay unseen."""
    names, held_names = (split_sources(x) if x else [] for x in (flags.dataset, flags.validation_dataset))
    if not any(map(is_beir, names + held_names)):
        return None
    options, training, held = read_options(flags), list[Source](), list[Source]()
    for name in filter(is_beir, names):
        by_split = {"train": Path(name)} if _is_qrels(Path(name)) else _qrels_by_split(Path(name, "qrels"))
        if "train" not in by_split:
            raise UsageError(
                f"{name} has no qrels/train.tsv, and other judgements are for scoring; to learn from crops of its "
                f"documents, give --dataset {_file_named(Path(name), 'corpus')}"
            )
        training.append(JudgedPairs(by_split["train"], options))
        held += [JudgedPairs(by_split["dev"], options)] if "dev" in by_split and not held_names else []
    if others := [name for name in names if not is_beir(name)]:
        corpora = open_corpora(replace(flags, dataset=",".join(others)))
        training += [corpus.train for corpus in corpora]
        held += [corpus.validation for corpus in corpora if corpus.validation and not held_names]
    for name in held_names:
        if not is_beir(name):
            held += open_validation_sources(name, flags)
        else:
            held.append(JudgedPairs(_qrels_by_split(Path(name, "qrels")).get("dev", Path(name)), options))
    return training, held


def refuse_loose_beir_files(sources: Iterable[Source]) -> None:
    """Through a glob or a URL, BEIR's queries would be read as more documents."""
    for source in (source for source in sources if isinstance(source, FileSource)):
        if {"corpus", "queries"} <= {stem_and_suffix(path.name)[0] for path in source.paths}:
            raise UsageError(
                f"{source.name} has BEIR's corpus and queries; give the local folder that holds them and qrels/, or "
                "the corpus alone"
            )


def corpus_file(name: str) -> Path:
    """Find the corpus of a BEIR folder, which may be named by one of its qrels."""
    return _file_named(Path(name).parents[1] if _is_qrels(Path(name)) else Path(name), "corpus")


def _is_qrels(path: Path) -> bool:
    return path.is_file() and path.parent.name == "qrels"


def is_beir(name: str) -> bool:
    return _is_qrels(Path(name)) or (Path(name, "qrels").is_dir() and any(Path(name).glob("corpus.*")))


class JudgedPairs(Source):
    """Its rows are the judgements of a BEIR folder, with their texts."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._path = path
        super().__init__(str(path), options, [Shard(str(path), self._open)], None, None)

    @cached_property
    def folder(self) -> BeirFolder:
        return BeirFolder(self._path, self._options)

    def _open(self, _: object) -> nullcontext[Table]:
        return nullcontext(table_of(enumerate(self.folder.pairs(), 1), _PAIR_COLUMNS, unit="pair"))

    def _identify(self, cache_dir: Path | None) -> Any:
        return self.folder.identity


def _source(path: Path, options: ReadOptions) -> FileSource:
    return FileSource(str(path), options, [path])


def _data_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if stem_and_suffix(path.name)[1] in FORMATS)


def _file_named(folder: Path, stem: str) -> Path:
    found = [path for path in _data_files(folder) if stem_and_suffix(path.name)[0] == stem]
    if not found:
        raise UsageError(f"{folder} has no {stem}.jsonl; give {_LAYOUT}")
    return next((path for path in found if path.name == f"{stem}.jsonl"), found[0])


def _qrels_by_split(folder: Path) -> dict[str, Path]:
    return {stem_and_suffix(path.name)[0]: path for path in _data_files(folder)}


def _chosen_qrels(folder: Path) -> Path:
    if not (by_split := _qrels_by_split(folder)):
        raise UsageError(f"{folder.parent} has no qrels/test.tsv; give {_LAYOUT}")
    splits: list[str] = [split for split in ("test", "dev") if split in by_split] or list(by_split)
    if len(splits) > 1 and splits[0] != "test":
        raise UsageError(f"{folder} has no test.tsv or dev.tsv; choose a file, as in --dataset {by_split[splits[0]]}")
    return by_split[splits[0]]


def _column(columns: Columns, *names: str) -> str:
    if column := next(filter(None, map(columns.find, names)), None):
        return column
    raise UsageError(
        f"{columns.file} has no column {names[0]!r}, only {listed_columns(columns.names)}; name the columns as BEIR "
        "does: _id, title and text for texts, and query-id, corpus-id and score for qrels"
    )


def _cells(row: Row) -> list[str]:
    return [cell if isinstance(cell, str) else " ".join(cell) for cell in row.cells]


def _texts(source: FileSource) -> Iterator[tuple[str, Item]]:
    """Yield each id with its text, which follows its title if it has one."""

    def choose(columns: Columns) -> list[str]:
        title = columns.find("title")
        return [_column(columns, "_id", "id"), *([title] if title else []), _column(columns, "text")]

    for row in source.rows(choose):
        id_, *parts = _cells(row)
        if id_:
            yield id_, Item(row.place, (" ".join(filter(None, parts)),))
        elif any(parts):
            raise UsageError(f"{row.place}: the row has no _id; give it one")


def _read_qrels(source: FileSource) -> tuple[dict[str, dict[str, int]], dict[str, str], dict[str, str]]:
    """Return the relevance by query and document, and where each query and each document is first named."""
    judgements: dict[str, dict[str, int]] = defaultdict(dict)
    query_places: dict[str, str] = {}
    document_places: dict[str, str] = {}
    for row in source.rows(lambda columns: [_column(columns, name) for name in ("query-id", "corpus-id", "score")]):
        if not any(row.cells):
            continue
        query, document, score = _cells(row)
        relevance = _relevance(score, row.place)
        if judgements[query].setdefault(document, relevance) != relevance:
            raise UsageError(f"{row.place}: an earlier row gives this pair another score; remove one of the two")
        query_places.setdefault(query, row.place)
        document_places.setdefault(document, row.place)
    if not any(relevance > 0 for judged in judgements.values() for relevance in judged.values()):
        raise UsageError(f"{source.name} marks no document as relevant; give qrels with a score of 1 or more")
    return dict(judgements), query_places, document_places


def _relevance(score: str, place: str) -> int:
    try:
        if Decimal(score) % 1 == 0:
            return int(Decimal(score))
    except ArithmeticError:
        pass
    raise UsageError(f"{place}: the score {score!r} is not a whole number; give 0 for irrelevant, and 1 or more else")


def _require_none(unknown: dict[str, str], noun: str, file: str) -> None:
    for id_, place in unknown.items():
        others = f", nor are {len(unknown) - 1:,} more" if len(unknown) > 1 else ""
        raise UsageError(f"{place}: the {noun} {id_!r} is not in {file}{others}; add it there, or remove the row")


def _repeated(id_: str, item: Item) -> UsageError:
    return UsageError(f"{item.place}: an earlier row has the _id {id_!r} too; give each row its own")
