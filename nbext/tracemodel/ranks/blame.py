"""Tells the faults that began on a rank from those that other ranks sent to it.

`_Blame` orders the findings of all ranks and leaves out each that an earlier one can explain.
`_Pipeline` does that between the stages of a pipeline, which have no common order.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import TypeAlias

import numpy as np

from tracemodel.findings import messages
from tracemodel.findings.model import Ranks, Status, Tone, Values, Verdict
from tracemodel.log.log import Log
from tracemodel.log.schema import MOST_FINDINGS, NONE, Gap, Role
from tracemodel.ranks.digest import Arrival, BadTensor, Digest, RankFinding, Source
from tracemodel.ranks.tensors import Counterparts

Digests: TypeAlias = Mapping[int, Digest]

_MOST_SEARCHED = 2
"""How many earlier findings are searched for a tensor's content. Each search opens two ranks."""
_MOST_SENDERS = 16
_CAST_ERROR = 0.01
"""How far a statistic moves when a tensor is sent in half precision."""


def verdict_of_ranks(
    digests: Digests, world_size: int, log_of: Callable[[int], Log], is_in_doubt: bool
) -> Verdict:
    """`log_of` is asked only for ranks with a finding that the digests leave in doubt."""
    present, absent = list(digests), [rank for rank in range(world_size) if rank not in digests]
    # The ranks of one job run one loop, so the first that has warnings speaks for all.
    warned = [rank for rank, digest in digests.items() if digest.has_warnings]
    warnings = [
        replace(warning, ranks={rank: warning.call})
        for rank in warned[:1]
        for warning in log_of(rank).training.warnings
    ]
    blame, status = _Blame(digests, log_of), _joint_status(digests, is_whole=not absent)
    if is_in_doubt and status.state == "clear":
        unseen = [status.gaps.get(Gap.STEPS), "whether the ranks traced the same step"]
        gaps = status.gaps | {Gap.STEPS: "; ".join(filter(None, unseen))}
        status = status._replace(tone="partial", gaps=gaps)
    if blame.causes:
        first = blame.causes[0]
        may_be_sent = first.evidence.can_receive or first.evidence.arrival >= Arrival.LIKELY
        ranks = Ranks(present, absent, list(first.ranks), may_be_sent)
        findings = [
            replace(cause, lines=messages.describe_on_ranks(cause, blame.reached[cause], ranks))
            for cause in blame.causes
        ]
        return Verdict(findings, status, ranks, warnings)
    if troubled := _troubled_ranks(digests):
        digest = digests[troubled[0]]
        ranks = Ranks(present, absent, troubled, digest.lost_contact)
        return Verdict([], digest.status._replace(tone="troubled"), ranks, warnings)
    return Verdict([], status, Ranks(present, absent, warned[:1]), warnings)


def _troubled_ranks(digests: Digests) -> list[int]:
    """The first rank that failed, or else that lost contact, and those that ended as it did."""
    ranks = (
        [rank for rank, digest in digests.items() if digest.failed]
        or [rank for rank, digest in digests.items() if digest.lost_contact]
        or [rank for rank, digest in digests.items() if digest.status.tone == "troubled"]
    )
    return [rank for rank in ranks if _ending(digests[rank]) == _ending(digests[ranks[0]])]


def _ending(digest: Digest) -> tuple[object, ...]:
    status = digest.status
    if status.state == "interrupted":
        return status.error, status.detail, status.calls
    if status.state in ("raised", "stopped_on_nan"):
        return status.error, status.detail
    return status.state, *map(status.gaps.get, (Gap.BACKWARD, Gap.DEVICE_FAILED, Gap.NAN_RESULT))


def _joint_status(digests: Digests, *, is_whole: bool) -> Status:
    """That of ranks without trouble. A rank without calls, such as an idle one, leaves no gap."""
    statuses = [digest.status for digest in digests.values()]
    gaps = messages.gaps_of_ranks({rank: digest.status.gaps for rank, digest in digests.items()})
    tones = {status.tone for status in statuses}
    tone: Tone = "partial" if gaps or "partial" in tones or not is_whole else "healthy"
    tone = "neutral" if tones == {"neutral"} else tone
    if not (calls := sum(status.calls for status in statuses)):
        return statuses[0]._replace(tone=tone)
    seen = {status.values for status in statuses if status.calls}
    values: Values = "unchecked" if "unchecked" in seen else "finite"
    if "masked" in seen:
        values = "masked"
    evicted = sum(status.evicted for status in statuses)
    return Status("clear", tone, calls, values, gaps, evicted=evicted)


class _Blame:
    def __init__(self, digests: Digests, log_of: Callable[[int], Log]) -> None:
        self._digests, self._log_of = digests, log_of
        self._pipeline = _Pipeline(digests)
        self.causes: list[RankFinding] = []
        """In the order they happened. Each is as the first of its `ranks` saw it."""
        self.reached: dict[RankFinding, set[int]] = defaultdict(set)
        """The ranks to which each cause spread."""
        for finding in self._joined_findings():
            if len(self.causes) < MOST_FINDINGS and not self._was_received(finding):
                self.causes.append(finding)
        self._put_makers_first()

    def _joined_findings(self) -> list[RankFinding]:
        """Ranks that had the same fault in the same place at the same moment share one finding.

        What one stage of a pipeline sent to another is left out.
        """
        joined: dict[tuple[object, ...], RankFinding] = {}
        by_id, sources = {}, self._pipeline.sources
        for rank, digest in self._digests.items():
            for number, finding in enumerate(digest.findings):
                if (rank, number) not in sources:
                    evidence = finding.evidence
                    key = finding.kind, evidence.place, evidence.can_receive, evidence.moment[:3]
                    by_id[rank, number] = joined.setdefault(key, replace(finding, ranks={}))
                    joined[key].ranks.setdefault(rank, finding.call)
        for (rank, _), source in sources.items():
            self.reached[by_id[source]].add(rank)
        ordered = sorted(joined.values(), key=lambda finding: finding.evidence.moment)
        if any(self._are_stages(finding, ordered[0]) for finding in ordered):
            ordered.sort(key=self._order_among_stages)
        return ordered

    def _order_among_stages(self, finding: RankFinding) -> tuple[int, bool, bool]:
        """Stages call different modules, so only the step is common to them."""
        evidence = finding.evidence
        may_be_sent = evidence.arrival >= Arrival.LIKELY and not self.reached[finding]
        return evidence.step, may_be_sent or evidence.can_receive, finding.kind == "nonfinite_grad"

    def _put_makers_first(self) -> None:
        """Stages that are built alike pass for replicas if a tensor changes on its way.

        A bad input then seems to come first, though another rank made it. Nothing proves that it
        was sent, so both findings stay.
        """
        for position in range(len(self.causes)):
            receiver, *later = self.causes[position:]
            maker = next((cause for cause in later if self._may_have_fed(cause, receiver)), None)
            if maker is not None:
                self.causes.remove(maker)
                self.causes.insert(position, maker)

    def _may_have_fed(self, maker: RankFinding, receiver: RankFinding) -> bool:
        made, got = maker.evidence, receiver.evidence
        return (
            maker.kind == receiver.kind == "nonfinite"
            and made.arrival < Arrival.LIKELY <= got.arrival
            and not made.can_receive
            and maker.ranks.keys().isdisjoint(receiver.ranks)
            and any(sent.step <= got.step for sent in made.exits)
            and all(self._digests[cause.rank].stage.may_send for cause in (maker, receiver))
            and not self._are_stages(maker, receiver)
        )

    def _are_stages(self, first: RankFinding, second: RankFinding) -> bool:
        return self._pipeline.are_stages(first.rank, second.rank)

    def _was_received(self, finding: RankFinding) -> bool:
        if finding.kind == "exception":
            return finding.evidence.can_receive and self._has_crash()
        earlier = [
            cause
            for cause in self.causes
            if cause.kind != "exception" and self._is_earlier(cause, finding)
        ]
        sender = next(self._senders(finding, earlier), None)
        if sender is not None:
            self.reached[sender].update(finding.ranks, self.reached[finding])
        return sender is not None

    def _has_crash(self) -> bool:
        """Whether a rank raised for a reason of its own."""
        return any(
            digest.failed
            or any(f.kind == "exception" and not f.evidence.can_receive for f in digest.findings)
            for digest in self._digests.values()
        )

    def _is_earlier(self, first: RankFinding, second: RankFinding) -> bool:
        if self._are_stages(first, second) and first.evidence.step != second.evidence.step:
            return first.evidence.step < second.evidence.step
        return first.evidence.moment < second.evidence.moment

    def _senders(self, finding: RankFinding, earlier: list[RankFinding]) -> Iterator[RankFinding]:
        """The `earlier` causes that can explain it. Those that need no rank opened come first."""
        evidence = finding.evidence
        for cause in earlier:
            holders = [self._digests[rank] for rank in (*cause.ranks, *self.reached[cause])]
            is_held = any(digest.last_bad_pass >= evidence.passes for digest in holders)
            is_sent = evidence.can_receive and cause.ranks.keys() != finding.ranks.keys()
            if (is_sent and is_held) or self._came_by_weights(cause, finding):
                yield cause
        if evidence.slot != NONE and evidence.source == Source.UNKNOWN:
            elsewhere = (cause for cause in earlier if finding.rank not in cause.ranks)
            for cause in islice(elsewhere, _MOST_SEARCHED):
                if cause.evidence.passes == evidence.passes and self._share_tensor(cause, finding):
                    yield cause

    def _came_by_weights(self, cause: RankFinding, finding: RankFinding) -> bool:
        earlier, later = cause.evidence, finding.evidence
        if later.slot == NONE or later.source == Source.DATA:
            return False
        if earlier.passes == later.passes:
            # FSDP gives every rank the bad shard of one.
            is_gathered = earlier.source == Source.SHARD and earlier.path == later.path
            return is_gathered and later.source != Source.SHARD
        # Gradients are summed over the ranks, so one bad step spoils everyone's weights.
        may_spoil = any(digest.may_spoil_weights for digest in self._digests.values())
        if not may_spoil or (self._are_stages(cause, finding) and earlier.step == later.step):
            return False
        prefix = later.path and later.path + "."
        shards = (path for digest in self._digests.values() for path in digest.bad_shards)
        return later.source == Source.WEIGHT or any(path.startswith(prefix) for path in shards)

    def _share_tensor(self, cause: RankFinding, finding: RankFinding) -> bool:
        """A collective that was not recorded leaves the same bits on both ranks."""
        sender, receiver = self._log_of(cause.rank), self._log_of(finding.rank)
        site, slot = receiver.site_of(finding.call), finding.evidence.slot
        is_plain = site.qualified_name.startswith("torch.nn.modules.") and not site.has_submodules
        is_local = site.kind == "op" or (is_plain and site.type != "SyncBatchNorm")
        if is_local or cause.evidence.slot == NONE:
            return False
        twin = Counterparts(receiver, sender).slot(slot)
        row = receiver.values[receiver.slots[slot].value]
        if twin == NONE or not row.fingerprint or row.fingerprint != _fingerprints(sender)[twin]:
            return False
        # Tensors of nothing but NaN are equal by chance too.
        return not np.isnan(row.min) or _share_one_model(sender, cause, receiver)


def _share_one_model(sender: Log, cause: RankFinding, receiver: Log) -> bool:
    """Whether both were given the same data, and are not replicas that did the same with it."""
    end = cause.evidence.slot
    start = next(iter(sender.slots_of(sender.root_of(cause.call), Role.INPUT)), end)
    is_known = np.isin(_fingerprints(sender)[start:end], _fingerprints(receiver))
    outputs = is_known[sender.slots.column("role")[start:end] == Role.OUTPUT]
    return bool(is_known[:1].any() and not (len(outputs) and outputs.all()))


def _fingerprints(log: Log) -> np.ndarray:
    """By slot."""
    fingerprints: np.ndarray = log.values.column("fingerprint")[log.slots.column("value")]
    return fingerprints


_FindingId: TypeAlias = tuple[int, int]
"""A rank, and the number of one of its findings."""


class _Pipeline:
    """Follows a NaN from the stage that made it to the stages that were sent it.

    A trace need not show a send, and clocks tell nothing. The content shows the way: a tensor
    leaves the modules of one rank and enters those of another.
    """

    def __init__(self, digests: Digests) -> None:
        self._digests = digests
        takers = defaultdict(set)
        for rank, digest in digests.items():
            for fingerprint in digest.stage.inputs:
                takers[fingerprint].add(rank)
        self._next = {
            rank: {taker for output in digest.stage.outputs for taker in takers[output]} - {rank}
            for rank, digest in digests.items()
        }
        self._fed = set().union(*self._next.values())
        findings = [
            ((rank, number), finding)
            for rank, digest in digests.items()
            for number, finding in enumerate(digest.findings)
            if finding.kind != "exception"
        ]
        findings.sort(key=lambda item: (item[1].evidence.arrival, item[1].evidence.step))
        self._findings = dict(findings)
        self._exits: dict[object, list[tuple[_FindingId, BadTensor]]] = defaultdict(list)
        for sender, finding in findings:
            for tensor in finding.evidence.exits:
                self._exits[tensor.counts].append((sender, tensor))
        self.sources: dict[_FindingId, _FindingId] = {}
        """For each finding that another stage sent, the finding with which it began."""
        # From the strongest evidence to the weakest, which then cannot turn a chain around.
        for senders in (self._by_same_bits, self._by_statistics, self._by_direction):
            self._link(senders)

    def are_stages(self, rank: int, other: int) -> bool:
        """As opposed to ranks that run the same layers side by side."""
        is_same_code = self._digests[rank].stage.modules == self._digests[other].stage.modules
        is_chained = all(stage in self._fed or self._next[stage] for stage in (rank, other))
        return is_chained or not is_same_code

    def _link(self, senders_of: Callable[[int, RankFinding], Iterable[_FindingId]]) -> None:
        """Findings that only explain each other are left as they are."""
        waiting: dict[_FindingId, list[_FindingId]] = {}
        for receiver, finding in self._findings.items():
            if finding.evidence.arrival and receiver not in self.sources:
                others = (
                    sender
                    for sender in senders_of(receiver[0], finding)
                    if sender[0] != receiver[0] and self.sources.get(sender) != receiver
                )
                if senders := list(islice(others, _MOST_SENDERS)):
                    waiting[receiver] = senders
        has_progressed = True
        while has_progressed:
            has_progressed = False
            for receiver, senders in list(waiting.items()):
                starts = (self._start_of(sender) for sender in senders)
                if source := next((start for start in starts if start not in waiting), None):
                    self.sources[receiver] = source
                    del waiting[receiver]
                    has_progressed = True
        self.sources = {receiver: self._start_of(receiver) for receiver in self.sources}

    def _start_of(self, finding: _FindingId) -> _FindingId:
        while finding in self.sources:
            finding = self.sources[finding]
        return finding

    def _matches(self, finding: RankFinding) -> Iterator[tuple[_FindingId, BadTensor, BadTensor]]:
        """Each sender with what it sent and what arrived, if both have as many NaN and Inf."""
        for got in finding.evidence.entries:
            yield from ((sender, sent, got) for sender, sent in self._exits.get(got.counts, ()))

    def _by_same_bits(self, rank: int, finding: RankFinding) -> Iterator[_FindingId]:
        # Tensors of nothing but NaN are equal by chance too.
        for sender, sent, got in self._matches(finding):
            if sent.fingerprint == got.fingerprint != 0 and got.norm > 0:
                yield sender

    def _by_statistics(self, rank: int, finding: RankFinding) -> Iterator[_FindingId]:
        if self._is_first_stage(rank, finding):
            return
        for sender, sent, got in self._matches(finding):
            ours, theirs = finding.evidence, self._findings[sender].evidence
            # Among replicas, it would have come the other way: by a collective or the weights.
            is_replica_link = ours.arrival >= Arrival.LIKELY and not (
                theirs.can_receive and theirs.arrival != Arrival.CERTAIN
            )
            if sent.step <= ours.step and (
                self.are_stages(rank, sender[0]) or (is_replica_link and _is_cast(sent, got))
            ):
                yield sender

    def _by_direction(self, rank: int, finding: RankFinding) -> Iterator[_FindingId]:
        """Activations go on to the next stage, and gradients come back from it."""
        step, arrival = finding.evidence.step, finding.evidence.arrival
        if finding.kind == "nonfinite_grad":
            for taker in sorted(self._next[rank]):
                senders = ((taker, number) for number in range(len(self._digests[taker].findings)))
                yield from (sender for sender in senders if self._began_by(sender, step))
        elif not self._is_first_stage(rank, finding):
            matching = (sender for sender, _, _ in self._matches(finding))
            yield from (sender for sender in matching if self.are_stages(rank, sender[0]))
            if arrival == Arrival.LIKELY and rank in self._fed:
                for sender, other in self._findings.items():
                    is_sent = any(sent.step <= step for sent in other.evidence.exits)
                    if is_sent and rank in self._next[sender[0]]:
                        yield sender
        if arrival == Arrival.CERTAIN:
            yield from (sender for sender in self._findings if self._began_by(sender, step))
            yield from (sender for sender in self._findings if self.are_stages(rank, sender[0]))

    def _began_by(self, finding: _FindingId, step: int) -> bool:
        return finding in self._findings and self._findings[finding].evidence.step <= step

    def _is_first_stage(self, rank: int, finding: RankFinding) -> bool:
        """Its inputs are data, whatever they resemble. It receives only gradients."""
        is_first = bool(self._next[rank]) and rank not in self._fed
        return is_first and finding.evidence.arrival != Arrival.CERTAIN


def _is_cast(sent: BadTensor, got: BadTensor) -> bool:
    pairs = (sent.least, got.least), (sent.greatest, got.greatest), (sent.norm, got.norm)
    return all(math.isclose(*pair, rel_tol=_CAST_ERROR) for pair in pairs)
