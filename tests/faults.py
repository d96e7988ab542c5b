"""Things that go wrong in a run. Each is a context manager, for a case's `fault`."""

import errno
import os
import resource
import signal
import sys
import threading
from contextlib import contextmanager
from unittest.mock import patch

import torch

from pretrain.backend import flat_step
from pretrain.checkpoint import saver
from pretrain.model.heads.language_model import LanguageModel
from pretrain.training import auto_microbatch


def is_last_rank():
    return int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1


def changed_forward(change):
    """`change` takes the number of the training call, its batch and its loss."""
    forward, calls = LanguageModel.forward, []

    def changed(self, batch, predict=False):
        if not self.training:
            return forward(self, batch, predict)
        calls.append(None)
        return change(len(calls), batch, forward(self, batch))

    return patch.object(LanguageModel, "forward", changed)


def nan_in_third_step():
    return changed_forward(lambda call, _, loss: loss * torch.nan if call == 3 and is_last_rank() else loss)


def infinite_loss_with_finite_gradient():
    return changed_forward(lambda call, _, loss: loss + torch.inf if call == 3 and is_last_rank() else loss)


def nan_from_third_step():
    return changed_forward(lambda call, _, loss: loss * torch.nan if call >= 3 else loss)


def _out_of_memory(call, batch, loss):
    if len(batch.lengths) > 2:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return loss


@contextmanager
def room_for_two_sequences():
    with changed_forward(_out_of_memory), patch.object(auto_microbatch, "tries_first", lambda device: True):
        yield


def out_of_memory_in_fifth_step():
    return changed_forward(lambda call, batch, loss: _out_of_memory(call, batch, loss) if call == 5 else loss)


def wait_for_the_save():
    for thread in threading.enumerate():
        if thread.name == saver.THREAD_NAME:
            thread.join()


@contextmanager
def files_limited_from_fourth_step():
    """The kernel fails each write past 100 kB on the last rank, as a full disk would."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

    def limit(call, _, loss):
        if call == 4 and is_last_rank():
            wait_for_the_save()
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        return loss

    try:
        # A late import would leave a cut-off .pyc behind.
        with changed_forward(limit), patch.object(sys, "dont_write_bytecode", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


FILE_TOO_LARGE = os.strerror(errno.EFBIG)


@contextmanager
def fp16_on_any_cpu():
    """torch computes in fp16 on every CPU, slowly; only the checks for native support stand in the way."""
    from deepspeed.accelerator import get_accelerator

    from pretrain.distributed import hardware

    accelerator = type(get_accelerator())
    with (
        patch.object(hardware, "native_precisions", lambda device: ["fp16", "fp32"]),
        patch.object(accelerator, "is_fp16_supported", lambda self: True),
        patch.object(accelerator, "supported_dtypes", lambda self: [torch.float, torch.half, torch.bfloat16]),
    ):
        yield


def deepspeeds_own_gradient_path():
    """As with tensor parallelism."""
    return patch.object(flat_step, "applies", lambda config: False)
