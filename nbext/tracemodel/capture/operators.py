"""The function mode through which operators are seen."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tracemodel.capture import dispatch, torch_private
from tracemodel.capture.invocation import Invocation
from tracemodel.capture.operator_names import is_syntax, operator_for
from tracemodel.capture.threads import this_thread


class _OperatorMode(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not dispatch.Active.operator_observers:
            return func(*args, **kwargs)
        operator = operator_for(func)
        if operator is None or not dispatch.is_observed():
            return func(*args, **kwargs)
        if operator.as_syntax is not None and is_syntax(sys._getframe(1)):
            operator = operator.as_syntax
        invocation = Invocation(operator, args, kwargs, this_thread.running, is_operator=True)
        return dispatch.observe(invocation, func, args)


_MODE = _OperatorMode()


def are_visible() -> bool:
    return id(_MODE) in map(id, torch_private.function_modes())


def set_visible(visible: bool) -> None:
    """Turn the mode on or off for this thread, and leave the user's modes as they are."""
    if visible != are_visible():
        others = [mode for mode in torch_private.function_modes() if mode is not _MODE]
        # Beneath the user's modes, each of which expects to be on top when it exits; but
        # `torch.device` insists on being the lowest.
        lowest = sum(type(mode).__name__ == "DeviceContext" for mode in others[:1])
        ours = [_MODE] if visible else []
        torch_private.set_function_modes(others[:lowest] + ours + others[lowest:])
