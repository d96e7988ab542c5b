import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain import files
from pretrain.config import scaling
from pretrain.config.batch import initial_plan
from pretrain.config.levels import read_request
from pretrain.planning.plans import make_plan
from tests import jobs


def fitted(ranks=1, on_gpu=False, corpus_tokens=None, **values):
    request = read_request({"recipe": "fast"} | values)
    flags = request.flags()
    plan = initial_plan(flags, request.given, ranks, flags.max_seq_length)

    def steps_for(epochs):
        return math.ceil(epochs * corpus_tokens / plan.per_step)

    return replace(flags, **scaling.for_length(flags, request.typed, plan, on_gpu, steps_for, corpus_tokens))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, (6e-3, 0.1, 2048)),
        ({"model_size": "tiny"}, (6e-3, 0.1, 2048)),
        ({"h_dim": 1024}, (3e-3, 0.2, 8192)),
        ({"num_layers": 24}, (3e-3, 0.1, 2048)),
        ({"model_size": "base"}, (1.8e-3, 0.17, 6144)),
        ({"model_size": "base", "h_dim": 1024, "num_layers": 24}, (1.5e-3, 0.2, 8192)),
        ({"h_dim": 1024, "num_layers": 24, "optimizer": "adam"}, (5e-4, 0.04, 8192)),
        ({"model_size": "base", "arch": "roberta"}, (1.7e-4, 0.03, 6144)),
        ({"model_size": "base", "lr": 0.5, "weight_decay": 0, "tokens_per_batch": 512}, (0.5, 0, 512)),
    ],
)
def test_the_rate_decay_and_batch_follow_the_size(values, expected):
    flags = fitted(num_iterations=100, **values)
    assert (flags.lr, flags.weight_decay, flags.tokens_per_batch) == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"num_iterations": 400}, (2048, 1, 6e-3)),
        ({"num_iterations": 1600}, (2048, 1, 3e-3)),
        ({"train_minutes": 30}, (2048, 1, 2e-3)),
        ({"epochs": 1, "corpus_tokens": 2**32}, (2048, 32, 2e-3)),
        ({"epochs": 1, "corpus_tokens": 2**32, "ranks": 2}, (2048, 16, 2e-3)),
        ({"epochs": 1, "corpus_tokens": 2**32, "on_gpu": True}, (32768, 2, 2e-3)),
        ({"epochs": 1, "corpus_tokens": 2**32, "on_gpu": True, "optimizer": "adam"}, (32768, 2, 2e-3)),
        ({"epochs": 1, "corpus_tokens": 2e6, "on_gpu": True}, (2048, 1, 3.8e-3)),
        ({"num_iterations": 2**16}, (2048, 1, 2e-3)),
        ({"num_iterations": 100, "on_gpu": True}, (16384, 1, 6e-3)),
        ({"num_iterations": 100, "on_gpu": True, "max_seq_length": 20_000}, (20_000, 1, 6e-3)),
        ({"train_minutes": 60, "on_gpu": True}, (28672, 2, 2e-3)),
        ({"num_iterations": 2**16, "lr": 6e-3, "on_gpu": True, "gradient_accumulation_steps": 3}, (2048, 3, 6e-3)),
        ({"num_iterations": 2**16, "min_lr": 4e-3}, (2048, 1, 4e-3)),
        ({"num_iterations": 2**16, "on_gpu": True, "init_from": "m"}, (2048, 1, 1e-4)),
        ({"num_iterations": 2**16, "on_gpu": True, "recipe": "classic"}, (None, 1, 1e-4)),
    ],
)
def test_the_batch_and_rate_follow_the_length_and_the_device(values, expected):
    flags = fitted(**values)
    assert (flags.tokens_per_batch, flags.gradient_accumulation_steps, flags.lr) == expected


SMALL_CORPUS = {"model_size": "tiny", "corpus_tokens": 60_000}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (SMALL_CORPUS | {"epochs": 200}, 2.1),
        (SMALL_CORPUS | {"num_iterations": 6000}, 2.1),
        (SMALL_CORPUS | {"train_minutes": 10}, 2.1),
        (SMALL_CORPUS | {"epochs": 200, "lr": 1e-3}, 4.2),
        ({"corpus_tokens": 60_000, "epochs": 200}, 5),
        ({"model_size": "base", "corpus_tokens": 15e6, "epochs": 200, "on_gpu": True}, 0.67),
        (SMALL_CORPUS | {"epochs": 30}, 0.1),
        ({"corpus_tokens": 1e9, "epochs": 200, "on_gpu": True}, 0.1),
        ({"num_iterations": 6000}, 0.1),
        (SMALL_CORPUS | {"epochs": 200, "weight_decay": 0.05}, 0.05),
        (SMALL_CORPUS | {"epochs": 200, "lr": 0}, 0.1),
        (SMALL_CORPUS | {"epochs": 200, "optimizer": "adam"}, 0.01),
    ],
)
def test_weight_decay_rises_where_a_run_would_memorise_its_corpus(values, expected):
    assert fitted(**values).weight_decay == expected


def test_the_plan_of_a_stream_hands_its_weight_decay_to_the_command():
    plan = make_plan(SMALL_CORPUS | {"recipe": "fast", "num_gpus": 1, "epochs": 200, "streaming": True})
    assert f"--weight_decay {plan.work.flags.weight_decay}" in plan.command and plan.work.flags.weight_decay > 1


@given(st.floats(9.1, 12.3), st.sampled_from([1, 2, 8, 32]), st.sampled_from(["small", "base", "large"]))
def test_a_long_run_has_a_batch_near_those_of_published_ones(exponent, ranks, size):
    flags = fitted(ranks, True, 10**exponent, epochs=1, model_size=size)
    per_step = ranks * flags.tokens_per_batch * flags.gradient_accumulation_steps
    assert per_step >= 0.8 * 10 ** (exponent / 2) and 16384 <= flags.tokens_per_batch <= 32768


def test_the_plan_of_a_large_run_draws_no_warning():
    plan = make_plan({"recipe": "fast", "model_size": "base", "num_gpus": 8, "epochs": 1, "corpus_tokens": 50e9})
    assert (plan.work.tokens_per_step, plan.budget.lr, plan.warnings) == (8 * 26624, 6e-4, [])


def test_a_run_stores_the_fitted_values_and_a_resume_keeps_them(tmp_path):
    flags = jobs.tiny(tmp_path, recipe="fast", lr=None, num_iterations=None, train_minutes=100, eval_every=0)
    cases = {"first": flags | {"stop_at": 2}, "more": flags | {"auto_resume": True, "num_iterations": 3}}
    assert [code for code, _ in jobs.run_cases(tmp_path, cases).values()] == [143, 0]
    stored = files.read_json(tmp_path / "run" / "hparams.json")
    assert (stored["tokens_per_batch"], stored["gradient_accumulation_steps"], stored["lr"]) == (2048, 3, 2e-3)
    assert stored["weight_decay"] == 0.28  # the minutes repeat this small corpus many times
    assert jobs.column(tmp_path / "run", "tokens") == pytest.approx([x * 2 * 3 * 2048 for x in (1, 2, 3)], rel=0.02)
