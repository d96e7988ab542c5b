"""A workload is the parameters, tokens and FLOPs of one step, whichever ZeRO config runs it."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from loguru import logger

from pretrain.config.batch import BatchPlan
from pretrain.config.flags import DataFlags, Flags, ModelOverrides
from pretrain.data.tokenization import load_tokenizer
from pretrain.errors import UsageError
from pretrain.model.heads.language_model import LanguageModel
from pretrain.model.loading import hf_models, model_init
from pretrain.planning.flags import Machines, PlanOptions
from pretrain.planning.text import Text, judge_text

FP32_BYTES = 4
# ZeRO 3 keeps a gathered weight that is due again within `stage3_max_reuse_distance`, 1e9 weights there and back.
_MAX_KEPT_GATHERED = 500_000_000
_PERSISTENCE_THRESHOLD = 100_000  # the default of `stage3_param_persistence_threshold`
_MAX_DRAWS = 100_000
# Of the default tokenizer, so that the default plan needs no network.
_ROBERTA_VOCABULARY = 50265


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    matrices: dict[str, tuple[int, ...]]  # the shapes of all but the embeddings, the output head, biases and norms
    in_small_tensors: int  # which ZeRO 3 gathers once a step
    largest_tensor: int
    tensors: int
    vocabulary: int
    is_causal: bool

    @property
    def in_matrices(self) -> int:
        return sum(map(math.prod, self.matrices.values()))


@dataclass(frozen=True)
class _SizedTokenizer:
    """This is as much of a tokenizer as a model's config depends on."""

    size: int
    bos_token_id = 0
    pad_token_id = 1
    eos_token_id = 2
    model_input_names = ("input_ids",)

    def get_vocab(self) -> dict[str, int]:
        return {"last": self.size - 1}


@dataclass(frozen=True)
class PlannedTask:
    """It stands in for a run's task, with estimates in place of the tokenised corpus."""

    model: ModelSize
    flag_values: dict[str, Any]
    text: Text

    @classmethod
    def of(cls, flags: Flags, overrides: ModelOverrides, options: PlanOptions) -> "PlannedTask":
        model, values = _size_model(flags, overrides)
        return cls(model, values, judge_text(replace(flags, **values), options))

    @property
    def weight_count(self) -> int:
        return self.model.parameters

    @property
    def corpus_tokens(self) -> float | None:
        return self.text.tokens

    def steps_for(self, epochs: float, plan: BatchPlan) -> int:
        if not self.text.tokens:
            raise UsageError("--epochs needs the corpus's size; give --corpus_tokens, as `pretrain prepare` prints it")
        return math.ceil(epochs * self.text.tokens / self.text.tokens_per_step(plan))

    def default_flags(self, plan: BatchPlan) -> dict[str, Any]:
        return {}


def _size_model(flags: Flags, overrides: ModelOverrides) -> tuple[ModelSize, dict[str, Any]]:
    """Return the model's size, and the flags that --init_from settles."""
    if flags.teacher:
        logger.warning("The plan leaves out the weights and the forward pass of --teacher")
    with hf_models.quiet_transformers():
        if flags.init_from:
            spec = model_init.planned(flags, overrides)
            config, values = spec.config, spec.flag_values
        else:
            values, config = {}, hf_models.new_config(flags, _tokenizer(flags), flags.max_seq_length)
        with torch.device("meta"):
            model = LanguageModel(hf_models.empty_model(config))
    counts = {name: math.prod(shape) for name, shape in model.shapes.items()}
    size = ModelSize(
        parameters=model.weight_count,
        matrices={name: model.shapes[name] for name in model.matrices},
        in_small_tensors=sum(count for count in counts.values() if count <= _PERSISTENCE_THRESHOLD),
        largest_tensor=max(counts.values()),
        tensors=len(counts),
        vocabulary=config.vocab_size,
        is_causal=hf_models.is_causal(config),
    )
    return size, values


def _tokenizer(flags: DataFlags) -> Any:
    if flags.new_tokenizer:
        return _SizedTokenizer(flags.vocab_size)
    if flags.tokenizer == Flags.tokenizer:
        return _SizedTokenizer(_ROBERTA_VOCABULARY + (flags.add_tokens or 0))
    tokenizer = load_tokenizer(str(flags.tokenizer))
    return _SizedTokenizer(len(tokenizer) + flags.add_tokens) if flags.add_tokens else tokenizer


@dataclass(frozen=True)
class Zero:
    stage: int
    offloads: bool


@dataclass(frozen=True)
class Workload:
    flags: Flags
    model: ModelSize
    text: Text
    split: BatchPlan
    dtype: str
    machines: Machines

    @property
    def width(self) -> int:
        """A weight, gradient or activation takes this many bytes."""
        return FP32_BYTES if self.dtype == "fp32" else 2

    def has_flat_step(self, zero: Zero) -> bool:
        return zero.stage == 1 and self.flags.tensor_parallel == 1

    @property
    def sum_width(self) -> int:
        """The flat step's gradient takes this many bytes, in memory and between ranks."""
        return FP32_BYTES if self.machines.is_cpu or self.split.accumulation > 1 else self.width

    @property
    def own_matrices(self) -> float:
        return self.model.in_matrices / self.flags.tensor_parallel

    @property
    def own_parameters(self) -> float:
        """One rank has this many parameters after tensor parallelism, and before ZeRO shards them."""
        return self.model.parameters - self.model.in_matrices + self.own_matrices

    @property
    def kept_gathered(self) -> float:
        return min(self.own_parameters, _MAX_KEPT_GATHERED)

    def num_shards(self, zero: Zero) -> int:
        """Return the number of ranks over which the optimizer's state is sharded."""
        return self.split.ranks if zero.stage else 1

    @property
    def predicted_fraction(self) -> float:
        """This share of the tokens is predicted, on average over the run."""
        causal = 1.0 if self.model.is_causal else self.flags.causal_fraction
        return causal + (1 - causal) * self.flags.mask_prob

    @property
    def peak_predicted_fraction(self) -> float:
        return 1.0 if self.flags.causal_fraction else self.predicted_fraction

    @property
    def tokens_per_step(self) -> float:
        return self.text.tokens_per_step(self.split)

    @property
    def layer_flops_per_step(self) -> float:
        """The layers' forward and backward passes take this many FLOPs, counted as for the metric `tflops`."""
        attention = 2 * self.flags.num_layers * self.flags.h_dim * self.text.attended_length
        return 6 * self.tokens_per_step * (self.model.in_matrices + attention)

    @property
    def flops_per_step(self) -> float:
        head = self.model.vocabulary * self.flags.h_dim * self.predicted_fraction
        return self.layer_flops_per_step + 6 * self.tokens_per_step * head

    def largest_batch(self) -> tuple[float, float]:
        """Return the tokens of the micro-batch that sets the memory peak, and the length that they attend to."""
        plan, longest = self.split, self.flags.max_seq_length
        size = plan.micro_batch_size
        if not self.machines.is_cpu:  # a GPU tries the worst case before its first step
            return plan.most_sequences(longest) * longest, longest
        if plan.by_tokens or size > _MAX_DRAWS:
            return self.tokens_per_step / plan.micro_batches, self.text.attended_length
        draws = min((self.flags.num_iterations or _MAX_DRAWS) * plan.micro_batches, _MAX_DRAWS // size)
        batches = np.random.default_rng(0).choice(self.text.lengths, (draws, size))
        largest = batches[batches.sum(1).argmax()]
        return float(largest.sum()), float(np.square(largest).sum() / largest.sum())
