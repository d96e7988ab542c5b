"""ZeRO 2 shards the optimizer's state and the gradients, in one flat partition for each parameter group."""

from typing import Any

from pretrain.backend.stages.base import Place, Stage


class Zero2(Stage):
    def _locate(self, parameter: Any) -> Place | None:
        if (mapping := parameter._hp_mapping) is None or mapping.lp_fragment_address.numel <= 0:
            return None
        master = self._masters()[mapping.param_group_index]
        address = mapping.lp_fragment_address
        return Place(master, address.start, address.numel, mapping.hp_fragment_address.start)

    def _masters(self) -> Any:
        """With tensor parallelism, bf16 with fp32 sums gets an optimizer class of its own."""
        from deepspeed.runtime.bf16_optimizer import BF16_Optimizer

        optimizer = self._engine.optimizer
        if isinstance(optimizer, BF16_Optimizer):
            return optimizer.fp32_groups_flat_partition
        return optimizer.single_partition_of_fp32_groups

    def publish_masters(self) -> None:
        self._engine.optimizer.update_lp_params()
