"""An object store can't append, so a log's new bytes go up as a tail: an object named after their offset in the log.

Older tails are merged by size, as in a log-structured merge tree, so that they stay few and a byte is seldom resent.
"""

import glob
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import xxhash

from pretrain import files
from pretrain.experiment import layout
from pretrain.storage.bucket import Bucket

SUFFIX = r"\.from([0-9]{12})"
_TAIL = re.compile(f"(.+){SUFFIX}")
_GROWTH = 8  # a part is sent again only when that makes it this many times as long


@dataclass
class _Sent:
    offsets: list[int]  # at which the parts begin, and then the end
    digest: bytes


class Sender:
    """It sends files whole, or only their new bytes if they have merely grown since it last sent them."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._sent: dict[str, _Sent] = {}

    def send(self, name: str, content: bytes, listed: Iterable[str], is_last: bool) -> None:
        """The last time, a log is joined into one object. Event files are not, since TensorBoard reads them in turn."""
        is_events, names = name.startswith(f"{layout.TENSORBOARD}/"), set(listed)
        sent = self._sent.get(name)
        size = sent.offsets[-1] if sent else 0
        has_only_grown = sent and sent.digest == xxhash.xxh3_128_digest(content[:size])
        if not (sent and has_only_grown and name in names) or (is_last and not is_events) or not size:
            self._sent.pop(name, None)
            self._bucket.write(name, content)
            sent = self._sent[name] = _Sent([0, len(content)], xxhash.xxh3_128_digest(content))
        elif len(content) > size:
            self._bucket.write(_part(name, size), content[size:])
            sent = self._sent[name] = _Sent([*sent.offsets, len(content)], xxhash.xxh3_128_digest(content))
            self._merge(name, content, sent.offsets)
        tails = _tails(name, names)
        for offset in sorted(tails.keys() - set(sent.offsets[:-1]), reverse=True):
            if is_events and offset == max(tails):  # a live TensorBoard never gets past a file that vanishes under it
                self._bucket.write(tails[offset], b"")
            else:
                self._bucket.delete(tails[offset])

    def has_tails(self, name: str) -> bool:
        return name in self._sent and len(self._sent[name].offsets) > 2

    def _merge(self, name: str, content: bytes, offsets: list[int]) -> None:
        """The two newest tails stay, since a live TensorBoard may be reading them."""
        end = offsets[-3]
        for number, start in enumerate(offsets[:-3]):
            if end - start >= _GROWTH * (offsets[number + 1] - start):
                self._bucket.write(_part(name, start), content[start:end])
                del offsets[number + 1 : -3]
                return


def parts(log: Path) -> list[Path]:
    """List a downloaded log and the tails that continue it. Those that a merge has covered are passed over."""
    tails = _tails(log.name, (path.name for path in log.parent.glob(f"{glob.escape(log.name)}.from*")))
    found, size = [log], log.stat().st_size
    while size in tails:
        found.append(log.with_name(tails.pop(size)))
        size += found[-1].stat().st_size
    return found


def join(run: Path) -> None:
    """Make whole files of the logs of a run that was downloaded from a bucket."""
    tails = {path: path.with_name(x[1]) for path in run.rglob("*.from*") if (x := _TAIL.fullmatch(path.name))}
    for log in filter(Path.is_file, set(tails.values())):
        files.write_bytes(log, b"".join(part.read_bytes() for part in parts(log)))
    for tail in tails:
        tail.unlink()


def _part(name: str, offset: int) -> str:
    return f"{name}.from{offset:012d}" if offset else name


def _tails(name: str, names: Iterable[str]) -> dict[int, str]:
    return {int(found[2]): found[0] for found in map(_TAIL.fullmatch, names) if found and found[1] == name}
