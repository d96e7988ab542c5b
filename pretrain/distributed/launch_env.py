"""The launcher's environment variables give this process its rank. They are read before torch is imported."""

import ipaddress
import os
import re
import socket
import time
from collections.abc import Iterable
from dataclasses import dataclass

import psutil

from pretrain.config.paths import python_path
from pretrain.errors import UsageError

_SECONDS_TO_CONNECT = 10
_OF_A_RANK = re.compile(r"(LOCAL_|CROSS_)?(RANK|SIZE|WORLD_SIZE)|(MASTER|TORCHELASTIC|OMPI_COMM|PMIX?)_.*|SLURM_PROCID")


@dataclass(frozen=True)
class LaunchEnv:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    address: str | None = None
    port: str | None = None


def launch_env() -> LaunchEnv:
    variables = os.environ
    address, port = variables.get("MASTER_ADDR"), variables.get("MASTER_PORT")
    port = port and str(_number("MASTER_PORT"))
    if "RANK" in variables and "WORLD_SIZE" in variables:
        rank = _number("RANK")
        local_rank = _number("LOCAL_RANK") if "LOCAL_RANK" in variables else 0
        return LaunchEnv(rank, _number("WORLD_SIZE"), local_rank, address, port)
    # A batch script has SLURM_NTASKS too, though it is one process; only srun's tasks have a step.
    # What is typed into the shell of `srun --pty` is one process as well.
    if "SLURM_PROCID" in variables and "SLURM_STEP_NUM_TASKS" in variables and "SLURM_PTY_PORT" not in variables:
        address = address or first_host(variables.get("SLURM_STEP_NODELIST", "localhost"))
        port = port or str(20000 + (_number("SLURM_JOB_ID") * 16 + _number("SLURM_STEP_ID")) % 10000)
        names = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
        return LaunchEnv(_number(names[0]), _number(names[1]), _number(names[2]), address, port)
    if "OMPI_COMM_WORLD_RANK" in variables:
        rank, size, local_rank = (_number(f"OMPI_COMM_WORLD_{name}") for name in ("RANK", "SIZE", "LOCAL_RANK"))
        return LaunchEnv(rank, size, local_rank, address, port or "29500")
    return LaunchEnv()


def without_launcher() -> dict[str, str]:
    """Return the environment for a helper process, which is no rank and finds this package even in a checkout."""
    variables = {name: value for name, value in os.environ.items() if not _OF_A_RANK.fullmatch(name)}
    return variables | {"PYTHONPATH": python_path()}


def first_host(node_list: str) -> str:
    """Return the first name of a SLURM list such as gpu[03-06,09],cpu1."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def wait_for_main(env: LaunchEnv, seconds: float) -> None:
    """Wait until rank 0 listens. torch would wait twice as long as it is told, and print its C++ stack each time."""
    deadline = time.monotonic() + seconds
    while env.rank:
        try:
            socket.create_connection((env.address, int(str(env.port))), _SECONDS_TO_CONNECT).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise TimeoutError(f"rank 0 doesn't answer: {error.strerror or error}") from None
            time.sleep(0.2)


def outside_address(host: str) -> str:
    """Return the host's IPv4 address, or "" if it has none here that another machine could use."""
    try:
        address = socket.gethostbyname(host)
    except (OSError, UnicodeError):
        return ""
    return "" if ipaddress.ip_address(address).is_loopback else address


def interface_towards(addresses: Iterable[str]) -> str | None:
    """Find the network interface by which this machine reaches the first address that isn't empty."""
    address = next(filter(None, addresses), None)
    if address is None:
        return None
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        if probe.connect_ex((address, 9)):  # this looks the route up, and sends nothing
            return None
        own = probe.getsockname()[0]
    return next((name for name, held in psutil.net_if_addrs().items() if own in (x.address for x in held)), None)


def _number(name: str) -> int:
    text = os.environ.get(name, "")
    if not text.isdecimal():
        raise UsageError(f"The launcher's variable {name} is {text!r}, not a number; set it, or use a launcher")
    return int(text)
