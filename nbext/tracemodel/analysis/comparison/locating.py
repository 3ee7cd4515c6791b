"""Follows the first difference that matters back to the call that made it."""

from __future__ import annotations

import numpy as np

from tracemodel.analysis.comparison.rows import Culprit, Pairs, State, Status
from tracemodel.analysis.comparison.side import Side
from tracemodel.analysis.subtrees import Numbers
from tracemodel.log.index import Groups
from tracemodel.log.rows import NONE, Role

_GROSS = 1e-3
"""Another way to represent a value differs by more than this. A subtle fault does not."""


class Locator:
    def __init__(self, reference: Side, candidate: Side, pairs: Pairs, rows: Numbers) -> None:
        self._reference, self._candidate, self._pairs, self._rows = (
            reference,
            candidate,
            pairs,
            rows,
        )
        self._enters, self._exits = (
            reference.enters[pairs.reference],
            reference.exits[pairs.reference],
        )
        self._by_pair, self._children = Groups(rows["pair"]), Groups(pairs.parent)
        self._values = reference.values[rows["reference"]], candidate.values[rows["candidate"]]
        self._by_value = Groups(self._values[0]), Groups(self._values[1])
        self._is_inner = reference.is_op[pairs.reference] & (pairs.parent != NONE)
        self._is_layer = (reference.is_leaf & (reference.own_weights > 0))[pairs.reference]
        self._layers = np.flatnonzero(self._is_layer)
        self._layer_starts = self._enters[self._layers]
        # The extra cell is for `NONE`: no code surrounds the outermost calls.
        self._is_twin = pairs.same_code & np.append(pairs.same_code, True)[pairs.parent]
        self._crashed = reference.crashed[pairs.reference] != candidate.crashed[pairs.candidate]
        is_output = rows["role"] == Role.OUTPUT
        self._outputs = self._worst(is_output, rows["state"])
        self.errors = self._worst(is_output, _errors(rows))
        """By pair: the largest relative error of an output, or NaN."""
        self.statuses = self._statuses()
        self.culprit = self._first()

    def _worst(self, chosen: Numbers, cells: Numbers) -> Numbers:
        worst = np.full(len(self._pairs), np.nan if cells.dtype.kind == "f" else 0, cells.dtype)
        np.fmax.at(worst, self._rows["pair"][chosen], cells[chosen])
        return worst

    def _statuses(self) -> Numbers:
        differs = (self._outputs >= State.REORDERED) | self._crashed
        inputs = self._worst(self._rows["role"] == Role.INPUT, self._rows["state"])
        holds_one = np.isin(np.arange(len(differs)), self._pairs.parent[differs])
        cases = [differs & ((inputs >= State.REORDERED) | holds_one), differs, self._outputs > 0]
        return np.select(cases, [Status.INHERITS, Status.DIVERGES, Status.AGREES]).astype(np.uint8)

    def _first(self) -> Culprit | None:
        forward, backward = self._first_forward(), self._first_gradient()
        if forward is not None and backward is not None:
            steps = self._reference.steps[self._pairs.reference[[forward.pair, backward.pair]]]
            forward = forward if steps[0] <= steps[1] else None
        culprit = forward or backward
        if culprit is not None and culprit.kind not in ("input", "loss"):
            self.statuses[culprit.pair] = Status.DIVERGES
        return culprit

    def _first_forward(self) -> Culprit | None:
        suspects = np.flatnonzero((self.statuses >= Status.INHERITS) & ~self._is_inner)
        for pair in suspects[np.argsort(self._exits[suspects])].tolist():
            if self._crashed[pair] or not self._is_harmless(pair):
                return self._with_operator(self._trace_back(pair))
            self.statuses[pair] = Status.HARMLESS
        return None

    def _differing(self, pair: int, role: Role) -> list[int]:
        rows = self._by_pair[pair]
        is_wanted = (self._rows["role"][rows] == role) & (self._rows["state"][rows] > State.AGREES)
        differing: list[int] = rows[is_wanted].tolist()
        return differing

    def _sightings(self, value: int, role: Role, side: int = 0) -> Numbers:
        """The rows of modules that hold a value of one side, in order."""
        rows = self._by_value[side][value]
        is_wanted = (self._rows["role"][rows] == role) & ~self._is_inner[self._rows["pair"][rows]]
        return np.extract(is_wanted, rows)

    def _is_harmless(self, pair: int) -> bool:
        """Whether other code merely represents a value, or divides up the work, in another way."""
        if self._is_twin[pair] or self._is_final(pair):
            return False
        return all(self._is_absorbed(pair, row) for row in self._differing(pair, Role.OUTPUT))

    def _is_final(self, pair: int) -> bool:
        reference, call = self._reference, self._pairs.reference[pair]
        return bool(self._pairs.parent[pair] == NONE and not reference.log.site_of(call).path)

    def _is_absorbed(self, pair: int, row: int) -> bool:
        cells = self._rows[row]
        if cells["state"] == State.REORDERED:
            return True
        error = float(_errors(self._rows[row : row + 1])[0])
        if error < _GROSS:
            return False
        users = [self._next_use(row, side) for side in (0, 1)]
        if any(user != NONE and self._rows["state"][user] == State.AGREES for user in users):
            return True
        if not self._is_layer[pair] and self._is_undone_next(pair, error):
            return True
        # A norm hides a wrong scale from its own output, but not from the residual around it.
        is_rescaled = cells["cosine"] > 0.999
        near = [] if is_rescaled else [self._rows["pair"][one] for one in users if one != NONE]
        if self._any_agrees([one for one in near if self._is_other_layer(one)], within=error / 5):
            return True
        parent = self._pairs.parent[pair]
        if parent != NONE and self._ends_in_agreement(parent):
            near.append(parent)
        # A small effect must not excuse the same class with other weights.
        is_strict = self._pairs.same_code[pair] and self._is_layer[pair] and not is_rescaled
        if self._any_agrees(near, within=error / (1000 if is_strict else 20)):
            return True
        return self._any_agrees(self._around(pair), within=error / 1000)

    def _is_undone_next(self, pair: int, error: float) -> bool:
        """As when one side's wrapper ends before an activation, and the other's after it."""
        position = np.searchsorted(self._layer_starts, self._exits[pair])
        if position == len(self._layers):
            return self._any_agrees(self._around(pair), within=error / 5)
        row = self._main_row(self._layers[position])
        if row == NONE or self._rows["state"][row] != State.AGREES:
            return False
        # A parallel branch starts from a value that was there before.
        origin = self._rows[self._by_value[0][self._values[0][row]][0]]
        seen_at = (self._exits if origin["role"] == Role.OUTPUT else self._enters)[origin["pair"]]
        return bool(seen_at > self._enters[pair] and self._rows["relative_error"][row] < error / 5)

    def _around(self, pair: int) -> list[int]:
        """From the pair's parent out to its root."""
        around = []
        while (pair := int(self._pairs.parent[pair])) != NONE:
            around.append(pair)
        return around

    def _is_other_layer(self, pair: int) -> bool:
        """As a batch norm against the identity that stands for it once it is folded away."""
        return not (self._pairs.same_code[pair] or len(self._children[pair]))

    def _ends_in_agreement(self, pair: int) -> bool:
        children = self._children[pair]
        return bool(self._outputs[children[~self._is_inner[children]][-1]] == State.AGREES)

    def _any_agrees(self, pairs: list[int], within: float) -> bool:
        return any(
            self._outputs[one] == State.AGREES and self.errors[one] < within for one in pairs
        )

    def _next_use(self, row: int, side: int) -> int:
        uses = self._sightings(self._values[side][row], Role.INPUT, side)
        return int(next(iter(uses[uses > row]), NONE))

    def _trace_back(self, pair: int) -> Culprit:
        if self._crashed[pair]:
            culprit = Culprit("crash", pair, NONE)
        else:
            culprit = Culprit("output", pair, self._differing(pair, Role.OUTPUT)[0])
        while (row := self._tainted_input(culprit.pair)) != NONE:
            made = self._sightings(self._values[0][row], Role.OUTPUT)
            made = made[(made < row) & (self._values[1][made] == self._values[1][row])]
            parent = int(self._pairs.parent[culprit.pair])
            if len(made):
                culprit = Culprit("output", int(self._rows["pair"][made[0]]), int(made[0]))
            elif parent == NONE:
                return Culprit("input", culprit.pair, row)
            else:
                culprit = Culprit("output", parent, row, before=culprit.pair)
        return self._at_model_input(culprit.pair) or self._at_earliest_child(culprit)

    def _at_model_input(self, pair: int) -> Culprit | None:
        """An input can reach a call's own code unseen, as a mask that one side leaves out does."""
        if not len(self._children[pair]):
            return None
        pair = [pair, *self._around(pair)][-1]
        row = self._tainted_input(pair)
        return None if row == NONE else Culprit("input", pair, row)

    def _tainted_input(self, pair: int) -> int:
        """An input that differs, unless it is known to do no harm."""
        for row in self._differing(pair, Role.INPUT):
            uses = self._sightings(self._values[0][row], Role.INPUT)
            users = self._rows["pair"][uses[self._values[1][uses] == self._values[1][row]]]
            users = users[self._exits[users] < self._enters[pair]]
            if self._is_main(row):
                first_child = self._children[pair][:1]
                if not any(self._main_state(child) == State.AGREES for child in first_child):
                    return row
            elif not (self._outputs[users] == State.AGREES).any():
                return row
        return NONE

    def _is_main(self, row: int) -> bool:
        call = self._pairs.reference[self._rows["pair"][row]]
        return bool(self._values[0][row] == self._reference.main_inputs[call])

    def _main_row(self, pair: int) -> int:
        rows = self._by_pair[pair]
        inputs = rows[self._rows["role"][rows] == Role.INPUT].tolist()
        return int(next(filter(self._is_main, inputs), NONE))

    def _main_state(self, pair: int) -> int:
        row = self._main_row(pair)
        return State.UNKNOWN if row == NONE else int(self._rows["state"][row])

    def _at_earliest_child(self, culprit: Culprit) -> Culprit:
        """A child such as a norm may have been given the difference, and have hidden it."""
        children = self._children[culprit.pair]
        for child in children[children < culprit.before].tolist():
            is_hider = self._outputs[child] == State.AGREES and self._pairs.same_code[child]
            if is_hider and not self._is_inner[child] and self._main_state(child) == State.DIFFERS:
                return culprit._replace(row=self._main_row(child), before=child)
        return culprit

    def _with_operator(self, culprit: Culprit) -> Culprit:
        """Operators only narrow down a module's divergence: many are too sensitive to judge."""
        children = self._children[culprit.pair]
        if culprit.kind == "input" or len(children) < 2:
            return culprit
        earlier = children if culprit.before == NONE else children[children < culprit.before]
        guilty = earlier[self._is_inner[earlier] & (self.statuses[earlier] >= Status.INHERITS)]
        is_first = len(guilty) and self.statuses[guilty[0]] == Status.DIVERGES
        return culprit._replace(operator=int(guilty[0])) if is_first else culprit

    def _first_gradient(self) -> Culprit | None:
        rows, pair = self._rows, self._rows["pair"]
        # Where the values differ in form, so do their gradients.
        is_sound = (self._outputs[pair] <= State.AGREES) & ~self._is_inner[pair]
        gradients = np.flatnonzero((rows["role"] == Role.GRAD) & is_sound)
        of_output = (
            gradient_sources(self._reference, self._candidate, rows[gradients]) == Role.OUTPUT
        )
        differs = rows["state"][gradients] == State.DIFFERS
        if (~of_output).any() and not (differs & ~of_output).any():
            differs &= self._is_twin[pair[gradients]] & (rows["basis"][gradients] != 0)
        if not differs.any():
            return None
        steps = self._reference.steps[self._pairs.reference[pair[gradients]]]
        differs &= steps == steps[differs][0]
        # A weight's gradient sums over all its uses, so an output's tells the place better.
        for row in gradients[differs & of_output].tolist():
            users = self._users_of_source(row)
            # A hidden state that a model also returns gets its turn at the layer that made it.
            is_inside = (users > pair[row]) & (self._exits[users] < self._exits[pair[row]])
            if not is_inside.any():
                return self._source_of_gradient(row, users)
        row = int(gradients[differs][0])
        return Culprit("gradient", int(pair[row]), row)

    def _users_of_source(self, row: int) -> Numbers:
        """The pairs that were given the output whose gradient this is."""
        side = int(self._rows["reference"][row] == NONE)
        owner = (self._reference, self._candidate)[side]
        source = owner.gradient_of[self._rows[("reference", "candidate")[side]][row]]
        users = self._rows["pair"][self._sightings(owner.values[source], Role.INPUT, side)]
        return np.unique(users[~self._reference.passes_through[self._pairs.reference[users]]])

    def _source_of_gradient(self, row: int, users: Numbers) -> Culprit:
        """An output's gradient is made by the backward pass of whatever used that output."""
        pair = int(self._rows["pair"][row])
        users = users[self._enters[users] > self._exits[pair]]
        chain = [int(self._pairs.parent[pair])]
        while len(inner := users[self._pairs.parent[users] == chain[-1]]) == 1:
            chain.append(int(inner[0]))
        # The same code with the same values has the same backward pass.
        changed = [one for one in chain if one != NONE and not self._pairs.same_code[one]]
        source = (changed or chain)[-1]
        if not changed and (cut_off := self._layer_cut_off(row)) is not None:
            return cut_off
        if source == NONE:
            return Culprit("loss", pair, row)
        return Culprit("gradient", source, row)

    def _layer_cut_off(self, row: int) -> Culprit | None:
        """If this gradient is missing, the last layer with weights that gets none."""
        rows = self._rows[row:]
        is_missing = (rows["reference"] == NONE) | (rows["candidate"] == NONE)
        is_cut_off = is_missing & (rows["state"] == State.DIFFERS) & self._is_layer[rows["pair"]]
        if not (is_missing[0] and is_cut_off.any()):
            return None
        first = int(is_cut_off.argmax())
        return Culprit("gradient", int(rows["pair"][first]), row + first)


def _errors(rows: Numbers) -> Numbers:
    """Infinite where tensors differ in a way that no relative error shows, such as their shape."""
    errors = rows["relative_error"]
    is_unmeasured = (rows["state"] == State.DIFFERS) & ~(errors > 0)
    return np.where(is_unmeasured, np.inf, errors)


def gradient_sources(reference: Side, candidate: Side, rows: Numbers) -> Numbers:
    """For rows of gradients, the role of the tensor that each is the gradient of."""
    ours, theirs = (
        side.roles[side.gradient_of[rows[name]]]
        for side, name in ((reference, "reference"), (candidate, "candidate"))
    )
    roles: Numbers = np.where(rows["reference"] == NONE, theirs, ours)
    return roles
