"""The flags that `%%tracemodel` and `tracemodel run` share.

Only the standard library is imported here. The command reads its flags before the script runs, and
a script may set variables that torch and NumPy read as they are imported.
"""

from __future__ import annotations

import argparse
import math
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from tracemodel.log.errors import OptionError

_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\d{1,2})?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_STEP_RANGE = re.compile(r"([0-9]*):([0-9]*)(?::([1-9][0-9]*))?")


@dataclass(frozen=True)
class Flags:
    prune: bool
    quiet: bool
    options: dict[str, Any]
    """For `tracemodel.trace()`, which has the defaults of those that were not given."""
    save: Path | None = None
    against: str | None = None

    @classmethod
    def of(cls, parsed: dict[str, Any]) -> Flags:
        """From what the flags of `add_flags` were parsed to."""
        own = ("prune", "quiet", "save", "against")
        options = {name: value for name, value in parsed.items() if name not in own}
        return cls(**{name: parsed[name] for name in own}, options=options)


@dataclass(frozen=True)
class Steps:
    """`0,3,10:20` as a container, which may have no end."""

    text: str
    ranges: tuple[range, ...]

    def __contains__(self, step: object) -> bool:
        return any(step in steps for steps in self.ranges)

    def __repr__(self) -> str:
        return self.text


def add_flags(parser: argparse.ArgumentParser) -> None:
    for title, add in ("record", _add_selection), ("keep", _add_keeping), ("show", _add_showing):
        group = parser.add_argument_group(f"what to {title}", argument_default=argparse.SUPPRESS)
        add(group.add_argument)


def _add_selection(add: Any) -> None:
    glob = {"action": "append", "metavar": "GLOB"}
    add("--include", **glob, help="only modules whose path or class name matches; repeatable")
    add("--exclude", **glob, help="no modules whose path or class name matches; repeatable")
    add("--filter", metavar="NAME", help="a function of a module that says whether to record it")
    add("--steps", type=_steps, help="only these steps: 0,3,10:20 or 100: or ::10")
    add("--iterations", type=_steps, help="only these iterations of training, written as steps")
    add("--ops", action="store_true", help="also operators: torch.*, F.* and tensor methods")
    add("--no-grads", dest="grads", action="store_false", help="no gradients")
    add("--params", action="store_true", help="also the values of parameters and buffers")
    add("--stop-on-nan", action="store_true", help="raise NonFiniteError at the first NaN or Inf")
    add(
        "--max-calls", type=_positive, metavar="N", help="stop recording after N (default: 2000000)"
    )


def _add_keeping(add: Any) -> None:
    add(
        "--keep",
        choices=("auto", "all", "inputs", "none"),
        help="which tensors to copy: those that fit in --memory (auto, the default); all, on disk"
        " if need be; the outermost calls' inputs; or none",
    )
    add(
        "--window",
        type=_positive,
        metavar="N",
        help="the calls of only the first iteration, the last N, and the N up to each fault",
    )
    add(
        "--memory",
        type=_size,
        metavar="SIZE",
        help="budget for copies: 500MB, 1.5G (default: 1GiB)",
    )
    add("--save", type=_path, metavar="PATH", default=None, help="save to this folder, or .html")


def _add_showing(add: Any) -> None:
    add("--no-prune", dest="prune", action="store_false", default=True, help="fold no layers")
    add("--quiet", action="store_true", default=False, help="show nothing")
    add("--against", metavar="NAME", default=None, help="compare with this trace, or saved trace")
    add(
        "--tokenizer",
        metavar="NAME",
        help="label positions with its tokens (default: the one variable that fits the model)",
    )


def parse_memory(memory: float | str) -> int:
    """Bytes, from a number or from text such as `500MB`, `2 gib` or `1.5G`."""
    if isinstance(memory, str) and (match := _SIZE.fullmatch(memory)):
        amount, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        memory = float(amount) * (1024 if binary else 1000) ** power
    if isinstance(memory, Real) and not isinstance(memory, bool) and 0 <= memory < math.inf:
        return round(float(memory))
    raise OptionError(f"memory takes bytes, or a size such as '500MB' or '2GiB', not {memory!r}.")


def _size(text: str) -> str:
    try:
        parse_memory(text)
    except OptionError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB or 2GiB") from None
    return text


def _positive(text: str) -> int:
    with suppress(ValueError):
        if int(text) > 0:
            return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    # The traced code may change the working folder.
    return Path(text).expanduser().absolute()


def _steps(text: str) -> Steps:
    return Steps(text, tuple(_step_range(part.strip()) for part in text.split(",")))


def _step_range(text: str) -> range:
    if text.isdecimal():
        return range(int(text), int(text) + 1)
    if match := _STEP_RANGE.fullmatch(text):
        start, stop, stride = match.groups()
        if steps := range(int(start or 0), int(stop or sys.maxsize), int(stride or 1)):
            return steps
    raise argparse.ArgumentTypeError(
        f"{text!r} names no step or iteration; write them like 0,3,10:20"
    )
