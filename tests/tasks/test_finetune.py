import json
from pathlib import Path

import pytest
import torch
import transformers

from pretrain import RunStopped, UsageError, compare, finetune
from pretrain.commands.runs import export
from pretrain.comparison.compare import comparison_table
from pretrain.experiment.overview import describe_runs
from pretrain.train import train
from tests import jobs
from tests.case_runner import stopping_at


def test_a_classifier_learns_and_ends_on_its_best_epoch(classifier):
    run = Path(classifier["run"])
    validations = jobs.rows(run, "val_f1")
    assert [row["step"] for row in validations] == list(range(0, 57, 7))
    best = max(validations, key=lambda row: (row["val_f1"], -row["val_loss"]))
    assert (classifier["step"], classifier["f1"]) == (best["step"], best["val_f1"])
    assert classifier["accuracy"] > 0.9
    assert {label: x["support"] for label, x in classifier["labels"].items()} == {
        "=food": 10,
        "animal": 10,
        "città": 10,
    }
    config = transformers.AutoConfig.from_pretrained(classifier["model"])
    assert (config.architectures, config.id2label[2]) == (["BertForSequenceClassification"], "città")
    assert "pipeline_tag: text-classification" in (run / "model" / "README.md").read_text("utf-8")
    assert [(x.state, x.step, x.total_steps) for x in describe_runs(run.parent)] == [("finished", 56, 56)]


def test_a_tagger_learns_on_windows(tagger):
    assert tagger["f1"] > 0.9
    assert sum(scores["support"] for scores in tagger["labels"].values()) == 30


def test_an_earlier_epoch_is_kept_when_the_last_is_worse(encoder, settings, tmp_path):
    flags = settings(epochs=8, lr=1e-2, log_every=1, checkpoint_every=7, keep_checkpoints=0)
    flags |= {"checkpoint_dir": tmp_path, "run_name": "run"}
    with stopping_at(flags, 42), pytest.raises(RunStopped):
        finetune(encoder(), **flags)
    result = finetune(load_checkpoint_dir=tmp_path / "run", lr=0.5)
    assert 0 < result["step"] <= 42 and result["f1"] > jobs.column(result["run"], "val_f1")[-1]
    export(result["run"], output=str(tmp_path / "exported"), step=result["step"])
    torch.testing.assert_close(jobs.weights(tmp_path / "exported"), jobs.weights(result["run"]), atol=0, rtol=0)


def test_a_stopped_run_resumes_bit_for_bit(classifier, encoder, settings, tmp_path, log):
    flags = settings(epochs=8, lr=1e-2, log_every=1, checkpoint_dir=tmp_path, run_name="run")
    with stopping_at(flags, 10), pytest.raises(RunStopped):
        finetune(encoder(), **flags)
    assert f"pretrain finetune --load_checkpoint_dir {tmp_path / 'run'}" in log[-1]
    with pytest.raises(UsageError, match="can't change --task tagging"):
        finetune(load_checkpoint_dir=tmp_path / "run", task="tagging")
    result = finetune(load_checkpoint_dir=tmp_path / "run")
    jobs.assert_same_run(tmp_path / "run", classifier["run"])
    assert finetune(encoder(), **flags, auto_resume=True) == result


def test_each_kind_of_run_names_its_own_command(classifier, settings, tmp_path):
    with pytest.raises(UsageError, match="fine-tuning run; resume it with `pretrain finetune --load_checkpoint_dir"):
        train(load_checkpoint_dir=classifier["run"])
    run = train(**jobs.tiny(tmp_path, num_iterations=1))
    with pytest.raises(UsageError, match="pretraining run; resume it with `pretrain train --load_checkpoint_dir"):
        finetune(load_checkpoint_dir=run)
    flags = {name: x for name, x in settings().items() if name not in ("lr", "epochs", "validation_dataset")}
    result = finetune(run, **flags | {"batch_size": 64}, checkpoint_dir=tmp_path)
    stored = json.loads(Path(result["run"], "hparams.json").read_text())
    assert [stored[name] for name in ("max_seq_length", "lr", "epochs", "eval_every")] == [48, 1e-3, 20, 2]
    assert sum(scores["support"] for scores in result["labels"].values()) in (10, 11)


@pytest.mark.full
def test_on_gpus_it_takes_the_fastest_config_that_fits(encoder, settings, tmp_path, monkeypatch):
    monkeypatch.setattr("pretrain.distributed.hardware.gpu_memory", lambda device: 80 * 10**9)
    run = finetune(encoder(), **settings(epochs=0.2, checkpoint_dir=tmp_path))["run"]
    assert json.loads(Path(run, "hparams.json").read_text())["ds_config"] == "zero1"


def test_a_runs_hparams_repeat_it(tagger, tmp_path):
    again = finetune(config=Path(tagger["run"], "hparams.json"), checkpoint_dir=tmp_path)
    jobs.assert_same_run(again["run"], tagger["run"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"task": None}, "--task is missing"),
        ({"model": None}, "MODEL is missing"),
        ({"model": "./nowhere"}, "nowhere"),
        ({"mask_prob": 0.2}, "--mask_prob is not a flag"),
        ({"max_seq_length": 65}, "give 64 or less"),
        ({"label_column": "topic"}, "no column 'topic'"),
    ],
)
def test_bad_flags_make_no_run(encoder, settings, tmp_path, flags, message):
    with pytest.raises(UsageError, match=message):
        finetune(**{"model": encoder(), **settings(), **flags}, checkpoint_dir=tmp_path / "runs")
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("task", "ds_config", "launcher"),
    [
        ("classification", "zero3", "torchrun"),
        ("tagging", "zero2_offload", "deepspeed"),
        ("tagging", "zero0", "deepspeed"),
    ],
)
@pytest.mark.full
def test_two_ranks_give_the_same_run(encoder, settings, tmp_path, task, ds_config, launcher):
    """An epoch's last step has one example, and validation one batch, so a rank is left with nothing."""
    flags = settings(task, dropout=0, log_every=1, lr=1e-3, adam_eps=1e-4, checkpoint_dir=tmp_path)
    alone = finetune(encoder(), **flags)
    start = [*jobs.deepspeed(2), "--module"] if launcher == "deepspeed" else [*jobs.torchrun(2), "-m"]
    words = jobs.words(flags | {"batch_size": 4, "gradient_accumulation_steps": 2, "ds_config": ds_config})
    job = jobs.run([*start, "pretrain", "finetune", encoder(), *words])
    assert job.returncode == 0, job.stderr[-4000:]
    (result,) = (json.loads(line) for line in job.stdout.splitlines() if line.startswith("{"))
    assert result["labels"] == alone["labels"]
    jobs.assert_same_run(result["run"], alone["run"], tolerance=2e-5)


def test_compare_tells_a_trained_encoder_from_random_weights(classifier, settings, tmp_path, log):
    flags = settings(epochs=1, lr=2e-3, seeds=2, with_random_init=True, checkpoint_dir=tmp_path)
    trained, untrained = records = compare(classifier["run"], **flags)
    assert trained["mean"]["f1"] > untrained["mean"]["f1"] + 0.2
    first, second = (result["accuracy"] for result in untrained["results"])
    row = f"{(first + second) / 2:.4f} ± {abs(first - second) / 2**0.5:.4f}"
    assert f"(random weights)  {row}" in comparison_table(records).splitlines()[2]
    assert len({result["loss"] for record in records for result in record["results"]}) == 4
    assert compare(classifier["run"], **flags) == records
    assert sum("already finished" in line for line in log) == 4
    compare(classifier["run"], **flags | {"lr": 1e-3, "seeds": 1, "with_random_init": False})
    assert len(describe_runs(tmp_path)) == 5


def test_compare_checks_every_model_before_it_trains(encoder, settings, tmp_path):
    with pytest.raises(UsageError, match="nowhere"):
        compare(encoder(), "./nowhere", **settings(), checkpoint_dir=tmp_path / "runs")
    assert not (tmp_path / "runs").exists()
    (record,) = compare(encoder(), **settings(epochs=0.2), seeds=1)
    assert record["spread"]["f1"] is None and "model" not in record["results"][0]
