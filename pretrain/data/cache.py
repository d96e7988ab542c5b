"""The token cache holds each source tokenised once, in memory-mapped files."""

from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from loguru import logger

from pretrain import files
from pretrain.data import store
from pretrain.data.documents import Documents, in_blocks, token_type, tokenise, utf8_bytes
from pretrain.data.reading import ReadReport, Source
from pretrain.data.tokenization import BatchTokenizer, Vocabulary, tokenizer_fingerprint
from pretrain.data.workers.flags import WorkerFlags
from pretrain.data.workers.tokenising import tokenised_by_workers
from pretrain.errors import UsageError
from pretrain.terminal import ProgressBar

_LAYOUT_VERSION = 1
_BLOCK_TEXTS, _BLOCK_CHARACTERS = 20_000, 2_000_000
_PERCENTILES = (5, 25, 50, 75, 95, 99, 100)


@dataclass(frozen=True)
class CachedSource:
    name: str
    key: str
    documents: Documents
    summary: dict[str, Any]


def tokenised(
    source: Source, tokenizer: Any, word_starts: bool, cache: Path, workers: WorkerFlags | None = None
) -> CachedSource:
    vocabulary = Vocabulary.of(tokenizer)
    key = files.digest(_LAYOUT_VERSION, source.fingerprint(cache), tokenizer_fingerprint(tokenizer), word_starts)
    folder = cache / "tokens" / key
    is_new = False

    def build(draft: Path) -> dict[str, Any]:
        nonlocal is_new
        is_new = True
        if workers:
            parts = folder.with_name(files.digest(key, "pieces"))
            with tokenised_by_workers(source, tokenizer, word_starts, parts, workers) as (blocks, report):
                return _build(draft, source, blocks, report, vocabulary, word_starts)
        report = ReadReport()
        blocks = _tokenised_blocks(source.documents(report), BatchTokenizer(tokenizer, word_starts), vocabulary)
        return _build(draft, source, blocks, report, vocabulary, word_starts)

    summary = store.cached(folder, f"tokenising {source.name}", build, [source.name])
    if not is_new:
        skipped = f", less {summary['bad_records']} broken record(s)" if summary["bad_records"] else ""
        logger.info(f"Using the cached tokens of {source.name}{skipped}")
    documents = Documents(
        store.mapped(folder / "tokens.bin", token_type(vocabulary)),
        store.mapped(folder / "offsets.bin", "<i8"),
        store.mapped(folder / "hashes.bin", "<u8"),
        store.mapped(folder / "word_starts.bin", "?") if word_starts else None,
    )
    return CachedSource(source.name, key, documents, summary)


def _build(
    folder: Path,
    source: Source,
    blocks: Iterator[tuple[Documents, int]],
    report: ReadReport,
    vocabulary: Vocabulary,
    words: bool,
) -> dict[str, Any]:
    lengths: Counter[int] = Counter()
    identity = xxhash.xxh3_128()
    written = unknown = text_bytes = 0
    with ExitStack() as stack:
        names = ["tokens", "offsets", "hashes"] + ["word_starts"] * words
        outputs = {name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in names}
        progress = stack.enter_context(ProgressBar(f"Tokenising {source.name}", source.size, in_bytes=True))
        outputs["offsets"].write(np.zeros(1, "<i8").tobytes())
        for block, block_bytes in blocks:
            outputs["tokens"].write(block.tokens.tobytes())
            outputs["offsets"].write((block.offsets[1:] + written).tobytes())
            outputs["hashes"].write(block.hashes.tobytes())
            if block.word_starts is not None:
                outputs["word_starts"].write(block.word_starts.tobytes())
            identity.update(block.tokens.tobytes())
            lengths.update((np.diff(block.offsets) - 1).tolist())
            unknown += count_unknown(block, vocabulary)
            written += len(block.tokens)
            text_bytes += block_bytes
            progress.show(report.bytes_read)
    if not written:
        raise UsageError(f"The tokenizer keeps nothing of the text in {source.name}; check the data and --tokenizer")
    documents = lengths.total()
    if documents < report.documents:
        logger.warning(f"The tokenizer keeps nothing of {report.documents - documents} document(s) in {source.name}")
    return {
        "identity": identity.hexdigest(),
        "documents": documents,
        "text_tokens": written - documents,
        "unknown_tokens": unknown,
        "text_bytes": text_bytes,
        "blank_documents": report.blank + report.documents - documents,
        "bad_records": len(report.bad_records),
        "lengths": sorted(lengths.items()),
    }


def _tokenised_blocks(
    texts: Iterator[str], tokenizer: BatchTokenizer, vocabulary: Vocabulary
) -> Iterator[tuple[Documents, int]]:
    """Tokenise two blocks at once, so that the tokenizer's threads have work while Python reads and writes."""

    def work(block: list[str]) -> tuple[Documents, int]:
        return tokenise(block, tokenizer, vocabulary), utf8_bytes(block)

    pending: deque[Future[tuple[Documents, int]]] = deque()
    with ThreadPoolExecutor(2) as pool:
        for block in in_blocks(texts, _BLOCK_TEXTS, _BLOCK_CHARACTERS):
            pending.append(pool.submit(work, block))
            if len(pending) > 2:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def count_unknown(documents: Documents, vocabulary: Vocabulary) -> int:
    if vocabulary.unknown_id is None:
        return 0
    is_unknown = documents.tokens == vocabulary.unknown_id
    is_unknown[documents.offsets[1:] - 1] = False  # the separator may have the same id, as in GPT-2
    return int(np.count_nonzero(is_unknown))


def length_percentiles(sources: list[CachedSource]) -> dict[str, int]:
    """Return percentiles of the documents' lengths, in tokens."""
    lengths, counts = np.array(sorted(pair for x in sources for pair in map(tuple, x.summary["lengths"]))).T
    cumulative = np.cumsum(counts) * 100
    return {f"p{p}": int(lengths[np.searchsorted(cumulative, p * counts.sum())]) for p in _PERCENTILES}
