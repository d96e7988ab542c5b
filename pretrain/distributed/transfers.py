"""These copies between the host and its device join the device's queue, and don't wait for it to drain."""

from functools import cached_property

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda":
        with torch.cuda.device(device):  # the prefetching thread would pin its memory through GPU 0
            tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


class Marker:
    """A marker is a place in a device's queue. A CPU has no queue."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.Event(blocking=True) if device.type == "cuda" else None
        if self._event:
            self._event.record(torch.cuda.current_stream(device))

    def wait(self) -> None:
        """Wait for the work before the marker, and for none that was queued later."""
        if self._event:
            self._event.synchronize()


class Readout:
    """A readout is a number on its way to the host."""

    def __init__(self, number: Tensor) -> None:
        self._copy, self._marker = number.to("cpu", non_blocking=True), Marker(number.device)

    @cached_property
    def value(self) -> float:
        self._marker.wait()
        return float(self._copy)
