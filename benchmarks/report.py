"""Turns measurements into Markdown tables, each row with its requirement and whether it is met."""

from collections.abc import Iterable

from results import Comparison, Record, geometric_mean
from tables import MEMORY_MIB, Row, Table


def markdown(rows: Iterable[list[str]]) -> str:
    header, *body = (f"| {' | '.join(cell.replace('|', '/') for cell in row)} |" for row in rows)
    return "\n".join([header, "|" + "---|" * (header.count("|") - 1), *body])


def number(value: float | None, unit: str = "") -> str:
    if value is None:
        return "-"
    return f"{value:.0f}{unit}" if value >= 100 else f"{value:#.3g}{unit}"


def verdict(met: bool | None, doubts: list[str]) -> str:
    """A missing peer might have been the fastest, so with doubts a lead is not a plain yes."""
    word = "not measured" if met is None else "NO" if not met else "unsure" if doubts else "yes"
    return f"{word} ({'; '.join(doubts)})" if doubts else word


def label(row: Row) -> str:
    return f"{row.network} ({row.batch}), {row.precision}"


def name_of(peer: Record | None) -> str:
    return f"{peer['side']} {peer['mode']}".strip() if peer else "-"


def speed_table(table: Table, records: list[Record]) -> str:
    lines = [[f"{table.title} (batch)", "Trestle ms", "Peer ms", "Best peer", "Speed-up", "Required", "Met"]]
    ratios, doubtful = [], 0
    for row, required in table.rows.items():
        comparison = Comparison.of(row, records)
        best, ratio, doubts = comparison.best(), comparison.speed_up(), comparison.doubts()
        ratios += [ratio] if ratio else []
        doubtful += bool(doubts) or not ratio
        times = [number(comparison.ours.get("step_ms")), number(best["step_ms"] if best else None)]
        met = verdict(ratio >= required if ratio else None, doubts)
        lines.append([label(row), *times, name_of(best), number(ratio, "x"), f"{required:g}x", met])
    mean = geometric_mean(ratios) if ratios else None
    judgement = ["", ""]
    if table.mean:
        doubts = [f"{doubtful} of {len(table.rows)} rows in doubt"] if doubtful else []
        whole = mean and len(ratios) == len(table.rows)
        judgement = [f"{table.mean:g}x", verdict(mean >= table.mean if mean and whole else None, doubts)]
    return markdown([*lines, ["geometric mean", "", "", "", number(mean, "x"), *judgement]])


def memory_table(table: Table, records: list[Record]) -> str:
    lines = [[f"{table.title} (batch)", "Trestle MiB", "PyTorch MiB", "Share", "At most", "Met"]]
    for row, share in table.rows.items():
        comparison = Comparison.of(row, records)
        comparison.peers = [peer for peer in comparison.peers if peer["side"] == "PyTorch"]
        ours, theirs = comparison.ours.get("peak_mib"), (comparison.best("peak_mib") or {}).get("peak_mib")
        fixed = MEMORY_MIB.get((row.device, row.network))
        limit = fixed or (theirs and share * theirs)
        lines.append(
            [
                label(row),
                number(ours),
                number(theirs),
                number(100 * ours / theirs if ours and theirs else None, "%"),
                f"{fixed:g} MiB" if fixed else f"{share:.0%}",
                verdict(ours <= limit if ours and limit else None, comparison.doubts()),
            ]
        )
    return markdown(lines)


def step_table(table: Table, records: list[Record]) -> str:
    return (memory_table if table.of_memory else speed_table)(table, records)


def real_table(device: str, records: list[Record]) -> str:
    latest = {r["measure"]: r for r in records if r["device"] == device and "measure" in r}

    def line(title: str, measures: list[str], unit: str, limit: float, at_least: bool = False) -> list[str]:
        """Of two measures, the first as a percentage of the second."""
        found = [latest.get(measure, {}) for measure in measures]
        values = [record["value"] for record in found if "value" in record]
        doubts = [record["error"][:120] for record in found if "error" in record]
        if len({record["run"] for record in found if record}) > 1:
            doubts.append("not side by side")
        figure = None
        if len(values) == len(measures):
            figure = values[0] if len(values) == 1 else 100 * values[0] / values[1]
        met = None if figure is None else figure >= limit if at_least else figure <= limit
        parts = " against ".join(number(record.get("value"), unit) for record in found)
        unit = unit if len(measures) == 1 else "%"
        shown = parts if len(measures) == 1 else f"{number(figure, unit)}: {parts}"
        return [
            title,
            shown,
            f"{'at least' if at_least else 'at most'} {limit:g}{unit}",
            verdict(met, doubts),
        ]

    header = ["Fashion-MNIST", "Measured", "Required", "Met"]
    if device == "cpu":
        return markdown([header, line("Start to first step", ["first_step_warm"], " s", 0.3)])
    return markdown(
        [
            header,
            line("Samples a second, `train` against `bench`", ["train_rate", "bench_rate"], "", 90, True),
            line("Start to 90% accuracy, against PyTorch", ["to_accuracy", "peer_to_accuracy"], " s", 20),
            line("Start to first step, cold cache", ["first_step_cold"], " s", 5),
            line("Start to first step, warm cache", ["first_step_warm"], " s", 1.5),
        ]
    )


def hardware(device: str, records: list[Record]) -> str:
    found = (r["hardware"] for r in reversed(records) if r["device"] == device and "hardware" in r)
    return str(next(found, device))


def heading(device: str, records: list[Record]) -> str:
    versions = {f"{r['side']} {r['version']}" for r in records if r["device"] == device and "version" in r}
    return "; ".join([hardware(device, records), *sorted(versions)])
