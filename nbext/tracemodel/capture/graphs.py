"""Searches the graph of a backward pass that raised, for a saved tensor that it could not use."""

from __future__ import annotations

import ast
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from tracemodel import torch_private
from tracemodel.capture import modules, source
from tracemodel.capture.modules import locals_of
from tracemodel.capture.pytree import tensors_in
from tracemodel.capture.scene import Scene, grad_fn_of, shares_memory
from tracemodel.capture.source import InPlace, Statement
from tracemodel.capture.tape import Note, graph_of, root_nodes
from tracemodel.log import forms
from tracemodel.log.causes import Carried, Freed, Overwritten, Place, Write
from tracemodel.log.schema import NONE, CallFlag, Role
from tracemodel.torch_private import SavedTensor, node_number

_MOST_LINES = 4
_MOST_CALLS = 5000
_IN_PLACE = re.compile(r"(?<!_)(?<!requires_grad)(?<!detach)_$|__(setitem|i(?!n)[a-z]+)__$")
_NODES_OF = {
    "setitem": ("indexput", "copy", "fill"),
    "dropout": ("mul",),
    "relu6": ("hardtanh",),
    "matmul": ("mm", "bmm", "mv", "dot"),
    "linear": ("mm", "addmm"),
    "clip": ("clamp",),
}
"""How the autograd nodes of an operation begin, where that is not with its own name."""


class Pass(NamedTuple):
    """An earlier backward pass. A time is the number that the next autograd node would get."""

    time: int
    stack: int
    roots: tuple[int, ...]
    """The numbers of the nodes that it began at."""
    frees: bool = True


class Update(NamedTuple):
    """An optimizer's last step."""

    optimizer: Any
    time: int
    stack: int


class Graph:
    """The nodes behind a loss, and which recorded calls made them."""

    def __init__(
        self, scene: Scene, roots: Sequence[Any], notes_on: Callable[[Any], list[Note]]
    ) -> None:
        self.scene, self.log, self.notes_on = scene, scene.log, notes_on
        self.roots = root_nodes(roots)
        nodes = (node for node, _ in graph_of(roots) if not torch_private.is_leaf_node(node))
        self.nodes = sorted(nodes, key=node_number, reverse=True)
        """In the order in which the engine runs them."""
        self.users: dict[Any, list[tuple[Any, int]]] = defaultdict(list)
        """For each node, those that use a result of it, latest first, and which result."""
        for node in self.nodes:
            for operand, result in node.next_functions:
                self.users[operand].append((node, result))
        self.tapes = {note.tape for node in self.nodes for note in notes_on(node)}
        self.is_readable = all(tape.thread == threading.get_ident() for tape in self.tapes)
        """Each thread numbers its nodes by itself, so those of several cannot be put in order."""

    def failed_node(self, message: str, last: int) -> tuple[Any, SavedTensor] | None:
        """The first node after number `last` that raises the same, and its saved tensor."""
        text = message.partition(". ")[0]
        for node in self.nodes:
            if node_number(node) < last:
                for saved in torch_private.unusable_saved_tensors(node):
                    if saved.error.partition(". ")[0] == text:
                        return node, saved
        # A write to a view hides what it saved.
        waiting = (node for node in self.nodes if node_number(node) < last)
        node = next(waiting, None)
        return (
            (node, SavedTensor(None, True, text))
            if torch_private.is_in_place_on_view(node)
            else None
        )

    def place_of(self, node: Any) -> Place:
        number, log = node_number(node), self.log
        call = max((tape.maker_of(number) for tape in self.tapes), default=NONE)
        marks = [mark for tape in self.tapes for mark in tape.marks if mark[1] != NONE]
        latest = max((entered for time, entered in marks if time <= number), default=NONE)
        children = {entered for _, entered in marks if log.calls[entered].parent == call}
        after = max((child for child in children if child <= latest), default=NONE)
        return Place(
            call, after, min((child for child in children if child > latest), default=NONE)
        )

    def output_slot(self, node: Any, result: int | None = None) -> int:
        """The innermost module's slot for a result of the node, or else an operator's."""
        notes = (note for note in self.notes_on(node) if result in (None, note.result))
        slots = [note.slot for note in notes if note.slot != NONE]
        is_op = self.log.index.is_op
        return min(slots, key=lambda slot: (is_op[self.log.slots[slot].call], slot), default=NONE)

    def _edges_across(self, failed: Any, time: int) -> list[tuple[Any, int, Any]]:
        """Each is a node made before that time, one of its results, and a later user of that."""
        waiting, seen, edges = [failed], {failed}, []
        while waiting and node_number(failed) < time:
            for user, result in self.users[node := waiting.pop()]:
                if node_number(user) >= time:
                    edges.append((node, result, user))
                elif user not in seen:
                    seen.add(user)
                    waiting.append(user)
        return edges

    def carried(self, failed: Any, passes: Sequence[Pass]) -> Carried | None:
        """The tensor by which the loss leads back to `failed`, across one of the passes."""
        crossings = (self._edges_across(failed, earlier.time) for earlier in reversed(passes))
        if (edges := next(filter(None, crossings), None)) is None:
            return None
        node, result, user = min(edges, key=lambda edge: node_number(edge[2]))
        output, place = self.output_slot(node, result), self.place_of(user)
        calls, slots = self.log.calls, self.log.slots
        maker = self.place_of(node).call if output == NONE else slots[output].call
        given = self._input_slot(place.call, output)
        return Carried(
            maker,
            node.name(),
            output,
            place.call,
            user.name(),
            given,
            None if given == NONE else self.scene.users_line(calls[slots[given].call].stack),
            *self._variable(node, place),
            any(node_number(node) in earlier.roots for earlier in passes),
        )

    def _input_slot(self, user: int, output: int) -> int:
        log = self.log
        calls = [] if user == NONE else [user, *log.ancestors_of(user)]
        if output != NONE:
            calls.sort(key=lambda call: log.site_of(call).kind == "op")
        for call in calls:
            inputs = [s for s in log.slots_of(call, Role.INPUT) if log.slots[s].requires_grad == 1]
            if output != NONE:
                inputs = [s for s in inputs if log.slots[s].value == log.slots[output].value]
            elif not (call == user and len(inputs) == 1 and _is_torch_layer(self.scene, call)):
                break
            if inputs:
                return inputs[0]
        return NONE

    def _variable(self, node: Any, place: Place) -> tuple[str, int]:
        """A module has mostly replaced its state by now, with the next one that came from it."""
        scene, log = self.scene, self.log
        while place.call != NONE and _is_torch_layer(scene, place.call):
            place = Place(log.calls[place.call].parent, before=place.call)
        if (module := scene.module_of(place.call)) is not None:
            used = {name for one in source.with_helpers(scene.code_at(place)) for name in one.used}
            own = dict(source.lookup(name, {"self": module}) for name in used if "self." in name)
            held = _holders(own, lambda tensor: any(n is node for n, _ in graph_of([tensor])))
            if len(held) == 1:
                return held[0].removeprefix("self."), log.calls[place.call].site
        for frame in reversed(scene.running.values()):
            if held := _holders(locals_of(frame), lambda tensor: grad_fn_of(tensor) is node):
                return held[0], NONE
        return "", NONE


def _holders(variables: Mapping[str, Any], fits: Callable[[Tensor], bool]) -> list[str]:
    """The variables that are or hold such a tensor."""
    return [
        name
        for name, item in list(variables.items())
        if issubclass(type(item), Tensor | list | tuple | dict) and not name.startswith("_")
        if any(grad_fn_of(tensor) and fits(tensor) for tensor in tensors_in(item).values())
    ]


def _is_torch_layer(scene: Scene, call: int) -> bool:
    site = scene.log.site_of(call)
    is_torchs = site.qualified_name.startswith("torch.nn.modules.")
    return site.kind == "op" or (is_torchs and not site.has_submodules)


def explain_freed(graph: Graph, node: Any, passes: Sequence[Pass]) -> Freed:
    roots = set(map(node_number, graph.roots))
    passes = [earlier for earlier in passes if earlier.frees and earlier.time > node_number(node)]
    same = [earlier for earlier in passes if roots.intersection(earlier.roots)]
    carried = None if same else graph.carried(node, passes)
    # Which of several passes freed it is not known.
    stacks = {earlier.stack for earlier in same or passes}
    line = graph.scene.users_line(stacks.pop()) if len(stacks) == 1 else None
    return Freed(graph.place_of(node).call, node.name(), line, bool(same), carried)


class WriteSearch:
    """Finds what overwrote a tensor that `node` saved."""

    def __init__(self, graph: Graph, node: Any, saved: SavedTensor) -> None:
        self._graph, self._scene, self._log = graph, graph.scene, graph.log
        self._node, self._saved, self._is_result = node, saved.tensor, saved.is_result
        self._place = place = graph.place_of(node)
        self._latest = max(place.call, place.after)
        """The last call to begin before the tensor was saved."""
        while place.after != NONE and len(children := self._log.children_of(self._latest)):
            self._latest = int(children[-1])
        self._sources = self._all_sources()

    def explain(self, updates: Iterable[Update], passes: Sequence[Pass]) -> Overwritten:
        weight = self._weight_path()
        write = self._by_optimizer(updates) or self._by_call() or self._by_node()
        return Overwritten(
            self._place.call,
            self._node.name(),
            self._is_result,
            weight,
            NONE if weight else self._slot(),
            write or self._by_source_alone(),
            self._graph.carried(self._node, passes),
        )

    def _all_sources(self) -> list[int]:
        """The calls that returned this memory: the last that did so before the save, and later."""
        log, found = self._log, set[int]()
        for call in () if self._saved is None else self._scene.sources_of(self._saved):
            found.add(call)
            while call > self._latest and _is_torch_layer(self._scene, call):
                inputs = log.slots_of(call, Role.INPUT)
                found.add(call := log.slots[inputs[0]].source if inputs else NONE)
        return sorted(found - {NONE})

    def _weight_path(self) -> tuple[int, str] | None:
        for site, module in self._scene.modules.items():
            attributes = modules.attributes_of(module).items()
            weights = [
                (name, tensor) for _, name, tensor in modules.weights_of(module, holders=True)
            ]
            for name, item in (*weights, *attributes):
                is_constant = issubclass(type(item), Tensor) and item.is_leaf
                if is_constant and shares_memory(item, self._saved):
                    return site, name
        return None

    def _slot(self) -> int:
        log, saver = self._log, self._place.call
        if self._is_result:
            return self._graph.output_slot(self._node)
        unfinished = [] if saver == NONE else [saver, *log.ancestors_of(saver)]
        for call in reversed(self._sources):
            if (
                call <= self._latest
                and call not in unfinished
                and len(outputs := log.slots_of(call, Role.OUTPUT)) == 1
            ):
                return outputs[0]
        inputs = [] if saver == NONE else log.slots_of(saver, Role.INPUT)
        is_known = len(inputs) == 1 and _is_torch_layer(self._scene, saver)
        return inputs[0] if is_known and self._saved is not None else NONE

    def _by_optimizer(self, updates: Iterable[Update]) -> Write | None:
        for optimizer, time, stack in updates:
            # A fused step does not count as a write, so it cannot be what autograd noticed.
            groups = (group for group in optimizer.param_groups if not group.get("fused"))
            weights = (weight for group in groups for weight in group["params"])
            if time > node_number(self._node) and any(
                weight.requires_grad and shares_memory(weight, self._saved) for weight in weights
            ):
                line = self._scene.users_line(stack)
                return Write("optimizer", NONE, type(optimizer).__name__, (line,) if line else ())
        return None

    def _by_call(self) -> Write | None:
        """An in-place layer, or a recorded operator, that returned this memory."""
        return next(
            filter(None, (self._as_write(c) for c in self._sources if c > self._latest)), None
        )

    def _as_write(self, call: int) -> Write | None:
        if call == NONE or not _is_torch_layer(self._scene, call):
            return None
        log, site, row = self._log, self._log.site_of(call), self._log.calls[call]
        arguments = {} if row.input_form == NONE else forms.arguments(log.forms[row.input_form])
        is_in_place = (site.attributes | arguments).get("inplace") == "True"
        is_in_place |= site.kind == "op" and bool(_IN_PLACE.search(site.qualified_name))
        is_idle = "Dropout" in site.type and not row.flags & CallFlag.TRAINING
        if is_in_place and not (is_idle or "fused" in site.type):
            line = self._scene.users_line(self._log.calls[call].stack)
            return Write("call", call, lines=(line,) if line else ())
        return None

    def _by_node(self) -> Write | None:
        """A write that autograd recorded has a node, which tells when it ran and what it did."""
        node, is_write = self._writing_node()
        if node is None:
            return None
        place = self._graph.place_of(node)
        if write := self._as_write(place.call):
            return write
        code = source.with_helpers(self._scene.code_at(place))
        start, end = self._scene.ends_of(place)
        writes = [write for write in source.writes_in(code) if _may_have_made(write, node)]
        if len(writes) > 1 and start and end and start[-1][1] != end[-1][1]:
            # In `x += layer(x)`, the write comes after the call.
            function, line = end[-1]
            waiting = getattr(function.at(line), "node", None)
            writes = [write for write in writes if write.statement.node is not waiting]
        fitting = [write for write in writes if self._aims_at_it(write, place.call)]
        if is_write or fitting:
            return self._write_at(place.call, fitting or writes, node.name(), is_certain=True)
        # What a function was given is no longer known.
        given = [w for w in writes if source.root_of(w.target) in w.statement.function.parameters]
        return self._write_at(place.call, given, node.name(), is_certain=False) if given else None

    def _writing_node(self) -> tuple[Any, bool]:
        """The node that the first write would have, and whether it surely is a write's."""
        if self._is_result or self._saved is None:
            # After a write, further uses of the tensor lead to the write's node. So it is the last.
            users = [user for user, _ in self._graph.users[self._node]]
            if not users or users[0].next_functions[0][0] is not self._node:
                return None, False
            return users[0], torch_private.is_in_place_on_view(users[0])
        base, first = torch_private.view_base(self._saved), None
        node = grad_fn_of(self._saved if base is None else base)
        while node is not None and not torch_private.is_leaf_node(node):
            if node_number(node) <= node_number(self._node):
                break
            first, node = node, node.next_functions[0][0]
        return first, True

    def _by_source_alone(self) -> Write:
        """Autograd keeps no record of a write under `no_grad`, or to a tensor without a graph."""
        log, place = self._log, self._place
        places = [Place(place.call, place.after)]
        while (call := places[-1].call) != NONE:
            places.append(Place(log.calls[call].parent, call))
        later = range(self._latest + 1, len(log.calls))[:_MOST_CALLS]
        places += map(Place, {log.calls[call].site: call for call in reversed(later)}.values())
        found = [
            (place.call, write)
            for place in places
            for write in source.writes_in(source.with_helpers(self._scene.code_at(place)))
            if self._aims_at_it(write, place.call)
        ]
        if not found:
            return Write("unknown")
        return self._write_at(found[0][0], [write for _, write in found], "", is_certain=False)

    def _write_at(self, call: int, writes: list[InPlace], node: str, is_certain: bool) -> Write:
        lines = dict.fromkeys(self._scene.line_of(write.statement) for write in writes)
        return Write("code", call, node, tuple(lines)[:_MOST_LINES], is_certain)

    def _aims_at_it(self, write: InPlace, call: int) -> bool:
        """Whether the variable that it writes to holds the saved tensor, or did so then."""
        log, function = self._log, write.statement.function
        value = function.value_of(write.target)
        if shares_memory(value, self._saved):
            return True
        if issubclass(type(value), nn.Parameter):
            # A loop over the weights has left its variable at the last one.
            base = None if self._saved is None else torch_private.view_base(self._saved)
            is_weight = isinstance(self._saved if base is None else base, nn.Parameter)
            return is_weight and any(isinstance(block, ast.For) for block in write.statement.blocks)
        name = source.root_of(write.target)
        if call > self._latest and function.name == "forward":
            inputs = {log.names[log.slots[s].name]: s for s in log.slots_of(call, Role.INPUT)}
            if name in inputs and log.slots[inputs[name]].source in self._sources:
                return True
        return any(
            name in (one.assigned if self._is_result else one.used)
            and one.function.node is function.node
            and one.first <= write.statement.first
            and not any(
                name in other.replaced and one.first < other.first < write.statement.first
                for other in function.statements
            )
            for one in self._saving_statements()
        )

    def _saving_statements(self) -> Iterator[Statement]:
        """Those that may have run the operation which saved the tensor."""
        scene, log, call = self._scene, self._log, self._place.call
        if call == NONE or not _is_torch_layer(scene, call):
            for one in source.with_helpers(scene.code_at(self._place)):
                if any(_is_node_of(name, self._node) for name in source.operations_in(one)):
                    yield one
        # Dropout in eval mode, for one, returns the very tensor that it was given.
        calls = list(self._sources) if self._is_result else []
        slot, role = self._slot(), Role.OUTPUT if self._is_result else Role.INPUT
        value = NONE if slot == NONE else log.slots[slot].value
        while call != NONE and value in log.values_of(call, role).values():
            calls.append(call)
            call = log.calls[call].parent
        for call in calls:
            start, _ = scene.ends_of(Place(log.calls[call].parent, call))
            yield from filter(None, (function.at(line) for function, line in start[-1:]))


def _may_have_made(write: InPlace, node: Any) -> bool:
    return torch_private.is_in_place_on_view(node) or _is_node_of(write.operation, node)


def _is_node_of(operation: str, node: Any) -> bool:
    name = node.name().rpartition("::")[2].lower()
    beginnings = _NODES_OF.get(operation, (operation.replace("_", ""),))
    return any(re.match(f"{beginning}backward", name) for beginning in beginnings)
