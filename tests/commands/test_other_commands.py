import json
import sys

import pytest
import torch
import transformers

from pretrain import UsageError
from pretrain.cli import COMMANDS
from pretrain.commands.data import prepare, tokenizer
from pretrain.commands.doctor import doctor
from pretrain.commands.inference import evaluate, fill
from pretrain.commands.runs import export, runs
from pretrain.errors import RunFailed
from pretrain.train import train
from tests import jobs
from tests.case_runner import run_case
from tests.jobs import tiny, weights

DOCUMENTS = ["plain", 'a "quote"', "中文 and\u2028a separator", "\x1b[31mred"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    train(**tiny(folder, "masked", checkpoint_every=3, num_iterations=20, keep_checkpoints=0))
    train(**tiny(folder, "causal", arch="gpt2"))
    run_case(tiny(folder, "halted", stop_at=2))
    return folder


def test_help_for_every_command_and_a_misspelt_one():
    listed = jobs.cli("--help").stdout
    assert all(f"\n  {name} " in listed for name in COMMANDS)
    result = jobs.cli("exprot")
    assert result.returncode == 2 and "pretrain export" in result.stderr
    result = jobs.cli("fill", "model")
    assert result.returncode == 2 and "TEXT is missing" in result.stderr


def test_the_version_is_the_changelogs_newest():
    name, version = jobs.cli("--version").stdout.split()
    assert name == "pretrain" and (jobs.ROOT / "CHANGELOG.md").read_text().split("\n## ")[1].split()[0] == version


def test_the_deepspeed_launchers_flag_may_come_before_the_command():
    result = jobs.cli("--local_rank=0", "finetune", "--help")
    assert result.returncode == 0 and result.stdout.startswith("Usage: pretrain finetune")


@pytest.mark.parametrize("variables", [{}, {"PYTHONIOENCODING": "ascii"}])
def test_preview_prints_one_json_string_a_line_without_torch(variables, tmp_path):
    (tmp_path / "a,b.jsonl").write_text("\n".join(json.dumps({"text": x}) for x in DOCUMENTS * 3))
    command = [sys.executable, "-X", "importtime", "-m", "pretrain", "preview", "--dataset", "a,b.jsonl"]
    result = jobs.run([*command, "--limit", "0"], cwd=tmp_path, **variables)
    assert list(map(json.loads, result.stdout.splitlines())) == DOCUMENTS * 3 and " torch\n" not in result.stderr
    assert len(jobs.run([*command, "--limit", "2"], cwd=tmp_path).stdout.splitlines()) == 2


def test_training_reuses_what_tokenizer_and_prepare_made(tmp_path, capsys, log):
    (tmp_path / "text.txt").write_text("\n".join(f"line number {x}" for x in range(50)))
    tokenizer(dataset=tmp_path / "text.txt", output=tmp_path / "tokens", kind="unigram", vocab_size=60)
    data = {"dataset": tmp_path / "text.txt", "tokenizer": tmp_path / "tokens", "max_seq_length": 48}
    prepare(**data)
    report = json.loads(capsys.readouterr().out)
    loaded = transformers.AutoTokenizer.from_pretrained(tmp_path / "tokens")
    lengths = [len(loaded(f"line number {x}")["input_ids"]) for x in range(50)]
    assert (report["documents"], report["sequences"], report["tokens"]) == (50, 50, sum(lengths))
    assert report["length_percentiles"]["p100"] == max(lengths) - 2 and report["unknown_share"] == 0
    train(**tiny(tmp_path, **data, new_tokenizer=None, num_iterations=1))
    assert any("Using the cached tokens" in line for line in log)


def test_export_takes_any_kept_step_and_replaces_only_a_model(folder, tmp_path):
    run, output = str(folder / "masked"), tmp_path / "out"
    export(run, output=output, step="3")
    torch.testing.assert_close(weights(output), weights(train(**tiny(tmp_path, num_iterations=3))), atol=0, rtol=0)
    assert "for 3 steps" in (output / "README.md").read_text()
    export(run, output=output, step="best")
    torch.testing.assert_close(weights(output), weights(folder / "masked" / "best"), atol=0, rtol=0)
    with pytest.raises(UsageError, match="keeps steps 3, 6"):
        export(run, output=output, step="4")
    (output / "notes.txt").write_text("mine")
    for taken in (output, folder / "masked" / "model"):
        with pytest.raises(UsageError, match="would be lost"):
            export(run, output=taken)


def test_fill_agrees_with_the_stock_pipeline(folder, capsys):
    expected = transformers.pipeline("fill-mask", str(folder / "masked" / "model"))("the <mask> of a class", top_k=3)
    fill(str(folder / "masked"), "the <mask> of a class", top=3)
    lines = capsys.readouterr().out.splitlines()
    assert [float(x.partition("%")[0]) for x in lines] == pytest.approx([100 * x["score"] for x in expected], abs=0.006)
    fill(str(folder / "causal"), "the name of")
    assert len(capsys.readouterr().out.splitlines()) == 5
    with pytest.raises(UsageError, match="no <mask>"):
        fill(str(folder / "masked"), "nothing")
    with pytest.raises(UsageError, match="pretrain export"):
        fill(str(folder / "halted"), "a <mask>")


def test_evaluate_a_causal_model_as_stock_transformers_does(folder, tmp_path):
    (tmp_path / "one.txt").write_text("The name of a class is an object.")
    location = folder / "causal" / "model"
    tokens, model = (
        transformers.AutoTokenizer.from_pretrained(location),
        transformers.GPT2LMHeadModel.from_pretrained(location),
    )
    ids = tokens("The name of a class is an object.", return_tensors="pt")["input_ids"]
    scores = evaluate(str(folder / "causal"), dataset=tmp_path / "one.txt")
    assert scores["loss"] == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-5)


def test_runs(folder, tmp_path, capsys):
    runs(str(folder), plot=tmp_path / "curves.png")
    table = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert "finished" in table["masked"] and "20/20" in table["masked"] and "arch=gpt2" in table["causal"]
    assert "stopped" in table["halted"] and (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_doctor(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "file").touch()
    with pytest.raises(RunFailed, match="see run disk above"):
        doctor(checkpoint_dir=tmp_path / "file" / "runs")
    report = capsys.readouterr().out
    assert "ok      training step" in report and "warning hub" in report and "--new_tokenizer bpe" in report
    assert f"torch {torch.__version__}" in report and "choose another path" in report


@pytest.mark.parametrize("flags", [{}, {"concatenate": True}, {"arch": "gpt2"}, {"arch": "gpt2", "concatenate": True}])
def test_prepare_counts_held_out_documents_too(flags, capsys):
    data = {"dataset": "sample", "new_tokenizer": "bpe", "vocab_size": 400, "max_seq_length": 48, **flags}
    for fraction in (0, 0.05):
        prepare(**data, validation_fraction=fraction)
    whole, split = map(json.loads, capsys.readouterr().out.splitlines())
    assert (whole["training_sequences"], whole["training_tokens"]) == (split["sequences"], split["tokens"])
    assert split["training_tokens"] < split["tokens"] and split["validation_documents"] > 0
