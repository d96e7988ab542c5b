"""This module wraps the DeepSpeed engine in the few operations that training needs."""

import gc
import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from loguru import logger
from torch import Tensor

from pretrain.backend import compat, parameter_groups
from pretrain.backend.muon import Muon
from pretrain.backend.shards import WEIGHT, SavedState, StateWriter
from pretrain.backend.stages import stage_of
from pretrain.data.rng import splitmix64
from pretrain.distributed.context import DistContext
from pretrain.distributed.hardware import TORCH_TYPES
from pretrain.distributed.stopwatch import Stopwatch
from pretrain.distributed.transfers import Readout
from pretrain.model.compilation import CompilerFailed
from pretrain.model.packed_model import PackedModel

T = TypeVar("T")
_WEIGHTS_WORTH_COLLECTING = 10**7
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")

# It takes a function that runs the model on the micro-batch of a number, and the micro-batches. It yields their losses.
StepLosses = Callable[[Callable[..., Tensor], list[Any]], Iterator[Tensor]]


@dataclass(frozen=True)
class StepOutput:
    """A step's tensors stay on their device until they are needed."""

    loss: Tensor  # this rank's sum
    norm: Readout  # of the gradient; it is not finite in a step that was skipped
    is_pending: bool  # the device decides on the skip, and asking would wait for it
    has_lowest_scale: bool
    forward_seconds: float

    @property
    def is_skipped(self) -> bool:
        return not math.isfinite(self.norm.value)


class Engine:
    def __init__(
        self,
        model: PackedModel,
        config: dict[str, Any],
        ctx: DistContext,
        by_muon: Collection[str] = (),
        timeout: timedelta | None = None,
    ) -> None:
        """The model's weights may be empty: `load` or `restore` must follow."""
        self.model, self.config, self._ctx, self._by_muon = model, config, ctx, set(by_muon)
        self._stage = stage = stage_of(config, ctx)
        self._stopwatch = Stopwatch(ctx.device)
        self.dtype = next((name for name in ("bf16", "fp16") if config[name]["enabled"]), "fp32")
        with ExitStack() as restorers, compat.starting_an_engine():
            restorers.enter_context(compat.restoring_globals())
            # Untouched memory takes no room, so under stage 3 the model is never whole.
            for parameter in model.parameters():
                parameter.data = torch.empty_like(parameter, dtype=TORCH_TYPES[self.dtype])
            stage.prepare(model)
            grouped = parameter_groups.grouped(model.shapes, self._by_muon, stage.bucket_size, model.lr_group)
            groups = [{"params": list(map(model.get_parameter, names)), **settings} for names, settings in grouped]
            settings = {key: value for key, value in config["optimizer"]["params"].items() if key != "torch_adam"}
            muon = Muon(groups, **settings) if by_muon else None
            self._engine = stage.initialize(model, muon, groups)
            self._restorers = restorers.pop_all()
        if timeout:
            compat.set_timeout(timeout)
        self._optimizer, self._shards = self._engine.basic_optimizer, stage.shards
        self._scaler = compat.loss_scaler(self._engine) if self.dtype == "fp16" else None
        self._first_scaler_state = self.scaler_state()
        if muon:
            muon.attach(self._shards, ctx, torch.bfloat16 if self.dtype == "bf16" else torch.float32, stage.is_sharded)

    def step(
        self,
        batches: list[Any],
        num_targets: int,
        lr: float,
        seed: int,
        step_losses: StepLosses | None = None,
        group_lrs: dict[str, float] | None = None,
    ) -> StepOutput:
        """Follow the mean gradient over the step's targets, on all ranks and micro-steps."""

        def seeded(number: int, options: dict[str, Any]) -> Tensor:
            torch.manual_seed(int(splitmix64(seed, self._ctx.data_rank, number + 1)[0]))
            output: Tensor = self._engine(batches[number], **options)
            return output

        def forward(number: int, **options: Any) -> Tensor:
            return self.call(lambda: seeded(number, options))

        upcoming = step_losses(forward, batches) if step_losses else map(forward, range(len(batches)))
        for group in self._optimizer.param_groups:
            group["lr"] = (group_lrs or {}).get(group.get("lr_group"), lr)
        compat.forget_beta_powers(self._optimizer)
        own_scale, scale = self._stage.missing_loss_scale, self.loss_scale
        # DeepSpeed averages over ranks and micro-steps.
        weight = own_scale * self._ctx.data_size * len(batches) / max(1, num_targets)
        losses = []
        for number in range(1, len(batches) + 1):
            with self._stopwatch.running():
                loss = next(upcoming)
            losses.append(loss.detach())
            # An infinite loss can have a finite gradient; this makes it NaN, for the norm to find.
            self._engine.backward(loss * (weight + 0 * losses[-1]))
            if number < len(batches):
                self._engine.step()  # which only counts the micro-step
        norm = torch.as_tensor(self._stage.finish_step(), dtype=torch.float64) / own_scale
        is_lowest = scale is not None and scale <= self.config["fp16"].get("min_loss_scale", 1)
        return StepOutput(
            torch.stack(losses).sum(), Readout(norm), self._stage.skips_on_device, is_lowest, self._stopwatch.lap()
        )

    def run_eagerly(self, why: str, is_shared: bool = False) -> None:
        self.set_options({"compiler": None})
        message = f"The run goes on uncompiled, since {why}"
        if self._ctx.is_main:
            logger.warning(message)
        elif not is_shared:  # only rank 0 logs
            print(f"Rank {self._ctx.rank}: {message}", file=sys.stderr)

    def call(self, function: Callable[[], T]) -> T:
        """Call a function that runs the model forward, and once more if the compiler fails in it."""
        try:
            return function()
        except CompilerFailed as error:
            self.run_eagerly(f"the compiler failed ({error})")
        return function()

    def set_options(self, options: Mapping[str, Any]) -> None:
        """Change some fields of the model's `ForwardOptions`."""
        self.model.options = replace(self.model.options, **options)

    @contextmanager
    def evaluating(self, options: Mapping[str, Any]) -> Iterator[Any]:
        """Yield the model to call, with these options. All ranks must call it equally often."""
        self.set_options(options)
        self._engine.eval()
        try:
            with torch.no_grad():
                yield self._engine
        finally:
            self._engine.train()

    @property
    def loss_scale(self) -> float | None:
        return float(self._scaler.cur_scale) if self._scaler else None

    def scaler_state(self) -> dict[str, float]:
        return {name: getattr(self._scaler, name) for name in _SCALER_FIELDS if hasattr(self._scaler, name)}

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Start from these weights, unrounded whatever the precision."""
        missing = set(self.model.shapes)
        for name, weight in weights:
            missing.discard(name)
            if shard := self._shards.get(name):
                shard.fragment.within(shard.master).copy_(shard.fragment.cut_from(weight))
        assert not missing, f"no first weights for {sorted(missing)}"
        self._reset(0, 0, {})

    def restore(self, saved: SavedState, steps: int, skipped: int, scaler_state: dict[str, float]) -> None:
        for shard in self._shards.values():
            shard.fragment.within(shard.master).copy_(saved.read(shard.fragment, WEIGHT))
        self._reset(steps, skipped, scaler_state)
        for shard in self._shards.values():
            for kind, moment in self._optimizer.state[shard.master].items():
                if kind != "step":
                    shard.fragment.within(moment).copy_(saved.read(shard.fragment, kind))

    @torch.no_grad()
    def _reset(self, steps: int, skipped: int, scaler_state: dict[str, float]) -> None:
        self._stage.publish_masters()
        self._engine.global_steps, self._engine.skipped_steps = steps, skipped
        for name, value in (self._first_scaler_state | scaler_state).items() if self._scaler else ():
            setattr(self._scaler, name, value)
        self._optimizer.state.clear()
        for name, shard in self._shards.items():
            if not (state := self._optimizer.state[shard.master]):
                state["step"] = steps - skipped
                if isinstance(self._optimizer, torch.optim.AdamW):
                    state["step"] = torch.tensor(float(steps - skipped), device=shard.master.device)
                for kind in ("exp_avg",) if name in self._by_muon else ("exp_avg", "exp_avg_sq"):
                    state[kind] = torch.zeros_like(shard.master)
        self._engine.train()

    def has_finite_weights(self) -> bool:
        return all(math.isfinite(x.fragment.within(x.master).sum()) for x in self._shards.values())

    def weights(self) -> dict[str, Tensor]:
        """Gather the whole fp32 weights on rank 0. They may share memory with the engine's."""
        weights = {}
        for name, shape in self.model.shapes.items():
            shard = self._shards.get(name)
            if shard and self._ctx.size == 1:
                whole = shard.fragment.within(shard.master).view(shape).cpu()
            else:
                # Adding to negative zeros leaves every bit as it is.
                whole = torch.full(shape, -0.0)
                if shard and not shard.is_copy:
                    shard.fragment.put_into(whole, shard.fragment.within(shard.master).cpu())
                self._ctx.reduce_to_main(whole)
            if self._ctx.is_main:
                weights[name] = whole
        return weights

    def save(self, folder: Path) -> StateWriter:
        """Write DeepSpeed's files into `folder`, which exists. The writer's `finish` tells how that went."""
        writer = StateWriter(self._shards, self._optimizer.state)
        self._engine.checkpoint_engine.save = writer.save
        self._engine.save_checkpoint(str(folder.parent), folder.name, save_latest=False)
        return writer

    def close(self) -> None:
        self._engine.destroy()
        self._restorers.close()
        is_large = self.model.weight_count > _WEIGHTS_WORTH_COLLECTING
        del self._engine, self._stage, self._optimizer, self._shards, self.model
        if is_large or self._ctx.device.type == "cuda":
            gc.collect()  # the engine is full of cycles, and another may need its memory at once
            torch.cuda.empty_cache()
