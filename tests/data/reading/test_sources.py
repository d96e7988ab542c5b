import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pretrain.config.flags import DataFlags
from pretrain.data.reading import ReadOptions, ReadReport, open_corpus, open_validation
from pretrain.data.reading.folders import folder_splits
from pretrain.data.sources import open_corpora

ROOT = Path(__file__).parents[3]
CARD = """---
configs:
- config_name: wikitext-103-v1
  data_files:
  - {split: train, path: wikitext-103-v1/train-*}
- config_name: wikitext-2-v1
  data_files:
  - {split: test, path: wikitext-2-v1/test-*}
  - {split: train, path: wikitext-2-v1/train-*}
  - {split: validation, path: wikitext-2-v1/validation-*}
---
A card.
"""


@pytest.fixture
def tree(write, tmp_path):
    """Make files whose one document is their own name."""

    def tree(*names):
        for name in names:
            write(f"corpus/{name}", name)
        return tmp_path / "corpus"

    return tree


def splits(name, config=None):
    corpus = open_corpus(str(name), config, ReadOptions())
    return list(corpus.train.documents()), corpus.validation and list(corpus.validation.documents())


def test_a_folder_is_read_in_order_and_the_log_says_what_was_left_out(tree, log):
    data = ["B.TXT", "a/wiki_00", "a/z.md", "devices.txt", "part.txt.001", "training.txt"]
    folder = tree(*reversed(data), ".hidden.txt", ".git/a.txt", "README.md", "a/ReadMe.txt", "LICENSE", "tool.py")
    (folder / "a" / "loop").symlink_to(folder)
    os.mkfifo(folder / "pipe.txt")
    assert splits(folder) == (data, None)
    for name in ["devices.txt", ".hidden.txt", "README.md", "tool.py"]:
        assert any(name in line for line in log)


@pytest.mark.parametrize(
    ("train", "validation"),
    [
        (["train.txt"], ["valid.txt"]),
        (["Train_1.txt", "train-00001-of-00002.txt", "train.2.txt"], ["DEV.txt", "val1.txt"]),
        (["train/a.txt", "train/test.txt"], ["validation/a.txt"]),
        (["de/train.txt", "en/train"], ["en/dev.txt"]),
        (["a.txt", "contest.txt"], ["val.txt"]),
        (["web-train.00000-of-00001.txt"], ["web-validation.00000-of-00001.txt"]),
        (["training_data/a.txt"], ["training_data/dev.txt", "training_data/web_valid.txt"]),
        (["test-run.train.txt"], ["test-run.dev.txt"]),
        (["a.txt", "b.txt", "night-train.txt"], ["dev_set/a.txt"]),
    ],
)
def test_splits(tree, train, validation):
    assert splits(tree(*train, *validation, "test.txt")) == (train, validation)


def test_a_train_split_beside_unmarked_files_is_refused(tree, refusal):
    message = refusal(tree("train.txt", "extra.txt"))
    assert "train.txt" in message and "extra.txt" in message


def test_held_out_files_train_only_when_named(tree, read, refusal):
    folder = tree("valid.txt", "test.txt")
    assert "no training data" in refusal(folder)
    assert read(folder / "test.txt") == read(folder / "te*") == ["test.txt"]


def test_a_run_of_the_first_reader_keeps_its_files(tree, read):
    folder = tree("wiki.train.tokens", "wiki.test.tokens")
    assert read(folder) == ["wiki.train.tokens"]
    assert read(folder, version=1) == ["wiki.test.tokens", "wiki.train.tokens"]


@pytest.mark.full
def test_split_names_are_found_as_datasets_finds_them(tree):
    from datasets.data_files import SPLIT_KEYWORDS, DataFilesDict, get_data_patterns

    words = [word for keywords in SPLIT_KEYWORDS.values() for word in keywords]
    forms = ["c4-{}.00000-of-00008.txt", "{}_a.txt", "my {}2.txt", "en/1{}.txt"]
    folder = tree(*(form.format(word) for form in forms for word in words))
    theirs = DataFilesDict.from_patterns(get_data_patterns(str(folder)), str(folder))
    ours = folder_splits(folder, 2)
    assert {name: set(map(str, ours[name])) for name in ours} == {str(name): set(theirs[name]) for name in theirs}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["train.txt", "dev.txt", "test.txt"], "dev.txt"),
        (["train.txt", "test.txt"], "train.txt"),
        (["a.txt", "test.txt"], "a.txt"),
        (["test.txt"], "test.txt"),
    ],
)
def test_data_given_for_validation(tree, names, expected):
    assert list(open_validation(str(tree(*names)), None, ReadOptions()).documents()) == [expected]


def test_globs_and_literal_paths(tree, read, refusal):
    folder = tree("a1.log", "a[1].log", "x[2]/deep/b.log", "x[2]/README.log", "README.txt")
    assert read(folder / "a[1].log") == ["a[1].log"]
    assert read(folder / "README.txt") == ["README.txt"]
    assert read(folder / "**/*.log") == ["a1.log", "a[1].log", "x[2]/deep/b.log"]
    assert read(folder / "x[2]/*") == ["x[2]/deep/b.log"]
    assert "matches no data files" in refusal(folder / "*.csv")


@pytest.mark.parametrize("name", ["corpus/nots.txt", "corpus/notes", "./corpsu/notes.txt", "Corpus/notes.txt"])
def test_a_missing_path_gets_a_suggestion(tree, refusal, monkeypatch, name):
    monkeypatch.chdir(tree("notes.txt").parent)
    assert refusal(name) == f"--dataset {name} does not exist; did you mean corpus/notes.txt?"


def test_other_things_that_are_not_data(tree, refusal, tmp_path):
    folder = tree("picture.png")
    assert "holds no data files, only picture.png" in refusal(folder)
    (folder / "link.txt").symlink_to("gone")
    assert "link.txt can't be read" in refusal(folder)
    assert "is a link to gone" in refusal(folder / "link.txt")
    os.mkfifo(tmp_path / "pipe")
    assert "is a pipe" in refusal(tmp_path / "pipe")
    assert "is empty" in refusal("")
    assert "--dataset_config en" in refusal("sample", "en")


def test_shards_and_progress(write, tmp_path):
    write("a.txt", "one\ntwo\n")
    write("b.txt", "\n")
    write("c.jsonl", '"three"\n{')
    source = open_corpus(str(tmp_path), None, ReadOptions(max_bad_records=1)).train
    report = ReadReport()
    for epoch in (1, 2):
        shards = [list(source.shard_documents(index, report)) for index in range(source.shard_count)]
        assert shards == [["one", "two"], [], ["three"]]
        assert report.bytes_read == epoch * source.size
    assert len(report.bad_records) == 1


def test_the_sample_is_the_language_reference_by_paragraph(read):
    report = ReadReport()
    documents = read("sample", report=report)
    assert len(documents) > 1000
    assert any("\n" in text for text in documents) and not any("\n\n" in text for text in documents)
    assert report.bytes_read == open_corpus("sample", None, ReadOptions()).train.size


@pytest.mark.parametrize("has_card", [True, False])
def test_a_local_copy_stands_in_for_the_default_data_set(write, refusal, tmp_path, monkeypatch, has_card):
    monkeypatch.chdir(tmp_path)
    for config in ("wikitext-2-v1", "wikitext-103-v1"):
        for split in ("train", "validation", "test"):
            path = write(f"Salesforce/wikitext/{config}/{split}-00000-of-00001.parquet", "")
            pq.write_table(pa.table({"text": ["", f" {config} {split} \n"]}), path)
    if has_card:
        write("Salesforce/wikitext/README.md", CARD)
        assert "--dataset_config" in refusal("Salesforce/wikitext")
    for name in ("Salesforce/wikitext", tmp_path / "Salesforce/wikitext"):
        assert splits(name, "wikitext-2-v1") == (["wikitext-2-v1 train"], ["wikitext-2-v1 validation"])
    assert "wikitext-103-v1" in refusal("Salesforce/wikitext", "other")


def test_a_plain_folder_stands_in_for_the_default_config_but_another_config_does_not(tree, write, refusal):
    assert splits(tree("train.txt", "valid.txt"), "wikitext-2-v1") == (["train.txt"], ["valid.txt"])
    other = write("other/wikitext-103-v1/train.txt", "text").parents[1]
    assert "wikitext-2-v1 is not in" in refusal(other, "wikitext-2-v1")


def test_save_to_disk_folders(tmp_path, refusal):
    from datasets import Dataset, DatasetDict

    parts = {name: Dataset.from_dict({"text": [f"{name} 1", f"{name} 2"]}) for name in ("train", "dev", "extra")}
    DatasetDict(parts).save_to_disk(tmp_path / "saved", num_shards=dict.fromkeys(parts, 2))
    (tmp_path / "saved/train/cache-1.arrow").write_bytes(b"left by map")
    assert splits(tmp_path / "saved") == (["train 1", "train 2"], ["dev 1", "dev 2"])
    assert splits(tmp_path / "saved/dev") == (["dev 1", "dev 2"], None)
    (tmp_path / "saved/dev/state.json").unlink()
    assert "save it again" in refusal(tmp_path / "saved")


def test_reading_needs_neither_torch_nor_a_utf8_locale(write, tmp_path):
    write("中文.txt", "中文")
    write("z.csv", "text\ncafé")
    pq.write_table(pa.table({"text": ["naïve"]}), tmp_path / "a.parquet")
    script = """
import json, sys
from pretrain.data.reading import ReadOptions, open_corpus
next(open_corpus("sample", None, ReadOptions()).train.documents())
documents = list(open_corpus(sys.argv[1], None, ReadOptions()).train.documents())
print(json.dumps([documents, sorted({"torch", "transformers", "datasets"} & set(sys.modules))]))
"""
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], cwd=ROOT, env=os.environ | locale)
    assert json.loads(output) == [["naïve", "café", "中文"], []]


def test_a_saved_folder_may_have_an_empty_split(tmp_path):
    from datasets import Dataset, DatasetDict

    train = Dataset.from_dict({"text": ["one"]})
    DatasetDict(train=train, test=train.select([])).save_to_disk(tmp_path)
    assert splits(tmp_path) == (["one"], None)


@pytest.mark.parametrize("held", ["held", "held/b.txt", "*/b.*"])
def test_validation_files_in_the_training_folder_are_not_trained_on(tree, held):
    folder = tree("a.txt", "held/b.txt")
    for version, expected in ((2, ["a.txt"]), (1, ["a.txt", "held/b.txt"])):
        flags = DataFlags(dataset=str(folder), validation_dataset=str(folder / held), reader_version=version)
        assert list(open_corpora(flags)[0].train.documents()) == expected
