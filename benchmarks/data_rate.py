"""Compare the samples per second of `train` on idx, csv and dir data with those of `bench`, on the CPU.

The data is Fashion-MNIST in each format. Every run of `train` is compared with the mean of the runs of
`bench` just before and after it, and the table has the median over rounds. The exit status is 1 if any share
is below --least.
"""

import argparse
import gzip
import json
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
FASHION = Path("/usr/share/datasets/fashion-mnist")
MODEL = ROOT / "benchmarks/ini/cnn.ini"
BATCH = 64


def write_data(folder: Path, count: int) -> dict[str, list[str]]:
    """Returns the keys of [train_set] for each format."""
    pixels = gzip.decompress((FASHION / "train-images-idx3-ubyte.gz").read_bytes())[16 : 16 + 784 * count]
    labels = gzip.decompress((FASHION / "train-labels-idx1-ubyte.gz").read_bytes())[8 : 8 + count]
    (folder / "x.idx").write_bytes(struct.pack(">4I", 0x803, count, 28, 28) + pixels)
    (folder / "y.idx").write_bytes(struct.pack(">2I", 0x801, count) + labels)
    images = np.frombuffer(pixels, np.uint8).reshape(count, 28, 28)
    np.savetxt(folder / "all.csv", np.column_stack([images.reshape(count, -1), list(labels)]), "%d", ",")
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        for ending in "png", "jpg":
            (folder / ending / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / ending / str(label) / f"{number}.{ending}")
    return {
        "idx": ["type=idx", f"path={folder}/x.idx", f"labels={folder}/y.idx"],
        "csv": ["type=csv", f"path={folder}/all.csv", "std=255"],
        "dir, PNG": ["type=dir", f"path={folder}/png"],
        "dir, JPEG": ["type=dir", f"path={folder}/jpg"],
    }


def run(program: Path, command: str, *settings: str) -> list[dict[str, Any]]:
    arguments = [f"--set={setting}" for setting in (f"model.batch_size={BATCH}", *settings)]
    result = subprocess.run([program, command, MODEL, "--json", *arguments], capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(result.stderr)
    return [json.loads(line) for line in result.stdout.splitlines()]


def bench_rate(program: Path) -> float:
    return float(BATCH / run(program, "bench")[0]["step_ms"] * 1000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trestle", type=Path, default=ROOT / "build/trestle")
    parser.add_argument("--samples", type=int, default=60_000, help="at most 60,000")
    parser.add_argument("--epochs", type=int, default=3, help="at least 2")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--least", type=float, default=0.85)
    options = parser.parse_args()

    rows: dict[str, list[tuple[float, float, float, float]]] = {}
    with tempfile.TemporaryDirectory() as folder:
        formats = write_data(Path(folder), options.samples)
        after = bench_rate(options.trestle)
        for name, keys in [*formats.items()] * options.rounds:
            settings = [f"model.epochs={options.epochs}", *(f"train_set.{key}" for key in keys)]
            began = time.perf_counter()
            epochs = run(options.trestle, "train", *settings)
            outside = time.perf_counter() - began - sum(epoch["seconds"] for epoch in epochs)
            before, after = after, bench_rate(options.trestle)
            bench = (before + after) / 2
            first, *later = (epoch["samples"] / epoch["seconds"] / bench for epoch in epochs)
            rows.setdefault(name, []).append((bench, first, statistics.median(later), outside))

    print("| Data | `bench`, samples/s | First epoch | Later epochs | Start-up |\n|---|--:|--:|--:|--:|")
    shares = []
    for name, rounds in rows.items():
        bench, first, rest, outside = (statistics.median(column) for column in zip(*rounds, strict=True))
        print(f"| {name} | {bench:,.0f} | {first:.0%} | {rest:.0%} | {outside:.2f} s |")
        shares += [first, rest]
    sys.exit(min(shares) < options.least)


if __name__ == "__main__":
    main()
