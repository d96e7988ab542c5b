"""Muon (Jordan et al., 2024) updates the layers' matrices and AdamW the rest, on ZeRO's flat partitions.

torch's Muon needs whole matrices. DeepSpeed's clips after orthogonalising, and reports that update as the gradient.
Here two all-to-alls a step take each matrix's pieces to its owner and back.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pretrain.backend import muon_owners
from pretrain.backend.shards import ParamFragment, Shard
from pretrain.distributed.context import DistContext

_MOMENTUM = 0.95
_FIRST, _SECOND, _THIRD, _ITERATIONS = 3.4445, -4.7750, 2.0315, 5  # of the Newton-Schulz iteration
# The root mean square of a usual Adam update. Matching it lets one --lr serve both.
_UPDATE_SIZE = 0.2
_GPU_BATCH_ELEMENTS = 2**26  # bounds the temporaries at about a gigabyte


@dataclass
class _Exchange:
    """This lists what one rank sends to each owner and gets from each holder. The updates return by the same way."""

    shards: dict[str, Shard]  # this rank's
    owned: dict[str, dict[int, ParamFragment]]  # this rank's matrices, with each holder's piece
    sent: list[list[ParamFragment]]  # by rank
    received: list[list[ParamFragment]]
    is_local: bool  # no rank sends anything


class Muon(torch.optim.AdamW):
    """A group with `muon` set holds matrices alone. It heeds `grad_scale` and `found_inf`, as fused Adam does."""

    def attach(self, shards: dict[str, Shard], ctx: DistContext, dtype: torch.dtype, is_sharded: bool) -> None:
        self._shards, self._ctx, self._dtype = shards, ctx, dtype
        # Without ZeRO each rank has every gradient, and computing an update beats sending it.
        self._peers = list(range(ctx.size)) if is_sharded else [ctx.rank]
        self._exchanges: dict[tuple[int, ...], _Exchange] = {}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        own = {x: group for group in groups if group.get("muon") for x in group["params"] if x.grad is not None}
        if own and hasattr(self, "_shards"):
            self._update(own)
        self.param_groups = [group for group in groups if not group.get("muon")]
        try:
            super().step()
        finally:
            self.param_groups = groups

    def _update(self, groups: dict[Tensor, dict[str, Any]]) -> None:
        """All ranks call this alike. `groups` has the group of each master tensor."""
        exchange = self._exchange_for(groups)
        home, rank = next(iter(groups)).device, self._ctx.rank
        self._advance_momenta({x: group for x, group in groups.items() if self.state.get(x)})
        directions = {name: _direction(shard) for name, shard in exchange.shards.items()}
        outgoing = {(owner, x.name): directions[x.name] for owner, pieces in enumerate(exchange.sent) for x in pieces}
        arrived = self._all_to_all(exchange, outgoing, exchange.sent, exchange.received, home)
        arrived |= {(rank, name): values for name, values in directions.items()}
        returning: dict[tuple[int, str], Tensor] = {}
        for names in self._batches(exchange.owned):
            holders = [exchange.owned[name] for name in names]
            updates = self._orthogonalised(_assembled(holders, arrived))
            pieces = {
                (x, piece.name): piece.cut_from(y)
                for y, own in zip(updates, holders, strict=True)
                for x, piece in own.items()
            }
            self._apply(exchange, {name: values for (x, name), values in pieces.items() if x == rank}, groups)
            returning |= {key: values.to(self._dtype) for key, values in pieces.items() if key[0] != rank}
        returned = self._all_to_all(exchange, returning, exchange.received, exchange.sent, home)
        self._apply(exchange, {name: values for (_, name), values in returned.items()}, groups)

    def _advance_momenta(self, groups: dict[Tensor, dict[str, Any]]) -> None:
        """Turn each gradient into its Nesterov direction in place, and decay the weights."""
        if not groups:
            return
        masters: list[Any] = list(groups)
        momenta, gradients = [self.state[x]["exp_avg"] for x in masters], [x.grad for x in masters]
        decays = [group["lr"] * group["weight_decay"] for group in groups.values()]
        if (divisor := getattr(self, "grad_scale", None)) is not None:
            torch._foreach_div_(gradients, divisor)
        if (found_inf := getattr(self, "found_inf", None)) is None:
            torch._foreach_mul_(masters, [1 - decay for decay in decays])
        else:
            for master, momentum, gradient, decay in zip(masters, momenta, gradients, decays, strict=True):
                torch.where(found_inf.bool(), momentum, gradient, out=gradient)  # which leaves the momentum as it is
                master.mul_(1 - decay * (1 - found_inf))
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, _MOMENTUM)

    def _exchange_for(self, masters: Collection[Tensor]) -> _Exchange:
        """The ranks agree on the owners once, in their first step."""
        if (key := tuple(map(id, masters))) not in self._exchanges:
            shards = {name: shard for name, shard in self._shards.items() if shard.master in masters}
            by_rank = self._ctx.all_gather([shard.fragment for shard in shards.values()])
            self._exchanges[key] = _plan_exchange(shards, by_rank, self._peers, self._ctx.rank)
        return self._exchanges[key]

    def _all_to_all(
        self,
        exchange: _Exchange,
        values: dict[tuple[int, str], Tensor],
        sent: list[list[ParamFragment]],
        received: list[list[ParamFragment]],
        home: torch.device,
    ) -> dict[tuple[int, str], Tensor]:
        """Swap pieces, which are keyed by the other rank and the name. They travel in the iteration's precision."""
        if exchange.is_local:
            return {}
        parts = [values[rank, piece.name] for rank, pieces in enumerate(sent) for piece in pieces]
        outgoing = (torch.cat(parts) if parts else torch.empty(0)).to(self._ctx.device, self._dtype)
        sizes = {(rank, piece.name): piece.count for rank, pieces in enumerate(received) for piece in pieces}
        incoming = outgoing.new_empty(sum(sizes.values()))
        counts_in, counts_out = ([sum(x.count for x in pieces) for pieces in side] for side in (received, sent))
        dist.all_to_all_single(incoming, outgoing, counts_in, counts_out)
        return dict(zip(sizes, incoming.to(home, torch.float32).split(list(sizes.values())), strict=False))

    def _batches(self, owned: dict[str, dict[int, ParamFragment]]) -> Iterator[list[str]]:
        """Group the matrices of one shape, which then share each launch and each copy to or from the host."""
        shapes = {name: next(iter(holders.values())).shape for name, holders in owned.items()}
        for shape in dict.fromkeys(shapes.values()):
            names = [name for name in shapes if shapes[name] == shape]
            size = max(1, batch_elements(self._ctx.device) // math.prod(shape))
            yield from (names[first : first + size] for first in range(0, len(names), size))

    def _orthogonalised(self, matrices: Tensor) -> Tensor:
        updates = orthogonalised(matrices.to(self._ctx.device).squeeze(0), self._dtype).to(matrices.device)
        # One kernel adds all the updates, if they have the weights' type and layout.
        updates = updates.to(torch.float32, memory_format=torch.contiguous_format).reshape(matrices.shape)
        found_inf = getattr(self, "found_inf", None)
        return updates if found_inf is None else updates.mul_(1 - found_inf)

    def _apply(self, exchange: _Exchange, updates: dict[str, Tensor], groups: dict[Tensor, dict[str, Any]]) -> None:
        by_rate = defaultdict(list)
        for name, update in updates.items():
            shard = exchange.shards[name]
            rate = groups[shard.master]["lr"] * _UPDATE_SIZE * math.sqrt(max(shard.fragment.shape))
            by_rate[rate].append((shard.fragment.within(shard.master), update))
        for rate, pairs in by_rate.items():
            torch._foreach_add_([weights for weights, _ in pairs], [update for _, update in pairs], alpha=-rate)


def _plan_exchange(
    shards: dict[str, Shard], by_rank: list[list[ParamFragment]], peers: list[int], rank: int
) -> _Exchange:
    pieces: dict[str, dict[int, ParamFragment]] = defaultdict(dict)
    for peer in peers:
        for piece in by_rank[peer]:
            pieces[piece.name][peer] = piece
    shapes = {piece.name: piece.shape for peer in peers for piece in by_rank[peer]}
    held = {name: {peer: piece.count for peer, piece in holders.items()} for name, holders in pieces.items()}
    owners = muon_owners.assign(shapes, held, peers)
    owned = {name: holders for name, holders in pieces.items() if owners[name] == rank}
    return _Exchange(
        shards,
        owned,
        [[x for x in by_rank[rank] if owners[x.name] == other != rank] for other in range(len(by_rank))],
        [
            [x for x in by_rank[other] if other in owned.get(x.name, ()) and other != rank]
            for other in range(len(by_rank))
        ],
        all(holders.keys() == {owners[name]} for name, holders in pieces.items()),
    )


def _assembled(matrices: list[dict[int, ParamFragment]], values: dict[tuple[int, str], Tensor]) -> Tensor:
    """Stack matrices of one shape. ZeRO's pieces follow each other in the order of the ranks."""
    parts = [values[rank, piece.name] for holders in matrices for rank, piece in holders.items()]
    shape = next(iter(matrices[0].values())).shape
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).view(len(matrices), *shape)


def batch_elements(device: torch.device) -> int:
    """A CPU takes one matrix at a time, which stays in its cache."""
    return 1 if device.type == "cpu" else _GPU_BATCH_ELEMENTS


def _direction(shard: Shard) -> Tensor:
    assert shard.master.grad is not None
    return shard.fragment.within(shard.master.grad)


def orthogonalised(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring all singular values of a matrix, or of each in a stack, near 1 by Newton-Schulz iteration."""
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    wide = (matrix / torch.linalg.matrix_norm(matrix, keepdim=True).clamp(min=1e-7)).to(dtype)
    wide = wide.mT if is_tall else wide
    # The shorter way squares rounding errors, which bf16 and TF32 can't bear.
    if wide.shape[-1] >= 2 * wide.shape[-2] and dtype == torch.float32 and wide.device.type == "cpu":
        wide = _product_of_factors(wide @ wide.mT) @ wide
    else:
        for _ in range(_ITERATIONS):
            wide = _add_product(wide, _higher_terms(wide @ wide.mT), wide, beta=_FIRST)
    return wide.mT if is_tall else wide


def _add_product(base: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float = 1) -> Tensor:
    add = torch.addmm if base.ndim == 2 else torch.baddbmm
    return add(base, left, right, beta=beta, alpha=alpha)


def _higher_terms(gram: Tensor) -> Tensor:
    return _add_product(gram, gram, gram, beta=_SECOND, alpha=_THIRD)


def _product_of_factors(gram: Tensor) -> Tensor:
    """Each iteration multiplies by a polynomial of the Gram matrix, so all of them can run on that smaller matrix."""
    factors: list[Tensor] = []
    for _ in range(_ITERATIONS):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(_higher_terms(gram))
        factors[-1].diagonal(0, -2, -1).add_(_FIRST)
    return reduce(lambda product, factor: factor @ product, factors)
