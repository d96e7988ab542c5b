"""A pretraining task predicts tokens of raw text, by one objective or another."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from loguru import logger
from torch import Tensor

from pretrain.batch import Batch, starts_of
from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.config.batch import BatchPlan
from pretrain.config.flags import DataFlags, Flags, WindowFlags
from pretrain.config.paths import split_sources
from pretrain.data.diagnostics import warn_of_repeats
from pretrain.data.masking import Objective
from pretrain.data.pipeline import load_data
from pretrain.data.reading import Corpus
from pretrain.data.rng import splitmix64, uniform
from pretrain.data.sampler import DataLoader, GlobalSampler, InfiniteIterator
from pretrain.data.sequences import Sequences
from pretrain.data.tokenization import Vocabulary
from pretrain.distributed.context import DistContext
from pretrain.errors import UsageError
from pretrain.experiment.directory import RunDirectory
from pretrain.model.adaptation.calibration import Calibration
from pretrain.model.adaptation.decoder import source_model
from pretrain.model.adaptation.distillation import Student, Teacher
from pretrain.model.adaptation.source import first_model
from pretrain.model.architectures import USUAL_LENGTH
from pretrain.model.attention import window
from pretrain.model.heads.language_model import LanguageModel
from pretrain.model.loading import hf_models, source_settings
from pretrain.model.loading.model_init import ModelSpec, init_weights
from pretrain.model.loading.rescaling import rescaled
from pretrain.model.losses.sampled_softmax import VocabularySampler
from pretrain.tasks.base import EvalResult, Examples, Task

_SAMPLE_SALT = -1
_COUNTED_TOKENS = 2_000_000
_CALIBRATION_BATCH = 64
_EXAMPLES, _EXAMPLE_LENGTH = 5, 40
_LARGEST_EXPONENT = 700


class Pretraining(Task):
    objective: ClassVar[type[Objective]]
    has_probe = True

    def __init__(self, flags: Flags, spec: ModelSpec, corpora: list[Corpus]) -> None:
        self.spec, self._seed, self.eval_on_start = spec, flags.seed, bool(flags.init_from)
        self._flags, self._window_flags = flags, flags.part(WindowFlags)
        self._data_flags = flags.part(DataFlags)
        self._teacher = Teacher(flags, spec.config, self.auto_class, flags.max_seq_length) if flags.teacher else None
        self._data = load_data(self._data_flags, flags.seed, corpora, spec.tokenizer, self.objective)
        self.chance_loss = math.log(spec.config.vocab_size)
        self.data_identity = self._data.identity
        self.validation_identity = self._data.validation.identity if self._data.validation else None
        if flags.patience and not self._data.validation:
            raise UsageError(
                "--patience counts validations, but there is no validation text; give --validation_dataset"
            )
        self._vocabulary_sampler = None
        if flags.sampled_vocabulary and flags.sampled_vocabulary < spec.config.vocab_size:
            self._vocabulary_sampler = VocabularySampler.of(self._token_counts, flags.sampled_vocabulary)
        if flags.model_size in ("base", "large") and not (flags.warmup or flags.init_from):
            logger.warning(f"A {flags.model_size} model often diverges without a warm-up; try --warmup 0.06")
        has_own_tokens = flags.tokenizer == flags.init_from and not flags.add_tokens
        self.fits_first_weights = bool(flags.init_from) and (flags.shrink or not has_own_tokens)
        if self._teacher:
            self._teacher.adapt(spec.tokenizer, self._calibration)
            self.teacher_identity = self._teacher.identity

    @staticmethod
    @abstractmethod
    def prompt(tokenizer: Any, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Encode a text for `pretrain fill`, and return its ids and the indices at which to predict."""

    def build_model(self) -> LanguageModel:
        model = hf_models.empty_model(self.spec.config, self.auto_class)
        return Student(model, self._teacher) if self._teacher else LanguageModel(model)

    def init_weights(self) -> Iterable[tuple[str, Tensor]]:
        flags = self._flags
        if not flags.init_from:
            return init_weights(self.spec.config, self._seed, self._token_counts if flags.frequency_bias else None)
        torch.manual_seed(self._seed)  # for a new head
        stored = source_model(flags)
        model = first_model(stored, self.auto_class, self.spec.config, self.spec.tokenizer, self._calibration)
        return [(name, weight.data) for name, weight in model.named_parameters(remove_duplicate=False)]

    def _calibration(self) -> Calibration:
        """Offer the first sequences of the stream, which depend on neither the batch nor the ranks."""

        def sequences() -> Iterator[Batch]:
            for (taken,) in InfiniteIterator(self.loader(BatchPlan(_CALIBRATION_BATCH, False, 1, 1), 0)):
                for number, start in enumerate(starts_of(taken.lengths)):
                    ids = taken.ids[start : start + min(taken.lengths[number], USUAL_LENGTH)]
                    batch = self.collate(Sequences(ids, np.array([len(ids)]), taken.keys[number : number + 1]))
                    yield self.for_validation(batch, 0.0)

        return Calibration(sequences(), self._token_counts)

    @cached_property
    def _token_counts(self) -> np.ndarray:
        """Count the first tokens of the stream, which are the same on every rank and hold no validation text."""
        sampler = self._data.sampler
        tokens = min(_COUNTED_TOKENS, sampler.tokens) if isinstance(sampler, GlobalSampler) else _COUNTED_TOKENS // 8
        (sequences,) = next(iter(self.loader(BatchPlan(max(tokens, self._data_flags.max_seq_length), True, 1, 1), 0)))
        ids = sequences.ids[Vocabulary.of(self.spec.tokenizer).is_ordinary[sequences.ids]]
        return np.bincount(ids, minlength=self.spec.config.vocab_size)

    def loader(self, plan: BatchPlan, rank: int) -> DataLoader:
        return self._data.loader(plan, rank)

    def collate(self, sequences: Sequences) -> Batch:
        return self._data.objective(sequences)

    def largest_batch(self, plan: BatchPlan) -> Batch:
        longest, count = self._data.longest, plan.most_sequences(self._data.longest)
        ids = np.resize(Vocabulary.of(self.spec.tokenizer).ordinary_ids, count * longest).astype(np.int64)
        return self.collate(Sequences(ids, np.full(count, longest), splitmix64(np.arange(count))))

    @property
    def corpus_tokens(self) -> float | None:
        return self._data.sampler.tokens if isinstance(self._data.sampler, GlobalSampler) else None

    def steps_for(self, epochs: float, plan: BatchPlan) -> int:
        assert isinstance(self._data.sampler, GlobalSampler)
        return self._data.sampler.steps_for(epochs, plan)

    def describe_data(self, plan: BatchPlan, steps: int | None) -> str:
        sampler, validation = self._data.sampler, self._data.validation
        size = "streamed"
        if isinstance(sampler, GlobalSampler):
            trained = sampler.tokens_in(steps or 0, plan)
            for source, fraction in zip(self._data.sources, sampler.shares, strict=True) if steps else ():
                warn_of_repeats(source.name, source.summary["text_tokens"], trained * fraction)
            size = f"{sampler.tokens:,} tokens" + (f", {trained / sampler.tokens:,.2f} epochs" if steps else "")
        held = f"{validation.documents:,} validation documents" if validation else "no validation"
        return f"{', '.join(split_sources(self._data_flags.dataset))}: {size}; {held}"

    def forward_options(self, step: int, fraction: float, validating: bool = False) -> dict[str, Any]:
        # The sample is drawn for the step, so that all its ranks and micro-steps use the same one.
        sampler, offset = self._vocabulary_sampler, uniform(splitmix64(self._seed, step, _SAMPLE_SALT))[0]
        width = window.current_window(self.spec.config, self._window_flags, step, fraction, for_export=validating)
        return {"window": width, "sample": sampler.sample(offset) if sampler else None}

    def is_validated_as_trained(self, step: int, fraction: float) -> bool:
        """It is not in an earlier phase, nor while training has an attention window that the export lacks."""
        trained, validated = (self.forward_options(step, fraction, x)["window"] for x in (False, True))
        return bool(trained == validated) and not self.phase(fraction)

    def held_out_batches(self, tokens: int) -> Iterator[Batch] | None:
        return self._data.validation.batches(tokens) if self._data.validation else None

    def validate(self, model: Any, ctx: DistContext, fraction: float) -> EvalResult:
        """An earlier phase has a series of its own, such as `val_causal_loss`, and never gives the best model."""
        validation = self._data.validation
        assert validation
        tokens = tokens_at_once(ctx.device, self.spec.config.vocab_size, self.objective)
        batches = (self.for_validation(x, fraction) for x in validation.batches(tokens, ctx.data_rank, ctx.data_size))
        scores = mean_scores(*ctx.sum(summed_scores(model, batches)))
        if phase := self.phase(fraction):
            return EvalResult({f"val_{phase}_{name}": value for name, value in scores.items()}, math.inf)
        nearest = np.argsort(np.abs(validation.lengths - _EXAMPLE_LENGTH), kind="stable")
        examples = self._examples(model, validation.batch(nearest[:_EXAMPLES]))
        return EvalResult({f"val_{name}": value for name, value in scores.items()}, scores["loss"], examples)

    def for_validation(self, batch: Batch, fraction: float) -> Batch:
        """Fit a held-out batch to the objective at `fraction` of the run."""
        return batch

    def _examples(self, model: Any, batch: Batch) -> Examples:
        guesses, decode = model(batch, predict=True)[1].cpu().numpy(), self.spec.tokenizer.decode
        examples = []
        for start, length in zip(starts_of(batch.lengths), batch.lengths, strict=True):
            end = start + min(length, 2 * _EXAMPLE_LENGTH)
            own = (batch.predicted >= start) & (batch.predicted < end)
            pairs = zip(batch.targets[own].tolist(), guesses[own].tolist(), strict=True)
            examples.append((decode(batch.ids[start:end].tolist()), [(decode([a]), decode([b])) for a, b in pairs]))
        return examples

    @classmethod
    def export(
        cls, folder: Path, spec: ModelSpec, weights: Mapping[str, Tensor], run: Path, state: TrainerState
    ) -> None:
        flags = RunDirectory(run).read_flags()
        config = window.exported_config(spec.config, flags.part(WindowFlags), state.step, state.furthest_share)
        if flags.rescale_export:
            config, weights = rescaled(config, weights)
        config = source_settings.with_own_dropout(config, is_off_by_recipe=flags.recipe == "fast" and not flags.dropout)
        super().export(folder, replace(spec, config=config), weights, run, state)
        source_settings.write_vectors(folder, config)


def summed_scores(model: Callable[..., Any], batches: Iterable[Batch]) -> list[float]:
    """Sum the loss, the right guesses and the predicted tokens."""
    loss = right = predicted = 0.0
    for batch in batches:
        batch_loss, guesses = model(batch, predict=True)
        loss += float(batch_loss)
        right += float(np.count_nonzero(guesses.cpu().numpy() == batch.targets))
        predicted += len(batch.targets)
    return [loss, right, predicted]


def mean_scores(loss: float, right: float, predicted: float) -> dict[str, float]:
    mean = loss / predicted if predicted else math.nan
    perplexity = math.inf if mean > _LARGEST_EXPONENT else math.exp(mean)
    return {"loss": mean, "perplexity": perplexity, "accuracy": right / max(1.0, predicted)}


def tokens_at_once(device: torch.device, vocabulary_size: int, objective: type[Objective]) -> int:
    """Choose a batch size that keeps the logits small. A sequence is never split, so a batch may be larger."""
    logits = 2**27 if device.type == "cuda" else 2**23
    return min(2**14 if device.type == "cuda" else 2**11, int(logits / vocabulary_size / objective.validated_fraction))
