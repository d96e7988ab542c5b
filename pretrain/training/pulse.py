"""Noticing a rank that has died or gone silent, even while this one is stuck waiting for it."""

import os
import sys
import threading
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from pretrain.errors import RunFailed

_SECONDS_BETWEEN_BEATS = 1
# For the main thread to run into the same fault, and end in good order.
_GRACE_SECONDS = 10


class Pulse:
    def __init__(self, timeout: timedelta, record: Callable[[RunFailed], None]) -> None:
        self._timeout, self._record = timeout, record
        self._group = dist.new_group(backend="gloo", timeout=timeout)
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="pulse", daemon=True)
        self._thread.start()

    def end(self, with_all_ranks: bool) -> None:
        self._leaving.set()
        self._thread.join(None if with_all_ranks else 2 * _SECONDS_BETWEEN_BEATS)

    def lost_contact(self, error: BaseException) -> RunFailed:
        failure = RunFailed(
            f"Lost contact with another rank: it failed, or was silent for --timeout_minutes "
            f"{self._timeout.total_seconds() / 60:g} ({str(error).splitlines()[0][:200]}). A rank that failed leaves "
            "its error in the run's errors/; mend that or the network, and start the same command again"
        )
        failure.is_shared = False
        return failure

    def _beat(self) -> None:
        try:
            is_over = torch.zeros(1)
            while not is_over:
                is_over += self._leaving.wait(_SECONDS_BETWEEN_BEATS)
                dist.all_reduce(is_over, group=self._group)
        except RuntimeError as error:
            if not self._leaving.wait(_GRACE_SECONDS):
                # Nothing can interrupt a collective that waits for ever, so this is the one way out.
                failure = self.lost_contact(error)
                self._record(failure)
                print(f"Error: {failure}", file=sys.stderr, flush=True)
                os._exit(failure.exit_code)


def is_lost_contact(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error))
