"""A released run goes on reading its corpus by the rules that it began with."""

import json
import shutil

import pytest

from pretrain.train import train
from tests.jobs import assert_same_run
from tests.releases.freeze import FROZEN


@pytest.mark.full
def test_a_released_run_keeps_a_file_that_is_now_held_out(tmp_path):
    frozen, corpus = FROZEN / "format1", tmp_path / "corpus"
    run = shutil.copytree(frozen / "classic", tmp_path / "run")
    lines = (frozen / "corpus.txt").read_bytes().splitlines(keepends=True)
    corpus.mkdir()
    (corpus / "web-train.0.txt").write_bytes(b"".join(lines[:20]))
    (corpus / "web-validation.0.txt").write_bytes(b"".join(lines[20:]))

    train(load_checkpoint_dir=run, dataset=corpus)

    assert_same_run(run, frozen / "classic.whole", 1e-4)
    stored = json.loads((run / "hparams.json").read_text())
    assert (stored["reader_version"], stored["documents"]) == (1, "line")
