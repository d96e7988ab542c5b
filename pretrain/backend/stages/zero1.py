"""ZeRO 1 shards the optimizer's state. Its partitions are those of stage 2, and its step is the flat one."""

from typing import Any

from pretrain.backend import compat, flat_step
from pretrain.backend.stages.zero2 import Zero2
from pretrain.model.packed_model import PackedModel


class Zero1(Zero2):
    @property
    def bucket_size(self) -> float:
        if not flat_step.applies(self._config):
            return super().bucket_size
        return flat_step.bucket_size(self._ctx.size, self._config["zero_optimization"]["reduce_bucket_size"])

    def initialize(self, model: PackedModel, optimizer: Any, groups: list[dict[str, Any]]) -> Any:
        if not flat_step.applies(self._config):
            return super().initialize(model, optimizer, groups)
        with compat.plain_zero_optimizer():
            engine = super().initialize(model, optimizer, groups)
        self.skips_on_device = flat_step.FlatStep(engine, model).skips_on_device
        return engine
