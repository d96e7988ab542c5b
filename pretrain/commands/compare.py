from typing import Any

from pretrain.commands import Command
from pretrain.downstream.comparing import COMPARE_FLAGS, compare, comparison_table
from pretrain.training.placement import placement


def _run(*models: str, **values: Any) -> None:
    records = compare(*models, **values)
    if placement().rank == 0:
        print(comparison_table(records))


COMMAND = Command("Fine-tune models over several seeds, and print one table.", COMPARE_FLAGS, _run, ("MODEL...",))
