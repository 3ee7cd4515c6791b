"""Writes a log as the files of transformers' debugger."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

from tracemodel.formats.foreign.contents import Held, dense_tensor
from tracemodel.formats.foreign.staging import Stage, harmless, staging
from tracemodel.formats.transformers import layout, printing
from tracemodel.formats.transformers.tree import Node, Printed, Transcript, pruned_away, trees_of
from tracemodel.log.errors import TraceFormatError
from tracemodel.log.log import Log
from tracemodel.log.progress import progress

_FILE_VALUE = re.compile(rb'"value":\s*"\./([^"/\\]+\.safetensors)"')


class _TensorEntry(dict[str, Any]):
    """Unlike any other dict, it loses its `value` in the summary."""


def write(log: Log, folder: Path) -> None:
    """Every layer and every kept tensor: a save drops nothing that the format can hold."""
    if not any(log.site_of(call).kind == "module" for call in range(len(log.calls))):
        raise TraceFormatError(f"Nothing was saved to {folder}: the trace has no module calls.")
    place = folder / f"rank{log.rank}" if log.rank else folder
    write_trees(log, place, Transcript(), prune=False, use_repr=False)


def write_trees(
    log: Log, folder: Path, transcript: Transcript, *, prune: bool, use_repr: bool
) -> None:
    """One pair of trees for each outermost call. They replace those of the same classes."""
    trees, counts = trees_of(log, transcript), Counter[str]()
    with staging(folder) as stage:
        for tree in progress(trees, len(trees), "Saving"):
            name = harmless(tree.class_name)
            counts[name] += 1
            suffix = f".{counts[name]}" if counts[name] > 1 else ""
            _TreeWriter(log, stage, suffix, prune=prune, use_repr=use_repr).write(tree)
        stage.publish([file for name in counts for file in _earlier_files(folder, name)])


class _TreeWriter:
    def __init__(self, log: Log, stage: Stage, suffix: str, *, prune: bool, use_repr: bool) -> None:
        self._log = log
        self._stage = stage
        self._suffix = suffix
        self._prune = prune
        self._use_repr = use_repr
        self._parents: list[Node] = []

    def write(self, root: Node) -> None:
        tree = self._node(root, is_root=True, is_shown=True)
        self._add_json("", root, layout.FULL, tree)
        self._add_json("", root, layout.SUMMARY, _without_values(tree))
        if root.children:
            # transformers writes these files too, although its trees never name them.
            if not self._use_repr:
                self._item(root.output, f"{root.module_path}_outputs", "")
            calls = [self._parent(node) for node in self._parents]
            document = {"tree": layout.digest_of(tree), "calls": calls}
            self._add_json(layout.PARENTS_FOLDER, root, layout.PARENTS, document)

    def _add_json(self, within: str, root: Node, ending: str, document: object) -> None:
        self._stage.add_json(within, root.class_name, self._suffix + ending, document, indent=2)

    def _node(self, node: Node, *, is_root: bool, is_shown: bool) -> dict[str, Any]:
        path, groups = node.module_path, {"args": node.args, "kwargs": node.kwargs}
        inputs = {key: group for key, group in groups.items() if group or is_root}
        entry = {"module_path": path, "inputs": self._item(inputs, f"{path}_inputs", "")}
        if node.children:
            self._parents += [node] if is_shown else []
            entry["children"] = list(self._children(node, is_shown))
        else:
            entry["outputs"] = self._item(node.output, f"{path}_outputs", "")
        if (failure := self._log.failures.get(node.call)) is not None:
            entry["error"] = f"{failure.type}: {failure.message}"
        return entry

    def _children(self, node: Node, is_shown: bool) -> Iterator[dict[str, Any]]:
        hidden = pruned_away(self._log, node) if self._prune and is_shown else set()
        for child in node.children:
            if child not in hidden:
                yield self._node(child, is_root=False, is_shown=is_shown)
            elif not self._use_repr:
                # A pruned block still gets its tensor files.
                self._node(child, is_root=False, is_shown=False)

    def _parent(self, node: Node) -> dict[str, Any]:
        outputs = self._item(node.output, f"{node.module_path}_outputs", layout.PARENTS_FOLDER)
        return {"module_path": node.module_path, "outputs": outputs}

    def _item(self, item: Any, name: str, within: str) -> Any:
        if isinstance(item, list):
            return [self._item(part, f"{name}_{index}", within) for index, part in enumerate(item)]
        if isinstance(item, dict):
            return {key: self._item(part, f"{name}_{key}", within) for key, part in item.items()}
        return self._tensor(item, name, within) if isinstance(item, Held) else item

    def _tensor(self, held: Held, name: str, within: str) -> _TensorEntry:
        value = self._log.slots[held.slot].value
        signature, tensor = self._log.signature_of(value), dense_tensor(self._log, value)
        printed = held if isinstance(held, Printed) else Printed(held.slot, None, None)
        shape = "?" if signature.shape is None else list(signature.shape)
        entry = _TensorEntry(shape=f"torch.Size({shape})", dtype=f"torch.{signature.dtype}")
        shown = printed.lines or (None if tensor is None else self._file(tensor, name, within))
        if shown is not None:
            entry["value"] = shown
        statistics = printed.statistics
        if statistics is None and tensor is not None:
            statistics = printing.statistics_of(tensor)
        entry.update(statistics or printing.statistics_from(self._log.values[value], signature))
        return entry

    def _file(self, tensor: Tensor, name: str, within: str) -> str | list[str]:
        try:
            data = save({"data": tensor})
        except (KeyError, ValueError):
            # safetensors lacks the dtype.
            return printing.printed_lines(tensor)
        file = self._stage.reserve(within, name + self._suffix, ".safetensors")
        file.write_bytes(data)
        return f"./{file.name}"


def _without_values(item: Any) -> Any:
    if isinstance(item, _TensorEntry):
        return {key: part for key, part in item.items() if key != "value"}
    if isinstance(item, dict):
        return {key: _without_values(part) for key, part in item.items()}
    return [_without_values(part) for part in item] if isinstance(item, list) else item


def _earlier_files(folder: Path, class_name: str) -> Iterator[Path]:
    """The trees of an earlier run of this class, and the tensor files that they name."""
    for stem in layout.trees_in(folder):
        if layout.split_stem(stem)[0] != class_name:
            continue
        yield folder / (stem + layout.SUMMARY)
        for index in (folder / (stem + layout.FULL), layout.parents_file(folder, stem)):
            if index.is_file():
                names = (name.decode("latin-1") for name in _FILE_VALUE.findall(index.read_bytes()))
                yield from (index.parent / name for name in names if name.startswith(class_name))
                yield index
