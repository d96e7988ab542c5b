"""A sentence-transformers model gives the vectors of `SentenceTransformer.encode`, and exports keep its settings."""

import os

import numpy as np
import pytest
import transformers
from huggingface_hub import constants
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Normalize, Pooling, Transformer

from pretrain import UsageError, embed, files, finetune, predict
from pretrain.commands.inference import evaluate
from pretrain.commands.runs import export
from pretrain.data.labelled.contrastive import ContrastiveEncoder
from pretrain.data.labelled.items import Item
from pretrain.inference.evaluation.retrieval import ndcg
from pretrain.inference.sentence_vectors import SentenceEncoder
from pretrain.inference.untrained import UntrainedModel
from pretrain.model.loading.pretrained import StoredModel
from pretrain.model.loading.vector_settings import vector_settings
from pretrain.train import train
from tests.tasks.test_evaluations import TEXTS, beir, write_lines
from tests.tasks.test_predict_embed import records
from tests.test_hub import server  # noqa: F401

FULL = pytest.mark.full
SOME = [*TEXTS[:6], "We saw a CAT " * 30 + "too"]
PROMPTS = {"query": "we like ", "document": "near old rome ", "other": "a dog "}
STATED = {"prompts": PROMPTS, "default_prompt_name": "other", "truncate_dim": 20}


def saved(source, folder, pooling="mean", more=(), include_prompt=True, **options):
    modules = [Transformer(str(source), max_seq_length=24), Pooling(32, pooling, include_prompt), *more]
    SentenceTransformer(modules=modules, device="cpu", **options).save(str(folder), create_model_card=False)
    return str(folder)


def stock(folder):
    return SentenceTransformer(str(folder), device="cpu")


def assert_own_vectors(model, tmp_path):
    data, expected = write_lines(tmp_path / "texts.jsonl", [{"text": text} for text in SOME]), stock(model).encode(SOME)
    result = embed(model, dataset=data, output=tmp_path / "out.npy")
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-5)
    assert result["shape"] == list(expected.shape) and result["truncated"] >= 1
    predict(model, dataset=data, output=tmp_path / "out.jsonl")
    np.testing.assert_allclose([x["embedding"] for x in records(tmp_path / "out.jsonl")], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("roberta", lambda: STATED | {"more": [Normalize()]}),
        ("bert", lambda: STATED | {"more": [Dense(32, 24), Normalize()]}),
        pytest.param("bert", lambda: STATED | {"include_prompt": False}, marks=FULL),
        pytest.param("bert", lambda: {"pooling": ("mean", "cls"), "more": [LayerNorm(64)]}, marks=FULL),
        pytest.param("gpt2", lambda: {"pooling": "weightedmean"}, marks=FULL),
        pytest.param("t5", dict, marks=FULL),
        pytest.param("llama", lambda: {"pooling": "lasttoken"}, marks=FULL),
    ],
)
def test_embed_and_predict_give_the_models_own_vectors(encoder, tmp_path, kind, options):
    assert_own_vectors(saved(encoder(kind), tmp_path / "model", **options()), tmp_path)


@FULL
def test_the_random_baseline_of_a_model_with_a_dense_layer_is_untrained(encoder, tmp_path):
    folder, items = saved(encoder(), tmp_path / "model", more=[Dense(32, 8)]), [Item("", ("a cat",))]
    models = (StoredModel(folder), UntrainedModel(folder, 1), UntrainedModel(folder, 2))
    assert len({SentenceEncoder(x, "cpu", vector_settings(x, None))(items).tobytes() for x in models}) == 3


def test_an_early_releases_settings_file_is_read(encoder, tmp_path):
    model = saved(encoder("roberta"), tmp_path / "model")
    (tmp_path / "model" / "sentence_bert_config.json").unlink()
    files.write_json(tmp_path / "model" / "sentence_roberta_config.json", {"max_seq_length": 9, "do_lower_case": True})
    assert stock(model).max_seq_length == 9
    assert_own_vectors(model, tmp_path)


def test_a_hub_model_gets_the_mean_only_if_the_hub_says_that_it_has_no_pooling(encoder, server, monkeypatch):  # noqa: F811
    """A mirror answers 404 without saying that it is the file that is missing."""
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", os.environ["HF_ENDPOINT"] + "/{repo_id}/{filename}")
    stored = StoredModel(str(encoder()))
    stored.location = "someone/model"
    assert vector_settings(stored, None).pooling == "mean" and "/someone/model/modules.json" in server.paths
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(UsageError, match=r"modules\.json .*give the model as a folder"):
        vector_settings(stored, None)


def test_a_module_with_code_of_its_own_is_refused(encoder, tmp_path):
    model = saved(encoder(), tmp_path / "model")
    modules = files.read_json(tmp_path / "model" / "modules.json")
    files.write_json(tmp_path / "model" / "modules.json", [modules[0], modules[1] | {"type": "custom.Pooling"}])
    with pytest.raises(UsageError, match=r"needs the code of custom\.Pooling"):
        embed(model, dataset=write_lines(tmp_path / "a.jsonl", [{"text": "a"}]), output=tmp_path / "out.npy")


@pytest.mark.parametrize(
    ("options", "document_prompt"),
    [
        (lambda: STATED, "document"),
        (lambda: {"prompts": {"query": "we ", "passage": "old old "}, "similarity_fn_name": "dot"}, "passage"),
        pytest.param(lambda: STATED | {"more": [Dense(32, 24)]}, "document", marks=FULL),
        pytest.param(lambda: {"similarity_fn_name": "manhattan"}, "document", marks=FULL),
    ],
)
def test_retrieval_uses_the_stored_prompts_and_similarity(encoder, tmp_path, options, document_prompt):
    folder, queries, documents = saved(encoder(), tmp_path / "model", **options()), TEXTS[:8], TEXTS[8:68]
    model = stock(folder)
    scores = model.similarity(model.encode_query(queries), model.encode(documents, prompt_name=document_prompt))
    best = scores.argsort(descending=True)[:, :5].tolist()
    qrels = "".join(f"q{n}\t{id_}\t{5 - rank}\n" for n, ids in enumerate(best) for rank, id_ in enumerate(ids))
    corpus = [{"_id": n, "text": text} for n, text in enumerate(documents)]
    data = beir(tmp_path / "data", corpus, [{"_id": f"q{n}", "text": x} for n, x in enumerate(queries)], qrels)
    assert evaluate(folder, task="retrieval", dataset=data)["ndcg_at_10"] == pytest.approx(1)
    assert evaluate(str(encoder()), task="retrieval", dataset=data)["ndcg_at_10"] < 0.97


def test_a_querys_own_document_counts_only_if_it_is_relevant(encoder, tmp_path):
    corpus = [{"_id": "q", "text": "a cat"}, {"_id": "r", "text": "rice soup"}, {"_id": "copy", "text": "a  cat"}]
    data = beir(tmp_path, corpus, corpus[:2], "q\tcopy\t1\nq\tq\t0\nr\tr\t1\n")
    assert evaluate(str(encoder()), task="retrieval", dataset=data)["ndcg_at_10"] == 1


def test_a_document_that_the_corpus_lacks_counts_as_not_found(encoder, tmp_path, log):
    data = beir(tmp_path, queries=[{"_id": "q", "text": "a cat"}], qrels="q\t1\t1\nq\tgone\t1\n")
    scores = evaluate(str(encoder()), task="retrieval", dataset=data)
    assert scores["ndcg_at_10"] == ndcg(["1"], {"1": 1, "gone": 1}, 10) < 1
    assert (scores["recall_at_100"], scores["missing_documents"]) == (0.5, 1)
    assert any("'gone'" in line and "line 3" in line for line in log)


def test_a_cross_encoder_is_not_scored_as_an_embedding_model(encoder, classifier, tmp_path):
    reranker = CrossEncoder(str(encoder()), num_labels=1, device="cpu")
    reranker.save(str(tmp_path / "new"), create_model_card=False)
    for part in (reranker.model, reranker.tokenizer):
        part.save_pretrained(tmp_path / "plain")
    data = beir(tmp_path / "data")
    for name in ("new", "plain"):
        with pytest.raises(UsageError, match=r"is a cross-encoder.*`pretrain predict"):
            evaluate(str(tmp_path / name), task="retrieval", dataset=data)
    assert evaluate(classifier["run"], task="retrieval", dataset=data)["queries"] == 1


def test_fine_tuning_trains_with_the_prompts_and_exports_them(encoder, tmp_path):
    source = saved(encoder("roberta"), tmp_path / "source", more=[Normalize()], **STATED)
    pairs = list(zip(TEXTS[:12], TEXTS[12:24], strict=True))
    data = write_lines(tmp_path / "pairs.jsonl", [{"anchor": a, "positive": b} for a, b in pairs])
    flags = {"task": "embedding", "dataset": data, "validation_dataset": data, "epochs": 1, "lr": 0, "dtype": "fp32"}
    result, model = finetune(source, **flags, checkpoint_dir=tmp_path), stock(source)
    scores = 20 * model.similarity(model.encode_query(TEXTS[:12]), model.encode_document(TEXTS[12:24]))
    assert result["loss"] == pytest.approx(-float(scores.log_softmax(1).diagonal().mean()), abs=1e-4)
    export(result["run"], output=str(tmp_path / "exported"))
    exported = stock(tmp_path / "exported")
    assert exported.prompts == PROMPTS
    np.testing.assert_allclose(exported.encode(SOME), model.encode(SOME), atol=1e-5)
    assert_own_vectors(result["model"], tmp_path)
    with pytest.raises(UsageError, match="has a Dense module, which isn't trained here"):
        finetune(saved(encoder(), tmp_path / "dense", more=[Dense(32, 8)]), **flags, checkpoint_dir=tmp_path)


def test_a_documents_crops_get_the_prompts(encoder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder())
    config = transformers.AutoConfig.from_pretrained(encoder())
    examples = ContrastiveEncoder(tokenizer, config, 12, prompts=("we ", "old dog ")).encode([Item("", ("cat " * 30,))])
    batch = examples.batch(np.arange(len(examples)))
    query, document = (tokenizer.decode(x) for x in np.split(batch.ids, np.cumsum(batch.lengths))[:2])
    assert query.startswith("[CLS] we cat") and document.startswith("[CLS] old dog cat") and max(batch.lengths) <= 12


@pytest.mark.parametrize("pooling", ["cls", pytest.param(("mean", "cls"), marks=FULL)])
def test_continued_pretraining_keeps_the_pooling_and_the_prompts(encoder, tmp_path, pooling):
    source = saved(encoder(), tmp_path / "source", pooling, [Normalize()], **STATED)
    flags = {"dataset": "sample", "num_iterations": 1, "lr": 0, "max_seq_length": 16, "max_validation_documents": 4}
    run = train(init_from=source, **flags, dtype="fp32", checkpoint_dir=tmp_path)
    export(str(run), output=str(tmp_path / "exported"))
    np.testing.assert_allclose(stock(tmp_path / "exported").encode(SOME), stock(source).encode(SOME), atol=1e-5)
    assert_own_vectors(str(run / "model"), tmp_path)
