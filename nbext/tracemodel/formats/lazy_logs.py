"""What every reader returns: a log for each rank, read when it is first asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from tracemodel.log.log import Log


class LazyLogs(Mapping[int, Log]):
    def __init__(self, readers: Mapping[int, Callable[[], Log]], world_size: int = 0) -> None:
        """Without a `world_size`, the world ends with the last rank that is there."""
        self.world_size = world_size or max(readers, default=0) + 1
        self._readers = dict(sorted(readers.items()))
        self._logs: dict[int, Log] = {}

    def __getitem__(self, rank: int) -> Log:
        if rank not in self._logs:
            log = self._logs[rank] = self._readers[rank]()
            log.rank, log.world_size = rank, self.world_size
        return self._logs[rank]

    def __contains__(self, rank: object) -> bool:
        return rank in self._readers

    def __iter__(self) -> Iterator[int]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)
