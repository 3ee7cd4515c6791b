"""`Call.export()`: writes a program as a script and a safetensors file, both or neither.

The script needs nothing of ours or of the model's. It is also the commit record: it is put in place
first, and finds its tensors under their temporary name until they have been renamed too. Its second
line holds the checksums of both files, so that a later export replaces nobody's work.
"""

from __future__ import annotations

import os
import pprint
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracemodel import torch_private
from tracemodel.findings.messages import describe_backward
from tracemodel.findings.model import verdict_of
from tracemodel.formats import files
from tracemodel.formats.arrays import arrays_of, encode_arrays
from tracemodel.log.errors import ReplayError
from tracemodel.log.log import Log
from tracemodel.log.schema import LoopFault, Role
from tracemodel.log.store import copy_to_host
from tracemodel.log.wording import call_name
from tracemodel.measure.tensors import is_ordinary
from tracemodel.replay.graph import GRADIENT, as_recorded, fail, graph_of
from tracemodel.replay.modes import as_tensor, torch_random_state
from tracemodel.replay.nodes import Graph, Redactor
from tracemodel.replay.program import Program, checked_program, tensors_of
from tracemodel.replay.rerun import Replay, differing
from tracemodel.replay.snapshot import Recording
from tracemodel.replay.tensors import ALIGNMENT, storage_address
from tracemodel.replay.zoom import Backward, faults_within, is_call_within

_Groups = Mapping[str, Mapping[str, Tensor]]

_FIRST_LINE = b'"""A reproducer written by tracemodel. It needs only torch and safetensors."""\n'
_SEAL = "# Checksums of the lines below and of the tensors: {} {}\n"
_SEAL_PATTERN = re.compile(_SEAL.format(*["([0-9a-f]{16})"] * 2).encode())


class ExportError(OSError, ReplayError):
    """The file system refused. `errno` says how."""


def export(recording: Recording, row: int, path: str | os.PathLike[str]) -> Path:
    given = files.as_path(path)
    script = given if given.suffix == ".py" else given / "reproduce.py"
    try:
        _check_destination(script)
    except OSError as cause:
        raise _export_error(script, cause) from cause
    text, tensors, digest = _Reproducer(recording, row).contents()
    try:
        script.parent.mkdir(parents=True, exist_ok=True)
        with files.locked(script.parent):
            _write(script, text.encode(errors="backslashreplace"), tensors, digest)
    except OSError as cause:
        raise _export_error(script, cause) from cause
    return script


@dataclass
class _Claim:
    """What a reproducer says that it shows."""

    finding: str | None
    crash: str | None
    witnesses: list[str]
    """The results in which a NaN or Inf shows."""


class _Reproducer:
    def __init__(self, recording: Recording, row: int) -> None:
        self._recording, self._log, self._row = recording, recording.log, row
        self._redactor = Redactor()
        self._backward: Backward | None = None
        self._drawn: list[str] = []

    def contents(self) -> tuple[str, list[files.Bytes], str]:
        """The script, the pieces of the tensors' file, and their checksum."""
        program, caveat = self._program()
        _check_operators(program)
        outputs = _recorded_outputs(self._log, self._row, program, is_rounded=caveat is not None)
        groups = _tensor_groups(program, outputs)
        with torch_private.no_function_modes(), torch_private.no_dispatch():
            stored = {
                f"{group}/{name}": copy_to_host(tensor)
                for group, tensors in groups.items()
                for name, tensor in tensors.items()
            }
            pieces = encode_arrays(arrays_of(stored))
        digest, claim = files.checksum(pieces), self._claim(outputs)
        text = _script_of(program, groups, claim, digest, self._drawn)
        return text, pieces, digest

    def _program(self) -> tuple[Program, str | None]:
        """With the backward pass, if a NaN gradient was born in the call and that can run alone."""
        recording, row = self._recording, self._row
        if not all(fault.outside for fault in faults_within(self._log, row)):
            with suppress(ReplayError):
                return checked_program(recording, row, lambda call: self._graph(call, True))
        return checked_program(recording, row, lambda call: self._graph(call, False))

    def _graph(self, call: Replay, with_backward: bool) -> Graph:
        before = torch_random_state()
        # It is kept, since the graph would take a seed that is gone for the work of unseen code.
        self._backward = Backward(call) if with_backward else None
        graph = graph_of(call, self._redactor, self._backward)
        after = torch_random_state()
        self._drawn = [name for name, state in before.items() if after[name] != state]
        return graph

    def _claim(self, outputs: dict[str, Tensor]) -> _Claim:
        log, row = self._log, self._row
        causes = [
            cause
            for cause in verdict_of(log).findings
            # The call is only the nearest to a fault of the loop, and cannot repeat it.
            if is_call_within(log, cause.call, row) and not isinstance(cause.evidence, LoopFault)
        ]
        # The other lines of a message quote source code, which may spell out a key.
        messages = {cause.kind: cause.sentence for cause in reversed(causes)}
        spoiled = [name for name, tensor in outputs.items() if _is_non_finite(tensor)]
        gradients = [name for name in spoiled if name.startswith(GRADIENT)]
        failure, faults = log.failures.get(row), faults_within(log, row)
        if failure is not None and not failure.interrupt:
            # A fault that recurs at a later step is no finding of its own.
            message = messages.get("exception", f"The call raised {failure.type}.")
            claim = _Claim(message, failure.type, [])
        elif faults and "nonfinite" not in messages:
            claim = _Claim(describe_backward(log, faults[0])[0], None, gradients)
        elif "nonfinite" in messages:
            claim = _Claim(
                messages["nonfinite"], None, [name for name in spoiled if name not in gradients]
            )
        else:
            values = [log.values[value] for value in log.values_of(row, Role.OUTPUT).values()]
            if not any(value.nan > 0 or value.inf > value.negative_inf for value in values):
                return _Claim(None, None, [])
            claim = _Claim("The call's result holds NaN or Inf.", None, spoiled)
        calls = [row, *(cause.call for cause in causes), *(fault.call for fault in faults)]
        names = {call_name(log, call) for call in calls if "." in call_name(log, call)}
        claim.finding = self._redactor.text(str(claim.finding), names)
        return claim


def _check_operators(program: Program) -> None:
    for node in program._graph.graph.nodes:
        if getattr(node.target, "namespace", "aten") not in ("aten", "prims"):
            raise ReplayError(f"The call uses the operator {node.target}, which torch alone lacks.")


def _recorded_outputs(
    log: Log, row: int, program: Program, *, is_rounded: bool
) -> dict[str, Tensor]:
    """`is_rounded` if the call was found to differ from the recorded one by rounding alone."""
    error = program._graph.error
    failure, advice = log.failures.get(row), "Undo the change or trace again, then export."
    failure = None if failure is None or failure.interrupt else failure
    if failure is not None or error is not None:
        if failure is None or error is None or not error.startswith(failure.type + ":"):
            then, now = failure.type if failure else "a result", error or "a result"
            raise ReplayError(f"The call ended with {then}, and now ends with {now}. {advice}")
        return {}
    outputs = tensors_of(program)
    named = {name: outputs[own] for name, own in program._graph.output_names.items()}
    if (others := differing(log, row, Role.OUTPUT, named)) and not is_rounded:
        raise ReplayError(
            f"The call no longer gives the recorded {others[0]}: its weights or code have changed. "
            f"{advice}"
        )
    return outputs


def _tensor_groups(program: Program, outputs: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    graph, random = program._graph, program._random
    groups: dict[str, dict[str, Any]] = {
        "inputs": {graph.parameters[name]: tensor for name, tensor in graph.inputs.items()},
        "weights": graph.weights,
        "state": graph.state,
        "random": {
            name: as_tensor(state) for name, state in random.items() if type(state) is bytes
        },
        "recorded": outputs,
    }
    for tensors in groups.values():
        for name, tensor in tensors.items():
            if not (isinstance(tensor, Tensor) and is_ordinary(tensor)) or tensor.is_meta:
                raise ReplayError(f"{name} is no dense tensor, and a reproducer holds only those.")
    return groups


def _is_non_finite(tensor: Tensor) -> bool:
    with torch_private.no_function_modes(), torch_private.no_dispatch():
        return is_ordinary(tensor) and not bool(tensor.isfinite().all())


class _Seal(NamedTuple):
    """What the checksums in a script of ours say."""

    is_intact: bool
    tensors: str


def _write(script: Path, text: bytes, tensors: list[files.Bytes], digest: str) -> None:
    _settle(script)
    _check_destination(script)
    seal = _SEAL.format(files.checksum([text]), digest).encode()
    new_script, new_tensors = _temporary(script, "script"), _temporary(script, digest)
    try:
        for new, chunks, old in (
            (new_tensors, tensors, script.with_suffix(".safetensors")),
            (new_script, [_FIRST_LINE, seal, text], script),
        ):
            # The script in place may be this very one, and must never find half a file.
            partial = _temporary(script, "writing")
            files.write_durably(partial, chunks)
            with suppress(OSError):
                shutil.copymode(old, partial)
            partial.replace(new)
        files.sync(script.parent)
        new_script.replace(script)
        files.sync(script.parent)
    finally:
        try:
            _settle(script)
        finally:
            # Once more, in case an interrupt cut the first attempt short.
            _settle(script)


def _settle(script: Path) -> None:
    """Finish an export whose script is in place, and remove what any other has left."""
    if (seal := _seal_of(script)) and (waiting := _temporary(script, seal.tensors)).exists():
        waiting.replace(script.with_suffix(".safetensors"))
        files.sync(script.parent)
    ours = re.compile(rf"\.{re.escape(script.stem)}\.(script|writing|[0-9a-f]{{16}})\.part")
    for name in filter(ours.fullmatch, os.listdir(script.parent)):
        script.with_name(name).unlink(missing_ok=True)


def _temporary(script: Path, label: str) -> Path:
    return script.with_name(f".{script.stem}.{label}.part")


def _seal_of(script: Path) -> _Seal | None:
    if not script.is_file():
        return None
    with script.open("rb") as file:
        if file.readline(len(_FIRST_LINE)) != _FIRST_LINE:
            return None
        if (match := _SEAL_PATTERN.fullmatch(file.readline(2 * len(_SEAL)))) is None:
            return None
        return _Seal(files.checksum(file) == match[1].decode(), match[2].decode())


def _check_destination(script: Path) -> None:
    tensors, seal = script.with_suffix(".safetensors"), _seal_of(script)
    for file in (script, tensors):
        if file.is_symlink():
            raise _refusal(file, "is a link")
        if file.exists() and (seal is None or not file.is_file()):
            raise _refusal(
                file, "exists and is no reproducer, or one that has no checksum to show it unedited"
            )
    if seal is None:
        return
    if not seal.is_intact:
        raise _refusal(script, "was edited since it was exported")
    is_settled = tensors.exists() and not _temporary(script, seal.tensors).exists()
    if is_settled and files.file_checksum(tensors) != seal.tensors:
        raise _refusal(tensors, f"is not the file that was exported with {script.name}")


def _refusal(file: Path, cause: str) -> ReplayError:
    return ReplayError(
        f"{file} {cause}, so it is left as it is. Delete it, or choose another path."
    )


def _export_error(script: Path, cause: OSError) -> ExportError:
    error = ExportError(f"The reproducer could not be written to {script}: {cause}")
    error.errno = cause.errno
    return error


def _script_of(
    program: Program, groups: _Groups, claim: _Claim, digest: str, drawn: list[str]
) -> str:
    """`digest` is that of the tensors' file."""
    nodes = program._graph.graph.nodes
    targets = {node.target for node in nodes}
    needs_stand_ins = any(
        name in _CUDA_ONLY or (name in _WIDENING and node.args[2])
        for node in nodes
        if (name := getattr(node.target, "__name__", ""))
    )
    helpers = (
        (_AS_RECORDED, as_recorded in targets),
        (_FAIL, fail in targets),
        (_CPU_OPERATORS, needs_stand_ins),
    )
    return _SCRIPT.substitute(
        version=repr(str(torch.__version__)),
        finding=repr(claim.finding and claim.finding.replace("…", "...")),
        crash=repr(claim.crash),
        witnesses=repr(claim.witnesses),
        quotes=fail in targets,
        source=program.source,
        helpers="".join(text for text, is_needed in helpers if is_needed),
        layouts=pprint.pformat(_layouts(groups), width=200, sort_dicts=False),
        drawn=repr(drawn),
        digest=digest,
        default_dtype=program._modes.default_dtype,
        inference=program._modes.inference,
        grad=program._modes.grad,
    )


def _layouts(groups: _Groups) -> dict[str, dict[str, tuple[object, ...]]]:
    """Tensors that share memory get one storage, which begins near the first of them."""
    starts: dict[int, int] = {}
    for tensor in (tensor for tensors in groups.values() for tensor in tensors.values()):
        start = int(tensor.storage_offset()) * tensor.itemsize // ALIGNMENT * ALIGNMENT
        starts[storage_address(tensor)] = min(start, starts.get(storage_address(tensor), start))
    numbers = {storage: number for number, storage in enumerate(starts)}

    def layout(one: Tensor) -> tuple[object, ...]:
        storage = storage_address(one)
        offset = one.storage_offset() - starts[storage] // one.itemsize
        return one.dtype, str(one.device), tuple(one.shape), one.stride(), numbers[storage], offset

    return {
        group: {name: layout(tensor) for name, tensor in tensors.items()}
        for group, tensors in groups.items()
    }


_SCRIPT = Template('''
from math import inf, isclose, nan
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file

aten = torch.ops.aten
RECORDED_WITH = $version
FINDING = $finding
# What shows the finding: the type of an exception, or the results that hold NaN or Inf.
CRASH = $crash
WITNESSES = $witnesses


$source

# The dtype, device, shape, strides, storage and offset of each tensor in the file.
LAYOUTS = $layouts
# The generators that the call draws random numbers from.
DRAWN = $drawn
MISSING = set()


def device(*args, **kwargs):
    """The recorded device, or the CPU if this machine does not have it."""
    wanted = torch.device(*args, **kwargs)
    kind = getattr(torch, wanted.type, None)
    count = kind.device_count() if hasattr(kind, "is_available") and kind.is_available() else 0
    if (wanted.index or 0) < count or wanted.type == "meta":
        return wanted
    if str(wanted) not in MISSING:
        print(f"This machine has no {wanted}, so the call runs on the CPU.")
        MISSING.add(str(wanted))
    return torch.empty(0).device

$helpers
def read_tensors():
    script = Path(__file__)
    # An export that was killed in its last moment leaves the tensors under this name.
    unfinished = script.with_name(f".{script.stem}.$digest.part")
    return load_file(unfinished if unfinished.exists() else script.with_suffix(".safetensors"))


def load(stored, group, storages):
    tensors = {}
    for name, (dtype, place, shape, strides, storage, offset) in LAYOUTS[group].items():
        values = stored[f"{group}/{name}"]
        if values.dtype != dtype:
            values = values.view(dtype).squeeze(-1)
        blank = torch.empty(0, dtype=dtype, device=device(place))
        memory = storages.setdefault(storage, blank.untyped_storage())
        tensors[name] = blank.set_(memory, offset, shape, strides)
        once = tuple(slice(None) if step else slice(1) for step in strides)
        tensors[name][once] = values[once]
    return tensors


def bits(tensor):
    return tensor.detach().resolve_conj().contiguous().reshape(-1).view(torch.uint8)


def non_finite(tensor):
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    tensor = tensor.float() if tensor.itemsize == 1 else tensor
    counts = {"NaN": tensor.isnan(), "Inf": tensor == inf, "-Inf": tensor == -inf}
    return {kind: int(found.sum()) for kind, found in counts.items() if found.any()}


def report_crash(error):
    kind = str(error).partition(":")[0] if $quotes else type(error).__name__
    if isinstance(error, NotImplementedError) and MISSING and kind != CRASH:
        print("Not reproduced: the CPU lacks a kernel that the call needs.")
    elif kind == CRASH and $quotes:
        print(f"Reproduced up to where Python code raised {CRASH}, which this script only quotes.")
    elif kind == CRASH:
        print(f"Reproduced: the call raises {CRASH}.")
    else:
        print(f"Not reproduced: this run raises {type(error).__name__}, unlike the recorded one.")


def report_values(result, recorded):
    for name, tensor in result.items():
        if counts := [f"{count:,} {kind}" for kind, count in non_finite(tensor).items()]:
            print(f"{name!r} holds {' and '.join(counts)}.")
    if any(set(non_finite(recorded[name])) <= set(non_finite(result[name])) for name in WITNESSES):
        print("Reproduced: the NaN or Inf is in this run too.")
    elif WITNESSES:
        print("Not reproduced: the NaN or Inf is not in this run.")
    elif FINDING:
        print("No result of this call alone shows the finding, so it cannot be checked here.")


def compare(name, actual, expected):
    tolerance = {}
    if MISSING and (expected.is_floating_point() or expected.is_complex()):
        # Another device rounds otherwise, and CUDA may have used TF32.
        finite = expected[expected.abs() < 1e9].abs()
        tolerance = {"rtol": 2e-2, "atol": 2e-2 * float(finite.max()) if finite.numel() else 0}
    torch.testing.assert_close(actual.detach(), expected, equal_nan=True, **tolerance)
    is_same = torch.equal(bits(actual), bits(expected))
    print(f"{name!r} matches the recording", "bit for bit." if is_same else "within rounding.")


def main():
    print(f"Recorded with torch {RECORDED_WITH}, running with {torch.__version__}.")
    if FINDING:
        print("Finding:", FINDING.encode("ascii", "backslashreplace").decode())
    stored, storages = read_tensors(), {}
    inputs, weights, state = (load(stored, key, storages) for key in ("inputs", "weights", "state"))
    recorded = load(stored, "recorded", {})
    for name, random in load(stored, "random", {}).items():
        if name == "cpu":
            torch.set_rng_state(random)
        elif device(name).type != "cpu":
            torch.get_device_module(name).set_rng_state(random, name)
    torch.set_default_dtype($default_dtype)
    try:
        with torch.inference_mode($inference), torch.set_grad_enabled($grad):
            result = forward(**inputs, weights=weights, state=state)
    except Exception as error:
        report_crash(error)
        raise
    if CRASH:
        raise SystemExit("Not reproduced: the recorded call crashed, and this run did not.")
    result = result if isinstance(result, dict) else {"output": result}
    report_values(result, recorded)
    if MISSING.intersection(DRAWN):
        raise SystemExit("The CPU draws other random numbers, so the result cannot be compared.")
    for name, expected in recorded.items():
        compare(name, result[name], expected)


if __name__ == "__main__":
    main()
''')

_AS_RECORDED = '''
def as_recorded(value, recorded):
    """The lines after this one hold only the recorded path."""
    are_floats = isinstance(value, float) and isinstance(recorded, float)
    is_close = are_floats and isclose(value, recorded, rel_tol=2e-2 if MISSING else 1e-6)
    if repr(value) != repr(recorded) and not is_close:
        raise RuntimeError(f"This script is the path for {recorded!r}, and the run has {value!r}.")

'''
_FAIL = """
def fail(message):
    raise RuntimeError(message)

"""
_CPU_OPERATORS = '''
def attention(query, key, value, mask, dropout, is_causal, scale):
    is_grouped = query.size(1) != key.size(1)
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=is_grouped
    )
    return output, *[torch.empty(0)] * 8


class Operators:
    """`torch.ops.aten`, which on the CPU has stand-ins for the kernels that only CUDA has."""

    def _scaled_dot_product_flash_attention(
        q, k, v, dropout=0.0, is_causal=False, debug=False, *, scale=None
    ):
        return attention(q, k, v, None, dropout, is_causal, scale)

    def _scaled_dot_product_efficient_attention(
        q, k, v, mask, _, dropout=0.0, is_causal=False, debug=False, *, scale=None
    ):
        return attention(q, k, v, mask, dropout, is_causal, scale)

    _scaled_dot_product_cudnn_attention = _scaled_dot_product_efficient_attention

    def cudnn_batch_norm(*args):
        return *torch.native_batch_norm(*args), torch.empty(0, dtype=torch.uint8)

    def _softmax(x, axis, half_to_float):
        return (x.float() if half_to_float else x).softmax(axis)

    def _log_softmax(x, axis, half_to_float):
        return (x.float() if half_to_float else x).log_softmax(axis)

    def __getattribute__(self, name):
        if MISSING and name in vars(Operators):
            return SimpleNamespace(default=vars(Operators)[name])
        return getattr(torch.ops.aten, name)


aten = Operators()

'''
_CUDA_ONLY = (
    *(f"_scaled_dot_product_{kind}_attention.default" for kind in ("flash", "efficient", "cudnn")),
    "cudnn_batch_norm.default",
)
_WIDENING = ("_softmax.default", "_log_softmax.default")
