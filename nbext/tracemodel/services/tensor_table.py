"""The table of tensors, which may have millions of rows: searched, sorted and served in pages."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import numpy as np

from tracemodel.log.index import COUNTS, STATISTICS, Column, LogIndex, natural_key, search
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, Role
from tracemodel.log.wording import (
    call_name,
    module_name,
    name_within,
    shape_text,
    sharding_text,
    short_dtype,
)
from tracemodel.services.protocol import (
    Json,
    RequestError,
    json_count,
    json_number,
    page_slice,
)

_SAMPLE_STRIDE = 31
_LARGEST = np.finfo(np.float64).max


class TensorTable:
    """The slots of one call, or those that match `text`, ordered by the column `sort`."""

    def __init__(
        self,
        log: Log,
        call: int | None = None,
        text: str = "",
        sort: str | None = None,
        descending: bool = False,
    ) -> None:
        self._log, self._index, self._call = log, log.index, call
        owners = self._index.slots["call"]
        if call is not None:
            self._slots: Column = self._index.slots_by_call[call]
        elif text.strip():
            self._slots = np.flatnonzero(_search_slots(self._index, text))
        else:
            self._slots = np.arange(len(owners), dtype=np.int32)
        # A slice spares copying columns of millions.
        chosen = slice(None) if len(self._slots) == len(owners) else self._slots
        keys = _sort_keys(log, self._index, sort or ("call" if call is None else "role"), chosen)
        keys *= -1 if descending else 1
        np.clip(keys, -_LARGEST, _LARGEST, out=keys)
        keys[np.isnan(keys)] = np.inf
        self._keys = keys

    def page(self, page: int) -> Json:
        shown = page_slice(page)
        slots = self._slots[sorted_slice(self._keys, shown.start, shown.stop)].tolist()
        rows = [tensor_row(self._log, slot) for slot in slots]
        return {"total": len(self._slots), "rows": rows, "idle": self._idle_columns()}

    def slots(self) -> Column:
        return self._slots[np.argsort(self._keys, kind="stable")]

    def _idle_columns(self) -> list[str]:
        """The columns to hide, as they say nothing. The table of all tensors keeps its counts."""
        cells, signatures, idle = self._index.values, list(self._log.signatures), []
        if self._call is not None:
            values = self._index.slots["value"][self._slots]
            signatures = [signatures[used] for used in np.unique(cells["signature"][values])]
            # The row of a value that was never read says only that, so it needs no column.
            values = values[(cells["note"][values] == NONE) | (cells["nan"][values] != NONE)]
            idle = [name for name in COUNTS if not cells[name][values].any()]
            inputs = self._slots[self._index.slots["role"][self._slots] == Role.INPUT]
            idle += [] if (self._log.slots.take(inputs)["source"] != NONE).any() else ["from"]
            idle += ["device"] if len({signature.device for signature in signatures}) <= 1 else []
        is_sharded = any(signature.sharding for signature in signatures)
        return idle if is_sharded else [*idle, "placements"]


def _search_slots(index: LogIndex, text: str) -> Column:
    """By slot: whether each word of `text` fits its call, or its role, name or dtype."""
    slots, found = index.slots, np.ones(index.slots.length, bool)

    def fitting(labels: Iterable[str], glob: str) -> Column:
        glob = glob.replace("[", "[[]")
        return np.array([fnmatchcase(label.lower(), glob) for label in labels], bool)

    for word in text.lower().split():
        fits = search(index, word)[slots["call"]]
        fits |= fitting(index.names, f"*{word}*")[slots["name"]]
        # These two go by their start, or `float16` would find `bfloat16`.
        fits |= fitting((role.name for role in Role), f"{word}*")[slots["role"]]
        dtypes = [signature.dtype for signature in index.signatures]
        by_dtype = fitting(dtypes, f"{word}*") | fitting(map(short_dtype, dtypes), f"{word}*")
        found &= fits | by_dtype[index.values["signature"]][slots["value"]]
    return found


def tensor_row(log: Log, slot: int) -> Json:
    call, role, name, value, _, source, _ = log.slots[slot]
    row, signature = log.values[value], log.signature_of(value)
    is_plain = signature.shape is None or signature.layout == "strided"
    return {
        "slot": slot,
        "call": call,
        "path": call_name(log, call),
        "type": log.site_of(call).type,
        "step": log.iteration_of(call),
        "role": Role(role).name.lower(),
        "name": log.names[name],
        "shape": shape_text(signature) + ("" if is_plain else f" {signature.layout}"),
        "dtype": short_dtype(signature.dtype),
        "device": signature.device,
        "placements": sharding_text(signature),
        **{name: json_number(getattr(row, name)) for name in STATISTICS},
        **{name: json_count(getattr(row, name)) for name in COUNTS},
        "kept": value in log.store,
        "unread": None if row.note == NONE or value in log.store else log.names[row.note],
        "from": _source_json(log, call, source) if role == Role.INPUT and source != NONE else None,
    }


def _source_json(log: Log, call: int, source: int) -> Json:
    """The label is what the nearest call around both would call it: `input_layernorm`."""
    around = log.ancestors_of(call)
    shared = next((outer for outer in log.ancestors_of(source) if outer in around), NONE)
    label = name_within(log, source, shared)
    if log.iteration_of(source) != log.iteration_of(call):
        label += f", {log.training.unit} {log.iteration_of(source):,}"
    return {"call": source, "path": call_name(log, source), "label": label}


def _sort_keys(log: Log, index: LogIndex, name: str, slots: Column | slice) -> Column:
    """A new array of floats, with NaN where the cell is empty."""
    if name in ("call", "role"):
        return index.slots[name][slots].astype(np.float64)
    if name == "from":
        is_input, sources = index.slots["role"][slots] == Role.INPUT, index.slots["source"][slots]
        return np.where(is_input & (sources != NONE), sources, np.nan)
    if name == "step":
        return log.iterations()[index.slots["call"][slots]].astype(np.float64)
    if name == "name":
        return alphabetical(list(index.names))[index.slots["name"][slots]]
    if name in ("path", "type"):
        labels = [module_name(site) if name == "path" else site.type for site in index.sites]
        return alphabetical(labels)[index.calls["site"]][index.slots["call"][slots]]
    return _value_keys(index, name)[index.slots["value"][slots]]


def _value_keys(index: LogIndex, name: str) -> Column:
    if name in STATISTICS:
        return index.values[name]
    if name in COUNTS:
        return np.where(index.values[name] == NONE, np.nan, index.values[name])
    if name == "shape":
        keys = np.array([signature.numel for signature in index.signatures], np.float64)
    elif name == "placements":
        keys = alphabetical([sharding_text(signature) for signature in index.signatures])
    elif name in ("dtype", "device"):
        keys = alphabetical([getattr(signature, name) for signature in index.signatures])
    else:
        raise RequestError(f"The table has no column {name!r}.")
    return keys[index.values["signature"]]


def alphabetical(labels: Sequence[str]) -> Column:
    """Each label's position in alphabetical order, but with `layers.2` before `layers.10`."""
    positions = {label: at for at, label in enumerate(sorted(set(labels), key=natural_key))}
    return np.array([positions[label] for label in labels], np.float64)


def sorted_slice(keys: Column, start: int, stop: int) -> Column:
    """`np.argsort(keys, kind="stable")[start:stop]` in linear time, for keys without NaN."""
    stop = min(stop, len(keys))
    if start >= stop:
        return np.empty(0, np.int64)
    sample = keys[::_SAMPLE_STRIDE]
    if len(sample) < stop:
        return _partitioned_slice(keys, start, stop)
    # The sample alone has enough keys up to this bound, so all greater keys can be left out.
    bound = np.sort(sample)[stop - 1]
    tied = np.flatnonzero(keys == bound)[:stop]
    candidates = np.sort(np.concatenate([np.flatnonzero(keys < bound), tied]))
    return candidates[_partitioned_slice(keys[candidates], start, stop)]


def _partitioned_slice(keys: Column, start: int, stop: int) -> Column:
    from_start = np.partition(keys, start)[start:]
    low, high = from_start[0], np.partition(from_start, stop - start - 1)[stop - start - 1]
    lowest = np.flatnonzero(keys == low)[start - np.count_nonzero(keys < low) :]
    between = np.flatnonzero((low < keys) & (keys < high))
    highest = np.flatnonzero(keys == high) if high > low else between[:0]
    parts = (lowest, between[np.argsort(keys[between], kind="stable")], highest)
    return np.concatenate([part[: stop - start] for part in parts])[: stop - start]
