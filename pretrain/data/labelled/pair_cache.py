"""Pairs that are too many for memory are tokenised a block at a time into the token cache, and mapped from there."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any

from pretrain import files
from pretrain.data import store
from pretrain.data.labelled.contrastive import ContrastiveEncoder, TokenRows
from pretrain.data.labelled.dataset import LaterRows, identity_of
from pretrain.data.labelled.held_out import text_key
from pretrain.data.labelled.items import Item, LabelledData
from pretrain.data.labelled.negatives import without_negatives
from pretrain.errors import UsageError
from pretrain.terminal import ProgressBar

_FORMAT = "pairs 1"


def cached_rows(data: LabelledData, encoder: ContrastiveEncoder, cache: Path) -> tuple[TokenRows, LabelledData, str]:
    """Return all training rows, the data as it stands once they are known, and a hash of their texts."""
    later = data.later_rows
    assert later
    flags = asdict(later.reader.flags) | {"dataset": None, "validation_dataset": None}
    contents = [source.fingerprint(cache) for source in later.sources]
    firsts = [identity_of(items) for items in (data.training, data.validation)]
    folder = cache / "tokens" / files.digest(_FORMAT, contents, flags, firsts, encoder.fingerprint())
    names = [source.name for source in later.sources]
    summary = store.cached(folder, "tokenising the pairs", lambda draft: _build(draft, data, later, encoder), names)
    encoder.truncated, encoder.first_truncated = summary["truncated"]
    rows = TokenRows(**{name: store.mapped(folder / name, dtype) for name, dtype in TokenRows.DTYPES.items()})
    validation = without_negatives(data.validation, set(summary["trained_on"]))
    return rows, replace(data, validation=validation, skipped=data.skipped + summary["skipped"]), summary["identity"]


def _build(folder: Path, data: LabelledData, later: LaterRows, encoder: ContrastiveEncoder) -> dict[str, Any]:
    identity, trained_on, ends = "", set[int](), {"text_offsets": 0, "row_offsets": 0}
    blocks = _apart_from(data.validation, later, trained_on) if later.is_held_out else later.blocks()
    has_scores = any(len(item.values) > 1 for item in data.training)
    sizes = [source.size or 0 for source in later.sources]
    with ExitStack() as stack:
        outputs = {name: stack.enter_context((folder / name).open("wb")) for name in TokenRows.DTYPES}
        progress = stack.enter_context(ProgressBar("Tokenising", sum(sizes) if all(sizes) else None, in_bytes=True))
        before = later.reader.report.bytes_read
        for number, items in enumerate(chain([data.training], blocks)):
            if not has_scores and (scored := next((item for item in items if len(item.values) > 1), None)):
                raise UsageError(
                    f"{scored.place}: the row has a teacher's scores, but none of the first {later.first:,} has; put "
                    "the scored rows first, or leave the scores out with --ignore_columns"
                )
            identity, arrays = files.digest(identity, identity_of(items)), dict(vars(encoder.token_rows(items)))
            for name, end in list(ends.items()):
                ends[name], arrays[name] = end + int(arrays[name][-1]), end + arrays[name][bool(number) :]
            for name, dtype in TokenRows.DTYPES.items():
                outputs[name].write(arrays[name].astype(dtype, copy=False).data)
            progress.show(later.reader.report.bytes_read - before)
    return {
        "identity": identity,
        "skipped": later.skipped,
        "trained_on": sorted(trained_on),
        "truncated": [encoder.truncated, encoder.first_truncated],
    }


def _apart_from(held: list[Item], later: LaterRows, trained_on: set[int]) -> Iterator[list[Item]]:
    """Leave out the held-out anchors and positives, and note the held-out negatives that are trained on."""
    taken = {text_key(text) for item in held for text in item.texts[:2]}
    negatives = {text_key(text) for item in held for text in item.texts[2:]}
    for block in later.blocks():
        kept = without_negatives([item for item in block if taken.isdisjoint(map(text_key, item.texts[:2]))], taken)
        later.skipped += len(block) - len(kept)
        if negatives:
            trained_on.update(negatives.intersection(text_key(text) for item in kept for text in item.texts))
        yield kept
