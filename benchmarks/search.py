"""This benchmark measures encoding and reranking beside sentence-transformers, and the memory that pairs take.

python -m benchmarks.search encoding BEIR_FOLDER
python -m benchmarks.search memory CORPUS
"""

import json
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import fire
import numpy as np

from benchmarks.measuring import PRETRAIN, measure, print_table
from pretrain.data.labelled.beir import BeirFolder
from pretrain.data.labelled.items import Item
from pretrain.data.reading import ReadOptions, open_corpus

_PROMPTS = {"query": "query: ", "document": "passage: "}


def raced(contenders: list[Callable[[], np.ndarray]], rounds: int) -> list[str]:
    """Return the least seconds of ours and of theirs, their ratio, and the largest difference in their outputs."""
    seconds, outputs = np.empty((rounds, 2)), {}
    for number, which in np.ndindex(seconds.shape):
        began, outputs[which] = time.perf_counter(), contenders[which]()
        seconds[number, which] = time.perf_counter() - began
    ours, theirs = seconds.min(0)
    return [f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.2f}", f"{np.abs(outputs[0] - outputs[1]).max():.1e}"]


def encoding(
    folder: str,
    model: str = "intfloat/e5-small-v2",
    reranker: str = "cross-encoder/ms-marco-MiniLM-L6-v2",
    documents: int = 128,
    rounds: int = 2,
) -> None:
    """Both sides have their default batches, fp32, and E5's prompts. Loading is left out."""
    from sentence_transformers import CrossEncoder, SentenceTransformer

    from pretrain.config.finetune_flags import PromptFlags
    from pretrain.inference.reranker import Reranker, stored_reranker
    from pretrain.inference.sentence_vectors import SentenceEncoder
    from pretrain.model.loading.pretrained import StoredModel
    from pretrain.model.loading.vector_settings import vector_settings

    data, stored = BeirFolder(Path(folder), ReadOptions()), StoredModel(model)
    items = {"query": list(data.queries.values()), "document": [x for _, x in islice(data.documents(), documents)]}
    ours: Any = SentenceEncoder(
        stored, "auto", vector_settings(stored, None).with_prompts(PromptFlags(*_PROMPTS.values()))
    )
    theirs, table = SentenceTransformer(model), []
    for role, own in items.items():
        stock: Any = partial(theirs.encode, [item.texts[0] for item in own], prompt=_PROMPTS[role])
        table.append([f"{len(own)} x {role}", *raced([partial(ours, own, role), stock], rounds)])
    pairs = [Item("", x.texts + y.texts) for x, y in zip(items["query"], items["document"], strict=False)]
    scorer: Any = CrossEncoder(reranker)
    contenders: list[Any] = [
        partial(Reranker(stored_reranker(reranker, "--reranker"), "auto", None), pairs),
        partial(scorer.predict, [pair.texts for pair in pairs]),
    ]
    table.append([f"{len(pairs)} x reranked pair", *raced(contenders, rounds)])
    print_table(["", "pretrain, s", "sentence-transformers, s", "ratio", "largest difference"], table)


def memory(corpus: str, pairs: int = 50_000, model: str = "google/bert_uncased_L-2_H-128_A-2") -> None:
    """Fine-tune for a few steps on some triples, and on ten times as many, which are drawn from the corpus's words."""
    texts = islice(open_corpus(corpus, None, ReadOptions()).train.documents(), 2000)
    words, rng, table = [word for text in texts for word in text.split()], random.Random(0), []
    for count in (pairs, 10 * pairs):
        with tempfile.TemporaryDirectory() as folder:
            with (path := Path(folder, "pairs.jsonl")).open("w") as file:
                for _ in range(count):
                    sizes = {"anchor": 6, "positive": 20, "negative": 20}
                    print(json.dumps({x: " ".join(rng.choices(words, k=y)) for x, y in sizes.items()}), file=file)
            flags: dict[str, Any] = {
                "dataset": path,
                "epochs": 640 / count,
                "checkpoint_dir": folder,
                "cache_dir": folder,
            }
            measured = measure([*PRETRAIN, "finetune", model], task="embedding", **flags)
            peaks = (f"{peak:.2f}" for peak in (measured.peak_gb, measured.peak_own_gb))
            table.append([f"{count:,}", f"{path.stat().st_size / 1e6:.0f}", f"{measured.seconds:.0f}", *peaks])
    print_table(["triples", "MB", "seconds", "peak GB", "mapped files aside"], table)


if __name__ == "__main__":
    fire.Fire({"encoding": encoding, "memory": memory})
