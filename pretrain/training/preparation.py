"""From an intent and a task to an engine that is ready for its next step. Nothing is written here."""

from dataclasses import dataclass, replace

from loguru import logger

from pretrain.config import checks, deepspeed_file
from pretrain.config.batch import Split, first_split, resumed_split
from pretrain.config.flags import Flags
from pretrain.data.tokenization import tokenizer_fingerprint
from pretrain.errors import UsageError
from pretrain.experiment.directory import Facts, RunDirectory
from pretrain.training import agreement, checkpoints, cpu_adam, hardware
from pretrain.training.engine import Engine
from pretrain.training.fitting import fitting_engine
from pretrain.training.intent import Intent
from pretrain.training.kernel_check import trusts_fast_kernel
from pretrain.training.progress import Progress
from pretrain.training.ranks import Ranks
from pretrain.training.saved_state import SavedState
from pretrain.training.schedule import warmup_steps
from pretrain.training.task import Task


@dataclass(frozen=True)
class Resumed:
    run: RunDirectory
    flags: Flags  # as last stored
    facts: Facts
    progress: Progress | None  # None if the run ended before its first checkpoint
    damaged: dict[int, str]


def settle_dtype(flags: Flags, resumed: Resumed | None, ranks: Ranks) -> str:
    """`auto` is settled once for a run, and by the least able machine."""
    everyones = ranks.gather(hardware.native_precisions(ranks.device))
    native = [name for name in everyones[0] if all(name in theirs for theirs in everyones)]
    is_kept = resumed and flags.dtype == resumed.flags.dtype
    return hardware.choose_dtype(resumed.facts.dtype if resumed and is_kept else flags.dtype, native, ranks.device)


def settle_split(flags: Flags, intent: Intent, resumed: Resumed | None, ranks: Ranks) -> Split:
    if resumed is None:
        split = first_split(flags, intent.given, ranks.data_size)
    else:
        last = resumed.facts.split
        if flags.streaming and resumed.progress and last.ranks != ranks.data_size:
            raise UsageError(
                f"A --streaming run has a place in the data for each rank, so it resumes on its {last.ranks} rank(s) "
                f"only, not on {ranks.data_size}; start it on those, or begin a new run with --init_from its export"
            )
        split = resumed_split(last, flags, intent.given, ranks.data_size)
    return split


def settle(task: Task, intent: Intent, resumed: Resumed | None, dtype: str, ranks: Ranks) -> tuple[Flags, Facts]:
    flags = task.flags
    checks.check_combinations(flags, deepspeed_file.zero_stage(intent.ds_template))
    identities = {"the corpus": task.data_identity, "the validation text": task.validation_identity}
    if ranks.size > 1:
        agreement.require_same(ranks, identities | {"the tokenizer": tokenizer_fingerprint(task.tokenizer)})
    if resumed and not flags.accept_changed_data:
        for (what, now), before in zip(
            identities.items(), (resumed.facts.data, resumed.facts.validation_data), strict=True
        ):
            if before not in (now, None):
                where = flags.dataset if what == "the corpus" else flags.validation_dataset or flags.dataset
                raise UsageError(
                    f"Since this run began, {what} ({where}) has changed; point to the original with --dataset or "
                    "--validation_dataset, or go on with the new one by --accept_changed_data"
                )
    split = settle_split(flags, intent, resumed, ranks)
    flags = task.paced(flags, split)
    if flags.epochs and not (resumed and flags.epochs == resumed.flags.epochs):
        flags = replace(flags, num_iterations=task.steps_for(flags.epochs, split))
    facts = Facts(
        split,
        resumed.facts.warmup_steps if resumed else warmup_steps(flags),
        dtype,
        _uses_torch_adam(flags, intent, resumed, ranks),
        task.data_identity,
        task.validation_identity,
        resumed.facts.tokenizer_files if resumed else "",
    )
    return flags, facts


def _uses_torch_adam(flags: Flags, intent: Intent, resumed: Resumed | None, ranks: Ranks) -> bool:
    """The two Adams round differently, so a run stays with the one that it has, if it can."""
    template = intent.ds_template
    if flags.optimizer == "muon" or not deepspeed_file.offloads(template):
        return True
    if deepspeed_file.asks_for_torch_adam(template):
        return True
    if resumed and resumed.facts.torch_adam and flags.ds_config == resumed.flags.ds_config:
        return True
    problem = next(filter(None, ranks.gather(ranks.leaders_first(cpu_adam.problem))), None)
    if problem:
        logger.warning(f"DeepSpeed's CPU Adam can't be used: {problem}. torch's Adam takes its place, still offloaded")
    return bool(problem)


def ready_engine(
    task: Task, flags: Flags, facts: Facts, intent: Intent, resumed: Resumed | None, ranks: Ranks
) -> tuple[Engine, Split]:
    def make(split: Split) -> Engine:
        model = task.blank_model()
        config = deepspeed_file.filled_in(
            intent.ds_template, flags, split, dtype=facts.dtype, torch_adam=facts.torch_adam, bucket=model.weight_count
        )
        return Engine(model, config, ranks, flags.optimizer == "muon")

    progress = resumed.progress if resumed else None
    weights = None if progress else ranks.leaders_first(task.first_weights)
    engine, split = fitting_engine(make, task, facts.split, ranks)
    if resumed and progress:
        saved = SavedState(checkpoints.folder_of(resumed.run.path, progress.step))
        engine.restore(saved, progress.step, progress.skipped_steps, progress.loss_scaler)
    else:
        engine.load(weights or ())
    is_trusted = trusts_fast_kernel(task.config, ranks.device, hardware.TORCH_TYPES[facts.dtype])
    engine.model.manner = replace(engine.model.manner, fast_kernel=is_trusted)
    return engine, split


def progress_to_continue(resumed: Resumed | None, facts: Facts) -> Progress:
    """A place in one corpus means nothing in another, nor does a best score on other text."""
    progress = resumed.progress if resumed and resumed.progress else Progress()
    if progress.data not in (None, facts.data):
        logger.warning("The corpus has changed; the run goes on from the start of the new one")
        progress.positions = []
    if progress.validation_data != facts.validation_data:
        progress.best_score, progress.validations_without_gain = None, 0
    progress.data, progress.validation_data = facts.data, facts.validation_data
    return progress
