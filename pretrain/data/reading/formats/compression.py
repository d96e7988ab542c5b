"""A file's bytes, decompressed. Compression is known by its signature, since names are often wrong."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from pretrain.data.reading.options import Reading
from pretrain.errors import UsageError

CHUNK_BYTES = 1 << 20
SUFFIXES = frozenset({".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz"})

_SIGNATURE = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)
_OPENERS: dict[str, Callable] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
# zstandard puts no cap on a call's output, and a byte can grow 32,768 times.
_ZSTD_INPUT_BYTES = 2048


def compression_of(head: bytes) -> str | None:
    match = _SIGNATURE.match(head)
    return match.lastgroup if match else None


def byte_chunks(path: Path, reading: Reading) -> Generator[bytes, None, None]:
    """The content in chunks, of which all but the last have at least `CHUNK_BYTES`."""
    compression = None
    try:
        with path.open("rb") as file:
            compression = compression_of(file.peek(16))
            for chunk in _decompressed(file, compression):
                reading.reached(file.tell())
                yield chunk
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.errno:
            raise unreadable(reading.name, error) from None
        raise UsageError(
            f"{reading.name} is a damaged or cut-off {compression} file ({error}); copy or download it again"
        ) from None


def unreadable(name: object, error: OSError) -> UsageError:
    return UsageError(f"{name} can't be read: {error.strerror or error}; check that it is there and open to this user")


def _decompressed(file: BinaryIO, compression: str | None) -> Iterator[bytes]:
    if compression is None:
        yield from iter(partial(file.read, CHUNK_BYTES), b"")
    elif compression == "zstd":
        yield from _zstd_chunks(file)
    else:
        with _OPENERS[compression](file) as content:
            yield from iter(partial(content.read, CHUNK_BYTES), b"")


def _zstd_chunks(file: BinaryIO) -> Iterator[bytes]:
    """Decode frame by frame, because zstandard's own reader takes a cut-off file for a whole one."""
    import zstandard

    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    frame = decompressor.decompressobj()
    output = bytearray()
    while data := (frame.eof and frame.unused_data) or file.read(_ZSTD_INPUT_BYTES):
        if frame.eof:
            frame = decompressor.decompressobj()
        try:
            output += frame.decompress(data)
        except zstandard.ZstdError as error:
            raise OSError(str(error)) from None
        while len(output) >= CHUNK_BYTES:
            yield bytes(output[:CHUNK_BYTES])
            del output[:CHUNK_BYTES]
    if not frame.eof:
        raise EOFError("it ends inside a frame")
    if output:
        yield bytes(output)
