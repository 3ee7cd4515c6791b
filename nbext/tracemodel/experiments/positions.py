"""The checks `causal` and `padding`: which positions of a sequence may affect which."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import permutations

import torch
from torch import Tensor, nn

from tracemodel.capture.hooks import RunningCall
from tracemodel.experiments.batch import norm_remark
from tracemodel.experiments.causes import describe, why_future_shows, why_padding_shows
from tracemodel.experiments.inputs import LABELS, MASK, POSITIONS, Inputs, Padding, other_values
from tracemodel.experiments.locate import Culprit, Fault, Omission, amount
from tracemodel.experiments.runs import Bench, RunFailed, Skipped, Variation
from tracemodel.experiments.trials import Readout, Trial
from tracemodel.log.wording import dotted
from tracemodel.measure.tensors import fingerprint_of
from tracemodel.replay.arguments import Arguments
from tracemodel.replay.rerun import OnCall, Replay, rerun

_MORE = 3
"""How many padded positions are added."""
_CAUSAL_CLASS = re.compile(r"Causal|GPT|LMHead|Autoregressive|DecoderOnly")
_MASKING = ("masked_fill", "masked_fill_", "where", "add", "add_")


@dataclass(frozen=True)
class _Positions:
    """A `View` of the positions that are `kept`, which is `[batch, positions]`."""

    kept: Tensor
    others: tuple[int, ...] | None = None
    """The lengths of the other sequences. With it, a result without positions must agree whole."""
    added: int = 0
    """How many more positions the second run has: at the end, or if negative at the start."""

    def __call__(self, reference: Tensor, other: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        if (other := self._cut(reference.shape, other)).shape != reference.shape:
            return
        for ours, theirs in zip(self._layouts(reference), self._layouts(other), strict=True):
            yield ours[self.kept], theirs[self.kept]
        if self.is_pooled(reference.shape):
            yield reference, other

    def has_positions(self, shape: torch.Size) -> bool:
        return next(self._layouts(torch.empty(shape, device="meta")), None) is not None

    def is_pooled(self, shape: torch.Size) -> bool:
        if self.others is None or self.has_positions(shape):
            return False
        is_other = len(shape) == 3 and (shape[1] in (1, *self.others) or shape[0] in self.others)
        return len(self.kept) in shape[:2] and (len(shape) <= 2 or is_other)

    def _layouts(self, tensor: Tensor) -> Iterator[Tensor]:
        """Each as `[batch, positions, ...]`."""
        (samples, positions), shape = self.kept.shape, tensor.shape
        if samples == 1:
            yield from (tensor.movedim(a, 0)[None] for a, n in enumerate(shape) if n == positions)
            return
        for axes in permutations(range(len(shape)), 2):
            rows, columns = shape[axes[0]], shape[axes[1]]
            # Attention merges the heads with the batch.
            is_batch = rows == samples or (rows and rows % samples == 0 and len(shape) == 3)
            if axes[0] < 2 and is_batch and columns == positions:
                yield torch.unflatten(tensor.movedim(axes, (0, 1)), 0, (samples, -1)).transpose(
                    1, 2
                )
        if shape[:1] == (samples * positions,):
            yield torch.unflatten(tensor, 0, (samples, positions))
            yield torch.unflatten(tensor, 0, (positions, samples)).transpose(0, 1)

    def _cut(self, shape: torch.Size, tensor: Tensor) -> Tensor:
        """Without the added positions."""
        samples, positions = self.kept.shape
        longer, start = positions + abs(self.added), max(-self.added, 0)
        for axis, sizes in enumerate(zip(shape, tensor.shape, strict=False) if self.added else ()):
            if sizes == (positions, longer):
                tensor = tensor.narrow(axis, start, positions)
            elif sizes == (samples * positions, samples * longer):
                split = torch.unflatten(tensor, axis, (samples, longer))
                tensor = split.narrow(axis + 1, start, positions).flatten(axis, axis + 1)
        return tensor


def _varied(inputs: Inputs, name: str, where: Tensor) -> Tensor:
    """The input, with other values at these positions."""
    tensor = inputs.tensors[name].detach().to("cpu", copy=True)
    inputs.by_position(name, tensor)[where] = inputs.by_position(name, other_values(tensor))[where]
    return tensor


def check_causal(bench: Bench, *, insists: bool) -> Fault | list[str]:
    """Unless it `insists`, a model with no sign of being meant to be causal may look ahead."""
    inputs = Inputs(bench)
    inputs.refuse_open_axes()
    names = list(filter(inputs.is_decoders, inputs.sequences)) or inputs.sequences
    if not names:
        raise Skipped(f"no sequence axis can be told in {inputs.describe(inputs.data[0])}")
    if inputs.has_decoder and not inputs.is_decoders(names[0]):
        raise Skipped(
            f"the model makes its decoder's input itself, and {names[0]} is the encoder's"
        )
    # Of several sequences without telling names, one may be an encoder's, which is seen whole.
    leak, reason = None, Skipped()
    for name in names:
        try:
            outcome = _vary_future(inputs, name)
        except Skipped as why:
            reason = why
            continue
        if isinstance(outcome, list):
            return outcome
        leak = outcome
    if leak is None:
        raise reason
    trial, error, change = leak
    culprit = trial.culprit(error)
    if not (insists or _is_meant_to_be_causal(bench, culprit)):
        raise Skipped(
            f"nothing shows that {culprit.module.name} is meant to be causal: it sees later "
            'positions, as an encoder does. check("causal") takes that for a fault'
        )
    evidence = f"When {change}, the earlier ones agree on the way in and differ"
    return describe(
        bench,
        culprit,
        "A position depends on later ones",
        why_future_shows(culprit),
        f"{evidence}{amount(culprit.error)} on the way out.",
    )


def _vary_future(inputs: Inputs, name: str) -> list[str] | tuple[Trial, float, str]:
    bench, shown, (samples, length) = inputs.bench, inputs.describe(name), inputs.grid(name)
    if length < 2:
        raise Skipped(f"{shown} has one position")
    # A padded query may have all its keys masked, and then attends to all alike.
    masks = [padding.real for padding in inputs.paddings() if padding.data == name]
    real = masks[0] if masks else torch.ones(samples, length, dtype=torch.bool, device="cpu")
    if not (masks or inputs.tensors[name].is_floating_point() or inputs.is_decoders(name)):
        # The model may make a mask of its own from the ids.
        ids = inputs.by_position(name, inputs.tensors[name].cpu())
        real = (ids != _pad_id(inputs, name, real)).cumsum(1) > 0
    heads = [n.subject for n in bench.baseline.nodes.values() if isinstance(n.subject, nn.Linear)]
    # A classifier may have as many classes as the input has positions.
    end = -1 if heads and heads[-1].out_features == length else None
    readout = Readout.of(bench.baseline, lambda shape: _Positions(real).has_positions(shape[:end]))
    if readout is None:
        raise Skipped(f"no result has an axis for the {length} positions of {shown}")
    has_varied = False
    # A model that works in blocks may leak only within one, so there are several cuts.
    for cut in dict.fromkeys((length // 2, 1, length - 1)):
        is_early = torch.arange(length, device="cpu") < cut
        if not (real & is_early).any():
            continue
        variation = Variation({name: _varied(inputs, name, real & ~is_early)})
        trial = Trial(bench, variation, _Positions(real & is_early), readout)
        try:
            error, differs = trial.measure()
        except RunFailed as reason:
            raise Skipped(f"with other values in {name} {reason}") from None
        has_varied |= differs
        if trial.is_over(error):
            return (
                trial,
                error,
                f"{shown} changes from position {cut} of axis {inputs.sequence_axis(name)} on",
            )
    if not has_varied:
        raise Skipped(f"changing {name} changed no result")
    sentence = f"No position of {shown} depends on a later one."
    return [sentence, *readout.remark(bench.baseline, "positions"), *norm_remark(bench)]


def _is_meant_to_be_causal(bench: Bench, culprit: Culprit) -> bool:
    signs: list[str] = [
        dotted(bench.name, path)
        for path, part in bench.model.named_modules()
        if _CAUSAL_CLASS.search(type(part).__name__)
        or any(vars(part).get(name) is True for name in ("is_causal", "causal", "is_decoder"))
    ]

    def note(call: RunningCall) -> None:
        arguments = Arguments.of(call)
        if call.is_operator and not _hides_scores(call.subject.type, arguments):
            return
        flags = (item for name, item in arguments.named().items() if "causal" in name)
        tensors = arguments.tensors().values()
        if any(flag is True for flag in flags) or any(map(_is_triangular_mask, tensors)):
            signs.append(dotted(*call.note))

    def look(step: Replay) -> None:
        rerun(step, note, operators=True)

    bench.on_step(look)
    # A model that makes its decoder's input itself is given only the encoder's.
    owners = {part for name in signs for part in name.split(".")}
    is_encoder = "encoder" in culprit.module.name.split(".") and "decoder" in owners
    return bool(signs) and (not is_encoder or "encoder" in owners)


def _hides_scores(operator: str, arguments: Arguments) -> bool:
    """An encoder's relative positions have triangles too, but nothing hugely negative."""
    if operator not in _MASKING:
        return operator == "scaled_dot_product_attention"
    return any(
        item < -1e3 if isinstance(item, int | float) else bool((item < -1e3).any())
        for item in arguments.named().values()
        if isinstance(item, int | float) or (isinstance(item, Tensor) and item.is_floating_point())
    )


def _is_triangular_mask(tensor: Tensor) -> bool:
    """Whether it has two values, goes by the distance from query to key, and by its direction."""
    if tensor.is_nested or tensor.dim() < 2 or not 1 < tensor.shape[-1] == tensor.shape[-2]:
        return False
    masks = tensor.detach().reshape(-1, *tensor.shape[-2:])
    is_banded = (masks[:, 1:, 1:] == masks[:, :-1, :-1]).flatten(1).all(1)
    is_lopsided = (masks != masks.mT).flatten(1).any(1)
    return any(len(mask.unique()) == 2 for mask in masks[is_banded & is_lopsided][:1])


def check_padding(bench: Bench) -> Fault | list[str]:
    inputs = Inputs(bench)
    if not inputs.sequences:
        raise Skipped(f"no sequence axis can be told in {inputs.describe(inputs.data[0])}")
    paddings, shown = inputs.paddings(), list[str]()
    if not paddings:
        masks = [inputs.describe(name) for name in inputs.tensors if MASK.search(name)]
        raise Skipped(
            f"{masks[0]} cannot be read as one flag for each position of each sample"
            if masks
            else "no argument is a padding mask or a vector of lengths"
        )
    for padding in paddings:
        outcome = _check_one_padding(inputs, padding)
        if isinstance(outcome, Fault):
            return outcome
        shown += outcome
    return [*shown, *norm_remark(bench)]


def _check_one_padding(inputs: Inputs, padding: Padding) -> Fault | list[str]:
    bench, real = inputs.bench, padding.real
    others = tuple(inputs.grid(name)[1] for name in inputs.sequences if name != padding.data)
    view = _Positions(real, others)
    readout = Readout.of(bench.baseline, lambda s: view.has_positions(s) or view.is_pooled(s))
    if readout is None:
        raise Skipped(f"no result can be lined up with the positions of {padding.data}")
    change_at = _content_changer(inputs, padding.data)
    if not Trial(bench, change_at(real), view, readout).measure()[1]:
        raise Skipped(f"no result that lines up with the positions of {padding.data} reads them")
    shown = []
    if not real.all():
        trial = Trial(bench, change_at(~real), view, readout)
        if trial.is_over(error := trial.measure()[0]):
            change = f"the padded positions of {padding.data} get other values"
            return _padding_fault(trial.culprit(error), trial, padding, change)
        shown.append(f"What {padding.name} marks as padding does not affect the real positions.")
    try:
        outcome = _add_padding(
            inputs, padding, Trial(bench, Variation(), view, readout, False), view
        )
    except Skipped as reason:
        if not shown:
            raise Skipped(
                f"{padding.name} marks no padding, and with some added {reason}"
            ) from None
        return [*shown, Omission(f"More padding was not tried, because {reason}.")]
    return outcome if isinstance(outcome, Fault) else [*shown, outcome]


def _content_changer(inputs: Inputs, name: str) -> Callable[[Tensor], Variation]:
    """Ids stay and their embeddings change, since a model may find its padding by the id."""
    ids = inputs.tensors[name]
    # An encoder and a decoder may share their embedding, and be given the same ids.
    twins = [
        n for n in inputs.sequences if fingerprint_of(inputs.tensors[n]) == fingerprint_of(ids)
    ]
    if not ids.is_floating_point() and len(twins) == 1:
        met: list[bool] = []
        inputs.bench.run(Variation({}, lambda call: met.append(_is_embedding_of(call, ids))), ())
        if any(met):
            return lambda where: Variation(before_exit=_embedding_hook(inputs, name, where))
    return lambda where: Variation({name: _varied(inputs, name, where)})


def _is_embedding_of(call: RunningCall, ids: Tensor) -> bool:
    if not isinstance(call.subject, nn.Embedding) or not isinstance(call.output, Tensor):
        return False
    given = next(iter(Arguments.of(call).tensors().values()))
    return given.shape == ids.shape and torch.equal(given.cpu(), ids.cpu())


def _embedding_hook(inputs: Inputs, name: str, where: Tensor) -> OnCall:
    def change(call: RunningCall) -> None:
        if _is_embedding_of(call, inputs.tensors[name]):
            old, flags = call.output, torch.zeros_like(inputs.tensors[name], dtype=torch.bool)
            inputs.by_position(name, flags)[where] = True
            call.output = other_values(old).to(old.device).where(flags[..., None], old)

    return change


def _add_padding(inputs: Inputs, padding: Padding, trial: Trial, view: _Positions) -> Fault | str:
    """If no sample shows on which side the model is padded, it may be on either."""
    bench, real = inputs.bench, padding.real
    in_eval = bool(bench.baseline.drawn)
    if in_eval and bench.run(Variation(in_eval=True)).drawn:
        raise Skipped("the model draws random numbers, which depend on the shapes")
    sides = [] if real[:, -1].all() else [_MORE]
    sides = sides or ([] if real[:, 0].all() else [-_MORE])
    sides = sides or [_MORE, *([] if padding.value is None else [-_MORE])]
    failed = []
    for added in sides:
        side = "right" if added > 0 else "left"
        variation = Variation(_longer(inputs, padding, added), in_eval=in_eval)
        trial = replace(trial, variation=variation, view=replace(view, added=added))
        if not trial.is_over(error := trial.measure()[0]):
            return f"More padding on the {side} of {padding.data} changes nothing."
        failed.append((trial, error, side))
    trial, error, side = failed[0]
    culprit = trial.culprit(error)
    change = f"{_MORE} padded positions are added on the {side}"
    return _padding_fault(culprit, trial, padding, change, is_shifted=side == "left")


def _longer(inputs: Inputs, padding: Padding, added: int) -> dict[str, Tensor]:
    """The inputs that have the padded sequence's positions, with more of them."""
    (samples, length), longer = padding.real.shape, {}
    for name, tensor in inputs.tensors.items():
        is_own = name in (padding.data, padding.name)
        if not is_own and inputs.is_decoders(name) != inputs.is_decoders(padding.data):
            continue
        tensor = tensor.detach().cpu()
        axes = [axis for axis, size in enumerate(tensor.shape) if size == length]
        if name in inputs.sequences:
            axes = [axis for axis in axes if axis == inputs.sequence_axis(name)]
        elif (
            MASK.search(name)
            and (tensor.dim() > 2 or not is_own)
            and tensor.shape[-2:-1] == (length,)
        ):
            raise Skipped(f"{inputs.describe(name)} would have to grow with it")
        elif tensor.shape == (samples,) and not POSITIONS.search(name):
            continue
        if not axes:
            continue
        axis = axes[0] if inputs.batch_axis == 1 and not MASK.search(name) else axes[-1]
        edge = tensor.narrow(axis, -1 if added > 0 else 0, 1).repeat_interleave(abs(added), axis)
        if name == padding.name and padding.value is not None:
            edge.fill_(padding.value)
        elif MASK.search(name) and (twin := inputs.read_padding(name, padding.data)):
            # The same padding may be passed again, as for the decoder's look at the encoder.
            edge = edge if twin.value is None else edge.fill_(twin.value)
        elif LABELS.search(name) and not tensor.is_floating_point() and (tensor < 0).any():
            edge.fill_(tensor.min())
        elif name == padding.data and not tensor.is_floating_point():
            edge.fill_(_pad_id(inputs, name, padding.real))
        longer[name] = torch.cat([tensor, edge] if added > 0 else [edge, tensor], axis)
        if name == "cache_position":
            longer[name] = torch.arange(length + abs(added), device="cpu") + tensor[0]
    return longer


def _pad_id(inputs: Inputs, name: str, real: Tensor) -> int:
    model, ids = inputs.bench.model, inputs.tensors[name].cpu()
    used = inputs.by_position(name, ids)[~real].tolist()
    declared = [getattr(getattr(model, "config", None), "pad_token_id", None)]
    declared += [part.padding_idx for part in model.modules() if isinstance(part, nn.Embedding)]
    return next((found for found in (*used[:1], *declared) if isinstance(found, int)), 0)


def _padding_fault(
    culprit: Culprit, trial: Trial, padding: Padding, change: str, *, is_shifted: bool = False
) -> Fault:
    cause = why_padding_shows(culprit, padding.name)
    if is_shifted and (culprit.operator is None or cause.startswith("it begins")):
        cause = "positions are counted from the padding. Pass position_ids that skip it"
    return describe(
        trial.bench,
        culprit,
        "Padding affects the real positions",
        cause,
        f"When {change}, the real ones agree on the way in and differ{amount(culprit.error)} on "
        "the way out.",
        f"The padding was taken from {padding.name}.",
    )
