"""Drop-in replacements for transformers' debugger and TensorRT-LLM's debug hooks.

Each is a trace that saves itself. `_transformers` adds the text that `_transcribing` prints during
the run, and `_tensorrt_llm` runs the user's `_actions`.
"""

from tracemodel.compat._actions import Filter
from tracemodel.compat._tensorrt_llm import (
    debug_mode,
    disable_debug,
    enable_debug,
    get_current_debug_ctx,
)
from tracemodel.compat._transformers import model_addition_debugger_context

__all__ = [
    "Filter",
    "debug_mode",
    "disable_debug",
    "enable_debug",
    "get_current_debug_ctx",
    "model_addition_debugger_context",
]
