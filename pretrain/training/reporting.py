"""The reporter sums steps into rows of metrics, and a job logs a summary at its start and its end."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import torch
from loguru import logger
from tqdm import tqdm

from pretrain import terminal
from pretrain.backend.engine import Engine, StepOutput
from pretrain.checkpoint import checkpoints
from pretrain.checkpoint.trainer_state import MetricSums, TrainerState
from pretrain.config import zero_choice
from pretrain.config.batch import BatchPlan
from pretrain.config.deepspeed_file import offloads, zero_stage
from pretrain.config.flags import Flags
from pretrain.distributed import hardware
from pretrain.distributed.context import DistContext
from pretrain.experiment.metrics import Metrics
from pretrain.tasks.base import EvalResult, Task
from pretrain.training.profiling import Profiler
from pretrain.training.schedule import Schedule


class Reporter:
    """All ranks call the reporter, and rank 0 writes."""

    def __init__(
        self, run: Path, engine: Engine, schedule: Schedule, state: TrainerState, ctx: DistContext, flags: Flags
    ) -> None:
        self.run, self._engine, self._schedule, self._state, self._ctx = run, engine, schedule, state, ctx
        self._unread: list[tuple[StepOutput, int]] = []
        self._peak_flops = float(ctx.all_gather_floats([hardware.matmul_flops(ctx.device, engine.dtype)]).sum())
        self._start = (state.elapsed, self._fraction_done())
        with self._writing():
            self._metrics = Metrics(run, state.step, asdict(flags), flags.tracker_names) if ctx.is_main else None
        self._profiler = Profiler(run, ctx.device) if flags.profile and ctx.is_main else None
        minutes = schedule.flags.train_minutes
        total = round(60 * minutes) if minutes else schedule.flags.num_iterations
        self._bar = terminal.ProgressBar("Training", total, done=self._bar_position(), visible=ctx.is_main)

    def add_step(self, output: StepOutput, predicted: int, tokens: int, flops: float) -> None:
        sums = self._state.sums
        sums.steps, sums.tokens, sums.flops = sums.steps + 1, sums.tokens + tokens, sums.flops + flops
        self._unread.append((output, predicted))
        self._bar.move(self._bar_position())
        if self._profiler:
            self._profiler.step(is_last=self._fraction_done() >= 1)

    def log_training(self) -> float:
        """Write a row for the steps since the last one, and return their loss."""
        state = self._state
        self._read_losses()
        sums, state.sums = state.sums, MetricSums()
        if not sums.steps:
            return math.nan
        loss, speed = sums.loss / sums.predicted if sums.predicted else math.nan, sums.tokens / sums.seconds
        row = {
            "step": state.step,
            "loss": loss,
            "lr": state.lr,
            "grad_norm": state.grad_norm,
            "tokens": state.tokens,
            "tokens_per_second": speed,
            "elapsed": state.elapsed,
            "skipped_steps": state.skipped_steps,
            "peak_memory_gb": float(self._ctx.all_gather_floats([hardware.peak_memory_gb(self._ctx.device)]).max()),
            "tflops": sums.flops / sums.seconds / 1e12,
            "peak_share": sums.flops / sums.seconds / self._peak_flops,
            "data_wait_seconds": sums.data_wait / sums.steps,
            "rank_gap_seconds": sums.rank_gap / sums.steps,
        }
        with self._writing():
            if self._metrics:
                self._metrics.log_training(row | ({"loss_scale": x} if (x := self._engine.loss_scale) else {}))
        norm = "not finite" if state.grad_norm is None else f"{state.grad_norm:.3g}"
        note = f"loss {loss:.4f}, lr {state.lr:.3g}, grad norm {norm}, {speed:,.0f} tokens/s"
        self._bar.move(self._bar_position(), note)
        total = self._schedule.flags.num_iterations
        line = f"step {state.step}{f'/{total}' if total else ''}: {note}, {self._time_left()} left"
        logger.log("DEBUG" if self._bar.has_bar else "INFO", line)
        return loss

    def log_validation(self, result: EvalResult, is_best: bool) -> None:
        step = self._state.step
        with self._writing():
            if self._metrics:
                self._metrics.log_validation({"step": step, **result.metrics})
                self._metrics.log_guesses(step, result.examples)
        values = ", ".join(f"{name.removeprefix('val_')} {value:,.4f}" for name, value in result.metrics.items())
        logger.info(f"step {step}: validation {values}" + (" (the best so far)" if is_best else ""))

    def log_suite(self, scores: dict[str, float]) -> None:
        with self._writing():
            if self._metrics and scores:
                self._metrics.log_suite(self._state.step, scores)
                logger.info(f"step {self._state.step}: " + ", ".join(f"{x} {scores[x]:.4f}" for x in scores))

    def sync(self) -> None:
        """Bring the sums up to date and the rows onto the disk, for a checkpoint."""
        self._read_losses()
        with self._writing():
            if self._metrics:
                self._metrics.sync()

    def close(self, state: str) -> None:
        self._bar.__exit__()
        if self._profiler:
            self._profiler.close()
        if self._metrics:
            self._metrics.close(state)

    def _read_losses(self) -> None:
        """Add the losses one by one in a fixed order, so the sum doesn't depend on when this is called."""
        if not self._unread:
            return
        own = torch.stack([output.loss for output, _ in self._unread]).tolist()
        by_step = self._ctx.all_gather_floats(own)[:: self._ctx.tensor_size].T.tolist()
        for (output, predicted), losses in zip(self._unread, by_step, strict=True):
            if not output.is_skipped:
                self._state.sums.loss += math.fsum(losses)
                self._state.sums.predicted += predicted
        norm = self._unread[-1][0].norm.value
        self._state.grad_norm = norm if math.isfinite(norm) else None
        self._unread.clear()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._ctx.synchronized(), checkpoints.writing("The metrics", self.run):
            yield

    def _fraction_done(self) -> float:
        return self._schedule.fraction(self._state.step, self._state.clock)

    def _bar_position(self) -> int:
        state, minutes = self._state, self._schedule.flags.train_minutes
        return round(60 * minutes * self._fraction_done()) if minutes else state.step

    def _time_left(self) -> str:
        state, (began, first_fraction) = self._state, self._start
        fraction = self._fraction_done()
        return tqdm.format_interval((state.elapsed - began) * (1 - fraction) / max(fraction - first_fraction, 1e-9))


def describe_start(run: Path, flags: Flags, task: Task, engine: Engine, plan: BatchPlan, ctx: DistContext) -> None:
    count = engine.model.weight_count
    limits = [f"{flags.num_iterations:,} steps"] if flags.num_iterations else []
    limits += [f"{flags.train_minutes:g} minutes"] if flags.train_minutes else []
    tensor_groups = f" in tensor-parallel groups of {ctx.tensor_size}" if ctx.tensor_size > 1 else ""
    lines = {
        "model": f"{task.spec.config.model_type}, {flags.num_layers} x {flags.h_dim}, {count:,} parameters",
        "data": task.describe_data(plan, flags.num_iterations),
        "ranks": f"{ctx.size}{tensor_groups} ({hardware.device_name(ctx.device)})",
        "global batch": plan.describe(),
        "precision": f"{engine.dtype}, ZeRO stage {zero_stage(engine.config)}"
        + (", optimizer offloaded" if offloads(engine.config) else "")
        + (", compiled" if engine.model.options.compiler else ""),
        "schedule": f"{' or '.join(limits)}, {flags.optimizer} at {flags.lr:g}, {flags.lr_schedule}",
    }
    logger.info(f"Run {run}" + "".join(f"\n  {name:<13}{text}" for name, text in lines.items()))
    if flags.compile is True and not engine.model.kernels.compiles:
        logger.info("--compile applies to GPUs alone, since it makes a CPU slower; the layers run uncompiled")
    if memory := hardware.gpu_memory(ctx.device):
        room = memory - torch.cuda.max_memory_reserved()
        if note := zero_choice.note_on_speed(engine.config, count, ctx.data_size, room):
            logger.info(note)
