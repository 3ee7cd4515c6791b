"""Tells the hooks of optimizer steps and of what a `GradScaler` does, and notes loss scales.

torch's own hooks fire twice where a subclass calls `super().step()`, not at all where a scaler
skips, and before there are gradients where the step is given a closure. A `Hook` hears of each
update once, and at the same moments whatever the optimizer.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from tracemodel import torch_private
from tracemodel.capture.hooks import Active, is_observed, stage
from tracemodel.capture.modules import ParameterNames, frames_from, weakly_cached
from tracemodel.capture.pytree import tensors_in
from tracemodel.capture.tape import node_of, root_nodes
from tracemodel.measure import device
from tracemodel.measure.meter import Meter
from tracemodel.measure.transit import Fetched, fetch_now

if TYPE_CHECKING:
    from tracemodel.capture.intercept import Patches

_SCALE = "tracemodel-scale"
_DEEPEST_SCALE = 4


@dataclass(slots=True)
class _Step:
    frame: int
    """The `id` of torch's frame around the step. A step that raises does not report its end."""
    code: CodeType
    is_ready: bool = False


class _Thread(threading.local):
    step: _Step | None = None
    """The outermost step that is running."""
    updates = 0


_thread = _Thread()


def watch(patches: Patches) -> None:
    for hooks, hook in (
        (torch_private.BEFORE_STEP_HOOKS, _before_step),
        (torch_private.AFTER_STEP_HOOKS, _after_step),
    ):
        patches.add(hooks.pop, __name__, None)
        hooks[__name__] = hook
    for kind in _with_subclasses(GradScaler):
        for name, wrap in (("scale", _scale), ("unscale_", _unscale), ("step", _scaler_step)):
            if name in vars(kind):
                original = vars(kind)[name]
                patches.replace(kind, name, functools.wraps(original)(wrap(original)))


def is_scaled(roots: Sequence[Any]) -> bool:
    """Whether a `GradScaler` multiplied these losses."""
    return _scaled_node(roots) is not None


def scale_of(roots: Sequence[Any], meter: Meter) -> Fetched | None:
    """The factor by which it did. Call it under `no_dispatch`."""
    if (node := _scaled_node(roots)) is None:
        return None
    if isinstance(node.metadata[_SCALE], Tensor):
        node.metadata[_SCALE] = meter.fetch([node.metadata[_SCALE]])
    scale: Fetched = node.metadata[_SCALE]
    return scale


def _scaled_node(roots: Sequence[Any]) -> Any:
    nodes = root_nodes(roots)
    # The scaled loss may since have been divided, or added to another.
    for _ in range(_DEEPEST_SCALE):
        for node in nodes:
            if _SCALE in node.metadata:
                return node
        nodes = [edge for node in nodes for edge, _ in node.next_functions if edge is not None]
    return None


def _with_subclasses(kind: type[GradScaler]) -> Iterator[type[GradScaler]]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)


def _is_watched() -> bool:
    return not torch.compiler.is_compiling() and is_observed() and not device.is_capturing()


def _tell(event: str, optimizer: Optimizer) -> None:
    __tracebackhide__ = True
    with torch_private.no_function_modes():
        for session in Active.sessions:
            if session.stage is stage.current:
                for hook in session.loop_hooks + session.hooks:
                    session.guarded(getattr(hook, event), optimizer)


def is_within_step(frame: FrameType | None) -> bool:
    """Whether an optimizer's step is running around this frame."""
    step = _thread.step
    return step is not None and any(
        id(outer) == step.frame and outer.f_code is step.code for outer in frames_from(frame)
    )


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    if not _is_watched() or is_within_step((frame := sys._getframe(1)).f_back):
        return None
    _thread.step = None
    with torch_private.no_function_modes(), torch_private.no_dispatch():
        # A fused optimizer is stepped even after an overflow, and then does nothing. Every hook
        # must know which it is, so this waits, as the scaler itself does for other optimizers.
        found = vars(optimizer).get("found_inf")
        if isinstance(found, Tensor) and any(fetch_now([found])):
            return None
    step = _thread.step = _Step(id(frame), frame.f_code)
    _thread.updates += 1
    _tell("begin_update", optimizer)
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": _Closure(kwargs["closure"], optimizer, step)}
    if len(args) > 1 and callable(args[1]) and _takes_closure_first(type(optimizer)):
        return (args[0], _Closure(args[1], optimizer, step), *args[2:]), kwargs
    _ready(optimizer, step)
    return None


@weakly_cached
def _takes_closure_first(kind: Any) -> bool:
    return ParameterNames.of(kind.step).covering(2)[1] == "closure"


class _Closure:
    """Reports the end of the closure's first call, and otherwise passes for it."""

    def __init__(self, closure: Callable[..., Any], optimizer: Optimizer, step: _Step) -> None:
        self.__wrapped__, self.__optimizer, self.__step = closure, optimizer, step

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        loss = self.__wrapped__(*args, **kwargs)
        if _thread.step is self.__step:
            _ready(self.__optimizer, self.__step)
        return loss

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)


def _ready(optimizer: Optimizer, step: _Step) -> None:
    __tracebackhide__ = True
    if not step.is_ready:
        step.is_ready = True
        _tell("before_update", optimizer)


def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    __tracebackhide__ = True
    if torch.compiler.is_compiling():
        return
    step = _thread.step
    if step is not None and step.frame == id(sys._getframe(1)):
        _thread.step = None
        _ready(optimizer, step)
        _tell("after_update", optimizer)


def _scale(original: Callable[..., Any]) -> Callable[..., Any]:
    def scale(scaler: GradScaler, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        scaled = original(scaler, *args, **kwargs)
        if _is_watched() and scaler.is_enabled():
            with torch_private.no_function_modes(), torch_private.no_dispatch():
                for loss in tensors_in(scaled).values():
                    if loss.grad_fn is not None:
                        node_of(loss).metadata[_SCALE] = torch_private.scale_tensor(scaler).clone()
        return scaled

    return scale


def _unscale(original: Callable[..., Any]) -> Callable[..., Any]:
    def unscale(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if _is_watched() and scaler.is_enabled():
            _tell("before_unscale", optimizer)
        return original(scaler, optimizer, *args, **kwargs)

    return unscale


def _scaler_step(original: Callable[..., Any]) -> Callable[..., Any]:
    def step(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        # The step of anything but one of torch's optimizers would go unseen, and look skipped.
        is_seen = _is_watched() and scaler.is_enabled() and isinstance(optimizer, Optimizer)
        if is_seen:
            _tell("before_unscale", optimizer)
        updates, result = _thread.updates, original(scaler, optimizer, *args, **kwargs)
        if is_seen and _thread.updates == updates:
            _tell("begin_update", optimizer)
            _tell("skipped_update", optimizer)
        return result

    return step
