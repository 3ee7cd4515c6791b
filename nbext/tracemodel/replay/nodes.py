"""The `Graph` of a call, and which of its nodes is which tensor, under what name.

`Nodes` binds live tensors to nodes as `graph` meets them. In a graph that is meant for others, a
`Redactor` keeps free text out of the names.
"""

from __future__ import annotations

import copy
import operator
import re
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from tracemodel import torch_private
from tracemodel.capture import pytree
from tracemodel.capture.pytree import reachable, reachable_tensors
from tracemodel.capture.texts import is_setting
from tracemodel.log.errors import ReplayError
from tracemodel.log.wording import tensor_type
from tracemodel.measure.tensors import signature_of
from tracemodel.replay.arguments import Arguments
from tracemodel.replay.objects import Frozen

_LITERALS = (
    *(type(None), type(...), bool, int, float, complex, str, slice),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_RESERVED = ("weights", "state", "self", "aten", "as_recorded", "fail")


@dataclass
class Graph:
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
    output_names: dict[str, str] = field(default_factory=dict)
    """The name among `outputs` of each tensor that the log would record, by its name there."""
    template: Frozen | None = None
    """The result, with the names of `outputs` in place of its tensors."""
    error: str | None = None
    constants: list[tuple[fx.Node, weakref.ref[Tensor]]] = field(default_factory=list)
    """The tensors that came from no operator, input or module."""
    module_weights: dict[str, Tensor] = field(default_factory=dict)
    """All of the module's parameters, whether or not an operator took them."""
    blind_spots: list[str] = field(default_factory=list)
    """How the call may have used its tensors' values in ways that the graph does not show."""

    def mark_fixed_values(self) -> None:
        """Once the run is over, a constant that is gone was made within it, by unseen means."""
        for node, original in self.constants:
            if original() is None:
                node.meta["note"] += ", fixed: made outside torch's operators"
                self.blind_spots.append(f"makes {node.name} outside torch's operators")


class Nodes:
    """An input gets a placeholder. Any other tensor is fetched from a table at its first use."""

    def __init__(
        self,
        result: Graph,
        module: nn.Module,
        path: str,
        arguments: Arguments,
        redactor: Redactor | None,
    ) -> None:
        self.place = ""
        """The module and the line that new nodes come from."""
        self._result, self._redactor = result, redactor
        self._graph = result.graph
        self._nodes = WeakIdKeyDictionary()
        self._by_memory: dict[object, tuple[fx.Node, weakref.ref[Any]]] = {}
        # fx makes each name a new identifier. Ours are claimed first.
        self._tables = {name: self._graph.placeholder(name) for name in ("weights", "state")}
        inputs = arguments.tensors()
        self._add_placeholders(inputs)
        weights = result.module_weights = dict(module.named_parameters(path))
        buffers = dict(module.named_buffers(path))
        others = reachable_tensors(arguments.named()) | reachable_tensors({path or "self": module})
        self._known: dict[int, tuple[str, str, Tensor]] = {}
        """The table and the name of each tensor that the call can reach at its start."""
        for table, tensors in (("state", others), ("weights", buffers), ("weights", weights)):
            self._known |= {id(tensor): (table, name, tensor) for name, tensor in tensors.items()}
        self._at_start = copies_of(
            {
                id(tensor): tensor
                for tensor in (*others.values(), *inputs.values(), *buffers.values())
            }
        )
        result.inputs = {name: self._at_start[id(tensor)] for name, tensor in inputs.items()}

    def add(self, func: Any, args: Any, kwargs: Any = None, name: str | None = None) -> fx.Node:
        name = _name_for(name or func.__name__)
        node = self._graph.create_node("call_function", func, args, kwargs, name=name)
        node.meta["place"] = self.place
        return node

    def public(self, name: str) -> str:
        """The name that a tensor has in the source."""
        return name if self._redactor is None else self._redactor.name(name)

    def lowered(self, item: Any) -> Any:
        """An operator's arguments, with nodes in place of tensors."""
        return pytree.fold(item, self._lowered_leaf, _plain_container)

    def assign(self, tensor: Tensor, node: fx.Node) -> None:
        self._nodes[tensor] = node
        if memory := _memory_of(tensor):
            self._by_memory[memory] = node, weakref.ref(tensor.untyped_storage())

    def redirect(self, tensor: Tensor, data: Tensor) -> None:
        self._nodes[tensor] = self.lowered(data)

    def fetch(self, table: str, name: str, value: object) -> fx.Node:
        getattr(self._result, table)[name] = value
        short = "_".join(name.split(".")[-2:])
        return self.add(operator.getitem, (self._tables[table], name), name=short)

    def _lowered_leaf(self, name: str, item: Any) -> object:
        if isinstance(item, Tensor):
            return self._nodes[item] if item in self._nodes else self._bind(item)
        if isinstance(item, str) and self._redactor is not None:
            return self._redactor.argument(item)
        if isinstance(item, _LITERALS):
            return item
        if isinstance(item, torch.Generator):
            return self.fetch("state", f"generator_{len(self._result.state)}", item.clone_state())
        raise ReplayError(f"An operator takes a {type(item).__name__}, which source cannot spell.")

    def _add_placeholders(self, inputs: Mapping[str, Tensor]) -> None:
        for name, tensor in inputs.items():
            if tensor not in self._nodes:
                with self._graph.inserting_before(self._tables["weights"]):
                    node = self._graph.create_node(
                        "placeholder", "input", name=_name_for(self.public(name))
                    )
                node.target, node.meta["note"] = node.name, type_of(tensor)
                self.assign(tensor, node)
            self._result.parameters[name] = self._nodes[tensor].name

    def _twin_of(self, tensor: Tensor) -> fx.Node | None:
        if id(tensor) in self._known or not (memory := _memory_of(tensor)):
            return None
        if memory in self._by_memory and self._by_memory[memory][1]() is not None:
            return self._by_memory[memory][0]
        twins = (known for _, _, known in self._known.values() if _memory_of(known) == memory)
        return next(map(self.lowered, twins), None)

    def _bind(self, tensor: Tensor) -> fx.Node:
        if (twin := self._twin_of(tensor)) is not None:
            self._nodes[tensor] = twin
            return twin
        table, name, _ = self._known.get(id(tensor), ("state", "", tensor))
        if table == "weights" and isinstance(tensor, nn.Parameter):
            value = tensor
        elif name:
            value = self._at_start[id(tensor)]
            self._result.written.add(name)
        else:
            name, value = f"constant_{len(self._result.state)}", copies_of({0: tensor})[0]
        if table == "state":
            name = self.public(name)
        node = self._nodes[tensor] = self.fetch(table, name, value)
        node.meta["note"] = type_of(tensor)
        if id(tensor) not in self._known:
            self._result.constants.append((node, weakref.ref(tensor)))
        return node


def _plain_container(original: object, items: pytree.Items) -> object:
    if isinstance(original, dict):
        return dict(items)
    return (list if isinstance(original, list) else tuple)(part for _, part in items)


def _memory_of(tensor: Tensor) -> object:
    """Equal for tensors that are the same elements, as after `as_subclass` or `nn.Parameter`."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return None
    if torch_private.is_transformed(tensor) or torch_private.overrides_dispatch(tensor):
        return None
    view = tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return (tensor.device, tensor.data_ptr(), *view) if tensor.data_ptr() else None


def type_of(tensor: Tensor) -> str:
    with torch_private.no_function_modes(), torch_private.no_dispatch():
        return tensor_type(signature_of(tensor))


def _name_for(name: str) -> str:
    name = name.strip("_") or "value"
    return f"{name}_" if name in _RESERVED else name


def copies_of(tensors: Mapping[Any, Any]) -> dict[Any, Any]:
    """Copies with the same strides and shared memory. Parameters are not copied."""
    with (
        torch_private.no_function_modes(),
        torch_private.no_dispatch(),
        torch_private.inference_mode(False),
    ):
        plain = {
            key: tensor.detach() if isinstance(tensor, Tensor) else tensor
            for key, tensor in tensors.items()
            if not isinstance(tensor, nn.Parameter)
        }
        try:
            return {**tensors, **copy.deepcopy(plain)}
        except RuntimeError as error:
            raise ReplayError(f"A tensor cannot be copied for the program: {error}") from error


_EXCERPT = 10
"""A message that shares this many characters in a row with a text is taken to quote it."""
_LONG_WORD_WITH_DIGIT = re.compile(r"(?=[\w-]*\d)(?=[\w-]*[A-Za-z])[\w-]{20,}")
_SUBSCRIPTS = re.compile(r"[A-Za-z.]{1,8}(,[A-Za-z.]{1,8})+")
"""An equation for `einsum` that leaves out its result."""
_LONGEST_NAME = 64


class Redactor:
    """Keeps the free text of a call's attributes and arguments out of a reproducer.

    A graph holds only tensors. But text can get into an exception's message, and as a dictionary's
    key into the name of a tensor.
    """

    def __init__(self) -> None:
        self._texts: set[str] = set()
        self._names: dict[str, str] = {}
        self._paths: set[str] = set()

    def learn(self, roots: Mapping[str, object]) -> None:
        """Find the free text beneath `roots`."""
        for name, item in reachable(roots):
            self._texts |= pytree.free_text_in([(name, item)], is_strict=True)
            if issubclass(type(item), nn.Module):
                self._paths.update(name.split("."))

    def text(self, message: str, keep: Iterable[str] = ()) -> str:
        """With `…` in place of each quotation of free text, and of what looks like a key.

        `keep` has names of calls, which a configuration often spells out too.
        """
        if names := sorted(keep, key=len, reverse=True):
            pieces = re.split(f"({'|'.join(map(re.escape, names))})", message)
            return "".join(piece if piece in names else self.text(piece) for piece in pieces)
        texts = self._texts.union(_LONG_WORD_WITH_DIGIT.findall(message))
        return pytree.redacted(message, texts, lambda text: "…", _EXCERPT)

    def argument(self, text: str) -> str:
        """For an operator, which needs its settings and equations. The rest are messages."""
        return text if is_setting(text) or _SUBSCRIPTS.fullmatch(text) else self.text(text)

    def name(self, name: str) -> str:
        """A dotted name with `key` for each part that is no plain word. Names stay distinct."""
        if name not in self._names:
            plain = name
            for text in sorted(self._texts, key=len, reverse=True):
                if len(text) >= _EXCERPT or text in plain.split("."):
                    plain = plain.replace(text, "key")
            plain = ".".join(part if self._is_word(part) else "key" for part in plain.split("."))
            choices = (f"{plain}_{number}" if number > 1 else plain for number in count(1))
            self._names[name] = next(
                choice for choice in choices if choice not in self._names.values()
            )
        return self._names[name]

    def _is_word(self, part: str) -> bool:
        return part in self._paths or part.isdigit() or is_setting(part, _LONGEST_NAME)
