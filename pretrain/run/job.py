"""A job is one launch on a run, from joining the other ranks to writing the run's last record."""

import math
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from loguru import logger

from pretrain import files
from pretrain.backend.engine import Engine
from pretrain.checkpoint import checkpoints, exports, recovery
from pretrain.checkpoint.mirror import Mirror
from pretrain.checkpoint.saver import Saver
from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.config.batch import BatchPlan
from pretrain.config.deepspeed_keys import find
from pretrain.config.flags import Flags, ScheduleFlags, TrainerFlags
from pretrain.data.sampler import DataLoader
from pretrain.distributed import consistency, gpus, hardware
from pretrain.distributed.context import DistContext, init_distributed
from pretrain.distributed.determinism import deterministic
from pretrain.distributed.heartbeat import Heartbeat, is_lost_contact
from pretrain.distributed.launch_env import LaunchEnv
from pretrain.distributed.openmp import yielding_busy_cores
from pretrain.errors import PretrainError, RunDiverged, RunStopped, UsageError
from pretrain.experiment import layout, log_tails, provenance
from pretrain.experiment.directory import RunDirectory, RunMetadata
from pretrain.experiment.logs import RunLog
from pretrain.model.loading import model_init
from pretrain.model.loading.hf_models import quiet_transformers
from pretrain.run import fork
from pretrain.run.job_config import JobConfig
from pretrain.run.next_steps import Examples, next_steps
from pretrain.run.setup import Resumed, Setup
from pretrain.storage.cache_entries import used_by_a_job
from pretrain.tasks.base import Task
from pretrain.training import advice, reporting
from pretrain.training.auto_microbatch import is_out_of_memory, out_of_memory
from pretrain.training.schedule import Schedule
from pretrain.training.stopping import StopRequests
from pretrain.training.trainer import Trainer, is_finished

# It takes the run that is resumed, if there is one.
TaskMaker = Callable[[RunDirectory | None], Task]


def run_job(job: JobConfig, make_task: TaskMaker, env: LaunchEnv, log: RunLog) -> Path:
    timeout = timedelta(minutes=job.flags.timeout_minutes)
    hardware.prefer_huge_pages()
    with (
        init_distributed(env, timeout) as ctx,
        hardware.tuned(ctx),
        deterministic(job.flags.deterministic),
        yielding_busy_cores(),
        quiet_transformers(),
        _watched(ctx, timeout, log),
        used_by_a_job(job.flags.cache_dir),
        ExitStack() as held,
    ):
        return _Job(job, ctx, log, held).run(make_task)


@contextmanager
def _watched(ctx: DistContext, timeout: timedelta, log: RunLog) -> Iterator[None]:
    """Record how this rank fails, and notice when another does."""
    heartbeat = Heartbeat(timeout, log.record_failure, ctx.device) if ctx.size > 1 else None
    with_all_ranks = False
    try:
        yield
        with_all_ranks = True
    except RunStopped:
        with_all_ranks = True
        raise
    except Exception as error:
        with_all_ranks = isinstance(error, PretrainError) and error.is_shared
        failure = heartbeat.lost_contact(error) if heartbeat and is_lost_contact(error) else error
        log.record_failure(failure)
        raise failure from failure.__cause__
    finally:
        if heartbeat:
            heartbeat.end(with_all_ranks)


def _mirror(job: JobConfig, ctx: DistContext, held: ExitStack) -> Mirror | None:
    consistency.require_same(ctx, {"whether the run is in a bucket": job.local_copy is not None})
    if job.local_copy is None:
        return None
    copy = replace(job.local_copy, url=ctx.all_gather(job.local_copy.url)[0])
    return Mirror(copy, ctx, job.flags.keep_checkpoints, 60 * job.flags.timeout_minutes, held)


class _Job:
    def __init__(self, job: JobConfig, ctx: DistContext, log: RunLog, held: ExitStack) -> None:
        self._mirror = mirror = _mirror(job, ctx, held)
        paths, resumes = zip(*ctx.all_gather((job.path, job.is_resume)), strict=True)
        if mirror and set(resumes) != {ctx.on_main(lambda: RunDirectory(mirror.path).exists)}:
            raise UsageError(f"The run {mirror.url} changed while this job was starting; give the command again")
        if len(set(resumes)) > 1:
            raise consistency.unseen(paths[0], f"Rank {resumes.index(not resumes[0])}")
        consistency.require_same(ctx, job.common_values())
        gpus.connect(ctx)
        self._config, self._log, self._held = job, log, held
        self._ctx = ctx.in_tensor_groups(job.flags.tensor_parallel)
        self._run = RunDirectory(mirror.path, mirror.url) if mirror else RunDirectory(paths[0])
        self._stops = StopRequests()
        held.callback(self._run.unlock)

    def run(self, make_task: TaskMaker) -> Path:
        job, ctx = self._config, self._ctx
        resumed = self._reopen() if job.is_resume else None
        if resumed and self._has_nothing_to_do(resumed):
            return self._run.path
        if resumed and self._mirror and resumed.flags.fork_from and resumed.point.state is None:
            raise UsageError(f"The fork {self._run.name} has lost its first checkpoint; fork anew under another name")
        source = self._parent(job.parent) if job.parent else resumed
        if source and find(job.ds_template, "torch_autocast.lower_precision_safe_modules"):
            raise UsageError(
                f"{source.run.name}/{layout.DS_CONFIG} is refused as unsafe: its torch_autocast names modules, which "
                "DeepSpeed would import. Find out who can write to the run, and restore the file or give --ds_config"
            )
        setup = Setup(job, source, ctx)
        task = ctx.local_main_first(lambda: make_task(source.run if source else None))
        if job.parent and source and not ctx.on_main(checkpoints.folder_of(job.parent.path, source.point.step).exists):
            source = self._parent(job.parent)  # it trained on, and pruned that one, while the corpus was tokenised
            setup = Setup(job, source, ctx)
        flags, metadata = setup.settle(task)
        engine, plan = setup.engine(task, flags, metadata)
        self._held.callback(engine.close)
        share = engine.model.weight_count // (ctx.size if self._mirror else 1)  # a machine may keep only its ranks'
        ctx.on_main(lambda: checkpoints.require_room(self._run.path, share))
        metadata = replace(metadata, split=plan)
        state, schedule = setup.state(metadata), _schedule(flags, metadata)
        loader = setup.loader(task, plan, state)
        self._held.enter_context(self._stops.listening())
        if resumed:
            ctx.on_main(lambda: self._record_resume(resumed, flags, metadata, engine))
        else:
            self._create(task, flags, metadata, engine, state)
        self._log.open_in(self._run.path)

        if self._mirror:
            self._mirror.share()
            logger.info(f"The run is {self._mirror.url}, and is trained in a local copy")
        reporting.describe_start(self._run.path, flags, task, engine, plan, ctx)
        if source and source.point.state:
            action = f"Forking {job.parent.name}" if job.parent else "Resuming"
            logger.info(f"{action} from step {state.step}")
            _warn_if_lr_moves(source, state, schedule)
        elif resumed:
            logger.warning("The run has no checkpoint to go on from, so it resumes from step 0")
        with self._uploading():
            stop_signal, examples = self._train(flags, task, engine, plan, loader, schedule, state)
            if stop_signal and self._mirror:
                logger.info(
                    f"The checkpoint of step {state.step} is safe in {self._run.path}, and is being uploaded. If the "
                    "job is killed first, its next start on this machine finishes the upload"
                )
        self._end(flags, state, stop_signal, examples)
        return self._run.path

    def _reopen(self) -> Resumed:
        run, ctx = self._run, self._ctx
        with ctx.synchronized(), checkpoints.writing("The lock", run.path):
            if ctx.is_main:
                run.lock()
                files.clear_leftovers(run.path)
                log_tails.join(run.path)
        if not self._mirror:
            consistency.require_visible(ctx, run.path, run.path)
        stored = run.read_flags()
        return Resumed(run, stored, run.read_metadata(), self._resume_point(stored))

    def _parent(self, parent: RunDirectory) -> Resumed:
        """Choose the checkpoint to fork. The parent is only read, so it may still be training."""
        ctx, asked = self._ctx, self._config.checkpoint_step
        with ctx.synchronized():
            run, _ = fork.parent_of(parent.name, asked)
        path, remote = run.path, recovery.Download(run, ctx) if run.url else None
        if asked is not None:
            point = recovery.chosen(path, asked, ctx, remote)
        else:
            lowest = recovery.before_a_rise(path, ctx, remote) if self._config.flags.lr < run.read_flags().lr else None
            point = lowest or recovery.newest(path, ctx, True, remote)
        if point.state is None:
            raise UsageError(f"--fork_from {run.name} has no checkpoint from before it diverged; start a new run")
        for step, (_, why) in point.passed_over.items() if asked is None else ():
            logger.warning(f"The parent's checkpoint of step {step} {why}, so an earlier one is forked")
        return Resumed(run, run.read_flags(), run.read_metadata(), point)

    def _resume_point(self, stored: Flags) -> recovery.ResumePoint:
        run, ctx, job = self._run.path, self._ctx, self._config
        if job.checkpoint_step is not None:
            # A job that is requeued has the same command, and must not go back a second time.
            went_back = ctx.on_main(lambda: [x.went_back_to for x in checkpoints.kept_states(run).values()][-1:])
            if not (job.auto_resume and went_back == [job.checkpoint_step]):
                return recovery.chosen(run, job.checkpoint_step, ctx, self._mirror)
        has_failed, is_slower = ctx.on_main(self._run.status).state == "failed", job.flags.lr < stored.lr
        if is_slower and (point := recovery.before_a_rise(run, ctx, self._mirror)):
            return point
        return recovery.newest(run, ctx, has_failed or is_slower, self._mirror)

    def _has_nothing_to_do(self, resumed: Resumed) -> bool:
        flags, state = self._config.flags, resumed.point.state
        if state is None or resumed.point.passed_over or (flags.epochs or 0) > (resumed.flags.epochs or 0):
            return False
        if not is_finished(state, _schedule(flags, resumed.metadata), flags.patience):
            return False
        if not self._ctx.on_main(lambda: self._has_whole_result(state.step)):
            return False
        if self._mirror:
            self._mirror.upload_what_is_left()
        if state.diverged_at is not None:  # an earlier release let such a run finish
            raise RunDiverged(self._ctx.on_main(lambda: advice.on_the_last_weights(self._run, state)))
        self._warn_of_bad_weights(state)
        limit = "--train_minutes" if flags.train_minutes else "--epochs" if flags.epochs else "--num_iterations"
        if state.is_out_of(flags.patience):
            limit = "--patience"
        logger.info(
            f"The run {self._run.name} is already finished, at step {state.step}; a higher {limit} takes it further"
        )
        return True

    def _has_whole_result(self, step: int) -> bool:
        status, final, best = self._run.status(), *(self._run.path / x for x in (layout.FINAL_MODEL, layout.BEST_MODEL))
        is_damaged = exports.damage(final) or (best.is_dir() and exports.damage(best))
        return (status.state, status.step) == ("finished", step) and not is_damaged

    def _create(self, task: Task, flags: Flags, metadata: RunMetadata, engine: Engine, state: TrainerState) -> None:
        ctx = self._ctx
        with ExitStack() as creating:
            with ctx.synchronized(), checkpoints.writing("The run's files", self._run.path):
                draft = creating.enter_context(self._run.creating()) if ctx.is_main else self._run
                if ctx.is_main:
                    if self._mirror:
                        self._mirror.begin_writing()
                    tokenizer_files = model_init.store(draft.path, task.spec)
                    self._record(draft, flags, replace(metadata, tokenizer_files=tokenizer_files), engine, state.step)
                    files.write_json(draft.path / layout.ENVIRONMENT, provenance.describe_environment(ctx.size))
                    provenance.record_git(draft.path)
            if not self._mirror:
                consistency.require_visible(ctx, draft.path, self._run.path)
            if self._config.parent:  # a fork appears with a checkpoint, and never needs its parent again
                drafts = dict(ctx.all_gather((self._run.path, draft.path))[::-1])  # the first of each copy of the run
                saver = Saver(drafts[self._run.path], flags.keep_checkpoints, ctx, ctx, self._mirror)
                saver.save(engine, state, in_background=False)
            with ctx.synchronized(), checkpoints.writing("The run's files", self._run.path):
                creating.close()

    def _record_resume(self, resumed: Resumed, flags: Flags, metadata: RunMetadata, engine: Engine) -> None:
        with checkpoints.writing("The run's files", self._run.path):
            # The new flags come last: until they are stored, a resume that is killed here makes the same choice.
            point = resumed.point
            if self._mirror:
                self._mirror.begin_writing()
            moves = exports.roll_back(self._run.path, point.state or TrainerState(), bool(point.passed_over))
            if self._mirror:
                later = [(checkpoints.folder_of(Path(), step).name, x[0]) for step, x in point.passed_over.items()]
                self._mirror.set_aside([*moves, *later])
            recovery.set_aside(self._run.path, point)
            exports.prune_retired(self._run.path)
            self._record(self._run, flags, metadata, engine, point.step)
        logger.debug(f"This job's environment: {provenance.describe_environment(self._ctx.size)}")

    def _record(self, run: RunDirectory, flags: Flags, metadata: RunMetadata, engine: Engine, step: int) -> None:
        run.write_status("running", step)
        run.write_flags(replace(flags, accept_changed_data=False))
        run.write_metadata(metadata)
        files.write_json(run.path / layout.DS_CONFIG, engine.config)

    @contextmanager
    def _uploading(self) -> Iterator[None]:
        """Mirror the run during the block, and wait for the upload after it, however it ends."""
        if not self._mirror:
            yield
            return
        self._mirror.start()
        try:
            yield
        except Exception as error:
            logger.debug(f"The job has failed: {type(error).__name__}: {error}")  # errors/ is written too late
            self._mirror.finish_after_failure(isinstance(error, PretrainError) and error.is_shared)
            raise
        self._mirror.finish()

    def _train(
        self,
        flags: Flags,
        task: Task,
        engine: Engine,
        plan: BatchPlan,
        loader: DataLoader,
        schedule: Schedule,
        state: TrainerState,
    ) -> tuple[int, Examples]:
        """Return the signal that stopped the training, or 0, and the guesses of its last validation."""
        run, ctx, stops = self._run, self._ctx, self._stops
        if ctx.is_main:
            checkpoints.warn_if_disk_is_short(run.path, engine.model.weight_count, _checkpoints_at_once(flags))
        reporter = reporting.Reporter(run.path, engine, schedule, state, ctx, flags)
        saver = Saver(run.path, flags.keep_checkpoints, ctx, self._held.enter_context(ctx.for_thread()), self._mirror)
        parts = (task, engine, loader, schedule, state, ctx, reporter, stops, saver)
        trainer = Trainer(flags.part(TrainerFlags), flags.seed, flags.max_seq_length, *parts)
        status = "failed"
        try:
            with hardware.keeping_freed_memory():
                stop_signal = trainer.train()
            status = "stopped" if stop_signal else "finished"
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise out_of_memory(plan, flags.max_seq_length, state.step) from error
        except UsageError as error:  # streamed text is read, and found broken, by one rank alone
            error.is_shared, error.exit_code = False, 1
            raise
        finally:
            saver.close()
            trainer.prefetcher.close()
            reporter.close(status)
            if ctx.is_main:
                with suppress(OSError):
                    run.write_status(status, state.step, state.diverged_at)
                    if status != "failed":
                        (run.path / layout.STOP).unlink(missing_ok=True)
                run.unlock()
        return stop_signal, trainer.examples

    def _end(self, flags: Flags, state: TrainerState, stop_signal: int, examples: Examples) -> None:
        run, ctx = self._run, self._ctx
        ending = f"Finished at step {state.step}"
        if stop_signal:
            ending = f"Stopped on request ({signal.Signals(stop_signal).name}) at step {state.step}, with a checkpoint"
        elif state.is_out_of(flags.patience):
            ending += f", early: --patience {flags.patience} has run out, and best/ is of step {state.best_step}"
        self._warn_of_bad_weights(state)
        logger.info(ending + next_steps(run, ctx, not stop_signal, examples))
        ctx.all_gather(None)  # the launcher ends all ranks as soon as one exits
        if stop_signal:
            raise RunStopped(ending, 128 + stop_signal)

    def _warn_of_bad_weights(self, state: TrainerState) -> None:
        if self._ctx.is_main and (text := advice.on_the_last_weights(self._run, state)):
            logger.warning(text)


def _warn_if_lr_moves(source: Resumed, state: TrainerState, schedule: Schedule) -> None:
    step, before = state.step + 1, _schedule(source.flags, source.metadata)
    old, new = (x.lr(step, x.fraction(step, state.clock), state.warmup_clock) for x in (before, schedule))
    if old != new:
        logger.warning(f"The new flags move the learning rate at step {step} from {old:.3g} to {new:.3g}")
    if old < new and schedule.flags.lr == source.flags.lr:
        fork.suggest_decay_start(source.run, schedule.flags, state.step)


def _schedule(flags: Flags, metadata: RunMetadata) -> Schedule:
    return Schedule(flags.part(ScheduleFlags), metadata.warmup_steps, metadata.scheduler, metadata.warmup_start)


def _checkpoints_at_once(flags: Flags) -> int:
    """Count the most checkpoints on disk at once: the newest, the lowest in loss, and the one being written."""
    by_steps = flags.num_iterations and not flags.checkpoint_minutes
    count = math.ceil((flags.num_iterations or 0) / flags.checkpoint_every) if by_steps else math.inf
    most = min(count, flags.keep_checkpoints + 2 if flags.keep_checkpoints else math.inf)
    return int(most) if most < math.inf else 2
