"""The structure of a log as arrays, which every analysis shares: get it as `log.index`.

    index = log.index
    index.calls["step"][index.roots]      # a column of a table, by name
    index.subtree_sums(index.is_op * 1)   # how many operators ran within each call

Each array is derived when it is first needed, and must not be written to.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Hashable, Iterable
from fnmatch import fnmatchcase
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tracemodel.log.errors import UnknownPathError
from tracemodel.log.schema import NONE, CallFlag, Role, Signature, Site
from tracemodel.log.wording import full_path, module_name

if TYPE_CHECKING:
    from tracemodel.log.log import Log
    from tracemodel.log.table import Table

Column: TypeAlias = NDArray[Any]

STATISTICS = ("mean", "std", "min", "max", "norm")
COUNTS = ("zeros", "nan", "inf")
INDEX = re.compile(r"[0-9]+")

_WIDE_FILL = -1.6e38
"""Half the least float32 or bfloat16."""
_HALF_FILLS = -65504, -65000
"""The least float16, plus a score."""
SMALLEST_FILL = -9900
"""A mask that holds nothing above zero may be filled with as little as -10,000, rounded."""
_SLOTS_AT_ONCE = 1 << 15
"""Few enough that the temporaries stay in the processor's cache."""


class Placement(NamedTuple):
    """Where a weight lives, and as what."""

    device: str
    dtype: str


class Groups:
    """The rows that share each key, in their original order. Keys run from `NONE` upward."""

    def __init__(self, keys: Column) -> None:
        self._rows = np.argsort(keys, kind="stable").astype(np.int32)
        self._starts = np.concatenate([[0], np.cumsum(np.bincount(keys - NONE))]).astype(np.int32)

    def __getitem__(self, key: int) -> NDArray[np.int32]:
        position = key - NONE
        if position + 1 >= len(self._starts):
            return self._rows[:0]
        return self._rows[self._starts[position] : self._starts[position + 1]]


class _ColumnCache(dict[str, Column]):
    """The columns of the rows that a table has now, each copied out on first use."""

    def __init__(self, table: Table[Any]) -> None:
        self._table = table
        self.length = len(table)

    def __missing__(self, name: str) -> Column:
        column = self[name] = self.read(name)
        column.flags.writeable = False
        return column

    def read(self, name: str) -> Column:
        """The column without caching it, for one that is needed only once."""
        return self[name] if name in self else self._table.column(name)[: self.length]


class LogIndex:
    """Covers the rows that the log had when this was made, even if the log goes on growing."""

    def __init__(self, log: Log) -> None:
        # It holds the log's parts and not the log: a cycle would keep the copies of tensors
        # until the next full garbage collection.
        self.sites, self.signatures, self.names = log.sites, log.signatures, log.names
        self.version = log.version
        # Slots refer to calls and values, so they are counted first.
        self.slots = _ColumnCache(log.slots)
        self.calls = _ColumnCache(log.calls)
        self.values = _ColumnCache(log.values)

    def by_site(self, test: Callable[[Site], bool]) -> Column:
        """By call: whether its site passes the test."""
        passes: Column = np.array([*map(test, self.sites)], bool)[self.calls["site"]]
        return passes

    def by_signature(self, describe: Callable[[Signature], object], unknown: object) -> Column:
        """By value: a fact about its signature. `NONE` picks an extra last cell, `unknown`."""
        facts = np.array([*map(describe, self.signatures), unknown])
        cells: Column = np.append(facts[self.values["signature"]], facts[-1:])
        return cells

    # The tree of calls

    @cached_property
    def children(self) -> Groups:
        """By call, in order of entry. The children of `NONE` are the roots."""
        return Groups(self.calls.read("parent"))

    @cached_property
    def calls_by_site(self) -> Groups:
        return Groups(self.calls.read("site"))

    @cached_property
    def roots(self) -> Column:
        return np.flatnonzero(self.calls["parent"] == NONE)

    @cached_property
    def is_op(self) -> Column:
        return self.by_site(lambda site: site.kind == "op")

    @cached_property
    def is_leaf(self) -> Column:
        """By call: whether it called no module."""
        is_leaf = np.ones(self.calls.length + 1, bool)
        is_leaf[self.calls["parent"][~self.is_op]] = False
        return is_leaf[:-1]

    @cached_property
    def is_outermost(self) -> Column:
        """By call: whether the user's own code got its result. Modules count before operators."""
        outermost: Column = (self.calls["parent"] == NONE) & (self.is_op == self.is_op.all())
        return outermost

    @cached_property
    def is_model(self) -> Column:
        """By call: whether it is an outermost call of a whole model."""
        is_whole = self.by_site(lambda site: site.kind == "module" and not site.path)
        is_model: Column = is_whole & (self.calls["parent"] == NONE)
        return is_model

    @cached_property
    def unrecorded_sites(self) -> list[Site]:
        """The modules that ran, and have no call in the log."""
        calls = np.bincount(self.calls["site"], minlength=len(self.sites))
        return [self.sites[site] for site in np.flatnonzero(calls == 0).tolist()]

    def of_modules(self, calls: Column) -> Column:
        """Those of `calls` that are not operators."""
        modules: Column = calls[~self.is_op[calls]]
        return modules

    def subtree_sums(self, amounts: Column) -> Column:
        """By call: the sum of `amounts` over itself and all the calls within it."""
        sums = amounts.copy()
        for calls, parents in self._levels:
            np.add.at(sums, parents, sums[calls])
        return sums

    def holds_any(self, calls: Column) -> Column:
        """By call: whether it is one of `calls`, or has one within it."""
        holds: Column = self.subtree_sums(np.bincount(calls, minlength=self.calls.length)) > 0
        return holds

    @cached_property
    def sizes(self) -> Column:
        """By call: how many calls its subtree has, counting itself."""
        return self.subtree_sums(np.ones(self.calls.length, np.int32))

    @cached_property
    def preorder(self) -> Column:
        """By call: its rank in a walk of the tree. That is its id, unless threads interleaved."""
        ranks = np.zeros(self.calls.length, np.int32)
        roots = self.roots
        ranks[roots] = np.cumsum(self.sizes[roots]) - self.sizes[roots]
        for level, above in reversed(self._levels):
            order = np.argsort(above, kind="stable")
            calls, parents = level[order], above[order]
            before = np.cumsum(self.sizes[calls]) - self.sizes[calls]
            before -= np.maximum.accumulate(before * (np.diff(parents, prepend=NONE) != 0))
            ranks[calls] = ranks[parents] + 1 + before
        return ranks

    @cached_property
    def enters(self) -> Column:
        """By call: when it began, on a clock that ticks at each entry and exit of that walk."""
        # Of the calls that were entered earlier, all but its ancestors have also been left.
        enters = 2 * self.preorder
        for depth, (calls, _) in enumerate(reversed(self._levels), start=1):
            enters[calls] -= depth
        return enters

    @cached_property
    def exits(self) -> Column:
        """By call: when it ended, on the clock of `enters`."""
        exits: Column = self.enters + 2 * self.sizes - 1
        return exits

    def contains(self, outer: int, inner: int) -> bool:
        return bool(self.enters[outer] <= self.enters[inner] < self.exits[outer])

    @cached_property
    def depths(self) -> Column:
        """By call: how many calls are around it."""
        # The added cell is the one that `NONE` picks.
        above = np.append(self.calls["parent"], NONE)
        depths = (above != NONE).astype(np.int32)
        # Each round doubles the distance to `above`, so a deep recursion takes few rounds.
        while above.max() != NONE:
            depths += depths[above]
            above = above[above]
        small: Column = depths[:-1].astype(np.min_scalar_type(depths.max()))
        return small

    @cached_property
    def _levels(self) -> list[tuple[Column, Column]]:
        """For each depth below the roots, deepest first: its calls, and their parents."""
        # NumPy sorts small integers in linear time.
        order = np.argsort(self.depths, kind="stable")
        levels = np.split(order, np.cumsum(np.bincount(self.depths))[:-1])[:0:-1]
        return [(calls, self.calls["parent"][calls].astype(np.intp)) for calls in levels]

    # Steps

    @cached_property
    def root_steps(self) -> Column:
        steps: Column = self.calls["step"][self.roots]
        return steps

    @cached_property
    def steps(self) -> Column:
        """The steps that have a call, ascending."""
        return np.flatnonzero(np.bincount(self.root_steps))

    @cached_property
    def step_count(self) -> int:
        """How many steps have a call of a module."""
        return int(np.count_nonzero(np.bincount(self.calls["step"][self.of_modules(self.roots)])))

    def steps_of(self, slots: Column | slice) -> Column:
        steps: Column = self.calls["step"][self.slots["call"][slots]]
        return steps

    # Tensors

    @cached_property
    def slots_by_call(self) -> Groups:
        return Groups(self.slots.read("call"))

    @cached_property
    def outputs(self) -> Column:
        """The slots of all outputs."""
        return np.flatnonzero(self.slots["role"] == Role.OUTPUT.value)

    @cached_property
    def gradients(self) -> Column:
        """The slots of all gradients."""
        return np.flatnonzero(self.slots["role"] == Role.GRAD.value)

    @cached_property
    def results(self) -> Column:
        """The slots of what the outermost calls returned."""
        is_output = self.slots["role"] == Role.OUTPUT.value
        return np.flatnonzero(is_output & self.is_outermost[self.slots["call"]])

    @cached_property
    def first_output_slots(self) -> Column:
        """By call: the slot of its first output, or `NONE`."""
        outputs = np.flatnonzero(self.slots.read("role") == Role.OUTPUT.value)[::-1]
        first = np.full(self.calls.length, NONE, np.int32)
        # Of several writes to one cell the last stays.
        first[self.slots.read("call")[outputs]] = outputs
        return first

    @cached_property
    def first_outputs(self) -> Column:
        """By call: the value of its first output, or `NONE`."""
        by_slot = np.append(self.slots.read("value"), np.int32(NONE))
        values: Column = by_slot[self.first_output_slots]
        return values

    def magnitudes(self, slots: Column) -> Column:
        """The largest finite magnitude in each, or NaN, also for integers and masked tensors."""
        values = self.slots["value"][slots]
        is_integer = np.array([is_integral(meta.dtype) for meta in self.signatures], bool)
        signatures, low, high = (
            self.values[name].take(values) for name in ("signature", "min", "max")
        )
        sizes: Column = np.fmax(np.abs(low), np.abs(high))
        sizes[self.is_masked[slots] | is_integer.take(signatures)] = np.nan
        return sizes

    @cached_property
    def is_masked(self) -> Column:
        """By slot: whether its least element is a huge number that stands for "masked out".

        An overflow that was clamped leaves the same number. It is told from a mask by the other
        members of its list: in one step, all of them are masked or none is.
        """
        low, high, values = self.values["min"], self.values["max"], self.slots["value"]
        if not (low <= SMALLEST_FILL).any():
            return np.zeros(self.slots.length, bool)
        is_filled = (low <= _WIDE_FILL) | ((low >= _HALF_FILLS[0]) & (low <= _HALF_FILLS[1]))
        is_filled = (is_filled & (high < low / -50)) | ((high == 0) & (low <= SMALLEST_FILL))
        is_masked: Column = is_filled[values]
        # A mask that hides nothing is all zeros, and so tells nothing of its neighbours.
        is_plain = ~is_filled & ((low < 0) | (high > 0))
        kinds, names = self.kinds[self.calls["site"]], self.slots["name"]
        masked = np.flatnonzero(is_masked)
        is_near = np.isin(kinds, kinds[self.slots["call"][masked]])[self.slots["call"]]
        plain = np.flatnonzero(is_plain[values] & is_near)
        masked_keys, plain_keys = (
            mix(mix(kinds[self.slots["call"][slots]], names[slots]), self.steps_of(slots))
            for slots in (masked, plain)
        )
        is_masked[masked] = ~np.isin(masked_keys, plain_keys)
        return is_masked

    def usual_placement(self, call: int) -> Placement | None:
        """The placement of most weights in the call's subtree."""
        amounts = {key: totals[call] for key, (_, totals) in self._weights.items() if totals[call]}
        return max(amounts, key=amounts.__getitem__, default=None)

    def own_placements(self, call: int) -> list[Placement]:
        return [placement for placement, (owns, _) in self._weights.items() if owns[call]]

    @cached_property
    def _weights(self) -> dict[Placement, tuple[Column, Column]]:
        """For each placement: which calls own a weight with it, and how many each subtree has."""
        slots, signatures = self.slots, list(self.signatures)
        owners: dict[Placement, list[Column]] = {}
        for role in (Role.PARAMETER, Role.BUFFER):
            weights = np.flatnonzero(slots["role"] == role.value)
            used = self.values["signature"].take(slots["value"][weights])
            placements = [_placement_of(signature, role) for signature in signatures]
            present = np.flatnonzero(np.bincount(used)).tolist()
            for placement in filter(None, dict.fromkeys(placements[kind] for kind in present)):
                has_it = np.array([other == placement for other in placements]).take(used)
                owners.setdefault(placement, []).append(slots["call"][weights[has_it]])
        amounts = (
            (placement, np.bincount(np.concatenate(calls), minlength=self.calls.length))
            for placement, calls in owners.items()
        )
        return {placement: (own > 0, self.subtree_sums(own)) for placement, own in amounts}

    # Hashes by which repeated blocks are recognized

    @cached_property
    def structures(self) -> NDArray[np.uint64]:
        """Equal for calls that ran the same layers on the same shapes, dtypes and devices."""
        sites = self.calls["site"]
        types = _hash_each(((site.kind, site.type, site.qualified_name) for site in self.sites), 1)
        names = _hash_each(map(_own_name, self.sites), 2)
        hashes = types.take(sites)
        hashes += self.calls["flags"] & CallFlag.OPAQUE.value
        self._add_tensors(hashes)
        for calls, parents in self._levels:
            placed = hashes[calls]
            _scramble(placed)
            placed += names.take(sites[calls])
            placed += _sibling_positions(parents)
            _scramble(placed)
            np.add.at(hashes, parents, placed)
        return hashes

    @cached_property
    def families(self) -> Column:
        """By site: a number that it shares with the other members of its list."""
        return number_each((site.model, INDEX.sub("#", site.path)) for site in self.sites[:])

    @cached_property
    def kinds(self) -> NDArray[np.uint64]:
        """By site: a hash of its family and its type."""
        types = number_each(site.type for site in self.sites[: len(self.families)])
        return mix(self.families, types)

    @cached_property
    def places(self) -> NDArray[np.uint64]:
        """By call. Subtracting an ancestor's gives a hash of the way between the two."""
        places = np.zeros(self.calls.length, np.uint64)
        for depth, (calls, parents) in enumerate(reversed(self._levels)):
            kinds = self.kinds.take(self.calls["site"][calls]) + np.uint64(depth)
            places[calls] = places[parents] + mix(kinds, _sibling_positions(parents))
        return places

    def _add_tensors(self, hashes: NDArray[np.uint64]) -> None:
        slots = self.slots
        names = _hash_each(range(len(self.names)), 3)
        roles = _hash_each(Role, 4)
        roles[Role.GRAD] = 0
        values = _hash_each(range(len(self.signatures)), 5).take(self.values["signature"])
        for start in range(0, slots.length, _SLOTS_AT_ONCE):
            part = slice(start, start + _SLOTS_AT_ONCE)
            tensors = names.take(slots["name"][part])
            tensors *= roles.take(slots["role"][part])
            tensors *= values.take(slots["value"][part])
            np.add.at(hashes, slots["call"][part], tensors)


def is_integral(dtype: str) -> bool:
    return dtype.startswith(("int", "uint", "bool"))


def _placement_of(signature: Signature, role: Role) -> Placement | None:
    """`None` for what says nothing of a model's precision, such as a buffer that counts batches."""
    if not signature.dtype or (role is Role.BUFFER and "float" not in signature.dtype):
        return None
    return Placement(signature.device, signature.dtype)


def number_each(items: Iterable[Hashable]) -> Column:
    """A number for each item, the same for equal items."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(item, len(numbers)) for item in items], np.int64)


def mix(first: Column, second: Column) -> NDArray[np.uint64]:
    """A 64-bit hash of each pair of cells."""
    mixed = first.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    _scramble(mixed)
    mixed += second.astype(np.uint64)
    _scramble(mixed)
    return mixed


def _scramble(cells: NDArray[np.uint64]) -> None:
    cells *= np.uint64(0xBF58476D1CE4E5B9)
    cells ^= cells >> np.uint64(29)


def _hash_each(items: Iterable[Hashable], salt: int) -> NDArray[np.uint64]:
    """Odd, so that a product of them loses no bits."""
    return mix(number_each(items), np.array([salt])) | np.uint64(1)


def _sibling_positions(parents: Column) -> NDArray[np.uint64]:
    """For each cell, how many before it are equal to it."""
    # Only calls on several threads are out of order.
    if (parents[1:] < parents[:-1]).any():
        order = np.argsort(parents, kind="stable")
        return _sibling_positions(parents[order])[np.argsort(order)]
    positions = np.arange(len(parents), dtype=np.uint64)
    positions[1:] -= np.maximum.accumulate(positions[1:] * (parents[1:] != parents[:-1]))
    return positions


def _own_name(site: Site) -> str:
    # An operator carries the path of its module, which differs from block to block.
    return site.path.rpartition(".")[2] if site.kind == "module" else ""


# Finding calls by name


def natural_key(path: str) -> tuple[list[str], str]:
    """Sorts alphabetically, but with `layers.2` before `layers.10` and `fc2` before `fc10`."""
    return INDEX.sub(lambda number: number[0].zfill(20), path).split("."), path


def search(index: LogIndex, text: str) -> Column:
    """By call: whether its name or type holds every word of `text`, or fits it as a glob."""
    words = text.lower().split()

    def fits(word: str, site: Site) -> bool:
        names = module_name(site).lower(), site.path.lower(), site.type.lower()
        is_glob = "*" in word or "?" in word
        return any(word in name or (is_glob and fnmatchcase(name, word)) for name in names)

    return index.by_site(lambda site: all(fits(word, site) for word in words))


def calls_of_path(log: Log, path: str) -> list[int]:
    """The calls of the module at `path`. If several models have it, of the first one to run."""
    modules = {number: site for number, site in enumerate(log.sites) if site.kind == "module"}
    exact = _calls_at(log, (number for number, site in modules.items() if site.path == path))
    calls = exact or _calls_at(log, (n for n, site in modules.items() if full_path(site) == path))
    if not calls:
        raise UnknownPathError(_unknown_path_message(log, path))
    model = log.site_of(calls[0]).model
    sites = {number for number, site in modules.items() if site.model == model}
    return [call for call in calls if log.calls[call].site in sites]


def calls_matching(log: Log, glob: str) -> list[int]:
    """The calls whose path, with or without the model's name, or whose type matches."""
    matching = (
        number
        for number, site in enumerate(log.sites)
        if any(fnmatchcase(name, glob) for name in (site.path, full_path(site), site.type))
    )
    return _calls_at(log, matching)


def _calls_at(log: Log, sites: Iterable[int]) -> list[int]:
    groups = [log.calls_at(site) for site in sites]
    calls: list[int] = np.sort(np.concatenate(groups)).tolist() if groups else []
    return calls


def _unknown_path_message(log: Log, path: str) -> str:
    recorded = [site for number, site in enumerate(log.sites) if len(log.calls_at(number))]
    if not recorded:
        return f"No module {path!r} was recorded: the trace has no calls."
    prefixed = any(path.startswith(site.model + ".") for site in recorded)
    names = list(dict.fromkeys(full_path(site) if prefixed else site.path for site in recorded))
    endings = [name for name in names if name.endswith("." + path)][:3]
    nearest = dict.fromkeys(endings + difflib.get_close_matches(path, names, cutoff=0))
    return f"No module {path!r} was recorded. Nearest: {', '.join(map(repr, nearest))}."
