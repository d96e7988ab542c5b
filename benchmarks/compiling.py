"""This script is `pretrain train`, with `--compile auto` taking any run for a long one.

A CPU gets a GPU's kernels, which are slower there, so that it can rehearse the compiler and its check.
"""

import sys
from unittest.mock import patch

from pretrain.cli import main
from pretrain.model import kernels
from pretrain.training import auto_compile

if __name__ == "__main__":
    with (
        patch.object(auto_compile, "_FEWEST_MINUTES", 0),
        patch.object(kernels, "for_device", lambda device: kernels.GpuKernels()),
    ):
        main(["train", *sys.argv[1:]])
