"""No file of a run or a model can run code."""

import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch

from pretrain import UsageError, files
from pretrain.backend import unpickling
from pretrain.checkpoint import checkpoints
from pretrain.commands.inference import evaluate
from pretrain.commands.runs import export
from pretrain.train import train
from tests import forks
from tests.jobs import run_cases, tiny, weights

MODEL_STATES, OPTIMIZER_STATES = "mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_optim_states.pt"


class Call:
    """Unpickling this calls the function."""

    def __init__(self, function, *arguments):
        self._call = function, arguments

    def __reduce__(self):
        return self._call


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return train(**tiny(tmp_path_factory.mktemp("pickles"), num_iterations=2, checkpoint_every=1))


@pytest.fixture
def run(original, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    return shutil.copytree(original, tmp_path / "run")


def replace(path, write):
    """Whoever can write the file can write its checksum too."""
    write(path)
    manifest = files.read_json(path.with_name("manifest.json"))
    manifest["files"] |= checkpoints.manifest_entries([path])
    files.write_json(path.with_name("manifest.json"), manifest)


def plant(path, marker):
    state = torch.load(path, weights_only=False) | {"extra": Call(os.mkdir, str(marker))}
    replace(path, lambda path: torch.save(state, path))


def content_of(folder):
    return {path: files.checksum(path) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", [MODEL_STATES, OPTIMIZER_STATES])
def test_a_checkpoint_that_names_a_function_is_refused_by_every_reader(name, run, tmp_path):
    plant(run / "global_step2" / name, tmp_path / "ran")
    before = content_of(tmp_path)
    for read in (
        lambda: train(load_checkpoint_dir=run, num_iterations=3),
        lambda: train(load_checkpoint_dir=run / "global_step2", num_iterations=3),
        lambda: train(fork_from=run, checkpoint_dir=tmp_path, num_iterations=3),
        lambda: export(str(run), output=str(tmp_path / "exported")),
    ):
        with pytest.raises(UsageError, match=rf"{name} is refused as unsafe: it names posix\.mkdir"):
            read()
    assert list(tmp_path.iterdir()) == [run] and content_of(tmp_path) == before
    train(load_checkpoint_dir=run / "global_step1")  # the message's remedy


def test_a_stored_deepspeed_config_cannot_name_a_module_to_import(run):
    section = {"torch_autocast": {"enabled": True, "lower_precision_safe_modules": ["this.Module"]}}
    files.write_json(run / "ds_config.json", files.read_json(run / "ds_config.json") | section)
    with pytest.raises(UsageError, match=r"ds_config\.json is refused as unsafe"):
        train(load_checkpoint_dir=run, num_iterations=3)


@pytest.mark.full
def test_all_ranks_refuse_what_one_finds(run, tmp_path):
    plant(run / "global_step2" / OPTIMIZER_STATES, tmp_path / "ran")
    cases = {"resume": {"load_checkpoint_dir": str(run), "num_iterations": 3}}
    code, message = run_cases(tmp_path, cases)["resume"]
    assert code == 2 and "unsafe" in message and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "write",
    [
        lambda value, path: path.write_bytes(pickle.dumps(value)),
        lambda value, path: torch.save(value, path, _use_new_zipfile_serialization=False),
        lambda value, path: torch.save(value, path, pickle_protocol=4),
    ],
)
def test_other_forms_of_pickle_are_refused_too(write, tmp_path):
    write(Call(os.mkdir, str(tmp_path / "ran")), tmp_path / "file.pt")
    with pytest.raises(UsageError, match="unsafe") as refusal:
        unpickling.load(tmp_path / "file.pt")
    assert "weights_only" not in str(refusal.value) and not (tmp_path / "ran").exists()


def test_a_known_name_is_no_way_to_reach_code(tmp_path):
    torch.save({"weight": torch.ones(2), "found": Call(getattr, torch.ones(1), "numpy")}, tmp_path / "file.pt")
    state = unpickling.load(tmp_path / "file.pt")
    assert state["weight"].tolist() == [1, 1] and not callable(state["found"])


def resume_and_list_unpickled_names(run):
    names = []
    sys.addaudithook(lambda event, arguments: names.append(arguments) if event == "pickle.find_class" else None)
    train(load_checkpoint_dir=run, num_iterations=3)
    train(fork_from=run, checkpoint_dir=Path(run).parent, num_iterations=4)
    export(run, output=f"{run}.model")
    assert not names
    torch.load(Path(run, "global_step3", MODEL_STATES), weights_only=False)
    assert names


@pytest.mark.full
def test_no_library_uses_pythons_own_unpickler_on_a_run(run):
    forks.run(resume_and_list_unpickled_names, str(run))


def test_a_models_bin_weights_load_unless_they_name_a_function(run, tmp_path):
    model, expected = run / "model", evaluate(str(run), dataset="sample", max_validation_documents=3)
    state = weights(model)
    (model / "model.safetensors").unlink()
    torch.save(state, model / "pytorch_model.bin")
    assert evaluate(str(run), dataset="sample", max_validation_documents=3) == expected
    torch.save(state | {"extra": Call(os.mkdir, str(tmp_path / "ran"))}, model / "pytorch_model.bin")
    with pytest.raises(UsageError):
        evaluate(str(run), dataset="sample")
    assert not (tmp_path / "ran").exists()
