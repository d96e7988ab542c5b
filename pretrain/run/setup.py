"""Set-up leads from a job's config and task to an engine that is ready for its next step. It writes nothing."""

from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from loguru import logger

from pretrain.backend import cpu_adam, zero_choice
from pretrain.backend.engine import Engine
from pretrain.backend.shards import SavedState
from pretrain.checkpoint import checkpoints
from pretrain.checkpoint.recovery import ResumePoint
from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.config import checks, deepspeed_file, scaling
from pretrain.config.batch import BatchPlan, initial_plan, resumed_plan
from pretrain.config.flags import BatchFlags, DataFlags, EngineFlags, Flags, ScheduleFlags
from pretrain.data.sampler import DataLoader
from pretrain.data.tokenization import tokenizer_fingerprint
from pretrain.distributed import consistency, hardware
from pretrain.distributed.context import DistContext
from pretrain.errors import UsageError
from pretrain.experiment.directory import RunDirectory, RunMetadata
from pretrain.model import kernels
from pretrain.model.packing import ForwardOptions, fixed_shape_for
from pretrain.run import fork
from pretrain.run.job_config import JobConfig
from pretrain.tasks.base import Task
from pretrain.training import auto_compile
from pretrain.training.auto_microbatch import engine_that_fits
from pretrain.training.schedule import warmup_steps


@dataclass(frozen=True)
class Resumed:
    """This is the run that a job goes on from: its own, or a new fork's parent."""

    run: RunDirectory
    flags: Flags  # as last stored
    metadata: RunMetadata
    point: ResumePoint


class Setup:
    """It works out what the flags leave open, keeping what a resumed run has already worked out."""

    def __init__(self, job: JobConfig, resumed: Resumed | None, ctx: DistContext) -> None:
        self._job, self._resumed, self._ctx = job, resumed, ctx
        self._saved = resumed.point.state if resumed else None
        # `auto` is settled once for a run, and by the least able machine.
        by_rank = ctx.all_gather(hardware.native_precisions(ctx.device))
        native = [name for name in by_rank[0] if all(name in theirs for theirs in by_rank)]
        asked = resumed.metadata.dtype if resumed and job.flags.dtype == resumed.flags.dtype else job.flags.dtype
        try:
            self._dtype = hardware.choose_dtype(asked, native, ctx.device)
        except UsageError:
            if "dtype" not in job.ds_keys:
                raise
            raise UsageError(
                f"In --ds_config {job.flags.ds_config}, {job.ds_keys['dtype']} asks for {asked}, which needs hardware "
                'that this job lacks; write "auto" there'
            ) from None
        if resumed or not job.flags.init_from:
            with deepspeed_file.naming_keys(job.ds_keys):
                self._batch_plan(job.flags)  # a bad one is refused before any tokenising

    def settle(self, task: Task) -> tuple[Flags, RunMetadata]:
        """Return the flags with the values that the model and the data decide, and the run's metadata."""
        flags, resumed = replace(self._job.flags, **task.spec.flag_values), self._resumed
        if not resumed and flags.recipe == "fast":
            flags = self._fitted_recipe(task, flags)
        checks.check_combinations(flags, deepspeed_file.zero_stage(self._job.ds_template))
        self._check_data(task, flags)
        with deepspeed_file.naming_keys(self._job.ds_keys):
            plan = self._batch_plan(flags)
        flags = replace(flags, **task.default_flags(plan))
        if self._job.parent and resumed:
            flags = replace(flags, fork_step=resumed.point.step)
        if flags.epochs and not (resumed and flags.epochs == resumed.flags.epochs):
            flags = replace(flags, num_iterations=(flags.fork_step or 0) + task.steps_for(flags.epochs, plan))
        if self._job.parent and self._saved:
            fork.require_steps_left(flags, self._saved, self._job.given)
        if self._saved and flags.num_iterations and flags.num_iterations < self._saved.step:
            raise UsageError(
                f"The run is at step {self._saved.step}, past the {flags.num_iterations} steps asked for; give "
                "more, or name an earlier checkpoint, as in --load_checkpoint_dir RUN/global_stepN"
            )
        start, warmup = self._warmup_span(flags.part(ScheduleFlags))
        return flags, RunMetadata(
            split=plan,
            warmup_start=start,
            warmup_steps=warmup,
            scheduler=self._job.scheduler,
            dtype=self._dtype,
            torch_adam=self._uses_torch_adam(flags),
            data=task.data_identity,
            validation_data=task.validation_identity,
            tokenizer_files=resumed.metadata.tokenizer_files if resumed else "",
            teacher=task.teacher_identity,
        )

    def _fitted_recipe(self, task: Task, flags: Flags) -> Flags:
        """Fit the fast recipe's batch, rate and ZeRO config to the run's length and its devices."""
        ctx, plan = self._ctx, self._batch_plan(flags)
        memory = zero_choice.gpu_memory(ctx.device)
        values = scaling.for_length(flags, self._job.typed, plan, bool(memory), lambda x: task.steps_for(x, plan))
        if memory and "ds_config" not in self._job.given:
            values["ds_config"] = zero_choice.config_for(task.build_model, flags, memory, ctx)
            self._job = replace(self._job, ds_template=deepspeed_file.read_ds_config(values["ds_config"]))
        return replace(flags, **values)

    def _warmup_span(self, flags: ScheduleFlags) -> tuple[int, int]:
        if self._resumed is None:
            return 0, warmup_steps(flags)
        if self._job.parent and self._saved:
            return fork.warmup_span(flags, self._resumed.metadata, self._saved, self._job.given)
        return self._resumed.metadata.warmup_start, self._resumed.metadata.warmup_steps

    def engine(self, task: Task, flags: Flags, metadata: RunMetadata) -> tuple[Engine, BatchPlan]:
        def make(plan: BatchPlan) -> Engine:
            model = task.build_model()
            compiler = auto_compile.compiler_for(flags, plan, deepspeed_file.zero_stage(template), chosen)
            model.options = ForwardOptions(recompute=flags.gradient_checkpointing, compiler=compiler, kernels=chosen)
            if flags.fixed_shapes:
                largest = task.largest_batch(plan)
                shape = fixed_shape_for(largest.num_tokens, largest.num_targets)
                model.options = replace(model.options, fixed_shape=shape)
            values: dict[str, Any] = {"lr": flags.lr, "dtype": metadata.dtype, "torch_adam": metadata.torch_adam}
            config = deepspeed_file.filled_in(
                template, flags.part(EngineFlags), plan, bucket=model.weight_count, **values
            )
            # A run keeps each weight with the optimizer whose state it has.
            by_muon = [] if flags.optimizer != "muon" else saved.by_muon() if saved else model.matrices
            return Engine(model, config, ctx, by_muon, timedelta(minutes=flags.timeout_minutes))

        resumed, ctx, template = self._resumed, self._ctx, self._job.ds_template
        state = self._saved
        share = ctx.on_main if task.fits_first_weights else ctx.local_main_first
        weights = None if state else share(task.init_weights)
        saved = SavedState(checkpoints.folder_of(resumed.run.path, state.step)) if resumed and state else None
        chosen = kernels.for_device(ctx.device).checked(
            task.spec.config, ctx.device, hardware.TORCH_TYPES[metadata.dtype]
        )
        engine, plan = engine_that_fits(make, task, metadata.split, flags.max_seq_length, ctx)
        if saved and state:
            engine.restore(saved, state.step, state.skipped_steps, state.loss_scaler)
        else:
            engine.load(weights or ())
        return engine, plan

    def state(self, metadata: RunMetadata) -> TrainerState:
        """A position in one corpus means nothing in another, nor does a best score on other text."""
        state = self._saved or TrainerState()
        if self._job.parent:
            state = fork.first_state(state, self._job.given)
            if state.step == metadata.warmup_steps:
                state.warmup_clock = state.clock
        if state.data not in (None, metadata.data):
            if not self._job.parent:
                logger.warning("The corpus has changed; the run goes on from the start of the new one")
            state.positions = []
        if state.validation_data != metadata.validation_data:
            state.best_score, state.validations_without_gain = None, 0
        state.data, state.validation_data = metadata.data, metadata.validation_data
        return state

    def loader(self, task: Task, plan: BatchPlan, state: TrainerState) -> DataLoader:
        """Set this rank's loader to the saved position, which it refuses if its data has changed."""
        rank = self._ctx.data_rank
        with self._ctx.synchronized():
            loader = task.loader(plan, rank)
            if state.positions:
                loader.position = state.positions[rank % len(state.positions)]
        return loader

    def _batch_plan(self, flags: Flags) -> BatchPlan:
        resumed, ranks = self._resumed, self._ctx.data_size
        if resumed is None:
            return initial_plan(flags.part(BatchFlags), self._job.given, ranks, flags.max_seq_length)
        last = resumed.metadata.split
        if flags.streaming and self._saved and last.ranks != ranks:
            raise UsageError(
                f"A --streaming run has a place in the data for each rank, so it resumes on its {last.ranks} rank(s) "
                f"only, not on {ranks}; start it on those, or begin a new run with --init_from its export"
            )
        if self._job.parent and flags.part(BatchFlags) != resumed.flags.part(BatchFlags):
            return initial_plan(flags.part(BatchFlags), self._job.given, ranks, flags.max_seq_length)
        return resumed_plan(last, flags.part(BatchFlags), self._job.given, ranks)

    def _check_data(self, task: Task, flags: DataFlags) -> None:
        if self._ctx.size > 1:
            identities = {"the corpus": task.data_identity, "the validation text": task.validation_identity}
            identities |= {"the tokenizer": tokenizer_fingerprint(task.spec.tokenizer)}
            consistency.require_same(self._ctx, identities | {"the teacher": task.teacher_identity})
        if not self._resumed or self._job.parent:
            return
        if (began := self._resumed.metadata.teacher) != task.teacher_identity:
            remedy = "give --teacher the model that it began with" if began else "drop the flag"
            raise UsageError(f"A resumed run can't change its teacher; {remedy}, or start a new run with --fork_from")
        if flags.accept_changed_data:
            return
        if self._resumed.metadata.data != task.data_identity:
            changed = f"the corpus ({flags.dataset})"
        elif self._resumed.metadata.validation_data not in (task.validation_identity, None):
            changed = f"the validation text ({flags.validation_dataset or flags.dataset})"
        else:
            return
        raise UsageError(
            f"Since this run began, {changed} has changed; point to the original with --dataset or "
            "--validation_dataset, or go on with the new one by --accept_changed_data"
        )

    def _uses_torch_adam(self, flags: EngineFlags) -> bool:
        """The two Adams round differently, so a run stays with the one that it has, if it can."""
        template, resumed = self._job.ds_template, self._resumed
        if (
            flags.optimizer == "muon"
            or not deepspeed_file.offloads(template)
            or deepspeed_file.asks_for_torch_adam(template)
        ):
            return True
        if resumed and resumed.metadata.torch_adam and flags.ds_config == resumed.flags.ds_config:
            return True
        problem = next(filter(None, self._ctx.all_gather(self._ctx.local_main_first(cpu_adam.problem))), None)
        if problem:
            logger.warning(
                f"DeepSpeed's CPU Adam can't be used: {problem}. torch's Adam takes its place, still offloaded"
            )
        return bool(problem)
