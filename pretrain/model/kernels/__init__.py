"""The kernels that suit a device are chosen here. No other code of the model asks which device it is on."""

import torch

from pretrain.model.kernels.base import Kernels
from pretrain.model.kernels.cpu import CpuKernels
from pretrain.model.kernels.gpu import GpuKernels
from pretrain.model.packing import PackedBatch


def for_device(device: torch.device) -> Kernels:
    """Return kernels that need no check. `Kernels.checked` may find faster ones."""
    return CpuKernels() if device.type == "cpu" else GpuKernels()


def kernels_of(packed: PackedBatch) -> Kernels:
    return packed.options.kernels or for_device(packed.device)
