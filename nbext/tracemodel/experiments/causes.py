"""The likely cause of a fault that a check has located, in words."""

from __future__ import annotations

from torch import nn

from tracemodel.experiments.locate import Culprit, Fault, operator_name
from tracemodel.experiments.runs import Bench, Node
from tracemodel.findings.messages import at_step

_RESHAPES = ("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten")
_REDUCTIONS = (
    *("mean", "sum", "std", "var", "max", "min", "amax", "amin", "norm", "vector_norm"),
    *("logsumexp", "median", "softmax", "log_softmax", "normalize", "cumsum", "var_mean"),
)
_POOLED_NORMS = ("batch_norm", "instance_norm", "group_norm", "layer_norm")
_FUSED_ATTENTION = "scaled_dot_product_attention"


def describe(bench: Bench, culprit: Culprit, fault: str, cause: str, *details: str) -> Fault:
    when = at_step(bench.log, bench.row)
    headline = f"{fault} in {culprit.label}{when}{': ' * bool(cause)}{cause}."
    return Fault(culprit.row, [headline, *culprit.source(bench.log), *details])


def why_samples_mix(culprit: Culprit, *, is_reordered: bool) -> str:
    module, operator = culprit.module.subject, culprit.operator
    if getattr(module, "batch_first", True) is False:
        return (
            "it has batch_first=False, and so takes the samples for the positions of a sequence, "
            "which is right only if you put time first"
        )
    if "quantized.dynamic" in type(module).__module__:
        return "it quantizes its input with one scale for the whole batch"
    if operator is not None and operator.type == "batch_norm":
        return (
            "F.batch_norm uses the batch's own statistics in eval mode. It was given training=True,"
            " or the layer has track_running_stats=False"
        )
    if operator is not None and operator.type in ("repeat", "tile"):
        return f"{operator.type} interleaves the samples, where repeat_interleave would not"
    if is_reordered:
        return "a mask or an encoding is applied to the wrong sample, or along the batch axis"
    return _by_operator(operator, "the samples")


def why_future_shows(culprit: Culprit) -> str:
    module, types = culprit.module.subject, [operator.type for operator in culprit.operators]
    if getattr(module, "bidirectional", False) is True:
        return "it has bidirectional=True"
    if attention := _attention_in(culprit):
        if not _has_mask(attention):
            return f"{operator_name(attention)} has neither a mask nor is_causal=True"
        return f"the mask of {operator_name(attention)} lets a query see later keys"
    if "softmax" in types:
        return "the scores of later keys are not masked before the softmax"
    if types and types[0].startswith("conv"):
        return "the kernel reaches later positions. Pad the input on the left only"
    return _by_operator(culprit.operator, "the positions")


def why_padding_shows(culprit: Culprit, mask: str) -> str:
    module, types = culprit.module.subject, [operator.type for operator in culprit.operators]
    if isinstance(module, nn.RNNBase):
        return "it runs over the padding too. Give it a pack_padded_sequence"
    if attention := _attention_in(culprit):
        if not _has_mask(attention):
            return f"{operator_name(attention)} is given no mask, so {mask} is ignored"
        return f"the mask of {operator_name(attention)} does not hide the padding"
    if "softmax" in types:
        return "the scores of padded keys are not masked before the softmax"
    if types and types[0].startswith("conv"):
        return "the kernel reaches padded positions. Zero them before it"
    if types and types[0] == "getitem":
        return "it reads a fixed position, which is padding in a shorter sample"
    return _by_operator(culprit.operator, "the padding too")


def why_cache_differs(culprit: Culprit) -> str:
    operator = culprit.operator
    if operator is not None and operator.type == _FUSED_ATTENTION:
        queries, keys, *_ = (shape[-2] for shape in operator.input_shapes.values())
        twin = culprit.reference.nodes.get(operator.key)
        wanted = keys if twin is None else list(twin.input_shapes.values())[1][-2]
        sizes = (
            f"{queries} {'query' if queries == 1 else 'queries'} and {keys} key{'s' * (keys > 1)}"
        )
        if keys < wanted:
            return f"{operator_name(operator)} has {sizes} of {wanted}, so the cache lacks some"
        if _setting(operator, "is_causal", 5) and queries != keys:
            return (
                f"{operator_name(operator)} has is_causal=True with {sizes}. Its mask starts at "
                "the first key, and so hides the later ones"
            )
        return f"{operator_name(operator)}, with {sizes}, has another mask than without the cache"
    if operator is not None and operator.type in ("cat", "index_copy_", "setitem"):
        return "the cache holds other values than a run without it computes"
    if operator is not None and operator.type in ("arange", "getitem", "cumsum"):
        return f"{operator.type} picks other positions. They should go on from the cache's length"
    return _by_operator(operator, "the new positions alone")


def _attention_in(culprit: Culprit) -> Node | None:
    if isinstance(culprit.module.subject, nn.MultiheadAttention):
        return culprit.module
    operator = culprit.operator
    return operator if operator is not None and operator.type == _FUSED_ATTENTION else None


def _has_mask(attention: Node) -> bool:
    return len(attention.input_shapes) > 3


def _setting(operator: Node, name: str, position: int) -> object:
    """An argument of an operator, whose parameters' names torch does not always tell."""
    positional = operator.subject.parameter_names.covering(position + 1)[position]
    return operator.settings.get(name, operator.settings.get(positional))


def _by_operator(operator: Node | None, what: str) -> str:
    if operator is None:
        return ""
    name = operator_name(operator)
    if operator.type in _RESHAPES:
        shapes = (*operator.input_shapes.values(), *operator.output_shapes.values())
        return (
            f"{name} from {list(shapes[0])} to {list(shapes[-1])} regroups the elements. "
            "To swap axes, use transpose or permute"
        )
    if operator.type in _POOLED_NORMS:
        return f"{name} takes its statistics over {what}"
    if operator.type in _REDUCTIONS or "pool" in operator.type:
        return f"{name} runs over {what}"
    return f"it begins at {name}"
