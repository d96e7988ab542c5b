"""What a release wrote opens and resumes, and its names still exist. The release is taken from git's history."""

import io
import json
import subprocess
import sys
import tarfile

import pytest

import pretrain
from pretrain.config.flags import Flags
from pretrain.train import train
from tests.jobs import ROOT, assert_same_run, run, tiny

# One commit for each format version.
RELEASES = {1: "25139fd"}
RUNS = {
    "classic": {"dropout": 0.1},
    # The recipe's values may be tuned between releases; a run keeps those that it began with.
    "fast": {"recipe": "fast", "sampled_vocabulary": 100, "tokens_per_batch": 256, "lr": None},
}
WRITE = """
import json, sys
import pretrain
from tests.case_runner import run_case
codes = [run_case(case)[0] for case in json.loads(sys.argv[1])]
print(json.dumps({"codes": codes, "names": pretrain.__all__, "file": pretrain.__file__}))
"""


@pytest.fixture(scope="module", params=RELEASES)
def released(request, tmp_path_factory):
    """A folder in which the release has run each case to its end, and once more up to a stop."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASES[request.param]], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs a clone with its history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder / "code", filter="data")
    cases = [tiny(folder, name, **flags) for name, flags in RUNS.items()]
    cases += [tiny(folder, f"{name}.stopped", **flags, stop_at=3) for name, flags in RUNS.items()]
    result = run([sys.executable, "-c", WRITE, json.dumps(cases)], folder / "code", PYTHONPATH=str(folder / "code"))
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout.splitlines()[-1])
    assert report["codes"] == [0, 0, 143, 143] and report["file"].startswith(str(folder))
    assert json.loads((folder / "classic" / "hparams.json").read_text())["format_version"] == request.param
    return folder, report["names"]


@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_resumes_to_the_result_that_its_release_gives(name, released):
    folder, _ = released
    resumed = train(load_checkpoint_dir=folder / f"{name}.stopped")
    assert_same_run(resumed, folder / name, 1e-4)
    # These runs are too short to show a later recipe's schedule in their losses.
    assert json.loads((resumed / "hparams.json").read_text())["widen_within"] is None


def test_the_default_recipe_still_gives_the_released_run(released, tmp_path):
    assert_same_run(train(**tiny(tmp_path, **RUNS["classic"])), released[0] / "classic", 1e-4)


def test_released_names_and_flags_remain(released):
    folder, names = released
    flags = json.loads((folder / "classic" / "hparams.json").read_text()).keys() - {"format_version"}
    assert set(names) <= set(pretrain.__all__) and flags <= vars(Flags()).keys()
