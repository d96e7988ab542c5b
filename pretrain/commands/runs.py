from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pretrain.commands import Command, parsed
from pretrain.config.paths import absolute
from pretrain.config.spec import flag


@dataclass(frozen=True)
class RunsFlags:
    """Runs"""

    plot: str | None = flag(None, "Also draw the loss curves into this .png file.")


def runs(folder: str, **values: Any) -> None:
    from pretrain.experiment.overview import describe_runs, format_runs

    flags = parsed(RunsFlags, values)
    found = describe_runs(Path(absolute(folder)))
    if flags.plot:
        from pretrain.experiment.plot import plot_runs

        plot_runs(found, Path(absolute(flags.plot)))
    print(format_runs(found))


COMMAND = Command("List the runs in a folder, and draw their curves.", RunsFlags, runs, ("DIR",))
