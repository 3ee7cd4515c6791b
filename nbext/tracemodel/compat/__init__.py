"""Drop-in replacements for transformers' debugger and TensorRT-LLM's debug hooks.

Each is a trace that saves itself, with one more hook: `_transformers` prints tensors while they
are alive, and `_tensorrt_llm` runs the actions of `_actions`.
"""

from tracemodel.compat._actions import (
    DebuggerContext,
    DumpTensorFilter,
    EmptyFilter,
    Filter,
    MemoryInfo,
    after_forward,
    dump_tensor,
    get_current_debug_ctx,
    get_forward_arg_names,
    pre_forward,
    print_memory_info,
    print_module_name,
    register_memory_info_dump_hook,
    register_module_name_dump_hook,
    register_tensor_dump_hook,
    set_current_debug_ctx,
)
from tracemodel.compat._tensorrt_llm import debug_mode, disable_debug, enable_debug
from tracemodel.compat._transformers import model_addition_debugger_context

__all__ = [
    "DebuggerContext",
    "DumpTensorFilter",
    "EmptyFilter",
    "Filter",
    "MemoryInfo",
    "after_forward",
    "debug_mode",
    "disable_debug",
    "dump_tensor",
    "enable_debug",
    "get_current_debug_ctx",
    "get_forward_arg_names",
    "model_addition_debugger_context",
    "pre_forward",
    "print_memory_info",
    "print_module_name",
    "register_memory_info_dump_hook",
    "register_module_name_dump_hook",
    "register_tensor_dump_hook",
    "set_current_debug_ctx",
]
