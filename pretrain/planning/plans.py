"""A plan holds each ZeRO config's estimates for one run, says which to choose, and is shown as text or JSON."""

import math
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import torch

from pretrain.config import checks, deepspeed_file
from pretrain.config.batch import BatchPlan
from pretrain.config.flags import Flags
from pretrain.config.levels import read_request
from pretrain.config.spec import parse_values, split_words
from pretrain.distributed import hardware
from pretrain.errors import UsageError
from pretrain.planning.budget import Budget, budget_of
from pretrain.planning.command import checkpoint_interval, flag_words, launch_command
from pretrain.planning.estimates import peak, step_seconds, terms_of
from pretrain.planning.flags import Machines, PlanFlags, PlanOptions
from pretrain.planning.pitfalls import pitfalls
from pretrain.planning.traffic import traffic
from pretrain.planning.workload import FP32_BYTES, PlannedTask, Workload, Zero
from pretrain.run.resolve import Devices, resolve
from pretrain.run.starts import New
from pretrain.text import table

# Of a GPU's or a machine's memory, since the estimate can be low.
USABLE_FRACTION = 0.9
_BY_LENGTH = ("tokens_per_batch", "gradient_accumulation_steps", "lr")  # these follow from the epochs


@dataclass(frozen=True)
class Estimate:
    config: str
    memory_gb: float  # of one GPU, or of one rank on a CPU
    host_memory_gb: float
    traffic_gb: float
    step_seconds: float
    tokens: float
    flops: float
    hours: float
    fits: bool
    terms_gb: dict[str, float]


@dataclass(frozen=True)
class Plan:
    work: Workload
    estimates: list[Estimate]
    asked: Estimate  # of the flags' own --ds_config
    recommended: str | None  # flags; None if nothing fits
    chosen: Estimate  # of the command
    command: str | None
    budget: Budget
    warnings: list[str]


def make_plan(values: Mapping[str, Any]) -> Plan:
    values = parse_values(PlanFlags, values)
    machines, options = (_take(kind, values) for kind in (Machines, PlanOptions))
    request = read_request(values)
    if request.typed.get("load_checkpoint_dir"):
        raise UsageError("A plan is made from flags, not from --load_checkpoint_dir; give --config RUN/hparams.json")
    checks.check_alternatives(request.typed)
    # Here the corpus's size turns epochs into steps, which a streamed run can't do for itself.
    start, is_streamed = New.of(request.with_values({"streaming": False})), request.flags().streaming
    if machines.num_gpus % (tensor_size := start.flags.tensor_parallel):
        raise UsageError(f"--num_gpus {machines.num_gpus} must be a multiple of --tensor_parallel {tensor_size}")
    subject = PlannedTask.of(start.flags, start.overrides, options)
    spec = resolve(start, subject, _devices(machines, tensor_size))
    flags, template, typed = replace(spec.flags, streaming=is_streamed), spec.ds_template, request.typed
    work = Workload(flags, subject.model, subject.text, spec.split, spec.dtype, machines)
    if flags.streaming and flags.weight_decay != start.flags.weight_decay:  # a stream doesn't know its size
        values["weight_decay"] = flags.weight_decay
    if flags.streaming and flags.epochs:
        values.pop("epochs", None)
        values |= {
            name: getattr(flags, name) for name in _BY_LENGTH if getattr(flags, name) != getattr(start.flags, name)
        }
        values["num_iterations"] = flags.num_iterations

    templates = {name: deepspeed_file.read_ds_config(name) for name in deepspeed_file.shipped_configs()}
    asked = next((name for name, shipped in templates.items() if shipped == template), flags.ds_config)
    configs = dict(_usable(work, templates | {asked: template}))
    estimates = [_estimate(work, name, zero) for name, zero in configs.items()]
    own = estimates[list(configs).index(asked)]
    chosen, changes = _recommend(work, configs) or (own, {})
    recommended = shlex.join(flag_words(changes)) or None
    if "ds_config" in typed and own.fits:
        chosen, changes = own, {}
    elif chosen.config != own.config:  # what the user's DeepSpeed file states must not go with it
        changes = {x: value for x, value in start.typed.items() if typed.get(x) != value and x != "streaming"} | changes
    if not typed.keys() & {"checkpoint_every", "checkpoint_minutes"}:
        changes |= checkpoint_interval(flags.checkpoint_every, chosen.step_seconds, 3600 * chosen.hours)
        work = replace(
            work, flags=replace(flags, checkpoint_every=changes.get("checkpoint_every", flags.checkpoint_every))
        )
    command = launch_command(values | changes, machines) if chosen.fits else None
    budget = budget_of(work, chosen.tokens, chosen.hours, options.workers)
    return Plan(work, estimates, own, recommended, chosen, command, budget, pitfalls(work, budget))


def _take(kind: type, values: dict[str, Any]) -> Any:
    return kind(**{item.name: values.pop(item.name) for item in fields(kind) if item.name in values})


def _devices(machines: Machines, tensor_size: int) -> Devices:
    ranks = machines.num_gpus // tensor_size
    if machines.is_cpu:
        return Devices(torch.device("cpu"), ranks, hardware.native_precisions(torch.device("cpu")), None)
    precisions = ["bf16"] * machines.card.has_bf16 + ["fp16", "fp32"]
    return Devices(torch.device("cuda"), ranks, precisions, int(1e9 * machines.memory_gb))


def _usable(work: Workload, templates: dict[str, dict[str, Any]]) -> Iterator[tuple[str, Zero]]:
    for name, template in templates.items():
        zero = Zero(deepspeed_file.zero_stage(template), deepspeed_file.offloads(template))
        try:
            checks.check_combinations(work.flags, zero.stage)
        except UsageError:
            continue
        yield name, zero


def _estimate(work: Workload, name: str, zero: Zero) -> Estimate:
    machines, terms = work.machines, terms_of(work, zero)
    on_device = peak([term for term in terms if machines.is_cpu or not term.on_host])
    on_host = peak([term for term in terms if machines.is_cpu or term.on_host]) * machines.ranks_per_node
    on_host += FP32_BYTES * work.model.parameters  # rank 0 gathers the model to export it
    limits = [(on_host, machines.host_memory_gb), (on_device, None if machines.is_cpu else machines.memory_gb)]
    seconds = step_seconds(work, zero)
    steps = min(work.flags.num_iterations or math.inf, 60 * (work.flags.train_minutes or math.inf) / seconds)
    return Estimate(
        config=name,
        memory_gb=on_device / 1e9,
        host_memory_gb=on_host / 1e9,
        traffic_gb=traffic(work, zero) / 1e9,
        step_seconds=seconds,
        tokens=steps * work.tokens_per_step,
        flops=steps * work.flops_per_step,
        hours=steps * seconds / 3600,
        fits=all(needed / 1e9 <= USABLE_FRACTION * limit for needed, limit in limits if limit),
        terms_gb={term.name: term.size / 1e9 for term in terms},
    )


def _recommend(work: Workload, configs: dict[str, Zero]) -> tuple[Estimate, dict[str, Any]] | None:
    """Recommend the fastest config that fits; if none does, add the least change that keeps each step's data."""
    for variant, changes in _lighter(work):
        estimates = [_estimate(variant, name, zero) for name, zero in configs.items()]
        if fitting := [estimate for estimate in estimates if estimate.fits]:
            # Of equals the lowest stage, except stage 0, which adds micro-steps up in 16 bits.
            best = min(fitting, key=lambda estimate: (estimate.step_seconds, configs[estimate.config].stage == 0))
            return best, {"ds_config": best.config, **changes}
    return None


def _lighter(work: Workload) -> Iterator[tuple[Workload, dict[str, Any]]]:
    for recomputes in (False, True) if work.flags.arch and not work.flags.gradient_checkpointing else (False,):
        saving: dict[str, Any] = {"gradient_checkpointing": True} if recomputes else {}
        flags = replace(work.flags, **saving)
        split: BatchPlan | None = work.split
        while split:
            changes = {} if split == work.split else split_words(Flags, split.as_flags().split())[1]
            yield replace(work, flags=flags, split=split), changes | saving
            split = split.smaller(flags.max_seq_length)


def as_values(plan: Plan) -> dict[str, Any]:
    return {
        "parameters": plan.work.model.parameters,
        "dtype": plan.work.dtype,
        "tokens_per_step": plan.work.tokens_per_step,
        "flops_per_step": plan.work.flops_per_step,
        "recommended": plan.recommended,
        "command": plan.command,
        "run": {"config": plan.chosen.config, **asdict(plan.budget)},
        "warnings": plan.warnings,
        "configs": [asdict(estimate) for estimate in plan.estimates],
    }


def as_text(plan: Plan) -> str:
    unit = "rank" if plan.work.machines.is_cpu else "GPU"
    heading = ["config", f"GB/{unit}", "GB/host", f"sent GB/{unit}/step", "s/step", "hours", "fits"]
    parts = [
        _lines(_of_a_step(plan)),
        table([heading, *map(_row, plan.estimates)], "right"),
        _advice(plan),
        _lines(_of_the_run(plan)),
        "\n".join(f"Warning: {warning}." for warning in plan.warnings),
        plan.command and f"To start it:\n  {plan.command}",
    ]
    return "\n\n".join(filter(None, parts))


def _lines(texts: dict[str, str]) -> str:
    return "\n".join(f"{name:<14}{text}" for name, text in texts.items())


def _of_a_step(plan: Plan) -> dict[str, str]:
    work, flags, machines = plan.work, plan.work.flags, plan.work.machines
    kind = "CPU rank(s)" if machines.is_cpu else f"{machines.gpu} GPU(s) of {machines.memory_gb:g} GB"
    return {
        "model": f"{flags.arch or flags.init_from}, {flags.num_layers} x {flags.h_dim}, "
        f"{work.model.parameters:,} parameters, {work.dtype}",
        "machines": f"{machines.num_gpus} {kind} in {machines.nodes} machine(s), at {machines.efficiency:.0%} of "
        f"{machines.peak_tflops(work.dtype):g} TFLOP/s each",
        "global batch": work.split.describe(),
        "sequences": f"{work.text.mean_length:,.0f} tokens, {work.text.basis}",
        "tokens": f"{work.tokens_per_step:,.0f} a step, {plan.chosen.tokens:,.0f} in all",
        "FLOPs": f"{work.flops_per_step:.2e} a step, {plan.chosen.flops:.2e} in all",
    }


def _of_the_run(plan: Plan) -> dict[str, str]:
    flags, budget = plan.work.flags, plan.budget
    passes = f", {budget.epochs:,.3g} pass(es) over the corpus" if budget.epochs else ""
    lines = {
        "steps": f"{budget.steps:,}{passes}",
        "rate": f"{flags.optimizer} at {flags.lr:g}, {flags.lr_schedule}, weight decay {flags.weight_decay:g}",
        "warm-up": f"{budget.warmup_steps:,} steps" if budget.warmup_steps else "none",
        "time": f"{budget.hours:,.2f} hours with {plan.chosen.config}",
    }
    if budget.gpu_hours is not None:
        price = f"--gpu_hour_price {plan.work.machines.gpu_hour_price:g}"
        lines["cost"] = f"{budget.gpu_hours:,.2f} GPU-hours, or {budget.cost:,.2f} at {price}"
    lines["run's disk"] = (
        f"{budget.run_disk_gb:,.2f} GB: {budget.checkpoints:,} checkpoint(s) of {budget.checkpoint_gb:,.2f} GB, "
        "and the exported models"
    )
    if flags.streaming:
        lines["tokenising"] = "while training, by --streaming"
    elif budget.cache_gb is None:
        lines["tokenising"] = "unknown, like the token cache's size; give --corpus_tokens"
    else:
        lines["token cache"] = f"{budget.cache_gb:,.2f} GB"
        lines["tokenising"] = (
            f"{budget.tokenising_core_hours:,.2f} core-hours; `pretrain prepare --workers {budget.tokenising_workers}` "
            f"does it in {budget.tokenising_hours:,.2f} hours, with no GPU"
        )
    return lines


def _row(estimate: Estimate) -> list[str]:
    sizes = (estimate.memory_gb, estimate.host_memory_gb, estimate.traffic_gb)
    times = [f"{estimate.step_seconds:,.3f}", f"{estimate.hours:,.2f}"]
    return [estimate.config, *(f"{size:,.2f}" for size in sizes), *times, "yes" if estimate.fits else "no"]


def _advice(plan: Plan) -> str:
    if plan.recommended is None:
        choice = "Nothing fits, even with the smallest micro-batch; use more or larger GPUs, or a smaller model"
    elif any(estimate.fits for estimate in plan.estimates):
        choice = f"Recommended: {plan.recommended}, the fastest that fits"
    else:
        choice = f"Recommended: {plan.recommended}, since no config fits the batch as it is"
    return (
        f"{choice}.\nAll figures are estimates; to fit is to stay within {USABLE_FRACTION:.0%} of the memory. "
        "Offload trades speed for memory."
    )
