"""This module opens the sources and the tokenizer that the data flags name."""

import glob
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from loguru import logger

from pretrain import files
from pretrain.config.flags import DEFAULT_DATASET, DEFAULT_DATASET_CONFIG, DataFlags, ReadingFlags
from pretrain.config.paths import cache_folder, split_sources
from pretrain.data import store
from pretrain.data.documents import in_blocks
from pretrain.data.reading import Corpus, ReadOptions, Source, open_corpus, open_validation
from pretrain.data.tokenization import (
    BatchTokenizer,
    extend_tokenizer,
    load_tokenizer,
    tokenizer_fingerprint,
    train_tokenizer,
)
from pretrain.errors import UsageError

_STREAMED_TOKENIZER_DOCUMENTS = 200_000
_COMPARED_DOCUMENTS, _COMPARED_CHARACTERS = 5000, 500_000


def read_options(flags: ReadingFlags) -> ReadOptions:
    columns = tuple(name.strip() for name in flags.columns.split(",")) if flags.columns else ()
    return ReadOptions(
        flags.text_column, flags.encoding, flags.documents, flags.max_bad_records, columns, flags.reader_version
    )


def _names_and_configs(flags: ReadingFlags) -> list[tuple[str, str | None]]:
    names = split_sources(flags.dataset)
    configs = [config.strip() for config in (flags.dataset_config or "").split(",")]
    if len(configs) not in (1, len(names)):
        raise UsageError(
            f"--dataset_config names {len(configs)} configurations for {len(names)} source(s); give one for all, "
            "or one for each, left empty where a source has none"
        )
    pairs = zip(names, configs * len(names), strict=False)
    return [(name, config or _default_config(name)) for name, config in pairs]


def _default_config(name: str) -> str | None:
    return DEFAULT_DATASET_CONFIG if name.endswith(DEFAULT_DATASET) else None


def open_corpora(flags: ReadingFlags, streaming: bool = False) -> list[Corpus]:
    corpora = [open_corpus(*pair, read_options(flags), streaming=streaming) for pair in _names_and_configs(flags)]
    if not (names := getattr(flags, "validation_dataset", None)) or flags.reader_version == 1:
        return corpora
    # Validation files may lie in the folder that is trained on.
    held = [Path(path).resolve() for name in split_sources(names) for path in [name, *glob.glob(name, recursive=True)]]
    return [replace(corpus, train=corpus.train.without(set(held))) for corpus in corpora]


def open_for_evaluation(flags: ReadingFlags) -> list[Source]:
    return [open_validation(*pair, read_options(flags), flag="--dataset") for pair in _names_and_configs(flags)]


def open_validation_sources(names: str, flags: ReadingFlags, streaming: bool = False) -> list[Source]:
    configs = dict(_names_and_configs(flags))
    return [
        open_validation(name, configs.get(name, _default_config(name)), read_options(flags), streaming=streaming)
        for name in split_sources(names)
    ]


def tokenizer_for(flags: DataFlags, corpora: list[Corpus]) -> Any:
    if kind := flags.new_tokenizer:
        return _learnt(flags, corpora, lambda x: train_tokenizer(x, kind, flags.vocab_size), kind, flags.vocab_size)
    return with_added_tokens(load_tokenizer(flags.tokenizer or str(DataFlags.tokenizer)), flags, corpora)


def with_added_tokens(tokenizer: Any, flags: DataFlags, corpora: list[Corpus]) -> Any:
    """Apply --add_tokens, if it is given."""
    if not (count := flags.add_tokens):
        return tokenizer
    key = (tokenizer_fingerprint(tokenizer), type(tokenizer).__name__, count, "characters first")
    return _learnt(flags, corpora, lambda texts: extend_tokenizer(tokenizer, texts, count), *key)


def _learnt(flags: DataFlags, corpora: list[Corpus], learn: Callable[[Iterable[str]], Any], *key: Any) -> Any:
    """A new tokenizer is kept in the cache, so that all ranks, `prepare` and later runs get the very same one."""
    cache, sources = cache_folder(flags.cache_dir), [corpus.train for corpus in corpora]

    def build(folder: Path) -> dict[str, Any]:
        most = _STREAMED_TOKENIZER_DOCUMENTS if flags.streaming else None
        learn(chain.from_iterable(islice(source.documents(), most) for source in sources)).save_pretrained(folder)
        return {}

    contents = [source.quick_fingerprint() if flags.streaming else source.fingerprint(cache) for source in sources]
    contents += [source.content_id for source in sources if source.content_id]
    folder = cache / "tokenizers" / files.digest(contents, *key)
    store.cached(folder, "training the tokenizer", build, [source.name for source in sources])
    return load_tokenizer(str(folder))


def log_length_change(old: Any, new: Any, corpora: list[Corpus]) -> None:
    """Say how much shorter the corpus is under the new tokenizer, judging by the head of each source."""
    heads = (in_blocks(corpus.train.documents(), _COMPARED_DOCUMENTS, _COMPARED_CHARACTERS) for corpus in corpora)
    texts = [text for head in heads for text in next(head)]
    before, after = (len(BatchTokenizer(tokenizer)(texts).ids) for tokenizer in (old, new))
    logger.info(
        f"The new vocabulary makes the corpus {abs(after - before) / max(1, before):.1%} "
        f"{'longer' if after > before else 'shorter'}: {after:,} tokens in place of {before:,} in its first "
        f"{len(texts):,} documents"
    )
