"""The plan's traffic against the bytes that real ranks send each other."""

import json
import os

import pytest

from benchmarks import traffic
from tests import forks

SIZES = {"arch": "modernbert", "num_layers": 4, "h_dim": 128, "ff_dim": 192, "vocab_size": 1000, "num_iterations": 2}
MUON, MICRO = {"optimizer": "muon"}, {"gradient_accumulation_steps": 3}
CASES = {
    "zero1": {"ds_config": "zero1"},
    "zero1+muon+micro": {"ds_config": "zero1", **MUON, **MICRO},
    "zero0+micro": {"ds_config": "zero0", **MUON, **MICRO},
    "zero1_offload+bf16": {"dtype": "bf16", "optimizer": "muon"},
    "zero2+micro": {"ds_config": "zero2", **MICRO},
    "zero2+bf16+muon": {"ds_config": "zero2", "dtype": "bf16", **MUON, **MICRO},
    "zero2_offload+micro": {"ds_config": "zero2_offload", **MUON, **MICRO},
    "zero3+muon": {"ds_config": "zero3", **MUON},
    "zero3+bf16+micro": {"ds_config": "zero3", "dtype": "bf16", **MICRO},
}


def count(cases, folder):
    counts = {name: traffic.busiest_rank(flags | {"checkpoint_dir": folder}) for name, flags in cases.items()}
    if os.environ["RANK"] == "0":
        (folder / "counts.json").write_text(json.dumps(counts))


@pytest.mark.parametrize(
    ("ranks", "names"),
    [(2, ["zero1+muon+micro"]), *(pytest.param(x, list(CASES), marks=pytest.mark.full) for x in (2, 4))],
)
def test_the_plan_is_within_a_tenth_of_the_counted_bytes(ranks, names, tmp_path):
    cases = {name: traffic.FLAGS | SIZES | CASES[name] for name in names}
    with forks.ranks(ranks, count, cases, tmp_path) as processes:
        for process in processes:
            process.ends_with(0)
    counted = json.loads((tmp_path / "counts.json").read_text())
    assert {name: traffic.planned(flags, ranks) for name, flags in cases.items()} == pytest.approx(counted, rel=0.1)
