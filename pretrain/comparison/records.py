"""A comparison's results are summed up in one record for each model, and laid out as a table."""

import statistics
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pretrain.text import table

if TYPE_CHECKING:
    from pretrain.comparison.trials import Trial

Record = dict[str, Any]
Outcomes = Mapping["Trial", tuple[float | None, list[dict[str, Any]]]]  # the learning rate, and each seed's result


def task_record(name: str, outcomes: Outcomes) -> Record:
    ((trial, (lr, results)),) = outcomes.items()
    summaries = {metric: summarised([result[metric] for result in results]) for metric in trial.compared_metrics}
    by_metric = {key: {metric: summary[key] for metric, summary in summaries.items()} for key in ("mean", "spread")}
    return {"name": name, **by_metric, "lr": lr, "results": results}


def suite_record(name: str, outcomes: Outcomes) -> Record:
    """Each task counts once in the mean, whose spread is that of the seeds' own means."""
    tasks, scores = {}, []
    for trial, (lr, results) in outcomes.items():
        names = results[0].get("test_sets", ())
        test_sets = {key: [trial.score(result["test_sets"][key]) for result in results] for key in names}
        scores.append(seed_means(list(test_sets.values())) if test_sets else list(map(trial.score, results)))
        parts = {"test_sets": {key: summarised(values) for key, values in test_sets.items()}} if test_sets else {}
        details = {"metrics": list(trial.metrics), "lr": lr, **parts, "results": results}
        tasks[trial.name] = summarised(scores[-1]) | details
    return {"name": name, **summarised(seed_means(scores)), "tasks": tasks}


def seed_means(scores: list[list[float]]) -> list[float]:
    """Average lists of scores by seed. A score that depends on no seed comes alone, and stands for them all."""
    seeds = range(max(map(len, scores)))
    return [statistics.fmean(values[seed % len(values)] for values in scores) for seed in seeds]


def summarised(values: Sequence[float]) -> Record:
    return {"mean": statistics.fmean(values), "spread": statistics.stdev(values) if len(values) > 1 else None}


def comparison_table(records: Sequence[Record]) -> str:
    if "tasks" in records[0]:
        columns = suite_columns(records)
        labels = ["model", "", *(label for record in records for label in (record["name"], "  lr"))]
        rows = zip(labels, *columns, strict=True)
        return table([row for row in rows if any(row[1:])])
    header = ["model", *records[0]["mean"], "seeds", "lr"]
    baselines = records[0]["results"][0].get("baselines", {})
    untrained = [
        [name, *(score_cell(x[metric], None, 4) for metric in records[0]["mean"])] for name, x in baselines.items()
    ]
    return table([header, *map(_task_row, records), *untrained])


def _task_row(record: Record) -> list[str]:
    cells = [score_cell(mean, record["spread"][metric], 4) for metric, mean in record["mean"].items()]
    return [record["name"], *cells, str(len(record["results"])), _rate(record["lr"])]


def suite_columns(records: Sequence[Record]) -> list[list[str]]:
    """Each column has its title, its metric, and then a score and a learning rate for each model."""
    columns = []
    for name, first in records[0]["tasks"].items():
        for test_set in first.get("test_sets", [None]):
            column = [name if test_set is None else f"{name} {test_set}", "+".join(first["metrics"])]
            for task in (record["tasks"][name] for record in records):
                summary = task if test_set is None else task["test_sets"][test_set]
                column += [score_cell(summary["mean"], summary["spread"], 3), _rate(task["lr"])]
            columns.append(column)
    means = (cell for record in records for cell in (score_cell(record["mean"], record["spread"], 3), ""))
    return [*columns, ["mean", "", *means]]


def score_cell(mean: float, spread: float | None, decimals: int) -> str:
    return f"{mean:.{decimals}f}" + ("" if spread is None else f" ± {spread:.{decimals}f}")


def _rate(lr: float | None) -> str:
    return "" if lr is None else f"{lr:g}"
