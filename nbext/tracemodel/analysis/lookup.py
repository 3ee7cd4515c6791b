"""Finding calls by path or glob."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from fnmatch import fnmatchcase

import numpy as np

from tracemodel.analysis.wording import full_path
from tracemodel.log.errors import UnknownPathError
from tracemodel.log.log import Log


def calls_of_path(log: Log, path: str) -> list[int]:
    """The calls of the module at `path`. If several models have it, of the first one to run."""
    modules = {number: site for number, site in enumerate(log.sites) if site.kind == "module"}
    exact = _calls_at(log, (number for number, site in modules.items() if site.path == path))
    calls = exact or _calls_at(log, (n for n, site in modules.items() if full_path(site) == path))
    if not calls:
        raise UnknownPathError(_unknown_path_message(log, path))
    model = log.site_of(calls[0]).model
    sites = {number for number, site in modules.items() if site.model == model}
    return [call for call in calls if log.calls[call].site in sites]


def calls_matching(log: Log, glob: str) -> list[int]:
    """The calls whose path, with or without the model's name, or whose type matches."""
    matching = (
        number
        for number, site in enumerate(log.sites)
        if any(fnmatchcase(name, glob) for name in (site.path, full_path(site), site.type))
    )
    return _calls_at(log, matching)


def _calls_at(log: Log, sites: Iterable[int]) -> list[int]:
    groups = [log.calls_at(site) for site in sites]
    calls: list[int] = np.sort(np.concatenate(groups)).tolist() if groups else []
    return calls


def _unknown_path_message(log: Log, path: str) -> str:
    recorded = [site for number, site in enumerate(log.sites) if len(log.calls_at(number))]
    if not recorded:
        return f"No module {path!r} was recorded: the trace has no calls."
    prefixed = any(path.startswith(site.model + ".") for site in recorded)
    names = list(dict.fromkeys(full_path(site) if prefixed else site.path for site in recorded))
    endings = [name for name in names if name.endswith("." + path)][:3]
    nearest = dict.fromkeys(endings + difflib.get_close_matches(path, names, cutoff=0))
    return f"No module {path!r} was recorded. Nearest: {', '.join(map(repr, nearest))}."
