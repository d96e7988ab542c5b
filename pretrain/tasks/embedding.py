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
from pretrain.config.paths import cache_folder
from pretrain.data.labelled.contrastive import ANCHOR, ContrastiveEncoder, ContrastiveExamples, CountingLoader
from pretrain.data.labelled.dataset import read_labelled
from pretrain.data.labelled.examples import TextEncoder
from pretrain.data.labelled.items import Item, LabelledData
from pretrain.data.labelled.pair_cache import cached_rows
from pretrain.data.labelled.pairs import PairReader
from pretrain.data.labelled.teacher_scores import are_cosines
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
from pretrain.model.losses.contrastive import ContrastiveLoss, similarities
from pretrain.tasks.base import EvalResult
from pretrain.tasks.base.finetuning import NO_LABELS, VALIDATION_TOKENS, Finetuning, LogitsOf, own_groups
from pretrain.tasks.base.gradient_cache import cached_losses
from pretrain.tasks.base.scores import rounded

_RANKED_TOGETHER = 1024  # validation examples, whatever the batch size
_KEPT = ("pooling", "lower_case", "prompts", "default_prompt_name", "truncate_dim")  # of the starting model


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
        self._loss, self._streamed_identity = _loss_of(flags, spec.config, data), ""
        super().__init__(flags, spec, data)
        self.data_identity = self._streamed_identity or self.data_identity
        _require_negative(self._training, self._data.training, "train")
        _require_negative(self._validation, self._data.validation, "validate")

    @classmethod
    def read(cls, flags: LabelledFlags, is_version_1: bool = False) -> LabelledData:
        return replace(read_labelled(PairReader.for_finetuning(flags)), labels=NO_LABELS)

    @classmethod
    def check_model(cls, stored: StoredModel, flags: FinetuneFlags, overrides: ModelOverrides) -> None:
        stored.require_language_model()
        settings = vector_settings(stored, overrides.max_seq_length).with_prompts(flags)
        _widths(flags, settings.truncate_dim or stored.config.hidden_size)
        if unsupported := settings.unsupported:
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
        stated = vector_settings(stored, overrides.max_seq_length).with_prompts(flags)
        spec = super().new_spec(stored, flags, replace(overrides, max_seq_length=stated.max_length), data)
        kept = {name: getattr(stated, name) for name in _KEPT}
        getattr(spec.config, layout.INPUTS).update(kept, text_columns=list(data.text_columns[:1]))
        return spec

    def training_examples(self, encoder: TextEncoder, items: Sequence[Item]) -> ContrastiveExamples:
        """Only these are cropped by the run's seed, so that all runs are validated on the same crops."""
        assert isinstance(encoder, ContrastiveEncoder)
        if not self._data.later_rows:
            return encoder.encode(items, seed=self._seed)
        rows, self._data, self._streamed_identity = cached_rows(
            self._data, encoder, cache_folder(self._flags.cache_dir)
        )
        return encoder.examples(rows, self._seed)

    def targets(self, items: Sequence[Item]) -> np.ndarray:
        """An anchor's target is its own positive, so none is stored."""
        return np.empty(0, np.int64)

    def loss_of_guessing(self) -> float:
        """This is an upper bound, for a batch of all the examples."""
        examples, loss = self._training, self._loss
        chance = math.log(examples.rows.row_offsets[-1] - sum(examples.kinds[1:]))
        if loss.distillation != "margin_mse":
            return chance
        margins = (np.ptp(item.values) * loss.teacher_scale for item in self._data.training if item.values)
        return chance + float(max(margins, default=0) + 0.5 / loss.temperature) ** 2

    def build_model(self) -> BiEncoder:
        model = hf_models.empty_model(self.spec.config, self.auto_class)
        return BiEncoder(model, self._loss)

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
        if plan.per_step < 2 and any(self._training.kinds[:2]):
            raise UsageError(
                "A global batch of one example holds no negative, so there is nothing to learn; raise --batch_size "
                "or --gradient_accumulation_steps, best to a product of 32 or more"
            )

    def step_losses(self, forward: Callable[..., Tensor], batches: list[Any], ctx: DistContext) -> Iterator[Tensor]:
        return cached_losses(partial(forward, predict=True), batches, self._loss, ctx)

    def describe_data(self, plan: BatchPlan, steps: int | None) -> str:
        sizes, scores = self._training.kinds, ", with a teacher's scores" * bool(self._loss.distillation)
        nouns = ("documents to crop", "pairs", "pairs with hard negatives")
        counts = " and ".join(f"{count:,} {noun}" for count, noun in zip(sizes, nouns, strict=True) if count)
        return (
            f"{counts}, in {listed_columns(self._data.text_columns)}{scores}; "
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
            loss += float(self._loss(*block)) / len(anchors)
            for part in self._loss.at_each_width(block[0]):
                cosines = similarities(part, block[1])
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


def _loss_of(flags: FinetuneFlags, config: Any, data: LabelledData) -> ContrastiveLoss:
    scored, temperature = [item for item in data.training if len(item.values) > 1], flags.contrastive_temperature
    if flags.distillation != FinetuneFlags.distillation and not scored:
        raise UsageError(
            f"--distillation {flags.distillation} needs a teacher's scores, but {flags.dataset} has none; add them "
            "with `pretrain mine --teacher`, or drop the flag"
        )
    widths = _widths(flags, _settings_of(config).truncate_dim or config.hidden_size)
    scale = 1 / temperature if scored and are_cosines(scored) else 1.0
    return ContrastiveLoss(temperature, widths, flags.distillation if scored else None, scale)


def _widths(flags: FinetuneFlags, whole: int) -> tuple[int, ...]:
    parts = [part.strip() for part in flags.matryoshka.split(",")] if flags.matryoshka else []
    if not all(re.fullmatch("[0-9]{1,9}", part) and 2 <= int(part) <= whole for part in parts):
        raise UsageError(
            f"--matryoshka {flags.matryoshka} must list widths from 2 to the model's {whole}, with commas between them"
        )
    return tuple(sorted(set(map(int, parts)) - {whole}))


def _require_negative(examples: ContrastiveExamples, items: Sequence[Item], use: str) -> None:
    if not examples.has_negative():
        raise UsageError(
            f"{items[0].place}: the {len(items):,} row(s) to {use} on hold no negative, since all their texts match; "
            "give more rows with different texts, or a --negative_column"
        )


TASK = Embedding
