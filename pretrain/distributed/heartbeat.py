"""A heartbeat notices a rank that has died or gone silent, even while this one is stuck waiting for it.

It also notices a GPU that hangs in a collective while all ranks are alive.
"""

import math
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from pretrain.distributed.transfers import Marker
from pretrain.errors import RunFailed

_SECONDS_BETWEEN_BEATS = 1
# For the main thread to run into the same fault, and end in good order.
_GRACE_SECONDS = 10
# At the whole timeout NCCL's watchdog aborts the process, which then can write nothing.
_SHARE_BEFORE_WATCHDOG = 0.9
_FRAMES_SHOWN = 12
_SOURCE_LINE = re.compile(r"\[\S+:\d+\] ")


class Heartbeat:
    def __init__(self, timeout: timedelta, record: Callable[[RunFailed], None], device: torch.device) -> None:
        self._timeout, self._record, self._device_moved_at = timeout, record, time.monotonic()
        self._group = dist.new_group(backend="gloo", timeout=timeout)
        self._leaving = threading.Event()
        self._has_failed = False
        self._failed_rank: int | None = None
        self._thread = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._thread.start()
        threading.Thread(target=self._follow, args=(device,), name="device", daemon=True).start()

    def end(self, with_all_ranks: bool) -> None:
        self._has_failed = not with_all_ranks
        self._leaving.set()
        self._thread.join(None if with_all_ranks else 2 * _SECONDS_BETWEEN_BEATS)

    def lost_contact(self, error: BaseException) -> RunFailed:
        rank = self._failed_rank
        if "NCCL" in str(error):
            message = describe_nccl_error(error)
        elif rank is not None:
            message = (
                f"Lost contact with rank {rank}, which failed; its own error is on its standard error and, once "
                f"training has begun, in the run's errors/rank{rank}.log"
            )
        else:
            cause = _SOURCE_LINE.sub("", str(error).partition("\n")[0]).partition(". ")[0][:200]
            message = (
                f"Lost contact with another rank: it failed, or was silent for --timeout_minutes "
                f"{self._timeout.total_seconds() / 60:g} ({cause}). A rank that failed leaves its error in the run's "
                "errors/; mend that or the network, and start the same command again"
            )
        return RunFailed(message).on_this_rank()

    def _beat(self) -> None:
        try:
            self._beat_until_a_rank_leaves()
        except RuntimeError as error:
            if not self._leaving.wait(_GRACE_SECONDS):
                self._exit(self.lost_contact(error))

    def _exit(self, failure: RunFailed) -> None:
        """Nothing can interrupt a collective that waits for ever, so this is the one way out."""
        self._record(failure)
        print(f"Error on rank {dist.get_rank()}: {failure}", file=sys.stderr, flush=True)
        os._exit(failure.exit_code)

    def _follow(self, device: torch.device) -> None:
        """Note when the device's queue last moved. A hung collective blocks this thread, and not the heartbeat."""
        while not self._leaving.wait(_SECONDS_BETWEEN_BEATS):
            with suppress(RuntimeError):  # the main thread meets a device's error too, and reports it
                Marker(device).wait()
            self._device_moved_at = time.monotonic()
        self._device_moved_at = math.inf

    def _exit_if_hung(self) -> None:
        waited = time.monotonic() - self._device_moved_at
        if waited > _SECONDS_BETWEEN_BEATS + _SHARE_BEFORE_WATCHDOG * self._timeout.total_seconds():
            stack = traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0])
            self._exit(
                RunFailed(
                    f"This rank's GPU has finished nothing for {waited:.0f} seconds, most likely in an NCCL collective "
                    "that another rank never joined. Set NCCL_DEBUG=INFO to see more, mend that, and start the same "
                    f"command again. The rank is waiting here:\n{''.join(stack[-_FRAMES_SHOWN:]).rstrip()}"
                ).on_this_rank()
            )

    def _beat_until_a_rank_leaves(self) -> None:
        is_over, failed_rank = 0, -1
        while not is_over:
            is_leaving = self._leaving.wait(_SECONDS_BETWEEN_BEATS)
            self._exit_if_hung()
            news = torch.tensor([is_leaving, dist.get_rank() if is_leaving and self._has_failed else -1])
            dist.all_reduce(news, dist.ReduceOp.MAX, self._group)
            is_over, failed_rank = news.tolist()
        if failed_rank >= 0 and not self._leaving.is_set():
            self._failed_rank = failed_rank
            raise RuntimeError(f"rank {failed_rank} failed")


def describe_nccl_error(error: BaseException) -> str:
    """Keep every line but the C++ stack: the first names only a place in torch, and the cause follows it."""
    lines = str(error).partition("\nException raised from ")[0].splitlines()
    cause = " ".join(filter(None, map(str.strip, lines))).rstrip(".")
    return f"NCCL failed: {cause}. Set NCCL_DEBUG=INFO to see more, mend that, and start the same command again"


def is_lost_contact(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error))
