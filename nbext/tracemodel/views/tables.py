"""A log as DataFrames."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tracemodel.log.index import COUNTS, INDEX, STATISTICS, Column, natural_key
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, SOME, CallFlag, Role
from tracemodel.log.wording import failure_text

_MOST_DIGITS = 18
"""More would not fit a column of integers."""
_ROLES = [role.name.lower() for role in Role]


def tensor_table(log: Log, slots: Sequence[int] | Column | None = None) -> pd.DataFrame:
    """One row for each of `slots`; by default for every slot, grouped by call."""
    owners = log.slots.column("call")
    rows = np.argsort(owners, kind="stable") if slots is None else np.asarray(slots, np.int64)
    calls, roles = owners[rows], log.slots.column("role").astype(np.int8)
    columns = {
        **_call_columns(log, calls),
        "role": _categories(_ROLES, roles[rows]),
        "name": _categories(list(log.names), log.slots.column("name")[rows]),
        **_value_columns(log, log.slots.column("value")[rows]),
    }
    columns |= _context_columns(log, calls, rows, columns)
    grad_of = _categories(_ROLES, _pick(roles, log.slots.column("grad_of")[rows], NONE))
    # A column without categories would not come back from Parquet as it was.
    columns["grad_of"] = grad_of.set_categories(
        _index_of(["output", "parameter", *grad_of.categories])
    )
    return pd.DataFrame(columns, copy=False)


def call_table(log: Log) -> pd.DataFrame:
    """One row for each call, with the summary of its first output."""
    values = log.index.first_outputs
    calls = np.arange(len(values))
    failures = {call: failure for call, failure in log.failures.items() if call != NONE}
    errors = np.full(len(calls), NONE)
    errors[list(failures)] = np.arange(len(failures))
    columns = {
        **_call_columns(log, calls),
        "parent": _counts(log.calls.column("parent")[calls]),
        **_value_columns(log, values),
        "error": _categories([*map(failure_text, failures.values())], errors),
    }
    columns |= _context_columns(log, calls, log.index.first_output_slots, columns)
    return pd.DataFrame(columns, copy=False)


def iteration_table(log: Log) -> pd.DataFrame:
    """One row for each update, which is one for each iteration and optimizer."""
    training = log.training
    rows = training.updates.take(np.arange(len(training.updates)))
    columns = {
        "iteration": rows["iteration"].astype(np.int64),
        "optimizer": _categories(training.optimizers, rows["optimizer"]),
        **{name: rows[name].copy() for name in ("loss", "lr", "grad_norm", "update_ratio")},
        "skipped": rows["skipped"].astype(bool),
    }
    if not np.isnan(rows["scale"]).all():
        columns["scale"] = rows["scale"].copy()
    return _with_rank(log, columns)


def parameter_table(log: Log) -> pd.DataFrame:
    """One row for each parameter and iteration."""
    training = log.training
    rows = training.parameters.take(np.arange(len(training.parameters)))
    names, numbers = training.names[:], rows["parameter"]
    columns = {
        "model": _categories([name.model for name in names], numbers),
        "path": paths([name.path for name in names], numbers),
        "iteration": rows["iteration"].astype(np.int64),
        "numel": np.array([name.numel for name in names], np.int64)[numbers],
        **{name: rows[name].astype(bool) for name in ("requires_grad", "in_optimizer")},
        **{name: rows[name].copy() for name in ("norm", "grad_norm", "update_ratio")},
    }
    return _with_rank(log, columns)


def _with_rank(log: Log, columns: dict[str, Any]) -> pd.DataFrame:
    frame = pd.DataFrame(columns, copy=False)
    return frame if log.world_size == 1 else frame.assign(rank=log.rank)


TABLES: dict[str, Callable[[Log], pd.DataFrame]] = {
    "tensor": tensor_table,
    "call": call_table,
    "iteration": iteration_table,
    "parameter": parameter_table,
}


def _call_columns(log: Log, calls: Column) -> dict[str, Any]:
    sites = log.calls.column("site")[calls]
    return {
        "call": calls.astype(np.int64),
        "model": _categories([site.model for site in log.sites], sites),
        "path": paths([site.path for site in log.sites], sites),
        "type": _categories([site.type for site in log.sites], sites),
        "kind": _categories([site.kind for site in log.sites], sites),
        "index": log.calls.column("ordinal")[calls].astype(np.int64),
        "step": log.calls.column("step")[calls].astype(np.int64),
        "rank": np.full(len(calls), log.rank, np.int64),
    }


def _context_columns(
    log: Log, calls: Column, slots: Column, summaries: dict[str, Any]
) -> dict[str, Any]:
    """The last columns of the tables of tensors and of calls. `slots` may have `NONE`."""
    index = log.index
    # An operator is in the mode of its module.
    modules = np.where(index.is_op[calls], index.calls["parent"][calls], calls)
    training = (index.calls["flags"] & CallFlag.TRAINING.value > 0).astype(np.int8)
    # Another tool's dump names no classes, and does not tell the mode.
    training[index.by_site(lambda site: not site.qualified_name)] = NONE
    layers = _layer_numbers([site.path for site in log.sites])
    return {
        "iteration": log.iterations()[calls],
        "training": _flags(_pick(training, modules, NONE)),
        "requires_grad": _flags(_pick(log.slots.column("requires_grad"), slots, NONE)),
        "absmax": np.maximum(np.abs(summaries["min"]), np.abs(summaries["max"])),
        "depth": index.depths[calls].astype(np.int64),
        "layer": _counts(layers[index.calls["site"][calls]]),
    }


def _layer_numbers(paths: list[str]) -> Column:
    """The first number in each path, or `NONE`.

    Digits in a name count if a sibling has others: in `layer1` beside `layer2`, not in `wav2vec2`.
    """
    siblings: dict[tuple[str, str], set[str]] = defaultdict(set)
    found = [
        [(path[: m.start()], m[0], path[m.end() :]) for m in INDEX.finditer(path)] for path in paths
    ]
    for before, digits, after in (number for numbers in found for number in numbers):
        siblings[before, after.partition(".")[0]].add(digits)

    def first(numbers: list[tuple[str, str, str]]) -> int:
        for before, digits, after in numbers:
            rest = after.partition(".")[0]
            is_position = before[-1:] in ("", ".") and not rest
            if (is_position or len(siblings[before, rest]) > 1) and len(digits) <= _MOST_DIGITS:
                return int(digits)
        return NONE

    return np.array([*map(first, found)], np.int64)


def _value_columns(log: Log, values: Column) -> dict[str, Any]:
    known = list(log.signatures)
    signatures = _pick(log.values.column("signature"), values, NONE)
    shapes = np.fromiter((signature.shape for signature in known), object, len(known))
    sizes = np.array([NONE if meta.numel is None else meta.numel for meta in known], np.int64)
    kept = np.zeros(len(log.values), bool)
    kept[log.store.kept()] = True
    return {
        "shape": _pick(shapes, signatures, None),
        "dtype": _categories([signature.dtype or None for signature in known], signatures),
        "device": _categories([signature.device or None for signature in known], signatures),
        "numel": _counts(_pick(sizes, signatures, NONE)),
        **{name: _pick(log.values.column(name), values, np.nan) for name in STATISTICS},
        **{name: _counts(_pick(log.values.column(name), values, NONE)) for name in COUNTS},
        "kept": _pick(kept, values, False),
    }


def _pick(column: Column, rows: Column, missing: object) -> Column:
    # `NONE` is -1, so it picks the cell that is appended here.
    picked: Column = np.append(column, np.array([missing], column.dtype))[rows]
    return picked


def _counts(cells: Column) -> pd.arrays.IntegerArray:
    return pd.arrays.IntegerArray(cells.astype(np.int64), (cells == NONE) | (cells == SOME))


def _flags(cells: Column) -> pd.arrays.BooleanArray:
    return pd.arrays.BooleanArray(cells == 1, cells == NONE)


def paths(labels: Sequence[str], rows: Column) -> pd.Categorical[Any]:
    """A column that sorts, groups and plots with `layers.2` before `layers.10`."""
    column = _categories(labels, rows)
    return column.reorder_categories(_index_of(column.categories, is_ordered=True), ordered=True)


def _index_of(labels: Iterable[str], *, is_ordered: bool = False) -> pd.Index[str]:
    return pd.Index(sorted(set(labels), key=natural_key if is_ordered else None), dtype="str")


def _categories(labels: Sequence[str | None], rows: Column) -> pd.Categorical[Any]:
    used = np.flatnonzero(np.bincount(rows[rows != NONE], minlength=len(labels)))
    categories = sorted({label for row in used.tolist() if (label := labels[row]) is not None})
    numbers: dict[str | None, int] = {label: code for code, label in enumerate(categories)}
    codes = np.array([numbers.get(label, NONE) for label in labels], np.int32)
    return pd.Categorical.from_codes(_pick(codes, rows, NONE), pd.Index(categories, dtype="str"))


def stacked(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """The frames of several ranks. `concat` alone would turn differing categories into text."""
    kinds = {}
    for name, first in frames[0].select_dtypes("category").items():
        if any(frame[name].dtype != first.dtype for frame in frames):
            labels = (label for frame in frames for label in frame[name].cat.categories)
            is_ordered = bool(first.cat.ordered)
            kinds[name] = pd.CategoricalDtype(_index_of(labels, is_ordered=is_ordered), is_ordered)
    return pd.concat([frame.astype(kinds) for frame in frames], ignore_index=True)
