"""ONNX's own node tests, all in one run of onnx_runner."""

import collections
import re
import subprocess
import warnings

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

REFUSALS = {
    "op": "these ops are not supported",
    "type": r"the element type \d+ .* is not supported",
    "other": "it draws random numbers|its form in opset 8",
}
# The first is written out in fp16 ops that lose the digits which the case asks for. In the other, the case
# counts taps past the padding, where ONNX Runtime does not.
DIFFERENT = (
    "test_attention_4d_causal_fp16_expanded"
    "|test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
)


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def is_tensor(value):
    return isinstance(value, np.ndarray | np.generic | onnx.TensorProto)


def write_case(folder, case):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    # A case has the opset in which its op last changed, which for Not is the first.
    for opset in model.opset_import:
        opset.version = max(opset.version, 7) if opset.domain == "" else opset.version
    (folder / f"{case.name}.onnx").write_bytes(model.SerializeToString())
    inputs = [
        onnx.numpy_helper.from_array(as_array(value), f"{i:03}")
        for i, value in enumerate(case.data_sets[0][0])
    ]
    holder = onnx.helper.make_model(onnx.helper.make_graph([], "inputs", [], [], inputs))
    (folder / f"{case.name}.in").write_bytes(holder.SerializeToString())


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


@pytest.fixture(scope="module")
def claimed(source):
    text = (source / "docs/onnx.md").read_text().split("## Ops")[1].split("\n## ")[0]
    rows = [line.split("|")[2] for line in text.splitlines() if line.startswith("| ")]
    return set(re.findall(r"`(\w+)`", " ".join(rows)))


def difference(case, path):
    """What is wrong with the outputs, by the case's own tolerances; or nothing."""
    got = [onnx.numpy_helper.to_array(t) for t in onnx.load(path, format="protobuf").graph.initializer]
    for actual, expected in zip(got, map(as_array, case.data_sets[0][1]), strict=True):
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return f"{actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
        if expected.dtype.kind in "iub":
            same = actual == expected
        else:
            # As in ONNX's own runner, bfloat16 gets two units in its last place.
            rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
            with np.errstate(invalid="ignore"):
                same = np.isclose(
                    actual.astype(float), expected.astype(float), rtol, case.atol, equal_nan=True
                )
        if not same.all():
            return f"{actual[~same][:4]}, not {expected[~same][:4]}"
    return None


def run_cases(cases, folder, runner, engine):
    """Gives the cases that pass, and why each of the others does not."""
    problems = {}
    for case in cases:
        if all(map(is_tensor, [*case.data_sets[0][0], *case.data_sets[0][1]])):
            write_case(folder, case)
        else:
            problems[case.name] = "the element type 0 (sequence) is not supported"
    result = subprocess.run([runner, engine, folder], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-300:]
    problems |= dict(line.split("\t") for line in result.stdout.splitlines())
    for case in cases:
        if case.name not in problems and (problem := difference(case, folder / f"{case.name}.out.{engine}")):
            problems[case.name] = problem
    return [case for case in cases if case.name not in problems], problems


def test_the_cases_pass_or_are_refused_as_the_docs_say(cases, claimed, trestle, source, tmp_path):
    passed, problems = run_cases(cases, tmp_path, trestle.path.parent / "test/convert/onnx_runner", "cpu")
    counts = collections.Counter()
    for name, problem in problems.items():
        kind = next((kind for kind, pattern in REFUSALS.items() if re.search(pattern, problem)), "different")
        assert kind != "different" or re.fullmatch(DIFFERENT, name), f"{name}: {problem}"
        counts[kind] += 1
    alone = {case.model.graph.node[0].op_type for case in passed if len(case.model.graph.node) == 1}
    assert alone == claimed
    docs = " ".join((source / "docs/onnx.md").read_text().split())
    assert f"{len(claimed)} types of op" in docs
    assert f"{len(passed):,} of the {len(cases):,}" in docs
    for kind, count in counts.items():
        assert f"| {count} |" in docs, kind
