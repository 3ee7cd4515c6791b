"""Tells an infinity that was put there, as in a mask, from one that arithmetic produced.

`-inf` is a mask if its tensor is named like one or is otherwise all zeros, if an operator was given
it as an argument, if the module's code spells it out or has such a buffer, or if it is the
logarithm of zeros and ones, as in `logits + allowed.log()`.
"""

from __future__ import annotations

import math
import re
from fractions import Fraction

from tracemodel.log import forms
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, Role

_HALF_MASK_FILL = -65000
"""Near the least float16."""
_MOST_WEIGHTS = 1000
_INFINITY = re.compile(r"(?<![\w'])-?inf(?![\w'])")
_POSITIVE_INFINITY = re.compile(r"(?<![\w'-])inf(?![\w'])")
_NAN = re.compile(r"(?<![\w'])nan(?![\w'])")
_PLACING_OPERATORS = re.compile(r"masked_fill_?|(new_)?full(_like)?|fill_|tensor|as_tensor")
_ROW_NORMALIZERS = re.compile(r"softmax|attention|attn|cross_?entropy|logsumexp", re.IGNORECASE)
_DIVIDING = re.compile(r"(rsqrt|reciprocal|div|divide|true_divide|[ir]?truediv|rdiv)_?")
_POLYNOMIAL = re.compile(
    r"(pow|square|[ir]?mul|sum|mean|var|std|(vector_|linalg_)*norm|matmul|b?mm|dot|einsum)_?"
)
_IGNORING_NAN = re.compile(
    r".*(nan|where|mask|index|item|select|gather|scatter|embedding|fill|like|recv|broadcast).*"
    r"|is.*|new_.*|eq|ne|[gl][te]|fm(ax|in)|(copy|zero|normal|uniform)_|narrow|take|split|chunk"
)
_BOUNDING = re.compile("min|max$|maximum|clamp|clip")
_PLAIN_LAYERS = re.compile(r"torch\.nn\.modules\.(linear|conv|normalization|batchnorm|rnn)\.")


def looks_like_mask(log: Log, slot: int) -> bool:
    """Named like one, or nothing but zeros and infinities."""
    row = log.slots[slot]
    value = log.values[row.value]
    return "mask" in log.names[row.name].lower() or value.min == value.max == 0


def is_deliberate(log: Log, slot: int, maker: int) -> bool:
    """Whether the `-inf` first seen at `slot`, and made by the code of `maker`, is meant."""
    if never_masks(log, maker) or _is_log_of_probabilities(log, maker):
        return False
    is_mask = looks_like_mask(log, slot) or _follows_indicator(log, slot, maker)
    return is_mask or _spells(log, maker, _INFINITY) or _owns_mask(log, maker)


def is_deliberate_positive(log: Log, slot: int, maker: int) -> bool:
    """The same for `+inf`, which needs more: code that clamps an overflow names it too."""
    if not _spells(log, maker, _POSITIVE_INFINITY) or log.site_of(maker).infinity_is_negative:
        return False
    return log.site_of(maker).kind == "op" or not _handles_half_precision(log, slot)


def is_dumped_operand(log: Log, slot: int) -> bool:
    """Whether an operator in another tool's dump computes with this NaN or `+inf`.

    A dump leaves operators out, so neither the maker nor the way to a module need be in it.
    """
    row = log.slots[slot]
    kind, is_nan = log.site_of(row.call).type, log.values[row.value].nan > 0
    if log.signature_of(row.value).device or _IGNORING_NAN.fullmatch(kind):
        return False
    # A weight is better named at its module.
    weights = log.slots.column("value")[log.slots.column("role") == Role.PARAMETER]
    return row.value not in weights and (is_nan or not _BOUNDING.search(kind))


def is_loss(log: Log, slot: int) -> bool:
    """Whether it is a module's result of a kind that no mask is: a scalar, or named a loss."""
    row = log.slots[slot]
    site = log.site_of(row.call)
    if row.role != Role.OUTPUT or site.kind != "module":
        return False
    return forms.is_loss(log.names[row.name], site.type, log.signature_of(row.value).shape)


def ignore_index_of(log: Log, call: int) -> str:
    """That of a loss, as text: a module's setting, or an operator's argument."""
    return (log.site_of(call).attributes | _arguments(log, call)).get("ignore_index", "-100")


def sole_ignored_target(log: Log, slot: int) -> str | None:
    """The `ignore_index` of a call that returned a NaN loss, if all its targets equal that."""
    row = log.slots[slot]
    is_mean = row.role == Role.OUTPUT and log.signature_of(row.value).shape == ()
    if not is_mean or log.values[row.value].nan <= 0:
        return None
    ignored = ignore_index_of(log, row.call)
    for name, value in log.values_of(row.call, Role.INPUT).items():
        summary, is_index = log.values[value], "int" in log.signature_of(value).dtype
        if is_index and name.startswith(("target", "label")) and summary.min == summary.max:
            return ignored if f"{summary.min:.0f}" == ignored else None
    return None


def is_placeholder(log: Log, maker: int) -> bool:
    """Whether an operator was told to write NaN, as into a table that is filled in later."""
    return log.site_of(maker).kind == "op" and _was_given(log, maker, _NAN)


def is_half_overflow(log: Log, slot: int, maker: int) -> bool:
    """Whether `-inf` that enters a module is best explained by the small range of float16.

    Not if a mask is about: its `finfo.min` plus a negative score overflows harmlessly.
    """
    row = log.slots[slot]
    if maker == NONE or log.signature_of(row.value).dtype != "float16":
        return False
    values = log.values_of(maker, Role.INPUT)
    has_mask = any(
        "mask" in name or log.values[value].min <= _HALF_MASK_FILL for name, value in values.items()
    )
    return not (has_mask or looks_like_mask(log, slot) or normalizes_rows(log, row.call))


def never_masks(log: Log, call: int) -> bool:
    """Whether it is, or is an operator of, a layer of torch's that has no use for `-inf`."""
    if call != NONE and log.site_of(call).kind == "op":
        call = log.calls[call].parent
    return call != NONE and bool(_PLAIN_LAYERS.match(log.site_of(call).qualified_name))


def normalizes_rows(log: Log, call: int) -> bool:
    """Whether it takes `-inf` to mean "masked", and gives NaN only if a whole row is."""
    if call == NONE:
        return False
    site = log.site_of(call)
    return bool(_ROW_NORMALIZERS.search(site.type)) and not site.has_submodules


def is_mask_weight(log: Log, value: int) -> bool:
    row = log.values[value]
    return row.nan <= 0 and row.inf == row.negative_inf and row.min == row.max == 0


def divides(log: Log, call: int) -> bool:
    """Whether it is an operator that turns an infinity into zero."""
    return log.site_of(call).kind == "op" and bool(_DIVIDING.fullmatch(log.site_of(call).type))


def can_overflow(log: Log, call: int) -> bool:
    """Whether it is a sum or product. `1 / (1 + exp(-x))` is right even if `exp` overflows."""
    return call != NONE and bool(_POLYNOMIAL.fullmatch(log.site_of(call).type))


def _follows_indicator(log: Log, slot: int, maker: int) -> bool:
    """Whether the maker was given zeros and ones that explain the share of `-inf` that it made.

    That is `logits + allowed.log()`, also with several masks or with one that is inverted.
    """
    made = log.slots[slot].value
    size = log.signature_of(made).numel
    if maker == NONE or not size:
        return False
    masked, shares = Fraction(log.values[made].negative_inf, size), []
    for value in log.values_of(maker, Role.INPUT).values():
        row, numel = log.values[value], log.signature_of(value).numel or 0
        is_binary = math.isclose(row.mean * numel, numel - row.zeros, rel_tol=1e-4)
        if (row.min, row.max) == (0, 1) and is_binary:
            shares.append(Fraction(row.zeros, numel))
    is_union = len(shares) > 1 and max(shares) <= masked <= sum(shares)
    return is_union or masked in shares or 1 - masked in shares


def _is_log_of_probabilities(log: Log, maker: int) -> bool:
    """A softmax that has saturated gives zeros and ones too, but they are no mask."""
    if maker == NONE or log.site_of(maker).type not in ("log", "log_"):
        return False
    source = next((log.slots[slot].source for slot in log.slots_of(maker, Role.INPUT)), NONE)
    if source == NONE or not re.search("softmax|sigmoid", log.site_of(source).type, re.IGNORECASE):
        return False
    # Unless it was given a mask, which is then what its zeros come from.
    return all(log.values[value].inf == 0 for value in log.values_of(source, Role.INPUT).values())


def _owns_mask(log: Log, call: int) -> bool:
    if call == NONE or log.site_of(call).kind == "op":
        return False
    # The first look at the weights, which any `-inf` earns, has found the masks among them.
    path = log.site_of(call).path
    return any(
        weight.path.rpartition(".")[0] == path and is_mask_weight(log, weight.value)
        for weight in log.bad_weights[:_MOST_WEIGHTS]
    )


def _spells(log: Log, call: int, infinity: re.Pattern[str]) -> bool:
    if call == NONE:
        return False
    site = log.site_of(call)
    if site.kind == "module":
        return site.writes_infinity
    if log.calls[call].input_form == NONE:
        return bool(_PLACING_OPERATORS.fullmatch(site.type))
    return _was_given(log, call, infinity)


def _was_given(log: Log, call: int, constant: re.Pattern[str]) -> bool:
    return any(map(constant.search, _arguments(log, call).values()))


def _arguments(log: Log, call: int) -> dict[str, str]:
    form = log.calls[call].input_form
    return {} if form == NONE else forms.arguments(log.forms[form])


def _handles_half_precision(log: Log, slot: int) -> bool:
    call = log.slots[slot].call
    values = (log.slots[slot].value, *log.values_of(call, Role.INPUT).values())
    return any(log.signature_of(value).dtype == "float16" for value in values)
