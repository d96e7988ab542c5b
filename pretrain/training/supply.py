"""Each step's batches, prepared while the step before it runs."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from pretrain.batch import Batch
from pretrain.data.infinite import InfiniteIterator
from pretrain.data.order import Feed
from pretrain.training.task import Task


@dataclass(frozen=True)
class Delivery:
    batches: list[Batch]
    position: Any  # the feed's, after these batches
    waited: float


class Supply:
    def __init__(self, task: Task, feed: Feed) -> None:
        self._task, self._feed = task, feed
        self._steps = InfiniteIterator(feed)
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="batches")
        self._upcoming = self._worker.submit(self._prepare)

    def take(self) -> Delivery:
        began = time.perf_counter()
        batches, position = self._upcoming.result()
        self._upcoming = self._worker.submit(self._prepare)
        return Delivery(batches, position, time.perf_counter() - began)

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)

    def _prepare(self) -> tuple[list[Batch], Any]:
        return [self._task.batch(sequences) for sequences in next(self._steps)], self._feed.position
