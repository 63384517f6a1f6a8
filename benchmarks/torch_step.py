"""Time one training step (forward, backward, Adam) of a reference workload in PyTorch.

Modes: eager; graph (the whole step replayed as one CUDA graph); compiled (torch.compile, inside
that graph on a GPU). Inputs are already on the device. Prints one JSON line with the median of
seven windows. Several copies may run at once: they compile side by side, and a file lock gives
each the machine alone while it is timed.
"""

import argparse
import collections
import contextlib
import ctypes
import fcntl
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn


class Residual(nn.Module):
    def __init__(self, cin: int, cout: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(cin, cout, 3, stride, 1, bias=False),
            nn.BatchNorm2d(cout),
            nn.ReLU(),
            nn.Conv2d(cout, cout, 3, 1, 1, bias=False),
            nn.BatchNorm2d(cout),
        )
        self.skip = (
            nn.Identity()
            if stride == 1 and cin == cout
            else nn.Sequential(nn.Conv2d(cin, cout, 1, stride, bias=False), nn.BatchNorm2d(cout))
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.relu(self.body(x) + self.skip(x))


def mlp(*widths: int) -> nn.Module:
    layers = [m for a, b in itertools.pairwise(widths) for m in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def resnet18() -> nn.Module:
    plan = [
        (64, 64, 1),
        (64, 64, 1),
        (64, 128, 2),
        (128, 128, 1),
        (128, 256, 2),
        (256, 256, 1),
        (256, 512, 2),
        (512, 512, 1),
    ]
    return nn.Sequential(
        nn.Conv2d(3, 64, 3, 1, 1, bias=False),
        nn.BatchNorm2d(64),
        nn.ReLU(),
        *(Residual(*p) for p in plan),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 100),
    )


# name: (model, input shape, classes)
WORKLOADS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], int]] = {
    "lenet": (
        lambda: nn.Sequential(
            nn.Conv2d(1, 6, 5),
            nn.Sigmoid(),
            nn.AvgPool2d(2),
            nn.Conv2d(6, 12, 5),
            nn.Sigmoid(),
            nn.AvgPool2d(2),
            nn.Flatten(),
            nn.Linear(192, 10),
        ),
        (32, 1, 28, 28),
        10,
    ),
    "mlp": (lambda: mlp(784, 1024, 1024, 10), (128, 784), 10),
    "cnn": (
        lambda: nn.Sequential(
            nn.Conv2d(1, 32, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(32, 64, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            mlp(3136, 128, 10),
        ),
        (64, 1, 28, 28),
        10,
    ),
    "resnet18": (resnet18, (128, 3, 32, 32), 100),
}


def make_step(args: argparse.Namespace) -> Callable[[], None]:
    make, shape, classes = WORKLOADS[args.workload]
    shape = (args.batch or shape[0], *shape[1:])
    model = make().to(args.device)
    x, y = torch.randn(shape, device=args.device), torch.randint(classes, shape[:1], device=args.device)
    if x.dim() == 4:
        model, x = (
            model.to(memory_format=torch.channels_last),
            x.contiguous(memory_format=torch.channels_last),
        )
    captured = args.device == "cuda" and args.mode != "eager"
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True, capturable=captured)

    def loss() -> torch.Tensor:
        with torch.autocast(
            args.device, torch.bfloat16, enabled=args.precision == "bf16", cache_enabled=False
        ):
            return F.cross_entropy(model(x), y)

    forward = torch.compile(loss) if args.mode == "compiled" else loss

    def step() -> None:
        optimizer.zero_grad(set_to_none=True)
        forward().backward()
        optimizer.step()

    with torch.cuda.stream(torch.cuda.Stream()) if captured else contextlib.nullcontext():
        for _ in range(3):
            step()
    if not captured:
        return step
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    graph.keep_alive = step
    replay: Callable[[], None] = graph.replay
    return replay


def window_ms(step: Callable[[], None], count: int, device: str) -> float:
    started = time.perf_counter()
    for _ in range(count):
        step()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / count * 1e3


def kernel_times(step: Callable[[], None]) -> list[tuple[str, int, float]]:
    """Name, launches and microseconds of each GPU kernel in one step, slowest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    times = collections.defaultdict(list)
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name[:100]].append(event.device_time)
    return sorted(((name, len(t), round(sum(t), 1)) for name, t in times.items()), key=lambda row: -row[2])


def keep_freed_memory() -> None:
    """Stop glibc returning memory between steps: the page faults can double a CPU step."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(mmap_max, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("precision", choices=["fp32", "tf32", "bf16"])
    parser.add_argument("mode", choices=["eager", "graph", "compiled"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--kernels", action="store_true", help="add each GPU kernel's time")
    args = parser.parse_args()
    keep_freed_memory()
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = args.precision != "fp32"

    with Path(tempfile.gettempdir(), "torch_step.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        started = time.perf_counter()
        step = make_step(args)
        result = vars(args) | {
            "version": torch.__version__,
            "setup_s": round(time.perf_counter() - started, 1),
        }
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX)
        window_ms(step, 2, args.device)
        count = max(1, int(200 / window_ms(step, 2, args.device)))
        result["step_ms"] = round(statistics.median(window_ms(step, count, args.device) for _ in range(7)), 4)
        if args.device == "cuda":
            result["peak_mib"] = torch.cuda.max_memory_allocated() >> 20
        result["kernels"] = kernel_times(step) if args.kernels else None
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
