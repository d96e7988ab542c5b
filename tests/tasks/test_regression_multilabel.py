import copy
import functools

import numpy as np
import pytest
import torch
import transformers

from pretrain import RunStopped, UsageError, compare, finetune, predict
from pretrain.commands.runs import export
from pretrain.config.finetune_flags import LabelledFlags
from pretrain.data.labelled.examples import TextEncoder
from pretrain.data.labelled.items import Item
from pretrain.model.heads.classifier import output_layer
from pretrain.tasks import task_class
from pretrain.tasks.base.scores import multilabel_scores, regression_scores
from tests import forks, jobs
from tests.case_runner import stopping_at
from tests.tasks.conftest import labelled_rows
from tests.tasks.ranks import finetune_all
from tests.tasks.test_labelled import lines
from tests.tasks.test_labelled_formats import rows
from tests.tasks.test_predict_embed import KINDS, TEXTS, records

# The scores are far from 0 and 1, as years are.
ANSWERS = {
    "regression": {"animal": 1900.5, "città": 1950, "=food": 2000},
    "multilabel": {"animal": ["alive", "noun"], "città": [], "=food": ["noun"]},
}
TASKS = list(ANSWERS)


@pytest.fixture(scope="module")
def flags_of(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("answers")

    def make(task, **flags):
        paths = {"dataset": folder / f"{task}.jsonl", "validation_dataset": folder / f"{task}-held.jsonl"}
        for (name, path), count in zip(paths.items(), (97, 30), strict=True):
            path.write_text(lines(*({"text": x, "label": ANSWERS[task][y]} for x, y in labelled_rows(count, name))))
        return settings(task, **paths, **{"epochs": 8, "lr": 1e-2, "log_every": 1} | flags)

    return make


@pytest.fixture(scope="module")
def trained(encoder, flags_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return functools.cache(lambda task: finetune(encoder(), **flags_of(task), checkpoint_dir=folder))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("task", "targets"),
    [("regression", np.float32([0.5, -2, 3])), ("multilabel", np.array([[1, 0, 1], [0, 0, 0], [0, 1, 0]], bool))],
)
def test_loss_and_gradients_are_those_of_stock_transformers(encoder, kind, task, targets):
    task, texts = task_class(task), [TEXTS[0], TEXTS[2], TEXTS[3]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder(kind))
    options = {"num_labels": targets[0].size, "problem_type": task.problem_type}
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(encoder(kind), **options).eval()
    ours = copy.deepcopy(stock)
    examples = TextEncoder(tokenizer, ours.config, 64).encode([Item("", (text,)) for text in texts], targets)
    loss = task.module(ours, task.loss)(examples.batch(np.arange(3))) / 3
    expected = stock(**tokenizer(texts, padding=True, return_tensors="pt"), labels=torch.tensor(targets).float()).loss
    (loss + expected).backward()
    torch.testing.assert_close(loss, expected)
    gradients = [{name: weight.grad for name, weight in model.named_parameters()} for model in (ours, stock)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


def predictions_and_pipeline(result, flags, folder):
    held = records(flags["validation_dataset"])
    (folder / "in.txt").write_text("".join(f"{row['text']}\n" for row in held) + "\n")
    predict(result["run"], dataset=folder / "in.txt", output=folder / "out.jsonl")
    pipe = transformers.pipeline("text-classification", result["model"], top_k=None, device="cpu")
    return [row["label"] for row in held], records(folder / "out.jsonl"), pipe([row["text"] for row in held])


def test_scores_are_learnt_and_exported_in_their_own_unit(trained, flags_of, tmp_path):
    result = trained("regression")
    assert result["spearman"] > 0.9 and result["mse"] < 0.2 * np.var(list(ANSWERS["regression"].values()))
    truth, (*found, blank), stock = predictions_and_pipeline(result, flags_of("regression"), tmp_path)
    scores = [line["score"] for line in found]
    assert scores == pytest.approx([only["score"] for (only,) in stock], abs=1e-2)
    again = regression_scores(np.array(truth), np.array(scores))
    assert again == pytest.approx({name: result[name] for name in again}, rel=1e-2)
    assert blank == {"score": None}


def test_label_sets_are_learnt_and_exported(trained, flags_of, tmp_path):
    result = trained("multilabel")
    assert result["f1"] > 0.9 and result["micro_f1"] > 0.9
    truth, (*found, blank), stock = predictions_and_pipeline(result, flags_of("multilabel"), tmp_path)
    for line, scores in zip(found, stock, strict=True):
        assert line["probabilities"] == pytest.approx({x["label"]: x["score"] for x in scores}, abs=1e-5)
    assert multilabel_scores(truth, [line["labels"] for line in found])["labels"] == result["labels"]
    assert blank == {"labels": [], "probabilities": {}}


@pytest.mark.parametrize("random_init", [False, True])
def test_a_new_label_starts_at_its_frequency(encoder, flags_of, tmp_path, random_init):
    flags = flags_of("multilabel", lr=0, epochs=0.1, random_init=random_init, checkpoint_dir=tmp_path)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(finetune(encoder(), **flags)["model"])
    label_sets = [row["label"] for row in records(flags["dataset"])]
    frequencies = [np.mean([label in x for x in label_sets]) for _, label in sorted(model.config.id2label.items())]
    assert output_layer(model).bias.sigmoid().tolist() == pytest.approx(frequencies, abs=0.01)


@pytest.mark.parametrize("task", TASKS)
def test_a_stopped_run_resumes_bit_for_bit(trained, encoder, flags_of, tmp_path, task):
    flags = flags_of(task, checkpoint_dir=tmp_path, run_name="run")
    with stopping_at(flags, 10), pytest.raises(RunStopped):
        finetune(encoder(), **flags)
    finetune(load_checkpoint_dir=tmp_path / "run")
    jobs.assert_same_run(tmp_path / "run", trained(task)["run"])


def test_a_scorers_head_carries_over_to_other_scores_and_to_an_export(trained, flags_of, tmp_path):
    before, flags = trained("regression"), flags_of("regression", lr=0, epochs=0.1, checkpoint_dir=tmp_path)
    after = finetune(before["run"], **flags | {"ignore_label": 2000, "label_column": "label"})
    export(after["run"], output=str(tmp_path / "exported"))
    for folder in (after["run"], tmp_path / "exported"):
        torch.testing.assert_close(jobs.weights(folder), jobs.weights(before["run"]))


@pytest.mark.parametrize(("task", "metrics"), [("regression", "spearman pearson mse"), ("multilabel", "f1 micro_f1")])
def test_compare_gives_the_tasks_own_scores(encoder, flags_of, task, metrics):
    (record,) = compare(encoder("gpt2"), **flags_of(task, epochs=0.3) | {"validation_dataset": None}, seeds=1)
    assert record["mean"] == {name: record["results"][0][name] for name in metrics.split()}


@pytest.mark.parametrize(
    ("task", "ds_config"), [("regression", "zero3"), pytest.param("multilabel", "zero2", marks=pytest.mark.full)]
)
def test_two_ranks_give_the_same_run(encoder, flags_of, tmp_path, task, ds_config):
    flags = flags_of(task, epochs=1, dropout=0, lr=1e-3, adam_eps=1e-4, checkpoint_dir=tmp_path)
    alone = finetune(encoder(), **flags)
    split = {"batch_size": 4, "gradient_accumulation_steps": 2, "ds_config": ds_config, "run_name": "split"}
    with forks.ranks(2, finetune_all, [(encoder(), flags | split)]) as ranks:
        for rank in ranks:
            rank.ends_with(0)
    for key in ("loss", "grad_norm", "val_loss"):
        found, expected = ([row[key] for row in jobs.rows(x, key)] for x in (tmp_path / "split", alone["run"]))
        assert found == pytest.approx(expected, rel=1e-4)


def column(*cells):
    return "text\tlabel\n" + "".join(f"text {number}\t{cell}\n" for number, cell in enumerate(cells))


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (("3,8", "5", "\u22120,25"), (3.8, 5, -0.25)),
        (("3,800", "0,400"), (3.8, 0.4)),
        (("3.800", "4.750", "1e-3"), (3.8, 4.75, 0.001)),
        (("1.234", "1.234,5", "2 000,5"), (1234, 1234.5, 2000.5)),
        (("1,234", "1,234.5"), (1234, 1234.5)),
    ],
)
def test_scores_are_read_as_spreadsheets_write_them(read, cells, values):
    found = read("a.tsv", column(*cells), task="regression")
    assert tuple(float(item.labels[0]) for item in found.training) == values


@pytest.mark.parametrize(
    ("task", "content", "message"),
    [
        ("regression", column("2", "1,234"), "line 3: the score '1,234' may have a decimal comma"),
        ("regression", column("2", "high"), "line 3: the score 'high' is not a number"),
        ("regression", column("2", "1e999"), "line 3: .* is not a number"),
        ("regression", column("2", ""), "line 3: the row has no label"),
        ("regression", column("2", "2.0"), "every other score is 2.0"),
        ("multilabel", column("", ""), "has no labels"),
    ],
)
def test_bad_answers_are_named(read, task, content, message):
    with pytest.raises(UsageError, match=message):
        read("a.tsv", content, task=task)


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.jsonl", rows(["b", "a", "b"], [], ["b"], ["a"]), {}),
        ("a.jsonl", rows(["b", "a"], None, "b", "a"), {}),
        *(("a.tsv", column(f"a{mark}b", "", "b", "a"), {}) for mark in (",", "; ", "|", "#", " ")),
        ("a.tsv", column("['a', 'b']", "[]", '["b"]', "['a']"), {}),
        ("a.tsv", column("[a, b]", "[]", "[b]", "[a]"), {}),
        ("a.tsv", column("[0 1]", "[]", "[1]", "[0]"), {"label_names": "a,b"}),
        ("a.jsonl", rows([1.0, 1.0], [0.0, 0.0], [0.0, 1.0], [1.0, 0.0]), {"label_names": "a,b"}),
        ("a.csv", "id,text,a,b\n1,p,1,1\n2,q,0,0\n3,r,,TRUE\n4,s,1,0\n", {}),
        ("a.csv", "text,a,b,year\np,1,1,5\nq,0,0,6\nr,0,1,7\ns,1,0,8\n", {"label_column": "a,b"}),
    ],
)
def test_label_sets_are_read_in_their_usual_forms(read, name, content, flags):
    found = read(name, content, task="multilabel", **flags)
    assert ([item.labels for item in found.training], found.labels) == ([("a", "b"), (), ("b",), ("a",)], ["a", "b"])


def test_a_label_may_hold_what_is_not_the_separator(read):
    found = read("a.tsv", column("C#|arts, crafts", "F#"), column("arts, crafts"), task="multilabel")
    assert (found.labels, found.validation[0].labels) == (["C#", "F#", "arts, crafts"], ("arts, crafts",))


def test_a_sequence_of_class_labels_keeps_its_order(tmp_path):
    import datasets

    features = datasets.Features(
        text=datasets.Value("string"), labels=datasets.List(datasets.ClassLabel(names=["z", "a"]))
    )
    columns = {"text": list("pqr"), "labels": [[0, 1], [], [0, 1]]}
    datasets.Dataset.from_dict(columns, features).to_parquet(path := str(tmp_path / "a.parquet"))
    found = task_class("multilabel").read(LabelledFlags(dataset=path, validation_dataset=path, dataset_config=None))
    assert (found.labels, [item.labels for item in found.training]) == (["z", "a"], [("a", "z"), (), ("a", "z")])


def test_a_scorer_in_another_unit_starts_in_the_datas(trained, flags_of, tmp_path):
    """As a reranker, whose logits rank well and are far from the scores."""
    before, source = trained("regression"), tmp_path / "reranker"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(before["model"])
    for parameter in model.classifier.parameters():
        parameter.data *= 40
    model.save_pretrained(source)
    transformers.AutoTokenizer.from_pretrained(before["model"]).save_pretrained(source)
    result = finetune(source, **flags_of("regression", lr=0, epochs=0.1, checkpoint_dir=tmp_path))
    assert result["spearman"] == pytest.approx(before["spearman"], abs=0.01) and result["mse"] < 1.5 * before["mse"]
