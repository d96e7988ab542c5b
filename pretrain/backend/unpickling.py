"""DeepSpeed's checkpoints are pickles. They are read by torch's weights-only unpickler, so that none can run code."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch

from pretrain.errors import UsageError
from pretrain.hub import summary
from pretrain.text import one_line

# DeepSpeed stores these beside its tensors. Nothing here reads them, so not even their own code runs.
_KNOWN = (
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
    "builtins.getattr",  # the first releases of Python 3.11 pickle an enum's member as a call of this
)


class _Placeholder:
    def __init__(self, *arguments: Any) -> None:
        """It takes the place of each known object, and does nothing."""


def load(path: Path) -> Any:
    """Map a file's tensors into memory. No environment variable overrides a `weights_only` that is given."""
    placeholders: list[Any] = [(_Placeholder, name) for name in _KNOWN]
    try:
        with torch.serialization.safe_globals(placeholders), warnings.catch_warnings(action="ignore"):
            return torch.load(path, "cpu", weights_only=True, mmap=True)
    except Exception as error:
        if isinstance(error, OSError | MemoryError):
            raise UsageError(f"{path} can't be read ({summary(error)}); restore it from a copy") from None
        # torch's own message advises turning the check off.
        found = re.search(r"GLOBAL (\S{1,200})", str(error))
        cause = f"it names {one_line(found[1])}, which could run code" if found else "it is no plain file of tensors"
        raise UsageError(
            f"The checkpoint's file {path} is refused as unsafe: {cause}. Nothing in it has run. Find out who can "
            "write to the run, and restore that checkpoint from a copy or name an earlier one"
        ) from None


def check(folder: Path, rank: int = 0, ranks: int = 1) -> None:
    """Try a rank's share of a checkpoint's pickles, with those that only DeepSpeed's own tools would read."""
    for path in sorted(folder.glob("*.pt"))[rank::ranks]:
        load(path)
