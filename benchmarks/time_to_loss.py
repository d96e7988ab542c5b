"""How soon --recipe fast reaches a validation loss: against the classic script, a strong peer, and itself."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import fire
from loguru import logger
from matplotlib.figure import Figure

from benchmarks.measuring import PRETRAIN, measure, print_table
from pretrain.experiment.metrics import read_rows
from pretrain.train import train

CLASSIC_STEPS = 10_000
CHANGES: dict[str, dict[str, Any]] = {
    "fast": {},
    "no window": {"attention_window": None},
    "no frequency bias": {"frequency_bias": False},
    "the whole vocabulary": {"sampled_vocabulary": None},
    "15% masking": {"mask_prob": 0.15},
    "Adam": {"optimizer": "adam"},
    "RoBERTa": {"arch": "roberta"},
    "classic": {"recipe": "classic"},
}


def rows_of(text: str, validation: str, minutes: float, **flags: Any) -> list[dict[str, Any]]:
    """Runs share a process, which spares their start-up. Only the end is validated, so no time goes to that."""
    logger.remove()
    data = {"dataset": text, "validation_dataset": validation, "checkpoint_every": 10**9}
    with tempfile.TemporaryDirectory() as folder:
        settings = {"checkpoint_dir": folder, "recipe": "fast", "train_minutes": minutes, **data, **flags}
        return read_rows(train(**settings))


def summary(name: str, rows: list[dict[str, Any]]) -> list[str]:
    last = [row for row in rows if "loss" in row][-1]
    return [name, f"{last['elapsed']:.0f}", f"{last['tokens'] / 1e6:.2f}", f"{rows[-1]['val_loss']:.2f}"]


def classic(text: str, validation: str, share: float = 0.01, **flags: Any) -> None:
    """Train for `share` of the time that the classic script's 10,000 steps would take."""
    baseline = measure([sys.executable, "-m", "benchmarks.baselines", "classic", text]).result
    corpus = measure([*PRETRAIN, "prepare"], dataset=text, validation_fraction=0).result
    seconds = CLASSIC_STEPS * 8 * corpus["tokens"] / corpus["sequences"] / baseline["tokens_per_second"]
    print(f"The classic script: {baseline['tokens_per_second']:,.0f} tokens/s, so {seconds:,.0f} s for its steps")
    rows = rows_of(text, validation, share * seconds / 60, **flags)
    print_table(["", "seconds", "million tokens", "validation loss"], [summary("fast", rows)])


def peer(text: str, validation: str, minutes: float = 40, rates: tuple[float, ...] = (5e-4, 1e-3, 2e-3)) -> None:
    """The peer at each rate, and the recipe in a quarter of its time."""
    table = []
    for rate in rates:
        with tempfile.TemporaryDirectory() as model:
            tokens = measure([sys.executable, "-m", "benchmarks.peer", text, model, minutes, rate]).result["tokens"]
            loss = measure([*PRETRAIN, "evaluate", model], dataset=validation).result["loss"]
        table.append([f"peer at {rate:g}", f"{60 * minutes:.0f}", f"{tokens / 1e6:.2f}", f"{loss:.2f}"])
    table.append(summary("fast", rows_of(text, validation, minutes / 4)))
    print_table(["", "seconds", "million tokens", "validation loss"], table)


def ablation(
    text: str, validation: str, minutes: float = 1, only: tuple[str, ...] = (), plot: str | None = None, **flags: Any
) -> None:
    """The recipe with one change a row, each for the same time."""
    rows_of(text, validation, minutes / 6, **flags)  # or the first row would pay for generating the kernels
    results = {name: rows_of(text, validation, minutes, **flags | CHANGES[name]) for name in only or CHANGES}
    print_table(["", "seconds", "million tokens", "validation loss"], [summary(*item) for item in results.items()])
    if plot:
        draw(results, Path(plot))


def draw(results: dict[str, list[dict[str, Any]]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "seconds", "ylabel": "loss", "ylim": (4, 8)})
    for name, rows in results.items():
        times, losses = zip(*((row["elapsed"], row["loss"]) for row in rows if "loss" in row), strict=True)
        (line,) = axes.plot(times, losses, label=name, linewidth=2.5 if name == "fast" else 1)
        axes.plot(times[-1], rows[-1]["val_loss"], "o", color=line.get_color())
    axes.set_title("Training loss; the dots are validation loss, at 15% masking")
    axes.legend(ncols=2)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    fire.Fire({"classic": classic, "peer": peer, "ablation": ablation})
