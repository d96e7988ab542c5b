"""Prompts, distillation, Matryoshka, streamed pairs, mining and rerankers are compared with the real libraries."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from pretrain import RunStopped, UsageError, compare, embed, finetune, mine, predict
from pretrain.commands.inference import evaluate
from pretrain.config.finetune_flags import LabelledFlags
from pretrain.data.labelled import dataset
from pretrain.data.labelled.items import Item
from pretrain.data.labelled.pair_cache import cached_rows
from pretrain.data.labelled.pairs import PairReader
from pretrain.inference.evaluation.retrieval import ndcg
from pretrain.model.heads.bi_encoder import BiEncoder
from pretrain.model.loading.vector_settings import VectorSettings, write_vector_settings
from pretrain.model.losses.contrastive import ContrastiveLoss
from pretrain.tasks import task_class
from tests import forks, jobs
from tests.case_runner import stopping_at
from tests.tasks.ranks import finetune_all
from tests.tasks.test_embedding import bi_encoder, full, gradients, records, sentence_transformer, triples, write_lines
from tests.tasks.test_questions import card_function, lines, previewed

ROWS = list(triples(48, "search"))
SCORED = [row | {"scores": [3.0 + number % 3, number % 4 - 1.5]} for number, row in enumerate(ROWS)]
QUICK = {"epochs": 1, "lr": 1e-3, "batch_size": 16, "dtype": "fp32", "log_every": 1, "adam_eps": 1e-4}
PROMPTS = {"query_prompt": "we like ", "document_prompt": "old: "}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    held = write_lines(folder / "held.jsonl", triples(20, "held"))
    return {"dataset": str(write_lines(folder / "scored.jsonl", SCORED[:33])), "validation_dataset": str(held)}


@pytest.fixture(scope="module")
def beir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("beir")
    passages = [row[name] for name in ("positive", "negative") for row in ROWS]
    write_lines(folder / "corpus.jsonl", ({"_id": f"d{n}", "title": "", "text": x} for n, x in enumerate(passages)))
    write_lines(folder / "queries.jsonl", ({"_id": f"q{n}", "text": row["anchor"]} for n, row in enumerate(ROWS)))
    (folder / "qrels").mkdir()
    for split, numbers in (("train", range(36)), ("test", range(36, 48))):
        judged = "".join(f"q{n}\td{n}\t1\n" for n in numbers)
        (folder / "qrels" / f"{split}.tsv").write_text(f"query-id\tcorpus-id\tscore\n{judged}")
    return folder, passages


@pytest.fixture(scope="module")
def retriever(encoder, files, tmp_path_factory):
    settings = files | QUICK | PROMPTS | {"matryoshka": "8,16", "checkpoint_dir": tmp_path_factory.mktemp("runs")}
    return finetune(encoder(), task="embedding", **settings)["model"]


@pytest.fixture(scope="module")
def reranker(encoder, files, tmp_path_factory):
    settings = files | QUICK | {"max_seq_length": 48, "checkpoint_dir": tmp_path_factory.mktemp("runs")}
    return finetune(encoder(), task="reranking", **settings)


def cross_encoder(folder):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(folder), device="cpu")


def mean_ndcg(rankings):
    return np.mean([ndcg(list(map(str, own)), {str(36 + n): 1}, 10) for n, own in enumerate(rankings)])


def test_a_matryoshka_model_is_validated_at_each_of_its_widths(encoder, files, tmp_path):
    settings = QUICK | {"lr": 0, "epochs": 0.1, "matryoshka": "2", "checkpoint_dir": tmp_path}
    held = [{"anchor": row["anchor"], "positive": row["positive"]} for row in triples(20, "held")]
    data = files | {"validation_dataset": write_lines(tmp_path / "held.jsonl", held)}
    result = finetune(encoder(), task="embedding", **data, **settings)
    stock, mrr = sentence_transformer(result["model"]), []
    for width in (32, 2):
        texts = ([row[name] for row in held] for name in ("anchor", "positive"))
        cosines = stock.similarity(*(stock.encode(x)[:, :width] for x in texts))
        mrr.append(float((1 / (cosines >= cosines.diagonal()[:, None]).sum(1)).mean()))
    assert abs(mrr[0] - mrr[1]) > 0.05 and result["mrr"] == pytest.approx(np.mean(mrr), abs=0.01)


@pytest.mark.parametrize("name", ["kl", "margin_mse", "matryoshka"])
def test_the_losses_and_gradients_are_those_of_sentence_transformers(encoder, tmp_path, name):
    from sentence_transformers.sentence_transformer import losses
    from sentence_transformers.util import pairwise_cos_sim

    model, text_encoder = bi_encoder(encoder())
    for part in (model.hf_model, transformers.AutoTokenizer.from_pretrained(encoder())):
        part.save_pretrained(tmp_path)
    write_vector_settings(tmp_path, VectorSettings(64), 32)
    stock, scores = sentence_transformer(tmp_path).eval(), (4.0, -1.0, 2.5)
    if name == "matryoshka":
        rows, labels, ours = [tuple(row.values()) for row in ROWS[:9]], None, ContrastiveLoss(0.05, (8, 16))
        theirs = losses.MatryoshkaLoss(stock, losses.MultipleNegativesRankingLoss(stock), [32, 16, 8], [1 / 3] * 3)
    else:  # one row has no in-batch negatives, which their losses lack
        rows, labels = [(*ROWS[0].values(), ROWS[1]["negative"])], torch.tensor([scores])
        kind, ours = losses.DistillKLDivLoss if name == "kl" else losses.MarginMSELoss, ContrastiveLoss(0.05, (), name)
        theirs = kind(stock, similarity_fct=lambda *vectors: 20 * pairwise_cos_sim(*vectors))
    (expected := theirs([stock.preprocess(list(column)) for column in zip(*rows, strict=True)], labels)).backward()
    items = [Item("", row, values=() if labels is None else scores) for row in rows]
    batch = text_encoder.encode(items).batch(np.arange(len(rows)))
    (loss := BiEncoder(model.hf_model, ours).eval()(batch) / len(rows)).backward()
    torch.testing.assert_close(loss, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gradients(model), gradients(stock.transformers_model), atol=2e-4, rtol=1e-3)


def test_a_scored_row_keeps_its_in_batch_negatives_and_others_keep_their_loss():
    vectors = torch.nn.functional.normalize(torch.randn(5, 4, generator=torch.Generator().manual_seed(0)))
    targets = torch.tensor([[0, 0, math.nan], [1, 1, 2], [2, 2, 1], [0, 3, math.nan], [1, 4, math.nan]])
    logs, wanted = (vectors[[0, 3]] @ vectors[[1, 2, 4]].T).log_softmax(1), torch.tensor([2.0, 1]).softmax(0)
    expected = (wanted * (wanted.log() - logs[0, :2])).sum() - logs[1, 2]
    torch.testing.assert_close(ContrastiveLoss(1, (), "kl")(vectors, targets), expected)


@pytest.mark.parametrize("loss", ["kl", "margin_mse"])
def test_the_student_follows_the_teacher_against_the_labels(encoder, tmp_path, loss):
    rows = [row | {"scores": [0.0, 4.0]} for row in ROWS[:8]]
    data = write_lines(tmp_path / "rows.jsonl", rows)
    swapped = [row | {"positive": row["negative"], "negative": row["positive"]} for row in ROWS[:8]]
    settings = QUICK | {"epochs": 25, "lr": 5e-3, "dropout": 0, "eval_every": 25, "distillation": loss}
    held = write_lines(tmp_path / "held.jsonl", swapped)
    result = finetune(
        encoder(), task="embedding", dataset=data, validation_dataset=held, **settings, checkpoint_dir=tmp_path
    )
    anchors, positives, negatives = (
        sentence_transformer(result["model"]).encode([row[x] for row in rows]) for x in ROWS[0]
    )
    assert np.all(np.sum(anchors * (negatives - positives), 1) > 0.05)


TRIPLE, TAUGHT = {"query": "a", "positive": "b"}, {"anchor": "a", "positive": "b", "negatives": ["c", "d"]}


@pytest.mark.parametrize(
    ("name", "content", "scores"),
    [
        ("a.jsonl", lines(TAUGHT | {"scores": [5, 2, -1e-5]}), [5, 2, -1e-5]),
        ("a.csv", 'query,positive,negative_1,negative_2,label\na,b,c,d,"[5.0, 2.0, -1.5]"\n', [5, 2, -1.5]),
        ("a.jsonl", lines(TRIPLE | {"negative_1": "c", "negative_2": "d", "label": [1.5, 6]}), [3, 1.5, -3]),
        (
            "a.jsonl",
            lines(
                {
                    "query": "a",
                    "pos": ["b"],
                    "neg": ["c", "d"],
                    "pos_scores": [5],
                    "neg_scores": [2, 1],
                    "prompt": "Find a passage for this query",
                }
            ),
            [5, 2, 1],
        ),
        ("a.jsonl", lines({"query": "a", "answer": ["c", "b", "d"], "scores": [2, 5, 1]}), [5, 2, 1]),
        ("a.csv", "query,answer,score\na,c,2.5\na,b,5.5\na,d,1.5\ne,f,0.5\n", [5.5, 2.5, 1.5]),
        ("a.jsonl", lines({"query": "a", "answer": ["b", "c", "d"], "labels": [1, 0, 0]}), None),
    ],
)
def test_scores_are_read_in_each_librarys_shape(capsys, tmp_path, name, content, scores):
    assert previewed(capsys, tmp_path, name, content, "embedding") == [TAUGHT | ({"scores": scores} if scores else {})]


@pytest.mark.parametrize(
    ("name", "content", "labels"),
    [
        ("a.jsonl", lines(TAUGHT), [1, 0, 0]),
        ("a.jsonl", lines(TAUGHT | {"scores": [1, 0.5, 0]}), [1, 0.25, 0]),
        ("a.csv", "query,passage,label\na,c,no\na,b,yes\na,d,no\n", [1, 0, 0]),
        ("a.csv", "query,passage,relevance\na,b,4\na,c,1\na,d,0\n", [1, 0.25, 0]),
        ("a.csv", "query,passage,score\na,b,99.5\na,c,0\na,d,-99.5\n", [1, 0.5, 0]),
    ],
)
def test_a_rerankers_rows_are_gathered_by_query(capsys, tmp_path, name, content, labels):
    expected = {"query": "a", "passages": ["b", "c", "d"], "labels": labels}
    assert previewed(capsys, tmp_path, name, content, "reranking") == [expected]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([*SCORED[:5], SCORED[5] | {"scores": [1.0]}], {}, r"line 6: the row has 1 score\(s\) for 2"),
        ([*SCORED[:5], SCORED[5] | {"scores": [1.0, "high"]}], {}, "line 6: a score in .* is not a number"),
        (ROWS, {"distillation": "margin_mse"}, "needs a teacher's scores"),
        (ROWS, {"matryoshka": "8,64"}, "from 2 to the model's 32"),
        (ROWS, {"task": "reranking", "matryoshka": "8"}, "takes no --matryoshka"),
        (ROWS, {"task": "reranking", "ignore_columns": "negative"}, "no irrelevant passage.*pretrain mine"),
        ([TRIPLE | {"label": x} for x in (1, 0, "maybe")], {"task": "reranking"}, "line 3: the label is 'maybe'"),
    ],
)
def test_bad_input_makes_no_run(encoder, tmp_path, rows, options, message):
    flags = {
        "task": "embedding",
        "dataset": write_lines(tmp_path / "a.jsonl", rows),
        "checkpoint_dir": tmp_path / "runs",
    }
    with pytest.raises(UsageError, match=message):
        finetune(encoder(), **flags | options)
    assert not (tmp_path / "runs").exists()


def test_prompts_and_dimensions_give_sentence_transformers_vectors(retriever, beir, tmp_path):
    model, (folder, passages), queries = sentence_transformer(retriever), beir, [x["anchor"] for x in ROWS[36:]]
    assert model.prompts == {"query": "we like ", "document": "old: "}
    data = write_lines(tmp_path / "texts.jsonl", [{"text": text} for text in queries])
    embed(retriever, dataset=data, output=tmp_path / "out.npy", prompt="we like ", dimensions=8)
    short = {"truncate_dim": 8, "normalize_embeddings": True}
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), model.encode_query(queries, **short), atol=1e-5)
    for flags, cosines in (
        ({}, model.encode_query(queries) @ model.encode_document(passages).T),
        ({"dimensions": 8}, model.encode_query(queries, **short) @ model.encode_document(passages, **short).T),
        ({"query_prompt": "none"}, model.encode(queries) @ model.encode_document(passages).T),
    ):
        found = evaluate(retriever, task="retrieval", dataset=folder, **flags)["ndcg_at_10"]
        assert found == pytest.approx(mean_ndcg(np.argsort(-cosines)))
    with pytest.raises(UsageError, match="give 32 or less"):
        embed(retriever, dataset=data, output=tmp_path / "out.npy", dimensions=33)


def test_a_reranker_is_a_cross_encoder(reranker, retriever, files, beir, tmp_path):
    stock, held = cross_encoder(reranker["model"]), records(Path(files["validation_dataset"]))
    right, wrong = (stock.predict([(row["anchor"], row[name]) for row in held]) for name in ("positive", "negative"))
    assert reranker["accuracy"] == np.mean(right > wrong) and len(card_function(reranker["model"], "ranking")) == 2
    pairs = [{"query": row["anchor"] * 5, "passage": row["positive"]} for row in held]
    predict(reranker["run"], dataset=write_lines(tmp_path / "pairs.jsonl", pairs), output=tmp_path / "out.jsonl")
    expected = stock.predict([tuple(pair.values()) for pair in pairs])
    np.testing.assert_allclose([line["score"] for line in records(tmp_path / "out.jsonl")], expected, atol=1e-5)

    model, (folder, passages), queries = sentence_transformer(retriever), beir, [x["anchor"] for x in ROWS[36:]]
    first = np.argsort(-model.encode_query(queries) @ model.encode_document(passages).T)
    orders = (
        np.argsort(-stock.predict([(x, passages[n]) for n in own[:60]])) for x, own in zip(queries, first, strict=True)
    )
    reranked = [[*own[order], *own[60:]] for own, order in zip(first, orders, strict=True)]
    found = evaluate(retriever, task="retrieval", dataset=folder, reranker=reranker["run"], rerank_top=60)
    assert found["ndcg_at_10"] == pytest.approx(mean_ndcg(reranked))
    assert found["before_reranking"]["ndcg_at_10"] == pytest.approx(mean_ndcg(first)) != found["ndcg_at_10"]
    with pytest.raises(UsageError, match=r"--reranker .* doesn't give a pair of texts one score"):
        evaluate("bm25", task="retrieval", dataset=folder, reranker=retriever)


def test_a_rerankers_loss_is_that_of_sentence_transformers(encoder, reranker):
    from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss

    stock, task, rows = cross_encoder(reranker["model"]).eval(), task_class("reranking"), ROWS[:4]
    columns = [[row["anchor"] for row in rows for _ in range(2)], [x for row in rows for x in list(row.values())[1:]]]
    (expected := BinaryCrossEntropyLoss(stock)(columns, torch.tensor([1.0, 0.25] * 4))).backward()
    model = transformers.AutoModelForSequenceClassification.from_pretrained(reranker["model"])
    text_encoder = task.encoder(transformers.AutoTokenizer.from_pretrained(encoder()), model.config, 48)
    examples = text_encoder.encode([Item("", tuple(x.values())) for x in rows], np.float32([1, 0.25] * 4))
    (loss := task.module(model, task.loss).eval()(examples.batch(np.arange(8))) / 8).backward()
    torch.testing.assert_close((loss, gradients(model)), (expected, gradients(stock.model)), atol=1e-5, rtol=1e-4)


def test_a_reranker_resumes_carries_its_head_over_and_is_compared(encoder, reranker, files, tmp_path):
    flags = files | QUICK | {"task": "reranking", "max_seq_length": 48}
    with stopping_at(run := {"checkpoint_dir": tmp_path, "run_name": "run"}, 3), pytest.raises(RunStopped):
        finetune(encoder(), **flags, **run)
    jobs.assert_same_run(finetune(load_checkpoint_dir=tmp_path / "run")["run"], reranker["run"])
    again = finetune(reranker["run"], **flags | {"lr": 0, "epochs": 0.1}, checkpoint_dir=tmp_path)
    assert again["loss"] == pytest.approx(reranker["loss"])
    assert list(compare(encoder(), **flags | {"epochs": 0.2}, seeds=1)[0]["mean"]) == ["accuracy", "mrr", "ndcg"]


@pytest.mark.parametrize("stages", [["zero3"], full(["zero0", "zero1", "zero2_offload"])])
def test_two_ranks_give_the_same_run(encoder, files, settings, tmp_path, stages):
    common = QUICK | {"dropout": 0, "checkpoint_dir": tmp_path}
    cases = {
        "taught": files | PROMPTS | {"task": "embedding", "matryoshka": "8"},
        "reranking": files | {"task": "reranking"},
        "weighted": settings("tagging", class_weights="balanced"),
    }
    alone = {name: finetune(encoder(), **flags | common) for name, flags in cases.items()}
    split = common | {"batch_size": 4, "gradient_accumulation_steps": 2}
    runs = [(encoder(), cases[x] | split | {"ds_config": y, "run_name": x + y}) for x in cases for y in stages]
    with forks.ranks(2, finetune_all, runs) as ranks:
        for rank in ranks:
            rank.ends_with(0)
    for name, stage in ((name, stage) for name in cases for stage in stages):
        jobs.assert_same_run(tmp_path / (name + stage), alone[name]["run"], tolerance=5e-5)


def test_balanced_class_weights_are_scikit_learns(encoder, tmp_path):
    from sklearn.utils.class_weight import compute_class_weight

    rows = [{"text": row["anchor"], "label": min(number % 6, 2)} for number, row in enumerate(ROWS[:12])]
    data, settings = write_lines(tmp_path / "rows.jsonl", rows), QUICK | {"lr": 0, "dropout": 0}
    settings |= {"class_weights": "balanced", "checkpoint_dir": tmp_path}
    result = finetune(encoder(), task="classification", dataset=data, validation_dataset=data, **settings)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(result["model"])
    inputs = transformers.AutoTokenizer.from_pretrained(encoder())(
        [x["text"] for x in rows], padding=True, return_tensors="pt"
    )
    labels = np.array([row["label"] for row in rows])
    weights = torch.tensor(compute_class_weight("balanced", classes=np.arange(3), y=labels)).float()
    (loss := torch.nn.functional.cross_entropy(model(**inputs).logits, torch.tensor(labels), weights)).backward()
    (row,), norm = jobs.rows(result["run"]), torch.nn.utils.get_total_norm(gradients(model).values())
    assert [row["loss"], row["grad_norm"]] == pytest.approx([loss.item(), norm.item()], rel=1e-4)


def test_bm25_gives_the_librarys_own_ranking(beir):
    import bm25s

    (folder, passages), index = beir, bm25s.BM25()
    index.index(bm25s.tokenize(passages, show_progress=False), show_progress=False)
    queries = bm25s.tokenize([row["anchor"] for row in ROWS[36:]], return_ids=False, show_progress=False)
    scores = map(index.get_scores, queries)
    rankings = [sorted(np.flatnonzero(own), key=lambda n, own=own: (own[n], f"d{n}"), reverse=True) for own in scores]
    assert evaluate("bm25", task="retrieval", dataset=folder)["ndcg_at_10"] == pytest.approx(mean_ndcg(rankings))
    with pytest.raises(UsageError, match="give --task retrieval"):
        evaluate("bm25", dataset=folder)


def test_mined_negatives_are_the_nearest_below_the_margin(retriever, beir, tmp_path, monkeypatch):
    monkeypatch.setattr("pretrain.inference.mining._MOST_QUERIES", 5)
    model, (folder, passages), output = sentence_transformer(retriever), beir, tmp_path / "mined.jsonl"
    pairs = [{"anchor": ROWS[number % 9]["anchor"], "positive": passages[number]} for number in range(18)]
    data = write_lines(tmp_path / "pairs.jsonl", pairs)
    result = mine(retriever, dataset=data, corpus=folder, negatives=3, margin=0.002, output=output)
    cosines = model.encode_query([pair["anchor"] for pair in pairs]) @ model.encode_document(passages).T
    for number, (row, own) in enumerate(zip(records(output), cosines, strict=True)):
        allowed = [
            n for n in np.argsort(-own) if own[n] < own[number] - 0.002 and n not in (number % 9, number % 9 + 9)
        ]
        assert row == pairs[number] | {"negatives": [passages[n] for n in allowed[:3]]}
    assert result["rows"] == 18 and 30 < result["negatives"] == sum(len(row["negatives"]) for row in records(output))


def test_bm25_mines_a_beir_folders_training_queries_and_a_teacher_scores_them(encoder, reranker, beir, tmp_path):
    output, stock = tmp_path / "mined.jsonl", cross_encoder(reranker["model"])
    assert (
        mine("bm25", dataset=beir[0], teacher=reranker["run"], negatives=2, margin=0, output=output)["passages"] == 96
    )
    rows = records(output)
    assert [row["anchor"] for row in rows] == [row["anchor"] for row in ROWS[:36]]
    for row in rows:
        expected = stock.predict([(row["anchor"], text) for text in (row["positive"], *row["negatives"])])
        assert row["scores"] == pytest.approx(expected, abs=1e-5) and all(expected[1:] < expected[0])
    assert sum(len(row["negatives"]) for row in rows) > 40
    for task in ("embedding", "reranking"):
        assert finetune(
            encoder(), task=task, dataset=output, **QUICK, validation_fraction=0.3, checkpoint_dir=tmp_path
        )["mrr"]
    with pytest.raises(UsageError, match="is also read"):
        mine("bm25", dataset=output, output=output)


@pytest.fixture
def streaming(monkeypatch):
    def start():
        monkeypatch.setattr(PairReader, "rows_in_memory", 12)
        monkeypatch.setattr(dataset, "_ROWS_A_BLOCK", 7)

    return start


def test_streamed_pairs_give_the_same_run_and_a_resume_reads_only_the_first(
    encoder, files, streaming, tmp_path, monkeypatch
):
    flags = (
        files | QUICK | PROMPTS | {"task": "embedding", "epochs": 2, "max_seq_length": 10, "checkpoint_dir": tmp_path}
    )
    whole = finetune(encoder(), **flags)
    streaming()
    with stopping_at(flags | {"run_name": "run"}, 4), pytest.raises(RunStopped):
        finetune(encoder(), **flags, run_name="run")
    monkeypatch.delattr(dataset.LaterRows, "blocks")
    streamed = finetune(load_checkpoint_dir=tmp_path / "run")
    jobs.assert_same_run(streamed["run"], whole["run"])
    assert streamed["truncated"] == whole["truncated"] > 0


def test_streamed_rows_are_checked_and_kept_apart_from_the_held_out_ones(encoder, streaming, tmp_path):
    streaming()
    _, text_encoder = bi_encoder(encoder())

    def cached(rows):
        flags = LabelledFlags(dataset=str(write_lines(tmp_path / "rows.jsonl", rows)), validation_fraction=0.3)
        return cached_rows(task_class("embedding").read(flags), text_encoder, tmp_path)

    later = [row | {"anchor": f"{row['anchor']} old", "negative": ROWS[n - 1]["anchor"]} for n, row in enumerate(ROWS)]
    rows, data, _ = cached([*ROWS[:12], *later, *({**ROWS[30], "positive": row["negative"]} for row in ROWS[:12])])
    held = text_encoder.token_rows(data.validation)
    texts = [{x.tobytes() for row in range(len(side.lengths)) for x in side.texts(row)} for side in (rows, held)]
    assert texts[0].isdisjoint(texts[1]) and len(rows.lengths) + len(held.lengths) + data.skipped == 72 and data.skipped
    pairs = [{"anchor": row["anchor"], "positive": row["positive"], "label": "same"} for row in ROWS]
    with pytest.raises(UsageError, match="line 49: the pairs have different labels"):
        cached([*pairs, pairs[0] | {"label": "other"}])
    assert not list(tmp_path.glob("tokens/.*.partial"))
