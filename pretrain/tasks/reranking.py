"""A reranker is a cross-encoder (Nogueira and Cho, 2019): it reads a query and a passage together, and gives a logit.

It learns each pair's relevance by binary cross-entropy.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F
from sklearn.metrics import ndcg_score
from torch import Tensor

from pretrain import files
from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.config.batch import BatchPlan
from pretrain.config.finetune_flags import FinetuneFlags
from pretrain.data.labelled.examples import Examples, TextEncoder
from pretrain.data.labelled.items import Item, LabelledData
from pretrain.data.labelled.rankings import RankingReader
from pretrain.errors import UsageError
from pretrain.experiment import layout
from pretrain.experiment.card import CardText
from pretrain.model.loading.model_init import ModelSpec
from pretrain.tasks.base.finetuning import Finetuning, LogitsOf
from pretrain.tasks.regression import Regression

_RAW_LOGITS = "torch.nn.modules.linear.Identity"


class _PairEncoder(TextEncoder):
    def encode(self, items: Sequence[Item], targets: np.ndarray | None = None) -> Examples:
        return super().encode([Item(x.place, (x.texts[0], text)) for x in items for text in x.texts[1:]], targets)


class Reranking(Finetuning):
    reader, encoder = RankingReader, _PairEncoder
    item_noun = "queries"
    logged_metrics = compared_metrics = ("accuracy", "mrr", "ndcg")
    main_metric = "ndcg"
    card = CardText(
        "reranker",
        "text-ranking",
        'from sentence_transformers import CrossEncoder\n\nmodel = CrossEncoder("path/to/this/folder")\n'
        'ranking = model.rank("Put the query here.", ["One passage.", "And another."])\nprint(ranking)',
        note="Losses are in nats per pair.",
        validation_note="Each held-out query's own passages are ranked.",
        has_pipeline=False,
    )

    def __init__(self, flags: FinetuneFlags, spec: ModelSpec, data: LabelledData) -> None:
        if not _lists(data.validation):
            raise UsageError(
                f"{data.validation[0].place}: the passages to validate on are all equally relevant, so there is "
                "nothing to rank; give a --validation_dataset with negatives, such as one from `pretrain mine`"
            )
        super().__init__(flags, spec, data)

    @classmethod
    def recognises(cls, config: Any) -> bool:
        """A stored reranker is a scorer of pairs like any other, and `predict` treats it as one."""
        return Regression.recognises(config)

    def matching_rows(self, stored_labels: list[str]) -> dict[int, int]:
        return {0: 0}

    def targets(self, items: Sequence[Item]) -> np.ndarray:
        return np.array([target for item in items for target in item.values], np.float32)

    @staticmethod
    def loss(logits: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits[:, 0], targets, reduction="sum")

    def describe_data(self, plan: BatchPlan, steps: int | None) -> str:
        return f"{len(self._training):,} pairs of {super().describe_data(plan, steps)}"

    def scores(self, items: Sequence[Item], logits: np.ndarray) -> dict[str, Any]:
        """Accuracy and MRR are for the first of the best passages. Ties count against the model."""
        targets, guesses = self.targets(items), np.nan_to_num(logits[:, 0], nan=0, posinf=0, neginf=0)
        ranks, gains = [], []
        for pairs in _lists(items):
            wanted, found = targets[pairs], guesses[pairs]
            is_best = wanted == wanted.max()
            ranks.append(1 + np.sum(found[~is_best] >= found[is_best].max()))
            gains.append(ndcg_score([wanted], [found]))
        means = {"accuracy": np.equal(ranks, 1), "mrr": 1 / np.array(ranks), "ndcg": gains}
        return {name: float(np.mean(values)) for name, values in means.items()}

    @staticmethod
    def predictions(items: Sequence[Item], logits_of: LogitsOf, labels: Sequence[str]) -> Iterator[dict[str, Any]]:
        return Regression.predictions(items, logits_of, labels)

    @classmethod
    def export(
        cls, folder: Path, spec: ModelSpec, weights: Mapping[str, Tensor], run: Path, state: TrainerState
    ) -> None:
        """`CrossEncoder` is told to give logits, and to cut a pair where training did."""
        config = copy.deepcopy(spec.config)
        config.sentence_transformers = {"activation_fn": _RAW_LOGITS}
        config.sbert_ce_default_activation_function = _RAW_LOGITS
        super().export(folder, replace(spec, config=config), weights, run, state)
        path, length = folder / "tokenizer_config.json", getattr(config, layout.INPUTS)["max_seq_length"]
        files.write_json(path, files.read_json(path) | {"model_max_length": length})


def _lists(items: Sequence[Item]) -> list[np.ndarray]:
    """Number each query's pairs. Queries whose passages are all alike, as when each has one, share a list."""
    ends = np.cumsum([len(item.values) for item in items])
    numbered = list(zip(items, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
    lists = [pairs for item, pairs in numbered if len(set(item.values)) > 1]
    alike = [(item.values[0], pairs) for item, pairs in numbered if len(set(item.values)) == 1]
    return lists + ([np.concatenate([pairs for _, pairs in alike])] if len({x for x, _ in alike}) > 1 else [])


TASK = Reranking
