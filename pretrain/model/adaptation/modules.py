"""Pruning knows each module of a stock model by its role, and watches them through hooks."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn


class Role(Enum):
    """A value lists how that module's name ends in each architecture. The first match counts."""

    QUERY = ("self.query", "q_proj")
    KEY = ("self.key", "k_proj")
    VALUE = ("self.value", "v_proj")
    QKV = ("attn.Wqkv", "attn.c_attn")
    ATTENTION_OUT = ("attention.output.dense", "attn.Wo", "attn.c_proj", "o_proj")
    FF_IN = ("intermediate.dense", "mlp.Wi", "mlp.c_fc", "gate_proj", "up_proj")
    FF_OUT = ("output.dense", "mlp.Wo", "mlp.c_proj", "down_proj")
    HEAD = ("transform.dense", "head.dense")
    HEAD_NORM = ("transform.LayerNorm", "head.layer_norm", "head.norm")
    POST_NORM = ("LayerNorm", "embeddings.norm")  # its output is the residual stream
    PRE_NORM = ("attn_norm", "mlp_norm", "final_norm", "ln_1", "ln_2", "ln_f", "_layernorm", "model.norm")


NORMS = (Role.POST_NORM, Role.PRE_NORM)
WRITERS = (Role.ATTENTION_OUT, Role.FF_OUT)  # they add to the residual stream
# EuroBERT declares a layer's norms after the modules that read them.
_RUNS_BEFORE = {"input_layernorm": "self_attn", "post_attention_layernorm": "mlp"}
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def roles_of(model: Any) -> dict[str, Role]:
    """List the modules that have a role, in the order in which they run."""
    names = [name for name, module in model.named_modules() if not isinstance(module, nn.Identity)]
    for name in list(names):
        layer, _, own = name.rpartition(".")
        if own in _RUNS_BEFORE:
            names.remove(name)
            names.insert(names.index(f"{layer}.{_RUNS_BEFORE[own]}"), name)
    found = {name: next((role for role in Role if name.endswith(role.value)), None) for name in names}
    return {name: role for name, role in found.items() if role}


def normalised(norm: Any, inputs: Tensor) -> Tensor:
    """Apply a LayerNorm or an RMSNorm, without its gain and bias."""
    if isinstance(norm, nn.LayerNorm):
        return F.layer_norm(inputs, norm.normalized_shape, eps=norm.eps)
    return F.rms_norm(inputs, inputs.shape[-1:], eps=norm.variance_epsilon)


def layer_of(name: str) -> int | None:
    match = _LAYER_NUMBER.search(name)
    return int(match[0]) if match else None


def matrix_of(linear: Any) -> Tensor:
    """Return a view of the weight as (outputs, inputs). GPT-2's Conv1D holds it transposed."""
    weight: Tensor = linear.weight.data
    return weight if isinstance(linear, nn.Linear) else weight.T


@contextmanager
def watching(
    model: Any, names: list[str], watch: Callable[[str, Any, Tensor, Tensor], Tensor | None]
) -> Iterator[None]:
    """Call `watch` with each module's name, the module, its input and its output. A result replaces that output."""

    def hook(name: str, module: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor | None:
        return watch(name, module, inputs[0], output)

    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(hook, name)))
        yield
