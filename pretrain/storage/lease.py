"""A lease (Gray and Cheriton, 1989) lets one job at a time write a run in a bucket.

Leases are numbered, and each is made by a conditional write. The highest number holds, so it is a fencing token too:
a job that was only paused finds a higher one before its next change, and ends. Where a store ignores the condition and
two jobs write one number, the job that finds the other's name in it ends.
"""

import json
import os
import platform
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from loguru import logger

from pretrain.errors import RunFailed, UsageError
from pretrain.storage.bucket import Bucket, BucketError

FOLDER = ".leases"
_RENEW_SECONDS, _EXPIRY_SECONDS = 8.0, 30.0
_LOOKS_IN_A_WAIT = 30


class LeaseLost(RunFailed):
    """Another job has taken the run over."""


class Lease:
    def __init__(self, url: str, what: str) -> None:
        self._bucket, self._what = Bucket(url, what), what
        self.number = 0
        self.loss: LeaseLost | None = None
        self._holder = {"host": platform.node(), "system": _system(), "pid": os.getpid(), "id": secrets.token_hex(8)}
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="lease", daemon=True)

    def acquire(self) -> None:
        numbers = self._numbers()
        if numbers:
            self._wait_for_expiry(numbers[-1])
        self.number = max(numbers, default=0) + 1
        if self._claim():
            self._test_the_condition()
        if rival := self._rival(is_holder=True):
            raise self._in_use(rival)
        for number in numbers or [0]:  # also shows now, and not at the first pruning, whether deleting is allowed
            self._bucket.delete(_name(number))
        self._thread.start()

    def check(self) -> None:
        if not self.loss and self._rival(is_holder=self._thread.ident is not None):
            self.loss = LeaseLost(
                f"Another job has taken over the run {self._bucket.url}, since this one was out of touch for over "
                f"{_EXPIRY_SECONDS:g} seconds or both began at once; this job ends, and leaves the run to that one"
            )
        if self.loss:
            raise self.loss

    def release(self, leaves_a_run: bool) -> None:
        """If this fails, the next job waits for the lease to expire."""
        self._ending.set()
        self._thread.join()
        with suppress(BucketError, LeaseLost):
            self.check()
            if leaves_a_run:
                self._write(is_released=True)
            else:
                self._bucket.delete(_name(self.number))

    def _claim(self) -> bool:
        """Write the lease unless it is there. Refuse a store that takes a plain write and no conditional one."""
        for is_last_try in (False, True):  # a store that has just come back up must not be blamed
            try:
                self._write(exclusive=True)
                return True
            except BucketError as error:
                if self._read(self.number):  # another job's, or a repeated request has met its own first try
                    break
                if is_last_try:
                    raise UsageError(
                        f"{self._what} {self._bucket.url} is in a store without conditional writes, which keep two "
                        f"jobs from writing one run: {error}. Use a store that has them, such as Amazon S3, or train "
                        "in a local folder and copy the run there"
                    ) from None
            self._bucket.write(trial := f"{FOLDER}/trial", b"")
            self._bucket.delete(trial)
        return False

    def _test_the_condition(self) -> None:
        with suppress(BucketError):
            self._write(exclusive=True)
            logger.info(
                f"The store of {self._bucket.url} ignores conditional writes, so of two jobs that start in the same "
                "instant, one is ended only at its next change"
            )

    def _rival(self, is_holder: bool) -> dict[str, Any] | None:
        """Return the job that has a higher number, or has written over this one's lease."""
        if (newest := max(self._numbers(), default=0)) > self.number:
            return self._read(newest) or {"id": None}
        holder = self._read(self.number) if is_holder else {}
        return holder if holder and holder.get("id") != self._holder["id"] else None

    def _keep(self) -> None:
        while not self.loss and not self._ending.wait(_RENEW_SECONDS):
            with suppress(BucketError, LeaseLost):
                self.check()
                self._write()

    def _wait_for_expiry(self, number: int) -> None:
        """Watch for a renewal, so that no two machines' clocks are compared."""
        first = self._read(number)
        if first.get("is_released") or _has_died_here(first):
            return
        logger.info(f"Waiting up to {_EXPIRY_SECONDS:g} seconds, to see whether the run's last job is still alive")
        for _ in range(_LOOKS_IN_A_WAIT):
            time.sleep(_EXPIRY_SECONDS / _LOOKS_IN_A_WAIT)
            if (holder := self._read(number)).get("is_released"):
                return
            if holder != first:
                raise self._in_use(first)

    def _in_use(self, holder: dict[str, Any]) -> UsageError:
        return UsageError(
            f"The run {self._bucket.url} is in use by another job, on {holder.get('host', 'some machine')}; wait for "
            "that to end, or stop it by making a file named STOP in the run"
        )

    def _numbers(self) -> list[int]:
        return sorted(int(name) for name in self._bucket.listing(FOLDER) if name.isdecimal())

    def _read(self, number: int) -> dict[str, Any]:
        return _parsed(self._bucket.read(_name(number)))

    def _write(self, exclusive: bool = False, is_released: bool = False) -> None:
        content = self._holder | {"renewed": time.time(), "is_released": is_released}
        self._bucket.write(_name(self.number), json.dumps(content).encode(), exclusive)


def seems_held(copy: Path) -> bool:
    """Judge by a downloaded copy of the run and this machine's clock, which will do for a listing."""
    holders = (_parsed(path.read_bytes()) for path in (copy / FOLDER).glob("[0-9]*"))
    return any(not x.get("is_released") and time.time() - x.get("renewed", 0) < 2 * _EXPIRY_SECONDS for x in holders)


def _name(number: int) -> str:
    return f"{FOLDER}/{number:08d}"


def _parsed(content: bytes | None) -> dict[str, Any]:
    try:
        return dict(json.loads(content or b"{}"))
    except (ValueError, TypeError):
        return {}


def _system() -> str | None:
    """Name this boot of this machine or container, within which a process id means one process."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return None


def _has_died_here(holder: dict[str, Any]) -> bool:
    if not holder.get("system") or holder["system"] != _system():
        return False
    try:
        return bool(psutil.Process(holder["pid"]).status() == psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)
