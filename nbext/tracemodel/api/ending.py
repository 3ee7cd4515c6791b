"""What `--save`, `--against` and `--quiet` do once a cell or a script has ended."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from tracemodel.api.trace import Trace
from tracemodel.capture.hooks import unobserved
from tracemodel.flags import Flags
from tracemodel.log.errors import TracemodelError

if TYPE_CHECKING:
    from tracemodel.api.comparison import Comparison


class Ending(ABC):
    """Saves, compares and shows a finished trace. A subclass says where the words go."""

    code: ClassVar[str]
    """What ran: a cell or a script."""

    def __init__(self, trace: Trace, flags: Flags, reference: Trace | None) -> None:
        self.trace = trace
        self.flags = flags
        self.is_saved = False
        self._reference = reference

    @abstractmethod
    def show(self, subject: Trace | Comparison) -> None: ...

    @abstractmethod
    def tell(self, message: str) -> None: ...

    @abstractmethod
    def complain(self, message: str) -> None: ...

    def say_unsaved(self, reason: str) -> None:
        self.complain(f"The trace was not saved.\n{reason}")

    def run(self, is_complete: bool) -> None:
        folder, reference = self.flags.save, self._reference
        if folder is not None and reference is not None and _is_saved_in(reference, folder):
            self._compare_and_replace(reference, folder, is_complete)
            return
        if folder is not None:
            self._save(folder)
        self._show_all()

    def _save(self, folder: Path) -> bool:
        try:
            self.trace.save(own_path(folder, self.trace._log.rank))
            self.is_saved = True
        except (TracemodelError, OSError) as error:
            self.say_unsaved(str(error))
        return self.is_saved

    def _show_all(self) -> Comparison | None:
        run, reference = self.trace, self._reference
        if self.flags.quiet:
            return None
        # A comparison stands in for the trace, unless the trace has something to say itself.
        if reference is None or run._log.failures or run.findings or run.warnings or not run.calls:
            self.show(run)
        comparison = None if reference is None or not run.calls else self._compare(reference)
        if comparison is not None:
            self.show(comparison)
        return comparison

    def _compare(self, reference: Trace) -> Comparison | None:
        """`None` after a fault, which is only reported."""
        from tracemodel.api.comparison import compare

        try:
            return compare(reference, self.trace)
        except Exception as error:
            self.complain(f"tracemodel could not show the comparison: {error!r}")
            return None

    def _compare_and_replace(self, reference: Trace, folder: Path, is_complete: bool) -> None:
        """For a `--save` that names the place from which the reference was loaded."""
        comparison, is_quiet = self._show_all(), self.flags.quiet
        if is_quiet and is_complete:
            comparison = self._compare(reference)
        stays = f"The reference in {folder} stays, since"
        if not is_complete:
            self.say_unsaved(f"{stays} the {self.code} did not run to its end.")
        elif not self.trace.calls:
            self.say_unsaved(f"{stays} no call was recorded.")
        elif comparison is None:
            self.say_unsaved(f"{stays} the runs could not be compared.")
        elif reference._spans_ranks:
            self.say_unsaved(f"{stays} it has several ranks.")
        elif self._set_aside(reference, stays) and self._save(folder):
            if not is_quiet:
                self.tell(f"After this comparison, the run replaced the reference in {folder}.")
            elif not comparison._conclusion.agrees:
                self.tell(f"{comparison.verdict}\nThe run replaced the reference in {folder}.")

    def _set_aside(self, reference: Trace, stays: str) -> bool:
        """The comparison, and any variable that holds the reference, still need its tensors."""
        try:
            with unobserved():
                reference._log.store.take_over_files()
        except OSError as error:
            self.say_unsaved(f"{stays} its tensors could not be set aside: {error}")
            return False
        return True


def own_path(path: Path, rank: int) -> Path:
    """Ranks share a trace's folder, but each would replace the others' report."""
    from tracemodel.formats.files import names_page

    return path.with_suffix(f".rank{rank}{path.suffix}") if rank and names_page(path) else path


def _is_saved_in(trace: Trace, folder: Path) -> bool:
    """Whether it was loaded from there, however the path was spelled."""
    from tracemodel.formats.files import rank_of
    from tracemodel.formats.runs import sources

    source = sources.get(trace._log)
    if source is None:
        return False
    # A trace is read from the folder of its rank, which is usually one level down.
    places = [source.folder]
    if rank_of(source.folder) is not None:
        places.append(source.folder.parent)
    with suppress(OSError):
        return any(map(folder.samefile, places))
    return False
