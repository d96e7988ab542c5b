import functools
import json
import random
import re
from pathlib import Path

import pytest
import torch

from pretrain import RunStopped, UsageError, compare, finetune, predict
from pretrain.commands.runs import export
from pretrain.comparison.compare import comparison_table
from pretrain.tasks.summarization.rouge import ROUGES, rouge_scores
from pretrain.train import train
from tests import forks, jobs
from tests.case_runner import stopping_at
from tests.tasks.ranks import finetune_all
from tests.tasks.test_predict_embed import records

WORDS = ["cat", "dog", "horse", "rome", "paris", "oslo", "rice", "soup"]
FULL = pytest.mark.full


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def copying_rows(count, seed):
    """The summary is the text's first two words."""
    draw = random.Random(seed)
    texts = (draw.sample(WORDS, draw.randint(3, 4)) for _ in range(count))
    return [{"text": " ".join(words), "summary": " ".join(words[:2])} for words in texts]


def extracting_rows(count, seed):
    """The summary rewords the one sentence that is about a city."""
    draw = random.Random(seed)
    for _ in range(count):
        city, sentences = draw.choice(WORDS[3:6]), [f"we saw the {x}" for x in draw.choices(WORDS[:3], k=5)]
        sentences[draw.randrange(5)] = f"we like old {city}"
        yield {"text": sentences, "summary": f"like old {city}"}


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("summaries")

    def make(kind, rows=17, **flags):
        is_extractive = kind == "extractive"
        made = extracting_rows if is_extractive else copying_rows
        sets = {"dataset": rows, "validation_dataset": 20}
        values = {name: write(folder / f"{kind}{count}.jsonl", made(count, name)) for name, count in sets.items()}
        values |= {"task": "extractive_summary"} if is_extractive else {"task": "abstractive_summary", "decoder": kind}
        values |= {"max_seq_length": 20} if is_extractive else {"max_summary_length": 6}
        return values | {"epochs": 1, "batch_size": 8, "lr": 1e-3, "dtype": "fp32", "log_every": 1} | flags

    return make


@pytest.fixture(scope="module")
def trained(encoder, flags, tmp_path_factory):
    @functools.cache
    def make(kind):
        steps = 30 if kind == "extractive" else 120
        rate = 5e-3 if kind == "copy" else 1e-2
        values = flags(kind, 32 * steps, batch_size=32, lr=rate, dropout=0, log_every=100, ds_config="zero0")
        values |= {"epochs": 0.5} if kind == "extractive" else {}
        return finetune(encoder(), **values, checkpoint_dir=tmp_path_factory.mktemp("runs")), values

    return make


def run_card(model, **replacements):
    (code,) = re.findall(r"```python\n(.*?)```", Path(model, "README.md").read_text("utf-8"), re.DOTALL)
    for name, value in replacements.items():
        code = re.sub(rf"(?m)^{name} = .*", f"{name} = {value!r}", code)
    exec(code.replace("path/to/this/folder", str(model)), variables := {})
    return variables


def predicted(model, folder, rows, **flags):
    predict(model, dataset=write(folder / "in.jsonl", rows), output=folder / "out.jsonl", **flags)
    return records(folder / "out.jsonl")


def test_an_extractor_learns_on_windows_and_predicts_its_scored_summaries(trained, tmp_path):
    result, values = trained("extractive")
    rows, baselines = records(values["validation_dataset"]), result["baselines"]
    assert result["rouge2"] == baselines["oracle"]["rouge2"] == pytest.approx(0.8)
    references, first = [row["summary"] for row in rows], [row["text"][0] for row in rows]
    assert baselines["first_sentences"] == rouge_scores(references, first)
    *lines, blank = predicted(result["run"], tmp_path, [*rows, {"text": ""}])
    assert rouge_scores(references, [line["summary"] for line in lines]) == {name: result[name] for name in ROUGES}
    assert blank == {"summary": "", "sentences": [], "chosen": [], "probabilities": []}
    sentences = ["we saw the cat", "we saw the dog", "we like old rome"]
    (line,) = predicted(result["run"], tmp_path, [{"text": sentences}], summary_sentences=3)
    assert line["summary"] in (f"{sentence} {sentences[2]}" for sentence in sentences[:2])
    stock = run_card(result["model"], sentences=sentences)["probabilities"]
    assert line["probabilities"] == pytest.approx(stock, abs=1e-5)
    with pytest.raises(UsageError, match="no use for --beam_size"):
        predicted(result["run"], tmp_path, rows, beam_size=2)


@pytest.mark.parametrize("decoder", [pytest.param("new", marks=FULL), "copy", "none"])
def test_a_summariser_learns_to_copy(trained, tmp_path, decoder):
    result, values = trained(decoder)
    assert result["rouge2"] > 0.9 > result["baselines"]["first_sentences"]["rouge2"]
    rows = records(values["validation_dataset"])
    blank, *summaries = (line["summary"] for line in predicted(result["run"], tmp_path, [{"text": ""}, *rows]))
    assert blank == ""
    assert rouge_scores([row["summary"] for row in rows], summaries) == {name: result[name] for name in ROUGES}
    if decoder != "none":
        assert run_card(result["model"], text=rows[0]["text"])["summary"] == summaries[0]
    shorter = predicted(result["run"], tmp_path, rows, max_summary_length=1, beam_size=1)
    assert [line["summary"] for line in shorter] == [row["text"].split()[0] for row in rows]
    with pytest.raises(UsageError, match="--min_summary_length 7 is above --max_summary_length 6"):
        predicted(result["run"], tmp_path, rows, min_summary_length=7)


@pytest.mark.parametrize("kind", ["modernbert", *(pytest.param(x, marks=FULL) for x in ("roberta", "gpt2", "xlnet"))])
def test_stock_generate_gives_predicts_text_for_any_encoder(encoder, flags, tmp_path, kind):
    values = flags("copy", lr=1e-5, length_penalty=2, min_summary_length=3, max_seq_length=10, beam_size=3)
    del values["decoder"]
    result = finetune(encoder(kind), **values, checkpoint_dir=tmp_path)
    decoder = json.loads(Path(result["run"], "hparams.json").read_text())["decoder"]
    assert decoder == ("copy" if kind in ("roberta", "gpt2") else "new")
    texts = ["rome", " ".join(WORDS * 3)]
    summaries = [line["summary"] for line in predicted(result["run"], tmp_path, [{"text": text} for text in texts])]
    assert all(summaries) and summaries == [run_card(result["model"], text=text)["summary"] for text in texts]
    export(result["run"], output=str(tmp_path / "exported"))
    export(result["run"], output=str(tmp_path / "exported"))
    torch.testing.assert_close(jobs.weights(tmp_path / "exported"), jobs.weights(result["run"]), atol=0, rtol=0)


def test_the_decoder_has_its_own_rate_and_warmup(encoder, flags, tmp_path):
    """Adam's first step moves a weight by the learning rate."""
    values = flags("new", batch_size=17, lr_schedule="constant", weight_decay=0, max_summary_length=1)
    result = finetune(encoder(), **values, warmup=2, decoder_lr=0.04, decoder_warmup=10, checkpoint_dir=tmp_path)
    before, after, name = jobs.weights(encoder()), jobs.weights(result["run"]), "embeddings.word_embeddings.weight"
    moves = [(after[f"{part}.{name}"] - before[f"bert.{name}"]).abs().max() for part in ("encoder", "decoder.bert")]
    assert moves == pytest.approx([1e-3 / 2, 0.04 / 10], rel=1e-3)
    assert result["truncated_summaries"] == 17 + 20


@pytest.mark.parametrize("kind", ["new", *(pytest.param(x, marks=FULL) for x in ("copy", "none", "extractive"))])
def test_a_stopped_run_resumes_bit_for_bit(encoder, flags, tmp_path, kind):
    values = flags(kind, epochs=2, warmup=0.6, checkpoint_dir=tmp_path)
    whole = finetune(encoder(), **values)
    with stopping_at(values | {"run_name": "run"}, 2), pytest.raises(RunStopped):
        finetune(encoder(), **values, run_name="run")
    resumed = finetune(encoder(), **values, run_name="run", auto_resume=True)
    jobs.assert_same_run(resumed["run"], whole["run"])
    assert resumed["rouge1"] == whole["rouge1"]


@pytest.mark.parametrize(
    "cases",
    [
        [("copy", "zero3")],
        pytest.param([("extractive", "zero3"), ("new", "zero3_offload"), ("none", "zero3")], marks=FULL),
        pytest.param([("new", x) for x in ("zero0", "zero1", "zero1_offload", "zero2", "zero2_offload")], marks=FULL),
    ],
)
def test_two_ranks_give_the_same_run(encoder, flags, tmp_path, cases):
    """An epoch's last step has one example, so a rank is left with nothing. The ranks' searches end at other times."""
    common = {"dropout": 0, "adam_eps": 1e-4, "checkpoint_dir": tmp_path}
    common |= {"validation_dataset": write(tmp_path / "held.jsonl", copying_rows(70, 0))}
    alone = {kind: finetune(encoder(), **flags(kind) | common) for kind in dict(cases)}
    split = common | {"batch_size": 2, "gradient_accumulation_steps": 2}
    runs = [(encoder(), flags(kind, ds_config=x, run_name=f"{kind}-{x}") | split) for kind, x in cases]
    with forks.ranks(2, finetune_all, runs) as ranks:
        for rank in ranks:
            rank.ends_with(0)
    for kind, ds_config in cases:
        run = tmp_path / f"{kind}-{ds_config}"
        jobs.assert_same_run(run, alone[kind]["run"], tolerance=2e-5)
        assert jobs.column(run, "val_rouge1") == jobs.column(alone[kind]["run"], "val_rouge1")


@pytest.mark.parametrize(
    ("model", "kind", "more", "message"),
    [
        ("modernbert", "copy", {}, "no decoder for --decoder copy; give --decoder new"),
        ("xlnet", "none", {}, "but --decoder none takes bert"),
        ("bert", "none", {"decoder_lr": 0.1}, "no decoder for --decoder_lr"),
        ("bert", "none", {"gradient_checkpointing": True}, "runs without --gradient_checkpointing"),
        ("bert", "none", {"max_summary_length": 60}, "give 56 or less"),
        ("bert", "new", {"min_summary_length": 7}, "above --max_summary_length 6"),
        ("bert", "new", {"decoder_warmup": 2.5}, "whole number of steps"),
        ("bert", "new", {"label_column": "summary"}, "takes no --label_column; give --summary_column"),
        ("bert", "extractive", {"beam_size": 2}, "extractive_summary takes no --beam_size"),
        ("bert", "extractive", {"task": "tagging", "summary_sentences": 2}, "takes no --summary_sentences"),
    ],
)
def test_bad_flags_make_no_run(encoder, flags, tmp_path, model, kind, more, message):
    for command in (finetune, compare):
        with pytest.raises(UsageError, match=message):
            command(encoder(model), **flags(kind, **more), checkpoint_dir=tmp_path / "runs")
    assert not (tmp_path / "runs").exists()


def test_a_comparison_shows_the_baselines(encoder, flags):
    (record,) = compare(encoder(), **flags("extractive"), seeds=1)
    baselines = record["results"][0]["baselines"]
    assert [line.split() for line in comparison_table([record]).splitlines()[2:]] == [
        [name, *(f"{baselines[name][metric]:.4f}" for metric in ROUGES)] for name in ("first_sentences", "oracle")
    ]


def test_pretraining_on_from_a_summariser_gives_a_plain_language_model(encoder, flags, tmp_path):
    source = finetune(encoder(), **flags("none"), checkpoint_dir=tmp_path)["model"]
    steps = {"dataset": "sample", "num_iterations": 1, "eval_every": 0, "dtype": "fp32"}
    run = train(init_from=source, **steps, checkpoint_dir=tmp_path)
    with pytest.raises(UsageError, match="finetune"):
        predicted(run, tmp_path, [{"text": "we saw rome"}])


def test_a_suite_gives_a_flag_to_the_tasks_that_take_it(encoder, flags, tmp_path):
    tasks = [{"name": kind, **flags(kind), "metric": "rougeL"} for kind in ("extractive", "none")]
    (tmp_path / "suite.json").write_text(json.dumps({"tasks": tasks}, default=str))
    (record,) = compare(
        encoder(), suite=tmp_path / "suite.json", seeds=1, beam_size=2, checkpoint_dir=tmp_path / "runs"
    )
    extractive, abstractive = (task["results"][0] for task in record["tasks"].values())
    assert record["mean"] == pytest.approx((extractive["rougeL"] + abstractive["rougeL"]) / 2)
    cards = [Path(result["model"], "README.md").read_text("utf-8") for result in (extractive, abstractive)]
    assert "beam_size" not in cards[0] and "| `beam_size` | `2` |" in cards[1] and "## Labels" not in cards[1]


@FULL
@pytest.mark.parametrize("kind", ["gpt2", "xlnet", "roberta"])
def test_the_card_gives_any_extractors_probabilities(encoder, flags, tmp_path, kind):
    result = finetune(encoder(kind), **flags("extractive", max_seq_length=30), checkpoint_dir=tmp_path)
    sentences = ["we saw the cat", "we saw the cat", "rome"]
    line, long = predicted(result["run"], tmp_path, [{"text": sentences}, {"text": ["cat " * 40, "rome"]}])
    stock = run_card(result["model"], sentences=sentences)["probabilities"]
    assert line["probabilities"] == pytest.approx(stock, abs=1e-5) and stock[0] != stock[1]
    assert len(long["probabilities"]) == 2


@FULL
def test_a_runs_hparams_repeat_it_with_gradient_checkpointing(encoder, flags, tmp_path):
    first = finetune(encoder(), **flags("new", dropout=0), checkpoint_dir=tmp_path)
    again = finetune(config=Path(first["run"], "hparams.json"), gradient_checkpointing=True, checkpoint_dir=tmp_path)
    jobs.assert_same_run(again["run"], first["run"], tolerance=1e-6)
