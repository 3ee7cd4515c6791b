"""What is inside the data files of our own format, which FORMAT.md specifies.

A log's numeric tables are arrays in a safetensors file, and all else but its kept tensors is one
JSON document, the details. The schemas are spelled out here rather than derived from the classes
in memory, since those may change and the format may not.
"""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tracemodel.findings.model import findings_to_save
from tracemodel.formats import checks, files, runs
from tracemodel.formats.arrays import Array, Columns, Header, encode_arrays
from tracemodel.formats.checks import (
    Check,
    Damage,
    array,
    boolean,
    integer,
    nullable,
    optional,
    record,
    text,
)
from tracemodel.log import schema
from tracemodel.log.forms import Form
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, Gap, Signature
from tracemodel.log.training import ParameterName, WarningRow

# Tables

Tables: TypeAlias = dict[str, Columns]


class Integers(NamedTuple):
    lowest: int
    highest: int


class Reference(NamedTuple):
    """Row numbers of `target`. Within one table they point backward, which rules out cycles."""

    target: str
    lowest: int = 0


_MOST_ROWS = 2**31 - 1
_FLOAT, _HASH = "F64", "U64"
_COUNT = Integers(NONE, checks.LARGEST_INTEGER)
SCHEMA: dict[str, dict[str, Integers | Reference | str]] = {
    "slots": {
        "call": Reference("calls"),
        "role": Integers(0, 4),
        "name": Reference("names"),
        "value": Reference("values"),
        "grad_of": Reference("slots", NONE),
        "source": Reference("calls", NONE),
        "requires_grad": Integers(NONE, 1),
    },
    "calls": {
        "site": Reference("sites"),
        "parent": Reference("calls", NONE),
        "ordinal": Integers(NONE, _MOST_ROWS),
        "step": Integers(NONE, _MOST_ROWS),
        "flags": Integers(0, 2**16 - 1),
        "stack": Reference("stacks", NONE),
        "input_form": Reference("forms", NONE),
        "output_form": Reference("forms", NONE),
    },
    "values": {
        "signature": Reference("signatures"),
        "fingerprint": _HASH,
        "note": Reference("names", NONE),
        **dict.fromkeys(("mean", "std", "min", "max", "norm"), _FLOAT),
        **dict.fromkeys(("zeros", "nan", "inf", "negative_inf"), _COUNT),
    },
    "stacks": {"caller": Reference("stacks", NONE), "line": Reference("lines")},
    "iterations": {"start": Integers(0, _MOST_ROWS)},
    "updates": {
        "iteration": Integers(0, _MOST_ROWS),
        "optimizer": Reference("optimizers", NONE),
        **dict.fromkeys(("loss", "lr", "grad_norm", "update_ratio", "scale"), _FLOAT),
        **dict.fromkeys(("skipped", "has_loss", "has_grad"), Integers(0, 1)),
    },
    "parameters": {
        "parameter": Reference("parameter_names"),
        "iteration": Integers(0, _MOST_ROWS),
        **dict.fromkeys(("requires_grad", "in_optimizer", "has_norm", "has_grad"), Integers(0, 1)),
        **dict.fromkeys(("norm", "grad_norm", "update_ratio"), _FLOAT),
    },
    "kept": {
        "value": Reference("values"),
        "file": Reference("files"),
        "key": Reference("values"),
        "checksum": _HASH,
    },
}
_OPTIONAL_COLUMNS = ("slots.source", "slots.requires_grad")
_TRAINING_TABLES = ("iterations", "updates", "parameters")
"""A file has all of these or none."""
LOG_TABLES = ("slots", "calls", "values", "stacks")
"""Each refers only to those after it, so taken in this order they fit even if the log grows."""
_SIGNED = {"I8": "<i1", "I16": "<i2", "I32": "<i4", "I64": "<i8"}
_NUMPY_DTYPES = {**_SIGNED, _FLOAT: "<f8", _HASH: "<u8"}


def tables_of(log: Log) -> Tables:
    training, tables = log.training, {}
    sources = {name: getattr(log, name) for name in LOG_TABLES}
    if training.starts or len(training.updates):
        tables["iterations"] = {"start": _narrowed(np.array(training.starts[:], np.int64))}
        sources |= {"updates": training.updates, "parameters": training.parameters}
    for name, table in sources.items():
        rows = len(table)
        tables[name] = {column: _narrowed(table.column(column)[:rows]) for column in SCHEMA[name]}
    return tables


def fill_tables(log: Log, tables: Tables) -> None:
    for name in LOG_TABLES:
        getattr(log, name).extend(tables[name])
    if "iterations" in tables:
        log.training.starts.extend(tables["iterations"]["start"].tolist())
        log.training.updates.extend(tables["updates"])
        log.training.parameters.extend(tables["parameters"])


def encode_tables(tables: Tables) -> list[files.Bytes]:
    codes = {np.dtype(dtype): code for code, dtype in _NUMPY_DTYPES.items()}
    arrays = {
        f"{name}.{column}": Array(codes[cells.dtype], cells.shape, cells.view(np.uint8).data)
        for name, columns in tables.items()
        for column, cells in columns.items()
    }
    return encode_arrays(arrays)


def decode_tables(data: bytes) -> Tables:
    header = Header(io.BytesIO(data), len(data))
    return {
        name: {
            column: _read_column(data, header, key, rule)
            for column, rule in rules.items()
            if (key := f"{name}.{column}") not in _OPTIONAL_COLUMNS or key in header.entries
        }
        for name, rules in SCHEMA.items()
        if name not in _TRAINING_TABLES or "iterations.start" in header.entries
    }


def lengths_of(tables: Tables) -> dict[str, int]:
    lengths = {}
    for name, columns in tables.items():
        lengths[name], *others = {len(cells) for cells in columns.values()}
        if others:
            raise Damage(f"the columns of {name} differ in length")
        checks.within_limit(lengths[name], _MOST_ROWS, name)
    return lengths


def validate_tables(tables: Tables, lengths: Mapping[str, int]) -> None:
    """`lengths` has those of all the tables and lists that a column can refer to."""
    for name, columns in tables.items():
        for column, cells in columns.items():
            rule = SCHEMA[name][column]
            highest: Any
            if isinstance(rule, str):
                continue
            if isinstance(rule, Integers):
                highest, right = np.int64(rule.highest), f"from {rule.lowest} to {rule.highest}"
            elif rule.target == name:
                highest, right = np.arange(len(cells)) - 1, f"an earlier row of {name}"
            else:
                highest, right = np.int64(lengths[rule.target] - 1), f"a row of {rule.target}"
            if (is_wrong := (cells < rule.lowest) | (cells > highest)).any():
                row = int(is_wrong.argmax())
                raise checks.wrong(int(cells[row]), right, f"{name}.{column}[{row}]")
    kept = tables["kept"]["value"]
    if (kept[1:] <= kept[:-1]).any():
        raise Damage("kept.value should be in ascending order")
    starts = tables["iterations"]["start"] if "iterations" in tables else kept[:0]
    if starts[:1].any() or (starts[1:] < starts[:-1]).any():
        raise Damage("iterations.start should begin at 0 and never fall")


def _narrowed(cells: NDArray[Any]) -> NDArray[Any]:
    if cells.dtype in (_NUMPY_DTYPES[_FLOAT], _NUMPY_DTYPES[_HASH]):
        return cells
    widest = max(int(cells.max(initial=0)), ~int(cells.min(initial=0)))
    return cells.astype(next(dtype for dtype in _SIGNED.values() if widest <= np.iinfo(dtype).max))


def _read_column(data: bytes, header: Header, key: str, rule: object) -> NDArray[Any]:
    dtype, shape, start, _ = header.locate(key)
    allowed = [rule] if isinstance(rule, str) else list(_SIGNED)
    if dtype not in allowed or len(shape) != 1:
        raise Damage(f"{key} should be a vector of {' or '.join(allowed)}, not {dtype}{[*shape]}")
    return np.frombuffer(data, _NUMPY_DTYPES[dtype], shape[0], start)


# Details: the lists that the tables refer to

DEEPEST_FORM = 64
_SITE: dict[str, Check] = {
    "kind": checks.one_of("module", "op"),
    **dict.fromkeys(("model", "path", "type", "qualified_name"), text),
    "attributes": checks.mapping(text),
    "has_submodules": boolean,
    "writes_infinity": boolean,
    "convolves": optional(boolean),
    "hooks": optional(array(text)),
    "infinity_is_negative": optional(boolean),
    "method": optional(text),
}
_LINE = {"file": text, "line": integer(NONE), "function": text, "code": text}
_FRAME = record(lambda code, **place: schema.Frame(**place, _text=code), **_LINE)
_PARAMETER = {"model": text, "path": text, "numel": integer()}
_SHARDING = {
    **dict.fromkeys(("global_shape", "mesh_shape", "mesh_ranks"), array(integer())),
    **dict.fromkeys(("mesh_names", "placements"), array(text)),
}
_SIGNATURE = {
    "shape": nullable(array(nullable(integer()))),
    **dict.fromkeys(("dtype", "device", "layout"), text),
    "numel": nullable(integer()),
    "sharding": nullable(record(schema.Sharding, **_SHARDING)),
}


def lists_of(log: Log) -> dict[str, Any]:
    """Take them after the tables, in case the log is growing."""
    return {
        "sites": [_fields(site, _SITE) for site in log.sites],
        "names": list(log.names),
        "signatures": [
            _fields(signature, _SIGNATURE)
            | {"sharding": signature.sharding and _fields(signature.sharding, _SHARDING)}
            for signature in log.signatures
        ],
        "forms": list(log.forms),
        "lines": [_fields(log.quotable(line), _LINE) for line in log.lines],
        "optimizers": log.training.optimizers[:],
        "parameter_names": [_fields(name, _PARAMETER) for name in log.training.names],
    }


def fill_lists(log: Log, details: Any) -> dict[str, int]:
    """Returns the length of each list."""
    lists = record(
        dict,
        sites=array(record(partial(schema.Site, hooks=None), **_SITE)),
        names=array(text),
        signatures=array(record(Signature, **_SIGNATURE)),
        forms=array(_form),
        lines=array(_FRAME),
        optimizers=optional(array(text)),
        parameter_names=optional(array(record(ParameterName, **_PARAMETER))),
    )(details)
    log.training.optimizers = list(lists.setdefault("optimizers", ()))
    log.training.names = list(lists.setdefault("parameter_names", ()))
    log.sites, log.lines = list(lists["sites"]), list(lists["lines"])
    for name in ("names", "signatures", "forms"):
        for number, item in enumerate(lists[name]):
            if getattr(log, name).add(item) != number:
                raise Damage(f"{name}[{number}] repeats an earlier item")
    return {name: len(items) for name, items in lists.items()}


def _fields(item: object, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(item, name) for name in names}


def _form(found: Any, depth: int = 0) -> Form:
    if found is None or isinstance(found, str):
        return found
    if depth >= DEEPEST_FORM:
        raise Damage(f"is nested past the limit of {DEEPEST_FORM} levels")
    match found:
        case [str(kind), list(entries)] if all(map(_is_form_entry, entries)):
            return kind, tuple([(key, _form(part, depth + 1)) for key, part in entries])
    raise checks.wrong(found, "a form")


def _is_form_entry(found: Any) -> bool:
    return isinstance(found, list) and len(found) == 2 and isinstance(found[0], str)


# Details: the events, which refer to the tables

_CLOSED = "The trace had been closed when it was saved. Save a trace before closing it."
_GAPS_IN_NOTICES = (
    ("Recording stopped at max_calls", Gap.MAX_CALLS, "the calls past max_calls"),
    ("Part of the run could not be", Gap.FAULT, "what an error in tracemodel lost"),
    ("An argument or result has over", Gap.TOO_MANY_ITEMS, "the end of a very long argument"),
    ("Compiled code ran eagerly", Gap.COMPILED, "the compiled kernels, as the code ran eagerly"),
)
"""A file without the optional field `gaps` tells of them only by notices that open like this."""


def events_of(log: Log) -> dict[str, Any]:
    """Take them before the tables, in case the log is growing."""
    fields, findings = _event_fields(Counter()), findings_to_save(log)
    events = {
        "crashes": log.crashes[:],
        "failures": [
            {"call": call, **_fields(failure, fields["failures"])}
            for call, failure in log.failures.copy().items()
        ],
        **{
            name: [_fields(event, fields[name]) for event in getattr(log, name)]
            for name in ("bad_weights", "side_effects", "backward_faults")
        },
        "loop_faults": [
            _fields(fault, fields["loop_faults"])
            | {"line": fault.line and _fields(log.quotable(fault.line), _LINE)}
            for fault in log.loop_faults[:]
        ],
        "method_results": {name: each[:] for name, each in log.method_results.copy().items()},
        **({"checksums": list(log.checksums.items())} if log.checksums else {}),
        "warnings": [_fields(warning, fields["warnings"]) for warning in log.training.warnings],
        "environment": log.environment,
        "device_hash": log.device_hash,
        "notices": log.notices[:],
        "gaps": runs.encode_gaps(log),
        "why_missing": _CLOSED if log.store.closed else log.store.why_missing,
    }
    if log.settled.calls:
        events["evicted"] = {"calls": log.settled.calls, "has_masks": log.settled.has_masks}
    if findings is not None:
        events["findings"] = [_fields(finding, fields["findings"]) for finding in findings]
    return events


def fill_events(log: Log, details: Any, lengths: Mapping[str, int]) -> None:
    fields, last_call = _event_fields(lengths), lengths["calls"] - 1
    failure = record(
        lambda call, **rest: (call, schema.Failure(**rest)),
        call=integer(NONE, last_call),
        **fields["failures"],
    )
    events = record(
        dict,
        failures=array(failure),
        crashes=array(integer(0, last_call)),
        bad_weights=array(record(schema.BadWeight, **fields["bad_weights"])),
        side_effects=optional(array(record(schema.SideEffect, **fields["side_effects"]))),
        backward_faults=array(record(schema.BackwardFault, **fields["backward_faults"])),
        loop_faults=optional(array(record(schema.LoopFault, **fields["loop_faults"]))),
        findings=optional(array(record(_finding, **fields["findings"]))),
        method_results=optional(checks.mapping(array(_form))),
        checksums=optional(array(checks.pair(integer(), text))),
        warnings=optional(array(record(_warning, **fields["warnings"]))),
        evicted=optional(record(schema.Settled, calls=integer(), has_masks=boolean)),
        environment=optional(checks.mapping(text)),
        device_hash=optional(integer()),
        notices=array(text),
        gaps=optional(runs.decode_gaps),
        why_missing=text,
    )(details)
    for name in ("crashes", "bad_weights", "side_effects", "backward_faults", "notices"):
        setattr(log, name, list(events.get(name, ())))
    log.loop_faults = list(events.get("loop_faults", ()))
    log.failures, log.store.why_missing = dict(events["failures"]), events["why_missing"]
    log.method_results = {
        name: list(each) for name, each in events.get("method_results", {}).items()
    }
    log.checksums = dict(events.get("checksums", ()))
    log.training.warnings = list(events.get("warnings", ()))
    log.environment = dict(events.get("environment", {}))
    log.device_hash = events.get("device_hash", 1)
    log.settled = events.get("evicted", log.settled)
    if "findings" in events:
        log.findings = list(events["findings"])
    log.gaps = events["gaps"] if "gaps" in events else _gaps_in(log.notices)
    origins = {failure.origin for failure in log.failures.values()} - {NONE}
    if unexplained := origins.union(log.crashes) - log.failures.keys():
        raise Damage(f"call {min(unexplained)} is said to have raised, but is not in failures")


def _event_fields(lengths: Mapping[str, int]) -> dict[str, dict[str, Check]]:
    """The fields of each kind of event, with checks that keep references within `lengths`."""

    def row(table: str, lowest: int = 0) -> Check:
        return integer(lowest, lengths[table] - 1)

    position, weight_role = integer(0, lengths["slots"]), integer(2, 3)
    return {
        "failures": {
            "type": text,
            "message": text,
            "stack": row("stacks", NONE),
            "origin": row("calls", NONE),
            "operands": array(checks.pair(text, row("values"))),
            "interrupt": boolean,
        },
        "bad_weights": {
            "start": position,
            "end": position,
            "site": row("sites"),
            "path": text,
            "role": lambda found: schema.Role(weight_role(found)),
            "value": row("values"),
        },
        "side_effects": {"call": row("calls"), "name": text, "value": row("values")},
        "backward_faults": {
            "call": row("calls", NONE),
            "outside": boolean,
            "node": text,
            "value": row("values"),
            "position": position,
            "loss_scaling": boolean,
            "received": optional(boolean),
            **dict.fromkeys(("dropped_by", "weight"), optional(text)),
            "follows_loss": optional(boolean),
        },
        "loop_faults": {
            "stage": checks.one_of("loss", "gradient", "step"),
            **dict.fromkeys(("worst", "cause", "operator", "name"), text),
            "site": row("sites", NONE),
            "settings": checks.mapping(text),
            "value": row("values", NONE),
            "call": row("calls", NONE),
            **dict.fromkeys(("start", "position"), position),
            **dict.fromkeys(("iteration", "step"), integer(0, _MOST_ROWS)),
            "stack": row("stacks", NONE),
            "line": nullable(_FRAME),
        },
        "findings": {
            "kind": text,
            "call": row("calls"),
            "position": position,
            "lines": array(text),
        },
        "warnings": {
            "kind": text,
            "call": row("calls", NONE),
            "iteration": integer(0, _MOST_ROWS),
            "lines": array(text),
        },
    }


def _finding(lines: tuple[str, ...], **fields: Any) -> schema.FindingRow[None]:
    if not lines:
        raise Damage("has no message")
    return schema.FindingRow(evidence=None, lines=lines, **fields)


def _warning(lines: tuple[str, ...], **fields: Any) -> WarningRow:
    if not lines:
        raise Damage("has no message")
    return WarningRow(position=0, evidence=None, lines=lines, **fields)


def _gaps_in(notices: list[str]) -> dict[Gap, str]:
    return {
        gap: what
        for opening, gap, what in _GAPS_IN_NOTICES
        if any(notice.startswith(opening) for notice in notices)
    }
