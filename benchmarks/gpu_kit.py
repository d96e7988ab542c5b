"""This script gathers the wheels, tokenizer and text that benchmarks/gpu_check.py needs on a machine with no network.

That machine must have torch, transformers and the usual scientific packages; docs/gpu.md lists them.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from benchmarks.gpu_check import KIT, TEXT, TOKENIZER, WHEELS
from benchmarks.throughput import default_text
from pretrain import UsageError, files
from pretrain.config.flags import Flags
from pretrain.data.tokenization import load_tokenizer

# With the checkout, the kit stays under 64 MiB.
LARGEST_MIB = 56
# Each goes in at the version that is installed here. The index has the first ones as source alone.
BUILT = ["deepspeed", "rouge-score"]
DOWNLOADED = [
    *("backports.zstd", "chardet", "datasets", "detect-secrets", "fire", "loguru", "pytz", "sentencex", "sh", "warcio"),
    *("hjson", "pydantic", "pydantic-core", "annotated-types", "typing-extensions", "typing-inspection"),  # DeepSpeed's
    *("dill", "fsspec", "multiprocess"),  # those of datasets
    *("nltk", "termcolor"),  # rouge-score's and fire's
]


def pip(*words: str, names: list[str]) -> None:
    pinned = [f"{name}=={metadata.version(name)}" for name in names]
    if subprocess.run([sys.executable, "-m", "pip", *words, "--quiet", "--no-deps", *pinned]).returncode:
        raise UsageError("pip failed, as it says above; check the network, --python_version and --machine")


def gather(kit: Path, text: Path | None, python_version: str, machine: str) -> float:
    """Fill the folder, and return its size in MiB."""
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copyfile(text or default_text(Path(scratch)), kit / TEXT)
    load_tokenizer(str(Flags.tokenizer)).save_pretrained(kit / TOKENIZER)
    pip("wheel", f"--wheel-dir={kit / WHEELS}", names=BUILT)
    platforms = [f"--platform={tag}_{machine}" for tag in ("manylinux_2_28", "manylinux_2_17", "manylinux2014")]
    target = [f"--python-version={python_version}", "--only-binary=:all:", *platforms]
    for options in (target, ["--only-binary=:all:"]):  # the second are for a rehearsal on this machine
        pip("download", f"--dest={kit / WHEELS}", *options, names=DOWNLOADED)
    size = sum(path.stat().st_size for path in kit.rglob("*") if path.is_file()) / 2**20
    if size > LARGEST_MIB:
        raise UsageError(f"The kit would take {size:.0f} MiB, and may take {LARGEST_MIB}; give a smaller --text")
    return size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="UTF-8, a document a line; else WikiText-2, else `sample`")
    parser.add_argument("--python_version", default="3.12", help="of the machine to be checked")
    parser.add_argument("--machine", default="x86_64", help="its processor, as `uname -m` prints it")
    options = parser.parse_args()
    try:
        if options.text and not options.text.read_text("utf-8").strip():
            raise ValueError("it is empty")
    except (OSError, ValueError) as error:
        parser.error(f"--text {options.text} can't be used ({error}); give a plain UTF-8 file")
    try:
        with files.replacing_folder(KIT) as draft:
            size = gather(draft, options.text, options.python_version, options.machine)
    except UsageError as error:
        parser.error(str(error))
    print(f"{KIT}: {size:.1f} MiB. Copy it with the checkout, and run there: python3 -m benchmarks.gpu_check")


if __name__ == "__main__":
    main()
