"""Print the machines of a hostfile that take part, one a line, in the order of DeepSpeed's node ranks."""

import argparse
import os
import sys
from contextlib import redirect_stdout


def active_hosts(hostfile: str, include: str, exclude: str) -> list[str]:
    with redirect_stdout(sys.stderr):
        from deepspeed.launcher.runner import fetch_hostfile, parse_inclusion_exclusion

        hosts = list(parse_inclusion_exclusion(fetch_hostfile(hostfile), include, exclude))
    if not hosts:
        raise ValueError("no machine is left")
    return hosts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--hostfile", "--include", "--exclude"):
        parser.add_argument(name, default="")
    os.environ["DS_ACCELERATOR"] = "cpu"  # reading a file needs no GPU
    try:
        print(*active_hosts(**vars(parser.parse_args())), sep="\n")
    except ValueError as error:
        sys.exit(f"Error: {error}; a --hostfile has lines like `node1 slots=8`, which --include or --exclude pick from")
