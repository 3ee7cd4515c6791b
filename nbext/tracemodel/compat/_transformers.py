"""transformers' `model_addition_debugger_context`, as a trace that is saved in its format.

The files differ from transformers' own on purpose, where those lose something:

- Of repeated calls the last has the usual files. Earlier ones have `….call1.safetensors` for a
  module, and `{Class}.1_debug_tree_…` for the model.
- A call that raised has an `error` key, and a submodule that is called alone is a tree's root.
- The outputs of a module that calls others are in the folder `parent_outputs`. A module that has
  submodules and calls none, such as `MultiheadAttention`, has its `outputs`.
- Pruning keeps the ends of each list of blocks, where transformers pools the lists.
- Empty, sparse and float64 tensors work, one element has no `std`, and an argument may be named
  `value`. An intermediate tensor prints without its `grad_fn`.
- A forward hook's edit shows, and a pre-hook's does not.
- Paths leave out compiled and parallel wrappers, file names are made safe, and the addresses of
  functions are masked too. Print options and the modules' attributes stay unchanged.
"""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tracemodel import torch_private
from tracemodel.api.tracing import trace
from tracemodel.capture import modules, pytree
from tracemodel.capture.hooks import Hook, RunningCall, Seen, unobserved
from tracemodel.capture.texts import text_of
from tracemodel.formats import files, refuse_other_formats
from tracemodel.formats.transformers.trees import Printed, Transcript, trees_of
from tracemodel.formats.transformers.writer import statistics_of, write_trees
from tracemodel.log.errors import OptionError
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE
from tracemodel.measure import tensors

ModelT = TypeVar("ModelT", bound=nn.Module)

_ADDRESS = re.compile(r"(?<= at 0x)[0-9a-fA-F]+")
_GRAPH = re.compile(r",\s+grad_fn=<\w+>")
_NODES = {
    "mean": "MeanBackward0",
    "std": "StdBackward0",
    "min": "MinBackward1",
    "max": "MaxBackward1",
}


@contextmanager
def model_addition_debugger_context(
    model: ModelT,
    debug_path: str | os.PathLike[str] | None = None,
    do_prune_layers: bool = True,
    use_repr: bool = True,
) -> Iterator[ModelT]:
    """Record the model's calls, and write them as JSON trees when the block ends or raises.

    Args:
        model: Any module. It is what the `with` statement yields.
        debug_path: The folder for the files; by default the working directory.
        do_prune_layers: Of each list of blocks, show the first, the last, and those in which
            an exception, a NaN or an Inf starts.
        use_repr: Print tensors into the JSON. Otherwise save them as safetensors files.
    """
    tracing = trace(model, keep="none" if use_repr else "all", grads=False)
    transcript = Transcript(modules.type_name(modules.unwrapped(model)))
    folder = _made_folder(debug_path or ".")
    log, error = tracing.start()._log, None
    try:
        if log.rank != 0:
            tracing.stop()
        elif tracing.session is not None:
            tracing.session.hooks.append(_Transcriber(transcript, use_repr=use_repr))
        yield model
    except BaseException as raised:
        error = raised
        raise
    finally:
        tracing.stop(error)
        _write(log, folder, transcript, prune=do_prune_layers, use_repr=use_repr)
        del error


def _made_folder(path: str | os.PathLike[str]) -> Path:
    folder = files.as_path(path).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OptionError(f"debug_path must be a folder that can be written: {error}") from error
    with files.reporting_failure(folder):
        refuse_other_formats(folder, "transformers")
    return folder


def _write(log: Log, folder: Path, transcript: Transcript, *, prune: bool, use_repr: bool) -> None:
    # Only rank 0 records, so no other rank is missing from the files.
    log.world_size = 1
    try:
        with unobserved(), files.reporting_failure(folder):
            if trees := trees_of(log, transcript):
                # transformers overwrites whatever is there, so its users expect no refusal.
                aside = write_trees(
                    {log: trees}, folder, prune=prune, use_repr=use_repr, sets_aside=True
                )
                if aside is not None:
                    log.notify(
                        f"{folder} held files of the same names that tracemodel had not written, "
                        f"or that were changed since. They are now in {aside}."
                    )
    finally:
        log.store.close()
    # There is no `Trace` on which the user could read these.
    for notice in log.notices:
        warnings.warn(notice, stacklevel=4)


class _Transcriber(Hook):
    """Prints arguments and results while they are alive, as transformers' debugger does.

    A log would not give the same text: it shortens reprs, and the last digits of a mean depend on
    the tensor's strides and device, which a copy loses.
    """

    def __init__(self, transcript: Transcript, *, use_repr: bool) -> None:
        self._transcript = transcript
        self._use_repr = use_repr

    def enter(self, call: RunningCall) -> None:
        if call.row != NONE:
            printer = self._printer(call, call.inputs)
            args, kwargs = printer.item(call.args), printer.item(call.kwargs)
            self._transcript.inputs[call.row] = args, kwargs

    def exit(self, call: RunningCall) -> None:
        # A `None` that was returned and a call that raised look alike here, but not in the log.
        if call.row != NONE and call.output is not None:
            printer = self._printer(call, call.outputs)
            self._transcript.outputs[call.row] = printer.item(call.output)

    def _printer(self, call: RunningCall, seen: Sequence[Seen]) -> _Printer:
        # transformers turns gradients off within the model's submodules, but not around them.
        is_shallow = call.parent is None or call.parent.parent is None
        return _Printer(seen, self._use_repr, shows_graph=is_shallow and torch.is_grad_enabled())


class _Printer:
    def __init__(self, seen: Sequence[Seen], use_repr: bool, *, shows_graph: bool) -> None:
        self._slots = {id(tensor): slot for slot, _, tensor, _ in seen}
        self._use_repr = use_repr
        self._shows_graph = shows_graph

    def item(self, item: Any) -> Any:
        return pytree.fold(item, self._leaf, _as_json, pytree.MOST_ITEMS)

    def _leaf(self, name: str, item: Any) -> object:
        is_recorded = isinstance(item, Tensor) and id(item) in self._slots
        return self._tensor(item) if is_recorded else _text(item, name)

    def _tensor(self, live: Tensor) -> Printed:
        slot = self._slots[id(live)]
        try:
            with _printing():
                tensor = tensors.unwrap(live)
                if not tensor.is_meta:
                    # Raises for what cannot be read safely, such as a tensor with freed memory.
                    tensors.content_of(tensor)
                tensor = tensor if tensor.is_leaf else tensor.detach()
                lines = repr(tensor).splitlines() if self._use_repr else None
                scalars = statistics_of(tensor.detach())
                statistics = {name: repr(scalar) for name, scalar in scalars.items()}
        except (tensors.Unreadable, RuntimeError, ValueError):
            return Printed(slot)
        if self._shows_graph and tensor.requires_grad:
            # Really making these nodes would upset activation checkpointing.
            statistics = {
                name: f"{text[:-1]}, grad_fn=<{_NODES[name]}>)" for name, text in statistics.items()
            }
        return Printed(slot, lines, statistics)


@contextmanager
def _printing() -> Iterator[None]:
    """With the debugger's print options, and unseen by the user's modes."""
    with (
        torch_private.no_function_modes(),
        torch_private.no_dispatch(),
        torch_private.printoptions(sci_mode=True, linewidth=120),
    ):
        yield


def _as_json(original: object, items: pytree.Items) -> object:
    if isinstance(original, dict):
        return {_key(key): part for key, part in items}
    return [part for _, part in items]


def _key(key: object) -> object:
    return key if key is None or isinstance(key, str | int | float) else _text(key)


def _text(item: object, name: str = "") -> str:
    if isinstance(item, str | bytes):
        # Unlike the debugger, we write no free text to a file.
        return text_of(name, item)
    try:
        with _printing():
            text = repr(item)
    except Exception:
        return f"{type(item).__name__}(…)"
    return _GRAPH.sub("", _ADDRESS.sub("XXXXXXXX", text))
