"""A rank's memory is estimated as a sum of named terms, and a step's time from its FLOPs and its traffic.

Nothing is taken to overlap, and collectives are taken to be rings. DeepSpeed's own estimators know neither activations
nor buckets, so they serve as a test. benchmarks/plan_accuracy.py holds the memory against real runs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from pretrain.config.deepspeed_file import LARGEST_BUCKET
from pretrain.planning.traffic import data_parallel_traffic, reductions, tensor_parallel_traffic
from pretrain.planning.workload import FP32_BYTES, Workload, Zero

# Python with torch, transformers and DeepSpeed loaded, and a tokenizer. Measured with a model of no size.
_PROCESS_BYTES = 0.72e9
# These are not measured: CUDA's libraries on the host, and its context and NCCL's buffers on the GPU.
_CUDA_PROCESS_BYTES, _CUDA_CONTEXT_BYTES = 3e9, 1.5e9
# Fragmentation makes an allocator hold this fraction more than the activations in use.
_ALLOCATOR_SLACK = 0.15
_LOGITS_CHUNK = 2**25
# The vectors of --h_dim and of --ff_dim that one layer keeps of each token, for the backward pass.
_KEPT_VECTORS: dict[str | None, tuple[int, int]] = {"modernbert": (10, 5), "gpt2": (9, 2)}
_BERT_KEPT_VECTORS = (8, 2)
# Adam reads a gradient, a weight and two moments, and writes three of them, as fast as the memory allows.
_ADAM_BYTES = 28
_GPU_BANDWIDTH, _HOST_BANDWIDTH = 1500e9, 40e9
# ZeRO 3 gathers and releases each tensor from Python, in both passes.
_HOOK_SECONDS = 2e-4


@dataclass(frozen=True)
class Term:
    name: str
    size: float  # bytes
    phase: Literal["always", "passes", "update"] = "always"  # the passes are forward and backward
    on_host: bool = False


def terms_of(work: Workload, zero: Zero) -> list[Term]:
    terms = [*_process(work), *_states(work, zero), *_gradients(work, zero), *_activations(work)]
    return [term for term in terms if term.size]


def peak(terms: list[Term]) -> float:
    return max(sum(term.size for term in terms if term.phase in ("always", phase)) for phase in ("passes", "update"))


def _process(work: Workload) -> Iterator[Term]:
    if work.machines.is_cpu:
        yield Term("process", _PROCESS_BYTES, on_host=True)
    else:
        yield Term("process", _CUDA_PROCESS_BYTES, on_host=True)
        yield Term("cuda_context", _CUDA_CONTEXT_BYTES)


def _states(work: Workload, zero: Zero) -> Iterator[Term]:
    parameters, shards = work.own_parameters, work.num_shards(zero)
    shard = parameters / shards
    yield Term("weights", work.width * (shard if zero.stage == 3 else parameters))
    if zero.stage == 3 and shards > 1:
        yield Term("gathered_weights", work.width * work.kept_gathered, "passes")
    if zero.stage or work.dtype != "fp32":
        yield Term("master_weights", FP32_BYTES * shard, on_host=zero.offloads)
    moments = 2 * parameters - (work.own_matrices if work.flags.optimizer == "muon" else 0)
    yield Term("moments", FP32_BYTES * moments / shards, on_host=zero.offloads)
    if work.machines.is_cpu and work.machines.num_gpus > 1:
        yield Term("gathered_for_export", FP32_BYTES * work.model.parameters, "update")


def _gradients(work: Workload, zero: Zero) -> Iterator[Term]:
    """Yield the gradient and its copies on the way from the backward pass to the optimizer."""
    parameters, largest, width = work.own_parameters, work.model.largest_tensor, work.width
    shard = parameters / work.num_shards(zero)
    yield Term("newest_gradient", width * largest, "passes")
    if work.has_flat_step(zero):
        yield Term("gradients", work.sum_width * parameters)
        if work.machines.is_cpu:
            yield Term("arriving_gradients", FP32_BYTES * (parameters - shard))
        elif zero.offloads:
            yield Term("offloaded_gradient", FP32_BYTES * shard, on_host=True)
            yield Term("returning_weights", width * shard, on_host=True)
        elif work.sum_width < FP32_BYTES:
            yield Term("flat_gradient", FP32_BYTES * shard)
        return
    if not zero.stage:
        yield Term("gradients", width * parameters)
        yield Term("flat_gradient", FP32_BYTES * parameters * (work.dtype != "fp32" or work.split.ranks > 1), "update")
        return

    summed_width = FP32_BYTES if work.split.accumulation > 1 else width
    if zero.stage == 1:
        yield Term("gradients", summed_width * parameters)
    elif zero.stage == 3 or not zero.offloads:
        yield Term("gradients", summed_width * shard, on_host=zero.offloads)
    yield Term("bucket", width * min(largest if work.machines.is_cpu else parameters, LARGEST_BUCKET))
    yield Term("fp64_copy_for_norm", 8 * min(largest, shard), "update")
    if not zero.offloads:
        yield Term("flat_gradient", FP32_BYTES * shard, "update")
        return
    yield Term("offloaded_gradient", FP32_BYTES * shard, on_host=True)
    if zero.stage < 3:
        yield Term("returning_weights", width * shard, on_host=True)
        yield Term("staging_on_host", width * largest, on_host=True)
        yield Term("staging_on_device", width * largest)


def _activations(work: Workload) -> Iterator[Term]:
    flags, (tokens, length) = work.flags, work.largest_batch()
    hidden, inner = _KEPT_VECTORS.get(flags.arch, _BERT_KEPT_VECTORS)
    # Tensor parallelism splits the query, key, value and their result, and all of the feed-forward part.
    replicated, sharded = (hidden - 4) * flags.h_dim, 4 * flags.h_dim + inner * flags.ff_dim
    if work.machines.is_cpu:  # a GPU's kernels keep no attention weights, and their dropout masks are bytes
        sharded += flags.num_heads * round(length) * (2 if flags.dropout else 1)
    masks = 2 * flags.h_dim * (work.width if work.machines.is_cpu else 1) if flags.dropout else 0
    layer = tokens * (work.width * (replicated + sharded / flags.tensor_parallel) + masks)
    # The last layer runs on the predicted tokens alone, and the backward pass works on about one more.
    kept = layer * (flags.num_layers + work.peak_predicted_fraction - 0.5)
    if flags.gradient_checkpointing:
        kept = min(kept, 1.5 * layer + tokens * work.width * flags.h_dim * flags.num_layers)
    yield Term("activations", kept, "passes")
    yield Term("allocator_slack", _ALLOCATOR_SLACK * kept)
    logits = tokens * work.peak_predicted_fraction * work.model.vocabulary
    in_fp32 = 0 if work.dtype == "fp32" else FP32_BYTES * min(logits, _LOGITS_CHUNK)
    yield Term("logits", work.width * logits + in_fp32, "passes")


def step_seconds(work: Workload, zero: Zero) -> float:
    machines, shard = work.machines, work.own_parameters / work.num_shards(zero)
    recomputed = work.layer_flops_per_step / 3 if work.flags.gradient_checkpointing else 0
    flops_per_second = machines.num_gpus * machines.peak_tflops(work.dtype) * 1e12 * machines.efficiency
    seconds = (work.flops_per_step + recomputed) / flops_per_second

    link = machines.link_gb_per_second or machines.card.link_gb_per_second
    slowest = min(link, machines.network_gb_per_second)
    seconds += data_parallel_traffic(work, zero) / 1e9 / (link if machines.nodes == 1 else slowest)
    is_group_local = machines.ranks_per_node % work.flags.tensor_parallel == 0
    seconds += tensor_parallel_traffic(work) / 1e9 / (link if is_group_local else slowest)

    on_host = zero.offloads or machines.is_cpu
    seconds += _ADAM_BYTES * shard / (_HOST_BANDWIDTH / machines.ranks_per_node if on_host else _GPU_BANDWIDTH)
    if zero.offloads:
        seconds += work.width * shard * (reductions(work, zero) + 1) / 1e9 / machines.offload_gb_per_second
    if zero.stage == 3:
        seconds += _HOOK_SECONDS * work.model.tensors * work.split.accumulation
    return seconds
