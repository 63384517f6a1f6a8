"""A worker that builds a network in PyTorch and prepares its step.

Modes: eager; graph (the whole step replayed as one CUDA graph); compiled (torch.compile, inside that graph on
a GPU). Images are channels-last, unless the mode ends in -nchw. One that ends in -flash or -cudnn has that
kernel for attention.
"""

import contextlib
import functools
import gc
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_blocks
import worker
from networks import RECURRENT, Layer, Network
from tables import Row

ACTIVATIONS = {"relu": torch.relu, "sigmoid": torch.sigmoid}
ATTENTION = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


def module_for(layer: Layer, source: Layer) -> nn.Module:
    channels, _, width = source.shape
    window = layer.window, layer.stride, layer.padding
    modules: dict[str, Callable[[], nn.Module]] = {
        "conv": lambda: nn.Conv2d(channels, layer.shape[0], *window, groups=layer.groups, bias=layer.bias),
        "max": lambda: nn.MaxPool2d(*window),
        "average": lambda: nn.AvgPool2d(*window),
        "global_average": lambda: nn.AdaptiveAvgPool2d(1),
        "batch_normalization": lambda: nn.BatchNorm2d(channels),
        "fully_connected": lambda: nn.Linear(width, layer.shape[2]),
        "lstm": lambda: nn.LSTM(width, layer.shape[2], batch_first=True),
        "gru": lambda: nn.GRU(width, layer.shape[2], batch_first=True),
        "embedding": lambda: nn.Embedding(layer.ids, layer.shape[2]),
        "flatten": nn.Flatten,
        "layer_normalization": lambda: nn.LayerNorm(width, layer.epsilon),
        "rmsnorm": lambda: nn.RMSNorm(width, layer.epsilon),
        "position_embedding": lambda: torch_blocks.Positions(layer),
        "transformer_attention": lambda: torch_blocks.Attention(layer),
        "feed_forward": lambda: torch_blocks.FeedForward(layer),
        "token_head": lambda: torch_blocks.Head(layer, width),
    }
    return modules[layer.type]()


def module_name(layer: str) -> str:
    return f"layer_{layer}".replace("/", "_")


def build(network: Network, probabilities: bool = False) -> nn.Module:
    """torch.fx writes the forward pass as straight-line code, so it costs what a hand-written one does."""
    graph, modules = torch.fx.Graph(), {}
    values = {layer.name: graph.placeholder(f"x{i}") for i, layer in enumerate(network.inputs())}
    for name, layer in network.layers.items():
        inputs = tuple(values[each] for each in layer.inputs)
        if layer.type == "input":
            continue
        if layer.type == "addition":
            y = graph.call_function(operator.add, inputs)
        elif layer.type == "concat":
            y = graph.call_function(torch.cat, (inputs, -1))
        else:
            modules[module_name(name)] = module_for(layer, network.source(layer))
            y = graph.call_module(module_name(name), inputs)
        if layer.tied_to:
            nn.init.normal_(modules[module_name(layer.tied_to)].weight, std=0.02)
            modules[module_name(name)].weight = modules[module_name(layer.tied_to)].weight
        if layer.type in RECURRENT:
            y = graph.call_function(operator.getitem, (y, 0))
            y = y if layer.sequences else graph.call_method("select", (y, 1, -1))
        values[name] = graph.call_function(ACTIVATIONS[layer.activation], (y,)) if layer.activation else y
    if probabilities and network.head:
        y = graph.call_method(network.head, (y, -1) if network.head == "softmax" else (y,))
    graph.output(y)
    return torch.fx.GraphModule(modules, graph)


def random_inputs(network: Network, batch: int, device: str) -> list[torch.Tensor]:
    def make(layer: Layer) -> torch.Tensor:
        if layer.ids:
            rows = layer.shape[2:] if network.is_transformer() else ()
            return torch.randint(layer.ids, (batch, *rows), device=device)
        shape = layer.shape if network.has("conv") else [size for size in layer.shape if size > 1]
        return torch.rand(batch, *shape, device=device)

    return [make(layer) for layer in network.inputs()]


def training_step(
    network: Network, row: Row, model: nn.Module, inputs: list[torch.Tensor], mode: str
) -> Callable[[], object]:
    _, rows, width = network.output().shape
    if network.head == "softmax":
        criterion, labels = F.cross_entropy, torch.randint(width, (row.batch * rows,), device=row.device)
    else:
        criterion = F.binary_cross_entropy_with_logits if network.head else F.mse_loss
        labels = torch.rand(row.batch, width, device=row.device).round()
    captured = row.device == "cuda" and mode != "eager"
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True, capturable=captured)

    def loss() -> torch.Tensor:
        return criterion(model(*inputs), labels)

    forward = torch.compile(loss) if mode == "compiled" else loss

    def step() -> None:
        optimizer.zero_grad(set_to_none=True)
        with torch.autocast(row.device, torch.bfloat16, row.precision == "bf16", cache_enabled=False):
            value = forward()
        value.backward()
        optimizer.step()

    return step


def inference_step(
    network: Network, row: Row, model: nn.Module, inputs: list[torch.Tensor], mode: str
) -> Callable[[], object]:
    # The weights are cast once. Recurrent networks take fp16, in which cuDNN has its fastest kernels.
    half = torch.float16 if network.has(*RECURRENT) else torch.bfloat16
    dtype = half if row.precision == "bf16" else torch.float32
    model.to(dtype).eval().requires_grad_(False)

    def predict(*values: torch.Tensor) -> torch.Tensor:
        return model(*(x.to(dtype) if x.is_floating_point() else x for x in values))

    forward = torch.compile(predict) if mode == "compiled" else predict

    def step() -> torch.Tensor:
        with torch.no_grad():
            return forward(*inputs)

    return step


def set_up_compiler(row: Row, channels_last: bool) -> None:
    from torch._dynamo import callback
    from torch._inductor import config

    torch.compiler.reset()
    config.freezing = row.task == "inference"
    config.layout_optimization = channels_last

    # Tracing and code generation leave the GPU alone, so they go on while another process is timed.
    def began(event: callback.CallbackArgs) -> None:
        if event.callback_trigger.name in ("DYNAMO", "LAZY_BACKWARD"):
            wait(row.device)
            worker.enter("free")

    def ended(event: callback.CallbackArgs) -> None:
        if event.callback_trigger.name in ("DYNAMO", "LAZY_BACKWARD"):
            worker.enter("shared")

    callback.on_compile_start(began)
    callback.on_compile_end(ended)


def wait(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


@functools.cache
def side_stream() -> torch.cuda.Stream:
    """A capture needs one. It is always the same one, because each stream gets its own cuBLAS workspace."""
    return torch.cuda.Stream()


def prepare(network: Network, row: Row, mode: str) -> worker.Step:
    mode, _, variant = mode.partition("-")
    if variant not in ATTENTION:
        return prepare_step(network, row, mode, layout=variant)
    with sdpa_kernel(ATTENTION[variant]):
        return prepare_step(network, row, mode, layout="")


def prepare_step(network: Network, row: Row, mode: str, layout: str) -> worker.Step:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = row.precision != "fp32"
    if mode == "compiled":
        set_up_compiler(row, channels_last=not layout)
    on_gpu = row.device == "cuda"
    left_over = torch.cuda.memory_allocated() if on_gpu else 0

    model = build(network, probabilities=row.task == "inference").to(row.device)
    inputs = random_inputs(network, row.batch, row.device)
    if network.has("conv") and not layout:
        model.to(memory_format=torch.channels_last)
        inputs = [x.contiguous(memory_format=torch.channels_last) for x in inputs]
    step = (inference_step if row.task == "inference" else training_step)(network, row, model, inputs, mode)
    facts: dict[str, Any] = {
        "version": torch.__version__.partition("+")[0],
        "parameters": sum(weight.numel() for weight in model.parameters()),
    }

    captured = on_gpu and mode != "eager"
    wait(row.device)
    with torch.cuda.stream(side_stream()) if captured else contextlib.nullcontext():
        step()
        step()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()  # The first steps tried candidates with large workspaces.
            step()
            facts["peak_mib"] = (torch.cuda.max_memory_allocated() - left_over) / 2**20
    wait(row.device)
    return as_graph(step, facts) if captured else worker.Step(step, facts, lambda: wait(row.device))


def as_graph(step: Callable[[], object], facts: dict[str, Any]) -> worker.Step:
    """The step must have been warmed up on the side stream."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side_stream()):
        step()
    graph.keep_alive = step  # The graph holds only the addresses of the step's tensors.
    return worker.Step(graph.replay, facts, torch.cuda.synchronize)


def release() -> None:
    torch.compiler.reset()
    gc.collect()
    if torch.cuda.is_initialized():
        torch._C._cuda_clearCublasWorkspaces()  # So that each row's peak counts them.
        torch.cuda.empty_cache()


if __name__ == "__main__":
    worker.serve(prepare, release)
