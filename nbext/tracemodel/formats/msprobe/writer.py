"""Writes a log as a dump that msprobe's own tools accept.

Each `step{N}/rank{R}/` has `dump.json`, `stack.json`, `construct.json` and the kept tensors. It
differs from a dump of msprobe's own where a trace holds something else:

- The `output` of a backward entry is empty, unless NaN or Inf was born in an operator of one input.
- A gradient's `requires_grad` is false, also under `create_graph=True`.
- A `Functional` entry has its arguments as torch passes them on, with defaults and some by keyword.
- Views, casts and creation operators are included, as with `risk_level="ALL"`.
"""

from __future__ import annotations

import io
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tracemodel.formats import exports, files, runs
from tracemodel.formats.checks import Damage
from tracemodel.formats.dumps import map_leaves
from tracemodel.formats.exports import Slot, Stage
from tracemodel.formats.msprobe.entries import (
    describe_plain,
    describe_sharding,
    describe_statistics,
)
from tracemodel.formats.msprobe.folders import TENSOR_FOLDER, dumps_at, dumps_in_place
from tracemodel.formats.msprobe.names import Name, operator_name
from tracemodel.formats.msprobe.nesting import describe_frame
from tracemodel.log.index import is_integral
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, Role, Site
from tracemodel.log.wording import progress

_OUR_MARK = b'{\n "producer": "tracemodel"'


def write(logs: Sequence[Log], folder: Path) -> None:
    """Replaces these ranks of a dump that we wrote earlier, but never one of msprobe's."""

    def earlier_files(log: Log) -> list[Path]:
        own = (dump for dump in dumps_in_place(folder) if dump.rank == log.rank)
        return [file for dump in own for file in dump.files.values()]

    _refuse_other_dumps(folder)
    for log in logs:
        if not len(log.calls):
            _refuse_to_displace(folder, log)
    exports.export(logs, folder, _write_steps, earlier_files)


def _refuse_other_dumps(folder: Path) -> None:
    """Those of other ranks count too, as they would be read together with ours."""
    for dump in dumps_in_place(folder):
        file = dump.files.get("dump")
        is_in_step_folder = dump.folder.parent.parent == folder.absolute()
        is_placed_as_ours = is_in_step_folder and dump.folder.name.startswith("rank")
        if not is_placed_as_ours or (file is not None and _lacks_our_mark(file)):
            raise exports.not_ours(file or min(dump.files.values()))


def _refuse_to_displace(folder: Path, log: Log) -> None:
    """`load` would leave out the ranks of another job from then on."""
    save = runs.describe_save(log, folder)
    for dump in dumps_at(folder):
        earlier = exports.receipt_in(dump.folder / "dump.json")
        if earlier and earlier.calls and not earlier.shares_job(save):
            raise runs.NoCallsError(folder)


def _lacks_our_mark(file: Path) -> bool:
    try:
        files.regular_size(file)
        with file.open("rb") as stream:
            return not stream.read(100).startswith(_OUR_MARK)
    except FileNotFoundError:
        # Another rank is replacing its own.
        return False
    except Damage:
        return True


def _write_steps(stage: Stage) -> None:
    steps = defaultdict(list)
    for call, step in enumerate(stage.log.calls.column("step").tolist()):
        steps[step].append(call)
    has_tensors = bool(stage.log.store.kept())
    for step, calls in progress(steps.items() or [(0, [])], len(steps), "Saving"):
        _StepWriter(stage, step, calls).write(has_tensors)


class _StepWriter:
    def __init__(self, stage: Stage, step: int, calls: list[int]) -> None:
        self._log = stage.log
        self._stage = stage
        self._folder = f"step{step}/rank{stage.log.rank}"
        self._names = _name_calls(stage.log, calls)
        self._data: dict[str, Any] = {}
        self._construct: dict[str, str | None] = {}

    def write(self, has_tensors: bool) -> None:
        order = _in_order_of_return(self._log, list(self._names))
        for call in order:
            self._add_forward(call)
        for call in reversed(self._names):
            self._add_backward(call)
        kinds = {name.is_module for name in self._names.values()}
        level = "mix" if len(kinds) == 2 else "L1" if False in kinds else "L0"
        # msprobe leaves construct.json empty when it records no modules.
        construct = {} if level == "L1" else self._construct
        for stem, document in (("stack", self._stacks(order)), ("construct", construct)):
            self._stage.add_json(self._folder, stem, ".json", document, indent=1)
        tensors = self._stage.path.parent.absolute() / self._folder / TENSOR_FOLDER
        dump = {
            "producer": "tracemodel",
            "task": "tensor" if has_tensors else "statistics",
            "level": level,
            "framework": "pytorch",
            "dump_data_dir": str(tensors) if has_tensors else None,
            "data": self._data,
        }
        self._stage.seal(self._folder, "dump", ".json", dump, indent=1)

    def _stacks(self, calls: list[int]) -> dict[str, Any]:
        """`stack.json` in its newer form."""
        log, groups = self._log, defaultdict(list)
        for call in calls:
            frames = tuple(map(log.quotable, log.frames_of(log.calls[call].stack)))
            groups[frames].append(str(self._names[call]))
        return {
            str(number): [names, list(map(describe_frame, frames))]
            for number, (frames, names) in enumerate(groups.items())
        }

    def _add_forward(self, call: int) -> None:
        name = self._names[call]
        args, kwargs = exports.inputs_of(self._log, call)
        entry = {
            "input_args": self._describe(args, f"{name}.input"),
            "input_kwargs": self._describe(kwargs, f"{name}.kwargs"),
        }
        if (outputs := _outputs(self._log, call)) is not None:
            entry["output"] = self._describe(outputs, f"{name}.output")
        if name.is_module:
            entry["parameters"] = self._describe(_parameters(self._log, call), f"{name}.parameters")
        self._add(call, "forward", entry)

    def _add_backward(self, call: int) -> None:
        log = self._log
        if not log.slots_of(call, Role.GRAD):
            return
        self._add_parameter_gradients(call)
        name = self._names[call].in_phase("backward")
        incoming = [_gradient(log, item) for item in _outputs(log, call) or []]
        if any(incoming):
            entry = {
                "input": self._describe(incoming, f"{name}.input"),
                "output": self._made(call, name),
            }
            self._add(call, "backward", entry)

    def _made(self, call: int, name: Name) -> list[Any]:
        """A live trace has the gradient that a call made only if NaN or Inf was born in it."""
        log = self._log
        produced = [_gradient(log, item) for item in exports.inputs_of(log, call)[0]]
        if any(produced):
            return list(self._describe(produced, f"{name}.output"))
        faults = [
            fault for fault in log.backward_faults if fault.call == call and not fault.outside
        ]
        if faults and not name.is_module and len(log.slots_of(call, Role.INPUT)) == 1:
            return [self._describe_tensor(faults[0].value, f"{name}.output.0", False)]
        return []

    def _add_parameter_gradients(self, call: int) -> None:
        name = self._names[call].in_phase("parameters_grad")
        gradients = {
            parameter: [self._describe(gradient, f"{name}.{parameter}")]
            for parameter, slot in _parameters(self._log, call).items()
            # Every call of a module holds the same sum over all of them.
            if name.number == 0 and (gradient := _gradient(self._log, slot)) is not None
        }
        if gradients:
            self._data[str(name)] = gradients

    def _add(self, call: int, phase: str, entry: dict[str, Any]) -> None:
        text = str(self._names[call].in_phase(phase))
        parent = self._names.get(self._log.calls[call].parent)
        self._data[text] = entry
        self._construct[text] = None if parent is None else str(parent.in_phase(phase))

    def _describe(self, item: Any, name: str) -> Any:
        """The same nesting, with an entry for each leaf. Kept tensors get files named by `name`."""

        def describe(leaf: Any, keys: tuple[Any, ...]) -> Any:
            if not isinstance(leaf, Slot):
                return None if leaf is None else describe_plain(leaf)
            value, stem = self._log.slots[leaf.row].value, ".".join(map(str, (name, *keys)))
            return self._describe_tensor(value, stem, _requires_grad(self._log, leaf.row))

        return map_leaves(describe, item)

    def _describe_tensor(self, value: int, name: str, requires_grad: bool | None) -> dict[str, Any]:
        signature = self._log.signature_of(value)
        entry = {
            "type": "torch.Tensor",
            "dtype": f"torch.{signature.dtype}",
            "shape": None if None in (signature.shape or ()) else signature.shape,
            **describe_statistics(self._log, value),
            **({"md5": self._log.checksums[value]} if value in self._log.checksums else {}),
            **({} if requires_grad is None else {"requires_grad": requires_grad}),
            **({} if signature.sharding is None else describe_sharding(signature.sharding)),
        }
        if (tensor := exports.dense_tensor(self._log, value)) is not None:
            # Given a path, torch would report a full disk as a RuntimeError.
            data = io.BytesIO()
            torch.save(tensor, data)
            folder = f"{self._folder}/{TENSOR_FOLDER}"
            entry["data_name"] = self._stage.add(folder, name, ".pt", data.getbuffer())
        return entry


def _name_calls(log: Log, calls: list[int]) -> dict[int, Name]:
    """As in msprobe, a model has no entry of its own, and several models are numbered."""
    parts = (site for site in log.sites if site.kind == "module" and site.path)
    models = list(dict.fromkeys(site.model for site in parts))
    names, counts = {}, Counter[Name]()
    for call in calls:
        site = log.site_of(call)
        if site.kind == "op" or site.path or site.model not in models:
            name = operator_name(site) if site.kind == "op" else _module_name(site, models)
            names[call] = name._replace(number=counts[name])
            counts[name] += 1
    return names


def _module_name(site: Site, models: list[str]) -> Name:
    prefix = f"{models.index(site.model)}." if len(models) > 1 and site.path else ""
    return Name("Module", prefix + site.path, site.type or "Module", None)


def _in_order_of_return(log: Log, calls: list[int]) -> list[int]:
    """Children before their parents."""
    ends = {call: call for call in calls}
    for call in reversed(calls):
        if (parent := log.calls[call].parent) in ends:
            ends[parent] = max(ends[parent], ends[call])
    return sorted(calls, key=lambda call: (ends[call], -call))


def _outputs(log: Log, call: int) -> list[Any] | None:
    output = exports.output_of(log, call)
    return output if output is None or isinstance(output, list) else [output]


def _parameters(log: Log, call: int) -> dict[str, Slot]:
    slots = log.slots_of(call, Role.PARAMETER)
    return {log.names[log.slots[slot].name]: Slot(slot) for slot in slots}


def _gradient(log: Log, item: object) -> Slot | None:
    slot = log.grad_of(item.row) if isinstance(item, Slot) else NONE
    return None if slot == NONE else Slot(slot)


def _requires_grad(log: Log, slot: int) -> bool | None:
    """Where the log does not say, as in an older file, the tensor's kind or gradient may."""
    row = log.slots[slot]
    if row.requires_grad != NONE:
        return bool(row.requires_grad)
    if row.role == Role.GRAD or is_integral(log.signature_of(row.value).dtype):
        return False
    return True if log.grad_of(slot) != NONE else None
