"""A minimal pair, as in BLiMP (Warstadt et al., 2020), is right if the model finds its good sentence the likelier."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from loguru import logger

from pretrain import files
from pretrain.data.reading import Columns, Source
from pretrain.data.reading.data_file import stem_and_suffix
from pretrain.data.sources import open_for_evaluation
from pretrain.errors import UsageError
from pretrain.inference.evaluation.base import EvaluateFlags, Evaluation

if TYPE_CHECKING:
    from pretrain.inference.likelihood import SentenceScorer
    from pretrain.model.loading.pretrained import StoredModel


class Pair(NamedTuple):
    place: str
    good: str
    bad: str
    paradigm: str


class MinimalPairs(Evaluation):
    metrics = ("accuracy",)
    own_flags = ("dataset_config", "text_column", "text_pair_column")

    def __init__(self, flags: EvaluateFlags) -> None:
        super().__init__(flags)
        self._pairs = [pair for source in open_for_evaluation(flags) for pair in self._read(source)]
        if not self._pairs:
            raise UsageError(f"{flags.dataset} holds no pairs; name a table with sentence_good and sentence_bad")
        self.identity = files.digest([pair[1:] for pair in self._pairs])

    def _read(self, source: Source) -> Iterator[Pair]:
        file_stem = ""

        def choose(columns: Columns) -> list[str]:
            nonlocal file_stem
            file_stem = stem_and_suffix(columns.file)[0]
            good = columns.require(self.flags.text_column or "sentence_good", "--text_column")
            bad = columns.require(self.flags.text_pair_column or "sentence_bad", "--text_pair_column")
            if good == bad:
                raise UsageError(f"{columns.file}: {good!r} can't hold both sentences; give another --text_pair_column")
            paradigm = columns.find("UID") or columns.find("paradigm")
            return [good, bad, paradigm] if paradigm else [good, bad]

        for row in source.rows(choose):
            good, bad, *paradigm = (cell if isinstance(cell, str) else " ".join(cell) for cell in row.cells)
            if good and bad:
                yield Pair(row.place, good, bad, "".join(paradigm) or file_stem)
            elif good or bad:
                raise UsageError(f"{row.place}: the pair has no {'bad' if good else 'good'} sentence; mend the row")

    def check(self, model: "StoredModel") -> None:
        self._scorer(model)

    def run(self, model: "StoredModel", device: str) -> dict[str, Any]:
        good, bad = self._scorer(model).log_likelihoods(device).reshape(-1, 2).T
        if tied := [pair for pair, is_tied in zip(self._pairs, good == bad, strict=True) if is_tied]:
            logger.warning(f"{len(tied):,} pair(s) are tied, and count as wrong; the first is {tied[0].place}")
        is_right, by_paradigm = (good > bad).tolist(), defaultdict(list)
        for pair, outcome in zip(self._pairs, is_right, strict=True):
            by_paradigm[pair.paradigm].append(outcome)
        paradigms = {name: fmean(outcomes) for name, outcomes in sorted(by_paradigm.items())}
        return {"accuracy": fmean(is_right), "pairs": len(is_right), "paradigms": paradigms}

    def _scorer(self, model: "StoredModel") -> "SentenceScorer":
        from pretrain.inference.likelihood import SentenceScorer

        sentences = [(pair.place, text) for pair in self._pairs for text in (pair.good, pair.bad)]
        return SentenceScorer(model, sentences, self.flags.max_seq_length)


EVALUATION = MinimalPairs
