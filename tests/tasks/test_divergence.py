"""A fine-tuning run never gives a model that is worse than its start, and fails if it diverges."""

import csv
from pathlib import Path

import pytest
import torch

from pretrain import RunFailed, RunStopped, finetune
from pretrain.experiment.directory import RunDirectory
from tests import jobs
from tests.case_runner import stopping_at
from tests.tasks.conftest import labelled_rows


def write(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return str(path)


@pytest.fixture
def flags(settings, tmp_path):
    held_out = write(tmp_path / "held.csv", labelled_rows(150, "held"))
    return settings(validation_dataset=held_out, checkpoint_dir=tmp_path, run_name="run", log_every=1)


def test_a_collapse_to_chance_fails_the_run_and_a_lower_rate_starts_again(classifier, flags, tmp_path):
    run = tmp_path / "run"
    with pytest.raises(RunFailed, match=r"far worse.*no model was written; best/ has those of step 0.*from step 0"):
        finetune(classifier["model"], **flags | {"lr": 0.3})
    assert max(jobs.column(run, "val_loss")) < 9, "the loss alone would have shown it"
    assert RunDirectory(run).state() == "failed" and not (run / "model").exists()
    torch.testing.assert_close(jobs.weights(run / "best"), jobs.weights(classifier["model"]), atol=0, rtol=0)
    result = finetune(load_checkpoint_dir=run, lr=1e-4)
    assert [row["step"] for row in jobs.rows(run, "val_f1")] == [0, 7, 14]
    assert result["f1"] == max(jobs.column(run, "val_f1")) > 0.9


def test_a_loss_far_above_chance_fails_the_run_and_keeps_its_best(encoder, flags, tmp_path):
    with stopping_at(flags, 7), pytest.raises(RunStopped):
        finetune(encoder(), **flags)
    with pytest.raises(RunFailed, match=r"far above that of guessing, so no model was written; best/ has those"):
        finetune(load_checkpoint_dir=tmp_path / "run", lr=30)
    assert not (tmp_path / "run" / "model").exists()


def test_weights_that_are_a_little_worse_than_the_start_are_not_the_best(classifier, flags, tmp_path, log):
    rows = [(text, "animal" if "rome" in text else label) for text, label in labelled_rows(97, "train")]
    result = finetune(classifier["model"], **flags | {"dataset": write(tmp_path / "odd.csv", rows), "lr": 2e-3})
    first, *later = jobs.column(result["run"], "val_f1")
    assert (result["step"], result["f1"]) == (0, first) and max(later) < first
    assert any("No validation beat that of step 0" in line for line in log)
    torch.testing.assert_close(jobs.weights(result["model"]), jobs.weights(classifier["model"]), atol=0, rtol=0)
    assert Path(result["model"], "README.md").exists()


@pytest.mark.full
def test_two_ranks_fail_together(classifier, flags):
    words = jobs.words(flags | {"lr": 0.3, "batch_size": 8, "ds_config": "zero3"})
    job = jobs.run([*jobs.deepspeed(2), "--module", "pretrain", "finetune", classifier["model"], *words])
    assert job.returncode == 1 and "no model was written" in job.stderr and "Traceback" not in job.stderr
