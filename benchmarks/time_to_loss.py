"""This benchmark measures the time to loss of --recipe fast against the classic script, a peer and its ablations.

With --side_by_side each run gets one core to itself, and as many run at once as there are cores.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

import fire
from matplotlib.figure import Figure

from benchmarks.measuring import PRETRAIN, measure, print_table, trained

CLASSIC_STEPS = 10_000
CHANGES: dict[str, dict[str, Any]] = {
    "fast": {},
    "no_causal_phase": {"causal_fraction": 0},
    "window": {"attention_window": 2, "widen_within": 600},
    "no_frequency_bias": {"frequency_bias": False},
    "whole_vocabulary": {"sampled_vocabulary": "none"},
    "masking_15": {"mask_prob": 0.15},
    "adam": {"optimizer": "adam"},
    "roberta": {"arch": "roberta"},
    "classic": {"recipe": "classic"},
}


@dataclass(frozen=True)
class Result:
    tokens: int
    validation_loss: float
    curve: list[tuple[float, float]]  # seconds, and the training loss


# A contender takes a prefix for its command, which pins it to a core.
Contender = Callable[[list[str]], Result]


def ours(text: str, validation: str, minutes: float, flags: dict[str, Any], prefix: list[str]) -> Result:
    """Only the end is validated and saved, so no time goes to that."""
    data = {"dataset": text, "validation_dataset": validation, "checkpoint_every": 10**9}
    rows, _ = trained([*prefix, *PRETRAIN, "train"], **{"recipe": "fast", "train_minutes": minutes, **data, **flags})
    steps = [row for row in rows if "loss" in row]
    return Result(steps[-1]["tokens"], rows[-1]["val_loss"], [(row["elapsed"], row["loss"]) for row in steps])


def theirs(text: str, validation: str, minutes: float, lr: float, prefix: list[str]) -> Result:
    with tempfile.TemporaryDirectory() as model:
        report = measure([*prefix, sys.executable, "-m", "benchmarks.peer", text, model, minutes, lr]).result
        loss = measure([*prefix, *PRETRAIN, "evaluate", model], dataset=validation).result["loss"]
    return Result(report["tokens"], loss, report["curve"])


def race(contenders: dict[str, Contender], side_by_side: bool = False, plot: str | None = None) -> None:
    free_cores: SimpleQueue[list[str]] = SimpleQueue()
    for core in sorted(os.sched_getaffinity(0)) if side_by_side else [None]:
        free_cores.put([] if core is None else ["env", "OMP_NUM_THREADS=1", "taskset", "--cpu-list", str(core)])

    def run(name: str) -> Result:
        prefix = free_cores.get()
        try:
            result = contenders[name](prefix)
        finally:
            free_cores.put(prefix)
        print(f"{name}: {result.validation_loss:.3f} after {result.tokens:,} tokens", file=sys.stderr, flush=True)
        return result

    with ThreadPoolExecutor(free_cores.qsize()) as pool:
        results = dict(zip(contenders, pool.map(run, contenders), strict=True))
    table = [
        [name, f"{x.curve[-1][0]:.0f}", f"{x.tokens / 1e6:.2f}", f"{x.validation_loss:.2f}"]
        for name, x in results.items()
    ]
    print_table(["", "seconds", "million tokens", "validation loss"], table)
    if plot:
        draw(results, plot)


def draw(results: dict[str, Result], path: str) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "seconds", "ylabel": "loss"})
    for name, result in results.items():
        times, losses = zip(*result.curve, strict=True)
        (line,) = axes.plot(times, losses, label=name, linewidth=2.5 if name == "fast" else 1)
        axes.plot(times[-1], result.validation_loss, "o", color=line.get_color())
    axes.set_ylim(top=8)
    axes.set_title("Training loss; the dots are validation loss, at 15% masking")
    axes.legend(ncols=2)
    figure.savefig(path, dpi=100)


def classic(text: str, validation: str, share: float = 0.01, **flags: Any) -> None:
    """Train for `share` of the time that the classic script's 10,000 steps would take."""
    baseline = measure([sys.executable, "-m", "benchmarks.baselines", "classic", text]).result
    corpus = measure([*PRETRAIN, "prepare"], dataset=text, validation_fraction=0).result
    seconds = CLASSIC_STEPS * 8 * corpus["tokens"] / corpus["sequences"] / baseline["tokens_per_second"]
    print(f"The classic script: {baseline['tokens_per_second']:,.0f} tokens/s, so {seconds:,.0f} s for its steps")
    race({"fast": partial(ours, text, validation, share * seconds / 60, flags)})


def peer(
    text: str,
    validation: str,
    minutes: float = 40,
    rates: tuple[float, ...] = (5e-4, 1e-3, 2e-3),
    shares: tuple[float, ...] = (0.125, 0.25),
    side_by_side: bool = False,
    plot: str | None = None,
    **flags: Any,
) -> None:
    """Train the peer at each learning rate, and the recipe for each of the `shares` of the peer's time."""
    peers: dict[str, Contender] = {f"peer at {x:g}": partial(theirs, text, validation, minutes, x) for x in rates}
    own = {f"fast for {minutes * x:g}": partial(ours, text, validation, minutes * x, flags) for x in shares}
    race(peers | own, side_by_side, plot)


def ablation(
    text: str,
    validation: str,
    minutes: float = 5,
    only: tuple[str, ...] = tuple(CHANGES),
    side_by_side: bool = False,
    plot: str | None = None,
    **flags: Any,
) -> None:
    """Train the recipe with one change per row, each for the same time."""
    race({name: partial(ours, text, validation, minutes, flags | CHANGES[name]) for name in only}, side_by_side, plot)


if __name__ == "__main__":
    fire.Fire({"classic": classic, "peer": peer, "ablation": ablation})
