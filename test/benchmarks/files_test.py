"""The benchmark of loaders and importers runs both sides of a row."""

import subprocess
import sys


def test_each_chosen_row_has_both_times(source, trestle):
    options = [
        "--only",
        "^(npy, 150|safetensors, 160|ONNX out, lenet)",
        "--rounds=2",
        "--program",
        trestle.path,
    ]
    result = subprocess.run(
        [sys.executable, source / "benchmarks/files.py", *options], capture_output=True, text=True
    )
    rows = [[cell.strip() for cell in line.split("|")] for line in result.stdout.splitlines()[2:]]
    assert [row[4] for row in rows] == ["NumPy", "PyTorch", "PyTorch"], result.stderr
    assert all(float(cell) > 0 for row in rows for cell in row[2:4])
