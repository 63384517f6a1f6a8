"""Time Trestle's eager tensor ops beside PyTorch's, and say which of the required figures are met."""

import argparse
import contextlib
import itertools
import json
import math
import os
import re
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

# Unbound, two of OpenMP's threads may spin on one core for whole time slices. This must precede the import.
os.environ.setdefault("OMP_PROC_BIND", "true")
CORES = os.sched_getaffinity(0)
import torch  # noqa: E402

# PyTorch's form of each op in tensor_ops.cpp. After the name, `s` also runs it on strided inputs, and `d` in
# the other dtypes.x and y are matrices; `slabs` is x as[10, -1, columns], and `tens` as[rows, -1, 10].
FAMILIES = {
    "arithmetic": {
        "add sd": "x + y",
        "subtract": "x - y",
        "multiply": "x * y",
        "divide d": "x / y",
        "add_row s": "x + row",
        "add_number": "x + 2",
        "number_less": "2 - x",
        "times_number sd": "x * 3",
        "over_number": "x / 3",
        "number_over": "3 / x",
        "negate": "-x",
        "square": "x.square()",
        "cube": "x**3",
        "abs": "x.abs()",
        "sign": "x.sign()",
        "clip": "x.clip(0.25, 0.75)",
    },
    "functions": {
        "pow d": "x**y",
        "pow_number": "x**1.7",
        "number_pow": "1.7**x",
        "cbrt": "x ** (1 / 3)",
        "exp sd": "x.exp()",
        "cot": "x.tan().reciprocal_()",
        "acot": "x.reciprocal().atan_()",
        **{f"{name} d": f"x.{name}()" for name in ["log", "sin", "tanh"]},
        **{name: f"x.{name}()" for name in ["sqrt", "log2", "log10", "cos", "tan", "asin", "acos", "atan"]},
        "sigmoid": "x.sigmoid()",
    },
    "comparisons": {"less sd": "x < y", "equal_number": "x == 0.5", "where s": "torch.where(mask, x, y)"},
    "casts": {
        "to_fp16 s": "x.half()",
        "to_fp64": "x.double()",
        "to_int32": "x.int()",
        "to_fp8": "x.to(torch.float8_e4m3fn)",
        "from_bool": "mask.float()",
    },
    "creation": {
        "zeros": "torch.zeros_like(y)",
        "full": "torch.full(shape, 2.5, device=device)",
        "arange": "torch.arange(count, device=device)",
        "uniform": "torch.rand(shape, device=device)",
        "normal": "torch.randn(shape, device=device)",
    },
    "reductions": {
        "sum sd": "x.sum()",
        "sum_rows sd": "x.sum(1)",
        "sum_columns sd": "x.sum(0)",
        "sum_middle": "slabs.sum(1)",
        "sum_outer": "slabs.sum((0, 2))",
        "sum_slabs": "slabs.sum(0)",
        "sum_tens": "tens.sum(2)",
        "sum_to_ten": "tens.sum((0, 1))",
        "mean_rows": "x.mean(1)",
        "max d": "x.max()",
        "max_rows": "x.amax(1)",
        "min_columns": "x.amin(0)",
        "var": "x.var()",
        "var_rows s": "x.var(1)",
        "var_columns": "x.var(0)",
        "argmax": "flat.argmax()",
        "argmax_rows s": "x.argmax(1)",
        "argmin_columns": "x.argmin(0)",
    },
    "products": {
        "matmul sd": "x @ square",
        "matmul_batched": "slabs @ slabs[:, :10].mT",
        "matvec sd": "x @ row",
        "dot sd": "flat.dot(other_flat)",
    },
    "cumsum": {"cumsum": "flat.cumsum(0)", "cumsum_rows s": "x.cumsum(1)", "cumsum_columns": "x.cumsum(0)"},
    "sorting": {
        "sort d": "flat.sort(stable=True)",
        "sort_rows": "x.sort(stable=True)",
        "sort_columns": "x.sort(dim=0, stable=True)",
        "sort_tens": "tens.sort(stable=True)",
        "top_100": "flat.topk(100)",
        "top_5_rows s": "x.topk(5)",
    },
    "copies": {
        "copy s": "x.clone()",
        "concat_rows s": "torch.cat((x, y))",
        "concat_columns": "torch.cat((x, y), 1)",
        "stack": "torch.stack((x, y))",
    },
    "indexing": {
        "gather_rows s": "x.index_select(0, picks)",
        "gather_columns": "x.index_select(1, column_picks)",
        "index_rows": "x[picks]",
        "index_mask": "x[mask]",
    },
    "views": {
        "slice": "x[1:, ::2]",
        "row": "x[1]",
        "transpose": "x.T",
        "reshape": "y.reshape(10, -1)",
        "expand": "row.expand(shape)",
    },
    "chain": {"chain": "((x * y - 0.25).relu() * 2 + x).sum()"},
    # Last, since they change y.
    "in place": {
        "add_in_place sd": "y.add_(x)",
        "scale_in_place s": "x.mul_(1)",
        "assign s": "y.copy_(x)",
        "fill_in_place": "y.fill_(0.5)",
    },
}
STATEMENTS = {key.split()[0]: statement for ops in FAMILIES.values() for key, statement in ops.items()}
DTYPES = {"fp32": "float32", "fp64": "float64", "bf16": "bfloat16"}
# The dtype, the layout of x, and the letter of the ops that run so.
VARIANTS = [
    ("fp32", "contiguous", ""),
    ("fp32", "transposed", "s"),
    ("fp32", "stepped", "s"),
    ("fp64", "contiguous", "d"),
    ("bf16", "contiguous", "d"),
]
LARGEST_POWER = {"cpu": 8, "cuda": 9}
MOST_IDLE_BYTES = 6 << 30


@dataclass
class Row:
    family: str
    op: str
    dtype: str
    layout: str
    power: int
    ours: float = math.inf
    theirs: float = math.inf
    result_bytes: int = 0

    @property
    def name(self) -> str:
        return f"{self.op} {self.dtype} {self.layout} 1e{self.power}"

    @property
    def inputs(self) -> tuple[str, str, int, int]:
        return self.dtype, self.layout, 10 ** ((self.power + 1) // 2), 10 ** (self.power // 2)

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    def request(self, budget: float) -> str:
        return " ".join(map(str, [self.op, *self.inputs, budget])) + "\n"


def all_rows(device: str) -> Iterator[Row]:
    for power in range(3, LARGEST_POWER[device] + 1):
        for dtype, layout, letter in VARIANTS:
            for family, ops in FAMILIES.items():
                for key, statement in ops.items():
                    op, _, letters = key.partition(" ")
                    # Those would not fit in memory twice, or would take most of the run.
                    too_large = power == LARGEST_POWER[device] and (dtype == "fp64" or op == "matmul")
                    impossible = layout == "transposed" and "flat" in statement
                    if letter in letters and not too_large and not impossible:
                        yield Row(family, op, dtype, layout, power)


def torch_inputs(device: str, dtype: str, layout: str, rows: int, columns: int) -> dict[str, Any]:
    def uniform(*shape: int) -> Any:  # noqa: ANN401
        return torch.rand(shape, device=device, dtype=getattr(torch, DTYPES[dtype]))

    if layout == "stepped":
        x, y = (uniform(rows, 2 * columns)[:, ::2] for _ in range(2))
    else:
        x = uniform(columns, rows).T if layout == "transposed" else uniform(rows, columns)
        y = uniform(rows, columns)
    return {
        "torch": torch,
        "device": torch.device(device),
        "shape": (rows, columns),
        "count": rows * columns,
        "x": x,
        "y": y,
        "row": uniform(columns),
        "square": uniform(columns, min(columns, 1000)),
        "mask": y > 0.5,
        "picks": torch.randint(rows, (rows,), device=device),
        "column_picks": torch.randint(columns, (columns,), device=device),
        "slabs": x.view(10, -1, columns),
        "tens": x.view(rows, -1, 10),
    } | ({} if layout == "transposed" else {"flat": x.view(-1), "other_flat": y.view(-1)})


def seconds_per_call(run: Callable[[int], float], budget: float) -> float:
    """The best of some batches of calls. A call of over a second needs no warming up."""
    if (first := run(1)) > 1:
        return first
    spent = best = run(1)
    calls = min(max(round(budget / 5 / best), 1), 2000)
    while spent < budget:
        seconds = run(calls)
        best = min(best, seconds / calls)
        spent += seconds
    return best


def time_torch(statement: str, inputs: dict[str, Any], budget: float) -> float:
    timer = timeit.Timer(statement, globals=inputs)
    on_gpu = inputs["device"].type == "cuda"

    def run(calls: int) -> float:
        began = time.perf_counter()
        timer.timeit(calls)
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - began

    seconds = seconds_per_call(run, budget)
    if on_gpu and torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > MOST_IDLE_BYTES:
        torch.cuda.empty_cache()
    return seconds


def start(command: list[str], output: int, **environment: str) -> subprocess.Popen[str]:
    """With all the cores, and not the one that OpenMP has bound this thread to."""
    bound = os.sched_getaffinity(0)
    os.sched_setaffinity(0, CORES)
    worker = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=output, env=os.environ | environment, text=True, bufsize=1
    )
    os.sched_setaffinity(0, bound)
    return worker


def keep_apart(process: int) -> None:
    """Keeps its other threads off the core of its first, as OpenMP does with PyTorch's."""
    for thread in Path(f"/proc/{process}/task").iterdir():
        if int(thread.name) != process:
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), CORES - {min(CORES)} or CORES)


def compile_kernels(program: Path, device: str, rows: list[Row]) -> None:
    def rehearse(some: list[Row]) -> None:
        requests = "".join(row.request(0) for row in some)
        command = [str(program), device, "rehearse"]
        with start(command, subprocess.DEVNULL, OMP_PROC_BIND="false") as worker:
            worker.communicate(requests)

    share = math.ceil(len(rows) / max(len(CORES) // 2, 1))
    with ThreadPoolExecutor() as pool:
        list(pool.map(rehearse, [rows[first : first + share] for first in range(0, len(rows), share)]))


def measure(program: Path, device: str, rows: list[Row], least_budget: float) -> Iterator[Row]:
    with start([str(program), device], subprocess.PIPE) as worker:
        assert worker.stdin and worker.stdout
        # Each side takes all the rows on one set of inputs, since its idle threads spin for a while.
        for shared, group in itertools.groupby(rows, lambda row: row.inputs):
            some = list(group)
            # For some milliseconds after gigabytes are freed, a GPU's kernels run slower.
            budget = max(least_budget, 5e-11 * 10 ** some[0].power)
            time.sleep(0.05)
            for row in some:
                keep_apart(worker.pid)
                worker.stdin.write(row.request(budget))
                if not (reply := worker.stdout.readline().split()):
                    sys.exit(f"Trestle failed on {row.name}")
                row.ours, row.result_bytes = min(row.ours, float(reply[0])), int(reply[1])
            inputs = torch_inputs(device, *shared)
            for row in some:
                row.theirs = min(row.theirs, time_torch(STATEMENTS[row.op], inputs, budget))
                yield row
            inputs.clear()
            torch.cuda.empty_cache()


def measure_all(options: argparse.Namespace, rows: list[Row]) -> Iterator[Row]:
    """Both sides of a row that misses a target are timed again, in case something else had the machine."""
    budget = options.budget or {"cpu": 0.03, "cuda": 0.004}[options.device]
    pending = rows
    for _ in range(1 + options.retries):
        yield from measure(options.program, options.device, pending, budget)
        results = itertools.chain(*figures(rows, options.device).values())
        short = {row.name for row, _, met in results if not met}
        pending = [row for row in rows if row.name in short]


def print_table(header: list[str], lines: Iterable[list[str]]) -> None:
    cells = [header, *lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in [cells[0], ["-" * width for width in widths], *cells[1:]]:
        print("| " + " | ".join(map(str.ljust, line, widths)) + " |")
    print()


def figures(rows: list[Row], device: str) -> dict[str, list[tuple[Row, float, bool]]]:
    """For each requirement: the rows that it applies to, what each reaches, and whether that is enough."""
    eager = [row for row in rows if row.family != "chain"]
    found = {
        "time at most 1.1 of PyTorch's": [(row, row.ratio, row.ratio <= 1.1) for row in eager],
        "chain at least 3 times as fast": [
            (row, 1 / row.ratio, row.ratio <= 1 / 3) for row in rows if row.family == "chain"
        ],
    }
    if device == "cpu":
        small = [(row, row.ratio, row.ratio <= 0.5) for row in eager if row.power == 3]
        return found | {"time at most 0.5 of PyTorch's at 1e3": small}
    dense = [row for row in rows if row.power >= 8 and (row.dtype, row.layout) == ("fp32", "contiguous")]
    copying = {row.power: 8 * 10**row.power / row.theirs for row in dense if row.op == "copy"}
    shares = [
        (row, (4 * 10**row.power + row.result_bytes) / row.ours / copying[row.power])
        for row in dense
        if row.family == "reductions" and row.power in copying
    ]
    return found | {"reductions at 0.8 of copy bandwidth from 1e8": [(r, s, s >= 0.8) for r, s in shares]}


def report(rows: list[Row], device: str, by_op: bool) -> None:
    powers = sorted({row.power for row in rows})
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.name.rpartition(" ")[0] if by_op else row.family, []).append(row)

    def cell(some: list[Row]) -> str:
        if not some:
            return ""
        if by_op:
            return f"{some[0].ratio:.2f} ({some[0].ours * 1e6:.3g})"
        return f"{statistics.median(row.ratio for row in some):.2f} / {max(row.ratio for row in some):.2f}"

    print(
        f"Trestle's time over PyTorch's on {device}:", "(microseconds)" if by_op else "median / worst", "\n"
    )
    print_table(
        ["Elements", *(f"1e{power}" for power in powers)],
        ([name, *(cell([r for r in some if r.power == p]) for p in powers)] for name, some in groups.items()),
    )
    required = {name: results for name, results in figures(rows, device).items() if results}
    print_table(
        ["Required", "Met", "Rows that meet it", "Range"],
        (
            [
                name,
                "yes" if all(met for *_, met in results) else "no",
                f"{sum(met for *_, met in results)} of {len(results)}",
                f"{min(value for _, value, _ in results):.2f} to {max(value for _, value, _ in results):.2f}",
            ]
            for name, results in required.items()
        ),
    )
    short = [
        [name, row.name, f"{value:.2f}", f"{row.ours * 1e6:.4g}", f"{row.theirs * 1e6:.4g}"]
        for name, results in required.items()
        for row, value, met in results
        if not met
    ]
    if short:
        print_table(["Short of", "Row", "Reached", "Trestle, us", "PyTorch, us"], short)


def main() -> None:
    build = Path(__file__).resolve().parent.parent / "build"
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=LARGEST_POWER, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--only", type=re.compile, default="", help="rows like 'add fp32 transposed 1e5' that match this")
    add("--family", choices=FAMILIES, nargs="+", default=list(FAMILIES), help="by default all")
    add("--by-op", action="store_true", help="print a line for each op, not each family")
    add(
        "--budget",
        type=float,
        help="the least seconds for each row; by default 0.03 on cpu and 0.004 on cuda",
    )
    add("--retries", type=int, default=2, help="how often a row that misses a target is timed again")
    add("--output", type=Path, default=build / "tensor_ops.jsonl", help="where the rows are written")
    add("--show", type=Path, nargs="+", default=[], help="run nothing, and print these rows; the last counts")
    add("--program", type=Path, default=build / "tensor_ops")
    options = parser.parse_args()
    for path in options.show or [options.program]:
        if not path.is_file():
            parser.error(f"there is no file {path}")
    recorded = [Row(**json.loads(line)) for path in options.show for line in path.read_text().splitlines()]
    rows = list({row.name: row for row in recorded or all_rows(options.device)}.values())
    rows = [row for row in rows if row.family in options.family and options.only.search(row.name)]
    if not rows:
        parser.error("no row matches")
    if not options.show:
        if options.device == "cuda":
            compile_kernels(options.program, options.device, rows)
        with options.output.open("w", buffering=1) as output:
            for row in measure_all(options, rows):
                print(json.dumps(asdict(row)), file=output)
    report(rows, options.device, options.by_op)


if __name__ == "__main__":
    main()
