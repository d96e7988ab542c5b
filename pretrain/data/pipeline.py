"""This module builds a pretraining run's training and validation data from its opened sources."""

from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from pretrain import files
from pretrain.config.batch import BatchPlan
from pretrain.config.checks import source_weights
from pretrain.config.flags import DataFlags
from pretrain.config.paths import cache_folder
from pretrain.data import store
from pretrain.data.cache import CachedSource, count_unknown, tokenised
from pretrain.data.diagnostics import warn_of_bad_fit, warn_of_no_hold_out
from pretrain.data.documents import Documents, in_blocks, join, text_hash, tokenise, utf8_bytes
from pretrain.data.masking import Objective
from pretrain.data.reading import Corpus, Source
from pretrain.data.sampler import DataLoader, GlobalLoader, GlobalSampler
from pretrain.data.sequences import (
    NO_DOCUMENTS,
    ChunkedSequences,
    ConcatenatedSequences,
    SequenceDataset,
    SequenceTemplate,
    find_spans,
)
from pretrain.data.sources import open_validation_sources
from pretrain.data.streaming import BUFFER_CHARACTERS, Stream, StreamingLoader
from pretrain.data.tokenization import BatchTokenizer, Vocabulary
from pretrain.data.validation import ValidationSet, at_most, held_out_hashes, indices_of
from pretrain.data.workers.flags import WorkerFlags
from pretrain.errors import UsageError

_FIT_SAMPLE_DOCUMENTS = 1000
_MOST_STREAMED_CANDIDATES = 1_000_000


@dataclass(frozen=True)
class TrainingData:
    sampler: GlobalSampler | Stream
    sources: list[CachedSource]  # none when streaming
    objective: Objective
    validation: ValidationSet | None
    identity: str  # of the content, wherever it lies
    longest: int

    def loader(self, plan: BatchPlan, rank: int) -> DataLoader:
        if isinstance(self.sampler, GlobalSampler):
            return GlobalLoader(self.sampler, plan, rank)
        return StreamingLoader(self.sampler, plan, rank)


def load_data(
    flags: DataFlags,
    seed: int,
    corpora: list[Corpus],
    tokenizer: Any,
    kind: type[Objective],
    workers: WorkerFlags | None = None,
) -> TrainingData:
    vocabulary, cache = Vocabulary.of(tokenizer), cache_folder(flags.cache_dir)
    objective = kind.for_training(vocabulary, flags)
    if flags.concatenate and vocabulary.separator_id is None:
        raise UsageError("--concatenate needs a separator or end token, and the tokenizer has none; drop the flag")
    template = objective.template(flags.max_seq_length)

    if flags.validation_dataset:
        given = open_validation_sources(flags.validation_dataset, flags, flags.streaming)
        holds_out = [False] * len(corpora)
    else:
        given = [corpus.validation for corpus in corpora if corpus.validation]
        holds_out = [corpus.validation is None and flags.validation_fraction > 0 for corpus in corpora]
    trains = [corpus.train for corpus in corpora]

    sampler: GlobalSampler | Stream
    if flags.streaming:
        sampler, held = _streamed(flags, seed, trains, holds_out, tokenizer, template)
        sources, longest = [], flags.max_seq_length
        identity = files.digest([source.quick_fingerprint() for source in trains])
        parts = [_head(source, tokenizer, flags.max_validation_documents)[0] for source in given]
    else:
        sources = [tokenised(source, tokenizer, flags.whole_word_masking, cache, workers) for source in trains]
        for source in sources:
            counts = (source.summary[name] for name in ("text_tokens", "unknown_tokens", "text_bytes"))
            warn_of_bad_fit(source.name, *counts)
        datasets, held = _datasets(flags, sources, holds_out, template, cache)
        sampler, longest = (
            GlobalSampler(datasets, source_weights(flags), seed),
            max(dataset.longest for dataset in datasets),
        )
        identity = files.digest([source.summary["identity"] for source in sources])
        parts = [tokenised(source, tokenizer, False, cache).documents for source in given]

    if any(holds_out) and not sum(map(len, held)):
        sizes = [source.summary["text_bytes"] for source in sources] or [source.size for source in trains]
        warn_of_no_hold_out(None if None in sizes else sum(sizes), flags.validation_fraction)
    validation = validation_set([*parts, *held], kind(vocabulary), flags.max_seq_length, flags.max_validation_documents)
    return TrainingData(sampler, sources, objective, validation, identity, longest)


def validation_set(parts: list[Documents], objective: Objective, max_length: int, most: int) -> ValidationSet | None:
    if not sum(map(len, parts)):
        return None
    documents = at_most(join([at_most(part, most) for part in parts]), most)
    return ValidationSet(documents, objective.template(max_length), objective)


def _datasets(
    flags: DataFlags, sources: list[CachedSource], holds_out: list[bool], template: SequenceTemplate, cache: Path
) -> tuple[list[SequenceDataset], list[Documents]]:
    """Index each source's sequences and hold out its documents. The index is cached, so a start scans nothing."""

    def build(folder: Path) -> dict[str, Any]:
        candidates = [source.documents.hashes for source, holds in zip(sources, holds_out, strict=True) if holds]
        wanted = held_out_hashes(candidates, flags.validation_fraction, flags.max_validation_documents)
        held = [indices_of(source.documents.hashes, wanted) for source in sources]
        if any(len(indices) == len(source.documents) for indices, source in zip(held, sources, strict=True)):
            held = [NO_DOCUMENTS] * len(sources)
        records = []
        for number, (source, indices) in enumerate(zip(sources, held, strict=True)):
            text_tokens = widest = 0
            with (folder / f"spans{number}.bin").open("wb") as file:
                for spans in () if flags.concatenate else find_spans(source.documents, template, indices):
                    file.write(spans.tobytes())
                    text_tokens += int(spans[:, 1].sum())
                    widest = max(widest, int(spans[:, 1].max(initial=0)))
            records.append({"held_out": indices.tolist(), "text_tokens": text_tokens, "widest": widest})
        return {"sources": records}

    cutting = (template.room, template.keeps_separator, flags.concatenate)
    holding_out = (holds_out, flags.validation_fraction, flags.max_validation_documents)
    folder = cache / "sequences" / files.digest([source.key for source in sources], cutting, holding_out)
    datasets: list[SequenceDataset] = []
    held = []
    summary = store.cached(folder, "cutting the sequences", build, [source.name for source in sources])
    for number, record in enumerate(summary["sources"]):
        documents, indices = sources[number].documents, np.array(record["held_out"], np.int64)
        held.append(documents.select(indices))
        if flags.concatenate:
            datasets.append(ConcatenatedSequences(documents, template, indices))
        else:
            spans = store.mapped(folder / f"spans{number}.bin", "<i8").reshape(-1, 2)
            datasets.append(ChunkedSequences(documents, template, spans, record["text_tokens"], record["widest"]))
    return datasets, held


def _streamed(
    flags: DataFlags,
    seed: int,
    sources: list[Source],
    holds_out: list[bool],
    tokenizer: Any,
    template: SequenceTemplate,
) -> tuple[Stream, list[Documents]]:
    """Validation documents come from the head of each source; their copies further on are skipped too."""
    vocabulary, encoder = Vocabulary.of(tokenizer), BatchTokenizer(tokenizer, flags.whole_word_masking)
    fraction, most = flags.validation_fraction, flags.max_validation_documents
    hashes, low_texts = [], {}
    for source, holds in zip(sources, holds_out, strict=True):
        sample, text_bytes = _head(source, tokenizer, _FIT_SAMPLE_DOCUMENTS)
        warn_of_bad_fit(source.name, len(sample.tokens) - len(sample), count_unknown(sample, vocabulary), text_bytes)
        if holds:
            seen = []
            for text in islice(source.documents(), min(int(most / fraction), _MOST_STREAMED_CANDIDATES)):
                seen.append(text_hash(text))
                if seen[-1] < fraction * 2**64:
                    low_texts[seen[-1]] = text
            hashes.append(np.array(seen, np.uint64))
    wanted = held_out_hashes(hashes, fraction, most)
    held_out = [] if any(np.isin(seen, wanted).all() for seen in hashes) else wanted.tolist()
    held = [tokenise([low_texts[value] for value in held_out], encoder, vocabulary)] if held_out else []

    sizes = [float(source.size or 0) for source in sources]
    shares = source_weights(flags) or (sizes if all(sizes) else [1.0] * len(sources))
    stream = Stream(sources, shares, encoder, vocabulary, template, flags.concatenate, frozenset(held_out), seed)
    return replace(stream, accept_changed_data=flags.accept_changed_data), held


def _head(source: Source, tokenizer: Any, most: int) -> tuple[Documents, int]:
    """Return a source's first documents, and the bytes of their text."""
    texts = next(in_blocks(source.documents(), most, BUFFER_CHARACTERS))
    documents = tokenise(texts, BatchTokenizer(tokenizer), Vocabulary.of(tokenizer))
    return documents, utf8_bytes(texts)
