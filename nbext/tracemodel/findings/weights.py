"""Weights that get gradients and do not learn, and weights that change although they should not."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from tracemodel import torch_private
from tracemodel.findings.alarms import (
    ENOUGH,
    Alarm,
    LoopDetector,
    groups_of,
    listed,
    typed,
    was_trained,
    weights_in,
)
from tracemodel.log.log import Log
from tracemodel.log.loop import Iteration, Layer, Optimizer, Update, Weight
from tracemodel.log.schema import NONE
from tracemodel.log.wording import number

_LONG_IDLE = 20
_MANY_UPDATES = 10
_MOSTLY_LOST = 0.2
_FAINT = 0.01
"""A gradient so far below the others is rounding noise, as that of a bias before a BatchNorm."""
_MISSPELLED = ("requires_grad_", "require_grad", "requires_grads", "require_grads", "required_grad")


def _is_training(layer: Layer | None) -> bool:
    return layer is None or bool(getattr(layer.reference(), "training", True))


def _root_of(layer: Layer) -> Layer:
    return layer if layer.parent is None or not layer.path else _root_of(layer.parent)


class OutsiderDetector(LoopDetector):
    """Weights that get gradients, and that neither an optimizer nor anything else changes.

    That is also how a backbone or a teacher can be left alone. One in eval mode, or one that was
    trained before, is taken to be meant.
    """

    def __init__(self, log: Log) -> None:
        super().__init__(log)
        self._reached: Counter[Weight] = Counter()

    def feed(self, iteration: Iteration) -> None:
        self.settle(self._reached)
        if not iteration.updates:
            self._count_passes(iteration)
            self._judge(iteration, is_stale=False)
            return
        own = [pair for u in iteration.updates if u.optimizer for pair in u.readings.items()]
        learning = {weight for weight, reading in own if reading.has_grad}
        # Where only an image or a latent is optimized, the model is a part of the loss.
        if not own or (learning and all(weight.layer is None for weight in learning)):
            self.alarms.pop("no_optimizer", None)
            return
        is_stale = any(w.layer is None and w.requires_grad and w not in learning for w, _ in own)
        for weight in {w: None for backward in iteration.passes for w in backward.reached}:
            is_left = weight.attribute and not (weight.optimizer and weight.optimizer.steps)
            reading = iteration.readings.get(weight)
            # FSDP registers a gathered copy for the pass, and takes it out again before the update.
            is_pushed = not weight.is_registered if reading is None else reading.grad_norm != 0
            if is_left and is_pushed and (is_stale or _is_training(weight.layer)):
                self._reached[weight] += 1
        self._judge(iteration, is_stale)

    def _count_passes(self, iteration: Iteration) -> None:
        """For a loop in which nothing steps. An attack or a saliency map wants other gradients."""
        for backward in iteration.passes:
            if backward.began_afresh and all(weight.is_registered for weight in backward.reached):
                held = (w for w in backward.reached if w.optimizer and w.optimizer.was_fresh)
                self._reached.update(weight for weight in held if _is_training(weight.layer))

    def _judge(self, iteration: Iteration, is_stale: bool) -> None:
        suspects = [weight for weight in self._reached if self._is_suspect(weight)]
        hidden = [weight for weight in suspects if _is_unregistered(weight)]
        by_model: dict[object, list[Weight]] = defaultdict(list)
        for weight in (weight for weight in suspects if not _is_unregistered(weight)):
            by_model[weight.layer and weight.layer.model].append(weight)
        others = [
            weight
            for group in by_model.values()
            if is_stale or group[0].optimizer or not was_trained(iteration, group)
            for weight in group
        ]
        for kind, weights in (("unregistered", hidden), ("no_optimizer", others)):
            if not weights:
                self.alarms.pop(kind, None)
            elif kind not in self.alarms or set(self.alarms[kind].weights) != set(weights):
                self.alarms[kind] = self._alarm(kind, _in_order(iteration, weights), is_stale)

    def _is_suspect(self, weight: Weight) -> bool:
        if weight.has_moved or weight.is_input or (weight.optimizer and weight.optimizer.steps):
            return False
        if weight.layer is not None and not weight.is_registered and self._holds_inputs(weight):
            return False
        # An optimizer may be waiting for its turn, as a discriminator's does.
        least = ENOUGH if weight.optimizer is None else _LONG_IDLE
        return self._reached[weight] >= least and weight.requires_grad

    def _holds_inputs(self, weight: Weight) -> bool:
        """A physics-informed model keeps its coordinates, and differentiates by some of them."""
        return any(other.is_input and other.layer is weight.layer for other in self._reached)

    def _alarm(self, kind: str, weights: list[Weight], is_stale: bool) -> Alarm:
        groups, layer = groups_of(weights), weights[0].layer
        idle = next((weight.optimizer for weight in weights if weight.optimizer), None)

        def words() -> list[str]:
            if kind == "unregistered":
                return _unregistered_words(groups)
            names = listed(weight.name for weight in weights)
            if len(weights) > 4:
                names = f"The weights of {listed(map(typed, groups))}"
            gets, changes, it = (
                ("get", "change", "them") if len(weights) > 1 else ("gets", "changes", "it")
            )
            if idle is not None:
                return [
                    f"{names} {gets} gradients and never {changes}: the optimizer that holds {it}, "
                    f"{idle.name}, never steps. Call {idle.method('step')}."
                ]
            mend = (
                "The optimizer holds other weights that the model does not use: make it after the "
                "model is complete."
                if is_stale
                else f"Give {it} to the optimizer, or freeze {it} with requires_grad_(False)."
            )
            return [
                f"{names} {gets} gradients and never {changes}: no optimizer holds {it}. {mend}"
            ]

        root = None if layer is None else _root_of(layer)
        call = self.call_of(layer if root is None or not root.held_as else root)
        return Alarm(kind, 0, call, words, weights)


def _is_unregistered(weight: Weight) -> bool:
    layer = weight.layer
    return layer is not None and (not weight.is_registered or bool(_root_of(layer).held_as))


def _in_order(iteration: Iteration, weights: list[Weight]) -> list[Weight]:
    """As the models list them."""
    places = {weight: place for place, weight in enumerate(iteration.readings)}
    return sorted(weights, key=lambda weight: places.get(weight, len(places)))


def _unregistered_words(groups: list[Layer | Weight]) -> list[str]:
    layers = [_root_of(group) for group in groups if isinstance(group, Layer)]
    if not layers or layers[0].parent is None:
        names, first = listed(group.name for group in groups), groups[0]
        mend = "Make it an nn.Parameter, or call register_parameter()."
        if isinstance(first, Weight) and first.is_parameter:
            mend = (
                "Use nn.ParameterList for a list, and call to() or any other operator inside "
                "nn.Parameter(), not on it."
            )
        fault = (
            "get gradients and never change: they are not registered as parameters"
            if len(groups) > 1
            else "gets gradients and never changes: it is not registered as a parameter"
        )
        it = "them" if len(groups) > 1 else "it"
        return [f"{names} {fault}, so parameters() does not give {it} to the optimizer. {mend}"]
    owner = layers[0].parent
    places = listed(f"{layer.parent.name}.{layer.held_as}" for layer in layers if layer.parent)
    kinds = listed(layer.type for layer in layers)
    return [
        f"The {kinds} layers at {places} run and get gradients, but are not in "
        f"{owner.name}.parameters(), so no optimizer holds them. A plain list or dict does not "
        "register a layer: use nn.ModuleList or nn.ModuleDict."
    ]


class MadeAnewDetector(LoopDetector):
    """Weights that one line makes in every iteration, beside others that are trained."""

    def __init__(self, log: Log) -> None:
        super().__init__(log)
        self._streaks: dict[object, list[Weight]] = {}

    def feed(self, iteration: Iteration) -> None:
        found: dict[object, tuple[Weight, int]] = {}
        for backward in (used for update in iteration.updates for used in update.used):
            for weight, call in backward.fresh.items():
                if weight.optimizer is None and not weight.has_moved and call != NONE:
                    found.setdefault(self.log.calls[call].stack, (weight, call))
        self._streaks = {
            key: [*self._streaks.get(key, ())[-ENOUGH:], found[key][0]] for key in found
        }
        for key, (_, call) in found.items():
            earlier = self._streaks[key][:-1]
            # A layer that is only new, as in a growing model, is used again.
            is_fleeting = not any(w in p.reached for w in earlier for p in iteration.passes)
            # A fixed filter, such as Sobel's, is often put in a convolution on the spot.
            norms = {weight.first_norm for weight in self._streaks[key][1:]}
            is_filter = len(found[key][0].shape) > 2 and len(norms) == 1
            if len(earlier) + 1 >= ENOUGH and is_fleeting and not (is_filter or self.alarms):
                self.alarms[key] = self._alarm(iteration, found[key][0], call)

    def _alarm(self, iteration: Iteration, weight: Weight, call: int) -> Alarm:
        log, site = self.log, self.log.site_of(call)
        while site.kind == "op" and log.calls[call].parent != NONE:
            call = log.calls[call].parent
            site = log.site_of(call)
        is_layer = site.qualified_name.startswith("torch.nn.") or weight.is_registered
        maker = self.namer(log.calls[call].parent if is_layer else call, "the loop")
        what = f"A {site.type}" if is_layer else f"A parameter of shape {list(weight.shape)}"
        line = self.line("Called at", log.calls[call].stack) if is_layer else []

        def words() -> list[str]:
            return [
                f"{what} is made anew in each forward pass of {maker()}, so it has new "
                "weights every time, which no optimizer holds. Make it once, in __init__.",
                *line,
            ]

        return Alarm("made_anew", iteration.number, call, words)


@dataclass(slots=True)
class _Progress:
    updates: int = 0
    best_share: float = 0.0
    """Of the elements in half precision, the largest share that one update changed."""
    rate: float = math.inf


class RoundingDetector(LoopDetector):
    """Updates that are smaller than the gap between two numbers of the weight's dtype."""

    def __init__(self, log: Log) -> None:
        super().__init__(log)
        self._progress: dict[str, _Progress] = {}
        self._pushed: Counter[Weight] = Counter()

    def feed(self, iteration: Iteration) -> None:
        self.settle(self._pushed)
        for update in iteration.updates:
            optimizer, rate = update.optimizer, min(update.rates, default=0)
            # Other optimizers may round at random, or carry the remainder in their state.
            if optimizer is None or not optimizer.is_torchs or update.skipped:
                continue
            if not (rate > 0 and update.grad_norm > 0):
                continue
            if update.is_first and optimizer.replaces is None:
                self._progress.pop(optimizer.name, None)
            progress = self._progress.setdefault(optimizer.name, _Progress())
            # A rate that rises is in its warm-up.
            progress.updates = 0 if rate > progress.rate else progress.updates + 1
            progress.rate, share = rate, _share_moved(update)
            progress.best_share = max(progress.best_share, 1 if math.isnan(share) else share)
            stuck = self._stuck(update)
            is_mostly_lost = progress.best_share < _MOSTLY_LOST
            if progress.updates < _MANY_UPDATES / 2 or not (stuck or is_mostly_lost):
                self.alarms.pop(optimizer.name, None)
                continue
            if is_mostly_lost:
                stuck = [w for w, reading in update.readings.items() if reading.share_moved >= 0]
            known = self.alarms.get(optimizer.name)
            if known is None or len(known.weights) != len(stuck):
                share = progress.best_share if is_mostly_lost else 0
                self.alarms[optimizer.name] = self._alarm(optimizer, stuck, share, rate)

    def _stuck(self, update: Update) -> list[Weight]:
        usual = update.grad_norm / math.sqrt(sum(weight.numel for weight in update.readings))
        stuck = []
        for weight, reading in update.readings.items():
            if not weight.has_moved and reading.change == 0:
                self._pushed[weight] += reading.grad_norm > _FAINT * usual * math.sqrt(weight.numel)
                stuck += [weight] if self._pushed[weight] >= _MANY_UPDATES else []
        return stuck

    def _alarm(
        self, optimizer: Optimizer, weights: list[Weight], share: float, rate: float
    ) -> Alarm:
        dtype, groups = weights[0].dtype, groups_of(weights)
        extent = (
            f"a step changes at most {share:.0%} of their elements"
            if share >= 0.005
            else "they get gradients and do not change"
        )
        mend = (
            "Raise the learning rate."
            if dtype in ("float32", "float64")
            else "Keep the weights in float32, and use autocast for the arithmetic."
        )

        def words() -> list[str]:
            return [
                f"The updates of {listed(map(typed, groups))} are lost to rounding in {dtype}: "
                f"{extent}. {mend}",
                f"At a learning rate of {number(rate)}, the steps of {optimizer.name} are smaller "
                f"than the gap between two {dtype} numbers of their size.",
            ]

        return Alarm("lost_update", 0, self.call_of(weights[0].layer), words, weights)


def _share_moved(update: Update) -> float:
    shares = [(w.numel, r.share_moved) for w, r in update.readings.items() if r.share_moved >= 0]
    total = sum(size for size, _ in shares)
    return sum(size * share for size, share in shares) / total if total else math.nan


class FreezingDetector(LoopDetector):
    """Freezing that does not take effect, or leaves the running statistics to change."""

    def __init__(self, log: Log) -> None:
        super().__init__(log)
        self._iterations = 0
        self._active: Counter[tuple[object, str]] = Counter()
        """By model and path: in how many iterations the layer ran in training mode."""

    def feed(self, iteration: Iteration) -> None:
        if not any(update.optimizer for update in iteration.updates):
            return
        self._iterations = seen = self._iterations + 1
        if any(not reading.requires_grad for reading in iteration.readings.values()):
            self._active.update(
                {(f.model, path) for f in iteration.forwards for path, _ in f.modes.training}
            )
        # These faults are there from the start, so ever rarer looks suffice.
        if seen & (seen - 1) == 0 or seen == ENOUGH:
            layers = [layer for model in iteration.models for layer in model.within()]
            if "flag" not in self.alarms and (
                flagged := next(filter(_is_misflagged, layers), None)
            ):
                self.alarms["flag"] = self._misflagged(flagged)
            if "flag" not in self.alarms and (flags := _misspelled_flags(layers)):
                self.alarms["flag"] = self._misspelled(flags)
            if "statistics" not in self.alarms and (norms := self._drifting(layers)):
                self.alarms["statistics"] = self._statistics(norms)
        # A teacher that follows its student is not frozen.
        alarm = self.alarms.get("statistics")
        if alarm is not None and any(weight.has_moved for weight in alarm.weights):
            del self.alarms["statistics"]

    def _drifting(self, layers: list[Layer]) -> list[Layer]:
        found, earlier = [], None
        for layer in layers:
            module = layer.reference()
            is_active = self._active[layer.model, layer.path] >= ENOUGH and layer.calls
            if isinstance(module, torch_private.NORMS_WITH_STATISTICS):
                # A norm whose own scale is fixed, after a layer that learns, must keep up with it.
                is_frozen = _are_frozen(layer.weights) and (earlier is None or _are_frozen(earlier))
                found += [layer] if is_active and is_frozen and module.momentum != 0 else []
            elif layer.weights:
                earlier = layer.weights
        return found

    def _statistics(self, norms: list[Layer]) -> Alarm:
        def words() -> list[str]:
            return [
                f"The running statistics of {listed(map(typed, norms))} keep changing, although "
                "the weights are frozen: requires_grad does not stop that. Call eval() on the "
                "frozen part after every train()."
            ]

        weights = [weight for norm in norms for weight in norm.weights]
        return Alarm("frozen_statistics", 0, self.call_of(norms[0]), words, weights)

    def _misflagged(self, layer: Layer) -> Alarm:
        name, wanted = _flag_of(layer) or ("", False)
        effect = "are not frozen, and change" if not wanted else "stay frozen"

        def words() -> list[str]:
            return [
                f"{name} = {wanted} is set on the module {typed(layer)}, where it does nothing: "
                f"its weights {effect}. Call requires_grad_({wanted}) on it."
            ]

        return Alarm("module_requires_grad", 0, self.call_of(layer), words)

    def _misspelled(self, flags: dict[Weight, str]) -> Alarm:
        name, groups = next(iter(flags.values())), groups_of(flags)

        def words() -> list[str]:
            return [
                f"{name} = False is set on the weights of {listed(map(typed, groups))}, which are "
                "not frozen by that, and change. It is spelled requires_grad."
            ]

        return Alarm("module_requires_grad", 0, self.call_of(next(iter(flags)).layer), words)


def _misspelled_flags(layers: list[Layer]) -> dict[Weight, str]:
    """The weights that changed, although an attribute of theirs says that they should not."""
    flags = {}
    for layer in layers:
        module = layer.reference()
        tensors = {} if module is None else dict(torch_private.parameter_table(module).items())
        for weight in (w for w in layer.weights if w.has_moved and w.layer is layer):
            attributes = getattr(tensors.get(weight.attribute), "__dict__", {})
            for name in (name for name in _MISSPELLED if attributes.get(name) is False):
                flags[weight] = name
    return flags


def _are_frozen(weights: Collection[Weight]) -> bool:
    return bool(weights) and not any(w.requires_grad or w.has_moved for w in weights)


def _flag_of(layer: Layer) -> tuple[str, bool] | None:
    module = layer.reference()
    attributes = {} if module is None else vars(module)
    names = ("requires_grad", *_MISSPELLED)
    return next(((n, attributes[n]) for n in names if type(attributes.get(n)) is bool), None)


def _is_misflagged(layer: Layer) -> bool:
    if (flag := _flag_of(layer)) is None or not (weights := weights_in(layer)):
        return False
    if flag[1]:
        return _are_frozen(weights)
    return all(w.requires_grad for w in weights) and any(w.has_moved for w in weights)
