"""A task is made for a new model, which the flags describe, or for the model that a run has stored."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from pretrain import tasks
from pretrain.config.finetune_flags import FinetuneFlags, LabelledFlags
from pretrain.config.flags import DataFlags, Flags, ModelFlags, ModelOverrides
from pretrain.data.masking import require_mask_token
from pretrain.data.reading import Corpus
from pretrain.data.sources import tokenizer_for
from pretrain.data.tokenization import Vocabulary
from pretrain.errors import UsageError
from pretrain.experiment.directory import RunDirectory
from pretrain.model.adaptation import positions
from pretrain.model.architectures import architecture_named
from pretrain.model.loading import hf_models, model_init
from pretrain.model.loading.model_init import ModelSpec
from pretrain.model.loading.pretrained import StoredModel
from pretrain.tasks.base import Task
from pretrain.tasks.base.finetuning import Finetuning, is_version_1


class TaskMaker(Protocol):
    def new(self, flags: Flags, overrides: ModelOverrides) -> Task: ...

    def stored(self, flags: Flags, run: RunDirectory) -> Task: ...


@dataclass(frozen=True)
class PretrainingMaker:
    corpora: Callable[[], list[Corpus]]

    def new(self, flags: Flags, overrides: ModelOverrides) -> Task:
        if flags.init_from:
            return self._task(flags, model_init.from_pretrained(flags, overrides, self.corpora()))
        tokenizer = tokenizer_for(flags.part(DataFlags), self.corpora())
        if not architecture_named(str(flags.arch)).causal:
            require_mask_token(Vocabulary.of(tokenizer))  # before the config, which needs its pad token
        config = hf_models.new_config(flags.part(ModelFlags), tokenizer, flags.max_seq_length)
        return self._task(flags, ModelSpec(config, tokenizer))

    def stored(self, flags: Flags, run: RunDirectory) -> Task:
        self.corpora()  # a missing corpus is refused first
        return self._task(flags, _next_phase(model_init.from_run(run, flags.tokenizer), run.read_flags(), flags))

    def _task(self, flags: Flags, spec: ModelSpec) -> Task:
        task: Task = tasks.pretraining_task(spec.config)(replace(flags, **spec.flag_values), spec, self.corpora())
        return task


@dataclass(frozen=True)
class FinetuningMaker:
    kind: type[Finetuning]

    def new(self, flags: Flags, overrides: ModelOverrides) -> Task:
        assert isinstance(flags, FinetuneFlags)
        data, stored = self.kind.read(flags.part(LabelledFlags)), StoredModel(str(flags.init_from), any_kind=True)
        self.kind.check_model(stored, flags, overrides)
        spec = self.kind.new_spec(stored.checked(), flags, overrides, data)
        return self.kind(replace(flags, **spec.flag_values), spec, data)

    def stored(self, flags: Flags, run: RunDirectory) -> Task:
        assert isinstance(flags, FinetuneFlags)
        spec = model_init.from_run(run)
        return self.kind(flags, spec, self.kind.read(flags.part(LabelledFlags), is_version_1(spec.config)))


def _next_phase(spec: ModelSpec, before: Flags, flags: Flags) -> ModelSpec:
    """Apply what a fork changes about its parent's model. A resume changes nothing."""
    if flags.dropout != before.dropout:
        hf_models.with_dropout(spec.config, flags.dropout)
    if flags.max_seq_length <= (longest := hf_models.longest_input(spec.config)):
        return spec
    # A longer table of learned positions would have no optimizer state.
    is_rotary = not positions.position_tables(spec.config)
    if not (is_rotary and flags.extend_positions):
        remedy = "add --extend_positions" if is_rotary else "start anew with --init_from and --extend_positions"
        raise UsageError(
            f"--max_seq_length {flags.max_seq_length} is beyond the parent's {longest} positions; {remedy}"
        )
    return replace(spec, config=positions.with_length(spec.config, flags.max_seq_length, "the parent"))
