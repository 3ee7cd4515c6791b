"""The private names of torch that only replay uses. A test pins each one's behaviour."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]

with_function_modes: Callable[[], Any] = torch._C._EnableTorchFunction
"""Undoes `without_function_modes` for a while."""


def version_of(tensor: Tensor) -> int | None:
    """Counts most writes to the tensor. An inference tensor counts none."""
    try:
        return tensor._version
    except RuntimeError:
        return None


def buffer_table(module: nn.Module) -> Any:
    """The module's buffers by name, to be written to without any hook or check."""
    return module._buffers


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator of `torch.ops` declares that it writes to."""
    return [
        args[position] if position < len(args) else kwargs.get(parameter.name)
        for position, parameter in enumerate(operator._schema.arguments)
        if parameter.alias_info is not None and parameter.alias_info.is_write
    ]
