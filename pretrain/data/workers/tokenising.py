"""Workers tokenise a source piece by piece, into the same blocks that one process would append to the cache."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from pretrain import files
from pretrain.data.documents import Documents, in_blocks, tokenise, utf8_bytes
from pretrain.data.reading import ReadReport, Source
from pretrain.data.tokenization import BatchTokenizer, Vocabulary, load_tokenizer, save_tokenizer
from pretrain.data.workers.flags import WorkerFlags
from pretrain.data.workers.pieces import Cutting, pieces_in, texts_of
from pretrain.data.workers.stages import Stage, run_stages
from pretrain.errors import UsageError
from pretrain.storage import cache_entries

_BLOCK_TEXTS, _BLOCK_CHARACTERS = 20_000, 2_000_000


@contextmanager
def tokenised_by_workers(
    source: Source, tokenizer: Any, word_starts: bool, folder: Path, flags: WorkerFlags
) -> Iterator[tuple[Iterator[tuple[Documents, int]], ReadReport]]:
    """Yield the blocks, each with its text's bytes. `folder` is an entry of the cache, which a killed job leaves."""
    with cache_entries.held(folder, f"{source.name} (being tokenised)"):
        with files.replacing_folder(folder / "tokenizer") as draft:
            save_tokenizer(tokenizer, draft)
        cutting = Cutting({"train": [source]}, folder)
        stage = Stage("Tokenising", folder / "tokenising", partial(_tokenise, folder, word_starts), cutting.count)
        try:
            run_stages([cutting.stage, stage], flags)
        except UsageError:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        blocks = (block for result in stage.results() for block in result)
        yield ((_stored_block(folder / "blocks" / name), size) for name, size in blocks), cutting.report(source)
        shutil.rmtree(folder, ignore_errors=True)


def _tokenise(folder: Path, word_starts: bool, number: int) -> list[tuple[str, int]]:
    tokenizer, vocabulary = _tokenizer(folder, word_starts)
    (folder / "blocks").mkdir(exist_ok=True)
    blocks: list[tuple[str, int]] = []
    for texts in in_blocks(texts_of(pieces_in(folder)[number].path), _BLOCK_TEXTS, _BLOCK_CHARACTERS):
        path, arrays = folder / "blocks" / f"{number}.{len(blocks)}.npz", vars(tokenise(texts, tokenizer, vocabulary))
        np.savez(path, **{name: array for name, array in arrays.items() if array is not None})
        files.sync(path)
        blocks.append((path.name, utf8_bytes(texts)))
    return blocks


@cache
def _tokenizer(folder: Path, word_starts: bool) -> tuple[BatchTokenizer, Vocabulary]:
    tokenizer = load_tokenizer(str(folder / "tokenizer"))
    return BatchTokenizer(tokenizer, word_starts), Vocabulary.of(tokenizer)


def _stored_block(path: Path) -> Documents:
    with np.load(path) as arrays:
        return Documents(arrays["tokens"], arrays["offsets"], arrays["hashes"], arrays.get("word_starts"))
