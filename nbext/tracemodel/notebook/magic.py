"""The `%%tracemodel` cell magic."""

from __future__ import annotations

import ast
import inspect
import sys
from pathlib import Path
from types import EllipsisType, TracebackType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import (
    Magics,
    cell_magic,
    magics_class,
    no_var_expand,
    output_can_be_silenced,
)

from tracemodel import _tracing
from tracemodel.log.errors import OptionError, TracemodelError
from tracemodel.notebook import display, flags
from tracemodel.notebook.live_progress import LiveProgress
from tracemodel.notebook.rewriting import CellRewriter

_HELP = f"""Run the cell, and show what every layer of its PyTorch models did.

The cell behaves as it does without the magic. The trace is bound and shown also
after an error or an interrupt.

{flags.describe()}
example:
  %%tracemodel run --include '*.mlp' --steps 0,3
  model.generate(**inputs)
"""


def load(shell: Any) -> None:
    unload(shell)
    magics = TraceMagics(shell)
    shell.register_magics(magics)
    magics.rewriter.install()


def unload(shell: Any) -> None:
    magics = shell.magics_manager.registry.pop(TraceMagics.__name__, None)
    if magics is not None:
        magics.rewriter.uninstall()
        shell.magics_manager.magics["cell"].pop("tracemodel", None)
        if magics in shell.configurables:
            shell.configurables.remove(magics)


@magics_class
class TraceMagics(Magics):
    """A rewritten cell calls `tracing`, `hold` and `release`: see `rewriting`."""

    shell: Any

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self.rewriter = CellRewriter(shell)
        self._held: object = None

    @no_var_expand
    @output_can_be_silenced
    @cell_magic
    def tracemodel(self, line: str, cell: str | EllipsisType) -> object:
        # Only code that calls `run_cell_magic` gets here: a typed cell has been rewritten.
        if isinstance(cell, EllipsisType):
            raise UsageError("%%tracemodel cannot run below this magic. Put it on the first line.")
        self._run(self.rewriter.source(line, cell))
        return self.release()

    tracemodel.__doc__ = _HELP

    def tracing(self, line: str) -> _TracedCell:
        self._held = None
        return _TracedCell(self, flags.parse(line, self.shell.user_ns))

    def hold(self, result: object) -> None:
        self._held = result

    def holds(self, result: object) -> bool:
        return self._held is result

    def release(self) -> object:
        result, self._held = self._held, None
        return result

    def _run(self, source: str) -> None:
        shell, compiler = self.shell, self.shell.compile
        name = compiler.cache(source, shell.displayhook.prompt_count)
        tree = shell.transform_ast(compiler.ast_parse(source, filename=name))
        # The last statement would display the result, which here is the caller's to do.
        statements = ast.Module(tree.body[:-1], [])
        with compiler.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if shell.autoawait else 0):
            code = compiler(statements, name, "exec")
        if not code.co_flags & inspect.CO_COROUTINE:
            exec(code, shell.user_global_ns, shell.user_ns)
        elif hasattr(shell, "kernel"):
            raise UsageError("A cell that awaits must start with %%tracemodel.")
        else:
            shell.loop_runner(eval(code, shell.user_global_ns, shell.user_ns))


class _TracedCell:
    """Not a generator, whose frame would join the traceback of the cell's error."""

    def __init__(self, magics: TraceMagics, chosen: flags.Flags) -> None:
        self._magics = magics
        self._flags = chosen
        self._progress = LiveProgress(magics.shell)
        try:
            self._tracing = _tracing.trace(**chosen.options)
        except OptionError as error:
            raise flags.usage_error(str(error)) from None

    def __enter__(self) -> None:
        self._trace = self._tracing.start()
        self._magics.shell.user_ns[self._flags.name] = self._trace
        if not self._flags.quiet:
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
        if self._flags.save is not None:
            self._save(self._flags.save)
        if not self._flags.quiet:
            self._show()

    def _save(self, folder: Path) -> None:
        try:
            self._trace.save(folder)
        except (TracemodelError, OSError) as error:
            name = self._flags.name
            print(f"The trace was not saved: {error}\nTry {name}.save(path).", file=sys.stderr)

    def _show(self) -> None:
        run, reference = self._trace, self._flags.against
        # A comparison stands in for the trace, unless the trace has something to say itself.
        is_eventful = reference is None or run._log.failures or run.findings or not run.calls
        # A cell that ends with the trace is about to display it.
        if is_eventful and not self._magics.holds(run):
            display.show(run, prune=self._flags.prune)
        if reference is not None and run.calls:
            display.show_against(reference, run)
