"""The curves of `pretrain runs --plot`."""

import io
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pretrain import files
from pretrain.errors import UsageError
from pretrain.experiment.metrics import number
from pretrain.experiment.overview import RunSummary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = ("png", "svg", "pdf")
_TIME_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))

Curve = tuple[list[float], list[float]]


def plot_runs(runs: Sequence[RunSummary], file: Path) -> None:
    """Draw training and validation loss against tokens and against time."""
    kind = file.suffix.lower().removeprefix(".")
    if kind not in _FORMATS:
        raise UsageError(f"--plot {file} does not end in .png, .svg or .pdf; try {file.stem or 'runs'}.png")
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the legend's numbers still tell runs apart
        draw(runs).savefig(picture, format=kind, dpi=130, bbox_inches="tight")
    try:
        files.write_bytes(file, picture.getvalue())
    except OSError as error:
        raise UsageError(f"Can't write --plot {file}: {error.strerror}; choose a file in a writable folder") from None


def draw(runs: Sequence[RunSummary]) -> "Figure":
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import EngFormatter

    longest = max((number(row, "elapsed") or 0 for run in runs for row in run.rows), default=0)
    unit, seconds = next((pair for pair in _TIME_UNITS if longest >= 3 * pair[1]), _TIME_UNITS[-1])
    palette = colormaps["tab10"] if len(runs) <= 10 else colormaps["turbo"].resampled(len(runs))
    figure = Figure(figsize=(11, 7), layout="constrained")
    grid = figure.subplots(2, 2, sharex="col", sharey="row")
    for (by_tokens, by_time), key, title in zip(grid, ("loss", "val_loss"), ("training", "validation"), strict=True):
        by_tokens.set_ylabel(f"{title} loss")
        for axes, against, scale in ((by_tokens, "tokens", 1), (by_time, "elapsed", seconds)):
            axes.grid(alpha=0.25)
            for index, run in enumerate(runs):
                xs, ys = _curve(run.rows, against, key)
                marker = "o" if len(xs) <= 30 else ""
                axes.plot(np.divide(xs, scale), ys, color=palette(index), linewidth=1.3, marker=marker, markersize=3)
            if not any(np.size(line.get_xdata()) for line in axes.lines):
                axes.text(0.5, 0.5, f"no {title} loss logged", ha="center", color="gray", transform=axes.transAxes)
                axes.set_yticks([])
    grid[1, 0].set_xlabel("tokens")
    grid[1, 0].xaxis.set_major_formatter(EngFormatter(sep=""))
    grid[1, 1].set_xlabel(f"{unit} of training")
    # Below the figure, which grows to hold it, so that many runs or long names don't squeeze the curves.
    legend = figure.legend(
        [Line2D([], [], color=palette(index)) for index in range(len(runs))],
        [f"{index}. {run.name}" for index, run in enumerate(runs, 1)],
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        ncols=2,
        frameon=False,
    )
    for label in legend.get_texts():
        label.set(parse_math=False, usetex=False, fontfamily=_font_families(label.get_text()))
    return figure


def _curve(rows: list[dict[str, Any]], against: str, key: str) -> Curve:
    """The values of `key`, with a gap for a null. Validation rows hold only a step, which the training rows place."""
    known = {0: 0.0} | {row["step"]: x for row in rows if (x := number(row, against)) is not None}
    steps = sorted(known)
    chosen = [row for row in rows if key in row]
    wanted = np.array([row["step"] for row in chosen])
    xs = np.interp(wanted, steps, [known[step] for step in steps])
    if steps[-1]:  # past the last training row, go on at the mean pace
        xs += np.maximum(wanted - steps[-1], 0) * known[steps[-1]] / steps[-1]
    return xs.tolist(), [math.nan if (y := number(row, key)) is None else y for row in chosen]


def _font_families(text: str) -> list[str]:
    """The default font, and installed ones for the characters that it lacks, such as Chinese."""
    from matplotlib import font_manager

    families = ["sans-serif"]
    default = font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=families)))
    missing = set(map(ord, text)) - default.get_charmap().keys()
    for entry in font_manager.fontManager.ttflist if missing else ():
        if entry.name.startswith("Last Resort") or entry.name in families:  # it draws a box for every character
            continue
        try:
            found = missing & font_manager.get_font(entry.fname).get_charmap().keys()
        except (OSError, RuntimeError):
            continue
        if found:
            families.append(entry.name)
            missing -= found
        if not missing:
            break
    return families
