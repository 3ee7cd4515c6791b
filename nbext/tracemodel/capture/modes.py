"""Finds what in a model depends on its mode, and what the user's code shows of a call's purpose."""

from __future__ import annotations

import ast
import dis
import weakref
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn

from tracemodel import torch_private
from tracemodel.capture import modules, source
from tracemodel.capture.naming import Member
from tracemodel.log.loop import Modes
from tracemodel.log.schema import is_users_file
from tracemodel.measure import device, tensors
from tracemodel.measure.torch_kernel import CHUNK

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d")


class Switches:
    """The parts of a module that behave differently in training."""

    def __init__(self, member: Member, module: nn.Module) -> None:
        self._parts: list[tuple[tuple[str, str], weakref.ref[nn.Module]]] = []
        stuck = []
        for inner, part in modules.named_modules(module):
            path = modules.joined(member.path, inner)
            kinds = [modules.type_name(part)] if _depends_on_mode(part) else []
            for function, flag in _functional_dropouts(part):
                if flag is None:
                    stuck.append((path, function))
                elif flag.endswith(".training"):
                    kinds.append(function)
            self._parts += [((path, kind), weakref.ref(part)) for kind in kinds[:1]]
        self._stuck = tuple(stuck)

    def modes_of(self, module: nn.Module) -> Modes:
        parts = [(name, reference()) for name, reference in self._parts]
        return Modes(
            bool(getattr(module, "training", False)),
            tuple(name for name, part in parts if part is not None and part.training),
            tuple(name for name, part in parts if part is not None and not part.training),
            self._stuck,
        )


def _depends_on_mode(module: nn.Module) -> bool:
    settings: dict[str, Any] = modules.attributes_of(module)
    if isinstance(module, torch_private.NORMS_WITH_STATISTICS):
        return bool(settings.get("track_running_stats"))
    if isinstance(module, torch_private.DROPOUTS):
        return bool(settings.get("p"))
    is_stacked = isinstance(module, nn.RNNBase) and module.num_layers > 1
    return (is_stacked or isinstance(module, nn.MultiheadAttention)) and bool(
        settings.get("dropout")
    )


def _functional_dropouts(module: nn.Module) -> Iterator[tuple[str, str | None]]:
    """Those that the user's `forward` is sure to run, each with its `training` argument."""
    code = getattr(getattr(type(module), "forward", None), "__code__", None)
    if code is None or not is_users_file(code.co_filename):
        return
    function = (
        None if set(code.co_names).isdisjoint(_DROPOUTS) else source.Function.forward_of(module)
    )
    for statement in function.statements if function else ():
        if isinstance(statement.node, ast.Return) and statement.blocks:
            return
        is_branch = any(isinstance(block, ast.If) for block in statement.blocks)
        if is_branch or any(isinstance(node, ast.IfExp) for node in ast.walk(statement.node)):
            continue
        for call in source.calls_in(statement.node):
            given: dict[str | None, ast.expr] = dict(
                zip(("input", "p", "training"), call.args, strict=False)
            )
            given |= {keyword.arg: keyword.value for keyword in call.keywords}
            if _drops_some(statement.function, call, given):
                flag = given.get("training")
                yield f"F.{source.called_name(call)}", None if flag is None else ast.unparse(flag)


def _drops_some(
    function: source.Function, call: ast.Call, given: dict[str | None, ast.expr]
) -> bool:
    name, rate = source.called_name(call), given.get("p", ast.Constant(0.5))
    if name not in _DROPOUTS or function.value_of(call.func) is not getattr(nn.functional, name):
        return False
    is_unpacked = None in given or any(isinstance(part, ast.Starred) for part in call.args)
    value = rate.value if isinstance(rate, ast.Constant) else function.value_of(rate)
    return not is_unpacked and type(value) is float and value > 0


def sets_eval(frame: FrameType | None) -> bool:
    """Whether a function of the user's on this stack names `eval`."""
    while frame is not None:
        code = frame.f_code
        if "eval" in code.co_names and is_users_file(code.co_filename) and _eval_offsets(code):
            return True
        frame = frame.f_back
    return False


def evals_before(frame: FrameType | None) -> frozenset[object]:
    """The places where the user's functions on this stack name `eval`, above where they stand."""
    return frozenset(
        (outer.f_code, offset)
        for outer in modules.frames_from(frame)
        if "eval" in outer.f_code.co_names and is_users_file(outer.f_code.co_filename)
        for offset in _eval_offsets(outer.f_code)
        if offset < outer.f_lasti
    )


@lru_cache(maxsize=256)
def _eval_offsets(code: CodeType) -> list[int]:
    """Where it takes the attribute `eval`. Python's own function of that name does not count."""
    loads = (op for op in dis.get_instructions(code) if op.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    return [load.offset for load in loads if load.argval == "eval"]


def discards_result(frame: FrameType) -> bool:
    """Whether the call that it is making is a statement of its own, or is assigned to `_`."""
    return frame.f_lasti in _discarded_calls(frame.f_code)


@lru_cache(maxsize=256)
def _discarded_calls(code: CodeType) -> set[int]:
    return {
        offset
        for instruction, following in pairwise(dis.get_instructions(code))
        if following.opname == "POP_TOP"
        or (following.opname.startswith("STORE_") and following.argval == "_")
        for offset in range(instruction.offset, following.offset)
    }


def is_tiled(batch: Tensor) -> bool:
    """Whether it holds its samples several times over, as it does to draw several dropouts."""
    with torch_private.no_dispatch():
        if (
            device.is_capturing()
            or not tensors.can_read(batch)
            or batch.dim() < 2
            or not batch.numel()
        ):
            return False
        rows = batch.detach()
        parts = torch.split(rows, max(CHUNK // rows[0].numel(), 1))
        first, last = (
            int(sum((part == rows[end]).flatten(1).all(1).sum() for part in parts))
            for end in (0, -1)
        )
        return first == last > 1 and len(rows) % first == 0
