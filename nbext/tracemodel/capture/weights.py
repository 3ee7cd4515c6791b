"""Keeps track of the weights of a training loop and of their optimizers, without holding any.

A weak reference to a parameter would break `swap_tensors`, so a weight is known by its `id`,
together with its storage or its place in a module. Callers turn function modes and dispatch off.
"""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from tracemodel import torch_private
from tracemodel.capture import modules
from tracemodel.capture.naming import Model, Naming
from tracemodel.capture.scene import storage_of
from tracemodel.capture.sites import OF_EVERY_MODULE
from tracemodel.log.loop import Layer, Optimizer, Reading, Weight
from tracemodel.measure.meter import Meter
from tracemodel.measure.norms import Norms, elements_of, start_norms
from tracemodel.measure.samples import Change, Samples

_MOST_ITEMS = 1000
_DEEPEST_CONTAINER = 2
_LONGEST_DERIVATION = 3
_HALVES = (torch.float16, torch.bfloat16)


@dataclass(eq=False, slots=True)
class Tracked(Weight):
    """A weight, with what the recorder remembers of it from one event to the next."""

    storage: weakref.ref[Any] | None = None
    passes: int = 0
    """How many backward passes have reached it."""
    filled_since: int = 0
    """The number of the pass that last found its `.grad` empty."""
    applied: tuple[int, int | None] | None = None
    """The `gradient_stamp` its gradient after the last update, unless that gradient was zero."""
    carried: int | None = None
    """The `id` of that gradient, if a pass has since added to it."""
    zero_updates: int = 0
    """For how many updates in a row its gradient has been zero."""


Live: TypeAlias = Mapping[Tracked, Tensor]


def gradient_of(tensor: Tensor) -> Tensor | None:
    # torch warns of asking any other tensor.
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None


def gradient_stamp(gradient: Tensor) -> tuple[int, int | None]:
    return id(gradient), torch_private.version_of(gradient)


def has_state(optimizer: torch.optim.Optimizer) -> bool:
    states = list(modules.attributes_of(optimizer).get("state", {}).values())
    parts = (state.values() if isinstance(state, dict) else [state] for state in states)
    return any(part is not None for group in parts for part in group)


class Reader:
    """Measures weights and their gradients. On a GPU the figures are filled in `Meter.later`."""

    def __init__(self, meter: Meter) -> None:
        self.samples = Samples[Tracked](meter.fetch)
        self._meter = meter

    def norms(self, live: Live) -> Norms:
        return start_norms([elements_of(tensor) for tensor in live.values()], self._meter.fetch)

    def gradient_norms(self, live: Live) -> Callable[[], dict[Weight, float]]:
        weights, parts = list(live), [elements_of(gradient_of(each)) for each in live.values()]
        norms = start_norms(parts, self._meter.fetch)
        return lambda: dict(zip(weights, norms(), strict=True))

    def read(self, live: Live, scale: float = 1.0) -> dict[Weight, Reading]:
        """Measures the weights and their gradients, and takes the samples for the next look."""
        readings = self.read_weights(live)
        self.read_gradients(live, readings, scale)
        return readings

    def read_weights(self, live: Live) -> dict[Weight, Reading]:
        if not live:
            return {}
        parts = {weight: elements_of(tensor) for weight, tensor in live.items()}
        drifts = self.samples.renew(parts, {})
        norms = start_norms(list(parts.values()), self._meter.fetch)
        are_read, readings = [part is not None for part in parts.values()], dict[Weight, Reading]()
        for weight, tensor in live.items():
            weight.requires_grad = tensor.requires_grad
            readings[weight] = Reading(math.nan, math.nan, weight.requires_grad)

        def fill_in() -> None:
            for reading, norm, is_read in zip(readings.values(), norms(), are_read, strict=True):
                reading.norm, reading.has_norm = norm, is_read
            for weight, drift in _note_moves(drifts()).items():
                readings[weight].drift = drift.norm

        self._meter.later(fill_in)
        return readings

    def read_gradients(
        self, live: Live, readings: Mapping[Weight, Reading], scale: Tensor | float = 1.0
    ) -> None:
        if not live:
            return
        parts = [elements_of(gradient_of(tensor)) for tensor in live.values()]
        norms, scales = start_norms(parts, self._meter.fetch), self._meter.fetch([scale])
        own, are_read = [readings[weight] for weight in live], [p is not None for p in parts]

        def fill_in() -> None:
            [factor] = scales()
            for reading, norm, is_read in zip(own, norms(), are_read, strict=True):
                # A scaler that only ever overflows ends at a scale of 0, and unscales to NaN.
                reading.grad_norm, reading.has_grad = norm / (factor or math.nan), is_read

        self._meter.later(fill_in)

    def note_changes(self, live: Live, readings: Mapping[Weight, Reading]) -> None:
        """Fills in how far the weights have moved since they were read."""
        parts, gradients = {weight: elements_of(tensor) for weight, tensor in live.items()}, {}
        for weight, part in parts.items():
            if part is not None and part.dtype in _HALVES:
                gradient = elements_of(gradient_of(live[weight]))
                if gradient is not None and gradient.shape == live[weight].shape:
                    gradients[weight] = gradient
        changes = self.samples.renew(parts, gradients)

        def fill_in() -> None:
            for weight, change in _note_moves(changes()).items():
                readings[weight].change, readings[weight].share_moved = change

        self._meter.later(fill_in)


def _note_moves(changes: dict[Tracked, Change]) -> dict[Tracked, Change]:
    for weight, change in changes.items():
        weight.has_moved |= change.norm != 0
    return changes


class Census:
    """Finds the `Layer`, `Weight` and `Optimizer` that stand for live objects."""

    def __init__(self, naming: Naming, samples: Samples[Tracked]) -> None:
        self.models: list[Layer] = []
        self._samples = samples
        self._naming = naming
        self._alive: list[Model] = []
        self._seen_models = 0
        self._layers: dict[int, Layer] = {}
        self._weights: dict[int, Tracked] = {}
        self._optimizers: dict[int, Optimizer] = {}
        self._unheld = 0
        """How many weights had no optimizer at the last search for one."""

    def take(self) -> dict[Tracked, Tensor]:
        """The parameters of all the models that have run, as they are now."""
        latest_first = reversed(self._naming.models)
        self._alive += [*takewhile(lambda m: m.number >= self._seen_models, latest_first)][::-1]
        self._seen_models = self._naming.model_count
        self._alive = [model for model in self._alive if model.reference() is not None]
        earlier, self._layers, self.models = self._layers, {}, []
        live: dict[Tracked, Tensor] = {}
        for model in self._alive:
            if (root := model.reference()) is not None:
                self._walk(model, root, earlier, live)
        for identity, weight in list(self._weights.items()):
            if weight not in live and (weight.storage is None or weight.storage() is None):
                self._forget(self._weights.pop(identity))
        return live

    def known(self, tensor: Tensor) -> Tracked | None:
        weight = self._weights.get(id(tensor))
        if weight is None:
            return None
        storage = storage_of(tensor)
        if weight.storage is not None and weight.storage() is storage:
            return weight
        # Assigning to `.data` gives a parameter another storage.
        module = weight.layer.reference() if weight.layer and weight.is_registered else None
        if (
            module is None
            or dict(torch_private.parameter_table(module).items()).get(weight.attribute)
            is not tensor
        ):
            return None
        self._refresh(weight, tensor)
        return weight

    def weight_of(self, tensor: Tensor) -> Tracked:
        weight = self.known(tensor)
        if weight is None:
            if id(tensor) in self._weights:
                self._forget(self._weights[id(tensor)])
            weight = Tracked((), "", issubclass(type(tensor), nn.Parameter))
            self._weights[id(tensor)] = weight
            self._refresh(weight, tensor)
        return weight

    def locate(self, weight: Tracked, tensor: Tensor) -> None:
        """Looks for a tensor that no module has registered: in their attributes, or a variable."""
        for layer in self._layers.values():
            for name, item in _plain_attributes(layer.reference()):
                if issubclass(type(item), Tensor) and _derives_from(item, tensor):
                    weight.layer, weight.attribute = layer, name
                    return
        if weight.is_parameter or weight.optimizer is not None:
            variables = modules.variables_of_type(Tensor, depth=1)
            weight.attribute = next((name for name in variables if variables[name] is tensor), "")

    def optimizer_of(self, optimizer: torch.optim.Optimizer) -> tuple[Optimizer, Live]:
        """Also gives its weights, and notes that they are its."""
        known, live = self._optimizers.get(id(optimizer)), self.held_by(optimizer)
        if known is None or known.reference() is not optimizer:
            known = self._add_optimizer(optimizer, live)
        known.weights = list(live)
        for weight, tensor in live.items():
            is_new, weight.optimizer = weight.optimizer is None, known
            if is_new and weight.layer is None:
                self.locate(weight, tensor)
        return known, live

    def find_idle_optimizers(self, live: Live) -> None:
        """An optimizer may hold a weight long before it first steps."""
        unheld = sum(weight.requires_grad and weight.optimizer is None for weight in live)
        if unheld and unheld != self._unheld:
            for optimizer in modules.variables_of_type(torch.optim.Optimizer).values():
                if any(weight.optimizer is None for weight in self.held_by(optimizer)):
                    self.optimizer_of(optimizer)
        self._unheld = sum(weight.requires_grad and weight.optimizer is None for weight in live)

    def has_several_optimizers(self) -> bool:
        return (
            len(self._optimizers) > 1 or len(modules.variables_of_type(torch.optim.Optimizer)) > 1
        )

    def forget_applied(self) -> None:
        """What looked as if it might be an update by hand was none."""
        for weight in self._weights.values():
            weight.applied = None

    def sharded_weights(self) -> Live:
        """Those that optimizers hold. FSDP gives them gradients, though no graph leads to them."""
        optimizers = (known.reference() for known in self._optimizers.values() if known.is_sharded)
        return {w: t for each in optimizers if each for w, t in self.held_by(each).items()}

    def _forget(self, weight: Tracked) -> None:
        weight.is_gone = True
        self._samples.forget(weight)

    def held_by(self, optimizer: torch.optim.Optimizer) -> Live:
        groups = modules.attributes_of(optimizer).get("param_groups", ())
        held = (tensor for group in groups for tensor in group["params"])
        return {
            self.weight_of(tensor): tensor for tensor in held if not nn.parameter.is_lazy(tensor)
        }

    def _add_optimizer(self, optimizer: torch.optim.Optimizer, live: Live) -> Optimizer:
        kind, earlier = type(optimizer).__name__, next(iter(live)).optimizer if live else None
        known = Optimizer(kind, kind, weakref.ref(optimizer), was_fresh=not has_state(optimizer))
        known.is_sharded = any(map(torch_private.is_sharded, live.values()))
        known.is_torchs = type(optimizer).__module__.startswith("torch.optim.")
        self._optimizers = {
            identity: other
            for identity, other in self._optimizers.items()
            if other.reference() is not None
        }
        if earlier is not None and earlier.steps and earlier.weights == list(live):
            known.replaces, earlier.replaces = earlier, None
        if known.replaces is not None and known.replaces.reference() is None:
            known.name = known.replaces.name
        else:
            variables = modules.variables_of_type(torch.optim.Optimizer, depth=0)
            name = next((name for name in variables if variables[name] is optimizer), kind)
            names = Counter(other.name.partition("#")[0] for other in self._optimizers.values())
            known.name = f"{name}#{names[name] + 1}" if names[name] else name
        self._optimizers[id(optimizer)] = known
        return known

    def _walk(
        self, model: Model, root: nn.Module, earlier: dict[int, Layer], live: dict[Tracked, Tensor]
    ) -> None:
        by_path: dict[str, Layer] = {}
        for path, module in modules.named_modules(root):
            if id(module) in self._layers:
                continue
            parent = by_path.get(path.rpartition(".")[0]) if path else None
            layer = earlier.get(id(module))
            if layer is None or layer.reference() is not module:
                layer = Layer(model, path, modules.type_name(module), weakref.ref(module), parent)
                if not path:
                    self._find_host(layer, model)
            by_path[path] = self._layers[id(module)] = layer
            layer.children, layer.weights = [], []
            (self.models if parent is None else parent.children).append(layer)
            if (member := model.members.get(id(module))) and member.reference() is module:
                layer.site, layer.calls = member.site, member.count.calls
            for name, tensor in torch_private.parameter_table(module).items():
                if tensor is not None and not nn.parameter.is_lazy(tensor):
                    weight = self.weight_of(tensor)
                    if weight not in live:
                        weight.layer, weight.attribute, weight.is_registered = layer, name, True
                    layer.weights.append(weight)
                    live[weight] = tensor

    def _find_host(self, layer: Layer, model: Model) -> None:
        host = None if model.host is None else model.host.reference()
        for name, item in _plain_attributes(host):
            if item is layer.reference():
                layer.parent, layer.held_as = self._layers.get(id(host)), name

    def _refresh(self, weight: Tracked, tensor: Tensor) -> None:
        storage = storage_of(tensor)
        weight.storage = None if storage is None else weakref.ref(storage)
        weight.shape = () if tensor.is_nested else tuple(tensor.shape)
        weight.dtype, weight.device = str(tensor.dtype).removeprefix("torch."), str(tensor.device)
        weight.requires_grad = tensor.requires_grad


def _plain_attributes(module: nn.Module | None) -> Iterator[tuple[str, Any]]:
    """Its attributes and what their lists and dictionaries hold, named as code would reach them."""
    attributes = modules.attributes_of(module)
    level = [(name, attributes[name]) for name in list(attributes) if name not in OF_EVERY_MODULE]
    for _ in range(_DEEPEST_CONTAINER + 1):
        yield from level
        level = [
            (f"{name}[{key!r}]", part)
            for name, item in level
            for key, part in islice(_items_of(item), _MOST_ITEMS)
            if type(key) is int or (type(key) is str and key.isidentifier() and len(key) < 20)
        ]


def _items_of(item: Any) -> Iterator[tuple[Any, Any]]:
    if issubclass(type(item), dict):
        return iter(dict.items(item))
    return enumerate(item) if type(item) in (list, tuple) else iter(())


def _derives_from(tensor: Tensor, leaf: Tensor) -> bool:
    """`nn.Parameter(x).to(device)` is no parameter, and its gradient goes to one that is hidden."""
    node: Any = tensor.grad_fn
    for _ in range(_LONGEST_DERIVATION):
        following = [edge for edge, _ in node.next_functions if edge is not None] if node else []
        node = following[0] if len(following) == 1 else None
        if torch_private.is_leaf_node(node):
            return node.variable is leaf
    return tensor is leaf
