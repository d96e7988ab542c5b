"""Data sets on the Hugging Face hub, through `datasets`, which runs no code from a repository."""

import importlib.util
import re
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

from loguru import logger

from pretrain import hub
from pretrain.data.reading.data_file import Content, DataFile
from pretrain.data.reading.formats.table import Record, table_of
from pretrain.data.reading.options import Reading, ReadOptions
from pretrain.data.reading.saved_layouts import standard_splits
from pretrain.data.reading.source import FileSource, Source
from pretrain.errors import RunFailed, UsageError

_ANSWER_SECONDS = 9
_REPOSITORY_PREFIX = re.compile(r"^hf://datasets/[^@]+@[^/]+/")


def hub_sources(
    name: str, config: str | None, options: ReadOptions, streaming: bool, flag: str, hint: str
) -> dict[str, Source]:
    """The splits of a hub data set. `hint` is added to a refusal."""
    ways_out = f"{hint}{flag} PATH reads local files, and {flag} sample needs no network"
    problem = hub.problem() or _problem_with(name)
    import datasets

    # `datasets` takes names like "text" and "json" for its own loaders, and would read the working directory.
    if name.isidentifier() and importlib.util.find_spec(f"datasets.packaged_modules.{name}"):
        raise UsageError(f"{flag} {name} is neither a local path nor a hub data set; {ways_out}")
    if options.encoding or options.documents != "line":
        logger.warning("--encoding and --documents apply to local files, not to {}", name)
    try:
        if streaming and not problem:
            return _streamed(name, config, options)
        with _offline(bool(problem)):
            loaded = datasets.load_dataset(name, config)
    except UsageError:
        raise
    except Exception as error:  # the hub's client, the file system and each format's loader raise their own kinds
        raise UsageError(f"{flag} {name} {_why_not_loaded(error, config, problem)}; {ways_out}") from None
    if problem:
        logger.warning("Using the cached copy of {}: {}", name, problem)
    return {
        split: _downloaded(f"{name} ({split or 'all'})", dataset, options)
        for split, dataset in standard_splits(loaded, name).items()
    }


def _problem_with(name: str) -> str | None:
    """A hub that is up may still fail for data sets, where `datasets` would wait or retry for minutes."""
    from huggingface_hub import get_session, hf_hub_url

    try:
        card = hf_hub_url(name, "README.md", repo_type="dataset")
        status = get_session().head(card, timeout=_ANSWER_SECONDS).status_code
    except ValueError:  # not a valid name, which `datasets` explains
        return None
    except Exception as error:  # the hub's client has changed its HTTP library between versions
        return f"the Hugging Face hub gave no answer for it ({_described(error)})"
    is_failing = status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS
    return f"the Hugging Face hub answers with HTTP {status}" if is_failing else None


@contextmanager
def _offline(is_offline: bool) -> Iterator[None]:
    """`datasets` looks in its cache only after the hub fails, which can take for ever, and has no argument for it."""
    from datasets import config

    before = config.HF_HUB_OFFLINE
    config.HF_HUB_OFFLINE = before or is_offline
    try:
        yield
    finally:
        config.HF_HUB_OFFLINE = before


def _why_not_loaded(error: Exception, config: str | None, problem: str | None) -> str:
    if problem:
        which = f" with config {config}" if config else ""
        return f"is neither a local path nor in the cache{which}, and {problem}"
    detail = _described(error)
    if "Config name is missing" in detail or "BuilderConfig" in detail:
        return f"needs one of its configs as --dataset_config: {detail.partition(' Example of usage')[0]}"
    if "scripts are no longer supported" in detail:
        return "is a loading script, and code from the hub is never run"
    return f"is not a local path, and the hub didn't give it ({detail}). If it is private or gated, run `hf auth login`"


def _described(error: BaseException) -> str:
    cause = f": {error.__cause__}" if type(error).__name__ == "DatasetGenerationError" else ""
    return " ".join(f"{error}{cause}".split())[:600] or type(error).__name__


def _downloaded(name: str, dataset: Any, options: ReadOptions) -> Source:
    paths = [Path(entry["filename"]) for entry in dataset.cache_files]
    names = [name if len(paths) == 1 else f"{name}, shard {index}" for index in range(len(paths))]
    return FileSource(name, list(map(DataFile, paths, names)), options)


def _streamed(name: str, config: str | None, options: ReadOptions) -> dict[str, Source]:
    import datasets

    # This is load_dataset(streaming=True) in its two steps, as only the builder knows the names of the files.
    builder = datasets.load_dataset_builder(name, config)
    urls = builder.config.data_files or {}
    named = {split: (dataset, urls.get(split, [])) for split, dataset in builder.as_streaming_dataset().items()}
    sources: dict[str, Source] = {}
    for split, (dataset, files) in standard_splits(named, name).items():
        # Without the revision: an edit of the dataset card is not a change of the data.
        identity = [name, config, [_REPOSITORY_PREFIX.sub("", url) for url in files]]
        sources[split] = StreamedSource(f"{name} ({split or 'all'})", dataset, identity, options)
    return sources


class StreamedSource(Source):
    def __init__(self, name: str, dataset: Any, identity: Any, options: ReadOptions) -> None:
        super().__init__(name, options, None, dataset.num_shards)
        self._dataset = dataset.decode(False) if dataset.features else dataset
        self._stream_identity = identity

    def _shard_name(self, index: int) -> str:
        return f"{self.name}, shard {index}"

    @contextmanager
    def _open(self, index: int, reading: Reading) -> Iterator[Content]:
        yield table_of(self._records(index), unit="row")

    def _records(self, index: int) -> Iterator[Record]:
        try:
            yield from enumerate(self._dataset.shard(self.shard_count, index), 1)
        except Exception as error:  # as many kinds as when loading
            raise RunFailed(
                f"Streaming {self._shard_name(index)} failed ({_described(error)}); check the network and try again"
            ) from None

    def _quick_identity(self) -> Any:
        return self._stream_identity
