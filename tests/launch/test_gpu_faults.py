import pytest

from pretrain import files
from pretrain.train import train
from tests import forks, jobs
from tests.launch.gpu_faults import (
    connecting_takes_memory,
    gpus_hang_in_the_third_step,
    last_rank_has_room_for_two_sequences,
    nccl_fails_at_the_start,
    train_within,
)


def two_ranks(fault, folder, **flags):
    return forks.ranks(2, train_within, fault, jobs.words(jobs.tiny(folder, **flags)))


def test_an_nccl_error_keeps_its_cause_before_the_run_has_a_directory(tmp_path):
    with two_ranks(nccl_fails_at_the_start, tmp_path) as ranks:
        for output in [rank.ends_with(1) for rank in ranks]:
            assert "Cuda failure 101 'invalid device ordinal'" in output
            assert "frame #" not in output and "Traceback" not in output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("config", ["zero1", *(pytest.param(x, marks=pytest.mark.full) for x in ("zero0", "zero2"))])
def test_all_ranks_halve_the_micro_batch_when_one_alone_runs_out(tmp_path, config):
    with two_ranks(last_rank_has_room_for_two_sequences, tmp_path, batch_size=4, ds_config=config) as ranks:
        for rank in ranks:
            rank.ends_with(0)
    assert files.read_json(tmp_path / "run/ds_config.json")["gradient_accumulation_steps"] == 2
    jobs.assert_same_run(tmp_path / "run", train(**jobs.tiny(tmp_path, "roomy", ds_config="zero1")), 1e-4)


@pytest.mark.full
def test_a_rank_that_alone_runs_out_in_lockstep_ends_the_job(tmp_path):
    with two_ranks(last_rank_has_room_for_two_sequences, tmp_path, batch_size=4, ds_config="zero3") as (first, second):
        output = second.ends_with(1)
        first.ends_with(1)
    assert "on only some ranks; start again with --batch_size 2 --gradient_accumulation_steps 2" in output
    assert not (tmp_path / "run").exists()


@pytest.mark.full
def test_a_hung_gpu_leaves_an_error_before_nccls_watchdog_would_abort(tmp_path):
    with two_ranks(gpus_hang_in_the_third_step, tmp_path, ds_config="zero1", timeout_minutes=0.3) as ranks:
        for rank in ranks:
            rank.ends_with(1)
    errors = [(tmp_path / f"run/errors/rank{rank}.log").read_text() for rank in range(2)]
    assert any("GPU has finished nothing" in text and "in hang" in text for text in errors)


def test_the_collectives_are_first_used_before_the_largest_batch(tmp_path):
    with two_ranks(connecting_takes_memory, tmp_path, ds_config="zero1", num_iterations=1) as ranks:
        for rank in ranks:
            rank.ends_with(0)
