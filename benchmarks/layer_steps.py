"""Time each layer type, loss and optimizer beside PyTorch, small and large, in training and in inference.

Inference is the layer alone. For training, a trained number is added to each input, so that the layer must
pass gradients back, and a loss and an optimizer follow. PyTorch is eager, with the faster layout for images,
and on a GPU its step is one CUDA graph. The exit status is 1 if a row is more than 10% behind.
"""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

import layer_cases
import report
import results
import torch_peer
import worker

ROOT = Path(__file__).resolve().parent.parent
BEHIND = 1.1
# PyTorch has kernels for these in both layouts.
WINDOWED = ("conv2d", "pooling2d", "upsample2d")


@dataclass
class Row:
    case: layer_cases.Case
    size: str
    task: str

    def name(self) -> str:
        return f"{self.task} {self.size} {self.case.name()}"


def section(name: str, keys: str, **more: object) -> str:
    settings = f"type={keys}".split() + [f"{key}={value}" for key, value in more.items()]
    return "\n".join([f"[{name}]", *settings, ""])


def ini_of(row: Row, options: argparse.Namespace) -> str:
    case, training = row.case, row.task == "training"
    text = f"[Model]\nbatch_size={case.batch}\nengine={options.device}\nprecision={options.precision}\n"
    names = []
    for i, shape in enumerate(case.inputs):
        text += section(f"x{i}", "input", input_shape=":".join(map(str, shape)))
        names.append(f"x{i}")
        if training and i not in case.ids:
            text += section(f"offset{i}", "weight dim=1:1:1 weight_initializer=ones")
            text += section(f"moved{i}", "addition", input_layers=f"x{i},offset{i}")
            names[-1] = f"moved{i}"
    text += section("layer", case.keys, input_layers=",".join(names))
    if training:
        text += section("loss", case.loss[0]) + section("Optimizer", case.optimizer[0], learning_rate=1e-6)
    return text


@contextlib.contextmanager
def trestle(options: argparse.Namespace) -> Iterator[Callable[[Row, float], dict[str, Any]]]:
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([options.program], stdin=pipe, stdout=pipe, text=True) as process,
    ):

        def measure(row: Row, seconds: float) -> dict[str, Any]:
            path = Path(folder, "layer.ini")
            path.write_text(ini_of(row, options))
            print(row.task, seconds, path, file=process.stdin, flush=True)
            if not (process.stdout and (line := process.stdout.readline())):
                sys.exit(f"Trestle failed at {row.name()}")
            result: dict[str, Any] = json.loads(line)
            return result

        yield measure


def twin_step(row: Row, options: argparse.Namespace, layout: torch.memory_format) -> worker.Step:
    case, training, on_gpu = row.case, row.task == "training", options.device == "cuda"
    parts = [case.twin, *case.parts]
    modules = nn.ModuleList(part for part in parts if isinstance(part, nn.Module))
    modules.train(training).to(memory_format=layout)
    weights = [*modules.parameters(), *(part for part in parts if isinstance(part, nn.Parameter))]
    # Given no negative value, PyTorch would skip half of these formulas.
    draw = torch.randn if case.keys.startswith(("activation", "prelu", "rectifier")) else torch.rand
    inputs = [
        torch.randint(case.ids[i], (case.batch, *shape)) if i in case.ids else draw(case.batch, *shape)
        for i, shape in enumerate(case.inputs)
    ]
    offsets = {i: nn.Parameter(torch.ones(1)) for i in range(len(inputs)) if training and i not in case.ids}
    weights += offsets.values()

    def forward() -> torch.Tensor:
        reduced = torch.autocast(options.device, torch.bfloat16, options.precision == "bf16", False)
        with torch.set_grad_enabled(training), reduced:
            moved = (x + offsets[i] if i in offsets else x for i, x in enumerate(inputs))
            y = case.twin(*(x.contiguous(memory_format=layout) for x in moved))
            # As Trestle does, it takes and gives channels-first.
            return y.contiguous() if layout == torch.channels_last else y

    labels = torch.rand_like(forward().detach(), dtype=torch.float32)
    facts = {"parameters": sum(each.numel() for each in weights), "values": labels.numel()}
    with torch.device("cpu"):  # Adagrad reads its count of steps on the host.
        optimizer = case.optimizer[1](weights, captured=on_gpu) if training else None

    def step() -> None:
        y = forward()
        if optimizer:
            optimizer.zero_grad(set_to_none=True)
            case.loss[1](y.float(), labels).backward()
            optimizer.step()

    if not on_gpu:
        return worker.Step(step, facts)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch_peer.side_stream()):
        step()
        step()
    return torch_peer.as_graph(step, facts)


def measure(row: Row, ours: dict[str, Any], options: argparse.Namespace) -> dict[str, Any]:
    times = []
    for layout in [torch.contiguous_format, torch.channels_last][: 1 + row.case.keys.startswith(WINDOWED)]:
        step = twin_step(row, options, layout)
        if any(ours[key] != value for key, value in step.facts.items()):
            sys.exit(f"{row.name()}: the twin has {step.facts}, and Trestle {ours}")
        times.append(worker.step_ms(step, options.device, options.seconds / worker.WINDOWS))
    return {"row": row.name(), "ours": ours["ms"], "theirs": min(times), "kernels": ours["kernels"]}


def is_behind(record: dict[str, Any]) -> bool:
    return bool(record["ours"] > BEHIND * record["theirs"])


def prepare_kernels(rows: list[Row], options: argparse.Namespace) -> None:
    """Fills the kernel cache from several processes, as compiling takes longer than the timing does."""

    def prepare(share: list[Row]) -> None:
        with trestle(options) as ours:
            for row in share:
                ours(row, 1e-6)

    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(prepare, [rows[first :: options.jobs] for first in range(options.jobs)]))


def run(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    torch.set_default_device(options.device)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = options.precision != "fp32"
    worker.keep_freed_memory()
    rows = [
        row
        for size in ("small", "large")
        for case in layer_cases.cases(size, options.device)
        for task in ["training", "inference"][: 1 if case.varies_only_training() else 2]
        if re.search(options.only, (row := Row(case, size, task)).name())
    ]
    if options.jobs > 1:
        prepare_kernels(rows, options)
    with trestle(options) as ours:
        for row in rows:
            record = measure(row, ours(row, options.seconds), options)
            # A row that misses is timed again on both sides, and each keeps its best.
            for _ in range(options.retries):
                if is_behind(record):
                    again = measure(row, ours(row, options.seconds), options)
                    record |= {side: min(record[side], again[side]) for side in ("ours", "theirs")}
            yield record


def show(records: list[dict[str, Any]]) -> bool:
    groups: dict[str, list[dict[str, Any]]] = {}
    for record in records:
        groups.setdefault(" ".join(record["row"].split()[:2]), []).append(record)
    lines = [["Rows", "Within 10%", "Geometric mean of the speed-ups"]]
    for name, group in groups.items():
        mean = results.geometric_mean([each["theirs"] / each["ours"] for each in group])
        within = sum(not is_behind(each) for each in group)
        lines.append([name, f"{within} of {len(group)}", report.number(mean, "x")])
    print(report.markdown(lines), end="\n\n")
    behind = sorted(filter(is_behind, records), key=lambda each: each["theirs"] / each["ours"])
    lines = [["Behind", "Trestle ms", "PyTorch ms", "Slowest kernels, ms"]]
    for each in behind:
        slowest = sorted(each["kernels"], key=lambda kernel: -kernel[1])[:3]
        kernels = ", ".join(f"{name} {report.number(ms)}" for name, ms in slowest)
        lines.append([each["row"], report.number(each["ours"]), report.number(each["theirs"]), kernels])
    print(report.markdown(lines))
    return not behind


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["fp32", "tf32", "bf16"], default="fp32")
    parser.add_argument(
        "--only", default="", help="a regular expression for rows such as `training small lstm`"
    )
    parser.add_argument("--seconds", type=float, default=0.1, help="for each side of a row")
    parser.add_argument("--retries", type=int, default=2)
    parser.add_argument(
        "--jobs", type=int, default=1, help="processes that compile a GPU's kernels beforehand"
    )
    parser.add_argument("--program", type=Path, default=ROOT / "build/layer_steps")
    parser.add_argument("--output", type=Path, default=ROOT / "build/layer_steps.jsonl")
    parser.add_argument("--show", type=Path, help="prints the tables of such a file")
    options = parser.parse_args()
    if not options.show:
        with options.output.open("w") as file:
            for record in run(options):
                print(json.dumps(record), file=file, flush=True)
    lines = (options.show or options.output).read_text().splitlines()
    return 0 if show([json.loads(line) for line in lines]) else 1


if __name__ == "__main__":
    sys.exit(main())
