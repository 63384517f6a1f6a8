"""Measurements, kept as one JSON object a line so that a run that is cut off loses none."""

import dataclasses
import json
import math
import threading
import time
from collections.abc import Iterable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from tables import Row

OURS = "Trestle"

# Every record has `run` and `device`. A step's also has the fields of its Row, `side` and `mode`, and then
# `error` or its figures. One of real training has `measure`, and then `error` or `value`.
Record = dict[str, Any]


def read(paths: Iterable[Path]) -> list[Record]:
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.run = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
        self.began = time.perf_counter()
        self.records: list[Record] = []
        self.lock = threading.Lock()

    def seconds(self) -> float:
        return time.perf_counter() - self.began

    def add(self, record: Record) -> None:
        record = {"run": self.run, **record}
        with self.lock, self.path.open("a") as file:
            self.records.append(record)
            print(json.dumps(record), file=file)


def geometric_mean(values: list[float]) -> float:
    return math.exp(math.fsum(map(math.log, values)) / len(values))


@dataclasses.dataclass
class Comparison:
    """What is known of one row: our latest record, and those of the peers."""

    ours: Record
    peers: list[Record]

    @classmethod
    def of(cls, row: Row, records: list[Record]) -> "Comparison":
        def found(row: Row) -> list[Record]:
            return [record for record in records if dataclasses.asdict(row).items() <= record.items()]

        ours = next((record for record in reversed(found(row)) if record["side"] == OURS), {})
        peers = [record for record in found(row.for_peers()) if record["side"] != OURS]
        runs = [record["run"] for record in peers]
        run = ours["run"] if ours.get("run") in runs else max(runs, default="")
        return cls(ours, [record for record in peers if record["run"] == run])

    def best(self, figure: str = "step_ms") -> Record | None:
        return min((peer for peer in self.peers if figure in peer), key=lambda p: p[figure], default=None)

    def speed_up(self) -> float | None:
        best = self.best()
        return best["step_ms"] / self.ours["step_ms"] if best and "step_ms" in self.ours else None

    def side_by_side(self) -> bool:
        return all(peer["run"] == self.ours.get("run") for peer in self.peers)

    def doubts(self) -> list[str]:
        """Why the row may not be a fair comparison with the best peer."""
        failures: dict[str, list[str]] = {}
        for record in self.ours, *self.peers:
            error = record.get("error")
            counts = record.get("parameters"), self.ours.get("parameters")
            if all(counts) and counts[0] != counts[1]:
                error = f"has {counts[0]} parameters, not {counts[1]}"
            if error:
                failures.setdefault(error[:120], []).append(f"{record['side']} {record['mode']}".strip())
        doubts = [f"{', '.join(who)}: {error}" for error, who in failures.items()]
        return doubts if self.side_by_side() or not self.ours else ["not side by side", *doubts]
