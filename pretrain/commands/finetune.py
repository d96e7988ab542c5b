from typing import Any

from pretrain.commands import Command, print_json
from pretrain.downstream.finetuning import finetune
from pretrain.downstream.flags import FINETUNE_FLAGS
from pretrain.training.placement import placement


def _run(*model: str, **values: Any) -> None:
    result = finetune(*model, **values)
    if placement().rank == 0:
        print_json(result)


COMMAND = Command("Teach a model to classify texts or to tag words.", FINETUNE_FLAGS, _run, ("[MODEL]",))
