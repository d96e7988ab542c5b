"""This script checks a GPU machine that has no network, with the kit that `make gpu-kit` gathers.

It installs the kit's wheels into a temporary environment on top of this interpreter's packages, runs the GPU tests,
and times this trainer beside both baselines, with profiles. A part that fails or overruns doesn't stop the rest.
It imports only the standard library until the wheels are installed.
"""

import argparse
import filecmp
import json
import os
import re
import shlex
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
KIT, WHEELS, TOKENIZER, TEXT = ROOT / ".gpu-kit", "wheels", "tokenizer", "text.txt"
REPORT, LOG = "report.txt", "log.txt"
OPTIONAL_PARTS = (
    *("doctor", "tests", "zero1", "trainer", "classic", "zero1_offload", "all_ranks"),
    *("fast", "fast_again", "nondeterministic", "compiled", "compiled_again"),
)
WARM_UP_STEPS = 20  # the profile is taken within them


@dataclass(frozen=True)
class Size:
    model_size: str
    batch_size: int
    steps: int


@dataclass
class Parts:
    """Parts run one after another before a deadline. Each one's verdict is written as soon as it is known."""

    output: Path
    seconds: float
    variables: dict[str, str]
    skipped: Sequence[str] = ()
    failed: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._deadline = time.monotonic() + self.seconds
        for name in (REPORT, LOG):
            (self.output / name).write_text("")

    def report(self, text: str) -> None:
        print(text, flush=True)
        with (self.output / REPORT).open("a", encoding="utf-8") as file:
            print(text, file=file)

    def run(self, name: str, fraction: float, command: Sequence[Any], summarise: Callable[[str], str]) -> bool:
        """Give the command that fraction of the whole time at most, and report what `summarise` makes of its output."""
        if any(word in self.skipped for word in name.split()):
            self.report(f"skipped {name}")
            return False
        began = time.monotonic()
        limit = min(fraction * self.seconds, self._deadline - began)
        try:
            if limit <= 0:
                raise TimeoutError("no time was left for it")
            verdict, summary = "ok", summarise(self._output_of(list(map(str, command)), limit))
        except Exception as error:  # the later parts must run, whatever this one did
            verdict, summary = "FAILED", str(error) or repr(error)
            self.failed.append(name)
        self.report(f"{verdict:<8}{name} ({time.monotonic() - began:.0f} s)\n{_indented(summary)}")
        return verdict == "ok"

    def _output_of(self, words: list[str], limit: float) -> str:
        with (self.output / LOG).open("a+b", buffering=0) as log:
            log.write(os.fsencode(f"\n$ {shlex.join(words)}\n"))
            start = log.tell()
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(words, cwd=ROOT, env=self.variables, start_new_session=True, **streams)
            try:
                problem = process.wait(limit) and f"exit code {process.returncode}"
            except subprocess.TimeoutExpired:
                problem = f"stopped after {limit:.0f} seconds"
            finally:
                _end_session(process.pid)
                process.wait()
            log.seek(start)
            output = log.read().decode(errors="replace")
        if problem:
            raise RuntimeError("\n".join([f"{problem}; {LOG} has all the output", *output.splitlines()[-12:]]))
        return output


def _end_session(leader: int) -> None:
    """End all that a part started. Its process group is not enough: ninja gives each compiler one of its own."""
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with suppress(OSError):
            if os.getsid(pid) == leader:
                os.kill(pid, signal.SIGKILL)


def _indented(text: str) -> str:
    return "\n".join(" " * 8 + line for line in text.strip().splitlines())


def last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2]


def layered_environment(folder: Path) -> Path:
    """Make an environment that sees the checkout and this interpreter's packages, and return its interpreter.

    A venv's own way of sharing packages would skip those of the venv that it is made from.
    """
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    inherited = [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE), str(ROOT)]
    (packages / "inherited.pth").write_text("".join(f"import site; site.addsitedir({x!a})\n" for x in inherited))
    sys.path.insert(0, str(packages))
    return folder / "bin" / "python"


class Benchmarks:
    def __init__(self, parts: Parts, python: Path, size: Size, runs: Path) -> None:
        self._parts, self._python, self._size, self._runs = parts, python, size, runs
        self._common = [f"--model_size={size.model_size}", f"--tokenizer={KIT / TOKENIZER}"]
        self.speeds: dict[str, float] = {}

    def baseline(self, name: str, fraction: float) -> None:
        def summarise(output: str) -> str:
            result = json.loads(re.findall(r'^\{"name".*', output, re.MULTILINE)[-1])
            return self._note(name, result["tokens_per_second"], result["gpu_gb"])

        command = [self._python, "-m", "benchmarks.baselines", name, KIT / TEXT, *self._common]
        self._parts.run(f"baseline {name}", fraction, [*command, f"--batch_size={self._size.batch_size}"], summarise)

    def own(self, name: str, fraction: float, flags: list[str], ranks: int = 1, compiles: bool = False) -> None:
        """A run whose name ends in `_again` must repeat the first one bit for bit."""

        def summarise(output: str) -> str:
            from benchmarks.measuring import speed_after
            from pretrain.experiment.metrics import read_rows

            rows = read_rows(self._runs / name)
            if compiles and (why := re.search(r"goes on uncompiled.*", output)):
                raise RuntimeError(f"the run {why[0]}")
            speed = self._note(name, speed_after(rows, WARM_UP_STEPS), rows[-1]["peak_memory_gb"])
            work = f"{rows[-1]['tflops']:.3g} TFLOP/s, {rows[-1]['peak_share']:.0%} of a plain matrix product's rate"
            notes = re.findall(r"(?im)^.*\bwarning\b.*$|^ +[\d.]+ ms +[\d.]+%.*$", output)
            if (first := name.removesuffix("_again")) != name:
                one, other = (self._runs / x / "model/model.safetensors" for x in (first, name))
                if not filecmp.cmp(one, other, shallow=False):
                    raise RuntimeError(f"its weights differ from those of `{first}`, which had the same flags")
                notes = [f"its weights are bit-identical to those of `{first}`"]
            return "\n".join([f"{speed}, {work}, loss {rows[-1]['loss']:.2f}", *notes])

        launcher = [ROOT / "launch/single_node.sh", f"--num_gpus={ranks}"]
        data = [f"--dataset={KIT / TEXT}", "--validation_fraction=0", *self._common]
        run = [f"--checkpoint_dir={self._runs}", f"--run_name={name}", f"--num_iterations={self._size.steps}"]
        module = ["benchmarks.compiling"] if compiles else ["pretrain", "train"]
        command = launcher if ranks > 1 else [self._python, "-m", *module]
        self._parts.run(f"pretrain {name}", fraction, [*command, *data, *run, "--profile", *flags], summarise)

    def _note(self, name: str, speed: float, peak_gb: float | None) -> str:
        self.speeds[name] = speed
        return f"{speed:,.0f} real tokens/s" + (f", peak {peak_gb:.1f} GB" if peak_gb else "")


def check(parts: Parts, python: Path, size: Size, scratch: Path, is_rehearsal: bool) -> None:
    gpus = []

    def count_gpus(output: str) -> str:
        gpus.extend(json.loads(re.findall(r"^\[.*\]$", output, re.MULTILINE)[-1]))
        if not gpus and not is_rehearsal:
            raise RuntimeError("torch sees no GPU; mend that, or give --rehearse to try the script on the CPU")
        return ", ".join(gpus) or "none, so the figures below say nothing of a GPU"

    pinned = sorted({"==".join(path.name.split("-")[:2]) for path in (KIT / WHEELS).glob("*.whl")})
    install = [python, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile", "--ignore-installed"]
    parts.run("install", 0.1, [*install, f"--find-links={KIT / WHEELS}", *pinned], last_line)
    names = "import json, torch.cuda as c; print(json.dumps([c.get_device_name(x) for x in range(c.device_count())]))"
    if not parts.run("GPUs", 0.1, [python, "-c", names], count_gpus) and not is_rehearsal:
        return
    parts.run("doctor", 0.3, [python, "-m", "pretrain", "doctor", f"--checkpoint_dir={scratch}"], str)
    # The other files may import packages that only the tests need.
    tests = sorted(path for path in ROOT.glob("tests/**/test_*.py") if b"mark.gpu" in path.read_bytes())
    parts.run("GPU tests", 0.3, [python, "-m", "pytest", "-m", "gpu", "-p", "no:cacheprovider", *tests], last_line)

    timed = Benchmarks(parts, python, size, scratch / "runs")
    batch = [f"--batch_size={size.batch_size}"]
    fast = ["--recipe=fast", f"--tokens_per_batch={512 * size.batch_size}"]
    timed.own("zero1", 0.15, [*batch, "--ds_config=zero1"])
    timed.baseline("trainer", 0.15)
    timed.baseline("classic", 0.2)
    timed.own("zero1_offload", 0.2, batch)
    timed.own("fast", 0.15, fast)
    timed.own("fast_again", 0.15, fast)
    timed.own("nondeterministic", 0.15, [*fast, "--deterministic=false"])
    if (ranks := len(gpus) if gpus else 2) > 1:
        timed.own("all_ranks", 0.2, [*batch, "--ds_config=zero1"], ranks)
    timed.own("compiled", 1, fast, compiles=True)
    timed.own("compiled_again", 1, fast, compiles=True)

    for name, wording in {"nondeterministic": "Without determinism", "compiled": "Compiled"}.items():
        if timed.speeds.keys() >= {"fast", name}:
            parts.report(
                f"{wording}, the fast recipe runs at {timed.speeds[name] / timed.speeds['fast']:.2f} x its speed."
            )
    if baselines := {name: speed for name, speed in timed.speeds.items() if name in ("classic", "trainer")}:
        for name in sorted(timed.speeds.keys() & {"zero1", "zero1_offload"}):
            ratios = (f"{timed.speeds[name] / speed:.2f} x {baseline}" for baseline, speed in baselines.items())
            parts.report(f"With the same model and batch, {name} runs at {' and '.join(ratios)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-check"), help=f"the folder for {REPORT} and {LOG}")
    parser.add_argument("--minutes", type=float, default=9.5, help="end within this time")
    parser.add_argument("--batch_size", type=int, help="lines in a batch; 64 suits a GPU of 80 GB, and is the default")
    parser.add_argument("--skip", nargs="+", default=[], choices=OPTIONAL_PARTS, help="parts to leave out")
    parser.add_argument("--rehearse", action="store_true", help="use a tiny model, and accept a machine with no GPU")
    options = parser.parse_args()
    if not (KIT / WHEELS).is_dir():
        parser.error(f"{KIT} is missing; run `make gpu-kit` on a machine with a network, and copy that folder here")
    if not options.minutes > 0 or (options.batch_size is not None and options.batch_size < 1):
        parser.error("--minutes and --batch_size must be above 0")
    size = Size("tiny", options.batch_size or 2, 30) if options.rehearse else Size("base", options.batch_size or 64, 70)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the running part ends too
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        python = layered_environment(scratch / "venv")
        path = os.pathsep.join([str(python.parent), sysconfig.get_path("scripts"), os.environ["PATH"]])
        variables = {"PATH": path, "PYTHON": str(python), "PRETRAIN_CACHE": str(scratch / "cache")}
        variables |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "TORCH_EXTENSIONS_DIR": str(scratch / "ops")}
        try:
            options.output.mkdir(parents=True, exist_ok=True)
            parts = Parts(options.output.resolve(), 60 * options.minutes, os.environ | variables, options.skip)
        except OSError as error:
            parser.error(f"--output {options.output} can't be written ({error.strerror}); choose another")
        check(parts, python, size, scratch, options.rehearse)
    parts.report(f"Failed: {', '.join(parts.failed)}." if parts.failed else "No part failed.")
    sys.exit(bool(parts.failed))


if __name__ == "__main__":
    main()
