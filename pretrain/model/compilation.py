"""Regional compilation gives torch.compile one layer, head or loss at a time, so that equal layers share a graph."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
# A model needs at most four graphs of one function, and a process may train several models.
_MOST_GRAPHS = 64


class CompilerFailed(Exception):
    """The compiler of a run that can do without it raised an error, in a forward pass."""


@dataclass(frozen=True)
class Compiler:
    is_optional: bool = False

    def wrap(self, part: Callable[..., T], is_fixed: bool) -> Callable[..., T]:
        function = compiled(part, is_fixed)

        def call(*arguments: Any) -> T:
            try:
                return function(*arguments)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Dynamo, Inductor, Triton and the C++ compiler each have kinds of their own
                if type(error).__module__ == "torch.utils.checkpoint":  # this is how it ends a recomputation
                    raise
                cause = getattr(error, "inner_exception", error)
                line = str(cause).strip().partition("\n")[0]
                raise CompilerFailed(f"{type(cause).__name__}: {line[:300]}") from error

        return call if self.is_optional else function


@cache
def compiled(part: Callable[..., T], is_fixed: bool) -> Callable[..., T]:
    """One graph serves batches of all sizes, unless their shape is fixed, which allows faster kernels."""
    from torch._functorch import config as autograd_config
    from torch.fx.experimental import _config as shape_config

    # Two sizes that happen to be equal in the first batch must not be taken for one.
    with_own_sizes = shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    with_constant_floats = torch._dynamo.config.patch(specialize_float=True, recompile_limit=_MOST_GRAPHS)
    # An error must show in the forward pass, which can be run again.
    with_backward = autograd_config.patch(force_non_lazy_backward_lowering=True)
    function = with_own_sizes(with_constant_floats(with_backward(torch.compile(part, dynamic=True))))

    def call(*arguments: Any) -> T:
        for argument in arguments if is_fixed else ():
            if isinstance(argument, Tensor):
                torch._dynamo.mark_static(argument)
        result: T = function(*arguments)
        return result

    return call
