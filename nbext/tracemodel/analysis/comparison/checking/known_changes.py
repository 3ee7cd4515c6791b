"""Known differences between two calls, whose effect may be too small for a tolerance to catch."""

from __future__ import annotations

import math

import numpy as np

from tracemodel.analysis.columns import Column
from tracemodel.analysis.comparison.rows import Pairs
from tracemodel.analysis.comparison.side import Side
from tracemodel.analysis.comparison.tolerance import epsilon_gap
from tracemodel.analysis.subtrees import mix
from tracemodel.log.rows import Role

_FACTORS = frozenset({"scale", "scaling", "multiplier", "factor", "slope", "theta", "temperature"})


def predicted_errors(reference: Side, candidate: Side, pairs: Pairs, rows: Column) -> Column:
    """By pair: the relative error that its settings predict; infinite if of unknown size."""
    ours, theirs = reference.sites[pairs.reference], candidate.sites[pairs.candidate]
    _, first, repeats = np.unique(mix(ours, theirs), return_index=True, return_inverse=True)
    settings = [
        (reference.log.sites[left].attributes, candidate.log.sites[right].attributes)
        for left, right in zip(ours[first].tolist(), theirs[first].tolist(), strict=True)
    ]
    gaps = np.array([epsilon_gap(*both) for both in settings])[repeats]
    sizes = np.nan_to_num(reference.sizes[reference.main_inputs[pairs.reference]], nan=1)
    effects = gaps * reference.is_leaf[pairs.reference] / (2 * sizes**2 + 1e-30)
    is_changed = np.array([_factors_differ(*both) for both in settings], bool)[repeats]
    for side, calls in ((reference, pairs.reference), (candidate, pairs.candidate)):
        is_changed |= np.isin(calls, _with_lone_parameter(side, rows[side.label]))
    return np.where(is_changed & pairs.same_code & reference.is_native, np.inf, effects)


def _with_lone_parameter(side: Side, matched: Column) -> Column:
    """The layers with a parameter that has no counterpart, and is known not to be zero."""
    slots = np.flatnonzero((side.roles == Role.PARAMETER) & (side.peaks[side.values] > 0))
    owners = side.owners[slots[~np.isin(slots, matched)]]
    layers: Column = owners[side.is_leaf[owners]]
    return layers


def _factors_differ(ours: dict[str, str], theirs: dict[str, str]) -> bool:
    names = [name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]]
    return any(
        _numbers_differ(ours[name], theirs[name])
        for name in names
        if _FACTORS & set(name.lower().split("_"))
    )


def _numbers_differ(ours: str, theirs: str) -> bool:
    try:
        return not math.isclose(float(ours), float(theirs), rel_tol=1e-2)
    except ValueError:
        return False
