"""TensorRT-LLM's debug hooks, as a trace that stays open between two calls.

The user's actions run before and after each forward: see `_actions`.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from torch import nn

from tracemodel.api.trace import Trace
from tracemodel.api.tracing import trace
from tracemodel.capture import intercept, modules
from tracemodel.capture.hooks import Hook, RunningCall, Session
from tracemodel.compat._actions import (
    DebuggerContext,
    Filter,
    Folder,
    check_filter,
    folder_for,
    get_current_debug_ctx,
    register_tensor_dump_hook,
    required_context,
    set_current_debug_ctx,
)
from tracemodel.formats import check_destination, files
from tracemodel.formats.runs import NoCallsError, place_of_process
from tracemodel.log.errors import OptionError, TracemodelError

ModelT = TypeVar("ModelT", bound=nn.Module)
ModuleFilter: TypeAlias = "Filter | Callable[[nn.Module], object] | None"

_lock = threading.RLock()
_debugger: _Debugger | None = None


def enable_debug(model: nn.Module, dest_folder: Folder = None, filter: ModuleFilter = None) -> None:
    """Record the model's calls and tensors until `disable_debug()`.

    Args:
        model: Any module.
        dest_folder: The trace is saved to `rank{N}` in this folder; by default `./data_dump`.
        filter: A `Filter`, or a function of a module. It is asked about each submodule now,
            and those that it turns down are not recorded and get no actions.
    """
    global _debugger
    with _lock:
        if _debugger is not None or get_current_debug_ctx() is not None:
            raise TracemodelError("Debugging is already enabled. Call disable_debug() first.")
        _debugger = _Debugger(model, folder_for(dest_folder), filter)


def disable_debug() -> Trace | None:
    """Stop recording, drop the actions, and save and return the trace.

    There is none if the script made its own context instead of calling `enable_debug`.
    """
    return _disable(None)


@contextmanager
def debug_mode(
    model: ModelT, dest_folder: Folder = None, filter: ModuleFilter = None
) -> Iterator[ModelT]:
    """`enable_debug` and `register_tensor_dump_hook` for one block, even if it raises."""
    enable_debug(model, dest_folder, filter)
    own = _debugger
    try:
        register_tensor_dump_hook()
        yield model
    except BaseException as error:
        if _debugger is own:
            _disable(error)
        raise
    # The block may have called `disable_debug()` itself, to get the trace.
    if _debugger is own:
        _disable(None)


def _disable(error: BaseException | None) -> Trace | None:
    global _debugger
    with _lock:
        debugger, _debugger = _debugger, None
        context = required_context() if debugger is None else get_current_debug_ctx()
        set_current_debug_ctx(None)
        try:
            return None if debugger is None else debugger.finish(error)
        finally:
            if context is not None:
                context.clear_state()


class _Debugger:
    """The trace and the actions, from `enable_debug` to `disable_debug`."""

    def __init__(self, model: nn.Module, folder: Path, filter: ModuleFilter) -> None:
        if not isinstance(model, nn.Module):
            raise OptionError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
        test = _module_test(Filter() if filter is None else filter)
        chosen = [part for path, part in modules.named_modules(model) if path and test(part)]
        recorded = {id(part) for part in (modules.unwrapped(model), *chosen)}
        only = None if filter is None else lambda module: id(module) in recorded
        rank, world_size = place_of_process()
        check_destination(folder, rank, among_files=True)
        with files.reporting_failure(folder):
            context = DebuggerContext(folder)
        self._folder = folder
        self._runner = Session(_ActionRunner(chosen))
        self._tracing = trace(model, filter=only, keep="all")
        self._trace = self._tracing.start()
        try:
            self._trace._log.rank, self._trace._log.world_size = rank, world_size
            intercept.attach(self._runner, [model])
            set_current_debug_ctx(context)
        except BaseException:
            self._stop(None)
            raise

    def finish(self, error: BaseException | None) -> Trace:
        self._stop(error)
        try:
            self._trace._save(self._folder, "tracemodel", among_files=True)
        except NoCallsError as refusal:
            # TensorRT-LLM writes nothing either, and an error would hide the block's own.
            warnings.warn(str(refusal), stacklevel=4)
        except TracemodelError as failure:
            # The run may have been long, and need not be lost with the save.
            failure.trace = self._trace  # type: ignore[attr-defined]
            failure.__notes__ = ["The recording is in this error's `trace` attribute."]
            raise
        return self._trace

    def _stop(self, error: BaseException | None) -> None:
        try:
            intercept.detach(self._runner)
        finally:
            self._tracing.stop(error)


class _ActionRunner(Hook):
    """Runs the actions. Its session has no log, so what an action raises reaches the user."""

    def __init__(self, chosen: Iterable[nn.Module]) -> None:
        self._chosen = {id(module): module for module in chosen}

    def enter(self, call: RunningCall) -> None:
        if id(call.subject) in self._chosen and (context := get_current_debug_ctx()) is not None:
            call.note = context, len(context.layer_names)
            context._enter(call.subject, call.args)

    def exit(self, call: RunningCall) -> None:
        if call.note is None:
            return
        context, depth = call.note
        try:
            context._exit(call.subject, call.args, call.output, depth)
        except Exception as second:
            if call.error is None:
                raise
            # An action that trips over the missing output must not hide the model's own error.
            note = f"An after-forward action then raised {type(second).__name__}: {second}"
            notes = getattr(call.error, "__notes__", [])
            call.error.__notes__ = notes if note in notes else [*notes, note]


def _module_test(filter: Any) -> Callable[[nn.Module], object]:
    check_filter(filter)
    return filter if callable(filter) else lambda module: filter.filter(module, None)
