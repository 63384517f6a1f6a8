"""Times inference of ONNX files on the CPU, in Trestle and in ONNX Runtime, by turns."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime import quantization


def trestle(program: Path, *arguments: str) -> str:
    return subprocess.run([program, *arguments, "--json"], check=True, capture_output=True, text=True).stdout


def in_int8(program: Path, model: str, samples: dict[str, list[int]], folder: Path) -> tuple[str, str]:
    """A model of images, quantised by each side's own tool: int8 weights by channel, uint8 activations."""
    name = onnxruntime.InferenceSession(model).get_inputs()[0].name
    x = np.random.rand(4, *samples[name.lower()][1:]).astype(np.float32)
    np.save(folder / "x.npy", x)
    ours, theirs = (
        str(folder / Path(model).with_suffix(ending).name) for ending in (".safetensors", ".onnx")
    )
    trestle(program, "quantize", model, ours, f"--input={folder / 'x.npy'}", "--seconds=0.01")
    batches = iter([{name: x}])

    class Samples(quantization.CalibrationDataReader):
        def get_next(self) -> object:
            return next(batches, None)

    quantization.quantize_static(
        model, theirs, Samples(), per_channel=True, activation_type=quantization.QuantType.QUInt8
    )
    return ours, theirs


def peer_ms(model: str, samples: dict[str, list[int]], batch: int, seconds: float) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feeds = {}
    for port in session.get_inputs():
        shape = [batch, *samples[port.name.lower()][1 - len(port.shape) :]]
        is_ids = port.type == "tensor(int64)"
        feeds[port.name] = np.ones(shape, np.int64) if is_ids else np.random.rand(*shape).astype(np.float32)
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < seconds:
        start = time.perf_counter()
        session.run(None, feeds)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help=".onnx files with an open batch size")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--seconds", type=float, default=2, help="for each timing")
    parser.add_argument("--rounds", type=int, default=3, help="the best of this many counts")
    parser.add_argument("--int8", action="store_true", help="quantise the models first")
    parser.add_argument("--program", type=Path, default=Path(__file__).parent.parent / "build/trestle")
    arguments = parser.parse_args()
    print("| Model | Batch | Trestle, ms | ONNX Runtime, ms | Speed-up |\n|---|---|---|---|---|")
    for model in arguments.models:
        layers = json.loads(trestle(arguments.program, "summary", model))["layers"]
        samples = {layer["name"]: layer["shape"] for layer in layers}
        folder = tempfile.TemporaryDirectory()
        own, peer = (
            in_int8(arguments.program, model, samples, Path(folder.name))
            if arguments.int8
            else (model, model)
        )
        for batch in arguments.batches:
            options = ["--inference", f"--set=model.batch_size={batch}", f"--seconds={arguments.seconds}"]
            ours, theirs = [], []
            for _ in range(arguments.rounds):
                ours.append(json.loads(trestle(arguments.program, "bench", own, *options))["step_ms"])
                theirs.append(peer_ms(peer, samples, batch, arguments.seconds))
            cells = [
                Path(model).stem,
                batch,
                f"{min(ours):.4g}",
                f"{min(theirs):.4g}",
                f"{min(theirs) / min(ours):.2f}",
            ]
            print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    main()
