"""The rows that are measured, and the figure that each must reach."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import networks

PRECISIONS = {"cpu": "fp32", "cuda": "bf16"}
# The speed-up that each of the networks used for tuning must reach, and that of their geometric mean.
REQUIRED = {
    "cuda": {"lenet": 3.0, "mlp": 1.25, "cnn": 1.6, "lstm": 1.7, "resnet18": 1.3},
    "cpu": {"lenet": 3.0, "mlp": 1.25, "cnn": 1.5, "lstm": 1.2, "resnet18": 1.2},
}
REQUIRED_MEAN = {"cuda": 2.0, "cpu": 1.7}
REQUIRED_MEAN_ELSEWHERE = 1.4
# Of PyTorch's peak. On the CPU, resnet18 has a limit in MiB instead: nntrainer's peak.
MEMORY_SHARE = {"cuda": 0.75, "cpu": 0.25}
MEMORY_MIB = {("cpu", "resnet18"): 347.0}

TUNED = list(REQUIRED["cuda"])
OTHERS = ["mobilenet", "resnet50", "gru", "conv1d", "narrow_mlp", "recommender"]
NETWORKS = TUNED + OTHERS
# Each network's required speed-up in each precision. Nothing is tuned for the last on the GPU.
REQUIRED_OF_TRANSFORMERS = {
    "cuda": {
        ("gpt-mini", "bf16"): 1.35,
        ("gpt2", "bf16"): 1.2,
        ("gpt2", "fp8"): 1.5,
        ("nanochat-small", "bf16"): 1.0,
    },
    "cpu": {("gpt-mini", "fp32"): 1.15},
}
TRANSFORMERS = list(dict.fromkeys(name for name, _ in REQUIRED_OF_TRANSFORMERS["cuda"]))
TRANSFORMERS_MEMORY_SHARE = 0.75
# Where it differs from the INI file's.
BATCHES = {("cpu", "resnet18"): 32, ("cpu", "mobilenet"): 16, ("cpu", "resnet50"): 8, ("cpu", "gpt-mini"): 8}
NAMES = ["training", "networks", "batches", "precisions", "inference", "memory", "transformers", "real"]


@dataclass(frozen=True)
class Row:
    device: str
    network: str
    precision: str
    batch: int
    # training, inference, or memory: training in a process of its own, for its peak resident memory.
    task: str

    def __str__(self) -> str:
        return f"{self.task} {self.network} ({self.batch}) {self.precision}"

    def for_peers(self) -> "Row":
        """They have no fp8 of their own, so that is held against their bf16."""
        return replace(self, precision="bf16") if self.precision == "fp8" else self


@dataclass
class Table:
    name: str
    title: str
    rows: dict[Row, float] = field(default_factory=dict)  # With the required figure.
    mean: float | None = None  # Required of the geometric mean.
    of_memory: bool = False


def row(device: str, network: str, task: str = "training", precision: str = "", batch: int = 0) -> Row:
    batch = batch or BATCHES.get((device, network)) or networks.read(networks.path_of(network)).batch
    return Row(device, network, precision or PRECISIONS[device], batch, task)


def tables(device: str, chosen: list[str]) -> list[Table]:
    """With networks chosen, each table has those that it can take. Otherwise it has its usual ones."""

    def among(possible: list[str], usual: list[str] | None = None) -> list[str]:
        return [name for name in possible if name in (chosen or usual or possible)]

    def level(rows: Iterable[Row]) -> dict[Row, float]:
        return dict.fromkeys(rows, 1.0)

    def whole(names: list[str], required: float) -> float | None:
        """A requirement on the mean says nothing about a part of the table."""
        return required if among(names) == names else None

    small = ["mlp", "cnn", "lstm"]
    memory_task = "training" if device == "cuda" else "memory"
    transformers = {
        key: figure
        for key, figure in REQUIRED_OF_TRANSFORMERS[device].items()
        if key[0] in among(TRANSFORMERS)
    }
    result = [
        Table(
            "training",
            "Training step",
            {row(device, name): REQUIRED[device][name] for name in among(TUNED)},
            whole(TUNED, REQUIRED_MEAN[device]),
        ),
        Table(
            "networks",
            "Other networks",
            level(row(device, name) for name in among(OTHERS)),
            whole(OTHERS, REQUIRED_MEAN_ELSEWHERE),
        ),
        Table(
            "batches",
            "Odd batches",
            level(
                row(device, name, batch=batch)
                for name in among(NETWORKS, small)
                for batch in (1, 7, 1000)
                if batch < 1000 or name not in ("mobilenet", "resnet50")  # They would need up to 100 GiB.
            ),
            whole(small, REQUIRED_MEAN_ELSEWHERE),
        ),
        Table(
            "precisions",
            "Other precisions",
            level(
                row(device, name, precision=precision)
                for precision in (["tf32", "fp32"] if device == "cuda" else [])
                for name in among(NETWORKS)
            ),
        ),
        Table(
            "inference",
            "Inference",
            level(
                row(device, name, "inference", batch=batch)
                for name in among(NETWORKS, [*TUNED, "mobilenet"])
                for batch in (1, 256)
            ),
        ),
        Table(
            "memory",
            "Memory",
            {row(device, name, memory_task): MEMORY_SHARE[device] for name in among(TUNED)},
            of_memory=True,
        ),
        Table(
            "transformers",
            "Transformers",
            {
                row(device, name, precision=precision): figure
                for (name, precision), figure in transformers.items()
            },
        ),
        Table(
            "transformers",
            "Their memory",
            {
                row(device, name, memory_task, precision): TRANSFORMERS_MEMORY_SHARE
                for name, precision in transformers
            },
            of_memory=True,
        ),
    ]
    return [table for table in result if table.rows]
