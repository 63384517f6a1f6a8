"""Writes ArcFace's ResNet-50 with seeded weights. It has the real ops and sizes, and knows no faces."""

import argparse
from collections.abc import Sequence

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            nn.BatchNorm2d(inputs),
            nn.Conv2d(inputs, width, 3, 1, 1, bias=False),
            nn.BatchNorm2d(width),
            nn.PReLU(width),
            nn.Conv2d(width, width, 3, stride, 1, bias=False),
            nn.BatchNorm2d(width),
        )
        shrink = [nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)]
        self.skip = nn.Sequential(*shrink if stride > 1 else [])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.main(x) + self.skip(x)


def network(depths: Sequence[int], width: int) -> nn.Module:
    layers = [nn.Conv2d(3, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width), nn.PReLU(width)]
    channels = width
    for stage, depth in enumerate(depths):
        for number in range(depth):
            layers.append(Block(channels, width << stage, 2 if number == 0 else 1))
            channels = width << stage
    layers += [nn.BatchNorm2d(channels), nn.Flatten(), nn.Linear(channels * 7 * 7, 512), nn.BatchNorm1d(512)]
    return nn.Sequential(*layers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="the .onnx file to write")
    parser.add_argument("--small", action="store_true", help="one narrow block in each stage")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = network([1] * 4, 4) if arguments.small else network([3, 4, 14, 3], 64)
    faces = torch.rand(4, 3, 112, 112) * 2 - 1
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.bias.normal_(0, 0.1)
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.PReLU):
                layer.weight.mul_(torch.rand_like(layer.weight) + 0.5)
        model(faces)  # Gives the batch norms statistics that fit.
    axes = {"face": {0: "batch"}, "embedding": {0: "batch"}}
    torch.onnx.export(
        model.eval(),
        (faces,),
        arguments.output,
        input_names=["face"],
        output_names=["embedding"],
        dynamic_axes=axes,
        opset_version=11,
        dynamo=False,
    )


if __name__ == "__main__":
    main()
