"""A model that the packed path can't be trusted with is run by its stock class."""

import csv
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from pretrain import UsageError, embed, files, finetune
from pretrain.commands.runs import export
from pretrain.experiment.directory import RunDirectory
from pretrain.model.architectures import architecture_of
from pretrain.model.loading import model_init
from pretrain.model.loading.pretrained import StoredModel
from pretrain.train import train
from tests import jobs
from tests.tasks.test_evaluations import TEXTS, write_lines

FULL = pytest.mark.full
SHORT_RUN = {"dataset": "sample", "num_iterations": 1, "max_validation_documents": 4, "dtype": "fp32"}


def with_keys(source, folder, **keys):
    shutil.copytree(source, folder)
    files.write_json(folder / "config.json", files.read_json(folder / "config.json") | keys)
    return folder


@torch.no_grad()
def assert_stock_vectors(folder, tmp_path, texts=("a", "cat", *TEXTS[:9]), **flags):
    tokenizer, model = (x.from_pretrained(folder) for x in (transformers.AutoTokenizer, transformers.AutoModel))
    expected = [model(tokenizer.encode(text, return_tensors="pt"))[0][0].mean(0) for text in texts]
    data = write_lines(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    embed(folder, dataset=data, output=tmp_path / "out.npy", **flags)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), np.stack(expected), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("modernbert", {"is_causal": True, "local_attention": 12}),
        ("bert", {"is_causal": True}),
        ("gpt2", {"is_causal": False}),
        ("bert", {"position_embedding_type": "relative_key"}),
        ("roberta", {"a_key_of_next_year": 3}),
    ],
)
def test_an_unknown_key_means_the_stock_path(encoder, tmp_path, kind, keys):
    folder = with_keys(encoder(kind), tmp_path / "model", **keys)
    assert architecture_of(StoredModel(str(encoder(kind))).config)
    assert architecture_of(StoredModel(str(folder)).config) is None
    assert_stock_vectors(folder, tmp_path)


@pytest.mark.parametrize("kind", ["bert", "roberta", "modernbert-mean", "gpt2"])
def test_the_usual_keys_and_heads_keep_the_packed_path(encoder, tmp_path, kind):
    keys = {"position_embedding_type": "absolute", "gradient_checkpointing": True, "_num_labels": 2, "alibi": False}
    stored = StoredModel(str(with_keys(encoder(kind), tmp_path / "model", **keys)))
    for head in (
        "",
        "ForSequenceClassification",
        "ForTokenClassification",
        "ForCausalLM" if kind == "gpt2" else "ForMaskedLM",
    ):
        stored.settle_path(f"AutoModel{head}")
        assert architecture_of(stored.config), head


def test_a_model_whose_first_batch_differs_takes_the_stock_path(encoder, settings, tmp_path, monkeypatch):
    """As if a release of transformers had changed a layer."""
    layer = transformers.models.bert.modeling_bert.BertOutput
    forward = layer.forward
    monkeypatch.setattr(layer, "forward", lambda *arguments: forward(*arguments).tanh())
    assert_stock_vectors(encoder(), tmp_path)
    pretrained = train(init_from=encoder(), **SHORT_RUN, checkpoint_dir=tmp_path)
    for run in (pretrained, tmp_path / finetune(encoder(), **settings(epochs=0.1), checkpoint_dir=tmp_path)["run"]):
        assert architecture_of(model_init.from_run(RunDirectory(run)).config) is None
        assert not any(key.startswith("pretrain") for key in files.read_json(run / "model" / "config.json"))


def test_a_run_keeps_the_packed_path_that_it_began_on(encoder, tmp_path):
    run = train(init_from=encoder(), **SHORT_RUN, checkpoint_dir=tmp_path)
    files.write_json(run / "model_config.json", files.read_json(run / "model_config.json") | {"a_key_of_next_year": 3})
    assert architecture_of(model_init.from_run(RunDirectory(run)).config)


@FULL
def test_a_gpt2_with_an_unknown_key_trains_as_one_without(encoder, tmp_path):
    models = (encoder("gpt2"), with_keys(encoder("gpt2"), tmp_path / "model", a_key_of_next_year=3))
    runs = [train(init_from=x, **SHORT_RUN, arch="gpt2", dropout=0, checkpoint_dir=tmp_path) for x in models]
    assert jobs.column(runs[1], "val_loss") == pytest.approx(jobs.column(runs[0], "val_loss"), rel=1e-5)


def test_models_that_the_stock_class_gets_wrong_are_refused(encoder, tmp_path):
    relative = with_keys(encoder(), tmp_path / "relative", position_embedding_type="relative_key")
    table = {"bert.encoder.layer.0.attention.self.distance_embedding.weight": torch.ones(127, 16)}
    save_file(load_file(relative / "model.safetensors") | table, relative / "model.safetensors")
    seeing = with_keys(encoder("gpt2"), tmp_path / "seeing", is_causal=False)
    for model, message in ((relative, "has relative position weights"), (seeing, "has is_causal false")):
        with pytest.raises(UsageError, match=message):
            train(init_from=model, **SHORT_RUN, checkpoint_dir=tmp_path / "runs")
    assert not list(tmp_path.glob("runs/*"))


def test_deberta_v3_takes_texts_past_its_configs_length(encoder, tmp_path):
    keys = {"relative_attention": True, "position_biased_input": False, "position_buckets": 16, "pos_att_type": ["c2p"]}
    folder = with_keys(encoder("deberta-v2"), tmp_path / "model", **keys)
    transformers.AutoModelForMaskedLM.from_pretrained(folder).save_pretrained(folder)
    assert_stock_vectors(folder, tmp_path, ["a cat " * 300 + "rome"], max_seq_length=1024)
    with pytest.raises(UsageError, match="give 64 or less"):
        StoredModel(str(encoder("deberta-v2"))).max_length(65)


def test_a_pretraining_runs_dropout_and_length_dont_reach_fine_tuning(encoder, settings, tmp_path):
    source = with_keys(encoder(), tmp_path / "source", hidden_dropout_prob=0.2)
    run = train(init_from=source, **SHORT_RUN, recipe="fast", max_seq_length=16, checkpoint_dir=tmp_path)
    assert files.read_json(run / "model_config.json")["hidden_dropout_prob"] == 0
    shutil.rmtree(source)
    export(str(run), output=str(tmp_path / "exported"))
    config = transformers.AutoConfig.from_pretrained(tmp_path / "exported")
    assert (config.hidden_dropout_prob, config.attention_probs_dropout_prob) == (0.2, 0.1)
    tuned = finetune(run, **settings(epochs=0.1), checkpoint_dir=tmp_path)["run"]
    flags = files.read_json(tmp_path / tuned / "hparams.json")
    assert (flags["dropout"], flags["max_seq_length"]) == (0.2, 64)


@FULL
def test_a_new_model_of_the_fast_recipe_has_its_architectures_dropout(tmp_path):
    run = train(**jobs.tiny(tmp_path, recipe="fast", arch="bert", dropout=None, num_iterations=1))
    assert files.read_json(run / "model" / "config.json")["hidden_dropout_prob"] == 0.1


@FULL
def test_a_causal_encoder_is_fine_tuned_as_its_stock_class_reads_each_text(encoder, settings, data, tmp_path):
    source = with_keys(encoder("modernbert-mean"), tmp_path / "source", is_causal=True)
    result = finetune(source, **settings(), checkpoint_dir=tmp_path)
    pipeline = transformers.pipeline("text-classification", result["model"], top_k=None, device="cpu")
    with (data / "test.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    right = [x["score"] for row in rows for x in pipeline([row["text"]])[0] if x["label"] == row["label"]]
    assert result["loss"] == pytest.approx(-np.log(right).mean(), abs=1e-5)
