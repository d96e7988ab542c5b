"""Contrastive training is compared with sentence-transformers, and with itself under other splits of a step."""

import itertools
import json
import math
import random
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from pretrain import RunStopped, UsageError, compare, embed, finetune, predict
from pretrain.commands.runs import export
from pretrain.config.batch import BatchPlan
from pretrain.data.labelled.contrastive import ContrastiveEncoder, CountingLoader
from pretrain.data.labelled.items import Item
from pretrain.data.rng import splitmix64
from pretrain.experiment import layout
from pretrain.model.heads.bi_encoder import BiEncoder
from pretrain.model.loading.vector_settings import VectorSettings, write_vector_settings
from pretrain.model.losses.contrastive import ContrastiveLoss, similarities
from tests import forks, jobs
from tests.case_runner import stopping_at
from tests.tasks.conftest import FILLERS, TOPICS

full = partial(pytest.param, marks=pytest.mark.full)
INFO_NCE = ContrastiveLoss(0.05)
WORDS = [word for words in TOPICS.values() for word in words]


def triples(count, seed):
    """An anchor and its positive share two words, and the hard negative has one of them. No text occurs twice."""
    draw, seen = random.Random(seed), set()

    def text(*words):
        while (made := " ".join(draw.sample([*words, *draw.choices(FILLERS, k=4)], 6)[: draw.randint(6, 7)])) in seen:
            pass
        seen.add(made)
        return made

    subjects = itertools.cycle(draw.sample(list(itertools.combinations(WORDS, 2)), 36))
    for first, second in itertools.islice(subjects, count):
        other = draw.choice([word for word in WORDS if word not in (first, second)])
        yield {"anchor": text(first, second), "positive": text(first, second), "negative": text(first, other)}


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def sentence_transformer(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu")


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """These give 4 steps an epoch, the last with one example. Rows of every kind are mixed, and some are copies."""
    folder, rows = tmp_path_factory.mktemp("pairs"), list(triples(40, "train"))
    pairs = [{"anchor": row["anchor"], "positive": row["positive"]} for row in rows[20:]]
    pairs += [pairs[0], pairs[0] | {"positive": rows[0]["negative"]}, pairs[1] | {"anchor": "a cat"}]
    write_lines(folder / "triples.jsonl", rows[:20])
    write_lines(folder / "pairs.jsonl", pairs)
    (folder / "text.txt").write_text("".join(" ".join(row.values()) + "\n" for row in triples(6, "text")))
    validation = write_lines(folder / "held.jsonl", triples(30, "validation"))
    dataset = ",".join(str(folder / name) for name in ("triples.jsonl", "pairs.jsonl", "text.txt"))
    data = {"task": "embedding", "dataset": dataset, "validation_dataset": str(validation)}
    return data | {"epochs": 2, "lr": 1e-3, "batch_size": 16, "dtype": "fp32", "log_every": 1, "adam_eps": 1e-4}


@pytest.fixture(scope="module")
def trained(encoder, flags, tmp_path_factory):
    return finetune(encoder("roberta"), **flags, max_seq_length=60, checkpoint_dir=tmp_path_factory.mktemp("runs"))


def bi_encoder(folder, pooling="mean"):
    model = transformers.AutoModel.from_pretrained(folder)
    setattr(model.config, layout.INPUTS, {"pooling": pooling})
    encoder = ContrastiveEncoder(transformers.AutoTokenizer.from_pretrained(folder), model.config, 64)
    return BiEncoder(model, INFO_NCE), encoder


def items_of(rows):
    return [Item("", tuple(row.values() if isinstance(row, dict) else row)) for row in rows]


def gradients(model):
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


@pytest.mark.parametrize(
    ("kind", "pooling"),
    [
        ("bert", "mean"),
        ("distilbert", "first"),
        full("roberta", "max"),
        full("modernbert", "mean"),
        full("gpt2", "last"),
    ],
)
def test_the_loss_and_gradients_are_those_of_sentence_transformers(encoder, tmp_path, kind, pooling):
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    rows, (model, text_encoder) = list(triples(9, 0)), bi_encoder(encoder(kind), pooling)
    batch = text_encoder.encode(items_of(rows)).batch(np.arange(9))
    loss = model.eval()(batch) / batch.num_targets
    loss.backward()

    model.hf_model.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(encoder(kind)).save_pretrained(tmp_path)
    write_vector_settings(tmp_path, VectorSettings(64, pooling), 32)
    stock = sentence_transformer(tmp_path).eval()
    expected = MultipleNegativesRankingLoss(stock)([stock.preprocess([row[x] for row in rows]) for x in rows[0]], None)
    expected.backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients(model), gradients(stock.transformers_model), atol=5e-5, rtol=1e-4)


def test_copies_are_not_negatives(encoder):
    _, text_encoder = bi_encoder(encoder())
    rows = [("cat", "dog", "rome"), ("cat", "horse"), ("rice", " dog "), ("soup", "cat", "dog"), ("oslo",), ("oslo",)]
    targets = torch.from_numpy(text_encoder.encode(items_of(rows)).batch(np.arange(6)).targets)
    # The candidates are dog, horse, dog, cat, oslo and oslo, and then rome and dog.
    assert similarities(torch.ones(len(targets), 1), targets).isfinite().int().tolist() == [
        [1, 0, 0, 0, 1, 1, 1, 0],
        [0, 1, 0, 0, 1, 1, 1, 0],
        [0, 1, 1, 1, 1, 1, 1, 0],
        [1, 1, 1, 1, 1, 1, 1, 1],
        [1, 1, 1, 1, 1, 0, 1, 1],
        [1, 1, 1, 1, 0, 1, 1, 1],
    ]


def test_gradient_caching_replays_the_dropout(encoder, tmp_path):
    """The engine's step over three micro-batches is that of one graph over them all, with the same masks."""
    rows = list(triples(12, 0))
    data = write_lines(tmp_path / "rows.jsonl", rows)
    settings = {"batch_size": 4, "gradient_accumulation_steps": 3, "epochs": 1, "dtype": "fp32", "seed": 5}
    result = finetune(
        encoder(), task="embedding", dataset=data, validation_dataset=data, checkpoint_dir=tmp_path, **settings
    )
    model, text_encoder = bi_encoder(encoder())
    examples, seed = text_encoder.encode(items_of(rows)), int(splitmix64(5, 1)[0] >> 1)
    (step,) = CountingLoader(examples.lengths, 5, BatchPlan(12, False, 1, 3), 0)
    batches, vectors = list(map(examples.batch, step)), []
    for number, batch in enumerate(batches, 1):
        torch.manual_seed(int(splitmix64(seed, 0, number)[0]))
        vectors.append(model.train()(batch, predict=True))
    loss = INFO_NCE(torch.cat(vectors), torch.from_numpy(np.concatenate([x.targets for x in batches]))) / 12
    loss.backward()
    (row,) = jobs.rows(result["run"])
    norm = torch.nn.utils.get_total_norm(gradients(model).values())
    assert [row["loss"], row["grad_norm"]] == pytest.approx([loss.item(), norm.item()], rel=1e-5)


def finetune_all(model, cases):
    for case in cases:
        finetune(model, **case)


@pytest.mark.parametrize(
    ("kind", "stages"),
    [
        ("bert", ["zero3"]),
        full("bert", ["zero0", "zero1", "zero1_offload", "zero2", "zero2_offload", "zero3_offload"]),
        full("distilbert", ["zero2", "zero3"]),
    ],
)
def test_any_split_gives_the_same_run(encoder, flags, tmp_path, log, kind, stages):
    """An epoch's last step has one example, so a rank and some micro-steps are left with nothing."""
    flags = flags | {"dropout": 0, "checkpoint_dir": tmp_path}
    whole = finetune(encoder(kind), **flags)
    assert any("6 documents to crop and 23 pairs and 20 pairs with hard negatives" in line for line in log)
    cases = {name: {"batch_size": 4, "gradient_accumulation_steps": 2, "ds_config": name} for name in stages}
    cases["ranks"] = {"batch_size": 8, "gradient_checkpointing": kind == "bert"}  # the padded path has none
    with forks.ranks(
        2, finetune_all, encoder(kind), [flags | x | {"run_name": name} for name, x in cases.items()]
    ) as job:
        for process in job:
            process.ends_with(0)
    for name in cases:
        jobs.assert_same_run(tmp_path / name, whole["run"], tolerance=2e-5)


def test_a_stopped_run_resumes_bit_for_bit(trained, encoder, flags, tmp_path):
    flags = flags | {"max_seq_length": 60, "checkpoint_dir": tmp_path, "run_name": "run"}
    with stopping_at(flags, 6), pytest.raises(RunStopped):
        finetune(encoder("roberta"), **flags)
    with pytest.raises(UsageError, match="can't change --contrastive_temperature"):
        finetune(load_checkpoint_dir=tmp_path / "run", contrastive_temperature=0.1)
    finetune(load_checkpoint_dir=tmp_path / "run")
    jobs.assert_same_run(tmp_path / "run", trained["run"])


def test_a_finished_run_mends_its_pooling_file(trained, tmp_path):
    run = shutil.copytree(trained["run"], tmp_path / "run")
    whole = (pooling := run / "model" / "1_Pooling" / "config.json").read_bytes()
    pooling.write_bytes(whole[:10])
    finetune(load_checkpoint_dir=run)
    assert pooling.read_bytes() == whole


def test_the_export_gives_sentence_transformers_the_same_vectors(trained, flags, tmp_path):
    texts = ["we saw a cat " * 30, "rome", "a very old soup"]
    data = write_lines(tmp_path / "texts.jsonl", [{"id": "a b c", "anchor": text, "other": "rome"} for text in texts])
    model = sentence_transformer(trained["model"])
    expected = model.encode(texts)
    assert model.max_seq_length == 60 and np.linalg.norm(expected, axis=1) == pytest.approx(1, abs=1e-6)
    embed(trained["run"], dataset=data, text_column="anchor", output=tmp_path / "out.npy")
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-5)
    predict(trained["run"], dataset=data, output=tmp_path / "out.jsonl")
    np.testing.assert_allclose([x["embedding"] for x in records(tmp_path / "out.jsonl")], expected, atol=1e-5)
    predict(trained["run"], dataset=data, text_pair_column="other", output=tmp_path / "out.jsonl")
    np.testing.assert_allclose(
        [x["similarity"] for x in records(tmp_path / "out.jsonl")], expected @ expected[1], atol=1e-5
    )

    held = records(Path(flags["validation_dataset"]))
    anchors, *candidates = (model.encode([row[name] for row in held]) for name in held[0])
    cosines = anchors @ np.concatenate(candidates).T
    ranks = (cosines >= cosines.diagonal()[:, None]).sum(1)
    assert [trained["accuracy"], trained["mrr"]] == pytest.approx([np.mean(ranks == 1), np.mean(1 / ranks)])

    for _ in range(2):  # the second replaces the first
        export(trained["run"], output=str(tmp_path / "exported"), step="best")
    card = (tmp_path / "exported" / "README.md").read_text()
    assert "pipeline_tag: sentence-similarity" in card and "## Labels" not in card
    names = {}
    exec(card.split("```python")[1].split("```")[0].replace("path/to/this/folder", str(tmp_path / "exported")), names)
    assert names["vectors"].shape == (2, 32)


def test_a_sentence_transformers_model_keeps_its_settings(encoder, flags, tmp_path):
    source = tmp_path / "source"
    for part in (transformers.AutoModel, transformers.AutoTokenizer):
        part.from_pretrained(encoder("roberta")).save_pretrained(source)
    write_vector_settings(source, VectorSettings(12, "first", lower_case=True), 32)
    result = finetune(source, **flags | {"epochs": 0.1, "lr": 0}, checkpoint_dir=tmp_path)
    export(result["run"], output=str(tmp_path / "exported"))
    texts = ["We saw a CAT " * 9, "Rome"]
    expected = sentence_transformer(source).encode(texts, normalize_embeddings=True)
    np.testing.assert_allclose(sentence_transformer(tmp_path / "exported").encode(texts), expected, atol=1e-6)
    data = write_lines(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    embed(result["run"], dataset=data, output=tmp_path / "out.npy")
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-5)
    predict(result["run"], dataset=data, output=tmp_path / "out.jsonl")
    np.testing.assert_allclose([x["embedding"] for x in records(tmp_path / "out.jsonl")], expected, atol=1e-5)
    assert result["truncated"] > 0


def test_it_learns_in_a_comparison_and_in_a_suite(encoder, flags, tmp_path):
    data = write_lines(tmp_path / "train.jsonl", triples(360, "train"))
    task = {"task": "embedding", "dataset": str(data), "validation_dataset": flags["validation_dataset"]}
    (before,) = compare(encoder(), **task, lr=0, epochs=0.01, seeds=1, dtype="fp32")
    (tmp_path / "suite.yaml").write_text(json.dumps({"tasks": [task | {"name": "pairs", "epochs": 3, "lr": 5e-3}]}))
    (after,) = compare(encoder(), suite=tmp_path / "suite.yaml", seeds=1, dtype="fp32")
    assert before["mean"]["mrr"] < 0.3 and after["mean"] > 0.6


def test_crops_are_spans_that_depend_on_the_seed_and_the_epoch_alone(encoder):
    _, text_encoder = bi_encoder(encoder())
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder())
    text = " ".join(random.Random(0).choices(WORDS, k=120))
    examples, tokens = text_encoder.encode([Item("", (text,))]), tokenizer.encode(text, add_special_tokens=False)
    assert (len(examples), len(tokens), text_encoder.truncated) == (2, 120, 0)

    def crops(*indices, examples=examples):
        batch = examples.batch(np.array(indices))
        return [tuple(part[1:-1]) for part in np.split(batch.ids, np.cumsum(batch.lengths)[:-1])]

    drawn = crops(*range(1, 200, 2))
    for crop in drawn:
        rest = iter(tokens[60:])
        assert all(token in rest for token in crop)
    assert len(set(drawn)) > 195 and 25 < max(map(len, drawn)) <= 30 and 14 < np.mean(list(map(len, drawn))) < 19
    assert crops(0, 3)[2:] == drawn[2:4] != crops(3, examples=text_encoder.encode([Item("", (text,))], seed=1))
    loader = CountingLoader(examples.lengths, 0, BatchPlan(2, False, 1, 1), 0)
    assert [sorted(batch) for _ in range(2) for (batch,) in loader] == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("a.csv", "id,Negative,Positive,Query\n1,c,b,a\n", {}, ["abc"]),
        ("a.csv", "sent0,sent1,hard_neg\na,b,c\n\nd,e,\n", {}, ["abc", "de"]),
        ("a.tsv", "question\tanswer\tnegative_1\tnegative_2\na\tb\tc\td\n", {}, ["abcd"]),
        ("a.jsonl", '{"query": "a", "pos": ["b", "c"], "neg": ["d", "e"]}', {}, ["abde", "acde"]),
        ("a.csv", "query,pos,neg\na,['b'],\"['c', 'd']\"\n", {}, ["abcd"]),
        ("a.csv", "x,y,z\na,b,c\n", {"text_column": "y", "text_pair_column": "x", "negative_column": "z"}, ["bac"]),
        ("a.csv", "premise,hypothesis,label\na,b,0\nc,,1\nd,e,2\n", {"ignore_label": "1,2"}, ["ab"]),
        ("a.csv", "text1,text2,score\na,b,1\nc,d,2\n", {"ignore_columns": "score"}, ["ab", "cd"]),
        ("a.csv", "anchor,positive\na,b\n", {"text_column": "positive"}, ["b"]),
        ("a.jsonl", '{"_id": 1, "title": "b", "text": "a", "label": 1}', {}, [("b a",)]),
        ("a.jsonl", '{"_id": 1, "title": "b", "text": "a"}', {"text_column": "text"}, ["a"]),
        ("a.txt", "a\n\nb\n", {}, ["a", "b"]),
        ("a.txt", "a\nb\n\nc\n", {"documents": "paragraph"}, [("a\nb",), "c"]),
    ],
)
def test_rows_are_read_as_users_save_them(read, name, content, options, expected):
    assert [item.texts for item in read(name, content, task="embedding", **options).training] == list(
        map(tuple, expected)
    )


def test_odd_rows_draw_warnings(read, log):
    read("a.csv", "anchor,positive,negative\na very long passage,ask,\n,,\n", task="embedding")
    for expected in ("have no negative, and count as pairs; the first is", "without text; the first is", "swapped"):
        assert any(expected in line for line in log), expected


PAIRS = "anchor,positive\n" + "".join(f"a {word},the {word}\n" for word in WORDS)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (PAIRS + "cat,\n", {}, r"rows.csv, line 11: the text in 'positive' is empty"),
        (PAIRS + " ,cat\n", {}, r"rows.csv, line 11: the text in 'anchor' is empty"),
        (PAIRS, {"batch_size": 1}, "batch of one example holds no negative"),
        (PAIRS, {"negative_column": "bad"}, "no column 'bad'; give --negative_column"),
        (PAIRS, {"negative_column": "anchor", "text_column": "anchor"}, "can't serve twice"),
        (PAIRS, {"contrastive_temperature": 0}, "above 0"),
        (PAIRS, {"task": "regression", "negative_column": "positive"}, "takes no --negative_column"),
        ("anchor,positive\n" + "".join(f"{word},cat\n" for word in WORDS), {}, "to train on hold no negative"),
        ("anchor,positive\na,b\na,b\nc,d\n", {}, "too few different rows"),
        ("anchor,positive\n,\n", {}, "holds no text"),
        ("text1,text2,label\na,b,same\nc,d,other\n", {}, r"line 3: the pairs have different labels .*--ignore_label"),
        ("x,y\nwe saw a cat,a cat was seen\n", {}, "--text_column.*--text_pair_column"),
        ("text,other\na,b\n", {"negative_column": "other"}, "needs a pair"),
    ],
)
def test_bad_input_makes_no_run(encoder, tmp_path, content, options, message):
    (tmp_path / "rows.csv").write_text(content)
    flags = {"task": "embedding", "dataset": tmp_path / "rows.csv", "checkpoint_dir": tmp_path / "runs"}
    with pytest.raises(UsageError, match=message):
        finetune(encoder(), **flags | options)
    assert not (tmp_path / "runs").exists()


def test_one_triple_is_batch_enough(encoder, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", triples(4, 0))
    result = finetune(encoder(), task="embedding", dataset=data, batch_size=1, epochs=1, checkpoint_dir=tmp_path)
    (row,) = jobs.rows(result["run"])
    assert row["step"] == 2 and 0 < row["loss"] < math.inf
