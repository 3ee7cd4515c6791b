"""What a model did, taken with torch's own hooks, and the runs that the tests share."""

from collections import defaultdict
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves

import tracemodel
from tests import models


def tensors(output):
    return [one.detach().clone() for one in tree_leaves(output) if isinstance(one, torch.Tensor)]


def same(actual, expected):
    """Whether two results hold the same tensors, bit for bit."""
    actual, expected = tensors(actual), tensors(expected)
    return len(actual) == len(expected) > 0 and all(
        (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(_bits(a), _bits(b))
        for a, b in zip(actual, expected, strict=True)
    )


def _bits(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8)


@contextmanager
def hooked(model):
    """Yields the tensors that each module returned, by path and then by call."""
    outputs, handles = defaultdict(list), []
    for path, module in model.named_modules():

        def note(module, args, output, path=path):
            outputs[path].append(tensors(output))

        handles.append(module.register_forward_hook(note))
    try:
        yield outputs
    finally:
        for handle in handles:
            handle.remove()


def case(name):
    """A model in training mode, with dropout where it has any, and its inputs."""
    ids = models.tokens(batch=2)
    model, inputs = {
        "llama": lambda: (models.llama(2, attention_dropout=0.2), {"input_ids": ids}),
        "gpt2": lambda: (models.gpt2(2), {"input_ids": ids}),
        "resnet": lambda: (models.resnet(), {"pixel_values": models.images(size=16)}),
        "lstm": lambda: (models.Tagger(dropout=0.3), {"ids": ids}),
        "t5": lambda: (models.t5(1), {"input_ids": ids, "decoder_input_ids": ids[:, :3]}),
    }[name]()
    return model.train(), inputs


CASES = ["llama", "gpt2", "resnet", "lstm", "t5"]


def generate(model, steps=5, **options):
    return model.generate(models.tokens(), max_new_tokens=steps, min_new_tokens=steps, **options)


def traced(model, *args, **options):
    with tracemodel.trace(**options) as run:
        output = model(*args)
    return run, output
