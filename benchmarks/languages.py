"""Time the C, Python and Node.js APIs on lenet: training beside the command, and the rest beside PyTorch.

Training alternates between the three, each in a process of its own, and the result is the median over rounds
of each one's best epoch, as a share of the command's. The exit status is 1 if a share is below 97%, or if
predicting one sample takes more than a third of PyTorch's time.
"""

import argparse
import ctypes
import importlib.metadata
import json
import os
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

import networks
from torch_peer import build

ROOT = Path(__file__).resolve().parent.parent
MODEL = networks.path_of("lenet")
FASHION = "/usr/share/datasets/fashion-mnist/t10k"
SETTINGS = {
    "model.epochs": 3,
    "model.batch_size": 8,  # Short steps, so that what a language adds to each would show.
    "train_set.type": "idx",
    "train_set.path": f"{FASHION}-images-idx3-ubyte.gz",
    "train_set.labels": f"{FASHION}-labels-idx1-ubyte.gz",
}
# Each prints a line of JSON from a callback at each epoch, as the command does.
PYTHON = """import json, sys, trestle
trestle.load(sys.argv[1], settings=json.loads(sys.argv[2])).fit(
    on_epoch=lambda epoch: print(json.dumps(epoch._asdict())), on_progress=lambda _: None)"""
NODE = """require(process.argv[3]).load(process.argv[1], JSON.parse(process.argv[2])).then((model) =>
    model.fit({ onEpoch: (epoch) => console.log(JSON.stringify(epoch)), onProgress() {} }))"""
NODE_PREDICT = """require(process.argv[2]).load(process.argv[1]).then(async (model) => {
    const samples = +process.argv[3], x = new Float32Array(784 * samples), times = [];
    const shaped = samples > 1 ? require(process.argv[2]).tensor(x).reshape([samples, 784]) : x;
    for (let i = 0; i < 5 + 5000 / samples; ++i) {
      const began = performance.now();
      await model.predict(shaped);
      times.push(performance.now() - began);
    }
    console.log(times.sort((a, b) => a - b)[times.length >> 1] / 1000);
})"""
MANY = 20_000


def output_of(command: Sequence[object]) -> str:
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, check=True).stdout


def samples_per_second(command: Sequence[object]) -> float:
    epochs = [json.loads(line) for line in output_of(command).splitlines()]
    return float(max(epoch["samples"] / epoch["seconds"] for epoch in epochs))


def training_shares(build_folder: Path, rounds: int) -> dict[str, float]:
    command = [
        build_folder / "trestle",
        "train",
        MODEL,
        "--json",
        *(f"--set={k}={v}" for k, v in SETTINGS.items()),
    ]
    others = {
        "Python": [sys.executable, "-c", PYTHON, MODEL, json.dumps(SETTINGS)],
        "Node.js": ["node", "-e", NODE, MODEL, json.dumps(SETTINGS), build_folder / "bindings/node"],
    }
    shares: dict[str, list[float]] = {name: [] for name in others}
    before = samples_per_second(command)
    for _ in range(rounds):
        for name, other in others.items():
            rate, after = samples_per_second(other), samples_per_second(command)
            shares[name].append(2 * rate / (before + after))
            before = after
    return {name: statistics.median(each) for name, each in shares.items()}


def seconds_per_call(calls: Sequence[Callable[[], object]], repeats: int) -> list[float]:
    """The median of windows that alternate between the calls."""
    windows = [[timeit.timeit(call, number=repeats) / repeats for call in calls] for _ in range(15)]
    return [statistics.median(each) for each in zip(*windows, strict=True)]


def c_prediction(build_folder: Path, samples: int) -> Callable[[], None]:
    """Through ctypes, which adds about a microsecond."""
    library = ctypes.CDLL(str(build_folder / "libtrestle.so"))
    model, info, inputs, outputs = (ctypes.c_void_p() for _ in range(4))

    def call(name: str, *arguments: object) -> None:
        if library[name](*arguments) != 0:
            sys.exit(f"{name} failed")

    call("ml_train_model_construct_with_conf", bytes(MODEL), ctypes.byref(model))
    call("ml_train_model_compile", model, None)
    call("ml_train_model_get_input_tensors_info", model, ctypes.byref(info))
    call("ml_tensors_info_set_tensor_dimension", info, 0, (ctypes.c_uint * 4)(samples, 1, 28, 28))
    call("ml_tensors_data_create", info, ctypes.byref(inputs))
    arguments = model, inputs, ctypes.byref(outputs)
    call("ml_train_model_inference", *arguments)

    def predict() -> None:
        library.ml_tensors_data_destroy(outputs)
        library.ml_train_model_inference(*arguments)

    return predict


def prediction_seconds(build_folder: Path, samples: int) -> dict[str, float]:
    """From one array to another. PyTorch gets its best number of threads, and batches of 256."""
    import trestle

    x = np.random.default_rng(0).random((samples, 1, 28, 28), np.float32)
    ours, theirs = trestle.load(MODEL), build(networks.read(MODEL), probabilities=True).eval()

    def peer() -> object:
        given = torch.from_numpy(x)
        return (theirs(given) if samples == 1 else torch.cat([*map(theirs, given.split(256))])).numpy()

    calls = {"C": c_prediction(build_folder, samples), "Python": lambda: ours.predict(x), "PyTorch": peer}
    results = []
    for threads in {1, len(os.sched_getaffinity(0))}:
        torch.set_num_threads(threads)
        with torch.inference_mode():
            times = seconds_per_call([*calls.values()], 500 if samples == 1 else 1)
        results.append(dict(zip(calls, times, strict=True)))
    node = float(output_of(["node", "-e", NODE_PREDICT, MODEL, build_folder / "bindings/node", samples]))
    return {"Node.js": node} | min(results, key=lambda each: each["PyTorch"])


def import_seconds(name: str) -> float:
    def once() -> float:
        began = time.perf_counter()
        output_of([sys.executable, "-c", f"import {name}"])
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(3))


def installed_mebibytes(name: str) -> float:
    files = (Path(str(file.locate())) for file in importlib.metadata.files(name) or [])
    return sum(file.stat().st_size for file in files if file.exists()) / 2**20


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    folder = options.build.resolve()
    os.environ["PYTHONPATH"] = str(folder / "bindings/python")
    sys.path.insert(0, os.environ["PYTHONPATH"])

    shares = training_shares(folder, options.rounds)
    for name, share in shares.items():
        print(f"training from {name}: {share:.1%} of the command's rate")
    one, many = prediction_seconds(folder, 1), prediction_seconds(folder, MANY)
    for name in one:
        print(f"from {name}: one sample in {one[name] * 1e6:.1f} us, {MANY} in {many[name] * 1e3:.0f} ms")
    for name in "trestle", "torch":
        print(f"starting Python and importing {name}: {import_seconds(name):.3f} s")
    print(f"PyTorch's own files: {installed_mebibytes('torch'):.0f} MiB")
    return 0 if min(shares.values()) >= 0.97 and one["Python"] <= one["PyTorch"] / 3 else 1


if __name__ == "__main__":
    sys.exit(main())
