"""A suite is a YAML file of tasks, each with its data, its flags and its metric."""

import glob
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pretrain import config, hub
from pretrain.config.finetune_flags import SETTINGS, FinetuneFlags, finetuning_task_names, flags_of_other_tasks, offered
from pretrain.config.levels import read_mapping
from pretrain.config.paths import absolute, with_absolute_paths
from pretrain.config.spec import at_least, flag, parse_values, specs_of
from pretrain.data.reading.data_file import FORMATS, stem_and_suffix
from pretrain.errors import UsageError
from pretrain.inference import evaluation

_NAMED_SUITES = Path(config.__file__).with_name("suites.yaml")
_LARGEST_SUITE_BYTES = 1 << 20
# These describe one task's data, so the command line can't set them for a whole suite.
_PER_TASK = (
    *("task", "dataset", "dataset_config", "validation_dataset", "negative_column"),
    *("text_column", "text_pair_column", "label_column", "label_names", "ignore_label", "summary_column"),
    *("columns", "ignore_columns", "summary_list"),
)
_ALSO_FOR_EVALUATIONS = ("max_seq_length", "encoding", "max_bad_records")


@dataclass(frozen=True)
class _RateFlags:
    """Training"""

    lr: str | None = flag(None, "Peak learning rate, or A,B,C to give each model its best; else each model's default.")


@dataclass(frozen=True)
class _CapFlags:
    max_training_rows: int | None = flag(None, "Lowers the epochs to fit.", at_least(1))


@dataclass(frozen=True)
class _TestSetFlags:
    dataset: str | None = flag(None, "Else the task's.")
    dataset_config: str | None = flag(None, "Configuration of a hub data set.")


TASK_SECTIONS = (*SETTINGS, _RateFlags)
_FINETUNING_FLAGS = offered([*TASK_SECTIONS, _CapFlags])


@dataclass(frozen=True)
class SuiteTask:
    name: str
    flags: dict[str, Any]  # those of `finetune`, or of `evaluate`
    metrics: tuple[str, ...] = ()  # their mean is the score; none stands for the task's main metric
    max_training_rows: int | None = None
    test_sets: dict[str, dict[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Suite:
    name: str
    tasks: list[SuiteTask]


def learning_rates(text: str | None) -> list[float | None]:
    """Parse --lr. None stands for the model's default."""
    if text is None:
        return [None]
    return list(dict.fromkeys(specs_of(FinetuneFlags)["lr"].parse(part.strip()) for part in text.split(",")))


@contextmanager
def blamed_on(suite: str, task: str) -> Iterator[None]:
    """Say which task an error comes from."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"In task {task} of --suite {suite}: {error}") from None


def read_suite(name: str, data_dir: str | None, command_line: Mapping[str, Any]) -> Suite:
    """Read a named suite or a file. The command line's flags override those of each task."""
    command_line = {key: value for key, value in command_line.items() if value is not None}
    for flag_name in _PER_TASK:
        if flag_name in command_line:
            raise UsageError(
                f"--suite names each task's {flag_name} itself; drop --{flag_name}, or put it in the suite"
            )
    content, home = _content(name)
    entries = content.get("tasks")
    if not (isinstance(entries, list) and entries and all(isinstance(entry, dict) for entry in entries)):
        raise UsageError(f"--suite {name} needs `tasks`: a list in which each has a name, a task and a dataset")
    if unknown := sorted(content.keys() - {"tasks", "data_dir"}):
        raise UsageError(
            f"--suite {name} has the key {unknown[0]!r}; it takes tasks and data_dir, and flags go in a task"
        )
    folder = Path(absolute(data_dir or str(home / os.path.expanduser(str(content.get("data_dir", "."))))))
    if not folder.is_dir():
        raise UsageError(
            f"The data of --suite {name} is looked for in {folder}, which is no folder; give --data_dir DIR"
        )
    tasks: dict[str, SuiteTask] = {}
    for number, entry in enumerate(entries, 1):
        title = entry.get("name")
        with blamed_on(name, str(title or number)):
            if not (title and isinstance(title, str)) or title in tasks:
                raise UsageError("it has no name of its own; give it a `name` that no other task has")
            tasks[title] = _task(entry, folder, command_line)
    return Suite(Path(name).stem, list(tasks.values()))


def is_suite(name: str) -> bool:
    """Tell a suite from a data set, by its name or, for a small JSON file, by its keys."""
    path = Path(absolute(name))
    if not path.is_file():
        return not path.exists() and name in read_mapping(_NAMED_SUITES, "--suite")
    if path.suffix.lower() == ".json" and path.stat().st_size < _LARGEST_SUITE_BYTES:
        with suppress(UsageError):
            return "tasks" in read_mapping(path, "--suite")
    return path.suffix.lower() in (".yaml", ".yml")


def check_eval_suite(name: str) -> None:
    """Refuse a suite that can't be read. A task whose data is at fault fails later, and alone."""
    try:
        read_suite(name, None, {})
    except UsageError as error:
        message = str(error).replace("--suite", "--eval_suite").replace("give --data_dir DIR", "mend its `data_dir`")
        raise UsageError(message) from None


def _content(name: str) -> tuple[dict[str, Any], Path]:
    """Return the suite, and the folder that its paths start from."""
    path, named = Path(absolute(name)), read_mapping(_NAMED_SUITES, "--suite")
    if path.is_file():
        return read_mapping(path, "--suite"), path.parent
    if name not in named:
        raise UsageError(f"--suite {name} is not a file; give a YAML file, or one of these names: {', '.join(named)}")
    return named[name], Path.cwd()


def _task(entry: Mapping[str, Any], folder: Path, command_line: Mapping[str, Any]) -> SuiteTask:
    values = {key: value for key, value in entry.items() if value not in ("", "~")}
    name, metric, kind = values.pop("name"), values.pop("metric", []), values.get("task")
    metrics = tuple(map(str, metric if isinstance(metric, list) else [metric]))
    if kind not in (kinds := (*finetuning_task_names(), *evaluation.NAMES)):
        raise UsageError(f"`task` {f'{kind} is unknown' if kind else 'is missing'}; choose from {', '.join(kinds)}")
    if kind in evaluation.NAMES:
        flags = _flags(evaluation.EvaluateFlags, values, folder)
        if "device" in flags:
            raise UsageError("a suite runs where its job does; remove `device`")
        common = {key: command_line[key] for key in _ALSO_FOR_EVALUATIONS if key in command_line}
        return SuiteTask(name, flags | common, metrics)
    listed = values.pop("test_sets", {})
    if not (isinstance(listed, dict) and all(isinstance(source, dict) for source in listed.values())):
        raise UsageError("`test_sets` must give each set a name and its data, as in {hard: {dataset: hard.csv}}")
    test_sets = {key: _flags(_TestSetFlags, source, folder) for key, source in listed.items()}
    flags = _flags(_FINETUNING_FLAGS, values, folder)
    cap = flags.pop("max_training_rows", None)
    common = {key: value for key, value in command_line.items() if key not in flags_of_other_tasks(kind)}
    return SuiteTask(name, flags | common, metrics, cap, test_sets)


def _flags(flags_class: type, values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    flags = {name: value for name, value in parse_values(flags_class, values).items() if value is not None}
    for name in flags.keys() & {"dataset", "validation_dataset"}:
        parts = [flags[name]] if os.path.exists(folder / flags[name]) else flags[name].split(",")
        flags[name] = ",".join(_source(part.strip(), folder) for part in parts)
    for name in flags.keys() & {"label_names", "ds_config", "reranker"}:
        if os.path.exists(folder / flags[name]):
            flags[name] = str(folder / flags[name])
    return with_absolute_paths(flags)


def _source(name: str, folder: Path) -> str:
    """A name is a path from `folder`, unless nothing is there and it has the form of a hub name."""
    path, first = folder / os.path.expanduser(name), name.partition("/")[0]
    could_be_hub = hub.NAME.fullmatch(name) and stem_and_suffix(Path(name).name)[1] not in (*FORMATS, ".conll")
    if "://" in name or (could_be_hub and not os.path.exists(folder / first)):
        return name
    is_pattern = glob.has_magic(name) and not os.path.exists(path)
    return str(Path(glob.escape(str(folder)), name) if is_pattern and not name.startswith("~") else path)
