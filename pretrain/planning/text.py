"""The lengths of the sequences and of the corpus are estimated without tokenising or downloading anything."""

from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from pretrain.config.batch import BatchPlan
from pretrain.config.flags import Flags
from pretrain.config.paths import split_sources
from pretrain.data.reading import ReadReport, Source
from pretrain.data.sources import open_corpora
from pretrain.errors import UsageError
from pretrain.planning.flags import PlanOptions

BYTES_PER_TOKEN = 4.0
_SPECIAL_TOKENS = 2
_MAX_DOCUMENTS = 2000
_SAMPLED_SHARDS = 16
_SAMPLED_BYTES = 2 << 20  # on disk, where Python 3.12's gzip reads up to 128 KB ahead


@dataclass(frozen=True)
class Text:
    lengths: np.ndarray  # of typical sequences
    tokens: float | None  # of the whole corpus
    basis: str

    @property
    def mean_length(self) -> float:
        return float(self.lengths.mean())

    @property
    def attended_length(self) -> float:
        """A typical token is in a sequence of this length: the mean length, weighted by tokens."""
        return float(np.square(self.lengths).sum() / self.lengths.sum())

    def tokens_per_step(self, plan: BatchPlan) -> float:
        return plan.per_step * (1 if plan.by_tokens else self.mean_length)


def judge_text(flags: Flags, options: PlanOptions) -> Text:
    longest = flags.max_seq_length
    if (options.mean_length or 0) > longest:
        raise UsageError(f"--mean_length {options.mean_length:g} is above --max_seq_length {longest}; lower it")
    lengths, tokens, basis = np.array([float(longest)]), None, "taken to be full; --mean_length says otherwise"
    if all(name == "sample" or Path(name).is_absolute() for name in split_sources(flags.dataset)):
        sources = [corpus.train for corpus in open_corpora(flags)]
        heads = [[len(x.encode("utf-8", "replace")) for x in islice(s.documents(), _MAX_DOCUMENTS)] for s in sources]
        tokens = sum(map(_text_bytes, sources)) / BYTES_PER_TOKEN
        if any(heads):
            full, rest = np.divmod(np.concatenate(heads) / BYTES_PER_TOKEN, longest - _SPECIAL_TOKENS)
            lengths = np.concatenate([np.full(int(full.sum()), longest), rest + _SPECIAL_TOKENS])
            basis = f"judged from the corpus's start, at {BYTES_PER_TOKEN:g} bytes a token"
    if flags.concatenate:
        lengths, basis = np.array([float(longest)]), "full, by --concatenate"
    if options.mean_length:
        lengths, basis = np.array([options.mean_length]), "by --mean_length"
    return Text(lengths, options.corpus_tokens or tokens, basis)


def _text_bytes(source: Source) -> float:
    """Estimate the size of the text, which compression, markup and other columns set apart from the size on disk."""
    ends = np.cumsum(source.shard_sizes)
    # Systematic sampling: a shard's chance to be drawn is proportional to its size.
    drawn = Counter(np.searchsorted(ends, (np.arange(_SAMPLED_SHARDS) + 0.5) / _SAMPLED_SHARDS * ends[-1]).tolist())
    weights = {shard: count / _SAMPLED_SHARDS * ends[-1] for shard, count in drawn.items()}
    if source.shard_count <= _SAMPLED_SHARDS:
        weights = dict(enumerate(source.shard_sizes))
    return float(sum(weight * _text_per_byte(source, shard) for shard, weight in weights.items()))


def _text_per_byte(source: Source, shard: int) -> float:
    report, text_bytes, disk_bytes = ReadReport(), 0, 0
    for document in source.shard_documents(shard, report):
        # The reader runs ahead, so the two counts match only at the moment when it reads on.
        if report.bytes_read > disk_bytes >= _SAMPLED_BYTES:
            return text_bytes / disk_bytes
        text_bytes, disk_bytes = text_bytes + len(document.encode()), report.bytes_read
    return text_bytes / max(1, report.bytes_read)
