"""The names of the debugger's files and statistics, which its reader and its writer share."""

from __future__ import annotations

import json
import math
import re
from pathlib import Path

from tracemodel.formats import files

FULL = "_debug_tree_FULL_TENSORS.json"
SUMMARY = "_debug_tree_SUMMARY.json"
PARENTS = "_debug_tree_PARENT_OUTPUTS.json"
PARENTS_FOLDER = "parent_outputs"
STATISTICS = ("mean", "std", "min", "max")


def stem_of(file: Path) -> str:
    """`Llama` for a class's last tree, `Llama.1` for its first of several. Empty for no tree."""
    endings = (ending for ending in (FULL, SUMMARY) if file.name.endswith(ending))
    return next((file.name.removesuffix(ending) for ending in endings), "")


def split_stem(stem: str) -> tuple[float, str]:
    """Returns (the number of the tree, the class)."""
    match = re.fullmatch(r"(.*)\.([0-9]+)", stem)
    return (int(match[2]), match[1]) if match else (math.inf, stem)


def trees_in(folder: Path) -> dict[str, Path]:
    """The fuller file of each tree, by its stem."""
    visible = [file for file in files.children(folder) if not file.name.startswith(".")]
    found = (file for ending in (SUMMARY, FULL) for file in visible if file.name.endswith(ending))
    return {stem_of(file): file for file in found}


def parents_file(tree_file: Path) -> Path:
    return tree_file.parent / PARENTS_FOLDER / (stem_of(tree_file) + PARENTS)


def tree_checksum(tree: object) -> str:
    """Ties parents' outputs to their tree, which transformers may since have overwritten."""
    return files.checksum([json.dumps(tree).encode()])
