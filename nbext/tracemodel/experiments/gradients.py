"""The check `gradients`: each custom `autograd.Function`'s backward against finite differences.

A function is tested when the step calls it, on copies of the arguments that it gets there. Along a
random direction of one input, the slope of the forward pass must be what the backward pass says.
"""

from __future__ import annotations

import inspect
import re
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor

from tracemodel import torch_private
from tracemodel.capture import pytree
from tracemodel.capture.hooks import RunningCall, this_thread, unobserved
from tracemodel.capture.modules import type_name
from tracemodel.capture.stacks import StackRecorder
from tracemodel.experiments.locate import Fault, Omission, amount, titled
from tracemodel.experiments.runs import Bench, Skipped
from tracemodel.experiments.steps import error_line
from tracemodel.findings.messages import at_step
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE
from tracemodel.log.wording import dotted, place
from tracemodel.replay.backup import borrow_modes
from tracemodel.replay.modes import AUTOCAST_DEVICES, Modes, random_state, set_random_state
from tracemodel.replay.rerun import Replay, rerun
from tracemodel.replay.stage import Stage

_STEPS = {torch.float64: (1e-7, 1e-5, 1e-3, 1e-2), torch.float32: (1e-3, 3e-3, 1e-2)}
"""Relative to each element. The large ones serve a function that rounds to float32 within."""
_TOLERANCE = 0.01
"""A backward pass may work from rounded activations, or approximate its function."""
_LOST_SHARE = 1e-3
"""But it may not give zero for more than this share of the slope, as for a leaky ReLU's."""
_DIRECTIONS = 4
_MOST_TESTS = 4
"""Of one function with the same shapes and settings."""
_DELIBERATE = re.compile(r"STE(?![A-Z])|(?i:straight_?through|surrogate|(?<![a-z])ste(?![a-z]))")


class _Untested(Exception):
    """Its message completes "it was not compared, as"."""


class _Test:
    """One call of a function, in one dtype."""

    def __init__(
        self, apply: Callable[..., Any], args: tuple[Any, ...], dtype: torch.dtype
    ) -> None:
        self._apply, self._dtype, self._random = apply, dtype, random_state()
        self._generator = torch.Generator().manual_seed(0)
        self._args = [_copy(item, dtype) for item in args]
        floats = [n for n, item in enumerate(args) if _is_float(item) and item.numel()]
        self._required = [n for n in floats if args[n].requires_grad]
        self.positions = self._required or floats
        self.has_compared = False

    def error(self, position: int) -> float | None:
        """How far the backward pass is off for this input, or `None` if it is right."""
        point = self._args[position].detach()
        # Steps that are relative keep signs and zeros, and so stay where the function is defined.
        scale = point.abs().nan_to_num(0, 0, 0)
        scale = scale if scale.any() else torch.ones_like(point)
        # A small move breaks ties, at which a maximum has no derivative.
        point = point - 1e-3 * self._noise(point).abs() * scale * point.sign()
        leaf = point.clone().requires_grad_()
        with torch.enable_grad():
            outputs = self._outputs(position, leaf)
            used = [n for n, output in enumerate(outputs) if output.requires_grad]
            if not used:
                return None
            weights = [self._noise(outputs[n]) for n in used]
            [gradient] = torch.autograd.grad(
                [outputs[n] for n in used], [leaf], [w.clone() for w in weights], allow_unused=True
            )
        gradient = torch.zeros_like(point) if gradient is None else gradient
        # An input that is meant to be constant gets none.
        if not (self._required or gradient.any()):
            return None

        self.has_compared = True

        def flat(at: Tensor) -> Tensor:
            results = self._outputs(position, at)
            return torch.cat([results[n].detach().double().flatten() for n in used])

        weight = torch.cat([part.double().flatten() for part in weights])
        directions = [self._noise(point) * scale for _ in range(_DIRECTIONS)]
        claimed = torch.stack([(gradient.double() * d).sum() for d in directions])

        def slope_along(ways: list[Tensor], step: float) -> Tensor:
            changes = (flat(point + step * way) - flat(point - step * way) for way in ways)
            return torch.stack([c.nan_to_num(0, 0, 0) @ weight for c in changes]) / (2 * step)

        slopes = []
        for step in _STEPS[self._dtype]:
            slopes.append(slope_along(directions, step))
            if _distance(claimed, slopes[-1]) <= _TOLERANCE and claimed.any():
                # Only the finest step is sure to cross no kink.
                if step > _STEPS[torch.float64][0] or gradient.all():
                    return None
                lost = slope_along([d * (gradient == 0) for d in directions], step)
                share = float(lost.norm() / slopes[-1].norm())
                # Rounded activations give zeros too, but then the rest is not exact either.
                is_rest_exact = _distance(claimed, slopes[-1] - lost) < share / 1000
                return share if share > _LOST_SHARE and is_rest_exact else None
        if not (claimed.any() or any(slope.any() for slope in slopes)):
            return None
        _refuse_if_deliberate(flat, point, directions)
        for fine, coarse in pairwise(slopes):
            error = _distance(claimed, fine)
            if fine.any() and _distance(coarse, fine) < min(error, 1) / 10:
                return error
        raise _Untested("its finite differences do not settle on a value")

    def _outputs(self, position: int, point: Tensor) -> list[Tensor]:
        set_random_state(self._random)
        args = [_copy(item, self._dtype) for item in self._args]
        args[position] = point.clone()
        return [t for t in pytree.tensors_in(self._apply(*args)).values() if t.is_floating_point()]

    def _noise(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._generator, device="cpu").to(like)


def _is_float(item: object) -> bool:
    return isinstance(item, Tensor) and item.is_floating_point()


def _copy(item: Any, dtype: torch.dtype) -> Any:
    """A copy, as the function may write to it. Each that wanted a gradient still does."""
    if not isinstance(item, Tensor):
        return item
    copy = item.detach().to(dtype if item.is_floating_point() else item.dtype, copy=True)
    return copy.requires_grad_().clone() if item.requires_grad else copy


def _distance(claimed: Tensor, measured: Tensor) -> float:
    return float(((claimed - measured).norm() / measured.norm()).nan_to_num(torch.inf))


def _refuse_if_deliberate(
    function: Callable[[Tensor], Tensor], point: Tensor, directions: list[Tensor]
) -> None:
    here = function(point)
    if torch.equal(here, point.double().flatten()):
        raise _Untested("it passes its input on unchanged, and is there to alter the gradient")
    for direction in directions:
        # Halving an interval halves a smooth function's change over it, but not a jump.
        low, high, at_low, at_high = 0.0, 0.5, here, function(point + 0.5 * direction)
        whole = _jump(at_low, at_high)
        for _ in range(20):
            at_middle = function(point + (middle := (low + high) / 2) * direction)
            if _jump(at_low, at_middle) > _jump(at_middle, at_high):
                high, at_high = middle, at_middle
            else:
                low, at_low = middle, at_middle
        # A pole grows as it is approached, which a step does not.
        if not whole or whole * 1e-3 < _jump(at_low, at_high) <= whole * 2:
            raise _Untested("its forward pass goes in steps, as a straight-through estimator's")


def _jump(before: Tensor, after: Tensor) -> float:
    return float((after - before).abs().nan_to_num(0, 0, 0).max())


class _Tester:
    """Stands in for `Function.apply` while the step runs."""

    def __init__(self, bench: Bench) -> None:
        self.fault: Fault | None = None
        self.matched: dict[str, None] = {}
        self.left_out: dict[str, _Untested] = {}
        self._bench, self._thread = bench, threading.get_ident()
        self._tests, self._is_testing = Counter[object](), False

    def run_with_gradients(self, step: Replay) -> None:
        borrow_modes(Modes.now()._replace(grad=True, inference=False))
        for name, tensor in step.arguments.tensors().items():
            if tensor.is_inference():
                step.arguments.replace(name, tensor.clone())
        self.run(step)

    def run(self, step: Replay) -> None:
        owner = torch_private.FUNCTION_BASE

        def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            original = cast(Any, super(owner, function)).apply
            if threading.get_ident() == self._thread and not self._is_testing:
                self._meet(function, original, args)
            return original(*args, **kwargs)

        def remove() -> None:
            with suppress(AttributeError):
                del owner.apply

        Stage.current().local.add(remove)
        owner.apply = classmethod(apply)
        rerun(step, lambda call: None)

    def _meet(self, function: type, apply: Callable[..., Any], args: tuple[Any, ...]) -> None:
        kind = function, *(a.shape if isinstance(a, Tensor) else _setting(a) for a in args)
        is_torchs = function.__module__.partition(".")[0] in ("torch", "tracemodel")
        if is_torchs or self.fault or self._tests[kind] >= _MOST_TESTS or not this_thread.running:
            return
        self._tests[kind] += 1
        self._is_testing, random, call = True, random_state(), this_thread.running[-1]
        casts = [device for device in AUTOCAST_DEVICES if torch.is_autocast_enabled(device)]
        try:
            # Leaving this guard puts back grad mode and autocast.
            with unobserved(), torch_private.inference_mode(False):
                for device in casts:
                    torch.set_autocast_enabled(device, False)
                self._test(function, apply, args, call)
            self.matched[function.__name__] = None
        except _Untested as reason:
            self.left_out.setdefault(function.__name__, reason)
        finally:
            self._is_testing = False
            set_random_state(random)

    def _test(
        self, function: type, apply: Callable[..., Any], args: tuple[Any, ...], call: RunningCall
    ) -> None:
        failure = ""
        for dtype in _STEPS:
            test = _Test(apply, args, dtype)
            if not test.positions:
                raise _Untested("it is given no real floating-point tensor")
            try:
                errors = {position: test.error(position) for position in test.positions}
            except _Untested:
                raise
            except Exception as error:
                failure = error_line(error)
                continue
            if not test.has_compared:
                raise _Untested("it gives no gradient, and none is asked of it")
            wrong = {position: error for position, error in errors.items() if error is not None}
            if wrong and _DELIBERATE.search(function.__name__):
                raise _Untested("its name says that it is a straight-through estimator")
            if wrong:
                self.fault = self._fault(function, call, *next(iter(wrong.items())))
            return
        raise _Untested(f"on copies of its inputs it raises {failure}")

    def _fault(self, function: Any, call: RunningCall, position: int, error: float) -> Fault:
        names = [*inspect.signature(function.forward).parameters]
        names = (
            names[1:] if function.setup_context is torch.autograd.Function.setup_context else names
        )
        name = names[position] if position < len(names) else f"input {position}"
        around: RunningCall | None = call
        while around is not None and around.row == NONE:
            around = around.parent
        bench, code = self._bench, inspect.unwrap(function.backward).__code__
        line = StackRecorder(Log()).line(code.co_filename, code.co_firstlineno, code.co_name)
        where = titled(dotted(*call.note), type_name(call.subject))
        return Fault(
            bench.row if around is None else around.row,
            [
                f"The backward pass of {function.__name__} in {where}"
                f"{at_step(bench.log, bench.row)} is not the derivative of its forward pass.",
                f"Its gradient for {name} differs{amount(error)} from finite differences.",
                f"Its backward is at {place(line)}.",
            ],
        )


def _setting(item: object) -> object:
    return item if isinstance(item, bool | int | float | str) else type(item)


def check_gradients(bench: Bench) -> Fault | list[str]:
    tester = _Tester(bench)
    bench.on_step(tester.run)
    if (tester.matched or tester.left_out) and not (tester.fault or bench.snapshot.modes.grad):
        # Only this shows which inputs need a gradient. Not every model can run so.
        second = _Tester(bench)
        with suppress(RuntimeError):
            bench.on_step(second.run_with_gradients)
            tester = second
    if tester.fault is not None:
        return tester.fault
    matched = [name for name in tester.matched if name not in tester.left_out]
    left_out = [f"{name} was not compared, as {why}" for name, why in tester.left_out.items()]
    if not matched:
        raise Skipped(next(iter(left_out), "no custom autograd.Function runs within the model"))
    shown = f"The backward pass of {', '.join(matched)} matches finite differences."
    return [shown, *(Omission(f"{sentence}.") for sentence in left_out)]
