"""Starting a run as users do, and what it leaves."""

import json
import os
import pty
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pretrain import UsageError, files
from pretrain.config.flags import Flags
from pretrain.config.spec import specs_of
from pretrain.distributed import hardware
from pretrain.train import train
from tests import jobs
from tests.jobs import ROOT, SCRIPT, column, tiny, words

full = pytest.mark.full
OFFLINE = {"HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """The default data set from a local folder, through the deepspeed launcher, outside any git repository."""
    folder = tmp_path_factory.mktemp("bare")
    data = folder / "Salesforce" / "wikitext"
    data.mkdir(parents=True)
    for split, count in (("train", 90), ("validation", 7)):
        (data / f"{split}.txt").write_text("".join(f" = Line {x} of the {split} text = \n\n" for x in range(count)))
    flags = tiny("2024", run_name=None, dataset=None, log_every=4, profile=True)
    result = jobs.run([*jobs.deepspeed(1), SCRIPT, *words(flags)], cwd=folder, **OFFLINE, PYTHONPATH="")
    assert result.returncode == 0, result.stderr
    (run,) = (folder / "2024").iterdir()
    return run, result


def test_the_experiment_directory(bare):
    run, _ = bare
    assert re.fullmatch(r"bert_pretrain(\.\d+){6}\.[a-z0-9]{8}", run.name)
    names = (
        "hparams.json githash.log gitdiff.log ds_config.json environment.json train.log metrics.jsonl tb_dir tokenizer"
    )
    assert {*names.split(), "global_step6", "latest", "model", "best"} <= {path.name for path in run.iterdir()}
    hparams = files.read_json(run / "hparams.json")
    assert hparams.keys() == {*specs_of(Flags), "format_version"} and hparams["dataset"].endswith(
        "/Salesforce/wikitext"
    )
    assert files.read_json(run / "ds_config.json")["zero_optimization"]["offload_optimizer"]["device"] == "cpu"
    assert column(run, "step") == [4, 6, 6]
    board = EventAccumulator(str(run / "tb_dir")).Reload()
    assert [event.value for event in board.Scalars("Train/loss")] == pytest.approx(column(run, "loss"))
    assert {"Train/tflops", "Train/peak_memory_gb", "Train/peak_share", "Validation/loss"} <= {*board.Tags()["scalars"]}


def test_the_terminal_tells_what_matters_and_nothing_of_deepspeeds(bare):
    run, result = bare
    for text in ("parameters", "7 validation documents", "global batch", "fp32", "step 4/6: loss", "tokens/s", "left"):
        assert text in result.stderr and text in (run / "train.log").read_text()
    assert f"--load_checkpoint_dir {run}" in result.stderr and f"tensorboard --logdir {run}/tb_dir" in result.stderr
    assert result.stderr.count("not in a git repository") == 1
    ours, profilers = r"\d\d:\d\d:\d\d |  ", "USDT.*profiler|ERROR:.*gpuGetDeviceCount"
    assert all(re.match(f"{ours}|{profilers}", line) for line in result.stderr.splitlines()), result.stderr


def test_the_profile(bare):
    run, result = bare
    assert json.loads((run / "profile_trace.json").read_text())["traceEvents"]
    assert re.search(r"ms +[\d.]+%  aten::", result.stderr)


def test_the_model_is_a_stock_one(bare):
    folder = str(bare[0] / "model")
    model, report = transformers.AutoModelForMaskedLM.from_pretrained(folder, output_loading_info=True)
    assert type(model) is transformers.RobertaForMaskedLM and not any(report.values())
    assert model.lm_head.decoder.weight is model.roberta.embeddings.word_embeddings.weight
    assert len(transformers.pipeline("fill-mask", folder)("Line 3 of the <mask> text")) == 5
    inputs = transformers.AutoTokenizer.from_pretrained(folder)("a b " * 900, truncation=True, return_tensors="pt")
    assert model(**inputs).logits.shape[1] == 512


WAYS = {
    "deepspeed, two ranks": lambda: [*jobs.deepspeed(2), SCRIPT],
    "deepspeed --module": lambda: [*jobs.deepspeed(1), "--module", "pretrain.train"],
    "torchrun -m": lambda: [*jobs.torchrun(2), "-m", "pretrain.train"],
    "python": lambda: [sys.executable, SCRIPT],
    "pretrain": lambda: ["pretrain", "train"],
}


@full
@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_start(way, tmp_path):
    result = jobs.run([*WAYS[way](), *words(tiny("run#1", run_name=None))], cwd=tmp_path, **OFFLINE)
    assert result.returncode == 0, result.stderr
    (run,) = (tmp_path / "run#1").iterdir()
    assert len(column(run, "loss")) == 6 and result.stderr.count("Finished at step 6") == 1


@full
def test_a_terminal_gets_a_bar_and_the_printed_command_resumes(tmp_path):
    ours, theirs = pty.openpty()
    flags = tiny(tmp_path / "it's $HOME", num_iterations=40)
    command = [sys.executable, SCRIPT, *words(flags)]
    process = subprocess.Popen(command, stderr=theirs, env=jobs.environment())
    os.close(theirs)
    shown = b""
    with pytest.raises(OSError):  # a terminal's end of file
        while True:
            shown += os.read(ours, 65536)
    assert process.wait() == 0 and b"step 3/40" not in shown
    assert re.search(rb"Training: .*/40, loss [\d.]+, lr 0.001, grad norm [\d.]+, [\d,]+ tokens/s, [\d:]+ left", shown)
    resume = re.search(r"resume +(.*) N", shown.decode())[1]
    assert jobs.run([*shlex.split(resume), "41"]).returncode == 0


@full
def test_two_runs_without_a_launcher_do_not_clash(tmp_path):
    commands = ([sys.executable, SCRIPT, *words(tiny(tmp_path, name, num_iterations=60))] for name in "ab")
    processes = [subprocess.Popen(command, env=jobs.environment()) for command in commands]
    assert [process.wait() for process in processes] == [0, 0]


@full
def test_a_wheel_holds_the_data_files(tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    )
    result = jobs.run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", source])
    assert result.returncode == 0, result.stderr
    shutil.rmtree(source)
    result = jobs.cli("train", *words(tiny(tmp_path, recipe="fast")), cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "site" / "pretrain" / "ds_configs" / "zero1_offload.json").exists()


def test_help_lists_each_flag_and_neither_trains_nor_imports_torch(tmp_path):
    result = jobs.run([sys.executable, "-X", "importtime", SCRIPT, "--checkpoint_dir=runs", "--help"], cwd=tmp_path)
    assert result.returncode == 0 and not list(tmp_path.iterdir()) and " torch\n" not in result.stderr
    assert all(f"--{name}=" in result.stdout for name in specs_of(Flags)) and "--mask_prob=0.15" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--checkpoint_dir", "runs", "--num_layer", "2"], "did you mean --num_layers?"),
        (["--checkpoint_dir", "runs", "--lr"], "--lr needs a value"),
        (["--checkpoint_dir", "runs", "--dataset", "a.txt", "b.txt"], "belongs to no flag"),
        (["--checkpoint_dir", "runs"], "--dataset sample"),
    ],
)
def test_bad_input_is_one_message_and_exit_code_2(arguments, message, tmp_path):
    result = jobs.run([sys.executable, SCRIPT, *arguments], cwd=tmp_path, **OFFLINE, HF_HOME=str(tmp_path / "none"))
    assert result.returncode == 2 and message in result.stderr and len(result.stderr.splitlines()) == 1, result.stderr
    assert not (tmp_path / "runs").exists()


REFUSALS = {
    "exactly one": {"checkpoint_dir": None},
    "exactly one of": {"load_checkpoint_dir": "x"},
    "did you mean --lr": {"learning_rate": 1},
    "a whole number": {"batch_size": 2.5},
    "takes a number": {"lr": "fast"},
    "not nan": {"lr": float("nan")},
    "out of range": {"dropout": 1},
    "true or false": {"concatenate": "perhaps"},
    "choose from constant": {"lr_schedule": "step"},
    "try 248 or 256": {"h_dim": 250, "num_heads": 8},
    "more than 1": {"random_replace_prob": 0.6, "unmask_replace_prob": 0.5},
    "missing.txt": {"dataset": "./missing.txt"},
    "empty.txt": {"dataset": "empty.txt"},
    "exclude each other": {"epochs": 1},
    "--run_name": {"run_name": None, "auto_resume": True},
    "is a file": {"checkpoint_dir": "empty.txt/runs"},
    "zero3_offload": {"ds_config": "zero4"},
    "--global_batch_size 12": {"global_batch_size": 12},
    "can't hold one sequence": {"tokens_per_batch": 16},
    "needs a multiple of 2 ranks": {"tensor_parallel": 2},
    "stages 0 and 1": {"tensor_parallel": 2, "ds_config": "zero3"},
    "for masked models": {"arch": "gpt2", "attention_window": 2},
    "no validation text": {"patience": 1, "validation_fraction": 0},
    "mlflow": {"trackers": "mlfow"},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_flags_are_refused_before_any_directory_is_made(message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").write_text(" \n")
    with pytest.raises(UsageError, match=re.escape(message)):
        train(**tiny("runs", **REFUSALS[message]))
    assert os.listdir() == ["empty.txt"]


def test_a_folder_of_runs_is_not_a_run(bare):
    with pytest.raises(UsageError, match=bare[0].name):
        train(load_checkpoint_dir=bare[0].parent)


def test_precisions():
    cpu, gpu = map(hardware.torch.device, ("cpu", "cuda"))
    assert hardware.choose_dtype("auto", ["bf16", "fp32"], cpu) == "bf16"
    assert hardware.choose_dtype("auto", ["fp16", "fp32"], gpu) == "fp16"
    assert hardware.choose_dtype("auto", ["fp16", "fp32"], cpu) == "fp32"
    with pytest.raises(UsageError, match="--dtype fp32"):
        hardware.choose_dtype("fp16", ["fp32"], cpu)
    assert hardware.choose_dtype("bf16", ["fp32"], cpu) == "bf16"


@pytest.mark.parametrize("native", [["fp32"], ["bf16", "fp32"]])
def test_emulated_bf16_draws_a_warning(native, tmp_path, log, monkeypatch):
    monkeypatch.setattr(hardware, "native_precisions", lambda device: native)
    train(**tiny(tmp_path, dtype="bf16", num_iterations=1))
    assert any("emulates" in line for line in log) == ("bf16" not in native)


def test_ranks_share_out_the_cores(monkeypatch):
    monkeypatch.setattr(hardware.psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(hardware, "_cpu_quota", lambda: None)
    assert hardware.threads_for(cores=64, sharers=4, local_size=4) == 8
    assert hardware.threads_for(cores=6, sharers=1, local_size=4) == 6
    assert hardware.threads_for(cores=2, sharers=4, local_size=4) == 1


def test_training_leaves_the_callers_process_as_it_was(tmp_path):
    torch = hardware.torch

    def state():
        return torch.nn.functional.linear, torch.get_rng_state().tolist(), "RANK" in os.environ, torch.get_num_threads()

    before = state()
    train(**tiny(tmp_path, ds_config="zero3", num_iterations=1))
    assert state() == before


def test_a_wordpiece_tokenizer_and_a_model_from_a_folder_of_chinese(tmp_path, capsys):
    from pretrain.commands.data import prepare

    (tmp_path / "中文").mkdir()
    characters = [chr(0x4E00 + x) for x in range(300)]
    lines = ("".join(characters[(line * 7 + x * x) % 300] for x in range(20)) + "。" for line in range(200))
    (tmp_path / "中文" / "一.txt").write_text("\n".join(lines), "utf-8")
    run = train(**tiny(tmp_path, dataset=tmp_path / "中文", new_tokenizer="wordpiece", vocab_size=1000))
    prepare(dataset=tmp_path / "中文", tokenizer=run / "model")
    assert json.loads(capsys.readouterr().out)["unknown_share"] < 0.005


@pytest.mark.hub
def test_a_bert_tokenizer(tmp_path):
    run = train(**tiny(tmp_path, new_tokenizer=None, tokenizer="bert-base-uncased", num_iterations=1))
    assert len(transformers.pipeline("fill-mask", str(run / "model"))("a [MASK] b")) == 5
