"""This benchmark plants copies and test rows in a corpus, and measures what `pretrain clean` finds, and how fast.

python -m benchmarks.cleaning accuracy CORPUS TEST_FILE
python -m benchmarks.cleaning speed CORPUS
python -m benchmarks.cleaning training CORPUS
"""

import json
import random
import sys
import tempfile
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import fire

from benchmarks.measuring import PRETRAIN, measure, print_table, trained
from pretrain.data.reading import ReadOptions, open_corpus
from pretrain.data.workers.pieces import as_line, lines_of

CLEAN = (*PRETRAIN, "clean")


def documents_of(name: str, most: int | None = None, column: str | None = None) -> list[str]:
    return list(islice(open_corpus(name, None, ReadOptions(column)).train.documents(), most))


def written(path: Path, texts: Iterable[str]) -> Path:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"".join(map(as_line, texts)))
    return path


def shingles(text: str) -> set[tuple[str, ...]]:
    words = text.lower().split()
    return set(zip(*(words[start:] for start in range(5)), strict=False))


def jaccard(first: str, second: str) -> float:
    own, other = shingles(first), shingles(second)
    return len(own & other) / max(1, len(own | other))


def changed(text: str, share: float, rng: random.Random) -> str:
    words = text.split()
    for index in rng.sample(range(len(words)), max(1, round(share * len(words)))):
        words[index] = f"x{rng.getrandbits(32):x}"
    return " ".join(words)


def accuracy(corpus: str, tests: str, text_column: str = "text", planted: int = 2000) -> None:
    """A removed original is counted by its true similarity to the document that it is said to copy."""
    rng, originals = random.Random(0), list(dict.fromkeys(documents_of(corpus)))
    long = [text for text in originals if len(text.split()) >= 100]
    groups = {"Exact copies": rng.sample(originals, planted)}
    for share in (0.005, 0.05):
        pairs = [(text, changed(text, share, rng)) for text in rng.sample(long, planted)]
        if share < 0.05:
            groups["Near copies of 100 words, at 0.9 or more"] = [x[1] for x in pairs if jaccard(*x) >= 0.9]
        else:
            similarity = sum(jaccard(*x) for x in pairs) / planted
            groups[f"5% of the words changed, at {similarity:.2f}"] = [x[1] for x in pairs]
    rows = documents_of(tests, planted, text_column)
    groups["Test rows"] = rows
    groups["Test rows of 6 words or more, within a text"] = [
        f"{changed(rng.choice(long), 0.5, rng)} {row}"
        for row in rows
        if len([x for x in row.split() if x.isalnum()]) > 5
    ]
    texts = [*originals, *(text for group in groups.values() for text in group)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        measure(CLEAN, dataset=written(folder / "dirty.jsonl", texts), output=folder / "clean", decontaminate=tests)
        records = [json.loads(line) for path in (folder / "clean" / "removed").iterdir() for line in lines_of(path)]
    removed, first, table = {x["document"] - 1: x for x in records}, len(originals), []
    for title, group in groups.items():
        count = sum(index in removed for index in range(first, first + len(group)))
        table.append([title, f"{len(group):,}", f"{count:,}", f"{count / len(group):.2%}"])
        first += len(group)
    own = [x for index, x in removed.items() if index < len(originals)]
    likeness = [
        jaccard(x["text"], texts[int(x["detail"].split()[-1]) - 1]) if "copy" in x["reason"] else 0 for x in own
    ]
    for low, high in ((0.8, 1.01), (0.7, 0.8), (0, 0.7)):
        title, count = f"Originals, at {low} to {high:.1f}", sum(low <= x < high for x in likeness)
        table.append([title, f"{len(originals):,}", f"{count:,}", f"{count / len(originals):.3%}"])
    print_table(["", "documents", "removed", "share"], table)


def by_hand(shards: str, folder: str, workers: int) -> None:
    """This is datatrove's own example of MinHash, which also removes exact copies, with its quickest word splitter."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline import dedup
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter
    from datatrove.utils.word_tokenizers import WordTokenizer

    methods = {"word_tokenize": staticmethod(str.split), "sent_tokenize": None, "span_tokenize": None}
    words, config = type("Words", (WordTokenizer,), methods)(), dedup.MinhashConfig(num_buckets=16)
    tasks, removed = len(list(Path(shards).iterdir())), JsonlWriter(f"{folder}/removed", compression="zstd")
    stages: list[tuple[list[Any], int]] = [
        ([JsonlReader(shards), dedup.MinhashDedupSignature(f"{folder}/signatures", config, words)], tasks),
        (
            [dedup.MinhashDedupBuckets(f"{folder}/signatures", f"{folder}/pairs", config=config, lines_to_buffer=256)],
            16,
        ),
        ([dedup.MinhashDedupCluster(f"{folder}/pairs", f"{folder}/ids", config)], 1),
        (
            [
                JsonlReader(shards),
                dedup.MinhashDedupFilter(f"{folder}/ids", removed),
                JsonlWriter(f"{folder}/kept", compression="zstd"),
            ],
            tasks,
        ),
    ]
    for number, (pipeline, count) in enumerate(stages):
        LocalPipelineExecutor(pipeline, count, min(count, workers), f"{folder}/log{number}", start_method="fork").run()


def speed(corpus: str) -> None:
    """The peak is that of the largest process. The pipeline by hand needs orjson, and an xxhash before 4."""
    texts, table = documents_of(corpus), []
    tenth = texts[: len(texts) // 10]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for part in range(2):
            written(folder / "tenth" / f"{part}.jsonl", tenth[part::2])
            written(folder / "whole" / f"{part}.jsonl", texts[part::2])
        script = (sys.executable, "-m", "benchmarks.cleaning", "by_hand")
        for size, workers in (("tenth", 2), ("whole", 2), ("whole", 1)):
            measured = measure(CLEAN, dataset=folder / size, output=folder / f"{size}{workers}", workers=workers)
            table.append(["pretrain clean", size, str(workers), f"{measured.seconds:.1f}", f"{measured.peak_gb:.2f}"])
        measured = measure([*script, folder / "tenth", folder / "by_hand", 2])
        table.append(["datatrove by hand", "tenth", "2", f"{measured.seconds:.1f}", f"{measured.peak_gb:.2f}"])
    print(f"The whole has {len(texts):,} documents, and {sum(map(len, texts)) / 1e6:.0f} million characters")
    print_table(["", "input", "workers", "seconds", "peak GB"], table)


def training(corpus: str, documents: int = 14_000, steps: int = 600, **flags: Any) -> None:
    """Three documents in ten are copies, of one in a hundred of the others, as boilerplate is."""
    rng, texts = random.Random(0), list(dict.fromkeys(documents_of(corpus)))
    rng.shuffle(texts)
    held_out, originals = texts[:500], texts[500 : 500 + documents]
    dirty = originals + rng.choices(originals[: documents // 100], k=documents * 3 // 7)
    table = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        measure(CLEAN, dataset=written(folder / "dirty.jsonl", dirty), output=folder / "clean")
        measure([*PRETRAIN, "tokenizer"], dataset=folder / "clean", output=folder / "tokenizer", vocab_size=4096)
        common: dict[str, Any] = {
            "recipe": "fast",
            "model_size": "tiny",
            "num_iterations": steps,
            "tokenizer": folder / "tokenizer",
        }
        common |= {"validation_dataset": written(folder / "held_out.jsonl", held_out), **flags}
        for data in ("dirty.jsonl", "clean"):
            rows, _ = trained(dataset=folder / data, **common)
            table.append([data, f"{rows[-2]['loss']:.3f}", f"{rows[-1]['val_loss']:.3f}"])
    print_table(["", "training loss", "loss on clean held-out text"], table)


if __name__ == "__main__":
    fire.Fire({"accuracy": accuracy, "speed": speed, "training": training, "by_hand": by_hand})
