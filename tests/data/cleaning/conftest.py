import json
import random

import pytest

from pretrain.commands.clean import clean
from pretrain.data.reading import ReadOptions, open_corpus
from pretrain.data.workers import pieces


def prose(seed, words=120):
    rng = random.Random(seed)
    return " ".join(f"w{rng.randrange(5000)}" for _ in range(words))


def written(path, texts):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def documents(folder):
    return list(open_corpus(str(folder), None, ReadOptions()).train.documents())


def removed(folder):
    return [json.loads(line) for path in sorted((folder / "removed").iterdir()) for line in pieces.lines_of(path)]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "_SMALLEST_BYTES", 20_000)


@pytest.fixture
def cleaned(tmp_path):
    """Cleans the texts, and returns the result with the kept documents."""

    def run(texts, name="clean", **flags):
        result = clean(dataset=written(tmp_path / "in.jsonl", texts), output=tmp_path / name, **{"workers": 1} | flags)
        return result, documents(tmp_path / name)

    return run
