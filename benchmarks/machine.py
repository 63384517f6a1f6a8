"""Shares one device among processes that compile side by side, and gives it to one at a time for timing.

A process is in one of three states. `free`: it computes on the host only, and is never held up. `shared`: it
may use the device, and is stopped while another is timed. `alone`: it is timed. When the device is the CPU
nothing is free.
"""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

# The longest that one process may keep the device to itself, in seconds.
PATIENCE = {"cuda": 45, "cpu": 300}


class Failure(Exception):
    """One measurement went wrong; the others go on."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.record = {"error": message} | ({"log": log[-4000:]} if log else {})


class Process:
    """A child that talks in lines, in a group of its own so that its children are stopped with it."""

    def __init__(self, command: Sequence[object], environment: Mapping[str, str]) -> None:
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.killed_for = ""
        try:
            self.child = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.log,
                env={**os.environ, **environment},
                text=True,
                process_group=0,
            )
        except OSError as error:
            raise Failure(str(error)) from error

    def send(self, line: str) -> None:
        assert self.child.stdin
        with contextlib.suppress(BrokenPipeError):  # `receive` will say why it ended.
            os.write(self.child.stdin.fileno(), f"{line}\n".encode())

    def receive(self) -> str:
        assert self.child.stdout
        if line := self.child.stdout.readline():
            return str(line)
        if self.killed_for:
            raise Failure(self.killed_for)
        status = self.child.wait()
        self.log.seek(0)
        log = self.log.read().strip()
        # Libraries follow an exception with lines of advice.
        cause = re.findall(r"^[\w.]*(?:Error|Failed): .*", log, re.MULTILINE) or [log.rpartition("\n")[2]]
        raise Failure(cause[-1] or f"ended with status {status}", log)

    def signal(self, number: int) -> None:
        if self.child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.child.pid, number)

    def kill(self, reason: str) -> None:
        self.killed_for = reason
        self.signal(signal.SIGKILL)

    def move_to(self, cores: set[int]) -> None:
        with contextlib.suppress(OSError):  # It may have ended.
            for thread in Path(f"/proc/{self.child.pid}/task").iterdir():
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread.name), cores)


class Machine:
    def __init__(self, device: str, seconds: float | None) -> None:
        self.device = device
        self.cores = os.sched_getaffinity(0)
        # A GPU's short steps need a prompt host, so the compilers are kept off the last few cores.
        spare = len(self.cores) // 8 if device == "cuda" else 0
        self.timing_cores = set(sorted(self.cores)[-spare:])
        self.other_cores = self.cores - self.timing_cores or self.cores
        self.turn = threading.Lock()
        self.processes: set[Process] = set()
        self.sharing: set[Process] = set()
        self.closed = False
        self.seconds_alone = 0.0
        self.alarm = threading.Timer(seconds or 0, self.close)
        if seconds is not None:
            self.alarm.start()

    def close(self) -> None:
        """Ends every process, and starts no more."""
        self.closed = True
        self.alarm.cancel()
        for process in self.processes.copy():
            process.kill("out of time")

    @contextlib.contextmanager
    def start(
        self, command: Sequence[object], environment: Mapping[str, str] = {}, cores: set[int] | None = None
    ) -> Iterator[Process]:
        os.sched_setaffinity(0, cores or self.other_cores)  # This thread's, for the child to inherit.
        try:
            process = Process(command, environment)
        finally:
            os.sched_setaffinity(0, self.cores)
        self.processes.add(process)
        try:
            if self.closed:
                raise Failure("out of time")
            yield process
        finally:
            self.processes.discard(process)
            self.sharing.discard(process)
            process.kill("finished")
            process.child.communicate()
            process.log.close()

    @contextlib.contextmanager
    def start_shared(
        self, command: Sequence[object], environment: Mapping[str, str] = {}
    ) -> Iterator[Process]:
        with contextlib.ExitStack() as stack:
            with self.turn:
                process = stack.enter_context(self.start(command, environment))
                self.sharing.add(process)
            yield process

    def start_free(
        self, command: Sequence[object], environment: Mapping[str, str] = {}
    ) -> contextlib.AbstractContextManager[Process]:
        return (self.start_shared if self.device == "cpu" else self.start)(command, environment)

    def share(self, process: Process) -> None:
        with self.turn:
            self.sharing.add(process)

    def free(self, process: Process) -> None:
        if self.device != "cpu":
            self.sharing.discard(process)
            process.signal(signal.SIGCONT)  # It may have been stopped since it asked.

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        with self.turn:
            began = time.perf_counter()
            others = self.sharing.copy()
            try:
                for process in others:
                    process.signal(signal.SIGSTOP)
                yield
            finally:
                for process in others:
                    process.signal(signal.SIGCONT)
                self.seconds_alone += time.perf_counter() - began

    @contextlib.contextmanager
    def watching(self, process: Process) -> Iterator[None]:
        watchdog = threading.Timer(PATIENCE[self.device], process.kill, ["too slow"])
        watchdog.start()
        try:
            yield
        finally:
            watchdog.cancel()

    @contextlib.contextmanager
    def timing(self, process: Process) -> Iterator[None]:
        """Gives the device to a process that is waiting for it."""
        with self.alone(), self.watching(process):
            process.move_to(self.timing_cores)
            process.signal(signal.SIGCONT)
            yield
            process.move_to(self.other_cores)

    @contextlib.contextmanager
    def start_alone(self, command: Sequence[object]) -> Iterator[Process]:
        with self.alone(), self.start(command, cores=self.timing_cores) as process, self.watching(process):
            yield process
