"""What `dump.json` says of one tensor or other value, to read it and to write it."""

from __future__ import annotations

import ast
import math
import pickle
import re
from pathlib import Path
from typing import Any

import torch

from tracemodel.formats import dumps
from tracemodel.formats.checks import Damage, expect
from tracemodel.formats.dumps import DumpedTensor
from tracemodel.log.index import is_integral
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, Sharding, Summary

_STATISTICS = {"max": "Max", "min": "Min", "mean": "Mean", "norm": "Norm"}
_FINITE_EXTREMES = {"max": "Max_except_inf_nan", "min": "Min_except_inf_nan"}
_NOT_NUMBERS = re.compile(r"[<>|=]?[USO][0-9]*$|object$|StringDType")
"""NumPy's dtypes of text. Such an array is no tensor, and msprobe saves it as `.npy`."""
_DEVICE = re.compile(r"device\(type='(\w+)'(?:, index=(\d+))?\)")
_PLACEMENT = re.compile(r"(\w+)\((.*)\)")


def parse_leaf(folder: Path, item: Any, _: object) -> DumpedTensor | str:
    """Anything but a tensor becomes its repr."""
    if not isinstance(item, dict):
        return repr(item)
    if item.get("type") == "numpy.ndarray" and _NOT_NUMBERS.match(str(item.get("dtype"))):
        return f"ndarray(dtype={item['dtype']}, shape={item.get('shape')})"
    if "shape" in item or "Max" in item:
        return _parse_tensor(item, folder)
    # An empty object is what msprobe writes for a type that it does not know.
    return _parse_plain(item) if item else "…"


def _parse_tensor(entry: dict[str, Any], folder: Path) -> DumpedTensor:
    shape, requires_grad = entry.get("shape"), entry.get("requires_grad")
    signature = dumps.signature_from(
        None if shape is None else expect(shape, list, "a tensor's shape"),
        expect(entry.get("dtype"), str, "a tensor's dtype"),
    )
    checksum = entry.get("md5")
    if shape == [] and "Max" not in entry and (number := _scalar_in(checksum)) is not None:
        entry, checksum = entry | dict.fromkeys(("Max", "Min", "Mean"), number), None
    dumped = DumpedTensor(
        signature,
        _parse_summary(entry, signature.dtype),
        requires_grad if isinstance(requires_grad, bool) else NONE,
        checksum=checksum if isinstance(checksum, str) else "",
    )
    name = expect(entry.get("data_name") or "", str, "a tensor's data_name")
    return dumped.with_file(dumps.file_within(folder, name), _load_tensor) if name else dumped


def _scalar_in(checksum: object) -> float | None:
    """With `summary_mode="xor"`, a tensor without axes stands in the place of its checksum."""
    if isinstance(checksum, str) and re.fullmatch("0x[0-9a-f]{16}", checksum):
        return int.from_bytes(bytes.fromhex(checksum[2:]), "big", signed=True)
    return checksum if isinstance(checksum, float) else None


def _parse_summary(entry: dict[str, Any], dtype: str) -> Summary:
    plain = _parse_numbers(entry, _STATISTICS)
    if dtype.startswith("complex"):
        # msprobe describes the magnitudes, of which our summary has only the norm.
        counts = dumps.summary_from(plain, dtype)
        return Summary(norm=counts.norm, nan=counts.nan, inf=counts.inf)
    summary, finite = dumps.summary_from(plain, dtype), _parse_numbers(entry, _FINITE_EXTREMES)
    if len(finite) == 2 and all(map(math.isfinite, finite.values())):
        return summary._replace(min=finite["min"], max=finite["max"])
    return summary


def _parse_numbers(entry: dict[str, Any], keys: dict[str, str]) -> dict[str, float]:
    numbers = {}
    for name, key in keys.items():
        if entry.get(key) is None:
            continue
        try:
            # Tools that insist on strict JSON turn a bare NaN into a string.
            numbers[name] = float(entry[key])
        except (OverflowError, TypeError, ValueError):
            raise Damage(f"{key} should be a number, but is {str(entry[key])[:40]!r}") from None
    return numbers


def _parse_plain(entry: dict[str, Any]) -> str:
    kind, value = entry["type"], entry.get("value")
    if kind == "torch.ProcessGroup":
        return f"ProcessGroup(ranks={entry.get('group_ranks')})"
    if kind == "slice" and isinstance(value, list):
        return f"slice({', '.join(map(str, value))})"
    if kind == "torch.Size":
        return f"torch.Size({value})"
    if "value" not in entry:
        return f"{kind}(…)"
    return repr(value) if kind == "str" else str(value)


def _load_tensor(file: Path) -> object:
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # torch's own message suggests turning the safeguard off.
        raise ValueError("it is damaged, or holds more than a plain tensor") from error


def describe_statistics(log: Log, value: int) -> dict[str, Any]:
    row, signature = log.values[value], log.signature_of(value)
    plain: dict[str, Any] = dumps.plain_statistics(log, value) if signature.numel else {}
    if is_integral(signature.dtype):
        kind = bool if signature.dtype == "bool" else int
        # Past this a float has lost the integer's last digits.
        exact = {name: cell for name, cell in plain.items() if abs(cell) <= 2**53}
        names = ("min", "max") if signature.shape else ("min", "max", "mean", "norm")
        plain = {name: kind(exact[name]) for name in names if name in exact}
    cells = {key: plain.get(name) for name, key in _STATISTICS.items()}
    if (row.nan > 0 or row.inf > 0) and not math.isnan(row.min + row.max):
        cells |= {key: getattr(row, name) for name, key in _FINITE_EXTREMES.items()}
    return cells


def describe_sharding(sharding: Sharding) -> dict[str, Any]:
    mesh = torch.tensor(sharding.mesh_ranks, device="cpu").reshape(sharding.mesh_shape).tolist()
    placements = [_describe_placement(text) for text in sharding.placements]
    kind = "torch.distributed.tensor.DTensor"
    return {"type": kind, "device_mesh": mesh, "placements": placements}


def _describe_placement(text: str) -> dict[str, Any]:
    match = _PLACEMENT.fullmatch(text)
    kind, detail = match.groups() if match else (text, "")
    if kind == "Shard":
        return {kind: {"dim": int(detail)}}
    return {kind: {"reduce_op": detail} if kind == "Partial" else {}}


def describe_plain(text: str) -> dict[str, Any] | None:
    """`text` is a repr. msprobe writes an empty object for any type that it does not know."""
    if text in ("inf", "-inf", "nan"):
        return {"type": "float", "value": float(text)}
    if text == "Ellipsis":
        return {"type": "ellipsis", "value": "..."}
    if isinstance(vars(torch).get(text.removeprefix("torch.")), torch.dtype):
        return {"type": "torch.dtype", "value": text}
    if device := _DEVICE.fullmatch(text):
        return {"type": "torch.device", "value": ":".join(filter(None, device.groups()))}
    for kind in ("torch.Size", "slice"):
        if text.startswith(kind + "(") and isinstance(parts := _literal(text, kind), list | tuple):
            return {"type": kind, "value": list(parts)}
    value = _literal(text, "")
    if isinstance(value, int | float | str):
        return {"type": type(value).__name__, "value": value}
    return None if text == "None" else {}


def _literal(text: str, prefix: str) -> object:
    try:
        return ast.literal_eval(text.removeprefix(prefix))
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return None
