"""The check `compile`: `torch.compile` gives the eager result, and if not, the smallest module that
does not when it is compiled alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from tracemodel import torch_private
from tracemodel.capture.hooks import Active, RunningCall
from tracemodel.capture.modules import type_name
from tracemodel.experiments.locate import Fault, amount, error_in, titled, whole
from tracemodel.experiments.runs import Bench, Skipped, Steady, widen
from tracemodel.experiments.steps import error_line, first_line
from tracemodel.findings.messages import at_step, source_line
from tracemodel.log.schema import NONE, CallFlag
from tracemodel.log.wording import dotted
from tracemodel.measure.tensors import is_ordinary
from tracemodel.replay.arguments import Arguments
from tracemodel.replay.modes import drawn_since, random_state
from tracemodel.replay.objects import Frozen, freeze, linked
from tracemodel.replay.rerun import OnCall, Replay, outputs_of, rerun
from tracemodel.replay.stage import Stage

_FLOAT32, _COARSE = 2e-4, 2**-5
_TIMES_EAGER = 4
"""In half precision, both sides round. Compiled code may be this much further from float32."""


@dataclass(frozen=True)
class _Part:
    """A call that can run alone."""

    name: str
    module: nn.Module
    row: int
    arguments: Frozen | None = None
    """`None` for the step itself."""


@dataclass(frozen=True)
class _Difference:
    error: float = math.inf
    output: str = ""
    crash: str = ""


class _Compiler:
    def __init__(self, bench: Bench) -> None:
        self.bench, self.in_eval = bench, False

    def draws(self, part: _Part) -> bool:
        drawn: list[str] = []

        def run(step: Replay) -> None:
            random = random_state()
            self._eagerly(step)
            drawn.extend(drawn_since(random))

        self._run(part, run)
        return bool(drawn)

    def difference(self, part: _Part) -> _Difference | None:
        eager = self._run(part, self._eagerly)
        try:
            compiled = self._run(part, _compiled)
        except Skipped:
            raise
        except Exception as error:
            return _Difference(crash=error_line(error))
        is_tf32 = self.bench.flags & (CallFlag.TF32_MATMUL | CallFlag.TF32_CUDNN)
        allowed = _COARSE if is_tf32 or self.bench.has_halves else _FLOAT32
        if not any(tensor.isfinite().any() for tensor in eager.values()) and not part.arguments:
            raise Skipped("the model returns no tensor with a finite value")
        # Rounding can flip an `argmax`, so integers count only if there is nothing else.
        names = [name for name, tensor in eager.items() if tensor.is_floating_point()] or [*eager]
        errors = {name: _error(eager[name], compiled.get(name)) for name in names}
        wrong = [name for name in names if errors[name] > allowed]
        if wrong and self.bench.has_halves:
            try:
                exact = self._run(part, lambda step: self._eagerly(step, widens=True))
            except Exception:
                exact = {}
            wrong = [
                name
                for name in wrong
                if name not in exact
                or _error(exact[name], compiled.get(name))
                > _TIMES_EAGER * _error(exact[name], eager[name])
            ]
        return _Difference(errors[wrong[0]], wrong[0]) if wrong else None

    def children(self, part: _Part) -> list[_Part]:
        """The first call of each of its submodules, with copies of their arguments."""
        found: dict[int, _Part] = {}
        names = {id(module): path for path, module in self.bench.model.named_modules()}

        def note(call: RunningCall) -> None:
            is_child = call.parent is not None and call.parent.parent is None
            if is_child and id(call.subject) not in found and id(call.subject) in names:
                name = dotted(self.bench.name, names[id(call.subject)])
                arguments = Arguments.of(call)
                frozen = freeze(
                    (arguments.positional, arguments.keywords), _copy, math.inf, share=linked
                )
                row = part.row if call.row == NONE else call.row
                found[id(call.subject)] = _Part(name, call.subject, row, frozen)

        self._run(part, lambda step: self._eagerly(step, on_enter=note))
        return list(found.values())

    def _eagerly(
        self, step: Replay, *, widens: bool = False, on_enter: OnCall | None = None
    ) -> Any:
        """Under a hook, a model that the user has compiled runs eagerly too."""
        if widens:
            widen(step)
        with Steady(True, [], {}) if widens else nullcontext():
            return rerun(step, on_enter or (lambda call: None))

    def _run(self, part: _Part, how: Callable[[Replay], Any]) -> dict[str, Tensor]:
        def run(step: Replay) -> dict[str, Tensor]:
            if self.in_eval:
                self.bench.model.eval()
            if part.arguments is not None:
                arguments = Arguments(*part.arguments.thaw(_copy))
                rows = step.rows[step.rows.index(part.row) :]
                step = replace(
                    step, rows=rows, subject=part.module, function=part.module, arguments=arguments
                )
            outputs = outputs_of(step, how(step)).items()
            return {name: t.detach().to("cpu", copy=True) for name, t in outputs if is_ordinary(t)}

        return self.bench.on_step(run)


def _copy(item: Any) -> Any:
    if not isinstance(item, Tensor) or isinstance(item, nn.Parameter):
        return item
    return item.detach().clone()


def _error(reference: Tensor, other: Tensor | None) -> float:
    error = error_in(whole, reference, other)
    return math.inf if error is None else error


def _calling(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[bool, Any]:
    return torch.compiler.is_compiling(), function(*args, **kwargs)


def _compiled(step: Replay) -> Any:
    # The compiler keeps its work on code objects, so each attempt gets one of its own.
    own = FunctionType(_calling.__code__.replace(), globals())
    Stage.current().local.add(torch_private.compiler_keeper())
    compiled = torch.compile(own, **torch_private.isolated_compilation())
    was_compiled, result = rerun(
        replace(step, function=lambda *a, **k: compiled(step.function, *a, **k))
    )
    if not was_compiled:
        raise Skipped("torch.compile is turned off, or compiled nothing of the model")
    return result


def check_compile(bench: Bench) -> Fault | list[str]:
    if Active.sessions or bench.recording.patches:
        raise Skipped("code runs eagerly while a trace is running, or a patch is in place")
    compiler, part = _Compiler(bench), _Part(bench.name, bench.model, bench.row)
    # Compiled code draws other random numbers.
    compiler.in_eval = compiler.draws(part)
    if compiler.in_eval and compiler.draws(part):
        raise Skipped("the model draws random numbers in eval mode, and compiled code draws others")
    difference = compiler.difference(part)
    if difference is None:
        mode = " in eval mode" * compiler.in_eval
        return [f"The compiled forward pass gives the eager result{mode}, but for rounding."]
    if difference.crash:
        _require_a_working_compiler(bench)
    had_children = False
    while True:
        children = compiler.children(part)
        found = ((child, compiler.difference(child)) for child in children)
        child, own = next(((child, own) for child, own in found if own), (None, None))
        if child is None or own is None:
            had_children = bool(children)
            break
        part, difference = child, own
    where = titled(part.name, type_name(part.module)) + at_step(bench.log, bench.row)
    headline = (
        f"torch.compile fails on {where}: {difference.crash}."
        if difference.crash
        else f"torch.compile changes the result of {where}: {difference.output} differs"
        f"{amount(difference.error)} from the eager one."
    )
    detail = "It does so when compiled alone" + (
        ", and none of its submodules does: look at its own code." if had_children else "."
    )
    return Fault(part.row, [headline, *source_line(bench.log, part.row), detail])


def _require_a_working_compiler(bench: Bench) -> None:
    """A missing C++ compiler is no fault of the model's."""
    tensor = next(iter(bench.model.parameters()), torch.ones(1))
    arguments = Arguments({"input": torch.ones(2, device=tensor.device)}, {})
    try:
        bench.on_step(
            lambda step: _compiled(replace(step, function=torch.sin, arguments=arguments))
        )
    except Exception as error:
        raise Skipped(f"torch.compile does not work here: {first_line(error)}") from error
