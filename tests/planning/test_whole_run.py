import json
import shlex

import pytest

from pretrain.config.flags import Flags
from pretrain.config.spec import split_words
from pretrain.planning.plans import as_text, as_values, make_plan
from pretrain.train import train
from tests import jobs

LARGE = {"model_size": "base", "num_gpus": 8, "batch_size": 16, "epochs": 1, "corpus_tokens": 50e9}
SOUND = LARGE | {"global_batch_size": 2048, "lr": 5e-4, "warmup": 0.06, "lr_schedule": "linear", "adam_beta2": 0.98}


def flags_of(command):
    words = shlex.split(command)
    return split_words(Flags, words[words.index("--checkpoint_dir") :])[1]


def test_the_text_covers_the_whole_run():
    text = as_text(make_plan(SOUND | {"gpu_hour_price": 3}))
    lines = {line[:14].strip(): line[14:] for line in text.splitlines()}
    assert lines["steps"] == "47,684, 1 pass(es) over the corpus"
    assert lines["rate"].startswith("adam at 0.0005, linear")
    assert lines["warm-up"] == "2,861 steps"
    assert lines["run's disk"].startswith("13.72 GB: 7 checkpoint(s) of 1.75 GB")
    assert lines["token cache"] == "103.12 GB"
    assert lines["tokenising"].startswith("25.25 core-hours")
    hours = float(lines["time"].removesuffix(" hours with zero1"))
    assert float(lines["cost"].split()[3]) == pytest.approx(8 * 3 * hours, rel=0.01)
    assert "\n  deepspeed --num_gpus 8 --module pretrain.train --checkpoint_dir runs --model_size base " in text
    assert "Warning" not in text


def test_json_says_what_is_unknown():
    run = json.loads(json.dumps(as_values(make_plan({"device": "cpu", "train_minutes": 30, "warmup": 0.1}))))["run"]
    assert [run[name] for name in ("cost", "cache_gb", "tokenising_core_hours", "epochs")] == [None] * 4
    assert run["warmup_steps"] == pytest.approx(run["steps"] / 10, abs=1)


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"global_batch_size": 128, "lr": 1e-4}, "65,536 tokens a step is few for a run of 5e+10 tokens"),
        ({"global_batch_size": 16384}, "8,388,608 tokens a step is many"),
        ({"lr": 1e-4}, "--lr 0.0001 learns slowly"),
        ({"lr": 3e-3}, "--lr 0.003 can make a post-LayerNorm model diverge"),
        ({"warmup": 0}, "Without a warm-up"),
        ({"lr_schedule": "constant"}, "The learning rate never decays"),
        ({"adam_beta2": 0.999}, "--adam_beta2 0.999"),
    ],
)
def test_each_pitfall_is_named_in_a_large_run_alone(change, warning):
    (found,) = make_plan(SOUND | change).warnings
    assert found.startswith(warning)
    assert not make_plan(SOUND | change | {"corpus_tokens": 1e8}).warnings


def test_following_the_advice_on_the_batch_ends_its_warning():
    flag, value = make_plan(LARGE).warnings[0].partition("; try --")[2].partition(",")[0].split()
    assert not [x for x in make_plan(LARGE | {flag: value}).warnings if "tokens a step" in x]


@pytest.mark.parametrize(
    ("machines", "flags"),
    [
        ({"num_gpus": 8, "gpu_memory_gb": 2.6}, {"global_batch_size": 512, "batch_size": 32}),
        ({"num_gpus": 16}, {"recipe": "fast"}),
        ({"num_gpus": 1}, {"ds_config": "zero2_offload", "run_name": "-a 'b' $c", "concatenate": False}),
    ],
)
def test_the_command_starts_the_run_that_was_planned(machines, flags):
    plan = make_plan(machines | flags | {"model_size": "base"})
    followed = make_plan(machines | flags_of(plan.command))
    assert followed.asked == plan.chosen and followed.asked.fits
    assert followed.budget == plan.budget
    assert followed.work.flags.auto_resume and followed.work.flags.run_name.startswith(
        flags.get("run_name", "pretrain-")
    )
    assert followed.asked.config == flags.get("ds_config", plan.recommended.split()[1])


def test_other_flags_give_a_run_of_another_name():
    first, again, other = (flags_of(make_plan(SOUND | {"seed": x}).command)["run_name"] for x in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("flags", [{"gpu": "h100", "recipe": "fast"}, {"global_batch_size": 65536}])
def test_the_command_saves_about_each_half_hour_unless_told_otherwise(flags):
    flags = {name: value for name, value in LARGE.items() if name != "batch_size"} | flags
    plan = make_plan(flags)
    assert int(flags_of(plan.command)["checkpoint_every"]) * plan.chosen.step_seconds == pytest.approx(1800, rel=0.06)
    assert "checkpoint_every" not in flags_of(make_plan(flags | {"checkpoint_minutes": 5}).command)


def test_a_streamed_corpus_of_known_size_gets_the_steps_of_its_epochs():
    machines = {"num_gpus": 64, "gpu": "h100"}
    flags = machines | {"model_size": "base", "recipe": "fast", "epochs": 1, "corpus_tokens": 50e9}
    cached, streamed = make_plan(flags), make_plan(flags | {"streaming": True})
    followed = make_plan(machines | flags_of(streamed.command))
    assert followed.work.flags.streaming and followed.work.flags.epochs is None
    assert (followed.budget.steps, followed.budget.tokens, followed.budget.lr) == (
        cached.budget.steps,
        cached.budget.tokens,
        cached.budget.lr,
    )


def test_the_command_keeps_the_values_of_a_deepspeed_file_that_does_not_fit(tmp_path):
    (own := tmp_path / "own.json").write_text('{"zero_optimization": {"stage": 0}, "gradient_clipping": 0.25}')
    flags = flags_of(make_plan({"model_size": "large", "gpu_memory_gb": 9, "ds_config": str(own)}).command)
    assert flags["ds_config"].startswith("zero") and flags["max_grad_norm"] == "0.25"


def test_there_is_no_command_when_nothing_fits():
    assert make_plan(LARGE | {"gpu_memory_gb": 1}).command is None


@pytest.mark.parametrize(
    ("name", "vocabulary", "millions", "tokens", "warnings"),
    [
        ("roberta-base", 50265, 125, 500_000 * 8192 * 512, 0),
        ("mosaicbert-base", 30522, 109, 286_720_000 * 128, 0),
        ("modernbert-base", 50368, 149, 1.719e12, 1),  # its rate decays in a later phase
    ],
)
def test_the_published_configs(name, vocabulary, millions, tokens, warnings):
    offline = {"new_tokenizer": "bpe", "vocab_size": vocabulary}
    plan = make_plan({"config": jobs.ROOT / "configs" / f"{name}.yaml", "num_gpus": 8, **offline})
    assert plan.work.model.parameters / 1e6 == pytest.approx(millions, abs=1)
    assert plan.budget.tokens == pytest.approx(tokens, rel=1e-5)
    assert (plan.chosen.config, plan.chosen.fits, len(plan.warnings)) == ("zero1", True, warnings)


@pytest.mark.full
@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_the_budget_matches_the_run_that_the_command_starts(tmp_path, optimizer):
    size = {"h_dim": 128, "ff_dim": 512, "optimizer": optimizer, "warmup": 0.5, "checkpoint_every": 2}
    plan = make_plan(jobs.tiny(tmp_path, **size, device="cpu", ds_config="zero1"))
    run, budget = train(**flags_of(plan.command)), plan.budget
    assert jobs.column(run, "lr").index(budget.lr) + 1 == budget.warmup_steps
    assert len(list(run.glob("global_step*"))) == budget.checkpoints
    written = sum(path.stat().st_size for path in (run / f"global_step{budget.steps}").iterdir())
    assert written / 1e9 == pytest.approx(budget.checkpoint_gb, rel=0.05)
