import json
import os
import shutil
import statistics
from pathlib import Path

import datasets
import pytest
import yaml
from loguru import logger

from pretrain import RunFailed, RunStopped, UsageError, compare, finetune
from pretrain.commands.inference import evaluate
from pretrain.comparison.card_section import CardSection
from pretrain.comparison.compare import comparison_table
from pretrain.comparison.suite import read_suite
from pretrain.experiment.overview import describe_runs
from pretrain.model.loading.hf_models import new_model
from pretrain.model.loading.pretrained import StoredModel
from tests import forks, jobs
from tests.tasks.conftest import labelled_rows

QUICK = {"dtype": "fp32", "batch_size": 16, "ds_config": "zero0"}
TOPICS = {"name": "a|b", "task": "classification", "dataset": "train.csv", "validation_dataset": "test.csv"}
TOPICS |= {"metric": ["matthews", "accuracy"], "max_training_rows": 48}
GRAMMAR = {"name": "Grammar", "task": "minimal_pairs", "dataset": "pairs.csv"}


def suite_file(folder, data, *tasks, **keys):
    for name in ("train.csv", "test.csv"):
        shutil.copy(data / name, folder)
    pairs = zip(labelled_rows(40, "good"), labelled_rows(40, "bad"), strict=True)
    (folder / "pairs.csv").write_text("sentence_good,sentence_bad\n" + "".join(f"{a[0]},{b[0]}\n" for a, b in pairs))
    (folder / "quick.yaml").write_text(yaml.safe_dump({"tasks": list(tasks), **keys}))
    return folder / "quick.yaml"


def test_each_model_gets_its_best_rate(encoder, settings, tmp_path, log):
    flags = settings(lr="1e-6, 1e30,0.01", epochs=8, seeds=1, ds_config="zero0", output=tmp_path / "scores.json")
    flags["checkpoint_dir"] = tmp_path / "runs"
    (record,) = records = compare(encoder(), **flags)
    assert compare(encoder(), **flags) == records
    assert record["lr"] == 0.01 and record["mean"]["f1"] > 0.9
    assert any("diverged at --lr 1e+30" in line for line in log)
    assert comparison_table(records).splitlines()[1].endswith("  0.01")
    assert json.loads((tmp_path / "scores.json").read_text()) == records
    with pytest.raises(RunFailed, match="diverged"):
        compare(encoder(), **flags | {"lr": 1e30})


def test_without_a_rate_each_model_takes_its_own_default(encoder, settings, tmp_path):
    config, wide = StoredModel(str(encoder())).config, shutil.copytree(encoder(), tmp_path / "wide")
    config.hidden_size, config.num_hidden_layers = 256, 1
    new_model(config).save_pretrained(wide)
    flags = {name: value for name, value in settings(epochs=0.1, ds_config="zero0").items() if name != "lr"}
    alone = json.loads(Path(finetune(wide, **flags, checkpoint_dir=tmp_path)["run"], "hparams.json").read_text())
    narrow_record, wide_record = compare(encoder(), wide, **flags, seeds=1)
    assert narrow_record["lr"] != wide_record["lr"] == alone["lr"]


def test_a_suite_stops_resumes_and_reports(encoder, data, tmp_path, log):
    model, runs = shutil.copytree(encoder(), tmp_path / "model"), tmp_path / "runs"
    (model / "README.md").write_bytes(b"# Caf\xe9\r\n")
    suite = suite_file(tmp_path, data, GRAMMAR, TOPICS)
    flags = QUICK | {"suite": suite, "seeds": 2, "with_random_init": True, "checkpoint_dir": runs, "log_every": 1}

    def stop(line):
        if line.record["message"].startswith("step 1/"):
            next(runs.glob("*.seed42")).joinpath("STOP").touch()

    sink = logger.add(stop)
    with pytest.raises(RunStopped):
        compare(model, **flags)
    logger.remove(sink)
    own, random = records = compare(model, **flags, model_card=True)
    assert sum("already finished" in line for line in log) == 1  # the evaluation
    assert [run.total_steps for run in describe_runs(runs)] == [4] * 4  # 48 of 97 rows, in 7 steps an epoch

    grammar = evaluate(str(model), task="minimal_pairs", dataset=tmp_path / "pairs.csv")
    assert own["tasks"]["Grammar"]["results"] == [grammar] and own["tasks"]["Grammar"]["spread"] is None
    assert random["tasks"]["Grammar"]["spread"] > 0
    topics = [(result["matthews"] + result["accuracy"]) / 2 for result in own["tasks"]["a|b"]["results"]]
    means = [(score + grammar["accuracy"]) / 2 for score in topics]
    assert (own["mean"], own["spread"]) == pytest.approx((statistics.mean(means), statistics.stdev(means)))
    header, metrics, first, rate, *_ = map(str.split, comparison_table(records).splitlines())
    assert (header, metrics) == (["model", "Grammar", "a|b", "mean"], ["accuracy", "matthews+accuracy"])
    assert first[-3:] == [f"{own['mean']:.3f}", "±", f"{own['spread']:.3f}"]
    assert rate == ["lr", f"{own['tasks']['a|b']['lr']:g}"]

    card = (model / "README.md").read_bytes() + b"\nMore of my own."
    assert card.startswith(b"# Caf\xe9\r\n\n<!--") and str(tmp_path).encode() not in card
    assert b"| `a\\|b` (matthews+accuracy) |" in card and f"| {grammar['accuracy']:.3f} |".encode() in card
    (model / "README.md").write_bytes(card.replace(b"Mean", b"Stale"))
    log.clear()
    assert compare(model, **flags, model_card=True) == records
    assert sum("already finished" in line for line in log) == 7
    assert (model / "README.md").read_bytes() == card

    (tmp_path / "pairs.csv").write_text("sentence_good,sentence_bad\nthe cat,the cat\n")
    assert compare(model, **flags)[0]["tasks"]["Grammar"]["mean"] == 0


def compare_and_save(model, flags, folder):
    (folder / f"rank{os.environ['RANK']}.json").write_text(json.dumps(compare(model, **flags)))


def test_two_ranks_give_the_same_scores(encoder, data, tmp_path):
    suite = suite_file(tmp_path, data, GRAMMAR, TOPICS | {"test_sets": {"again": {"dataset": "test.csv"}}})
    flags = QUICK | {"suite": suite, "seeds": 1, "dropout": 0, "lr": 0.01, "adam_eps": 1e-4}
    (alone,) = compare(encoder(), **flags)
    flags |= {"batch_size": 8, "ds_config": "zero3", "checkpoint_dir": tmp_path / "runs", "output": tmp_path / "x.json"}
    with forks.ranks(2, compare_and_save, encoder(), flags, tmp_path) as ranks:
        for rank in ranks:
            rank.ends_with(0)
    saved, first, second = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("x", "rank0", "rank1"))
    assert saved == first == second and saved[0]["mean"] == alone["mean"]
    (result,) = saved[0]["tasks"]["a|b"]["results"]
    assert result["test_sets"]["again"]["labels"] == result["labels"]


@pytest.mark.parametrize(
    ("task", "flags", "message"),
    [
        ({"dataset": "trian.csv"}, {}, r"In task last of --suite .*trian.csv does not exist"),
        ({"metric": "binary_f1"}, {}, "metric binary_f1 can't rank models on this task; choose from accuracy"),
        ({"task": "ranking"}, {}, "choose from abstractive_summary, classification.*retrieval"),
        ({"epoch": 2}, {}, "did you mean --epochs"),
        ({"name": "a|b"}, {}, "no other task has"),
        ({"lr": [0.1, "fast"]}, {}, "--lr takes a number, not 'fast'"),
        ({"min_lr": 0.5, "lr": [1, 0.1]}, {}, "above --lr 0.1"),
        ({"global_batch_size": 33}, {}, "--global_batch_size 33 is not"),
        ({"max_seq_length": 65}, {}, "give 64 or less"),
        ({"test_sets": {"x": {"dataset": "pairs.csv"}}}, {}, "pairs.csv"),
        ({}, {"dataset": "train.csv"}, "drop --dataset"),
        ({}, {"suite": "glew"}, "one of these names: glue"),
        ({}, {"data_dir": "nowhere"}, "give --data_dir"),
        ({}, {"output": "scores.txt"}, "not a .json file"),
    ],
)
def test_the_whole_suite_is_checked_before_any_training(encoder, data, tmp_path, task, flags, message):
    suite = suite_file(tmp_path, data, TOPICS, TOPICS | {"name": "last"} | task)
    with pytest.raises(UsageError, match=message):
        compare(encoder(), **{"suite": suite, **flags}, checkpoint_dir=tmp_path / "runs")
    assert not (tmp_path / "runs").exists()


def test_a_card_whose_section_has_lost_its_end_is_refused(tmp_path):
    (tmp_path / "README.md").write_text("<!-- start of pretrain compare: glue -->\nMy own text\n")
    with pytest.raises(UsageError, match="end of pretrain compare: glue --> once after it"):
        CardSection(tmp_path / "README.md", "glue")


def test_a_suites_paths_start_from_its_folder_or_the_given_one(tmp_path):
    home = tmp_path / "a,[b]"
    (home / "data" / "parts").mkdir(parents=True)
    (home / "data" / "parts" / "1.csv").touch()
    names = ["parts", "parts/*.csv", "owner/name"]
    tasks = [{"name": name, "task": "similarity", "dataset": name} for name in names]
    (home / "suite.yaml").write_text(yaml.safe_dump({"data_dir": "data", "tasks": tasks}))
    folder, pattern, hub_name = (task.flags["dataset"] for task in read_suite(str(home / "suite.yaml"), None, {}).tasks)
    assert (folder, hub_name) == (str(home / "data" / "parts"), "owner/name")
    assert pattern.endswith("data/parts/*.csv") and pattern.startswith(str(tmp_path))
    shipped = read_suite(str(jobs.ROOT / "benchmarks" / "suite.yaml"), str(tmp_path), {"epochs": 1})
    assert all(task.flags["dataset"].startswith(f"{tmp_path}/") for task in shipped.tasks)
    assert [task.flags.get("epochs") for task in shipped.tasks] == [1] * 5 + [None]


GLUE = {
    "cola": (["sentence"], ["unacceptable", "acceptable"]),
    "sst2": (["sentence"], ["negative", "positive"]),
    "mrpc": (["sentence1", "sentence2"], ["not_equivalent", "equivalent"]),
    "stsb": (["sentence1", "sentence2"], None),
    "qqp": (["question1", "question2"], ["not_duplicate", "duplicate"]),
    "qnli": (["question", "sentence"], ["entailment", "not_entailment"]),
    "rte": (["sentence1", "sentence2"], ["entailment", "not_entailment"]),
    **dict.fromkeys(
        ["mnli", "mnli_matched", "mnli_mismatched"],
        (["premise", "hypothesis"], ["entailment", "neutral", "contradiction"]),
    ),
}


def write_glue(folder):
    """Lay made-up rows out as the hub's repository has them. Its test splits have no labels."""
    configs = []
    for config, (columns, names) in GLUE.items():
        splits = ["validation", "test"] if config.startswith("mnli_") else ["train", "validation", "test"]
        if config == "mnli":
            splits = ["train", "validation_matched", "validation_mismatched", "test_matched", "test_mismatched"]
        for split in splits:
            count = 14 if config == "mnli_mismatched" else 12
            rows = {name: [text for text, _ in labelled_rows(count, config + split + name)] for name in columns}
            rows["label"] = [-1 if "test" in split else n % len(names) if names else n / 4 for n in range(count)]
            table = datasets.Dataset.from_dict(rows | {"idx": list(range(count))})
            table = table.cast_column("label", datasets.ClassLabel(names=names)) if names else table
            (folder / config).mkdir(parents=True, exist_ok=True)
            table.to_parquet(folder / config / f"{split}-00000-of-00001.parquet")
        configs.append({"config_name": config, "data_files": [{"split": x, "path": f"{config}/{x}-*"} for x in splits]})
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n")


def test_glue_from_a_local_folder_of_the_hubs_layout(encoder, tmp_path, monkeypatch):
    write_glue(tmp_path / "nyu-mll" / "glue")
    monkeypatch.chdir(tmp_path)
    (record,) = records = compare(encoder(), suite="glue", seeds=1, epochs=1, **QUICK, checkpoint_dir="runs")
    assert len(describe_runs(tmp_path / "runs")) == 8
    results = {name: task["results"][0] for name, task in record["tasks"].items()}
    matched, mismatched = results["MNLI"]["test_sets"].values()
    assert [sum(x["support"] for x in scores["labels"].values()) for scores in (matched, mismatched)] == [12, 14]
    scores = [
        results["CoLA"]["matthews"],
        results["STS-B"]["spearman"],
        (results["MRPC"]["labels"]["equivalent"]["f1"] + results["MRPC"]["accuracy"]) / 2,
        (results["QQP"]["labels"]["duplicate"]["f1"] + results["QQP"]["accuracy"]) / 2,
        (matched["accuracy"] + mismatched["accuracy"]) / 2,
        *(results[name]["accuracy"] for name in ("SST-2", "QNLI", "RTE")),
    ]
    assert record["mean"] == pytest.approx(statistics.mean(scores))
    assert "MNLI m " in comparison_table(records) and "MNLI mm " in comparison_table(records)
