"""The options of a trace, what they select, and what the verdict must admit was left out."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence, Set
from dataclasses import dataclass
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray
from torch import nn

from tracemodel.capture import modules, sites
from tracemodel.capture.hooks import unobserved
from tracemodel.capture.intercept import Bypassed
from tracemodel.capture.naming import CallCount, Member
from tracemodel.capture.ops import Operator
from tracemodel.log.errors import OptionError
from tracemodel.log.eviction import Eviction, Mask
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, CallFlag, Gap, Role, Site
from tracemodel.log.wording import call_name

Keep: TypeAlias = Literal["auto", "all", "inputs", "none"]

_MOST_LISTED = 3


@dataclass(frozen=True)
class Options:
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    filter: Callable[[nn.Module], bool] | None
    steps: Container[int] | None
    iterations: Container[int] | None
    window: int | None
    keep: Keep
    memory: int
    ops: bool
    grads: bool
    params: bool
    stop_on_nan: bool
    max_calls: int

    def __post_init__(self) -> None:
        if self.keep not in get_args(Keep):
            raise OptionError(f"keep must be 'auto', 'all', 'inputs' or 'none', not {self.keep!r}.")
        if self.filter is not None and not callable(self.filter):
            raise OptionError(f"filter must be a function of a module, not {self.filter!r}.")
        if not _is_whole(self.max_calls) or self.max_calls < 1:
            raise OptionError(f"max_calls must be a positive integer, not {self.max_calls!r}.")
        if self.window is not None and (not _is_whole(self.window) or self.window < 1):
            raise OptionError(f"window must be a positive integer, not {self.window!r}.")

    @property
    def evicts(self) -> bool:
        """Whether calls may be dropped after they were recorded."""
        return self.window is not None or self.iterations is not None


def any_match(globs: Iterable[str], names: Sequence[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs for name in names)


def parse_globs(option: str, globs: str | Iterable[str] | None) -> tuple[str, ...]:
    if globs is None:
        return ()
    several = isinstance(globs, Iterable) and not isinstance(globs, str)
    parsed = tuple(globs) if several else (globs,)
    if not all(isinstance(glob, str) for glob in parsed):
        raise OptionError(f"{option} takes globs on paths or class names, not {globs!r}.")
    return tuple(map(str, parsed))


def parse_steps(option: str, steps: Container[int] | None) -> Container[int] | None:
    if steps is None or isinstance(steps, range):
        return steps
    if not isinstance(steps, Container) or isinstance(steps, str | bytes):
        raise OptionError(f"{option} takes a container of integers, such as [0, 3], not {steps!r}.")
    if not isinstance(steps, list | tuple | set | frozenset):
        return steps
    if not all(_is_whole(step) and step >= 0 for step in steps):
        raise OptionError(f"{option} are integers that count from 0, not {steps!r}.")
    return frozenset(steps)


def _is_whole(number: object) -> bool:
    return isinstance(number, Integral) and not isinstance(number, bool)


class Coverage:
    """Notes in `log.gaps` what the trace did not look at, so that the verdict can say so."""

    def __init__(self, log: Log, options: Options) -> None:
        self._log = log
        self._options = options
        self._unmatched = {
            (option, glob): None
            for option, globs in (("include", options.include), ("exclude", options.exclude))
            for glob in globs
        }
        self._bypassed = Bypassed.calls
        self._passed: set[int] = set()
        """The `id` of each object that a layer was given in this step."""
        self._unopened: dict[str, None] = {}
        self._unread: Counter[str] = Counter()
        self._unseen_results: list[str] = []
        """Like `_unread`, what the calls lacked that a window has dropped."""

    def note_evicted(self, eviction: Eviction) -> None:
        unseen = [*self._unseen_results, *self._open_results(~eviction.calls.stays)]
        unread = self._unread + self._reasons_unread(~eviction.slots.stays)
        eviction.set(self, _unseen_results=[*dict.fromkeys(unseen)][:_MOST_LISTED], _unread=unread)

    def met_module(self, names: Sequence[str]) -> None:
        """`names` are those that the globs were tried on."""
        for option, glob in list(self._unmatched):
            if any_match([glob], names):
                del self._unmatched[option, glob]

    def left_out_module(self) -> None:
        options = self._options
        used = {"include": options.include, "exclude": options.exclude, "filter": options.filter}
        named = " and ".join(name for name, value in used.items() if value not in (None, ()))
        self._log.gaps[Gap.SELECTION] = f"the modules left out by {named}"

    def left_out_step(self) -> None:
        self._leave_out("the steps left out by steps")

    def left_out_iteration(self) -> None:
        self._leave_out("the iterations left out by iterations")

    def _leave_out(self, phrase: str) -> None:
        is_alone = self._log.gaps.get(Gap.STEPS, phrase) == phrase
        both = "the calls left out by steps and iterations"
        self._log.gaps[Gap.STEPS] = phrase if is_alone else both

    def left_out_model(self) -> None:
        self._log.gaps[Gap.OTHER_MODELS] = "the modules that were not passed to trace()"

    def left_out_gradients(self) -> None:
        self._log.gaps[Gap.GRADIENTS] = "the backward pass, because of grads=False"

    def reached_max_calls(self) -> None:
        if Gap.MAX_CALLS not in self._log.gaps:
            limit = f"max_calls={self._options.max_calls:,}"
            self._log.gaps[Gap.MAX_CALLS] = f"the calls past {limit}"
            self._log.notify(
                f"Recording stopped at {limit}, and the code ran on. "
                "Raise max_calls, or record less with steps, include or exclude."
            )

    def passed(self, objects: list[object]) -> None:
        """A layer was given these objects. That makes them the layers' state, as a KV cache is."""
        self._passed.update(map(id, objects))

    def returned(self, objects: list[Any], site: Site) -> None:
        """`objects` are the parts of a model's result that are neither tensors nor containers."""
        for item in objects:
            kind = type(item)
            is_array = kind is np.ndarray and not item.dtype.hasobject
            if is_array or issubclass(kind, float | complex | np.inexact):
                if _holds_fault(np.asarray(item), site):
                    name = modules.joined(site.model, site.path)
                    self._log.gaps[Gap.NAN_RESULT] = f"the result of {name}"
            elif not (callable(item) or id(item) in self._passed):
                self._unopened[kind.__name__] = None

    def begin_step(self) -> None:
        self._passed.clear()

    def finish(self) -> None:
        """Call it once the meter is drained, and the models have their last names."""
        log = self._log
        if Bypassed.calls > self._bypassed:
            log.gaps[Gap.COMPILED] = "the compiled kernels, as the code ran eagerly"
            log.notify(
                "Compiled code ran eagerly so that its layers could be seen. "
                "Its results can differ by rounding from those of the compiled kernels."
            )
        if self._unmatched and (
            modules_met := [site for site in log.sites if site.kind == "module"]
        ):
            clauses = [_no_match(*pattern, modules_met) for pattern in self._unmatched]
            log.gaps[Gap.NO_MATCH] = "; ".join(clauses[:_MOST_LISTED])
            for clause in clauses:
                log.notify(f"The pattern {clause}.")
        self._note_results()
        self._note_unread()

    def _note_results(self) -> None:
        objects = " and ".join(self._unopened)
        phrases = [f"the inside of the returned {objects}"] if objects else []
        phrases += [*self._unseen_results, *self._open_results(np.True_)]
        if phrases:
            self._log.gaps[Gap.RESULT] = " and ".join(list(dict.fromkeys(phrases))[:_MOST_LISTED])

    def _open_results(self, among: Mask | np.bool_) -> list[str]:
        log, phrases = self._log, []
        is_open = (log.calls.column("parent") == NONE) & (log.calls.column("output_form") == NONE)
        for call in np.flatnonzero(is_open & among).tolist():
            if log.calls[call].flags & CallFlag.INFERRED:
                kind = log.site_of(call).type
                phrases.append(f"the result of a direct forward() of {kind} (pass it to trace())")
            elif log.failures.keys().isdisjoint((call, NONE)) and Gap.FAULT not in log.gaps:
                phrases.append(f"the result of {call_name(log, call)}, which was still running")
        return phrases

    def _note_unread(self) -> None:
        reasons = self._unread + self._reasons_unread(np.True_)
        if total := reasons.total():
            why = next((text for text, _ in reasons.most_common() if text), "").rstrip(".")
            what = f"{total:,} tensor{'s' * (total > 1)} that could not be read"
            self._log.gaps[Gap.UNREAD] = f"{what} ({why[0].lower()}{why[1:]})" if why else what

    def _reasons_unread(self, among: Mask | np.bool_) -> Counter[str]:
        log = self._log
        is_unread = (log.values.column("nan") == NONE)[log.slots.column("value")]
        is_weight = np.isin(log.slots.column("role"), (Role.PARAMETER, Role.BUFFER))
        rows = log.slots.take(np.flatnonzero(is_unread & ~is_weight & among))
        is_module = np.array([site.kind == "module" for site in log.sites], bool)
        of_modules = is_module[log.calls.take(rows["call"])["site"]]
        # An operator's weights and scratch memory are not meant to be read. Whatever else it is
        # given or makes is read again where it leaves the module.
        values, counts = np.unique(rows["value"][of_modules], return_counts=True)
        reasons: Counter[str] = Counter()
        for value, count in zip(values.tolist(), counts.tolist(), strict=True):
            note = log.values[value].note
            # These dtypes have no arithmetic, and no NaN either.
            if not log.signature_of(value).dtype.startswith(("float4", "bits")):
                reasons["" if note == NONE else log.names[note]] += count
        return reasons


def _holds_fault(array: NDArray[Any], site: Site) -> bool:
    """One number is a loss or the like. An array may be a mask, or hold an Inf that is meant."""
    if array.dtype.kind not in "fc":
        return False
    if array.size == 1:
        return not np.isfinite(array).all()
    return bool(np.isnan(array).any() or (not site.writes_infinity and (array == np.inf).any()))


def _no_match(option: str, glob: str, sites: list[Site]) -> str:
    paths = dict.fromkeys(site.path for site in sites if site.path)
    # A pattern such as `*.mpl` is nearest to the ends of the paths.
    endings = ("*." + path.rpartition(".")[2] for path in paths if "." in path)
    names = list(dict.fromkeys([*endings, *(site.type for site in sites), *paths]))
    by_lower_case = {name.lower(): name for name in reversed(names)}
    nearest = difflib.get_close_matches(glob.lower(), by_lower_case, _MOST_LISTED, cutoff=0)
    listed = ", ".join(repr(by_lower_case[name]) for name in nearest)
    return f"{option}={glob!r} matched no module (nearest: {listed})"


class Selection:
    """Makes the site of each module and operator, and decides whether the options select it."""

    def __init__(self, log: Log, options: Options, coverage: Coverage) -> None:
        self._coverage = coverage
        self._log = log
        self._options = options
        self._kinds = sites.ModuleKinds()
        self._operators: dict[tuple[Member | None, Operator], tuple[int, CallCount]] = {}
        self._takes_all = not (options.include or options.exclude or options.filter is not None)
        self._free_sites: list[int] = []
        log.hold(self)

    def sites_of(self, members: Set[Member]) -> set[int]:
        """Those of these modules, of their operators, and of the operators outside all modules."""
        operators = self._operators.items()
        own = {site for (member, _), (site, _) in operators if member is None or member in members}
        return own | {member.site for member in members}

    def renumber(self, eviction: Eviction) -> None:
        free = eviction.free_sites
        operators = {key: known for key, known in self._operators.items() if known[0] not in free}
        eviction.set(self, _operators=operators, _free_sites=list(free))

    def prepare(self, member: Member, module: nn.Module) -> None:
        """Fill in what is the same for every call of the module."""
        kind = self._kinds.of(module)
        site = sites.site_of(module, kind, member.model.label, member.path)
        member.selected = self._takes_all or self._selects(module, site, member)
        if not member.selected:
            self._coverage.left_out_module()
        if site.hooks and not member.model.is_offloaded:
            # A hook may fetch the weights of all the modules within, which then look ordinary.
            parts = (part for _, part in modules.named_modules(module))
            weights = (
                weight for part in parts for weight in modules.weights_of(part, holders=False)
            )
            member.model.is_offloaded = any(tensor.is_meta for _, _, tensor in weights)
        member.has_holders = site.has_submodules and bool(modules.holders_in(module))
        member.model.sites.append(site)
        member.kind, member.site = kind, self._add(site)

    def operator_site(self, operator: Operator, member: Member | None) -> tuple[int, CallCount]:
        """Its site and its count. `member` is the module whose own code runs the operator."""
        known = self._operators.get((member, operator))
        if known is None:
            model, path = ("", "") if member is None else (member.model.label, member.path)
            site = Site("op", model, path, operator.type, operator.qualified_name)
            if member is not None:
                member.model.sites.append(site)
            known = self._operators[member, operator] = self._add(site), CallCount()
        return known

    def _add(self, site: Site) -> int:
        """Under a window, modules that are made anew take the places of those that are gone."""
        if not self._free_sites:
            self._log.sites.append(site)
            return len(self._log.sites) - 1
        self._log.sites[number := self._free_sites.pop()] = site
        return number

    def takes_step(self, step: int) -> bool:
        return self._options.steps is None or step in self._options.steps

    def _selects(self, module: nn.Module, site: Site, member: Member) -> bool:
        models, include = (member.model.name, member.model.label), self._options.include
        names = [site.path, *(modules.joined(model, site.path) for model in models), site.type]
        self._coverage.met_module(names)
        member.is_excluded = any_match(self._options.exclude, names)
        is_included = not include or any_match(include, names)
        return is_included and not member.is_excluded and self._passes_filter(module)

    def _passes_filter(self, module: nn.Module) -> bool:
        if self._options.filter is None:
            return True
        try:
            with unobserved():
                return bool(self._options.filter(module))
        except Exception as error:
            self._log.notify(
                f"The filter raised {type(error).__name__}: {error}. "
                "The modules for which it raised were recorded."
            )
            return True
