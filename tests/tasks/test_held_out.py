"""A held-out share is drawn by groups, and a run of an earlier release keeps the rows that it began with."""

import json
import random
import subprocess
import sys

import pytest

from pretrain import RunStopped, UsageError, finetune
from pretrain.config.finetune_flags import LabelledFlags
from pretrain.data.labelled.dataset import identity_of, read_labelled
from pretrain.data.labelled.readers import READERS
from tests import jobs
from tests.case_runner import stopping_at
from tests.tasks.test_columns import jsonl

RELEASE = "0ff9a9e"


def split(tmp_path, task, rows, **flags):
    (tmp_path / "a.jsonl").write_text(jsonl(*rows))
    data = read_labelled(READERS[task].for_finetuning(LabelledFlags(dataset=str(tmp_path / "a.jsonl"), **flags)))
    return data.training, data.validation


def texts(items):
    return {text.lower() for item in items for text in item.texts}


def judged(queries, passages, each=6):
    """Each query has some passages, drawn from a pool or else its own."""
    draw = random.Random(0)
    for query in range(queries):
        own = draw.sample(range(passages), each) if passages else range(query * each, (query + 1) * each)
        for number, passage in enumerate(own):
            yield {"query": f"query {query}", "text": f"passage {passage}", "label": (number + query) % 2}


@pytest.mark.parametrize("task", ["classification", "regression", "multilabel", "embedding"])
@pytest.mark.parametrize(("passages", "fewest_trained"), [(0, 0.9), (5000, 0.88), (200, 0.7)])
def test_no_query_or_passage_is_on_both_sides(tmp_path, task, passages, fewest_trained):
    rows = [row | ({"label": [row["label"] + 5]} if task == "multilabel" else {}) for row in judged(100, passages)]
    training, validation = split(tmp_path, task, rows)
    count = len(rows) / (2 if task == "embedding" else 1)
    assert texts(training).isdisjoint(texts(validation))
    assert len(training) >= fewest_trained * count and 0.05 * count <= len(validation) <= 0.14 * count


def test_held_out_anchors_are_one_anothers_negatives(tmp_path):
    rows = [{"anchor": f"a{n // 10}", "positive": f"p{n}", "negative": "the same"} for n in range(50)]
    training, validation = split(tmp_path, "embedding", rows)
    assert len({item.texts[0] for item in validation}) == 2 and texts(training).isdisjoint(texts(validation))
    assert len(training) == 30 and all(item.texts[2:] == ("the same",) for item in training)


def test_texts_that_differ_in_case_or_spacing_stay_together(tmp_path):
    rows = [{"text": form.format(n), "label": n % 2} for n in range(50) for form in ("text {}", "Text  {}")]
    _, validation = split(tmp_path, "classification", rows)
    assert len(validation) == 10 and len({item.texts[0].split()[1] for item in validation}) == 5


@pytest.mark.parametrize("count", [30, 300])
def test_a_topic_that_many_rows_share_links_none(tmp_path, count):
    rows = [{"premise": f"text {n // 3}", "hypothesis": f"topic {n % 3}", "label": n % 2} for n in range(count)]
    training, validation = split(tmp_path, "classification", rows)
    assert (len(training), len(validation)) == (0.9 * count, 0.1 * count)
    assert texts(training) & texts(validation) == {"topic 0", "topic 1", "topic 2"}


def test_rows_that_all_share_a_text_need_validation_data(tmp_path):
    with pytest.raises(UsageError, match="--validation_dataset"):
        split(tmp_path, "classification", [{"text": "the same", "label": n % 2} for n in range(6)])


# Today's rules read each of these in another way, or refuse it.
OLD_ROWS = {
    "classification": [row | {"label": n % 4 - 1} for n, row in enumerate(judged(10, 0))],
    "regression": [{"text1": f"q{n // 6}", "text2": f"p{n}", "score": f"{n}.600" if n else "2,5"} for n in range(60)],
    "multilabel": [{"text": f"text {n}", "labels": ("x,y", "nan", "x|y", "y")[n % 4]} for n in range(60)],
    "embedding": [{"query": x["query"], "passage": x["text"], "relevance": x["label"]} for x in judged(10, 0)],
    "extractive_summary": [
        {"text": f"We saw {n} cats. It rained.", "summaries": ["Cats.", "Rain."]} for n in range(60)
    ],
}
# The release gave these identities of the training and the held-out rows.
OLD_IDENTITIES = {
    "classification": ["06cbe5e2", "9ac7cf91"],
    "regression": ["62d0325a", "d18abc0f"],
    "multilabel": ["1e79a7aa", "368d1aa8"],
    "embedding": ["245a7a86", "0763ca67"],
    "extractive_summary": ["d3eb37f0", "73c93f72"],
}


@pytest.mark.parametrize("task", OLD_ROWS)
def test_the_released_rules_give_the_released_rows(tmp_path, task):
    found = split(tmp_path, task, OLD_ROWS[task], reader_version=1)
    assert [identity_of(items)[:8] for items in found] == OLD_IDENTITIES[task]


@pytest.mark.full
def test_a_new_run_resumes_with_its_groups_and_its_flags(encoder, tmp_path):
    rows = [row | {"note": "this is left out"} for row in OLD_ROWS["classification"]]
    (tmp_path / "a.jsonl").write_text(jsonl(*rows))
    flags = {"task": "classification", "dataset": tmp_path / "a.jsonl", "checkpoint_dir": tmp_path, "epochs": 2}
    flags |= {"ignore_label": "none", "ignore_columns": "note", "batch_size": 16, "dtype": "fp32", "run_name": "run"}
    flags |= {"log_every": 1}
    whole = finetune(encoder(), **flags | {"run_name": "whole"})
    with stopping_at(flags, 3), pytest.raises(RunStopped):
        finetune(encoder(), **flags)
    resumed = finetune(load_checkpoint_dir=tmp_path / "run")
    jobs.assert_same_run(resumed["run"], whole["run"])
    assert resumed["skipped"] == 0 and "-1" in resumed["labels"]


_WRITE = """
import json, sys
from contextlib import suppress
import pretrain
from tests.case_runner import stopping_at

for flags in json.loads(sys.argv[2]):
    pretrain.finetune(sys.argv[1], **flags | {"run_name": flags["task"] + ".whole"})
    with stopping_at(flags, 3), suppress(pretrain.RunStopped):
        pretrain.finetune(sys.argv[1], **flags)
"""


@pytest.mark.full
def test_runs_of_the_release_resume_whole(encoder, tmp_path):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=jobs.ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs a clone with its history")
    (tmp_path / "code").mkdir()
    subprocess.run(["tar", "-x", "-C", tmp_path / "code"], input=archive.stdout, check=True)
    common = {"checkpoint_dir": str(tmp_path), "epochs": 2, "batch_size": 16, "dtype": "fp32", "log_every": 1}
    runs = [common | {"task": task, "run_name": task, "dataset": str(tmp_path / f"{task}.jsonl")} for task in OLD_ROWS]
    for task, rows in OLD_ROWS.items():
        (tmp_path / f"{task}.jsonl").write_text(jsonl(*rows))
    command = [sys.executable, "-c", _WRITE, encoder(), json.dumps(runs)]
    job = jobs.run(command, tmp_path, PYTHONPATH=str(tmp_path / "code"))
    assert job.returncode == 0, job.stderr[-4000:]
    for task in OLD_ROWS:
        assert jobs.column(tmp_path / task, "step")[-1] == 3
        finetune(load_checkpoint_dir=tmp_path / task)
        for key in ("loss", "val_loss"):
            found, expected = ([x[key] for x in jobs.rows(tmp_path / name, key)] for name in (task, f"{task}.whole"))
            assert found == pytest.approx(expected, rel=1e-4), task
