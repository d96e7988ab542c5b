"""A stage's adapter starts DeepSpeed's engine, and knows where that keeps each rank's part of the weights."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from pretrain.backend import compat
from pretrain.backend.shards import ParamFragment, Shard
from pretrain.distributed.context import DistContext
from pretrain.model.packed_model import PackedModel


class Place(NamedTuple):
    master: Tensor
    start: int  # in the flattened weight
    size: int
    offset: int  # in the master tensor


class Stage(ABC):
    is_sharded: ClassVar[bool] = True  # each rank has the optimizer's state for only a part of the weights
    skips_on_device = False  # the device decides whether a step is skipped, and asking would wait for it
    shards: dict[str, Shard]  # by the weights' names; a rank has none for a weight of which it holds nothing

    def __init__(self, config: dict[str, Any], ctx: DistContext) -> None:
        self._config, self._ctx = config, ctx

    def prepare(self, model: PackedModel) -> None:  # noqa: B027
        """Make the model ready, before its parameters are put into groups."""

    @property
    def bucket_size(self) -> float:
        """A parameter group has at most this many elements."""
        return math.inf

    def initialize(self, model: PackedModel, optimizer: Any, groups: list[dict[str, Any]]) -> Any:
        """Return DeepSpeed's engine."""
        self._engine, *_ = compat.import_deepspeed().initialize(
            model=model, optimizer=optimizer, model_parameters=groups, config=self._config
        )
        compat.patch_engine(self._engine)
        places = ((name, weight, self._locate(weight)) for name, weight in model.named_parameters())
        self.shards = {name: self._shard(name, weight, model.shapes[name], at) for name, weight, at in places if at}
        return self._engine

    @abstractmethod
    def _locate(self, parameter: Any) -> Place | None:
        """Find this rank's part of a weight, if it has one."""

    @abstractmethod
    def publish_masters(self) -> None:
        """Copy the master weights into the model."""

    @property
    def missing_loss_scale(self) -> float:
        """The loss must be multiplied by this, where DeepSpeed fails to."""
        return 1.0

    def finish_step(self) -> Tensor | float:
        """Update the weights after the last micro-step. Return the gradient's norm, which is NaN after a skip."""
        self._engine.step()
        return self._engine.get_global_grad_norm() if self._engine.was_step_applied() else math.nan

    def _own_shape(self, parameter: Any) -> tuple[int, ...]:
        """Return the shape that tensor parallelism has left this rank."""
        return tuple(parameter.shape)

    def _shard(self, name: str, parameter: Any, shape: tuple[int, ...], place: Place) -> Shard:
        ctx, own_shape = self._ctx, self._own_shape(parameter)
        cut = next((dim for dim, size in enumerate(own_shape) if size != shape[dim]), None)
        assert cut is None or own_shape[cut] * ctx.tensor_size == shape[cut], f"{name} is split unevenly"
        slicing = (0, 0, 1) if cut is None else (cut, ctx.tensor_rank, ctx.tensor_size)
        is_copy = (cut is None and ctx.tensor_rank > 0) or (not self.is_sharded and ctx.data_rank > 0)
        return Shard(place.master, ParamFragment(name, shape, place.start, place.size, place.offset, *slicing), is_copy)
