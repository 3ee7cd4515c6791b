"""Judges tensors by the checksums in msprobe's dumps, where their elements are not at hand.

With `summary_mode="md5"` it writes a CRC-32 beside the statistics. With `"xor"` it writes no
statistics, only `0x` and the XOR of the tensor's 8-byte words. A difference in either proves other
bits. An equal XOR proves little: it is blind to order, and to any change that comes in pairs.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator

import numpy as np

from tracemodel.comparison.rows import Basis, Outcome, Result, State, is_summed
from tracemodel.comparison.side import Side
from tracemodel.log.index import Column
from tracemodel.log.store import memory_of

OTHER_CHECKSUM = "the checksums differ"
_SAME_XOR = "the XOR checksums are equal, which does not prove that the elements are"
_XOR = "0x"


def by_checksums(outcome: Outcome, is_open: Column) -> Iterator[tuple[int, Result]]:
    """Those of the open rows that checksums decide, each with its result."""
    if not any(side.log.checksums for side in outcome.both):
        return
    for row in np.flatnonzero(is_open & ~is_summed(outcome.reference, outcome.rows)).tolist():
        tensors = [(side, int(outcome.rows[side.label][row])) for side in outcome.both]
        if (result := _judge(outcome, tensors)) is not None:
            yield row, result


def _judge(outcome: Outcome, tensors: list[tuple[Side, int]]) -> Result | None:
    stated = [side.log.checksums.get(int(side.values[slot]), "") for side, slot in tensors]
    kinds = {(side.signature(slot).shape, side.signature(slot).dtype) for side, slot in tensors}
    if len(kinds) > 1 or not any(stated) or all(side.is_kept(slot) for side, slot in tensors):
        return None
    is_xor = max(stated, key=len).startswith(_XOR)
    ours, theirs = (
        text if text and text.startswith(_XOR) == is_xor else _computed(side, slot, is_xor)
        for text, (side, slot) in zip(stated, tensors, strict=True)
    )
    if not ours or len(ours) != len(theirs):
        return None
    if ours == theirs and is_xor:
        return Result(State.AGREES, Basis.SUMMARY, reason=_SAME_XOR)
    if ours == theirs:
        return Result(State.AGREES, Basis.FINGERPRINT, 0, 0, 1, 0)
    # Other bits may be within a tolerance. Statistics can tell more about that.
    is_float = all(side.is_float[side.values[slot]] for side, slot in tensors)
    has_sizes = not any(math.isnan(side.sizes[side.values[slot]]) for side, slot in tensors)
    if is_float and outcome.tolerance != (0, 0) and (has_sizes or outcome.tolerance is not None):
        return None
    return Result(State.DIFFERS, Basis.SUMMARY, reason=OTHER_CHECKSUM)


def _computed(side: Side, slot: int, is_xor: bool) -> str:
    """What msprobe would write for a tensor that was kept, or else nothing."""
    signature = side.signature(slot)
    tensor = side.read(slot) if side.is_kept(slot) and signature.layout == "strided" else None
    if tensor is None or str(tensor.dtype) != f"torch.{signature.dtype}" or not tensor.numel():
        return ""
    tensor = tensor.contiguous()
    data = memory_of(tensor)
    if not is_xor:
        return f"{zlib.crc32(data):08x}"
    whole = len(data) // 8 * 8
    words = int(np.bitwise_xor.reduce(np.frombuffer(data[:whole], "<u8")))
    return f"{_XOR}{words ^ int.from_bytes(data[whole:], 'little'):016x}"
