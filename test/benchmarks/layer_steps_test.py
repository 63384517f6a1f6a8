"""The benchmark of single layers leaves no type out, and times the same work on both sides."""

import json
import re
import subprocess
import sys

import layer_cases

# These run no kernel of their own, are in every row, or have no counterpart in PyTorch.
UNTIMED = {
    *("flatten", "reshape", "split", "multiout", "output", "input", "cast", "rms_norm", "weight", "mse"),
    *("constant_derivative", "centroid_knn", "mol_attention", "zoneout_lstmcell"),
    # Other benchmarks have these.
    *("cross_tokens", "onnx", "translation_source", "translation_target"),
}


def test_every_layer_type_has_a_case(trestle):
    layers = trestle.run("keys").stdout.partition("## Layers")[2].partition("## [Optimizer]")[0]
    cases = list(layer_cases.cases("small", "cpu"))
    timed = {case.keys.split()[0] for case in cases} | {case.loss[0] for case in cases}
    assert timed | UNTIMED == set(re.findall(r"^### (\w+)", layers, re.MULTILINE))


def test_the_twins_match_and_a_slow_row_is_listed(source, trestle, tmp_path):
    script, output = [sys.executable, source / "benchmarks/layer_steps.py"], tmp_path / "rows.jsonl"
    quickly = ["--only", "training small", "--seconds", "1e-6", "--retries", "0", "--output", output]
    program = ["--program", trestle.path.with_name("layer_steps")]
    errors = subprocess.run([*script, *quickly, *program], capture_output=True, text=True).stderr
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    assert len(rows) == len(list(layer_cases.cases("small", "cpu"))), errors

    judged = [row | {"ours": 12 if row["row"].endswith(" tan") else 1, "theirs": 10} for row in rows]
    output.write_text("".join(json.dumps(row) + "\n" for row in judged))
    shown = subprocess.run([*script, "--show", output], capture_output=True, text=True)
    assert shown.returncode == 1
    behind = shown.stdout.partition("| Behind")[2].splitlines()[2:]
    assert [line.split("|")[1].strip() for line in behind] == ["training small tan"]
