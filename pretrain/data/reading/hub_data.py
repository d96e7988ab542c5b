"""Data sets on the Hugging Face hub are read through `datasets`, which runs no code from a repository."""

import importlib.util
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from posixpath import dirname
from typing import Any

import datasets
from huggingface_hub import list_repo_tree
from loguru import logger

from pretrain import hub
from pretrain.data.reading.fingerprints import digest_of
from pretrain.data.reading.formats.table import Table, table_of
from pretrain.data.reading.options import ReadContext, ReadOptions
from pretrain.data.reading.saved_layouts import standard_splits
from pretrain.data.reading.source import FileSource, Shard, Source
from pretrain.errors import PretrainError, RunFailed, UsageError

_REPOSITORY_PREFIX = re.compile(r"^hf://datasets/([^@]+)@([^/]+)/")


def hub_sources(
    name: str, config: str | None, options: ReadOptions, streaming: bool, flag: str, hint: str
) -> dict[str, Source]:
    """Return the splits of a hub data set. `hint` is added to a refusal."""
    remedy = f"{hint} {flag} PATH reads local files, and {flag} sample needs no network".lstrip()
    answer = hub.probe(f"datasets/{name}/resolve/main/README.md")
    problem = None if isinstance(answer, int) else answer
    # `datasets` takes names like "text" and "json" for its own loaders, and would read the working directory.
    if name.isidentifier() and importlib.util.find_spec(f"datasets.packaged_modules.{name}"):
        raise UsageError(f"{flag} {name} is neither a local path nor a hub data set; {remedy}")
    if options.encoding or options.documents not in ("auto", "line"):
        logger.warning("--encoding and --documents apply to local files, not to {}", name)
    # `datasets` looks in its cache only after the hub fails, which can take for ever, and has no argument for it.
    was_offline = datasets.config.HF_HUB_OFFLINE
    datasets.config.HF_HUB_OFFLINE = was_offline or bool(problem)
    try:
        sources = (_stream if streaming and not problem else _download)(name, config, options)
    except UsageError:
        raise
    except Exception as error:  # the hub's client, the file system and each format's loader raise their own kinds
        problem = problem or hub.busy_error(error)
        kind = type(problem) if problem else UsageError
        raise kind(f"{flag} {name} {_why_not_loaded(error, config, problem)}; {remedy}") from None
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline
    if problem:
        logger.warning("Using the cached copy of {}: {}", name, problem)
    return sources


def _why_not_loaded(error: Exception, config: str | None, problem: PretrainError | None) -> str:
    if problem:
        return f"is neither a local path nor in the cache{f' with config {config}' if config else ''}, and {problem}"
    detail = hub.summary(error, 600)
    if "Config name is missing" in detail or "BuilderConfig" in detail:
        return f"needs one of its configs as --dataset_config: {detail.partition(' Example of usage')[0]}"
    if "scripts are no longer supported" in detail:
        return "is a loading script, and code from the hub is never run"
    return f"is not a local path, and the hub didn't give it ({detail}). If it is private or gated, run `hf auth login`"


def _download(name: str, config: str | None, options: ReadOptions) -> dict[str, Source]:
    sources: dict[str, Source] = {}
    for split, dataset in standard_splits(datasets.load_dataset(name, config), name).items():
        label, paths = f"{name} ({split or 'all'})", [Path(entry["filename"]) for entry in dataset.cache_files]
        names = [label if len(paths) == 1 else f"{label}, shard {index}" for index in range(len(paths))]
        sources[split] = FileSource(label, options, paths, names)
    return sources


def _stream(name: str, config: str | None, options: ReadOptions) -> dict[str, Source]:
    # This is load_dataset(streaming=True) in its two steps, as only the builder knows the names of the files.
    builder = datasets.load_dataset_builder(name, config)
    urls = builder.config.data_files or {}
    named = {split: (dataset, urls.get(split, [])) for split, dataset in builder.as_streaming_dataset().items()}
    sources = {}
    for split, (dataset, files) in standard_splits(named, name).items():
        label, count = f"{name} ({split or 'all'})", dataset.num_shards
        dataset = dataset.decode(False) if dataset.features else dataset
        entries = _repository_entries(files)
        sizes = [entry.size for entry in entries] if len(entries) == count else [0] * count
        shards = [Shard(f"{label}, shard {i}", partial(_open_shard, dataset, i), size) for i, size in enumerate(sizes)]
        # Without the revision: an edit of the dataset card is not a change of the data.
        identity = [name, config, [_REPOSITORY_PREFIX.sub("", url) for url in files]]
        sources[split] = Source(label, options, shards, None, identity)
        sources[split].content_id = digest_of([entry.blob_id for entry in entries])
    return sources


def _repository_entries(urls: list[str]) -> list[Any]:
    """Return the hub's entry, with its size and content hash, for each file that is in a hub repository."""

    @cache
    def list_folder(repository: str, revision: str, folder: str) -> dict[str, Any]:
        entries = list_repo_tree(repository, folder, revision=revision, repo_type="dataset")
        return {entry.path: entry for entry in entries}

    located = [(*match.groups(), url[match.end() :]) for url in urls if (match := _REPOSITORY_PREFIX.match(url))]
    return [list_folder(repository, revision, dirname(path))[path] for repository, revision, path in located]


@contextmanager
def _open_shard(dataset: Any, index: int, context: ReadContext) -> Iterator[Table]:
    try:
        yield table_of(enumerate(dataset.shard(dataset.num_shards, index), 1), unit="row")
    except UsageError:
        raise
    except Exception as error:  # as many kinds as when loading
        message = f"Streaming {context.name} failed ({hub.summary(error, 600)}); check the network and try again"
        raise RunFailed(message).on_this_rank() from None
