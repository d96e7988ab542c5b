import json
import os
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain import UsageError
from pretrain.config.batch import BatchPlan, initial_plan, resumed_plan
from pretrain.config.checks import resumed_flags
from pretrain.config.deepspeed_file import filled_in
from pretrain.config.flags import Flags
from pretrain.config.levels import read_request
from pretrain.config.spec import describe_flags, specs_of, split_words
from pretrain.run.starts import read_start
from tests.jobs import ROOT


def flags_of(**values):
    return read_request(values).flags()


def written(path, content):
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return str(path)


def test_words_become_texts():
    words = [
        "--checkpoint-dir",
        "run#1",
        "--lr=1e3",
        "--concatenate",
        "--streaming=false",
        "--seed",
        "2024",
        "--no-compile",
    ]
    flags = flags_of(**split_words(Flags, words)[1])
    assert (flags.lr, flags.seed, flags.concatenate, flags.streaming, flags.compile) == (1000, 2024, True, False, False)
    assert flags.checkpoint_dir == os.path.abspath("run#1")
    assert flags_of(checkpoint_dir=2024).checkpoint_dir == os.path.abspath("2024")


def test_levels_override_in_order_and_expand_where_they_are_given(tmp_path):
    config = written(tmp_path / "a.yaml", "model_size: base\nnum-layers: 3\nlr: 5e-4\nrun_name: 007")
    flags = flags_of(config=config, lr=0.1)
    assert (flags.num_layers, flags.h_dim, flags.lr, flags.run_name) == (3, 768, 0.1, "007")
    assert flags_of(config=config, model_size="tiny").num_layers == 2
    assert flags_of(config=config, recipe="fast", model_size="tiny").lr != 5e-4


def test_a_flag_drops_the_lower_values_that_depend_on_it(tmp_path):
    values = {"dataset": "a", "text_column": "body", "new_tokenizer": "bpe", "h_dim": 64, "recipe": "fast"}
    config = written(tmp_path / "a.json", values)
    assert flags_of(config=config, dataset="sample").text_column is None
    assert flags_of(config=config, tokenizer="gpt2").new_tokenizer is None
    continued = read_request({"config": config, "init_from": "m"})
    assert not continued.given.keys() & {"h_dim", "arch", "attention_window", "recipe"}
    assert (flags_of().dataset_config, flags_of(dataset="sample").dataset_config) == ("wikitext-2-v1", None)


def test_the_recipe_yields_to_every_explicit_flag_and_suits_each_architecture(tmp_path):
    assert (flags_of().recipe, flags_of(recipe="fast").arch) == ("classic", "modernbert")
    own = flags_of(recipe="fast", arch="roberta", batch_size=3, lr=0.5)
    assert (own.arch, own.batch_size, own.tokens_per_batch, own.lr) == ("roberta", 3, None, 0.5)
    assert flags_of(recipe="fast", model_size="base").num_layers == 22
    assert flags_of(recipe="fast", model_size="large").lr < flags_of(recipe="fast", model_size="small").lr
    assert flags_of(recipe="fast", optimizer="adam").lr < flags_of(recipe="fast").lr / 2
    assert flags_of(recipe="fast", arch="gpt2").attention_window is None


@pytest.mark.parametrize("other", [{"arch": "roberta"}, {"arch": "gpt2"}, {"teacher": "m"}, {"init_from": "m"}])
def test_the_recipe_adds_its_objectives_to_a_new_modernbert_alone(other):
    own, plain = flags_of(recipe="fast"), flags_of(recipe="fast", **other)
    assert own.causal_fraction and own.duplicate_token_weight
    assert (plain.causal_fraction, plain.duplicate_token_weight) == (0, 0)


def test_the_recipe_has_a_window_only_where_it_has_no_causal_phase():
    assert flags_of(recipe="fast").attention_window is None
    assert flags_of(recipe="fast", optimizer="adam").attention_window == 2
    assert flags_of(recipe="fast", arch="roberta").attention_window == 2


@pytest.mark.parametrize("share", ["widen_from", "widen_until"])
def test_a_given_share_of_widening_is_not_hastened_by_a_config(share, tmp_path):
    config = written(tmp_path / "a.json", {"widen_within": 600})
    assert flags_of(config=config).widen_within == 600
    assert flags_of(config=config, **{share: 0.5}).widen_within is None
    assert flags_of(config=config, widen_within=50, **{share: 0.5}).widen_within == 50


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"recipe": "fast", "model_size": "tiny", "attention_window": None},
        {"global_batch_size": 32, "new_tokenizer": "bpe"},
        {"train_minutes": 3, "tokens_per_batch": 1024, "dataset": "sample"},
    ],
)
def test_hparams_are_a_valid_config(values, tmp_path):
    first = asdict(flags_of(checkpoint_dir="old", run_name="old", auto_resume=True, **values))
    config = written(tmp_path / "hparams.json", first | {"format_version": 1})
    second = asdict(read_start({"config": config, "checkpoint_dir": tmp_path})[0].flags)
    assert {name for name in first if first[name] != second[name]} == {
        "checkpoint_dir",
        "run_name",
        "auto_resume",
        "config",
    }


def test_repeating_the_recipe_on_a_resume_changes_nothing():
    stored = flags_of(recipe="fast", model_size="tiny", lr=0.123)
    assert resumed_flags(stored, read_request({"recipe": "fast"}).typed) == stored


@given(st.integers(1, 8), st.integers(1, 4), st.integers(1, 4), st.integers(1, 8))
def test_a_resumed_split_keeps_the_product_or_is_refused(size, ranks, accumulation, new_ranks):
    flags = Flags(batch_size=size, gradient_accumulation_steps=accumulation)
    first = initial_plan(flags, {}, ranks, 512)
    if first.per_step % new_ranks:
        with pytest.raises(UsageError, match="would work"):
            resumed_plan(first, flags, {"batch_size": size}, new_ranks)
    else:
        split = resumed_plan(first, flags, {"batch_size": size}, new_ranks)
        assert (
            split.micro_batch_size * new_ranks * split.accumulation == first.per_step and split.micro_batch_size <= size
        )


def test_a_hugging_face_style_file_is_filled_in_and_its_own_values_count(tmp_path):
    file = {
        "train_batch_size": "auto",
        "gradient_clipping": 0.5,
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.25, "betas": "auto"}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}},
        "zero_optimization": {"stage": 3, "stage3_prefetch_bucket_size": "auto"},
    }
    values = {"checkpoint_dir": tmp_path, "ds_config": written(tmp_path / "own.json", file)}
    start, _ = read_start(values | {"recipe": "fast"})
    assert (start.flags.lr, start.flags.max_grad_norm) == (0.25, 0.5)
    config = filled_in(
        start.ds_file.template,
        start.flags,
        BatchPlan(16, False, 2, 2),
        lr=0.25,
        dtype="bf16",
        torch_adam=True,
        bucket=9,
    )
    assert (
        "auto" not in json.dumps(config) and config["train_micro_batch_size_per_gpu"] == 4 and config["bf16"]["enabled"]
    )
    with pytest.raises(UsageError, match=r"--lr 0\.1 contradicts"):
        read_start(values | {"lr": 0.1})


def test_the_docs_list_the_flags_as_help_does():
    assert describe_flags(Flags).strip() in (ROOT / "docs" / "flags.md").read_text("utf-8")
    assert all(spec.help.endswith(".") for spec in specs_of(Flags).values())


def test_the_recipe_for_going_on_leaves_the_model_to_init_from(tmp_path):
    start, _ = read_start({"checkpoint_dir": tmp_path, "recipe": "fast", "init_from": "m"})
    assert not start.given.keys() & {"arch", "attention_window", "frequency_bias", "sampled_vocabulary"}
    assert (start.flags.recipe, start.given["dropout"], start.flags.lr_schedule) == ("fast", 0, "wsd")
    cut = flags_of(recipe="fast", init_from="m", shrink=True, model_size="base", batch_size=3)
    assert (start.flags.optimizer, cut.optimizer) == ("adam", "muon")
    assert cut.lr > start.flags.lr and (cut.num_layers, cut.batch_size, cut.tokens_per_batch) == (12, 3, None)
