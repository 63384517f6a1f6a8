"""Time a data-parallel training step.

On the CPU: ranks of one thread each against one such process, and against PyTorch's DDP over gloo.
The exit status is 1 unless the ranks reach --least of a perfect speed-up, and beat PyTorch.

With --estimate: what the collectives cost a single rank, and from that an estimate for many GPUs.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import networks

ROOT = Path(__file__).resolve().parent.parent
# Assumed, not measured: GPUs, the bandwidth of a ring in bytes a second, and the latency of a collective.
CLUSTERS = [(8, 200e9, 20e-6), (64, 100e9, 60e-6)]


def launch(ranks: int, *command: object) -> dict[str, Any]:
    """With no ranks, there is no launcher."""
    launcher = ["mpirun", "--allow-run-as-root", "-n", ranks] if ranks else []
    words = [str(word) for word in (*launcher, *command)]
    result: dict[str, Any] = json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout)
    return result


def bench(options: argparse.Namespace, ranks: int, *settings: str) -> dict[str, Any]:
    settings = (f"batch_size={options.batch}", "threads=1", f"engine={options.engine}", *settings)
    if options.engine == "cuda":
        settings += ("precision=bf16",)
    keys = [f"--set=model.{setting}" for setting in settings]
    return launch(ranks, options.program, "bench", networks.path_of(options.network), "--json", *keys)


def time_pytorch(options: argparse.Namespace) -> None:
    """Runs on each rank. Its batch norm takes each rank's own statistics, which saves it those exchanges."""
    import torch

    import torch_peer
    from tables import Row

    rank, ranks = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    torch.set_num_threads(1)
    network = networks.read(networks.path_of(options.network))
    row = Row("cpu", options.network, "fp32", options.batch // ranks, "training")
    model, inputs = torch_peer.build(network), torch_peer.random_inputs(network, row.batch, "cpu")
    if network.has("conv"):
        model.to(memory_format=torch.channels_last)
        inputs = [x.contiguous(memory_format=torch.channels_last) for x in inputs]
    if ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", options.meet_at.as_uri(), rank=rank, world_size=ranks)
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    step = torch_peer.training_step(network, row, model, inputs, "eager")
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - began)
    if rank == 0:
        # DistributedDataParallel arranges its buckets anew in the second step.
        options.meet_at.with_suffix(".json").write_text(json.dumps(1e3 * statistics.median(seconds[2:])))
    if ranks > 1:
        torch.distributed.destroy_process_group()


def pytorch_ms(options: argparse.Namespace, ranks: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        own = [options.network, f"--batch={options.batch}", f"--meet-at={folder}/store"]
        launcher = ["mpirun", "--allow-run-as-root", "-n", str(ranks)]
        subprocess.run([*launcher, sys.executable, __file__, *own], check=True, stdout=subprocess.DEVNULL)
        return float(Path(folder, "store.json").read_text())


def one_round(options: argparse.Namespace) -> dict[str, float]:
    ranks = options.ranks
    return {
        "Trestle, one process": bench(options, 0)["step_ms"],
        f"Trestle, {ranks} ranks": bench(options, ranks)["step_ms"],
        f"Trestle, {ranks} ranks, sharded": bench(options, ranks, "shard_optimizer=true")["step_ms"],
        "PyTorch, one process": pytorch_ms(options, 1),
        f"PyTorch, {ranks} ranks": pytorch_ms(options, ranks),
    }


def compare_on_cpu(options: argparse.Namespace) -> bool:
    rounds = [one_round(options) for _ in range(options.rounds)]
    rows = {name: statistics.median(times[name] for times in rounds) for name in rounds[0]}
    alone, shared, _, peer_alone, peer = rows.values()
    print(f"| {options.network} ({options.batch}) | Step, ms | Against its one process |\n|---|---|---|")
    for name, ms in rows.items():
        print(f"| {name} | {ms:.0f} | {(alone if name.startswith('Trestle') else peer_alone) / ms:.2f}x |")
    return bool(alone / shared >= options.least * options.ranks and shared < peer)


def estimate_for_gpus(options: argparse.Namespace) -> bool:
    pairs = [(bench(options, 0), bench(options, 1)) for _ in range(options.rounds)]
    alone, shared = (statistics.median(run["step_ms"] for run in runs) for runs in zip(*pairs, strict=True))
    print(f"{options.network} ({options.batch}): {alone:.3f} ms alone")
    print(f"as one rank: {shared:.3f} ms, {shared / alone - 1:+.1%}")
    pooled = pairs[0][1] | {"step_ms": shared}
    if networks.read(networks.path_of(options.network)).has("batch_normalization"):
        pooled = bench(options, 1, "sync_batch_norm=true")
    step, count, mib = pooled["step_ms"], pooled["collectives"], pooled["exchanged_mib"]
    print(f"with all that several ranks run: {step:.3f} ms, {count} collectives, {mib:.1f} MiB")
    for gpus, bandwidth, latency in CLUSTERS:
        # At best the backward pass, two thirds of the step, hides the transfers. At worst nothing does.
        transfers, waits = 1e3 * 2 * (gpus - 1) / gpus * mib * 2**20 / bandwidth, 1e3 * count * latency
        worst, best = (
            gpus * alone / (step + waits + ms) for ms in (transfers, max(transfers - step * 2 / 3, 0))
        )
        print(f"estimate for {gpus} GPUs, each with this batch: {worst:.1f}x to {best:.1f}x")
    return bool(shared < 1.03 * alone)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("network", nargs="?", default="resnet18")
    parser.add_argument("--engine", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--estimate", action="store_true")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--batch", type=int, help="of all ranks together; by default the INI file's")
    parser.add_argument("--least", type=float, default=0.85)
    parser.add_argument("--rounds", type=int, default=3, help="each figure is their median")
    parser.add_argument("--program", type=Path, default=ROOT / "build/trestle")
    parser.add_argument("--meet-at", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.engine == "cuda" and not options.estimate:
        parser.error("--engine cuda needs --estimate")
    options.batch = options.batch or networks.read(networks.path_of(options.network)).batch
    if options.meet_at:
        time_pytorch(options)
        return 0
    return 0 if (estimate_for_gpus if options.estimate else compare_on_cpu)(options) else 1


if __name__ == "__main__":
    sys.exit(main())
