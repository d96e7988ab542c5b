"""A new run takes its flags from the command line, its recipe and the scaling rules."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from pretrain.config import deepspeed_file, scaling, zero_choice
from pretrain.config.batch import BatchPlan, initial_plan
from pretrain.config.flags import BatchFlags, Flags, ModelOverrides, ScheduleFlags
from pretrain.config.levels import Request
from pretrain.run.starts.base import Start
from pretrain.training.schedule import warmup_steps

if TYPE_CHECKING:
    from pretrain.run.records import Records
    from pretrain.run.resolve import Devices, Subject
    from pretrain.run.task_makers import TaskMaker
    from pretrain.tasks.base import Task


@dataclass(frozen=True)
class New(Start):
    typed: Mapping[str, Any]  # those of the given values that no recipe or size gave

    @classmethod
    def of(cls, request: Request) -> "New":
        ds_file, request = deepspeed_file.read_with_flags(request)
        deepspeed_file.check_new_run(request, ds_file.template)
        flags = request.flags()
        return cls(flags, request.given, ds_file, request.typed).checked(knows_architecture=not flags.init_from)

    @property
    def overrides(self) -> ModelOverrides:
        return ModelOverrides.of(self.given)

    @property
    def knows_length_of_sequences(self) -> bool:
        return not self.flags.init_from

    def task(self, maker: "TaskMaker") -> "Task":
        return maker.new(self.flags, self.overrides)

    def fitted(self, flags: Flags, subject: "Subject", devices: "Devices") -> Flags:
        plan, memory = self.batch_plan(flags, devices.ranks), devices.gpu_memory
        steps_for = partial(subject.steps_for, plan=plan)
        values = scaling.for_length(flags, self.typed, plan, bool(memory), steps_for, subject.corpus_tokens)
        if memory and flags.fits_ds_config and "ds_config" not in self.given:
            values["ds_config"] = zero_choice.fastest_that_fits(flags, subject.weight_count, devices.ranks, memory)
        return replace(flags, **values)

    def batch_plan(self, flags: Flags, ranks: int) -> BatchPlan:
        return initial_plan(flags.part(BatchFlags), self.given, ranks, flags.max_seq_length)

    def with_defaults(self, flags: Flags, defaults: Mapping[str, Any]) -> Flags:
        return replace(flags, **{name: value for name, value in defaults.items() if self.given.get(name) is None})

    def warmup_span(self, flags: ScheduleFlags) -> tuple[int, int]:
        return 0, warmup_steps(flags)

    def record(self, records: "Records") -> None:
        records.create(with_checkpoint=False)
