"""Times `trestle generate` on the CPU beside llama-bench, on the same GGUF files and threads.

Usage: generation.py FOLDER [--shapes 135m 1b] [--types Q8_0 Q4_0] [--prompt 448] [--new 64] [--peer COMMAND]

Files of seeded weights are made in FOLDER unless they are there, by llama-quantize, so that they have its mix
of types. The programs take turns, and each figure is the median of the rounds.
"""

import argparse
import ctypes
import json
import os
import shlex
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import llama_shapes

PROGRAM = os.environ.get("TRESTLE", str(Path(__file__).resolve().parent.parent / "build" / "trestle"))


class Figures(NamedTuple):
    """Tokens a second, and the peak of resident memory."""

    prompt: float
    new: float
    megabytes: float


def made(folder: Path, shape: str, kind: str) -> Path:
    file, whole = folder / f"{shape}-{kind}.gguf", folder / f"{shape}-F16.gguf"
    if not file.exists() and not whole.exists():
        with tempfile.TemporaryDirectory(dir=folder) as source:
            llama_shapes.write(shape, Path(source))
            output([PROGRAM, "convert", source, whole, "--type", "F16"])
    if not file.exists():
        output(["llama-quantize", whole, file, kind])
    return file


def output(command: list[object]) -> str:
    return subprocess.run([str(word) for word in command], check=True, capture_output=True, text=True).stdout


def measured(command: list[object]) -> tuple[str, float]:
    """Its output and its peak megabytes. A child of this process would count this one's memory too."""
    with tempfile.NamedTemporaryFile("r") as report:
        return output(["time", "-f", "%M", "-o", report.name, *command]), int(report.read()) * 1024 / 1e6


def ours(file: Path, options: argparse.Namespace) -> Figures:
    command: list[object] = [PROGRAM, "generate", file, "--engine", "cpu", "--threads", options.threads]
    command += ["--prompt", "7" * options.prompt, "--max-tokens", options.new, "--ignore-end", "--json"]
    text, megabytes = measured(command)
    result = json.loads(text)
    return Figures(result["prompt_tokens_per_s"], result["tokens_per_s"], megabytes)


def theirs(peer: str, file: Path, options: argparse.Namespace) -> Figures:
    """Flash attention is its faster setting. Memory is the first run's, as the second copies its cache."""
    command: list[object] = [
        *shlex.split(peer),
        "-m",
        file,
        "-t",
        options.threads,
        "-fa",
        1,
        "-r",
        1,
        "-o",
        "json",
    ]
    prompt, first = measured([*command, "-p", options.prompt, "-n", 0])
    new, _ = measured([*command, "-p", 0, "-n", options.new, "-d", options.prompt])
    return Figures(json.loads(prompt)[0]["avg_ts"], json.loads(new)[0]["avg_ts"], first)


def bandwidth(parts: list[np.ndarray]) -> float:
    """Bytes a second of a plain read, with a thread for each part. NumPy's own reductions are slower."""
    search = ctypes.CDLL(None).memchr
    with ThreadPoolExecutor(len(parts)) as pool:

        def rate() -> float:
            began = time.perf_counter()
            list(pool.map(lambda part: search(part.ctypes, 0, ctypes.c_size_t(part.nbytes)), parts))
            return sum(part.nbytes for part in parts) / (time.perf_counter() - began)

        return max(rate() for _ in range(8))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shapes", nargs="+", default=["135m", "1b"], choices=llama_shapes.SHAPES)
    parser.add_argument("--types", nargs="+", default=["Q8_0", "Q4_0"])
    parser.add_argument("--peer", nargs="+", default=["llama-bench"], help="a command for each build of it")
    cores = len(os.sched_getaffinity(0))
    for name, default in (("prompt", 448), ("new", 64), ("rounds", 3), ("threads", cores)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    parts = np.array_split(np.ones(1 << 30, np.uint8), options.threads)
    print("| File | Program | Prompt | New tokens | Peak MB | Share of bandwidth |")
    for shape in options.shapes:
        for kind in options.types:
            file = made(options.folder, shape, kind)
            rounds, reads = [], []
            for _ in range(options.rounds):
                reads.append(bandwidth(parts))
                rounds.append([ours(file, options), *(theirs(peer, file, options) for peer in options.peer)])
            for name, runs in zip(["Trestle", *options.peer], zip(*rounds, strict=True), strict=True):
                prompt, new, megabytes = map(statistics.median, zip(*runs, strict=True))
                # The head is tied, so a token reads the whole file.
                shares = [run.new * file.stat().st_size / read for run, read in zip(runs, reads, strict=True)]
                share = f"{statistics.median(shares):.0%} of {statistics.median(reads) / 1e9:.0f} GB/s"
                print(
                    f"| {file.stem} | {name} | {prompt:,.0f} | {new:.1f} | {megabytes:,.0f} | {share} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
