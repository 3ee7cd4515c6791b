"""The things a log holds. A reference to another row is its number, or `NONE`."""

from __future__ import annotations

import linecache
import math
import os
import sysconfig
from dataclasses import dataclass, field
from enum import Enum, IntEnum, IntFlag
from typing import TYPE_CHECKING, Generic, Literal, NamedTuple, TypeAlias, TypeVar

import torch

if TYPE_CHECKING:
    from tracemodel.log.causes import Cause

NONE = -1
SOME = 1 << 62
"""A count that is known only to be above zero, as in another tool's dump."""
MOST_FINDINGS = 100
_LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_TORCH = torch.__path__[0] + os.sep

EvidenceT = TypeVar("EvidenceT")

# A window gives rows new numbers. `eviction` finds the fields to change by these annotations.
CallId: TypeAlias = int
SlotId: TypeAlias = int
ValueId: TypeAlias = int
Moment: TypeAlias = int
"""How many slots had been seen."""


class Holder:
    """The base of a record with slots that `Log.hold` is to take."""

    __slots__ = ("__weakref__",)


@dataclass
class Site:
    """What was called: one module of one model, or one operator within such a module."""

    kind: Literal["module", "op"]
    model: str
    path: str
    type: str
    qualified_name: str = ""
    """`torch.nn.modules.linear.Linear`; for operators `torch.cos`, `torch.Tensor.__add__`."""
    attributes: dict[str, str] = field(default_factory=dict)
    """A module's plain settings at its first call, as reprs: `{"eps": "1e-05"}`."""
    has_submodules: bool = False
    writes_infinity: bool = False
    """Whether the module's code spells out an infinity, as code that masks does."""
    convolves: bool = False
    """Whether its own code names a convolution or a recurrent operator, which cuDNN may run."""
    hooks: tuple[str, ...] | None = ()
    """Those at its first call, by kind and name: `forward hook clamp`. `None` in older files."""
    infinity_is_negative: bool = False
    """Whether every infinity that it spells out is `-inf`."""
    method: str = ""
    """The method of its model that first called it as an outermost call, such as `generate`."""


class CallFlag(IntFlag):
    TRAINING = 1
    OPAQUE = 2
    """Fused or scripted: what ran inside could not be seen."""
    INFERRED = 4
    """A direct `forward()` noticed from its children, so without inputs and outputs."""
    STATEFUL = 8
    """It was given an object that may carry tensors from earlier calls, such as a KV cache."""
    GRAD_ENABLED = 16
    AUTOCAST_FLOAT16 = 32
    AUTOCAST_BFLOAT16 = 64
    OUTPUT_UNKNOWN = 128
    """It returned, but another tool's dump does not say what."""
    TF32_MATMUL = 256
    """It ran on CUDA while float32 matrix products were allowed to round to TF32."""
    TF32_CUDNN = 512
    """The same for convolutions and recurrent layers, which is torch's default."""


class Gap(Enum):
    """A reason why a part of the run was not looked at."""

    MAX_CALLS = "max_calls"
    STEPS = "steps"
    """Calls were left out by `steps` or `iterations`."""
    SELECTION = "selection"
    """Calls were left out by `include`, `exclude` or `filter`."""
    OTHER_MODELS = "other_models"
    """Modules ran that are no part of the models that `trace()` was given."""
    GRADIENTS = "gradients"
    """A backward pass ran under `grads=False`."""
    NO_MATCH = "no_match"
    """A pattern of `include` or `exclude` matched no module. Its text is a clause."""
    UNREAD = "unread"
    """An input, output or gradient has values that could not be read."""
    RESULT = "result"
    """A model's result was not seen, or is an object that was not looked into."""
    NAN_RESULT = "nan_result"
    """A model returned NaN or Inf in a number or an array, where it cannot be followed."""
    DEVICE_FAILED = "device_failed"
    """A kernel failed on an accelerator, after which nothing on it could be read."""
    TOO_MANY_ITEMS = "too_many_items"
    """The search for tensors in an argument or result was cut short."""
    FAULT = "fault"
    """An error of tracemodel's own lost a part of the run."""
    BACKWARD = "backward"
    """A zoom could not bring back the NaN gradient that it was to explain. Its text says why."""
    COMPILED = "compiled"
    """Compiled code ran eagerly, so its kernels never ran."""
    OVERFLOWED = "overflowed"
    """The trace ended while a `GradScaler` was still searching for its scale, or it skipped an
    update whose backward pass was not recorded."""


class Position(NamedTuple):
    """Where a trace lies in the work of its process group, which all ranks can count alike."""

    counts: dict[str, tuple[int, int]]
    """For each group, the default one as `""`: its operations before and after the trace."""
    exact: bool
    """Whether those were all collectives. Sends and receives differ from rank to rank."""
    has_sent: bool = False
    """Whether a group's last operation, when the trace ended, may have been one of those."""
    place: str = ""
    """A hash of the source lines that led to its first call."""
    traces: int = 0
    """How many traces the rank had made before."""
    recent: int = 0
    """How many of them since the default group's last operation."""
    repeats: int = 0
    """How many of them at the same place, as in a loop."""
    previous: tuple[float, float] | None = None
    """The span of the rank's last trace."""
    turns: dict[str, int] | None = None
    """By name, the counters of the loops around the trace.

    `None` if there is no loop, and empty if the innermost one counts nothing.
    """

    @property
    def start(self) -> int:
        """The default group's count when the trace began."""
        return self.counts.get("", (0, 0))[0]


class CallRow(NamedTuple):
    """One call. Rows are in order of entry, so a parent comes before its children."""

    site: int
    parent: int
    ordinal: int
    """How many calls of this module came before, recorded or not: `Call.index`."""
    step: int
    flags: int
    stack: int
    input_form: int
    output_form: int
    """`NONE` until the call has returned."""


class Role(IntEnum):
    INPUT = 0
    OUTPUT = 1
    PARAMETER = 2
    BUFFER = 3
    GRAD = 4


class SlotRow(NamedTuple):
    """One tensor of one call. Rows are in the order in which the tensors were seen."""

    call: int
    role: int
    name: int
    value: int
    grad_of: int
    """For a gradient, the slot that it is the gradient of."""
    source: int = NONE
    """The innermost call that last returned this tensor: by its memory, never by its content."""
    requires_grad: int = NONE
    """0 or 1, if it is known."""


class Sharding(NamedTuple):
    """How a DTensor is spread over the ranks. Its signature is that of the local shard."""

    global_shape: tuple[int, ...]
    mesh_shape: tuple[int, ...]
    mesh_ranks: tuple[int, ...]
    """The mesh's ranks in row-major order."""
    mesh_names: tuple[str, ...]
    placements: tuple[str, ...]
    """One for each axis of the mesh: `Shard(0)`, `Replicate()`, `Partial(sum)`."""

    @property
    def is_partial(self) -> bool:
        """Whether the ranks hold terms of a reduction that has yet to be carried out."""
        return any("Partial" in placement for placement in self.placements)

    @property
    def is_replicated(self) -> bool:
        return all(placement == "Replicate()" for placement in self.placements)


class Signature(NamedTuple):
    """What is known of a tensor without reading it."""

    shape: tuple[int | None, ...] | None
    """`None` if unknown, as for a lazy parameter; `None` inside for a ragged axis."""
    dtype: str
    """As torch names it, without the prefix: `float32`. Empty if unknown, like `device`."""
    device: str
    numel: int | None
    layout: str = "strided"
    """Or `sparse_coo`, `sparse_csr` and their kin, `nested`, `jagged`, `quantized`, `mkldnn`."""
    sharding: Sharding | None = None


class Summary(NamedTuple):
    """The five statistics cover the finite values. Unknown is NaN, or `NONE` for a count."""

    mean: float = math.nan
    std: float = math.nan
    min: float = math.nan
    max: float = math.nan
    norm: float = math.nan
    zeros: int = NONE
    nan: int = NONE
    inf: int = NONE
    negative_inf: int = NONE


class ValueRow(NamedTuple):
    """The content of a tensor. Slots with equal content usually share one row, and one copy."""

    signature: int
    fingerprint: int
    """A hash of the elements in row-major order; 0 if they were not read."""
    note: int
    """A name that says why the elements were not read."""
    mean: float
    std: float
    min: float
    max: float
    norm: float
    zeros: int
    nan: int
    inf: int
    negative_inf: int
    """How many of `inf` are negative."""


class StackRow(NamedTuple):
    """A stack is its innermost line plus the stack of the caller, so stacks share their tails."""

    caller: int
    line: int


@dataclass(frozen=True)
class Failure:
    """An exception that left a call."""

    type: str
    message: str
    stack: int
    """Where it was raised."""
    origin: CallId
    """The innermost call that it left."""
    operands: tuple[tuple[str, ValueId], ...] = ()
    """Name and value of each tensor that the failing source line mentions."""
    interrupt: bool = False
    """Not a fault of the model: KeyboardInterrupt, SystemExit or `stop_on_nan`."""
    cause: Cause | None = field(default=None, compare=False)


@dataclass(frozen=True)
class BadWeight:
    """A parameter or buffer that held NaN or Inf once the slots `start:end` had been seen."""

    start: Moment
    end: Moment
    site: int
    """Any site of its model."""
    path: str
    role: Role
    value: ValueId


@dataclass(frozen=True)
class SideEffect:
    """A tensor with NaN or Inf that a module left behind, and did not return."""

    call: CallId
    name: str
    """An input that it wrote to, or `self.` and an attribute."""
    value: ValueId


@dataclass(frozen=True)
class BackwardFault:
    """An autograd node that turned finite gradients into NaN or Inf."""

    call: CallId
    """The innermost call whose forward made the node; if `outside`, the call that ran last."""
    outside: bool
    node: str
    value: ValueId
    """The gradient that the node made."""
    position: Moment
    """How many slots the log had then, which orders this among the forward findings."""
    loss_scaling: bool
    """It may be an overflow of a `GradScaler`'s scale, and so is no finding."""
    received: bool = False
    """The node was given one already: it was passed to `backward()`, or a sum overflowed."""
    dropped_by: str = ""
    """The operator, such as `where`, that left the node's faulty results out of its own."""
    weight: str = ""
    """If no operator made it: the call's weight in whose gradient it first showed."""
    follows_loss: bool = False
    """The loss was NaN or Inf already."""

    @property
    def is_cause(self) -> bool:
        return self.call != NONE and not (self.loss_scaling or self.follows_loss)


@dataclass(frozen=True)
class LoopFault:
    """NaN or Inf in a loss, in the gradients at an optimizer's step, or in the weights after it."""

    stage: str
    """`loss`, `gradient` or `step`."""
    worst: str
    """`NaN`, `Inf` or `-Inf`."""
    cause: str
    """One of those that formats/FORMAT.md lists."""
    operator: str
    """The operator, function or optimizer that the cause speaks of."""
    name: str
    """The variable that held `value`, or with a `site` the path of a weight."""
    site: int
    """Any site of that weight's model."""
    settings: dict[str, str]
    """The numbers that the cause speaks of: `{"eps": "1e-08"}`."""
    value: ValueId
    call: CallId
    """The nearest recorded call. It may be of another iteration."""
    start: Moment
    position: Moment
    """The slots `start:position` are those that may have led to it."""
    iteration: int
    step: int
    stack: int
    """That of `backward()` or of the optimizer's step."""
    line: Frame | None = None
    """The statement that made it, if the source shows that."""


@dataclass(frozen=True, eq=False)
class FindingRow(Generic[EvidenceT]):
    """The cause of something that went wrong. The public `Finding` is its view."""

    kind: str
    call: CallId
    position: Moment
    """How many slots had been seen when it happened, which puts all kinds in order of time."""
    evidence: EvidenceT
    """What the detector found. It refers to rows of the log, and is `None` once saved."""
    lines: tuple[str, ...]
    """The message: one sentence, and then details. It is only ever shown, never examined."""
    ranks: dict[int, int] = field(default_factory=dict)
    """In a run of several ranks: those on which it began, each with its own number of the call."""

    @property
    def rank(self) -> int:
        """The first of `ranks`, to which `call` refers."""
        return next(iter(self.ranks))

    @property
    def sentence(self) -> str:
        return self.lines[0]

    @property
    def message(self) -> str:
        return "\n".join(self.lines)


class Settled(NamedTuple):
    """What a window has learned from rows that may be gone. The rest cannot tell it again."""

    findings: tuple[FindingRow[LoopFault | None], ...] = ()
    """Only a fault of the loop keeps its evidence, since it may be taken back."""
    until: Moment = 0
    """They are all the findings up to here."""
    calls: int = 0
    """How many were looked at, and then evicted."""
    has_masks: bool = False
    """Whether an input or output of those held NaN or Inf."""
    is_renamed: bool = False
    """Whether a model has got another name since the findings were put into words."""


@dataclass(frozen=True)
class Frame:
    """One level of a call stack."""

    file: str
    """A path, or `Cell In[3]` for a notebook cell."""
    line: int
    function: str
    _text: str | None = field(default=None, repr=False, compare=False)
    """The text, if it came from a file that holds a trace and so must not be looked up."""
    _origin: tuple[str, int | None] | None = field(default=None, repr=False, compare=False)
    """The name under which `linecache` knows the file, and its `modified_at` when it ran."""

    @property
    def code(self) -> str:
        """The line's text; empty if the source is unknown or was edited since the call."""
        if self._text is None:
            object.__setattr__(self, "_text", self._read())
        return self._text or ""

    def _read(self) -> str:
        if self._origin is None:
            return ""
        name, stamp = self._origin
        if modified_at(name) != stamp:
            return ""
        if stamp is not None:
            linecache.checkcache(name)
        return linecache.getline(name, self.line).strip()

    def __str__(self) -> str:
        place = f"{self.file}:{self.line} in {self.function}"
        return f"{place}: {self.code}" if self.code else place


def is_users_file(path: str) -> bool:
    """As opposed to one of Python's or of an installed package."""
    return not path.startswith((*_LIBRARIES, "<frozen"))


def is_torchs_file(path: str) -> bool:
    return path.startswith(_TORCH)


def modified_at(file: str) -> int | None:
    try:
        return os.stat(file).st_mtime_ns
    except (OSError, ValueError):
        return None
