"""The `sample` corpus: the language reference that comes with Python."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pretrain.data.reading.data_file import Content
from pretrain.data.reading.fingerprints import digest_of
from pretrain.data.reading.formats.lines import utf8_size
from pretrain.data.reading.options import Reading, ReadOptions
from pretrain.data.reading.source import Source
from pretrain.errors import UsageError


class SampleSource(Source):
    def __init__(self) -> None:
        try:
            from pydoc_data.topics import topics
        except ImportError:
            raise UsageError("sample is pydoc_data.topics, which this Python lacks; use --dataset PATH") from None
        self._topics = [topics[name] + "\n\n" for name in sorted(topics)]
        super().__init__("sample", ReadOptions(documents="paragraph"), sum(map(utf8_size, self._topics)), 1)

    @contextmanager
    def _open(self, index: int, reading: Reading) -> Iterator[Content]:
        yield self._chunks(reading)

    def _chunks(self, reading: Reading) -> Iterator[str]:
        for topic in self._topics:
            reading.report.bytes_read += utf8_size(topic)
            yield topic

    def _quick_identity(self) -> Any:
        return digest_of(self._topics)
