"""The words for what held the memory of a device that ran out of it."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from tracemodel.log.causes import MemoryKind, OutOfMemory, Share
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE
from tracemodel.log.wording import byte_size, module_name, series

_MOST_LISTED = 4
_LEAST_DETAILED = 0.02
"""The holders of a kind with a smaller part of the whole are not listed."""
_WORDS: dict[MemoryKind, str] = {
    "weights": "of weights",
    "gradients": "of gradients",
    "optimizer": "of optimizer state",
    "saved": "of activations saved for the backward pass",
    "activations": "of activations",
    "cache": "of KV cache",
    "variables": "in variables",
    "unknown": "that could not be attributed",
    "reserved": "that torch has reserved but does not use",
    "outside": "outside torch's tensors",
}
_TITLES: dict[MemoryKind, str] = {
    "weights": "Weights",
    "saved": "Saved activations by layer",
    "activations": "Activations by layer",
    "variables": "Variables",
}
_ADVICE: dict[MemoryKind, str] = {
    "weights": "Delete the models that you no longer need, or use a smaller dtype, quantization "
    "or more devices. A smaller batch does not shrink the weights.",
    "gradients": "Freeze some weights, and clear gradients with zero_grad(set_to_none=True).",
    "optimizer": "Use an optimizer with less state, such as SGD, Adafactor or an 8-bit Adam, or "
    "train fewer weights. A smaller batch does not shrink the state.",
    "saved": "Use activation checkpointing, autocast, or a smaller batch with accumulation.",
    "activations": "Use a smaller batch or smaller inputs.",
    "cache": "Use fewer or shorter sequences, or a quantized or offloaded cache.",
    "variables": "Delete the variables that you no longer need, or keep less in them.",
    "unknown": "The unattributed part is in tensors that no variable of the running code leads "
    "to, or that the failed operator had made. On CUDA, torch's memory snapshot shows them.",
    "reserved": "The memory is fragmented: start Python with "
    "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    "outside": "Look for other processes or libraries that use the device.",
}


def describe(log: Log, memory: OutOfMemory) -> list[str]:
    """A clause that says what held the memory, then the largest holders, and what to do."""
    totals = Counter[MemoryKind]()
    for share in memory.shares:
        totals[share.kind] += share.size
    kinds = [kind for kind, _ in totals.most_common()]
    parts = [f"{byte_size(totals[kind])} {_WORDS[kind]}" for kind in kinds]
    held = series(parts)
    held = f"held {held}" if held else "held no tensor that could be found"
    requested = byte_size(memory.requested)
    if memory.requested > totals.total() + memory.copies:
        clause = f"a single tensor of {requested} did not fit, while {memory.device} {held}"
        advice = [
            "That request is larger than all the rest together. Check the shapes on the failing "
            "line for a broadcast or a wrong size. If they are right, do that work in pieces."
        ]
    else:
        room = f"had no room for {requested} more" if memory.requested else "was full"
        clause = f"{memory.device} {room}, as it {held}"
        large = [kind for kind in kinds if 2 * totals[kind] > totals[kinds[0]]]
        advice = [line for kind in large for line in _advice(memory, kind)]
    lines = [
        f"{_TITLES[kind]}: {_holders(log, [s for s in memory.shares if s.kind == kind])}."
        for kind in kinds
        if kind in _TITLES and totals[kind] > _LEAST_DETAILED * totals.total()
    ]
    if memory.device == "cpu":
        lines.append("Only the program's tensors are counted, as torch keeps no total for the CPU.")
    if memory.copies > _LEAST_DETAILED * totals.total():
        size = byte_size(memory.copies)
        lines.append(f'The trace\'s copies took {size} more. With keep="inputs" it makes fewer.')
    return [clause, *lines, *advice]


def _advice(memory: OutOfMemory, kind: MemoryKind) -> Iterator[str]:
    if kind == "saved" and memory.repeats > 2:
        keeper = memory.keeper and f", most of them by way of {memory.keeper}"
        yield (
            f"The graphs of {memory.repeats:,} calls of one model are alive{keeper}. If no "
            "backward pass needs the earlier ones, keep only .item() or .detach() of their results."
        )
    if kind == "saved" and not memory.is_training:
        yield "If no backward pass is to follow, run the model under torch.no_grad()."
    yield _ADVICE[kind]


def _holders(log: Log, shares: Sequence[Share]) -> str:
    """The largest. Layers that differ only in their numbers count as one: `layers.*.mlp`."""
    groups: dict[tuple[str, str], dict[str, int]] = defaultdict(Counter)
    for _, holder, size in shares:
        name, kind = _name_and_type(log, holder)
        groups[re.sub(r"(?<=\.)\d+\b", "*", name), kind][name] += size
    listed = []
    for (pattern, kind), sizes in groups.items():
        label = next(iter(sizes)) if len(sizes) == 1 else pattern
        if kind:
            label += f" ({kind})" if len(sizes) == 1 else f" ({len(sizes)} × {kind})"
        listed.append((sum(sizes.values()), label))
    listed.sort(key=lambda pair: -pair[0])
    parts = [f"{label} {byte_size(size)}" for size, label in listed[:_MOST_LISTED]]
    rest = sum(size for size, _ in listed[_MOST_LISTED:])
    return ", ".join(parts + [f"others {byte_size(rest)}"] * bool(rest))


def _name_and_type(log: Log, holder: str | int) -> tuple[str, str]:
    if isinstance(holder, str):
        return holder, ""
    if holder == NONE:
        return "in no known layer", ""
    site = log.sites[holder]
    return module_name(site) or "outside the modules", site.type
