"""These commands train a model, or plan its training."""

from typing import Any

from pretrain.commands import Command, print_json, printing_json
from pretrain.comparison.compare import COMPARE_FLAGS, compare, comparison_table
from pretrain.config.finetune_flags import FINETUNE_FLAGS
from pretrain.config.flags import Flags
from pretrain.config.spec import parse_values
from pretrain.distributed.launch_env import launch_env
from pretrain.planning.flags import PlanFlags
from pretrain.run.finetune import finetune
from pretrain.train import train


def _compare(*models: str, **values: Any) -> None:
    records = compare(*models, **values)
    if launch_env().rank == 0:
        print(comparison_table(records))


def plan(**values: Any) -> None:
    wants_json = parse_values(PlanFlags, values).get("json")

    from pretrain.planning import plans

    planned = plans.make_plan(values)
    if wants_json:
        print_json(plans.as_values(planned))
    else:
        print(plans.as_text(planned))


TRAIN = Command("Pretrain a model under --checkpoint_dir, or resume --load_checkpoint_dir.", Flags, train)
_finetune = printing_json(finetune, on_all_ranks=True)
FINETUNE = Command("Fine-tune a model on labelled texts or words.", FINETUNE_FLAGS, _finetune, ("[MODEL]",))
COMPARE = Command("Measure models on a task or a suite, and print one table.", COMPARE_FLAGS, _compare, ("MODEL...",))
PLAN = Command("Estimate a run's memory, time, disk and cost, and print its command.", PlanFlags, plan)
