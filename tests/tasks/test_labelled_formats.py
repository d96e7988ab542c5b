"""Labelled files, in the shapes that annotation tools and data sets give them."""

import json

import pytest

from pretrain import UsageError
from pretrain.config.finetune_flags import LabelledFlags
from pretrain.data.labelled.columns import ColumnRequest
from pretrain.data.labelled.sentences import SentenceReader
from pretrain.data.reading import ReadOptions, open_validation
from pretrain.tasks import task_class
from tests.tasks.test_labelled import lines

SENTENCES = [
    (("#", "7", "New", "York", '"'), ("O", "O", "B-LOC", "I-LOC", "O")),
    (("1", "Oslo", ","), ("O", "B-LOC", "O")),
]
TREEBANK = """# newdoc
# text = Il va au lac
1\tIl\til\tPRON\tCLS\t_\t2\tnsubj\t_\t_
2\tva\taller\tVERB\tV\t_\t0\troot\t_\t_
3-4\tau\t_\t_\t_\t_\t_\t_\t_\t_
3\tà\tà\tADP\tP\t_\t5\tcase\t_\t_
4\tle\tle\tDET\tD\t_\t5\tdet\t_\t_
4.1\tva\taller\tVERB\tV\t_\t_\t_\t_\t_
5\t10 000\tlac\tNOUN\tN\t_\t2\tobl\t_\tSpaceAfter=No
"""


def by_word(form, head="", between="\n", above=""):
    sentences = (
        above + "".join(form.format(n=n, word=word, tag=tag, sentence=number) + "\n" for n, (word, tag) in rows)
        for number, rows in enumerate(enumerate(zip(*sentence, strict=True), 1) for sentence in SENTENCES)
    )
    return head + between.join(sentences)


def pairs(items):
    return [(item.texts, item.labels) for item in items]


def words_to_predict(path):
    reader = SentenceReader(ColumnRequest(False), ["O", "B-LOC", "I-LOC"])
    return [item.texts for item in reader.items([open_validation(str(path), None, ReadOptions())])]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.iob2", by_word("{n}\t{word}\t{tag}\t-\t-", above="# sent_id = 1\n")),
        ("a.txt", by_word("{n}\t{word}\t{tag}\t-\tannotator{sentence}", above="# newpar\n")),
        ("a.tsv", by_word("{n}\t{word}\t{tag}\tO", above="#\tthe source\t[2009]\n")),
        ("a.conll", by_word("{n} {word} {tag}")),
        ("a.conll", by_word("{word} {tag} _ _")),
        ("a.conll", by_word("{word} NN B-NP {tag}", above="# a remark\n")),
        ("a.conll", by_word("{tag}\t{word}", head="# global.columns = NER FORM\n")),
        ("a.txt", by_word("{word} {tag}", head="word tag\n")),
        ("a.tsv", by_word("{word}\t{tag}")),
        ("a.tsv", by_word("{word} {tag}")),
        ("a.tsv", by_word("{tag}\t{word}")),
        ("a.tsv", by_word("{word}\t{tag}", between="\t\n").replace('"', '""""')),
        ("a.tsv", by_word("{word}\t{tag}", head="token\tlabel\n")),
        ("a.csv", by_word('{sentence},"{word}",{tag}', "sentence_id,word,tag\n", "").replace('"""', '""""')),
        ("a.tsv", "tokens\ttags\n" + "".join(f"{' '.join(words)}\t{' '.join(tags)}\n" for words, tags in SENTENCES)),
        ("a.tsv", "tokens\ttags\n" + "".join(f"{list(words)}\t{list(tags)}\n" for words, tags in SENTENCES)),
        ("a.tsv", "tokens\ttags\n" + "".join(f"{list(w)}\t{list(t)}\n".replace("', ", "' ") for w, t in SENTENCES)),
    ],
)
def test_each_layout_gives_the_same_sentences(read, tmp_path, name, content):
    assert pairs(read(name, content, task="tagging").training) == SENTENCES
    assert words_to_predict(tmp_path / name) == [words for words, _ in SENTENCES]


@pytest.mark.parametrize(
    ("column", "tags"),
    [(None, "PRON VERB ADP DET NOUN"), ("xpos", "CLS V P D N"), ("8", "nsubj root case det obl")],
)
def test_a_treebank_gives_its_forms_and_the_column_asked_for(read, tmp_path, column, tags):
    words = ("Il", "va", "à", "le", "10 000")
    found = read("a.conllu", TREEBANK, task="tagging", label_column=column)
    assert pairs(found.training) == [(words, tuple(tags.split()))]
    assert words_to_predict(tmp_path / "a.conllu") == [words]


def test_words_that_count_up_stay_words(read):
    found = read("a.conll", "1 NUM\n2 NUM\n3 END\n", task="tagging")
    assert pairs(found.training) == [(("1", "2", "3"), ("NUM", "NUM", "END"))]
    assert read("a.conll", "# SYM\n#tag X\n", task="tagging").training[0].texts == ("#", "#tag")


def test_a_title_that_would_be_a_tagged_word_is_refused(read):
    with pytest.raises(UsageError, match="line 1: the tag 'corpus' has no mark"):
        read("a.conll", by_word("{word} {tag}", head="My corpus\n\n"), task="tagging")


def test_a_tag_may_hold_spaces(read):
    content = "-DOCSTART- -X- O\nAcme -X- _ B-Big Company Name\nsells -X- _ O\ntea -X- _ B-Food\n"
    assert read("a.conll", content, task="tagging").training[0].labels == ("B-Big Company Name", "O", "B-Food")


def test_a_table_of_sentences_is_not_taken_for_conll(tmp_path):
    for name, content in (("a.tsv", "text\tid\n长江\t1\n很大\t2\n"), ("a.txt", "长江\n很大\n")):
        (tmp_path / name).write_text(content, "utf-8")
        assert words_to_predict(tmp_path / name) == [("长江",), ("很大",)]


@pytest.mark.parametrize(
    "labels",
    [
        {"label": [[9, 17, "LOC"]]},
        {"label": "[(9, 17, 'LOC')]"},
        {"entities": [{"id": 1, "start_offset": 9, "end_offset": 17, "label": "LOC"}]},
        {"label": [{"start": 8, "end": 17, "text": " New York", "labels": ["LOC"]}]},
        {"spans": [{"start": 9, "end": 15, "label": "LOC"}]},
    ],
)
def test_character_spans_count_in_the_text_as_it_was_saved(read, labels):
    without = {"text": "No place."} | {name: [] for name in labels}
    found = read("a.jsonl", lines(without, {"text": "  Cafe\u0301, New York, 京都", **labels}), task="tagging")
    assert pairs(found.training) == [
        (("No", "place", "."), ("O", "O", "O")),
        (("Café", ",", "New", "York", ",", "京", "都"), ("O", "O", "B-LOC", "I-LOC", "O", "O", "O")),
    ]


def rows(*labels):
    return lines(*({"text": f"text {number}", "label": label} for number, label in enumerate(labels)))


NUMBERED = lines({"tokens": ["a", "b", "c"], "ner_tags": [0, 1, 2]})


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("a.jsonl", NUMBERED, {"task": "tagging"}, "line 1: the tags are numbers.*--label_names"),
        ("a.conll", "a 0\nb 1\n", {"task": "tagging"}, "line 1: the tags are numbers.*--label_names"),
        ("a.jsonl", NUMBERED, {"task": "tagging", "label_names": "O,B-x"}, "'2' is not one of the 2 of --label_names"),
        ("a.jsonl", rows(0, 1), {"label_names": "a,a"}, "'a' twice"),
        ("a.jsonl", rows(0, 1), {"label_names": "names.txt"}, "names.txt is not a file"),
        ("a.jsonl", rows(0, 1, -1), {"label_names": "a,b"}, "line 3: .*--ignore_label=-1"),
        ("a.jsonl", rows(0.0, 2.5, 5.0), {}, "line 2: the label 2.5 is a score.*--task regression"),
        ("a.csv", "text;label\na;0\nb;2,5\n", {}, "line 3: the label 2,5 is a score"),
        ("a.jsonl", rows(["a"], []), {}, "line 2: the row has no label"),
        ("a.jsonl", rows([[0, 4, "x"]]), {}, "line 1: .*--task tagging"),
        ("a.jsonl", rows([[0, 40, "x"]]), {"task": "tagging"}, "line 1: the span 0 to 40 marks no word"),
        ("a.jsonl", rows([[0, 6, "x"], [5, 6, "y"]]), {"task": "tagging"}, "span 5 to 6 shares a word"),
        ("a.jsonl", rows([{"start": 1, "end": 4, "label": "x", "text": "text"}]), {"task": "tagging"}, "marks 'ext'"),
        ("a.jsonl", rows([["a", "b"]]), {"task": "tagging"}, "line 1: .* is not a span"),
        ("a.conllu", TREEBANK, {"task": "tagging", "label_column": "ner"}, "no column 'ner'.*UPOS"),
        ("a.conll", by_word("{n} {word} B-NP {tag}"), {"task": "tagging"}, "any of the fields 3 .*--label_column"),
    ],
)
def test_what_would_be_misread_is_refused(read, name, content, flags, message):
    with pytest.raises(UsageError, match=message):
        read(name, content, **flags)


@pytest.mark.parametrize(
    ("labels", "flags", "expected", "order"),
    [
        ((["good"], ["bad"]), {}, "good bad", "bad good"),
        (("['good']", "['bad']"), {}, "good bad", "bad good"),
        ((1, 0.0), {"label_names": "z, y,x"}, "y z", "z y x"),
        ((2, 1, 3), {"label_names": "z,y,x"}, "y z x", "z y x"),
        ((1, -1, 0), {"label_names": "z,y,x"}, "x z y", "z y x"),
        (("a", "b"), {"label_names": "b,a"}, "a b", "b a"),
        ((0.5, 1), {"label_names": "0.5,1"}, "0.5 1", "0.5 1"),
        ((0, 1, 2), {"label_names": "z,y,x", "ignore_label": "y"}, "z x", "z x"),
        ((1, -1), {}, "1 -1", "-1 1"),
        ((1, -1, 0), {"ignore_label": "none"}, "1 -1 0", "0 1 -1"),
        ((1, -1.0, 0), {"ignore_label": "-1"}, "1 0", "0 1"),
    ],
)
def test_labels_get_their_names_and_order(read, log, labels, flags, expected, order):
    found = read("a.jsonl", rows(*labels), **flags)
    assert ([label for item in found.training for label in item.labels], found.labels) == (
        expected.split(),
        order.split(),
    )
    assert not any("--ignore_label" in line for line in log)


def test_a_file_may_hold_the_names(read, tmp_path):
    (tmp_path / "names.txt").write_text("\ufeffO\r\nB-a, b\r\nI-a, b\r\n\r\n", "utf-8")
    found = read("a.jsonl", NUMBERED, task="tagging", label_names=str(tmp_path / "names.txt"))
    assert list(found.training[0].labels) == found.labels == ["O", "B-a, b", "I-a, b"]


def test_a_class_label_keeps_its_order_and_its_minus_one_is_skipped(tmp_path):
    import datasets

    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["z", "unseen", "a"]))
    columns = {"text": list("pqrs"), "label": [2, -1, 0, -1]}
    datasets.Dataset.from_dict(columns, features).to_parquet(path := str(tmp_path / "a.parquet"))
    sources = {"dataset": path, "validation_dataset": path, "dataset_config": None}
    kept = task_class("classification").read(LabelledFlags(**sources, ignore_label="none"))
    assert (kept.labels, kept.skipped) == (["z", "unseen", "a", "-1"], 0)
    found = task_class("classification").read(LabelledFlags(**sources))
    assert (found.labels, pairs(found.training), found.skipped) == (
        ["z", "unseen", "a"],
        [(("p",), ("a",)), (("r",), ("z",))],
        2,
    )


def test_a_run_of_version_1_reads_as_it_did(tmp_path):
    (tmp_path / "a.conll").write_text("1 a O 0\n2 b B-x 1\n")
    (tmp_path / "a.jsonl").write_text(rows(0.5, "['x']") + json.dumps({"text": "t", "label": [[1]]}))
    for task, name, expected in (
        ("tagging", "a.conll", [(("1", "2"), ("0", "1"))]),
        ("classification", "a.jsonl", [(("text 0",), ("0.5",)), (("text 1",), ("['x']",))]),
    ):
        sources = dict.fromkeys(("dataset", "validation_dataset"), str(tmp_path / name))
        flags = LabelledFlags(**sources, dataset_config=None, max_bad_records=1)
        assert pairs(task_class(task).read(flags, is_version_1=True).training) == expected
