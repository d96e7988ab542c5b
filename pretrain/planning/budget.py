"""A budget holds what a whole run takes: steps, disk, the tokenising before it, and money."""

import math
from dataclasses import dataclass, replace

from pretrain.config.flags import ScheduleFlags
from pretrain.planning.text import BYTES_PER_TOKEN
from pretrain.planning.workload import FP32_BYTES, Workload
from pretrain.training.schedule import warmup_steps

# The rate of `pretrain prepare` in docs/speed.md, on each of its two cores.
TOKENISED_BYTES_PER_CORE_SECOND = 2.2e6
_CACHE_BYTES_PER_SEQUENCE = 32
_JOINED_BYTES_PER_SECOND = 200e6  # one process joins the workers' parts, at about the speed of a network disk
# They are model/, best/ and the draft that replaces one of them.
_EXPORTS = 3


@dataclass(frozen=True)
class Budget:
    steps: int
    tokens: float
    epochs: float | None  # None, like the corpus's other figures, if its size is unknown
    lr: float
    warmup_steps: int
    hours: float
    gpu_hours: float | None
    cost: float | None
    checkpoint_gb: float
    checkpoints: int  # the most on disk at once
    run_disk_gb: float
    cache_gb: float | None
    tokenising_core_hours: float | None
    tokenising_workers: int
    tokenising_hours: float | None


def budget_of(work: Workload, tokens: float, hours: float, workers: int) -> Budget:
    """The tokens and the hours are those of the ZeRO config that will run."""
    flags, machines, corpus = work.flags, work.machines, work.text.tokens
    steps = max(1, round(tokens / work.tokens_per_step))
    gpu_hours = None if machines.is_cpu else machines.num_gpus * hours
    checkpoint, count = _checkpoint_bytes(work), _checkpoints_at_once(work, steps, hours)
    prepared = 0 if flags.streaming else corpus
    token_bytes = (2 if work.model.vocabulary <= 2**16 else 4) + flags.whole_word_masking
    token_bytes_with_index = token_bytes + _CACHE_BYTES_PER_SEQUENCE / work.text.mean_length
    core_seconds_per_token = BYTES_PER_TOKEN / TOKENISED_BYTES_PER_CORE_SECOND
    core_hours = prepared and prepared * core_seconds_per_token / 3600
    joining_hours = (prepared or 0) * token_bytes_with_index / _JOINED_BYTES_PER_SECOND / 3600 * (workers > 1)
    return Budget(
        steps=steps,
        tokens=tokens,
        epochs=tokens / corpus if corpus else None,
        lr=flags.lr,
        warmup_steps=warmup_steps(replace(flags.part(ScheduleFlags), num_iterations=steps, train_minutes=None)),
        hours=hours,
        gpu_hours=gpu_hours,
        cost=gpu_hours and gpu_hours * machines.gpu_hour_price,
        checkpoint_gb=checkpoint / 1e9,
        checkpoints=count,
        run_disk_gb=(count * checkpoint + _EXPORTS * FP32_BYTES * work.model.parameters) / 1e9,
        cache_gb=prepared and prepared * token_bytes_with_index / 1e9,
        tokenising_core_hours=core_hours,
        tokenising_workers=workers,
        tokenising_hours=core_hours and core_hours / workers + joining_hours,
    )


def _checkpoint_bytes(work: Workload) -> float:
    """A checkpoint holds the weights, their fp32 masters and the optimizer's moments."""
    count = work.model.parameters
    moments = 2 * count - (work.model.in_matrices if work.flags.optimizer == "muon" else 0)
    return work.width * count + FP32_BYTES * (count + moments)


def _checkpoints_at_once(work: Workload, steps: int, hours: float) -> int:
    """A new checkpoint is written before an old one goes, and that of the lowest loss stays."""
    flags = work.flags
    written = math.ceil(steps / flags.checkpoint_every) + int(60 * hours / (flags.checkpoint_minutes or math.inf))
    return min(written, flags.keep_checkpoints + 2) if flags.keep_checkpoints else written
