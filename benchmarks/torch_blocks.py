"""A transformer's layers in PyTorch, as its users write them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

from networks import Layer


class Positions(nn.Module):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(layer.shape[1:]))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.weight


class Attention(nn.Module):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        _, rows, width = layer.shape
        self.layer, self.size = layer, width // layer.heads
        self.widths = [width, *[layer.groups * self.size] * 2]
        self.projections = nn.ModuleList(
            nn.Linear(width, each, layer.bias)
            for each in ([sum(self.widths)] if layer.joined else self.widths)
        )
        self.output = nn.Linear(width, width, layer.bias)
        angles = torch.arange(rows)[:, None, None] / 10000 ** (torch.arange(0, self.size, 2) / self.size)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def prepared(self, x: torch.Tensor) -> torch.Tensor:
        y = x
        if self.layer.rotary:
            a, b = x.chunk(2, -1)
            y = torch.cat([a * self.cos - b * self.sin, a * self.sin + b * self.cos], -1)
        return (F.rms_norm(y, [self.size], eps=1e-6) if self.layer.qk_norm else y).type_as(x)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = [projection(x) for projection in self.projections]
        q, k, v = (
            part.unflatten(-1, (-1, self.size))
            for part in (parts[0].split(self.widths, -1) if self.layer.joined else parts)
        )
        q, k, v = (part.transpose(1, 2) for part in (self.prepared(q), self.prepared(k), v))
        grouped = self.layer.groups < self.layer.heads
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped)
        return self.output(y.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        width = layer.shape[2]
        self.up, self.down = nn.Linear(width, 4 * width, layer.bias), nn.Linear(4 * width, width, layer.bias)
        activations: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
            "tanh_gelu": lambda x: F.gelu(x, approximate="tanh"),
            # As a product, because autocast would take a power in fp32.
            "squared_relu": lambda x: F.relu(x) * F.relu(x),
        }
        self.activate = activations[layer.hidden_activation]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(self.activate(self.up(x)))


class Head(nn.Module):
    """Its logits have a row for each position of each sample."""

    def __init__(self, layer: Layer, width: int) -> None:
        super().__init__()
        self.weight, self.cap = nn.Parameter(0.02 * torch.randn(layer.shape[2], width)), layer.soft_cap

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        logits = F.linear(x, self.weight).flatten(0, 1)
        return self.cap * torch.tanh(logits / self.cap) if self.cap else logits
