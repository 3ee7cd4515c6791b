"""Runs a call, and tells the builder of its graph what it does."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from tracemodel.capture import modules, torch_private
from tracemodel.capture.torch_private import TorchDispatchMode
from tracemodel.log.errors import ReplayError
from tracemodel.replay.programs.graph import Graphed
from tracemodel.replay.programs.graphing import Builder
from tracemodel.replay.reaching import tensors_in
from tracemodel.replay.visiting import Visit

_TO_PYTHON = frozenset({"tolist", "numpy", "__array__"})
_FROM_PYTHON = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "new"})


def graph_of(call: Visit, path: str) -> Graphed:
    """`path` is that of the call's module, and begins the names of the weights."""
    parts = call.subject.modules() if isinstance(call.subject, nn.Module) else ()
    # A function mode would turn the fused kernels off.
    sees_functions = not any(map(modules.may_fuse, parts))
    builder = Builder(call, path, sees_functions=sees_functions)
    functions = _Functions(builder) if sees_functions else nullcontext()
    try:
        with functions, _Operators(builder):
            output = call.run()
    except ReplayError:
        raise
    except Exception as error:
        builder.end_with(error)
    else:
        builder.finish(call, output)
    return builder.result


class _Operators(TorchDispatchMode):
    def __init__(self, builder: Builder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._builder = builder

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        if func.namespace in ("profiler", "prim"):
            return func(*args, **kwargs)
        with torch_private.without_function_modes():
            if _is_random(func):
                self._builder.add_seeding()
            node = self._builder.add_operator(func, args, kwargs)
            try:
                result = func(*args, **kwargs)
            except Exception as error:
                node.graph.erase_node(node)
                self._builder.failed.append(
                    (id(error), lambda: self._builder.add_operator(func, args, kwargs))
                )
                raise
            self._builder.add_result(node, result)
            if _is_random(func):
                self._builder.note_draw()
            if _has_data_dependent_shape(func, args):
                self._builder.add_length(result)
        return result


class _Functions(TorchFunctionMode):
    """Sees what reaches no operator: values that leave for Python, and checks that fail."""

    def __init__(self, builder: Builder) -> None:
        super().__init__()
        self._builder = builder

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in _TO_PYTHON:
            self._builder.add_export(args[0])
        elif name in _FROM_PYTHON:
            lists = [one for one in (*args, *kwargs.values()) if isinstance(one, list | tuple)]
            for tensor in tensors_in({"": lists}).values():
                self._builder.add_export(tensor)
        elif name == "__set__" and getattr(func.__self__, "__name__", "") == "data":
            self._builder.add_assignment(*args)
        try:
            return func(*args, **kwargs)
        except Exception as error:
            self._builder.failed.append(
                (id(error), lambda: self._builder.add_function(func, args, kwargs))
            )
            raise


def _has_data_dependent_shape(func: Any, args: tuple[Any, ...]) -> bool:
    if func is torch.ops.aten.index.Tensor:
        return any(one is not None and one.dtype is torch.bool for one in args[1])
    return torch.Tag.dynamic_output_shape in func.tags


def _is_random(func: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in func.tags
