"""This benchmark shows how the quick suite's scores grow with pretraining, and whether word overlap explains them."""

import json
import re
from collections import defaultdict
from pathlib import Path
from statistics import fmean, median
from typing import Any

import fire
import yaml
from matplotlib.figure import Figure

from benchmarks.measuring import PRETRAIN, measure, print_table
from pretrain.comparison.records import score_cell, seed_means, summarised
from pretrain.experiment.metrics import read_rows

SUITE = Path(__file__).with_name("suite.yaml")
MISLEADING = "SNLI, misleading"


def _overlap(pair: dict[str, str]) -> float:
    premise, hypothesis = (set(re.findall(r"\w+", pair[side].lower())) for side in ("premise", "hypothesis"))
    return len(premise & hypothesis) / len(hypothesis)


def misleading_pairs(pairs: list[dict[str, str]]) -> list[dict[str, str]]:
    """Keep the pairs on which the lexical overlap heuristic (McCoy et al., 2019) is wrong about entailment."""
    middle = median(map(_overlap, pairs))
    return [pair for pair in pairs if (_overlap(pair) > middle) != (pair["label"] == "entailment")]


def score(model: str, data_dir: str, output: str, tasks: tuple[str, ...] = (), **flags: Any) -> None:
    """Run the suite, or its named `tasks`, with SNLI's misleading pairs as a test set. `flags` go to `compare`."""
    suite, folder = yaml.safe_load(SUITE.read_text("utf-8")), Path(output).resolve().with_suffix("")
    folder.mkdir(parents=True, exist_ok=True)
    snli = next(task for task in suite["tasks"] if task["name"] == "SNLI")
    pairs = list(map(json.loads, Path(data_dir, snli["validation_dataset"]).read_text("utf-8").splitlines()))
    (folder / "misleading.jsonl").write_text("".join(f"{json.dumps(pair)}\n" for pair in misleading_pairs(pairs)))
    snli["test_sets"] = {MISLEADING: {"dataset": str(folder / "misleading.jsonl")}}
    suite["tasks"] = [task for task in suite["tasks"] if not tasks or task["name"] in tasks]
    (folder / "suite.yaml").write_text(yaml.safe_dump(suite))
    files = {"suite": folder / "suite.yaml", "checkpoint_dir": folder / "runs", "output": output}
    measure([*PRETRAIN, "compare", model], data_dir=data_dir, **files, **flags)


def _columns(tasks: dict[str, Any]) -> dict[str, list[float]]:
    """Return each task's score by seed. The misleading pairs are a part of SNLI, so they stay out of the mean."""
    columns = {name: [result[task["metrics"][0]] for result in task["results"]] for name, task in tasks.items()}
    columns["Mean"] = seed_means(list(columns.values()))
    if "SNLI" in tasks:
        columns[MISLEADING] = [result["test_sets"][MISLEADING]["accuracy"] for result in tasks["SNLI"]["results"]]
    return columns


def _tokens(model: str) -> int | None:
    """Return the tokens that a run has trained on: none for random weights, and unknown for another's model."""
    if model.endswith("(random weights)"):
        return 0
    return max((row.get("tokens", 0) for row in read_rows(Path(model))), default=None)


def _draw(models: dict[str, dict[str, list[float]]], path: str) -> None:
    """Runs lie on a curve over their tokens, and any other model is a level line."""
    tokens, names = {model: _tokens(model) for model in models}, list(next(iter(models.values())))
    runs = sorted((count / 1e6, model) for model, count in tokens.items() if count is not None)
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(2, -(-len(names) // 2), number, title=name)
        axes.plot([x for x, _ in runs], [fmean(models[model][name]) for _, model in runs], "o-", label="pretrain")
        for model in (model for model, count in tokens.items() if count is None):
            axes.axhline(fmean(models[model][name]), color="grey", linestyle="--", label=Path(model).name)
    figure.axes[0].legend()
    figure.supxlabel("Million tokens of pretraining; 0 is random weights")
    figure.savefig(path, dpi=80)


def report(*outputs: str, plot: str | None = None) -> None:
    """Print the mean and standard deviation over seeds of each model in the files that `score` wrote."""
    tasks: dict[str, dict[str, Any]] = defaultdict(dict)
    for output in outputs:
        for record in json.loads(Path(output).read_text("utf-8")):
            tasks[record["name"]] |= record["tasks"]
    models = {name: _columns(own) for name, own in tasks.items()}
    rows = [
        [name, *(score_cell(**summarised(scores), decimals=3) for scores in columns.values())]
        for name, columns in models.items()
    ]
    print_table(["Model", *next(iter(models.values()))], rows)
    if plot:
        _draw(models, plot)


if __name__ == "__main__":
    fire.Fire({"score": score, "report": report})
