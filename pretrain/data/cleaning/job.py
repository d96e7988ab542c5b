"""A cleaning job owns its output folder: it starts one, goes on with an unfinished one, or reports a finished one."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from loguru import logger

from pretrain import files
from pretrain.config.spec import show
from pretrain.data.cleaning import decontamination
from pretrain.data.cleaning.flags import CleaningFlags
from pretrain.data.cleaning.steps import EXAMPLES, Steps
from pretrain.data.reading import Corpus, Source
from pretrain.data.reading.cleaned import RECORD, REMOVED, record_in
from pretrain.data.workers.flags import WorkerFlags
from pretrain.data.workers.pieces import Cutting
from pretrain.data.workers.stages import Stage, run_stages
from pretrain.errors import UsageError
from pretrain.text import one_line

_WORK, _LOCK = ".work", ".lock"
_LOCK_WAIT_SECONDS = 5  # for the workers of a job that was just killed


def clean(
    corpora: Sequence[Corpus],
    tests: Sequence[Source],
    output: Path,
    flags: CleaningFlags,
    workers: WorkerFlags,
    cache: Path,
) -> dict[str, Any]:
    """Return the counts of the training split, with those of any validation split under its name."""
    # Validation comes first, so that a copy is removed from the training split and no longer flatters the loss.
    splits = {"validation": [x.validation for x in corpora if x.validation], "train": [x.train for x in corpora]}
    index = decontamination.index_of(tests)
    settings = asdict(flags) | {"decontaminate": [source.fingerprint(cache) for source in tests]}
    identity = files.digest([[source.fingerprint(cache) for source in sources] for sources in splits.values()])
    record = {"settings": settings, "input": identity, "result": None}
    with _owned(output, record) as stored:
        if stored["result"] is None:
            decontamination.save_index(index, output / _WORK)
            stored["result"] = _run(splits, Steps(flags, output, output / _WORK), workers)
            for folder in (output, output / REMOVED):
                files.clear_leftovers(folder)
            files.write_json(output / RECORD, stored)
        else:
            logger.info(f"{output} is already finished")
        shutil.rmtree(output / _WORK, ignore_errors=True)
        (output / _LOCK).unlink()
    return dict(stored["result"])


@contextmanager
def _owned(output: Path, record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Lock the folder and yield its record. If the input proves to be bad, the folder is left as if never used."""
    existed, lock = output.exists(), files.Lock(output / _LOCK)
    _require_same(output, record)
    output.mkdir(parents=True, exist_ok=True)
    if not lock.acquire(_LOCK_WAIT_SECONDS):
        raise UsageError(f"--output {output} is being written by another job; wait for that to end")
    with ExitStack() as held:
        held.callback(lock.release)
        if not (stored := _require_same(output, record)):
            files.write_json(output / RECORD, stored := record)
        for name in (_WORK, REMOVED):
            (output / name).mkdir(exist_ok=True)
        try:
            yield stored
        except UsageError:
            for path in sorted(output.iterdir(), key=lambda path: path.name == RECORD):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            if not existed:
                output.rmdir()
            raise


def _require_same(output: Path, record: Mapping[str, Any]) -> dict[str, Any] | None:
    stored = record_in(output)
    if stored is None:
        if output.exists() and any(not name.startswith((_LOCK, f".{RECORD}")) for name in os.listdir(output)):
            raise UsageError(f"--output {output} holds other files; name a new or empty folder")
        return None
    theirs, own = stored["settings"], record["settings"]
    changes = [
        f"another --{name}" if name == "decontaminate" else f"--{name} {show(theirs.get(name))}"
        for name in own
        if theirs.get(name) != own[name]
    ]
    if changes := changes + ["other data or reading flags"] * (stored["input"] != record["input"]):
        raise UsageError(f"--output {output} was begun with {' and '.join(changes)}; name a new folder, or delete it")
    return stored


def _run(splits: Mapping[str, list[Source]], steps: Steps, workers: WorkerFlags) -> dict[str, Any]:
    folder, cutting = steps.folder, Cutting(splits, steps.folder)
    writing = Stage("Writing", folder / "writing", steps.write, cutting.count)
    stages = [
        cutting.stage,
        Stage("Filtering and hashing", folder / "judging", steps.judge, cutting.count),
        Stage("Finding copies", folder / "pairing", steps.copies.pair, steps.copies.bucket_count),
        writing,
    ]
    run_stages(stages, workers)
    results, reasons = writing.results(), steps.flags.reasons
    for reason in reasons:
        if examples := [text for result in results for text in result["examples"].get(reason, ())][:EXAMPLES]:
            count = sum(result["removed"].get(reason, 0) for result in results)
            logger.info(f"{reason}: {count:,} removed, such as" + "".join(f"\n  {one_line(x)}" for x in examples))
    counts = {name: _counts([x for x in results if x["split"] == name], reasons) for name in splits if splits[name]}
    return counts.pop("train") | counts


def _counts(results: list[dict[str, Any]], reasons: list[str]) -> dict[str, Any]:
    documents = sum(result["documents"] for result in results)
    removed = {reason: sum(result["removed"].get(reason, 0) for result in results) for reason in reasons}
    return {"documents": documents, "kept": documents - sum(removed.values()), "removed": removed}
