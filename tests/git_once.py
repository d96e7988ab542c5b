"""Asks git about this repository once in a process. Its two calls would take a third of each tiny run."""

import functools
from pathlib import Path

from pretrain.experiment import provenance


def install():
    ask, root = provenance._git, Path(__file__).parents[1]
    once = functools.cache(ask)
    provenance._git = lambda *arguments: (once if Path.cwd() == root else ask)(*arguments)
