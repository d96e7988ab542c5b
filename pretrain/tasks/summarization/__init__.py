"""Both kinds of summary read the same rows, and are scored by ROUGE beside the first sentences."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from statistics import median_high
from typing import Any, ClassVar

from pretrain.config.finetune_flags import FinetuneFlags
from pretrain.data.labelled.items import Item
from pretrain.data.labelled.summaries import SummaryReader, joined, split_sentences
from pretrain.experiment import layout
from pretrain.experiment.directory import RunDirectory
from pretrain.tasks.base.finetuning import Finetuning, LogitsOf
from pretrain.tasks.summarization.rouge import ROUGES, rouge_scores


class Summarization(Finetuning):
    kind: ClassVar[str]  # in a model's config, this tells it from others of its class
    reader = SummaryReader
    item_noun = "documents"
    logged_metrics = compared_metrics = ROUGES
    main_metric = "rouge1"

    @classmethod
    def recognises(cls, config: Any) -> bool:
        return bool((getattr(config, layout.INPUTS, None) or {}).get("summary") == cls.kind)

    @classmethod
    def recorded_inputs(cls, config: Any, items: Sequence[Item], flags: FinetuneFlags) -> dict[str, Any]:
        count = flags.summary_sentences or median_high(len(split_sentences(item.labels[0])) for item in items)
        return {"summary": cls.kind, "summary_sentences": count}

    @staticmethod
    def predictions(items: Sequence[Item], logits_of: LogitsOf, labels: Sequence[str]) -> Iterator[dict[str, Any]]:
        raise NotImplementedError("A summary depends on the model's settings, so the task's predictor writes it")

    @property
    def _inputs(self) -> dict[str, Any]:
        return getattr(self.spec.config, layout.INPUTS)

    def _scores_of(self, summaries: Sequence[str]) -> dict[str, Any]:
        return self._rouge(summaries) | {"baselines": self._baselines}

    def _rouge(self, summaries: Sequence[str]) -> dict[str, Any]:
        return rouge_scores([item.labels for item in self._data.validation], summaries)

    def _baseline_summaries(self) -> dict[str, list[str]]:
        count = self._inputs["summary_sentences"]
        return {"first_sentences": [joined(item.texts[:count]) for item in self._data.validation]}

    @cached_property
    def _baselines(self) -> dict[str, dict[str, float]]:
        return {name: self._rouge(summaries) for name, summaries in self._baseline_summaries().items()}
