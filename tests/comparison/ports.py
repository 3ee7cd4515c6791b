"""Ports of the models in `tests.models`, written in another style, with faults on request."""

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import nn

import tracemodel


def record(model, *args, options=None, **kwargs):
    with torch.no_grad(), tracemodel.trace(model, **(options or {})) as run:
        model(*args, **kwargs)
    return run


def paths(comparison):
    assert comparison.first is not None, str(comparison)
    return comparison.first.reference.path, comparison.first.candidate.path


def linear_like(*sources):
    weight = torch.cat([source.weight.detach() for source in sources])
    layer = nn.Linear(weight.shape[1], len(weight), bias=sources[0].bias is not None)
    layer.weight = nn.Parameter(weight)
    if layer.bias is not None:
        layer.bias = nn.Parameter(torch.cat([source.bias.detach() for source in sources]))
    return layer


class Norm(nn.Module):
    """Its epsilon is private, so only the numbers can give a wrong one away."""

    def __init__(self, source):
        super().__init__()
        self.gain = nn.Parameter(source.weight.detach().clone())
        self._tiny = source.variance_epsilon

    def forward(self, x):
        mean_square = (x.float() ** 2).sum(-1, keepdim=True) / x.shape[-1]
        return (x / (mean_square + self._tiny).sqrt()).to(x.dtype) * self.gain


class Mixer(nn.Module):
    def __init__(self, source, fused):
        super().__init__()
        self.width, self.scale = source.head_dim, source.scaling
        self.base = source.config.rope_parameters["rope_theta"]
        self.causal, self.merges_heads = True, True
        parts = source.q_proj, source.k_proj, source.v_proj
        self.sizes = [part.out_features for part in parts]
        self.wqkv = linear_like(*parts) if fused else None
        if not fused:
            self.wq, self.wk, self.wv = map(linear_like, parts)
        self.wo = linear_like(source.o_proj)

    def rotate(self, x):
        speeds = self.base ** -(torch.arange(0, self.width, 2) / self.width)
        angles = torch.arange(x.shape[2])[:, None] * speeds
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def forward(self, visible, x):
        if self.wqkv is None:
            v, k, q = self.wv(x), self.wk(x), self.wq(x)
        else:
            q, k, v = self.wqkv(x).split(self.sizes, -1)
        q, k, v = (one.unflatten(-1, (-1, self.width)).transpose(1, 2) for one in (q, k, v))
        k, v = (one.repeat_interleave(q.shape[1] // one.shape[1], 1) for one in (k, v))
        scores = self.rotate(q) @ self.rotate(k).mT * self.scale
        mixed = (scores.masked_fill(~visible, -torch.inf) if self.causal else scores).softmax(
            -1
        ) @ v
        mixed = mixed.transpose(1, 2) if self.merges_heads else mixed
        return self.wo(mixed.reshape(*x.shape[:2], -1))


class Stage(nn.Module):
    """Has no module around its feed-forward layers, and none for their activation."""

    def __init__(self, source, fused):
        super().__init__()
        self.pre, self.post = Norm(source.input_layernorm), Norm(source.post_attention_layernorm)
        self.mixer = Mixer(source.self_attn, fused)
        mlp = source.mlp
        self.w1, self.w3, self.w2 = map(linear_like, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
        self.noise = nn.Dropout(0.1)
        self.activation, self.residual = F.silu, 1.0

    def forward(self, visible, x):
        x = self.residual * x + self.mixer(visible, self.pre(x))
        flat = self.post(x).flatten(0, 1)
        update = self.w2(self.w3(flat) * self.activation(self.w1(flat)))
        return {"state": x + self.noise(update).view_as(x)}


class LlamaPort(nn.Module):
    def __init__(self, source, fused=False):
        super().__init__()
        self.lookup = nn.Embedding.from_pretrained(source.model.embed_tokens.weight.clone(), False)
        self.stages = nn.ModuleList(Stage(layer, fused) for layer in source.model.layers)
        self.head = nn.Sequential(Norm(source.model.norm), linear_like(source.lm_head))
        self.boost = 1.0
        self.eval()

    def forward(self, ids):
        x = self.lookup(ids) * self.boost
        visible = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).tril()
        for stage in self.stages:
            x = stage(visible, x)["state"]
        return self.head(x)


def _conv_and_norm(source):
    return deepcopy(source.convolution), deepcopy(source.normalization)


class Bottleneck(nn.Module):
    """As torchvision's: one in-place ReLU for all uses, and the shortcut first."""

    def __init__(self, source):
        super().__init__()
        (self.c1, self.b1), (self.c2, self.b2), (self.c3, self.b3) = map(
            _conv_and_norm, source.layer
        )
        has_skip = hasattr(source.shortcut, "convolution")
        self.skip = nn.Sequential(*_conv_and_norm(source.shortcut)) if has_skip else None
        self.relu = nn.ReLU(inplace=True)
        self.residual = 1.0

    def forward(self, x):
        identity = x if self.skip is None else self.skip(x)
        x = self.relu(self.b1(self.c1(x)))
        x = self.b3(self.c3(F.relu(self.b2(self.c2(x)))))
        x += self.residual * identity
        return self.relu(x)


class ResNetPort(nn.Module):
    def __init__(self, source):
        super().__init__()
        stem = _conv_and_norm(source.resnet.embedder.embedder)
        self.stem = nn.Sequential(*stem, nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        stages = source.resnet.encoder.stages
        self.body = nn.Sequential(*(Bottleneck(one) for stage in stages for one in stage.layers))
        self.fc = linear_like(source.classifier[1])
        self.eval()

    def forward(self, picture):
        return self.fc(self.body(self.stem(picture)).mean((2, 3)))
