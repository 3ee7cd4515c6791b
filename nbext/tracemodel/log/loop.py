"""The facts of one iteration of a training loop, as `capture` hands them to `findings`.

They last only until the detectors have been fed. None of them keeps a model or a graph alive.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import nn

from tracemodel.log.schema import NONE, CallId, Holder
from tracemodel.log.wording import dotted


class Labelled(Protocol):
    label: str
    """It can change when the trace ends, since a model may get its variable late."""


@dataclass(eq=False, slots=True)
class Layer:
    """A module of a model that has run."""

    model: Labelled
    path: str
    type: str
    reference: weakref.ref[nn.Module]
    parent: Layer | None
    """For a model, the layer that calls it although it is not registered there."""
    children: list[Layer] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    """Its own parameters."""
    held_as: str = ""
    """For a model, the plain attribute of `parent` that has it, such as `hidden[0]`."""
    site: int = NONE
    calls: int = 0

    @property
    def name(self) -> str:
        return dotted(self.model.label, self.path)

    def within(self) -> list[Layer]:
        """It and all its descendants."""
        return [self, *(layer for child in self.children for layer in child.within())]


@dataclass(eq=False, slots=True)
class Weight:
    """A parameter of a layer, a tensor that an optimizer holds, or a leaf of a backward pass."""

    shape: tuple[int, ...]
    dtype: str
    is_parameter: bool
    layer: Layer | None = None
    attribute: str = ""
    """Its name in the layer, or else its variable. Empty if it has neither."""
    is_registered: bool = False
    """Whether the layer's `parameters()` has it."""
    requires_grad: bool = True
    optimizer: Optimizer | None = None
    """The latest that was seen to hold it, even if that has never stepped."""
    has_moved: bool = False
    """Whether anything has changed it during the trace."""
    is_gone: bool = False
    """Whether it has been freed."""
    first_norm: float = math.nan
    """Measured only for a parameter that first shows in the midst of the training."""
    is_input: bool = False
    """Whether `autograd.grad` was asked for its gradient."""
    device: str = ""

    @property
    def path(self) -> str:
        prefix = "" if self.layer is None else self.layer.path
        return f"{prefix}.{self.attribute}" if prefix else self.attribute

    @property
    def name(self) -> str:
        if self.layer is None:
            return self.attribute or f"a tensor of shape {list(self.shape)}"
        return f"{self.layer.name}.{self.attribute}"

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False, slots=True)
class Optimizer:
    name: str
    """Its variable, or else its class. One that replaces another takes its name."""
    type: str
    reference: weakref.ref[Any]
    weights: list[Weight] = field(default_factory=list)
    steps: int = 0
    was_fresh: bool = True
    """Whether it had no state when it was first seen."""
    is_sharded: bool = False
    is_torchs: bool = False
    """Whether its class is one of torch's own, whose arithmetic is known."""
    replaces: Optimizer | None = None
    """An earlier one of the very same weights. Only known during its first step."""

    def method(self, name: str) -> str:
        """A call of the method, as advice. A class's name would not do there."""
        is_class = self.name.partition("#")[0] == self.type
        return f"the optimizer's {name}()" if is_class else f"{self.name}.{name}()"


@dataclass(eq=False, slots=True)
class Reading:
    """A weight as an update found it. What is unknown or absent is NaN."""

    norm: float
    grad_norm: float
    requires_grad: bool
    drift: float = math.nan
    """The norm of its change since it was last looked at, which no optimizer made."""
    change: float = math.nan
    """The norm of what this iteration did to it. Of a large weight, both are estimates."""
    share_moved: float = math.nan
    """For a weight in half precision: of the elements with a gradient, the share that changed."""
    has_norm: bool = False
    has_grad: bool = False


class Modes(NamedTuple):
    """Of the layers that behave differently in training, those in each mode."""

    is_training: bool
    """The mode of the called module itself."""
    training: tuple[tuple[str, str], ...]
    """The path and the type of each."""
    evaluating: tuple[tuple[str, str], ...]
    stuck: tuple[tuple[str, str], ...]
    """Those that call a dropout function and do not tell it the mode, each with that function."""


@dataclass(eq=False, slots=True)
class Forward(Holder):
    """The outermost calls of a model from one line between two updates, recorded or not."""

    model: Labelled
    reference: weakref.ref[nn.Module]
    call: CallId
    """Its row, or `NONE`."""
    iteration: int
    stack: int
    modes: Modes
    follows_update: bool = False
    """It comes after the update in the body of the loop."""
    is_discarded: bool = False
    """Its caller does nothing with the result."""
    sets_eval: bool = False
    """It ran in eval mode, and a function of the user's on its stack names `eval`."""
    evals_before: frozenset[object] = frozenset()
    """Those of the places that stand above the call."""
    is_repeated: bool = False
    """It was run again on the same input, with no update between, or on a batch of copies."""
    kept_graphs: int = 0
    """Of a validation: how many of its graphs were alive at once. 0 unless they were many."""
    is_used: bool = False
    """A backward pass went through it."""
    is_last: bool = False
    """No other model came between it and the loss."""


class DoubleActivation(NamedTuple):
    first: str
    """`softmax` or `sigmoid`, as is `second`."""
    second: str
    loss: str
    """The loss that has the second built in. Empty if the user's code applies it."""
    call: CallId
    """The call that applied the first."""


class WrongAxis(NamedTuple):
    shape: tuple[int, ...]
    axis: int
    call: CallId


class MissingLog(NamedTuple):
    """`nll_loss` is given probabilities."""

    call: CallId


class Broadcast(NamedTuple):
    operation: str
    prediction: tuple[int, ...]
    target: tuple[int, ...]
    result: tuple[int, ...]
    call: CallId


class ShiftedLabels(NamedTuple):
    """The targets of the loss are the input `tokens`, two places on."""

    tokens: str
    labels: str
    """The input that is already one place on. Empty if the model was not given it."""
    call: CallId


class Scores(NamedTuple):
    """A classification loss, as a mean over its targets."""

    loss: float
    classes: int
    is_tempered: bool
    """Whether the logits were multiplied or divided by something, as by a temperature."""
    is_contrary: bool
    """It is right far less often than chance, so it knows the data and not these labels."""
    call: CallId
    """The call that made the logits."""


LossFact = DoubleActivation | WrongAxis | MissingLog | Broadcast | ShiftedLabels | Scores

STEPS = {"Round", "Sign", "Sgn", "Floor", "Ceil", "Trunc"}
"""The operators that have no slope anywhere."""


class Blocker(NamedTuple):
    """An operator that received a gradient and passed on only zeros."""

    operator: str
    """As autograd names it, without `Backward`: `Relu`."""
    shape: tuple[int, ...]
    axis: int | None
    call: CallId
    is_within_model: bool
    """As opposed to the code of the loss."""
    follows_layer: bool
    """Its operand is the output of a layer with weights, and no product of two activations."""
    zero_factor: Weight | None
    """A weight of the operator's that is all zeros."""
    behind: frozenset[Weight]
    """For one of the `STEPS`, only those that the gradient has no other way to."""


@dataclass(eq=False, slots=True)
class Pass(Holder):
    """One `backward()`."""

    number: int
    stack: int
    call: CallId
    """The last outermost call before it that was recorded, or `NONE`."""
    loss: float = math.nan
    """Free of `scale`."""
    has_loss: bool = False
    scale: float = math.nan
    reached: dict[Weight, None] = field(default_factory=dict)
    """The leaves of its graph, in the order in which the forward pass used them."""
    fresh: dict[Weight, CallId] = field(default_factory=dict)
    """The parameters among them that no pass had reached, each with the call that used it."""
    forwards: list[Forward] = field(default_factory=list)
    facts: list[LossFact] = field(default_factory=list)
    """Empty unless the graph was examined, which the first passes from each line are."""
    began_afresh: bool = False
    """Whether all its weights' gradients had been cleared."""
    is_applied: bool = False
    """Whether any update has used it."""
    blockers: list[Blocker] | None = None
    """Looked for only once a weight's gradient has been zero for a while."""
    grad_norms: dict[Weight, float] | None = None
    """What it left in `.grad`. Measured only where a detector needs it."""


@dataclass(eq=False, slots=True)
class Update:
    """One step of an optimizer, or else a change of the weights by hand after a backward pass."""

    optimizer: Optimizer | None
    stack: int
    is_first: bool = False
    """It is this optimizer's first in the trace."""
    rates: tuple[float, ...] = ()
    """The learning rate of each group."""
    readings: dict[Weight, Reading] = field(default_factory=dict)
    used: list[Pass] = field(default_factory=list)
    """The passes whose gradients it was given."""
    cleared: list[Pass] = field(default_factory=list)
    """Those since its last step that reached its weights, and were cleared before this one."""
    carried: list[Weight] = field(default_factory=list)
    """The weights whose `.grad` still holds what an earlier step has applied."""
    is_as_computed: bool = False
    """One line made a cleared and a used pass, and the gradients are those that the last left."""
    scaled_norms: tuple[float, float] | None = None
    """The norm of the scaled gradients after the last pass, and when they were to be unscaled."""
    maximizes: bool = False
    is_scheduled: bool = False
    skipped: bool = False
    has_state: bool = False
    """Whether the optimizer keeps anything from this step for the next."""
    loss: float = math.nan
    grad_norm: float = math.nan
    update_ratio: float = math.nan
    has_loss: bool = False
    has_grad: bool = False

    @property
    def scale(self) -> float:
        return self.used[-1].scale if self.used else math.nan


@dataclass(eq=False, slots=True)
class Iteration:
    number: int
    updates: list[Update]
    passes: list[Pass]
    forwards: list[Forward]
    models: list[Layer]
    """The outermost layer of each model that has run, and still exists."""
    readings: dict[Weight, Reading]
    """Of all the weights, also those that no optimizer stepped."""
    kept_graphs: int
    """Of how many earlier iterations a graph is still alive. 0 unless they are many."""
    variables: Callable[[type], dict[str, Any]]
    """Finds the user's variables of a class."""
    names: Callable[[], set[str]]
    """The attributes and globals that the user's running code mentions."""
