"""Runs that start from a model of another vocabulary, size or length, or that have a teacher."""

import shutil

import pytest
import torch
import transformers

from pretrain import UsageError, files
from pretrain.commands.data import prepare
from pretrain.commands.inference import evaluate
from pretrain.experiment.overview import describe_runs, format_runs
from pretrain.train import train
from tests.case_runner import run_case
from tests.jobs import assert_same_run, column, run_cases, tiny, weights
from tests.training.test_validation import continued

EMBEDDING = "roberta.embeddings.word_embeddings.weight"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return train(**tiny(tmp_path_factory.mktemp("source"), lr=1e-2, num_iterations=20, num_layers=3))


def everything(folder, source, **flags):
    """Each kind of adaptation at once."""
    changes = {"new_tokenizer": "wordpiece", "vocab_size": 300, "shrink": True, "num_layers": 2, "h_dim": 16}
    changes |= {"extend_positions": True, "max_seq_length": 600, "teacher": str(source), "num_iterations": 4}
    return continued(folder, source, **changes | flags)


@pytest.fixture(scope="module")
def adapted(source, tmp_path_factory):
    return train(**everything(tmp_path_factory.mktemp("adapted"), source))


def test_all_changes_together_end_in_a_stock_model(adapted):
    pipe = transformers.pipeline("fill-mask", str(adapted / "model"))
    config = pipe.model.config
    sizes = (config.num_hidden_layers, config.num_attention_heads, config.hidden_size, config.intermediate_size)
    assert (*sizes, config.vocab_size, pipe.tokenizer.model_max_length) == (2, 1, 16, 32, 300, 600)
    assert pipe("the " * 590 + "[MASK]")
    log = (adapted / "train.log").read_text()
    assert " kept and " in log and "makes the corpus" in log and "weaker teacher" in log
    assert "teacher_weight" in (adapted / "model" / "README.md").read_text()


def test_it_resumes_without_its_source_but_not_with_another_teacher(source, adapted, tmp_path):
    start, teacher = (shutil.copytree(source / "model", tmp_path / name) for name in ("start", "teacher"))
    assert run_case(everything(tmp_path, start, teacher=str(teacher), stop_at=2))[0] == 143
    shutil.rmtree(start)
    model = transformers.AutoModelForMaskedLM.from_pretrained(source / "model")
    model.lm_head.bias.data[7] += 1
    model.save_pretrained(teacher)
    for flags in ({}, {"teacher": None}):
        with pytest.raises(UsageError, match="can't change its teacher"):
            train(load_checkpoint_dir=tmp_path / "run", **flags)
    assert_same_run(train(load_checkpoint_dir=tmp_path / "run", teacher=source), adapted)


@pytest.mark.parametrize(
    "configs", [["zero3"], pytest.param(["zero0", "zero1_offload", "zero2", "zero3_offload"], marks=pytest.mark.full)]
)
def test_two_ranks_give_the_same_run(configs, source, adapted, tmp_path):
    cases = {x: everything(tmp_path, source, name=x, ds_config=x, batch_size=4) for x in configs}
    if len(configs) > 1:
        # A key's bias has a gradient of zero, and with a smaller epsilon Adam would follow its rounding.
        split = {"teacher": str(source), "tensor_parallel": 2, "adam_eps": 1e-6}
        cases["split"] = continued(tmp_path, source, name="split", **split)
    assert [code for code, _ in run_cases(tmp_path, cases).values()] == [0] * len(cases)
    for name in configs:
        assert_same_run(tmp_path / name, adapted, 1e-4)
    if "split" in cases:
        assert_same_run(tmp_path / "split", train(**cases["split"] | {"run_name": "whole", "tensor_parallel": 1}), 1e-4)


@pytest.mark.full
def test_its_hparams_make_the_same_run_again(adapted, tmp_path):
    assert_same_run(train(config=adapted / "hparams.json", checkpoint_dir=tmp_path), adapted)


@pytest.mark.full
@pytest.mark.parametrize("flags", [{"streaming": True}, {"dtype": "bf16", "gradient_checkpointing": True}])
def test_it_streams_and_trains_in_half_precision(flags, source, adapted, tmp_path):
    losses = column(train(**everything(tmp_path, source, **flags)), "val_loss")
    assert losses == pytest.approx(column(adapted, "val_loss"), abs=0.5)


def test_added_tokens_keep_every_old_row_and_are_prepared_ahead(source, tmp_path, log):
    flags = continued(tmp_path, source, add_tokens=50, lr=0, num_iterations=1, cache_dir=tmp_path / "cache")
    prepare(**flags)
    log.clear()
    run = train(**flags)
    assert any("Using the cached tokens" in line for line in log) and any("% shorter" in line for line in log)
    for name in (EMBEDDING, "lm_head.bias"):
        assert len(weights(run)[name]) == 450 and torch.equal(weights(run)[name][:400], weights(source)[name])


@pytest.mark.full
def test_a_new_model_takes_its_teachers_tokenizer_and_can_add_to_it(source, tmp_path):
    flags = tiny(tmp_path, new_tokenizer=None, vocab_size=None, teacher=str(source), add_tokens=10, recipe="fast")
    assert run_case(flags | {"stop_at": 3})[0] == 143
    config = files.read_json(train(**flags, auto_resume=True) / "model" / "config.json")
    assert (config["model_type"], config["vocab_size"]) == ("modernbert", 410)


def test_evaluate_and_runs_tell_tokenizers_apart(source, adapted, tmp_path):
    same = train(**continued(tmp_path, source, num_iterations=1, eval_every=0))
    scores = [evaluate(str(run), dataset="sample", max_validation_documents=5) for run in (source, same, adapted)]
    assert scores[0]["tokenizer"] == scores[1]["tokenizer"] != scores[2]["tokenizer"]
    runs = [run for folder in (source, same, adapted) for run in describe_runs(folder)]
    assert "tokenizers differ" not in format_runs(runs[:2])
    heading, *lines, note = format_runs(runs).splitlines()
    assert [line[heading.index("tokenizer")] for line in lines] == ["1", "1", "2"] and "tokenizers differ" in note


@pytest.mark.full
def test_a_source_without_a_head_is_cut_but_teaches_nothing(source, tmp_path, log):
    body = shutil.copytree(source / "model", tmp_path / "body")
    transformers.AutoModel.from_pretrained(source / "model").save_pretrained(body)
    with pytest.raises(UsageError, match="no language-model head to teach with"):
        train(**everything(tmp_path, body))
    losses = column(train(**everything(tmp_path, body, teacher=None)), "val_loss")
    assert losses[0] < 6 and any("a new one is trained" in line for line in log)


def test_bad_input_is_refused_with_its_remedy(source, tmp_path):
    transformers.GPT2Config(vocab_size=400).save_pretrained(shutil.copytree(source / "model", tmp_path / "causal"))
    refusals = {
        "or add --shrink": {"num_layers": 1},
        "--h_dim 64 can't be cut": {"shrink": True, "h_dim": 64},
        "name that with --init_from": {"shrink": True, "init_from": None},
        "or add --extend_positions": {"max_seq_length": 600},
        "needs the new length": {"extend_positions": True, "max_seq_length": None},
        "a new model needs only": {"extend_positions": True, "init_from": None},
        "exclude each other": {"add_tokens": 5, "new_tokenizer": "bpe"},
        "teacher of the same kind": {"teacher": tmp_path / "causal"},
        "--teacher .* is not a folder": {"teacher": tmp_path / "none"},
        "would save nothing": {"teacher": source, "sampled_vocabulary": 64},
        "512 positions of --teacher": {"teacher": source, "init_from": None, "max_seq_length": 600},
    }
    for message, flags in refusals.items():
        with pytest.raises(UsageError, match=message):
            train(**continued(tmp_path / "runs", source, **flags))
    assert not (tmp_path / "runs").exists()
