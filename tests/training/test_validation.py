"""Validation, the best model, and going on from another model."""

import shutil

import numpy as np
import pytest
import torch
import transformers

from pretrain import UsageError, files
from pretrain.checkpoint import checkpoints
from pretrain.commands.inference import evaluate
from pretrain.commands.runs import export
from pretrain.data.tokenization import load_tokenizer
from pretrain.train import train
from tests.case_runner import run_case
from tests.jobs import assert_same_run, column, rows, tiny, weights

FROM_THE_MODEL = dict.fromkeys(["new_tokenizer", "vocab_size", "num_layers", "num_heads", "h_dim", "ff_dim", "dropout"])


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "held out.txt"
    path.write_text("\n".join(f"The value of object {x} is not the name of class {x * x}." for x in range(19)))
    return str(path)


@pytest.fixture(scope="module")
def source(tmp_path_factory, held_out):
    return train(**tiny(tmp_path_factory.mktemp("source"), dropout=0.1, eval_every=2, validation_dataset=held_out))


def continued(folder, model, **flags):
    return tiny(folder, **{**FROM_THE_MODEL, "init_from": str(model), **flags})


def test_validating_does_not_change_the_training(source, held_out, tmp_path):
    never = train(**tiny(tmp_path, dropout=0.1, eval_every=0, validation_dataset=held_out))
    assert column(never, "loss") == column(source, "loss")
    assert not rows(never, "val_loss") and not (never / "best").exists()
    assert [row["step"] for row in rows(source, "val_loss")] == [2, 4, 6]


def test_validation_masks_do_not_follow_the_seed_or_the_mask_rate(source, held_out, tmp_path):
    other = train(**continued(tmp_path, source, validation_dataset=held_out, seed=7, mask_prob=0.5, num_iterations=1))
    first = rows(other, "val_loss")[0]
    assert first == rows(source, "val_loss")[-1] | {"step": 0}
    scores = evaluate(str(source), dataset=held_out)
    assert (scores["loss"], scores["accuracy"]) == pytest.approx((first["val_loss"], first["val_accuracy"]), abs=1e-6)
    assert scores["perplexity"] == pytest.approx(np.exp(scores["loss"]))


def test_patience_and_the_best_model_survive_a_resume_and_pruning(held_out, tmp_path, log):
    flags = {"eval_every": 1, "patience": 3, "checkpoint_every": 1, "keep_checkpoints": 1, "num_iterations": 50}
    assert run_case(tiny(tmp_path, **flags, validation_dataset=held_out, stop_at=2))[0] == 143
    run = tmp_path / "run"
    export(str(run), output=str(tmp_path / "step2"), step="2")
    assert run_case({"load_checkpoint_dir": str(run), "lr": 0, "stop_at": 4})[0] == 143
    train(load_checkpoint_dir=run)
    assert checkpoints.kept_steps(run) == [2, 5] and "--patience 3" in log[-1]
    assert "for 2 steps" in (run / "best" / "README.md").read_text()
    torch.testing.assert_close(weights(run / "best"), weights(tmp_path / "step2"), atol=0, rtol=0)
    train(load_checkpoint_dir=run)
    assert "already finished" in log[-1] and "--patience" in log[-1]


def test_patience_waits_for_a_window_that_validation_lacks(held_out, tmp_path):
    flags = {"attention_window": 2, "widen_from": 0.5, "widen_until": 0.5, "num_iterations": 12, "lr": 0}
    run = train(**tiny(tmp_path, **flags, eval_every=1, patience=2, validation_dataset=held_out))
    assert column(run, "step")[-1] == 8  # steps 7 and 8 are the first two without the window


@pytest.mark.parametrize(
    ("arch", "within", "window"), [("modernbert", None, 2), ("modernbert", 30, 3), ("roberta", None, 2)]
)
def test_an_exported_model_is_the_validated_one_while_the_window_is_narrow(arch, within, window, held_out, tmp_path):
    flags = {"recipe": "fast", "arch": arch, "lr": 0.02, "num_iterations": 60, "eval_every": 15, "widen_within": within}
    flags |= {"attention_window": 2, "causal_fraction": 0}
    assert run_case(tiny(tmp_path, **flags, validation_dataset=held_out, stop_at=15))[0] == 143
    export(str(tmp_path / "run"), output=str(tmp_path / "early"))
    loss = evaluate(str(tmp_path / "early"), dataset=held_out, max_seq_length=48)["loss"]
    assert loss == pytest.approx(column(tmp_path / "run", "val_loss")[0], abs=1e-5)
    if arch == "modernbert":
        assert files.read_json(tmp_path / "early" / "config.json")["local_attention"] == 2 * window
        run = train(load_checkpoint_dir=tmp_path / "run")
        assert files.read_json(run / "model" / "config.json")["local_attention"] == 128


@pytest.mark.parametrize(("dtype", "config"), [("bf16", "zero1_offload"), ("fp32", "zero3"), ("bf16", "zero0")])
def test_at_rate_zero_the_given_weights_are_exported(dtype, config, source, tmp_path):
    run = train(**continued(tmp_path, source, lr=0, num_iterations=1, dtype=dtype, ds_config=config))
    torch.testing.assert_close(weights(run), weights(source), atol=0, rtol=0)
    hparams = files.read_json(run / "hparams.json")
    assert [hparams[name] for name in ("arch", "h_dim", "num_layers", "dropout")] == ["roberta", 32, 2, 0.1]


@pytest.mark.parametrize("stop_at", [3, None])
def test_it_resumes_without_the_source_model(stop_at, source, tmp_path, monkeypatch):
    whole = train(**continued(tmp_path / "whole", source))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(source / "model", "copy")
    flags = continued(tmp_path, "copy", auto_resume=True)
    ending = {"stop_at": stop_at} if stop_at else {"fault": "tests.faults:out_of_memory_in_fifth_step"}
    assert run_case(flags | ending)[0] == (143 if stop_at else 1)
    shutil.rmtree("copy")
    assert_same_run(train(**flags), whole)
    assert checkpoints.kept_steps(tmp_path / "run")[0] > 0


def test_added_tokens_grow_the_embedding(source, tmp_path):
    tokenizer = load_tokenizer(str(source / "model"))
    tokenizer.add_tokens(["comprehension", "coroutine"])
    tokenizer.save_pretrained(tmp_path / "grown")
    run = train(**continued(tmp_path, source, tokenizer=tmp_path / "grown", lr=0, num_iterations=1))
    before, after = (weights(x)["roberta.embeddings.word_embeddings.weight"] for x in (source, run))
    assert len(after) == len(before) + 2 and torch.equal(after[:-2], before)
    assert transformers.pipeline("fill-mask", str(run / "model"))("a coroutine <mask>")


def test_what_contradicts_the_model_is_refused(source, tmp_path):
    refusals = {
        "--h_dim 64 contradicts": {"h_dim": 64},
        "--model_size base": {"model_size": "base"},
        "--arch gpt2": {"arch": "gpt2"},
        "beyond the 512 positions": {"max_seq_length": 513},
        "--frequency_bias true is for training from scratch": {"frequency_bias": True},
    }
    for message, flags in refusals.items():
        with pytest.raises(UsageError, match=message):
            train(**continued(tmp_path / "runs", source, **flags))
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("config", ["zero1_offload", "zero3"])
def test_another_architecture_trains_padded_with_a_notice(config, source, tmp_path, log):
    sizes = {"vocab_size": 400, "pad_token_id": 1, "dim": 32, "n_layers": 1, "n_heads": 2, "hidden_dim": 32}
    transformers.DistilBertForMaskedLM(transformers.DistilBertConfig(**sizes)).save_pretrained(tmp_path / "distil")
    load_tokenizer(str(source / "model")).save_pretrained(tmp_path / "distil")
    assert run_case(continued(tmp_path, tmp_path / "distil", ds_config=config, stop_at=3))[0] == 143
    losses = column(train(load_checkpoint_dir=tmp_path / "run"), "val_loss")
    assert losses[-1] < losses[0] and any("padded" in line for line in log)


def test_code_from_a_models_repository_is_never_run(tmp_path):
    files.write_json(tmp_path / "config.json", {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UsageError, match="never run"):
        train(**continued(tmp_path / "runs", tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.hub
@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        "roberta-base",
        "xlm-roberta-base",
        "bert-base-uncased",
        "answerdotai/ModernBERT-base",
        "distilgpt2",
        "distilbert-base-uncased",
    ],
)
def test_published_models_come_out_as_they_went_in(name, tmp_path):
    quick = {"lr": 0, "num_iterations": 1, "batch_size": 1, "max_validation_documents": 5, "ds_config": "zero0"}
    run = train(**continued(tmp_path, name, **quick))
    auto = transformers.AutoModelForCausalLM if "gpt2" in name else transformers.AutoModelForMaskedLM
    given, exported = (auto.from_pretrained(path, dtype=torch.float32).state_dict() for path in (name, run / "model"))
    assert given.keys() == exported.keys() and all(torch.equal(given[key], exported[key]) for key in given)
    assert column(run, "val_loss")[0] < 7  # untrained weights score over 10
    shutil.rmtree(run)
