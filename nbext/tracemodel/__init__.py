"""See what every layer of a PyTorch model did.

The names in `__all__` are the public interface. The subpackages are private.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tracemodel.log.errors import (
    NonFiniteError,
    ReplayError,
    TensorUnavailable,
    TraceFormatError,
    TracemodelError,
)

if TYPE_CHECKING:
    from tracemodel import compat
    from tracemodel.api.call import Call, TensorRecord
    from tracemodel.api.comparison import Comparison, compare
    from tracemodel.api.report import Report
    from tracemodel.api.trace import Finding, Trace, load
    from tracemodel.api.tracing import trace

__all__ = [
    "Call",
    "Comparison",
    "Finding",
    "NonFiniteError",
    "ReplayError",
    "Report",
    "TensorRecord",
    "TensorUnavailable",
    "Trace",
    "TraceFormatError",
    "TracemodelError",
    "compare",
    "compat",
    "load",
    "trace",
]

# Each is imported at its first use. So `import tracemodel` does not import torch, which a script
# under `tracemodel run` must be the first to do.
_HOMES = {
    **dict.fromkeys(("Call", "TensorRecord"), "api.call"),
    **dict.fromkeys(("Comparison", "compare"), "api.comparison"),
    **dict.fromkeys(("Finding", "Trace", "load"), "api.trace"),
    "Report": "api.report",
    "trace": "api.tracing",
}


def __getattr__(name: str) -> Any:
    if name == "compat":
        return importlib.import_module("tracemodel.compat")
    if name in _HOMES:
        home = importlib.import_module(f"tracemodel.{_HOMES[name]}")
        return globals().setdefault(name, getattr(home, name))
    raise AttributeError(f"module 'tracemodel' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    from tracemodel.notebook import magic

    magic.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from tracemodel.notebook import magic

    magic.unload(shell)
