import json
import shlex

import pytest

from pretrain import UsageError
from pretrain.backend.compat import import_deepspeed
from pretrain.backend.muon_owners import cost
from pretrain.commands.train import PLAN
from pretrain.config.flags import Flags
from pretrain.config.spec import split_words
from pretrain.experiment.directory import RunDirectory
from pretrain.planning import traffic
from pretrain.planning.plans import make_plan
from pretrain.planning.workload import Zero
from pretrain.train import train
from tests import jobs

BASE = {"model_size": "base", "num_gpus": 8, "batch_size": 32}


def estimates(**flags):
    return {estimate.config: estimate for estimate in make_plan(BASE | flags).estimates}


@pytest.mark.parametrize(
    ("flags", "parameters"),
    [
        ({}, 124_697_433),
        ({"arch": "gpt2", "new_tokenizer": "bpe", "vocab_size": 50257, "max_seq_length": 1024}, 124_439_808),
    ],
)
def test_parameters_are_those_of_the_published_models(flags, parameters):
    assert make_plan(BASE | flags).work.model.parameters == parameters


def test_each_stage_saves_memory_and_offload_moves_it_to_the_host():
    found = estimates(num_layers=48, h_dim=3072, ff_dim=12288, batch_size=1)
    sizes = [found[f"zero{stage}"].memory_gb for stage in range(4)]
    assert sizes == sorted(set(sizes), reverse=True)
    for stage in (1, 2, 3):
        plain, offloaded = found[f"zero{stage}"], found[f"zero{stage}_offload"]
        assert offloaded.memory_gb < plain.memory_gb
        assert offloaded.host_memory_gb > plain.host_memory_gb
        assert offloaded.hours > plain.hours


def test_the_model_states_agree_with_deepspeeds_estimators():
    zero = import_deepspeed().runtime.zero
    plan = make_plan(BASE)
    count, found = plan.work.model.parameters, {estimate.config: estimate.terms_gb for estimate in plan.estimates}
    theirs = {
        "zero2": zero.stage_1_and_2.estimate_zero2_model_states_mem_needs(count, 8, cpu_offload=False),
        "zero3": zero.stage3.estimate_zero3_model_states_mem_needs(count, 0, 8, cpu_offload=False),
    }
    for config, (_, on_gpu, *_) in theirs.items():
        states = ("weights", "master_weights", "moments", "gradients", "flat_gradient")
        assert sum(found[config][name] for name in states) == pytest.approx(on_gpu / 1e9, rel=0.12)


def test_traffic_is_a_ring_all_reduce_and_grows_with_micro_steps_from_stage_2():
    once, often = estimates(), estimates(gradient_accumulation_steps=4)
    assert once["zero0"].traffic_gb == pytest.approx(2 * 7 / 8 * 2 * 0.124697433)
    assert often["zero1"].traffic_gb == pytest.approx(1.5 * once["zero1"].traffic_gb)  # its sums are fp32
    assert often["zero2"].traffic_gb == pytest.approx(3 * once["zero2"].traffic_gb)
    assert often["zero3"].traffic_gb == pytest.approx(4 * once["zero3"].traffic_gb, rel=0.01)
    assert estimates(num_gpus=1)["zero3"].traffic_gb == 0


@pytest.mark.parametrize(("ranks", "imbalance"), [(2, 1.05), (8, 1.05), (32, 1.2), (64, 1.24), (256, None)])
def test_muon_adds_little_traffic_and_its_owners_share_the_work(ranks, imbalance):
    """On 64 ranks some owner must take three of base's smallest matrices, which is 1.24 times the mean."""
    work, zero = make_plan({"recipe": "fast", "model_size": "base", "num_gpus": ranks}).work, Zero(1, False)
    added = traffic.muon_traffic(work, zero)
    assert 0 < added <= (traffic.traffic(work, zero) - added) / 4
    loads = [0] * ranks
    for name, owner in traffic.muon_layout(work, zero)[1].items():
        loads[owner] += cost(work.model.matrices[name])
    assert max(loads) <= (imbalance * sum(loads) / ranks if imbalance else cost((2304, 768)))


@pytest.mark.parametrize(
    ("name", "memory", "tflops", "dtype"),
    [
        ("h100", 80, 989, "bf16"),
        ("NVIDIA A100-SXM4-40GB", 40, 312, "bf16"),
        ("Tesla T4", 16, 65, "fp16"),
        ("RTX4090", 24, 165, "bf16"),
    ],
)
def test_a_gpus_name_gives_its_figures(name, memory, tflops, dtype):
    work = make_plan(BASE | {"gpu": name}).work
    assert (work.machines.memory_gb, work.machines.peak_tflops(dtype), work.dtype) == (memory, tflops, dtype)
    assert make_plan(BASE | {"gpu": name, "gpu_memory_gb": 7}).work.machines.memory_gb == 7


def test_the_network_matters_only_between_machines():
    for gpus, is_slower in ((8, False), (16, True)):
        fast, slow = (estimates(num_gpus=gpus, network_gb_per_second=rate)["zero1"].hours for rate in (25, 1))
        assert (slow > fast) == is_slower


@pytest.mark.parametrize("memory", [80, 9, 2.6])
def test_the_recommendation_fits_keeps_the_batch_and_is_the_fastest(memory):
    flags = BASE | {"gpu_memory_gb": memory}
    first = make_plan(flags)
    followed = make_plan(flags | split_words(Flags, shlex.split(first.recommended))[1])
    assert followed.asked.fits
    assert followed.work.split.per_step == first.work.split.per_step
    assert followed.asked.hours == min(estimate.hours for estimate in followed.estimates if estimate.fits)


@pytest.mark.parametrize("limit", [{"gpu_memory_gb": 1}, {"host_memory_gb": 4}])
def test_nothing_is_recommended_when_nothing_fits(limit):
    assert make_plan(BASE | limit).recommended is None


def test_the_flags_for_large_models_save_memory():
    plain, recomputed, split = estimates(), estimates(gradient_checkpointing=True), estimates(tensor_parallel=2)
    assert recomputed["zero1"].memory_gb < plain["zero1"].memory_gb > split["zero1"].memory_gb
    assert recomputed["zero1"].hours > plain["zero1"].hours
    assert list(split) == ["zero0", "zero1", "zero1_offload"]


def test_the_length_of_a_run_by_steps_epochs_or_the_clock():
    per_step = 8 * 32 * 512
    assert estimates(num_iterations=7)["zero1"].tokens == 7 * per_step
    assert estimates(epochs=2, corpus_tokens=5 * per_step)["zero1"].tokens == 10 * per_step
    assert estimates(train_minutes=90)["zero1"].hours == pytest.approx(1.5)


def test_a_local_corpus_gives_the_lengths(tmp_path):
    (tmp_path / "text.txt").write_text(("abc " * 9 + "abcd\n") * 100)
    text = make_plan({"dataset": str(tmp_path / "text.txt")}).work.text
    assert (text.mean_length, text.tokens) == (12, 1000)


def test_recipes_and_a_users_own_config_apply(tmp_path):
    (own := tmp_path / "own.json").write_text('{"zero_optimization": {"stage": 2}, "gradient_accumulation_steps": 3}')
    plan = make_plan({"recipe": "fast", "ds_config": str(own)})
    assert (plan.work.flags.arch, plan.work.split.accumulation, plan.asked.config) == ("modernbert", 3, str(own))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"num_gpus": 0}, "--num_gpus 0 is out of range"),
        ({"gpu": "h1000"}, "--gpu h1000 is unknown; choose from a100"),
        ({"h_dim": 250}, "not a multiple of --num_heads"),
        ({"num_gpus": 3, "tensor_parallel": 2}, "must be a multiple of --tensor_parallel"),
        ({"num_gpus": 3, "global_batch_size": 100}, "--global_batch_size 100 is not"),
        ({"epochs": 1}, "--corpus_tokens"),
        ({"mean_length": 513}, "above --max_seq_length"),
        ({"load_checkpoint_dir": "run"}, "--config RUN/hparams.json"),
    ],
)
def test_bad_flags_are_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        make_plan(flags)


def test_the_command_needs_no_network_and_makes_no_file(tmp_path):
    result = jobs.cli("plan", *jobs.words(BASE), cwd=tmp_path, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path))
    assert (result.returncode, result.stderr) == (0, "")
    assert "124,697,433 parameters" in result.stdout
    assert "Recommended: --ds_config zero1," in result.stdout
    assert not list(tmp_path.iterdir())


def test_json_holds_each_config_with_its_terms(capsys):
    PLAN.run(json="true", num_gpus="2")
    configs = json.loads(capsys.readouterr().out)["configs"]
    assert len(configs) == 7
    assert all(config["terms_gb"]["activations"] < config["memory_gb"] for config in configs)


def test_a_plan_and_a_run_fit_the_recipe_alike(tmp_path):
    flags = jobs.tiny(tmp_path, recipe="fast", lr=None, num_iterations=2, tokens_per_batch=96)
    planned, run = make_plan(flags | {"device": "cpu"}).work.flags, RunDirectory(train(**flags)).read_flags()
    for name in ("lr", "weight_decay", "warmup", "tokens_per_batch", "checkpoint_every", "ds_config", "h_dim"):
        assert getattr(planned, name) == getattr(run, name), name
    assert run.lr != Flags().lr


@pytest.mark.full
def test_the_plan_matches_a_real_run(tmp_path):
    flags = jobs.tiny(tmp_path, ds_config="zero1", concatenate=True, h_dim=512, ff_dim=2048, num_iterations=3)
    plan = make_plan(flags | {"device": "cpu"})
    result = jobs.cli("train", *jobs.words(flags))
    assert f"{plan.work.model.parameters:,} parameters" in result.stderr
    last = jobs.rows(tmp_path / "run")[-1]
    assert plan.asked.tokens == pytest.approx(last["tokens"], rel=0.01)
    flops_per_token = last["tflops"] * 1e12 / last["tokens_per_second"]
    assert plan.asked.flops / plan.asked.tokens == pytest.approx(flops_per_token, rel=0.02)
    assert plan.asked.memory_gb == pytest.approx(last["peak_memory_gb"], rel=0.25)
