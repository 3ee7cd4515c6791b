"""Fills a log from a dump, a step at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from tracemodel.formats import checks, exports, runs
from tracemodel.formats.checks import Damage, expect
from tracemodel.formats.dumps import DumpedTensor, LogBuilder, map_leaves
from tracemodel.formats.files import blaming, read_document
from tracemodel.formats.msprobe.entries import parse_leaf
from tracemodel.formats.msprobe.folders import TENSOR_FOLDER, Dump, dumps_by_rank
from tracemodel.formats.msprobe.gradients import BackwardReader
from tracemodel.formats.msprobe.names import Name, parse_name, site_for
from tracemodel.formats.msprobe.nesting import (
    Parents,
    Stacks,
    is_out_of_order,
    nest_by_construct,
    nest_by_frames,
    nest_by_paths,
    read_construct,
    read_stacks,
    seems_sorted,
)
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE
from tracemodel.log.wording import progress

_WHY_MISSING = (
    f'The dump does not hold its values. msprobe saves them in {TENSOR_FOLDER} with task "tensor".'
)


def read(path: Path) -> runs.LazyLogs:
    ranks = dumps_by_rank(path)
    readers = {rank: partial(_read_steps, steps) for rank, steps in ranks.items()}
    indexes = {rank: steps[0].files.get("dump") for rank, steps in ranks.items()}
    receipts = {rank: exports.receipt_in(file) for rank, file in indexes.items() if file}
    is_whole = path.is_dir() and not path.absolute().name.startswith(("rank", TENSOR_FOLDER))
    return exports.latest_run(readers, receipts, path, is_whole=is_whole)


def _read_steps(steps: list[Dump]) -> Log:
    builder = LogBuilder(_WHY_MISSING)
    for dump in progress(steps, len(steps), "Loading"):
        _StepReader(builder, dump).read()
    return builder.log


class _StepReader:
    def __init__(self, builder: LogBuilder, dump: Dump) -> None:
        self._builder = builder
        self._dump = dump
        self._entries: dict[str, dict[str, Any]] = {}
        document, found = None, dump.files
        if "dump" in found:
            document = read_document(found["dump"])
            with blaming(found["dump"]):
                data = expect(document.get("data"), dict, "data")
                self._entries = {text: expect(entry, dict, text) for text, entry in data.items()}
                builder.log.gaps |= exports.gaps_in(document)
        self._construct = read_construct(found["construct"]) if "construct" in found else {}
        self._stacks = read_stacks(found["stack"]) if "stack" in found else Stacks({}, False)
        role = "dump" if self._entries else "construct" if self._construct else "stack"
        self._file = found.get(role) or next(iter(found.values()))
        self._names = self._parse_names(self._entries or self._construct or self._stacks.by_name)
        self._calls: dict[Name, int] = {}
        self._is_in_order = True
        if self._was_reordered(document):
            self._restore_order()

    def read(self) -> None:
        children: dict[str | None, list[str]] = defaultdict(list)
        for text, parent in self._parents().items():
            children[parent].append(text)
        with blaming(self._file):
            # Whatever their order was, the call that made a NaN came before those that got it.
            for siblings in () if self._is_in_order else children.values():
                siblings.sort(key=self._is_given_nan)
            for text in children[None]:
                self._add(text, NONE, children)
            self._add_backward()

    def _parse_names(self, texts: Iterable[str]) -> dict[str, Name]:
        parsed = {text: parse_name(text) for text in texts}
        names = {text: name for text, name in parsed.items() if name is not None}
        if unknown := [text for text in parsed if text not in names]:
            with blaming(self._file):
                if not names:
                    raise Damage(f"{unknown[0][:80]!r} is not the name of a module or an operator")
            self._builder.log.notify(
                f"Entries of {self._file.name} that name no module or operator were left out, "
                f"such as {unknown[0][:80]!r}."
            )
        return names

    def _was_reordered(self, document: dict[str, Any] | None) -> bool:
        if not (self._entries or self._construct or self._stacks.is_in_order):
            return False
        if is_out_of_order(self._names.values()):
            return True
        if document is None:
            return seems_sorted(self._names, self._stacks)
        return "data" in [key for key in document if key in ("task", "level", "data")][:-1]

    def _restore_order(self) -> None:
        """`construct.json` and the older `stack.json` list the calls in order too."""
        notice = (
            f"The keys of {self._file.name} are sorted or were reordered, which loses the order "
            "of the calls. "
        )
        calls = {text for text, name in self._names.items() if name.phase != "parameters_grad"}
        for other in (self._construct, self._stacks.by_name if self._stacks.is_in_order else {}):
            known = {text: self._names[text] for text in other if text in self._names}
            is_spoiled = list(other) == sorted(other) or is_out_of_order(known.values())
            if calls <= known.keys() and not is_spoiled:
                self._names = known | self._names
                self._builder.log.notify(f"{notice}It was taken from the other files.")
                return
        self._is_in_order = False
        self._builder.log.notify(
            f"{notice}To see which came first, use the file that msprobe wrote."
        )

    def _is_given_nan(self, text: str) -> bool:
        inputs = self._list(text, "input_args") if text in self._entries else []
        return any(isinstance(item, DumpedTensor) and item.summary.nan > 0 for item in inputs)

    def _parents(self) -> Parents:
        # A dump of the backward pass alone has no forward entries, but their calls did happen.
        calls = {text: name for text, name in self._names.items() if name.phase == "forward"} or {
            str(name.in_phase("forward")): name.in_phase("forward")
            for name in reversed(self._names.values())
            if name.phase == "backward"
        }
        if self._construct:
            return nest_by_construct(calls, self._construct)
        if any(stack.module_calls for stack in self._stacks.by_name.values()):
            is_in_order = bool(self._entries) or self._stacks.is_in_order
            return nest_by_frames(calls, self._stacks, is_in_order=is_in_order)
        return nest_by_paths(calls) if self._entries else dict.fromkeys(calls)

    def _add(self, text: str, parent: int, children: dict[str | None, list[str]]) -> None:
        builder, name, entry = self._builder, parse_name(text), self._entries.get(text, {})
        assert name is not None
        site = site_for(name, self._path_around(text, parent))
        frames = self._stacks.of(text).frames
        call = self._calls[name] = builder.add_call(site, parent, self._dump.step, frames)
        if parent != NONE and name.is_module:
            builder.log.site_of(parent).has_submodules = True
        if "input_args" in entry or "input_kwargs" in entry:
            args = self._list(text, "input_args")
            builder.add_inputs(call, args, self._dict(entry.get("input_kwargs"), text))
        builder.add_parameters(call, self._dict(entry.get("parameters"), text))
        for child in children.get(text, ()):
            self._add(child, call, children)
        if "output" in entry:
            outputs = self._list(text, "output")
            if name.kind == "Distributed":
                # msprobe lists a collective's other arguments after the one that it wrote to.
                outputs = [item for item in outputs if not isinstance(item, str)] or outputs
            builder.add_output(call, outputs[0] if len(outputs) == 1 else outputs)

    def _path_around(self, text: str, parent: int) -> str:
        """The module that ran an operator is named even where it was not dumped itself."""
        around = parse_name(self._construct.get(text) or "")
        if around is not None and around.is_module:
            return around.path
        return "" if parent == NONE else self._builder.log.site_of(parent).path

    def _add_backward(self) -> None:
        names = [(text, name) for text, name in self._names.items() if name.phase != "forward"]
        if not (names and self._entries):
            return
        reader = BackwardReader(self._builder, self._calls)
        for text, name in names:
            if name.phase == "backward":
                reader.add_backward(name, self._list(text, "input"), self._list(text, "output"))
            else:
                reader.add_parameter_gradients(name, self._dict(self._entries[text], text))
        reader.finish()

    def _list(self, text: str, key: str) -> list[Any]:
        items = expect(self._entries[text].get(key) or [], list, f"{key} of {text}")
        return [self._parse(item, text) for item in items]

    def _dict(self, group: object, text: str) -> dict[str, Any]:
        items = expect(group or {}, dict, f"the named tensors of {text}")
        return {key: self._parse(item, text) for key, item in items.items()}

    def _parse(self, item: object, text: str) -> Any:
        with checks.within(text):
            # Not `dump_data_dir`: that is where the dump was made, and it may have been moved.
            parse = partial(parse_leaf, self._dump.folder / TENSOR_FOLDER)
            return map_leaves(
                parse, item, lambda part: isinstance(part.get("type"), str) or not part
            )
