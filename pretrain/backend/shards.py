"""A shard is the part of a weight that a rank's optimizer holds. The ZeRO stages differ only in where those lie.

Beside DeepSpeed's own checkpoint files, each rank notes where its shards are in them. One reader then serves resuming,
resharding and export, whatever stage and world size wrote the files.
"""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pretrain import files
from pretrain.backend import snapshot, unpickling

WEIGHT = "weight"


@dataclass(frozen=True)
class ParamFragment:
    """A fragment is a range of a flattened weight, or of this rank's tensor-parallel slice of it."""

    name: str
    shape: tuple[int, ...]  # of the whole weight
    start: int
    count: int
    offset: int  # in the master tensor that holds it
    slice_dim: int = 0
    slice_number: int = 0
    slices: int = 1

    @property
    def is_whole(self) -> bool:
        return self.count == math.prod(self.shape)

    def within(self, holder: Tensor) -> Tensor:
        """Return its view of a master tensor, or in a gradient or moment of that."""
        return holder.detach().view(-1)[self.offset : self.offset + self.count]

    def cut_from(self, whole: Tensor) -> Tensor:
        return self._slice(whole).reshape(-1)[self.start : self.start + self.count]

    def put_into(self, whole: Tensor, values: Tensor) -> None:
        flat = self._slice(whole).reshape(-1)
        flat[self.start : self.start + self.count] = values
        if self.slices > 1:
            self._slice(whole).copy_(flat.view(self._slice(whole).shape))

    def _slice(self, whole: Tensor) -> Tensor:
        return whole if self.slices == 1 else whole.chunk(self.slices, self.slice_dim)[self.slice_number]


@dataclass(frozen=True)
class Shard:
    master: Tensor  # fp32, and the key of its moments in the optimizer's state
    fragment: ParamFragment
    is_copy: bool  # of what a lower rank holds


class StateWriter:
    """The writer takes the place of the `save` of DeepSpeed's checkpoint engine.

    It collects what DeepSpeed would write. Before the next step, either `take_snapshot` or `write` must succeed.
    A failed write is noted and not raised, since the other ranks would wait for this one for ever.
    """

    def __init__(self, shards: dict[str, Shard], moments: dict[Tensor, dict[str, Any]]) -> None:
        self._tensors = [
            (shard.fragment, kind, tensor.data_ptr())
            for shard in shards.values()
            for kind, tensor in {WEIGHT: shard.master, **moments[shard.master]}.items()
            if kind != "step" and not shard.is_copy
        ]
        self._places: dict[int, tuple[str, list[str | int]]] = {}
        self._unwritten: dict[str, dict[str, Any]] = {}
        self._written: list[Path] = []
        self._failure: OSError | None = None

    def save(self, state_dict: dict[str, Any], path: str) -> None:
        for keys, tensor in _tensors_in(state_dict, []):
            self._places[tensor.data_ptr()] = (os.path.basename(path), keys)
        self._unwritten[path] = state_dict

    def take_snapshot(self, local_ranks: int) -> bool:
        """Copy the state, or return False if memory is short."""
        tensors = [tensor for _, tensor in _tensors_in(self._unwritten, [])]
        if not snapshot.fits(tensors, local_ranks):
            return False
        try:
            self._unwritten = snapshot.copied(self._unwritten, tensors)
        except (OSError, MemoryError):  # as under `ulimit -v`
            return False
        return True

    def write(self) -> None:
        while self._unwritten:
            path, state_dict = self._unwritten.popitem()
            try:
                with open(path, "wb") as file:
                    torch.save(state_dict, file)
            except (OSError, RuntimeError) as error:  # torch's writer hides the cause behind an error of its own
                cause = error if isinstance(error, OSError) else error.__context__
                self._failure = cause if isinstance(cause, OSError) else OSError(str(error))
            self._written.append(Path(path))

    def finish(self, folder: Path, rank: int) -> list[Path]:
        """Write what is left, and return the files that this rank wrote. Any thread may call it."""
        self.write()
        if self._failure:
            raise self._failure
        entries = [[asdict(fragment), kind, *self._places[address]] for fragment, kind, address in self._tensors]
        files.write_json(folder / f"pieces_rank_{rank}.json", entries)
        return [*self._written, folder / f"pieces_rank_{rank}.json"]


def _tensors_in(value: Any, keys: list[str | int]) -> Iterator[tuple[list[str | int], Tensor]]:
    if isinstance(value, Tensor) and value.numel():
        yield keys, value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_in(item, [*keys, key])


class SavedState:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Any] = {}
        self._entries: dict[tuple[str, str], list[tuple[ParamFragment, str, list[str | int]]]] = defaultdict(list)
        for table in sorted(folder.glob("pieces_rank_*.json")):
            for fields, kind, file, keys in files.read_json(table):
                fragment = ParamFragment(**fields | {"shape": tuple(fields["shape"])})
                self._entries[fragment.name, kind].append((fragment, file, keys))

    def weights(self) -> dict[str, Tensor]:
        return {name: self._whole(name, kind) for name, kind in list(self._entries) if kind == WEIGHT}

    def by_muon(self) -> list[str]:
        """Name the weights that Muon has trained, which have no second moment."""
        return [name for name, kind in self._entries if kind == WEIGHT and (name, "exp_avg_sq") not in self._entries]

    def read(self, wanted: ParamFragment, kind: str) -> Tensor:
        """Files are mapped, so a rank reads little more than its own share."""
        entries = self._entries[wanted.name, kind]
        if wanted.slices > 1 or entries[0][0].slices > 1:
            return wanted.cut_from(self._whole(wanted.name, kind))
        parts = [
            self._values(fragment, file, keys)[max(0, wanted.start - fragment.start) : end]
            for fragment, file, keys in sorted(entries, key=lambda entry: entry[0].start)
            if (end := wanted.start + wanted.count - fragment.start) > 0
            and fragment.start + fragment.count > wanted.start
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _whole(self, name: str, kind: str) -> Tensor:
        entries = self._entries[name, kind]
        whole = torch.empty(entries[0][0].shape)
        assert sum(fragment.count for fragment, _, _ in entries) == whole.numel(), (
            f"{name} is not whole in {self._folder}"
        )
        for fragment, file, keys in entries:
            fragment.put_into(whole, self._values(fragment, file, keys))
        return whole

    def _values(self, fragment: ParamFragment, file: str, keys: list[str | int]) -> Tensor:
        if file not in self._files:
            self._files[file] = unpickling.load(self._folder / file)
        return fragment.within(reduce(getitem, keys, self._files[file]))
