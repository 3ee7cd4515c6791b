"""`tracemodel run`, `show` and `diff`."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TextIO

from tracemodel.command.script import Script
from tracemodel.flags import Flags, add_flags
from tracemodel.log.errors import OptionError, TracemodelError

if TYPE_CHECKING:
    from tracemodel.command.traced import TracedScript

_BAD_INPUT, _INTERRUPTED = 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status. What a script raises, `SystemExit` too, is left to Python."""
    parsed = vars(_parser().parse_args(arguments))
    name, parser = parsed.pop("name"), parsed.pop("parser")
    if name == "run":
        _run(parser, **parsed)
        return 0
    try:
        text, status = _show(**parsed) if name == "show" else _diff(**parsed)
        _write(sys.stdout, text)
    except (TracemodelError, OSError) as error:
        _write(sys.stderr, f"{parser.prog}: error: {error}")
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status


def _run(parser: argparse.ArgumentParser, words: list[str], is_module: bool, **parsed: Any) -> None:
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        parser.error(f"name the {'module' if is_module else 'script'} to run")
    try:
        script = Script(words, is_module)
    except OSError as error:
        parser.error(f"cannot open {words[0]}: {error.strerror}")
    # The script may replace `sys.stderr`, and change the working folder.
    say, folder, flags = partial(_write, sys.stderr), os.getcwd(), Flags.of(parsed)
    traced: TracedScript | None = None
    has_torch = False

    def start() -> None:
        nonlocal traced, has_torch
        has_torch = True
        with _guarded("start", say):
            try:
                from tracemodel.command.traced import TracedScript

                traced = TracedScript(flags, vars(script.module), folder, say)
            except (TracemodelError, OSError) as error:
                say(f"{parser.prog}: error: {error}")
                raise SystemExit(_BAD_INPUT) from None

    def finish(error: BaseException | None) -> None:
        # The script's last lines come before ours.
        with suppress(Exception):
            sys.stdout.flush()
        with _guarded("finish", say):
            if traced is not None:
                traced.finish(error)
            elif not has_torch and (flags.save or not (error or flags.quiet)):
                say("Nothing was traced, since the script did not import torch.")

    script.run(on_torch=start, on_end=finish)


@contextmanager
def _guarded(verb: str, say: Callable[[str], None]) -> Iterator[None]:
    """Keeps our faults from the script, and our warnings, which it may have turned into errors."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as fault:
        say(f"tracemodel could not {verb} the trace: {fault!r}")


def _show(path: str, prune: bool, depth: int | None, rank: int | None) -> tuple[str, int]:
    from tracemodel.api.trace import load

    run = load(path)
    if rank is not None and run._spans_ranks:
        run = run.on_rank(rank)
    elif rank not in (None, run._log.rank):
        raise OptionError(f"{path} holds only rank {run._log.rank}.")
    return run.tree(prune, depth), 0


def _diff(rename: list[tuple[str, str]], **given: Any) -> tuple[str, int]:
    from tracemodel.api.comparison import compare

    comparison = compare(**given, rename=dict(rename) or None)
    return str(comparison), 0 if comparison._conclusion.agrees else 1


def _write(stream: TextIO | None, text: str) -> None:
    """Write a line in one piece, so that those of ranks do not mix. Nobody may be reading."""
    if stream is None or stream.closed:
        return
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(f"{text}\n".encode(encoding, "replace").decode(encoding))
        stream.flush()
    except BrokenPipeError:
        # Python flushes once more as it exits, and a failure then would change the exit status.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "tracemodel", description="See what every layer of a PyTorch model did.", allow_abbrev=False
    )
    commands = parser.add_subparsers(required=True, dest="name", metavar="{run,show,diff}")

    def add_command(name: str, what: str, more: str, **options: Any) -> Any:
        whole = f"{what.capitalize()}. {more}"
        own = commands.add_parser(name, help=what, description=whole, allow_abbrev=False, **options)
        own.set_defaults(parser=own)
        return own

    run = add_command(
        "run",
        "run a script, and trace it",
        "The script keeps its stdout and exit status. The verdict and the tree go to stderr.",
        usage="%(prog)s [flags] (SCRIPT | -m MODULE) [arguments]",
    )
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m")
    run.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    add_flags(run)

    add = add_command(
        "show",
        "print a saved trace",
        "It may be a dump of msprobe or of the transformers debugger.",
    ).add_argument
    add("path", metavar="PATH")
    add("--no-prune", dest="prune", action="store_false", help="fold no layers")
    add("--depth", type=int, metavar="N", help="stop N levels below the outermost calls")
    add("--rank", type=int, metavar="N", help="of several ranks, this one by itself")

    add = add_command(
        "diff",
        "find where two saved traces part",
        "Exits with 0 if they are known to agree, with 1 if not, and with 2 for bad input.",
    ).add_argument
    add("reference", metavar="A", help="the reference")
    add("candidate", metavar="B", help="the candidate")
    add("--rtol", type=float, help="as in torch.allclose (default: what rounding explains)")
    add("--atol", type=float, help="likewise")
    add("--row", type=int, metavar="N", help="compare A, one sample, with this row of B's batch")
    pairs = {"type": _pair, "action": "append", "default": [], "metavar": "OLD=NEW"}
    add("--rename", **pairs, help="pair the paths that start with OLD and with NEW; repeatable")
    return parser


def _pair(text: str) -> tuple[str, str]:
    old, equals, new = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form OLD=NEW")
    return old, new
