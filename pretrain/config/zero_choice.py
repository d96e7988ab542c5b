"""This module chooses the fastest shipped ZeRO config that fits a GPU, and says when a slower one is needless."""

from typing import Any

from pretrain.config.deepspeed_file import offloads, zero_stage
from pretrain.config.flags import EngineFlags

# The fastest comes first. Each has its stage, and the bytes of a weight that every rank holds and that ranks share:
# the weight and its gradient, and then fp32 master weights, two moments and the gradient that the update reads.
_CONFIGS = {
    "zero1": (1, 8, 16),
    "zero2": (2, 4, 20),
    "zero3": (3, 0, 24),
    "zero1_offload": (1, 8, 0),
    "zero2_offload": (2, 4, 0),
    "zero3_offload": (3, 0, 4),
}
_ACTIVATIONS_FRACTION = 0.5
_OFFLOADED_BYTES = 16


def fastest_that_fits(flags: EngineFlags, weights: int, ranks: int, memory: int) -> str:
    """Name the first config that leaves half of a GPU's `memory` to activations, or else the one that needs least."""
    highest_stage = 1 if flags.tensor_parallel > 1 else 2 if flags.compile is True else 3
    needs = {
        name: weights * (own + shared / ranks)
        for name, (stage, own, shared) in _CONFIGS.items()
        if stage <= highest_stage
    }
    fitting = (name for name, need in needs.items() if need <= (1 - _ACTIVATIONS_FRACTION) * memory)
    return next(fitting, min(needs, key=needs.__getitem__))


def note_on_speed(config: dict[str, Any], weights: int, ranks: int, room: int) -> str | None:
    """Say what would be faster on a GPU that has `room` bytes to spare at the largest batch."""
    if not zero_stage(config):
        return "Without ZeRO, DeepSpeed waits for the GPU more often and needs more memory: --ds_config zero1 is faster"
    if offloads(config) and room > 1.5 * _OFFLOADED_BYTES * weights / ranks:
        faster = f"zero{zero_stage(config)}"
        return f"Offload trades speed for memory, and this GPU has room to spare: --ds_config {faster} is faster"
    return None
