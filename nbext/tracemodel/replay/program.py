"""`Call.program()`: a call's graph as straight-line Python, with all that it needs bound to it."""

from __future__ import annotations

import hashlib
import linecache
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tag, Tensor

from tracemodel.capture.pytree import Flattened
from tracemodel.log.errors import ReplayError
from tracemodel.log.wording import call_name, tensor_type
from tracemodel.measure.tensors import is_ordinary, signature_of
from tracemodel.replay.arguments import unknown_name
from tracemodel.replay.backup import borrow_modes, borrow_random_state
from tracemodel.replay.changes import checksum_of
from tracemodel.replay.graph import Output, as_recorded, fail, graph_of
from tracemodel.replay.modes import Modes, RandomState, random_state, torch_random_state
from tracemodel.replay.nodes import Graph, copies_of
from tracemodel.replay.rerun import Replay
from tracemodel.replay.snapshot import Recording
from tracemodel.replay.stage import on_private_stage
from tracemodel.replay.tensors import laid_out_like
from tracemodel.replay.verify import is_rounded, verified_visit, warn
from tracemodel.torch_private import TorchDispatchMode

_RELEASE = re.compile(r";  (\w+ = )+None$")
_NAMESPACE = {
    "torch": torch,
    "aten": torch.ops.aten,
    "device": torch.device,
    "inf": math.inf,
    "nan": math.nan,
    "as_recorded": as_recorded,
    "fail": fail,
}


class Program:
    """Call it with no arguments, or with keywords that replace inputs.

    `source` is the code that runs. Assign an edited source to it, and the next call runs that.
    """

    def __init__(self, title: str, graph: Graph, settings: Modes, random: RandomState) -> None:
        graph.mark_fixed_values()
        # Unseen code may have read any of the module's weights, also one that the graph lacks.
        weights = graph.module_weights if graph.blind_spots else {}
        self._fixed = {name: checksum_of(weight) for name, weight in weights.items()}
        self.source = _source_of(title, graph)
        self._graph = graph
        # The casts of autocast are operators of the program.
        self._modes = settings._replace(autocast=())
        self._random = random

    def __call__(self, /, **overrides: Any) -> Any:
        __tracebackhide__ = True
        result, graph = self._run(overrides), self._graph
        is_whole = isinstance(result, dict) and result.keys() == graph.outputs.keys()
        if graph.template is None or not is_whole:
            return result
        return graph.template.thaw(lambda part: result[part] if type(part) is Output else part)

    def __repr__(self) -> str:
        return self.source

    @on_private_stage
    def _run(self, overrides: Mapping[str, Any]) -> Any:
        __tracebackhide__ = True
        function = _compiled(self.source)
        borrow_modes(self._modes)
        arguments = self._arguments(overrides)
        targets = (node.target for node in self._graph.graph.nodes)
        draws = any(
            Tag.nondeterministic_seeded in getattr(target, "tags", ()) for target in targets
        )
        borrow_random_state(self._random, torch_random_state() if draws else ())
        return function(**arguments)

    def _arguments(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        graph = self._graph
        weights = {name: weight.detach() for name, weight in graph.weights.items()}
        changeable = {
            "inputs": {name: tensor.detach() for name, tensor in graph.inputs.items()},
            "state": graph.state,
            "weights": {name: weight for name, weight in weights.items() if name in graph.written},
        }
        copies = copies_of(
            {
                (kind, name): tensor
                for kind, group in changeable.items()
                for name, tensor in group.items()
            }
        )
        inputs = {name: copies["inputs", name] for name in graph.inputs}
        inputs |= self._replacements(overrides)
        if graph.blind_spots:
            self._check_unchanged(inputs)
        return {
            **{graph.parameters[name]: tensor for name, tensor in inputs.items()},
            "weights": {
                name: copies.get(("weights", name), weight) for name, weight in weights.items()
            },
            "state": {name: copies["state", name] for name in graph.state},
        }

    def _check_unchanged(self, inputs: Mapping[str, Tensor]) -> None:
        graph = self._graph
        recorded = {name: checksum_of(tensor) for name, tensor in graph.inputs.items()}
        for tensors, checksums in ((inputs, recorded), (graph.module_weights, self._fixed)):
            for name, tensor in tensors.items():
                if checksum_of(tensor) != checksums[name]:
                    raise ReplayError(
                        f"The call {graph.blind_spots[0]}, so the program keeps a recorded value "
                        f"that may depend on {name}, which is now another. Use replay()."
                    )

    def _replacements(self, overrides: Mapping[str, Any]) -> dict[str, Tensor]:
        flat, inputs, parameters = Flattened(), self._graph.inputs, self._graph.parameters
        for name, item in overrides.items():
            count = len(flat.tensors)
            flat.add(name, item)
            if len(flat.tensors) == count:
                raise ReplayError(
                    f"A program takes only tensors, and {name} is none. Other arguments are "
                    "fixed in its source: edit that, or use replay()."
                )
        for name, tensor in flat.tensors.items():
            if name not in inputs:
                raise unknown_name(name, inputs)
            _check_type(name, tensor, inputs[name])
            twins = [other for other in inputs if parameters[other] == parameters[name]]
            if any(flat.tensors.get(twin) is not tensor for twin in twins):
                raise ReplayError(f"{', '.join(twins)} were one tensor: give them the same one.")
        return {name: laid_out_like(inputs[name], tensor) for name, tensor in flat.tensors.items()}


def _check_type(name: str, tensor: Tensor, recorded: Tensor) -> None:
    given, wanted = (tensor_type(signature_of(each), device=False) for each in (tensor, recorded))
    if given != wanted:
        raise ReplayError(
            f"The program is fixed to {name} of {wanted}, and got {given}. "
            "replay() takes other shapes and types."
        )


def program_of(recording: Recording, row: int) -> Program:
    program, caveat = checked_program(recording, row, graph_of)
    warn(caveat)
    return program


def checked_program(
    recording: Recording, row: int, make_graph: Callable[[Replay], Graph]
) -> tuple[Program, str | None]:
    """Also returns the caveat of `verified_visit`."""
    title = f"{call_name(recording.log, row)}, step {recording.log.calls[row].step}"

    def build(call: Replay) -> tuple[Modes, RandomState, Graph]:
        return Modes.now(), random_state(), make_graph(call)

    (settings, random, graph), caveat = verified_visit(recording, row, build)
    program = Program(title, graph, settings, random)
    _check(program)
    return program, caveat


def tensors_of(program: Program) -> dict[str, Tensor]:
    """The tensors of one run, by name."""
    result = program._run({})
    return {"output": result} if isinstance(result, Tensor) else dict(result)


@on_private_stage
def _check(program: Program) -> None:
    """Code that computes outside torch's operators would give a program that is plausible only."""
    graph = program._graph
    if graph.error is not None:
        return
    try:
        with _SpoiledMemory():  # type: ignore[no-untyped-call]
            tensors = tensors_of(program)
        for name, tensor in tensors.items():
            if not is_rounded(tensor, graph.outputs[name]):
                raise ValueError(f"{name} has other values")
            if checksum_of(tensor) != checksum_of(graph.outputs[name]):
                program.source = f"# {_comment(name)} differs by rounding.\n{program.source}"
    except Exception as error:
        raise ReplayError(
            "The call's operators alone do not give its result, so part of it runs outside "
            "torch's operators: another kernel, another thread, or a write through NumPy. "
            f"Use replay(). ({type(error).__name__}: {error})"
        ) from error


class _SpoiledMemory(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """New memory often still holds what unseen code wrote there in the run before."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.__name__.startswith(("empty", "new_empty")) and is_ordinary(result):
            result.untyped_storage().fill_(0xFF if result.is_floating_point() else 1)
        return result


def _source_of(title: str, graph: Graph) -> str:
    """fx writes the statements. Here they get comments, and lose what only frees memory."""
    nodes = {node.name: node for node in graph.graph.nodes}
    code = graph.graph.python_code("self")
    header, *statements = filter(str.strip, code.src.splitlines())
    lines = [
        f"# {_comment(title)}",
        *(f"# fixed: the call {_comment(what)}" for what in graph.blind_spots[:1]),
        header.replace("(self, ", "(", 1),
    ]
    lines += [
        f"    # {node.name}: {node.meta['note']}"
        for node in graph.graph.find_nodes(op="placeholder")
        if "note" in node.meta
    ]
    helpers = {
        name: item.__name__
        for name, item in code.globals.items()
        if item is as_recorded or item is fail
    }
    place = None
    for statement in statements:
        name, _, expression = _RELEASE.sub("", statement).strip().partition(" = ")
        if name not in nodes:
            lines += ["", statement]
            continue
        meta = nodes[name].meta
        if meta["place"] and meta["place"] != place:
            lines += ["", f"    # {_comment(place := meta['place'])}"]
        callee, bracket, rest = expression.partition("(")
        target = "" if callee in helpers else f"{name} = "
        callee = helpers.get(callee, re.sub(r"^torch\.ops\.aten\.", "aten.", callee))
        note = f"  # {meta['note']}" if "note" in meta else ""
        lines.append(f"    {target}{callee}{bracket}{rest}{note}")
    return "\n".join(lines) + "\n"


def _comment(text: str) -> str:
    """The text on one line, so that nothing in a name can end the comment."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _compiled(source: str) -> Any:
    __tracebackhide__ = True
    file = f"<tracemodel program {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    # With no modification time, `checkcache` keeps the entry for tracebacks and pdb.
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    namespace: dict[str, Any] = {"__name__": "tracemodel_program", **_NAMESPACE}
    exec(compile(source, file, "exec", dont_inherit=True), namespace)
    if "forward" not in namespace:
        raise ReplayError("The program's source must define forward().")
    return namespace["forward"]
