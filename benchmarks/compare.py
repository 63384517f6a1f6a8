"""Measure Trestle beside the best of PyTorch, JAX and ONNX Runtime, and say which requirements are met."""

import argparse
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import report
import results
import steps
import tables
from machine import Machine
from networks import HERE
from real_training import RealTraining

PEERS = {"torch": "PyTorch", "jax": "JAX", "onnx": "ONNX Runtime"}
# Of a time limit, the seconds that are kept for real training, which runs last.
REAL_SECONDS = {"cuda": 35, "cpu": 5}
MEMORY_GIB = {"cuda": 40, "cpu": 8}
EVERY_NETWORK = tables.NETWORKS + tables.TRANSFORMERS


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=tables.PRECISIONS, help="by default cuda if it is present")
    add("--table", choices=tables.NAMES, nargs="+", default=tables.NAMES, help="by default all")
    add("--network", choices=[*EVERY_NETWORK, "all"], nargs="+", default=[], help="by default the usual")
    add("--only", type=re.compile, default="", help="rows like 'training mlp (7) bf16' that match this")
    add("--peer", choices=PEERS, nargs="+", default=list(PEERS), help="by default all")
    add("--minutes", type=float, help="stop after this long, and print what there is")
    add("--output", type=Path, default=HERE.parent / "build" / "results.jsonl", help="results are appended")
    add("--peers-from", type=Path, nargs="+", default=[], help="run only Trestle, against recorded peers")
    add("--show", type=Path, nargs="+", default=[], help="run nothing, and print these results")
    add("--jobs", type=int, help="how many prepare side by side; by default it follows the cores")
    add("--memory", type=float, help="roughly the GiB that they may take together")
    add("--trestle", type=Path, default=HERE.parent / "build" / "trestle")
    add("--python", default=sys.executable, help="an interpreter that has PyTorch and ONNX Runtime")
    add("--jax-python", help="one that has JAX; by default the same")
    add("--fashion-mnist", type=Path, default=Path("/usr/share/datasets/fashion-mnist"), help="its folder")
    options = parser.parse_args()
    options.trestle = options.trestle.absolute()
    for path in options.show or [options.trestle, *options.peers_from]:
        if not path.is_file():
            parser.error(f"there is no file {path}")
    if not options.show and not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent} for --output")
    options.jax_python = options.jax_python or options.python
    options.network = EVERY_NETWORK if "all" in options.network else options.network
    return options


def find_device(options: argparse.Namespace) -> tuple[str, str]:
    """Its name and its description."""
    output = subprocess.run([options.trestle, "engines", "--json"], check=True, stdout=subprocess.PIPE).stdout
    engines = {engine["name"]: engine for engine in map(json.loads, output.splitlines())}
    device = options.device or ("cuda" if engines.get("cuda", {}).get("available") else "cpu")
    engine = engines.get(device, {"available": False, "detail": "this build lacks it"})
    if not engine["available"]:
        sys.exit(f"{device} is not available: {engine['detail']}")
    return device, engine["detail"]


def chosen_tables(device: str, options: argparse.Namespace) -> list[tables.Table]:
    return [table for table in tables.tables(device, options.network) if table.name in options.table]


def measure(device: str, log: results.Log, options: argparse.Namespace) -> None:
    def machine_for(kept: float) -> Machine:
        return Machine(device, options.minutes and 60 * options.minutes - kept - log.seconds())

    chosen = chosen_tables(device, options)
    rows = list(dict.fromkeys(row for table in chosen for row in table.rows))
    rows = [row for row in rows if options.only.search(str(row))]
    peers = [] if options.peers_from else [PEERS[name] for name in options.peer]
    jobs = steps.jobs_for(rows, [*peers, results.OURS])
    # The first table is the last to be lost to a time limit. Otherwise the slowest compiles start first.
    jobs.sort(key=lambda job: (job.row not in chosen[0].rows, -job.effort))
    options.memory = options.memory or MEMORY_GIB[device]
    machine = machine_for(REAL_SECONDS[device] if "real" in options.table else 0)
    steps.Runner(machine, log, options).run(jobs)
    seconds = log.seconds()
    print(
        f"{len(rows)} rows took {seconds:.0f} s, {machine.seconds_alone:.0f} s of it timing", file=sys.stderr
    )

    if "real" in options.table:
        machine = machine_for(0)
        try:
            RealTraining(machine, log, options).run(with_peer="PyTorch" in peers)
        finally:
            machine.close()


def show(device: str, records: list[results.Record], options: argparse.Namespace) -> None:
    print(f"\n## {report.heading(device, records)}")
    for table in chosen_tables(device, options):
        print(f"\n{report.step_table(table, records)}")
    if "real" in options.table:
        print(f"\n{report.real_table(device, records)}")


def main() -> None:
    options = parse()
    records = results.read(options.show or options.peers_from)
    if options.show:
        for device in [options.device] if options.device else sorted({r["device"] for r in records}):
            show(device, records, options)
        return
    device, hardware = find_device(options)
    records = [
        r for r in records if r.get("side") in PEERS.values() or r.get("measure") == "peer_to_accuracy"
    ]
    log = results.Log(options.output)
    log.add({"device": device, "hardware": hardware})
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        measure(device, log, options)
    except KeyboardInterrupt:
        sys.exit("interrupted")
    finally:
        show(device, records + log.records, options)


if __name__ == "__main__":
    main()
