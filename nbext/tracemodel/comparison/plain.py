"""Compares what models return besides tensors: numbers, text, arrays and objects.

The log has them as the leaves of each call's output form.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import permutations
from typing import NamedTuple

import numpy as np
import torch

from tracemodel.comparison.metrics import SINGLE, TF32, Tolerance, allowed_error
from tracemodel.comparison.rows import Outcome, Remark
from tracemodel.comparison.side import SIDE_NAMES, Side
from tracemodel.log import forms
from tracemodel.log.forms import TENSOR, Form
from tracemodel.log.index import Column
from tracemodel.log.schema import NONE, Role
from tracemodel.log.wording import count

_NUMPY_SCALAR = re.compile(r"(?:np|numpy)\.\w+\((.*)\)")
_DIGEST = re.compile(r"<(.*) #[0-9a-f]{16}>", re.DOTALL)
_WRAPPED = re.compile(r"^(?:PosixPath|bytearray)\((.*)\)$")
_MEMBER = re.compile(r"<(\w+\.[\w|]+): (.*)>")
_WITHOUT_FLOATS = re.compile(
    r"(text|list|tuple) of |[\d,]+ bytes|integers |ndarray (u?int|bool|<U)"
)
_OF_THE_MACHINE = re.compile(r"device\(.*\)|torch\.b?float\w+")
_SEQUENCES = ("list", "tuple")
_DISTRIBUTIONS = frozenset(torch.distributions.__all__)
_UNREAD = "was not read"
_AS_TENSOR = "Return it as a tensor"

_Number = int | float | complex


class _Allowance(NamedTuple):
    given: Tolerance | None
    rounding: float
    """The relative error that the call's precision explains, if no tolerance was given."""
    may_rename: bool
    """Whether the calls are of two classes, which may name their results as they like."""


def check_plain_results(outcome: Outcome) -> None:
    """Fill in `outcome.plain` for the outermost calls that returned more than tensors."""
    sides, pairs = outcome.both, outcome.pairs
    ours, theirs = (side.index.calls.read("output_form")[calls] for side, calls in outcome.sides())
    is_wanted = np.logical_or(*(side.index.is_outermost[calls] for side, calls in outcome.sides()))
    is_wanted &= (ours != NONE) & (theirs != NONE)
    is_wanted &= _has_parts(sides[0])[ours] | _has_parts(sides[1])[theirs]
    # Another tool's dump writes such values in its own way.
    if not (is_wanted.any() and sides[0].is_native and sides[1].is_native):
        return
    roundings = _roundings(outcome)
    known: dict[tuple[int, int, float, bool], list[Remark]] = {}
    for pair in np.flatnonzero(is_wanted).tolist():
        key = int(ours[pair]), int(theirs[pair]), float(roundings[pair]), not pairs.same_code[pair]
        if key not in known:
            both = sides[0].log.forms[key[0]], sides[1].log.forms[key[1]]
            remarks = _compare("output", *both, _Allowance(outcome.tolerance, *key[2:]))
            known[key] = list(remarks if sides[1].row is None else map(_of_batch, remarks))
        if known[key]:
            outcome.plain[pair] = known[key]


def _of_batch(remark: Remark) -> Remark:
    """Only from a tensor can one row be taken."""
    if remark.kind != "differs":
        return remark
    return Remark("unknown", remark.name, f"is that of the whole batch. {_AS_TENSOR}")


def check_method_results(outcome: Outcome) -> None:
    """Fill in `outcome.methods`, for the methods that ran on both sides."""
    # A digest of the batch's result says nothing of one row.
    if outcome.candidate.row is not None:
        return
    ours, theirs = (side.log.method_results for side in outcome.both)
    for method in sorted(ours.keys() & theirs.keys()) if len(outcome.pairs) else ():
        allowance = _Allowance(outcome.tolerance, float(_roundings(outcome).max()), True)
        if len(ours[method]) != len(theirs[method]):
            times = f"{count(len(ours[method]), 'result')} against {len(theirs[method]):,}"
            remarks = [Remark("unknown", "result", f"could not be paired, with {times}")]
        else:
            pairs = zip(ours[method], theirs[method], strict=True)
            remarks = [remark for pair in pairs for remark in _compare("result", *pair, allowance)]
        outcome.methods[method] = remarks


def _has_parts(side: Side) -> Column:
    """By form: whether it is more than one tensor. `NONE` picks the last cell."""
    return np.array([*(form is not TENSOR for form in side.log.forms), False])


def _roundings(outcome: Outcome) -> Column:
    """By pair: what its own code may make of the errors that were accepted until it returned."""
    pairs, rows = outcome.pairs, outcome.rows
    order = np.argsort(outcome.reference.exits[pairs.reference])
    is_accepted = outcome.agreeing(Role.OUTPUT) & (rows["relative_error"] <= rows["tolerance"])
    carried = np.zeros(len(pairs))
    np.maximum.at(carried, rows["pair"][is_accepted], rows["relative_error"][is_accepted])
    roundoffs = np.maximum(outcome.roundoffs(), TF32 if outcome.needed_tf32 else SINGLE)
    so_far = np.maximum.accumulate(np.array([carried, roundoffs])[:, order], axis=1)
    # The two only grow, so the formula is needed only where one of them does.
    is_new = np.append(True, (np.diff(so_far) != 0).any(0))
    allowed = np.array([allowed_error(*both) for both in so_far[:, is_new].T.tolist()])
    roundings = np.zeros(len(pairs))
    roundings[order] = allowed[np.cumsum(is_new) - 1]
    return roundings


def _compare(name: str, ours: Form, theirs: Form, allowance: _Allowance) -> Iterator[Remark]:
    """Equal keys pair. What is left over pairs by value, as a port may arrange it as it likes."""
    lone: tuple[dict[str, str], dict[str, str]] = {}, {}
    yield from _by_key(name, ours, theirs, allowance, lone)
    unused = list(lone[1])
    for path, leaf in lone[0].items():
        # Few are left over, unless the results have nothing to do with each other.
        for other in unused[:64]:
            remark = _of_leaves(path, leaf, lone[1][other], allowance)
            if remark.kind in ("equal", "close", "object"):
                unused.remove(other)
                yield remark
                break
        else:
            yield Remark("lone", path, side=SIDE_NAMES[0])
    yield from (Remark("lone", path, side=SIDE_NAMES[1]) for path in unused)


def _by_key(
    name: str,
    ours: Form,
    theirs: Form,
    allowance: _Allowance,
    lone: tuple[dict[str, str], dict[str, str]],
) -> Iterator[Remark]:
    if _is_digest_of(ours, theirs) or _is_digest_of(theirs, ours):
        yield Remark("equal", name)
        return
    if isinstance(ours, str) and isinstance(theirs, str) and "None" not in {ours} ^ {theirs}:
        yield _of_leaves(name, ours, theirs, allowance)
        return
    if not (isinstance(ours, tuple) and isinstance(theirs, tuple)):
        lone[0].update(_leaves(name, ours))
        lone[1].update(_leaves(name, theirs))
        return
    if ours[0] != theirs[0] and {ours[0], theirs[0]} <= _DISTRIBUTIONS:
        # A port may name its containers as it likes, but this class is a part of the value.
        yield Remark("differs", name, f"differs: {ours[0]} against {theirs[0]}")
    left, right = dict(ours[1]), dict(theirs[1])
    is_plain = not (forms.holds_tensor(ours) or forms.holds_tensor(theirs))
    if not left and not right:
        is_empty = ours[0] in (*_SEQUENCES, "dict")
        yield Remark("equal", name) if is_empty else Remark("object", name, type=ours[0])
    elif is_plain and ours[0] in _SEQUENCES and theirs[0] in _SEQUENCES:
        yield from _of_sequences(name, left, right, allowance, lone)
    else:
        if ours[0] == theirs[0] == "dict":
            yield from _of_keys(name, left, right, allowance)
        for key in left | right:
            parts = left.get(key, TENSOR), right.get(key, TENSOR)
            yield from _by_key(name if key == "…" else f"{name}.{key}", *parts, allowance, lone)


def _of_keys(
    name: str, ours: dict[str, Form], theirs: dict[str, Form], allowance: _Allowance
) -> Iterator[Remark]:
    """Keys are data, such as labels or class ids, unless a port may have chosen them as names."""
    left, right = (
        {key if _DIGEST.fullmatch(key) else forms.hidden_text(key): key for key in keys}
        for keys in (ours, theirs)
    )
    lone = [
        [own[key] for key in own if key not in other] for own, other in permutations((left, right))
    ]
    are_data = not any(map(str.isidentifier, ours | theirs))
    is_cut_short = "…" in ours or "…" in theirs
    if not is_cut_short and (any(lone) if are_data else all(lone) and not allowance.may_rename):
        keys = " against ".join(keys[0] if keys else "none" for keys in lone)
        yield Remark("differs", name, f"has other keys: {keys}")


def _of_sequences(
    name: str,
    ours: dict[str, Form],
    theirs: dict[str, Form],
    allowance: _Allowance,
    lone: tuple[dict[str, str], dict[str, str]],
) -> Iterator[Remark]:
    """A long one has its first items, and then a digest of the rest under the key `…`."""
    shared = [key for key in ours if key in theirs and key != "…"]
    numbers = [(_number(ours[key]), _number(theirs[key])) for key in shared]
    floats = [abs(left) for left, _ in numbers if isinstance(left, float) and np.isfinite(left)]
    # An element near zero has the error of its neighbours, as in a tensor.
    size = float(np.median(floats)) if floats else 0.0
    for key, (left, right) in zip(shared, numbers, strict=True):
        if left is not None and right is not None:
            yield _of_numbers(f"{name}.{key}", left, right, allowance, size)
        else:
            yield from _by_key(f"{name}.{key}", ours[key], theirs[key], allowance, lone)
    tails = _tail(ours, theirs), _tail(theirs, ours)
    if isinstance(tails[0], str) and isinstance(tails[1], str):
        head = [leaf for key in shared for _, leaf in _leaves(key, ours[key])]
        is_exact = not any(isinstance(_number(leaf), float | complex) for leaf in head)
        is_exact &= "…" in ours and "…" in theirs
        yield _of_digests(
            name, tails[0], tails[1], is_exact=is_exact, place=" past its first items"
        )
    elif len(ours) != len(theirs) or tails[0] != tails[1]:
        lengths = (
            "more items" if "…" in parts else count(len(parts), "item") for parts in (ours, theirs)
        )
        yield Remark("differs", name, "differs in length: " + " against ".join(lengths))


def _tail(parts: dict[str, Form], others: dict[str, Form]) -> Form:
    """The digest of a long sequence's last items. An old trace may show them in its place."""
    rest = tuple((key, part) for key, part in parts.items() if key not in others)
    digest = _DIGEST.fullmatch(str(others.get("…")))
    if "…" in parts or digest is None or digest[1] != f"{len(rest):,} more":
        return parts.get("…")
    digests = [forms.hidden_form(digest[1], (kind, rest)) for kind in _SEQUENCES]
    return digest[0] if digest[0] in digests else digests[0]


def _is_digest_of(digest: Form, shown: Form) -> bool:
    """Whether a new trace's digest stands for a value that an old trace shows."""
    if not (isinstance(digest, str) and (match := _DIGEST.fullmatch(digest))):
        return False
    digests = [forms.hidden_form(match[1], shown)]
    with suppress(SyntaxError, ValueError):
        literal = ast.literal_eval(_WRAPPED.sub(r"\1", shown)) if isinstance(shown, str) else None
        if isinstance(literal, str):
            digests.append(forms.hidden_text(literal))
        elif isinstance(literal, bytes | int):
            content = literal if isinstance(literal, bytes) else hex(literal).encode()
            digests.append(forms.hidden(match[1], content))
    return digest in digests


def _leaves(name: str, form: Form) -> Iterator[tuple[str, str]]:
    if isinstance(form, str) and form != "None":
        yield name, form
    for key, part in forms.entries(form):
        yield from _leaves(f"{name}.{key}", part)


def _of_leaves(name: str, ours: str, theirs: str, allowance: _Allowance) -> Remark:
    left, right = _number(ours), _number(theirs)
    if left is not None and right is not None:
        return _of_numbers(name, left, right, allowance, 0.0)
    if not (forms.is_exact(ours) and forms.is_exact(theirs)):
        is_object = not (forms.is_exact(ours) or forms.is_exact(theirs))
        if is_object:
            return Remark("object", name, type=class_of(ours))
        return Remark("unknown", name, f"{_UNREAD}. {_AS_TENSOR}")
    if _canonical(ours) == _canonical(theirs):
        return Remark("equal", name)
    digests = [match[1] for leaf in (ours, theirs) if (match := _DIGEST.fullmatch(leaf))]
    if digests:
        return _of_digests(name, ours, theirs, is_exact=all(map(_WITHOUT_FLOATS.match, digests)))
    if _OF_THE_MACHINE.fullmatch(ours) and _OF_THE_MACHINE.fullmatch(theirs):
        return Remark("equal", name)
    return Remark("differs", name, f"differs: {ours} against {theirs}")


def _canonical(leaf: str) -> object:
    """The value of an enumeration's member may be a string too, shown or as a digest."""
    member = _MEMBER.fullmatch(leaf)
    return (member[1], forms.canonical(member[2])) if member else forms.canonical(leaf)


def class_of(leaf: str) -> str:
    return leaf.partition("(")[0]


def _of_digests(name: str, ours: str, theirs: str, *, is_exact: bool, place: str = "") -> Remark:
    """With `is_exact` it holds no floats, so that any difference is more than rounding."""
    if not (forms.is_exact(ours) and forms.is_exact(theirs)):
        return Remark("unknown", name, f"{_UNREAD}{place}. {_AS_TENSOR}")
    if ours == theirs:
        return Remark("equal", name)
    # Equal integers have other digests in another dtype.
    is_cast = ours.startswith("<ndarray") and ours.partition("[")[0] != theirs.partition("[")[0]
    if is_exact and not is_cast:
        return Remark("differs", name, f"differs{place}: {ours} against {theirs}")
    words = f"differs in some bits{place}, and its digest cannot tell whether that is rounding"
    return Remark("unknown", name, f"{words}. {_AS_TENSOR}")


def _number(leaf: Form) -> _Number | None:
    if not isinstance(leaf, str):
        return None
    text = match[1] if (match := _NUMPY_SCALAR.fullmatch(leaf)) else leaf
    if text in ("True", "False", "np.True_", "np.False_"):
        return "True" in text
    for kind in (int, float, complex):
        with suppress(ValueError):
            return kind(text)
    return None


def _of_numbers(
    name: str, ours: _Number, theirs: _Number, allowance: _Allowance, size: float
) -> Remark:
    """`size` is the magnitude of the numbers around them."""
    if ours == theirs:
        return Remark("equal", name)
    values = f"{ours} against {theirs}"
    if ours != ours and theirs != theirs:
        return Remark("unknown", name, "is NaN on both sides, which hides any difference")
    if isinstance(ours, int) and isinstance(theirs, int):
        return Remark("differs", name, f"differs: {values}")
    gap = abs(theirs - ours)
    if allowance.given is not None:
        sure = possible = allowance.given.atol + allowance.given.rtol * abs(ours)
    else:
        # A sum that cancels keeps the error of its terms, of which nothing is known here.
        rounding, scale = allowance.rounding, max(abs(ours), size)
        sure, possible = max(rounding, min(8 * rounding, 1e-3)) * scale, 8 * rounding * scale
    if not np.isfinite(gap) or gap > possible:
        return Remark("differs", name, f"differs: {values}")
    if gap > sure:
        return Remark("unknown", name, f"is {values}, which may or may not be rounding")
    return Remark("close", name)
