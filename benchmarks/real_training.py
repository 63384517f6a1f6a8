"""Times whole runs on Fashion-MNIST from process start, with nothing else running."""

import argparse
import contextlib
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from machine import Failure, Machine
from networks import HERE
from results import Log, Record
from tables import PRECISIONS

MODEL = HERE.parent / "Applications" / "FashionMNIST" / "cnn.ini"
BATCH, EPOCHS, ACCURACY = 64, 4, 0.9


class RealTraining:
    def __init__(self, machine: Machine, log: Log, options: argparse.Namespace) -> None:
        self.machine, self.log, self.options = machine, log, options

    def lines(
        self, command: Sequence[object], count: int, environment: Mapping[str, str] = {}
    ) -> Iterator[Record]:
        """The command's first lines, each with the seconds `since_start`."""
        began = time.perf_counter()
        with self.machine.start(command, environment, self.machine.cores) as process:
            for _ in range(count):
                yield dict(json.loads(process.receive()), since_start=time.perf_counter() - began)

    def trestle(self, verb: str, *settings: str) -> list[object]:
        device = self.machine.device
        command = [self.options.trestle, verb, MODEL, "--engine", device, "--precision", PRECISIONS[device]]
        settings += f"model.batch_size={BATCH}", f"model.epochs={EPOCHS}"
        return [*command, "--json", *(word for setting in settings for word in ("--set", setting))]

    def data(self, section: str, part: str) -> list[str]:
        start = self.options.fashion_mnist / part
        files = f"path={start}-images-idx3-ubyte.gz", f"labels={start}-labels-idx1-ubyte.gz"
        return [f"{section}.{key}" for key in ("type=idx", *files)]

    def first_step(self, environment: Mapping[str, str] = {}) -> float:
        # `train` reports only whole epochs, so the epoch is one batch. The real training set is still read
        # before that step, as the test set.
        one_batch = ["type=random", "path=", "labels=", f"samples={BATCH}"]
        settings = [f"train_set.{key}" for key in one_batch] + self.data("test_set", "train")
        (epoch,) = self.lines(self.trestle("train", *settings), 1, environment)
        return float(epoch["since_start"])

    def first_step_cold(self) -> float:
        with tempfile.TemporaryDirectory() as empty:
            return self.first_step({"XDG_CACHE_HOME": empty, "CUDA_CACHE_PATH": empty})

    def epochs(self, count: int) -> list[Record]:
        parts = {"train_set": "train", "valid_set": "t10k", "test_set": "t10k"}
        settings = [setting for section, part in parts.items() for setting in self.data(section, part)]
        return list(self.lines(self.trestle("train", *settings), count))

    def bench_rate(self) -> float:
        (result,) = self.lines(self.trestle("bench"), 1)
        return float(BATCH / result["step_ms"] * 1e3)

    def peer_to_accuracy(self) -> float:
        command = [self.options.python, HERE / "torch_train.py", self.options.fashion_mnist]
        return seconds_to_accuracy(self.lines([*command, "--device", self.machine.device], EPOCHS))

    def record(self, measure: str, value: Callable[[], float]) -> None:
        try:
            result: Record = {"value": value()}
        except Failure as failure:
            result = failure.record
        self.log.add({"device": self.machine.device, "measure": measure} | result)

    def run(self, with_peer: bool) -> None:
        on_gpu = self.machine.device == "cuda"
        if on_gpu:
            with contextlib.suppress(Failure):  # The runs below report it.
                self.epochs(1)  # Fills the kernel cache.
        self.record("first_step_warm", lambda: statistics.median(self.first_step() for _ in range(3)))
        if not on_gpu:
            return
        epochs: list[Record] = []

        def train_rate() -> float:
            epochs.extend(self.epochs(EPOCHS))
            return float(statistics.median(epoch["samples"] / epoch["seconds"] for epoch in epochs[1:]))

        self.record("train_rate", train_rate)
        self.record("to_accuracy", lambda: seconds_to_accuracy(iter(epochs)))
        self.record("bench_rate", self.bench_rate)
        self.record("first_step_cold", self.first_step_cold)
        if with_peer:
            self.record("peer_to_accuracy", self.peer_to_accuracy)


def seconds_to_accuracy(epochs: Iterator[Record]) -> float:
    for epoch in epochs:
        if epoch["valid_accuracy"] >= ACCURACY:
            return float(epoch["since_start"])
    raise Failure(f"did not reach {ACCURACY:.0%}")
