"""Which call of the reference is which call of the candidate.

Each run is split into passes, one for each model and step. Within a pair of passes, calls pair by
path, as the user's `rename` translates it. An `Aligner` lines up the rest.
"""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from tracemodel.comparison.align import Aligner, is_same_size
from tracemodel.comparison.side import Side
from tracemodel.log.errors import OptionError
from tracemodel.log.index import Column, mix, number_each
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE
from tracemodel.log.wording import progress

Rename: TypeAlias = Mapping[str, str] | Callable[[str], str | None]


@dataclass(frozen=True)
class Pairs:
    """One cell for each pair of calls, in the order in which the reference entered them."""

    reference: Column
    candidate: Column
    parent: Column
    """The nearest pair that holds both calls, or `NONE`."""
    same_code: Column
    """Whether both are of one class and called the same classes."""
    is_final: Column
    """Whether both are whole models, whose results are what the user gets."""
    is_inner_op: Column
    """Whether both are operators within a paired module, which only narrow its divergence down."""
    steps: tuple[int, int]
    """How many steps each side ran, of the model where that differs most."""

    def __len__(self) -> int:
        return len(self.reference)

    def ancestors_of(self, pair: int) -> list[int]:
        """From the pair's parent out to its root."""
        ancestors = []
        while (pair := int(self.parent[pair])) != NONE:
            ancestors.append(pair)
        return ancestors

    def root_of(self, pair: int) -> int:
        return [pair, *self.ancestors_of(pair)][-1]


def pair_calls(reference: Side, candidate: Side, rename: Rename | None, scale: float = 1) -> Pairs:
    """`scale` is how many times larger the candidate's tensors may be, if it ran a batch."""
    renamed = _renamed_paths(rename, reference.log, candidate.log)
    passes, steps = _pair_passes(reference, candidate)
    pairer = _Pairer(reference, candidate, renamed, scale)
    partners = np.full(len(reference.sites), NONE, np.int32)
    for left, right in progress(passes, len(passes), "Pairing calls"):
        positions = pairer.positions(left, right)
        partners[left] = np.where(positions == NONE, NONE, right[positions])
    _drop_misfits(reference, candidate, partners, renamed)
    codes = _codes(reference, candidate)
    if reference.is_op.any() and candidate.is_op.any():
        _pair_operators(reference, candidate, partners, codes)
    left = np.flatnonzero(partners != NONE)
    left = left[np.argsort(reference.enters[left])].astype(np.int32)
    right = partners[left]
    parents = _parents(reference, candidate, left, right)
    return Pairs(
        left,
        right,
        parents,
        same_code=codes[0][left] == codes[1][right],
        is_final=reference.index.is_model[left] & candidate.index.is_model[right],
        is_inner_op=reference.is_op[left] & (parents != NONE),
        steps=steps,
    )


# Passes: the calls of one model in one step


def _pair_passes(
    reference: Side, candidate: Side
) -> tuple[list[tuple[Column, Column]], tuple[int, int]]:
    """Returns (both sides' calls of each pass in order of return, `Pairs.steps`).

    Operators are included only if a side has nothing else.
    """
    by_operator = bool(reference.is_op.all() or candidate.is_op.all())
    ours, theirs = _calls_by_model(reference, by_operator), _calls_by_model(candidate, by_operator)
    paired, counts = [], []
    for left, right in _paired_models(ours, theirs):
        our_steps, their_steps = _by_step(reference, left), _by_step(candidate, right)
        shared = [(our_steps[step], their_steps[step]) for step in our_steps if step in their_steps]
        if not shared and _may_count_from_elsewhere(reference, candidate):
            shared = list(zip(our_steps.values(), their_steps.values(), strict=False))
        paired += shared
        counts.append((len(our_steps), len(their_steps)))
    steps = max(counts, key=lambda both: (abs(both[0] - both[1]), both), default=(0, 0))
    return paired, steps


def _may_count_from_elsewhere(reference: Side, candidate: Side) -> bool:
    """Whether steps with other numbers may be the same steps.

    They may if one side ran just as many as the other picked out, or is another tool's dump.
    """
    sides = reference, candidate
    if np.isin(reference.index.steps, candidate.index.steps).any():
        return not any(side.skips_steps or side.log.settled.calls for side in sides)
    is_whole = not all(side.skips_steps or side.log.settled.calls for side in sides)
    same_count = len(reference.index.steps) == len(candidate.index.steps)
    return (is_whole and same_count) or not (reference.is_native and candidate.is_native)


def _calls_by_model(side: Side, by_operator: bool) -> dict[str, Column]:
    """In the order in which the models first ran. A call belongs to its outermost call's model."""
    calls = np.flatnonzero(side.is_op == by_operator)
    if by_operator:
        return {"": calls} if len(calls) else {}
    roots = np.flatnonzero(side.parents == NONE)
    outermost = roots[np.searchsorted(side.enters[roots], side.enters[calls], side="right") - 1]
    names, numbers = np.unique(_model_names(side), return_inverse=True)
    models = numbers[side.sites[outermost]]
    return {str(names[model]): calls[models == model] for model in dict.fromkeys(models.tolist())}


def _model_names(side: Side) -> list[str]:
    """By site. An old trace gives two models of one class one name, so those are numbered."""
    names = [site.model for site in side.log.sites]
    if side.is_old:
        namesakes = defaultdict(list)
        for number in np.unique(side.sites[side.index.of_modules(side.index.roots)]).tolist():
            namesakes[names[number], side.log.sites[number].path].append(number)
        for numbers in (numbers for numbers in namesakes.values() if len(numbers) > 1):
            # These match no name in a new trace, and so pair in order.
            for position, number in enumerate(numbers):
                names[number] += f" {position}"
    return names


def _paired_models(
    ours: dict[str, Column], theirs: dict[str, Column]
) -> list[tuple[Column, Column]]:
    """By name, and then in order. Unequal numbers of models are aligned as one."""
    paired = [(ours[name], theirs[name]) for name in ours if name in theirs]
    left = [calls for name, calls in ours.items() if name not in theirs]
    right = [calls for name, calls in theirs.items() if name not in ours]
    if left and right and len(left) != len(right):
        left, right = [np.concatenate(left)], [np.concatenate(right)]
    return paired + list(zip(left, right, strict=False))


def _by_step(side: Side, calls: Column) -> dict[int, Column]:
    calls = calls[np.lexsort((side.exits[calls], side.steps[calls]))]
    steps, starts = np.unique(side.steps[calls], return_index=True)
    return dict(zip(steps.tolist(), np.split(calls, starts[1:]), strict=True))


# Pairing by path


class _Pairer:
    """Pairs the calls of one pass. Passes that ran the same modules share the answer."""

    def __init__(
        self, reference: Side, candidate: Side, renamed: dict[str, str], scale: float
    ) -> None:
        self._sides, self._scale = (reference, candidate), scale
        self._renamed = set(renamed.values())
        self._keys = [_keys(reference, renamed), _keys(candidate, {})]
        self._answers: dict[tuple[bytes, bytes], Column] = {}

    def positions(self, left: Column, right: Column) -> Column:
        reference, candidate = self._sides
        sites = reference.sites[left], candidate.sites[right]
        key = sites[0].tobytes(), sites[1].tobytes()
        if key not in self._answers:
            partners = self._by_path(left, right)
            if (partners != NONE).sum() < min(len(left), len(right)):
                partners = self._aligner.align(left, right, partners)
            self._answers[key] = partners
        return self._answers[key]

    @cached_property
    def _aligner(self) -> Aligner:
        return Aligner(*self._sides, self._scale)

    def _by_path(self, left: Column, right: Column) -> Column:
        ours, theirs = self._positions_by_key(0, left), self._positions_by_key(1, right)
        shifted, same_paths = _shifted_lists(ours, theirs), ours.keys() == theirs.keys()
        partners = np.full(len(left), NONE)
        for key, positions in ours.items():
            others = theirs.get(key, [])
            if key in self._renamed:
                partners[positions[: len(others)]] = others[: len(positions)]
            elif len(positions) == len(others) and not shifted.intersection(_lists_along(key)):
                calls = left[positions[0]], right[others[0]]
                if same_paths or not self._is_mere_namesake(*calls):
                    partners[positions] = others
        return partners

    def _is_mere_namesake(self, left: int, right: int) -> bool:
        """Whether two layers share a path but not a size, as a fused `up` and a split one do."""
        reference, candidate = self._sides
        if not (reference.is_leaf[left] and candidate.is_leaf[right]):
            return False
        ours, theirs = reference.main_outputs[left], candidate.main_outputs[right]
        sizes = reference.numels[ours], candidate.numels[theirs]
        return NONE not in (ours, theirs) and not is_same_size(*sizes, self._scale)

    def _positions_by_key(self, side: int, calls: Column) -> dict[str, list[int]]:
        positions, keys = defaultdict(list), self._keys[side]
        for position, site in enumerate(self._sides[side].sites[calls].tolist()):
            positions[keys[site]].append(position)
        return positions


def _keys(side: Side, renamed: dict[str, str]) -> list[str]:
    """By site: its path, as the candidate would have it."""
    taken = set(renamed.values())
    return [
        f"{site.type}()"
        if site.kind == "op"
        else renamed.get(site.path, f"{site.path}?" if site.path in taken else site.path)
        for site in side.log.sites
    ]


def _lists_along(path: str) -> dict[str, str]:
    """Each list that the path leads through, and the position in it."""
    parts = path.split(".")
    return {".".join(parts[:depth]): part for depth, part in enumerate(parts) if part.isdigit()}


def _shifted_lists(ours: Iterable[str], theirs: Iterable[str]) -> set[str]:
    """The lists whose lengths differ, so that equal positions in them prove nothing."""
    left, right = (
        {entry for path in paths for entry in _lists_along(path).items()}
        for paths in (ours, theirs)
    )
    return {name for name, _ in left ^ right}


def _drop_misfits(
    reference: Side, candidate: Side, partners: Column, renamed: dict[str, str]
) -> None:
    """Two wrappers are counterparts only if they hold the same paired layers."""
    left = np.flatnonzero(partners != NONE)
    right = partners[left]
    is_layer = reference.is_leaf[left] | candidate.is_leaf[right]
    is_layer &= reference.own_weights[left] + candidate.own_weights[right] > 0
    contents = []
    for side, calls in ((reference, left), (candidate, right)):
        marks = np.zeros(len(side.sites), np.uint64)
        marks[calls[is_layer]] = mix(left[is_layer], left[is_layer])
        contents.append(side.index.subtree_sums(marks)[calls])
    is_given = reference.index.by_site(lambda site: not site.path or site.path in renamed)
    partners[left[(contents[0] != contents[1]) & ~is_given[left]]] = NONE


def _codes(reference: Side, candidate: Side) -> list[Column]:
    """By call: a hash of its class and those of the modules that it called."""
    sites = [*reference.log.sites, *candidate.log.sites]
    is_qualified = all(site.qualified_name for site in sites)
    classes = number_each(site.qualified_name if is_qualified else site.type for site in sites)
    codes = []
    for side, offset in ((reference, 0), (candidate, len(reference.log.sites))):
        own = classes[side.sites + offset]
        code = mix(own, own)
        children = np.flatnonzero((side.parents != NONE) & ~side.is_op)
        np.add.at(code, side.parents[children], mix(code[children], own[children]))
        codes.append(code)
    return codes


def _pair_operators(
    reference: Side, candidate: Side, partners: Column, codes: list[Column]
) -> None:
    """Within one class, operators pair for as long as both sides ran the same ones."""
    ours, theirs = _operators_by_parent(reference), _operators_by_parent(candidate)
    for parent, operators in ours.items():
        partner = NONE if parent == NONE else int(partners[parent])
        others = theirs.get(partner, [])
        if parent == NONE:
            is_alike = [kind for _, kind in operators] == [kind for _, kind in others]
            is_alike &= not (reference.is_op.all() or candidate.is_op.all())
        else:
            is_alike = partner != NONE and codes[0][parent] == codes[1][partner]
        for (left, kind), (right, other) in zip(operators, others, strict=False):
            if not is_alike or kind != other:
                break
            partners[left] = right


def _operators_by_parent(side: Side) -> dict[int, list[tuple[int, str]]]:
    operators = defaultdict(list)
    calls = np.flatnonzero(side.is_op)
    columns = calls.tolist(), side.parents[calls].tolist(), side.sites[calls].tolist()
    for call, parent, site in zip(*columns, strict=True):
        operators[parent].append((call, side.log.sites[site].type))
    return operators


def _parents(reference: Side, candidate: Side, left: Column, right: Column) -> Column:
    """For each pair, the nearest of the reference's ancestors whose counterpart holds it too."""
    pair_of = np.full(len(reference.sites), NONE, np.int32)
    pair_of[left] = np.arange(len(left))
    starts, ends = candidate.enters[right], candidate.exits[right]
    parents, above = np.full(len(left), NONE, np.int32), reference.parents[left]
    seeking = np.flatnonzero(above != NONE)
    while len(seeking):
        outer, start = pair_of[above[seeking]], starts[seeking]
        holds = (outer != NONE) & (starts[outer] < start) & (start < ends[outer])
        parents[seeking[holds]] = outer[holds]
        above[seeking] = reference.parents[above[seeking]]
        seeking = seeking[~holds & (above[seeking] != NONE)]
    return parents


# The user's `rename`


def _renamed_paths(rename: Rename | None, reference: Log, candidate: Log) -> dict[str, str]:
    """From the reference's paths to the candidate's, whichever way round `rename` was written."""
    if rename is None:
        return {}
    left, right = ({site.path for site in log.sites} - {""} for log in (reference, candidate))
    if isinstance(rename, Mapping):
        return _from_mapping(rename, left, right)
    if not callable(rename):
        raise OptionError(f"rename must be a mapping or a function of a path, not {rename!r}.")
    forward, backward = _applied(rename, left, right), _inverted(_applied(rename, right, left))
    if not forward and not backward:
        raise OptionError("rename turns no path of either trace into a path of the other.")
    return max(forward, backward, key=lambda found: sum(old != new for old, new in found.items()))


def _from_mapping(rename: Mapping[str, str], left: set[str], right: set[str]) -> dict[str, str]:
    if not all(isinstance(part, str) for entry in rename.items() for part in entry):
        raise OptionError(f"rename must map paths to paths, not {dict(rename)!r}.")
    ours, theirs = (
        {"", *(p for path in paths for p in _prefixes(path))} for paths in (left, right)
    )
    entries = {}
    for key, value in rename.items():
        old, new = key.strip("."), value.strip(".")
        if old in ours and new in theirs:
            entries[old] = new
        elif new in ours and old in theirs:
            entries[new] = old
        else:
            raise OptionError(_unmatched_message(old, new, left | right, ours | theirs))
    # Longer prefixes come later, and win.
    renamed = {
        path: f"{entries[old]}.{path[len(old) :].lstrip('.')}".strip(".")
        for path in left
        for old in _prefixes(path)
        if old in entries
    }
    return {old: new for old, new in renamed.items() if new in right}


def _prefixes(path: str) -> list[str]:
    """From the empty one to the path itself."""
    parts = path.split(".")
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]


def _unmatched_message(old: str, new: str, paths: set[str], prefixes: set[str]) -> str:
    start = f"The rename entry {old!r}: {new!r} matches nothing"
    for path in (old, new):
        if path not in prefixes:
            nearest = difflib.get_close_matches(path, sorted(paths), cutoff=0)
            return f"{start}: neither trace has {path!r}. Nearest: {', '.join(map(repr, nearest))}."
    return f"{start}: it must name a path of each trace, but both are of the same one."


def _applied(
    rename: Callable[[str], str | None], sources: set[str], targets: set[str]
) -> dict[str, str]:
    found = {}
    for path in sorted(sources):
        try:
            new = rename(path)
        except LookupError:
            continue
        if new is not None and new in targets:
            found[path] = new
    return found


def _inverted(paths: dict[str, str]) -> dict[str, str]:
    return {new: old for old, new in paths.items()}
