"""Traces whose tensors tell which run they came from."""

import torch
from torch import nn

import tracemodel
from tests import models


def traced(fill=1.0, size=4, layers=1, **options):
    """Its first input is full of `fill`, and each layer adds one."""
    model = nn.Sequential(*(models.Apply(lambda x: x + 1) for _ in range(layers)))
    with tracemodel.trace(model, **options) as run:
        model(torch.full((size,), float(fill)))
    return run


def fill_of(run):
    return run.calls[0].inputs["input"].materialize()[0].item()


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
