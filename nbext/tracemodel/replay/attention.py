"""The attention weights of a call, `[batch, heads, queries, keys]`, from a run of its step.

Attention comes in three forms, each told by its operators and not by the name of a class:

- `scaled_dot_product_attention` never makes the weights, so they are computed from its arguments.
- Eager attention is a softmax whose result goes into a matrix product.
- `nn.MultiheadAttention` gives them when it is asked to. Where it or `nn.TransformerEncoderLayer`
  ran as one kernel, that layer is run once more, unfused.

They are always those before dropout, since a kernel's own dropout cannot be seen.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tracemodel import torch_private
from tracemodel.capture.hooks import RunningCall
from tracemodel.capture.modules import may_fuse
from tracemodel.capture.ops import Operator, operator_for
from tracemodel.capture.pytree import tensors_in
from tracemodel.capture.sites import computes_attention
from tracemodel.log.errors import TensorUnavailable
from tracemodel.log.schema import CallFlag
from tracemodel.log.store import copy_to_host
from tracemodel.log.wording import call_name, dotted
from tracemodel.measure.tensors import unwrap
from tracemodel.replay.arguments import Arguments
from tracemodel.replay.inspection import Inspector, inspect
from tracemodel.replay.rerun import Replay, rerun
from tracemodel.replay.snapshot import Recording

_SDPA, _MULTI_HEAD = "scaled_dot_product_attention", "multi_head_attention_forward"
_FUSED_LAYERS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)
_PRODUCTS = frozenset({"matmul", "bmm", "mm", "einsum"})
_KEEP_WEIGHTS = frozenset(
    """
    to type type_as float half bfloat16 double clone detach contiguous view view_as reshape flatten
    unflatten squeeze unsqueeze expand transpose permute t T mT getitem select narrow
    diagonal mul div truediv masked_fill where nan_to_num tril triu
    """.split()  # noqa: SIM905
)
"""What models do between the softmax and the product: casts, views, and masks of heads."""
_NAMED_ATTENTION = re.compile("attention|attn", re.IGNORECASE)
_MOST_NAMED = 4


def attention_of(recording: Recording, row: int) -> Tensor:
    finder = _Finder(row)
    inspect(recording, row, finder)
    name, places = call_name(recording.log, row), list(dict.fromkeys(finder.places))
    if not places:
        raise TensorUnavailable(
            f"No attention was seen in {name}: no scaled_dot_product_attention, no "
            "nn.MultiheadAttention, and no softmax that goes into a matrix product. TorchScript, "
            "flex_attention and other libraries' kernels cannot be looked into: for those, trace "
            'the model with attn_implementation="sdpa" or "eager".'
        )
    if len(finder.places) > 1:
        listed = ", ".join(places[:_MOST_NAMED]) + (", …" if len(places) > _MOST_NAMED else "")
        advice = "Choose a call within it, or an operator of its zoom()."
        raise TensorUnavailable(f"{name} attends {len(finder.places)} times, in {listed}. {advice}")
    if isinstance(finder.weights, str):
        raise TensorUnavailable(
            f"The attention weights of {name} cannot be given: {finder.weights}"
        )
    return finder.weights


def seems_to_attend(recording: Recording, row: int) -> bool:
    """Whether to offer the weights. Only a run can tell for sure."""
    log = recording.log
    site, module = log.site_of(row), recording.module_at(log.calls[row].site)
    if site.kind == "op":
        return site.type in (_SDPA, _MULTI_HEAD)
    if isinstance(module, nn.TransformerEncoderLayer):
        return bool(log.calls[row].flags & CallFlag.OPAQUE)
    return module is not None and bool(
        _NAMED_ATTENTION.search(site.type) or computes_attention(module)
    )


class _Fused(NamedTuple):
    """A call that may have run as one kernel, with copies of its tensors."""

    module: nn.Module
    arguments: Arguments
    output: Tensor


class _Finder(Inspector):
    """Notes where attention happens within the call `row`, and keeps the weights of the first."""

    operators = True

    def __init__(self, row: int) -> None:
        self.places: list[str] = []
        self.weights: Tensor | str = ""
        """Or why there are none."""
        self._row = row
        self._is_within = False
        self._softmaxes: dict[int, tuple[Tensor, Tensor]] = {}
        """By `id`: a softmax's result or what became of it, and the same without dropout.

        Until something is dropped, the two are one tensor, so that no write to it is missed.
        """
        self._before_dropout: Tensor | None = None
        self._packed: list[tuple[Tensor, torch.Size]] = []
        """Tensors with their heads on the axis of positions, each with the shape that it had."""
        self._entered: dict[RunningCall, tuple[int, Arguments]] = {}
        self._fused: _Fused | None = None

    def enter(self, call: RunningCall) -> None:
        self._is_within |= call.row == self._row
        if self._is_within and isinstance(call.subject, _FUSED_LAYERS) and may_fuse(call.subject):
            self._entered[call] = len(self.places), _copied(Arguments.of(call))
        if call.is_operator and "dropout" in call.subject.type:
            # It may drop in place.
            for item in self._known(call.args, call.kwargs)[:1]:
                with torch_private.no_dispatch():
                    self._before_dropout = unwrap(self._undropped(item)).clone()

    def exit(self, call: RunningCall) -> None:
        if call.is_operator:
            self._note_packing(call)
            if self._is_within:
                self._note(call.subject, call.args, call.kwargs, call.output, call)
        elif call in self._entered:
            places, arguments = self._entered.pop(call)
            if len(self.places) == places and (outputs := tensors_in(call.output)):
                self.places.append(dotted(*call.note))
                self._fused = _Fused(call.subject, arguments, next(iter(outputs.values())).clone())

    def finish(self, step: Replay) -> None:
        if self._fused is not None and len(self.places) == 1:
            self._run_unfused(step, self._fused)

    def _run_unfused(self, step: Replay, fused: _Fused) -> None:
        """Any function mode makes torch's layers take their unfused path."""
        arguments, lengths = _padded(fused.module, fused.arguments)
        self.places.clear()
        with _Listener(self._note):
            result = rerun(replace(step, function=fused.module, arguments=arguments, results=[]))
        output, expected = next(iter(tensors_in(result).values())), fused.output
        if lengths is not None and isinstance(self.weights, Tensor):
            # The kernel never computed anything for the padding.
            for number, length in enumerate(lengths):
                self.weights[number, :, length:], output[number, length:] = 0, 0
            expected = expected.to_padded_tensor(0.0)
        if not _is_close(output, expected):
            self.weights = (
                "torch's fused kernel gave another result than its unfused code does, as it can "
                "under a mask of floats. Trace again after "
                "torch.backends.mha.set_fastpath_enabled(False)."
            )

    def _note(
        self,
        operator: Operator,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        output: Any,
        call: RunningCall | None = None,
    ) -> None:
        kind, given = operator.type.removesuffix("_"), None if call is None else _input_of(call)
        weights: Callable[[], Tensor] | None = None
        with torch_private.no_dispatch():
            if kind == _SDPA:
                weights = partial(self._of_sdpa, args, kwargs, output)
            elif kind == _MULTI_HEAD:
                weights = partial(_of_multi_head, operator, args, kwargs)
            elif kind == "softmax":
                self._softmaxes[id(output)] = output, output
            elif self._softmaxes and kind in _PRODUCTS:
                weights = self._of_product(args, kwargs)
            elif self._softmaxes:
                self._follow(operator, args, kwargs, output)
        if weights is None:
            return
        self.places.append("" if call is None else dotted(*call.note))
        try:
            if len(self.places) == 1:
                self.weights = _with_four_axes(weights(), given)
        except TensorUnavailable as reason:
            self.weights = str(reason)

    # scaled_dot_product_attention

    def _note_packing(self, call: RunningCall) -> None:
        """For one token, transformers regroups `[batch, heads, 1, width]` by key head."""
        if call.subject.type not in ("reshape", "view") or not call.args or call.output.is_nested:
            return
        old, new, given = call.args[0].shape, call.output.shape, _input_of(call)
        is_regrouped = len(old) == len(new) == 4 and old[2] == 1 < new[2] and old[::3] == new[::3]
        if is_regrouped and given is not None and given.shape[:-1].numel() == old[0]:
            self._packed.append((call.output, old))

    def _of_sdpa(self, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor:
        query = args[0] if args else kwargs["query"]
        with torch_private.no_dispatch():
            weights = _sdpa_weights(output.dtype, *args, **kwargs)
            shapes = (shape for packed, shape in self._packed if packed is query)
            return weights.reshape(*next(shapes, weights.shape)[:-1], weights.shape[-1])

    # Eager attention

    def _follow(
        self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        known, kind = self._known(args, kwargs), operator.type
        writes = (kind == "setitem" or kind.endswith("_")) and self._known(args[:1], {})
        if "dropout" in kind and self._before_dropout is not None:
            before, self._before_dropout = self._before_dropout, None
            self._softmaxes[id(output)] = output, output if before.equal(unwrap(output)) else before
        elif writes or (known and kind in _KEEP_WEIGHTS):
            undropped = output
            if any(self._undropped(item) is not item for item in known):
                named = {name: self._undropped(item) for name, item in kwargs.items()}
                undropped = operator.function(*map(self._undropped, args), **named)
            if isinstance(output, Tensor):
                self._softmaxes[id(output)] = output, undropped

    def _known(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        return [item for item in (*args, *kwargs.values()) if id(item) in self._softmaxes]

    def _undropped(self, item: Any) -> Any:
        return self._softmaxes.get(id(item), (item, item))[1]

    def _of_product(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[], Tensor] | None:
        """A product with a parameter mixes embeddings or experts, and is no attention."""
        operands = list(tensors_in((args, kwargs)).values())
        sides = [side for side, item in enumerate(operands) if id(item) in self._softmaxes]
        if len(operands) != 2 or not sides or isinstance(operands[1 - sides[0]], nn.Parameter):
            return None
        weights = self._undropped(operands[sides[0]])
        if args and isinstance(args[0], str):
            return partial(_in_order, weights, args[0], sides[0])
        return lambda: weights.mT if sides[0] and weights.dim() > 1 else weights


class _Listener(TorchFunctionMode):
    def __init__(self, note: Callable[[Operator, Any, Any, Any], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        if (operator := operator_for(func)) is not None:
            self._note(operator, args, kwargs or {}, output)
        return output


def _sdpa_weights(
    dtype: torch.dtype,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """After `dtype`, which is that of the result, it takes the arguments of torch's function."""
    query, key = (_plain(tensor).to(dtype) for tensor in (query, key))
    if query.dim() == 2:
        query = query[None]
    queries, keys = query.shape[-2], key.shape[-2]
    diagonal = 0 if is_causal else None
    if (variant := getattr(attn_mask, "variant", None)) is not None:
        # It is from `torch.nn.attention.bias`, and has no values.
        attn_mask, diagonal = None, keys - queries if variant.name == "LOWER_RIGHT" else 0
    group = query.shape[-3] // key.shape[-3] if enable_gqa else 1
    outer = (
        query.shape[:-2] if enable_gqa else np.broadcast_shapes(query.shape[:-2], key.shape[:-2])
    )
    query = query.expand(*outer, -1, -1)
    key = key.expand(*outer[:-1], outer[-1] // group, -1, -1)
    mask = None if attn_mask is None else _plain(attn_mask).expand(*outer, queries, keys)
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    wide = torch.promote_types(dtype, torch.float32)
    weights = torch.empty(*outer, queries, keys, dtype=dtype, device="cpu")
    # A head at a time, since the model may have no room for all: that is why it is fused.
    for head in range(outer[-1]):
        scores = query.select(-3, head).to(wide) @ key.select(-3, head // group).to(wide).mT * scale
        if mask is not None and mask.dtype == torch.bool:
            scores.masked_fill_(~mask.select(-3, head), -math.inf)
        elif mask is not None:
            scores += mask.select(-3, head)
        if diagonal is not None:
            future = torch.ones(queries, keys, dtype=torch.bool, device=scores.device)
            scores.masked_fill_(future.triu_(diagonal + 1), -math.inf)
        # The kernels give zeros, not NaN, for a query that may see nothing.
        is_blind = scores.isneginf().all(-1, keepdim=True)
        weights.select(-3, head).copy_(scores.softmax(-1).masked_fill_(is_blind, 0))
    return weights


def _of_multi_head(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """torch passes its first thirteen arguments by position, and the others by name."""
    asking: dict[str, object] = {
        "training": False,
        "need_weights": True,
        "average_attn_weights": False,
    }
    if kwargs["is_causal"] and kwargs["key_padding_mask"] is None and not kwargs["need_weights"]:
        # Then torch took the hint, and ignored the mask.
        asking["attn_mask"] = torch.ones_like(kwargs["attn_mask"], dtype=torch.bool).triu(1)
    with torch.no_grad():
        weights: Tensor = operator.function(*args, **kwargs | asking)[1]
    return weights if weights.dim() == 4 else weights[None]


def _in_order(weights: Tensor, equation: str, side: int) -> Tensor:
    """An operand of `einsum`, with the axes that it shares first, and the summed one last."""
    operands, _, result = equation.replace(" ", "").partition("->")
    own, other = operands.split(",")[side], operands.split(",")[1 - side]
    start, _, end = own.partition("...")
    axes = start + "." * (weights.dim() - len(start + end)) + end
    if not result:
        return weights

    def place(axis: int) -> tuple[bool, bool]:
        return axes[axis] not in result, axes[axis] not in other

    return weights.permute(sorted(range(weights.dim()), key=place))


def _with_four_axes(weights: Tensor, given: Tensor | None) -> Tensor:
    """A new CPU tensor. `given` is the input of the module, which tells the size of the batch."""
    with torch_private.inference_mode(False), torch_private.no_dispatch():
        weights = _plain(weights)
        weights = weights[None] if weights.dim() == 1 else weights
        *outer, queries, keys = weights.shape
        batch = outer[0] if outer else 1
        if len(outer) == 1 and given is not None and given.dim() > 1:
            # For `bmm`, models fold the heads into the batch.
            rows = given.shape[:-1] if given.is_floating_point() else given.shape
            size = rows.numel() // queries if len(rows) <= 2 and queries in rows else rows[0]
            batch = size if size and batch % size == 0 else batch
        if len(outer) == 2 and given is not None and given.dim() == 3:
            # Some models put the heads first.
            layouts = (outer[1], queries), (queries, outer[1])
            if given.shape[:2] in layouts and outer[0] not in given.shape[:2] and outer[1] > 1:
                weights, batch = weights.transpose(0, 1).contiguous(), outer[1]
        heads = math.prod(outer) // max(batch, 1)
        return copy_to_host(weights).view(batch, heads, queries, keys)


def _plain(tensor: Tensor) -> Tensor:
    """Of a DTensor, this rank's shard."""
    tensor = unwrap(tensor)
    if tensor.is_nested or tensor.is_meta:
        kind = "nested" if tensor.is_nested else "meta"
        raise TensorUnavailable(f"it ran on {kind} tensors. Trace it on ordinary ones.")
    return tensor.detach()


def _input_of(operator: RunningCall) -> Tensor | None:
    """The first tensor that was given to the module which runs the operator."""
    module = operator.parent
    given = () if module is None else (*module.args, *module.kwargs.values())
    return next((item for item in given if isinstance(item, Tensor) and not item.is_nested), None)


def _copied(arguments: Arguments) -> Arguments:
    """The model may write to them later. Those that were one tensor stay one."""
    tensors = [item for item in arguments.named().values() if isinstance(item, Tensor)]
    copies = {id(tensor): tensor.clone() for tensor in tensors}
    groups = arguments.positional, arguments.keywords
    return Arguments(
        *({name: copies.get(id(item), item) for name, item in group.items()} for group in groups)
    )


def _padded(module: nn.Module, arguments: Arguments) -> tuple[Arguments, list[int] | None]:
    """Returns (the arguments with padding and a mask in place of a nested tensor, its lengths).

    `nn.TransformerEncoder` nests its input under a padding mask, and only the kernels take that.
    """
    nested = {name: tensor for name, tensor in arguments.tensors().items() if tensor.is_nested}
    if not nested:
        return arguments, None
    for name, tensor in nested.items():
        arguments.replace(name, padded := tensor.to_padded_tensor(0.0))
    lengths = [len(row) for row in tensor.unbind()]
    mask = (torch.arange(padded.shape[1]) >= torch.tensor(lengths)[:, None]).to(padded.device)
    is_layer = isinstance(module, nn.TransformerEncoderLayer)
    arguments.override({"src_key_padding_mask" if is_layer else "key_padding_mask": mask}, module)
    return arguments, lengths


def _is_close(output: Tensor, expected: Tensor) -> bool:
    """Whether only the rounding of another kernel lies between them."""
    finite = expected.isfinite() & output.isfinite()
    error, size = ((tensor[finite]).float().norm() for tensor in (output - expected, expected))
    return bool(error <= max(1e-3, 4 * torch.finfo(output.dtype).eps) * size)
