"""These are the figures of common GPUs, from their makers' data sheets."""

import re
from typing import NamedTuple

from pretrain.errors import UsageError


class Gpu(NamedTuple):
    memory_gb: float
    tflops: float  # dense, in 16 bits with fp32 sums
    fp32_tflops: float  # TF32, where there is that
    link_gb_per_second: float  # assumed: two thirds of NVLink's or PCIe's rate in one direction
    has_bf16: bool = True


GPUS = {
    "a100": Gpu(80, 312, 156, 200),
    "a100-40gb": Gpu(40, 312, 156, 200),
    "h100": Gpu(80, 989, 495, 300),
    "h100-pcie": Gpu(80, 756, 378, 42),
    "h100-nvl": Gpu(94, 835, 418, 42),
    "h200": Gpu(141, 989, 495, 300),
    "b200": Gpu(180, 2250, 1125, 600),
    "l40s": Gpu(48, 362, 183, 21),
    "l4": Gpu(24, 121, 60, 21),
    "a10": Gpu(24, 125, 62, 21),
    "a10g": Gpu(24, 70, 35, 21),
    "rtx-4090": Gpu(24, 165, 83, 21),
    "rtx-3090": Gpu(24, 71, 36, 21),
    "v100": Gpu(16, 125, 16, 100, has_bf16=False),
    "v100-32gb": Gpu(32, 125, 16, 100, has_bf16=False),
    "t4": Gpu(16, 65, 8, 10, has_bf16=False),
}


def gpu_named(name: str) -> Gpu:
    """Take a name from the table, or one as nvidia-smi prints it, such as NVIDIA A100-SXM4-40GB."""
    words = set(re.findall(r"rtx|[a-z0-9]+", name.lower()))
    matches = [known for known in GPUS if words >= set(known.split("-"))]
    if not matches:
        raise UsageError(
            f"--gpu {name} is unknown; choose from {', '.join(GPUS)}, or give --gpu_memory_gb and --gpu_tflops"
        )
    return GPUS[max(matches, key=len)]
