"""Two machines, made of namespaces. Their one link leads to each other, so nothing in them can reach further."""

import os
import shutil
import subprocess
from contextlib import ExitStack

import psutil
import pytest

from tests import jobs
from tests.launch.background import Job, wait_until

ADDRESSES = {"alpha": "10.0.0.1", "beta": "10.0.0.2"}
UNSHARE = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]


class Host:
    """All its processes end with its first one."""

    def __init__(self, name, folder, stack):
        self.name, self.address, self.cache, self._stack = name, ADDRESSES[name], folder / f"{name}-cache", stack
        holder = stack.enter_context(Job([*UNSHARE, "bash", "-c", "echo up; sleep infinity & wait"]))
        holder.wait_for(lambda: holder.output)
        self.pid = psutil.Process(holder.process.pid).children()[0].pid
        # As on Debian, a machine's own name points to its loopback.
        names = {"localhost": "127.0.0.1", **ADDRESSES, name: "127.0.1.1"}
        (hosts := folder / f"{name}-hosts").write_text("".join(f"{at} {host}\n" for host, at in names.items()))
        self.run("mount", "--bind", hosts, "/etc/hosts")
        self.run("mount", "-t", "tmpfs", "none", "/run")
        self.run("hostname", name)
        self.run("ip", "link", "set", "lo", "up")

    def _enter(self, cwd="/"):
        return ["nsenter", "--target", self.pid, "--net", "--uts", "--mount", "--pid", "env", "-C", cwd]

    def run(self, *command, **variables):
        result = jobs.run([*self._enter(), *command], **variables)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def start(self, *command, cwd="/", **variables):
        job = Job([*self._enter(cwd), *command], PRETRAIN_CACHE=str(self.cache), **variables)
        return self._stack.enter_context(job)

    def set_link(self, state):
        self.run("ip", "link", "set", "wire", state)

    def wait_for_port(self, port):
        wait_until(lambda: self.run("ss", "-Hltn", f"sport = {port}"), 60)


@pytest.fixture
def hosts(tmp_path):
    if missing := [name for name in ("unshare", "nsenter", "ip", "ss") if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    probe = subprocess.run([*UNSHARE, "ip", "link", "add", "type", "veth"], capture_output=True, text=True)
    if os.geteuid() or probe.returncode:
        pytest.skip(f"needs root, with the right to make namespaces and a veth pair: {probe.stderr.strip()}")
    with ExitStack() as stack:
        alpha, beta = (Host(name, tmp_path, stack) for name in ADDRESSES)
        ends = [["name", "wire", "netns", str(host.pid)] for host in (alpha, beta)]
        subprocess.run(["ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1]], check=True)
        for host in (alpha, beta):
            host.run("ip", "address", "add", f"{host.address}/24", "dev", "wire")
            host.set_link("up")
        yield alpha, beta
