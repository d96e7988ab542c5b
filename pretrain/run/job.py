"""A job is one launch on a run, from joining the other ranks to writing the run's last record."""

import math
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from loguru import logger

from pretrain.backend.engine import Engine
from pretrain.checkpoint import checkpoints
from pretrain.checkpoint.saver import Saver
from pretrain.checkpoint.store import Store
from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.config.batch import BatchPlan
from pretrain.config.flags import Flags
from pretrain.data.sampler import DataLoader
from pretrain.data.tokenization import tokenizer_fingerprint
from pretrain.distributed import consistency, gpus, hardware
from pretrain.distributed.context import DistContext, init_distributed
from pretrain.distributed.determinism import deterministic
from pretrain.distributed.heartbeat import Heartbeat, is_lost_contact
from pretrain.distributed.launch_env import LaunchEnv
from pretrain.distributed.openmp import yielding_busy_cores
from pretrain.errors import PretrainError, RunStopped, UsageError
from pretrain.experiment import layout
from pretrain.experiment.logs import RunLog
from pretrain.model.loading.hf_models import quiet_transformers
from pretrain.run.engine_setup import needs_torch_adam, ready_engine
from pretrain.run.next_steps import next_steps
from pretrain.run.records import Records
from pretrain.run.resolve import Devices, RunSpec, check_early, resolve
from pretrain.run.starts import Start
from pretrain.run.stores.location import Location
from pretrain.run.task_makers import TaskMaker
from pretrain.storage.cache_entries import used_by_a_job
from pretrain.tasks.base import Examples, Task
from pretrain.training import advice, reporting
from pretrain.training.auto_microbatch import is_out_of_memory, out_of_memory
from pretrain.training.stopping import StopRequests
from pretrain.training.trainer import Trainer


def run_job(start: Start, location: Location, maker: TaskMaker, env: LaunchEnv, log: RunLog) -> Path:
    flags, timeout = start.flags, timedelta(minutes=start.flags.timeout_minutes)
    hardware.prefer_huge_pages()
    with (
        init_distributed(env, timeout) as ctx,
        hardware.tuned(ctx),
        deterministic(flags.deterministic),
        yielding_busy_cores(),
        quiet_transformers(),
        _watched(ctx, timeout, log),
        used_by_a_job(flags.cache_dir),
        ExitStack() as held,
    ):
        store = location.open(flags, ctx, held)
        held.callback(store.run.unlock)
        consistency.require_same(ctx, start.common_values())
        gpus.connect(ctx)
        ctx = ctx.in_tensor_groups(flags.tensor_parallel)
        start = start.at_checkpoint(store)
        if not start.has_nothing_to_do(store):
            _run(start, store, maker, ctx, log, held)
        return store.run.path


def _run(start: Start, store: Store, maker: TaskMaker, ctx: DistContext, log: RunLog, held: ExitStack) -> None:
    devices, stops = Devices.of(ctx), StopRequests()
    check_early(start, devices)
    task = ctx.local_main_first(lambda: start.task(maker))
    _require_same_data(task, ctx)
    start = start.with_task(task, store)
    spec = resolve(start, task, devices)
    task.accept(spec.flags, spec.split)

    state, torch_adam = start.first_state(task, spec.schedule), start.keeps_torch_adam or needs_torch_adam(spec, ctx)
    engine, split = ready_engine(spec, task, start.checkpoint, state, torch_adam, ctx)
    held.callback(engine.close)
    spec = replace(spec, split=split)
    ctx.on_main(lambda: checkpoints.require_room(store.run.path, int(engine.model.weight_count * store.least_share)))
    loader = _loader(task, split, state, ctx)

    held.enter_context(stops.listening())
    start.record(Records(store, spec, task, engine, state))
    log.open_in(store.run.path)
    with store.training():
        reporting.describe_start(store.run.path, spec.flags, task, engine, split, ctx)
        start.announce(state, spec.schedule)
        saver = Saver(store, held.enter_context(ctx.for_thread()))
        stop_signal, examples = _train(spec, task, engine, loader, state, store, saver, stops, ctx)
    _end(spec.flags, state, store, stop_signal, examples)


def _require_same_data(task: Task, ctx: DistContext) -> None:
    if ctx.size > 1:
        identities = {"the corpus": task.data_identity, "the validation text": task.validation_identity}
        identities |= {"the tokenizer": tokenizer_fingerprint(task.spec.tokenizer)}
        consistency.require_same(ctx, identities | {"the teacher": task.teacher_identity})


def _loader(task: Task, split: BatchPlan, state: TrainerState, ctx: DistContext) -> DataLoader:
    """Set this rank's loader to the saved position, which it refuses if its data has changed."""
    with ctx.synchronized():
        loader = task.loader(split, ctx.data_rank)
        if state.positions:
            loader.position = state.positions[ctx.data_rank % len(state.positions)]
    return loader


def _train(
    spec: RunSpec,
    task: Task,
    engine: Engine,
    loader: DataLoader,
    state: TrainerState,
    store: Store,
    saver: Saver,
    stops: StopRequests,
    ctx: DistContext,
) -> tuple[int, Examples]:
    """Return the signal that stopped the training, or 0, and the guesses of its last validation."""
    run, flags = store.run, spec.flags
    if ctx.is_main:
        checkpoints.warn_if_disk_is_short(run.path, engine.model.weight_count, _checkpoints_at_once(flags))
    reporter = reporting.Reporter(run.path, engine, spec.schedule, state, ctx, flags)
    trainer = Trainer(flags, task, engine, loader, spec.schedule, state, ctx, reporter, stops, saver)
    status = "failed"
    try:
        with hardware.keeping_freed_memory():
            stop_signal = trainer.train()
        status = "stopped" if stop_signal else "finished"
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise out_of_memory(spec.split, flags.max_seq_length, state.step) from error
    except UsageError as error:  # streamed text is read, and found broken, by one rank alone
        error.is_shared, error.exit_code = False, 1
        raise
    finally:
        trainer.close()
        reporter.close(status)
        if ctx.is_main:
            with suppress(OSError):
                run.write_status(status, state.step, state.diverged_at)
                if status != "failed":
                    (run.path / layout.STOP).unlink(missing_ok=True)
            run.unlock()
    if stop_signal:
        store.note_stop(state.step)
    return stop_signal, trainer.validator.examples


def _end(flags: Flags, state: TrainerState, store: Store, stop_signal: int, examples: Examples) -> None:
    run, ctx = store.run, store.ctx
    ending = f"Finished at step {state.step}"
    if stop_signal:
        ending = f"Stopped on request ({signal.Signals(stop_signal).name}) at step {state.step}, with a checkpoint"
    elif state.is_out_of(flags.patience):
        ending += f", early: --patience {flags.patience} has run out, and best/ is of step {state.best_step}"
    if ctx.is_main and (fault := advice.on_the_last_weights(run, state)):
        logger.warning(fault)
    logger.info(ending + next_steps(run, ctx, not stop_signal, examples))
    ctx.all_gather(None)  # the launcher ends all ranks as soon as one exits
    if stop_signal:
        raise RunStopped(ending, 128 + stop_signal)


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


def _checkpoints_at_once(flags: Flags) -> int:
    """Count the most checkpoints on disk at once: the newest, the lowest in loss, and the one being written."""
    by_steps = flags.num_iterations and not flags.checkpoint_minutes
    count = math.ceil((flags.num_iterations or 0) / flags.checkpoint_every) if by_steps else math.inf
    most = min(count, flags.keep_checkpoints + 2 if flags.keep_checkpoints else math.inf)
    return int(most) if most < math.inf else 2
