"""A corpus is first cut into pieces of about one size, so that even a single file keeps all workers busy."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain
from pathlib import Path

from pretrain import files
from pretrain.data.reading import ReadReport, Source
from pretrain.data.reading.formats.compression import zstd
from pretrain.data.workers.stages import Stage
from pretrain.errors import UsageError

# The size follows from the corpus alone, so that the result doesn't depend on the workers.
_USUAL_PIECES, _SMALLEST_BYTES, _LARGEST_BYTES = 1000, 4 << 20, 512 << 20
_MOST_DOCUMENTS = 200_000
_MOST_PIECES = 50_000


@dataclass(frozen=True)
class Piece:
    path: str
    split: str
    first: int  # the number of its first document in the split, from 1
    documents: int


def as_line(text: str, **more: str | int) -> bytes:
    return json.dumps({"text": text, **more}, ensure_ascii=False).encode() + b"\n"


def lines_of(path: str | Path) -> Iterator[bytes]:
    with zstd.open(path) as file:
        yield from file


def texts_of(path: str | Path) -> Iterator[str]:
    return (json.loads(line)["text"] for line in lines_of(path))


class Cutting:
    def __init__(self, splits: Mapping[str, list[Source]], folder: Path) -> None:
        self._splits, self._folder = splits, folder
        total = sum(source.size or 0 for sources in splits.values() for source in sources)
        size = min(max(total // _USUAL_PIECES, _SMALLEST_BYTES), _LARGEST_BYTES)
        self._tasks = [(name, x, shards) for name in splits for x in splits[name] for shards in _runs(x, size)]
        work = partial(_cut, self._tasks, folder / "pieces", size)
        self.stage = Stage("Reading", folder / "reading", work, self._tasks.__len__)

    def count(self) -> int:
        """List the pieces for `pieces_in`, once all are cut, and count them."""
        for source in chain.from_iterable(self._splits.values()):
            self.report(source)
        pieces: list[Piece] = []
        counts = dict.fromkeys(self._splits, 0)
        for (split, _, _), result in zip(self._tasks, self.stage.results(), strict=True):
            for path, documents in result["pieces"]:
                pieces.append(Piece(path, split, counts[split] + 1, documents))
                counts[split] += documents
        if len(pieces) > _MOST_PIECES:
            raise UsageError(f"The corpus makes over {_MOST_PIECES:,} pieces; work on a part of it at a time")
        files.write_json(self._folder / "pieces.json", list(map(asdict, pieces)))
        return len(pieces)

    def report(self, source: Source) -> ReadReport:
        """Add up a source's tasks, and refuse what one pass over all its files would have refused."""
        report = ReadReport()
        for (_, own, _), result in zip(self._tasks, self.stage.results(), strict=True):
            if own is source:
                report.documents += sum(documents for _, documents in result["pieces"])
                report.blank += result["blank"]
                report.bad_records += result["bad_records"]
        if len(report.bad_records) > source.max_bad_records:
            fault = report.bad_records[source.max_bad_records]
            raise UsageError(f"{fault}; mend it, or raise --max_bad_records from {source.max_bad_records}")
        if not report.documents:
            raise UsageError(f"{source.name} holds no documents; name data that has text")
        return report


def pieces_in(folder: Path) -> list[Piece]:
    return [Piece(**x | {"path": str(folder / "pieces" / x["path"])}) for x in files.read_json(folder / "pieces.json")]


def _runs(source: Source, size: int) -> Iterator[range]:
    """Group consecutive files until they are as large as a piece."""
    first = total = 0
    for number, own in enumerate(source.shard_sizes, 1):
        total += own
        if total >= size or number == source.shard_count:
            yield range(first, number)
            first, total = number, 0


def _cut(tasks: list[tuple[str, Source, range]], folder: Path, size: int, number: int) -> dict:
    (_, source, shards), report = tasks[number], ReadReport()
    lines = map(as_line, chain.from_iterable(source.shard_documents(index, report) for index in shards))
    folder.mkdir(exist_ok=True)
    pieces: list[tuple[str, int]] = []
    for first in lines:
        name, written, documents = f"{number}.{len(pieces)}.zst", 0, 0
        with zstd.open(folder / name, "wb", level=1) as file:
            for line in chain([first], lines):
                written, documents = written + file.write(line), documents + 1
                if written >= size or documents == _MOST_DOCUMENTS:
                    break
        files.sync(folder / name)
        pieces.append((name, documents))
    return {"pieces": pieces, "blank": report.blank, "bad_records": report.bad_records}
