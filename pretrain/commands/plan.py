from typing import Any

from pretrain.commands import Command, print_json
from pretrain.config.spec import parse_values
from pretrain.planning.flags import PlanFlags


def plan(**values: Any) -> None:
    wants_json = parse_values(PlanFlags, values).get("json")

    from pretrain.planning import plans, report

    planned = plans.make_plan(values)
    if wants_json:
        print_json(report.as_values(planned))
    else:
        print(report.as_text(planned))


COMMAND = Command("Estimate a run's memory and time under each ZeRO config, without training.", PlanFlags, plan)
