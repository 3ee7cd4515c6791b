"""The models, and what is run on them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

GPT2, RESNET = "openai-community/gpt2", "microsoft/resnet-50"
PRETRAINED = {"gpt2": GPT2, "resnet": RESNET, "generate": GPT2, "training": GPT2}
TINY_WIDTH = 16


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    inputs: Tensor
    step: Callable[[nn.Module, Tensor], object] = lambda model, inputs: model(inputs)

    def run(self) -> object:
        return self.step(self.model, self.inputs)


def tiny_blocks(count: int) -> nn.Sequential:
    """Three modules a block. The output depends on the input at any depth, so no tensor repeats."""
    layers = [nn.Linear(TINY_WIDTH, TINY_WIDTH, bias=False) for _ in range(count)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
    return nn.Sequential(*(nn.Sequential(layer, nn.Tanh()) for layer in layers))


def tiny_batch() -> Tensor:
    return torch.randn(4, TINY_WIDTH)


def download(name: str) -> None:
    _pretrained(name, local_files_only=False)


def _pretrained(name: str, local_files_only: bool = True) -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kind = "GPT2LMHeadModel" if name == GPT2 else "ResNetForImageClassification"
    return getattr(transformers, kind).from_pretrained(name, local_files_only=local_files_only)


def _tokens(count: int) -> Tensor:
    return torch.randint(50_000, (1, count))


def _gpt2(quick: bool) -> Workload:
    return Workload(_pretrained(GPT2), _tokens(8 if quick else 256))


def _resnet(quick: bool) -> Workload:
    shape = (1, 3, 32, 32) if quick else (4, 3, 224, 224)
    return Workload(_pretrained(RESNET), torch.randn(shape))


def _generation(quick: bool) -> Workload:
    return Workload(_pretrained(GPT2), _tokens(8), partial(generate, count=2 if quick else 32))


def generate(model: nn.Module, prompt: Tensor, count: int) -> Tensor:
    return model.generate(prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False)


def _tiny(quick: bool) -> Workload:
    return Workload(tiny_blocks(10 if quick else 300), tiny_batch())


def _training(quick: bool) -> Workload:
    model = _pretrained(GPT2).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    return Workload(model, _tokens(8 if quick else 128), partial(_train, optimizer=optimizer))


def _train(model: nn.Module, tokens: Tensor, optimizer: torch.optim.Optimizer) -> None:
    with torch.enable_grad():
        model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


WORKLOADS: dict[str, tuple[str, Callable[[bool], Workload]]] = {
    "gpt2": ("GPT-2, 256 tokens", _gpt2),
    "resnet": ("ResNet-50, batch 4", _resnet),
    "generate": ("GPT-2 `generate`, 32 tokens", _generation),
    "tiny": ("901 tiny modules", _tiny),
    "training": ("GPT-2 training step, 128 tokens", _training),
}
