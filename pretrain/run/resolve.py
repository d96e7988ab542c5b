"""A run is resolved once, into a frozen spec. `train` and `plan` resolve it alike, from real or estimated facts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from loguru import logger

from pretrain.config import checks, deepspeed_file
from pretrain.config.batch import BatchPlan
from pretrain.config.flags import Flags, ScheduleFlags
from pretrain.distributed import hardware
from pretrain.distributed.context import DistContext
from pretrain.errors import UsageError
from pretrain.run.starts import Start
from pretrain.training.schedule import Schedule


@dataclass(frozen=True)
class RunSpec:
    """Recipes, sizes and scaling rules are applied. It doesn't say what was typed, or where the run came from."""

    flags: Flags
    split: BatchPlan
    dtype: str
    ds_template: dict[str, Any]
    schedule: Schedule


@dataclass(frozen=True)
class Devices:
    """The least able machine of a job decides these."""

    kind: torch.device
    ranks: int  # the data-parallel ones
    precisions: list[str]  # the native ones
    gpu_memory: int | None

    @classmethod
    def of(cls, ctx: DistContext) -> "Devices":
        own = hardware.native_precisions(ctx.device), hardware.gpu_memory(ctx.device) or 0
        precisions, memories = zip(*ctx.all_gather(own), strict=True)
        common = [name for name in precisions[0] if all(name in theirs for theirs in precisions)]
        return cls(ctx.device, ctx.data_size, common, min(memories) or None)


class Subject(Protocol):
    """A spec depends on this much of the model and the data. A task is one."""

    @property
    def flag_values(self) -> Mapping[str, Any]: ...

    @property
    def weight_count(self) -> int: ...

    @property
    def corpus_tokens(self) -> float | None: ...

    def steps_for(self, epochs: float, plan: BatchPlan) -> int: ...

    def default_flags(self, plan: BatchPlan) -> Mapping[str, Any]: ...


def check_early(start: Start, devices: Devices) -> None:
    """Refuse a precision or a batch that can't be had, before any text is tokenised."""
    _dtype(start, devices)
    if start.knows_length_of_sequences:
        with deepspeed_file.naming_keys(start.ds_file.keys):
            start.batch_plan(start.flags, devices.ranks)


def resolve(start: Start, subject: Subject, devices: Devices) -> RunSpec:
    with deepspeed_file.naming_keys(start.ds_file.keys):
        flags = start.fitted(replace(start.flags, **subject.flag_values), subject, devices)
        split = start.batch_plan(flags, devices.ranks)
    is_refitted = flags.ds_config != start.flags.ds_config
    template = deepspeed_file.read_ds_config(flags.ds_config) if is_refitted else start.ds_file.template
    checks.check_combinations(flags, deepspeed_file.zero_stage(template))
    flags = start.with_defaults(flags, subject.default_flags(split))
    flags = start.with_steps(flags, lambda epochs: subject.steps_for(epochs, split))
    warmup_start, warmup_end = start.warmup_span(flags.part(ScheduleFlags))
    schedule = Schedule(flags.part(ScheduleFlags), warmup_end, start.ds_file.scheduler, warmup_start)
    if (dtype := _dtype(start, devices)) not in devices.precisions:
        logger.warning("This CPU only emulates bf16, which can be ten times slower; --dtype fp32 is native")
    return RunSpec(flags, split, dtype, template, schedule)


def _dtype(start: Start, devices: Devices) -> str:
    try:
        return hardware.choose_dtype(start.dtype, devices.precisions, devices.kind)
    except UsageError:
        if not (key := start.ds_file.keys.get("dtype")):
            raise
        raise UsageError(
            f"In --ds_config {start.flags.ds_config}, {key} asks for {start.dtype}, which needs hardware that this job "
            'lacks; write "auto" there'
        ) from None
