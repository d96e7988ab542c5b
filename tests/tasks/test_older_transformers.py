"""Exports give the same ids and logits under transformers 4.57, which is installed into a folder of its own."""

import os
import subprocess
import sys

import pytest
import torch
import transformers

from pretrain import files, finetune
from pretrain.commands.data import tokenizer as train_tokenizer
from pretrain.config.checks import architecture_names
from pretrain.data.tokenization import load_tokenizer, save_tokenizer
from pretrain.train import train
from tests.jobs import tiny
from tests.tasks import stock_outputs
from tests.tasks.test_evaluations import TEXTS, write_lines
from tests.tasks.test_stock_path import SHORT_RUN, with_keys

OLDER = ("transformers==4.57.6", "tokenizers==0.22.2", "huggingface_hub==0.36.0")
KINDS = ("bpe", "wordpiece", "unigram")
ROPE = {
    kind: {"rope_type": "default", "rope_theta": base}
    for kind, base in (("sliding_attention", 30.0), ("full_attention", 500.0))
}


@pytest.fixture(scope="module")
def assert_same_under_both(tmp_path_factory):
    packages = tmp_path_factory.mktemp("older")
    options = ["--quiet", "--no-deps", "--no-compile", "--target", packages]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *OLDER], check=True)

    def compare(folders):
        command = [sys.executable, stock_outputs.__file__, packages / "outputs.pt", *folders]
        subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(packages)})
        version, older = torch.load(packages / "outputs.pt")
        assert version.startswith("4.57")
        for folder, found in zip(folders, older, strict=True):
            expected = stock_outputs.outputs(folder)
            logits = [outputs.pop("logits", None) for outputs in (found, expected)]
            assert found == expected, folder
            torch.testing.assert_close(*logits, atol=1e-5, rtol=1e-4, msg=lambda text, x=folder: f"{x}: {text}")

    return compare


def adapted_modernbert(encoder, tmp_path):
    keys = {"rope_parameters": ROPE, "local_attention": 16}
    source = with_keys(encoder("modernbert"), tmp_path / "source", **keys)
    return train(init_from=source, **SHORT_RUN, checkpoint_dir=tmp_path) / "model"


def test_an_export_has_the_older_names(encoder, tmp_path):
    model = adapted_modernbert(encoder, tmp_path)
    config = files.read_json(model / "config.json")
    assert (config["local_rope_theta"], config["global_rope_theta"]) == (30, 500)
    assert transformers.AutoConfig.from_pretrained(model).rope_parameters == ROPE
    assert files.read_json(model / "tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"


@pytest.mark.full
def test_each_architecture_and_kind_of_tokenizer(assert_same_under_both, encoder, tmp_path):
    runs = [
        train(**tiny(tmp_path, arch + kind, arch=arch, new_tokenizer=kind, num_iterations=1, num_layers=4))
        for arch in architecture_names()
        for kind in KINDS
        if arch != "eurobert"  # which 4.57 lacks
    ]
    folders = [*(run / "model" for run in runs), runs[0] / "tokenizer", adapted_modernbert(encoder, tmp_path)]
    alternating = with_keys(folders[-1], tmp_path / "alternating", layer_types=["full_attention"] * 2)
    flags = {"extend_positions": True, "max_seq_length": 256, "add_tokens": 9}
    folders.append(train(init_from=alternating, **SHORT_RUN, **flags, checkpoint_dir=tmp_path) / "model")
    train_tokenizer(dataset="sample", output=str(tmp_path / "alone"), kind="unigram", vocab_size=300)
    own = load_tokenizer(str(tmp_path / "alone"))
    own.add_special_tokens({"extra_special_tokens": ["<gene>"]})
    save_tokenizer(own, tmp_path / "extra")
    assert_same_under_both([*folders, tmp_path / "alone", tmp_path / "extra"])


@pytest.mark.full
def test_fine_tuned_models(assert_same_under_both, encoder, settings, tagger, classifier, tmp_path):
    source = adapted_modernbert(encoder, tmp_path)
    rows = write_lines(tmp_path / "rows.jsonl", [{"text": text, "summary": "a cat"} for text in TEXTS[:8]])
    summaries = {"task": "abstractive_summary", "dataset": rows, "validation_dataset": rows, "max_summary_length": 4}
    cases = [(source, settings()), (source, settings() | summaries), (encoder(), settings() | summaries)]
    cases += [(encoder(kind), settings()) for kind in ("llama", "distilbert")]
    results = [finetune(model, **flags | {"epochs": 0.1}, checkpoint_dir=tmp_path) for model, flags in cases]
    assert_same_under_both([tmp_path / result["model"] for result in (tagger, classifier, *results)])


@pytest.mark.full
@pytest.mark.hub
def test_published_tokenizers(assert_same_under_both, tmp_path):
    names = ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "google-bert/bert-base-uncased"]
    names += ["openai-community/gpt2", "google-t5/t5-small"]
    for name in names:
        save_tokenizer(load_tokenizer(name), tmp_path / name)
    assert_same_under_both([tmp_path / name for name in names])
