"""A CPU can run most paths that a GPU takes. Each here is a context manager, for a case's `fault`."""

import functools
from contextlib import contextmanager
from unittest.mock import patch

import torch

from pretrain.backend import flat_step, muon
from pretrain.distributed.collectives import Collectives
from pretrain.model import compilation, kernels
from tests import faults


def gpu_kernels():
    return patch.object(kernels, "for_device", lambda device: kernels.GpuKernels())


@contextmanager
def gpu_step():
    made = []
    with (
        gpu_kernels(),
        patch.object(flat_step, "collectives_for", lambda device: made.append(None) or Collectives()),
        patch.object(flat_step, "_ELEMENTS_PER_COPY", 5000),
        small_buckets(),
        batched_muon(),
    ):
        yield
    assert made


def small_buckets():
    return patch.multiple(flat_step, _BUCKET_ELEMENTS=5000, _BUCKET_ELEMENTS_PER_RANK=1)


def batched_muon():
    return patch.object(muon, "batch_elements", lambda device: 3 * 32 * 32)


@contextmanager
def gpu_step_with_a_nan():
    with gpu_step(), faults.nan_in_third_step():
        yield


@contextmanager
def gpu_step_in_fp16():
    with gpu_step(), faults.fp16_on_any_cpu():
        yield


@contextmanager
def compiling(backend=None):
    """Compile on any device, and fail at a graph break. Without a `backend`, yield the graphs, run as they are."""
    graphs = []

    def keep(graph, example_inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    with (
        gpu_kernels(),
        patch.object(compilation, "compiled", functools.cache(compilation.compiled.__wrapped__)),
        patch.object(torch, "compile", functools.partial(torch.compile, backend=backend or keep, fullgraph=True)),
    ):
        yield graphs
