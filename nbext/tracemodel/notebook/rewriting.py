"""Turns a `%%tracemodel` cell into an ordinary cell with a `with` block around it.

A magic that runs the body itself cannot await it, and puts its own frames into every traceback.
So IPython runs the body, and the cell is rewritten in two stages. First its text becomes a
placeholder line followed by the body, which leaves each line at its number. Then its syntax tree
becomes

    with magics.tracing("flags"):
        statements
        magics.hold(last expression)
    magics.release()

so that the last expression is displayed once tracing has ended.
"""

from __future__ import annotations

import ast
from itertools import takewhile
from typing import Any

_CALL = "get_ipython().run_cell_magic"
_MAGICS = "get_ipython().magics_manager.registry['TraceMagics']"


class CellRewriter:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._blank_lines = 0

    def install(self) -> None:
        for transformers, transformer in self._hooks():
            transformers.insert(0, transformer)

    def uninstall(self) -> None:
        for transformers, transformer in self._hooks():
            if transformer in transformers:
                transformers.remove(transformer)

    def source(self, line: str, body: str, blank_lines: int = 0) -> str:
        """The cell as Python, with every line where the user sees it."""
        placeholder = "\n" * blank_lines + f"{_CALL}('tracemodel', {line!r}, ...)\n"
        heading = placeholder + "\n" * _leading_blank_lines(body.splitlines(keepends=True))
        try:
            code: str = self._shell.input_transformer_manager.transform_cell(body)
        except SyntaxError as error:
            error.lineno = (error.lineno or 1) + heading.count("\n")
            raise
        if len(code.splitlines()) == 1:
            code = self._shell.prefilter_manager.prefilter_lines(code) + "\n"
        return heading + code

    def visit(self, cell: ast.AST) -> ast.AST:
        """IPython calls this with the syntax tree of every cell."""
        if isinstance(cell, ast.Module) and cell.body:
            line, body = _magic_arguments(cell.body[0])
            if body is ...:
                mode = self._shell.ast_node_interactivity
                cell.body = _wrapped(cell.body[0], line, cell.body[1:], mode)
        return cell

    def _hooks(self) -> list[tuple[list[Any], Any]]:
        return [
            (self._shell.input_transformers_cleanup, self._count_blank_lines),
            (self._shell.input_transformers_post, self._expand),
            (self._shell.ast_transformers, self),
        ]

    def _count_blank_lines(self, lines: list[str]) -> list[str]:
        """IPython is about to drop them, which would shift the line numbers."""
        self._blank_lines = _leading_blank_lines(lines)
        return lines

    def _expand(self, lines: list[str]) -> list[str]:
        code = "".join(lines).strip()
        if "\n" in code or not code.startswith(f"{_CALL}('tracemodel', "):
            return lines
        statements = ast.parse(code).body
        line, body = _magic_arguments(statements[0])
        if len(statements) > 1 or not isinstance(body, str) or not body:
            return lines
        return self.source(line, body, self._blank_lines).splitlines(keepends=True)


def _leading_blank_lines(lines: list[str]) -> int:
    return len(list(takewhile(str.isspace, lines)))


def _magic_arguments(statement: ast.stmt) -> tuple[str, object]:
    """The line and the body if the statement calls our magic with constants; else no body."""
    match statement:
        case ast.Expr(
            ast.Call(
                ast.Attribute(ast.Call(ast.Name("get_ipython")), "run_cell_magic"),
                [ast.Constant("tracemodel"), ast.Constant(str(line)), ast.Constant(body)],
            )
        ):
            return line, body
    return "", None


def _wrapped(placeholder: ast.stmt, line: str, body: list[ast.stmt], mode: str) -> list[ast.stmt]:
    """`mode` is the shell's `ast_node_interactivity`."""
    # IPython compiles each statement alone, so it allows these anywhere. A block does not.
    futures = [one for one in body if _is_future_import(one)]
    body = [one for one in body if not _is_future_import(one) and not isinstance(one, ast.Global)]
    end = body[-1] if body else placeholder
    if mode == "last_expr_or_assign" and (name := _assigned_name(end)):
        body.append(_statement(name, end))
    if mode != "all" and body and isinstance(last := body[-1], ast.Expr):
        body[-1] = _statement(f"{_MAGICS}.hold()", end)
        body[-1].value.args = [last.value]  # type: ignore[attr-defined]
    block = _statement(f"with {_MAGICS}.tracing({line!r}): pass", placeholder)
    block.body += body
    block.end_lineno, block.end_col_offset = end.end_lineno, end.end_col_offset
    return [*futures, block, _statement(f"{_MAGICS}.release()", end)]


def _statement(source: str, place: ast.stmt) -> Any:
    statement = ast.parse(source).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement


def _is_future_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"


def _assigned_name(statement: ast.stmt) -> str | None:
    match statement:
        case (
            ast.Assign([ast.Name(name)])
            | ast.AugAssign(ast.Name(name))
            | ast.AnnAssign(ast.Name(name))
        ):
            return name
    return None
