import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain import UsageError
from pretrain.config.batch import BatchPlan
from pretrain.config.finetune_flags import LabelledFlags
from pretrain.data.labelled.examples import EpochLoader, windows
from pretrain.data.labelled.held_out import hold_out
from pretrain.data.labelled.items import Item
from pretrain.tasks import task_class


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    ("header", "flags", "texts"),
    [
        ("id,Text,Label", {}, ("it is good",)),
        ("id,review,mood", {}, ("it is good",)),
        ("premise,hypothesis,verdict", {}, ("1", "it is good")),
        ("a,b,c", {"text_column": "b", "text_pair_column": "a"}, ("it is good", "1")),
        ("a,b,c", {"label_column": "C"}, ("it is good",)),
    ],
)
def test_columns_are_found(read, header, flags, texts):
    found = read("a.csv", f"{header}\n1,it is good, yes \n,,\n2,it is bad,no\n3,it is fine,yes\n", **flags)
    assert (found.training[0].texts, found.labels, len(found.training)) == (texts, ["no", "yes"], 3)


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("a.csv", "text,x,y\na,b,c\n", {}, "any of 'x', 'y'; give --label_column"),
        ("a.csv", "text,x\na,b\n", {"label_column": "z"}, "no column 'z'.*'text', 'x'"),
        ("a.csv", "text,x\na,b\n", {"text_pair_column": "z"}, "no column 'z'.*--text_pair_column.*'text', 'x'"),
        ("a.csv", "text,x\na,b\n", {"text_column": "x", "label_column": "x"}, "can't serve twice"),
        ("a.txt", "just text\n", {}, "no column holds labels"),
        ("a.csv", "text,label\n", {}, "holds no labelled text"),
        ("a.csv", "text,label\na,x\nb, \n", {}, r"a\.csv, line 3: the row has no label"),
        ("a.csv", "text,label\na,x\nb,x\n", {}, r"a\.csv, line 2: this and every other label is 'x'"),
        ("a.csv", "text,label\na,x\nb,y\n", {"validation": "text,label\na,x\nb,z\n"}, r"held-a\.csv, line 3: .*'z'"),
        ("a.jsonl", lines({"text": "a", "label": ["x", "y"]}), {}, "line 1: the label is a list.*--task multilabel"),
        ("a.jsonl", lines({"tokens": ["a", "b"], "tags": ["O"]}), {"task": "tagging"}, "line 1: 2 tokens but 1 tags"),
        ("a.jsonl", lines({"tokens": ["a"], "tags": [None]}), {"task": "tagging"}, "line 1: token 1 has no tag"),
        ("a.conll", "a O\n\nb B-x\nc\t\n", {"task": "tagging"}, r"a\.conll, line 4: 'c' has no tag"),
        ("a.conll", "a O\nb B-x\n", {"task": "tagging", "validation": "a O\nb B-y\n"}, r"conll, line 2: .*'B-y'"),
    ],
)
def test_bad_data_is_named(read, name, content, flags, message):
    with pytest.raises(UsageError, match=message):
        read(name, content, **flags)


def test_labels_that_look_alike_are_refused_unless_all_are_classes(read, log):
    content = "text,label\na,Yes\nb,yes\nc,caf\xe9\nd,cafe\u0301\n,yes\ne,yes\n"
    with pytest.raises(UsageError, match=r"line 2: the label 'Yes' differs from 'yes'.*--ignore_label none"):
        read("a.csv", content)
    found = read("a.csv", content, ignore_label="none")
    assert (found.labels, found.skipped) == (["Yes", "caf\xe9", "yes"], 2)
    assert any("1 row(s) with a label but no text" in line and "line 6" in line for line in log)


def test_numbers_are_their_own_ids(read):
    found = read("a.jsonl", lines(*({"text": f"t{n}", "label": n} for n in range(12))))
    assert found.labels == list(map(str, range(12)))


def test_conll_in_its_usual_forms(read):
    content = "-DOCSTART- -X- O\n\n# id = 1\nEU NNP B-ORG\n# SYM O\n\t\nNew York\tB-LOC\n\xa0\tO\n\n\nend  O"
    assert [(item.texts, item.labels) for item in read("a.txt", content, task="tagging").training] == [
        (("EU", "#"), ("B-ORG", "O")),
        (("New York", ""), ("B-LOC", "O")),
        (("end",), ("O",)),
    ]


def test_stored_class_numbers_get_their_names(tmp_path):
    import datasets

    names = datasets.ClassLabel(names=["O", "B-x"])
    features = datasets.Features(tokens=datasets.List(datasets.Value("string")), tags=datasets.List(names), label=names)
    columns = {"tokens": [["a", "b"], ["c"], ["d"]], "tags": [[1, 0], [0], [0]], "label": [1, -1, 0]}
    datasets.Dataset.from_dict(columns, features).to_parquet(path := str(tmp_path / "a.parquet"))
    sources = {"dataset": path, "validation_dataset": path, "dataset_config": None}
    assert task_class("tagging").read(LabelledFlags(**sources)).training[0].labels == ("B-x", "O")
    found = task_class("classification").read(LabelledFlags(text_column="tokens", **sources))
    assert ([item.labels for item in found.training], found.skipped) == ([("B-x",), ("O",)], 1)


def test_each_label_gives_its_share_and_copies_stay_together():
    counts = {"a": 100, "b": 20, "c": 1}
    items = [Item("", (f"{label}{n // 2}",), (label,)) for label, count in counts.items() for n in range(count)]
    training, validation = hold_out(items, 0.1)
    assert Counter(item.labels[0] for item in validation) == {"a": 10, "b": 2}
    assert len(training) == 109 and not {x.texts for x in training} & {x.texts for x in validation}
    with pytest.raises(UsageError, match="--validation_dataset"):
        hold_out([items[0], items[-1]], 0.5)


@given(st.lists(st.integers(1, 30), max_size=40), st.integers(1, 40))
def test_windows_predict_every_word_once(sizes, room):
    firsts = np.cumsum([0, *sizes])[:-1]
    found = list(windows(firsts, sum(sizes), room))
    assert [first for _, owned in found for first in owned] == firsts.tolist()
    assert all(start <= owned[0] and owned[-1] < start + room for start, owned in found)
    assert sum(sizes) > room or len(found) <= 1


def test_each_epoch_has_every_example_once_in_a_new_order():
    feeds = [EpochLoader(np.arange(1, 26), 0, BatchPlan(12, False, 2, 2), rank) for rank in (0, 1)]
    first, second = (np.concatenate([hand for loader in feeds for step in loader for hand in step]) for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(25))
    assert first.tolist() != second.tolist()


def test_a_folder_of_conll_files_gives_its_splits(tmp_path):
    (tmp_path / "train.conll").write_text("in O\nRome B-LOC\n")
    (tmp_path / "dev.conll").write_text("Oslo B-LOC\n")
    data = task_class("tagging").read(LabelledFlags(dataset=str(tmp_path)))
    assert [item.texts for item in data.training + data.validation] == [("in", "Rome"), ("Oslo",)]
