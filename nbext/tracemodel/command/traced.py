"""The trace of a script: from its import of torch to the verdict at its end."""

from __future__ import annotations

import os
import pkgutil
import shlex
import sys
from collections.abc import Callable, Mapping
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from tracemodel import formats
from tracemodel.api.ending import Ending, own_path
from tracemodel.api.trace import Trace, load
from tracemodel.api.tracing import trace
from tracemodel.capture import modules
from tracemodel.command.script import Script
from tracemodel.flags import Flags
from tracemodel.formats.files import names_page
from tracemodel.formats.runs import place_of_process
from tracemodel.log.errors import OptionError
from tracemodel.log.log import Log
from tracemodel.log.schema import is_users_file
from tracemodel.views.vocabulary import Vocabulary, tokenizers_in

if TYPE_CHECKING:
    from tracemodel.api.comparison import Comparison

_SCREEN_LINES = 24


class TracedScript:
    def __init__(
        self, flags: Flags, variables: dict[str, Any], folder: str, say: Callable[[str], None]
    ) -> None:
        """Starts the trace. `variables` are the script's, and `folder` is where it was started."""
        options = dict(flags.options)
        if "filter" in options:
            options["filter"] = _late_filter(options["filter"], variables)
        self._tokenizer, self._variables = options.pop("tokenizer", None), variables
        rank, world_size = place_of_process()
        if flags.save is not None and names_page(flags.save):
            from tracemodel.report import page

            page.check_destination(own_path(flags.save, rank))
        elif flags.save is not None:
            formats.check_destination(flags.save, rank)
        against = flags.against
        reference = None if against is None else load(Path(folder, os.path.expanduser(against)))
        self._tracing = trace(**options)
        run = self._tracing.start(_ScriptVariables(variables))
        run._log.rank, run._log.world_size = rank, world_size
        self._ending = _ScriptEnding(run, flags, reference, say)

    def finish(self, error: BaseException | None) -> None:
        self._tracing.__exit__(None, error, None)
        # Each rank has traced its whole run, so none can be at another step than the others.
        self._ending.trace._log.position = None
        self._find_tokenizer()
        self._ending.run(is_complete=error is None)

    def _find_tokenizer(self) -> None:
        """Only now has the script made it."""
        known, name = self._ending.trace._tokenizers, self._tokenizer
        if name is None:
            known.update(tokenizers_in(self._variables))
            return
        try:
            Vocabulary(self._variables.get(name))
            known[""] = self._variables[name]
        except OptionError:
            self._ending.complain(f"--tokenizer: the script has no tokenizer in a global {name}.")


def _late_filter(name: str, variables: Mapping[str, Any]) -> Callable[[nn.Module], bool]:
    """`name` is `module:function`, or a function that the script has yet to define."""

    def accepts(module: nn.Module) -> bool:
        if ":" not in name and name not in variables:
            raise OptionError(f"the script has no function {name}")
        return bool((pkgutil.resolve_name(name) if ":" in name else variables[name])(module))

    return accepts


class _ScriptVariables(modules.Variables):
    """A script tends to keep its models in the variables of a `main()`, so those name them too."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        super().__init__(None)
        self._variables = variables

    def namespaces(self) -> list[Mapping[str, Any]]:
        frames = modules.frames_from(sys._getframe())
        own = list(takewhile(lambda frame: frame.f_code is not Script.execute.__code__, frames))
        # What a model calls its own layers is not their name.
        outside = takewhile(lambda frame: modules.self_of(frame) is None, reversed(own))
        return [self._variables] + [
            modules.locals_of(frame)
            for frame in outside
            if is_users_file(frame.f_code.co_filename) and not modules.is_machinery(frame.f_code)
        ]


class _ScriptEnding(Ending):
    """Everything goes to stderr. Of several ranks, only the first prints its tree."""

    code = "script"

    def __init__(
        self, run: Trace, flags: Flags, reference: Trace | None, say: Callable[[str], None]
    ) -> None:
        super().__init__(run, flags, reference)
        self._say = say

    @property
    def _log(self) -> Log:
        return self.trace._log

    def run(self, is_complete: bool) -> None:
        try:
            super().run(is_complete)
        except KeyboardInterrupt:
            if self.flags.save is not None and not self.is_saved:
                self.say_unsaved("It was interrupted.")
            raise
        if self.flags.quiet or self._log.rank:
            return
        if not self._log.sites:
            self._say(
                "Processes that the script starts are not traced. To trace ranks, start them with "
                "torchrun -m tracemodel run."
            )
        if self.is_saved and names_page(self.flags.save):
            self._say(f"Saved. Open {self.flags.save} in a browser.")
        elif self.is_saved:
            whose = (
                " The verdict of all ranks:" if self._log.world_size > 1 else " To see it again:"
            )
            self._say(f"Saved.{whose} tracemodel show {shlex.quote(str(self.flags.save))}")

    def show(self, subject: Trace | Comparison) -> None:
        text = subject.tree(self.flags.prune) if isinstance(subject, Trace) else str(subject)
        verdict, *rest = text.split("\n")
        # A terminal shows the end of a long text.
        self.tell(verdict if self._log.rank else text)
        if len(rest) > _SCREEN_LINES and not self._log.rank:
            self._say(f"\n{self._signed(verdict)}")

    def tell(self, message: str) -> None:
        self._say(self._signed(message))

    complain = tell

    def _signed(self, message: str) -> str:
        return f"[rank {self._log.rank}] {message}" if self._log.world_size > 1 else message

    def _compare(self, reference: Trace) -> Comparison | None:
        is_alike = reference._spans_ranks and reference._run.world_size == self._log.world_size
        is_there = is_alike and self._log.rank in reference.ranks
        return super()._compare(reference.on_rank(self._log.rank) if is_there else reference)
