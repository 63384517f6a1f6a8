"""Times torch.cumsum beside each cumsum row of the benchmark, in the same way.

Usage: build/benchmarks/primitives/primitives cuda cumsum | python benchmarks/primitives/beside_torch.py cuda
"""

import math
import re
import sys
import time

import torch

WINDOW = 2e-3


def microseconds(x: torch.Tensor, axis: int) -> float:
    best = math.inf
    for _ in range(7):
        repeats = 1 + int(WINDOW / best)
        start = time.perf_counter()
        for _ in range(repeats):
            torch.cumsum(x, axis)
        if x.is_cuda:
            torch.cuda.synchronize()
        best = min(best, (time.perf_counter() - start) / repeats)
        if best > 0.1:
            break
    return best * 1e6


def main() -> None:
    rows = re.findall(r"(cumsum \[(\d+), (\d+)\] along (\d)) \| ([\d.]+)", sys.stdin.read())
    print("| Case | us | PyTorch | Speed |\n|---|--:|--:|--:|")
    for name, height, width, axis, ours in rows:
        theirs = microseconds(torch.randn(int(height), int(width), device=sys.argv[1]), int(axis))
        print(f"| {name} | {ours} | {theirs:.2f} | {theirs / float(ours):.2f} |")


if __name__ == "__main__":
    main()
