"""One job on a run, from joining the other ranks to the run's last record."""

import math
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from loguru import logger

from pretrain import files
from pretrain.config.flags import Flags
from pretrain.errors import PretrainError, RunStopped, UsageError
from pretrain.experiment import provenance
from pretrain.experiment.directory import Facts, RunDirectory
from pretrain.model.loading import quiet_transformers
from pretrain.training import agreement, checkpoints, hardware, heap, origins, preparation, summary
from pretrain.training.engine import Engine
from pretrain.training.fitting import is_out_of_memory, out_of_memory
from pretrain.training.intent import Intent
from pretrain.training.logs import RunLog
from pretrain.training.loop import Loop, is_finished
from pretrain.training.placement import Placement
from pretrain.training.preparation import Resumed
from pretrain.training.progress import Progress
from pretrain.training.pulse import Pulse, is_lost_contact
from pretrain.training.ranks import Ranks, joined
from pretrain.training.reporting import Reporter
from pretrain.training.schedule import Schedule
from pretrain.training.stopping import StopRequests
from pretrain.training.task import Task

# Takes the run that is resumed, if one is.
TaskMaker = Callable[[RunDirectory | None], Task]


def run_job(intent: Intent, make_task: TaskMaker, place: Placement, log: RunLog) -> Path:
    timeout = timedelta(minutes=intent.flags.timeout_minutes)
    heap.prefer_huge_pages()
    with (
        joined(place, timeout) as ranks,
        hardware.tuned(ranks),
        quiet_transformers(),
        _watched(ranks, timeout, log),
        ExitStack() as held,
    ):
        return _Job(intent, ranks, log, held).run(make_task)


@contextmanager
def _watched(ranks: Ranks, timeout: timedelta, log: RunLog) -> Iterator[None]:
    """Record how this rank fails, and notice when another does."""
    pulse = Pulse(timeout, log.record_failure) if ranks.size > 1 else None
    with_all_ranks = False
    try:
        yield
        with_all_ranks = True
    except RunStopped:
        with_all_ranks = True
        raise
    except Exception as error:
        with_all_ranks = isinstance(error, PretrainError) and error.is_shared
        failure = pulse.lost_contact(error) if pulse and is_lost_contact(error) else error
        log.record_failure(failure)
        raise failure from failure.__cause__
    finally:
        if pulse:
            pulse.end(with_all_ranks)


class _Job:
    def __init__(self, intent: Intent, ranks: Ranks, log: RunLog, held: ExitStack) -> None:
        paths, resumes = zip(*ranks.gather((intent.path, intent.is_resume)), strict=True)
        if len(set(resumes)) > 1:
            raise agreement.unseen(paths[0], f"Rank {resumes.index(not resumes[0])}")
        agreement.require_same_flags(ranks, intent.flags, intent.ds_template)
        self._intent, self._log, self._held = intent, log, held
        self._ranks = ranks.in_tensor_groups(intent.flags.tensor_parallel)
        self._run = RunDirectory(paths[0])
        held.callback(self._run.unlock)

    def run(self, make_task: TaskMaker) -> Path:
        intent, ranks = self._intent, self._ranks
        resumed = self._reopen() if intent.is_resume else None
        if resumed and self._has_nothing_to_do(resumed):
            return self._run.path
        dtype = preparation.settle_dtype(intent.flags, resumed, ranks)
        if resumed or not intent.flags.init_from:
            preparation.settle_split(intent.flags, intent, resumed, ranks)  # refused before any tokenising
        task = ranks.leaders_first(lambda: make_task(self._run if resumed else None))
        flags, facts = preparation.settle(task, intent, resumed, dtype, ranks)
        if resumed and resumed.progress and (flags.num_iterations or math.inf) < resumed.progress.step:
            raise UsageError(
                f"The run is at step {resumed.progress.step}, past the {flags.num_iterations} steps asked for; give "
                "more, or take an earlier checkpoint with `pretrain export --step`"
            )
        engine, split = preparation.ready_engine(task, flags, facts, intent, resumed, ranks)
        self._held.callback(engine.close)
        facts = replace(facts, split=split)
        stops = StopRequests()
        self._held.enter_context(stops.listening())
        if resumed:
            ranks.on_first(lambda: self._record_resume(resumed, flags, facts, engine))
        else:
            self._create(task, flags, facts, engine)
        self._log.open_in(self._run.path)

        progress, schedule = preparation.progress_to_continue(resumed, facts), Schedule(flags, facts.warmup_steps)
        summary.describe_start(self._run.path, task, engine, split, schedule, ranks)
        if resumed and resumed.progress:
            summary.describe_resume(progress, Schedule(resumed.flags, facts.warmup_steps), schedule)
        elif resumed:
            logger.warning("The run ended before its first checkpoint, so it resumes from step 0")
        self._train(task, engine, facts, schedule, progress, stops)
        return self._run.path

    def _reopen(self) -> Resumed:
        run, ranks = self._run, self._ranks
        with ranks.together(), checkpoints.writing("The lock", run.path):
            if ranks.is_first:
                run.lock()
                files.clear_leftovers(run.path)
        agreement.require_visible(ranks, run.path, run.path)
        step, damaged = checkpoints.newest_whole(run.path, ranks)
        progress = None if step is None else checkpoints.read_progress(checkpoints.folder_of(run.path, step))
        return Resumed(run, run.read_flags(), run.read_facts(), progress, damaged)

    def _has_nothing_to_do(self, resumed: Resumed) -> bool:
        flags, progress, path = self._intent.flags, resumed.progress, self._run.path
        was_finished = self._ranks.on_first(lambda: self._run.recorded() == ("finished", progress and progress.step))
        if not (progress and was_finished and (path / "model").is_dir()) or (flags.epochs or 0) > (
            resumed.flags.epochs or 0
        ):
            return False
        if not is_finished(progress, Schedule(flags, resumed.facts.warmup_steps)):
            return False
        limit = "--train_minutes" if flags.train_minutes else "--epochs" if flags.epochs else "--num_iterations"
        if progress.validations_without_gain >= (flags.patience or math.inf):
            limit = "--patience"
        logger.info(f"The run {path} is already finished, at step {progress.step}; a higher {limit} takes it further")
        return True

    def _create(self, task: Task, flags: Flags, facts: Facts, engine: Engine) -> None:
        ranks = self._ranks
        with ExitStack() as creating:
            with ranks.together(), checkpoints.writing("The run's files", self._run.path):
                draft = creating.enter_context(self._run.creating()) if ranks.is_first else self._run
                if ranks.is_first:
                    tokenizer_files = origins.store(draft.path, task.tokenizer, task.config)
                    self._record(draft, flags, replace(facts, tokenizer_files=tokenizer_files), engine, step=0)
                    files.write_json(draft.path / "environment.json", provenance.describe_environment(ranks.size))
                    provenance.record_git(draft.path)
            agreement.require_visible(ranks, draft.path, self._run.path)
            with ranks.together(), checkpoints.writing("The run's files", self._run.path):
                creating.close()

    def _record_resume(self, resumed: Resumed, flags: Flags, facts: Facts, engine: Engine) -> None:
        with checkpoints.writing("The run's files", self._run.path):
            self._record(self._run, flags, facts, engine, resumed.progress.step if resumed.progress else 0)
            if resumed.progress:
                checkpoints.set_aside(self._run.path, resumed.progress.step, resumed.damaged)
        logger.debug(f"This job's environment: {provenance.describe_environment(self._ranks.size)}")

    def _record(self, run: RunDirectory, flags: Flags, facts: Facts, engine: Engine, step: int) -> None:
        run.write_state("running", step)
        run.write_flags(replace(flags, accept_changed_data=False))
        run.write_facts(facts)
        files.write_json(run.path / "ds_config.json", engine.config)

    def _train(
        self, task: Task, engine: Engine, facts: Facts, schedule: Schedule, progress: Progress, stops: StopRequests
    ) -> None:
        run, ranks, flags = self._run, self._ranks, schedule.flags
        if ranks.is_first:
            checkpoints.warn_if_disk_is_short(run.path, engine.model.weight_count, _checkpoints_at_once(flags))
        reporter = Reporter(run.path, engine, schedule, progress, ranks)
        loop, state = Loop(task, engine, facts.split, schedule, progress, ranks, reporter, stops), "failed"
        try:
            with heap.keeping_freed_memory():
                stop_signal = loop.run()
            state = "stopped" if stop_signal else "finished"
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise out_of_memory(facts.split, flags.max_seq_length, progress.step) from error
        except UsageError as error:  # streamed text is read, and found broken, by one rank alone
            error.is_shared, error.exit_code = False, 1
            raise
        finally:
            loop.close()
            reporter.close(state)
            if ranks.is_first:
                with suppress(OSError):
                    run.write_state(state, progress.step)
                    if state != "failed":
                        (run.path / "STOP").unlink(missing_ok=True)
                run.unlock()
        ending = f"Finished at step {progress.step}"
        if stop_signal:
            ending = (
                f"Stopped on request ({signal.Signals(stop_signal).name}) at step {progress.step}, with a checkpoint"
            )
        elif progress.validations_without_gain >= (flags.patience or math.inf):
            ending += f", early: --patience {flags.patience} has run out, and best/ is of step {progress.best_step}"
        logger.info(ending + summary.ways_on(run.path, ranks, not stop_signal))
        ranks.gather(None)  # the launcher ends all ranks as soon as one exits
        if stop_signal:
            raise RunStopped(ending, 128 + stop_signal)


def _checkpoints_at_once(flags: Flags) -> int:
    """A new one is written before an old one goes."""
    by_steps = flags.num_iterations and not flags.checkpoint_minutes
    count = math.ceil((flags.num_iterations or 0) / flags.checkpoint_every) if by_steps else math.inf
    most = min(count, flags.keep_checkpoints + 1 if flags.keep_checkpoints else math.inf)
    return int(most) if most < math.inf else 2
