"""Reads how a loss treats probabilities: its softmaxes, its sigmoids and the level of chance."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracemodel.capture.loss_graph import (
    LAYERS,
    NLL,
    PICKING,
    REARRANGING,
    RESHAPING,
    Graph,
    constant_factor,
    operator_of,
    origin_of,
    saved_tensor,
    source_of,
    sources,
)
from tracemodel.log.loop import DoubleActivation, LossFact, MissingLog, Scores, WrongAxis
from tracemodel.log.store import pieces_of
from tracemodel.measure.torch_kernel import CHUNK
from tracemodel.torch_private import result_shape, saved_by

_SOFTMAXES = ("Softmax", "LogSoftmax")
_WITH_LOGITS = "BinaryCrossEntropyWithLogits"
_BUILT_INTO = {
    "LogSoftmax": "cross_entropy",
    "Sub": "Categorical with logits=, or logsumexp",
    _WITH_LOGITS: "binary_cross_entropy_with_logits",
}
_UNREDUCED = 0
_ENOUGH_HITS = 8
_MOST_ROWS = 1 << 17


def facts_of(graph: Graph) -> Iterator[LossFact | None]:
    for node in graph.tail:
        operator = operator_of(node)
        if operator in ("Softmax", "Sigmoid", "LogSoftmax", _WITH_LOGITS) or _normalizes(node):
            yield _double_activation(graph, node)
        if operator == _WITH_LOGITS:
            yield _binary_scores(graph, node)
        elif operator in NLL:
            yield from _of_class_numbers(graph, node)
        elif operator in ("Mul", "BinaryCrossEntropy"):
            yield from _of_class_shares(graph, node)
        elif operator == "Gather":
            yield _of_actions(graph, node)


class _Axis(NamedTuple):
    """An axis, in terms that a reshaping keeps."""

    length: int
    step: int
    """How many elements lie between two neighbours along it, in row-major order."""


def _axis_in(shape: tuple[int, ...], dim: int) -> _Axis:
    return _Axis(shape[dim], math.prod(shape[dim:][1:])) if shape else _Axis(1, 1)


def _axis_of(softmax: Any) -> _Axis:
    return _axis_in(result_shape(softmax), saved_by(softmax, "dim"))


# A second activation


def _normalizes(node: Any) -> bool:
    """Whether it is `x - x.logsumexp()`, which is how `Categorical` takes its logits."""
    operands = sources(node) if operator_of(node) == "Sub" else []
    is_of_sum = len(operands) == 2 and operator_of(operands[1]) == "Logsumexp"
    return is_of_sum and sources(operands[1]) == operands[:1]


def _double_activation(graph: Graph, node: Any) -> DoubleActivation | None:
    makers = _makers_of(node)
    second, first = operator_of(node), operator_of(makers[0])
    if first not in ("Softmax", "Sigmoid") or any(operator_of(each) != first for each in makers):
        return None
    if second not in _BUILT_INTO and second != first:
        return None
    # A softmax over rows and then over columns is another function, as in a dual softmax.
    if first == second == "Softmax" and _axis_of(makers[0]) != _axis_of(node):
        return None
    built_in = "sigmoid" if second in ("Sigmoid", _WITH_LOGITS) else "softmax"
    loss = _BUILT_INTO.get(second, "")
    return DoubleActivation(first.lower(), built_in, loss, graph.call_of(makers[0]))


def _makers_of(node: Any) -> list[Any]:
    """The nodes whose values its first operand holds, picked, joined or partly zeroed."""
    makers, waiting, seen = [], [source_of(node)], set()
    while waiting:
        if (source := waiting.pop()) in seen:
            continue
        seen.add(source)
        if operator_of(source) in ("Cat", "Stack"):
            waiting += [origin_of(part) for part, _ in source.next_functions]
        elif _is_dropout(source):
            waiting.append(origin_of(sources(source)[0]))
        else:
            makers.append(source)
    return makers


def _is_dropout(node: Any) -> bool:
    """On the CPU it is a product with a mask. A temperature is none, since it has no zeros."""
    if (mask := constant_factor(node)) is None or not mask.numel():
        return operator_of(node) == "NativeDropout"
    mask = mask.cpu().float()
    is_mask = mask.min() == 0 and ((mask == 0) | (mask == mask.max())).all()
    return bool(is_mask and mask.mean() < 1.5)


# The axis of the classes


class _Path(NamedTuple):
    """From a softmax to the operator that gets its probabilities, or their logarithms."""

    softmax: Any
    is_log: bool
    is_transposed: bool


def _path_to(node: Any) -> _Path | None:
    if not sources(node):
        return None
    source, passed = sources(node)[0], set()
    size = math.prod(result_shape(source))
    while _hands_on(source):
        passed.add(operator_of(source))
        source = sources(source)[0]
    if operator_of(source) not in _SOFTMAXES or not 0 < size == math.prod(result_shape(source)):
        return None
    is_log = "Log" in passed or operator_of(source) == "LogSoftmax"
    return _Path(source, is_log, not passed.isdisjoint(REARRANGING - RESHAPING))


def _hands_on(node: Any) -> bool:
    """A constant or a clamp keeps a logarithm finite."""
    is_plain = operator_of(node) in REARRANGING or operator_of(node) in (
        "Log",
        "Add",
        "Clamp",
        "ClampMin",
    )
    return is_plain and len(sources(node)) == 1


def _of_class_numbers(graph: Graph, node: Any) -> Iterator[LossFact | None]:
    """For `nll_loss`, whose classes are along axis 1."""
    if (path := _path_to(node)) is None:
        return
    shape, targets = result_shape(sources(node)[0]), saved_tensor(node, "target")
    classes, axis = _axis_in(shape, min(1, len(shape) - 1)), _axis_of(path.softmax)
    is_right = axis.length == classes.length and (path.is_transposed or axis == classes)
    if _has_one_logit(graph, path.softmax) or not (is_right or _scores_diagonal(shape, targets)):
        yield _wrong_axis(graph, path.softmax)
    elif not path.is_log:
        yield _missing_log(graph, node, path.softmax)
    elif operator_of(source_of(node, REARRANGING)) == "LogSoftmax":
        scores = saved_tensor(node, "self")
        if scores is not None and targets is not None and scores.dim() > 1:
            parts, ignored = [], saved_by(node, "ignore_index")
            wanted = targets.unsqueeze(1).expand_as(scores)
            for rows, labels in _rows_of(1, scores, wanted, most=scores.numel()):
                picks = labels[..., :1].long().clamp(0, classes.length - 1)
                found = -rows.gather(-1, picks), rows.argmax(-1, keepdim=True), picks
                counts = labels[..., :1] != ignored
                parts.append([part[counts].cpu() for part in found])
            yield _scores(graph, path.softmax, parts, classes.length)


def _rows_of(dim: int, *tensors: Tensor, most: int = CHUNK // 2) -> Iterator[tuple[Tensor, ...]]:
    """Matching pieces that have all of the axis, as their last. A device has room for no more."""
    most = max(min(most, _MOST_ROWS * tensors[0].shape[dim]), tensors[0].shape[dim])
    return zip(*(pieces_of(tensor.movedim(dim, -1), most) for tensor in tensors), strict=True)


def _scores_diagonal(shape: tuple[int, ...], targets: Tensor | None) -> bool:
    """A contrastive loss does, along both axes of a square."""
    if len(shape) != 2 or shape[0] != shape[1]:
        return False
    return targets is None or targets.sort().values.tolist() == list(range(shape[0]))


def _of_class_shares(graph: Graph, node: Any) -> Iterator[LossFact | None]:
    """For targets that are one-hot or soft: the axis along which they sum to 1 has the classes."""
    path, is_product = _path_to(node), operator_of(node) == "Mul"
    if path is None or path.is_transposed or path.is_log != is_product:
        return
    targets = constant_factor(node) if is_product else saved_tensor(node, "target")
    shape, axis = result_shape(sources(node)[0]), _axis_of(path.softmax)
    if targets is None or targets.shape != shape or bool(targets.amin() < 0):
        return
    dims = [dim for dim in range(len(shape)) if _sums_to_one(targets, dim)]
    own = next((dim for dim in dims if _axis_in(shape, dim) == axis), None)
    # Weights that average over the batch, or evenly over any axis, sum to 1 too.
    pieces = (rows for dim in dims if dim for (rows,) in _rows_of(dim, targets))
    has_classes = any(bool((rows != rows[..., :1]).any()) for rows in pieces)
    is_off = own is None and has_classes and not _is_two_way(graph, path.softmax)
    if is_off or _has_one_logit(graph, path.softmax):
        yield _wrong_axis(graph, path.softmax)
    elif own is not None and operator_of(path.softmax) == "LogSoftmax":
        scores = saved_tensor(path.softmax, "result")
        if scores is not None:
            parts = []
            for rows, shares in _rows_of(own, scores.reshape(shape), targets):
                losses = -(rows * shares).sum(-1, dtype=torch.float32)
                parts.append(
                    [one.cpu() for one in (losses, rows.argmax(-1), shares.float().argmax(-1))]
                )
            yield _scores(graph, path.softmax, parts, axis.length)


def _sums_to_one(targets: Tensor, dim: int) -> bool:
    sums = (rows.sum(-1, dtype=torch.float32) for (rows,) in _rows_of(dim, targets))
    return all(bool(((part - 1).abs() < 0.02).all()) for part in sums)


def _of_actions(graph: Graph, node: Any) -> WrongAxis | None:
    """For a `gather` of one log-probability from each row, as `Categorical.log_prob` does."""
    source = source_of(node, {"Log", "Clamp", "ClampMin", "ToCopy"})
    # `Categorical` divides its probabilities by their sum, and so hides that they are off.
    if operator_of(source) == "Div" and list(map(operator_of, sources(source)))[1:] == ["Sum"]:
        source = source_of(source, RESHAPING)
    if operator_of(source) not in _SOFTMAXES or len(shape := result_shape(source)) != 2:
        return None
    picks_in_rows = shape[1] > 1 and result_shape(node) == (shape[0], 1)
    is_over_rows = saved_by(source, "dim") % 2 == 0
    if picks_in_rows and is_over_rows and shape[0] != shape[1] and not _is_two_way(graph, source):
        return _wrong_axis(graph, source)
    return None


def _is_two_way(graph: Graph, softmax: Any) -> bool:
    """Whether the same logits are normalized a second time, as a contrastive loss does."""
    others = (other for other in graph.tail_of(*_SOFTMAXES) if other is not softmax)
    return any(source_of(other) is source_of(softmax) for other in others)


def _has_one_logit(graph: Graph, softmax: Any) -> bool:
    """Among several heads one may have a single class, and a list may have a single item."""
    shape, layer = result_shape(softmax), source_of(softmax, RESHAPING)
    is_of_layer = operator_of(layer) == "Addmm" and result_shape(layer)[-1] == 1
    is_alone = is_of_layer and graph.tail_of(*_SOFTMAXES) == [softmax]
    return is_alone and _axis_of(softmax).length == 1 < math.prod(shape)


def _wrong_axis(graph: Graph, softmax: Any) -> WrongAxis:
    shape = result_shape(softmax)
    return WrongAxis(shape, saved_by(softmax, "dim") % len(shape), graph.call_of(softmax))


def _missing_log(graph: Graph, node: Any, softmax: Any) -> MissingLog | None:
    """Losses for noisy labels use `nll_loss` to pick probabilities, and go on from there."""
    is_picking = saved_by(node, "reduction") == _UNREDUCED
    is_beside_log = bool(graph.tail_of("Log", "LogSoftmax"))
    is_offset = any(
        operator_of(user) in ("Add", "Rsub") and len(sources(user)) == 1
        for user in graph.tail[node]
    )
    return None if is_picking or is_beside_log or is_offset else MissingLog(graph.call_of(softmax))


# The level of chance


def _binary_scores(graph: Graph, node: Any) -> Scores | None:
    logits, targets = saved_tensor(node, "self"), saved_tensor(node, "target")
    if logits is None or targets is None:
        return None
    logits, targets = logits.cpu().float(), targets.cpu().float()
    losses = torch.nn.functional.softplus(logits) - logits * targets
    return _scores(graph, node, [[losses, (logits > 0).long(), (targets > 0.5).long()]], 2)


def _scores(graph: Graph, node: Any, parts: list[list[Tensor]], classes: int) -> Scores | None:
    """Each part has the losses, the guesses and the answers for some targets, on the host."""
    columns = zip(*parts, strict=True)
    losses, guesses, answers = (torch.cat([one.flatten() for one in column]) for column in columns)
    if not losses.numel():
        return None
    source = source_of(node, PICKING | {"Add"})
    guessed, asked = (part.bincount(minlength=classes) for part in (guesses, answers))
    hits_by_chance = int((guessed * asked).sum()) / answers.numel()
    return Scores(
        float(losses.float().mean()),
        classes,
        is_tempered=operator_of(source) not in LAYERS,
        is_contrary=hits_by_chance >= max(_ENOUGH_HITS, 5 * int((guesses == answers).sum())),
        call=graph.call_of(source),
    )
