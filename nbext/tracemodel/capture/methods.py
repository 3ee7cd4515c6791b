"""Records what a model's method, such as `generate`, makes of the results of its calls.

The last token of a generation enters no module, so without this two runs that differ in it would
look the same. A method is no `Call`: only a form of its result is held, for `compare`.
"""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tracemodel import torch_private
from tracemodel.capture.hooks import Active, is_observed, stage
from tracemodel.capture.modules import weakly_cached
from tracemodel.capture.pytree import Flattened
from tracemodel.log import forms
from tracemodel.log.forms import TENSOR, Form
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, Role, is_users_file
from tracemodel.log.store import memory_of
from tracemodel.log.table import Table
from tracemodel.measure.tensors import can_read, fingerprint_of, is_ordinary

_MOST_RESULTS = 256
_MOST_NUMBERS = 64
_NO_CALLS = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "RETURN_VALUE")


@weakly_cached
def methods_to_watch(kind: type) -> list[str]:
    """`generate`, and the public methods of the user's own that lead to a call of the model."""
    found = {name: item for base in reversed(kind.__mro__) for name, item in vars(base).items()}
    # One that is watched already, for a sibling class, still says that it is a function.
    functions = {name: item for name, item in found.items() if _class_of(item) is FunctionType}
    codes = {
        name: code
        for name, function in functions.items()
        if (code := getattr(inspect.unwrap(function), "__code__", None))
        and is_users_file(code.co_filename)
    }
    calling = {"forward", *(name for name, code in codes.items() if _uses_self(code))}
    while more := {name for name in codes.keys() - calling if calling & {*codes[name].co_names}}:
        calling |= more
    public = (name for name in calling - {"forward"} if not name.startswith("_"))
    return sorted({*public, *functions.keys() & {"generate"}})


def _class_of(item: object) -> type:
    """Only our own stand-ins are asked, since a lazy proxy would load."""
    return item.__class__ if type(item).__module__.startswith("tracemodel.") else type(item)


def _uses_self(code: CodeType) -> bool:
    """Whether it calls its first argument, or hands it to a function that may."""
    first, steps = code.co_varnames[: min(code.co_argcount, 1)], dis.get_instructions(code)
    return code.co_name != "__init__" and (
        bool({*first} & {*code.co_cellvars})
        or any(
            step.opname.startswith("LOAD_FAST")
            and step.argval in first
            and following.opname not in _NO_CALLS
            for step, following in pairwise(steps)
        )
    )


class MethodWrapper:
    """Records what a method returns, and to anyone who inspects it, is that method."""

    def __init__(self, function: FunctionType) -> None:
        functools.update_wrapper(self, function)
        self._function = function

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if torch.compiler.is_compiling() or not is_observed():
            return self._function(module, *args, **kwargs)
        starts = [
            (session, session.log, _next_id(session.log.calls), _next_id(session.log.slots))
            for session in Active.sessions
            if session.log is not None and session.stage is stage.current
        ]
        result = self._function(module, *args, **kwargs)
        with torch_private.no_function_modes(), torch_private.no_dispatch():
            for session, log, calls, slots in starts:
                if _next_id(log.calls) > calls:
                    first_slot = log.slots.count_before(slots)
                    session.guarded(_add_result, log, self._function.__name__, first_slot, result)
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_function"), name)


def _next_id(table: Table[Any]) -> int:
    """A window may renumber the rows while the method runs."""
    return table.id_of(len(table))


def _add_result(log: Log, method: str, first_slot: int, result: object) -> None:
    flat = Flattened()
    form = flat.add("result", result)
    leaves = (_form_of(log, first_slot, tensor) for tensor in flat.tensors.values())
    if method == "generate" and flat.tensors and len(log.last_ids) < _MOST_RESULTS:
        _note_last_ids(log, next(iter(flat.tensors.values())))
    results = log.method_results.setdefault(method, [])
    results.append(_filled(form, leaves))
    if len(results) > _MOST_RESULTS:
        # A method that is the step of a long loop must not make the trace grow.
        results[-2:] = [forms.hidden("later results", ascii(results[-2:]).encode())]


def _note_last_ids(log: Log, ids: Tensor) -> None:
    """For the widget, which labels each step with its token."""
    is_readable = is_ordinary(ids) and can_read(ids) and len(log.calls)
    if is_readable and ids.dtype == torch.int64 and ids.ndim == 2 and len(ids):
        log.last_ids[log.calls[len(log.calls) - 1].step] = ids[0, -2:].tolist()


def _filled(form: Form, leaves: Iterator[Form]) -> Form:
    if isinstance(form, tuple):
        return form[0], tuple((key, _filled(part, leaves)) for key, part in form[1])
    return next(leaves, "…") if form is TENSOR else form


def _form_of(log: Log, first_slot: int, tensor: Tensor) -> Form:
    """Integers become a digest that is the same on every device. Floats can be rounded."""
    if not (is_ordinary(tensor) and can_read(tensor)):
        return "Tensor(…)"
    if not (tensor.is_floating_point() or tensor.is_complex()):
        content = bytes(memory_of(tensor.to("cpu", torch.int64).contiguous()))
        return forms.hidden(f"integers {list(tensor.shape)}", content)
    if tensor.numel() <= _MOST_NUMBERS:
        return Flattened().add("result", tensor.reshape(-1).tolist())
    fingerprint = fingerprint_of(tensor)
    if log.catch_up is not None:
        log.catch_up()
    slots = log.slots.take(np.arange(first_slot, len(log.slots)))
    outputs = slots[slots["role"] == Role.OUTPUT]
    results = outputs[log.calls.take(outputs["call"])["parent"] == NONE]
    if fingerprint in log.values.take(results["value"])["fingerprint"].tolist():
        # It is what the model returned, and is compared as that.
        return TENSOR
    return forms.hidden(f"floats {list(tensor.shape)}", str(fingerprint).encode())
