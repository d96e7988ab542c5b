"""This module finds a DeepSpeed config file, reads flags from it, and fills it in for the engine."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pretrain.config import checks
from pretrain.config.batch import BatchPlan
from pretrain.config.deepspeed_keys import FLAG_OF_KEY, LOSS_SCALING, SCHEDULES, UNSUPPORTED, find, is_off, problems
from pretrain.config.deepspeed_scheduler import Scheduler, scheduler_of
from pretrain.config.flags import EngineFlags, Flags
from pretrain.config.levels import Request, read_mapping
from pretrain.config.spec import show, specs_of
from pretrain.errors import UsageError

LARGEST_BUCKET = 50_000_000
_LAYER_SPLITS = {
    "use_default_specs": False,
    "layer_specs": [
        {"patterns": [r".*\.(query|key|value|intermediate\.dense)\.weight$"], "partition_type": "column"},
        {"patterns": [r".*\.output\.dense\.weight$"], "partition_type": "row"},
    ],
}


@dataclass(frozen=True)
class DeepSpeedFile:
    template: dict[str, Any]
    keys: dict[str, str]  # by flag, the key that set it
    scheduler: Scheduler | None


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel holds the folder inside the package; a checkout has it beside the package.
    folder = package / "ds_configs" if (package / "ds_configs").is_dir() else package.parent / "ds_configs"
    return {path.stem: path for path in sorted(folder.glob("*.json"))}


def read_ds_config(name: str) -> dict[str, Any]:
    shipped = shipped_configs()
    path = shipped.get(name.removesuffix(".json").removeprefix("ds_configs/"), Path(name))
    if not path.is_file():
        raise UsageError(f"--ds_config {name} is neither a file nor one of {', '.join(shipped)}")
    config = read_mapping(path, "--ds_config")
    if path.suffix.lower() in (".yaml", ".yml"):
        raise UsageError(f"--ds_config {name} is YAML, but DeepSpeed's configs are JSON; convert it")
    if found := problems(config):
        raise UsageError(
            f"In --ds_config {name}" + (f", {found[0]}" if len(found) == 1 else "\n  ".join([":", *found]))
        )
    return config


def read_with_flags(request: Request) -> tuple[DeepSpeedFile, Request]:
    """Read the request's --ds_config, and add the flags that it states."""
    template = read_ds_config(request.flags().ds_config)
    return DeepSpeedFile(template, keys_of_flags(template), scheduler_of(template)), with_file_values(request, template)


def _stated(config: dict[str, Any]) -> list[tuple[str, str, Any]]:
    """List the keys that state the value of a flag, each with that flag and value."""
    stated = [(key, flag, find(config, key)) for key, flag in FLAG_OF_KEY.items()]
    stated.append(("scheduler.type", "lr_schedule", SCHEDULES.get(find(config, "scheduler.type"))))
    stated += [(f"{dtype}.enabled", "dtype", dtype) for dtype in ("bf16", "fp16") if find(config, f"{dtype}.enabled")]
    return [(key, flag, value) for key, flag, value in stated if value is not None]


def with_file_values(request: Request, config: dict[str, Any]) -> Request:
    """Let the file's values stand for flags that weren't given, and refuse those that contradict one."""
    name, stated, given = request.typed.get("ds_config"), _stated(config), dict(request.typed)
    enabled = {dtype: find(config, f"{dtype}.enabled") for dtype in ("bf16", "fp16")}
    if given.get("dtype") == "auto":
        del given["dtype"]
    if False in enabled.values() and not any(enabled.values()):
        others = [dtype for dtype, is_on in enabled.items() if is_on is None and given.get("dtype") == dtype]
        stated.append(("bf16 and fp16 sections", "dtype", others[0] if others else "fp32"))
    first_keys: dict[str, str] = {}
    for key, flag, value in stated:
        try:
            value = specs_of(Flags)[flag].parse(value)
        except UsageError as error:
            raise UsageError(f"In --ds_config {name}, {key}: {error}") from None
        if given.get(flag) in (None, value):
            given[flag], first_keys[flag] = value, key
        elif flag in first_keys:
            raise UsageError(
                f"In --ds_config {name}, {first_keys[flag]} asks for {show(given[flag])} but {key} for {show(value)}; "
                'write "auto" for one of them'
            )
        else:
            raise UsageError(
                f"--{flag} {show(given[flag])} contradicts --ds_config {name}, which asks for {show(value)} in its "
                f'{key}; drop the flag, or write "auto" there'
            )
    return request.with_values({flag: value for flag, value in given.items() if request.typed.get(flag) != value})


def check_new_run(request: Request, config: dict[str, Any]) -> None:
    """Refuse a stated value that another flag would override, and a scheduler whose own default would override one."""
    with naming_keys(keys_of_flags(config)):
        checks.check_alternatives(request.typed)
    kind, params = find(config, "scheduler.type"), find(config, "scheduler.params") or {}
    defaults = {"warmup_num_steps": 1000} | ({"warmup_max_lr": 0.001} if kind == "WarmupDecayLR" else {})
    for name, default in defaults.items() if kind else ():
        if name not in params:
            raise UsageError(
                f"In --ds_config {request.typed['ds_config']}, scheduler.params.{name} is missing, and DeepSpeed "
                f'would take {default}; state it, or write "auto" there for --{FLAG_OF_KEY[f"scheduler.params.{name}"]}'
            )


def keys_of_flags(config: dict[str, Any]) -> dict[str, str]:
    return {flag: key for key, flag, _ in _stated(config)}


@contextmanager
def naming_keys(keys: Mapping[str, str]) -> Iterator[None]:
    """Make a refusal of flags say which of them come from these keys of the file."""
    try:
        yield
    except UsageError as error:
        origins = [f"{key} sets --{flag}" for flag, key in keys.items() if re.search(rf"--{flag}\b", str(error))]
        if not origins or "--ds_config" in str(error):
            raise
        raise UsageError(f"{error}. In the file of --ds_config, {' and '.join(origins)}") from None


def zero_stage(config: dict[str, Any]) -> int:
    return int(find(config, "zero_optimization.stage") or 0)


def offloads(config: dict[str, Any]) -> bool:
    return zero_stage(config) > 0 and find(config, "zero_optimization.offload_optimizer.device") == "cpu"


def asks_for_torch_adam(config: dict[str, Any]) -> bool:
    return bool(find(config, "optimizer.params.torch_adam"))


def filled_in(
    template: dict[str, Any],
    flags: EngineFlags,
    plan: BatchPlan,
    *,
    lr: float,
    dtype: str,
    torch_adam: bool,
    bucket: int,
) -> dict[str, Any]:
    """Build the config that the engine is given. `bucket` is the largest gradient reduction worth having."""
    # DeepSpeed refuses some sections even when they are switched off.
    config = {key: value for key, value in template.items() if not (key in UNSUPPORTED and is_off(value))}
    config = _without_auto(copy.deepcopy(config))
    # The trainer sets the rate itself, as a function of the step.
    config.pop("scheduler", None)
    # With a token budget the count of sequences varies, and DeepSpeed uses it for its reports alone.
    config["train_micro_batch_size_per_gpu"] = 1 if plan.by_tokens else plan.micro_batch_size
    config["gradient_accumulation_steps"] = plan.accumulation
    config["train_batch_size"] = config["train_micro_batch_size_per_gpu"] * plan.micro_batches
    config["gradient_clipping"] = flags.max_grad_norm
    settings = {
        "lr": lr,
        "betas": [flags.adam_beta1, flags.adam_beta2],
        "eps": flags.adam_eps,
        "weight_decay": flags.weight_decay,
    }
    if torch_adam:
        settings |= {"torch_adam": True, "fused": True}
    config["optimizer"] = {"type": "AdamW", "params": settings}
    if flags.optimizer == "muon":
        config |= {"zero_force_ds_cpu_optimizer": False, "zero_allow_untested_optimizer": True}
    config.pop("tensor_parallel", None)
    if flags.tensor_parallel > 1:
        del config["train_batch_size"]  # DeepSpeed checks it before it knows of the groups
        config["tensor_parallel"] = {"autotp_size": flags.tensor_parallel, "partition_config": _LAYER_SPLITS}
    bf16 = {key: value for key, value in config.get("bf16", {}).items() if key not in LOSS_SCALING}
    config["bf16"] = bf16 | {"enabled": dtype == "bf16"}
    config.setdefault("fp16", {})["enabled"] = dtype == "fp16"
    zero = config.setdefault("zero_optimization", {"stage": 0})
    # These old names change nothing here, and DeepSpeed refuses them beside the new ones.
    zero.pop("stage3_gather_fp16_weights_on_model_save", None)
    if not zero.get("cpu_offload"):
        zero.pop("cpu_offload", None)
    zero.setdefault("reduce_bucket_size", min(bucket, LARGEST_BUCKET))
    if dtype == "bf16":
        config["bf16"]["check_grad_overflow"] = True
    # DeepSpeed adds micro-steps up in bf16 unless told otherwise, and without ZeRO it can't be told.
    if dtype == "bf16" and plan.accumulation > 1 and zero_stage(config):
        config.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
    return config


def _without_auto(config: dict[str, Any]) -> dict[str, Any]:
    """Drop "auto" and null values, so that our own or DeepSpeed's defaults take their place."""
    kept = {key: value for key, value in config.items() if value not in ("auto", None)}
    return {key: _without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}
