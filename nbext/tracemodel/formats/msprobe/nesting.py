"""Which call ran within which, and in what order: by `construct.json`, stacks or paths."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from tracemodel.formats.checks import Damage, expect
from tracemodel.formats.files import blaming, read_document
from tracemodel.formats.msprobe.names import Name
from tracemodel.log.schema import Frame

_FRAME = re.compile(r"File (.*?), line ([0-9]{1,9}), in (.*?),\s*(?:\n(.*))?", re.DOTALL)
_MODULE_CALL = re.compile(r"torch[/\\]nn[/\\]modules[/\\]module\.py$")
_WRAPPER = re.compile(r"[/\\]msprobe[/\\](pytorch|core|mindspore)[/\\]")


class Stack(NamedTuple):
    frames: tuple[Frame, ...] = ()
    """Innermost first, and as in a live trace without those that only pass a call on."""
    module_calls: tuple[int, ...] = ()
    """`frames[n:]` is the stack of a module that was running, for each `n`. Innermost first."""


class Stacks(NamedTuple):
    by_name: dict[str, Stack]
    is_in_order: bool
    """The newer form groups names by stack, which loses the order of the calls."""

    def of(self, name: str) -> Stack:
        return self.by_name.get(name, Stack())


def read_stacks(file: Path) -> Stacks:
    """The older form has a stack for each name, and the newer one the names of each stack."""
    document = read_document(file)
    parse = cache(_parse_frame)
    is_grouped = any(key.isdigit() for key in document)
    by_name = {}
    with blaming(file):
        # Sorting the keys as text would have put "10" before "2".
        for key in sorted(document, key=lambda key: (len(key), key)) if is_grouped else document:
            item = document[key]
            names, lines = _parse_group(item, key) if is_grouped else ([key], item)
            texts = expect(lines or [], list, f"the stack of {key}")
            stack = _user_frames([parse(expect(text, str, f"a frame of {key}")) for text in texts])
            by_name.update({expect(name, str, f"a name in {key}"): stack for name in names})
    return Stacks(by_name, not is_grouped)


def _parse_group(item: object, key: str) -> tuple[list[Any], object]:
    names, lines, *_ = *expect(item, list, f"group {key}"), None, None
    return expect(names, list, f"the names of group {key}"), expect(lines, list, f"stack {key}")


def _user_frames(parsed: list[Frame | None]) -> Stack:
    frames: list[Frame] = []
    module_calls: dict[int, None] = {}
    for frame in parsed:
        if frame is None or _WRAPPER.search(frame.file):
            continue
        if not _MODULE_CALL.search(frame.file):
            frames.append(frame)
        elif frames:
            module_calls[len(frames)] = None
    return Stack(tuple(frames), tuple(module_calls))


def _parse_frame(text: str) -> Frame | None:
    """`None` for a remark, as msprobe leaves when it could not get the stack."""
    match = _FRAME.fullmatch(text)
    return Frame(match[1], int(match[2]), match[3], (match[4] or "").strip()) if match else None


Parents: TypeAlias = dict[str, str | None]


def read_construct(file: Path) -> Parents:
    document = read_document(file)
    document.pop("megatron_micro_step_number", None)
    with blaming(file):
        parents = {name: _parse_parent(item, name) for name, item in document.items()}
        _check_is_tree(parents)
    return parents


def nest_by_construct(calls: dict[str, Name], construct: Parents) -> Parents:
    """The nearest ancestors that were dumped, since a dump may cover only some of the modules."""
    parents = {}
    for text in calls:
        parent = construct.get(text)
        while parent is not None and parent not in calls:
            parent = construct.get(parent)
        parents[text] = parent
    return parents


def nest_by_frames(calls: dict[str, Name], stacks: Stacks, *, is_in_order: bool) -> Parents:
    """A call ran within a module if its stack goes on from the line that called that module."""
    texts, names = list(calls), list(calls.values())
    called_from: dict[tuple[Frame, ...], list[int]] = defaultdict(list)
    for position, text in enumerate(texts):
        if names[position].is_module and text in stacks.by_name:
            called_from[stacks.by_name[text].frames].append(position)

    def parent_of(position: int) -> str | None:
        frames, module_calls = stacks.of(texts[position])
        for start in module_calls:
            candidates = called_from.get(frames[start:], [])
            if names[position].is_module:
                candidates = [outer for outer in candidates if names[outer].holds(names[position])]
            # One line may call many modules. Entries are written as calls end: children first.
            if len(candidates) == 1 or (candidates and is_in_order):
                later = min(bisect_right(candidates, position), len(candidates) - 1)
                return texts[candidates[later]]
        return None

    return {text: parent_of(position) for position, text in enumerate(texts)}


def nest_by_paths(calls: dict[str, Name]) -> Parents:
    """A module ends after its submodules, and holds all that ran since the first of them."""
    parents: Parents = dict.fromkeys(calls)
    outermost: list[str] = []
    modules: list[int] = []
    for text, name in calls.items():
        if name.is_module:
            start = len(outermost)
            while modules and name.holds(calls[outermost[modules[-1]]]):
                start = modules.pop()
            parents.update(dict.fromkeys(outermost[start:], text))
            del outermost[start:]
            modules.append(start)
        outermost.append(text)
    return parents


def is_out_of_order(names: Iterable[Name]) -> bool:
    """Whether an entry precedes its own forward pass, or an operator's call the one before."""
    places = {name: place for place, name in enumerate(names)}
    for name, place in places.items():
        earlier = name.in_phase("forward")
        if name == earlier and not name.is_module and name.number:
            earlier = name._replace(number=name.number - 1)
        if places.get(earlier, 0) > place:
            return True
    return False


def seems_sorted(names: Mapping[str, Name], stacks: Stacks) -> bool:
    """Whether the entries are in alphabetical order, and nothing shows that they ran in it."""
    texts = list(names)
    return texts == sorted(texts) and not all(
        _ran_before(names[first], names[second], stacks.of(first), stacks.of(second))
        for first, second in pairwise(texts)
    )


def _ran_before(name: Name, other: Name, stack: Stack, later: Stack) -> bool:
    if name.phase != other.phase:
        return name.phase == "forward"
    if name.is_module and other.is_module and other.holds(name):
        return True
    for ours, theirs in zip(stack.frames[::-1], later.frames[::-1], strict=False):
        if (ours.file, ours.function) != (theirs.file, theirs.function):
            break
        if ours.line != theirs.line:
            return bool(ours.line < theirs.line)
    # One line may call many modules, and then those that are numbered run by their numbers.
    words = (re.split("([0-9]{1,18})", text) for text in (str(name), str(other)))
    first, second = next(
        (pair for pair in zip(*words, strict=False) if pair[0] != pair[1]), ("", "")
    )
    return first.isdecimal() and second.isdecimal() and int(first) < int(second)


def _parse_parent(item: object, name: str) -> str | None:
    # Megatron's runs pair the parent with the micro step.
    parent = item[0] if isinstance(item, list) and item else item
    return None if parent is None else expect(parent, str, f"the parent of {name}")


def _check_is_tree(parents: Parents) -> None:
    rooted: set[str] = set()
    for start in parents:
        chain: set[str] = set()
        name: str | None = start
        while name is not None and name not in rooted:
            if name in chain:
                raise Damage(f"{name} is its own ancestor")
            chain.add(name)
            name = parents.get(name)
        rooted |= chain


def describe_frame(frame: Frame) -> str:
    return f"File {frame.file}, line {frame.line}, in {frame.function}, \n {frame.code}"
