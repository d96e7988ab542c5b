"""The `pretrain` command parses its arguments, runs one subcommand, and turns errors into exit codes."""

import difflib
import errno
import fcntl
import importlib
import itertools
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import fire

from pretrain import __version__, files, terminal
from pretrain.commands import Command
from pretrain.config.spec import describe_flags, split_words, wants_help
from pretrain.config.urls import redacted, without_credentials
from pretrain.distributed.launch_env import LaunchEnv, launch_env
from pretrain.errors import PretrainError, RunFailed, RunStopped, UsageError
from pretrain.storage.cache_entries import used_by_a_job
from pretrain.training.stopping import follow_launcher

_MODULES = {
    "train": ("train", "finetune", "compare", "plan"),
    "clean": ("clean",),
    "data": ("preview", "prepare", "tokenizer"),
    "inference": ("evaluate", "fill", "predict", "embed"),
    "mine": ("mine",),
    "runs": ("runs", "export"),
    "cache": ("cache",),
    "doctor": ("doctor",),
}
COMMANDS = {command: f"pretrain.commands.{module}" for module, commands in _MODULES.items() for command in commands}
_MORE_HELP = "`pretrain COMMAND --help` lists its flags, and `pretrain --version` names the release."
# The launcher ends all ranks when one exits, so the others wait for the one that prints the error.
_SILENT_WAIT_SECONDS = 3


def main(words: Sequence[str] | None = None) -> NoReturn:
    # A stream that was closed at the start is None. Printing a result must then fail, and logging must not.
    sys.stdout = sys.stdout or os.fdopen(os.open(os.devnull, os.O_RDONLY), "w")
    sys.stderr = sys.stderr or os.fdopen(os.open(os.devnull, os.O_WRONLY), "w")
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError):
            stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    terminal.show_logs()
    env = LaunchEnv()
    try:
        env = launch_env()
        follow_launcher()
        with _reporting_failed_writes():
            _run(list(sys.argv[1:] if words is None else words))
            sys.stdout.flush()
    except RunStopped as stop:
        _flush_streams()
        sys.exit(stop.exit_code)
    except PretrainError as error:
        if error.is_shared and env.local_rank:
            time.sleep(_SILENT_WAIT_SECONDS)
        else:
            where = f" on rank {env.rank}" if env.size > 1 and not error.is_shared else ""
            with suppress(OSError):
                print(f"Error{where}: {error}", file=sys.stderr)
        _exit(error.exit_code, env)
    except KeyboardInterrupt:
        _exit(128 + signal.SIGINT, env)
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        pass
    except Exception:
        print(redacted(traceback.format_exc()), end="", file=sys.stderr)
        _exit(1, env)
    _flush_streams()
    sys.exit(0)


@contextmanager
def _reporting_failed_writes() -> Iterator[None]:
    try:
        with files.plain_os_errors():
            yield
    except OSError as error:
        if error.errno in files.NO_ROOM:
            cause = f"{error.strerror}; make room there, or write elsewhere"
        elif error.errno == errno.EBADF and not _is_writable(sys.stdout.fileno()):
            cause = "standard output is closed; send it to a terminal, a file or a pipe"
        else:
            raise
        raise RunFailed(f"{error.filename or 'The output'} can't be written: {cause}").on_this_rank() from error


def _is_writable(descriptor: int) -> bool:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY


def _flush_streams() -> None:
    """Drop what a stream can't take, or Python would try again on its way out and complain."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _exit(code: int, env: LaunchEnv) -> NoReturn:
    _flush_streams()
    if env.size > 1:  # tidying up would wait for ranks that are gone
        os._exit(code)
    sys.exit(code)


def _run(words: list[str]) -> None:
    # The deepspeed launcher puts --local_rank before the command's name.
    launcher_words = [words.pop(0)] if words and words[0].startswith("--local_rank=") else []
    if not words or words[0] in ("--help", "-h", "help"):
        lines = "".join(f"\n  {name:<11}{_command(name).summary}" for name in COMMANDS)
        print(f"Usage: pretrain COMMAND [--flag value ...]\n{lines}\n\n{_MORE_HELP}")
        return
    if words[0] == "--version":
        print(f"pretrain {__version__}")
        return
    name, *words = words
    if name not in COMMANDS:
        nearest = difflib.get_close_matches(name, COMMANDS, n=1)
        remedy = f"did you mean `pretrain {nearest[0]}`?" if nearest else f"choose from {', '.join(COMMANDS)}"
        raise UsageError(f"{name} is not a command; {remedy}")
    command = _command(name)
    usage = " ".join(["pretrain", name, *command.arguments, "[--flag value ...]"])
    if wants_help(words):
        print(f"Usage: {usage}\n\n{command.summary}\n{describe_flags(command.flags)}")
        return
    arguments, values = split_words(command.flags, launcher_words + words)
    takes_more = bool(command.arguments) and command.arguments[-1].endswith("...")
    if len(arguments) < sum(not argument.startswith("[") for argument in command.arguments):
        raise UsageError(f"{command.arguments[len(arguments)]} is missing; the usage is: {usage}")
    if len(arguments) > len(command.arguments) and not takes_more:
        raise UsageError(
            f"{without_credentials(arguments[len(command.arguments)])!r} belongs to no flag; put a value with spaces "
            f"or a glob in quotes, and join several values with commas. The usage is: {usage}"
        )
    kinds = itertools.zip_longest(arguments, command.arguments[: len(arguments)])
    arguments = [text if kind == "TEXT" else without_credentials(text) for text, kind in kinds]

    def call(*texts: str, **flags: Any) -> None:
        with used_by_a_job(flags.get("cache_dir")):
            command.run(*texts, **flags)

    # Values go as literals, or fire would take 2024 for a number and cut run#1 at the #. Each flag parses its own.
    fire.Fire(call, [*map(ascii, arguments), *(f"--{flag}={text!a}" for flag, text in values.items())], name)


def _command(name: str) -> Command:
    return getattr(importlib.import_module(COMMANDS[name]), name.upper())
