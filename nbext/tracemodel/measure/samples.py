"""Samples of weights, from which to tell how far they have moved since the last look.

Those of a GPU's weights are kept in pinned host memory, and visit the device a few at a time to
be compared. So they take none of its memory, and the host does no arithmetic. Callers turn
function modes and dispatch off.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cache
from itertools import count
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from tracemodel import torch_private
from tracemodel.log.store import pieces_of
from tracemodel.measure import device
from tracemodel.measure.norms import WHOLE, Norms, norms_of, start_norms
from tracemodel.measure.torch_kernel import CHUNK, in_memory_order
from tracemodel.measure.transit import Fetch

KeyT = TypeVar("KeyT", bound=Hashable)

_LEAST_SAMPLED = 1 << 13
_PER_ROW = 16
_PACK_BYTES = 2 << 20
"""Of samples that are on the device together."""
_LARGEST_PACK = 256


def sample_of(part: Tensor) -> Tensor:
    """Evenly spaced elements, with some in every row and in every column. Usually a view.

    An embedding's update is confined to a few rows, which a sample at random would miss.
    """
    size = part.numel()
    if size <= WHOLE:
        return part
    ordered = in_memory_order(part)
    spacing = _spacing(size, size // len(ordered))
    if ordered.is_contiguous():
        return ordered.view(-1)[::spacing]
    picked, start = [], 0
    for piece in pieces_of(ordered, CHUNK // 2):
        picked.append(piece.reshape(-1)[-start % spacing :: spacing].clone())
        start += piece.numel()
    return torch.cat(picked)


@cache
def _spacing(size: int, row: int) -> int:
    most = size // _LEAST_SAMPLED if row == 1 else min(size // _LEAST_SAMPLED, row // _PER_ROW)
    return next(spacing for spacing in count(max(most, 1), -1) if math.gcd(spacing, row) == 1)


class Change(NamedTuple):
    norm: float
    """Scaled up from the sample to the whole weight."""
    share_moved: float
    """How many elements changed for each that had a gradient. NaN without a gradient."""


class Samples(Generic[KeyT]):
    """The samples of some weights as of the last look at each."""

    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch
        self._kept: dict[KeyT, Tensor] = {}
        self._kinds: dict[KeyT, object] = {}
        """The shape, dtype and device of each sample."""
        self._pinned: set[KeyT] = set()
        self._staging = device.Staging()
        self._spare: dict[object, list[Tensor]] = defaultdict(list)
        """By kind: the pinned memory of weights that are gone."""

    def renew(
        self, parts: Mapping[KeyT, Tensor | None], gradients: Mapping[KeyT, Tensor]
    ) -> Callable[[], dict[KeyT, Change]]:
        """Takes new samples. The result gives the changes of those weights that had one."""
        factors: dict[KeyT, float] = {}
        here: dict[KeyT, Tensor] = {}
        away: dict[KeyT, Tensor] = {}
        for key, part in parts.items():
            if part is None or not part.numel():
                self.forget(key)
                continue
            sample = sample_of(part)
            kind = sample.shape, sample.dtype, sample.device
            if self._kinds.get(key) == kind:
                factors[key] = math.sqrt(part.numel() / sample.numel())
            else:
                self.forget(key)
                self._kinds[key] = kind
            (away if device.comes_late(part) else here)[key] = sample
        tallies = _Tally[KeyT](), _Tally[KeyT](), _Tally[KeyT]()
        counted = {key: sample_of(gradients[key]) for key in gradients if key in factors}
        self._renew_here(here, counted, *tallies)
        if away:
            self._renew_away(away, counted, *tallies)

        def changes() -> dict[KeyT, Change]:
            lengths, moved, pushed = (tally.norms() for tally in tallies)
            shares = {k: round(moved[k] ** 2) / round(n**2) for k, n in pushed.items() if n}
            return {k: Change(lengths[k] * f, shares.get(k, math.nan)) for k, f in factors.items()}

        return changes

    def forget(self, key: KeyT) -> None:
        kept, kind = self._kept.pop(key, None), self._kinds.pop(key, None)
        if kept is not None and key in self._pinned:
            self._pinned.remove(key)
            self._spare[kind].append(kept)

    def clear(self) -> None:
        """Call it once all the changes have arrived."""
        self._kept, self._kinds, self._pinned, self._spare = {}, {}, set(), defaultdict(list)
        self._staging.release()

    def _renew_here(
        self,
        samples: dict[KeyT, Tensor],
        gradients: dict[KeyT, Tensor],
        lengths: _Tally[KeyT],
        moved: _Tally[KeyT],
        pushed: _Tally[KeyT],
    ) -> None:
        before = {key: self._kept[key] for key in samples if key in self._kept}
        self._kept.update({key: sample.clone() for key, sample in samples.items()})
        if not before:
            return
        # Two close numbers have an exact difference in their own dtype.
        after = [self._kept[key] for key in before]
        differences = torch_private.each_difference(after, list(before.values()))
        lengths.add(list(before), norms_of(differences).copy)
        for key, difference in zip(before, differences, strict=True) if gradients else ():
            for tally, part in ((moved, difference), (pushed, gradients.get(key))):
                if key in gradients and part is not None:
                    tally.add([key], [math.sqrt(int(part.count_nonzero()))].copy)

    def _renew_away(
        self,
        samples: dict[KeyT, Tensor],
        gradients: dict[KeyT, Tensor],
        lengths: _Tally[KeyT],
        moved: _Tally[KeyT],
        pushed: _Tally[KeyT],
    ) -> None:
        for key in samples.keys() - self._pinned:
            spare, like = self._spare[self._kinds[key]], samples[key]
            self._kept[key] = (
                spare.pop() if spare else self._staging.take([like.numel()], like.dtype)
            )
            self._pinned.add(key)
        for keys, starts, sizes, new in _packs(samples):
            kept = [
                whole if size == len(whole := self._kept[key]) else whole[start : start + size]
                for key, start, size in zip(keys, starts, sizes, strict=True)
            ]
            difference = torch.empty_like(new)
            pieces = difference.split_with_sizes(sizes)
            torch_private.each_copy(pieces, kept, non_blocking=True)
            torch_private.each_copy(kept, new.split_with_sizes(sizes), non_blocking=True)
            difference.sub_(new)
            lengths.add(keys, start_norms(pieces, self._fetch))
            if gradients:
                difference.ne_(0)
                moved.add(keys, start_norms(pieces, self._fetch))
        for keys, _, sizes, pack in _packs({k: g for k, g in gradients.items() if k in samples}):
            pushed.add(keys, start_norms(pack.ne_(0).split_with_sizes(sizes), self._fetch))


class _Tally(Generic[KeyT]):
    """A norm for each key, from those of its pieces. A count is the norm of as many ones."""

    def __init__(self) -> None:
        self._pieces: list[tuple[list[KeyT], Norms]] = []

    def add(self, keys: list[KeyT], norms: Norms) -> None:
        self._pieces.append((keys, norms))

    def norms(self) -> dict[KeyT, float]:
        totals: dict[KeyT, float] = {}
        for keys, norms in self._pieces:
            for key, norm in zip(keys, norms(), strict=True):
                totals[key] = math.hypot(totals[key], norm) if key in totals else norm
        return totals


def _packs(
    samples: dict[KeyT, Tensor],
) -> Iterator[tuple[list[KeyT], list[int], list[int], Tensor]]:
    """Flat copies of some pieces of the samples, with the key, start and size of each piece."""
    alike: dict[object, list[tuple[KeyT, int, Tensor]]] = defaultdict(list)
    for key, sample in samples.items():
        start = 0
        for piece in pieces_of(sample, _PACK_BYTES // sample.itemsize):
            alike[sample.device, sample.dtype].append((key, start, piece))
            start += piece.numel()
    for waiting in alike.values():
        packs, room = list[list[tuple[KeyT, int, Tensor]]](), 0
        for entry in waiting:
            if entry[2].nbytes > room or len(packs[-1]) == _LARGEST_PACK:
                packs.append([])
                room = _PACK_BYTES
            packs[-1].append(entry)
            room -= entry[2].nbytes
        for pack in packs:
            keys, starts, pieces = zip(*pack, strict=True)
            sizes = [piece.numel() for piece in pieces]
            yield list(keys), list(starts), sizes, torch.cat([one.reshape(-1) for one in pieces])
