"""Each step removes what it should, and nothing else."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain.commands.clean import clean
from pretrain.data.cleaning import decontamination, filters
from pretrain.data.cleaning.redaction import redacted
from pretrain.data.reading import ReadOptions, open_corpus, open_test_splits
from tests.data.cleaning.conftest import documents, prose, removed, written

ENGLISH = (
    "The river rises in the hills to the north of the town, and it has carried timber to the coast for centuries. "
    "Several mills stood along its banks, although only one of them can still be visited today. In spring the water "
    "often floods the lower meadows, so that farmers move their sheep to higher ground with some haste. A new bridge "
    "was opened last year after long debate."
)
GERMAN = (
    "Der Fluss entspringt in den Hügeln nördlich der Stadt und hat über Jahrhunderte Holz an die Küste getragen. "
    "Mehrere Mühlen standen an seinen Ufern, doch nur eine davon kann man heute noch besuchen. Im Frühling überflutet "
    "das Wasser oft die unteren Wiesen, sodass die Bauern ihre Schafe eilig auf höhere Weiden bringen. Eine neue "
    "Brücke wurde nach langem Streit eröffnet."
)
CHINESE = (
    "这条河发源于城北的山区，几百年来一直把木材运往海边。沿岸曾经有好几座磨坊，如今只剩下一座可以参观。"
    "每到春天河水常常淹没低处的草地，农民只好赶紧把羊群转移到高处。经过长期争论，新桥终于在去年开通了。"
)


def test_copies_go_and_the_first_stays_as_it_was(cleaned, tmp_path, log):
    originals = [*map(prose, range(60)), CHINESE * 2, "Hi", 'a "b"\n\tc\u2028d']
    near = [originals[3].upper().replace(" ", "  ") + " end", CHINESE * 2 + "完", "new " + originals[59]]
    half = " ".join(originals[5].split()[:60]) + " " + prose("other", 60)
    result, kept = cleaned([*originals, "Hi", *near, half, originals[0], originals[0]])
    assert kept == [*originals, half] and len(list((tmp_path / "clean").glob("train-*.jsonl.zst"))) > 1
    assert (result["documents"], result["kept"], result["removed"]) == (70, 64, {"exact_copy": 3, "near_copy": 3})
    assert removed(tmp_path / "clean")[:2] == [
        {"text": "Hi", "reason": "exact_copy", "detail": "of train document 62", "document": 64},
        {"text": near[0], "reason": "near_copy", "detail": "of train document 4", "document": 65},
    ]
    assert any(
        line.startswith(f"INFO near_copy: 3 removed, such as\n  (of train document 4) {near[0][:3]}") for line in log
    )
    assert cleaned([*originals, *near, "Hi"], "exact", similarity="none")[1] == [*originals, *near]


def test_the_defaults_keep_short_lines_code_and_notes_that_differ_in_their_numbers(cleaned):
    notes = [f"Pt seen. BP {100 + x}/{60 + x}, HR {50 + x}, temp 3{x % 9}.{x % 7}. No chest pain." for x in range(40)]
    code = [f"def f(a, b, c):\n    return a {x} b {x} c" for x in "+-*/"]
    texts = [*notes, *code, "yes", "Yes", "yes.", "他来了。", "她来了。", "###", "ask me@example.org"]
    assert cleaned(texts)[1] == texts


def test_a_copy_of_a_validation_document_leaves_the_training_split(tmp_path):
    written(tmp_path / "in" / "train.jsonl", map(prose, range(3)))
    written(tmp_path / "in" / "validation.jsonl", [prose(1), prose(9)])
    result = clean(dataset=tmp_path / "in", output=tmp_path / "out", workers=1, similarity="none")
    assert (result["documents"], result["kept"], result["validation"]["kept"]) == (3, 2, 2)
    assert documents(tmp_path / "out") == documents(tmp_path / "out" / "**") == [prose(0), prose(2)]
    assert list(open_corpus(str(tmp_path / "out"), None, ReadOptions()).validation.documents()) == [prose(1), prose(9)]


def test_the_optional_steps_work_together(cleaned, tmp_path):
    question = "When was the new bridge in the valley opened?"
    (tmp_path / "dev.csv").write_text(f"text,label\n{question},date\n")
    suite = {"name": "a", "task": "classification", "dataset": "in.jsonl", "validation_dataset": "dev.csv"}
    (tmp_path / "suite.yaml").write_text(json.dumps({"tasks": [suite]}))
    mail, junk = " Write to {}@mail.org with news.", "Buy cheap watches from the best shop of the world today.\n" * 30
    texts = [ENGLISH + mail.format("ann"), GERMAN, CHINESE, junk, f"{ENGLISH} {question}", ENGLISH + mail.format("bob")]
    result, kept = cleaned(texts, decontaminate=tmp_path / "suite.yaml", language="en,zh", filters="web", redact=True)
    assert kept == [ENGLISH + " Write to email@example.com with news.", CHINESE]
    assert result["removed"] == {"exact_copy": 1, "near_copy": 0, "test_data": 1, "language": 1, "web_junk": 1}
    assert "bob@" not in json.dumps(removed(tmp_path / "clean"))


def test_the_web_rules_spare_other_languages():
    assert [filters.broken_web_rule(x, filters.language_of(x)) for x in (ENGLISH, GERMAN, CHINESE)] == [None] * 3
    assert filters.broken_web_rule("Home | About | Contact", "en")


WORDS = prose("test", 20).split()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.csv", "id,premise,hypothesis\n1,Something else,{text}\n"),
        ("rows.jsonl", '{{"id": 1, "answers": [{{"text": "{text}"}}]}}\n'),
        ("tokens.jsonl", '{{"tokens": {tokens}, "tags": []}}\n'),
        ("dev.conll", "{conll}\n"),
        ("dev.txt", "{conll}\n"),
        ("lines.txt", "Something else\n{text}\n"),
    ],
)
def test_test_data_of_any_task_is_found_by_13_words(name, content, tmp_path):
    forms = {"text": " ".join(WORDS), "tokens": json.dumps(WORDS), "conll": "".join(f"{x}\tO\n" for x in WORDS)}
    (tmp_path / name).write_text(content.format(**forms))
    sources = open_test_splits(str(tmp_path / name), None, ReadOptions(), "--decontaminate")
    decontamination.save_index(decontamination.index_of(sources), tmp_path)
    found = [decontamination.shared_words(f"So: {', '.join(WORDS[3:end]).upper()}!", tmp_path) for end in (15, 16)]
    assert found == [None, " ".join(WORDS[3:16])]


def test_a_short_test_row_counts_whole(tmp_path):
    rows = written(tmp_path / "rows.jsonl", ["Who was Galileo ?", "How far is it from Denver to Aspen ?"])
    decontamination.save_index(decontamination.index_of(open_test_splits(str(rows), None, ReadOptions(), "")), tmp_path)
    texts = ["who was Galileo?", "We ask who was Galileo in fact.", "Quiz: how far is it from Denver to Aspen? Far."]
    assert [bool(decontamination.shared_words(text, tmp_path)) for text in texts] == [True, False, True]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Mail j.o'neil+x@mail.example.co.uk.", "Mail email@example.com."),
        ("请联系josé@ejemplo.es谢谢", "请联系email@example.com谢谢"),
        ("From 10.1.2.3:80, then 8.8.8.8.", "From 192.0.2.1:80, then 192.0.2.1."),
        ("At [2a00:1450:4001::200e] or fe80::1.", "At [2001:db8::1] or 2001:db8::1."),
        ("v10.0.19041.1, 1.2.3.4.5, 999.1.1.1 at 12:30:45; x[100::2], std::add, @user, a@b", None),
    ],
)
def test_addresses_are_redacted(text, expected):
    assert redacted(text) == (expected or text)


@given(st.text(st.characters(exclude_characters="@:.")))
def test_text_without_an_address_is_unchanged(text):
    assert redacted(text) == text
