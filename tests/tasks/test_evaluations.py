"""Each evaluation is compared with stock transformers, run on one text at a time."""

import csv
import json
import math
import random
import shutil
import statistics

import numpy as np
import pytest
import torch
import transformers

from pretrain import UsageError
from pretrain.commands.inference import evaluate
from pretrain.inference.evaluation.retrieval import TopDocuments, ndcg, recall
from pretrain.inference.likelihood import SentenceScorer
from pretrain.model.loading.pretrained import StoredModel
from tests.tasks.conftest import labelled_rows

TEXTS = list(dict.fromkeys(text for text, _ in labelled_rows(400, "evaluation")))


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@torch.no_grad()
def stock_likelihoods(folder, texts):
    tokenizer, is_causal = transformers.AutoTokenizer.from_pretrained(folder), folder.name.startswith("gpt2")
    auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForMaskedLM
    model = auto.from_pretrained(folder)
    for text in texts:
        ids = torch.tensor(tokenizer.encode(text))
        if is_causal:
            yield -model(ids[None, :-1], labels=ids[None, :-1]).loss.item() * (len(ids) - 2)
            continue
        is_masked = torch.eye(len(ids), dtype=torch.bool)[1:-1]
        copies, labels = torch.where(is_masked, tokenizer.mask_token_id, ids), torch.where(is_masked, ids, -100)
        yield -model(copies, labels=labels).loss.item() * len(copies)


@torch.no_grad()
def stock_vectors(folder, texts, pool=lambda states: states.mean(0), **options):
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(folder),
        transformers.AutoModel.from_pretrained(folder),
    )
    vectors = [pool(model(tokenizer.encode(text, return_tensors="pt", **options))[0][0]) for text in texts]
    return torch.nn.functional.normalize(torch.stack(vectors).double())


@pytest.mark.parametrize("kind", ["roberta", "modernbert", "gpt2", "distilbert"])
def test_sentences_get_the_stock_models_likelihood(encoder, kind):
    texts = TEXTS[:50]  # several batches for a masked model
    found = SentenceScorer(StoredModel(str(encoder(kind))), [("", text) for text in texts], None).log_likelihoods("cpu")
    assert found == pytest.approx(list(stock_likelihoods(encoder(kind), texts)), rel=1e-5)


def test_minimal_pairs_by_paradigm_with_ties_as_wrong(encoder, tmp_path, capsys, log):
    ordered = [text for _, text in sorted(zip(stock_likelihoods(encoder(), TEXTS[:8]), TEXTS, strict=False))]
    right = [{"sentence_good": ordered[n + 4], "sentence_bad": ordered[n]} for n in range(4)]
    wrong = {"sentence_good": ordered[0], "sentence_bad": ordered[7]}
    tied = {"sentence_good": "the cat", "sentence_bad": "the  cat"}
    write_lines(tmp_path / "a.jsonl", [pair | {"UID": "island"} for pair in (*right[:3], wrong)])
    write_lines(tmp_path / "unnamed.jsonl", [right[3], tied])
    scores = evaluate(str(encoder()), task="minimal_pairs", dataset=tmp_path)
    assert scores == {"accuracy": 4 / 6, "pairs": 6, "paradigms": {"island": 0.75, "unnamed": 0.5}}
    assert json.loads(capsys.readouterr().out) == scores
    assert any("1 pair(s) are tied" in line and "unnamed.jsonl, line 2" in line for line in log)


@pytest.fixture
def scored_pairs(tmp_path):
    rows = [(TEXTS[n], TEXTS[n + 30], n * 7 % 6 / 2) for n in range(30)]
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("sentence1", "sentence2", "score"), *rows])
    return tmp_path / "pairs.csv", rows


def stock_spearman(folder, rows, **options):
    first, second, scores = zip(*rows, strict=True)
    cosines = (stock_vectors(folder, first, **options) * stock_vectors(folder, second, **options)).sum(1).tolist()

    def ranks(values):
        return [sum(x < value for x in values) + values.count(value) / 2 for value in values]

    return statistics.correlation(ranks([round(x, 10) for x in cosines]), ranks(scores))


def test_similarity(encoder, scored_pairs):
    scores = evaluate(str(encoder()), task="similarity", dataset=scored_pairs[0])
    assert scores == {"spearman": pytest.approx(stock_spearman(encoder(), scored_pairs[1])), "pairs": 30}


def sentence_transformer(source, folder, pooling, last_module="Normalize"):
    shutil.copytree(source, folder)
    paths = {"Transformer": "", "Pooling": "1_Pooling", last_module: "2"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in paths.items()]
    write_lines(folder / "modules.json", [modules])
    write_lines(folder / "1_Pooling" / "config.json", [pooling])
    write_lines(folder / "sentence_bert_config.json", [{"max_seq_length": 6}])
    return str(folder)


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda states: states[0]),
        ({"pooling_mode": "max"}, lambda states: states.amax(0)),
        ({"pooling_mode_lasttoken": True}, lambda states: states[-1]),
    ],
)
def test_a_sentence_transformers_pooling_and_length_are_followed(encoder, scored_pairs, tmp_path, pooling, pool):
    model = sentence_transformer(encoder(), tmp_path / "model", pooling)
    expected = stock_spearman(encoder(), scored_pairs[1], pool=pool, truncation=True, max_length=6)
    assert evaluate(model, task="similarity", dataset=scored_pairs[0])["spearman"] == pytest.approx(expected)


def beir(folder, corpus=None, queries=None, qrels="q\t1\t1\n"):
    write_lines(folder / "corpus.jsonl", corpus or [{"_id": 1, "text": "a cat"}, {"_id": "01", "text": "a dog"}])
    write_lines(folder / "queries.jsonl", queries or [{"_id": "q", "text": "cat"}])
    (folder / "qrels").mkdir()
    (folder / "qrels" / "test.tsv").write_text(f"query-id\tcorpus-id\tscore\n{qrels}")
    return folder


def test_retrieval_over_several_chunks(encoder, tmp_path):
    draw, texts = random.Random(0), TEXTS[:300]
    corpus = [{"_id": f"{n:04}", "title": "old" * (n % 2), "text": text} for n, text in enumerate(texts)]
    queries = [{"_id": n, "text": text} for n, text in enumerate(TEXTS[300:306])]
    documents = stock_vectors(encoder(), [f"{x['title']} {x['text']}" for x in corpus])
    lines, ndcgs, recalls = [], [], []
    for number, query in enumerate(stock_vectors(encoder(), TEXTS[300:305])):
        order = (documents @ query).argsort(descending=True).tolist()
        grades = {rank: draw.randint(1, 3) for rank in [*draw.sample(range(12), 4), *draw.sample(range(90, 110), 8)]}
        lines += [f"{number}\t{order[rank]:04}\t{grade}\n" for rank, grade in (grades | {50: 0}).items()]
        ideal = sum(x / math.log2(n + 2) for n, x in enumerate(sorted(grades.values(), reverse=True)[:10]))
        ndcgs.append(sum(x / math.log2(rank + 2) for rank, x in grades.items() if rank < 10) / ideal)
        recalls.append(sum(rank < 100 for rank in grades) / 12)
    beir(tmp_path, corpus, queries, "".join(lines))
    (tmp_path / "qrels" / "train.tsv").write_text("query-id\tcorpus-id\tscore\n5\t0007\t1\n")
    expected = {"ndcg_at_10": np.mean(ndcgs), "recall_at_100": np.mean(recalls), "queries": 5, "documents": 300}
    assert evaluate(str(encoder()), task="retrieval", dataset=tmp_path) == pytest.approx(expected)
    assert evaluate(str(encoder()), task="retrieval", dataset=tmp_path / "qrels" / "train.tsv")["queries"] == 1


def test_ties_and_grades_follow_trec_eval():
    top = TopDocuments(1, 3)
    top.add(["10", "a", "9"], np.array([[0.5, 0.1, 0.5]]))
    top.add(["2", "1", "b"], np.array([[0.5, 0.5, 0.2]]))
    assert top.rankings() == [["9", "2", "10"]]
    assert ndcg(["a", "b"], {"a": -1, "b": 2}, 10) == pytest.approx(1 / math.log2(3))
    assert (ndcg(["a"], {"a": 0}, 10), recall(["a"], {"a": 0})) == (0, 0)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"qrels": "q\t001\t1\n"}, r"test.tsv, line 2: the document '001' is not in .*corpus.jsonl"),
        ({"qrels": "q\t1\t1\nr\t1\t1\n"}, r"line 3: the query 'r' is not in .*queries.jsonl"),
        ({"qrels": "q\t1\t0.5\n"}, "'0.5' is not a whole number"),
        ({"qrels": "q\t1\t1\nq\t1\t2\n"}, "another score"),
        ({"qrels": "q\t1\t0\n"}, "marks no document as relevant"),
        ({"corpus": [{"_id": 1, "text": "a"}, {"_id": "1", "text": "b"}]}, "line 2: an earlier row has the _id '1'"),
        ({"corpus": [{"_id": 1, "body": "a"}]}, "has no column 'text'"),
        ({"queries": [{"_id": "q", "text": ""}]}, "has no text"),
    ],
)
def test_bad_retrieval_data_is_refused_before_the_model_is_looked_for(tmp_path, parts, message):
    with pytest.raises(UsageError, match=message):
        evaluate("./nowhere", task="retrieval", dataset=beir(tmp_path, **parts))


@pytest.mark.parametrize(
    ("flags", "content", "message"),
    [
        ({"task": "retrieval"}, "a,b\n", "is not a folder; give a folder with corpus.jsonl"),
        ({"task": "retrieval", "label_column": "a"}, "", "takes no --label_column"),
        ({"task": "minimal_pairs"}, "good,bad\na,b\n", "no column 'sentence_good'"),
        ({"task": "minimal_pairs"}, "sentence_good,sentence_bad\na cat,\n", "line 2: the pair has no bad sentence"),
        ({"task": "minimal_pairs"}, "sentence_good,sentence_bad\n", "holds no pairs"),
        ({"task": "similarity"}, "text1,text2,score\na,b,1\nc,d,1.0\n", "every score is 1"),
        ({"task": "similarity"}, "text1,text2,score\na,b,1\nc,d,high\n", "line 3: the score 'high' is not a number"),
        ({"task": "similarity"}, "text,score\na,1\nc,2\n", "--text_pair_column"),
        ({"label_column": "score"}, "", "need a --task"),
    ],
)
def test_bad_tables_are_refused_before_the_model_is_looked_for(tmp_path, flags, content, message):
    (tmp_path / "rows.csv").write_text(content)
    with pytest.raises(UsageError, match=message):
        evaluate("./nowhere", dataset=tmp_path / "rows.csv", **flags)


def test_models_that_cant_be_scored_are_refused(encoder, scored_pairs, tmp_path):
    pairs = write_lines(tmp_path / "long.jsonl", [{"sentence_good": "cat " * 63, "sentence_bad": "a cat"}])
    with pytest.raises(UsageError, match="line 1: a sentence has 65 tokens, but the limit is 64"):
        evaluate(str(encoder()), task="minimal_pairs", dataset=pairs)
    headless = shutil.copytree(encoder(), tmp_path / "headless")
    transformers.AutoModel.from_pretrained(encoder()).save_pretrained(headless)
    with pytest.raises(UsageError, match="is a BertModel, which has no language-model head"):
        evaluate(str(headless), task="minimal_pairs", dataset=pairs)
    dense = sentence_transformer(encoder(), tmp_path / "dense", {"pooling_mode": "mean"}, "Dense")
    with pytest.raises(UsageError, match=r"can't be loaded .*give a whole copy"):
        evaluate(dense, task="similarity", dataset=scored_pairs[0])
    with pytest.raises(UsageError, match="--dataset is missing"):
        evaluate(dense, task="similarity")
