import csv
import json

import numpy as np
import pytest
import torch
import transformers

from pretrain import UsageError, embed, finetune, predict
from pretrain.tasks.base.scores import tagging_scores

KINDS = ["bert", "roberta", "modernbert", "gpt2", "distilbert"]
RARER_KINDS = [pytest.param(kind, marks=pytest.mark.full) for kind in ("modernbert-mean", "electra")]
TEXTS = ["we saw the incomprehensibly old cat near a very old dog", "", "rome", "a soup", "we like\u2028rice"]


def records(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def write_table(path, *rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.fixture
def texts(tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS) + "\n", "utf-8")
    return tmp_path / "texts.txt"


@pytest.mark.parametrize("kind", KINDS + RARER_KINDS)
def test_pairs_get_the_stock_pipelines_probabilities(encoder, settings, tmp_path, kind):
    pairs = [(TEXTS[0], "a dog"), ("rome", "we like oslo"), ("a soup", "rice"), (TEXTS[0] * 9, "cat")]
    rows = [(*pair, label) for pair, label in zip(pairs, "xyxy", strict=True)]
    table = write_table(tmp_path / "pairs.csv", ("ask", "answer", "label"), *rows)
    flags = settings(dataset=table, validation_dataset=table, text_column="ask", text_pair_column="answer", epochs=1)
    result = finetune(encoder(kind), **flags, checkpoint_dir=tmp_path)
    summary = predict(result["run"], dataset=table, output=tmp_path / "out.jsonl")
    assert (result["truncated"], summary["truncated"]) == (2, 1)
    pipeline = transformers.pipeline("text-classification", result["model"], top_k=None, truncation=True, device="cpu")
    expected = pipeline([{"text": first, "text_pair": second} for first, second in pairs])
    for found, scores in zip(records(tmp_path / "out.jsonl"), expected, strict=True):
        assert found["label"] == scores[0]["label"]
        assert found["probabilities"] == pytest.approx({x["label"]: x["score"] for x in scores}, abs=1e-5)
    with pytest.raises(UsageError, match="no column 'answer'; give --text_pair_column"):
        predict(result["run"], dataset=write_table(table, ["ask"], ["a"]), output=tmp_path / "out.jsonl")


@pytest.mark.parametrize("kind", KINDS)
def test_words_get_the_stock_models_tags(encoder, tmp_path, texts, kind):
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder(kind))
    model = transformers.AutoModelForTokenClassification.from_pretrained(encoder(kind), num_labels=4)
    for part in (tokenizer, model):
        part.save_pretrained(tmp_path / "model")
    predict(tmp_path / "model", dataset=texts, output=tmp_path / "out.jsonl")
    first, blank, *_ = records(tmp_path / "out.jsonl")
    encoded = tokenizer(TEXTS[0], return_tensors="pt")
    places = [encoded.word_to_tokens(word).start for word in range(len(TEXTS[0].split()))]
    best = model(**encoded).logits[0, places].softmax(1).max(1)
    assert first["labels"] == [f"LABEL_{number}" for number in best.indices.tolist()]
    assert first["probabilities"] == pytest.approx(best.values.tolist(), abs=1e-5)
    assert blank == {"tokens": [], "labels": [], "probabilities": [], "entities": []}


def test_predictions_give_the_runs_own_scores(tagger, data, tmp_path):
    (tmp_path / "conll.txt").write_bytes((data / "test.conll").read_bytes())
    predict(tagger["run"], dataset=tmp_path / "conll.txt", output=tmp_path / "out.jsonl")
    truth = [sentence.split()[1::2] for sentence in (data / "test.conll").read_text("utf-8").split("\t\n")]
    assert tagging_scores(truth, [x["labels"] for x in records(tmp_path / "out.jsonl")])["labels"] == tagger["labels"]


def test_every_word_of_a_long_sentence_is_tagged(tagger, tmp_path):
    words = ["the", "cat", "near", "rome", "", "\u200b", "x" * 50] * 30
    (tmp_path / "in.jsonl").write_text(json.dumps({"id": 1, "tokens": words}))
    predict(tagger["model"], dataset=tmp_path / "in.jsonl", output=tmp_path / "out.jsonl")
    (found,) = records(tmp_path / "out.jsonl")
    assert found["tokens"] == words and len(found["labels"]) == len(words)
    assert found["labels"][1::7].count("B-animal") > 25


def test_rows_keep_their_places_over_chunks(classifier, tmp_path):
    (tmp_path / "in.txt").write_text("we saw a very old cat\n\nthe rome\n" * 400)
    assert predict(classifier["run"], dataset=tmp_path / "in.txt", output=tmp_path / "out.jsonl")["rows"] == 1200
    assert [x["label"] for x in records(tmp_path / "out.jsonl")] == ["animal", None, "città"] * 400
    embed(classifier["run"], dataset=tmp_path / "in.txt", output=tmp_path / "out.npy")
    vectors = np.load(tmp_path / "out.npy")
    np.testing.assert_allclose(vectors, np.tile(vectors[:3], (400, 1)), atol=1e-5)


@pytest.mark.parametrize("kind", KINDS + RARER_KINDS)
def test_vectors_are_the_stock_models(encoder, texts, tmp_path, kind):
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder(kind))
    encoded = tokenizer(TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(encoder(kind))(**encoded, output_hidden_states=True)
    mask, last = encoded["attention_mask"], states.last_hidden_state
    cases = [
        ({}, (last * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)),
        ({"pooling": "first", "layers": [1, -1]}, torch.cat([states.hidden_states[1], last], 2)[:, 0]),
        ({"pooling": "none", "layers": 0}, states.hidden_states[0][mask.bool()]),
    ]
    for flags, expected in cases:
        result = embed(encoder(kind), dataset=texts, output=tmp_path / "out.npy", **flags)
        np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-5)
        assert result["shape"] == list(expected.shape)
    listed = records(tmp_path / "out.tokens.jsonl")
    assert [x["tokens"] for x in listed] == [tokenizer(text).tokens() for text in TEXTS]
    assert [x["start"] for x in listed] == (mask.sum(1).cumsum(0) - mask.sum(1)).tolist()


@pytest.mark.parametrize(
    ("mode", "normalize"),
    [
        ("cls", True),
        ("mean_sqrt_len_tokens", False),
        *(pytest.param(mode, False, marks=pytest.mark.full) for mode in ("mean", "max", "lasttoken")),
    ],
)
def test_a_sentence_transformers_folder_is_followed(encoder, texts, tmp_path, mode, normalize):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    def vectors(model, **flags):
        embed(model, dataset=texts, output=tmp_path / "out.npy", **flags)
        return np.load(tmp_path / "out.npy")

    modules = [Transformer(str(encoder()), max_seq_length=8), Pooling(32, mode), *[Normalize()] * normalize]
    model = SentenceTransformer(modules=modules, device="cpu")
    model.save(str(tmp_path / "model"), create_model_card=False)
    np.testing.assert_allclose(vectors(tmp_path / "model"), model.encode(TEXTS), atol=1e-5)
    model.append(Dense(32, 8))
    model.save(str(tmp_path / "dense"), create_model_card=False)
    for flags in ({"pooling": "mean"}, {"layers": 1}):
        np.testing.assert_array_equal(vectors(tmp_path / "dense", **flags), vectors(encoder(), **flags))
    np.testing.assert_allclose(vectors(tmp_path / "dense"), model.encode(TEXTS), atol=1e-5)


@pytest.mark.parametrize("command", [predict, embed])
def test_an_output_is_replaced_only_by_a_complete_one(classifier, tmp_path, command):
    source, output = tmp_path / "in.jsonl", tmp_path / "out"
    source.write_text('{"text": "a cat"}\n' * 1100 + '{"text": "cut')
    output.write_text("earlier")
    with pytest.raises(UsageError, match="line 1101"):
        command(classifier["run"], dataset=source, output=output)
    assert output.read_text() == "earlier" and sorted(tmp_path.iterdir()) == [source, output]
    assert command(classifier["run"], dataset=source, output=output, max_bad_records=1)["rows"] == 1101


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        (predict, {}, "no labels to predict; .*`pretrain finetune`"),
        (embed, {"layers": 3}, "--layers 3 must be numbers from 0, the embeddings, to 2"),
        (embed, {"device": "tpu"}, "--device tpu is not on this machine"),
        (embed, {"output": None}, "--output is missing"),
        (embed, {"dataset": None}, "--dataset is missing"),
        (embed, {"output": "."}, "is a folder"),
        (embed, {"output": "texts.txt"}, "also read by --dataset"),
    ],
)
def test_bad_flags_write_nothing(encoder, texts, tmp_path, monkeypatch, command, flags, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        command(encoder(), **{"dataset": texts, "output": "out", **flags})
    assert list(tmp_path.iterdir()) == [texts]
