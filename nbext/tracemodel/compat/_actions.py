"""The actions of TensorRT-LLM's debug hooks: their context, their filters and the built-in ones.

The names, the files and the printed lines are those that its users' scripts expect.
"""

from __future__ import annotations

import inspect
import itertools
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from tracemodel.capture.hooks import unobserved
from tracemodel.formats import files
from tracemodel.formats.exports import safe_name
from tracemodel.formats.runs import place_of_process
from tracemodel.log.errors import OptionError, TracemodelError

Action: TypeAlias = "Callable[[nn.Module, Any, DebuggerContext], object]"
Test: TypeAlias = "Filter | Callable[[nn.Module, Any], object]"
Folder: TypeAlias = "str | os.PathLike[str] | None"

_GIB = 1 << 30
_DUMPED = re.compile(r"[0-9]+\..*-(input|output)\..+\.pt")
_OUR_MARK = ".tracemodel-dump"
"""A file that says that the tensor files beside it are ours to overwrite."""

_current: DebuggerContext | None = None


class Filter:
    """Chooses modules. Override `filter`; this one lets all through."""

    def filter(self, module: nn.Module, data: Any) -> bool:
        """`data` is what the action would get, or `None` when `enable_debug` asks."""
        return True

    def __call__(self, module: nn.Module, data: Any = None) -> bool:
        return self.filter(module, data)


class EmptyFilter(Filter):
    """Lets all modules through."""


class DumpTensorFilter(Filter):
    """Chooses the modules for `register_tensor_dump_hook`: all of them."""


class _Position(threading.local):
    """Where one thread stands."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.counts: list[int] = []
        self.is_before = True


class DebuggerContext:
    """Holds the actions, and tells them which submodules are running. The model never counts."""

    def __init__(self, dest_folder: Folder = None) -> None:
        """Makes this rank's folder in `dest_folder`."""
        self.log_folder = folder_for(dest_folder) / f"rank{place_of_process()[0]}"
        self.log_folder.mkdir(parents=True, exist_ok=True)
        self.pre_forward_actions: list[tuple[Test, Action]] = []
        self.after_forward_actions: list[tuple[Test, Action]] = []
        self.forward_pre_hook_handles: dict[nn.Module, Any] = {}
        self.forward_hook_handles: dict[nn.Module, Any] = {}
        """For a script that registers `pre_forward` and `after_forward` itself."""
        self._position = _Position()
        self._memory_before: dict[str, MemoryInfo] = {}

    def register_pre_forward_action(self, filter: Test | None, action: Action) -> None:
        """Call `action(module, args, context)` before each forward that `filter` lets through."""
        self.pre_forward_actions.append(_checked(filter, action))

    def register_after_forward_action(self, filter: Test | None, action: Action) -> None:
        """Call `action(module, [args, output], context)` after it. If it raised, with `None`."""
        self.after_forward_actions.append(_checked(filter, action))

    def get_pre_forward_action(self) -> list[tuple[Test, Action]]:
        return self.pre_forward_actions

    def get_after_forward_action(self) -> list[tuple[Test, Action]]:
        return self.after_forward_actions

    def do_actions(
        self, module: nn.Module, tensors: Any, actions: Iterable[tuple[Test, Action]]
    ) -> None:
        with unobserved():
            for filter, action in list(actions):
                if _method_or_function(filter)(module, tensors):
                    action(module, tensors, self)

    def get_log_folder(self) -> Path:
        """This rank's folder. Actions may put files of their own in it."""
        return self.log_folder

    def check_in_pre_forward(self) -> bool:
        return self._position.is_before

    def mark_in_pre_forward(self, is_pre_forward: bool) -> None:
        self._position.is_before = is_pre_forward

    def get_current_modules_tree(self) -> list[str]:
        """The `name`, or else the class, of each running module, outermost first."""
        return self._position.names[:]

    def get_module_indices_tree(self) -> list[int]:
        """Each running module's position among its siblings, from 1, and then its child count."""
        return self._position.counts[:]

    def get_current_model_loop_index(self) -> int:
        """One more than the number of outermost submodule calls so far; 0 before the first."""
        return self._position.counts[0] + 1 if self._position.counts else 0

    is_pre_forward = property(check_in_pre_forward, mark_in_pre_forward)
    layer_names = property(lambda self: self._position.names)
    layer_inner_counter = property(lambda self: self._position.counts)

    def clear_state(self) -> None:
        """Drop the actions, remove the hooks in the two tables, and count from the start."""
        self.pre_forward_actions.clear()
        self.after_forward_actions.clear()
        self._position = _Position()
        for handles in self.forward_pre_hook_handles, self.forward_hook_handles:
            while handles:
                handles.popitem()[1].remove()

    def _enter(self, module: nn.Module, args: Any) -> None:
        position = self._position
        *outer, siblings = position.counts or [0]
        position.counts[:] = [*outer, siblings + 1, 0]
        position.names.append(_name_of(module))
        self.mark_in_pre_forward(True)
        self.do_actions(module, args, self.get_pre_forward_action())

    def _exit(self, module: nn.Module, args: Any, output: Any, depth: int) -> None:
        """`depth` is how many modules are running around this one."""
        self.mark_in_pre_forward(False)
        try:
            self.do_actions(module, [args, output], self.get_after_forward_action())
        finally:
            del self._position.names[depth:], self._position.counts[depth + 1 :]

    def _place(self) -> str:
        """`1.Block-3.Linear` for the third child of the first outermost submodule."""
        levels = zip(self._position.counts, self._position.names, strict=False)
        return "-".join(f"{number}.{name}" for number, name in levels)


def get_current_debug_ctx() -> DebuggerContext | None:
    """The context on which to register actions; `None` unless debugging is enabled."""
    return _current


def set_current_debug_ctx(ctx: DebuggerContext | None) -> None:
    global _current
    _current = ctx


def pre_forward(module: nn.Module, args: Any, kwargs: Any) -> None:
    """Runs the actions, as a hook for `register_forward_pre_hook(..., with_kwargs=True)`."""
    required_context()._enter(module, args)


def after_forward(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
    """The same for `register_forward_hook(..., with_kwargs=True, always_call=True)`."""
    context = required_context()
    context._exit(module, args, output, max(len(context.layer_names) - 1, 0))


def required_context() -> DebuggerContext:
    if _current is None:
        raise TracemodelError("Debugging is not enabled. Call enable_debug(model) first.")
    return _current


def folder_for(dest_folder: Folder) -> Path:
    return files.as_path("data_dump" if dest_folder is None else dest_folder).absolute()


def check_filter(filter: object) -> None:
    if isinstance(filter, type) or not callable(_method_or_function(filter)):
        raise OptionError(f"filter must be a Filter object or a function, not {filter!r}.")


def _checked(filter: Any, action: Action) -> tuple[Test, Action]:
    filter = Filter() if filter is None else filter
    check_filter(filter)
    if not callable(action):
        raise OptionError(f"action must be a function of module, data and context: {action!r}.")
    return filter, action


def _method_or_function(filter: Any) -> Any:
    return filter.filter if callable(getattr(filter, "filter", None)) else filter


def _name_of(module: nn.Module) -> str:
    name = getattr(module, "name", None)
    return name if isinstance(name, str) else type(module).__name__


# The built-in actions


def register_tensor_dump_hook() -> None:
    """Save each submodule's positional inputs and its outputs, a `.pt` file for each tensor."""
    _register(DumpTensorFilter(), dump_tensor)


def register_module_name_dump_hook() -> None:
    """Print each submodule's name before and after it runs."""
    _register(EmptyFilter(), print_module_name)


def register_memory_info_dump_hook() -> None:
    """Print the use of CUDA memory before and after each submodule runs."""
    _register(EmptyFilter(), print_memory_info)


def _register(filter: Filter, action: Action) -> None:
    context = required_context()
    context.register_pre_forward_action(filter, action)
    context.register_after_forward_action(filter, action)


def get_forward_arg_names(module: nn.Module) -> list[str] | None:
    """The positional parameters of `forward`, with `self`. `None` if it has no signature."""
    try:
        return inspect.getfullargspec(module.forward).args
    except (AttributeError, TypeError):
        return None


def dump_tensor(module: nn.Module, data_tensor: Any, debug_ctx: DebuggerContext) -> None:
    """The n-th tensor is named after the n-th parameter. After a call, the inputs come first."""
    parameters = (get_forward_arg_names(module) or [])[1:]
    phase = "input" if debug_ctx.check_in_pre_forward() else "output"
    for number, tensor in enumerate(_tensors_in(data_tensor)):
        label = getattr(tensor, "name", None) or [*parameters[number:], number][0]
        name = f"{safe_name(f'{debug_ctx._place()}-{phase}.{label}')}.pt"
        try:
            torch.save(tensor, _claimed(Path(debug_ctx.get_log_folder())) / name)
        except Exception as error:
            # A tensor under vmap cannot be saved, and a disk may fill. The run need not end there.
            reason = str(error).partition("\n")[0]
            warnings.warn(f"Some tensors got no .pt file: {reason}", stacklevel=1)


def _tensors_in(item: object) -> Iterator[Tensor]:
    if isinstance(item, Tensor):
        yield item
    elif isinstance(item, tuple | list):
        for part in item:
            yield from _tensors_in(part)


def _claimed(folder: Path) -> Path:
    """Moves a dump of TensorRT-LLM's own out of the way: it may be the reference."""
    if not (folder / _OUR_MARK).exists():
        places = (folder / f"replaced-{number}" for number in itertools.count(1))
        aside = next(place for place in places if not os.path.lexists(place))
        for name in filter(_DUMPED.fullmatch, os.listdir(folder)):
            aside.mkdir(exist_ok=True)
            os.rename(folder / name, aside / name)
        (folder / _OUR_MARK).touch()
        if aside.exists():
            warnings.warn(f"The earlier tensor files were moved to {aside}.", stacklevel=1)
    return folder


def print_module_name(module: nn.Module, data_tensor: Any, debug_ctx: DebuggerContext) -> None:
    phase = "pre_forward" if debug_ctx.check_in_pre_forward() else "after_forward"
    print(f"module {_name_of(module)} is running at {phase}.")


@dataclass
class MemoryInfo:
    """In bytes, on the current CUDA device."""

    free: int
    gpu_total: int
    torch_used: int
    torch_peak: int


def print_memory_info(module: nn.Module, data_tensor: Any, debug_ctx: DebuggerContext) -> None:
    place, is_before = debug_ctx._place(), debug_ctx.check_in_pre_forward()
    line = f"module {place}: {'before' if is_before else 'after'} forward:"
    if not torch.cuda.is_available():
        print(f"{line} there is no CUDA device whose memory could be told.")
        return
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    now = MemoryInfo(free, total, torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated())
    line += (
        f" total used {_gib(total - free)}, torch used {now.torch_used / _GIB:.2f},"
        f" torch peak memory: {_gib(now.torch_peak)}, free: {_gib(free)}."
    )
    if is_before:
        debug_ctx._memory_before[place] = now
    elif (before := debug_ctx._memory_before.pop(place, None)) is not None:
        line += (
            f" delta total used {_gib(before.free - free)},"
            f" delta torch used {_gib(now.torch_used - before.torch_used)},"
            f" delta torch peak {_gib(now.torch_peak - before.torch_peak)}."
        )
    print(line)


def _gib(size: int) -> str:
    return f"{size / _GIB:.2f} GiB"
