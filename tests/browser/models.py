"""Small models for the widget's tests. They need only torch, so a kernel starts quickly."""

from __future__ import annotations

import time
from pathlib import Path

import torch
from torch import Tensor, nn

import tracemodel
from tracemodel.formats import native
from tracemodel.ranks import digest


class FeedForward(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(8, 16)
        self.down = nn.Linear(16, 8)
        self.poisoned = False

    def forward(self, x: Tensor, scale: float = 1.0) -> Tensor:
        hidden = self.up(x) * scale
        if self.poisoned:
            hidden = torch.sqrt(hidden - 100)
        result: Tensor = self.down(hidden)
        return result


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.mlp = FeedForward()

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = x + self.mlp(self.norm(x), scale=0.5)
        return result


class Stack(nn.Module):
    """`poisoned` is the layer whose `mlp` makes NaN."""

    def __init__(self, layers: int = 8, poisoned: int | None = None) -> None:
        super().__init__()
        torch.manual_seed(0)
        blocks = [Block() for _ in range(layers)]
        if poisoned is not None:
            blocks[poisoned].mlp.poisoned = True
        self.layers = nn.ModuleList(blocks)
        self.head = nn.Linear(8, 3)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        result: Tensor = self.head(x)
        return result


def batch() -> Tensor:
    return torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(1))


class Memory:
    """A KV cache: for each layer, the keys so far."""

    def __init__(self) -> None:
        self.keys = [torch.zeros(2, 2, 0, 4)] * 3


class CachedAttention(nn.Module):
    def __init__(self, layer: int) -> None:
        super().__init__()
        self.layer, self.project = layer, nn.Linear(8, 8)

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        query = self.project(x).unflatten(-1, (2, 4)).transpose(1, 2)
        keys = memory.keys[self.layer] = torch.cat([memory.keys[self.layer], query], 2)
        mixed = nn.functional.scaled_dot_product_attention(query, keys, keys)
        return mixed.transpose(1, 2).flatten(2)


class Attender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(map(CachedAttention, range(3)))

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        for layer in self.layers:
            x = layer(x, memory)
        return x


def named(*names: str) -> nn.Sequential:
    model = nn.Sequential()
    for name in names:
        model.add_module(name, nn.Tanh())
    return model


def train(model: nn.Module, steps: int) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch()).square().mean().backward()
        optimizer.step()


class Gate(nn.Module):
    """While `path` is set, a call says so and then waits until there is a file."""

    path: Path | None = None

    def forward(self, x: Tensor) -> Tensor:
        if Gate.path is not None:
            Gate.path.with_suffix(".reached").touch()
            while not Gate.path.exists():
                time.sleep(0.01)
        return x


def stateful() -> nn.Sequential:
    """Its training depends on its mode, its buffers and the random state."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(5), nn.Dropout(), Gate(), nn.Linear(8, 1))


def trained(model: nn.Module) -> list[float]:
    """Everything that a few steps of training leave behind."""
    torch.manual_seed(1)
    train(model.train(), 3)
    state = [tensor.double().sum().item() for tensor in model.state_dict().values()]
    return [*state, torch.rand(()).item()]


def compared(layers: int = 8, broken: int | None = 5, **options: str) -> tracemodel.Comparison:
    """Two steps of a model and of its copy, in which one weight of the layer `broken` is off."""
    model, port = Stack(layers), Stack(layers)
    if broken is not None:
        port.layers[broken].mlp.down.bias.data[3] += 0.25
    with tracemodel.trace(**options) as reference:
        model(batch()), model(batch() * 2)
    with tracemodel.trace(**options) as candidate:
        port(batch()), port(batch() * 2)
    return tracemodel.compare(reference, candidate)


def save_ranks(folder: Path | str, world_size: int, odd: int, missing: int | None = None) -> None:
    """As if each rank had run the same batch, and the rank `odd` had made NaN in layer 1."""
    for rank in set(range(world_size)) - {missing}:
        model = Stack(3, poisoned=1 if rank == odd else None)
        with tracemodel.trace(model) as run:
            if rank == odd:
                # Shifts the ids of this rank's calls against the others'.
                model.head(batch())
            model(batch())
        run._log.rank, run._log.world_size, run._log.span = rank, world_size, None
        native.write([run._log], Path(folder), [digest.encoded(run._log)])


def fit(
    model: nn.Module, steps: int, spoil: tuple[int, float] | None = None, clips: bool = False
) -> list[Tensor]:
    """Returns the inputs. In the iteration `spoil[0]`, their row 5 is multiplied by `spoil[1]`."""
    torch.manual_seed(0)
    batches = [torch.randn(16, 8) for _ in range(steps)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for step, x in enumerate(batches):
        y = x.sum(1, keepdim=True)
        if spoil is not None and step == spoil[0]:
            x[5] *= spoil[1]
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 10.0)
        optimizer.step()
    return batches


def regressor() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 1))


WORDS = ["<img src=x>", " cat", " sat", " on", " the", " mat", "\n", *map(str, range(7, 20))]


class Attention(nn.Module):
    """It has four heads."""

    def __init__(self) -> None:
        super().__init__()
        self.softmax = nn.Softmax(-1)

    def forward(self, x: Tensor) -> Tensor:
        heads = x.unflatten(-1, (4, 2)).transpose(1, 2)
        scores = heads @ heads.mT
        is_later = torch.ones(scores.shape[-2:]).triu(1).bool()
        weights: Tensor = self.softmax(scores.masked_fill(is_later, torch.finfo().min))
        return (weights @ heads).transpose(1, 2).flatten(2)


class Writer(nn.Module):
    """A language model that always goes on with the next of the `WORDS`."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.attn = nn.Embedding(len(WORDS), 8), Attention()
        self.head = nn.Linear(8, len(WORDS))

    def forward(self, ids: Tensor) -> Tensor:
        noise: Tensor = self.head(self.attn(self.embed(ids)))
        return torch.eye(len(WORDS))[ids + 1] * 5 + 0 * noise

    def generate(self, ids: Tensor, count: int) -> Tensor:
        for _ in range(count):
            ids = torch.cat([ids, self(ids)[:, -1:].argmax(-1)], dim=1)
        return ids
