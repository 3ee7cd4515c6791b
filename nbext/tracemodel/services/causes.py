"""A trace's findings and warnings, as the widget lists them and marks them on its charts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tracemodel.findings.model import Verdict, cause_of_overflow
from tracemodel.log.forms import shorten
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, FindingRow
from tracemodel.log.training import WarningRow
from tracemodel.log.wording import call_name, count
from tracemodel.ranks.run import Run
from tracemodel.services.protocol import Json, finding_json

_MOST_LISTED = 10
"""Of the findings, and again of the warnings."""
_LONGEST_HINT = 300


def listing(run: Run, log: Log, is_ranked: bool) -> Json:
    """The findings and then the warnings. If the list `leads`, the verdict tells of its first.

    `log` is the one on display. If `is_ranked`, the list has those of the other ranks too.
    """
    verdict = run.verdict()
    findings = told = verdict.findings
    if not is_ranked:
        findings = verdict.findings_on(log.rank)
        # A crash comes last, and must not be lost among the rest.
        told = [*findings[:-1][: _MOST_LISTED - 1], *findings[-1:]]
    causes = _in_order(run, verdict, told)
    hidden = {"finding": len(findings) - len(told), "warning": len(verdict.warnings) - _MOST_LISTED}
    return {
        "findings": [_cause_json(cause, log.rank if is_ranked else None) for cause in causes],
        "leads": verdict.is_first_finding or verdict.is_first_warning,
        "more": [
            f"{count(amount, f'more {noun}')} in trace.{noun}s."
            for noun, amount in hidden.items()
            if amount > 0
        ],
    }


def _in_order(run: Run, verdict: Verdict, findings: list[FindingRow[Any]]) -> list[FindingRow[Any]]:
    """Where a divergence ends in NaN, the verdict tells of both, and must lead to the onset."""
    warnings = verdict.warnings[:_MOST_LISTED]
    if not (warnings and findings and verdict.is_first_finding):
        return [*findings, *warnings]
    onset, end = warnings[0], findings[0]
    log = run.log(end.rank if end.ranks else None)
    if cause_of_overflow(log, findings) is None or (end.ranks and onset.rank != end.rank):
        return [*findings, *warnings]
    when = f"{log.training.unit} {log.iteration_of(end.call):,}"
    sentence = f"It ends in NaN or Inf at {when}, in {call_name(log, end.call)}."
    # The finding's message begins with the warning's lines.
    end = replace(end, lines=(sentence, *end.lines[len(onset.lines) :]))
    return [onset, end, *findings[1:], *warnings[1:]]


def _cause_json(cause: FindingRow[Any], rank: int | None) -> Json:
    if rank is None:
        return finding_json(cause.call, cause.lines, forward=not isinstance(cause, WarningRow))
    rank = rank if rank in cause.ranks else cause.rank
    return {**finding_json(cause.ranks[rank], cause.lines), "rank": rank}


def marks(log: Log, causes: Sequence[FindingRow[Any]]) -> list[Json]:
    """The step in which each of the log's causes first shows."""
    found = []
    for cause in causes:
        own_step = None if cause.call == NONE else log.iteration_of(cause.call)
        step = cause.iteration if isinstance(cause, WarningRow) else own_step
        # A warning about a layer names its first call, which may lie in an earlier step.
        call = cause.call if step == own_step else None
        is_warning = isinstance(cause, WarningRow)
        found.append({"step": step, "call": call, "text": hint(cause), "isWarning": is_warning})
    placed = [mark for mark in found if mark["step"] is not None]
    kinds = ([mark for mark in placed if mark["isWarning"] is kind] for kind in (False, True))
    return [mark for kind in kinds for mark in kind[:_MOST_LISTED]]


def hint(cause: FindingRow[Any]) -> str:
    return shorten(cause.sentence, _LONGEST_HINT)
