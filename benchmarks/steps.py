"""Measures rows: runs Trestle and the peers' workers side by side, and times one at a time."""

import argparse
import contextlib
import dataclasses
import json
import os
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import networks
from machine import Failure, Machine, Process
from results import OURS, Log, Record
from tables import TRANSFORMERS, TUNED, Row

SCRIPTS = {"PyTorch": "torch_peer.py", "JAX": "jax_peer.py", "ONNX Runtime": "onnx_peer.py"}
# Steps replay as CUDA graphs, convolutions included.
XLA_FLAGS = (
    "--xla_gpu_enable_command_buffer=FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONVOLUTION "
    "--xla_gpu_graph_min_graph_size=1"
)
GIB = 2**30
# A failure that the other workers caused.
CROWDED = "out of memory|OUT_OF_MEMORY|RESOURCE_EXHAUSTED"


@dataclass
class Job:
    row: Row
    side: str
    modes: list[str]
    effort: int  # Follows the time to compile.
    memory: int  # A rough figure, in bytes.


def modes_of(side: str, row: Row, network: networks.Network) -> list[str]:
    if row.task == "memory":
        return {OURS: [""], "PyTorch": ["eager"]}.get(side, [])
    if side == "ONNX Runtime":
        wanted = row.device == "cpu" and row.task == "inference"
        return ["all-threads", *(["one-thread"] if row.batch == 1 else [])] if wanted else []
    if side != "PyTorch":
        return [""]
    if network.is_transformer() and row.device == "cuda":
        return ["compiled-flash", "compiled-cudnn"]
    plain = "graph" if row.device == "cuda" else "eager"
    # Without tensor cores, channels-last is not always the faster layout.
    layouts = ["", "-nchw"] if network.has("conv") and row.precision == "fp32" else [""]
    # A graph replays the very kernels of the eager step, so on a GPU that is timed only for reference.
    reference = row.device == "cuda" and row.precision == "bf16" and row.task == "training"
    eager = ["eager"] if reference and row.network in TUNED and row.batch == network.batch else []
    return [*(plain + layout for layout in layouts), *eager, "compiled"]


def jobs_for(rows: list[Row], sides: list[str]) -> list[Job]:
    jobs = []
    for row in rows:
        network = networks.read(networks.path_of(row.network))
        effort = len(network.layers) + 60 * network.has(*networks.RECURRENT)
        memory = GIB + 4 * row.batch * network.values_per_sample() // (4 if row.task == "inference" else 1)
        effort //= 3 if row.task == "inference" else 1
        for side in sides:
            own = row if side == OURS else row.for_peers()
            modes = modes_of(side, own, network)
            if network.is_transformer() and row.device == "cuda":
                # Each mode takes long to compile, so they do that side by side. Activations are 16 bits.
                more = [Job(own, side, [mode], effort, memory // 2) for mode in modes]
            else:
                more = [Job(own, side, modes, effort, memory)] if modes else []
            jobs += [job for job in more if job not in jobs]
    return jobs


class Worker:
    """A peer's process, which serves one job after another to save its imports."""

    def __init__(self, machine: Machine, python: str, side: str) -> None:
        on_gpu = machine.device == "cuda"
        environment = {
            "JAX_PLATFORMS": machine.device,
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "XLA_FLAGS": os.environ.get("XLA_FLAGS", XLA_FLAGS if on_gpu else ""),
            # In MiB. Left alone, cuDNN's benchmark mode takes all the memory that the other workers need.
            "CUDNN_CONV_WSCAP_DBG": "4096",
            "TORCHINDUCTOR_COMPILE_THREADS": str(min(4, len(machine.cores))),
        }
        self.machine, self.stack = machine, contextlib.ExitStack()
        self.process: Process = self.stack.enter_context(
            machine.start_free([python, networks.HERE / SCRIPTS[side]], environment)
        )

    def measure(self, row: Row, mode: str) -> Record:
        process = self.process
        process.send(json.dumps({"row": dataclasses.asdict(row), "mode": mode}))
        while state := (message := json.loads(process.receive())).get("enter"):
            if state == "alone":
                with self.machine.timing(process):
                    process.send("")
                    message = json.loads(process.receive())
                break
            (self.machine.share if state == "shared" else self.machine.free)(process)
            process.send("")
        process.receive()  # It has freed the step's memory.
        self.machine.free(process)
        return dict(message["result"])


class Runner:
    def __init__(self, machine: Machine, log: Log, options: argparse.Namespace) -> None:
        self.machine, self.log, self.options = machine, log, options
        self.idle: dict[str, list[Worker]] = {side: [] for side in SCRIPTS}
        self.changed = threading.Condition()
        self.waiting: list[Job] = []
        self.memory_in_use = 0

    def run(self, jobs: list[Job]) -> None:
        """Jobs start in order, as far as memory allows."""
        self.waiting = list(jobs)
        # More than the cores, since many are stopped or waiting for their turn.
        slots = self.options.jobs or len(self.machine.cores) * 5 // 4
        with ThreadPoolExecutor(slots) as pool:
            try:
                for future in [pool.submit(self.run_next) for _ in jobs]:
                    future.result()
            finally:
                self.machine.close()
        for workers in self.idle.values():
            for worker in workers:
                worker.stack.close()

    def run_next(self) -> None:
        def fitting() -> Job | None:
            room = self.options.memory * GIB - self.memory_in_use
            return next((job for job in self.waiting if job.memory <= room or not self.memory_in_use), None)

        with self.changed:
            job = self.changed.wait_for(fitting)
            assert job
            self.waiting.remove(job)
            self.memory_in_use += job.memory
        try:
            self.run_job(job)
        finally:
            with self.changed:
                self.memory_in_use -= job.memory
                self.changed.notify_all()

    def run_job(self, job: Job) -> None:
        times: dict[str, float] = {}
        worker = None
        modes, retries = list(job.modes), 2
        while modes:
            mode = modes.pop(0)
            if mode == "compiled" and min(times, key=times.__getitem__, default="").endswith("-nchw"):
                mode += "-nchw"
            try:
                if self.machine.closed:
                    raise Failure("out of time")
                if job.side == OURS:
                    result = self.bench(job.row)
                else:
                    worker = worker or self.worker_for(job)
                    result = worker.measure(job.row, mode)
                times[mode] = result.get("step_ms", 0)
            except Failure as failure:
                result = failure.record
                if worker:
                    worker.stack.close()
                    worker = None
                if retries and re.search(CROWDED, str(result)):
                    modes, retries = [mode, *modes], retries - 1
                    time.sleep(5)
                    continue
            self.record(job, mode, result)
        if worker:
            self.put_back(worker, job)

    def record(self, job: Job, mode: str, result: Record) -> None:
        row = job.row
        self.log.add(dataclasses.asdict(row) | {"side": job.side, "mode": mode} | result)
        if not self.machine.closed:
            outcome = result.get("error") or (
                f"{result['step_ms']:.4g} ms" if "step_ms" in result else "done"
            )
            what = f"{row} {job.side} {mode}"
            sys.stderr.write(f"{self.log.seconds():3.0f} s  {what.strip()}: {outcome[:200]}\n")

    def worker_for(self, job: Job) -> Worker:
        with self.changed:
            if self.idle[job.side] and job.row.task != "memory":
                return self.idle[job.side].pop()
        python = self.options.jax_python if job.side == "JAX" else self.options.python
        return Worker(self.machine, python, job.side)

    def put_back(self, worker: Worker, job: Job) -> None:
        # A worker may hold on to the memory of its largest job.
        with self.changed:
            if job.memory < 2 * GIB and job.row.task != "memory" and len(self.idle[job.side]) < 4:
                self.idle[job.side].append(worker)
                return
        worker.stack.close()

    def bench(self, row: Row) -> Record:
        model = [networks.path_of(row.network), "--engine", row.device, "--precision", row.precision]
        model += ["--set", f"model.batch_size={row.batch}", "--json"]
        inference = row.task == "inference"
        if row.device == "cuda" and row.network not in TRANSFORMERS:
            # One batch compiles and tunes the kernels, which `bench` then finds in the cache. A transformer's
            # are long enough for other processes to disturb their timing.
            verb, section = ("eval", "test_set") if inference else ("train", "train_set")
            data = ["--set", f"{section}.type=random", "--set", f"{section}.samples={row.batch}"]
            with self.machine.start_shared([self.options.trestle, verb, *model, *data]) as process:
                process.receive()
        facts = {}
        if row.task == "training":
            summary = [self.options.trestle, "summary", model[0], "--set", "model.batch_size=1", "--json"]
            with self.machine.start_free(summary) as process:
                facts["parameters"] = json.loads(process.receive())["trainable_parameters"]
        bench = [self.options.trestle, "bench", *model, "--seconds", 0.3 if row.device == "cuda" else 1.4]
        with self.machine.start_alone(bench + ["--inference"] * inference) as process:
            return dict(json.loads(process.receive()), **facts)
