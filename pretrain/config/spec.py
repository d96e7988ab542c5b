"""A flag's declaration gives its type, range and resume rule, by which it is parsed, checked and shown in help."""

import difflib
import functools
import inspect
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from decimal import Decimal
from enum import Enum
from itertools import groupby
from typing import Any, Literal, TypeVar

from pretrain.errors import UsageError

T = TypeVar("T")

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class Resume(Enum):
    """The rule says what a new value of a flag does when a run is resumed."""

    FIXED = "refused"
    FREE = "applies"
    PER_JOB = "per job"
    BY_CONTENT = "same content"
    SPLIT = "same product"


@dataclass(frozen=True)
class Range:
    holds: Callable[[float], bool]
    wording: str


def at_least(low: int, up_to: float = math.inf) -> Range:
    return Range(lambda x: low <= x <= up_to, f"{low} or more" if up_to == math.inf else f"from {low} to {up_to}")


def above(low: int, up_to: float = math.inf) -> Range:
    return Range(lambda x: low < x <= up_to, f"above {low}" + ("" if up_to == math.inf else f" and at most {up_to}"))


def below_one() -> Range:
    return Range(lambda x: 0 <= x < 1, "at least 0 and below 1")


FRACTION = at_least(0, up_to=1)


def flag(
    default: T,
    help: str,
    limits: Range | None = None,
    resume: Resume = Resume.FIXED,
    choices: tuple[str, ...] = (),
    keeps_none: bool = False,
) -> Any:
    """Declare a dataclass field as a flag. With `keeps_none`, the text "none" is a value, not the lack of one."""
    metadata = {"help": help, "limits": limits, "resume": resume, "choices": choices, "keeps_none": keeps_none}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Spec:
    name: str
    kind: type
    optional: bool
    default: Any
    section: str
    help: str
    limits: Range | None
    resume: Resume
    choices: tuple[str, ...]
    keeps_none: bool

    def parse(self, value: Any) -> Any:
        """Take the text of a command line or a Python value, and return a value of the declared type."""
        words = ("None", "null") if self.keeps_none else ("None", "none", "null")
        says_none = isinstance(value, str) and value in words and not os.path.exists(value)
        if value is None or (self.optional and says_none):
            if not self.optional:
                raise UsageError(f"--{self.name} needs a value; its default is {show(self.default)}")
            return None
        if self.kind is bool:
            if value in self.choices:
                return value
            if str(value).lower() not in _TRUTH:
                raise UsageError(f"--{self.name} is {', '.join([*self.choices, 'true'])} or false, not {value!r}")
            return _TRUTH[str(value).lower()]
        return self._text(value) if self.kind is str else self._number(value)

    def _text(self, value: Any) -> str:
        parts = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(part, bool) or not isinstance(part, str | os.PathLike | numbers.Real) for part in parts):
            raise UsageError(f"--{self.name} takes text, not {value!r}; put the value in quotes")
        text = ",".join(str(part) for part in parts)
        if not text.strip() or "\0" in text:
            raise UsageError(f"--{self.name} needs a value, but got {text!r}")
        if self.choices and text not in self.choices:
            raise UsageError(f"--{self.name} {text} is unknown; choose from {', '.join(self.choices)}")
        return text

    def _number(self, value: Any) -> int | float:
        try:
            exact = Decimal(str(value))
            valid = math.isfinite(exact) and (self.kind is float or exact == int(exact))
        except (ArithmeticError, ValueError):
            valid = False
        if not valid:
            wanted = "a whole number" if self.kind is int else "a number"
            raise UsageError(f"--{self.name} takes {wanted}, not {value!r}")
        number: int | float = self.kind(exact)
        if self.limits and not self.limits.holds(number):
            raise UsageError(f"--{self.name} {value} is out of range; it must be {self.limits.wording}")
        return number


@functools.cache
def specs_of(flags_class: type) -> dict[str, Spec]:
    """Return a dataclass's flags by name. The docstring of the class that declares one is its section."""
    specs = {}
    for item in fields(flags_class):
        is_union = typing.get_origin(item.type) in (typing.Union, types.UnionType)
        kind, other = typing.get_args(item.type) if is_union else (item.type, None)
        values = dict(item.metadata)
        if typing.get_origin(other) is Literal:  # a switch with a third setting
            values["choices"] = typing.get_args(other)
        if typing.get_origin(kind) is Literal:
            kind, values["choices"] = str, typing.get_args(kind)
        owner = next(base for base in flags_class.__mro__ if item.name in inspect.get_annotations(base))
        specs[item.name] = Spec(item.name, kind, other is types.NoneType, item.default, owner.__doc__ or "", **values)
    return specs


def parse_values(flags_class: type, values: Mapping[str, Any]) -> dict[str, Any]:
    specs = specs_of(flags_class)
    parsed = {}
    for given_name, value in values.items():
        name = known_name(str(given_name), specs)
        parsed[name] = specs[name].parse(value)
    return parsed


def known_name(given_name: str, names: Iterable[str]) -> str:
    name = given_name.replace("-", "_")
    if name in names:
        return name
    nearest = difflib.get_close_matches(_OTHER_TRAINERS.get(name, name.lower()), list(names), n=1)
    remedy = f"did you mean --{nearest[0]}?" if nearest else "--help lists the flags"
    raise UsageError(f"--{given_name} is not a flag; {remedy}")


# Names that people bring from other trainers, for which the nearest spelling is the wrong flag.
_OTHER_TRAINERS = {
    "learning_rate": "lr",
    "max_steps": "num_iterations",
    "steps": "num_iterations",
    "output_dir": "checkpoint_dir",
    "resume": "load_checkpoint_dir",
    "hidden_size": "h_dim",
    "deepspeed_config": "ds_config",
    "bf16": "dtype",
    "fp16": "dtype",
}


def show(value: Any) -> str:
    """Format a value as one would type it."""
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def wants_help(words: Sequence[str]) -> bool:
    return "--help" in words or "-h" in words


def split_words(flags_class: type, words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Return the positional words and the flags' texts.

    fire alone would report an unknown flag only after running the command, and take a flag that lacks its
    value for the text "True".
    """
    specs = specs_of(flags_class)
    positional: list[str] = []
    values: dict[str, str] = {}
    waiting = list(words)
    while waiting:
        word = waiting.pop(0)
        if word == "--":
            return positional + waiting, values
        if not re.match(r"--|-[A-Za-z_]+(=|$)", word):
            positional.append(word)
            continue
        given_name, has_value, value = word.lstrip("-").partition("=")
        negated = specs.get(re.sub("^no_?", "", given_name.replace("-", "_")))
        if given_name.startswith("no") and negated and negated.kind is bool and not has_value:
            values[negated.name] = "false"
            continue
        name = known_name(given_name, specs)
        if has_value:
            values[name] = value
        elif waiting and not waiting[0].startswith("--"):
            values[name] = waiting.pop(0)
        elif specs[name].kind is bool:
            values[name] = "true"
        else:
            raise UsageError(f"--{name} needs a value after it")
    return positional, values


def describe_flags(flags_class: type) -> str:
    lines = []
    for section, specs in groupby(specs_of(flags_class).values(), key=lambda spec: spec.section):
        lines += ["", f"{section}:"]
        for spec in specs:
            names = [*spec.choices, *(("true", "false") if spec.kind is bool else ())]
            choices = f" One of {', '.join(names)}." if spec.choices else ""
            lines.append(f"  {f'--{spec.name}={show(spec.default)}':<34} {spec.help}{choices}")
    return "\n".join(lines)
