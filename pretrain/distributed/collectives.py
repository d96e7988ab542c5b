"""These collectives work in place on a flat buffer, which has an equal part for each rank."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Collectives:
    """NCCL's own collectives send each part once."""

    def __init__(self) -> None:
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()

    def own(self, flat: Tensor) -> Tensor:
        return flat.view(self.ranks, -1)[self.rank]

    def start_reduce_scatter(self, flat: Tensor) -> Callable[[], object]:
        """Begin to sum this rank's part over the ranks, and return a function that waits for it."""
        work: Any = dist.reduce_scatter_tensor(self.own(flat), flat, async_op=True)
        wait: Callable[[], object] = work.wait
        return wait

    def all_gather(self, flat: Tensor) -> None:
        dist.all_gather_into_tensor(flat, self.own(flat))


class PairwiseCollectives(Collectives):
    """Ranks send each other their parts, since gloo's reduce-scatter is an all-reduce and its all-gather a copy."""

    def start_reduce_scatter(self, flat: Tensor) -> Callable[[], object]:
        arrived = flat.new_empty(self.ranks - 1, len(flat) // self.ranks)
        transfers = self._swap(self._of_others(flat), list(arrived))

        def finish() -> None:
            _wait(transfers)
            for part in arrived:
                self.own(flat).add_(part)

        return finish

    def all_gather(self, flat: Tensor) -> None:
        _wait(self._swap([self.own(flat)] * (self.ranks - 1), self._of_others(flat)))

    def _of_others(self, flat: Tensor) -> list[Tensor]:
        return [part for rank, part in enumerate(flat.view(self.ranks, -1)) if rank != self.rank]

    def _swap(self, outgoing: list[Tensor], incoming: list[Tensor]) -> list[Any]:
        others = [rank for rank in range(self.ranks) if rank != self.rank]
        return [*map(dist.irecv, incoming, others), *map(dist.isend, outgoing, others)]


def _wait(transfers: list[Any]) -> None:
    for transfer in transfers:
        transfer.wait()


def collectives_for(device: torch.device) -> Collectives:
    return PairwiseCollectives() if device.type == "cpu" else Collectives()
