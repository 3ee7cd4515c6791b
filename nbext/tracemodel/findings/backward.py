"""The words for a crash of the backward pass whose cause is known."""

from __future__ import annotations

from tracemodel.findings.messages import at_step, operator_of, source_line
from tracemodel.log.causes import Carried, Cut, Freed, NoGraph, Overwritten, Place, Write
from tracemodel.log.forms import shorten
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, Frame, Role
from tracemodel.log.wording import call_name, module_name, name_within, place, tensor_type

_OUT_OF_PLACE = "Write to a new tensor instead, as in `x = x + y`, or to a clone()."
_DETACH = (
    "Detach it before it is used again, as in `state = state.detach()`. If the gradient should "
    "flow through it, compute it anew for each backward pass."
)


def describe(log: Log, evidence: Overwritten | Freed | NoGraph) -> list[str]:
    """A clause that names the cause, and then lines of detail."""
    if isinstance(evidence, Overwritten):
        return _overwritten(log, evidence)
    return _freed(log, evidence) if isinstance(evidence, Freed) else _no_graph(log, evidence)


def _quote(log: Log, line: Frame) -> str:
    code = shorten(log.quotable(line).code, 100)
    return f"`{code}` ({place(line)})" if code else place(line)


def _when(log: Log, call: int) -> str:
    return at_step(log, call) or " at step 0"


def _within(log: Log, call: int) -> str:
    return "outside the recorded calls" if call == NONE else f"in {call_name(log, call)}"


def _slot_name(log: Log, slot: int) -> str:
    row = log.slots[slot]
    name, role = log.names[row.name], "input" if row.role == Role.INPUT else "output"
    if name.startswith(f"{role}."):
        tensor = name
    else:
        tensor = f"the {role}" if name == role else f"the {role} {name}"
    return f"{tensor} of {call_name(log, row.call)}"


def _overwritten(log: Log, fault: Overwritten) -> list[str]:
    write = fault.write
    operator = "an in-place operator" if "CopySlices" in fault.node else operator_of(fault.node)
    needer = f"{operator} {_within(log, fault.saver)}"
    if fault.saver != NONE and log.site_of(fault.saver).qualified_name.startswith("torch."):
        needer = call_name(log, fault.saver)
    if fault.weight is not None:
        tensor = f"{module_name(log.sites[fault.weight[0]])}.{fault.weight[1]}"
    elif fault.slot != NONE:
        tensor = _slot_name(log, fault.slot)
    else:
        tensor = f"{'the result' if fault.is_result else 'an operand'} of {needer}"
    writer = _writer(log, write)
    if write.by == "optimizer":
        clause = f"{writer} changed {tensor} between its forward pass and this backward pass"
    else:
        deed = f"{writer} overwrote {tensor}" if writer else f"{tensor} was overwritten in place"
        is_own = fault.is_result or (fault.weight is None and fault.slot == NONE)
        need = "the backward pass needs" if is_own else f"{needer} needs for its backward pass"
        clause = f"{deed}, which {need}"
    kind = ""
    if fault.slot != NONE:
        kind = f" ({tensor_type(log.signature_of(log.slots[fault.slot].value))})"
    step = "" if fault.saver == NONE else at_step(log, fault.saver)
    lines = [f"It{kind} was saved by {needer}{step}."]
    if write.by == "code" and len(write.lines) > 1:
        lines.append(f"It is one of: {'; '.join(_quote(log, line) for line in write.lines)}.")
    elif not write.is_certain:
        lines.append("The line was found in the source. Trace with ops=True to see it run.")
    elif write.by == "unknown" or not (write.lines or write.by == "optimizer"):
        lines.append("No line that writes to it was found. Trace with ops=True to look for it.")
    if fault.carried is not None and _crosses_steps(log, fault.carried):
        carrying = _carrying(log, fault.carried)
        return [f"{clause}, and the loss leads back there because {carrying}", *lines, _DETACH]
    return [clause, *lines, _mend_for(log, fault)]


def _crosses_steps(log: Log, carried: Carried) -> bool:
    """Whether one model handed it to itself. A GAN's generator hands on its result on purpose."""
    if carried.was_loss or NONE in (carried.maker, carried.user):
        return carried.was_loss
    return log.calls[log.root_of(carried.maker)].site == log.calls[log.root_of(carried.user)].site


def _writer(log: Log, write: Write) -> str:
    line = _quote(log, write.lines[0]) if len(write.lines) == 1 else ""
    if write.by == "optimizer":
        return f"the step of the optimizer {write.name}{line and ' at '}{line}"
    if write.by == "call" and log.site_of(write.call).kind == "module":
        return f"{call_name(log, write.call)} ({log.site_of(write.call).type} with inplace=True)"
    if write.by == "call":
        return f"{call_name(log, write.call)}{line and ' at '}{line}"
    if write.by == "unknown":
        return ""
    where = "" if write.call == NONE and line else f" {_within(log, write.call)}"
    if line:
        return f"{line}{where}{'' if write.is_certain else ' most likely'}"
    is_named = write.name[-1:].isdigit()
    return f"an in-place {operator_of(write.name) if is_named else 'write'}{where}"


def _mend_for(log: Log, fault: Overwritten) -> str:
    write = fault.write
    if write.by == "call" and log.site_of(write.call).kind == "module":
        return "Set inplace=False there."
    if write.by == "optimizer":
        return (
            "Call every backward() before the step, or run the forward pass again after it. "
            "If this loss should not reach that weight, detach() what leads to it."
        )
    if fault.weight is not None:
        return "Change it after backward(), or let the forward pass use a clone() of it."
    return _OUT_OF_PLACE


def _carrying(log: Log, carried: Carried, lack: str = "not detached") -> str:
    """A clause that says what was carried where."""
    maker, user = carried.maker, carried.user
    if carried.output != NONE:
        origin = _slot_name(log, carried.output) + _when(log, maker)
    else:
        step = "" if maker == NONE else _when(log, maker)
        origin = f"the result of {operator_of(carried.node)} {_within(log, maker)}{step}"
    if carried.was_loss:
        return "the loss includes an earlier loss, which was not detached"
    holder = carried.variable
    if carried.owner != NONE:
        holder = f"{module_name(log.sites[carried.owner])}.{holder}"
    fate = " and ".join(filter(None, (holder and f"kept in {holder}", lack)))
    ending = f"{origin}{fate and ', which was '}{fate}"
    if carried.input != NONE:
        return f"{_slot_name(log, carried.input)}{_when(log, user)} is {ending}"
    step = "" if user == NONE else _when(log, user)
    return f"{operator_of(carried.user_node)} {_within(log, user)}{step} uses {ending}"


def _freed(log: Log, fault: Freed) -> list[str]:
    earlier = "an earlier backward pass"
    if fault.earlier is not None:
        earlier = f"the backward pass at {_quote(log, fault.earlier)}"
    if fault.is_same_loss:
        return [
            f"it was called on this loss before, and {earlier} freed the graph",
            "Call it once, or give retain_graph=True to the first call.",
        ]
    if (carried := fault.carried) is None:
        part = "the same operators" if fault.maker == NONE else call_name(log, fault.maker)
        return [
            f"this loss and an earlier one both lead through {part}, whose graph {earlier} freed",
            "Call backward() once on the sum of the losses, detach() the shared tensor for one "
            "of them, or give retain_graph=True to the first call.",
        ]
    mend = _DETACH
    if carried.was_loss:
        mend = "To keep a running sum, add loss.item(). To train on it, call backward() once."
    elif not _crosses_steps(log, carried):
        return [
            f"{_carrying(log, carried, '')}, and {earlier} freed its graph",
            "Compute it anew for each backward pass, detach() it where no gradient should flow "
            "through it, or give retain_graph=True to the earlier pass.",
        ]
    line = "" if carried.line is None else f", at {_quote(log, carried.line)}"
    return [f"{_carrying(log, carried)}{line}", f"Its graph was freed by {earlier}.", mend]


def _no_graph(log: Log, fault: NoGraph) -> list[str]:
    start, call = "the loss does not require grad, because", fault.place.call
    if fault.reason == "cut":
        return _cut(log, fault.place, fault.cuts, fault.without_grad)
    name = call_name(log, call)
    if fault.reason == "frozen":
        return [
            f"{start} every recorded weight of {name} is frozen (requires_grad=False)",
            "Call requires_grad_(True) on the weights that should learn.",
        ]
    if fault.reason == "checkpoint":
        return [
            f"{start} {name} ran in a reentrant checkpoint, none of whose inputs requires grad",
            "Give use_reentrant=False to the checkpoint, or let its input require grad, as "
            "enable_input_require_grads() does in transformers.",
        ]
    return [
        f"{start} {name} ran with gradients off, as under torch.no_grad() or inference_mode()",
        *source_line(log, call),
        "Move the call out of that block, or undo torch.set_grad_enabled(False).",
    ]


def _cut(log: Log, where: Place, cuts: tuple[Cut, ...], without_grad: int) -> list[str]:
    call, after = where.call, where.after
    stretch = _within(log, call)
    lines = []
    if after != NONE:
        since = f"after {name_within(log, after, call)}"
        stretch = since if call == NONE else f"{stretch}, {since}"
        lines.append(f"A result of {call_name(log, after)} still requires grad.")
    if cuts:
        culprits = " or ".join(f"{cut.operation} in {_quote(log, cut.line)}" for cut in cuts)
        mend = "Compute the loss from the tensor itself, with operators that have a gradient."
        return [f"the loss lost its graph {stretch}, at {culprits}", *lines, mend]
    clause = f"the loss lost its graph {stretch}"
    if after == NONE and len(log.children_of(call)):
        clause += ", or never had one: no recorded layer within gives a result that requires grad"
    if without_grad != NONE:
        clause += f", or comes from {call_name(log, without_grad)}, which ran with gradients off"
    lines.append(
        "Look there for detach(), item(), argmax(), torch.tensor(), NumPy or torch.no_grad(), "
        "or trace with ops=True."
    )
    return [clause, *lines]
