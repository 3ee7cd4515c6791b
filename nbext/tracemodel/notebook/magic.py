"""The magics `%%tracemodel` and `%tracemodel`.

`cell.CellRewriter` puts the cell's body within `with magics.tracing(line)`. That returns a
`_TracedCell`, which starts the trace, and at the end binds, saves, compares and shows it.
"""

from __future__ import annotations

import argparse
import ast
import builtins
import inspect
import keyword
import os
import re
import shlex
import sys
import unicodedata
from collections.abc import Callable, Mapping
from types import CodeType, EllipsisType, TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from IPython.core.error import UsageError
from IPython.core.magic import (
    Magics,
    line_cell_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
)
from torch import nn

from tracemodel.api import tracing as _tracing
from tracemodel.api.ending import Ending
from tracemodel.api.trace import Trace
from tracemodel.api.trace import load as load_trace
from tracemodel.flags import Flags, add_flags
from tracemodel.log.errors import OptionError, TracemodelError
from tracemodel.notebook import display
from tracemodel.notebook.cell import CellRewriter, is_silenced, may_read

if TYPE_CHECKING:
    from tracemodel.api.comparison import Comparison


_SIZE_WITH_SPACE = re.compile(r"(--memory[ =]\s*[0-9.]+)\s+([kmgt]i?b)(?=\s|$)", re.IGNORECASE)
_WORD = re.compile(r"""(?:[^\s'"]|'[^']*'|"[^"]*")+\s*""")
_HELP = """Run the cell, and show what every layer of its PyTorch models did.

The cell behaves as it does without the magic. The trace is bound and shown also
after an error or an interrupt.

{flags}
example:
  %%tracemodel run --include '*.mlp' --steps 0,3
  model.generate(**inputs)

As a line magic, it traces the statement that follows the flags:
  out = %tracemodel --ops model(x)
"""


def load(shell: Any) -> None:
    unload(shell)
    TraceMagics.tracemodel.__doc__ = _HELP.format(flags=describe_flags())
    magics = TraceMagics(shell)
    shell.register_magics(magics)
    magics.rewriter.install()


def unload(shell: Any) -> None:
    magics = shell.magics_manager.registry.pop(TraceMagics.__name__, None)
    if magics is not None:
        magics.rewriter.uninstall()
        for table in shell.magics_manager.magics.values():
            table.pop("tracemodel", None)
        if magics in shell.configurables:
            shell.configurables.remove(magics)


@magics_class
class TraceMagics(Magics):
    """A rewritten cell calls `tracing`, `hold` and `release`: see `cell`."""

    shell: Any

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self.rewriter = CellRewriter(shell)
        self._held: object = None

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def tracemodel(
        self, line: str, cell: str | EllipsisType | None = None, local_ns: Any = None
    ) -> object:
        # Only code that calls `run_cell_magic` gets here with a cell: a typed one was rewritten.
        if isinstance(cell, EllipsisType):
            raise UsageError("%%tracemodel cannot run below this magic. Put it on the first line.")
        if cell is None:
            line, cell = split_line(line, self.rewriter.is_statement)
            self._run(*self.rewriter.statement_tree(line, cell), local_ns)
        else:
            self._run(*self.rewriter.cell_tree(line, cell), self.shell.user_ns)
        result = self.release()
        return None if is_silenced(cell) else result

    def tracing(self, line: str) -> _TracedCell:
        self._held = None
        chosen = parse_line(line, self.shell.user_ns)
        # The caller is the `with` statement, whose code holds the whole cell.
        self._check_name(chosen.name, sys._getframe(1).f_code)
        return _TracedCell(self, chosen)

    def hold(self, result: object) -> None:
        self._held = result

    def holds(self, result: object) -> bool:
        return self._held is result

    def release(self) -> object:
        result, self._held = self._held, None
        return result

    def _check_name(self, name: str, cell: CodeType) -> None:
        held = _value_at_risk(name, self.shell)
        if held is not None and may_read(cell, name, self.shell):
            raise usage_error(
                f"{name} holds a value of type {type(held).__name__} that the cell may use, and "
                f"the trace would replace it: choose another name, such as {name}_trace"
            )

    def _run(self, tree: ast.Module, name: str, variables: Mapping[str, Any]) -> None:
        shell, compiler = self.shell, self.shell.compile
        # The last statement would display the result, which here is the caller's to do.
        statements = ast.Module(tree.body[:-1], [])
        with compiler.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if shell.autoawait else 0):
            code = compiler(statements, name, "exec")
        if not code.co_flags & inspect.CO_COROUTINE:
            exec(code, shell.user_global_ns, variables)
        elif hasattr(shell, "kernel"):
            raise UsageError("A cell that awaits must start with %%tracemodel.")
        else:
            shell.loop_runner(eval(code, shell.user_global_ns, variables))


def _value_at_risk(name: str, shell: Any) -> object:
    """The value that binding a trace to `name` would replace. An earlier trace does not count."""
    held = shell.user_ns.get(name, shell.user_global_ns.get(name, vars(builtins).get(name)))
    return None if issubclass(type(held), Trace) else held


class _TracedCell:
    """A class, since the frame of a generator would join the traceback of the cell's error."""

    def __init__(self, magics: TraceMagics, line: MagicLine) -> None:
        self._magics = magics
        self._line = line
        self._progress = display.LiveProgress(magics.shell)
        try:
            self._tracing = _tracing.trace(**line.flags.options)
        except OptionError as error:
            raise usage_error(str(error)) from None

    def __enter__(self) -> None:
        shell, name = self._magics.shell, self._line.name
        self._earlier = _value_at_risk(name, shell)
        self._trace = self._tracing.start()
        # Code that looks at its caller's frame can read a variable in ways that no check sees.
        if self._earlier is None:
            shell.user_ns[name] = self._trace
        if not self._line.flags.quiet:
            self._progress.start(self._trace._log)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            self._tracing.stop(error)
        finally:
            self._progress.stop()
            self._bind_late()
        ending = _CellEnding(self._trace, self._line, self._magics.holds(self._trace))
        ending.run(is_complete=error is None)

    def _bind_late(self) -> None:
        """Bind the trace now, unless the cell itself has assigned to the name."""
        shell, name = self._magics.shell, self._line.name
        if self._earlier is not None and shell.user_ns.get(name, self._earlier) is self._earlier:
            shell.user_ns[name] = self._trace
        self._earlier = None


class _CellEnding(Ending):
    code = "cell"

    def __init__(self, trace: Trace, line: MagicLine, is_result: bool) -> None:
        super().__init__(trace, line.flags, line.reference)
        self._name = line.name
        self._is_result = is_result

    def show(self, subject: Trace | Comparison) -> None:
        if subject is not self.trace:
            display.show(subject)
        # A cell that ends with the trace is about to display it.
        elif not self._is_result:
            display.show(subject, prune=self.flags.prune)

    def tell(self, message: str) -> None:
        print(message)

    def complain(self, message: str) -> None:
        print(message, file=sys.stderr)

    def say_unsaved(self, reason: str) -> None:
        name = self._name
        advice = f" It is still in {name}: try {name}.save(path)." if self.trace.calls else ""
        self.complain(f"The trace was not saved.{advice}\n{reason}")


# The magic's line


class MagicLine(NamedTuple):
    name: str
    flags: Flags
    reference: Trace | None = None


def parse_line(line: str, variables: Mapping[str, Any]) -> MagicLine:
    """Raises `UsageError`. `variables` are the notebook's, which some flags name."""
    parsed = vars(_parser().parse_intermixed_args(_words(line)))
    name = parsed.pop("name")
    if isinstance(variables.get(name), nn.Module):
        raise usage_error(f"{name} is a model, and the trace would replace it: choose another name")
    for option in parsed.keys() & {"filter", "tokenizer"}:
        parsed[option] = _variable(f"--{option}", parsed[option], variables)
    flags = Flags.of(parsed)
    reference = None if flags.against is None else _reference(flags.against, variables)
    return MagicLine(name, flags, reference)


def split_line(line: str, is_statement: Callable[[str], bool]) -> tuple[str, str]:
    """The line magic's name and flags, and the statement after them."""
    takes_value = {
        flag: action.nargs != 0 for action in _parser()._actions for flag in action.option_strings
    }
    first, *others = line.split() or [""]
    is_named = others and first.isidentifier() and not keyword.iskeyword(first)
    end = line.index(first) + len(first) if is_named and not is_statement(line) else 0
    named = end
    while word := re.match(r"\s*(--[a-z][a-z-]*)", line[end:]):
        sized = _SIZE_WITH_SPACE.match(line, end + word.start(1))
        whole = sized or _WORD.match(line, end + word.start(1))
        end = whole.end() if whole else len(line)
        if whole and not sized and takes_value.get(whole[0].strip()):
            end = value.end() if (value := _WORD.match(line, end)) else len(line)
    if not line[end:].strip():
        raise usage_error("Put a statement after %tracemodel, or %%tracemodel on top of a cell")
    # The first word of a statement with a syntax error is no name.
    if end == named and not is_statement(line[end:]):
        end = 0
    return line[:end], line[end:].strip()


def describe_flags() -> str:
    return _parser().format_help().replace("%%%%", "%%")


def usage_error(message: str) -> UsageError:
    return UsageError(f"{message.rstrip('.')}. Run %%tracemodel? to see the flags.")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise usage_error(message)


def _parser() -> _Parser:
    parser = _Parser(
        prog="%%tracemodel",
        usage="%%%%tracemodel [NAME] [flags]",
        add_help=False,
        allow_abbrev=False,
        formatter_class=lambda prog: argparse.HelpFormatter(prog, width=88),
    )
    parser.add_argument(
        "name",
        nargs="?",
        default="_trace",
        type=_identifier,
        metavar="NAME",
        help="the variable that receives the Trace (default: _trace)",
    )
    add_flags(parser)
    return parser


def _words(line: str) -> list[str]:
    lexer = shlex.shlex(_SIZE_WITH_SPACE.sub(r"\1\2", line), posix=True)
    lexer.whitespace_split = True
    # A backslash is part of a Windows path.
    lexer.escape = ""
    try:
        return list(lexer)
    except ValueError as error:
        raise usage_error(str(error)) from None


def _identifier(text: str) -> str:
    if not text.isidentifier() or keyword.iskeyword(text):
        raise argparse.ArgumentTypeError(f"{text!r} cannot be the name of a variable")
    # Python looks a variable up under this form of its name.
    return unicodedata.normalize("NFKC", text)


def _reference(name: str, variables: Mapping[str, Any]) -> Trace:
    """The trace in the variable `name`, or saved at the path that it holds or is."""
    is_path = name not in variables and os.path.exists(os.path.expanduser(name))
    reference = name if is_path else _variable("--against", name, variables)
    if isinstance(reference, Trace):
        return reference
    if not isinstance(reference, str | os.PathLike):
        raise usage_error(
            f"argument --against: {name!r} is a {type(reference).__name__}, not a trace"
        )
    try:
        return load_trace(reference)
    except (TracemodelError, OSError) as error:
        raise usage_error(f"argument --against: {error}") from None


def _variable(flag: str, name: str, variables: Mapping[str, Any]) -> Any:
    if name not in variables:
        raise usage_error(f"argument {flag}: there is no variable {name!r}")
    return variables[name]
