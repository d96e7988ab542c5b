"""A model learns sentence embeddings from pairs, from triples with hard negatives, or from crops of raw text.

The loss is InfoNCE (van den Oord et al., 2018) over cosines: each anchor picks its positive among all the positives and
hard negatives of its step, on every rank and micro-step.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.config.batch import BatchPlan
from pretrain.config.finetune_flags import FinetuneFlags, LabelledFlags
from pretrain.config.flags import Flags, ModelOverrides
from pretrain.data.labelled.contrastive import (
    ANCHOR,
    NEGATIVE,
    POSITIVE,
    ContrastiveEncoder,
    ContrastiveExamples,
    CountingLoader,
)
from pretrain.data.labelled.dataset import read_labelled
from pretrain.data.labelled.examples import TextEncoder
from pretrain.data.labelled.items import Item, LabelledData
from pretrain.data.labelled.pairs import PairReader
from pretrain.data.reading.text_column import listed_columns
from pretrain.distributed.context import DistContext
from pretrain.errors import UsageError
from pretrain.experiment import layout
from pretrain.experiment.card import CardText
from pretrain.model.heads.bi_encoder import BiEncoder
from pretrain.model.loading import hf_models
from pretrain.model.loading.model_init import ModelSpec
from pretrain.model.loading.pretrained import StoredModel
from pretrain.model.loading.vector_settings import VectorSettings, vector_settings, write_vector_settings
from pretrain.tasks.base import EvalResult
from pretrain.tasks.base.finetuning import VALIDATION_TOKENS, Finetuning, LogitsOf, own_groups
from pretrain.tasks.base.gradient_cache import cached_losses
from pretrain.tasks.base.scores import rounded

_RANKED_TOGETHER = 1024  # validation examples, whatever the batch size
# A config can't be without labels. These are the ones that transformers assumes, and doesn't save.
_NO_LABELS = ["LABEL_0", "LABEL_1"]
_KEPT = ("pooling", "lower_case", "prompts", "default_prompt_name", "truncate_dim")  # of the starting model


def similarities(vectors: Tensor, targets: Tensor) -> Tensor:
    """Return each anchor's cosine with each positive, and then with each hard negative. Its own is on the diagonal.

    A copy of the anchor, or of a positive that it or a copy of it has, is no negative, and gets minus infinity.
    """
    roles, texts = targets.T
    anchors, positives, negatives = ((roles == role).nonzero()[:, 0] for role in (ANCHOR, POSITIVE, NEGATIVE))
    candidates = torch.cat([positives, negatives])
    rows, columns = (texts[indices].unique(return_inverse=True)[1] for indices in (anchors, candidates))
    is_match = torch.zeros(len(rows), len(columns), dtype=torch.bool, device=vectors.device)
    is_match[rows, columns[: len(rows)]] = True
    is_left_out = is_match[rows][:, columns] | (texts[anchors, None] == texts[candidates])
    is_left_out.diagonal().fill_(False)
    return (vectors[anchors] @ vectors[candidates].T).masked_fill(is_left_out, -math.inf)


def _settings_of(config: Any) -> VectorSettings:
    """Return what a run's config has recorded of its vectors."""
    inputs = getattr(config, layout.INPUTS)
    return VectorSettings(inputs["max_seq_length"], normalize=True, **{x: inputs[x] for x in _KEPT if x in inputs})


class _Encoder(ContrastiveEncoder):
    def __init__(self, tokenizer: Any, config: Any, max_length: int) -> None:
        settings = _settings_of(config)
        prompts = (settings.prompt("query"), settings.prompt("document"))
        super().__init__(tokenizer, config, max_length, settings.lower_case, prompts)


class Embedding(Finetuning):
    auto_class = "AutoModel"
    encoder = _Encoder
    module = BiEncoder
    logged_metrics = compared_metrics = ("accuracy", "mrr")
    main_metric = "mrr"
    card = CardText(
        "sentence embedding model",
        "sentence-similarity",
        'from sentence_transformers import SentenceTransformer\n\nmodel = SentenceTransformer("path/to/this/folder")\n'
        'vectors = model.encode(["Put one text here.", "And another here."])\nprint(vectors @ vectors.T)',
        note="Losses are in nats per anchor.",
        validation_note=f"Each anchor is ranked among the candidates of up to {_RANKED_TOGETHER:,} held-out examples.",
        has_pipeline=False,
    )
    _training: ContrastiveExamples
    _validation: ContrastiveExamples

    def __init__(self, flags: FinetuneFlags, spec: ModelSpec, data: LabelledData) -> None:
        self._temperature = flags.contrastive_temperature
        super().__init__(flags, spec, data)
        _require_negative(self._training, self._data.training, "train")
        _require_negative(self._validation, self._data.validation, "validate")

    @classmethod
    def read(cls, flags: LabelledFlags, is_version_1: bool = False) -> LabelledData:
        return replace(read_labelled(PairReader.for_finetuning(flags)), labels=_NO_LABELS)

    @classmethod
    def check_model(cls, stored: StoredModel, flags: FinetuneFlags, overrides: ModelOverrides) -> None:
        stored.require_language_model()
        if unsupported := vector_settings(stored, overrides.max_seq_length).unsupported:
            raise UsageError(
                f"{stored.what} has {unsupported}, which isn't trained here; train it with sentence-transformers, or "
                "remove modules.json from a copy to train the mean of its tokens"
            )

    @classmethod
    def recognises(cls, config: Any) -> bool:
        has_head = any(re.search("For[A-Z]|LMHead", name) for name in config.architectures or ())
        return "pooling" in getattr(config, layout.INPUTS, {}) and not has_head

    @staticmethod
    def adapted_tokenizer(tokenizer: Any) -> Any:
        """sentence-transformers pads its batches, and GPT-2 has no token for that."""
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        return tokenizer

    @classmethod
    def new_spec(
        cls, stored: StoredModel, flags: FinetuneFlags, overrides: ModelOverrides, data: LabelledData
    ) -> ModelSpec:
        stated = vector_settings(stored, overrides.max_seq_length)
        spec = super().new_spec(stored, flags, replace(overrides, max_seq_length=stated.max_length), data)
        kept = {name: getattr(stated, name) for name in _KEPT}
        getattr(spec.config, layout.INPUTS).update(kept, text_columns=list(data.text_columns[:1]))
        return spec

    def training_examples(self, encoder: TextEncoder, items: Sequence[Item]) -> ContrastiveExamples:
        """Only these are cropped by the run's seed, so that all runs are validated on the same crops."""
        assert isinstance(encoder, ContrastiveEncoder)
        return encoder.encode(items, seed=self._seed)

    def targets(self, items: Sequence[Item]) -> np.ndarray:
        """An anchor's target is its own positive, so none is stored."""
        return np.empty(0, np.int64)

    def loss_of_guessing(self) -> float:
        """This is an upper bound, for a batch of all the examples."""
        return math.log(sum(len(row[1:] or row) for row in self._training.rows))

    @staticmethod
    def loss(logits: Tensor, targets: Tensor, temperature: float = FinetuneFlags.contrastive_temperature) -> Tensor:
        """Sum the loss over the anchors, given the unit vectors of a `ContrastiveBatch` or of several."""
        return -F.log_softmax(similarities(logits, targets) / temperature, 1).diagonal().sum()

    def build_model(self) -> BiEncoder:
        model = hf_models.empty_model(self.spec.config, self.auto_class)
        return BiEncoder(model, partial(self.loss, temperature=self._temperature))

    def init_weights(self) -> Iterable[tuple[str, Tensor]]:
        torch.manual_seed(self._seed)
        if self._random_init:
            model = hf_models.new_model(self.spec.config, self.auto_class)
        else:
            model = StoredModel(self._source).load(self.auto_class)
        return [(name, weight.data) for name, weight in model.named_parameters()]

    def loader(self, plan: BatchPlan, rank: int) -> CountingLoader:
        return CountingLoader(self._training.lengths, self._seed, plan, rank)

    def accept(self, flags: Flags, plan: BatchPlan) -> None:
        if plan.per_step < 2 and any(len(row) < 3 for row in self._training.rows):
            raise UsageError(
                "A global batch of one example holds no negative, so there is nothing to learn; raise --batch_size "
                "or --gradient_accumulation_steps, best to a product of 32 or more"
            )

    def step_losses(self, forward: Callable[..., Tensor], batches: list[Any], ctx: DistContext) -> Iterator[Tensor]:
        loss = partial(self.loss, temperature=self._temperature)
        return cached_losses(partial(forward, predict=True), batches, loss, ctx)

    def describe_data(self, plan: BatchPlan, steps: int | None) -> str:
        sizes = np.bincount([min(len(row), 3) for row in self._training.rows], minlength=4)[1:]
        nouns = ("documents to crop", "pairs", "pairs with hard negatives")
        counts = " and ".join(f"{count:,} {noun}" for count, noun in zip(sizes, nouns, strict=True) if count)
        return (
            f"{counts}, in {listed_columns(self._data.text_columns)}; "
            f"{(steps or 0) / self.steps_for(1, plan):.3g} epoch(s); {len(self._validation):,} to validate on"
        )

    def validate(self, model: Any, ctx: DistContext, fraction: float) -> EvalResult:
        batches = map(self._validation.batch, own_groups(self._validation.groups(VALIDATION_TOKENS), ctx))
        own = [(model(batch, predict=True).cpu().numpy(), batch.targets) for batch in batches]
        in_order = [part for parts in zip(*ctx.all_gather(own)[:: ctx.tensor_size], strict=True) for part in parts]
        vectors, targets = (torch.from_numpy(np.concatenate(parts)) for parts in zip(*in_order, strict=True))
        anchors = np.flatnonzero(targets[:, 0] == ANCHOR)
        cuts = [int(part[0]) for part in np.array_split(anchors, -(-len(anchors) // _RANKED_TOGETHER))[1:]]
        loss, ranks = 0.0, []
        for block in zip(vectors.tensor_split(cuts), targets.tensor_split(cuts), strict=True):
            loss += float(self.loss(*block, self._temperature)) / len(anchors)
            cosines = similarities(*block)
            # Ties count against the model, and so do cosines that are not numbers.
            ranks.append((~(cosines < cosines.diagonal()[:, None])).sum(1).numpy())
        return self._result(loss, self.scores(self._data.validation, np.concatenate(ranks)))

    def scores(self, items: Sequence[Item], logits: np.ndarray) -> dict[str, Any]:
        """Take each positive's rank, and give the share of first places and the mean reciprocal rank (MRR)."""
        return {"accuracy": float(np.mean(logits == 1)), "mrr": float(np.mean(1 / logits))}

    @staticmethod
    def predictions(items: Sequence[Item], logits_of: LogitsOf, labels: Sequence[str]) -> Iterator[dict[str, Any]]:
        vectors = logits_of([Item(item.place, (text,)) for item in items for text in item.texts])
        for item, own in zip(items, vectors.split([len(item.texts) for item in items]), strict=True):
            name, value = (
                ("embedding", own[0]) if len(own) == 1 else ("similarity", F.cosine_similarity(own[0], own[1], 0))
            )
            yield {name: rounded(value) if all(item.texts) else None}

    @classmethod
    def export(
        cls, folder: Path, spec: ModelSpec, weights: Mapping[str, Tensor], run: Path, state: TrainerState
    ) -> None:
        super().export(folder, spec, weights, run, state)
        write_vector_settings(folder, _settings_of(spec.config), spec.config.hidden_size)


def _require_negative(examples: ContrastiveExamples, items: Sequence[Item], use: str) -> None:
    if not examples.has_negative():
        raise UsageError(
            f"{items[0].place}: the {len(items):,} row(s) to {use} on hold no negative, since all their texts match; "
            "give more rows with different texts, or a --negative_column"
        )


TASK = Embedding
