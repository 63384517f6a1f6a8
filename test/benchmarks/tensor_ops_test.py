"""Both sides of the benchmark of eager ops know every op, and its tables judge what they are given."""

import json
import subprocess
import sys


def run(source, *arguments):
    command = [sys.executable, source / "benchmarks" / "tensor_ops.py", "--device", "cpu", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_every_op_runs_on_both_sides_and_a_slow_one_is_listed(source, tmp_path):
    output = tmp_path / "rows.jsonl"
    run(source, "--only", "1e3", "--budget", "1e-9", "--output", output)
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    ops = {row["op"] for row in rows}
    assert len(ops) == (source / "benchmarks" / "tensor_ops.cpp").read_text().count(' OP("')

    judged = [row | {"ours": 12 if row["op"] == "cube" else 1, "theirs": 10} for row in rows]
    output.write_text("".join(json.dumps(row) + "\n" for row in judged))
    short = run(source, "--show", output).partition("Short of")[2].splitlines()[2:-1]
    assert [line.split("|")[2].strip() for line in short] == ["cube fp32 contiguous 1e3"] * 2
