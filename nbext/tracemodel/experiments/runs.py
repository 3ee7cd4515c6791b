"""Runs a step for a check: with other inputs, without noise, and keeping the tensors asked for.

A check compares two runs, so all that would make them differ for no fault of the model's is taken
away: dropout, the statistics of a BatchNorm that trains, and the rounding of half precision.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias, TypeVar
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tracemodel import torch_private
from tracemodel.capture.hooks import RunningCall, this_thread
from tracemodel.capture.modules import frames_from, type_name
from tracemodel.capture.stacks import StackRecorder, only_dispatches
from tracemodel.experiments.steps import error_line, on_step
from tracemodel.log.errors import ReplayError
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, CallFlag, Frame
from tracemodel.log.wording import dotted
from tracemodel.measure.tensors import fingerprint_of, is_ordinary
from tracemodel.replay.arguments import Arguments
from tracemodel.replay.backup import Backup, walk_all
from tracemodel.replay.modes import AUTOCAST_DEVICES, drawn_since, random_state
from tracemodel.replay.rerun import OnCall, Replay, outputs_of, rerun, thaw_arguments
from tracemodel.replay.snapshot import Recording
from tracemodel.replay.stage import Stage
from tracemodel.replay.state import held_by
from tracemodel.replay.tensors import Rebuilder, with_grad
from tracemodel.torch_private import no_dispatch, no_function_modes

ResultT = TypeVar("ResultT")
Key: TypeAlias = tuple[object, ...]
"""Names a call in every run of a step. Its parent's key is `key[:-1]`."""
ROOT: Key = ("step",)
HALVES = (torch.float16, torch.bfloat16)

_DROPOUTS = re.compile(r"(feature_)?(alpha_)?dropout([123]d)?_?")
_BATCH_NORM = re.compile(r"Batch(Re)?[Nn]orm")
_ATTENDED = ("query", "key", "value", "q", "k", "v")
_DROPPING_LAYERS = (nn.MultiheadAttention, nn.RNNBase)


class Skipped(Exception):
    """A check, or a part of one, cannot be made. The message follows the word "because"."""


class RunFailed(Skipped):
    """The model raised an exception on the inputs that a check gave it."""


@dataclass(eq=False)
class Node:
    """One call of a module or an operator in one run."""

    key: Key
    subject: Any
    name: str
    """That of the module, or of an operator's module."""
    row: int
    """The nearest recorded call."""
    parent: Node | None
    is_training: bool
    input_shapes: dict[str, torch.Size]
    output_shapes: dict[str, torch.Size] = field(default_factory=dict)
    children: list[Node] = field(default_factory=list)
    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    """Like `inputs`, copies that are there only if they were asked for."""
    input_sources: dict[str, Node] = field(default_factory=dict)
    output_sources: dict[str, Node] = field(default_factory=dict)
    """The sibling that made an input, and the child that made an output."""
    settings: dict[str, object] = field(default_factory=dict)
    """The arguments that are numbers, flags or `None`."""
    frames: list[Frame] = field(default_factory=list)

    @property
    def is_operator(self) -> bool:
        return not isinstance(self.subject, nn.Module)

    @property
    def type(self) -> str:
        return str(self.subject.type) if self.is_operator else type_name(self.subject)

    def lineage(self) -> list[Node]:
        """From this call out to the outermost."""
        return [self, *(self.parent.lineage() if self.parent else ())]


class Run:
    """The calls of one run. It copies the outputs of those in `keep`.

    Of the call `focus` it keeps all: its children and operators, their tensors, and which of them
    made each tensor.
    """

    def __init__(self, keep: Collection[Key] = (ROOT,), focus: Key | None = None) -> None:
        self.nodes: dict[Key, Node] = {}
        """In the order in which they returned."""
        self.drawn: tuple[str, ...] = ()
        """The random generators that it used."""
        self.has_halves = False
        """Whether an operator gave a result in half precision."""
        self._keep, self._focus = keep, focus
        self._running = WeakKeyDictionary[RunningCall, Node]()
        self._counts = Counter[object]()
        self._makers: dict[int, tuple[Node, Tensor]] = {}
        """By `id`. The tensor is held, so that no other gets the same."""
        self._lines = StackRecorder(Log())
        self._first_row = NONE

    @property
    def root(self) -> Node:
        return self.nodes[ROOT]

    def watch(self, step: Replay, before_exit: OnCall | None = None) -> Run:
        """Run the step. `before_exit` may replace an output before it is noted."""

        def on_exit(call: RunningCall) -> None:
            if before_exit is not None:
                before_exit(call)
            self._exit(call)

        self._first_row, random = step.rows[0], random_state()
        try:
            rerun(step, self._enter, on_exit, operators=self._focus is not None)
        except ReplayError:
            raise
        except Exception as error:
            raise RunFailed(f"it raised {error_line(error)}") from None
        finally:
            self._makers.clear()
        self.drawn += drawn_since(random)
        return self

    def _enter(self, call: RunningCall) -> None:
        parent = None if call.parent is None else self._running.get(call.parent)
        is_watched = parent is not None and parent.key == self._focus
        if torch_private.in_backward() or (call.is_operator and not is_watched):
            return
        if parent is None and (call.parent is not None or self._counts[ROOT]):
            # It runs within an operator, or on a thread of the model's.
            return
        frames = self._frames_of(call) if is_watched else []
        # Runs may take different branches, and the line keeps their operators apart.
        line = frames[0].line if call.is_operator and frames else None
        label = (call.subject.type, line) if call.is_operator else call.note
        place = (parent.key, label) if parent else ROOT
        key = (*parent.key, (label, self._counts[place])) if parent else ROOT
        self._counts[place] += 1
        arguments = Arguments.of(call)
        tensors = _plain(arguments.tensors())
        around = parent.row if parent else self._first_row
        node = self._running[call] = Node(
            key,
            call.subject,
            dotted(*call.note),
            around if call.row == NONE else call.row,
            parent,
            parent.is_training if parent and call.is_operator else bool(call.subject.training),
            {name: tensor.shape for name, tensor in tensors.items()},
            frames=frames,
        )
        if parent is not None:
            parent.children.append(node)
        if is_watched or key == self._focus:
            node.inputs, node.input_sources = _copies(tensors), self._sources(tensors)
            plain = (bool, int, float, type(None))
            node.settings = {k: v for k, v in arguments.named().items() if isinstance(v, plain)}

    def _exit(self, call: RunningCall) -> None:
        if (node := self._running.get(call)) is None:
            return
        tensors = _plain(outputs_of(call))
        self.nodes[node.key] = node
        node.output_shapes = {name: tensor.shape for name, tensor in tensors.items()}
        if node.key in self._keep or self._focus in (node.key, node.key[:-1]):
            node.outputs = _copies(tensors)
        if node.key == self._focus:
            node.output_sources = self._sources(tensors)
        elif node.key[:-1] == self._focus:
            self._makers.update({id(tensor): (node, tensor) for tensor in tensors.values()})

    def _sources(self, tensors: Mapping[str, Tensor]) -> dict[str, Node]:
        makers = self._makers
        return {name: makers[id(t)][0] for name, t in tensors.items() if id(t) in makers}

    def _frames_of(self, call: RunningCall) -> list[Frame]:
        """Those within the parent's call, innermost first."""
        frames = []
        for frame in frames_from(call.caller):
            if call.parent is not None and id(frame) == call.parent.frame:
                break
            if not only_dispatches((code := frame.f_code).co_filename):
                frames.append(self._lines.line(code.co_filename, frame.f_lineno, code.co_name))
        return frames


def _plain(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Leaves out weights, and tensors whose elements cannot simply be indexed."""
    return {
        name: tensor
        for name, tensor in tensors.items()
        if is_ordinary(tensor) and not isinstance(tensor, nn.Parameter)
    }


def _copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    with no_dispatch():
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


class Variation(NamedTuple):
    """How a run differs from the recorded one."""

    inputs: Mapping[str, Tensor] = {}
    before_exit: OnCall | None = None
    in_eval: bool = False
    """The model is put in eval mode first."""


class Precision(NamedTuple):
    widens: bool
    """Whether the runs turn half precision to float32."""
    is_coarse: bool
    """Whether they round to half precision all the same."""


class Bench:
    """One recorded step, and the runs of it that the checks share."""

    def __init__(self, recording: Recording, row: int, tick: Callable[[], object]) -> None:
        self.recording, self.log, self.row = recording, recording.log, row
        self.snapshot = recording.snapshot_of(row)
        self.model: nn.Module = self.snapshot.subject
        site = self.log.sites[self.snapshot.site]
        self.name = dotted(site.model, site.path)
        self.tick = tick
        """Called before each run, to show progress."""
        self._unwritten: set[int] = set()
        """The `id` of each weight that the first run left alone."""
        self._backed_up = WeakSet[Stage]()
        self.varies_by_rounding = False
        """Whether two runs with the same shapes were seen to differ by rounding alone."""
        self.norms: dict[str, None] = {}
        """The BatchNorm layers whose statistics are held still."""
        self.cache: dict[int, Tensor] = {}
        """By fingerprint, what takes the place of the tensors that the step before left."""
        self._statistics: list[tuple[Tensor, Tensor]] = []
        self._runs: dict[object, Run] = {}

    @cached_property
    def arguments(self) -> Arguments:
        """For reading. Each run gets its own."""
        return self.new_arguments()

    @cached_property
    def inputs(self) -> dict[str, Tensor]:
        return _plain(self.arguments.tensors())

    @cached_property
    def flags(self) -> int:
        """The union of those of the step's calls."""
        rows = self.recording.rows_with(self.row)
        flags = int(np.bitwise_or.reduce(self.log.calls.column("flags")[rows]))
        return flags | CallFlag.TRAINING * self.snapshot.is_training

    @cached_property
    def has_halves(self) -> bool:
        tensors = (*self.model.parameters(), *self.inputs.values())
        return bool(self.snapshot.modes.autocast) or any(t.dtype in HALVES for t in tensors)

    def new_arguments(self) -> Arguments:
        return thaw_arguments(self.snapshot, Rebuilder(self.log, self.recording.parameters))

    def on_step(self, action: Callable[[Replay], ResultT]) -> ResultT:
        self.tick()
        return on_step(self.recording, self.row, action)

    def _on_step_again(self, action: Callable[[Replay], ResultT], *, in_eval: bool) -> ResultT:
        """A copy of the weights takes longer than a run, so a check makes one for all its runs."""
        stage, weights = Stage.current(), list(self.model.parameters())
        if in_eval and self.flags & CallFlag.TRAINING:
            # A layer may merge its weights when it is put in eval mode.
            return self.on_step(action)

        def note_unwritten(step: Replay) -> ResultT:
            result = action(step)
            self._unwritten.update(id(one) for one in weights if not step.backup.was_written(one))
            return result

        if not self._unwritten:
            return self.on_step(note_unwritten)
        if stage not in self._backed_up:
            stage.shared.add(Backup(weights, stage.others).put_back)
            self._backed_up.add(stage)
        self.tick()
        return on_step(self.recording, self.row, action, self._unwritten)

    def at(self, row: int) -> Bench:
        """The same model at another step."""
        other = Bench(self.recording, row, self.tick)
        other.precision = self.precision
        other._unwritten, other._backed_up = self._unwritten, self._backed_up
        return other

    @property
    def baseline(self) -> Run:
        """The run with the recorded inputs."""
        return self.run(Variation())

    @cached_property
    def precision(self) -> Precision:
        """Only a run shows a layer that casts to half precision, or fails in float32."""
        for widens in dict.fromkeys((self.has_halves, True)):
            self._statistics.clear()
            action = partial(self._run, variation=Variation(), run=Run(), widens=widens)
            try:
                run = self._runs[False, ROOT] = self._on_step_again(action, in_eval=False)
            except RunFailed:
                if not widens:
                    raise
                self._statistics.clear()
                self._runs.clear()
                return Precision(widens=False, is_coarse=True)
            if not run.has_halves:
                break
        return Precision(widens, run.has_halves)

    def run(
        self, variation: Variation, keep: Collection[Key] = (ROOT,), focus: Key | None = None
    ) -> Run:
        widens = self.precision.widens
        is_shared = not (variation.inputs or variation.before_exit or focus)
        if is_shared and (known := self._runs.get((variation.in_eval, *keep))):
            return known
        run = self._on_step_again(
            lambda step: self._run(step, variation, Run(keep, focus), widens),
            in_eval=variation.in_eval,
        )
        if is_shared:
            self._runs[(variation.in_eval, *keep)] = run
        return run

    def left_behind(self) -> dict[int, Tensor]:
        """The `cache` for the next step: the state that this one leaves in a run without noise."""

        def as_recorded(step: Replay) -> dict[str, int]:
            rerun(step, lambda call: None)
            return {name: fingerprint_of(tensor) for name, tensor in state_of(step).items()}

        def steadily(step: Replay) -> dict[str, Tensor]:
            self._run(step, Variation(in_eval=True), Run(()), widens)
            return _copies(state_of(step))

        widens = self.precision.widens
        fingerprints = self._on_step_again(as_recorded, in_eval=False)
        tensors = self._on_step_again(steadily, in_eval=True)
        return {fingerprints[name]: tensors[name] for name in fingerprints.keys() & tensors.keys()}

    def _run(self, step: Replay, variation: Variation, run: Run, widens: bool) -> Run:
        for tensor in state_of(step).values() if self.cache else ():
            if (values := self.cache.get(fingerprint_of(tensor))) is not None:
                _set(tensor, values)
        self._replace_inputs(step.arguments, variation.inputs)
        if variation.in_eval and self.flags & CallFlag.TRAINING:
            self.model.eval()
        for path, part in self.model.named_modules():
            is_own_norm = _is_own_batch_norm(part)
            if part.training and is_own_norm:
                self.norms[dotted(self.name, path)] = None
            if is_own_norm or isinstance(part, _DROPPING_LAYERS):
                part.training = False
        if widens:
            widen(step)
        with Steady(widens, self._statistics, self.norms) as mode:
            run.watch(step, variation.before_exit)
        run.drawn += ("own",) * mode.has_generator
        run.has_halves = mode.has_halves
        return run

    def _replace_inputs(self, arguments: Arguments, inputs: Mapping[str, Tensor]) -> None:
        """A query that is also the key and the value stays so."""
        shared = {id(self.inputs[name]): inputs[name] for name in _ATTENDED if name in inputs}
        for name, old in self.inputs.items():
            new = shared.get(id(old)) if name in _ATTENDED else inputs.get(name)
            if new is not None:
                copy = new.detach().to(old.device, copy=True)
                if not arguments.replace(name, with_grad(copy) if old.requires_grad else copy):
                    raise Skipped(f"the input {name} cannot be replaced")


def tensors_within(**roots: object) -> dict[str, Tensor]:
    """However deep in a cache they lie. Weights are left out."""
    found = walk_all("", roots, set())
    return _plain({name: item for name, item in found if isinstance(item, Tensor)})


def state_of(step: Replay) -> dict[str, Tensor]:
    """The floating-point tensors in its arguments, its model and its results."""
    model = held_by(step.subject.named_modules())
    found = tensors_within(given=step.arguments.named(), model=model, results=step.results)
    return {name: tensor for name, tensor in found.items() if tensor.is_floating_point()}


def _is_own_batch_norm(module: nn.Module) -> bool:
    """One that is written by hand or scripted, so that `Steady` cannot hold it still."""
    names = dict(torch_private.buffer_table(module).items())
    is_norm = (
        "running_mean" in names or "moving_mean" in names or _BATCH_NORM.search(type_name(module))
    )
    return bool(is_norm) and not isinstance(module, torch_private.NORMS_WITH_STATISTICS)


def widen(step: Replay) -> None:
    """Turn autocast off, and the step's inputs and state to float32, until the stage ends.

    The weights stay as they are, and `Steady` converts each while it is used.
    """
    for device in AUTOCAST_DEVICES:
        torch.set_autocast_enabled(device, False)
    for tensor in state_of(step).values():
        if tensor.dtype in HALVES:
            _set(tensor, tensor.float())


def _set(tensor: Tensor, values: Tensor) -> None:
    """Gives it other elements, wherever it is held. The stage's backup undoes that."""
    with torch_private.inference_mode(tensor.is_inference()):
        tensor.data = values.detach().to(tensor.device, copy=True)


class Steady(TorchFunctionMode):
    """Turns dropout off, gives BatchNorm the statistics of the first run, and may use float32."""

    def __init__(
        self, widens: bool, statistics: list[tuple[Tensor, Tensor]], norms: dict[str, None]
    ) -> None:
        super().__init__()
        self.has_generator = self.has_halves = False
        self._widens, self._statistics, self._norms = widens, statistics, norms
        self._norm_calls = 0

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        __tracebackhide__ = True
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        self.has_generator |= kwargs.get("generator") is not None
        if self._widens:
            if name == "__get__":
                found = func(*args)
                return _widened(found) if isinstance(found, torch.dtype) else found
            if name in ("half", "bfloat16"):
                func = Tensor.float
            # What is written to must stay the tensor that it is.
            kept = 1 if name.endswith("_") and (name[0] != "_" or name == "__set__") else 0
            with no_function_modes():
                args = (*args[:kept], *map(_widened, args[kept:]))
                kwargs = {key: _widened(item) for key, item in kwargs.items()}
        if _DROPOUTS.fullmatch(name) and args:
            return args[0]
        if name == "scaled_dot_product_attention":
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
            kwargs |= {"dropout_p": 0.0} if "dropout_p" in kwargs else {}
        running = this_thread.running[-1] if this_thread.running else None
        is_pooling = func is functional.batch_norm and kwargs["training"]
        if is_pooling and running is not None and getattr(running.subject, "training", False):
            self._norms[dotted(*running.note)] = None
            args, kwargs["training"] = (args[0], *self._statistics_of(args[0])), False
        result = func(*args, **kwargs)
        with no_function_modes():
            self.has_halves |= type(result) is Tensor and result.dtype in HALVES
        return result

    def _statistics_of(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        if self._norm_calls == len(self._statistics):
            with no_function_modes():
                axes = [0, *range(2, batch.dim())]
                variance, mean = torch.var_mean(batch.detach(), axes, correction=0)
            self._statistics.append((mean, variance))
        self._norm_calls += 1
        return self._statistics[self._norm_calls - 1]


def _widened(item: Any) -> Any:
    if type(item) in (list, tuple):
        return type(item)(map(_widened, item))
    if isinstance(item, Tensor):
        return item.float() if item.dtype in HALVES else item
    return torch.float32 if isinstance(item, torch.dtype) and item in HALVES else item
