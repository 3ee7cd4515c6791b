"""`Run`: the logs that a `Trace` shows, one for each rank.

The code for several ranks is imported when it is first used, so a plain trace does not wait for it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from tracemodel.capture.hooks import unobserved
from tracemodel.findings.model import Verdict, verdict_of
from tracemodel.log.errors import TensorUnavailable, TraceFormatError
from tracemodel.log.log import Log
from tracemodel.log.wording import rank_names

if TYPE_CHECKING:
    from tracemodel.formats.runs import LazyLogs
    from tracemodel.ranks.digest import Digest
    from tracemodel.ranks.tensors import Counterparts


class Run:
    """One log, or the saved logs of several ranks.

    A saved rank is opened when it is first needed. If it turns out to be damaged, it is left out
    from then on.
    """

    def __init__(self, source: Log | LazyLogs) -> None:
        self.is_distributed = not isinstance(source, Log)
        self.opened: dict[int, Log] = {}
        self._source = source
        self._problems = {} if isinstance(source, Log) else source.problems
        self._digests: dict[int, Digest] = {}
        self._verdict: tuple[list[int], Verdict] | None = None
        """With the ranks that it rests on."""
        self._counterparts: dict[tuple[int, int], Counterparts] = {}
        self._closed = False

    @property
    def world_size(self) -> int:
        return self._source.world_size

    @property
    def is_in_doubt(self) -> bool:
        """Whether the ranks may have traced different steps."""
        return not isinstance(self._source, Log) and bool(self._source.doubts)

    @property
    def ranks(self) -> list[int]:
        """Those that are not known to be damaged. Raises `TraceFormatError` if none is left."""
        if isinstance(self._source, Log):
            return [self._source.rank]
        if ranks := [rank for rank in self._source if rank not in self._problems]:
            return ranks
        raise TraceFormatError(self._problems[min(self._source)])

    def log(self, rank: int | None = None) -> Log:
        """By default that of `main_rank`. Raises `TraceFormatError` if it is missing or damaged."""
        source = self._source
        if isinstance(source, Log):
            if (catch_up := source.catch_up) is not None:
                catch_up()
            return source
        rank = self.main_rank() if rank is None else rank
        if rank in source and rank not in self.opened and rank not in self._problems:
            try:
                with unobserved():
                    self.opened[rank] = source[rank]
                if self._closed:
                    self.opened[rank].store.close()
            except (TraceFormatError, OSError) as error:
                self._problems[rank] = str(error)
        if rank not in self.opened:
            raise TraceFormatError(f"Rank {rank} is left out: {self._problem(rank)}")
        return self.opened[rank]

    def logs(self, ranks: Iterable[int] | None = None) -> Iterator[Log]:
        """Opens one rank after the other, and skips those that are damaged."""
        for rank in self.ranks if ranks is None else ranks:
            try:
                log = self.log(rank)
            except TraceFormatError:
                # With no rank left, asking for the ranks raises with the cause.
                if rank not in self.ranks:
                    continue
                raise
            yield log

    def verdict(self) -> Verdict:
        """Opens the rank that it is about, so that it never rests on a damaged one."""
        if isinstance(self._source, Log):
            return verdict_of(self.log())
        from tracemodel.ranks.blame import verdict_of_ranks

        while self._verdict is None or self._verdict[0] != self.ranks:
            digests = self.digests()
            with suppress(TraceFormatError):
                verdict = verdict_of_ranks(digests, self.world_size, self.log, self.is_in_doubt)
                self.log(self._main_rank_of(verdict))
                self._verdict = list(digests), verdict
        return self._verdict[1]

    def main_rank(self) -> int:
        """The rank that the verdict is about, or else the first."""
        return self._main_rank_of(self.verdict())

    def notices(self) -> list[str]:
        """Those of all ranks, and then which ranks are missing or damaged."""
        if isinstance(self._source, Log):
            return list(self._source.notices)
        digests, ranks_by_notice = self.digests(), defaultdict(list)
        for rank, digest in digests.items():
            for notice in digest.notices:
                ranks_by_notice[notice].append(rank)
        recorded = [
            notice if len(ranks) == len(digests) else f"On {rank_names(ranks)}: {notice}"
            for notice, ranks in ranks_by_notice.items()
        ]
        return recorded + self._source.notices()

    def call_counts(self) -> dict[int, int]:
        """By rank."""
        return {rank: digest.calls for rank, digest in self.digests().items()}

    def digests(self) -> dict[int, Digest]:
        """By rank. Only a rank that was saved without a usable digest is opened."""
        from tracemodel.ranks.digest import decoded, digest_of

        for rank in self.ranks:
            if rank not in self._digests:
                saved = None if isinstance(self._source, Log) else self._source.digest(rank)
                with suppress(TraceFormatError):
                    self._digests[rank] = decoded(saved) or digest_of(self.log(rank))
        return {rank: self._digests[rank] for rank in self.ranks}

    def counterparts(self, rank: int, other: int) -> Counterparts:
        """Leads from the rows of `rank` to those of `other`."""
        from tracemodel.ranks.tensors import Counterparts

        if (rank, other) not in self._counterparts:
            self._counterparts[rank, other] = Counterparts(self.log(rank), self.log(other))
        return self._counterparts[rank, other]

    def peers(self, rank: int) -> dict[int, Counterparts]:
        """The counterparts on every rank, which opens them all."""
        return {log.rank: self.counterparts(rank, log.rank) for log in self.logs()}

    def materialize(self, log: Log, slot: int) -> Tensor:
        """A kept tensor of one of the logs. With several ranks, a DTensor comes whole."""
        if not self.is_distributed:
            return log.materialize(log.slots[slot].value)
        from tracemodel.ranks.tensors import whole_tensor

        return whole_tensor(log, slot, partial(self._holder_of_shard, log.rank))

    def close(self) -> None:
        self._closed = True
        for log in self.opened.values() if self.is_distributed else self.logs():
            log.store.close()

    def _main_rank_of(self, verdict: Verdict) -> int:
        subject = verdict.ranks.subject if verdict.ranks else []
        return (subject or self.ranks)[0]

    def _holder_of_shard(self, rank: int, other: int) -> Counterparts:
        try:
            return self.counterparts(rank, other)
        except TraceFormatError as error:
            raise TensorUnavailable(
                f"It needs the shard of rank {other}, which is left out: {self._problem(other)} "
                "trace.on_rank(n) gives the other shards."
            ) from error

    def _problem(self, rank: int) -> str:
        return self._problems.get(rank, "not saved.")
