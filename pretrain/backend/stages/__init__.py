"""Each ZeRO stage (Rajbhandari et al., 2020) has one adapter here, so the engine never asks for the stage."""

from typing import Any

from pretrain.backend.stages.base import Stage
from pretrain.backend.stages.zero0 import Zero0
from pretrain.backend.stages.zero1 import Zero1
from pretrain.backend.stages.zero2 import Zero2
from pretrain.backend.stages.zero3 import Zero3
from pretrain.config.deepspeed_file import zero_stage
from pretrain.distributed.context import DistContext


def stage_of(config: dict[str, Any], ctx: DistContext) -> Stage:
    return (Zero0, Zero1, Zero2, Zero3)[zero_stage(config)](config, ctx)
