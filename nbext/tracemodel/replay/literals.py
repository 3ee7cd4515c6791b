"""Reads back the reprs of plain arguments. The text may come from a file, so none of it runs."""

from __future__ import annotations

import ast
import math
from typing import Any

import torch

_NAMES = {"inf": math.inf, "nan": math.nan, "Ellipsis": ...}
_MAKERS: dict[str, Any] = {
    "torch.Size": torch.Size,
    "device": torch.device,
    "slice": slice,
    "range": range,
}


def parse(text: str) -> object:
    """Raises `ValueError` if the text is not the whole repr of a plain value."""
    try:
        return _value(ast.parse(text, mode="eval").body)
    except (SyntaxError, TypeError, KeyError, RuntimeError, MemoryError) as error:
        raise ValueError(text) from error


def is_literal(text: str) -> bool:
    try:
        parse(text)
    except ValueError:
        return False
    return True


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Name(name):
            return _NAMES[name]
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.Attribute(ast.Name("torch"), name) if isinstance(vars(torch)[name], torch.dtype):
            return vars(torch)[name]
        case ast.Call(function, args, keywords):
            named = {str(keyword.arg): _value(keyword.value) for keyword in keywords}
            return _MAKERS[ast.unparse(function)](*map(_value, args), **named)
    return ast.literal_eval(node)
