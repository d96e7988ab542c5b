"""Scaling rules carry the fast recipe's tuned values to other model sizes, devices and run lengths.

docs/training.md gives the rules with their sources, and benchmarks/rates.py checks the rate against a sweep.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from pretrain.config.batch import BatchPlan
from pretrain.config.flags import BatchFlags, Flags
from pretrain.config.spec import specs_of

# The recipe's rate is for the default size and up to this many steps. Smaller and shorter runs keep it.
_TUNED_STEPS = 400
# At this share of that rate, weight decay alone keeps the weights small, however long the run (Kosson et al., 2024).
_LOWEST_SHARE = 1 / 3
# Weight decay's timescale, in epochs, for a corpus of as many tokens as the layers have weights.
_TIMESCALE_EPOCHS, _SHORTEST_TIMESCALE_STEPS = 24, 100
# A run that is shorter than this many timescales ends before it overfits.
_TIMESCALES_TO_OVERFIT = 4
_TOKENS_MULTIPLE = 2048
# A GPU needs the first to be busy. Beyond the second, a step takes more micro-steps.
_GPU_MICRO_BATCHES = (16_384, 32_768)
_FEWEST_STEPS = 1000
# A rank's FLOP/s, and its most tokens a second. They are nominal, so that the same command always gives the same run.
_CPU_SPEED, _GPU_SPEED = (1e11, 2e4), (1e14, 1e6)


def for_size(recipe: Mapping[str, Any], sizes: Mapping[str, Any], optimizer: str | None) -> dict[str, Any]:
    """Scale a recipe's rate, weight decay and micro-batch by powers of the model's width and depth.

    One rate serves all weights, and the initialisation and the model stay as they are, so this is not muP.
    """
    width, depth = (max(1, sizes.get(name, 0) / getattr(Flags, name)) for name in ("h_dim", "num_layers"))
    # An update of Adam's size has a spectral norm that grows with the width, but with its root if orthogonalised.
    by_width = math.sqrt(width) if optimizer == "muon" else width
    by_depth = math.sqrt(depth) if optimizer == "muon" else 1
    return {
        "lr": _rounded(recipe["lr"] / by_width / by_depth),
        "weight_decay": _rounded(recipe["weight_decay"] * by_width),
        "tokens_per_batch": _whole(recipe["tokens_per_batch"] * width),
    }


def for_length(
    flags: Flags,
    typed: Mapping[str, Any],
    plan: BatchPlan,
    on_gpu: bool,
    steps_for: Callable[[float], int],
    corpus_tokens: float | None,
) -> dict[str, Any]:
    """Return the batch, rate and weight decay that suit a new run's length and device, except those in `typed`.

    `plan` is the batch that `flags` give, and `steps_for` counts its steps in a number of epochs.
    """
    if flags.recipe != "fast" or flags.init_from:
        return {}
    per_step = plan.per_step * (1 if plan.by_tokens else flags.max_seq_length)
    tokens = steps_for(flags.epochs) * per_step if flags.epochs else math.inf
    if flags.train_minutes:
        tokens = min(tokens, 60 * flags.train_minutes * plan.ranks * tokens_per_second(flags, on_gpu))
    most_steps = math.inf if flags.epochs else flags.num_iterations or math.inf
    values: dict[str, Any] = {}
    if plan.by_tokens and not any(typed.get(name) for name in specs_of(BatchFlags)):
        size, accumulation = _batch(plan, on_gpu, tokens, most_steps)
        values |= {"tokens_per_batch": size, "gradient_accumulation_steps": accumulation}
        per_step = size * accumulation * plan.ranks
    steps = min(tokens / per_step, most_steps)
    if flags.optimizer == "muon" and "lr" not in typed and _TUNED_STEPS < steps < math.inf:
        # Muon's weights grow as a random walk, and large ones saturate attention and fine-tune badly.
        share = max(_LOWEST_SHARE, math.sqrt(_TUNED_STEPS / steps))
        values["lr"] = max(flags.min_lr, _rounded(flags.lr * share))
    if flags.optimizer == "muon" and "weight_decay" not in typed and corpus_tokens and steps < math.inf:
        timescale, lr = _timescale(flags, corpus_tokens, per_step), values.get("lr", flags.lr)
        if lr and steps > _TIMESCALES_TO_OVERFIT * timescale:
            values["weight_decay"] = max(flags.weight_decay, _rounded(1 / (lr * timescale)))
    return values


def _timescale(flags: Flags, corpus_tokens: float, per_step: float) -> float:
    """Return the steps over which weight decay should forget an update, so that a repeated corpus is not memorised.

    Decoupled decay averages the updates of the last 1 / (rate x decay) steps, and that span carries over between runs
    when it is counted in epochs (Wang and Aitchison, 2024). The more weights a token has, the shorter it must be.
    """
    epochs = _TIMESCALE_EPOCHS * math.sqrt(corpus_tokens / _layer_weights(flags))
    return max(_SHORTEST_TIMESCALE_STEPS, epochs * corpus_tokens / per_step)


def _batch(plan: BatchPlan, on_gpu: bool, tokens: float, most_steps: float) -> tuple[int, int]:
    """Return a micro-batch's tokens, and their accumulation, for a step of the square root of the run's tokens.

    The critical batch size grows in that way, whatever the model (Zhang et al., 2024). A run that is given in steps
    gets the device's smallest batch, since a larger one would make it longer.
    """
    least = largest = plan.micro_batch_size
    if on_gpu:
        least = max(least, _whole(min(_GPU_MICRO_BATCHES[0], tokens / _FEWEST_STEPS / plan.ranks)))
        largest = max(largest, _GPU_MICRO_BATCHES[1])
    wanted = math.sqrt(tokens) / plan.ranks if most_steps == math.inf else 0
    accumulation = max(1, math.ceil(wanted / largest) if on_gpu else int(wanted / largest))
    return max(least, _whole(min(largest, wanted / accumulation))), accumulation


def tokens_per_second(flags: Flags, on_gpu: bool) -> float:
    flops, most = _GPU_SPEED if on_gpu else _CPU_SPEED
    return min(most, flops / (6 * _layer_weights(flags)))


def _layer_weights(flags: Flags) -> int:
    return flags.num_layers * flags.h_dim * (4 * flags.h_dim + 3 * flags.ff_dim)


def _whole(tokens: float) -> int:
    return int(tokens // _TOKENS_MULTIPLE) * _TOKENS_MULTIPLE


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
