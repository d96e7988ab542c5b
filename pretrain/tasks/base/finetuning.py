"""A fine-tuning task puts a new head on a stored model, and trains both on labelled items.

A subclass names its classes and scores itself. Unless it says otherwise, each target is one of the data's labels.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from loguru import logger
from torch import Tensor

from pretrain import files
from pretrain.batch import Batch
from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.config.batch import BatchPlan
from pretrain.config.finetune_flags import FinetuneFlags, LabelledFlags, default_lr
from pretrain.config.flags import ModelOverrides
from pretrain.config.paths import absolute_if_local
from pretrain.data.labelled.classes import ClassReader, require_known
from pretrain.data.labelled.dataset import identity_of, read_labelled
from pretrain.data.labelled.examples import EpochLoader, Examples, TextEncoder
from pretrain.data.labelled.items import Item, ItemReader, LabelledData
from pretrain.data.reading.text_column import listed_columns
from pretrain.distributed.context import DistContext
from pretrain.errors import UsageError
from pretrain.experiment import layout
from pretrain.model.heads.classifier import Classifier, SequenceClassifier, fit_to_padded_path, output_layer
from pretrain.model.loading import hf_models, model_init
from pretrain.model.loading.model_init import ModelSpec
from pretrain.model.loading.pretrained import StoredModel
from pretrain.tasks.base import EvalResult, Task
from pretrain.tasks.base.prediction import LogitsPredictor, TaskPredictor, labels_of

# With fewer steps than this, a new head has hardly begun to learn.
_ENOUGH_STEPS, _MOST_EPOCHS = 300, 20
VALIDATION_TOKENS = 2048
# A config can't be without labels. These are the ones that transformers assumes, and doesn't save.
NO_LABELS = ["LABEL_0", "LABEL_1"]
# This is small enough that the loss only settles ties in the main metric.
_LOSS_WEIGHT = 1e-9
# A main metric has clearly fallen when neither an untrained head's luck nor the noise of few items explains it.
_LEAST_LEEWAY, _STANDARD_ERRORS = 0.2, 4
# A model's config records this in its inputs. Version 1, which recorded none, read a CoNLL line as its first field and
# its last, always made a new head, and trained a tagger on first pieces only. Its runs resume in that way.
_VERSION = 2

LogitsOf = Callable[[Sequence[Item]], Tensor]


class Finetuning(Task):
    auto_class = "AutoModelForSequenceClassification"
    load_best_model_at_end = True
    reader: ClassVar[type[ItemReader]] = ClassReader
    encoder: ClassVar[type[TextEncoder]] = TextEncoder
    module: ClassVar[type[Classifier]] = SequenceClassifier
    predictor: ClassVar[type[TaskPredictor]] = LogitsPredictor
    problem_type: ClassVar[str | None] = None
    item_noun: ClassVar[str] = "rows"
    has_labels: ClassVar[bool] = True  # each row of its output layer stands for one
    logged_metrics: ClassVar[tuple[str, ...]] = ("accuracy", "precision", "recall", "f1")
    compared_metrics: ClassVar[tuple[str, ...]] = ("accuracy", "f1")
    main_metric: ClassVar[str] = "f1"  # its highest value marks the best model

    def __init__(self, flags: FinetuneFlags, spec: ModelSpec, data: LabelledData) -> None:
        self.spec, self._data, self._flags, self.labels = spec, data, flags, labels_of(spec.config)
        self._seed, self._source, self._random_init = flags.seed, str(flags.init_from), flags.random_init
        self._new_head = is_version_1(spec.config) or flags.new_head
        encoder = self.encoder(spec.tokenizer, spec.config, flags.max_seq_length)
        self._training = self.training_examples(encoder, data.training)
        data = self._data  # which is known in full only now, if it is streamed
        self._validation = encoder.encode(data.validation, self.targets(data.validation))
        encoder.warn_of_truncation()
        self.chance_loss = self.loss_of_guessing()
        self.data_identity, self.validation_identity = identity_of(data.training), identity_of(data.validation)
        self._report: dict[str, Any] = encoder.truncation_counts() | {"skipped": data.skipped}

    @classmethod
    def read(cls, flags: LabelledFlags, is_version_1: bool = False) -> LabelledData:
        return read_labelled(cls.reader.for_finetuning(flags, is_version_1))

    @classmethod
    def check_model(cls, stored: StoredModel, flags: FinetuneFlags, overrides: ModelOverrides) -> None:
        """Refuse a model that a new run can't start from."""
        config, head = stored.config, cls.auto_class.removeprefix("AutoModelFor")
        has_class = type(config) in getattr(transformers, cls.auto_class)._model_mapping
        if not has_class or (config.is_encoder_decoder and not head.endswith("Classification")):
            raise UsageError(
                f"{stored.what} is a {config.model_type} model, for which transformers has no {cls.auto_class} that "
                f"--task {flags.task} can train; give an encoder, such as a BERT or a RoBERTa"
            )

    @staticmethod
    def adapted_tokenizer(tokenizer: Any) -> Any:
        """Return the tokenizer that a new run trains with and exports, given the stored model's."""
        return tokenizer

    def training_examples(self, encoder: TextEncoder, items: Sequence[Item]) -> Examples:
        return encoder.encode(items, self.targets(items))

    def targets(self, items: Sequence[Item]) -> np.ndarray:
        """Return a target for each predicted position of the items."""
        ids = self.spec.config.label2id
        require_known(items, ids, "the run's model")
        return np.array([ids[label] for item in items for label in item.labels], np.int64)

    @staticmethod
    def loss(logits: Tensor, targets: Tensor) -> Tensor:
        """Return the loss, summed over the targets."""
        return F.cross_entropy(logits, targets, reduction="sum")

    def loss_of_guessing(self) -> float:
        targets = torch.from_numpy(self._validation.targets)
        return float(self.loss(torch.zeros(len(targets), len(self.labels)), targets)) / self._validation.num_targets

    @abstractmethod
    def scores(self, items: Sequence[Item], logits: np.ndarray) -> dict[str, Any]:
        """Score the validation items. The result holds `logged_metrics`, and is what `finetune` returns."""

    @staticmethod
    @abstractmethod
    def predictions(items: Sequence[Item], logits_of: LogitsOf, labels: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Yield the line that `predict` writes for each item."""

    @classmethod
    def recognises(cls, config: Any) -> bool:
        """Tell whether a stored model was fine-tuned for this task."""
        picks_one = config.num_labels > 1 and config.problem_type in (None, "single_label_classification")
        return cls.has_head(config) and picks_one

    @classmethod
    def has_head(cls, config: Any) -> bool:
        return any(name.endswith(cls.auto_class.removeprefix("AutoModel")) for name in config.architectures or ())

    @classmethod
    def reads_pairs(cls, text_columns: Sequence[str]) -> bool:
        return len(text_columns) == 2

    @classmethod
    def recorded_inputs(cls, config: Any, items: Sequence[Item], flags: FinetuneFlags) -> dict[str, Any]:
        """Return what a new run's config must remember of the training items, for its resumes and exports."""
        return {}

    @classmethod
    def new_spec(
        cls, stored: StoredModel, flags: FinetuneFlags, overrides: ModelOverrides, data: LabelledData
    ) -> ModelSpec:
        """Describe the model of a new run: the stored one, with a head for the data."""
        if not flags.random_init:
            stored.settle_path(cls.auto_class)
        config, length = stored.config, stored.max_length(overrides.max_seq_length)
        spec = model_init.adopt(config, cls.adapted_tokenizer(stored.tokenizer), flags, overrides, length)
        fit_to_padded_path(config, spec.tokenizer, cls.reads_pairs(data.text_columns))
        config.id2label = dict(enumerate(data.labels))
        config.label2id = {label: number for number, label in config.id2label.items()}
        config.problem_type = cls.problem_type
        inputs = {"text_columns": list(data.text_columns), "max_seq_length": length, "version": _VERSION}
        setattr(config, layout.INPUTS, inputs | cls.recorded_inputs(config, data.training, flags))
        values: dict[str, Any] = {"lr": default_lr(config.hidden_size) if overrides.lr is None else overrides.lr}
        if flags.label_names:
            values["label_names"] = absolute_if_local(flags.label_names)
        return replace(spec, flag_values=spec.flag_values | values)

    def build_model(self) -> Classifier:
        loss = _balanced(self._training.targets, len(self.labels)) if self._flags.class_weights else self.loss
        return self.module(hf_models.empty_model(self.spec.config, self.auto_class), loss)

    def init_weights(self) -> Iterable[tuple[str, Tensor]]:
        torch.manual_seed(self._seed)
        if self._random_init:
            model = hf_models.new_model(self.spec.config, self.auto_class)
            self.init_output_bias(model)
        else:
            stored = StoredModel(self._source, any_kind=True)
            model, _ = stored.load_for_training(self.auto_class, self.spec.config)
            self._init_output_layer(model, stored)
        return [(name, weight.data) for name, weight in model.named_parameters()]

    def init_output_bias(self, model: Any) -> None:
        """Set the bias of a new output layer, which otherwise starts at zero."""

    def _init_output_layer(self, model: Any, stored: StoredModel) -> None:
        """Start each label's row anew, unless the stored model was fine-tuned for a label of that name."""
        layer = output_layer(model)
        if not self.has_labels and self.has_head(stored.config) and not self._new_head:
            logger.info(f"{stored.what} has a head for this task, which is kept")
            return
        # The stored layer has been loaded if it has as many labels, though they may mean other things.
        layer.weight.data.normal_(std=getattr(self.spec.config, "initializer_range", 0.02))
        if layer.bias is not None:
            layer.bias.data.zero_()
        self.init_output_bias(model)
        if not any(name.endswith("Classification") for name in stored.config.architectures or ()):
            return
        if self._new_head or not self.recognises(stored.config):
            reason = "as --new_head and `compare` ask" if self._new_head else "since that was for another task"
            logger.info(f"{stored.what} has a head, which is replaced by a new one, {reason}")
            return
        rows = self.matching_rows(labels_of(stored.config))
        if rows:
            for name, values in self.stored_head(stored).items():
                getattr(layer, name).data[list(rows)] = values[list(rows.values())]
        groups = {
            "kept for": [self.labels[row] for row in rows],
            "new for": [label for row, label in enumerate(self.labels) if row not in rows],
            "dropped for": [label for row, label in enumerate(labels_of(stored.config)) if row not in rows.values()],
        }
        outcome = "; ".join(f"{fate} {listed_columns(labels)}" for fate, labels in groups.items() if labels)
        logger.info(f"{stored.what} has a head. Its rows are {outcome}")

    def matching_rows(self, stored_labels: list[str]) -> dict[int, int]:
        """Map each label's id to that of the stored model's label with its name, if need be in another case."""
        exact = {label: row for row, label in enumerate(stored_labels)}
        # transformers calls a label without a name LABEL_0.
        alike = {x.removeprefix("LABEL_").casefold(): row for x, row in exact.items() if x not in self.labels}
        found = (exact.get(label, alike.get(label.casefold())) for label in self.labels)
        return {row: stored_row for row, stored_row in enumerate(found) if stored_row is not None}

    def stored_head(self, stored: StoredModel) -> dict[str, Tensor]:
        """Return the weight of the stored model's output layer, and its bias if it has one."""
        return dict(output_layer(stored.load(self.auto_class)).state_dict())

    def loader(self, plan: BatchPlan, rank: int) -> EpochLoader:
        return EpochLoader(self._training.lengths, self._seed, plan, rank)

    def collate(self, sequences: np.ndarray) -> Batch:
        return self._training.batch(sequences)

    def largest_batch(self, plan: BatchPlan) -> Batch:
        return self.collate(self._training.longest(plan.micro_batch_size))

    def steps_for(self, epochs: float, plan: BatchPlan) -> int:
        return max(1, math.ceil(round(epochs * math.ceil(len(self._training) / plan.per_step), 6)))

    def default_flags(self, plan: BatchPlan) -> dict[str, Any]:
        steps = self.steps_for(1, plan)
        epochs = max(FinetuneFlags.epochs or 0, min(_MOST_EPOCHS, math.ceil(_ENOUGH_STEPS / steps)))
        return {"eval_every": steps, "epochs": epochs}

    def describe_data(self, plan: BatchPlan, steps: int | None) -> str:
        data, epochs = self._data, (steps or 0) / self.steps_for(1, plan)
        columns = f" in {' and '.join(map(repr, data.text_columns))}" if data.text_columns else ""
        labels = f", {len(data.labels):,} labels" if self.has_labels and len(data.labels) > 1 else ""
        return (
            f"{len(data.training):,} {self.item_noun}{columns}{labels}, {epochs:.3g} epoch(s); "
            f"{len(data.validation):,} to validate on"
        )

    def validate(self, model: Any, ctx: DistContext, fraction: float) -> EvalResult:
        logits = self._validation_logits(model, ctx)
        loss = self.loss(torch.from_numpy(logits), torch.from_numpy(self._validation.targets))
        return self._result(float(loss / self._validation.num_targets), self.scores(self._data.validation, logits))

    def _validation_logits(self, model: Any, ctx: DistContext) -> np.ndarray:
        examples = self._validation
        own = [
            (examples.target_indices(group), model(examples.batch(group), predict=True).cpu().numpy())
            for group in own_groups(examples.groups(VALIDATION_TOKENS), ctx)
        ]
        logits = np.empty((len(examples.targets), own[0][1].shape[1]), np.float32)
        for part in ctx.all_gather(own):
            for indices, values in part:
                logits[indices] = values
        return logits

    def _result(self, loss: float, scores: dict[str, Any]) -> EvalResult:
        self._report |= scores | {"loss": loss if math.isfinite(loss) else None}
        metrics = {"val_loss": loss} | {f"val_{name}": scores[name] for name in self.logged_metrics}
        leeway = max(_LEAST_LEEWAY, _STANDARD_ERRORS / math.sqrt(len(self._data.validation)))
        return EvalResult(metrics, _LOSS_WEIGHT * loss - scores[self.main_metric], leeway=leeway)

    def save_model(self, folder: Path, weights: Mapping[str, Tensor], run: Path, state: TrainerState) -> None:
        """A model is saved only right after it is validated, so the last scores are its own."""
        files.write_json(folder / layout.SCORES, self._report | {"step": state.step})  # which the card reads
        super().save_model(folder, weights, run, state)


def _balanced(targets: np.ndarray, classes: int) -> Callable[[Tensor, Tensor], Tensor]:
    """Weigh the classes as scikit-learn's `balanced` does. The weights' mean over the data is one.

    The sum is divided by the step's count of targets, as without weights, so any split of a step gives one gradient.
    """
    counts = np.bincount(targets, minlength=classes)
    weights = torch.from_numpy(len(targets) / (np.count_nonzero(counts) * np.maximum(counts, 1))).float()
    on_device = cache(weights.to)
    return lambda logits, targets: F.cross_entropy(logits, targets, on_device(logits.device), reduction="sum")


def is_version_1(config: Any) -> bool:
    return "version" not in getattr(config, layout.INPUTS)


def own_groups(groups: list[np.ndarray], ctx: DistContext) -> list[np.ndarray]:
    """Deal out the validation batches. Empty ones make every rank call the model equally often."""
    return (groups + [groups[0][:0]] * (-len(groups) % ctx.data_size))[ctx.data_rank :: ctx.data_size]
