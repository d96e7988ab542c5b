"""torch's deterministic algorithms make a GPU repeat a run bit for bit, as a CPU does by itself."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.utils.deterministic

from pretrain.distributed.context import environment

_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"


@contextmanager
def deterministic(is_on: bool) -> Iterator[None]:
    """The caller gets its own settings back."""
    settings = torch.utils.deterministic
    was_on, only_warned = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    filled = settings.fill_uninitialized_memory  # type: ignore[attr-defined]
    # With `warn_only`, FlashAttention would keep its atomic additions.
    torch.use_deterministic_algorithms(is_on)
    settings.fill_uninitialized_memory = False  # type: ignore[attr-defined]  # nothing here reads such memory
    try:
        with environment({_WORKSPACE: os.environ.get(_WORKSPACE, ":4096:8")} if is_on else {}):
            yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        settings.fill_uninitialized_memory = filled  # type: ignore[attr-defined]


def lacks_deterministic_form(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "does not have a deterministic implementation" in str(error)
