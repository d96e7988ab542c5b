"""An evaluation reads and checks its data when it is made, and then scores any number of models on it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from pretrain.config.finetune_flags import PromptFlags
from pretrain.config.flags import DataFlags, ReadingFlags
from pretrain.config.paths import modules_in
from pretrain.config.spec import at_least, flag
from pretrain.errors import UsageError

if TYPE_CHECKING:
    from pretrain.model.loading.pretrained import StoredModel

NAMES = tuple(name for name in modules_in("inference/evaluation") if name != "base")
_COMMON_FLAGS = ("task", "dataset", "encoding", "columns", "max_bad_records", "max_seq_length", "device", "cache_dir")


@dataclass(frozen=True)
class EvaluateFlags(PromptFlags, ReadingFlags):
    """Evaluation"""

    task: str | None = flag(None, "What to measure; else the language model's loss.", choices=NAMES)
    text_pair_column: str | None = flag(None, "Column of a pair's second text, which is the bad one of a minimal pair.")
    label_column: str | None = flag(None, "Column of a pair's similarity score; found if unambiguous.")
    max_seq_length: int | None = flag(None, "Else the model's own, or up to 512.", at_least(4))
    max_validation_documents: int = flag(
        DataFlags.max_validation_documents, "Without --task, at most this many are scored, as in training.", at_least(1)
    )
    dimensions: int | None = flag(None, "Keep only a vector's first ones, as for a Matryoshka model.", at_least(1))
    reranker: str | None = flag(None, "A cross-encoder that reranks the first results of a search.")
    rerank_top: int = flag(100, "How many results it reranks.", at_least(1, up_to=10_000))
    device: str = flag("auto", "cpu, cuda or cuda:N; auto takes a GPU if there is one.")
    cache_dir: str | None = flag(None, "Token cache; else $PRETRAIN_CACHE, else ~/.cache/pretrain.")


class Evaluation(ABC):
    metrics: ClassVar[tuple[str, ...]]  # the main one comes first
    own_flags: ClassVar[tuple[str, ...]] = ()

    identity: str  # changes with the data

    def __init__(self, flags: EvaluateFlags) -> None:
        self.flags = flags

    @classmethod
    def check_given(cls, task: str, given: Iterable[str]) -> None:
        """Refuse the flags that this evaluation would ignore, and the lack of data."""
        for name in given:
            if name not in (*_COMMON_FLAGS, *cls.own_flags):
                raise UsageError(f"--task {task} takes no --{name}; leave it out")
        if "dataset" not in given:
            raise UsageError(f"--dataset is missing; name the data of --task {task}")

    @abstractmethod
    def check(self, model: "StoredModel") -> None:
        """Refuse a model that can't be scored, without loading its weights."""

    @abstractmethod
    def run(self, model: "StoredModel", device: str) -> dict[str, Any]:
        """Score a model that has passed `check`. The result holds `metrics`."""
