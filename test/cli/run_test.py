"""Seeing a run, each file through the program that is meant to read it; and runs that are killed."""

import fcntl
import json
import os
import pty
import random
import re
import shutil
import subprocess
import termios
import time
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.settings import sets

MODEL = """[model] loss=cross epochs=3 batch_size=8 deterministic=true
    [optimizer] type=adam learning_rate=0.01
    [train_set] type=random samples=36 [valid_set] type=random samples=9 [test_set] type=random samples=9
    [wide] type=fully_connected input_shape=20 unit=30 activation=relu
    [norm] type=batch_normalization [drop] type=dropout dropout_rate=0.2
    [out] type=fully_connected unit=3 activation=softmax"""


@pytest.fixture(autouse=True)
def model(tmp_path):
    (tmp_path / "m.ini").write_text("\n".join(MODEL.split()))


def curves(folder):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    reader = events.EventAccumulator(str(folder), {"scalars": 0}).Reload()
    return {
        tag: [(event.step, event.value) for event in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]
    }


def test_tensorboard_reads_what_the_command_printed(trestle, engine):
    run = "train", "m.ini", "--engine", engine, *sets("optimizer.decay_rate=0.5 optimizer.decay_steps=4")
    *epochs, test = trestle.json(*run, "--log", "runs/première")
    logged = curves(trestle.folder / "runs/première")
    steps, losses = zip(*logged["train/loss"], strict=True)
    assert steps == tuple(range(1, 16))
    np.testing.assert_allclose(
        np.reshape(losses, (3, 5)) @ [8, 8, 8, 8, 4] / 36, [epoch["loss"] for epoch in epochs], rtol=1e-5
    )
    np.testing.assert_allclose(
        logged["train/learning_rate"], [(i + 1, 0.01 * 0.5 ** (i / 4)) for i in range(15)], rtol=1e-5
    )
    for tag, key in (
        ("epoch/loss", "loss"),
        ("valid/loss", "valid_loss"),
        ("valid/accuracy", "valid_accuracy"),
    ):
        np.testing.assert_allclose(logged[tag], [(epoch["step"], epoch[key]) for epoch in epochs], rtol=1e-6)
    assert logged["test/loss"] == [(15, pytest.approx(test["test_loss"]))]
    assert epochs[-1]["learning_rate"] == pytest.approx(logged["train/learning_rate"][-1][1], rel=1e-5)
    assert "train/loss_scale" not in logged


def test_the_gradient_norm_is_how_far_plain_descent_moves(trestle):
    run = "train", "m.ini", *sets("optimizer.type=sgd model.epochs=1 model.accumulate_batches=5")
    trestle.run(*run, "--set=optimizer.learning_rate=0", "--save=before.safetensors")
    trestle.run(*run, "--set=optimizer.learning_rate=1", "--save=after.safetensors", "--log=log")
    before, after = (load_file(trestle.folder / f"{name}.safetensors") for name in ("before", "after"))
    distance = np.sqrt(sum(np.square(after[key] - before[key]).sum() for key in before))
    assert curves(trestle.folder / "log")["train/gradient_norm"] == [(1, pytest.approx(distance, rel=1e-5))]


def test_a_second_run_in_one_folder_is_pointed_out(trestle):
    trestle.run("train", "m.ini", "--log=log", "--save=refused.pt", status=2)
    assert "earlier run" not in trestle.run("train", "m.ini", "--log=log").stderr
    assert "earlier run" in trestle.run("train", "m.ini", "--log=log").stderr
    assert len(list((trestle.folder / "log").iterdir())) == 3


def test_a_killed_run_resumes_to_the_same_bytes_and_curves(trestle):
    kills = 50 if os.environ.get("TRESTLE_FULL") == "1" else 5
    settings = """model.precision=fp16 model.loss_scale_steps=5 model.accumulate_batches=2 model.save_steps=7
        train_set.samples=403 wide.input_shape=200 wide.unit=300
        learningratescheduler.type=plateau learningratescheduler.learning_rate=0.01
        learningratescheduler.patience=2 learningratescheduler.decay_rate=0.9"""

    def run(name, epochs):
        (trestle.folder / name).mkdir(exist_ok=True)
        paths = f"model.save_path={name}/last.safetensors model.save_best_path={name}/best.safetensors"
        return [
            "train",
            "m.ini",
            "--resume",
            f"--log={name}/log",
            *sets(f"{settings} {paths} model.epochs={epochs}"),
        ]

    # Most kills fall in the two epochs' time after a run has started, and some before it has.
    began = time.monotonic()
    trestle.run(*run("trial", 2))
    seconds, moments = time.monotonic() - began, random.Random(0)
    # A checkpoint holds the number of epochs, so that is fixed: more than the killed runs get through.
    epochs = 2 * kills
    for _ in range(kills):
        with subprocess.Popen(
            [trestle.path, *run("parts", epochs)],
            cwd=trestle.folder,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        ) as process:
            time.sleep(moments.uniform(0, seconds))
            process.kill()
            message = process.communicate()[1]
        print(process.returncode, message)
        assert process.returncode in (0, -9)
        assert len(list((trestle.folder / "parts").glob(".*"))) <= 2
    trestle.run(*run("parts", epochs))
    trestle.run(*run("whole", epochs))

    parts, whole = trestle.folder / "parts", trestle.folder / "whole"
    assert sorted(file.name for file in parts.iterdir()) == ["best.safetensors", "last.safetensors", "log"]
    for name in "best.safetensors", "last.safetensors":
        assert (parts / name).read_bytes() == (whole / name).read_bytes()
    ours, expected = curves(parts / "log"), curves(whole / "log")
    for tag in "train/loss", "train/learning_rate", "train/gradient_norm", "train/loss_scale":
        assert ours[tag] == expected[tag]


def test_a_run_removes_abandoned_drafts_but_not_one_being_written(trestle):
    abandoned, busy = trestle.folder / ".trestle-1-0.tmp", trestle.folder / ".trestle-2-0.tmp"
    abandoned.touch()
    with busy.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        trestle.run("train", "m.ini", "--save=m.safetensors")
    assert list(trestle.folder.glob(".*")) == [busy]


@pytest.mark.parametrize("columns", [120, 62])
def test_a_terminal_shows_the_curve_and_time_left_on_one_line(trestle, columns):
    main, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, np.array([24, columns, 0, 0], np.uint16).tobytes())
    with subprocess.Popen(
        [trestle.path, "train", "m.ini", "--set=train_set.samples=999999999"],
        cwd=trestle.folder,
        stderr=terminal,
    ) as process:
        os.close(terminal)
        shown = b""
        while shown.count(b"\033[K") < 13:
            shown += os.read(main, 1000)
        process.kill()
    line = re.findall("\r([^\r]*)\033\\[K", shown.decode(errors="replace"))[12]
    assert re.match(r"epoch 1/3 \[ +\]  loss [\d.]+ [▁-█]{7} +[\d:]+:\d\d left", line), line
    assert len(line) < columns
    assert bool(re.search(r"[\d,]+ samples/s  rate 0.01$", line)) == (columns == 120)


def test_graphviz_draws_the_layers_by_engine_with_names_as_they_are(trestle):
    if not shutil.which("dot"):
        pytest.skip("Graphviz is not installed")
    name = 'é\\n"}<b>&lt\\'
    more = [f"--set=sum.{setting}" for setting in ("type=addition", "input_layers=out,out", f"name={name}")]
    text = trestle.run(
        "summary", "m.ini", "--dot", "--set=norm.engine=reference", "--set=model.loss=mse", *more
    ).stdout
    picture = subprocess.run(["dot", "-Tsvg"], input=text, capture_output=True, text=True, check=True)
    assert picture.stderr == ""
    groups = ElementTree.fromstring(picture.stdout).findall(".//{*}g")
    fills = {
        tuple(line.text for line in group.findall("{*}text")): group.find("{*}path").get("fill")
        for group in groups
        if group.get("class") == "node"
    }
    cpu = fills["wide", "fully_connected on cpu", "8:1:1:30"]
    assert fills[name, "addition on cpu", "8:1:1:3"] == cpu
    assert fills["norm", "batch_normalization on reference", "8:1:1:30"] != cpu
    edges = [group.find("{*}title").text for group in groups if group.get("class") == "edge"]
    assert sorted(edges) == ["n0->n1", "n1->n2", "n2->n3", "n3->n4", "n3->n4"]


def test_a_trace_has_every_kernel_in_order_on_its_engines_track(trestle):
    [bench] = trestle.json("bench", "m.ini", "--set=norm.engine=reference", "--trace=t.json")
    events = json.loads((trestle.folder / "t.json").read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    slices = [event for event in events if event["ph"] == "X"]
    assert sorted(tracks.values()) == ["cpu", "reference"]
    assert len(slices) == bench["kernels"]
    for event, row in zip(slices, bench["profile"], strict=True):
        assert (event["name"], tracks[event["tid"]], event["pid"]) == (row["kernel"], row["engine"], 1)
        assert event["dur"] == pytest.approx(row["us"], abs=1e-3)
        assert event["args"]["layers"] == ", ".join(row["layers"])
    assert all(first["ts"] + first["dur"] < second["ts"] for first, second in pairwise(slices))
