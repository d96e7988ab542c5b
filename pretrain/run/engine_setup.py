"""Set-up leads from a run's spec and task to an engine that is ready for its next step. It writes nothing."""

from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from loguru import logger

from pretrain.backend import cpu_adam
from pretrain.backend.engine import Engine
from pretrain.backend.shards import SavedState
from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.config import deepspeed_file
from pretrain.config.batch import BatchPlan
from pretrain.config.flags import EngineFlags
from pretrain.distributed import hardware
from pretrain.distributed.context import DistContext
from pretrain.model import kernels
from pretrain.model.packing import ForwardOptions, fixed_shape_for
from pretrain.run.resolve import RunSpec
from pretrain.tasks.base import Task
from pretrain.training import auto_compile
from pretrain.training.auto_microbatch import engine_that_fits


def ready_engine(
    spec: RunSpec, task: Task, checkpoint: Path | None, state: TrainerState, torch_adam: bool, ctx: DistContext
) -> tuple[Engine, BatchPlan]:
    """Return the engine with the checkpoint's state, or else the task's first weights, and the split that fits."""
    flags, template = spec.flags, spec.ds_template
    share = ctx.on_main if task.fits_first_weights else ctx.local_main_first
    saved, weights = (SavedState(checkpoint), None) if checkpoint else (None, share(task.init_weights))
    chosen = kernels.for_device(ctx.device).checked(task.spec.config, ctx.device, hardware.TORCH_TYPES[spec.dtype])

    def make(plan: BatchPlan) -> Engine:
        model = task.build_model()
        compiler = auto_compile.compiler_for(flags, plan, deepspeed_file.zero_stage(template), chosen)
        model.options = ForwardOptions(recompute=flags.gradient_checkpointing, compiler=compiler, kernels=chosen)
        if flags.fixed_shapes:
            largest = task.largest_batch(plan)
            model.options = replace(model.options, fixed_shape=fixed_shape_for(largest.num_tokens, largest.num_targets))
        values: dict[str, Any] = {"lr": flags.lr, "dtype": spec.dtype, "torch_adam": torch_adam}
        config = deepspeed_file.filled_in(template, flags.part(EngineFlags), plan, bucket=model.weight_count, **values)
        # A run keeps each weight with the optimizer whose state it has.
        by_muon = [] if flags.optimizer != "muon" else saved.by_muon() if saved else model.matrices
        return Engine(model, config, ctx, by_muon, timedelta(minutes=flags.timeout_minutes))

    engine, plan = engine_that_fits(make, task, spec.split, flags.max_seq_length, ctx)
    if saved:
        engine.restore(saved, state.step, state.skipped_steps, state.loss_scaler)
    else:
        engine.load(weights or ())
    return engine, plan


def needs_torch_adam(spec: RunSpec, ctx: DistContext) -> bool:
    """DeepSpeed's CPU Adam serves an offloaded optimizer, if every machine can build it."""
    template = spec.ds_template
    if spec.flags.optimizer == "muon" or deepspeed_file.asks_for_torch_adam(template):
        return True
    if not deepspeed_file.offloads(template):
        return True
    problem = next(filter(None, ctx.all_gather(ctx.local_main_first(cpu_adam.problem))), None)
    if problem:
        logger.warning(f"DeepSpeed's CPU Adam can't be used: {problem}. torch's Adam takes its place, still offloaded")
    return bool(problem)
