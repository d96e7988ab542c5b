"""What the loop trains. Pretraining and fine-tuning differ only in this."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from pretrain.batch import Batch
from pretrain.config.batch import Split
from pretrain.config.flags import Flags
from pretrain.data.order import Feed
from pretrain.model.packed_model import PackedModel
from pretrain.model.packing import Manner
from pretrain.training.ranks import Ranks


@dataclass(frozen=True)
class Scores:
    row: dict[str, float]  # val_loss and the like
    to_lower: float  # decides the best model
    guesses: list[tuple[str, list[tuple[str, str]]]] = field(default_factory=list)


class Task(ABC):
    flags: Flags  # as the model and the data have settled them
    tokenizer: Any
    config: Any
    data_identity: str
    validation_identity: str | None  # None without validation data
    # Its head is new, so the first weights aren't worth a score or a checkpoint; and model/ is the best one.
    is_finetuning = False

    @abstractmethod
    def blank_model(self) -> PackedModel: ...

    @abstractmethod
    def first_weights(self) -> Iterable[tuple[str, Tensor]]: ...

    @abstractmethod
    def feed(self, split: Split, rank: int) -> Feed: ...

    @abstractmethod
    def batch(self, sequences: Any) -> Batch:
        """From one of the feed's micro-batches."""

    @abstractmethod
    def largest_batch(self, split: Split) -> Batch:
        """The micro-batch that needs the most memory."""

    @abstractmethod
    def steps_for(self, epochs: float, split: Split) -> int: ...

    @abstractmethod
    def describe_data(self, split: Split, steps: int | None) -> str:
        """A line for the summary. It may also warn of what such a run would do to this data."""

    @abstractmethod
    def validate(self, model: Any, split: Split, ranks: Ranks) -> Scores: ...

    @abstractmethod
    def write_model(self, folder: Path, weights: Mapping[str, Tensor], run: Path, step: int, share: float) -> None: ...

    def paced(self, flags: Flags, split: Split) -> Flags:
        """The flags, with the defaults that depend on the steps in an epoch."""
        return flags

    def manner(self, step: int, share: float, validating: bool = False) -> Manner:
        """How the model is run at `step`, with `share` of the run done."""
        return Manner(recompute=self.flags.gradient_checkpointing, compiled=self.flags.compile)
