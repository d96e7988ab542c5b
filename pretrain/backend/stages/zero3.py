"""ZeRO 3 shards the weights too, and gathers each only while its module runs."""

from dataclasses import replace
from typing import Any

import torch.distributed as dist

from pretrain.backend import compat
from pretrain.backend.stages.base import Place, Stage
from pretrain.model.packed_model import PackedModel


class Zero3(Stage):
    def prepare(self, model: PackedModel) -> None:
        deepspeed = compat.import_deepspeed()
        model.options = replace(model.options, is_partitioned=True)
        deepspeed.comm.init_distributed()
        deepspeed.zero.Init(module=model, config_dict_or_path=self._config)
        compat.move_buffers(model.hf_model, self._ctx.device)
        for parameter in model.external_parameters():
            deepspeed.zero.register_external_parameter(model, parameter)

    def _locate(self, parameter: Any) -> Place | None:
        optimizer = self._engine.optimizer
        number, offset, size = optimizer.grad_position[optimizer.get_param_id(parameter)]
        start = size * dist.get_rank(optimizer.dp_process_group)
        size = min(size, parameter.ds_numel - start)
        return Place(optimizer.fp32_partitioned_groups_flat[number], start, size, offset) if size > 0 else None

    def _own_shape(self, parameter: Any) -> tuple[int, ...]:
        return tuple(parameter.ds_shape)

    def publish_masters(self) -> None:
        optimizer = self._engine.optimizer
        optimizer._partition_all_parameters()
        for number in range(len(optimizer.fp16_groups)):
            optimizer._reassign_or_swap_out_partitioned_parameters(number)
        if optimizer.persistent_parameters:
            optimizer.persistent_parameters[0].all_gather(optimizer.persistent_parameters)
