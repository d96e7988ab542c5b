"""Faults of a job on GPUs, raised in a real job on the CPU. Each is a context manager, for a case's `fault`."""

import threading
import time
from contextlib import contextmanager
from datetime import timedelta
from unittest.mock import patch

import torch
import torch.distributed as dist

from pretrain.backend.engine import Engine
from pretrain.cli import main
from pretrain.distributed.transfers import Marker
from pretrain.run import job
from pretrain.training import auto_microbatch
from tests.faults import changed_forward, is_last_rank

# In the form of torch's C10D_NCCL_CHECK.
NCCL_ERROR = (
    "NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:94, unhandled cuda error, NCCL version 2.28.9\n"
    "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 101 'invalid device ordinal'\n"
    "Exception raised from create at NCCLUtils.cpp:94 (most recent call first):\nframe #0: c10::Error::Error"
)


def nccl_fails_at_the_start():
    return patch.object(job, "resolve", side_effect=dist.DistBackendError(NCCL_ERROR))


@contextmanager
def last_rank_has_room_for_two_sequences():
    def change(call, batch, loss):
        if is_last_rank() and len(batch.lengths) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return loss

    with (
        changed_forward(change),
        patch.object(auto_microbatch, "tries_first", lambda device: True),
        patch.object(auto_microbatch, "_STRAGGLER_WAIT", timedelta(seconds=2)),
    ):
        yield


@contextmanager
def gpus_hang_in_the_third_step():
    """As in a collective that never ends: each rank is alive, and its GPU's queue stands still."""
    has_hung = threading.Event()

    def hang(call, batch, loss):
        if call == 3:
            has_hung.set()
            time.sleep(3600)
        return loss

    with changed_forward(hang), patch.object(Marker, "wait", lambda self: time.sleep(3600 * has_hung.is_set())):
        yield


@contextmanager
def connecting_takes_memory():
    """As NCCL does: a step that first uses its collectives fails once the largest batch has filled the memory."""
    sizes, step = [], Engine.step

    def first_step(*arguments, **options):
        assert sizes[:1] in ([], [1]), "the first step came after a large batch"
        return step(*arguments, **options)

    with (
        changed_forward(lambda call, batch, loss: sizes.append(len(batch.lengths)) or loss),
        patch.object(auto_microbatch, "tries_first", lambda device: True),
        patch.object(Engine, "step", first_step),
    ):
        yield


def train_within(fault, flags):
    with fault():
        main(["train", *flags])
