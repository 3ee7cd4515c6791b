"""What the other ranks add to the verdict of a comparison, which itself has one log a side."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np

from tracemodel.comparison.conclusion import Conclusion, grounds
from tracemodel.comparison.evidence import are_close, doubting, losses
from tracemodel.comparison.metrics import plain
from tracemodel.comparison.rows import Outcome
from tracemodel.comparison.side import SIDE_NAMES
from tracemodel.findings.messages import at_step
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, Gap, Role
from tracemodel.log.wording import call_name, rank_names
from tracemodel.ranks.run import Run
from tracemodel.ranks.tensors import Counterparts


def of_earliest_rank(by_rank: Mapping[int, tuple[Outcome, Conclusion]]) -> tuple[int, Conclusion]:
    """The rank that diverges first, and its conclusion, which names the ranks that share it."""
    moments = {rank: _moment_of_divergence(*compared) for rank, compared in by_rank.items()}
    rank = min(moments, key=moments.__getitem__)
    outcome, (verdict, agrees, first) = by_rank[rank]
    shared = grounds(outcome)
    alike = [
        other
        for other, (theirs, _) in by_rank.items()
        if moments[other] == moments[rank] and (first is not None or grounds(theirs) == shared)
    ]
    where = f"On {rank_names(alike)}: "
    if agrees:
        where = f"All {len(by_rank):,} ranks agree. On rank {rank}: "
    first = first and first._replace(headline=where + first.headline)
    return rank, Conclusion(where + verdict, agrees, first)


def _moment_of_divergence(outcome: Outcome, conclusion: Conclusion) -> tuple[bool, float]:
    """A difference reaches the other ranks only after it has arisen."""
    reference, culprit = outcome.reference, outcome.culprit
    if conclusion.first is None or culprit is None:
        return conclusion.agrees, math.inf
    slot = int(outcome.rows["reference"][culprit.row]) if culprit.row != NONE else NONE
    if slot == NONE:
        slot = int(np.argmax(reference.owners >= conclusion.first.reference))
    # Ranks may differ in their operators, so only the tensors of modules are counted.
    moment = np.count_nonzero(~reference.is_op[reference.owners[:slot]])
    return False, float(moment)


def with_doubts(conclusion: Conclusion, outcome: Outcome, runs: Mapping[int, Run]) -> Conclusion:
    """For joined ranks. `runs` has the sides that have several: 0 is the reference."""
    doubts = (doubt for own, run in runs.items() for doubt in _doubts(outcome, own, run))
    if conclusion.agrees and (doubt := next(doubts, "")):
        return Conclusion(doubting(doubt), False, None)
    return conclusion


def _doubts(outcome: Outcome, own: int, run: Run) -> Iterator[str]:
    """A joined log has the calls and the fate of one rank, which the others may not share."""
    side = outcome.both[own]
    shown = side.log.rank
    for log in run.logs():
        subject = f"rank {log.rank} of the {side.label}"
        yield from losses(log, subject)
        if Gap.STEPS in log.gaps or log.settled.calls:
            yield f"{subject} ran steps that it did not record"
        to_shown = run.counterparts(log.rank, shown)
        for call in log.children_of(NONE).tolist():
            if log.site_of(call).kind == "op":
                continue
            name = call_name(log, call) + at_step(log, call)
            if to_shown.call(call) == NONE:
                yield f"{subject} ran {name}, which could not be joined with rank {shown}"
            elif not _is_result_covered(outcome, own, log, call, to_shown):
                yield f"{name} returned other values on {subject} than those that were compared"


def _is_result_covered(
    outcome: Outcome, own: int, log: Log, call: int, to_shown: Counterparts
) -> bool:
    """Of the ranks' copies of a result only one is in a row. The others must be as good."""
    side, other = outcome.both[own], outcome.both[1 - own]
    form = log.calls[call].output_form
    if form == NONE or log.forms[form] != side.form(to_shown.call(call), Role.OUTPUT):
        return False
    for slot in log.slots_of(call, Role.OUTPUT):
        value, joined = log.slots[slot].value, to_shown.slot(slot)
        signature = log.signature_of(value)
        is_copy = signature.sharding is None or signature.sharding.is_replicated
        is_copy &= signature.shape == side.signature(joined).shape
        if not is_copy or log.values[value].fingerprint == side.fingerprints[side.values[joined]]:
            continue
        copy = plain(log.materialize(value)) if value in log.store else None
        partners = outcome.rows[other.label][outcome.rows[side.label] == joined].tolist()
        if not all(are_close(outcome, other.read(partner), copy) for partner in partners):
            return False
    return True


def with_absent_ranks(conclusion: Conclusion, runs: Mapping[int, Run]) -> Conclusion:
    """Runs are not known to agree if a rank of either went unseen."""
    for own, run in runs.items():
        if absent := sorted(set(range(run.world_size)).difference(run.ranks)):
            opening = "No divergence was found." if conclusion.agrees else conclusion.verdict
            verdict = f"{opening} The {SIDE_NAMES[own]} lacks {rank_names(absent)}."
            conclusion = conclusion._replace(verdict=verdict, agrees=False)
    return conclusion
