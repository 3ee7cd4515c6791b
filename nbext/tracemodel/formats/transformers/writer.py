"""Writes trees as the debugger's files.

An export of a trace has less text than `compat` gathers while the tensors are alive. Statistics
come from a contiguous CPU copy, or from the summary, so their last digits can differ. Long reprs
and lists are shortened. Operators, weights, gradients and stacks have no place in the format.
"""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from tracemodel.formats import dumps, exports
from tracemodel.formats.dumps import map_leaves
from tracemodel.formats.exports import Slot, Stage, safe_name
from tracemodel.formats.transformers.layout import (
    FULL,
    PARENTS,
    PARENTS_FOLDER,
    STATISTICS,
    SUMMARY,
    parents_file,
    split_stem,
    tree_checksum,
    trees_in,
)
from tracemodel.formats.transformers.trees import Node, Printed, Transcript, pruned_away, trees_of
from tracemodel.log.errors import TraceFormatError
from tracemodel.log.log import Log
from tracemodel.log.store import dtype_named
from tracemodel.log.wording import progress

_MEASURED_DTYPES = ("float16", "bfloat16", "float32", "float64")


def write(logs: Sequence[Log], folder: Path) -> None:
    """Every layer and every kept tensor: a save drops nothing that the format can hold."""
    trees = {log: trees_of(log, Transcript()) for log in logs}
    if not all(trees.values()):
        raise TraceFormatError(f"Nothing was saved to {folder}: the trace has no module calls.")
    # `load` could not tell which of them to open.
    for log in logs:
        for tree in trees_in(folder / _rank_folder(log)).values():
            if not os.path.lexists(parents_file(tree)) and not exports.overlay_of(folder).staged:
                raise exports.not_ours(tree)
    write_trees(trees, folder, prune=False, use_repr=False)


def write_trees(
    trees: Mapping[Log, list[Node]],
    folder: Path,
    *,
    prune: bool,
    use_repr: bool,
    sets_aside: bool = False,
) -> Path | None:
    """One pair of files for each outermost call. They replace those of the same classes.

    For `sets_aside` and the result, see `exports.export`.
    """

    def write_rank(stage: Stage) -> None:
        roots = trees[stage.log]
        suffixes = _suffixes({root: safe_name(root.class_name) for root in roots}, ".")
        for root in progress(roots, len(roots), "Saving"):
            _TreeWriter(stage, root, suffixes[root], prune=prune, use_repr=use_repr).write()

    def earlier(log: Log) -> list[Path]:
        place = folder / _rank_folder(log)
        classes = {safe_name(root.class_name) for root in trees[log]}
        return [file for name in classes for file in _earlier_files(place, name)]

    return exports.export(list(trees), folder, write_rank, earlier, sets_aside=sets_aside)


def _rank_folder(log: Log) -> str:
    return f"rank{log.rank}" if log.rank else "."


def _suffixes(names: dict[Node, str], mark: str) -> dict[Node, str]:
    """Numbers the nodes that share a name, except the last: that is the one transformers keeps."""
    totals, counts, suffixes = Counter(names.values()), Counter[str](), {}
    for node, name in names.items():
        counts[name] += 1
        suffixes[node] = "" if counts[name] == totals[name] else f"{mark}{counts[name]}"
    return suffixes


def _earlier_files(folder: Path, class_name: str) -> Iterator[Path]:
    """The trees of an earlier run of this class, and the tensor files that they name."""
    for stem, tree in trees_in(folder).items():
        if split_stem(stem)[1] != class_name:
            continue
        yield folder / (stem + SUMMARY)
        for index in (folder / (stem + FULL), parents_file(tree)):
            yield index
            if index.is_file():
                names = exports.file_names_in(index, "value", ".safetensors")
                yield from (index.parent / name for name in names if name.startswith(class_name))


class _TensorEntry(dict[str, Any]):
    """Unlike any other dict, it loses its `value` in the summary."""

    def summarized(self) -> dict[str, Any]:
        return {key: part for key, part in self.items() if key != "value"}


class _TreeWriter:
    def __init__(
        self, stage: Stage, root: Node, suffix: str, *, prune: bool, use_repr: bool
    ) -> None:
        self._log = stage.log
        self._folder = _rank_folder(stage.log)
        self._stage = stage
        self._root = root
        self._suffix = suffix
        self._prune = prune
        self._use_repr = use_repr
        self._repeats = _suffixes({node: node.module_path for node in root.walk()}, ".call")
        self._parents: list[Node] = []

    def write(self) -> None:
        tree, name = self._node(self._root, is_shown=True), self._root.class_name
        summary = map_leaves(
            lambda leaf, _: leaf.summarized() if isinstance(leaf, _TensorEntry) else leaf,
            tree,
            lambda item: isinstance(item, _TensorEntry),
        )
        for ending, document in ((FULL, tree), (SUMMARY, summary)):
            self._stage.add_json(self._folder, name, self._suffix + ending, document, indent=2)
        if self._parents:
            # transformers writes these files too, although its trees never name them.
            self._item(self._root.output, self._root, "outputs", self._folder)
        folder = f"{self._folder}/{PARENTS_FOLDER}"
        calls = [
            {
                "module_path": node.module_path,
                "outputs": self._item(node.output, node, "outputs", folder),
            }
            for node in self._parents
        ]
        parents = {"tree": tree_checksum(tree), "calls": calls}
        self._stage.seal(folder, name, self._suffix + PARENTS, parents, indent=2)

    def _node(self, node: Node, *, is_shown: bool) -> dict[str, Any]:
        groups = {"args": node.args, "kwargs": node.kwargs}
        inputs = {key: group for key, group in groups.items() if group or node is self._root}
        entry: dict[str, Any] = {"module_path": node.module_path}
        entry["inputs"] = self._item(inputs, node, "inputs", self._folder)
        if node.children:
            if is_shown:
                self._parents.append(node)
            entry["children"] = list(self._children(node, is_shown))
        else:
            entry["outputs"] = self._item(node.output, node, "outputs", self._folder)
        if (failure := self._log.failures.get(node.call)) is not None:
            entry["error"] = f"{failure.type}: {failure.message}"
        return entry

    def _children(self, node: Node, is_shown: bool) -> Iterator[dict[str, Any]]:
        hidden = pruned_away(self._log, node) if self._prune and is_shown else set()
        for child in node.children:
            if child not in hidden:
                yield self._node(child, is_shown=is_shown)
            elif not self._use_repr:
                # A pruned block still gets its tensor files.
                self._node(child, is_shown=False)

    def _item(self, item: Any, node: Node, side: str, folder: str) -> Any:
        """The same nesting, with an entry for each tensor. Their files go into `folder`."""
        ending = f"{self._suffix}{self._repeats[node]}.safetensors"

        def convert(leaf: Any, keys: tuple[Any, ...]) -> Any:
            if not isinstance(leaf, Slot):
                return leaf
            stem = "_".join(map(str, (node.module_path, side, *keys)))
            return self._tensor(leaf, partial(self._stage.add, folder, stem, ending))

        return map_leaves(convert, item)

    def _tensor(self, slot: Slot, add_file: Callable[[bytes], str]) -> _TensorEntry:
        value = self._log.slots[slot.row].value
        signature, tensor = self._log.signature_of(value), exports.dense_tensor(self._log, value)
        printed = slot if isinstance(slot, Printed) else Printed(slot.row)
        shape = "?" if signature.shape is None else list(signature.shape)
        entry = _TensorEntry(shape=f"torch.Size({shape})", dtype=f"torch.{signature.dtype}")
        if printed.lines:
            entry["value"] = printed.lines
        elif tensor is not None:
            try:
                data = safetensors.torch.save({"data": tensor})
            except (KeyError, ValueError):
                # safetensors lacks the dtype. torch cannot even print most of those.
                if tensor.is_complex():
                    entry["value"] = repr(tensor).splitlines()
            else:
                entry["value"] = f"./{add_file(data)}"
        entry.update(printed.statistics or self._statistics(value, tensor))
        return entry

    def _statistics(self, value: int, tensor: Tensor | None) -> dict[str, str]:
        scalars = {} if tensor is None else statistics_of(tensor)
        signature = self._log.signature_of(value)
        if not scalars and signature.dtype in _MEASURED_DTYPES:
            plain, dtype = dumps.plain_statistics(self._log, value), dtype_named(signature.dtype)
            names = (name for name in _defined_statistics(signature.numel or 0) if name in plain)
            scalars = {name: torch.tensor(plain[name], dtype=dtype, device="cpu") for name in names}
        return {name: _scientific_repr(scalar) for name, scalar in scalars.items()}


def statistics_of(tensor: Tensor) -> dict[str, Tensor]:
    """What the debugger prints. They come from torch's own reductions, to get its last digits."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    if not is_dense or str(tensor.dtype).removeprefix("torch.") not in _MEASURED_DTYPES:
        return {}
    return {name: getattr(tensor, name)() for name in _defined_statistics(tensor.numel())}


def _scientific_repr(scalar: Tensor) -> str:
    """What torch prints for a float on the CPU with `sci_mode=True`, whatever its print options."""
    number = scalar.item()
    text = f"{number:.4e}" if number else "-0." if math.copysign(1, number) < 0 else "0."
    suffix = "" if scalar.dtype == torch.get_default_dtype() else f", dtype={scalar.dtype}"
    return f"tensor({text}{suffix})"


def _defined_statistics(numel: int) -> list[str]:
    return [name for name in STATISTICS if numel >= (2 if name == "std" else 1)]
