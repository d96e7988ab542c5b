"""Pretrain language encoders with DeepSpeed.

The names here and `pretrain.train.train` are the public interface. Each is imported when it is first used.
"""

import importlib
from typing import Any

from pretrain.errors import PretrainError, RunFailed, RunStopped, UsageError

__version__ = "0.2.0"

_HOMES = {
    "InfiniteIterator": "pretrain.data.sampler",
    "RobertaMLMModel": "pretrain.library",
    "collate_function": "pretrain.library",
    "compare": "pretrain.comparison.compare",
    "create_data_iterator": "pretrain.library",
    "create_model": "pretrain.library",
    "embed": "pretrain.commands.inference",
    "finetune": "pretrain.run.finetune",
    "masking_function": "pretrain.library",
    "mine": "pretrain.commands.mine",
    "predict": "pretrain.commands.inference",
}

__all__ = ["PretrainError", "RunFailed", "RunStopped", "UsageError"]
__all__ += _HOMES


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pretrain' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
