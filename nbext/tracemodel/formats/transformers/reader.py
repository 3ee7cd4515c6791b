"""Fills a log from the debugger's trees, and from the text in which it prints tensors."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from tracemodel.formats import checks, dumps, exports, files
from tracemodel.formats.checks import Damage, expect
from tracemodel.formats.dumps import DumpedTensor, LogBuilder, map_leaves
from tracemodel.formats.runs import LazyLogs
from tracemodel.formats.transformers.layout import (
    FULL,
    PARENTS_FOLDER,
    STATISTICS,
    parents_file,
    split_stem,
    stem_of,
    tree_checksum,
    trees_in,
)
from tracemodel.log.index import is_integral
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, CallFlag, Failure, Gap, Signature, Site
from tracemodel.log.store import dtype_named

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


def recognizes(path: Path) -> bool:
    if path.is_dir() or not (path.exists() or stem_of(path)):
        return bool(_trees_by_rank(path))
    start = r'"(module_path|children|inputs)"\s*:'
    return bool(stem_of(path)) or files.json_starts_with(path, start)


def read(path: Path) -> LazyLogs:
    ranks = _trees_by_rank(path)
    if not ranks:
        rank = files.rank_of(path.absolute().parent) or 0
        ranks = {rank: exports.overlay_of(path).staged or [path]}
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
            trees = trees_in(place).items()
            ranks[rank] |= {stem: file for stem, file in trees if file.absolute() not in hidden}
    return {
        rank: [trees[stem] for stem in sorted(trees, key=split_stem)]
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
    receipt = exports.receipt_in(parents_file(tree))
    return receipt if receipt and files.file_checksum(tree) in receipt.files.values() else None


def _read_trees(trees: list[Path], outdated: list[Path]) -> Log:
    builder, steps = LogBuilder(_WHY_MISSING), Counter[str]()
    if outdated:
        builder.log.notify(
            f"The folder also holds the trees of an earlier run, such as {outdated[-1].name}. "
            "They are left out. To open one, load that file."
        )
    if len({os.path.lexists(parents_file(tree)) for tree in trees}) > 1:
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
        log = self._builder.log
        kind, _, message = error.partition(": ")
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
    file = parents_file(tree_file)
    if not os.path.lexists(file):
        return []
    document = files.read_document(file)
    is_of_tree = document.get("tree") == tree_checksum(tree)
    with files.blaming(file):
        if is_of_tree or _receipt_for(tree_file):
            log.gaps |= exports.gaps_in(document)
        if is_of_tree:
            calls = expect(document.get("calls"), list, "calls")
            outputs = [expect(call, dict, "a call").get("outputs") for call in calls]
            return list(_parse(outputs, partial(dumps.file_within, file.parent)))
    if tree_file.name.endswith(FULL) and document.get("calls"):
        log.notify(
            f"The outputs in {PARENTS_FOLDER} were left out, as the tree was "
            "overwritten or edited after they were written."
        )
    return []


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
    cells = {name: _parse_statistic(entry[name], name) for name in STATISTICS if name in entry}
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
    if printed is not None and is_integral(signature.dtype):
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
        if is_integral(signature.dtype):
            integers = [word == "True" if word.isalpha() else int(word) for word in words]
            flat = torch.tensor(integers, dtype=dtype_named(signature.dtype), device="cpu")
        else:
            flat = torch.tensor([float(word) for word in words], dtype=torch.float64, device="cpu")
    except (RuntimeError, ValueError):
        raise Damage(f"{text[:80]!r} is not a printed tensor of {signature.dtype}") from None
    return flat.reshape([length or 0 for length in signature.shape])
