"""What was learned about an exception while its tensors, graph and frames were still alive.

A cause is not saved. The finding that puts it into words is.
"""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

from tracemodel.log.schema import NONE, CallId, Frame, Moment, SlotId, ValueId


class Place(NamedTuple):
    """A stretch of a call's own code, or with `NONE` of the code around the recorded calls."""

    call: CallId
    after: CallId = NONE
    """The child that ran last before it."""
    before: CallId = NONE
    """The child that ran next."""


class Write(NamedTuple):
    """What wrote to a tensor in place."""

    by: Literal["optimizer", "call", "code", "unknown"]
    call: CallId = NONE
    """The in-place layer or operator itself, or else the call whose own code did it."""
    name: str = ""
    """The optimizer's class, or the autograd node of the write."""
    lines: tuple[Frame, ...] = ()
    """Several if the evidence fits them all."""
    is_certain: bool = True
    """False if the source text is the only evidence that the line ran."""


class Carried(NamedTuple):
    """A tensor that was made before one backward pass, and used with its graph after it."""

    maker: CallId
    """The innermost call that was running, or `NONE`, as for `user`."""
    node: str
    output: SlotId
    """Its slot, if `maker` returned it."""
    user: CallId
    user_node: str
    input: SlotId
    """Its slot, if `user` or a call around that was given it."""
    line: Frame | None
    """The line that gave it."""
    variable: str
    """One that holds it, or else empty."""
    owner: int
    """If `variable` is an attribute, the site of its module. It may hold the next state by now."""
    was_loss: bool
    """The earlier backward pass began at it."""


class Overwritten(NamedTuple):
    """A tensor that the backward pass needs was changed in place after it was saved."""

    saver: CallId
    """The innermost call whose forward made the `node` that needs it, or `NONE`."""
    node: str
    is_result: bool
    """It is that node's result, and none of its operands."""
    weight: tuple[int, str] | None
    """A module's site and its name there, if it is a parameter, a buffer or the like."""
    slot: SlotId
    """Otherwise where a call returned it, or else was given it."""
    write: Write
    carried: Carried | None
    """How a retained graph led back to that node."""


class Freed(NamedTuple):
    """A backward pass reached a node whose saved tensors an earlier one had freed."""

    maker: CallId
    node: str
    earlier: Frame | None
    """The line of that pass, if it is known."""
    is_same_loss: bool
    carried: Carried | None


class Cut(NamedTuple):
    """A line that drops the graph of a tensor."""

    operation: str
    line: Frame


class NoGraph(NamedTuple):
    """The loss does not require grad."""

    reason: Literal["cut", "no_grad", "checkpoint", "frozen"]
    place: Place
    """For a cut, `after` is the last call whose result had a graph. Else `call` is at fault."""
    cuts: tuple[Cut, ...] = ()
    without_grad: CallId = NONE
    """A later model that ran with gradients off, which the loss may have come from instead."""


class OutOfRange(NamedTuple):
    """A tensor of targets or indices holds a value that the operation cannot take."""

    kind: Literal["class", "one_hot", "index", "probability"]
    name: str
    worst: float
    limit: int
    """How many classes or entries there are."""
    table: tuple[str, ValueId] | None = None
    """The name and the value of the scores, or of the tensor that is indexed."""
    source: CallId = NONE
    """The call that returned that tensor."""


MemoryKind: TypeAlias = Literal[
    "weights",
    "gradients",
    "optimizer",
    "saved",
    "activations",
    "cache",
    "variables",
    "unknown",
    "reserved",
    "outside",
]
"""`saved`: the activations that a graph holds. The last three are from the allocator's figures:
tensors that were not found, blocks that torch keeps for later, and memory that is not torch's."""


class Share(NamedTuple):
    kind: MemoryKind
    holder: str | int
    """A variable, a model or an optimizer. For activations, their layer's site or `NONE`."""
    size: int


class OutOfMemory(NamedTuple):
    """What held a device's memory when an allocation failed. Sizes are in bytes."""

    device: str
    requested: int
    """0 if the error does not say."""
    shares: tuple[Share, ...]
    """The largest first."""
    copies: int
    """What the trace itself kept there."""
    is_training: bool
    repeats: int
    """Of how many calls of one model the saved activations are."""
    keeper: str
    """The variable whose graph holds most of them, if any does."""


class Cause(NamedTuple):
    evidence: Evidence
    call: CallId
    """The recorded call to blame, or the nearest one. `NONE` if the last calls went unrecorded."""
    position: Moment
    """How many slots had been seen."""
    function: str
    """What raised: `backward`, `cross_entropy`. Empty if it has no name."""
    latest: CallId
    """The last call that had begun."""


Evidence: TypeAlias = Overwritten | Freed | NoGraph | OutOfRange | OutOfMemory
