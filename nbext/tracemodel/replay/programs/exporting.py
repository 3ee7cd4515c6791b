"""Writes a call as a script and a safetensors file that need nothing of ours or of the model's."""

from __future__ import annotations

import inspect
import os
import pprint
from pathlib import Path
from string import Template
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from tracemodel.capture import elements, torch_private
from tracemodel.log.errors import ReplayError
from tracemodel.log.packing import copy_to_host, storable
from tracemodel.log.rows import Role
from tracemodel.replay import rerun
from tracemodel.replay.modes import as_tensor
from tracemodel.replay.programs.graph import as_recorded, fail
from tracemodel.replay.programs.program import Program, program_of, tensors_of
from tracemodel.replay.reaching import storage_of
from tracemodel.replay.recording import Recording
from tracemodel.replay.tensors import ALIGNMENT

_FIRST_LINE = '"""A reproducer written by tracemodel. It needs only torch and safetensors."""\n'
_SCRIPT = Template("""
import warnings
from math import inf, nan
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import device

aten = torch.ops.aten
RECORDED_WITH = $version


$source

$helpers# The dtype, device, shape, strides, storage and offset of each tensor in the file.
LAYOUTS = $layouts


def load(group, storages):
    stored, tensors = load_file(Path(__file__).with_suffix(".safetensors")), {}
    for name, (dtype, place, shape, strides, storage, offset) in LAYOUTS[group].items():
        values = stored[f"{group}/{name}"]
        if values.dtype != dtype:
            values = values.view(dtype).squeeze(-1)
        blank = torch.empty(0, dtype=dtype, device=place)
        memory = storages.setdefault(storage, blank.untyped_storage())
        tensors[name] = blank.set_(memory, offset, shape, strides)
        once = tuple(slice(None) if step else slice(1) for step in strides)
        tensors[name][once] = values[once]
    return tensors


def bits(tensor):
    return tensor.detach().resolve_conj().contiguous().reshape(-1).view(torch.uint8)


def main():
    print(f"Recorded with torch {RECORDED_WITH}, running with {torch.__version__}.")
    storages = {}
    inputs, weights, state = (load(group, storages) for group in ("inputs", "weights", "state"))
    recorded = load("recorded", {})
    for name, random in load("random", {}).items():
        torch.set_rng_state(random) if name == "cpu" else torch.cuda.set_rng_state(random, name)
    torch.set_default_dtype($default_dtype)
    with torch.inference_mode($inference), torch.set_grad_enabled($grad):
        result = forward(**inputs, weights=weights, state=state)
    if $crashed:
        raise SystemExit("The recorded call crashed, and this run did not.")
    result = result if isinstance(result, dict) else {"output": result}
    for name, expected in recorded.items():
        torch.testing.assert_close(result[name].detach(), expected, equal_nan=True)
        is_same = torch.equal(bits(result[name]), bits(expected))
        print(f"{name!r} matches the recording", "bit for bit." if is_same else "within rounding.")


if __name__ == "__main__":
    main()
""")


def export(recording: Recording, row: int, path: str | os.PathLike[str]) -> Path:
    given = Path(path).expanduser()
    script = given if given.suffix == ".py" else given / "reproduce.py"
    _check_destination(script)
    program = program_of(recording, row)
    _check_operators(program)
    groups = _tensor_groups(program, _recorded_outputs(recording, row, program))
    with torch_private.without_function_modes(), torch_private.out_of_sight():
        stored = {
            f"{group}/{name}": storable(copy_to_host(tensor))
            for group, tensors in groups.items()
            for name, tensor in tensors.items()
        }
    script.parent.mkdir(parents=True, exist_ok=True)
    script.write_text(_script_of(program, groups), encoding="utf-8")
    save_file(stored, script.with_suffix(".safetensors"))
    return script


def _check_destination(script: Path) -> None:
    if script.is_file():
        with script.open(encoding="utf-8", errors="replace") as file:
            if file.readline(len(_FIRST_LINE)) == _FIRST_LINE:
                return
    for file_name in (script, script.with_suffix(".safetensors")):
        if os.path.lexists(file_name):
            raise ReplayError(f"{file_name} exists and is no reproducer. Choose another path.")


def _check_operators(program: Program) -> None:
    for node in program._graphed.graph.nodes:
        if getattr(node.target, "namespace", "aten") not in ("aten", "prims"):
            raise ReplayError(f"The call uses the operator {node.target}, which torch alone lacks.")


def _recorded_outputs(recording: Recording, row: int, program: Program) -> dict[str, Tensor]:
    log, error = recording.log, program._graphed.error
    failure, advice = log.failures.get(row), "Undo the change or trace again, then export."
    failure = None if failure is None or failure.interrupt else failure
    if failure is not None or error is not None:
        if failure is None or error is None or not error.startswith(failure.type + ":"):
            then, now = failure.type if failure else "a result", error or "a result"
            raise ReplayError(f"The call ended with {then}, and now ends with {now}. {advice}")
        return {}
    outputs = tensors_of(program)
    for name, value in log.values_of(row, Role.OUTPUT).items():
        if not any(rerun.is_value(log, value, one, unread=True) for one in outputs.values()):
            raise ReplayError(
                f"The call no longer gives the recorded {name}: its weights or code have changed, "
                f"or it is not deterministic. {advice}"
            )
    return outputs


def _tensor_groups(program: Program, outputs: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    graphed, random = program._graphed, program._random
    groups: dict[str, dict[str, Any]] = {
        "inputs": {graphed.parameters[name]: one for name, one in graphed.inputs.items()},
        "weights": graphed.weights,
        "state": graphed.state,
        "random": {name: as_tensor(one) for name, one in random.items() if type(one) is bytes},
        "recorded": outputs,
    }
    for tensors in groups.values():
        for name, one in tensors.items():
            if not (isinstance(one, Tensor) and elements.is_ordinary(one)) or one.is_meta:
                raise ReplayError(f"{name} is no dense tensor, and a reproducer holds only those.")
    return groups


def _layouts(groups: dict[str, dict[str, Tensor]]) -> dict[str, dict[str, tuple[object, ...]]]:
    """Tensors that share memory get one storage, which begins near the first of them."""
    starts: dict[int, int] = {}
    for one in (one for tensors in groups.values() for one in tensors.values()):
        start = int(one.storage_offset()) * one.itemsize // ALIGNMENT * ALIGNMENT
        starts[storage_of(one)] = min(start, starts.get(storage_of(one), start))
    numbers = {storage: number for number, storage in enumerate(starts)}

    def layout(one: Tensor) -> tuple[object, ...]:
        storage = storage_of(one)
        offset = one.storage_offset() - starts[storage] // one.itemsize
        return one.dtype, str(one.device), tuple(one.shape), one.stride(), numbers[storage], offset

    return {
        group: {name: layout(one) for name, one in tensors.items()}
        for group, tensors in groups.items()
    }


def _script_of(program: Program, groups: dict[str, dict[str, Tensor]]) -> str:
    targets = {node.target for node in program._graphed.graph.nodes}
    helpers = [one for one in (as_recorded, fail) if one in targets]
    return _FIRST_LINE + _SCRIPT.substitute(
        version=repr(str(torch.__version__)),
        source=program.source,
        helpers="".join(inspect.getsource(one) + "\n\n" for one in helpers),
        layouts=pprint.pformat(_layouts(groups), width=200, sort_dicts=False),
        default_dtype=program._modes.default_dtype,
        inference=program._modes.inference,
        grad=program._modes.grad,
        crashed=program._graphed.error is not None,
    )
