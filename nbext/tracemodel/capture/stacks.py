"""Records call stacks. Each distinct stack is stored once, and no source is read."""

from __future__ import annotations

import linecache
import os
import re
from enum import Enum, auto
from itertools import zip_longest
from types import CodeType, FrameType, TracebackType

import torch
from torch.overrides import handle_torch_function

from tracemodel import torch_private
from tracemodel.capture.modules import running_shell
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, Frame, modified_at

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_HIDDEN = (
    _OURS,
    *(
        os.path.join(os.path.dirname(torch.__file__), *file.split("/"))
        for file in torch_private.DISPATCH_FILES
    ),
)
_RUNS_SCRIPT = os.path.join(_OURS, "command", "script.py")
_SHELL = re.compile(r"[\\/](IPython|ipykernel|(site|dist)-packages[\\/]decorator)([\\/]|\.py$)")
"""IPython 7 wraps its magics with the package `decorator`."""


class _Treatment(Enum):
    """What becomes of a function's frames in a recorded stack."""

    SHOW = auto()
    HIDE = auto()
    HIDE_WITH_CALLER = auto()
    """An operator written in Python, on its way to the function mode."""
    END = auto()
    """The frame that runs a cell or a script, and everything outside it."""


def only_dispatches(file: str) -> bool:
    """Whether frames of this file only pass a call on, so that a stack leaves them out.

    torch's layers do work of their own, and so stay. `modules.is_machinery` takes all of torch.
    """
    return file.startswith(_HIDDEN) or bool(_SHELL.search(file))


def function_name(code: CodeType) -> str:
    """IPython 7 gives each statement of a cell another name, though they are of one scope."""
    return "<module>" if code.co_name.startswith("<cell line:") else code.co_name


class StackRecorder:
    def __init__(self, log: Log) -> None:
        self._log = log
        # Hashing a code object is slow, so they go by `id`, and are held to keep that unique.
        self._codes: dict[int, tuple[_Treatment, CodeType]] = {}
        self._stacks: dict[tuple[int, ...], int] = {}
        self._rows: dict[tuple[int, int], int] = {}
        self._lines: dict[tuple[str, int, str], int] = {}
        self._files: dict[str, tuple[str, int | None]] = {}

    def record(self, frame: FrameType | None, anchor: tuple[int, int]) -> int:
        """The stack from `frame` outward. `anchor` is the `id` and stack of a frame further out."""
        # Most calls come from where an earlier one did, so the frames are only listed here.
        (anchor_frame, stack), outer = anchor, frame
        places: tuple[int, ...] = (stack,)
        while outer is not None and id(outer) != anchor_frame:
            places += id(outer.f_code), outer.f_lasti
            outer = outer.f_back
        known = self._stacks.get(places)
        if known is None:
            known = self._stacks[places] = self._record_new(frame, *anchor)
        return known

    def record_traceback(self, entries: list[TracebackType], stack: int) -> int:
        """`stack` extended by the frames of a traceback, which come outermost first."""
        treatments = [self._treatment_of(entry.tb_frame.f_code) for entry in entries]
        for entry, own, callee in zip_longest(entries, treatments, treatments[1:]):
            if own is _Treatment.SHOW and callee is not _Treatment.HIDE_WITH_CALLER:
                stack = self._extend(stack, entry.tb_frame.f_code, entry.tb_lineno)
        return stack

    def line(self, file: str, number: int, function: str) -> Frame:
        label, stamp = self._file(file)
        return Frame(label, number, function, _origin=(file, stamp))

    def file_of(self, frame: Frame) -> str:
        """The name by which Python knows the frame's file or cell."""
        return frame._origin[0] if frame._origin else frame.file

    def _record_new(self, frame: FrameType | None, anchor_frame: int, stack: int) -> int:
        shown = []
        while frame is not None and id(frame) != anchor_frame:
            treatment = self._treatment_of(frame.f_code)
            if treatment is _Treatment.SHOW:
                shown.append(frame)
            elif treatment is _Treatment.HIDE_WITH_CALLER:
                frame = frame.f_back or frame
            elif treatment is _Treatment.END:
                break
            frame = frame.f_back
        if frame is None or id(frame) != anchor_frame:
            stack = NONE
        for frame in reversed(shown):
            stack = self._extend(stack, frame.f_code, frame.f_lineno)
        return stack

    def _treatment_of(self, code: CodeType) -> _Treatment:
        if id(code) not in self._codes:
            self._codes[id(code)] = self._classify(code), code
        return self._codes[id(code)][0]

    def _classify(self, code: CodeType) -> _Treatment:
        file = code.co_filename
        if code is handle_torch_function.__code__:
            return _Treatment.HIDE_WITH_CALLER
        if file == _RUNS_SCRIPT and code.co_name == "execute":
            return _Treatment.END
        if _SHELL.search(file):
            return _Treatment.END if code.co_name == "run_code" else _Treatment.HIDE
        return _Treatment.HIDE if only_dispatches(file) else _Treatment.SHOW

    def _extend(self, stack: int, code: CodeType, number: int | None) -> int:
        key = code.co_filename, number or 0, function_name(code)
        if key not in self._lines:
            self._log.lines.append(self.line(*key))
            self._lines[key] = len(self._log.lines) - 1
        row = stack, self._lines[key]
        if row not in self._rows:
            self._rows[row] = self._log.stacks.append(*row)
        return self._rows[row]

    def _file(self, file: str) -> tuple[str, int | None]:
        if file not in self._files:
            self._files[file] = cell_label(file) or file, modified_at(file)
        return self._files[file]


def cell_label(file: str) -> str:
    """`Cell In[3]` if IPython gave this name to a cell's code, and otherwise nothing."""
    if (shell := running_shell()) is None:
        return ""
    if hasattr(shell.compile, "format_code_name"):
        return " ".join(shell.compile.format_code_name(file) or ())
    # IPython 7, as on Colab, does not note which cell it was. The name or the history tells.
    if numbered := re.fullmatch(r"<ipython-input-([0-9]+)-\w+>", file):
        return f"Cell In[{numbered[1]}]"
    source = "" if os.path.isfile(file) else "".join(linecache.getlines(file)).rstrip()
    cells = shell.history_manager.input_hist_parsed if source else []
    numbers = (n for n in reversed(range(len(cells))) if cells[n].rstrip() == source)
    return next((f"Cell In[{number}]" for number in numbers), "")
