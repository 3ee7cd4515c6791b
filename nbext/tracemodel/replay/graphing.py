"""Builds the `torch.fx` graph of the ATen operators that a call ran."""

from __future__ import annotations

import copy
import math
import operator
import sys
import warnings
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import resolve_name
from torch.utils.weak import WeakIdKeyDictionary

from tracemodel.analysis.wording import tensor_type
from tracemodel.capture import elements, torch_private
from tracemodel.capture.stacks import is_hidden
from tracemodel.capture.surroundings import frames_from, self_of
from tracemodel.capture.torch_private import written_arguments
from tracemodel.log.errors import ReplayError
from tracemodel.replay import modes
from tracemodel.replay.freezing import Frozen, freeze
from tracemodel.replay.reaching import storage_of, tensors_in
from tracemodel.replay.rerun import output_tensors
from tracemodel.replay.visiting import Visit

_LITERALS = (
    *(type(None), type(...), bool, int, float, complex, str, slice),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_READS_VALUES = frozenset({"_local_scalar_dense", "item", "is_nonzero", "equal", "allclose"})
_RESERVED = ("weights", "state", "self", "aten", "as_recorded", "fail")


def as_recorded(value: object, recorded: object) -> None:
    if repr(value) != repr(recorded):
        message = f"The program follows the path for {recorded!r}, but this run has {value!r}."
        warnings.warn(message, stacklevel=2)


def fail(message: str) -> None:
    raise RuntimeError(message)


@dataclass
class Graphed:
    """A graph over `inputs`, `weights` and `state`. Its nodes' `meta` has `note` and `place`."""

    graph: fx.Graph = field(default_factory=fx.Graph)
    parameters: dict[str, str] = field(default_factory=dict)
    """The placeholder of each input. Inputs that were one tensor have one placeholder."""
    inputs: dict[str, Tensor] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)
    written: set[str] = field(default_factory=set)
    """The weights that must be copied for each run."""
    outputs: dict[str, Tensor] = field(default_factory=dict)
    template: Frozen | None = None
    """The result, with the names of `outputs` in place of its tensors."""
    error: str | None = None
    constants: list[tuple[fx.Node, weakref.ref[Tensor]]] = field(default_factory=list)
    """The tensors that came from no operator, input or module."""

    def mark_fixed_values(self) -> list[str]:
        """Once the run is over, a constant that is gone was made within it, by unseen means."""
        nodes = [node for node, original in self.constants if original() is None]
        for node in nodes:
            node.meta["note"] += ", fixed: made outside torch's operators"
        return [node.name for node in nodes]


class Output(str):
    """The name of a tensor in the result."""


class Builder:
    def __init__(self, call: Visit, path: str, *, sees_functions: bool) -> None:
        self.result = result = Graphed()
        self.failed: list[tuple[int, Callable[[], object]]] = []
        """The `id` of each exception that left a torch function, and how to add that function."""
        self._graph = result.graph
        self._nodes = WeakIdKeyDictionary()
        self._by_memory: dict[object, tuple[fx.Node, weakref.ref[Any]]] = {}
        self._sees_functions = sees_functions
        self._random = modes.random_state()
        self._unused: dict[int, tuple[str, str, Tensor]] = {}
        self._frame = id(sys._getframe(1))
        self._place = ""
        module = call.subject if isinstance(call.subject, nn.Module) else nn.Module()
        self._paths = {id(one): name for name, one in module.named_modules(prefix=path)}
        inputs = call.arguments.flattened()[0].tensors
        self._add_placeholders(inputs)
        weights = dict(module.named_parameters(path))
        buffers = dict(module.named_buffers(path))
        others = tensors_in(call.arguments.named()) | tensors_in({path or "self": module})
        for table, tensors in (("state", others), ("weights", buffers), ("weights", weights)):
            self._unused |= {id(one): (table, name, one) for name, one in tensors.items()}
        self._at_start = snapshot_of(
            {id(one): one for one in (*others.values(), *inputs.values(), *buffers.values())}
        )
        result.inputs = {name: self._at_start[id(one)] for name, one in inputs.items()}

    def add_operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> fx.Node:
        self._place = self._running_line()
        count = len(self.result.constants)
        arguments = self._lowered(args), self._lowered(kwargs)
        if func is torch.ops.aten.lift_fresh.default and self._sees_functions:
            # It is made of Python's numbers, and those that came from tensors are marked.
            del self.result.constants[count:]
        written = tensors_in({"": written_arguments(func, args, kwargs)}).values()
        storages = {storage_of(tensor) for tensor in written}
        for name, weight in self.result.weights.items() if storages else ():
            if storage_of(weight) in storages:
                self.result.written.add(name)
        return self._node(func, *arguments, name=func.overloadpacket.__name__)

    def add_result(self, node: fx.Node, result: object) -> None:
        if isinstance(result, Tensor):
            self._name(result, node)
            node.meta["note"] = _type_of(result)
        elif isinstance(result, list | tuple):
            for position, part in enumerate(result):
                if isinstance(part, Tensor):
                    name = f"{node.name}_part_{position}"
                    self.add_result(self._node(operator.getitem, (node, position), name=name), part)
        elif node.target.overloadpacket.__name__ in _READS_VALUES:  # type: ignore[union-attr]
            self._add_branch(node, result)

    def add_length(self, result: object) -> None:
        """Python may read a length that depends on values, and it is then fixed in the graph."""
        for tensor in list(tensors_in({"": result}).values())[:1]:
            self._add_branch(self._node(torch.numel, (self._lowered(tensor),)), tensor.numel())

    def add_export(self, tensor: Tensor) -> None:
        """The call turns this tensor into Python or NumPy numbers."""
        self._place = self._running_line()
        with torch_private.without_function_modes(), torch_private.out_of_sight():
            recorded = tensor.detach().clone()
        constant = self._fetch("state", f"recorded_{len(self.result.state)}", recorded)
        equal = self._node(torch.equal, (self._lowered(tensor), constant))
        self._add_branch(equal, True)

    def add_assignment(self, tensor: Tensor, data: Tensor) -> None:
        self._nodes[tensor] = self._lowered(data)

    def add_seeding(self) -> None:
        """If the call has set a default generator since its last draw, so does the graph."""
        for name, state in modes.random_state().items():
            if type(state) is bytes and state != self._random.get(name):
                self._place, key = self._running_line(), f"random_{len(self.result.state)}"
                node = self._fetch("state", key, modes.as_tensor(state))
                if name == "cpu":
                    self._node(torch.set_rng_state, (node,))
                else:
                    self._node(torch.cuda.set_rng_state, (node, name))

    def note_draw(self) -> None:
        self._random = modes.random_state()

    def add_function(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        name = resolve_name(func) or ""
        arguments, keywords = self._lowered(args), self._lowered(kwargs)
        if name.startswith("torch.Tensor.") and not name.endswith("__get__"):
            node = self._graph.call_method(func.__name__, arguments, keywords)
            node.meta["place"] = self._place
        else:
            self._node(func, arguments, keywords)

    def finish(self, call: Visit, output: object) -> None:
        if not isinstance(call.subject, nn.Module) and output is None:
            output = next(iter(output_tensors(call.subject, call.arguments, None).values()), None)
        names = {id(one): name for name, one in tensors_in({"output": output}).items()}
        names |= {
            id(one): name
            for name, one in output_tensors(nn.Module(), call.arguments, output).items()
        }
        outputs = self.result.outputs

        def take_out(tensor: Tensor) -> Output:
            name = names.get(id(tensor), f"output.part_{len(outputs)}")
            outputs[name] = call.scene.backup.rescued(tensor).detach()
            nodes[name] = self._lowered(tensor)
            return Output(name)

        nodes: dict[str, fx.Node] = {}
        modules = call.scene.backup.altered_modules(output)
        try:
            self.result.template = freeze(output, take_out, math.inf, modules)
        except Exception as error:
            raise ReplayError(f"The call's result cannot be rebuilt: {error}.") from error
        self._graph.output(nodes["output"] if isinstance(output, Tensor) else nodes)

    def end_with(self, error: Exception) -> None:
        self.result.error = message = f"{type(error).__name__}: {error}"
        adders = [add for identity, add in self.failed if identity == id(error)]
        self.failed.clear()
        if adders:
            adders[0]()
        else:
            self._place = "Python code raised this, and no operator:"
            self._node(fail, (message,))
        last = next(iter(reversed(self._graph.nodes)))
        last.meta["note"] = f"raised {type(error).__name__}"
        self._graph.output(None)

    def _add_placeholders(self, inputs: Mapping[str, Tensor]) -> None:
        # fx makes each name a new identifier. Ours are claimed first.
        reserved = {name: self._graph.placeholder(name) for name in _RESERVED[:2]}
        self._tables = reserved
        for name, tensor in inputs.items():
            if tensor not in self._nodes:
                with self._graph.inserting_before(reserved["weights"]):
                    node = self._graph.create_node("placeholder", "input", name=_name_for(name))
                node.target, node.meta["note"] = node.name, _type_of(tensor)
                self._name(tensor, node)
            self.result.parameters[name] = self._nodes[tensor].name

    def _add_branch(self, node: fx.Node, recorded: object) -> None:
        check = self._node(as_recorded, (node, recorded), name="branch")
        check.meta["note"] = "data-dependent: the lines below follow the recorded path"

    def _node(self, func: Any, args: Any, kwargs: Any = None, name: str | None = None) -> fx.Node:
        name = _name_for(name or func.__name__)
        node = self._graph.create_node("call_function", func, args, kwargs, name=name)
        node.meta["place"] = self._place
        return node

    def _lowered(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            return self._nodes[item] if item in self._nodes else self._bind(item)
        if isinstance(item, list | tuple):
            parts = map(self._lowered, item)
            return list(parts) if isinstance(item, list) else tuple(parts)
        if isinstance(item, dict):
            return {name: self._lowered(part) for name, part in item.items()}
        if isinstance(item, _LITERALS):
            return item
        if isinstance(item, torch.Generator):
            return self._fetch("state", f"generator_{len(self.result.state)}", item.clone_state())
        raise ReplayError(f"An operator takes a {type(item).__name__}, which source cannot spell.")

    def _name(self, tensor: Tensor, node: fx.Node) -> None:
        self._nodes[tensor] = node
        if memory := _memory_of(tensor):
            self._by_memory[memory] = node, weakref.ref(tensor.untyped_storage())

    def _twin_of(self, tensor: Tensor) -> fx.Node | None:
        if id(tensor) in self._unused or not (memory := _memory_of(tensor)):
            return None
        if memory in self._by_memory and self._by_memory[memory][1]() is not None:
            return self._by_memory[memory][0]
        twins = (one for _, _, one in self._unused.values() if _memory_of(one) == memory)
        return next(map(self._lowered, twins), None)

    def _bind(self, tensor: Tensor) -> fx.Node:
        if (twin := self._twin_of(tensor)) is not None:
            self._nodes[tensor] = twin
            return twin
        table, name, _ = self._unused.get(id(tensor), ("state", "", tensor))
        if table == "weights" and isinstance(tensor, nn.Parameter):
            value = tensor
        elif name:
            value = self._at_start[id(tensor)]
            self.result.written.add(name)
        else:
            name, value = f"constant_{len(self.result.state)}", snapshot_of({0: tensor})[0]
        node = self._nodes[tensor] = self._fetch(table, name, value)
        node.meta["note"] = _type_of(tensor)
        if id(tensor) not in self._unused:
            self.result.constants.append((node, weakref.ref(tensor)))
        return node

    def _fetch(self, table: str, name: str, value: object) -> fx.Node:
        getattr(self.result, table)[name] = value
        short = "_".join(name.split(".")[-2:])
        return self._node(operator.getitem, (self._tables[table], name), name=short)

    def _running_line(self) -> str:
        """The innermost module, and the line of its code that is running."""
        line = ""
        for frame in frames_from(sys._getframe()):
            if id(frame) == self._frame:
                break
            if not is_hidden(frame.f_code.co_filename):
                line = f"{PurePath(frame.f_code.co_filename).name}:{frame.f_lineno}"
                if (path := self._paths.get(id(self_of(frame)))) is not None:
                    return f"{path} · {line}" if path else line
        return line


def snapshot_of(tensors: Mapping[Any, Any]) -> dict[Any, Any]:
    """Copies with the same strides and shared memory. Parameters are not copied."""
    with (
        torch_private.without_function_modes(),
        torch_private.out_of_sight(),
        torch.inference_mode(False),
    ):
        plain = {
            key: one.detach() if isinstance(one, Tensor) else one
            for key, one in tensors.items()
            if not isinstance(one, nn.Parameter)
        }
        try:
            return {**tensors, **copy.deepcopy(plain)}
        except RuntimeError as error:
            raise ReplayError(f"A tensor cannot be copied for the program: {error}") from error


def _memory_of(tensor: Tensor) -> object:
    """Equal for tensors that are the same elements, as after `as_subclass` or `nn.Parameter`."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return None
    if torch_private.is_transformed(tensor) or torch_private.overrides_dispatch(tensor):
        return None
    view = tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return (tensor.device, tensor.data_ptr(), *view) if tensor.data_ptr() else None


def _type_of(tensor: Tensor) -> str:
    with torch_private.without_function_modes(), torch_private.out_of_sight():
        return tensor_type(elements.signature_of(tensor))


def _name_for(name: str) -> str:
    name = name.strip("_") or "value"
    return f"{name}_" if name in _RESERVED else name
