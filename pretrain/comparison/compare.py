"""A comparison measures several models with the same settings, on one task or on a suite, over several seeds."""

import os
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loguru import logger

from pretrain.comparison.card_section import CardSection
from pretrain.comparison.records import Record, comparison_table, suite_record, task_record
from pretrain.comparison.suite import TASK_SECTIONS, Suite, SuiteTask, blamed_on, learning_rates, read_suite
from pretrain.config.finetune_flags import FinetuneFlags, offered
from pretrain.config.paths import absolute, require_writable, split_sources, with_absolute_paths
from pretrain.config.spec import at_least, flag, parse_values, specs_of
from pretrain.config.urls import without_credentials
from pretrain.distributed.launch_env import launch_env
from pretrain.errors import UsageError
from pretrain.experiment import layout
from pretrain.experiment.logs import RunLog
from pretrain.run.finetune import require_task_and_data

if TYPE_CHECKING:
    from pretrain.comparison.trials import Entry, Trial

__all__ = ["COMPARE_FLAGS", "compare", "comparison_table"]


@dataclass(frozen=True)
class _ComparisonFlags:
    """Comparison"""

    suite: str | None = flag(None, "A YAML file of tasks, or glue, in place of --task and --dataset.")
    data_dir: str | None = flag(None, "Folder that the suite's paths start from; else as its file says.")
    seeds: int = flag(3, "Runs of each model.", at_least(1))
    seed: int = flag(FinetuneFlags.seed, "The first of the seeds.", at_least(0, up_to=2**62))
    with_random_init: bool = flag(False, "Add the first model's architecture with untrained weights.")
    checkpoint_dir: str | None = flag(None, "Keep the runs here; the same command then goes on where it stopped.")
    output: str | None = flag(None, "Also save the figures in this .json file.")
    model_card: bool = flag(False, "Also write the suite's table into the README.md of each local MODEL.")


COMPARE_FLAGS = offered([_ComparisonFlags, *TASK_SECTIONS])


def compare(*models: str | os.PathLike[str], **flags: Any) -> list[Record]:
    """Measure each model over several seeds. Takes the flags of `pretrain compare --help`.

    Returns a record for each model. For one task, it has the model's `name`, the `mean` and `spread` of each score,
    its `lr`, and `finetune`'s `results`. For a suite, it has the `name`, one `mean` and `spread`, and its `tasks`.
    """
    settings = with_absolute_paths(parse_values(COMPARE_FLAGS, flags))
    own = _ComparisonFlags(**{name: settings.pop(name) for name in specs_of(_ComparisonFlags) if name in settings})
    names, rank = [without_credentials(os.fspath(model)) for model in models], launch_env().rank
    _check(own, names, settings)
    suite = read_suite(own.suite, own.data_dir, settings) if own.suite else None
    output = _checked_output(own.output, own.suite, suite.tasks if suite else [SuiteTask("", settings)])

    from pretrain.comparison.trials import Workspace, save_json

    with _folder(own.checkpoint_dir) as folder:
        with RunLog(rank).collecting():
            # A suite's own writing must not count as a change of the model.
            entries = _entries(names, own.with_random_init, [layout.CARD] if suite else [], output)
            cards = _cards(suite.name, entries) if suite and own.model_card else []
            trials = _trials(suite, own.suite, settings, entries, folder)
        timeout = timedelta(minutes=settings.get("timeout_minutes", FinetuneFlags.timeout_minutes))
        workspace, seeds = Workspace(folder, not own.checkpoint_dir, timeout), range(own.seed, own.seed + own.seeds)
        records = []
        for entry in entries:
            outcomes = {}
            for trial in trials:
                if suite and rank == 0:
                    logger.info(f"Measuring {entry.name} on {trial.name}")
                outcomes[trial] = trial.measure(entry, seeds, workspace)
            records.append((suite_record if suite else task_record)(entry.name, outcomes))

    def save(_: str) -> None:
        if output:
            save_json(output, records)
        for card in cards:
            card.write(records, [_public_name(entry) for entry in entries], own.seeds)

    if output or cards:
        workspace.on_main(save)
    return records


def _check(own: _ComparisonFlags, names: Sequence[str], settings: dict[str, Any]) -> None:
    if not names:
        raise UsageError("MODEL is missing; give one or more runs, model folders or hub names to compare")
    if launch_env().size > 1 and not own.checkpoint_dir:
        raise UsageError("On several ranks, compare needs a --checkpoint_dir that all of them see")
    if own.checkpoint_dir:
        require_writable(Path(own.checkpoint_dir), "--checkpoint_dir")
    learning_rates(settings.get("lr"))
    if not own.suite:
        if own.data_dir or own.model_card:
            raise UsageError(
                f"--{'data_dir' if own.data_dir else 'model_card'} goes with --suite; give one, or drop it"
            )
        require_task_and_data(settings)


def _checked_output(output: str | None, suite: str | None, tasks: Sequence[SuiteTask]) -> Path | None:
    if output is None:
        return None
    path = Path(absolute(output)).resolve()
    if path.suffix.lower() != ".json" or (path.exists() and not path.is_file()):
        raise UsageError(f"--output {output} is not a .json file; give a name like scores.json")
    require_writable(path.parent, "--output")
    sources = [source for task in tasks for source in (task.flags, *task.test_sets.values())]
    lists = [source[name] for source in sources for name in ("dataset", "validation_dataset") if source.get(name)]
    for name in [*(name for names in lists for name in split_sources(names)), *filter(None, [suite])]:
        if path.is_relative_to(Path(absolute(name)).resolve()):
            raise UsageError(f"--output {output} would become part of the input {name}; write it elsewhere")
    return path


@contextmanager
def _folder(checkpoint_dir: str | None) -> Iterator[Path]:
    place = nullcontext(checkpoint_dir) if checkpoint_dir else tempfile.TemporaryDirectory(prefix="pretrain-compare-")
    with place as folder:
        yield Path(folder)


def _entries(names: Sequence[str], with_random: bool, ignored: Collection[str], output: Path | None) -> list["Entry"]:
    from pretrain.comparison.trials import Entry
    from pretrain.model.loading.pretrained import StoredModel

    entries = []
    for name in names:
        stored = StoredModel(name, any_kind=True).checked()
        if output and output.parent == Path(stored.location).resolve():
            raise UsageError(f"--output {output} would become part of the model {name}; write it elsewhere")
        own_files = (path for path in Path(stored.location).glob("*.*") if path.is_file() and path.name not in ignored)
        entries.append(Entry(name, stored, sorted((path.name, path.stat().st_mtime_ns) for path in own_files)))
    return entries + [replace(entries[0], is_random=True)] * with_random


def _trials(
    suite: Suite | None, given_as: str | None, settings: dict[str, Any], entries: Sequence["Entry"], folder: Path
) -> list["Trial"]:
    from pretrain.comparison.trials import trial_of

    models = [entry.stored for entry in entries if not entry.is_random]
    if suite is None:
        return [trial_of(SuiteTask("", settings), models, folder)]
    trials = []
    for task in suite.tasks:
        with blamed_on(str(given_as), task.name):
            trials.append(trial_of(task, models, folder))
    return trials


def _cards(suite: str, entries: Sequence["Entry"]) -> list[CardSection]:
    folders = dict.fromkeys(Path(entry.stored.location) for entry in entries)
    cards = [CardSection(folder / layout.CARD, suite) for folder in folders if folder.is_dir()]
    if not cards:
        raise UsageError("--model_card writes into a model's folder, but every MODEL is a hub name; drop it")
    return cards


def _public_name(entry: "Entry") -> str:
    """A card is published, so it names a local model without its path."""
    path = Path(entry.stored.location)
    if not path.is_dir():
        return entry.name
    short = {layout.FINAL_MODEL: path.parent.name, layout.BEST_MODEL: f"{path.parent.name}/{path.name}"}
    return replace(entry, model=short.get(path.name, path.name)).name
