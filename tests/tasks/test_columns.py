"""Every task's reader uses a column, is told to leave it out, or refuses the file. These tests go through `preview`."""

import json
import subprocess
import sys

import pytest

from pretrain import UsageError
from pretrain.commands.data import preview
from pretrain.config.finetune_flags import LabelledFlags, finetuning_task_names
from pretrain.data.labelled.columns import ColumnRequest
from pretrain.data.labelled.dataset import read_labelled
from pretrain.data.labelled.readers import READERS
from pretrain.data.reading import ReadOptions, open_validation

A, B, C, D = "Where does the otter rest?", "It rests near the river bank.", "Who keeps the bees?", "Ann keeps them all."


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def tsv(*rows):
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)


def labelled(*labels, name="label"):
    return jsonl(*({"text": f"this is text number {n}", name: label} for n, label in enumerate(labels)))


@pytest.fixture
def shown(tmp_path, capsys):
    def shown(task, content, name="a.jsonl", **flags):
        (tmp_path / name).write_text(content, "utf-8")
        preview(task=task, dataset=str(tmp_path / name), limit=0, **flags)
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return shown


def test_every_task_has_a_reader_that_needs_no_torch(tmp_path):
    assert set(READERS) == set(finetuning_task_names())
    (tmp_path / "a.csv").write_text("text,label\ngood,1\nbad,-1\nfair,0\n")
    code = "import sys; from pretrain.cli import main\ntry: main()\nfinally: assert 'torch' not in sys.modules"
    words = ["preview", "--task", "classification", "--dataset", tmp_path / "a.csv", "--ignore_label", "none"]
    job = subprocess.run([sys.executable, "-c", code, *words, "--limit", "2"], capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    assert job.stdout == jsonl({"text": "good", "label": "1"}, {"text": "bad", "label": "-1"})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"label_column": "a"}, "give --task too"),
        ({"task": "tagging", "negative_column": "a"}, "takes no --negative_column"),
        ({"task": "tagging", "streaming": True}, "takes no --streaming"),
    ],
)
def test_preview_refuses_flags_that_it_would_ignore(flags, message):
    with pytest.raises(UsageError, match=message):
        preview(dataset="sample", **flags)


def test_a_query_and_its_text_are_a_pair_and_metadata_is_left_out(shown):
    more = {"qid": 7, "pairID": "a b c d", "url": "http://a.b/c", "author": "Mary Ann van Dyke", "date": "1 May 2020"}
    rows = [{"query": A, "text": B, "label": 1, "label_text": "is a match"}, {"query": C, "text": B, "label": 0}]
    assert shown("classification", jsonl(*(row | more for row in rows))) == [
        {"text": A, "text_pair": B, "label": "1"},
        {"text": C, "text_pair": B, "label": "0"},
    ]


@pytest.mark.parametrize(
    ("task", "used", "extra", "flag"),
    [
        ("classification", {"text": B, "label": "x"}, {"headline": "Otters"}, "--text_pair_column"),
        ("classification", {"text": B, "label": "x"}, {"sentiment": "glad"}, "--label_column"),
        ("classification", {"text": B, "target": 1}, {"rude": 0, "spam": 1}, "--label_column"),
        ("regression", {"text": B, "score": 1}, {"prompt": A}, "--text_pair_column"),
        ("regression", {"text": B, "score": 1}, {"rating": 4}, "--label_column"),
        ("multilabel", {"text": B, "labels": ["x"]}, {"moods": ["glad"]}, "--label_column"),
        ("tagging", {"tokens": ["a"], "ner_tags": ["O"]}, {"pos": ["DET"]}, "--label_column"),
        ("embedding", {"text": B}, {"reply": D}, "--text_pair_column"),
        ("embedding", {"query": A, "pos": B}, {"wrong": [D]}, "--negative_column"),
        ("embedding", {"query": A, "pos": B}, {"ok": 0}, "--label_column"),
        ("extractive_summary", {"text": B + D, "summary": "A."}, {"highlights": "B."}, "--summary_column"),
    ],
)
def test_an_unused_column_is_refused_until_a_flag_names_it(shown, task, used, extra, flag):
    second = {"x": "y", "1": 0, "['x']": ["y"], "['O']": ["B-x"]}
    rows = [used, {name: second.get(str(value), value) for name, value in used.items()}]
    content = jsonl(*(row | extra for row in rows))
    with pytest.raises(UsageError, match=rf"the column '{next(iter(extra))}' holds .*{flag}.*--ignore_columns"):
        shown(task, content)
    assert shown(task, content, ignore_columns=",".join(extra)) == shown(task, jsonl(*rows))


def test_two_texts_of_unknown_names_ask_for_the_pair(shown):
    content = jsonl({"left": A, "right": B, "label": "x"}, {"left": C, "right": D, "label": "y"})
    with pytest.raises(UsageError, match="--text_pair_column"):
        shown("classification", content)
    assert shown("classification", content, text_column="right")[0] == {"text": B, "label": "x"}
    assert shown("classification", content, text_pair_column="right")[0] == {"text": A, "text_pair": B, "label": "x"}


def test_a_header_may_be_one_of_its_labels(shown):
    assert len(shown("classification", tsv(("text", "spam"), (A, "spam"), (B, "ham")), "a.tsv")) == 2


@pytest.mark.parametrize(
    ("task", "row", "texts"),
    [
        ("tagging", {"tokens": ["a"], "ner_tags": ["O"], "pos": ["DET"]}, ("a",)),
        ("multilabel", {"text": A, "moods": ["glad"], "rude": 1, "spam": 0}, (A,)),
        ("extractive_summary", {"text": B, "summary": D}, (B,)),
        ("regression", {"query": A, "passage": B, "score": 0.5}, (A, B)),
    ],
)
def test_a_model_that_knows_no_columns_predicts_on_labelled_rows(tmp_path, task, row, texts):
    (tmp_path / "a.jsonl").write_text(jsonl(row, row))
    source = open_validation(str(tmp_path / "a.jsonl"), None, ReadOptions())
    assert [item.texts for item in READERS[task](ColumnRequest(False)).items([source])] == [texts] * 2


def test_lists_in_parquet_are_seen(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"query": [A], "pos": [B], "wrong": [[D]]}), tmp_path / "a.parquet")
    with pytest.raises(UsageError, match="the column 'wrong' holds lists"):
        preview(task="embedding", dataset=str(tmp_path / "a.parquet"))


LATE = jsonl(*({"anchor": f"{A} {n}", "positive": B} for n in range(1000)), {"anchor": C, "positive": D, "neg": B})
PAIRS = [("sentence1", "sentence2", "score"), *((f"{A} {n}", B, n / 2) for n in range(12))]


@pytest.mark.parametrize(
    ("task", "name", "content", "flags", "message"),
    [
        ("embedding", "a.jsonl", LATE, {}, "line 1001, unlike the first rows: the column 'neg'"),
        ("embedding", "a.jsonl", jsonl([A, B, 3.5], [C, D, 0.5]), {}, "--columns anchor,positive,label"),
        ("embedding", "a.jsonl", jsonl(["q1", A, B], ["q2", C, D]), {}, "'column 1' of the arrays holds names"),
        ("embedding", "a.tsv", tsv(("source", "target"), (A, B), (C, D)), {}, "--text_pair_column"),
        ("embedding", "a.tsv", tsv(("query", "text", "y"), (A, B, 0.9), (A, D, 0.1)), {}, "'y' holds labels"),
        (
            "embedding",
            "a.tsv",
            tsv(("query", "text", "y"), *[(A, B, "hit"), (A, D, "miss")] * 2),
            {},
            "'y' holds labels",
        ),
        (
            "classification",
            "a.tsv",
            tsv(("text", "label", "b", "c"), *[(A, 0, 0, 0)] * 3, (B, 1, 0, 1), (C, 1, 1, 0)),
            {},
            "'b'",
        ),
        ("extractive_summary", "a.jsonl", jsonl({"text": B * 9, "summary": [f"{A} {B}", D]}), {}, "--summary_list"),
        ("multilabel", "a.jsonl", labelled("x", "y", "#REF!"), {}, "line 3: '#REF!' is no label"),
        (
            "embedding",
            "a.tsv",
            tsv(("query", "text", "label"), (A, B, 1), (A, D, 0), (C, D, "n/a")),
            {},
            "line 4: .*'n/a'",
        ),
        ("embedding", "a.tsv", tsv(("query", "relevance"), (A, 1), (C, 0)), {}, "'relevance' judges pairs"),
        (
            "embedding",
            "a.tsv",
            tsv(("text1", "text2", "label"), *((A, B, n) for n in range(3))),
            {"ignore_label": 2},
            "different labels",
        ),
        ("classification", "a.jsonl", labelled("x", "y", "x", "x."), {}, r"line 4: the label 'x\.' differs from 'x'"),
        ("embedding", "a.tsv", tsv(("name", "about"), ("Otter", B), ("Ann", D)), {}, "'name' holds text"),
        ("embedding", "a.jsonl", jsonl({"text": [A, B]}, {"text": [C, D]}), {}, "lists two texts in every row"),
        ("embedding", "a.jsonl", jsonl({"query": A, "pos": [31]}, {"query": C, "pos": [7]}), {}, "'pos' holds ids"),
        ("tagging", "a.tsv", tsv(*((f"in city{n}", "O B-LOC") for n in range(3))), {}, "--columns"),
        (
            "multilabel",
            "a.tsv",
            tsv(("text", "a", "b", "c"), *[(A, 0, 1, "x"), (B, 1, 0, "")] * 2),
            {},
            "'c' holds labels",
        ),
        ("embedding", "a.txt", tsv((A, B), (C, D)), {}, "--columns anchor,positive"),
        ("embedding", "a.jsonl", jsonl({"query": A, "text": B, "label": 0}), {}, "no pair is judged to match"),
        ("embedding", "a.jsonl", jsonl({"query": A, "pos": [{"docid": 3}]}) * 2, {}, "line 1: .* is no passage"),
        ("embedding", "a.tsv", tsv(*PAIRS), {"text_pair_column": "sentence2"}, "different labels"),
        ("classification", "a.tsv", tsv(("fine", "pos"), ("poor", "neg"), (B, "pos")), {}, "--columns"),
        ("classification", "a.jsonl", jsonl({"text": A, "reply": B}, {"text": C, "reply": D}), {}, "a second text"),
        ("classification", "a.jsonl", labelled(*map("c{}".format, range(50)), name="x"), {}, "50 different labels"),
        ("classification", "a.jsonl", labelled("x", "y"), {"ignore_columns": "tilte"}, "'tilte', which no file has"),
        ("classification", "a.jsonl", labelled("x", "y", "neutral"), {"ignore_label": "Neutral"}, "mean 'neutral'"),
        ("classification", "a.jsonl", labelled(0, 1, "one", 0), {}, "line 3: the label is 'one', though most are num"),
        ("classification", "a.jsonl", labelled("x", "y", 1), {}, "line 3: the label is '1', though most are names"),
        ("classification", "a.jsonl", labelled("x", "y", "nan"), {}, "line 3: the row has no label"),
        ("classification", "a.jsonl", labelled("x", "y", "None"), {}, "line 3: .*--ignore_label=None,"),
        ("classification", "a.jsonl", labelled("x", "y", "x|y"), {}, "line 3: .* joins 2 labels"),
        ("classification", "a.jsonl", labelled(0, 1, -1), {}, "line 3: .*--ignore_label=-1.*--ignore_label none"),
        ("classification", "a.jsonl", labelled(1, 2, 3, -1), {}, "line 4: .*--ignore_label none"),
        ("classification", "a.tsv", tsv(("text", "label"), *[(A, 0), (B, 1)] * 3, ("Total", 3)), {}, "line 8: .*total"),
        ("regression", "a.tsv", tsv(*PAIRS, ("Total", "", 33)), {}, "line 14: .*total"),
        ("regression", "a.tsv", tsv(*PAIRS, ("Yhteensä", "", 33)), {}, "line 14: .*total"),
        ("regression", "a.tsv", tsv(*PAIRS, (A, "", 2)), {}, "line 14: one text of the pair is empty"),
        ("regression", "a.tsv", tsv(PAIRS[0], ("", A, 1), ("", B, 2)), {}, "'sentence1' is empty in every row"),
        ("regression", "a.tsv", tsv(*(row[1:] for row in PAIRS)), {}, "there is no 'sentence1'"),
        ("regression", "a.tsv", tsv(*PAIRS[:3], ("", B, 2)), {}, "line 4: one text of the pair is empty"),
        ("regression", "a.tsv", tsv(*PAIRS, (A, B, -1)), {}, "line 14: .*--ignore_label none"),
        ("regression", "a.jsonl", labelled("3.600", "1.200", "2,5"), {}, "line 3: the score '2,5'"),
        ("regression", "a.jsonl", labelled("3.6", "1.2", "2,500"), {}, "line 3: the score '2,500'"),
        ("regression", "a.jsonl", labelled("950", "1.200", "12.500"), {}, "line 2: .*thousands separator"),
        ("multilabel", "a.jsonl", labelled([1, 0, 0], [0, 1, 1], [1, 0]), {}, "line 3: the vector has 2 entries"),
        ("multilabel", "a.jsonl", labelled([1, 0, 0], [0, 1, 1], [1, 2, 0]), {}, "line 3: '1' is '2', not 0 or 1"),
        ("multilabel", "a.jsonl", labelled("x,y", "y,z", "x", "y", "x|y"), {}, r"line 5: 'x\|y' is not written as"),
        ("multilabel", "a.jsonl", labelled("x y", "y x", "x", "y", "x,y"), {}, "line 5: 'x,y' is not written as"),
        ("multilabel", "a.jsonl", labelled(["x"], ["y"], "['x', 'y'"), {}, "line 3: .* is not written as"),
        ("multilabel", "a.jsonl", labelled([2], [3, -1]), {}, "line 2: -1 stands beside labels"),
        ("multilabel", "a.tsv", tsv(("text", "a", "b"), (A, 0, 1), (B, 1, 0), (C, -1, 1)), {}, "line 4: 'a' is '-1'"),
        ("multilabel", "a.tsv", tsv(("text", "a", "b"), (A, 0, 1), (B, 1, 0), (C, "", "")), {}, "line 4: .*no 0 or 1"),
        ("tagging", "a.jsonl", jsonl({"text": B, "label": [[5, 12, "X"]]}), {}, "line 1: .*offsets were shifted"),
        ("extractive_summary", "a.jsonl", jsonl({"text": B, "summary": "nan"}), {}, "line 1: the row has no summary"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_does_not_fit_is_refused_at_its_line(shown, task, name, content, flags, message):
    with pytest.raises(UsageError, match=message):
        shown(task, content, name, **flags)


@pytest.mark.parametrize(
    ("task", "labels", "flags", "expected"),
    [
        ("classification", (0, 1, 2, -1), {}, ["0", "1", "2"]),
        ("classification", (0, 1, 2, -1), {"ignore_label": "none"}, ["0", "1", "2", "-1"]),
        ("classification", (0, 1, 2, -1), {"label_names": "a,b,c"}, ["a", "b", "c"]),
        ("classification", (-2, -1, 0, 1, 2), {}, ["-2", "-1", "0", "1", "2"]),
        ("classification", (0, 0, 1, 0, 1, 2), {}, list("001012")),
        ("multilabel", ("1.0e+00,0.0e+00", "0.0e+00,1.0e+00"), {}, [["0"], ["1"]]),
        ("classification", (1, -1), {}, ["1", "-1"]),
        ("classification", (1, -1, 0), {"ignore_label": 0}, ["1", "-1"]),
        ("classification", ("1", "1.0", "007"), {}, ["1", "1", "007"]),
        ("classification", ("x;", "y", "none"), {}, ["x", "y", "none"]),
        ("classification", ("x", "None"), {"ignore_label": "none"}, ["x", "None"]),
        ("classification", ("x", "None"), {"label_names": "None,x"}, ["x", "None"]),
        ("classification", ("x", "y", "None"), {"ignore_label": "None,"}, ["x", "y"]),
        ("regression", (-1, 0, 1, 2, 3), {}, [-1, 0, 1, 2, 3]),
        ("regression", ("3.600", "2.5"), {}, [3.6, 2.5]),
        ("multilabel", ("x|", "nan", "None", "x|y|", "y|nan"), {}, [["x"], [], [], ["x", "y"], ["y"]]),
        ("multilabel", ("x,", "x;y", "y"), {}, [["x"], ["x", "y"], ["y"]]),
        ("multilabel", ("0,1", "0,1", "2", "0,1", "1"), {}, [["0", "1"], ["0", "1"], ["2"], ["0", "1"], ["1"]]),
        ("multilabel", ("010", "101"), {}, [["1"], ["0", "2"]]),
        ("multilabel", ([0, 1], [-1, -1], [1, 0]), {}, [["1"], ["0"]]),
        ("multilabel", ([3], [-1], [4]), {}, [["3"], ["4"]]),
    ],
)
def test_labels_are_read_in_the_form_that_most_have(shown, task, labels, flags, expected):
    assert [list(row.values())[-1] for row in shown(task, labelled(*labels), **flags)] == expected


def test_a_column_for_each_label_may_be_called_target_and_unscored_rows_are_counted(read):
    content = tsv(("id", "text", "target", "link"), (0, A, 1, 0), (1, B, -1, -1), (2, C, 1, 1))
    found = read("a.tsv", content, tsv(("text", "link", "target"), (C, 0, 0), (D, 1, 0)), task="multilabel")
    assert (found.labels, found.skipped) == (["target", "link"], 1)
    assert [item.labels for item in found.training + found.validation] == [
        ("target",),
        ("link", "target"),
        (),
        ("link",),
    ]


def test_pairs_with_an_empty_text_can_be_skipped(shown):
    assert len(shown("regression", tsv(*PAIRS, (A, "", 2)), "a.tsv", max_bad_records=1)) == 12
    assert len(shown("regression", tsv(*PAIRS, *[(A, "", 2)] * 4), "a.tsv")) == 16


SICK = tsv(
    ("pair_ID", "sentence_A", "sentence_B", "relatedness_score", "entailment_judgment"),
    *((1, A, B, 4.5, "NEUTRAL"), (2, C, D, 3.2, "ENTAILMENT")),
)
WHOLE_SICK = tsv(
    [
        "pair_ID",
        "sentence_A",
        "sentence_B",
        "entailment_label",
        "relatedness_score",
        "entailment_AB",
        "sentence_A_original",
        "SemEval_set",
    ],
    *((1, A, B, "NEUTRAL", 4.5, "A_neutral_B", C, "TRAIN"), (2, C, D, "ENTAILMENT", 3.2, "A_entails_B", A, "TRAIN")),
)
STS = tsv(
    ("main-captions", "MSRvid", "2012test", "0001", "4.500", A, B),
    ("main-forums", "answers", "2015", "0002", "3.200", C, D, "StackExchange Network", "Other source"),
    ("main-news", "MSRpar", "2012train", "0003", "0.250", '"Who, then?', D),
)
GLUE_STS = tsv(
    ["index", "genre", "filename", "year", "old_index", "source1", "source2", "sentence1", "sentence2", "score"],
    (0, "main-captions", "MSRvid", "2012test", "0001", "none", "none", A, B, "4.500"),
    (1, "main-forums", "answers", "2015", "0002", "A Network Of Sites", "A Network Of Sites", '"Who?', D, "3.200"),
)
RATED = (
    "text,id,author,subreddit,link_id,parent_id,created_utc,rater_id,example_very_unclear,joy,pride\n"
    f"{A},e1,ann,nrl,t3_a,t1_b,1548381039.0,1,False,1,0\n{B},e2,bob,rl,t3_c,t1_d,1548084169.0,0,True,0,0\n"
    f"{C},e3,cy,rl,t3_e,t1_f,1548084170.0,1,False,0,1\n"
)
SNLI = jsonl(
    *(
        {"annotator_labels": [label], "captionID": "3.jpg#4", "gold_label": label, "sentence1": A, "sentence2": B}
        | {"sentence1_parse": "(ROOT (S (NP a) (VP b)))", "sentence2_binary_parse": "( ( It rests ) ( near it ) )"}
        for label in ("neutral", "-", "entailment")
    )
)
PAIR, TRIPLE = {"text": A, "text_pair": B}, {"anchor": A, "positive": B, "negatives": [D]}
TITLED = {"anchor": A, "positive": f"Otter {B}", "negatives": [D]}
PASSAGES = [{"docid": 1, "title": "Otter", "text": B}], [{"title": "", "text": D, "score": 3.5}]
DPR = {"dataset": "nq", "question": A, "answers": ["the bank"], "negative_ctxs": [], "hard_negative_ctxs": PASSAGES[1]}
WORDS = {"src": [B.split(), D.split()], "tgt": [["It", "rests", "."], ["Ann", "too"]]}
STORY = f"(CNN) {B}\n\n{D}\n\n@highlight\n\nIt rests\n\n@highlight\n\nWho?\n"
TLDR = {"source": [B, D], "source_labels": [1, 0], "rouge_scores": [0.5, 0.1], "target": ["A.", "B."], "title": A}
TWO = {"text": f"{B} {D}", "summaries": ["A.", "B."]}


@pytest.mark.parametrize(
    ("task", "name", "content", "flags", "count", "first"),
    [
        ("regression", "SICK_train.txt", SICK, {}, 2, PAIR | {"label": 4.5}),
        ("classification", "SICK_train.txt", SICK, {}, 2, PAIR | {"label": "NEUTRAL"}),
        ("regression", "SICK.txt", WHOLE_SICK, {}, 2, PAIR | {"label": 4.5}),
        ("classification", "SICK.txt", WHOLE_SICK, {}, 2, PAIR | {"label": "NEUTRAL"}),
        (
            "regression",
            "sts-train.csv",
            STS,
            {"columns": "g,f,y,id,score,sentence1,sentence2"},
            3,
            PAIR | {"label": 4.5},
        ),
        ("regression", "train.tsv", GLUE_STS, {}, 2, PAIR | {"label": 4.5}),
        ("classification", "snli.jsonl", SNLI, {"ignore_label": "-"}, 2, PAIR | {"label": "neutral"}),
        ("multilabel", "goemotions_1.csv", RATED, {}, 3, {"text": A, "labels": ["joy"]}),
        (
            *("multilabel", "train.tsv", tsv((A, "0,1", "eebbqej"), (B, 2, "ed00q6i"))),
            *({"columns": "text,labels,id", "label_names": "a,b,c"}, 2, {"text": A, "labels": ["a", "b"]}),
        ),
        ("embedding", "triples.tsv", tsv((A, B, D), (C, D, B)), {"columns": "anchor,positive,negative"}, 2, TRIPLE),
        ("embedding", "a.jsonl", jsonl([A, B, D], [C, D]), {}, 2, TRIPLE),
        ("embedding", "a.jsonl", jsonl([A, B, 1], [A, D, 0]), {"columns": "anchor,positive,label"}, 1, TRIPLE),
        ("embedding", "a.tsv", tsv(("query", "passage", "relevance"), (A, D, 0), (C, B, 0), (A, B, 2)), {}, 1, TRIPLE),
        ("embedding", "a.tsv", tsv(("text1", "text2", "label"), (A, D, -1), (A, B, 1)), {}, 1, TRIPLE),
        (
            *("embedding", "a.jsonl"),
            jsonl({"query_id": 1, "query": A, "positive_passages": PASSAGES[0], "negative_passages": PASSAGES[1]}),
            *({}, 1, TITLED),
        ),
        ("embedding", "a.json", json.dumps([DPR | {"positive_ctxs": x} for x in (PASSAGES[0], [])]), {}, 1, TITLED),
        ("extractive_summary", "a.jsonl", jsonl(TWO), {}, 1, TWO),
        ("extractive_summary", "a.jsonl", jsonl(TLDR), {}, 1, TWO),
        ("extractive_summary", "a.jsonl", jsonl({"text": [B, D], "summary1": "A.", "summary2": "B."}), {}, 1, TWO),
        (
            *("extractive_summary", "a.jsonl", jsonl({"text": [B, D], "summary": ["A.", "B."]})),
            *({"summary_list": "references"}, 1, TWO),
        ),
        ("abstractive_summary", "a.json", json.dumps([WORDS] * 2), {}, 2, TWO | {"summaries": ["It rests . Ann too"]}),
        ("abstractive_summary", "a.story", STORY, {}, 1, {"text": f"(CNN) {B} {D}", "summaries": ["It rests. Who?"]}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_public_data_sets_are_read_as_they_are_published(shown, task, name, content, flags, count, first):
    found = shown(task, content, name, **flags)
    assert (len(found), found[0]) == (count, first)


def test_a_folder_of_stories_gives_one_example_for_each(tmp_path, capsys):
    for name in "ab":
        (tmp_path / f"{name}.story").write_text(STORY.replace("CNN", name))
    preview(task="extractive_summary", dataset=str(tmp_path))
    assert [json.loads(line)["text"][:3] for line in capsys.readouterr().out.splitlines()] == ["(a)", "(b)"]


def test_a_beir_folder_trains_on_its_training_judgements(tmp_path):
    def read(dataset=tmp_path):
        data = read_labelled(READERS["embedding"].for_finetuning(LabelledFlags(dataset=str(dataset))))
        return [[item.texts for item in items] for items in (data.training, data.validation)]

    def judge(split, *rows):
        (tmp_path / "qrels" / f"{split}.tsv").write_text(tsv(("query-id", "corpus-id", "score"), *rows))

    (tmp_path / "qrels").mkdir()
    (tmp_path / "corpus.jsonl").write_text(jsonl(*({"_id": n, "title": "On", "text": f"d{n}"} for n in range(4))))
    (tmp_path / "queries.jsonl").write_text(jsonl(*({"_id": n, "text": f"q{n}"} for n in range(4))))
    judge("test", (3, 3, 1))
    with pytest.raises(UsageError, match=r"no qrels/train\.tsv.*corpus\.jsonl"):
        read()
    with pytest.raises(UsageError, match="has BEIR's corpus and queries"):
        read(tmp_path / "*.jsonl")
    judge("train", (0, 0, 2), (0, 1, 0), (1, 1, 1), (1, 9, 1))
    judge("dev", (2, 2, 1))
    assert read() == [[("q0", "On d0", "On d1"), ("q1", "On d1")], [("q2", "On d2")]]
