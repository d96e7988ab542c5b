"""This benchmark counts the bytes that CPU ranks send in a step, beside `pretrain plan`'s figure.

    python -m benchmarks.traffic --ranks '[2,4]' --optimizer muon --arch modernbert

The count is the kernel's, over all of a rank's TCP sockets, so it holds whatever a collective really sends.
"""

import json
import os
import socket
import stat
import struct
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import fire
import torch.distributed as dist

from benchmarks.measuring import measure, print_table
from pretrain.backend.engine import Engine
from pretrain.planning.plans import make_plan
from pretrain.train import train

FLAGS = {"dataset": "sample", "new_tokenizer": "bpe", "vocab_size": 4096, "max_seq_length": 32, "batch_size": 1}
FLAGS |= {"num_iterations": 3, "validation_fraction": 0, "dtype": "fp32"}
_BYTES_RECEIVED = slice(128, 136)  # of Linux's `struct tcp_info`


def bytes_received() -> int:
    """Each byte that one rank sends, another receives. Only the receiver's count is whole when a collective ends."""
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # it is closed, or not TCP
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as connection:
                    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                    total += struct.unpack("Q", info[_BYTES_RECEIVED])[0]
    return total


@contextmanager
def counting() -> Iterator[list[int]]:
    """Yield a list that gets the bytes of this rank's steps. The first also holds what is sent only once."""
    step, counts = Engine.step, []

    def counted(*arguments: Any, **options: Any) -> Any:
        before = bytes_received()
        dist.barrier()  # so that no rank starts before all have read their counts
        output = step(*arguments, **options)
        dist.barrier()
        counts.append(bytes_received() - before)
        return output

    with patch.object(Engine, "step", counted):
        yield counts


def busiest_rank(flags: dict[str, Any]) -> int:
    """Train on every rank of a job, and return the most bytes of any rank's last step."""
    with counting() as counts:
        train(**flags)
    by_rank = [0] * dist.get_world_size()
    dist.all_gather_object(by_rank, counts[-1])
    return max(by_rank)


def planned(flags: dict[str, Any], ranks: int) -> float:
    return make_plan({**flags, "device": "cpu", "num_gpus": ranks}).asked.traffic_gb * 1e9


def as_a_rank(folder: str) -> None:
    cases = json.loads(Path(folder, "cases.json").read_text())
    counts = [busiest_rank(flags | {"checkpoint_dir": folder}) for flags in cases]
    if dist.get_rank() == 0:
        print(json.dumps(counts))


def main(ranks: tuple[int, ...] = (2, 4), configs: tuple[str, ...] = ("zero1",), **given: Any) -> None:
    cases, table = [FLAGS | given | {"ds_config": name} for name in configs], []
    for count in ranks:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "cases.json").write_text(json.dumps(cases))
            launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={count}"]
            counted = measure([*launcher, "-m", "benchmarks.traffic", folder]).result
        for name, flags, found in zip(configs, cases, counted, strict=True):
            table.append([name, str(count), f"{found / 1e6:,.1f}", f"{planned(flags, count) / 1e6:,.1f}"])
    print_table(["config", "ranks", "MB counted", "MB planned"], table)


if __name__ == "__main__":
    fire.Fire(as_a_rank if "RANK" in os.environ else main)
