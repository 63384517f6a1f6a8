"""Print Trestle's training step time beside PyTorch's best mode, on the CPU in fp32 and on a GPU in bf16."""

import argparse
import json
import math
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
NETWORKS = ["lenet", "mlp", "cnn", "resnet18"]
PRECISIONS = {"cpu": "fp32", "cuda": "bf16"}
MODES = {"cpu": ["eager", "compiled"], "cuda": ["graph", "compiled"]}
# Where it differs from the INI file's.
BATCHES = {("cpu", "resnet18"): 32}


def start(*command: object) -> "subprocess.Popen[str]":
    return subprocess.Popen([str(word) for word in command], stdout=subprocess.PIPE, text=True)


def results(process: "subprocess.Popen[str]") -> list[dict[str, Any]]:
    output = process.communicate()[0]
    if process.returncode != 0:
        sys.exit(f"failed: {process.args!r}")
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def compare(program: Path, device: str, networks: list[str], precision: str) -> None:
    ours, batches = {}, {}
    for network in networks:
        command = [HERE / "ini" / f"{network}.ini", "--engine", device, "--precision", precision, "--json"]
        if (device, network) in BATCHES:
            command += ["--set", f"model.batch_size={BATCHES[device, network]}"]
        batches[network] = results(start(program, "summary", *command))[0]["layers"][0]["shape"][0]
        ours[network] = results(start(program, "bench", *command))[0]["step_ms"]

    def peer(network: str, mode: str) -> "subprocess.Popen[str]":
        script = HERE / "torch_step.py"
        return start(
            sys.executable, script, network, precision, mode, "--device", device, "--batch", batches[network]
        )

    # For a GPU the runs compile side by side, and a lock gives each the machine while it is timed.
    jobs = (peer(network, mode) for network in networks for mode in MODES[device])
    theirs = [results(process)[0] for process in (list(jobs) if device == "cuda" else jobs)]

    peer_name = f"PyTorch {theirs[0]['version']}"
    print(f"\n| {device}, {precision} (batch) | Trestle ms | {peer_name} ms | Its best mode | Speed-up |")
    print("|---|---|---|---|---|")
    ratios = []
    for network in networks:
        best = min((run for run in theirs if run["workload"] == network), key=lambda run: run["step_ms"])
        ratios.append(best["step_ms"] / ours[network])
        times = f"{ours[network]:.3g} | {best['step_ms']:.3g}"
        print(f"| {network} ({batches[network]}) | {times} | {best['mode']} | {ratios[-1]:.2f}x |")
    print(f"| geometric mean | | | | {math.prod(ratios) ** (1 / len(ratios)):.2f}x |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", choices=NETWORKS, action="append", help="by default all")
    parser.add_argument(
        "--device", choices=PRECISIONS, action="append", help="by default each that is present"
    )
    parser.add_argument("--precision", choices=["fp32", "tf32", "bf16"])
    parser.add_argument("--trestle", type=Path, default=HERE.parent / "build" / "trestle")
    args = parser.parse_args()
    engines = {engine["name"]: engine for engine in results(start(args.trestle, "engines", "--json"))}
    for device in args.device or PRECISIONS:
        print(f"\n{device}: {engines[device]['detail']}", flush=True)
        if engines[device]["available"]:
            compare(args.trestle, device, args.network or NETWORKS, args.precision or PRECISIONS[device])


if __name__ == "__main__":
    main()
