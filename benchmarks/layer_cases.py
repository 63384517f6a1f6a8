"""Each layer type and optimizer, with its twin as a user of PyTorch writes it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

Shape = tuple[int, int, int]


@dataclass
class Case:
    """`keys` are the layer's, starting with its type. The twin takes each input as B:C:H:W."""

    keys: str
    batch: int
    inputs: list[Shape]
    twin: Callable[..., Any]
    # Those of the twin's modules and weights that are not the twin itself.
    parts: list[Any] = field(default_factory=list)
    # For the inputs that hold whole numbers, by position: how many there are.
    ids: dict[int, int] = field(default_factory=dict)
    loss: tuple[str, Callable[..., Any]] = ("mse", F.mse_loss)
    optimizer: tuple[str, Callable[..., Any]] = ("sgd", lambda w, **_: torch.optim.SGD(w, 1e-6, fused=True))

    def name(self) -> str:
        return " ".join([self.keys, *{self.loss[0], self.optimizer[0]} - {"mse", "sgd"}])

    def varies_only_training(self) -> bool:
        return self.name() != self.keys or self.keys.startswith(("dropout", "preprocess_f", "preprocess_t"))


def with_module(
    keys: str, batch: int, inputs: list[Shape], module: nn.Module, call: Callable[..., Any]
) -> Case:
    return Case(keys, batch, inputs, lambda *x: call(module, *x), [module])


def flip(x: torch.Tensor) -> torch.Tensor:
    for axis in 2, 3:
        x = torch.where(torch.rand(len(x), 1, 1, 1, device=x.device) < 0.5, x, x.flip(axis))
    return x


def translate(x: torch.Tensor) -> torch.Tensor:
    shifts = 0.2 * torch.rand(len(x), 2, 1, device=x.device) - 0.1
    theta = torch.cat([torch.eye(2, device=x.device).expand(len(x), 2, 2), shifts], 2)
    grid = F.affine_grid(theta, x.shape, align_corners=False)
    return F.grid_sample(x, grid, padding_mode="reflection", align_corners=False)


def image_cases(batch: int, c: int, side: int) -> Iterator[Case]:
    twins: dict[str, Callable[..., Any]] = {
        "batch_normalization": nn.BatchNorm2d(c),
        "layer_normalization axis=1,2,3": nn.LayerNorm((c, side, side)),
        "prelu": nn.PReLU(c),
        "rectifier max_value=6": F.relu6,
        "channel_shuffle split_number=4": lambda x: F.channel_shuffle(x, 4),
        "zero_padding2d padding=2": lambda x: F.pad(x, (2,) * 4),
        "permute direction=2,3,1": lambda x: x.permute(0, 2, 3, 1).contiguous(),
        "transpose": lambda x: x.transpose(1, 2).contiguous(),
        "preprocess_flip": flip,
        "preprocess_translate random_translate=0.05": translate,
        "preprocess_l2norm": lambda x: F.normalize(x, dim=(1, 2, 3)),
        "pooling2d pooling=global_average": lambda x: x.mean((2, 3), True),
        "pooling2d pooling=global_max": lambda x: x.amax((2, 3), True),
    }
    for size, stride, pad in (2, 2, 0), (3, 2, 1), (5, 1, 2):
        keys = f"pool_size={size},{size} stride={stride},{stride} padding={pad}"
        twins[f"pooling2d pooling=max {keys}"] = nn.MaxPool2d(size, stride, pad)
        twins[f"pooling2d pooling=average {keys}"] = nn.AvgPool2d(size, stride, pad, count_include_pad=False)
    for mode in "nearest", "bilinear":
        twins[f"upsample2d upsample={mode} kernel_size=2,2"] = nn.Upsample(scale_factor=2, mode=mode)
    # Size, stride, dilation and groups, of which 0 stands for one a channel.
    filters = [
        (1, 1, 1, 1),
        (3, 1, 1, 1),
        (3, 2, 1, 1),
        (3, 1, 2, 1),
        (5, 1, 1, 1),
        (3, 1, 1, 4),
        (3, 2, 1, 0),
    ]
    for size, stride, step, groups in [*filters, (7, 1, 1, 0)]:
        pad = size // 2 * step
        keys = f"kernel_size={size},{size} stride={stride},{stride} dilation={step},{step} padding={pad}"
        twin = nn.Conv2d(c, c, size, stride, pad, step, groups or c)
        twins[f"conv2d filters={c} {keys} groups={groups or c}"] = twin
    for size in 2, 4:
        keys = f"filters={c // 2} kernel_size={size},{size} stride=2,2 padding={size // 4}"
        twins[f"conv2dtranspose {keys}"] = nn.ConvTranspose2d(c, c // 2, size, 2, size // 4)
    image = (c, side, side)
    for axis in 1, 2, 3:
        twins[f"reduce_sum axis={axis}"] = lambda x, axis=axis: x.sum(axis, True)
        twins[f"reduce_mean axis={axis}"] = lambda x, axis=axis: x.mean(axis, True)
        twins[f"slice axis={axis} start_index=2 end_index={image[axis - 1] - 2}"] = lambda x, axis=axis: (
            x.narrow(axis, 1, x.shape[axis] - 4).contiguous()
        )
        yield Case(f"concat axis={axis}", batch, [image] * 2, lambda *x, axis=axis: torch.cat(x, axis))
    yield from (Case(keys, batch, [image], twin) for keys, twin in twins.items())
    yield Case("multiply", batch, [image, (c, 1, 1)], torch.mul)
    for size, step in (3, 1), (5, 4):
        keys = f"conv1d filters={c} kernel_size={size} dilation={step} padding=same"
        conv = nn.Conv1d(c, c, size, 1, "same", step)
        yield with_module(keys, batch, [(c, 1, side * side)], conv, lambda conv, x: conv(x[:, :, 0]))


def self_attention(parts: nn.ModuleList, x: torch.Tensor, heads: int) -> torch.Tensor:
    q, k, v = parts[0](x[:, 0]).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return parts[1](F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def sequence_cases(batch: int, t: int, w: int) -> Iterator[Case]:
    rows = (1, t, w)
    table, trained = torch.rand(t, w), nn.Parameter(torch.rand(t, w))
    cos, sin = torch.rand(2, t, w // 2)
    activations: dict[str, Callable[..., Any]] = {
        name: getattr(F, name) for name in ("elu", "gelu", "leaky_relu", "mish", "relu", "selu", "softplus")
    } | {
        "sigmoid": torch.sigmoid,
        "tanh": torch.tanh,
        "swish": F.silu,
        "softmax": lambda x: x.softmax(-1),
        "tanh_gelu": lambda x: F.gelu(x, approximate="tanh"),
    }
    twins: dict[str, Callable[..., Any]] = {
        **{f"activation activation={name}": twin for name, twin in activations.items()},
        **{name: getattr(torch, name) for name in ("sqrt", "sin", "cos", "tan", "negative")},
        "pow exponent=1.5": lambda x: x**1.5,
        "rescale scale=2 offset=1": lambda x: x * 2 + 1,
        "dropout dropout_rate=0.3": nn.Dropout(0.3),
        "layer_normalization axis=3": nn.LayerNorm(w),
        "rmsnorm": nn.RMSNorm(w),
        "rotary_embedding pairing=halves": lambda x: rotate(x, cos, sin),
        "positional_encoding": lambda x: x + table,
        f"fully_connected unit={w + 8}": nn.Linear(w, w + 8),
        f"token_head unit={5 * w + 1}": nn.Linear(w, 5 * w + 1, bias=False),
        "feed_forward": nn.Sequential(nn.Linear(w, 4 * w), nn.GELU(), nn.Linear(4 * w, w)),
    }
    yield from (Case(keys, batch, [rows], twin) for keys, twin in twins.items())
    yield Case("position_embedding", batch, [rows], lambda x: x + trained, [trained])
    pairs: dict[str, Callable[..., Any]] = {
        **{name: getattr(torch, name) for name in ("add", "subtract", "divide")},
        "addition": torch.add,
        "swiglu": lambda gate, x: F.silu(gate) * x,
    }
    yield from (Case(keys, batch, [rows] * 2, twin) for keys, twin in pairs.items())
    yield Case("matmul", batch, [(3, t, w // 3), (3, w // 3, t)], torch.matmul)
    yield Case("gather axis=3", batch, [rows] * 2, lambda x, at: x.gather(3, at), ids={1: w})
    keys = f"embedding in_dim={20 * w} out_dim={w}"
    yield Case(keys, batch, [(1, 1, t)], nn.Embedding(20 * w, w), ids={0: 20 * w})

    attend = F.scaled_dot_product_attention
    yield Case("attention scaled_dot_product=true", batch, [(4, t, w // 4)] * 3, attend)
    for heads in 6, 12:
        parts = nn.ModuleList([nn.Linear(w, 3 * w), nn.Linear(w, w)])
        keys = f"transformer_attention num_heads={heads}"
        yield with_module(keys, batch, [rows], parts, lambda parts, x, n=heads: self_attention(parts, x, n))
    for rate in 0, 0.1:
        yield with_module(
            f"multi_head_attention num_heads=6 dropout_rate={rate}",
            batch,
            [rows] * 3,
            nn.MultiheadAttention(w, 6, rate, batch_first=True),
            lambda layer, *x: layer(*(each[:, 0] for each in x), need_weights=False)[0],
        )
    for kind, extra in ("RNN", ""), ("GRU", ""), ("LSTM", ""), ("LSTM", " bidirectional=true"):
        keys = f"{kind.lower()} unit={w // 2} return_sequences=true{extra}"
        layer = getattr(nn, kind)(w, w // 2, batch_first=True, bidirectional=bool(extra))
        yield with_module(keys, batch, [rows], layer, lambda layer, x: layer(x[:, 0])[0])


def vector_cases(batch: int, w: int) -> Iterator[Case]:
    row = (1, 1, w)
    yield Case("batch_normalization axis=3", batch, [row], nn.Sequential(nn.Flatten(), nn.BatchNorm1d(w)))
    for kind in "RNN", "GRU":
        cell, keys = getattr(nn, f"{kind}Cell")(w, w), f"{kind.lower()}cell unit={w}"
        yield with_module(keys, batch, [row] * 2, cell, lambda cell, x, h: cell(x.flatten(1), h.flatten(1)))
    yield with_module(
        f"lstmcell unit={w}",
        batch,
        [row] * 3,
        nn.LSTMCell(w, w),
        lambda cell, x, *state: cell(x.flatten(1), [each.flatten(1) for each in state])[0],
    )
    losses: dict[str, Callable[..., Any]] = {
        "huber": F.huber_loss,
        "cross_sigmoid": F.binary_cross_entropy_with_logits,
        "cross_softmax": lambda x, label: F.cross_entropy(x.flatten(1), label.flatten(1)),
    }
    yield from (Case("identity", batch, [(1, 1, 4 * w)], nn.Identity(), loss=loss) for loss in losses.items())
    optimizers: dict[str, Callable[..., Any]] = {
        "sgd momentum=0.9": lambda w, captured: torch.optim.SGD(w, 1e-6, 0.9, fused=True),
        "adam": lambda w, captured: torch.optim.Adam(w, 1e-6, fused=True, capturable=captured),
        "adamw": lambda w, captured: torch.optim.AdamW(w, 1e-6, fused=True, capturable=captured),
        "adagrad": lambda w, captured: torch.optim.Adagrad(w, 1e-6, foreach=True),
        "rmsprop": lambda w, captured: torch.optim.RMSprop(w, 1e-6, foreach=True, capturable=captured),
    }
    for optimizer in optimizers.items():
        yield Case(f"fully_connected unit={3 * w}", 8, [row], nn.Linear(w, 3 * w), optimizer=optimizer)


def cases(size: str, device: str) -> Iterator[Case]:
    """No kernel is tuned for these sizes. On a GPU the large batches are eight times larger."""
    scale = 8 if device == "cuda" else 1
    small = size == "small"
    yield from image_cases(*((4, 12, 14) if small else (12 * scale, 72, 44)))
    yield from sequence_cases(*((4, 20, 48) if small else (12 * scale, 250, 384)))
    yield from vector_cases(*((8, 40) if small else (300 * scale, 700)))
