"""A trial is one task of a comparison. It checks everything when it is made, and then measures one model at a time."""

import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from loguru import logger

from pretrain import files, tasks
from pretrain.comparison.suite import SuiteTask, learning_rates
from pretrain.config.finetune_flags import FinetuneFlags, LabelledFlags, refuse_flags_of_other_tasks
from pretrain.config.flags import ModelOverrides
from pretrain.config.levels import read_request
from pretrain.config.paths import absolute_if_local
from pretrain.config.spec import Resume, specs_of
from pretrain.data.labelled.dataset import identity_of
from pretrain.distributed import hardware
from pretrain.distributed.context import init_distributed
from pretrain.distributed.launch_env import launch_env
from pretrain.errors import RunDiverged, RunFailed, UsageError
from pretrain.experiment.directory import RunDirectory
from pretrain.experiment.logs import RunLog
from pretrain.inference.evaluation import NAMES, EvaluateFlags, evaluation_class
from pretrain.inference.evaluation.retrieval import Retrieval
from pretrain.inference.labelled_set import LabelledSet
from pretrain.inference.untrained import UntrainedModel
from pretrain.model.loading.pretrained import StoredModel
from pretrain.run.finetune import finetune, require_task_and_data
from pretrain.run.starts import read_start

Result = dict[str, Any]
_LOWER_IS_BETTER = ("mse",)


@dataclass(frozen=True)
class Entry:
    """An entry is a row of the comparison: a model, or its architecture with random weights."""

    model: str
    stored: StoredModel
    stamps: list[tuple[str, int]]  # change with the model's files
    is_random: bool = False

    @property
    def name(self) -> str:
        return self.model + " (random weights)" * self.is_random

    def file_name(self, task: str, identity: str, seed: int | None) -> str:
        """Name a run or a result, so that it is reused only while its settings, data and model are the same."""
        stem = re.sub(r"[^\w-]+", "-", Path(absolute_if_local(self.model)).name)[:40] + "-random" * self.is_random
        parts = [
            re.sub(r"[^\w-]+", "-", task, flags=re.ASCII)[:16].strip("-"),
            stem,
            files.digest(identity, self.stored.location, self.stamps)[:8],
            "" if seed is None else f"seed{seed}",
        ]
        return ".".join(filter(None, parts))


@dataclass(frozen=True)
class Workspace:
    folder: Path
    is_temporary: bool
    timeout: timedelta

    def on_main(self, work: Callable[[str], Any]) -> Any:
        """Rank 0 does the work on its device, which it is given by name, and all ranks get the result."""
        with init_distributed(launch_env(), self.timeout) as ctx:
            return ctx.on_main(lambda: work(str(ctx.device)))

    def remembered(self, name: str, measure: Callable[[str], Result]) -> Result:
        """Return the result that an earlier job saved under this name, or else measure and save it."""
        path = self.folder / "evaluations" / f"{name}.json"

        def work(device: str) -> Result:
            try:
                result = files.read_json(path)
            except (FileNotFoundError, ValueError):
                result = measure(device)
                save_json(path, result)
            else:
                logger.info(f"The evaluation {path} is already finished")
            return dict(result)

        return self.on_main(work)


def save_json(path: Path, value: Any) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_json(path, value)
    except OSError as error:
        raise RunFailed(f"{path} can't be written: {error.strerror or error}; make room there") from error


class Trial(ABC):
    name: str
    metrics: tuple[str, ...]  # their mean ranks the models and the learning rates
    compared_metrics: tuple[str, ...] = ()  # the columns of a comparison on this task alone

    def score(self, result: Result) -> float:
        return fmean(result[metric] for metric in self.metrics)

    @abstractmethod
    def measure(self, entry: Entry, seeds: Sequence[int], workspace: Workspace) -> tuple[float | None, list[Result]]:
        """Return the learning rate, if the task has one, and a result for each seed that makes a difference."""


def trial_of(task: SuiteTask, models: Sequence[StoredModel], folder: Path) -> Trial:
    return EvaluationTrial(task, models) if task.flags["task"] in NAMES else FinetuningTrial(task, models, folder)


def _checked_metrics(asked: tuple[str, ...], main: str, known: Collection[str]) -> tuple[str, ...]:
    for metric in asked:
        if metric not in known:
            raise UsageError(f"the metric {metric} can't rank models on this task; choose from {', '.join(known)}")
    return asked or (main,)


class EvaluationTrial(Trial):
    def __init__(self, task: SuiteTask, models: Sequence[StoredModel]) -> None:
        kind = evaluation_class(task.flags["task"])
        kind.check_given(task.flags["task"], task.flags)
        self.name, self.metrics = task.name, _checked_metrics(task.metrics, kind.metrics[0], kind.metrics)
        self._evaluation = kind(replace(EvaluateFlags(dataset_config=None), **task.flags))
        flags = [task.flags.get(name) for name in ("task", "max_seq_length")]
        flags += [(name, task.flags[name]) for name in Retrieval.own_flags if name in task.flags]
        self._identity = files.digest(*flags, self._evaluation.identity)
        for model in models:
            model.require_language_model()
            self._evaluation.check(model)

    def measure(self, entry: Entry, seeds: Sequence[int], workspace: Workspace) -> tuple[None, list[Result]]:
        if not entry.is_random:
            return None, [self._result(entry, None, workspace)]
        return None, [self._result(entry, seed, workspace) for seed in seeds]

    def _result(self, entry: Entry, seed: int | None, workspace: Workspace) -> Result:
        model = entry.stored if seed is None else UntrainedModel(entry.model, seed)
        # sentence-transformers keeps a model's pooling in a subfolder.
        poolings = sorted(map(files.checksum, Path(model.location).glob("*/config.json")))
        name = entry.file_name(self.name, files.digest(self._identity, poolings), seed)
        return workspace.remembered(name, lambda device: self._evaluation.run(model, device))


class FinetuningTrial(Trial):
    def __init__(self, task: SuiteTask, models: Sequence[StoredModel], folder: Path) -> None:
        settings = dict(task.flags)
        require_task_and_data(settings)
        refuse_flags_of_other_tasks(settings["task"], settings)
        self.name, self.rates = task.name, learning_rates(settings.pop("lr", None))
        kind, flags = tasks.task_class(settings["task"]), read_request(settings, FinetuneFlags).flags()
        data = kind.read(flags.part(LabelledFlags))
        self.compared_metrics = kind.compared_metrics
        known = [metric for metric in kind.logged_metrics if metric not in _LOWER_IS_BETTER]
        if settings["task"] == "classification":
            known += ["matthews"] + ["binary_f1"] * (len(data.labels) == 2)
        self.metrics = _checked_metrics(task.metrics, kind.main_metric, known)
        self._test_sets = {
            name: LabelledSet(settings["task"], flags.part(LabelledFlags), source, data)
            for name, source in task.test_sets.items()
        }
        settings["max_seq_length"] = min(model.max_length(settings.get("max_seq_length")) for model in models)
        for model in models:
            kind.check_model(model, flags, ModelOverrides.of(settings))
        if task.max_training_rows:
            most = task.max_training_rows / len(data.training)
            settings["epochs"] = min(flags.epochs or most, most)
        self._settings, self._data_identities = settings, (identity_of(data.training), identity_of(data.validation))
        self._check_job({"checkpoint_dir": folder, "init_from": models[0].location})

    def _check_job(self, run: dict[str, Any]) -> None:
        """Refuse now what the first run of each rate would refuse, which may be hours away."""
        for rate in self.rates:
            start, _ = read_start(self._with_rate(rate) | run, FinetuneFlags)
        start.batch_plan(start.flags, launch_env().size)
        device = hardware.named_device("auto")
        hardware.choose_dtype(start.dtype, hardware.native_precisions(device), device)

    def measure(self, entry: Entry, seeds: Sequence[int], workspace: Workspace) -> tuple[float, list[Result]]:
        by_rate = {}
        for rate in self.rates:
            try:
                rates, results = zip(*(self._run(entry, rate, seed, workspace) for seed in seeds), strict=True)
                by_rate[rates[0]] = list(results)
            except RunDiverged:  # any other failure, such as a full disk, ends the comparison
                if rate == self.rates[-1] and not by_rate:
                    raise
                _log("WARNING", f"{entry.name} diverged at --lr {rate:g}, which is left out")
        means = {rate: fmean(map(self.score, results)) for rate, results in by_rate.items()}
        if len(self.rates) > 1:
            listed = ", ".join(f"{mean:.4f} at {rate:g}" for rate, mean in means.items())
            _log("INFO", f"The {' and '.join(self.metrics)} of {entry.name} by learning rate: {listed}")
        best = max(means, key=means.__getitem__)
        return best, by_rate[best]

    def _with_rate(self, rate: float | None) -> dict[str, Any]:
        return self._settings | ({} if rate is None else {"lr": rate})

    def _run(self, entry: Entry, rate: float | None, seed: int, workspace: Workspace) -> tuple[float, Result]:
        """Fine-tune once, and return the rate that the run took, with its result."""
        settings, specs = self._with_rate(rate), specs_of(FinetuneFlags)
        common = sorted((name, value) for name, value in settings.items() if specs[name].resume is not Resume.PER_JOB)
        name = entry.file_name(self.name, files.digest(common, *self._data_identities), seed)
        run = {"checkpoint_dir": workspace.folder, "run_name": name, "auto_resume": True}
        result = finetune(entry.model, **settings, **run, seed=seed, random_init=entry.is_random, new_head=True)
        if self._test_sets:
            with RunLog(launch_env().rank).collecting():
                result["test_sets"] = {
                    key: workspace.remembered(f"{name}.{rows.identity[:8]}", partial(rows.scores, result["model"]))
                    for key, rows in self._test_sets.items()
                }
        used = RunDirectory(Path(result["run"])).read_flags(FinetuneFlags).lr
        if workspace.is_temporary:
            shutil.rmtree(result.pop("run"))
            del result["model"]
        return used, result


def _log(level: str, message: str) -> None:
    if launch_env().rank == 0:
        logger.log(level, message)
