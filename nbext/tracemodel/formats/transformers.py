"""The files of transformers' `model_addition_debugger_context`.

Each outermost call is a tree of JSON nodes, in two files: one with the tensors' values, and a
summary without them. The trees have no place for the output of a module with children, so our
exports put those in a third file, which also holds the receipt.
"""

from __future__ import annotations

import json
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from tracemodel.formats import checks, dumps, exports, files
from tracemodel.formats.checks import Damage, expect
from tracemodel.formats.dumps import DumpedTensor, LogBuilder, map_leaves
from tracemodel.formats.exports import Slot, Stage, safe_name
from tracemodel.formats.runs import LazyLogs
from tracemodel.log.errors import TraceFormatError
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, CallFlag, Failure, Gap, Signature, Site
from tracemodel.log.store import dtype_named
from tracemodel.log.wording import progress

_FULL = "_debug_tree_FULL_TENSORS.json"
_SUMMARY = "_debug_tree_SUMMARY.json"
_PARENTS = "_debug_tree_PARENT_OUTPUTS.json"
_PARENTS_FOLDER = "parent_outputs"
_STATISTICS = ("mean", "std", "min", "max")
_MEASURED_DTYPES = ("float16", "bfloat16", "float32", "float64")
_NUMBER = r"-?(?:nan|inf|[0-9]+\.?[0-9]*(?:e[-+]?[0-9]+)?)"
_STATISTIC = re.compile(rf"\w+\(\s*({_NUMBER}|\.\.\.)\s*[,)]")
_ELEMENT = re.compile(rf"{_NUMBER}|True|False")
_SHAPE = re.compile(r"torch\.Size\((?:\[((?:[0-9]{1,19}(?:, )?)*)\]|\?|\[.*None.*\])\)")
_WHY_MISSING = (
    "The dump does not hold its exact values. They are in the safetensors files that the debugger "
    "writes with use_repr=False, unless a later call of the same module overwrote them; "
    "load the folder or its FULL_TENSORS file."
)
_MIXED = (
    "Some trees were written by transformers and some by tracemodel, so they are of several runs. "
    "To open one, load its file."
)
_REORDERED = (
    "The keys of the dump were reordered, so where a module returned named tensors, call.output "
    "may not be the first of them. Use the files that the debugger wrote."
)


# The names of the files


def _stem_of(file: Path) -> str:
    """`Llama` for a class's last tree, `Llama.1` for its first of several. Empty for no tree."""
    endings = (ending for ending in (_FULL, _SUMMARY) if file.name.endswith(ending))
    return next((file.name.removesuffix(ending) for ending in endings), "")


def _split_stem(stem: str) -> tuple[float, str]:
    """Returns (the number of the tree, the class)."""
    match = re.fullmatch(r"(.*)\.([0-9]+)", stem)
    return (int(match[2]), match[1]) if match else (math.inf, stem)


def _trees_in(folder: Path) -> dict[str, Path]:
    """The fuller file of each tree, by its stem."""
    visible = [file for file in files.children(folder) if not file.name.startswith(".")]
    found = (file for ending in (_SUMMARY, _FULL) for file in visible if file.name.endswith(ending))
    return {_stem_of(file): file for file in found}


def _parents_file(tree_file: Path) -> Path:
    return tree_file.parent / _PARENTS_FOLDER / (_stem_of(tree_file) + _PARENTS)


def _tree_checksum(tree: object) -> str:
    """Ties parents' outputs to their tree, which transformers may since have overwritten."""
    return files.checksum([json.dumps(tree).encode()])


# Reading


def recognizes(path: Path) -> bool:
    if path.is_dir() or not (path.exists() or _stem_of(path)):
        return bool(_trees_by_rank(path))
    start = r'"(module_path|children|inputs)"\s*:'
    return bool(_stem_of(path)) or files.json_starts_with(path, start)


def read(path: Path) -> LazyLogs:
    ranks = _trees_by_rank(path)
    if not ranks:
        ranks = {
            files.rank_of(path.absolute().parent) or 0: exports.overlay_of(path).staged or [path]
        }
    readers, receipts = {}, {}
    for rank, trees in ranks.items():
        current, outdated, receipts[rank] = _latest_export(trees)
        readers[rank] = partial(_read_trees, current, outdated)
    is_whole = path.is_dir() and files.rank_of(path.absolute()) is None
    return exports.latest_run(readers, receipts, path, is_whole=is_whole)


def _trees_by_rank(folder: Path) -> dict[int, list[Path]]:
    """Each rank's files, in the order of their calls."""
    staged, hidden = exports.overlay_of(folder)
    ranks: dict[int, dict[str, Path]] = defaultdict(dict)
    own_rank = files.rank_of(folder.absolute()) or 0
    for root in (folder, *staged):
        for rank, place in (*files.rank_folders(root).items(), (own_rank, root)):
            trees = _trees_in(place).items()
            ranks[rank] |= {stem: file for stem, file in trees if file.absolute() not in hidden}
    return {
        rank: [trees[stem] for stem in sorted(trees, key=_split_stem)]
        for rank, trees in ranks.items()
        if trees
    }


def _latest_export(trees: list[Path]) -> tuple[list[Path], list[Path], exports.Receipt | None]:
    """Returns (the trees to open, those of earlier exports, a receipt if all have one)."""
    receipts = {tree: receipt for tree in trees if (receipt := _receipt_for(tree))}
    if not receipts:
        return trees, [], None
    latest = max(receipts.values(), key=lambda receipt: receipt.saved)
    outdated = [tree for tree, receipt in receipts.items() if receipt.trace != latest.trace]
    current = [tree for tree in trees if tree not in outdated]
    return current, outdated, latest if len(receipts) == len(trees) else None


def _receipt_for(tree: Path) -> exports.Receipt | None:
    """`None` unless the tree is as we wrote it."""
    receipt = exports.receipt_in(_parents_file(tree))
    return receipt if receipt and files.file_checksum(tree) in receipt.files.values() else None


def _read_trees(trees: list[Path], outdated: list[Path]) -> Log:
    builder, steps = LogBuilder(_WHY_MISSING), Counter[str]()
    if outdated:
        builder.log.notify(
            f"The folder also holds the trees of an earlier run, such as {outdated[-1].name}. "
            "They are left out. To open one, load that file."
        )
    if len({os.path.lexists(_parents_file(tree)) for tree in trees}) > 1:
        builder.log.notify(_MIXED)
    for file in trees:
        tree = files.read_document(file)
        with files.blaming(file):
            root = expect(tree.get("module_path"), str, "module_path")
            _TreeReader(builder, file, tree, steps[root]).add(tree, NONE)
        steps[root] += 1
        if next(iter(tree)) != "module_path":
            builder.log.notify(_REORDERED)
    return builder.log


class _TreeReader:
    def __init__(self, builder: LogBuilder, file: Path, tree: dict[str, Any], step: int) -> None:
        self._builder = builder
        self._folder = file.parent
        self._step = step
        names = (leaf.get("value") for leaf in dumps.leaves(tree, _is_tensor) if type(leaf) is dict)
        self._mentions = Counter(name for name in names if isinstance(name, str))
        self._parent_outputs = iter(_read_parent_outputs(file, tree, builder.log))

    def add(self, node: dict[str, Any], parent: int) -> int:
        name = expect(node.get("module_path"), str, "module_path")
        children = expect(node.get("children", []), list, f"the children of {name}")
        output = next(self._parent_outputs, None) if children else None
        model, _, path = name.partition(".")
        # Only the outermost class has its name in the files.
        site = Site("module", model, path, "" if path else model, has_submodules=bool(children))
        call = self._builder.add_call(site, parent, self._step)
        self._add_inputs(call, expect(node.get("inputs", {}), dict, f"the inputs of {name}"), name)
        calls = [self.add(expect(child, dict, f"a child of {name}"), call) for child in children]
        if _skips_blocks(children):
            self._builder.log.gaps[Gap.SELECTION] = "the blocks that do_prune_layers left out"
        if node.get("outputs") is not None:
            output = self._parse(node["outputs"], name)
        if output is not None:
            self._builder.add_output(call, output)
        elif "error" not in node:
            self._builder.log.calls.set(call, "flags", CallFlag.OUTPUT_UNKNOWN)
        if "error" in node:
            self._add_failure(call, expect(node["error"], str, f"the error of {name}"), calls)
        return call

    def _add_inputs(self, call: int, inputs: dict[str, Any], name: str) -> None:
        args = expect(inputs.get("args", []), list, f"the args of {name}")
        kwargs = expect(inputs.get("kwargs", {}), dict, f"the kwargs of {name}")
        positional = self._parse(args, name)
        named = {key: self._parse(item, name) for key, item in kwargs.items()}
        self._builder.add_inputs(call, positional, named)

    def _parse(self, item: object, name: str) -> Any:
        with checks.within(name):
            return _parse(item, self._find_file)

    def _add_failure(self, call: int, error: str, children: list[int]) -> None:
        log, (kind, _, message) = self._builder.log, error.partition(": ")
        inner = log.failures.get(children[-1]) if children else None
        origin = call if inner is None else inner.origin
        is_interrupt = kind in ("KeyboardInterrupt", "SystemExit", "NonFiniteError")
        log.failures[call] = Failure(kind, message, NONE, origin, interrupt=is_interrupt)
        if log.calls[call].parent == NONE and not is_interrupt:
            log.crashes.append(origin)

    def _find_file(self, name: str) -> Path | None:
        """transformers gives all the calls of a module one file, which holds the last of them."""
        self._mentions[name] -= 1
        file = dumps.file_within(self._folder, name)
        return None if self._mentions[name] > 0 else file


def _skips_blocks(children: list[dict[str, Any]]) -> bool:
    """Pruning leaves no mark but a jump in the numbers of the blocks, as from `0` to `11`."""
    paths = (child["module_path"].rpartition(".") for child in children if child.get("children"))
    numbers = {(prefix, int(last)) for prefix, _, last in paths if re.fullmatch("[0-9]{1,9}", last)}
    called = {child["module_path"] for child in children}
    return any(number > 0 and f"{prefix}.{number - 1}" not in called for prefix, number in numbers)


def _read_parent_outputs(tree_file: Path, tree: dict[str, Any], log: Log) -> list[Any]:
    """Also takes the exported trace's gaps, which are in the same file."""
    file = _parents_file(tree_file)
    if not os.path.lexists(file):
        return []
    document = files.read_document(file)
    is_of_tree = document.get("tree") == _tree_checksum(tree)
    with files.blaming(file):
        if is_of_tree or _receipt_for(tree_file):
            log.gaps |= exports.gaps_in(document)
        if is_of_tree:
            calls = expect(document.get("calls"), list, "calls")
            outputs = [expect(call, dict, "a call").get("outputs") for call in calls]
            return list(_parse(outputs, partial(dumps.file_within, file.parent)))
    if tree_file.name.endswith(_FULL) and document.get("calls"):
        log.notify(
            f"The outputs in {_PARENTS_FOLDER} were left out, as the tree was "
            "overwritten or edited after they were written."
        )
    return []


# Tensors, from the text that the debugger prints


def _parse(item: Any, find_file: Callable[[str], Path | None]) -> Any:
    """The same nesting, with a `DumpedTensor` for each tensor."""

    def parse(leaf: Any, _: object) -> Any:
        return _parse_tensor(leaf, find_file) if isinstance(leaf, dict) else leaf

    return map_leaves(parse, item, _is_tensor)


def _is_tensor(item: dict[str, Any]) -> bool:
    """True also for an entry with a damaged shape, which must not pass for a dict of the user's."""
    # A `torch.Size` that is an argument is written as a list, so this text is no user's.
    if str(item.get("shape")).lstrip().startswith("torch.Size("):
        return True
    signs = (str(item.get(key)) for key in ("value", "mean"))
    is_printed = any(sign.startswith(("tensor(", "['tensor(", "./")) for sign in signs)
    return is_printed and str(item.get("dtype")).startswith("torch.")


def _parse_tensor(entry: dict[str, Any], find_file: Callable[[str], Path | None]) -> DumpedTensor:
    dtype = expect(entry.get("dtype"), str, "a tensor's dtype")
    shape = _parse_shape(expect(entry.get("shape"), str, "a tensor's shape"))
    signature = dumps.signature_from(shape, dtype)
    cells = {name: _parse_statistic(entry[name], name) for name in _STATISTICS if name in entry}
    plain = {name: cell for name, cell in cells.items() if cell is not None}
    dumped = DumpedTensor(signature, dumps.summary_from(plain, signature.dtype))
    value = entry.get("value")
    if isinstance(value, str):
        return dumped.with_file(
            find_file(value), lambda file: safetensors.torch.load_file(file).get("data")
        )
    if value is None or (plain and dumped.is_proven_finite):
        return dumped
    lines = [
        expect(line, str, "a printed line") for line in expect(value, list, "a tensor's value")
    ]
    printed = _parse_elements(" ".join(lines), signature)
    if printed is not None and dumps.is_integral(signature.dtype):
        return replace(dumped, read=printed.clone)
    return replace(dumped, rounded=printed)


def _parse_shape(text: str) -> list[int] | None:
    match = _SHAPE.fullmatch(text)
    if match is None:
        raise Damage(f"{text[:80]!r} is not the shape of a tensor")
    return None if match[1] is None else list(map(int, re.findall("[0-9]+", match[1])))


def _parse_statistic(text: object, name: str) -> float | None:
    """`None` for a tensor on the meta device."""
    match = _STATISTIC.match(expect(text, str, f"a tensor's {name}"))
    if match is None:
        raise Damage(f"a tensor's {name} should read like 'tensor(0.)', but is {str(text)[:80]!r}")
    return None if match[1] == "..." else float(match[1])


def _parse_elements(text: str, signature: Signature) -> Tensor | None:
    """`None` unless all of them were printed."""
    body = re.split(r"\w+=", text.partition("(")[2])[0]
    words = _ELEMENT.findall(body)
    if "..." in body or "j" in body or len(words) != signature.numel or signature.shape is None:
        return None
    try:
        if dumps.is_integral(signature.dtype):
            integers = [word == "True" if word.isalpha() else int(word) for word in words]
            flat = torch.tensor(integers, dtype=dtype_named(signature.dtype), device="cpu")
        else:
            flat = torch.tensor([float(word) for word in words], dtype=torch.float64, device="cpu")
    except (RuntimeError, ValueError):
        raise Damage(f"{text[:80]!r} is not a printed tensor of {signature.dtype}") from None
    return flat.reshape([length or 0 for length in signature.shape])


# The module calls of a log, as the debugger's trees


@dataclass(frozen=True)
class Printed(Slot):
    """A tensor that was printed while it was alive, with its own strides and device."""

    lines: list[str] | None = None
    statistics: dict[str, str] = field(default_factory=dict)


@dataclass
class Transcript:
    """What was noted during a run beyond its log, which shortens reprs and copies tensors."""

    class_name: str = ""
    inputs: dict[int, tuple[list[Any], dict[str, Any]]] = field(default_factory=dict)
    outputs: dict[int, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Node:
    call: int
    class_name: str
    module_path: str
    args: list[Any]
    kwargs: dict[str, Any]
    output: Any
    children: list[Node]

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk()


def trees_of(log: Log, transcript: Transcript) -> list[Node]:
    roots = (site for site in log.sites if site.kind == "module" and not site.path)
    classes = {site.model: site.type for site in roots}

    def nodes_within(parent: int) -> list[Node]:
        nodes = []
        for call in log.children_of(parent).tolist():
            is_module = log.site_of(call).kind == "module"
            nodes += [node_of(call)] if is_module else nodes_within(call)
        return nodes

    def node_of(call: int) -> Node:
        site = log.site_of(call)
        owner = classes.get(site.model) or site.model if site.path else site.type
        name = transcript.class_name or owner or "Model"
        args, kwargs = transcript.inputs.get(call) or _as_printed(exports.inputs_of(log, call))
        if (output := transcript.outputs.get(call)) is None:
            output = _as_printed(exports.output_of(log, call))
        path = f"{name}.{site.path}" if site.path else name
        return Node(call, name, path, args, kwargs, output, nodes_within(call))

    return nodes_within(NONE)


def _as_printed(item: Any) -> Any:
    """Undoes the two ways in which the log's reprs are known to differ from the debugger's."""

    def convert(leaf: Any, _: object) -> Any:
        if not isinstance(leaf, str) or leaf.startswith(("'", '"')):
            return leaf
        if leaf.startswith("torch.Size("):
            return re.findall(r"\d+", leaf)
        return leaf.replace(" object>", " object at 0xXXXXXXXX>")

    return map_leaves(convert, item)


# Pruning


class _Health(IntEnum):
    FINITE = 0
    MASKED = 1
    INFINITE = 2
    NAN = 3


def _pruned_away(log: Log, node: Node) -> set[Node]:
    """The children between the first and last block of each list, unless trouble starts there."""
    lists = defaultdict(list)
    for child in filter(_is_block, node.children):
        lists[child.module_path.rpartition(".")[0]].append(child)
    return {
        block
        for blocks in lists.values()
        for before, block in pairwise(blocks[:-1])
        if not _starts_trouble(log, block, before)
    }


def _is_block(node: Node) -> bool:
    number = node.module_path.rpartition(".")[2]
    return number.isdigit() and any(f".{number}." in child.module_path for child in node.children)


def _starts_trouble(log: Log, block: Node, before: Node) -> bool:
    if any(node.call in log.failures for node in block.walk()):
        return True
    within = _worst(log, _everything_in(block))
    if within is _Health.FINITE:
        return False
    # Blocks that each make a mask of their own are as alike as those that are given one.
    is_born = within > max(_worst(log, [block.args, block.kwargs]), _Health.MASKED)
    return is_born or within > _worst(log, _everything_in(before))


def _everything_in(block: Node) -> list[Any]:
    return [[node.args, node.kwargs, node.output] for node in block.walk()]


def _worst(log: Log, items: list[Any]) -> _Health:
    values = (log.slots[leaf.row].value for leaf in dumps.leaves(items) if isinstance(leaf, Slot))
    return max((_health(log, value) for value in values), default=_Health.FINITE)


def _health(log: Log, value: int) -> _Health:
    row = log.values[value]
    if row.nan > 0:
        return _Health.NAN
    if row.inf <= 0:
        return _Health.FINITE
    return _Health.MASKED if row.inf == row.negative_inf else _Health.INFINITE


# Writing


def write(logs: Sequence[Log], folder: Path) -> None:
    """Every layer and every kept tensor: a save drops nothing that the format can hold."""
    trees = {log: trees_of(log, Transcript()) for log in logs}
    if not all(trees.values()):
        raise TraceFormatError(f"Nothing was saved to {folder}: the trace has no module calls.")
    # `load` could not tell which of them to open.
    for log in logs:
        for tree in _trees_in(folder / _rank_folder(log)).values():
            if not os.path.lexists(_parents_file(tree)) and not exports.overlay_of(folder).staged:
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
        place, classes = (
            folder / _rank_folder(log),
            {safe_name(root.class_name) for root in trees[log]},
        )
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
    for stem, tree in _trees_in(folder).items():
        if _split_stem(stem)[1] != class_name:
            continue
        yield folder / (stem + _SUMMARY)
        for index in (folder / (stem + _FULL), _parents_file(tree)):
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
        for ending, document in ((_FULL, tree), (_SUMMARY, summary)):
            self._stage.add_json(self._folder, name, self._suffix + ending, document, indent=2)
        if self._parents:
            # transformers writes these files too, although its trees never name them.
            self._item(self._root.output, self._root, "outputs", self._folder)
        folder = f"{self._folder}/{_PARENTS_FOLDER}"
        calls = [
            {
                "module_path": node.module_path,
                "outputs": self._item(node.output, node, "outputs", folder),
            }
            for node in self._parents
        ]
        parents = {"tree": _tree_checksum(tree), "calls": calls}
        self._stage.seal(folder, name, self._suffix + _PARENTS, parents, indent=2)

    def _node(self, node: Node, *, is_shown: bool) -> dict[str, Any]:
        groups = {"args": node.args, "kwargs": node.kwargs}
        inputs = {key: group for key, group in groups.items() if group or node is self._root}
        entry: dict[str, Any] = {"module_path": node.module_path}
        entry["inputs"] = self._item(inputs, node, "inputs", self._folder)
        if node.children:
            self._parents += [node] if is_shown else []
            entry["children"] = list(self._children(node, is_shown))
        else:
            entry["outputs"] = self._item(node.output, node, "outputs", self._folder)
        if (failure := self._log.failures.get(node.call)) is not None:
            entry["error"] = f"{failure.type}: {failure.message}"
        return entry

    def _children(self, node: Node, is_shown: bool) -> Iterator[dict[str, Any]]:
        hidden = _pruned_away(self._log, node) if self._prune and is_shown else set()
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
                entry |= {"value": repr(tensor).splitlines()} if tensor.is_complex() else {}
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
    return [name for name in _STATISTICS if numel > (name == "std")]
