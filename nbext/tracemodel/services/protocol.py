"""What a request's handler works with. `widgets/src/protocol.ts` has the matching types.

A handler takes the request's parameters as keywords, and returns a dictionary, a `Binary` or a
`Download`. It raises `RequestError` to refuse, calls `require_idle` before it runs the model, and
hands objects to the user with `bind`.

Throughout, a `step` is what the widget's stepper counts. In a training loop, that is an iteration.
"""

from __future__ import annotations

import builtins
import itertools
import keyword
import math
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import safetensors.torch  # Not `from`: under `tracemodel run`, it may be half imported.
import torch
from torch import Tensor

from tracemodel.capture.modules import running_shell
from tracemodel.log.errors import TracemodelError
from tracemodel.log.forms import shorten
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, SOME, Frame, Role
from tracemodel.log.store import split
from tracemodel.log.wording import call_name, module_name, place

if TYPE_CHECKING:
    import pandas as pd

ItemT = TypeVar("ItemT")
Json: TypeAlias = dict[str, Any]
Handler: TypeAlias = Callable[..., "Json | Binary | Download"]

PAGE_ROWS = 50
CHUNK_BYTES = 4_000_000
LONGEST_TEXT = 2000
_LONGEST_CODE = 300
_CSV_ROWS = 10_000
_MOST_UPDATES = 250
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Binary(NamedTuple):
    """A result with bytes beside it."""

    result: Json
    buffers: Sequence[bytes]


class Download(NamedTuple):
    """A file, which the browser then fetches a chunk at a time."""

    name: str
    pieces: Iterator[bytes]


class Derived(NamedTuple):
    """A call's attention weights, or with a `name` that tensor of its cache."""

    call: int
    name: str | None = None

    @property
    def code(self) -> str:
        """What gets it from its call."""
        return ".attention()" if self.name is None else f".cache[{self.name!r}]"


Slot: TypeAlias = int | Derived
"""A tensor that Materialize can open. One that the trace does not hold has no number."""


def as_slot(given: int | Sequence[Any]) -> Slot:
    """JSON makes a list of a `Derived`."""
    return given if isinstance(given, int) else Derived(*given)


class RequestError(TracemodelError):
    """A request cannot be met. The message is shown to the user as it is."""


class MustWait(Exception):
    """The request would run the model, so the widget makes it again between cells."""


cell_may_be_running = ContextVar("cell_may_be_running", default=False)
"""True while a kernel answers a request as soon as it arrives."""


def require_idle() -> None:
    """Call this before running the model, and before changing anything. Raises `MustWait`."""
    if cell_may_be_running.get():
        raise MustWait


tell_progress: ContextVar[Callable[[int, int], None]] = ContextVar("tell_progress")
"""While a request is answered: tells the widget how many items are done, and of how many."""


def progress(items: Iterable[ItemT], total: int, description: str = "") -> Iterator[ItemT]:
    """As `wording.progress`, but the bar is in the widget: see `follow` in `channel.ts`."""
    tell, stride = tell_progress.get(), total // _MOST_UPDATES + 1
    for done, item in enumerate(items):
        if done % stride == 0:
            tell(done, total)
        yield item


def describe_error(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "It was interrupted."
    return str(error) if isinstance(error, TracemodelError) else f"{type(error).__name__}: {error}"


def read_bundle(name: str) -> str:
    """A built file of the front end."""
    return (files("tracemodel") / "services" / "static" / name).read_text(encoding="utf-8")


# Values as JSON


def page_slice(page: int) -> slice:
    """The rows of a long list that are on this page."""
    return slice(page * PAGE_ROWS, (page + 1) * PAGE_ROWS)


def json_number(number: float) -> float | str | None:
    """JSON has neither NaN nor infinity. NaN means unknown, and becomes `None`."""
    if math.isinf(number):
        return "Infinity" if number > 0 else "-Infinity"
    return None if math.isnan(number) else number


def json_figure(number: float) -> float | str | None:
    """For a figure that is known, so that a NaN in it is the user's own."""
    return "NaN" if math.isnan(number) else json_number(number)


def json_count(count: int) -> int | str | None:
    return {NONE: None, SOME: "some"}.get(count, count)


def frame_json(log: Log, frame: Frame) -> Json:
    """Without its secrets, since a report is passed on, and a notebook may save its widgets."""
    return {
        "place": place(frame),
        "file": frame.file,
        "function": frame.function,
        "code": shorten(log.quotable(frame).code, _LONGEST_CODE),
    }


def call_json(log: Log, call: int) -> Json:
    frames = log.frames_of(log.calls[call].stack)
    return {
        "call": call,
        "name": call_name(log, call),
        "type": log.site_of(call).type,
        "step": log.iteration_of(call),
        "source": frame_json(log, frames[0]) if frames else None,
    }


def finding_json(call: int, lines: Sequence[str], forward: bool = False) -> Json:
    """`forward` tells whether running the call again can show the fault."""
    headline, *details = lines
    return {
        "call": None if call == NONE else call,
        "headline": shorten(headline, LONGEST_TEXT),
        "details": shorten("\n".join(details), 2 * LONGEST_TEXT),
        "forward": forward,
    }


def optimizer_name(log: Log, optimizer: int) -> str:
    return "by hand" if optimizer == NONE else shorten(log.training.optimizers[optimizer], 60)


# The notebook's variables


def namespace() -> dict[str, Any]:
    """marimo has no shell, and keeps its variables in `__main__`."""
    shell = running_shell()
    variables: dict[str, Any] = vars(sys.modules["__main__"]) if shell is None else shell.user_ns
    return variables


def bind(wanted: str, value: object) -> str | None:
    """Bind `value` to a name like `wanted` that is not in use, and return that name.

    `None` without IPython: marimo knows only the variables that its cells assign.
    """
    if running_shell() is None:
        return None
    variables = namespace()
    names = numbered(identifier(wanted), "_")
    free = (name for name in names if name not in variables and not _is_reserved(name))
    # A cell on another thread may take the name at this very moment.
    return next(name for name in free if variables.setdefault(name, value) is value)


def numbered(stem: str, separator: str) -> Iterator[str]:
    """`trace`, `trace-2`, `trace-3` and so on."""
    yield stem
    yield from (f"{stem}{separator}{number}" for number in itertools.count(2))


def identifier(text: str) -> str:
    name = "_".join(re.findall(r"[A-Za-z0-9]+", text))[:100] or "tensor"
    return f"tensor_{name}" if name[0].isdigit() else name


def tensor_name(log: Log, slot: Slot) -> str:
    """`mlp output`, or within a numbered block `layers 3 mlp output`."""
    if isinstance(slot, Derived):
        call, own = slot.call, [slot.name or "attention"]
    else:
        row = log.slots[slot]
        call, own = row.call, [log.names[row.name], "grad" if row.role == Role.GRAD else ""]
    site = log.site_of(call)
    parts = module_name(site).split(".")
    block = next((at for at, part in enumerate(parts) if part.isdigit()), None)
    if site.kind == "op":
        owner = [*([] if block is None else parts[max(block - 1, 0) :]), site.type]
    else:
        owner = parts[-1 if block is None else max(block - 1, 0) :]
    return " ".join([*owner, *own])


def _is_reserved(name: str) -> bool:
    return keyword.iskeyword(name) or keyword.issoftkeyword(name) or hasattr(builtins, name)


# Files to download


def csv_pieces(frame: pd.DataFrame) -> Iterator[bytes]:
    """The frame as CSV, in which a spreadsheet finds no formula."""
    names = frame.select_dtypes("category").columns
    frame = frame.assign(**{name: frame[name].map(_as_text, na_action="ignore") for name in names})
    for start in range(0, max(len(frame), 1), _CSV_ROWS):
        rows = frame.iloc[start : start + _CSV_ROWS]
        # With this line ending, a carriage return within a name is quoted as a newline is.
        yield rows.to_csv(index=False, header=start == 0, lineterminator="\r\n").encode(
            errors="backslashreplace"
        )


def safetensors_pieces(name: str, tensor: Tensor, layout: str) -> Iterator[bytes]:
    """The file is written before this returns, so later changes to `tensor` do not reach it."""
    parts = {
        name if layout == "strided" else f"{name}.{key}": _storable(part)
        for key, part in split(tensor, layout).items()
    }
    metadata = {"dtype": str(tensor.dtype).removeprefix("torch."), "layout": layout}
    if not tensor.is_nested:
        metadata["shape"] = str(list(tensor.shape))
    folder = tempfile.TemporaryDirectory(prefix="tracemodel-")
    try:
        safetensors.torch.save_file(parts, Path(folder.name, "download"), metadata)
    except BaseException:
        folder.cleanup()
        raise
    pieces = _file_pieces(folder)
    # Only a generator that has started cleans up when it is dropped.
    next(pieces)
    return pieces


def _file_pieces(folder: tempfile.TemporaryDirectory[str]) -> Iterator[bytes]:
    with folder, Path(folder.name, "download").open("rb") as file:
        yield b""
        yield from iter(lambda: file.read(CHUNK_BYTES), b"")


def _storable(part: Tensor) -> Tensor:
    """Of the complex dtypes, safetensors has only complex64."""
    if part.is_complex() and part.dtype != torch.complex64:
        return torch.view_as_real(part)
    return part.contiguous()


def _as_text(label: str) -> str:
    return f"'{label}" if label.startswith(_FORMULA_STARTS) else label
