"""Runs a call, and builds the `torch.fx` graph of the ATen operators that it runs.

`graph_of` runs it under two modes. `_Operators` sees each operator, and `_Functions` what reaches
none, such as `tolist()`. They tell the `_Builder`, whose `Nodes` knows which node is which tensor.
"""

from __future__ import annotations

import math
import operator
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import wraps
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils.dlpack import from_dlpack

from tracemodel import torch_private
from tracemodel.capture import pytree
from tracemodel.capture.intercept import Patches
from tracemodel.capture.modules import frames_from, self_of
from tracemodel.capture.pytree import reachable_tensors
from tracemodel.capture.stacks import cell_label, only_dispatches
from tracemodel.log.errors import ReplayError
from tracemodel.replay.modes import as_tensor, random_state
from tracemodel.replay.nodes import Graph, Nodes, Redactor, type_of
from tracemodel.replay.objects import freeze
from tracemodel.replay.rerun import Replay, outputs_of, rerun
from tracemodel.replay.stage import Stage
from tracemodel.replay.tensors import storage_address
from tracemodel.replay.zoom import Backward
from tracemodel.torch_private import TorchDispatchMode, written_arguments

GRADIENT = "gradient of "
"""Begins the name of an output that the backward pass made."""
_TO_PYTHON = frozenset({"tolist", "numpy", "__array__"})
_SHARES_MEMORY = frozenset({"numpy", "__array__", "__dlpack__"})
_TO_NUMBER = frozenset({"item", "__bool__", "__int__", "__index__", "__float__", "__complex__"})
_FROM_PYTHON = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "new"})
_TAKES_LENGTHS = {
    **dict.fromkeys(("tensor_split", "_pack_padded_sequence", "_pad_packed_sequence"), (1,)),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), (1,)),
    "ctc_loss": (2, 3),
}
"""The functions that read integers straight from a tensor's memory, and the positions of those."""
_READS_IN_TORCHSCRIPT = (
    *("prim::tolist", "aten::tensor_split", "aten::ctc_loss"),
    *("aten::_pack_padded_sequence", "aten::_pad_packed_sequence"),
)
_READS_METADATA = ("is_same_size", "is_pinned", "is_contiguous", "sym_", "_fused_sdp_choice")
_WAITS = (
    *((threading.Thread, "join"), (threading.Event, "wait")),
    *((Future, "result"), (queue.Queue, "get")),
)


class Output(str):
    """The name of a tensor in the result."""


def as_recorded(value: object, recorded: object) -> None:
    """Refuses a run that has left the recorded path. A fraction may differ by rounding."""
    __tracebackhide__ = True
    if isinstance(value, float) and isinstance(recorded, float) and not recorded.is_integer():
        value = recorded if math.isclose(value, recorded, rel_tol=1e-6) else value
    if repr(value) != repr(recorded):
        raise ReplayError(
            f"The program follows the path for {recorded!r}, but this run has {value!r}, so its "
            "result would be wrong. Use replay(), or delete this line of the source if nothing "
            "depends on the value."
        )


def fail(message: str) -> None:
    raise RuntimeError(message)


def graph_of(
    call: Replay, redactor: Redactor | None = None, backward: Backward | None = None
) -> Graph:
    """With `backward`, the graph goes on through the backward pass, and gives the gradients too."""
    builder, patches = _Builder(call, redactor), Patches()
    functions = _Functions(builder)
    try:
        try:
            # An interrupt can keep the `finally` below from running.
            Stage.current().local.add(patches.run)
            _watch_blind_spots(builder, patches)
            _keep_layers_fused(functions, patches)
            with functions, _Operators(builder):
                output = rerun(call) if backward is None else backward.run_forward()
                gradients = {} if backward is None else _gradients(backward, output)
        finally:
            patches.run()
    except ReplayError:
        raise
    except Exception as error:
        builder.end_with(error)
    else:
        builder.finish(call, output, gradients)
    return builder.result


def _gradients(backward: Backward, output: object) -> dict[str, Tensor]:
    try:
        return backward.run(output)
    except Exception as error:
        raise ReplayError(f"The call's backward pass cannot run alone: {error}") from error


def _keep_layers_fused(mode: TorchFunctionMode, patches: Patches) -> None:
    """torch's transformer layers give up their fused kernels if they find a function mode."""
    original = torch.overrides.has_torch_function

    def has_torch_function(arguments: Any) -> bool:
        modes = torch_private.function_modes()
        try:
            torch_private.set_function_modes([other for other in modes if other is not mode])
            return bool(original(arguments))
        finally:
            torch_private.set_function_modes(modes)

    patches.replace(torch.overrides, "has_torch_function", has_torch_function)


def _watch_blind_spots(builder: _Builder, patches: Patches) -> None:
    """No mode sees what another thread computes, or what TorchScript reads from memory."""
    thread = threading.get_ident()

    def on_wait(subject: object) -> None:
        # A notebook's `print` waits for the thread that sends the output.
        if not only_dispatches(sys._getframe(2).f_code.co_filename):
            builder.add_blind_spot("waits for another thread")

    def on_script(function: Any) -> None:
        graph = function.inlined_graph
        if any(map(graph.findAllNodes, _READS_IN_TORCHSCRIPT)):
            builder.add_blind_spot("reads a tensor's values within TorchScript")

    def watch(owner: type, name: str, note: Callable[[Any], None]) -> None:
        original = vars(owner)[name]

        @wraps(original)
        def watched(subject: object, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if threading.get_ident() == thread:
                note(subject)
            return original(subject, *args, **kwargs)

        patches.replace(owner, name, watched)

    for owner, name in _WAITS:
        watch(owner, name, on_wait)
    for kind in (torch.ScriptFunction, torch.ScriptMethod):
        watch(kind, "__call__", on_script)


class _Operators(TorchDispatchMode):
    def __init__(self, builder: _Builder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._builder = builder

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        if func.namespace in ("profiler", "prim"):
            return func(*args, **kwargs)
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        with torch_private.no_function_modes():
            if is_random:
                self._builder.add_seeding()
            node = self._builder.add_operator(func, args, kwargs)
            try:
                result = func(*args, **kwargs)
            except Exception as error:
                node.graph.erase_node(node)
                self._builder.failed.append(
                    (id(error), lambda: self._builder.add_operator(func, args, kwargs))
                )
                raise
            self._builder.add_result(node, result)
            self._builder.add_shared_writes(func, args, kwargs)
            if is_random:
                self._builder.note_draw()
            if _has_data_dependent_shape(func, args):
                self._builder.add_length(result)
        return result


class _Functions(TorchFunctionMode):
    """Sees what reaches no operator: values that leave for Python, and checks that fail."""

    def __init__(self, builder: _Builder) -> None:
        super().__init__()
        self._builder = builder

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        for tensor in _read_unseen(name, args, kwargs):
            self._builder.add_export(tensor)
            if name in _SHARES_MEMORY:
                self._builder.add_sharing(tensor)
        if name == "__set__" and getattr(func.__self__, "__name__", "") == "data":
            self._builder.nodes.redirect(*args)
        nodes = self._builder.result.graph.nodes
        count = len(nodes)
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self._builder.failed.append(
                (id(error), lambda: self._builder.add_function(func, args, kwargs))
            )
            raise
        if name in _TO_NUMBER and len(nodes) == count:
            # Within the constructor of a tensor, torch hides its operators from dispatch modes.
            self._builder.add_export(args[0])
        return result


def _read_unseen(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors whose values a function takes without an operator."""
    if name in _TO_PYTHON or (name == "__dlpack__" and not _is_within_torchs_from_dlpack()):
        return [args[0]]
    if name in _FROM_PYTHON:
        lists = [item for item in (*args, *kwargs.values()) if isinstance(item, list | tuple)]
        return list(reachable_tensors({"": lists}).values())
    if name not in _TAKES_LENGTHS:
        return []
    items = [item for position, item in enumerate(args) if position in _TAKES_LENGTHS[name]]
    items += [item for key, item in kwargs.items() if key not in ("input", "targets")]
    return [item for item in items if isinstance(item, Tensor) and not item.is_floating_point()]


def _is_within_torchs_from_dlpack() -> bool:
    return any(frame.f_code is from_dlpack.__code__ for frame in frames_from(sys._getframe()))


def _has_data_dependent_shape(func: Any, args: tuple[Any, ...]) -> bool:
    if func is torch.ops.aten.index.Tensor:
        return any(
            index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]
        )
    return torch.Tag.dynamic_output_shape in func.tags


class _Builder:
    def __init__(self, call: Replay, redactor: Redactor | None) -> None:
        self.failed: list[tuple[int, Callable[[], object]]] = []
        """The `id` of each exception that left a torch function, and how to add that function."""
        self.result = Graph()
        path = call.recording.log.site_of(call.rows[0]).path
        module = call.subject if isinstance(call.subject, nn.Module) else nn.Module()
        self._redactor, self._roots = redactor, {path or "self": module, **call.arguments.named()}
        self._learn_text({})
        self.nodes = Nodes(self.result, module, path, call.arguments, redactor)
        self._graph = self.result.graph
        self._paths = {id(part): name for name, part in module.named_modules(prefix=path)}
        self._shared: dict[int, Tensor] = {}
        """The tensors whose memory an array of the call's own sees, by `id`."""
        self._random = random_state()
        self._frame = id(sys._getframe(1))

    def add_operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> fx.Node:
        self.nodes.place = self._running_line()
        count = len(self.result.constants)
        arguments = self.nodes.lowered(args), self.nodes.lowered(kwargs)
        if func is torch.ops.aten.lift_fresh.default:
            # It is made of Python's numbers, and those that came from tensors are marked.
            del self.result.constants[count:]
        written = reachable_tensors({"": written_arguments(func, args, kwargs)}).values()
        storages = {storage_address(tensor) for tensor in written}
        for name, weight in self.result.weights.items() if storages else ():
            if storage_address(weight) in storages:
                self.result.written.add(name)
        return self.nodes.add(func, *arguments, name=func.overloadpacket.__name__)

    def add_result(self, node: fx.Node, result: object) -> None:
        if isinstance(result, Tensor):
            self.nodes.assign(result, node)
            node.meta["note"] = type_of(result)
        elif isinstance(result, list | tuple):
            for position, part in enumerate(result):
                if isinstance(part, Tensor):
                    name = f"{node.name}_part_{position}"
                    self.add_result(
                        self.nodes.add(operator.getitem, (node, position), name=name), part
                    )
        elif isinstance(result, int | float | complex):
            function = getattr(node.target, "__name__", "")
            if not function.startswith(_READS_METADATA):
                self._add_branch(node, result)

    def add_length(self, result: object) -> None:
        """Python may read a length that depends on values, and it is then fixed in the graph."""
        for tensor in list(reachable_tensors({"": result}).values())[:1]:
            self._add_branch(
                self.nodes.add(torch.numel, (self.nodes.lowered(tensor),)), tensor.numel()
            )

    def add_export(self, tensor: Tensor) -> None:
        """The call turns this tensor into Python or NumPy numbers."""
        self.nodes.place = self._running_line()
        with torch_private.no_function_modes(), torch_private.no_dispatch():
            recorded = tensor.detach().clone()
        constant = self.nodes.fetch("state", f"recorded_{len(self.result.state)}", recorded)
        exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
        equal = self.nodes.add(torch.allclose, (self.nodes.lowered(tensor), constant), exactly)
        self._add_branch(equal, True)

    def add_sharing(self, tensor: Tensor) -> None:
        self._shared[id(tensor)] = tensor

    def add_shared_writes(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """What an operator has written to such memory, Python can read as well."""
        written = (
            reachable_tensors({"": written_arguments(func, args, kwargs)}) if self._shared else {}
        )
        storages = set(map(storage_address, written.values()))
        for tensor in self._shared.values():
            if storage_address(tensor) in storages:
                self.add_export(tensor)

    def add_blind_spot(self, what: str) -> None:
        line = self._running_line()
        self.result.blind_spots.append(f"{what} ({line})" if line else what)

    def add_seeding(self) -> None:
        """If the call has set a default generator since its last draw, so does the graph."""
        for name, state in random_state().items():
            if type(state) is bytes and state != self._random.get(name):
                self.nodes.place, key = self._running_line(), f"random_{len(self.result.state)}"
                node = self.nodes.fetch("state", key, as_tensor(state))
                if name == "cpu":
                    self.nodes.add(torch.set_rng_state, (node,))
                else:
                    self.nodes.add(torch.get_device_module(name).set_rng_state, (node, name))

    def note_draw(self) -> None:
        self._random = random_state()

    def add_function(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        name = resolve_name(func) or ""
        arguments, keywords = self.nodes.lowered(args), self.nodes.lowered(kwargs)
        if name.startswith("torch.Tensor.") and not name.endswith("__get__"):
            node = self._graph.call_method(func.__name__, arguments, keywords)
            node.meta["place"] = self.nodes.place
        else:
            self.nodes.add(func, arguments, keywords)

    def finish(self, call: Replay, output: object, gradients: dict[str, Tensor]) -> None:
        self._learn_text({"output": output})
        if not isinstance(call.subject, nn.Module) and output is None:
            output = next(iter(outputs_of(call).values()), None)
        names = {id(tensor): name for name, tensor in reachable_tensors({"output": output}).items()}
        recorded = pytree.tensors_in(output)
        names |= {id(tensor): name for name, tensor in recorded.items()}
        names = {identity: self.nodes.public(name) for identity, name in names.items()}
        self.result.output_names = {name: names[id(tensor)] for name, tensor in recorded.items()}
        outputs = self.result.outputs

        def take_out(tensor: Tensor) -> Output:
            name = names.get(id(tensor), f"output.part_{len(outputs)}")
            outputs[name] = call.backup.rescue(tensor).detach()
            nodes[name] = self.nodes.lowered(tensor)
            return Output(name)

        nodes: dict[str, fx.Node] = {}
        modules = call.backup.altered_modules(output)
        try:
            self.result.template = freeze(output, take_out, math.inf, modules)
        except Exception as error:
            raise ReplayError(f"The call's result cannot be rebuilt: {error}.") from error
        for name, gradient in gradients.items():
            label = GRADIENT + self.nodes.public(name)
            outputs[label], nodes[label] = gradient, self.nodes.lowered(gradient)
        is_lone = isinstance(output, Tensor) and not gradients
        self._graph.output(nodes[names[id(output)]] if is_lone else nodes)

    def end_with(self, error: Exception) -> None:
        self._learn_text({})
        text = str(error) if self._redactor is None else self._redactor.text(str(error))
        self.result.error = message = f"{type(error).__name__}: {text}"
        adders = [add for identity, add in self.failed if identity == id(error)]
        self.failed.clear()
        if adders:
            adders[0]()
        else:
            self.nodes.place = "Python code raised this, and no operator:"
            self.nodes.add(fail, (message,))
        last = next(iter(reversed(self._graph.nodes)))
        last.meta["note"] = f"raised {type(error).__name__}"
        self._graph.output(None)

    def _learn_text(self, more: dict[str, object]) -> None:
        if self._redactor is not None:
            self._redactor.learn(self._roots | more)

    def _add_branch(self, node: fx.Node, recorded: object) -> None:
        check = self.nodes.add(as_recorded, (node, recorded), name="branch")
        check.meta["note"] = "data-dependent: the lines below follow the recorded path"

    def _running_line(self) -> str:
        """The innermost module, and the line of its code that is running."""
        if (node := torch_private.running_node()) is not None:
            return f"backward pass · {node.name()}"
        line = ""
        for frame in frames_from(sys._getframe()):
            if id(frame) == self._frame:
                break
            if not only_dispatches(file := frame.f_code.co_filename):
                line = f"{cell_label(file) or PurePath(file).name}:{frame.f_lineno}"
                if (path := self._paths.get(id(self_of(frame)))) is not None:
                    return f"{path} · {line}" if path else line
        return line
