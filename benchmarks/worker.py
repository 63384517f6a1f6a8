"""The peers' side of the harness: takes jobs from standard input and answers each with a line of JSON.

Before it uses the device in a new way, a worker asks for that state (see machine.py) and waits for the reply.
"""

import ctypes
import functools
import json
import os
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import networks
from tables import Row

WINDOWS = 9
WINDOW_SECONDS = {"cuda": 0.02, "cpu": 0.1}
# So that on a GPU the first launch's latency is a small part of a window.
FEWEST_CALLS = {"cuda": 3, "cpu": 1}


@dataclass
class Step:
    """A prepared step, warmed up."""

    call: Callable[[], object]
    facts: dict[str, Any]
    wait: Callable[[], object] = lambda: None
    steps_per_call: int = 1


@functools.cache
def replies() -> TextIO:
    """Standard output, which libraries can then no longer print to."""
    file = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return file


def say(message: dict[str, Any]) -> None:
    print(json.dumps(message), file=replies(), flush=True)


def enter(state: str) -> None:
    say({"enter": state})
    if not sys.stdin.readline():
        sys.exit("the harness has gone")


def step_ms(step: Step, device: str, window_seconds: float) -> float:
    def window(calls: int) -> float:
        began = time.perf_counter()
        for _ in range(calls):
            step.call()
        step.wait()
        return time.perf_counter() - began

    window(1)
    calls = FEWEST_CALLS[device]
    windows: list[float] = []
    while len(windows) < WINDOWS:
        windows.append(window(calls))
        if windows[-1] < window_seconds / 2:  # Also after longer ones, which were then disturbed.
            calls, windows = 2 * calls, []
    # The fastest, where Trestle gives its median: a peer leans on the host, and is easily disturbed.
    return min(windows) / (calls * step.steps_per_call) * 1e3


def peak_resident_mib() -> float:
    """Not getrusage, whose figure starts from the parent's."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def keep_freed_memory() -> None:
    """Stop glibc returning memory between steps: the page faults can double a CPU step."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(mmap_max, 0)


def serve(prepare: Callable[[networks.Network, Row, str], Step], release: Callable[[], object]) -> None:
    """An exception ends the process, since a failed capture or kernel spoils the device's context."""
    replies()
    while line := sys.stdin.readline():
        job = json.loads(line)
        row = Row(**job["row"])
        if row.device == "cpu" and row.task != "memory":
            keep_freed_memory()
        network = networks.read(networks.path_of(row.network))
        enter("shared")
        step = prepare(network.folded() if row.task == "inference" else network, row, job["mode"])
        step.wait()
        result = step.facts
        if row.task == "memory":
            result["peak_mib"] = peak_resident_mib()
        else:
            enter("alone")
            result["step_ms"] = step_ms(step, row.device, WINDOW_SECONDS[row.device])
        say({"result": result})
        del step
        release()
        say({"ready": True})
