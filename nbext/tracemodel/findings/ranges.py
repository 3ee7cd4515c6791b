"""The words for a target, an index or a position that was out of range."""

from __future__ import annotations

import re

from tracemodel.findings.masks import ignore_index_of
from tracemodel.log.causes import OutOfRange
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, Failure, Role
from tracemodel.log.wording import call_name, number, tensor_type

_LABELLED = r"CrossEntropyLoss|NLLLoss|cross_entropy|nll_loss"
INDEXING = re.compile(rf"[Ee]mbedding|{_LABELLED}")
"""The types of the calls that `in_recorded_inputs` can judge."""
_LABELS = re.compile(r"labels?|targets?|y")
_POSITIONS = re.compile(r"(?:^|[._ ])(?:w?pe|pos)(?:$|[._ ])|position|pos_?e", re.IGNORECASE)
_TWO_LENGTHS = re.compile(r"\((\d+)\) must match the (?:size of tensor b|existing size) \((\d+)\)")


def describe(log: Log, call: int, excess: OutOfRange) -> list[str]:
    """A clause that names the value and the limit, and then what to do. `call` may be `NONE`."""
    name, limit, worst = excess.name, excess.limit, f"{excess.worst:.0f}"
    giver = "" if excess.source == NONE else call_name(log, excess.source)
    if excess.kind == "probability":
        # With three digits, 1.0001 would read as 1.
        worst = number(excess.worst) if abs(excess.worst - 1) > 0.01 else repr(excess.worst)
        clause = f"{name}{giver and f' (from {giver})'} holds {worst} but must be between 0 and 1"
        if name == "target":
            return [clause, "Scale or map the targets to that range."]
        return [clause, "It takes probabilities. For logits, use BCEWithLogitsLoss."]
    if excess.kind == "one_hot":
        return [f"{name} holds the label {worst} but num_classes is {limit}, for 0 to {limit - 1}"]
    table = f"there are {limit} entries"
    if excess.table is not None:
        kind = tensor_type(log.signature_of(excess.table[1]))
        table = f"{excess.table[0]}{giver and f' (from {giver})'} is {kind}"
    if excess.kind == "index":
        clause = f"{name} holds the index {worst} but {table}, with indices from 0 to {limit - 1}"
        names = f"{name} {table} {'' if call == NONE else log.site_of(call).path}"
        is_position = excess.worst > 0 and _POSITIONS.search(names)
        return [clause + f": the sequence is too long for {limit} positions" * bool(is_position)]
    clause = f"{name} holds the label {worst} but {table}, with classes from 0 to {limit - 1}"
    if giver:
        classes = f"{limit} class{'es' * (limit != 1)} (0 to {limit - 1})"
        clause = f"the targets reach {worst}, but {giver} gives {classes}"
    if excess.worst < 0:
        return [clause, f"If {worst} marks what to leave out, give ignore_index={worst}."]
    return [clause, f"Give the model {excess.worst + 1:.0f} classes, or number the labels from 0."]


def in_recorded_inputs(log: Log, call: int) -> str:
    """The same clause from the call's summaries, since a failed device has no tensors to read."""
    operands = log.values_of(call, Role.INPUT, Role.PARAMETER)
    indices = [name for name, value in operands.items() if "int" in log.signature_of(value).dtype]
    site = log.site_of(call)
    is_loss = bool(re.fullmatch(_LABELLED, site.type))
    is_lookup = "embedding" in site.type.lower()
    tables = [name for name in operands if is_loss or (is_lookup and name.endswith("weight"))]
    if not (indices and tables and (shape := log.signature_of(operands[tables[0]]).shape)):
        return ""
    limit, row = shape[min(is_loss, len(shape) - 1)] or 0, log.values[operands[indices[0]]]
    ignored = ignore_index_of(log, call) if is_loss else None
    for worst in (row.max, row.min):
        if (worst < 0 or worst >= limit) and f"{worst:.0f}" != ignored:
            table = tables[0], operands[tables[0]]
            excess = OutOfRange("class" if is_loss else "index", indices[0], worst, limit, table)
            return describe(log, call, excess)[0]
    return ""


def in_recorded_labels(log: Log, call: int) -> str:
    """The same for a model that computes its own loss with a function, as with `labels=`."""
    if (scores := _scores_of(log, call)) is None:
        return ""
    shape = log.signature_of(scores[1]).shape or ()
    # The classes of an image's pixels are its channels. One class alone is a regression.
    if len(shape) < 2 or (limit := shape[1 if len(shape) > 3 else -1] or 0) < 2:
        return ""
    # Other code may ignore any negative label.
    is_transformers = log.site_of(call).qualified_name.startswith("transformers.")
    for name, value in log.values_of(call, Role.INPUT).items():
        if _LABELS.fullmatch(name) and "int" in log.signature_of(value).dtype:
            row = log.values[value]
            is_below = is_transformers and row.min < 0 and row.min != -100
            if row.max >= limit or is_below:
                worst = row.max if row.max >= limit else row.min
                excess = OutOfRange("class", name, worst, limit, scores)
                # The loss itself was not seen, and may have been told to ignore this label.
                return f"most likely, {describe(log, call, excess)[0]}"
    return ""


def _scores_of(log: Log, call: int) -> tuple[str, int] | None:
    """The name and the value of what a call that came as far as its loss gave to that loss."""
    outputs, children = log.values_of(call, Role.OUTPUT), log.children_of(call)
    if (failure := log.failures.get(call)) is None:
        # The device may have failed before its outputs were recorded.
        has_loss = not outputs or any(log.signature_of(v).shape == () for v in outputs.values())
    else:
        functions = (frame.function for frame in log.frames_of(failure.stack))
        has_loss = failure.origin == call and any(re.search(_LABELLED, f) for f in functions)
    if not (has_loss and len(children)):
        return None
    if "output.logits" in outputs:
        return "logits", outputs["output.logits"]
    last = list(log.values_of(int(children[-1]), Role.OUTPUT).values())
    return (f"the output of {call_name(log, int(children[-1]))}", last[0]) if last else None


def too_long(log: Log, call: int, failure: Failure) -> str:
    """A slice past the end of a table of positions comes out short, and then fits nothing."""
    if (lengths := _TWO_LENGTHS.search(failure.message)) is None:
        return ""
    limit, length = sorted(map(int, lengths.groups()))
    if log.site_of(call).kind == "op" and (call := log.calls[call].parent) == NONE:
        return ""

    def shapes(*roles: Role) -> list[tuple[str, tuple[int | None, ...]]]:
        values = log.values_of(call, *roles).items()
        return [(name, log.signature_of(value).shape or ()) for name, value in values]

    # The last axis of a table of embeddings is no length of a sequence.
    tables = [
        name
        for name, shape in shapes(Role.PARAMETER, Role.BUFFER)
        if _POSITIONS.search(name) and limit in (shape if name.endswith("ids") else shape[:-1])
    ]
    inputs = [name for name, shape in shapes(Role.INPUT) if length in shape[:2]]
    if not (tables and inputs):
        return ""
    return f"{inputs[0]} has {length} positions but {tables[0]} has only {limit}"
