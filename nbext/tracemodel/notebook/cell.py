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

`may_read` then tells whether the cell needs the variable that its trace would replace.
"""

from __future__ import annotations

import ast
import builtins
import dis
import gc
import io
import linecache
import re
import tokenize
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, takewhile
from types import CodeType, FunctionType, ModuleType
from typing import Any

_CALL = "get_ipython().run_cell_magic"
_MAGICS = "get_ipython().magics_manager.registry['TraceMagics']"

_ANY_NAME = "*"
"""Stands for every name, where code looks variables up by text."""

_LOADS = {"LOAD_NAME", "LOAD_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS"}
_LOOKUPS = {"eval", "exec", "globals"}
_MAGIC_CALLS = {"run_line_magic", "run_cell_magic"}
_SHELL_CALLS = {"system", "getoutput"}
_MAGICS_THAT_RUN_ANYTHING = {"run", "rerun"}
_EVALUATORS = {
    **dict.fromkeys(("pd", "pandas"), ("eval",)),
    **dict.fromkeys(("ne", "numexpr"), ("evaluate",)),
    "duckdb": ("sql", "query", "execute"),
}
"""By module: the functions that look the words of a string up among their caller's variables."""
_PANDAS_VARIABLE = re.compile(r"(?<!\w)@(\w+)")
_WORD = re.compile(r"(?<![\w.])[^\W\d]\w*")
_EXPANDED = re.compile(r"\$\w+|\{[^}]*\}")
_MOST_OBJECTS = 200_000

_line_numbers = count(1)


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

    def cell_tree(self, line: str, body: str) -> tuple[ast.Module, str]:
        """The wrapped syntax tree of a cell that IPython did not pass by us, and its file name."""
        source, compiler = self.source(line, body), self._shell.compile
        name = compiler.cache(source, self._shell.displayhook.prompt_count)
        return self._shell.transform_ast(compiler.ast_parse(source, filename=name)), name

    def statement_tree(self, line: str, statement: str) -> tuple[ast.Module, str]:
        """The same for the line magic. The statement is a file of its own, as under `%time`."""
        source = self._shell.input_transformer_manager.transform_cell(statement)
        name = f"<traced line {next(_line_numbers)}>"
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        tree = self._shell.transform_ast(self._shell.compile.ast_parse(source, filename=name))
        first = tree.body[0] if tree.body else ast.parse("pass").body[0]
        return ast.Module(_wrapped(first, line, tree.body, "last_expr"), []), name

    def is_statement(self, text: str) -> bool:
        try:
            ast.parse(self._shell.input_transformer_manager.transform_cell(text.strip()))
        except SyntaxError:
            return False
        return True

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


def is_silenced(source: str) -> bool:
    """Whether it ends with a semicolon, comments aside."""
    with suppress(tokenize.TokenError, SyntaxError):
        tokens = tokenize.generate_tokens(io.StringIO(source).readline)
        words = [token.string for token in tokens if token.type != tokenize.COMMENT]
        return "".join(words).rstrip().endswith(";")
    return False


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
    futures = [node for node in body if _is_future_import(node)]
    body = [node for node in body if node not in futures and not isinstance(node, ast.Global)]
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


def may_read(cell: CodeType, name: str, shell: Any) -> bool:
    """Whether the cell may read `name`, itself or through the functions and objects that it names.

    Where that cannot be told, the answer is yes.
    """
    wanted, namespace = {name, _ANY_NAME}, shell.user_global_ns
    names = set(_names_read(cell, shell))
    if names & wanted:
        return True
    functions = {
        id(function): set(_names_read(function.__code__, shell))
        for function in gc.get_referrers(namespace)
        if type(function) is FunctionType and function.__globals__ is namespace
    }
    if not any(read & wanted for read in functions.values()):
        return False

    # `get_referents` finds methods, hooks, closures and partials, and runs no code of the user's.
    seen = {id(namespace), id(shell.user_ns), id(shell), id(vars(builtins))}
    waiting = [shell.user_ns.get(used) for used in names]
    while waiting and len(seen) < _MOST_OBJECTS:
        item = waiting.pop()
        if id(item) in seen or not gc.is_tracked(item) or issubclass(type(item), ModuleType):
            continue
        seen.add(id(item))
        if type(item) is FunctionType:
            read = functions.get(id(item), set())
            if read & wanted:
                return True
            seen.add(id(item.__globals__))
            waiting += map(namespace.get, read)
        waiting += gc.get_referents(item)
    return bool(waiting)


def _names_read(code: CodeType, shell: Any) -> Iterator[str]:
    """The global variables that `code` and the functions and classes defined in it may read."""
    instructions = list(dis.get_instructions(code))
    strings = [constant for constant in code.co_consts if type(constant) is str]
    yield from _PANDAS_VARIABLE.findall(" ".join(strings))
    for position, instruction in enumerate(instructions):
        value, previous = instruction.argval, instructions[position - 1]
        if _gets_main_module(previous, instruction, shell):
            yield from (*code.co_names, *strings)
        if instruction.opname in _LOADS:
            is_lookup = value in _LOOKUPS and value not in shell.user_ns
            # In a function these give its own variables, and in the cell the notebook's.
            is_lookup |= value in ("locals", "vars") and instruction.opname == "LOAD_NAME"
            yield _ANY_NAME if is_lookup else value
        elif instruction.opname in ("LOAD_METHOD", "LOAD_ATTR"):
            texts = _string_arguments(instructions[position + 1 : position + 8])
            if previous.opname in _LOADS and value in _EVALUATORS.get(previous.argval, ()):
                yield from _WORD.findall(" ".join(texts))
            elif "get_ipython" in code.co_names:
                yield from _read_by_shell(value, texts, shell)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_read(constant, shell)


def _gets_main_module(previous: dis.Instruction, instruction: dis.Instruction, shell: Any) -> bool:
    """The attributes of `__main__` are the notebook's variables."""
    name = instruction.argval
    if previous.argval == "modules":
        return name in ("__main__", "__name__")
    if instruction.opname in _LOADS and shell.user_ns.get(name) is shell.user_module:
        return True
    return name == "__main__" and instruction.opname != "LOAD_CONST"


def _string_arguments(following: list[dis.Instruction]) -> list[str]:
    arguments = takewhile(lambda instruction: "CALL" not in instruction.opname, following)
    constants = (argument.argval for argument in arguments if argument.opname == "LOAD_CONST")
    return [constant for constant in constants if type(constant) is str]


def _read_by_shell(method: str, texts: list[str], shell: Any) -> Iterator[str]:
    """What a magic or a `!command` reads, given the method and the arguments that it became."""
    if method in _SHELL_CALLS | _MAGIC_CALLS:
        # Also in quotes, IPython expands `$name` and `{name}` in a command and a magic's line.
        yield from _WORD.findall(" ".join(_EXPANDED.findall(" ".join(texts[:2]))))
    if method == "user_ns" or (method in _MAGIC_CALLS and not texts):
        yield _ANY_NAME
    elif method in _MAGIC_CALLS:
        magic, *sources = texts
        if magic in _MAGICS_THAT_RUN_ANYTHING:
            yield _ANY_NAME
        for source in sources:
            try:
                python = shell.input_transformer_manager.transform_cell(source)
                code = compile(python, "<magic>", "exec")
            except Exception:
                yield from _WORD.findall(source)
            else:
                yield from _names_read(code, shell)
