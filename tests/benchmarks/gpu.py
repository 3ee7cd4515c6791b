"""Traced time over plain time on a GPU, and the device memory that tracing adds.

Without CUDA, `--quick` runs the same code on the CPU, so that a slip in it shows anywhere.
"""

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from tests.benchmarks import speed, tracers
from tests.benchmarks.meters import cost_of
from tests.benchmarks.processes import Missing, isolated
from tests.benchmarks.tracers import Tracer
from tests.benchmarks.workloads import Workload, generate

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def report(flags: Namespace) -> Iterator[str]:
    if DEVICE == "cpu" and not flags.quick:
        yield "There is no CUDA device here, so nothing was measured."
        return
    rows = {name: tracer for name, tracer in TRACERS.items() if name in flags.tracer}
    results = {
        (tracer.title, WORKLOADS[workload][0]): (
            Missing("n/a")
            if name == "floor" and DEVICE == "cpu"
            else isolated(f"{workload}, {name}", measure, name, workload, flags)
        )
        for workload in flags.gpu_workload
        for name, tracer in rows.items()
    }
    # A context of this process would take memory from the cases.
    name = isolated("GPU's name", _device_name)
    yield f"On {name}, with random weights in bfloat16, and ResNet-50 under autocast."
    yield from speed.tables(results, "Peak device memory in tensors, above the plain run's.")


def _device_name() -> str:
    return torch.cuda.get_device_name() if DEVICE == "cuda" else "the CPU, in place of a GPU"


@torch.no_grad()
def measure(tracer: str, workload_name: str, flags: Namespace) -> dict[str, float]:
    torch.manual_seed(0)
    workload = WORKLOADS[workload_name][1](flags.quick)
    wait = torch.get_device_module(DEVICE).synchronize
    return speed.figures(TRACERS[tracer].session, workload, flags, _peak_bytes, wait)


def _peak_bytes(work: Callable[[], object]) -> int:
    """All that is allocated, so that what a tracer keeps between its runs counts too."""
    if DEVICE == "cpu":
        return cost_of(work)[1]
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated()


@contextmanager
def _floor(workload: Workload):
    from tests.benchmarks import device_floor

    yield partial(device_floor.traced, workload.run)


@contextmanager
def _hooks(workload: Workload):
    """What one writes by hand. Each `item()` waits for the device."""
    rows = []

    def record(_module: object, _inputs: object, output: object) -> None:
        first = output[0] if isinstance(output, tuple) else output
        if isinstance(first, Tensor):
            first = first.detach()
            statistics = first.mean(), first.std(), first.min(), first.max()
            rows.append([one.item() for one in statistics])

    yield partial(tracers.run_with_hook, workload, record, rows)


def _llama(layers: int, width: int, inner: int, quick: bool) -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    config = transformers.LlamaConfig(
        vocab_size=1000 if quick else 128_256,
        num_hidden_layers=1 if quick else layers,
        hidden_size=64 if quick else width,
        intermediate_size=64 if quick else inner,
        num_attention_heads=32,
        num_key_value_heads=8,
        eos_token_id=None,
    )
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


_llama_8b = partial(_llama, 32, 4096, 14_336)


def _tokens(batch: int, length: int) -> Tensor:
    return torch.randint(1000, (batch, length), device=DEVICE)


def _prefill(quick: bool) -> Workload:
    return Workload(_llama_8b(quick), _tokens(1, 8 if quick else 2048))


def _generation(quick: bool) -> Workload:
    return Workload(_llama_8b(quick), _tokens(1, 32), partial(generate, count=2 if quick else 16))


def _llama_training(quick: bool) -> Workload:
    model = _llama(16, 2048, 8192, quick).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    @torch.enable_grad()
    def step(model: nn.Module, tokens: Tensor) -> None:
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return Workload(model, _tokens(4, 8 if quick else 2048), step)


def _resnet_training(quick: bool) -> Workload:
    import transformers

    # The default configuration is that of ResNet-50.
    tiny = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]} if quick else {}
    config = transformers.ResNetConfig(num_labels=1000, **tiny)
    model = transformers.ResNetForImageClassification(config).train()
    model.to(DEVICE, memory_format=torch.channels_last)
    images = torch.randn((2, 3, 32, 32) if quick else (128, 3, 224, 224), device=DEVICE)
    labels, optimizer = _tokens(1, len(images))[0], torch.optim.SGD(model.parameters(), lr=1e-3)

    @torch.enable_grad()
    def step(model: nn.Module, images: Tensor) -> None:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = nn.functional.cross_entropy(model(images).logits, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return Workload(model, images.contiguous(memory_format=torch.channels_last), step)


WORKLOADS: dict[str, tuple[str, Callable[[bool], Workload]]] = {
    "llama": ("Llama 8B, 2,048 tokens", _prefill),
    "generate": ("Llama 8B `generate`, 16 tokens", _generation),
    "llama-training": ("Llama 1B training step, 4 × 2,048 tokens", _llama_training),
    "resnet-training": ("ResNet-50 training step, batch 128", _resnet_training),
}
TRACERS = {
    **{name: tracers.TRACERS[name] for name in ("none", "inputs", "defaults")},
    "floor": Tracer("Floor: a bare wrapper with one fused kernel", _floor),
    "hooks": Tracer("Plain hooks, four statistics of each output", _hooks),
}
