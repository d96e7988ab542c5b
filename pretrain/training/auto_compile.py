"""`--compile auto` compiles a run that is long enough to repay it, once its first step agrees with the eager one."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pretrain.backend.engine import Engine
from pretrain.config import checks, scaling
from pretrain.config.batch import BatchPlan
from pretrain.config.flags import Flags
from pretrain.distributed.context import DistContext
from pretrain.model.compilation import Compiler, CompilerFailed
from pretrain.model.dropout import rate_of
from pretrain.model.kernels import Kernels
from pretrain.model.packed_model import PackedModel

# Compiling is taken to cost a minute, and to save a tenth of the time or more.
_FEWEST_MINUTES = 10
# Fused kernels round less often than eager ones, so in 16 bits their gradients differ by a few per cent.
_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 0.01, 0.1
_SHARE_OF_WHOLE_GRADIENT = 0.05  # a weight whose gradient is nearly nothing has mostly noise
_FP16_SCALE = 1024.0


def compiler_for(flags: Flags, plan: BatchPlan, stage: int, kernels: Kernels) -> Compiler | None:
    """The whole run's length decides, so that a resumed job computes as the first one did."""
    if not kernels.compiles or flags.compile is False:
        return None
    if flags.compile is True:
        return Compiler()
    tokens = plan.per_step * (1 if plan.by_tokens else flags.max_seq_length) * (flags.num_iterations or math.inf)
    minutes = min(tokens / plan.ranks / scaling.tokens_per_second(flags, True) / 60, flags.train_minutes or math.inf)
    return Compiler(is_optional=True) if checks.can_compile(flags, stage) and minutes >= _FEWEST_MINUTES else None


def check_first_step(engine: Engine, batch: Any, ctx: DistContext) -> None:
    """Compare the compiled loss and gradients with the eager ones. A fault on any rank makes all go on eagerly."""
    compiler = engine.model.options.compiler
    fault = _fault(engine.model, batch, engine.dtype) if compiler and compiler.is_optional else None
    faults = {rank: x for rank, x in enumerate(ctx.all_gather(fault)) if x}
    if faults:
        rank, fault = min(faults.items())
        engine.run_eagerly(f"{fault} on rank {rank}" if rank else fault, is_shared=True)


def _fault(model: PackedModel, batch: Any, dtype: str) -> str | None:
    options, scale = model.options, (_FP16_SCALE if dtype == "fp16" else 1.0) / max(1, batch.num_targets)
    # The compiler draws other dropout masks.
    model.train(not any(rate_of(x) or getattr(x, "attention_dropout", 0) for x in model.modules()))
    try:
        loss, gradients = _loss_and_gradients(model, batch, scale)
        model.options = replace(options, compiler=None)
        eager_loss, eager_gradients = _loss_and_gradients(model, batch, scale)
    except CompilerFailed as error:
        return f"the compiler failed ({error})"
    except torch.OutOfMemoryError:
        return "there is no room to check the compiled step against the eager one"
    finally:
        model.options = options
        model.train()
    if not abs(loss - eager_loss) <= _LOSS_TOLERANCE * abs(eager_loss):
        return f"the compiled loss is {loss:.6g} where the eager one is {eager_loss:.6g}"
    norms = {name: float(x.float().norm()) for name, x in eager_gradients.items()}
    floor = _SHARE_OF_WHOLE_GRADIENT * math.hypot(*norms.values())
    for name, expected in eager_gradients.items():
        if not (gradients[name].float() - expected).norm() <= _GRADIENT_TOLERANCE * max(norms[name], floor):
            return f"the compiled gradient of {name} differs from the eager one"
    return None


def _loss_and_gradients(model: PackedModel, batch: Any, scale: float) -> tuple[float, dict[str, Tensor]]:
    """`autograd.grad` runs none of the engine's hooks. The gradients go to the host, to leave the device its room."""
    loss, weights = model.forward(batch), dict(model.named_parameters())
    gradients = torch.autograd.grad(loss * scale, list(weights.values()), materialize_grads=True)
    return loss.item(), {name: x.cpu() for name, x in zip(weights, gradients, strict=True)}
