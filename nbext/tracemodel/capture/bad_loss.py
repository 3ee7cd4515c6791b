"""Finds why a loss is NaN or Inf, from what its graph saved and from the code that computed it.

The graph has the operators that need a gradient, and some of their operands. What needs none, such
as a target, is known only by its variable. Callers turn function modes and dispatch off.
"""

from __future__ import annotations

import ast
import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from tracemodel.capture import modules, source
from tracemodel.capture.gradient_faults import DROPPING
from tracemodel.capture.loss_graph import operator_of
from tracemodel.capture.source import Function, Statement, called_name
from tracemodel.capture.stacks import function_name
from tracemodel.capture.tape import Note, root_nodes
from tracemodel.log import forms
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE
from tracemodel.measure import tensors
from tracemodel.measure.tensors import worst_of
from tracemodel.torch_private import is_leaf_node, node_number, result_shape, saved_by, saved_names

_HIDING = {*DROPPING, "Clamp", "ClampMin", "Maximum", "Minimum", "Max", "Min", "Gather", "Select"}
"""A NaN or Inf before one of these need not be the one that reached the loss."""
_PARTIAL = {"Log", "Log2", "Log10", "Log1P", "Acos", "Asin", "Acosh", "Atanh", "Erfinv", "Logit"}
"""Functions that are finite on only a part of the numbers, and save their operand."""
_BY_RESULT = {"Sqrt": "negative", "Reciprocal": "divides", "Exp": "overflow", "Expm1": "overflow"}
_UNSAVING = {"Add", "Sub", "Rsub", "Cat", "Stack", "Where"}
"""These take a tensor that needs no gradient, and do not save it."""
_RESHAPING = {"View", "Squeeze", "Unsqueeze", "Select", "Slice", "Expand", "T", "ToCopy", "Clone"}
_SPREADS = {"Std", "Var", "StdMean", "VarMean"}
_SPREAD_FUNCTIONS = ("std", "var", "std_mean", "var_mean")
_FATAL = ("NaN", "Inf")
_SURE, _LIKELY, _POSSIBLE, _VAGUE = range(4)


@dataclass(frozen=True)
class Cause:
    """Its first fields are those of a `LoopFault`."""

    cause: str
    operator: str = ""
    name: str = ""
    settings: dict[str, str] = field(default_factory=dict)
    tensor: Tensor | None = None
    """The one to describe."""
    statement: Statement | None = None
    doubt: int = _SURE


class LossSearch:
    """It holds the graph and the user's variables, so it must not outlast the search."""

    def __init__(
        self, log: Log, loss: Tensor, notes_on: Callable[[Any], list[Note]], frame: FrameType
    ) -> None:
        self.slots: list[int] = []
        """The recorded outputs that the loss was computed from."""
        self._log = log
        self._loss = loss
        self._notes_on = notes_on
        self._code = _Code(frame)
        self._worst: dict[Any, str] = {}
        """What the result of a node holds, if that is known."""
        self._ends: set[Any] = set()
        """The nodes of modules' results, at which the walk ends."""
        self._after_bad: set[Any] = set()
        """Those whose operands were computed from something with NaN or `+inf`."""

    def cause(self) -> Cause:
        """The surest, and of those the earliest in the forward pass."""
        # An operand may be of a kind that cannot be computed with. The loss is a fault even so.
        with suppress(RuntimeError, TypeError, IndexError):
            found = [
                (max(cause.doubt, _POSSIBLE * is_hidden), number, cause)
                for node, number, is_hidden, saved in self._walk()
                for cause in self._causes_at(node, saved)
            ]
            if found:
                return self._code.explain(min(found, key=lambda row: row[:2])[2])
        return Cause("unknown")

    def _walk(self) -> list[tuple[Any, int, bool, dict[str, Tensor]]]:
        """The nodes whose result is not known to be finite. Each comes after all of its users."""
        is_hidden = dict.fromkeys(root_nodes([self._loss]), False)
        waiting, walked = [(0, 0, node) for node in is_hidden], []
        while waiting:
            node = heapq.heappop(waiting)[2]
            is_result = self._read_notes(node)
            self._ends.update([node] * is_result)
            saved = {} if self._worst.get(node) == "" else self._read_saved(node)
            if self._worst.get(node) == "":
                continue
            number = NONE if is_leaf_node(node) else node_number(node)
            walked.append((node, number, is_hidden[node], {} if is_result else saved))
            hides = is_hidden[node] or operator_of(node) in _HIDING
            for earlier, _ in () if is_result else node.next_functions:
                if earlier is not None and earlier not in is_hidden:
                    place = 0 if is_leaf_node(earlier) else -node_number(earlier) - 1
                    heapq.heappush(waiting, (place, len(is_hidden), earlier))
                if earlier is not None:
                    is_hidden[earlier] = is_hidden.get(earlier, True) and hides
        for node, *_ in reversed(walked):
            sources = (earlier for earlier, _ in node.next_functions)
            if any(one in self._after_bad or self._worst.get(one) in _FATAL for one in sources):
                self._after_bad.add(node)
        return walked

    def _read_notes(self, node: Any) -> bool:
        """Whether the walk ends here: at a module's result, unless that is itself a loss."""
        log = self._log
        notes = [note for note in self._notes_on(node) if note.slot != NONE and not note.geometry]
        slots = [n.slot for n in notes if log.site_of(log.slots[n.slot].call).kind == "module"]
        values = [log.values[log.slots[slot].value] for slot in slots]
        if not slots or any(value.nan == NONE for value in values):
            return False
        self.slots += slots
        kinds = {
            "NaN": any(value.nan > 0 for value in values),
            "Inf": any(value.inf > value.negative_inf for value in values),
            "-Inf": any(value.inf > 0 for value in values),
        }
        self._worst[node] = next((kind for kind in kinds if kinds[kind]), "")
        rows = (log.slots[slot] for slot in slots)
        return not any(
            forms.is_loss(log.names[row.name], log.site_of(row.call).type, result_shape(node))
            for row in rows
        )

    def _read_saved(self, node: Any) -> dict[str, Tensor]:
        found = ((name, saved_by(node, name)) for name in saved_names(node))
        saved = {n: t for n, t in found if isinstance(t, Tensor) and tensors.can_read(t)}
        # A Python number is saved as a special tensor, on which reductions give garbage.
        saved |= {name: t.view(()) for name, t in saved.items() if not (t.dim() or t.requires_grad)}
        for name, tensor in saved.items():
            # Of a node with several results, one that is finite says nothing of the others.
            if (maker := tensor.grad_fn) is not None and (name == "result" or maker is not node):
                self._worst[maker] = self._worst.get(maker) or worst_of(tensor)
        return saved

    def _causes_at(self, node: Any, saved: dict[str, Tensor]) -> Iterator[Cause]:
        operator = operator_of(node)
        if is_leaf_node(node):
            if (worst := worst_of(node.variable)) and worst != "-Inf":
                yield Cause("weight", tensor=node.variable)
            return
        label = _label_of(operator)
        if node in self._ends:
            # An infinity may be a mask, which does harm only by what the loss then does with it.
            yield Cause("output", doubt=_SURE if self._worst[node] == "NaN" else _POSSIBLE)
            return
        for name, tensor in saved.items():
            if not (tensor.requires_grad or name.startswith("result")) and (
                worst := worst_of(tensor)
            ):
                is_mask = worst == "-Inf" and "attn" in name
                role = "target" if name == "target" else "constant"
                yield Cause(role, label, tensor=tensor, doubt=_VAGUE * is_mask)
        if operator in _UNSAVING and any(edge is None for edge, _ in node.next_functions):
            # The sum or difference of two finite numbers is never NaN.
            edges = (edge for edge, _ in node.next_functions if edge is not None)
            is_sure = self._worst.get(node) == "NaN" and all(map(self._is_finite, edges))
            for name, tensor in self._code.spoiled_constants():
                doubt = _SURE if is_sure or _fits(tensor, result_shape(node)) else _LIKELY
                yield Cause("constant", label, name, tensor=tensor, doubt=doubt)
            if is_sure:
                yield Cause("constant", label)
        # Some operators save only their result, which shows nothing if they were given a NaN.
        is_unclear = operator in (*_BY_RESULT, "Rsqrt") and node in self._after_bad
        if not is_unclear and (cause := _arithmetic(node, operator, saved)) is not None:
            yield replace(cause, operator=cause.operator or label)
        if operator == "Mul" and worst_of(self._loss) == "NaN":
            is_infinite = any("Inf" in self._worst.get(edge, "") for edge, _ in node.next_functions)
            if is_infinite and not all(map(torch.all, saved.values())):
                yield Cause("zero_times_inf", label, doubt=_LIKELY)
        if "self" in saved and worst_of(saved["self"]):
            yield Cause("unknown", label, tensor=saved["self"], doubt=_VAGUE)

    def _is_finite(self, node: Any) -> bool:
        while node not in self._worst and operator_of(node) in _RESHAPING:
            node = node.next_functions[0][0]
        return self._worst.get(node) == ""


def _arithmetic(node: Any, operator: str, saved: dict[str, Tensor]) -> Cause | None:
    """How the operator turned finite operands into NaN or Inf, if it did."""
    operand, result = saved.get("self"), saved.get("result")
    if operator in ("NllLoss", "NllLoss2D") and operand is not None and "target" in saved:
        return _classification(node, operand, saved)
    if operator == "CtcLoss" and {"log_probs", "result0"} <= saved.keys():
        # With finite probabilities, a target has none only if it does not fit into its input.
        is_fault = worst_of(saved["result0"]) == "Inf" and not saved_by(node, "zero_infinity")
        return Cause("unaligned") if is_fault and not worst_of(saved["log_probs"]) else None
    if operator == "Mean" or (saved_by(node, "reduction") == 1 and operand is not None):
        size = saved_by(node, "self_sym_numel") if operand is None else operand.numel()
        return Cause("empty") if size == 0 and 0 not in result_shape(node) else None
    if operator in _SPREADS and operand is not None and 0 not in result_shape(node):
        each = operand.numel() // math.prod(result_shape(node))
        correction = saved_by(node, "correction")
        if each <= (1 if correction is None else correction):
            return Cause("one_element" if each else "empty", tensor=operand)
    if operator == "Div":
        divisor = saved.get("other", saved_by(node, "other"))
        if isinstance(divisor, Tensor) and "other" in saved and not divisor.all():
            return Cause("divides", tensor=divisor)
        return Cause("divides") if isinstance(divisor, int | float) and divisor == 0 else None
    if result is not None and (worst := worst_of(result)):
        if operator == "Rsqrt":
            return Cause("negative" if worst == "NaN" else "zero")
        if operator in _BY_RESULT and (worst == "NaN") == (operator == "Sqrt"):
            return Cause(_BY_RESULT[operator], tensor=result if "Exp" in operator else None)
        if operator in ("Softmax", "LogSoftmax") and _masks_whole_row(node):
            return Cause("masked_row")
    return _outside_domain(node, operator, saved)


def _outside_domain(node: Any, operator: str, saved: dict[str, Tensor]) -> Cause | None:
    operand = saved.get("other" if operator == "Xlogy" else "self")
    if operand is None or operand.is_complex() or worst_of(operand):
        return None
    if operator == "Pow" and (exponent := saved_by(node, "exponent")) is not None:
        result = operand.pow(exponent)
    elif operator == "Xlogy" and "self" in saved:
        result = saved["self"].xlogy(operand)
    elif operator in _PARTIAL and saved_by(node, "eps") is None:
        result = getattr(torch, operator.lower())(operand)
    else:
        return None
    if not (worst := worst_of(result)):
        return None
    if operator == "Pow" and worst != "NaN":
        return Cause("overflow" if operand.all() else "zero", tensor=operand)
    if operator in ("Pow", "Xlogy", "Log", "Log2", "Log10"):
        return Cause("negative" if worst == "NaN" else "zero", tensor=operand)
    return Cause("domain", tensor=operand)


def _classification(node: Any, scores: Tensor, saved: dict[str, Tensor]) -> Cause | None:
    targets, ignored = saved["target"], saved_by(node, "ignore_index")
    counts = targets != ignored
    if saved_by(node, "reduction") == 1 and not saved["total_weight"].any():
        if not targets.numel():
            return Cause("empty")
        if counts.any():
            return Cause("weightless", tensor=targets)
        return Cause("ignored", settings={"ignore_index": str(ignored)}, tensor=targets)
    axis = min(scores.dim() - 1, 1)
    picked = scores.gather(axis, (targets * counts).long().unsqueeze(axis)).squeeze(axis)
    return Cause("impossible", doubt=_LIKELY) if picked[counts].isneginf().any() else None


def _masks_whole_row(softmax: Any) -> bool:
    filling = softmax.next_functions[0][0]
    mask = saved_by(filling, "mask") if operator_of(filling) == "MaskedFill" else None
    if mask is None or not tensors.can_read(mask):
        return False
    return bool(mask.expand(result_shape(softmax)).all(saved_by(softmax, "dim")).any())


def _label_of(operator: str) -> str:
    """`mse_loss` for `MseLoss`."""
    pairs = zip(operator, "A" + operator, strict=False)
    return "".join("_" * (one.isupper() and last.islower()) + one for one, last in pairs).lower()


def _fits(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    return tensor.numel() in (1, math.prod(shape)) or tuple(tensor.shape) == shape[-tensor.dim() :]


def running_statements(frame: FrameType) -> Iterator[Statement]:
    """The statements of the line at which each of the user's functions stands, innermost first."""
    for outer in modules.frames_from(frame):
        code, line = outer.f_code, outer.f_lineno or 0
        if source.is_users(code.co_filename) and not modules.is_machinery(code):
            function = Function(code.co_filename, function_name(code), line, source.scope_of(outer))
            yield from [one for one in function.statements if one.first <= line <= one.last][::-1]


class _Code:
    """The statements that the loss depends on, latest first, in the functions that still run."""

    def __init__(self, frame: FrameType) -> None:
        self._statements = [
            one for last in running_statements(frame) for one in _leading_to(last, last.used)
        ]
        self._variables = {
            name: tensor
            for one in self._statements
            for name, tensor in source.tensors_named(one.node, one.function.variables).items()
            if tensors.can_read(tensor)
        }
        self._spoiled: list[tuple[str, Tensor]] | None = None

    def spoiled_constants(self) -> list[tuple[str, Tensor]]:
        """Its variables that need no gradient and hold NaN or Inf. `-inf` alone may be a mask."""
        if self._spoiled is None:
            self._spoiled = [
                (name, tensor)
                for name, tensor in self._variables.items()
                if not tensor.requires_grad and worst_of(tensor) in _FATAL
            ]
        return self._spoiled

    def explain(self, cause: Cause) -> Cause:
        """Adds the variable and the statement, and for a constant what made it."""
        name = cause.name or self._name_of(cause.tensor)
        if cause.cause not in ("constant", "target"):
            calls = source.with_helpers(self._statements)
            own = [one for one in calls if cause.operator in source.operations_in(one)]
            return replace(cause, name=name, statement=own[0] if len(own) == 1 else None)
        setter = next((one for one in self._statements if name in one.assigned), None)
        makers = (
            self._statements
            if setter is None
            else _leading_to(setter, setter.used | ({name} - setter.replaced))
        )
        for one in source.with_helpers(makers):
            if (spread := _spread_of_one(one)) is not None:
                return Cause("one_element", spread, name, tensor=cause.tensor, statement=one)
        return replace(cause, name=name, statement=setter)

    def _name_of(self, tensor: Tensor | None) -> str:
        if tensor is None:
            return ""
        variables = [*self._variables.items(), *modules.variables_of_type(Tensor).items()]
        sharing = [
            (item.numel() != tensor.numel() or item.data_ptr() != tensor.data_ptr(), name)
            for name, item in variables
            if tensors.can_read(item) and item.untyped_storage() is tensor.untyped_storage()
        ]
        return min(sharing, key=lambda pair: pair[0])[1] if sharing else ""


def _leading_to(last: Statement, needed: set[str]) -> list[Statement]:
    """`last`, and the statements before it that the `needed` variables depend on, latest first."""
    leading = [last]
    earlier = takewhile(lambda one: one.node is not last.node, last.function.statements)
    for one in reversed(list(earlier)):
        if one.assigned & needed:
            leading.append(one)
            needed = (needed - one.replaced) | one.used
    return leading


def _spread_of_one(statement: Statement) -> str | None:
    """`std` or `var`, if the statement takes it of a variable along an axis of one element."""
    for call in source.calls_in(statement.node):
        if called_name(call) not in _SPREAD_FUNCTIONS:
            continue
        subjects = source.subjects_of(statement, call)[:1]
        operand = statement.function.value_of(subjects[0]) if subjects else None
        options = {option.arg: option.value for option in call.keywords}
        if not isinstance(operand, Tensor) or options.keys() & {"unbiased", "correction"}:
            continue
        axes = [options.get("dim"), *(arg for arg in call.args if arg is not subjects[0])]
        if isinstance(subjects[0], ast.Subscript) and operand.dim() == 1:
            # `values[chosen]` has as many elements as `chosen` picks.
            chosen = statement.function.value_of(subjects[0].slice)
            if isinstance(chosen, Tensor) and tensors.can_read(chosen):
                operand = chosen.nonzero() if chosen.dtype is torch.bool else chosen
        if operand.numel() == 1 or _length_along(operand, axes) == 1:
            return called_name(call)
    return None


def _length_along(tensor: Tensor, axes: Sequence[ast.AST | None]) -> int | None:
    """That of the first of these axes, if it is spelled as a number."""
    spelled = next((ast.unparse(axis) for axis in axes if axis is not None), "")
    is_axis = spelled.lstrip("-").isdigit() and -tensor.dim() <= int(spelled) < tensor.dim()
    return tensor.shape[int(spelled)] if is_axis else None
