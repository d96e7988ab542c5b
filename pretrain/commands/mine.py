"""This command gives pairs their hard negatives, for training an embedding model or a reranker."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loguru import logger

from pretrain.commands import Command, parsed, printing_json
from pretrain.config.finetune_flags import LabelledFlags, PromptFlags, section
from pretrain.config.paths import absolute, split_sources
from pretrain.config.spec import at_least, flag, specs_of
from pretrain.data.labelled.beir import JudgedPairs, corpus_file, is_beir
from pretrain.data.labelled.dataset import read_splits
from pretrain.data.labelled.items import Item
from pretrain.data.labelled.pairs import PairReader
from pretrain.data.reading import Source
from pretrain.data.sources import open_corpora
from pretrain.distributed.openmp import yielding_busy_cores
from pretrain.errors import UsageError
from pretrain.inference.bm25 import Bm25Index, is_bm25
from pretrain.inference.io import StreamFlags, checked_output, json_line, replacing_file, require_files

_COLUMNS = section("Pairs", "text_pair_column negative_column label_column ignore_columns ignore_label")


@dataclass(frozen=True)
class MineFlags(PromptFlags, _COLUMNS, StreamFlags):  # type: ignore[misc, valid-type]
    """Mining"""

    corpus: str | None = flag(None, "Passages to search; else a BEIR folder's own, or those of the pairs.")
    negatives: int = flag(5, "How many to find for each pair.", at_least(1, up_to=1000))
    margin: float | None = flag(None, "A negative scores this much below the positive; else 5% of that one's score.")
    teacher: str | None = flag(None, "A reranker whose scores are written too, and to which the margin applies.")


@yielding_busy_cores()
def mine(model: str | os.PathLike[str], **values: Any) -> dict[str, Any]:
    """Write each pair of `dataset` to `output` with its hard negatives. Takes the flags of `pretrain mine --help`.

    Returns the counts of `rows`, of `negatives` and of the `short_rows` that have too few, and the `output`'s path.
    """
    flags, name = parsed(MineFlags, values), os.fspath(model)
    require_files(flags)
    if is_bm25(name) and (flags.query_prompt or flags.document_prompt):
        raise UsageError("BM25 takes no prompts; drop them, or give an embedding model")
    reading = LabelledFlags(**{x: getattr(flags, x) for x in specs_of(LabelledFlags) if hasattr(flags, x)})
    reader = PairReader.for_finetuning(reading)
    sources, corpus = reader.open_splits()[0], _corpus(flags)
    output = checked_output(Path(absolute(str(flags.output))), sources + corpus)

    from pretrain.inference.mining import DenseIndex, Miner, Pool
    from pretrain.inference.reranker import Reranker, stored_reranker

    teacher = stored_reranker(flags.teacher, "--teacher") if flags.teacher else None
    encoder = None if is_bm25(name) else _encoder(name, flags)
    pairs = read_splits(reader).training
    if lone := next((pair for pair in pairs if len(pair.texts) < 2), None):
        raise UsageError(f"{lone.place}: the row has one text; name a pair by --text_column and --text_pair_column")
    pool = Pool(_passages(corpus) if corpus else _own(sources, pairs), pairs)
    if not pool.candidates:
        raise UsageError(f"--corpus {flags.corpus} holds no text; name the passages to search")
    index = DenseIndex(encoder, pool.passages) if encoder else Bm25Index(pool.passages)
    scorer = Reranker(teacher, flags.device, flags.max_seq_length) if teacher else None
    found = short = 0
    with replacing_file(output) as file:
        for row in Miner(pool, index, flags.negatives, flags.margin, scorer).rows(pairs):
            file.write(json_line(row))
            found, short = found + len(row["negatives"]), short + (len(row["negatives"]) < flags.negatives)
    for used in filter(None, (encoder, scorer)):
        used.encoder.warn_of_truncation()
    if short:
        logger.info(f"{short:,} row(s) have fewer negatives, since too few passages score below their positive")
    counts = {"rows": len(pairs), "negatives": found, "short_rows": short, "passages": pool.candidates}
    return counts | {"output": str(output)}


def _encoder(name: str, flags: MineFlags) -> Any:
    from pretrain.inference.sentence_vectors import SentenceEncoder
    from pretrain.model.loading.pretrained import StoredModel
    from pretrain.model.loading.vector_settings import require_bi_encoder, vector_settings

    stored = StoredModel(name, any_kind=True).checked()
    require_bi_encoder(stored, flags.max_seq_length)
    return SentenceEncoder(stored, flags.device, vector_settings(stored, flags.max_seq_length).with_prompts(flags))


def _corpus(flags: MineFlags) -> list[Source]:
    """The flags that name the pairs' columns don't apply to it."""
    if not flags.corpus:
        return []
    names = ",".join(str(corpus_file(name)) if is_beir(name) else name for name in split_sources(flags.corpus))
    reading = {name: getattr(flags, name) for name in ("encoding", "documents", "max_bad_records")}
    return [corpus.train for corpus in open_corpora(LabelledFlags(dataset=names, **reading))]


def _passages(corpus: list[Source]) -> Iterator[Item]:
    """Read the corpus as raw text is read for training, with BEIR's titles. Of pairs, take the passages."""
    for item in PairReader.for_finetuning(LabelledFlags(documents="line")).items(corpus):
        yield from (Item(item.place, (text,)) for text in item.texts[1:] or item.texts)


def _own(sources: list[Source], pairs: list[Item]) -> Iterator[Item]:
    for source in (source for source in sources if isinstance(source, JudgedPairs)):
        yield from (passage for _, passage in source.folder.documents() if any(passage.texts))
    yield from (Item(pair.place, (text,)) for pair in pairs for text in pair.texts[1:])


MINE = Command("Find hard negatives for pairs; MODEL may be bm25.", MineFlags, printing_json(mine), ("MODEL",))
