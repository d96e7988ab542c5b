import csv
import io
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from pretrain import UsageError, finetune
from pretrain.data.labelled.summaries import joined, split_sentences
from pretrain.tasks.extractive_summary import best_sentences
from pretrain.tasks.summarization.examples import sentence_windows
from pretrain.tasks.summarization.rouge import ROUGES, greedy_oracle, rouge_scores
from tests import jobs

TASK = "extractive_summary"
SENTENCES = ("Dr. Smith met us at 3.5 km, e.g. near Rome.", "It's \"old\", isn't it?", "We left.")
TEXT = " ".join(SENTENCES)


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(*rows):
    file = io.StringIO()
    csv.writer(file).writerows(rows)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.jsonl", jsonl({"text": TEXT, "summary": "We met. We left."}), {}),
        ("a.jsonl", jsonl({"source": [*SENTENCES, ""], "target": ["We met.", "We left."], "id": "x"}), {}),
        ("a.csv", table(("id", "Article", "Highlights"), (1, TEXT, "We met. We left.")), {}),
        ("a.csv", table(("article", "abstract"), (list(SENTENCES), json.dumps(["We met.", "We left."]))), {}),
        ("a.csv", table(("summary", "text", "source"), ("We met. We left.", TEXT, "the news")), {}),
        ("a.csv", table(("text", "summary", "gist"), (TEXT, "No.", "We met. We left.")), {"summary_column": "gist"}),
        ("a.csv", table(("paper", "title"), (TEXT, "We met. We left.")), {"text_column": "paper"}),
    ],
)
def test_a_text_and_its_summary_are_found(read, name, content, flags):
    (item,) = read(name, content, task=TASK, **flags).training
    assert (item.texts, item.raw_text, item.labels) == (SENTENCES, TEXT, ("We met. We left.",))


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([{"text": TEXT, "summary": "a"}, {"text": TEXT, "summary": " "}], {}, "a.jsonl, line 2: the row has no summ"),
        ([{"text": TEXT, "summary": []}], {}, "line 1: the row has no summary"),
        ([{"text": TEXT, "summary": {"short": "a"}}], {}, "line 1: the summary holds objects"),
        ([{"text": TEXT}], {}, "no column besides 'text' holds summaries"),
        ([{"text": TEXT, "title": "a", "gist": "b"}], {}, "could be in any of 'title', 'gist'"),
        ([{"text": TEXT, "summary": "a"}], {"summary_column": "gist"}, "no column 'gist'; give --summary_column"),
        ([{"text": TEXT, "summary": "a"}], {"text_column": "summary"}, "no column besides 'summary'"),
    ],
)
def test_bad_rows_are_refused(read, rows, flags, message):
    with pytest.raises(UsageError, match=message):
        read("a.jsonl", jsonl(*rows), task=TASK, **flags)


def test_empty_texts_are_skipped_and_swapped_columns_refused(read, log):
    rows = [{"text": TEXT, "summary": "We met."}, {"text": "", "summary": "Nothing."}]
    assert len(read("a.jsonl", jsonl(*rows), task=TASK).training) == 1
    assert "with a summary but no text" in log[0] and log[0].endswith("a.jsonl, line 2")
    swapped = jsonl({"text": "We met.", "summary": TEXT})
    with pytest.raises(UsageError, match=r"line 1: .*swapped; give --text_column and --summary_column"):
        read("a.jsonl", swapped, task=TASK)
    assert read("a.jsonl", swapped, task=TASK, text_column="text", summary_column="summary").training[0].labels == (
        TEXT,
    )


def test_chinese_is_split_and_scored():
    text = "今天天气很好。我们去了公园！你呢？"
    assert split_sentences(text) == ["今天天气很好。", "我们去了公园！", "你呢？"]
    assert joined(split_sentences(text)) == text
    assert rouge_scores(["我们去公园"], ["他们 去 公园了。"]) == pytest.approx(
        {"rouge1": 8 / 11, "rouge2": 6 / 9, "rougeL": 8 / 11, "rougeLsum": 8 / 11}
    )
    assert rouge_scores(["Привет, мир"], ["привет всем"])["rouge1"] == 0.5


def test_rouge_lsum_matches_sentence_by_sentence():
    first, second = "The cat sat on the mat.", "A dog barked at Dr. Smith."
    expected = RougeScorer(ROUGES, use_stemmer=True).score(f"{first}\n{second}", f"{second}\n{first}")
    found = rouge_scores([f"{first} {second}"], [f"{second} {first}"])
    assert found == {name: expected[name].fmeasure for name in ROUGES} and found["rougeL"] < found["rougeLsum"] == 1


def test_english_gets_the_librarys_own_scores():
    pair = ("The 2 runners' state-of-the-art x_y models were running.", "A runner runs 2 state of the art models, x y")
    expected = RougeScorer(ROUGES, use_stemmer=True).score(*pair)
    assert rouge_scores(pair[:1], pair[1:]) == {name: expected[name].fmeasure for name in ROUGES}


def test_each_score_and_the_oracle_take_the_best_reference():
    references = ["Soup old like cats.", "The cats like rice."]
    best = {"rouge1": 1, "rouge2": 1 / 3, "rougeL": 0.5, "rougeLsum": 0.5}
    assert rouge_scores([references], ["cats like old soup"]) == best
    assert greedy_oracle(["We saw a dog.", "The cats sleep."], ["A dog barked.", "The cats sleep."], 1) == [1]


@pytest.mark.full
@pytest.mark.parametrize(("task", "examples"), [(TASK, 4), ("abstractive_summary", 8)])
def test_several_references_are_learnt_and_scored_apart(encoder, tmp_path, task, examples):
    words = ("cats", "dogs", "horses", "bread")
    rows = [{"text": f"We saw {word}. The old soup.", "summaries": ["Rice.", f"We saw {word}."]} for word in words]
    (path := tmp_path / "a.jsonl").write_text(jsonl(*rows))
    sources = {"dataset": path, "validation_dataset": path, "checkpoint_dir": tmp_path}
    result = finetune(encoder(), task=task, epochs=1, batch_size=1, lr=1e-4, **sources)
    assert result["baselines"]["first_sentences"]["rouge2"] == 1
    assert jobs.rows(result["run"])[-1]["step"] == examples


def test_the_oracle_adds_sentences_while_they_help():
    sentences = ["We saw a dog.", "Nothing else matters.", "The cats like old soup.", "The cats sleep."]
    summary = "A cat likes old soup, and we saw a dog."
    assert [greedy_oracle(sentences, summary, most) for most in (1, 2, 4)] == [[0], [0, 2], [0, 2]]
    assert greedy_oracle(sentences, "Unrelated.", 3) == []


def test_the_best_sentences_repeat_no_trigram_and_keep_their_order():
    sentences = ["Yes.", "Rome is old.", "We saw a dog.", "Then we saw a cat.", "yes!"]
    assert best_sentences(sentences, [3, 1, 4, 5, 2], 3) == [0, 1, 3]
    assert best_sentences(sentences, [3, 1, 4, 5, 2], 9) == [0, 1, 3]


@given(st.lists(st.integers(1, 12), max_size=20))
def test_windows_predict_each_sentence_once_and_fit(sizes):
    windows = list(sentence_windows(sizes, 12))
    assert [*itertools.chain.from_iterable(range(first, end) for _, first, end in windows)] == [*range(len(sizes))]
    assert all(0 <= start <= first and sum(sizes[start:end]) <= 12 for start, first, end in windows)
