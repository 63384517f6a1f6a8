"""The harness's arithmetic and verdicts, on made-up measurements, and how it shares the device."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest

import report
import results
import steps
import tables

needs_process_groups = pytest.mark.skipif(sys.version_info < (3, 11), reason="the harness needs Python 3.11")


def table(name, device="cuda", chosen=()):
    return next(each for each in tables.tables(device, list(chosen)) if each.name == name)


def record(row, side, mode="", run="2", **figures):
    return dataclasses.asdict(row) | {"run": run, "side": side, "mode": mode} | figures


def cells(text):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()[2:]]


def level_records(rows, ratio):
    return [r for row in rows for r in (record(row, "Trestle", step_ms=1), record(row, "JAX", step_ms=ratio))]


def test_a_row_is_judged_against_the_fastest_peer():
    training = table("training")
    records = []
    for row, peer in zip(training.rows, [8, 2, 4, 4, 8], strict=True):
        records += [
            record(row, "Trestle", step_ms=2),
            record(row, "PyTorch", "graph", step_ms=9),
            record(row, "PyTorch", "compiled", step_ms=peer),
            record(row, "JAX", step_ms=peer + 1),
        ]
    lines = cells(report.step_table(training, records))
    assert lines[0] == ["lenet (32), bf16", "2.00", "8.00", "PyTorch compiled", "4.00x", "3x", "yes"]
    assert lines[1][4:] == ["1.00x", "1.25x", "NO"]
    assert lines[-1][4:] == ["2.30x", "2x", "yes"]  # The fifth root of 4 * 1 * 2 * 2 * 4.


@pytest.mark.parametrize(
    ("peer", "reason"),
    [
        ({"error": "out of time"}, "PyTorch compiled: out of time"),
        ({"step_ms": 9, "parameters": 7}, "PyTorch compiled: has 7 parameters, not 8"),
    ],
)
def test_a_lead_is_unsure_when_a_peer_failed_or_differs(peer, reason):
    training = table("training")
    row = next(iter(training.rows))
    records = [
        *level_records(training.rows, 5),
        record(row, "Trestle", step_ms=1, parameters=8),
        record(row, "PyTorch", "compiled", **peer),
    ]
    verdicts = [line[-1] for line in cells(report.step_table(training, records))]
    assert verdicts == [f"unsure ({reason})", *["yes"] * 4, "unsure (1 of 5 rows in doubt)"]


def test_fp8_is_held_against_the_peers_bf16():
    transformers = table("transformers", chosen=["gpt2"])
    bf16, fp8 = transformers.rows
    jobs = steps.jobs_for([bf16, fp8], ["PyTorch", "Trestle"])
    assert [(job.row.precision, *job.modes) for job in jobs] == [
        ("bf16", "compiled-flash"),
        ("bf16", "compiled-cudnn"),
        ("bf16", ""),
        ("fp8", ""),
    ]
    records = [*level_records([bf16], 1.1), record(fp8, "Trestle", step_ms=0.5)]
    assert [line[4:] for line in cells(report.step_table(transformers, records))[:2]] == [
        ["1.10x", "1.2x", "NO"],
        ["2.20x", "1.5x", "yes"],
    ]


def test_part_of_a_table_does_not_settle_its_mean():
    training = table("training")
    lines = cells(report.step_table(training, level_records(list(training.rows)[:4], 5)))
    assert lines[-2][-1] == "not measured"
    assert lines[-1][-1].startswith("not measured")
    assert table("training", chosen=["lenet"]).mean is None


def test_peers_of_another_run_are_used_only_for_want_of_others_and_marked():
    row = tables.row("cpu", "mlp")
    earlier = [record(row, "JAX", run="0", step_ms=1), record(row, "JAX", run="1", step_ms=6)]
    records = [*earlier, record(row, "Trestle", step_ms=2)]
    apart = results.Comparison.of(row, records)
    assert (apart.speed_up(), apart.doubts()) == (3, ["not side by side"])
    together = results.Comparison.of(row, [*records, record(row, "JAX", step_ms=8)])
    assert (together.speed_up(), together.doubts()) == (4, [])


def test_memory_is_a_share_of_pytorchs_least_or_a_fixed_limit():
    memory = table("memory", "cpu", ["lenet", "mlp", "resnet18"])
    records = []
    for row, ours in zip(memory.rows, [100, 101, 346], strict=True):
        records += [record(row, "Trestle", peak_mib=ours)]
        records += [record(row, "PyTorch", peak_mib=peak) for peak in (900, 400)]
    lines = cells(report.step_table(memory, records))
    assert [line[-2:] for line in lines] == [["25%", "yes"], ["25%", "NO"], ["347 MiB", "yes"]]


def test_real_training():
    values = {"train_rate": 450, "bench_rate": 500, "to_accuracy": 1.5, "peer_to_accuracy": 6}
    records = [
        {"run": "1", "device": "cuda", "measure": key, "value": value} for key, value in values.items()
    ]
    records += [{"run": "1", "device": "cuda", "measure": "first_step_cold", "value": 4}]
    assert [line[1:] for line in cells(report.real_table("cuda", records))] == [
        ["90.0%: 450 against 500", "at least 90%", "yes"],
        ["25.0%: 1.50 s against 6.00 s", "at most 20%", "NO"],
        ["4.00 s", "at most 5 s", "yes"],
        ["-", "at most 1.5 s", "not measured"],
    ]


@needs_process_groups
def test_timing_stops_only_the_processes_that_may_use_the_device():
    import machine

    gpu = machine.Machine("cuda", None)
    with (
        gpu.start_free(["cat"]) as free,
        gpu.start_shared(["cat"]) as shared,
        gpu.start_shared(["cat"]) as timed,
    ):
        with gpu.timing(timed):
            assert os.WIFSTOPPED(os.waitpid(shared.child.pid, os.WUNTRACED)[1])
            for process in free, timed:
                process.send("running")
                assert process.receive() == "running\n"
        shared.send("resumed")
        assert shared.receive() == "resumed\n"
        gpu.close()
        with pytest.raises(machine.Failure, match="out of time"):
            shared.receive()


@needs_process_groups
def test_a_peer_that_fails_is_reported_in_its_row_and_the_rest_goes_on(trestle, source):
    output = trestle.folder / "results.jsonl"
    compare = [sys.executable, source / "benchmarks/compare.py", "--table", "training", "--network", "lenet"]
    options = ["--device", "cpu", "--peer", "jax", "--jax-python", "false", "--trestle", trestle.path]
    printed = subprocess.check_output([*compare, *options, "--output", output], text=True)
    assert "not measured (JAX: ended with status 1" in printed
    ours = [r for r in map(json.loads, output.read_text().splitlines()) if r.get("side") == "Trestle"]
    assert [(r["batch"], r["parameters"], r["step_ms"] > 0) for r in ours] == [(32, 3898, True)]
    assert subprocess.check_output([*compare, "--show", output], text=True) == printed
