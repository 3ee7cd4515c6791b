"""How tensors, numbers, calls and progress are shown, the same in every view and message."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import PurePath
from typing import TYPE_CHECKING, TypeVar

from tracemodel.log.schema import NONE, SOME, Failure, Frame, Signature, Site

if TYPE_CHECKING:
    from tracemodel.log.log import Log

ItemT = TypeVar("ItemT")

QUIET_SECONDS = 1.5
_MOST_RANKS = 8
_DTYPE_PREFIXES = (
    ("bfloat", "bf"),
    ("float", "f"),
    ("complex", "c"),
    ("uint", "u"),
    ("int", "i"),
)


def short_dtype(dtype: str) -> str:
    """`f32` for `float32`."""
    for prefix, short in _DTYPE_PREFIXES:
        if dtype.startswith(prefix):
            return short + dtype.removeprefix(prefix)
    return dtype


def tensor_type(signature: Signature, *, device: bool = True) -> str:
    """`cuda:0 bf16[4096, 11008]`."""
    words = (
        signature.device if device else "",
        "" if signature.layout in ("strided", "quantized") else signature.layout,
        short_dtype(signature.dtype) + shape_text(signature),
        sharding_text(signature),
    )
    return " ".join(word for word in words if word)


def shape_text(signature: Signature) -> str:
    """`[4096, 11008]`, with `*` for a ragged axis."""
    if signature.shape is None:
        return "[?]"
    return f"[{', '.join('*' if length is None else str(length) for length in signature.shape)}]"


def sharding_text(signature: Signature) -> str:
    """`Shard(0) of [16, 8]` for a DTensor, or nothing."""
    sharding = signature.sharding
    return f"{', '.join(sharding.placements)} of {list(sharding.global_shape)}" if sharding else ""


def failure_text(failure: Failure) -> str:
    """As the last line of a traceback."""
    return f"{failure.type}: {failure.message}" if failure.message else failure.type


def number(value: float) -> str:
    """Three significant digits, and whole numbers below a million in full."""
    if math.isfinite(value) and 100 <= abs(value) < 1e6:
        return f"{value:.0f}"
    return f"{value:.3g}"


def count(amount: int, noun: str) -> str:
    """`1 call`, `1,200 calls`."""
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def first_few(items: Collection[object], most: int) -> str:
    """`a, b`, or `a, b and 5 more`."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, islice(items, most))) + more


def series(words: Sequence[str]) -> str:
    """`a, b and c`."""
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def rank_names(ranks: Collection[int]) -> str:
    """`rank 1`, `ranks 0, 2`."""
    return f"rank{'s' * (len(ranks) > 1)} {first_few(ranks, _MOST_RANKS)}"


def byte_size(size: float) -> str:
    """`12 MB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def non_finite_counts(log: Log, value: int) -> str:
    """`3 NaN and 1 Inf`, or nothing."""
    row = log.values[value]
    infinity = "-Inf" if row.inf == row.negative_inf else "Inf"
    counts = ((row.nan, "NaN"), (row.inf, infinity))
    return " and ".join(
        name if amount == SOME else f"{amount:,} {name}" for amount, name in counts if amount > 0
    )


def value_line(log: Log, value: int) -> str:
    """A tensor's type and whatever is known of its elements, on one line."""
    row = log.values[value]
    statistics = {"mean": row.mean, "std": row.std, "min": row.min, "max": row.max}
    words = [tensor_type(log.signature_of(value))]
    words += [f"{name}={number(cell)}" for name, cell in statistics.items() if not math.isnan(cell)]
    counts = {"zeros": row.zeros, "nan": row.nan, "inf": row.inf}
    words += [f"{name}>0" if n == SOME else f"{name}={n}" for name, n in counts.items() if n > 0]
    return " ".join(words)


def module_name(site: Site) -> str:
    """The model's name and the path: `teacher.layers.2.mlp`, but never `model.model.layers`."""
    return dotted(site.model, site.path)


def dotted(model: str, path: str) -> str:
    return path if path.startswith(model + ".") else ".".join(filter(None, (model, path)))


def full_path(site: Site) -> str:
    return ".".join(part for part in (site.model, site.path) if part)


def call_name(log: Log, call: int) -> str:
    """`model.layers.2.mlp`, or for an operator `mul in model.layers.2.mlp`."""
    site = log.site_of(call)
    if site.kind == "module":
        return module_name(site)
    return f"{site.type} in {module_name(site)}" if module_name(site) else site.type


def name_within(log: Log, call: int, parent: int) -> str:
    """What the parent calls it: `up_proj` within `layers.2.mlp`. `parent` may be `NONE`."""
    site = log.site_of(call)
    if site.kind == "op":
        return site.type
    outer = None if parent == NONE else log.site_of(parent)
    if outer is None or outer.model != site.model or not site.path:
        return module_name(site)
    return site.path.removeprefix(outer.path + ".")


def place(frame: Frame) -> str:
    """`modeling_llama.py:164`."""
    return f"{PurePath(frame.file).name}:{frame.line}"


def progress(iterable: Iterable[ItemT], total: int, description: str) -> Iterator[ItemT]:
    """The items, with a bar that appears after `QUIET_SECONDS` and goes away at the end."""
    # tqdm's own `delay` would still start a thread, and in a notebook make widgets, every time.
    items, deadline = iter(iterable), time.monotonic() + QUIET_SECONDS
    for done, item in enumerate(items, start=1):
        yield item
        if done < total and time.monotonic() >= deadline:
            yield from _with_bar(items, done, total, description)
            return


def _with_bar(items: Iterator[ItemT], done: int, total: int, description: str) -> Iterator[ItemT]:
    from tqdm.auto import tqdm  # type: ignore[import-untyped,unused-ignore]

    with tqdm(total=total, initial=done, desc=description, leave=False) as bar:
        for item in items:
            yield item
            bar.update()
