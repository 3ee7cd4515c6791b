"""`rename=`: which of the reference's paths the user says are which of the candidate's."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping
from typing import TypeAlias

from tracemodel.log.errors import OptionError
from tracemodel.log.log import Log

Rename: TypeAlias = Mapping[str, str] | Callable[[str], str | None]


def renamed_paths(rename: Rename | None, reference: Log, candidate: Log) -> dict[str, str]:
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
    entries = []
    for key, value in rename.items():
        old, new = key.strip("."), value.strip(".")
        if _has_prefix(left, old) and _has_prefix(right, new):
            entries.append((old, new))
        elif _has_prefix(left, new) and _has_prefix(right, old):
            entries.append((new, old))
        else:
            raise OptionError(_unmatched_message(old, new, left, right))
    renamed = {}
    # Longer prefixes come later, and win.
    for old, new in sorted(entries, key=lambda entry: len(entry[0])):
        for path in left:
            if _has_prefix({path}, old):
                renamed[path] = f"{new}.{path[len(old) :].lstrip('.')}".strip(".")
    return {old: new for old, new in renamed.items() if new in right}


def _has_prefix(paths: set[str], prefix: str) -> bool:
    return not prefix or any(f"{path}.".startswith(f"{prefix}.") for path in paths)


def _unmatched_message(old: str, new: str, left: set[str], right: set[str]) -> str:
    start = f"The rename entry {old!r}: {new!r} matches nothing"
    for path in (old, new):
        if not _has_prefix(left | right, path):
            nearest = difflib.get_close_matches(path, sorted(left | right), cutoff=0)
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
