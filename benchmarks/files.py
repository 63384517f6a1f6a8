"""Time each loader, importer and exporter on the CPU, from its files to its result, beside its usual peer.

Trestle's time is the whole command's. A peer runs in this process, which has imported it already. The two
take turns, and each keeps its best. The exit status is 1 if a row is more than 10% and 10 ms behind, once the
time of `trestle --version` is taken off.
"""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
import timeit
import warnings
from pathlib import Path

import torch

import file_cases
import report

BEHIND = 1.1


def measure(job: file_cases.Job, program: Path, rounds: int) -> list[float]:
    """The times of `trestle --version`, of the command and of its twin."""

    def run(command: str) -> None:
        result = subprocess.run([program, *command.split()], capture_output=True, text=True)
        if result.returncode != 0:
            sys.exit(result.stderr)

    calls = [lambda: run("--version"), lambda: run(job.command), torch.no_grad()(job.twin)]
    times = []
    for _ in range(rounds):
        times.append([timeit.timeit(call, number=1) * 1e3 for call in calls])
        Path(file_cases.EXPORTED).unlink(missing_ok=True)
    return [min(each) for each in zip(*times, strict=True)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for rows such as `npy, 200 MB`")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--program", type=Path, default=Path(__file__).parent.parent / "build/trestle")
    options = parser.parse_args()
    program = options.program.resolve()
    warnings.simplefilter("ignore", DeprecationWarning)

    lines = [["Files", "Trestle ms", "Peer ms", "Peer", "Speed-up"]]
    behind = False
    for name, case in file_cases.CASES.items():
        if not re.search(options.only, name):
            continue
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            job = case(program)
            start, ours, theirs = measure(job, program, options.rounds)
        behind |= ours - start > BEHIND * theirs + 10
        lines.append([name, *map(report.number, (ours, theirs)), job.peer, report.number(theirs / ours, "x")])
    print(report.markdown(lines))
    return behind


if __name__ == "__main__":
    sys.exit(main())
