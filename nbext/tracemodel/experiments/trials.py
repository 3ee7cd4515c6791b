"""A trial: two runs of a step, and the part of their results that must agree."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tracemodel.experiments.locate import Culprit, Omission, View, amount, error_in, locate, whole
from tracemodel.experiments.runs import ROOT, Bench, Key, Node, Run, Skipped, Variation
from tracemodel.log.schema import CallFlag

_SAME_SHAPES, _OTHER_SHAPES = 3e-5, 2e-4
"""What rounding in float32 explains. Even with the same inputs' shapes, a mixture of experts sums
in another order, since its experts get other numbers of tokens."""
_TF32, _HALF = 5e-3, 2**-6
_SURELY_NO_ROUNDING = 2**-4


def tolerance_of(bench: Bench, *, same_shapes: bool) -> float:
    if bench.precision.is_coarse:
        return 0.0 if same_shapes else _HALF
    if bench.flags & (CallFlag.TF32_MATMUL | CallFlag.TF32_CUDNN):
        return _SAME_SHAPES if same_shapes and not _has_experts(bench) else _TF32
    return _SAME_SHAPES if same_shapes else _OTHER_SHAPES


def _has_experts(bench: Bench) -> bool:
    return any("expert" in path for path, _ in bench.model.named_modules())


@dataclass(frozen=True)
class Readout:
    """The outputs by which a trial is judged."""

    key: Key
    names: list[str]

    @classmethod
    def of(cls, run: Run, fits: Callable[[torch.Size], bool]) -> Readout | None:
        """The model's own outputs if any fits, and else those of the last call where one does.

        A model may return only a loss, or only the logits of the last position.
        """
        for node in reversed(run.nodes.values()):
            names = [name for name, shape in node.output_shapes.items() if fits(shape)]
            # A vector beside larger outputs is a statistic, whose length may be any.
            names = [name for name in names if len(node.output_shapes[name]) > 1] or names
            if names and not _is_before_a_layer(node, run):
                return cls(node.key, names)
        return None

    def remark(self, run: Run, axis: str) -> list[str]:
        if self.key == ROOT:
            return []
        model, last = run.root.name, run.nodes[self.key].name
        return [
            Omission(f"The result of {model} has no {axis}, so they were followed up to {last}.")
        ]

    def tensors(self, run: Run) -> dict[str, Tensor]:
        """Integers count only if there is nothing else, since rounding can flip an `argmax`."""
        outputs = run.nodes[self.key].outputs if self.key in run.nodes else {}
        found = {name: outputs[name] for name in self.names if name in outputs}
        return {name: t for name, t in found.items() if t.is_floating_point()} or found


def _is_before_a_layer(node: Node, run: Run) -> bool:
    """Whether most of the model comes after it, so that it would vouch for too little."""
    leaves = [other for other in run.nodes.values() if not other.children]
    order = {key: position for position, key in enumerate(run.nodes)}
    return 2 * sum(order[leaf.key] > order[node.key] for leaf in leaves) > len(leaves)


@dataclass(frozen=True)
class Trial:
    bench: Bench
    variation: Variation
    view: View
    readout: Readout
    same_shapes: bool = True
    reference: tuple[Bench, Variation] | None = None
    """If it is not the step as it was recorded."""

    def runs(self, focus: Key | None = None) -> tuple[Run, Run]:
        bench, variation = self.reference or (self.bench, Variation(in_eval=self.variation.in_eval))
        keep = (self.readout.key,)
        return bench.run(variation, keep, focus), self.bench.run(self.variation, keep, focus)

    def measure(self) -> tuple[float, bool]:
        """Returns (the error in the part that must agree, whether anything differs at all)."""
        ours, theirs = map(self.readout.tensors, self.runs())
        if not any(tensor.isfinite().any() for tensor in ours.values()):
            raise Skipped("the result holds nothing but NaN or Inf")
        errors = [error_in(self.view, tensor, theirs.get(name)) for name, tensor in ours.items()]
        if all(error is None for error in errors):
            raise Skipped("the result has another shape when the inputs change")
        differs = any(error_in(whole, t, theirs.get(name)) != 0 for name, t in ours.items())
        return max(error for error in errors if error is not None), differs

    def is_over(self, error: float) -> bool:
        """Whether more than rounding lies behind it."""
        bench = self.bench
        if error > (allowed := tolerance_of(bench, same_shapes=self.same_shapes)):
            return True
        if not (error and self.same_shapes) or bench.varies_by_rounding:
            return False
        # A leak in a weak branch hardly shows in the result, but is plain where it is made.
        culprit = locate(self.runs, self.view, 0.0, self.readout.key)
        module, twin = culprit.module, culprit.reference.nodes.get(culprit.module.key)
        name = next(iter(module.outputs), "")
        shapes = (module.input_shapes, module.output_shapes, module.lineage()[-1].input_shapes)
        # Rows that were sorted by expert have no layout to go by.
        has_batch = len({next(iter(one.values()), ())[:1] for one in shapes}) == 1
        own = error_in(
            self.view, twin.outputs.get(name) if twin else None, module.outputs.get(name)
        )
        bench.varies_by_rounding = not (has_batch and own and own > 3 * allowed)
        return not bench.varies_by_rounding

    def culprit(self, error: float) -> Culprit:
        """For an `error` that `is_over`."""
        if not self.bench.precision.is_coarse:
            # The fault may be smaller where it is made than where it was seen.
            allowed = tolerance_of(self.bench, same_shapes=self.same_shapes)
            return locate(self.runs, self.view, allowed / 10 * (error > allowed), self.readout.key)
        # In half precision, one rounding can change which expert is chosen, and so everything.
        culprit = locate(self.runs, self.view, 0.0, self.readout.key)
        if culprit.error < _SURELY_NO_ROUNDING:
            raise Skipped(
                f"the result changes{amount(error)}, which may be rounding in half precision that "
                "grew from layer to layer. Check a copy of the model in float32"
            )
        return culprit
