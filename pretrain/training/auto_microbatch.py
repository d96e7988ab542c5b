"""Automatic micro-batching, as in Composer, halves the micro-batch until it fits the GPU, before the first step."""

from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
from loguru import logger

from pretrain.backend.engine import Engine
from pretrain.config.batch import BatchPlan
from pretrain.config.deepspeed_file import zero_stage
from pretrain.distributed.context import DistContext
from pretrain.distributed.determinism import lacks_deterministic_form
from pretrain.errors import RunFailed
from pretrain.tasks.base import Task

_SHARD_MORE = "a higher ZeRO stage such as --ds_config zero3_offload, more GPUs, or a smaller model"
_SAVE_MEMORY = f"--gradient_checkpointing, {_SHARD_MORE}"
# Ranks that run out of memory at the same place get there within this time of each other.
_STRAGGLER_WAIT = timedelta(minutes=2)


def tries_first(device: torch.device) -> bool:
    """A CPU that runs out of memory gets the process killed, so there is nothing to catch."""
    return device.type == "cuda"


def engine_that_fits(
    make: Callable[[BatchPlan], Engine], task: Task, plan: BatchPlan, max_seq_length: int, ctx: DistContext
) -> tuple[Engine, BatchPlan]:
    """Return an engine whose weights are yet to be loaded, and its plan. Each step's data is the same under any."""
    while True:
        try:
            engine = make(plan)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunFailed(
                f"The model and its optimizer are out of memory; try {_SHARD_MORE}"
            ).on_this_rank() from error
        try:
            if not tries_first(ctx.device) or _fits(engine, task, plan, max_seq_length, ctx):
                return engine, plan
        except RuntimeError as error:
            if not lacks_deterministic_form(error):
                raise
            # Only a stock model of another architecture can have such an operator, and all ranks meet it alike.
            operator = str(error).split()[0]
            logger.warning(f"This model's {operator} has no deterministic form, so a repeat will round differently")
            torch.use_deterministic_algorithms(False)
            engine.close()
            continue
        engine.close()
        smaller = plan.smaller(max_seq_length)
        if smaller is None:
            raise RunFailed(f"Out of memory even with {plan.as_flags()}; try {_SAVE_MEMORY}")
        logger.warning(f"The largest batch is out of memory with {plan.as_flags()}; trying {smaller.as_flags()}")
        plan = smaller


def _fits(engine: Engine, task: Task, plan: BatchPlan, max_seq_length: int, ctx: DistContext) -> bool:
    """Try a whole step, since the optimizer needs room too.

    A rank that runs out within a step leaves the others waiting in a collective. So the forward pass, which fills
    most of the memory, is first tried apart wherever it has no collectives.
    """
    batch, model = task.for_phase(task.largest_batch(plan), 0.0), engine.model
    model.options = replace(model.options, **task.forward_options(0, 1.0))

    def in_lockstep(work: Callable[[], object]) -> bool:
        return _all_have_room(work, ctx, _remedy(plan, max_seq_length))

    def step_fits(batch: Any) -> bool:
        targets = plan.micro_batches * batch.num_targets
        return in_lockstep(lambda: engine.step([batch] * plan.accumulation, targets, lr=0.0, seed=0))

    def largest_fits() -> bool:
        if ctx.size > 1 and zero_stage(engine.config) < 3 and ctx.tensor_size == 1:
            has_room = _has_room(lambda: engine.call(lambda: model.forward(batch)))
            if not all(ctx.all_gather(has_room)):
                return False
        return step_fits(batch)

    if not in_lockstep(lambda: engine.load((name, torch.zeros(shape)) for name, shape in model.shapes.items())):
        return False
    options = model.options
    # NCCL takes its buffers at a communicator's first use, outside torch's allocator, so a small step goes first.
    model.options = replace(options, compiler=None, fixed_shape=None)
    if ctx.size > 1 and not step_fits(task.largest_batch(BatchPlan(1, False, 1, 1))):
        return False
    # A run that may give up its compiler must also fit without it.
    model.options = replace(options, compiler=None)
    if options.compiler and options.compiler.is_optional and not largest_fits():
        return False
    model.options = options
    return largest_fits()


def _all_have_room(work: Callable[[], object], ctx: DistContext, remedy: str) -> bool:
    """Do work that holds collectives. Unless the ranks all fit or all run out, those no longer pair up."""
    fits = _has_room(work)
    uneven = RunFailed(f"The largest batch is out of memory on only some ranks; start again with {remedy}")
    try:
        verdicts = ctx.all_gather_floats([fits], None if fits else _STRAGGLER_WAIT)
    except RuntimeError:
        if fits:
            raise
        raise uneven.on_this_rank() from None
    if verdicts.any() != verdicts.all():
        raise uneven
    return fits


def _has_room(work: Callable[[], object]) -> bool:
    try:
        work()
    except torch.OutOfMemoryError:
        return False
    return True


def _remedy(plan: BatchPlan, max_seq_length: int) -> str:
    smaller = plan.smaller(max_seq_length)
    return f"{smaller.as_flags()}, which keeps each step's data" if smaller else _SAVE_MEMORY


def out_of_memory(plan: BatchPlan, max_seq_length: int, step: int) -> RunFailed:
    return RunFailed(f"Out of memory at step {step}; resume with {_remedy(plan, max_seq_length)}").on_this_rank()


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
