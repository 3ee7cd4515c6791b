"""Finds out which axes of a recorded tensor run along a sequence of tokens.

A length proves nothing: twelve tokens meet twelve heads. So the ids are followed from the embedding
that looked them up, through the calls, in order of time. Where two stories fit a tensor, it gets
neither.
"""

from __future__ import annotations

import math
import re
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, Role

Shape: TypeAlias = tuple[int, ...]

_ATTENTION = re.compile("attention|attn", re.IGNORECASE)
_NO_CONTENT = re.compile(r"mask|bias|position|(?<![a-z])(pe|wpe|pos|cos|sin|freqs|rope)(?![a-z])")
"""Names of what lies along a sequence without being made from its tokens."""
_RESIDUAL = ("hidden_states", "tgt", "query")
"""A layer whose first input has such a name returns that sequence, whatever else it attends to."""
_MOST_SLOTS = 100_000


class Stream(NamedTuple):
    """A tensor that was made from the ids which one call of an embedding looked up."""

    lookup: int
    axes: tuple[int, ...]
    """The tensor's axis for each axis of the ids."""


Origin: TypeAlias = Stream | Literal["other"] | None
"""`"other"` was made from other data, such as an image. `None` tells nothing, as with a mask."""


@dataclass
class _Scope:
    """The tensors that a call's own code has had at hand: its inputs and its children's results."""

    by_content: dict[tuple[int, int], Origin] = field(default_factory=dict)
    kinds: set[tuple[Shape, Origin]] = field(default_factory=set)
    norms: dict[tuple[object, ...], float] = field(default_factory=dict)
    """Of the streams, by their outlines."""
    residual: tuple[Shape, Origin] | None = None


def shape_of(log: Log, slot: int) -> Shape:
    """Nothing for a tensor that is not drawn in its own shape."""
    signature = log.signature_of(log.slots[slot].value)
    is_whole = signature.layout == "strided" and signature.sharding is None
    return tuple(length or 0 for length in signature.shape or ()) if is_whole else ()


def _is_float(log: Log, slot: int) -> bool:
    return "float" in log.signature_of(log.slots[slot].value).dtype


def contents_of(log: Log, call: int) -> list[int]:
    """The inputs that a layer computes with, as opposed to masks and positions."""
    return [
        slot
        for slot in log.slots_of(call, Role.INPUT)
        if _is_float(log, slot) and not _NO_CONTENT.search(log.names[log.slots[slot].name])
    ]


def attention_around(log: Log, call: int) -> int:
    """The call if it is an attention layer, or else such a parent of it, or `NONE`."""
    calls = [call, *log.ancestors_of(call)[: 1 + (log.site_of(call).kind == "op")]]
    modules = (call for call in calls if log.site_of(call).kind == "module")
    return next((call for call in modules if _ATTENTION.search(log.site_of(call).type)), NONE)


def maker_of(log: Log, slot: int) -> int:
    row = log.slots[slot]
    return row.call if row.source == NONE else row.source


def holds_attention(log: Log, slot: int) -> bool:
    """Whether its last two axes are queries and keys, as those of weights, scores and masks are."""
    row, shape = log.slots[slot], shape_of(log, slot)
    if len(shape) not in (3, 4) or row.role not in (Role.INPUT, Role.OUTPUT):
        return False
    if len(shape) == 4 and re.search("(attention|attn|causal)_mask", log.names[row.name]):
        return True
    if attention_around(log, maker_of(log, slot)) == NONE:
        return False
    # Each row of weights sums to one, or under dropout to about that.
    summary = log.values[row.value]
    are_weights = summary.min >= 0 and abs(summary.mean * shape[-1] - 1) < 0.2
    return are_weights or (len(shape) == 4 and log.site_of(row.call).type.lower() == "softmax")


class Streams:
    """The origins of slots, worked out for one outermost call at a time."""

    def __init__(self, log: Log, embeddings: Container[int]) -> None:
        """`embeddings` are the sites that look up tokens."""
        self._log, self._embeddings = log, embeddings
        self._latest: tuple[int, dict[int, Origin]] = NONE, {}

    def of(self, slot: int) -> Stream | None:
        root = self._log.root_of(self._log.slots[slot].call)
        if self._latest[0] != root:
            self._latest = root, self._follow(root, looks_back=2)
        origin = self._latest[1].get(slot)
        return origin if isinstance(origin, Stream) else None

    def _follow(self, root: int, looks_back: int) -> dict[int, Origin]:
        log, index = self._log, self._log.index
        enters = index.enters[index.slots["call"]]
        is_within = (index.enters[root] <= enters) & (enters < index.exits[root])
        slots = np.flatnonzero(is_within & (index.slots["role"] <= Role.OUTPUT))
        origins: dict[int, Origin] = {}
        returned: dict[tuple[int, int], Origin] = {}
        scopes: dict[int, _Scope] = {}
        for slot in slots[:_MOST_SLOTS].tolist():
            row = log.slots[slot]
            call, is_input = log.calls[row.call], row.role == Role.INPUT
            own, outer = (scopes.setdefault(one, _Scope()) for one in (row.call, call.parent))
            origin: Origin
            if call.site in self._embeddings:
                ids = log.slots_of(row.call, Role.INPUT)[:1]
                origin = Stream(row.call, tuple(range(len(shape_of(log, *ids))))) if ids else None
            elif not _is_float(log, slot) or _NO_CONTENT.search(log.names[row.name]):
                origin = None
            # Where the operators within a layer have lost track, the layer itself may still tell.
            elif (row.source, row.value) in returned and (
                is_input or returned[row.source, row.value]
            ):
                origin = returned[row.source, row.value]
            elif is_input and call.parent == NONE:
                origin = self._handed_in(slot, looks_back)
            else:
                maker = call.parent if is_input else row.call
                origin = self._made(slot, maker, outer if is_input else own)
            origins[slot] = origin
            if not is_input:
                returned[row.call, row.value] = returned[maker_of(log, slot), row.value] = origin
            if _is_float(log, slot):
                self._add(own if is_input else outer, slot, origin)
        return origins

    def _handed_in(self, slot: int, looks_back: int) -> Origin:
        """For what an earlier outermost call returned, as an encoder does for its decoder."""
        log, row = self._log, self._log.slots[slot]
        if row.source == NONE or not looks_back:
            return "other"
        # Each step of a decoder returns it again, so the first call that did is asked.
        slots = log.index.slots
        first = int(((slots["value"] == row.value) & (slots["role"] == Role.OUTPUT)).argmax())
        if log.slots[first].value != row.value or first > slot:
            return "other"
        return self._follow(log.root_of(log.slots[first].call), looks_back - 1).get(first, "other")

    def _add(self, scope: _Scope, slot: int, origin: Origin) -> None:
        log, row = self._log, self._log.slots[slot]
        value, shape = log.values[row.value], shape_of(log, slot)
        if not scope.kinds and row.role == Role.INPUT and log.names[row.name] in _RESIDUAL:
            scope.residual = shape, origin
        content = value.signature, value.fingerprint
        # Equal content from two sequences, such as zeros, belongs to neither.
        is_shared = scope.by_content.get(content) not in (None, origin)
        scope.by_content[content] = "other" if is_shared else origin
        scope.kinds.add((shape, origin))
        if isinstance(origin, Stream):
            scope.norms[_outline_of(log, slot)] = value.norm

    def _made(self, slot: int, maker: int, scope: _Scope) -> Origin:
        """For a tensor that the code of `maker` made from what it had at hand."""
        log, shape, row = self._log, shape_of(self._log, slot), self._log.slots[slot]
        value, site, is_result = log.values[row.value], log.site_of(maker), maker == row.call
        content = value.signature, value.fingerprint
        is_at_hand = value.fingerprint and content in scope.by_content
        if is_at_hand and (scope.by_content[content] or not is_result):
            return scope.by_content[content]
        if not is_result and row.source == NONE and log.site_of(row.call).kind == "op":
            # No operator made it, so it is a weight or a constant.
            return None
        if self._is_reordered(slot, scope):
            return "other"
        # These two libraries keep the leading axes of what they pass on. Any other code may not.
        is_known = site.qualified_name.startswith("transformers.") or (
            is_result and site.qualified_name.startswith("torch.nn.") and not site.has_submodules
        )
        kinds = scope.kinds
        if is_result and scope.residual is not None and scope.residual[0] == shape:
            kinds = {scope.residual}
        stories: set[Origin] = set()
        for before, origin in kinds:
            if isinstance(origin, Stream):
                mixes = site.type == "Linear" and len(before) - 1 in origin.axes
                stories.add("other" if mixes else _moved(origin, before, shape, is_known))
        stories.discard(None)
        others = [before for before, origin in kinds if origin == "other"]
        if len(stories) != 1:
            return "other" if stories or others else None
        (story,) = stories
        if not isinstance(story, Stream) or self._owns_queries(maker, shape):
            return "other"
        has_rival = any(_may_become(before, shape, story.axes, is_known) for before in others)
        return "other" if has_rival else story

    def _is_reordered(self, slot: int, scope: _Scope) -> bool:
        """Whether it has a stream's numbers in another order: flipped, rolled or sorted."""
        value = self._log.values[self._log.slots[slot].value]
        norm = scope.norms.get(_outline_of(self._log, slot), math.nan)
        return math.isclose(norm, value.norm, rel_tol=1e-6) and not any(
            fingerprint == value.fingerprint for _, fingerprint in scope.by_content
        )

    def _owns_queries(self, maker: int, shape: Shape) -> bool:
        """Whether it could be made of the module's own weight, as learned queries are."""
        log = self._log
        return log.site_of(maker).has_submodules and any(
            shape_of(log, weight)[-2:] == shape[-2:]
            and not _NO_CONTENT.search(log.names[log.slots[weight].name])
            for weight in log.slots_of(maker, Role.PARAMETER)
        )


def _may_become(before: Shape, shape: Shape, axes: tuple[int, ...], is_known: bool) -> bool:
    """Whether other data could as well have been given this shape."""
    if math.prod(before) == math.prod(shape) or (len(before) > 2 and not is_known):
        return True
    return len(before) == len(shape) and all(before[axis] == shape[axis] for axis in axes)


def _outline_of(log: Log, slot: int) -> tuple[object, ...]:
    """What a tensor shares with its elements in any other order."""
    value = log.values[log.slots[slot].value]
    lengths = [length for length in shape_of(log, slot) if length != 1]
    return *lengths, log.signatures[value.signature].dtype, value.min, value.max


def _moved(stream: Stream, before: Shape, shape: Shape, is_known: bool) -> Origin:
    """Where the stream's axes are in `shape`. `is_known` code moves no axis for no reason."""
    lengths = [before[axis] for axis in stream.axes]
    is_alike = len(shape) == len(before) and lengths == [shape[axis] for axis in stream.axes]
    if is_alike and is_known:
        return stream
    if math.prod(shape) != math.prod(before) or any(length not in shape for length in lengths):
        return None
    if any(length > 1 and shape.count(length) > 1 for length in lengths):
        return "other"
    if is_alike:
        return stream
    axes: list[int] = []
    for length in lengths:
        free = [axis for axis, own in enumerate(shape) if own == length and axis not in axes]
        if not free:
            return None
        axes.append(free[0])
    return Stream(stream.lookup, tuple(axes))
