"""A fine-tuned model carries over: to more fine-tuning, to stock transformers, and to raw text."""

import functools
import json
import re
from pathlib import Path

import pytest
import torch
import transformers

from pretrain import compare, finetune, predict
from tests import jobs
from tests.tasks.conftest import labelled_rows
from tests.tasks.test_predict_embed import records

PLACES = {"rome": ["rome"], "paris": ["newer", "york"], "oslo": ["长", "江"]}
RAW = ["  we like (newer york), a cat", "rome, incomprehensibly old", "the长江very"]
ENTITIES = [[("newer york", 11, 21)], [("rome", 0, 4)], [("长江", 3, 5)]]


@pytest.fixture(scope="module")
def place_tagger(encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("places")
    with (folder / "places.conll").open("w", encoding="utf-8") as file:
        for number, (text, _) in enumerate(labelled_rows(150, 1)):
            for position, word in enumerate(text.split()):
                tagged = zip(PLACES[word], ("B-LOC", "I-LOC"), strict=False) if word in PLACES else [(word, "O")]
                before, after = [("", ""), ("( O\n", ") O\n"), ("", ", O\n")][(number // 3 + position) % 3]
                file.write(before + "".join(f"{part} {tag}\n" for part, tag in tagged) + after)
            file.write("\n")

    @functools.cache
    def make(tokenizer_kind):
        flags = {"task": "tagging", "dataset": folder / "places.conll", "epochs": 12, "lr": 1e-2, "dropout": 0}
        model = encoder("roberta", tokenizer_kind, "the new york 长 江 ( ) , rome")
        return finetune(model, **flags, dtype="fp32", checkpoint_dir=folder)["model"]

    return make


def predicted(model, folder, *rows):
    (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    predict(model, dataset=folder / "in.jsonl", output=folder / "out.jsonl")
    return records(folder / "out.jsonl")


@pytest.mark.parametrize("kind", ["bpe", "unigram", pytest.param("wordpiece", marks=pytest.mark.full)])
def test_stock_transformers_tags_split_words_as_predict_does(place_tagger, tmp_path, kind):
    words, model = ["rome", "(", "near", "new", "york", "don't", "长", "cat"], place_tagger(kind)
    (found,) = predicted(model, tmp_path, {"tokens": words})
    encoded = transformers.AutoTokenizer.from_pretrained(model)(words, is_split_into_words=True, return_tensors="pt")
    logits = transformers.AutoModelForTokenClassification.from_pretrained(model)(**encoded).logits[0]
    firsts = [encoded.word_to_tokens(number).start for number in range(len(words))]
    assert found["probabilities"] == pytest.approx(logits[firsts].softmax(1).amax(1).tolist(), abs=1e-5)


def test_raw_text_gives_entities_without_their_punctuation(place_tagger, tmp_path):
    found = predicted(place_tagger("bpe"), tmp_path, *({"text": text} for text in RAW))
    assert [[(x["text"], x["start"], x["end"]) for x in line["entities"]] for line in found] == ENTITIES
    assert all(x["label"] == "LOC" and 0.5 < x["probability"] <= 1 for line in found for x in line["entities"])
    assert [(line["tokens"], len(line["labels"])) for line in found] == [(x.split(), len(x.split())) for x in RAW]


def test_the_simple_pipeline_finds_whole_entities(place_tagger):
    pipe = transformers.pipeline("ner", place_tagger("bpe"), aggregation_strategy="simple", device="cpu")
    assert len(pipe.tokenizer.tokenize("newer")) > 1
    found = [[(text[x["start"] : x["end"]], x["start"], x["end"]) for x in pipe(text)] for text in RAW]
    assert found == ENTITIES


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_the_cards_example_gives_predicts_entities(place_tagger, tmp_path, kind):
    model, names = place_tagger(kind), {}
    (example,) = re.findall(r"```python\n(.*?)```", Path(model, "README.md").read_text("utf-8"), re.DOTALL)
    exec(example.replace("path/to/this/folder", model), names)
    texts = [*RAW, "york-new, 江长 romeo's", " ".join(RAW * 40), "rome\u0301 " + "x" * 300 + " new york", "\u200b"]
    for text, line in zip(texts, predicted(model, tmp_path, *({"text": text} for text in texts)), strict=True):
        assert names["entities"](text) == [{k: v for k, v in x.items() if k != "probability"} for x in line["entities"]]


def head(result):
    weights, config = jobs.weights(result["run"]), transformers.AutoConfig.from_pretrained(result["model"])
    rows = torch.cat([weights["classifier.weight"], weights["classifier.bias"][:, None]], 1)
    return {label: rows[number].tolist() for label, number in config.label2id.items()}


def test_the_heads_rows_are_kept_for_labels_that_match(classifier, settings, data, tmp_path, log):
    changed = tmp_path / "changed.csv"
    changed.write_text(
        (data / "test.csv").read_text("utf-8").replace("=food", "zest").replace("animal", "Animal"), "utf-8"
    )
    flags = settings(dataset=changed, validation_dataset=changed, lr=0, epochs=0.5, checkpoint_dir=tmp_path)
    before, after = head(classifier), head(finetune(classifier["run"], **flags))
    assert (after["Animal"], after["città"]) == (before["animal"], before["città"])
    assert after["zest"] not in before.values()
    assert any("kept for 'Animal', 'città'; new for 'zest'; dropped for '=food'" in line for line in log)
    assert head(finetune(classifier["run"], **flags, new_head=True))["città"] != before["città"]


def test_compare_gives_every_model_a_new_head(classifier, settings, tmp_path, log):
    (record,) = compare(classifier["run"], **settings(lr=0, epochs=0.1), seeds=1, checkpoint_dir=tmp_path)
    assert not any(row in head(classifier).values() for row in head(record["results"][0]).values())
    assert any("replaced by a new one" in line for line in log)


def test_named_and_skipped_labels_reach_the_result(encoder, settings, tmp_path):
    table = tmp_path / "numbered.csv"
    table.write_text("text,label\n" + "".join(f"{word},{n % 3 - 1}\n" for n, word in enumerate("abcdef")))
    flags = settings(dataset=table, validation_dataset=table, epochs=1, label_names="no,maybe", ignore_label=-1)
    result = finetune(encoder(), **flags, checkpoint_dir=tmp_path)
    assert result["skipped"] == 2
    assert transformers.AutoConfig.from_pretrained(result["model"]).id2label == {0: "no", 1: "maybe"}
