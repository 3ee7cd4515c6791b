"""Follows the first difference that matters back to the call that made it."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from tracemodel.comparison.rows import (
    Basis,
    Culprit,
    Outcome,
    Remark,
    State,
    Status,
    errors_of,
    is_of_output,
)
from tracemodel.log.forms import holds_tensor
from tracemodel.log.index import Column, Groups
from tracemodel.log.schema import NONE, Role

_GROSS = 1e-3
"""Another way to represent a value differs by more than this. A subtle fault does not."""


def locate(outcome: Outcome) -> None:
    """Fill in the status of each pair, and the culprit if there is one."""
    index = RowIndex(outcome)
    statuses = outcome.statuses = _statuses(index)
    forward, backward = _first_in_forward(index, statuses), _first_in_backward(index)
    other = _first_in_plain_results(index, statuses, outcome.plain)
    if other and (forward is None or index.exits[other.pair] < index.enters[forward.pair]):
        forward = other
    if forward is not None and backward is not None:
        steps = index.reference.steps[index.pairs.reference[[forward.pair, backward.pair]]]
        forward = forward if steps[0] <= steps[1] else None
    culprit = outcome.culprit = forward or backward
    if culprit is not None and culprit.kind not in ("input", "loss"):
        statuses[culprit.pair] = Status.DIVERGES


def _statuses(index: RowIndex) -> Column:
    differs = (index.output_states > State.AGREES) | index.one_crashed
    holds_one = np.isin(np.arange(len(differs)), index.pairs.parent[differs])
    inherits = differs & ((index.input_states > State.AGREES) | holds_one)
    cases = [inherits, differs, index.output_states == State.AGREES]
    return np.select(cases, [Status.INHERITS, Status.DIVERGES, Status.AGREES]).astype(np.uint8)


def _first_in_forward(index: RowIndex, statuses: Column) -> Culprit | None:
    """The first harmful difference in a forward pass. Marks the harmless ones before it."""
    differing = np.flatnonzero((statuses >= Status.INHERITS) & ~index.pairs.is_inner_op)
    for pair in differing[np.argsort(index.exits[differing])].tolist():
        if not _is_harmless(index, pair):
            return _with_operator(index, statuses, _origin_of(index, pair))
        statuses[pair] = Status.HARMLESS
    return None


def _first_in_plain_results(
    index: RowIndex, statuses: Column, plain: dict[int, list[Remark]]
) -> Culprit | None:
    """Also gives a status to the calls that return no tensor."""
    first = None
    for pair, remarks in plain.items():
        kinds = {remark.kind for remark in remarks}
        if "differs" in kinds:
            statuses[pair] = Status.INHERITS
            inputs = index.differing(pair, Role.INPUT)
            first = first or (
                Culprit("input", pair, inputs[0]) if inputs else Culprit("plain", pair, NONE)
            )
        elif statuses[pair] == Status.UNCOMPARED and kinds <= {"equal", "close"}:
            form = index.reference.form(index.pairs.reference[pair], Role.OUTPUT)
            if form != "None" and not holds_tensor(form):
                statuses[pair] = Status.AGREES
    return first


def _with_operator(index: RowIndex, statuses: Column, culprit: Culprit) -> Culprit:
    """Operators only narrow down a module's divergence: many are too sensitive to judge."""
    children = index.children[culprit.pair]
    if culprit.kind == "input" or len(children) < 2:
        return culprit
    earlier = children if culprit.before == NONE else children[children < culprit.before]
    differing = earlier[index.pairs.is_inner_op[earlier] & (statuses[earlier] >= Status.INHERITS)]
    is_first = len(differing) and statuses[differing[0]] == Status.DIVERGES
    return culprit._replace(operator=int(differing[0])) if is_first else culprit


class RowIndex:
    """Looks up the checked rows by pair of calls and by value. Arrays are by pair."""

    def __init__(self, outcome: Outcome) -> None:
        self.reference, self.candidate = reference, candidate = outcome.both
        self.pairs, self.rows = pairs, rows = outcome.pairs, outcome.rows
        self.enters = reference.enters[pairs.reference]
        self.exits = reference.exits[pairs.reference]
        self.is_layer = (reference.is_leaf & (reference.own_weights > 0))[pairs.reference]
        # The extra cell is for `NONE`: no code surrounds the outermost calls.
        self.in_same_code = pairs.same_code & np.append(pairs.same_code, True)[pairs.parent]
        """Whether both calls are of the same code, and so are the calls around them."""
        self.one_crashed = reference.crashed[pairs.reference] != candidate.crashed[pairs.candidate]
        self.input_states = outcome.worst(Role.INPUT, rows["state"])
        self.output_states = outcome.worst(Role.OUTPUT, rows["state"])
        self.errors = outcome.errors

    @cached_property
    def values(self) -> tuple[Column, Column]:
        """By side and row. Side 0 is the reference."""
        rows = self.rows
        return self.reference.values[rows["reference"]], self.candidate.values[rows["candidate"]]

    @cached_property
    def children(self) -> Groups:
        return Groups(self.pairs.parent)

    @cached_property
    def layers(self) -> Column:
        """The pairs of calls that have weights and no children."""
        return np.flatnonzero(self.is_layer)

    @cached_property
    def layer_starts(self) -> Column:
        """When each of `layers` begins."""
        starts: Column = self.enters[self.layers]
        return starts

    @cached_property
    def by_value(self) -> tuple[Groups, Groups]:
        return Groups(self.values[0]), Groups(self.values[1])

    def agrees(self, pair: int) -> bool:
        return bool(self.output_states[pair] == State.AGREES)

    def differing(self, pair: int, role: Role) -> list[int]:
        return [row for row in self._rows_of(pair, role) if self.rows["state"][row] > State.AGREES]

    def sightings(self, value: int, role: Role, side: int = 0) -> Column:
        """The rows of modules that hold a value of one side, in order."""
        rows = self.by_value[side][value]
        is_of_module = ~self.pairs.is_inner_op[self.rows["pair"][rows]]
        return np.extract(is_of_module & (self.rows["role"][rows] == role), rows)

    def is_main_input(self, row: int) -> bool:
        call = self.pairs.reference[self.rows["pair"][row]]
        return bool(self.values[0][row] == self.reference.main_inputs[call])

    def main_input(self, pair: int) -> int:
        """The row of the pair's main input, or `NONE`."""
        return next(filter(self.is_main_input, self._rows_of(pair, Role.INPUT)), NONE)

    def main_input_state(self, pair: int) -> int:
        row = self.main_input(pair)
        return State.UNKNOWN if row == NONE else int(self.rows["state"][row])

    @cached_property
    def _by_pair(self) -> Groups:
        return Groups(self.rows["pair"])

    def _rows_of(self, pair: int, role: Role) -> list[int]:
        rows = self._by_pair[pair]
        chosen: list[int] = rows[self.rows["role"][rows] == role].tolist()
        return chosen


# Differences that do no harm: other code may represent a value, or divide the work, in another way


def _is_harmless(index: RowIndex, pair: int) -> bool:
    """Of a pair whose outputs differ: whether what is computed from them agrees."""
    path = index.reference.log.site_of(index.pairs.reference[pair]).path
    is_whole_model = index.pairs.parent[pair] == NONE and not path
    if index.one_crashed[pair] or is_whole_model:
        return False
    if index.candidate.row is not None and _is_laid_out_for_batch(index, pair):
        return True
    is_excused = _is_put_back if index.in_same_code[pair] else _is_absorbed
    return all(is_excused(index, pair, row) for row in index.differing(pair, Role.OUTPUT))


def _is_laid_out_for_batch(index: RowIndex, pair: int) -> bool:
    """Whether it differs because of what it was given in a batch, and yet the row comes out right.

    Rotary tables may start at any position, and an expert gets the tokens of all rows, mixed.
    """
    ancestors, call = index.pairs.ancestors_of(pair), index.pairs.reference[pair]
    if index.input_states[pair] == State.AGREES:
        return False
    if index.reference.is_leaf[call] and not index.reference.own_weights[call]:
        outputs = index.differing(pair, Role.OUTPUT)
        uses = [use for row in outputs for use in _same_tensors(index, row, Role.INPUT).tolist()]
        if index.main_input_state(pair) == State.AGREES:
            ancestors += index.rows["pair"][uses].tolist()
        return _any_agrees(index, ancestors, within=np.inf)
    within = float(index.errors[pair]) / 20
    return index.main_input_state(pair) != State.AGREES and _any_agrees(index, ancestors, within)


def _is_put_back(index: RowIndex, pair: int, row: int) -> bool:
    """One class may hold a value in another order, as queries and keys that are permuted alike."""
    pairs, parent = index.pairs, int(index.pairs.parent[pair])
    if index.rows["state"][row] != State.REORDERED or parent == NONE:
        return False
    error, ancestors = float(index.rows["relative_error"][row]), pairs.ancestors_of(pair)
    if _any_agrees(index, ancestors, within=error / 1000):
        return True
    # Half precision may hide a fault's effect, so there something must have undone the order.
    users = [int(index.rows["pair"][use]) for use in _next_uses(index, row)]
    is_matched = (
        np.count_nonzero(index.output_states[index.children[parent]] == State.REORDERED) > 1
    )
    return _any_agrees(index, ancestors if is_matched else users, within=error / 20)


def _is_absorbed(index: RowIndex, pair: int, row: int) -> bool:
    rows, pairs = index.rows, index.pairs
    is_result = index.reference.index.is_outermost[pairs.reference[pair]]
    is_result &= index.candidate.index.is_outermost[pairs.candidate[pair]]
    if rows["state"][row] == State.REORDERED and not is_result:
        return True
    error = float(errors_of(rows[row : row + 1])[0])
    if error < _GROSS:
        return False
    uses = _next_uses(index, row)
    if any(rows["state"][use] == State.AGREES for use in uses):
        return True
    if not index.is_layer[pair] and _is_undone_next(index, pair, error):
        return True
    # A norm hides a wrong scale from its own output, but not from the residual around it.
    is_rescaled = rows["cosine"][row] > 0.999
    near = [] if is_rescaled else [rows["pair"][use] for use in uses]
    if _any_agrees(
        index, [user for user in near if _is_other_layer(index, user)], within=error / 5
    ):
        return True
    if pairs.parent[pair] != NONE and _ends_in_agreement(index, pairs.parent[pair]):
        near.append(pairs.parent[pair])
    # A small effect must not excuse the same class with other weights.
    is_strict = pairs.same_code[pair] and index.is_layer[pair] and not is_rescaled
    if _any_agrees(index, near, within=error / (1000 if is_strict else 20)):
        return True
    return _any_agrees(index, pairs.ancestors_of(pair), within=error / 1000)


def _next_uses(index: RowIndex, row: int) -> list[int]:
    """The row where each side's tensor is next given to a module, if it is."""
    uses = (index.sightings(index.values[side][row], Role.INPUT, side) for side in (0, 1))
    return [use for rows in uses for use in rows[rows > row][:1].tolist()]


def _is_undone_next(index: RowIndex, pair: int, error: float) -> bool:
    """Whether the next layer's inputs agree, as when only one wrapper includes an activation."""
    position = np.searchsorted(index.layer_starts, index.exits[pair])
    if position == len(index.layers):
        return _any_agrees(index, index.pairs.ancestors_of(pair), within=error / 5)
    row = index.main_input(index.layers[position])
    if row == NONE or index.rows["state"][row] != State.AGREES:
        return False
    # A parallel branch starts from a value that was there before.
    origin = index.rows[index.by_value[0][index.values[0][row]][0]]
    seen_at = (index.exits if origin["role"] == Role.OUTPUT else index.enters)[origin["pair"]]
    return bool(seen_at > index.enters[pair] and index.rows["relative_error"][row] < error / 5)


def _is_other_layer(index: RowIndex, pair: int) -> bool:
    """Whether they are layers of two classes, as a batch norm and the identity in its place."""
    return not (index.pairs.same_code[pair] or len(index.children[pair]))


def _ends_in_agreement(index: RowIndex, pair: int) -> bool:
    children = index.children[pair]
    return index.agrees(children[~index.pairs.is_inner_op[children]][-1])


def _any_agrees(index: RowIndex, pairs: list[int], within: float) -> bool:
    return any(index.agrees(pair) and index.errors[pair] < within for pair in pairs)


# Following a difference back through the forward pass


def _origin_of(index: RowIndex, pair: int) -> Culprit:
    if index.one_crashed[pair]:
        culprit = Culprit("crash", pair, NONE)
    else:
        culprit = Culprit("output", pair, index.differing(pair, Role.OUTPUT)[0])
    while (row := _harmful_input(index, culprit.pair)) != NONE:
        made = _same_tensors(index, row, Role.OUTPUT)
        parent = int(index.pairs.parent[culprit.pair])
        if len(made) and made[0] < row:
            culprit = Culprit("output", int(index.rows["pair"][made[0]]), int(made[0]))
        elif parent == NONE:
            return Culprit("input", culprit.pair, row)
        else:
            culprit = Culprit("output", parent, row, before=culprit.pair)
    return _at_model_input(index, culprit.pair) or _at_earliest_child(index, culprit)


def _same_tensors(index: RowIndex, row: int, role: Role) -> Column:
    """The rows with a role that hold the same two values as this one."""
    ours, theirs = index.values
    rows = index.sightings(ours[row], role)
    return np.extract(theirs[rows] == theirs[row], rows)


def _harmful_input(index: RowIndex, pair: int) -> int:
    """The row of an input that differs, unless it is known to do no harm."""
    for row in index.differing(pair, Role.INPUT):
        if index.is_main_input(row):
            first_child = index.children[pair][:1]
            is_harmless = any(
                index.main_input_state(child) == State.AGREES for child in first_child
            )
        else:
            users = index.rows["pair"][_same_tensors(index, row, Role.INPUT)]
            earlier = users[index.exits[users] < index.enters[pair]]
            is_harmless = bool((index.output_states[earlier] == State.AGREES).any())
        if not is_harmless:
            return row
    return NONE


def _at_model_input(index: RowIndex, pair: int) -> Culprit | None:
    """An input can reach a call's own code unseen, as a mask that one side leaves out does."""
    if not len(index.children[pair]):
        return None
    root = index.pairs.root_of(pair)
    row = _harmful_input(index, root)
    return None if row == NONE else Culprit("input", root, row)


def _at_earliest_child(index: RowIndex, culprit: Culprit) -> Culprit:
    """A child such as a norm may have been given the difference, and have hidden it."""
    children, pairs = index.children[culprit.pair], index.pairs
    for child in children[children < culprit.before].tolist():
        may_hide = index.agrees(child) and pairs.same_code[child] and not pairs.is_inner_op[child]
        if may_hide and index.main_input_state(child) == State.DIFFERS:
            return culprit._replace(row=index.main_input(child), before=child)
    return culprit


# The first gradient that differs


def _first_in_backward(index: RowIndex) -> Culprit | None:
    rows, pair = index.rows, index.rows["pair"]
    # Where the values differ in form, so do their gradients.
    is_sound = (index.output_states <= State.AGREES) & ~index.pairs.is_inner_op
    gradients = np.flatnonzero((rows["role"] == Role.GRAD) & is_sound[pair])
    states = rows["state"][gradients]
    if not (states > State.AGREES).any():
        return None
    slots = rows["reference"][gradients], rows["candidate"][gradients]
    of_output = is_of_output(index.reference, index.candidate, *slots)
    # Other code, or inputs in another order, may go with weights in another order.
    keeps_order = (index.pairs.same_code & (index.input_states <= State.AGREES))[pair[gradients]]
    differs = (states == State.DIFFERS) | (states == State.REORDERED) & (of_output | keeps_order)
    if (~of_output).any() and not (differs & ~of_output).any():
        differs &= index.in_same_code[pair[gradients]] & (rows["basis"][gradients] != Basis.NONE)
    if not differs.any():
        return None
    steps = index.reference.steps[index.pairs.reference[pair[gradients]]]
    differs &= steps == steps[differs][0]
    # A weight's gradient sums over all its uses, so an output's tells the place better.
    for row in gradients[differs & of_output].tolist():
        users = _users_of_output(index, row)
        # A hidden state that a model also returns gets its turn at the layer that made it.
        is_inside = (users > pair[row]) & (index.exits[users] < index.exits[pair[row]])
        if not is_inside.any():
            return _maker_of_gradient(index, row, users)
    row = int(gradients[differs][0])
    return Culprit("gradient", int(pair[row]), row)


def _users_of_output(index: RowIndex, row: int) -> Column:
    """The pairs that were given the output whose gradient this is."""
    position = int(index.rows["reference"][row] == NONE)
    side = (index.reference, index.candidate)[position]
    output = side.values[side.gradient_of[index.rows[side.label][row]]]
    users = index.rows["pair"][index.sightings(output, Role.INPUT, position)]
    return np.unique(users[~index.reference.passes_through[index.pairs.reference[users]]])


def _maker_of_gradient(index: RowIndex, row: int, users: Column) -> Culprit:
    """An output's gradient is made by the backward pass of whatever used that output."""
    pair, pairs = int(index.rows["pair"][row]), index.pairs
    users = users[index.enters[users] > index.exits[pair]]
    chain = [int(pairs.parent[pair])]
    while len(inner := users[pairs.parent[users] == chain[-1]]) == 1:
        chain.append(int(inner[0]))
    # The same code with the same values has the same backward pass.
    changed = [link for link in chain if link != NONE and not pairs.same_code[link]]
    if not changed and (cut_off := _layer_cut_off(index, row)) is not None:
        return cut_off
    maker = (changed or chain)[-1]
    return Culprit("loss", pair, row) if maker == NONE else Culprit("gradient", maker, row)


def _layer_cut_off(index: RowIndex, row: int) -> Culprit | None:
    """If this gradient is missing, the last layer with weights that gets none."""
    rows = index.rows[row:]
    is_missing = (rows["reference"] == NONE) | (rows["candidate"] == NONE)
    is_cut_off = is_missing & (rows["state"] == State.DIFFERS) & index.is_layer[rows["pair"]]
    if not (is_missing[0] and is_cut_off.any()):
        return None
    first = int(is_cut_off.argmax())
    return Culprit("gradient", int(rows["pair"][first]), row + first)
