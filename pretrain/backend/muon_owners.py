"""Each of Muon's matrices has one owner, a rank that gathers its pieces, orthogonalises it and hands them back.

Owners are chosen by MULTIFIT (Coffman et al., 1978), which finds the least load at which first-fit packing succeeds.
"""

import bisect
from collections.abc import Mapping, Sequence

# An owner that holds much of its matrix saves traffic, which is worth this much imbalance.
_LOCALITY_SLACK = 1.05


def cost(shape: tuple[int, ...]) -> int:
    """Count the multiplications of one Newton-Schulz iteration."""
    short, long = sorted(shape)
    return short * short * (2 * long + short)


def assign(
    shapes: Mapping[str, tuple[int, ...]], held: Mapping[str, Mapping[int, int]], ranks: Sequence[int]
) -> dict[str, int]:
    """Return each matrix's owner. `held` has the elements of each matrix by rank."""
    costs = dict(sorted(((name, cost(shape)) for name, shape in shapes.items()), key=lambda x: (-x[1], x[0])))
    holders = {name: sorted(counts, key=lambda rank: (-counts[rank], rank)) for name, counts in held.items()}
    (near_load, near), (any_load, anywhere) = (_least_load(costs, x, ranks) for x in (holders, {}))
    return near if near_load <= _LOCALITY_SLACK * any_load else anywhere


def _least_load(
    costs: dict[str, int], preferred: Mapping[str, list[int]], ranks: Sequence[int]
) -> tuple[int, dict[str, int]]:
    def packed(limit: int) -> dict[str, int]:
        owners, loads = {}, dict.fromkeys(ranks, 0)
        for name, size in costs.items():
            fitting = (x for choices in (preferred.get(name, ()), ranks) for x in choices if loads[x] + size <= limit)
            if (owner := next(fitting, None)) is None:
                break
            owners[name] = owner
            loads[owner] += size
        return owners

    limit = bisect.bisect_left(range(sum(costs.values())), True, key=lambda x: len(packed(x)) == len(costs))
    return limit, packed(limit)
