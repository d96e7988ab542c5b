"""predict and embed read their input a chunk at a time, and their output appears whole or not at all."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from pretrain import files
from pretrain.config.flags import ReadingFlags
from pretrain.config.paths import absolute, require_writable
from pretrain.config.spec import at_least, flag
from pretrain.data.labelled.items import Item, ItemReader
from pretrain.data.reading import Source
from pretrain.data.reading.source import FileSource
from pretrain.data.sources import open_for_evaluation
from pretrain.errors import RunFailed, UsageError
from pretrain.terminal import ProgressBar

_CHUNK_ROWS, _CHUNK_CHARACTERS = 512, 1 << 17


@dataclass(frozen=True)
class StreamFlags(ReadingFlags):
    """Input and output"""

    dataset: str | None = flag(None, "File, folder, glob or hub name; separate several with commas.")  # type: ignore[assignment]
    dataset_config: str | None = flag(None, "Configuration of a hub data set; one for all, or one each.")
    output: str | None = flag(None, "File to write. One that exists is replaced only by a complete one.")
    max_seq_length: int | None = flag(None, "Else as the model was trained, or up to 512.", at_least(8))
    device: str = flag("auto", "cpu, cuda or cuda:N; auto takes a GPU if there is one.")
    local_rank: int = flag(-1, "Set by the launcher.", at_least(-1))


def require_files(flags: StreamFlags) -> None:
    for name in ("dataset", "output"):
        if getattr(flags, name) is None:
            raise UsageError(f"--{name} is missing; name the file to {'read' if name == 'dataset' else 'write'}")


def opened(flags: StreamFlags) -> tuple[list[Source], Path]:
    """Return the sources and the output's path, checked before the model is loaded."""
    require_files(flags)
    sources = open_for_evaluation(flags)
    return sources, checked_output(Path(absolute(str(flags.output))), sources)


def checked_output(path: Path, sources: Sequence[Source]) -> Path:
    if path.exists() and not path.is_file():
        raise UsageError(f"--output {path} is a folder or a device; name a file")
    path = path.resolve()
    require_writable(path.parent, "--output")
    if any(read.resolve() == path for source in sources if isinstance(source, FileSource) for read in source.paths):
        raise UsageError(f"--output {path} is also read by --dataset; write to another file")
    return path


def chunks(reader: ItemReader, sources: Sequence[Source], activity: str) -> Iterator[list[Item]]:
    sizes = [source.size or 0 for source in sources]
    with ProgressBar(activity, sum(sizes) if all(sizes) else None, in_bytes=True) as progress:
        chunk, size = [], 0
        for item in reader.items(sources):
            chunk.append(item)
            size += sum(map(len, item.texts))
            if len(chunk) == _CHUNK_ROWS or size > _CHUNK_CHARACTERS:
                yield chunk
                chunk, size = [], 0
                progress.show(reader.report.bytes_read)
        if chunk:
            yield chunk


@contextmanager
def replacing_file(path: Path) -> Iterator[BinaryIO]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing_file(path) as file:
            yield file
    except OSError as error:
        raise RunFailed(f"--output {path} can't be written: {error.strerror or error}; make room there") from error


def json_line(record: dict[str, Any]) -> bytes:
    text = json.dumps(record, ensure_ascii=False)
    # Some readers take these for line ends.
    for separator in "\x85\u2028\u2029":
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode() + b"\n"
