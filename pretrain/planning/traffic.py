"""This module computes the bytes that the busiest rank sends in a step. benchmarks/traffic.py counts real ones."""

import math
from collections import Counter
from collections.abc import Iterator

from pretrain.backend import flat_step, muon_owners, parameter_groups
from pretrain.config.deepspeed_file import LARGEST_BUCKET
from pretrain.planning.workload import FP32_BYTES, Workload, Zero

_TENSOR_PARALLEL_REDUCTIONS_PER_LAYER = 4
# With more ranks than this, an owner holds next to nothing of its matrix, and nothing changes.
_MOST_RANKS = 1024


def traffic(work: Workload, zero: Zero) -> float:
    return data_parallel_traffic(work, zero) + tensor_parallel_traffic(work)


def reductions(work: Workload, zero: Zero) -> int:
    """Count a step's gradient reductions. ZeRO 2 and 3 shard the gradient, so they reduce every micro-batch."""
    return work.split.accumulation if zero.stage >= 2 else 1


def data_parallel_traffic(work: Workload, zero: Zero) -> float:
    """A reduce-scatter or an all-gather sends each element once, and an all-reduce twice."""
    gathered = work.own_parameters if zero.stage else 0
    if zero.stage == 3:
        lasting = work.model.in_small_tensors
        gathered = lasting + work.split.accumulation * (2 * work.own_parameters - work.kept_gathered - lasting)
    if work.has_flat_step(zero):
        gradient = work.sum_width
    else:  # DeepSpeed all-reduces below stage 3, and gloo's reduce-scatter is an all-reduce too
        gradient = work.width * (1 if zero.stage == 3 and not work.machines.is_cpu else 2)
    whole = gradient * reductions(work, zero) * work.own_parameters + work.width * gathered
    return whole * (1 - 1 / work.split.ranks) + muon_traffic(work, zero)


def muon_traffic(work: Workload, zero: Zero) -> float:
    """A rank sends the pieces that it holds to their owners, and the updates that it owns to their holders."""
    if work.flags.optimizer != "muon" or work.num_shards(zero) == 1:
        return 0
    held, owners = muon_layout(work, zero)
    sent: Counter[int] = Counter()
    for name, owner in owners.items():
        away = {rank: count for rank, count in held[name].items() if rank != owner}
        sent.update(away)
        sent[owner] += sum(away.values())
    return max(sent.values()) * (2 if work.dtype == "bf16" else FP32_BYTES)


def muon_layout(work: Workload, zero: Zero) -> tuple[dict[str, dict[int, int]], dict[str, int]]:
    """Return each matrix's elements by rank, and its owner."""
    ranks, shapes = min(work.split.ranks, _MOST_RANKS), work.model.matrices
    groups = [[name] for name in shapes]
    if zero.stage < 3:
        bucket = flat_step.bucket_size(ranks if work.has_flat_step(zero) else 1, LARGEST_BUCKET)
        groups = [names for names, _ in parameter_groups.grouped(shapes, shapes, bucket)]
    held = dict(item for names in groups for item in _partitioned({x: math.prod(shapes[x]) for x in names}, ranks))
    return held, muon_owners.assign(shapes, held, range(ranks))


def _partitioned(sizes: dict[str, int], ranks: int) -> Iterator[tuple[str, dict[int, int]]]:
    """Lay the weights end to end, and give each rank an equal range."""
    part, start = -(-sum(sizes.values()) // ranks), 0
    for name, size in sizes.items():
        holders = range(start // part, (start + size - 1) // part + 1)
        yield name, {x: min(start + size, (x + 1) * part) - max(start, x * part) for x in holders}
        start += size


def tensor_parallel_traffic(work: Workload) -> float:
    flags = work.flags
    hidden = work.width * flags.h_dim * work.tokens_per_step / work.split.ranks
    return _TENSOR_PARALLEL_REDUCTIONS_PER_LAYER * flags.num_layers * 2 * hidden * (1 - 1 / flags.tensor_parallel)
