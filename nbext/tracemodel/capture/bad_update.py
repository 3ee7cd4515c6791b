"""Finds why an update was given NaN or Inf, or left some in a weight.

Callers turn function modes and dispatch off.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from tracemodel.capture import modules, source
from tracemodel.capture.bad_loss import Cause, running_statements
from tracemodel.capture.weights import Live
from tracemodel.log.loop import Reading, Weight
from tracemodel.log.wording import number
from tracemodel.measure import tensors

_HUGE = 1e15
"""Where weights, gradients and the learning rate are smaller, a step stays within float32."""


def may_be_spoiled(weight: Weight, reading: Reading, rate: float) -> bool:
    """A large weight's `change` is that of a sample, which may miss a few elements."""
    if not reading.has_grad and reading.change == 0:
        return False
    sizes = reading.norm, reading.grad_norm * rate, reading.change
    return weight.dtype == "float16" or not all(size < _HUGE for size in sizes)


def step_cause(group: dict[str, Any], worst: str, of_eps: Cause | None) -> Cause:
    """Why a step with finite gradients left a weight of this group with NaN or Inf."""
    for name, setting in group.items():
        for part in _numbers_in(() if name == "params" else setting):
            if math.isnan(part) or (name == "lr" and math.isinf(part)):
                return Cause("setting", settings={"name": name, "value": str(part)})
    rate = {"lr": number(next(_numbers_in(group.get("lr")), math.nan))}
    return of_eps or Cause("unknown" if worst == "NaN" else "overflow", settings=rate)


def eps_cause(
    optimizer: torch.optim.Optimizer, group: dict[str, Any], weight: Tensor
) -> Cause | None:
    state = modules.attributes_of(optimizer).get("state", {}).get(weight)
    held = state.values() if isinstance(state, dict) else ()
    moments = [tensors.unwrap(one) for one in held if isinstance(one, Tensor) and one.dim()]
    eps, dtype = _eps_of(group), weight.dtype
    if eps < torch.finfo(dtype).tiny and not all(map(torch.all, filter(tensors.can_read, moments))):
        is_lost = not torch.tensor(eps, dtype=dtype, device="cpu")
        return Cause("no_eps" if is_lost else "small_eps", settings={"eps": f"{eps:g}"})
    return None


def has_tiny_eps(groups: list[Any], live: Live) -> bool:
    """Whether a division by zero may spoil the weights, which only the optimizer's state shows."""
    dtypes = {tensor.dtype for tensor in live.values()}
    tiny = max((torch.finfo(one).tiny for one in dtypes if one.is_floating_point), default=0)
    return any(_eps_of(group) < tiny for group in groups)


def _eps_of(group: dict[str, Any]) -> float:
    return next(_numbers_in(group.get("eps")), math.nan)


def _numbers_in(setting: object) -> Iterator[float]:
    parts: Iterable[object] = setting if isinstance(setting, tuple | list) else (setting,)
    return (
        float(part)
        for part in parts
        if isinstance(part, int | float) or (isinstance(part, Tensor) and part.numel() == 1)
    )


def is_zero(setting: object) -> bool:
    return isinstance(setting, int | float) and setting == 0


def edit_since(
    lines: Mapping[tuple[str, str], int], frame: FrameType
) -> tuple[source.Statement | None, str]:
    """The statement that handles gradients, if only one does, and the name by which it does.

    It is sought between the `lines`, by file and function, and where `frame` stands.
    """
    between = [
        one
        for last in running_statements(frame)
        for one in last.function.statements
        if lines.get((last.function.file, last.function.name), math.inf) < one.first < last.first
    ]
    edits = [(one, name) for one in source.with_helpers(between) if (name := _edit_in(one))]
    return edits[0] if len(edits) == 1 else (None, "")


def _edit_in(statement: source.Statement) -> str:
    """The function by which it clips gradients, or `.grad` if it writes to one."""
    for call in source.calls_in(statement.node):
        name = source.called_name(call)
        if name.startswith("clip_grad"):
            return name
        if name.endswith("_") and _is_gradient(getattr(call.func, "value", call)):
            return ".grad"
    targets = getattr(statement.node, "targets", [getattr(statement.node, "target", ast.Pass())])
    return ".grad" * any(map(_is_gradient, targets))


def _is_gradient(node: ast.AST) -> bool:
    return "grad" in source.root_of(node).split(".")
