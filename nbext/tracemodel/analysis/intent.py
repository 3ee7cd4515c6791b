"""Tells an infinity that was put there, as in a mask, from one that arithmetic produced."""

from __future__ import annotations

import re

from tracemodel.log import forms
from tracemodel.log.log import Log
from tracemodel.log.rows import NONE, Role

_INFINITY = re.compile(r"(?<![\w'])-?inf(?![\w'])")
_PLACING_OPERATORS = re.compile(r"masked_fill_?|(new_)?full(_like)?|fill_|tensor|as_tensor")
_ROW_NORMALIZERS = re.compile(r"softmax|attention|attn|cross_?entropy|logsumexp", re.IGNORECASE)
_PLAIN_LAYERS = re.compile(r"torch\.nn\.modules\.(linear|conv|normalization|batchnorm|rnn)\.")


def looks_like_mask(log: Log, slot: int) -> bool:
    """Named like one, or nothing but zeros and infinities."""
    row = log.slots[slot]
    value = log.values[row.value]
    return "mask" in log.names[row.name].lower() or value.min == value.max == 0


def is_deliberate(log: Log, slot: int, maker: int) -> bool:
    """Whether the `-inf` first seen at `slot`, and made by the code of `maker`, is meant."""
    if never_masks(log, maker):
        return False
    return looks_like_mask(log, slot) or _writes_infinity(log, maker)


def is_deliberate_positive(log: Log, slot: int, maker: int) -> bool:
    """The same for `+inf`, which needs more: code that clamps an overflow names it too."""
    if maker == NONE:
        return False
    if log.site_of(maker).kind == "op":
        return _writes_infinity(log, maker)
    return _writes_infinity(log, maker) and not _handles_half_precision(log, slot)


def never_masks(log: Log, call: int) -> bool:
    """Whether it is one of torch's own layers, in which `-inf` can only be an overflow."""
    return call != NONE and bool(_PLAIN_LAYERS.match(log.site_of(call).qualified_name))


def normalizes_rows(log: Log, call: int) -> bool:
    """Whether it takes `-inf` to mean "masked", and gives NaN only if a whole row is."""
    if call == NONE:
        return False
    site = log.site_of(call)
    return bool(_ROW_NORMALIZERS.search(site.type)) and not site.has_submodules


def _writes_infinity(log: Log, call: int) -> bool:
    if call == NONE:
        return False
    site, form = log.site_of(call), log.calls[call].input_form
    if site.kind == "module":
        return site.writes_infinity
    if form == NONE:
        return bool(_PLACING_OPERATORS.fullmatch(site.type))
    return any(_INFINITY.search(text) for text in forms.arguments(log.forms[form]).values())


def _handles_half_precision(log: Log, slot: int) -> bool:
    call = log.slots[slot].call
    values = (log.slots[slot].value, *log.values_of(call, Role.INPUT).values())
    return any(log.signature_of(value).dtype == "float16" for value in values)
