"""Fills in every row: in bulk where fingerprints or shapes decide, else with a `Checker`."""

from __future__ import annotations

import numpy as np

from tracemodel.analysis.comparison.checking.known_changes import predicted_errors
from tracemodel.analysis.comparison.checking.one_row import Case, Checker, Result
from tracemodel.analysis.comparison.checking.reading import Reader
from tracemodel.analysis.comparison.rows import METRICS, Basis, Pairs, State
from tracemodel.analysis.comparison.side import Side, summary_distance
from tracemodel.analysis.comparison.tolerance import SINGLE, Tolerance
from tracemodel.analysis.subtrees import Numbers, mix
from tracemodel.log.progress import progress
from tracemodel.log.rows import NONE, SOME, Role

_RESULTS = ("state", "basis", *METRICS)
_BATCH = 4096


def check_rows(
    reference: Side, candidate: Side, pairs: Pairs, rows: Numbers, tolerance: Tolerance | None
) -> None:
    """Fill in the rows. Two values that meet again, as an output and an input, are judged once."""
    left, right = _values(reference, rows["reference"]), _values(candidate, rows["candidate"])
    is_settled = _settle_without_reading(reference, candidate, rows, left, right)
    is_misshapen = _misshapen(reference, candidate, pairs, rows)
    rows[list(_RESULTS)][is_misshapen] = Result(State.DIFFERS, Basis.SHAPE)
    open_rows = np.flatnonzero(~is_settled & ~is_misshapen)
    is_inner = (reference.is_op[pairs.reference] & (pairs.parent != NONE))[rows["pair"][open_rows]]
    predicted = predicted_errors(reference, candidate, pairs, rows)
    # A changed block returns its last layer's output, which that layer's result must not settle.
    is_apart = (np.isinf(predicted) & ~reference.is_leaf[pairs.reference])[rows["pair"]]
    is_apart = (is_apart & (rows["role"] == Role.OUTPUT))[open_rows]
    keys = mix(left[open_rows], 4 * right[open_rows].astype(np.int64) + 2 * is_apart + is_inner)
    _, first, repeats = np.unique(keys, return_index=True, return_inverse=True)
    chosen = np.sort(open_rows[first])
    roundoffs = _roundoffs(reference, candidate, pairs, rows)
    checker = Checker(Reader(reference, candidate, pairs), tolerance)
    is_unequal = np.zeros(len(rows), bool)
    if tolerance == (0, 0):
        is_unequal = _bits_differ(reference, candidate, left, right)
    cases = (
        case
        for batch in np.array_split(chosen, len(chosen) // _BATCH + 1)
        for case in _cases(
            reference, candidate, pairs, rows[batch], roundoffs[batch], is_unequal[batch], predicted
        )
    )
    results = rows[list(_RESULTS)]
    for row, case in zip(progress(chosen, len(chosen), "Comparing tensors"), cases, strict=True):
        results[row] = checker.check(case)
    for name in _RESULTS:
        rows[name][open_rows] = rows[name][open_rows[first][repeats]]


def _values(side: Side, slots: Numbers) -> Numbers:
    return np.where(slots == NONE, NONE, side.values[slots])


def _settle_without_reading(
    reference: Side, candidate: Side, rows: Numbers, left: Numbers, right: Numbers
) -> Numbers:
    """Fill in the rows that need no reading, and mark them."""
    dtypes = [side.by_signature(lambda one: hash(one.dtype), 0) for side in (reference, candidate)]
    same_size = reference.numels[left] == candidate.numels[right]
    is_equal = reference.fingerprints[left] == candidate.fingerprints[right]
    is_equal &= (reference.fingerprints[left] != 0) & (dtypes[0][left] == dtypes[1][right])
    is_equal &= same_size & ~reference.is_sharded[left] & ~candidate.is_sharded[right]
    for name, cell in zip(_RESULTS, (State.AGREES, Basis.FINGERPRINT, 0, 0, 1, 0), strict=False):
        rows[name][is_equal] = cell
    is_missing = (left == NONE) | (right == NONE)
    is_zero = np.fmax(reference.peaks[left], candidate.peaks[right]) == 0
    rows["state"][is_missing & ~is_zero] = State.DIFFERS
    is_unread = (reference.counts("note")[left] != NONE) | (candidate.counts("note")[right] != NONE)
    is_unread &= np.isnan(reference.sizes[left]) | np.isnan(candidate.sizes[right])
    settled: Numbers = is_equal | is_missing | (is_unread & same_size)
    return settled


def _misshapen(reference: Side, candidate: Side, pairs: Pairs, rows: Numbers) -> Numbers:
    """By row: other code may reshape its output, but not the same code given the same shape."""
    ours, theirs = (
        side.by_signature(
            lambda one: 0 if one.shape is None or one.sharding else hash(one.shape), 0
        )
        for side in (reference, candidate)
    )
    given = (
        ours[reference.main_inputs[pairs.reference]],
        theirs[candidate.main_inputs[pairs.candidate]],
    )
    is_bound = (pairs.same_code & (given[0] == given[1]))[rows["pair"]] & (
        rows["role"] == Role.OUTPUT
    )
    left, right = (
        ours[reference.values[rows["reference"]]],
        theirs[candidate.values[rows["candidate"]]],
    )
    misshapen: Numbers = is_bound & (left != right) & (left != 0) & (right != 0)
    return misshapen


def _roundoffs(reference: Side, candidate: Side, pairs: Pairs, rows: Numbers) -> Numbers:
    """By row: the coarsest precision so far, which a cast back to float32 does not undo."""
    by_pair = np.maximum(reference.roundoffs[pairs.reference], candidate.roundoffs[pairs.candidate])
    # Code outside torch often computes in float32 whatever it is given.
    is_torch = np.array([one.qualified_name.startswith("torch.") for one in reference.log.sites])
    is_pure = pairs.same_code & (is_torch[reference.sites[pairs.reference]] > 0)
    floors = np.where(is_pure, 0, SINGLE)[rows["pair"]]
    roundoffs: Numbers = np.maximum(np.maximum.accumulate(by_pair[rows["pair"]]), floors)
    return roundoffs


def _bits_differ(reference: Side, candidate: Side, left: Numbers, right: Numbers) -> Numbers:
    """Whether fingerprints prove it. Each kind of device has its own hash, and -0 equals 0."""
    kinds, is_plain = [], []
    for side, values in ((reference, left), (candidate, right)):
        kind = side.by_signature(
            lambda one: hash((one.shape, one.dtype, one.layout, one.device.partition(":")[0])), 0
        )
        kinds.append(kind[values])
        is_exact = (side.counts("zeros") == 0) & (side.counts("nan") == 0) | ~side.is_float
        is_plain.append((is_exact & ~side.is_sharded & (side.fingerprints != 0))[values])
    differ: Numbers = reference.fingerprints[left] != candidate.fingerprints[right]
    differ &= (kinds[0] == kinds[1]) & is_plain[0] & is_plain[1]
    return differ


def _cases(
    reference: Side,
    candidate: Side,
    pairs: Pairs,
    rows: Numbers,
    roundoffs: Numbers,
    is_unequal: Numbers,
    predicted: Numbers,
) -> list[Case]:
    left, right = reference.values[rows["reference"]], candidate.values[rows["candidate"]]
    calls, others = pairs.reference[rows["pair"]], pairs.candidate[rows["pair"]]
    roles, same_code = rows["role"], pairs.same_code[rows["pair"]]
    has_mask = reference.is_mask[left] | candidate.is_mask[right]
    is_float = reference.is_float[left], candidate.is_float[right]
    is_comparable = (reference.numels[left] == candidate.numels[right]) & ~(
        has_mask & (is_float[0] | is_float[1])
    )
    is_inner = reference.is_op[calls] & (pairs.parent[rows["pair"]] != NONE)
    columns = (
        *(rows[name] for name in ("pair", "role", "reference", "candidate")),
        np.where(is_float[0] | is_float[1], roundoffs, 0),
        np.maximum(reference.angle_errors[calls], candidate.angle_errors[others]),
        np.fmax(reference.sizes[left], candidate.sizes[right]),
        reference.source_sizes(rows["reference"]),
        reference.numels[left],
        summary_distance(reference, candidate, left, right),
        summary_distance(reference, candidate, left, right, extremes=False),
        np.fmax(reference.peaks[left], candidate.peaks[right]),
        is_comparable,
        _count_differs(reference.faults[:, left], candidate.faults[:, right]).any(0) | is_unequal,
        (reference.fingerprints[left] == 0) | (candidate.fingerprints[right] == 0),
        has_mask,
        np.where(roles == Role.OUTPUT, predicted[rows["pair"]], 0),
        (roles == Role.PARAMETER) & same_code & (reference.steps[calls] == 0),
        (roles == Role.INPUT) & ~same_code & pairs.is_final[rows["pair"]],
        (roles == Role.OUTPUT) & reference.may_center[calls],
        ~is_inner & (roles != Role.PARAMETER) & (roles != Role.BUFFER),
    )
    return list(map(Case._make, zip(*(column.tolist() for column in columns), strict=True)))


def _count_differs(ours: Numbers, theirs: Numbers) -> Numbers:
    is_vague = (ours == SOME) | (theirs == SOME)
    differs = np.where(is_vague, (ours > 0) != (theirs > 0), ours != theirs)
    known: Numbers = differs & (ours != NONE) & (theirs != NONE)
    return known
