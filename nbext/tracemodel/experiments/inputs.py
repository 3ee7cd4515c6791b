"""What a step's inputs mean: which hold the data, along which axes, and where the padding is.

Nothing in a tensor says so. This goes by names, shapes and torch's own layers, and raises `Skipped`
where those leave it open.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from tracemodel.experiments.runs import Bench, Node, Skipped


def _names(pattern: str) -> re.Pattern[str]:
    """Matches whole words of a name such as `past_key_values.0`."""
    return re.compile(rf"(?:^|[._])(?:{pattern})(?:$|[._\d])", re.IGNORECASE)


MASK = _names("masks?|pad|padding|valid|keep|real")
LENGTHS = _names("lengths?|lens?|seqlens?")
POSITIONS = _names("positions?|pos")
LABELS = _names("labels?|targets")
CACHE = _names("caches?|past|kv|kvs|kvcache|mems?")
STATE = re.compile(r"^(?:[a-z]+_)?(?:hidden|hidden_state|(?<!hidden_)states?|hx|h|c)_?\d*(?:$|\.)")
"""That of a recurrent layer. In transformers, `hidden_states` is the data itself."""
OF_DECODER = _names("decoder|dec|tgt|trg|target")
_TYPES = _names("type|segment")
_NO_PADDING = _names("loss|labels?|special|causal|head|mlm|global|completion|prefix|image|pixel")
_RECURRENT_OR_ATTENDING = (nn.RNNBase, nn.MultiheadAttention)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True)
class Padding:
    name: str
    """The argument that marks it."""
    data: str
    """The input that it is about."""
    real: Tensor
    """`[batch, positions]`, true where there is no padding."""
    value: float | None
    """What the mask holds at a padded position. `None` for lengths, or queries by keys."""


def first_shape(node: Node) -> tuple[int, ...]:
    """That of the call's first input tensor, if it has one."""
    return tuple(next(iter(node.input_shapes.values()), ()))


class Inputs:
    def __init__(self, bench: Bench) -> None:
        self.bench, self.tensors = bench, bench.inputs
        aids = (MASK, LENGTHS, POSITIONS, LABELS, CACHE, _TYPES)
        self.data = [
            name
            for name, tensor in self.tensors.items()
            if tensor.dim() and tensor.numel() and not any(aid.search(name) for aid in aids)
        ]
        """The names of the inputs that the model computes on, the main one first."""
        if not self.data:
            raise Skipped("no input tensor holds data to vary")
        self.data.sort(key=lambda name: self.tensors[name].dim() < 2)
        self.main = self.tensors[self.data[0]]

    def describe(self, name: str) -> str:
        return f"{name} {list(self.tensors[name].shape)}"

    @cached_property
    def batch_axis(self) -> int | None:
        """0 by convention, 1 if the model shows that it means so, and `None` for a lone sample."""
        main, model = self.main, self.bench.model
        nodes = list(self.bench.baseline.nodes.values())
        if main.dim() < 2 or any(_takes_one_sample(node, len(main)) for node in nodes):
            return None
        if main.shape[1] in self._counts_of_lengths and len(main) not in self._counts_of_lengths:
            return 1
        layers = [node for node in nodes if _is_time_major(node, main.shape[:2])]
        if getattr(model, "batch_first", True) is False and (layers or main.dim() > 2):
            return 1
        is_torchs = type(model).__module__.startswith("torch.nn.modules.transformer")
        if layers and (is_torchs or any(_is_told_the_axes(node) for node in layers)):
            return 1
        # As in torch's tutorial, where the positions' encodings are [positions, 1, features].
        if layers and any(b.dim() == 3 and b.shape[1] == 1 < len(b) for b in model.buffers()):
            return 1
        results = [shape for shape in self.bench.baseline.root.output_shapes.values() if shape]
        has_first = any(len(main) in shape[:2] for shape in results)
        is_second = any(shape[0] == main.shape[1] for shape in results)
        return int(is_second and not has_first and main.shape[1] > 1 and bool(layers))

    @cached_property
    def _counts_of_lengths(self) -> set[int]:
        """The sizes of the arguments that give one length for each sample of a recurrent layer."""
        if not any(isinstance(part, nn.RNNBase) for part in self.bench.model.modules()):
            return set()
        named = self.bench.arguments.named()
        given = (item for name, item in named.items() if LENGTHS.search(name))
        return {len(n) for n in given if isinstance(n, list) or getattr(n, "ndim", 0) == 1}

    def refuse_open_axes(self) -> None:
        """Time comes first in torch's recurrent layers, so such a model may well be healthy."""
        baseline, leading = self.bench.baseline, self.main.shape[:2]
        nodes = baseline.nodes.values()
        layers = [node for node in nodes if _is_time_major(node, leading)]
        if self.batch_axis != 0 or not layers or not isinstance(layers[0].subject, nn.RNNBase):
            return
        shapes = (*baseline.root.input_shapes.values(), *baseline.root.output_shapes.values())
        has_samples_first = any(
            shape[:1] == leading[:1] and shape[:2] != leading for shape in shapes
        )
        if not (has_samples_first or any(getattr(n.subject, "batch_first", False) for n in nodes)):
            raise Skipped(
                f"the batch axis of {self.describe(self.data[0])} cannot be told. {layers[0].name} "
                "has batch_first=False, which is a fault if axis 0 holds the samples, as "
                'check("batch") assumes'
            )

    def sequence_axis(self, name: str) -> int | None:
        tensor, axis = self.tensors[name], self.batch_axis
        extra = tensor.dim() - tensor.is_floating_point() - (axis is not None)
        if extra != 1:
            return None
        for node in self.bench.baseline.nodes.values():
            # The first layer with weights tells whether the features come before the positions.
            if not node.children and next(node.subject.parameters(), None) is not None:
                shape = first_shape(node)
                is_convolved = isinstance(node.subject, nn.Conv1d) and tensor.is_floating_point()
                if is_convolved and node.subject.in_channels == tensor.shape[-2] == shape[-2]:
                    return tensor.dim() - 1
                width = getattr(node.subject, "in_features", None)
                if tensor.is_floating_point() and tensor.shape[-2] == width != tensor.shape[-1]:
                    return tensor.dim() - 1
                break
        return 0 if axis is None else 1 - axis

    def by_position(self, name: str, tensor: Tensor) -> Tensor:
        """A view of a tensor that is laid out like that input, as `[batch, positions, ...]`."""
        axis, along = self.batch_axis, self.sequence_axis(name)
        assert along is not None
        if axis is None:
            return tensor.movedim(along, 0)[None]
        return tensor.movedim((axis, along), (0, 1))

    def grid(self, name: str) -> tuple[int, int]:
        """(samples, positions) of a sequence."""
        samples, positions, *_ = self.by_position(name, self.tensors[name]).shape
        return samples, positions

    @cached_property
    def sequences(self) -> list[str]:
        """The data that has positions. With a decoder, transformers makes its input of `labels`."""
        names = [name for name in self.data if name == self.data[0] or not STATE.search(name)]
        if self.has_decoder and not any(map(OF_DECODER.search, names)):
            names += [name for name in self.tensors if name == "labels"]
        return [name for name in names if self.sequence_axis(name) is not None]

    @cached_property
    def has_decoder(self) -> bool:
        """Whether it is an encoder and a decoder of transformers'. Both have the whole's config."""
        model = self.bench.model
        parts = {path.rpartition(".")[2] for path, _ in model.named_modules()}
        is_pair = getattr(getattr(model, "config", None), "is_encoder_decoder", False) is True
        return is_pair and {"encoder", "decoder"} <= parts

    def is_decoders(self, name: str) -> bool:
        return bool(OF_DECODER.search(name)) or (self.has_decoder and name == "labels")

    def paddings(self) -> list[Padding]:
        """Raises `Skipped` for an argument that looks like a padding mask and cannot be read."""
        found = []
        for name in sorted(self.tensors, key=lambda name: not MASK.search(name)):
            if not (MASK.search(name) or LENGTHS.search(name)):
                continue
            sequences = sorted(
                self.sequences, key=lambda data: self.is_decoders(data) != self.is_decoders(name)
            )
            paddings = (self.read_padding(name, data) for data in sequences)
            if padding := next(filter(None, paddings), None):
                found.append(padding)
        return list({padding.data: padding for padding in reversed(found)}.values())[::-1]

    def read_padding(self, name: str, data: str) -> Padding | None:
        """What the input `name` says about the padding of the sequence `data`, if anything."""
        mask, (samples, positions) = self.tensors[name].cpu(), self.grid(data)
        if _NO_PADDING.search(name):
            return None
        if LENGTHS.search(name):
            if mask.shape != (samples,) or mask.is_floating_point() or mask.max() > positions:
                return None
            return Padding(name, data, torch.arange(positions) < mask[:, None], None)
        if (
            mask.dim() > 2
            and len(mask) == samples
            and 1 < positions == mask.shape[-2] <= mask.shape[-1]
        ):
            # Of a mask of queries by keys: a real position may attend to itself.
            own = mask.diagonal(0, -2, -1).reshape(samples, -1, positions)[:, 0]
            is_real = own > -1e3 if own.is_floating_point() and own.min() < 0 else None
            whole = [row[0] for row in own if (row == row[0]).all()]
            is_real = own == whole[0] if is_real is None and whole else is_real
            return None if is_real is None else Padding(name, data, is_real, None)
        sizes = [size for size in mask.shape if size != 1]
        if sizes == [size for size in (samples, positions) if size != 1]:
            mask = mask.reshape(samples, positions)
        elif sizes == [positions, samples]:
            mask = mask.reshape(positions, samples).T
        else:
            return None
        values = torch.unique(mask).tolist()
        full = {row[0].item() for row in mask if (row == row[0]).all()}
        is_triangle = (
            samples == positions > 2 and len({int(r.bool().sum()) for r in mask}) == samples
        )
        if len(values) > 2 or (is_triangle and not re.search("pad|attention_mask", name)):
            return None
        if min(values) < 0:
            real = 0.0
        elif len(full) == 1:
            # The longest sample has no padding, and none is padding alone.
            real = full.pop()
        elif name.endswith(("attention_mask", "key_padding_mask")):
            real = float(name.endswith("attention_mask"))
        else:
            raise Skipped(f"it cannot be told which value of {name} marks the padding")
        is_real = mask == real
        if ((is_real[:, 1:] != is_real[:, :-1]).sum(1) > 1).any() and "attention" not in name:
            raise Skipped(f"{name} has gaps within a sample, and so may not mark padding")
        # For torch's layers, a mask of floats that is all zeros is added to the scores.
        is_added = mask.is_floating_point() and not real
        if is_added and len(values) == 1 and not name.endswith("key_padding_mask"):
            raise Skipped(f"{name} is all zeros, so it cannot be told how it would mark padding")
        absent = -torch.inf if is_added else float(not real)
        return Padding(name, data, is_real, next((v for v in values if v != real), absent))


def _takes_one_sample(node: Node, size: int) -> bool:
    """Whether one of torch's layers reads the model's first axis as positions or channels."""
    shape = first_shape(node)
    if isinstance(node.subject, _RECURRENT_OR_ATTENDING):
        # A packed sequence has two axes too, and comes with the sizes of its batches.
        is_packed = any(name.endswith("batch_sizes") for name in node.input_shapes)
        return len(shape) == 2 and shape[0] == size and not is_packed
    is_convolution = isinstance(node.subject, _CONVOLUTIONS)
    return is_convolution and len(shape) == len(node.subject.kernel_size) + 1 and shape[0] == size


def _is_time_major(node: Node, leading: torch.Size) -> bool:
    """Whether it takes the positions first, and gets the axes in the order of the model's input."""
    shape = first_shape(node)
    is_layer = isinstance(node.subject, _RECURRENT_OR_ATTENDING) and not node.subject.batch_first
    return is_layer and len(shape) == 3 and shape[:2] == leading


def _is_told_the_axes(node: Node) -> bool:
    """A mask or a first state only fits if its maker knew which axis is which."""
    shape = first_shape(node)
    is_told = any(name.endswith("mask") or name.startswith("hx") for name in node.input_shapes)
    return is_told and shape[0] != shape[1]


def other_values(tensor: Tensor) -> Tensor:
    """Different values, within the tensor's own range so that they are as valid as its own."""
    tensor, generator = tensor.detach().cpu(), torch.Generator().manual_seed(0)
    if tensor.dtype == torch.bool:
        return ~tensor
    if tensor.is_complex():
        return torch.complex(other_values(tensor.real), other_values(tensor.imag))
    if tensor.is_floating_point():
        finite = tensor[tensor.isfinite()].double()
        low, high = map(float, finite.aminmax()) if len(finite) else (0.0, 1.0)
        shares = torch.rand(tensor.shape, generator=generator, dtype=torch.float64, device="cpu")
        return (low + shares * ((high - low) or 1.0)).to(tensor.dtype)
    # A negative number is no id, but a mark such as the -100 of labels.
    known = torch.unique(tensor[tensor >= 0])
    if len(known) < 2:
        return tensor.where(tensor < 0, (tensor - 1).abs())
    steps = torch.randint(1, len(known), tensor.shape, generator=generator, device="cpu")
    places = torch.searchsorted(known, tensor.contiguous()) + steps
    return tensor.where(tensor < 0, known[places % len(known)])
