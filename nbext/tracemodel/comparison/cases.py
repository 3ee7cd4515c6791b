"""What is known of each pair of tensors before they are read.

Fingerprints and shapes settle many rows in bulk. Each of the others becomes a `Case`, with all the
facts that `check` needs to judge it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from tracemodel.comparison import metrics
from tracemodel.comparison.checksums import by_checksums
from tracemodel.comparison.metrics import SINGLE, Epsilon
from tracemodel.comparison.pairs import Pairs
from tracemodel.comparison.rows import Basis, Outcome, Result, State, is_summed
from tracemodel.comparison.side import Side, summary_distance
from tracemodel.log.index import Column, mix
from tracemodel.log.schema import NONE, SOME, Role, Signature

_FACTORS = frozenset({"scale", "scaling", "multiplier", "factor", "slope", "theta", "temperature"})
_BATCH = 4096


# Rows that need no tensor to be read


def _fill(rows: Column, chosen: Column, result: Result) -> None:
    for name, cell in zip(Result._fields[:-1], result[:-1], strict=True):
        rows[name][chosen] = cell


def settle_without_reading(outcome: Outcome) -> Column:
    """Fill in the rows with equal fingerprints, other shapes or a missing tensor, and mark them."""
    (reference, candidate), rows = outcome.both, outcome.rows
    left, right = reference.values_in(rows), candidate.values_in(rows)
    dtypes = [side.index.by_signature(lambda meta: hash(meta.dtype), 0) for side in outcome.both]
    same_size = reference.numels[left] == candidate.numels[right]
    is_equal = reference.fingerprints[left] == candidate.fingerprints[right]
    is_equal &= (reference.fingerprints != 0)[left] & (dtypes[0][left] == dtypes[1][right])
    shards = [side.index.by_signature(partial(_shard_hash, side), 0) for side in outcome.both]
    is_equal &= same_size & (shards[0][left] == shards[1][right]) & ~is_summed(reference, rows)
    _fill(rows, is_equal, Result(State.AGREES, Basis.FINGERPRINT, 0, 0, 1, 0))
    is_missing = (left == NONE) | (right == NONE)
    is_zero = (reference.peaks == 0)[left] | (candidate.peaks == 0)[right]
    rows["state"][is_missing & ~is_zero] = State.DIFFERS
    is_unread = (reference.counts("note") != NONE)[left] | (candidate.counts("note") != NONE)[right]
    is_unread &= np.isnan(reference.sizes)[left] | np.isnan(candidate.sizes)[right]
    is_misshapen = _is_misshapen(outcome)
    _fill(rows, is_misshapen, Result(State.DIFFERS, Basis.SHAPE))
    settled: Column = is_equal | is_missing | is_misshapen | (is_unread & same_size)
    for row, result in by_checksums(outcome, ~settled):
        _fill(rows, np.array([row]), result)
        rows["reason"][row], settled[row] = outcome.reasons.add(result.reason), True
    return settled


def _is_misshapen(outcome: Outcome) -> Column:
    """By row: other code may reshape its output, but not the same code given the same shape."""
    pairs, rows = outcome.pairs, outcome.rows
    shapes = [
        (side, calls, side.index.by_signature(_shape_hash, 0)) for side, calls in outcome.sides()
    ]
    same_input = np.equal(*(hashes[side.main_inputs[calls]] for side, calls, hashes in shapes))
    is_bound = (pairs.same_code & same_input)[rows["pair"]] & (rows["role"] == Role.OUTPUT)
    left, right = (hashes[side.values_in(rows)] for side, _, hashes in shapes)
    misshapen: Column = is_bound & (left != right) & (left != 0) & (right != 0)
    return misshapen


def _shard_hash(side: Side, signature: Signature) -> int:
    """Equal for the same part of a tensor, which is all that a rank answers for."""
    is_whole = signature.sharding is None or signature.sharding.is_replicated
    return 0 if is_whole else hash((signature.sharding, side.log.rank))


def _shape_hash(signature: Signature) -> int:
    return 0 if signature.shape is None or signature.sharding else hash(signature.shape)


def first_alike(outcome: Outcome, rows: Column, predicted: Column) -> Column:
    """By row: the first with the same values, since an output and an input are checked once."""
    (reference, candidate), pairs = outcome.both, outcome.pairs
    # A changed block returns its last layer's output, which that layer's result must not settle.
    is_changed_block = np.isinf(predicted) & ~reference.is_leaf[pairs.reference]
    is_apart = is_changed_block[rows["pair"]] & (rows["role"] == Role.OUTPUT)
    kinds = 2 * is_apart + pairs.is_inner_op[rows["pair"]]
    kinds += 4 * (rows["reference"] + 1) * is_summed(reference, rows)
    keys = mix(mix(reference.values_in(rows), candidate.values_in(rows)), kinds)
    _, first, repeats = np.unique(keys, return_index=True, return_inverse=True)
    originals: Column = first[repeats]
    return originals


# Known differences between two calls, whose effect may be too small for a tolerance to catch


def predicted_errors(outcome: Outcome) -> Column:
    """By pair: the relative error that its settings predict; infinite if of unknown size."""
    (reference, candidate), pairs = outcome.both, outcome.pairs
    ours, theirs = reference.sites[pairs.reference], candidate.sites[pairs.candidate]
    doubles = 2 * reference.is_double[pairs.reference] + candidate.is_double[pairs.candidate]
    keys = mix(mix(ours, theirs), doubles)
    _, first, repeats = np.unique(keys, return_index=True, return_inverse=True)
    both_calls = list(
        zip(pairs.reference[first].tolist(), pairs.candidate[first].tolist(), strict=True)
    )
    settings = [
        (reference.log.site_of(left).attributes, candidate.log.site_of(right).attributes)
        for left, right in both_calls
    ]
    epsilons = ((reference.epsilon(left), candidate.epsilon(right)) for left, right in both_calls)
    gaps = np.array([_chosen_gap(*both) for both in epsilons])[repeats]
    sizes = np.nan_to_num(reference.sizes[reference.main_inputs[pairs.reference]], nan=1)
    effects = gaps * reference.is_leaf[pairs.reference] / (2 * sizes**2 + 1e-30)
    is_changed = np.array([_factors_differ(*both) for both in settings], bool)[repeats]
    for side, calls in outcome.sides():
        is_changed |= np.isin(calls, _with_lone_parameter(side, outcome.rows[side.label]))
    return np.where(is_changed & pairs.same_code & reference.is_native, np.inf, effects)


def _chosen_gap(ours: Epsilon | None, theirs: Epsilon | None) -> float:
    """Two defaults differ only by their dtypes, which is part of a cast and no change."""
    are_defaults = ours and theirs and ours.is_default and theirs.is_default
    return 0.0 if are_defaults else metrics.epsilon_gap(ours, theirs)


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


# The rows that remain


class Case(NamedTuple):
    """A pair of tensors that needs checking."""

    pair: int
    role: int
    reference: int
    candidate: int
    roundoff: float
    """0 for integers, which must be equal."""
    angle_error: float
    """What rounded rotary frequencies explain."""
    size: float
    """The typical magnitude of an element."""
    source_size: float
    """The typical magnitude of what it was computed from."""
    numel: int
    distance: float
    """The relative distance between the summaries."""
    bulk_distance: float
    """The same without min and max, which single elements decide."""
    peak: float
    is_comparable: bool
    """Whether the summaries describe the same number of the same kind of things."""
    counts_differ: bool
    """Whether the summaries count different numbers of NaN or Inf."""
    bits_differ: bool
    """Whether they must be equal bit for bit, and the fingerprints prove that they are not."""
    is_printed: bool
    """Whether a summary is from another tool's dump."""
    has_mask: bool
    predicted_error: float
    """The error that a known difference of the calls predicts, such as their epsilons'."""
    is_original: bool
    """Whether it is a parameter that one class has before any training, and so only cast."""
    may_swap: bool
    """Whether it is the input of two models that may order batch and sequence differently."""
    may_center: bool
    """Whether it is the output of a norm."""
    is_carried: bool
    """Whether later calls inherit its error."""
    is_result: bool
    """Whether an outermost call returns it, here or later."""
    may_be_tf32: bool
    """Whether it may be the first to show what a product in TF32 did."""
    follows_tf32: bool
    """Whether it is an activation or a gradient that such a product may have come before."""


def cases_of(outcome: Outcome, chosen: Column, predicted: Column) -> Iterator[Case]:
    """A `Case` for each chosen row, worked out in batches. `predicted` is by pair."""
    (reference, candidate), pairs, rows = outcome.both, outcome.pairs, outcome.rows
    is_exact = ~reference.is_float[reference.values_in(rows)] | (outcome.tolerance == (0, 0))
    tf32 = np.logical_or(*(_reach_of_tf32(side, calls, rows) for side, calls in outcome.sides()))
    are_results = (
        np.isin(side.values_in(rows), side.values[side.index.results]) for side in outcome.both
    )
    by_row = {
        "roundoff": _roundoffs(outcome),
        "bits_differ": _bits_differ(outcome) & is_exact,
        "is_result": np.logical_or(*are_results),
        "may_be_tf32": tf32[0],
        "follows_tf32": tf32[1],
    }
    for batch in np.array_split(chosen, len(chosen) // _BATCH + 1):
        columns = {name: cells[batch] for name, cells in by_row.items()}
        columns |= _facts_of_values(reference, candidate, rows[batch])
        columns |= _facts_of_calls(reference, candidate, pairs, rows[batch], predicted)
        cells = (columns[name].tolist() for name in Case._fields)
        yield from map(Case._make, zip(*cells, strict=True))


def _facts_of_values(reference: Side, candidate: Side, rows: Column) -> dict[str, Column]:
    left, right = reference.values_in(rows), candidate.values_in(rows)
    has_mask = reference.is_mask[left] | candidate.is_mask[right]
    has_float = reference.is_float[left] | candidate.is_float[right]
    same_size = reference.numels[left] == candidate.numels[right]
    counts = reference.non_finite_counts[:, left], candidate.non_finite_counts[:, right]
    return {
        "size": np.fmax(reference.sizes[left], candidate.sizes[right]),
        "source_size": reference.source_sizes(rows["reference"]),
        "numel": reference.numels[left],
        "distance": summary_distance(reference, candidate, left, right),
        "bulk_distance": summary_distance(reference, candidate, left, right, extremes=False),
        "peak": np.fmax(reference.peaks[left], candidate.peaks[right]),
        "is_comparable": same_size & ~(has_mask & has_float) & ~is_summed(reference, rows),
        "counts_differ": _count_differs(*counts).any(0),
        "is_printed": (reference.fingerprints[left] == 0) | (candidate.fingerprints[right] == 0),
        "has_mask": has_mask,
    }


def _facts_of_calls(
    reference: Side, candidate: Side, pairs: Pairs, rows: Column, predicted: Column
) -> dict[str, Column]:
    pair, roles = rows["pair"], rows["role"]
    ours, theirs = pairs.reference[pair], pairs.candidate[pair]
    same_code = pairs.same_code[pair]
    return {
        **{name: rows[name] for name in ("pair", "role", "reference", "candidate")},
        "angle_error": np.maximum(reference.angle_errors[ours], candidate.angle_errors[theirs]),
        "predicted_error": np.where(roles == Role.OUTPUT, predicted[pair], 0),
        "is_original": (roles == Role.PARAMETER) & same_code & (reference.steps[ours] == 0),
        "may_swap": (roles == Role.INPUT) & ~same_code & pairs.is_final[pair],
        "may_center": (roles == Role.OUTPUT) & reference.may_center[ours],
        "is_carried": ~pairs.is_inner_op[pair] & ~np.isin(roles, (Role.PARAMETER, Role.BUFFER)),
    }


def _roundoffs(outcome: Outcome) -> Column:
    """By row: the coarsest precision so far, which a cast back to float32 does not undo."""
    pairs, rows = outcome.pairs, outcome.rows
    # Code outside torch often computes in float32 whatever it is given.
    is_torch = outcome.reference.index.by_site(
        lambda site: site.qualified_name.startswith("torch.")
    )
    floors = np.where(pairs.same_code & is_torch[pairs.reference], 0, SINGLE)[rows["pair"]]
    roundoffs = np.maximum(np.maximum.accumulate(outcome.roundoffs()[rows["pair"]]), floors)
    has_float = np.logical_or(*(side.is_float[side.values_in(rows)] for side in outcome.both))
    return np.where(has_float, roundoffs, 0)


def _reach_of_tf32(side: Side, calls: Column, rows: Column) -> Column:
    """By row: [whether it may be the first to show TF32, whether TF32 may precede it]."""
    users = np.flatnonzero(side.may_use_tf32)
    if not len(users):
        return np.zeros((2, len(rows)), bool)
    roles, own = rows["role"], calls[rows["pair"]]
    times = np.where(roles == Role.OUTPUT, side.exits[own], side.enters[own])
    # A call's own code runs until it returns. If it has no counterpart, any later row may show it.
    last = 2 * len(side.sites)
    ends = np.where(np.isin(users, calls), side.exits[users], last)
    reach = np.full(last + 1, NONE)
    reach[side.enters[users] + 1] = ends
    reach = np.maximum.accumulate(reach)[times]
    is_activation = np.isin(roles, (Role.INPUT, Role.OUTPUT))
    # A backward pass has products of its own, for which the library chooses anew.
    found: Column = np.array([reach >= times, reach != NONE]) & is_activation | (roles == Role.GRAD)
    return found


def _kind_of_hash(device_hash: int, meta: Signature) -> int:
    device = meta.device.partition(":")[0]
    return hash((meta.shape, meta.dtype, meta.layout, device, device != "cpu" and device_hash))


def _bits_differ(outcome: Outcome) -> Column:
    """By row: whether the fingerprints prove it. Each kind of device has its own hash."""
    # -0 equals 0 and NaN equals NaN, whatever their bits.
    fingerprints, kinds, is_plain = [], [], []
    for side in outcome.both:
        values = side.values_in(outcome.rows)
        kind = side.index.by_signature(partial(_kind_of_hash, side.log.device_hash), 0)
        is_exact = (side.counts("zeros") == 0) & (side.counts("nan") == 0) | ~side.is_float
        fingerprints.append(side.fingerprints[values])
        kinds.append(kind[values])
        is_plain.append((is_exact & ~side.is_sharded & (side.fingerprints != 0))[values])
    is_comparable = (kinds[0] == kinds[1]) & is_plain[0] & is_plain[1]
    differ: Column = is_comparable & (fingerprints[0] != fingerprints[1])
    return differ


def _count_differs(ours: Column, theirs: Column) -> Column:
    is_vague = (ours == SOME) | (theirs == SOME)
    differs = np.where(is_vague, (ours > 0) != (theirs > 0), ours != theirs)
    known: Column = differs & (ours != NONE) & (theirs != NONE)
    return known
