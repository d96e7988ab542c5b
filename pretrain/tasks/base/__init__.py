"""The trainer knows a task through this interface alone."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.config.batch import BatchPlan
from pretrain.config.flags import Flags
from pretrain.data.sampler import DataLoader
from pretrain.distributed.context import DistContext
from pretrain.experiment import layout
from pretrain.experiment.card import CardText, model_card
from pretrain.model.loading.hf_models import empty_model, write_model
from pretrain.model.loading.model_init import ModelSpec
from pretrain.model.packed_model import PackedModel

# Validation's masked sentences, each with its pairs of the right token and the model's guess.
Examples = list[tuple[str, list[tuple[str, str]]]]


class MicroBatch(Protocol):
    """A task's batch can be of any type that its model takes. The trainer only counts it."""

    @property
    def num_tokens(self) -> int: ...

    @property
    def num_targets(self) -> int: ...


@dataclass(frozen=True)
class EvalResult:
    metrics: dict[str, float]  # val_loss and the like
    score: float  # the lowest is the best model's
    examples: Examples = field(default_factory=list)  # for TensorBoard
    leeway: float = math.inf  # a score that is this much above another is worse by more than chance


class Task(ABC):
    """A task owns its data, batches, loss, scores and export."""

    auto_class: ClassVar[str]  # transformers' class of the exported model
    card: ClassVar[CardText]
    # These two mean what they do in Hugging Face Trainer.
    eval_on_start = False
    load_best_model_at_end = False
    has_probe = False  # each checkpoint is scored on a few fixed batches, which takes a language model

    spec: ModelSpec
    chance_loss: float  # of a model that knows nothing; a loss far above it has diverged
    data_identity: str
    validation_identity: str | None  # None without validation data
    teacher_identity: str | None = None
    # Weights that are fitted to data round differently on each machine, so rank 0 makes them for all.
    fits_first_weights = False

    @property
    def flag_values(self) -> Mapping[str, Any]:
        """The model decides these flags."""
        return self.spec.flag_values

    @property
    def weight_count(self) -> int:
        with torch.device("meta"):
            return self.build_model().weight_count

    @property
    def corpus_tokens(self) -> float | None:
        """An epoch of pretraining has this many tokens, if they are counted."""
        return None

    @abstractmethod
    def build_model(self) -> PackedModel:
        """Make the module, with empty weights, whose forward pass gives a micro-batch's summed loss."""

    @abstractmethod
    def init_weights(self) -> Iterable[tuple[str, Tensor]]: ...

    @abstractmethod
    def loader(self, plan: BatchPlan, rank: int) -> DataLoader: ...

    @abstractmethod
    def collate(self, sequences: Any) -> MicroBatch:
        """Turn one of the loader's micro-batches into the model's input."""

    def for_phase(self, batch: Any, fraction: float) -> MicroBatch:
        """Fit a collated batch to the objective of the step that follows `fraction` of the run."""
        fitted: MicroBatch = batch
        return fitted

    def phase(self, fraction: float) -> str:
        """Name the objective at `fraction` of the run. Losses compare only within one phase."""
        return ""

    def note_progress(self, step: int, before: float, after: float) -> None:  # noqa: B027
        """Log what changes as `step` takes the run from one fraction to the next."""

    def is_validated_as_trained(self, step: int, fraction: float) -> bool:
        """Tell whether validation scores the model that is being trained. Only then does --patience count."""
        return True

    @abstractmethod
    def largest_batch(self, plan: BatchPlan) -> MicroBatch:
        """Make the micro-batch that needs the most memory."""

    @abstractmethod
    def steps_for(self, epochs: float, plan: BatchPlan) -> int: ...

    @abstractmethod
    def describe_data(self, plan: BatchPlan, steps: int | None) -> str:
        """Return a line for the summary, and warn of what such a run would do to this data."""

    @abstractmethod
    def validate(self, model: Any, ctx: DistContext, fraction: float) -> EvalResult:
        """Score the objective that is trained at `fraction` of the run."""

    def held_out_batches(self, tokens: int) -> Iterator[Any] | None:
        """Return a language model's validation text, if it has any, in the same batches every time."""
        return None

    def default_flags(self, plan: BatchPlan) -> dict[str, Any]:
        """Return the values of the flags whose defaults depend on the steps in an epoch."""
        return {}

    def accept(self, flags: Flags, plan: BatchPlan) -> None:  # noqa: B027
        """Take note of the resolved flags, and refuse a batch that the task can't learn from."""

    def lr_groups(self) -> dict[str, tuple[float, int]]:
        """Return the peak learning rate and the warm-up steps of each group of weights that has its own."""
        return {}

    def forward_options(self, step: int, fraction: float, validating: bool = False) -> dict[str, Any]:
        """Return the fields of ForwardOptions that the task sets at `step`, with `fraction` of the run done."""
        return {}

    def step_losses(self, forward: Callable[..., Tensor], batches: list[Any], ctx: DistContext) -> Iterator[Tensor]:
        """Yield each of this rank's micro-batches' summed loss. Its backward pass runs before the next is asked for.

        `forward(number, **options)` calls the model on that micro-batch, with the same dropout every time. A loss that
        spans the whole step may call it more than once, if all ranks do so alike.
        """
        return map(forward, range(len(batches)))

    def save_model(self, folder: Path, weights: Mapping[str, Tensor], run: Path, state: TrainerState) -> None:
        self.export(folder, self.spec, weights, run, state)

    @classmethod
    def export(
        cls, folder: Path, spec: ModelSpec, weights: Mapping[str, Tensor], run: Path, state: TrainerState
    ) -> None:
        """Write the weights as a stock model with its card. This needs no data, so any checkpoint will do."""
        write_model(folder, empty_model(spec.config, cls.auto_class), weights, spec.tokenizer)
        card = model_card(folder, run, state.step, cls.card, cls.auto_class)
        (folder / layout.CARD).write_text(card, "utf-8", "backslashreplace")
