"""The command as a user meets it: output, exit status and files."""

import os
import signal
import subprocess

import numpy as np
import pytest
from safetensors import safe_open

MODEL = """[Model]
loss = cross
epochs = 3
batch_size = 16
[Optimizer]
learning_rate = 0.05
[train_set]
type = npy
path = données x.npy
labels = y.npy
[valid_set]
type = npy
path = données x.npy
labels = y.npy
[fc]
type = fully_connected
input_shape = 4
unit = 3
activation = softmax
"""


@pytest.fixture
def model(tmp_path):
    """In a folder of its own, so that its paths are not relative to the current one."""
    folder = tmp_path / "my models"
    folder.mkdir()
    x = np.random.default_rng(0).standard_normal((100, 4), np.float32)
    np.save(folder / "données x.npy", x)
    np.save(folder / "y.npy", x[:, :3].argmax(1))
    (folder / "m.ini").write_text(MODEL)
    return "my models/m.ini"


def test_train_eval_and_predict_agree(trestle, model, engine):
    epochs = trestle.json("train", model, "--engine", engine, "--save", "m.safetensors")
    assert [(epoch["epoch"], epoch["samples"]) for epoch in epochs] == [(1, 100), (2, 100), (3, 100)]
    assert epochs[2]["loss"] < epochs[0]["loss"]

    [scores] = trestle.json("eval", "m.safetensors")
    assert scores == pytest.approx(
        {"loss": epochs[2]["valid_loss"], "accuracy": epochs[2]["valid_accuracy"], "samples": 100}, rel=1e-5
    )

    trestle.run(
        "predict",
        model,
        "--weights",
        "m.safetensors",
        "--input",
        "my models/données x.npy",
        "--output",
        "p.npy",
    )
    p, y = np.load(trestle.folder / "p.npy")[:, 0, 0], np.load(trestle.folder / "my models/y.npy")
    assert (p.argmax(1) == y).mean() == pytest.approx(scores["accuracy"])
    assert -np.log(p[np.arange(100), y]).mean() == pytest.approx(scores["loss"], rel=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_run_resumed_in_a_new_process_has_the_same_bytes(trestle, model, precision):
    run = [
        "train",
        model,
        "--precision",
        precision,
        "--set=fc.input_shape=",
        "--set=fc.input_layers=drop",
        "--set=drop.type=dropout",
        "--set=drop.input_shape=4",
        "--set=drop.dropout_rate=0.3",
        "--set=optimizer.decay_rate=0.5",
        "--set=optimizer.decay_steps=9",
    ]
    trestle.run(*run, "--save", "whole.safetensors", "--set=model.epochs=6")
    trestle.run(*run, "--save", "parts.safetensors")
    rest = trestle.json(*run, "--save", "parts.safetensors", "--set=model.epochs=6", "--resume")
    assert [epoch["epoch"] for epoch in rest] == [4, 5, 6]
    assert (trestle.folder / "parts.safetensors").read_bytes() == (
        trestle.folder / "whole.safetensors"
    ).read_bytes()


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name
)
def test_a_signalled_run_resumes_to_the_same_bytes(trestle, model, number):
    run = [
        "train",
        model,
        "--set=model.batch_size=1",
        "--set=train_set.type=random",
        "--set=train_set.path=",
        "--set=train_set.labels=",
        "--set=train_set.samples=40000",
        "--set=optimizer.learning_rate=0.001",
    ]
    trestle.run(*run, "--save", "whole.safetensors")
    with subprocess.Popen(
        [trestle.path, *run, "--save=parts.safetensors", "--set=model.epochs=99999"],
        cwd=trestle.folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        process.send_signal(number)
        message = process.communicate()[1]
    assert number == signal.SIGKILL or (process.returncode == 1 and "--resume" in message)

    # However far it got before the signal arrived, both runs go on to the epoch after that.
    with safe_open(trestle.folder / "parts.safetensors", "np") as file:
        epochs = f"--set=model.epochs={max(int(file.metadata()['epoch']), 3) + 1}"
    for name in "whole", "parts":
        trestle.run(*run, epochs, f"--save={name}.safetensors", "--resume")
    assert (trestle.folder / "parts.safetensors").read_bytes() == (
        trestle.folder / "whole.safetensors"
    ).read_bytes()


def test_a_checkpoint_resumes_into_another_file(trestle, model):
    trestle.run("train", model, "--save", "a.safetensors")
    rest = trestle.json(
        "train", "a.safetensors", "--resume", "--save", "b.safetensors", "--set=model.epochs=4"
    )
    assert [epoch["epoch"] for epoch in rest] == [4]


def test_a_nan_outside_the_training_set_is_pointed_out(trestle, model):
    np.save(trestle.folder / "nan.npy", np.full((100, 4), np.nan, np.float32))
    assert "[valid_set] is NaN" in trestle.run("train", model, "--set=valid_set.path=nan.npy").stderr
    assert "[valid_set] is NaN" in trestle.run("eval", model, "--set=valid_set.path=nan.npy", status=1).stderr
    assert "p.npy holds NaN" in trestle.run("predict", model, "--input=nan.npy", "--output=p.npy").stderr


def test_a_file_saved_on_windows_gives_the_same_run(trestle, model):
    (trestle.folder / "my models/w.ini").write_bytes(MODEL.replace("\n", "\r\n").encode("utf-8-sig"))
    losses = [[epoch["loss"] for epoch in trestle.json("train", ini)] for ini in (model, "my models/w.ini")]
    assert losses[0] == losses[1]


def test_summary_and_bench_report_their_fields(trestle, model):
    [summary] = trestle.json("summary", model)
    assert summary["parameters"] == 15
    assert summary["memory_bytes"] > 3 * 4 * 15
    assert summary["layers"] == [
        {"name": "fc", "type": "fully_connected", "engine": "cpu", "shape": [16, 1, 1, 3], "parameters": 15}
    ]

    [bench] = trestle.json("bench", model, "--profile")
    assert min(bench[key] for key in ("step_ms", "setup_s", "peak_mib")) > 0
    assert (
        len(bench["profile"]) == bench["kernels"] > trestle.json("bench", model, "--inference")[0]["kernels"]
    )
    assert ["fc"] in [row["layers"] for row in bench["profile"]]


def test_no_engine_is_taken_silently(trestle, model):
    engines = {engine["name"]: engine for engine in trestle.json("engines")}
    assert engines["cpu"]["available"]
    assert engines["cuda"]["detail"]
    has_gpu = engines["cuda"]["available"]
    assert (
        f"engine: {'cuda' if has_gpu else 'cpu'}" in trestle.run("summary", model, "--engine", "auto").stderr
    )
    assert "engine: " in trestle.run("summary", model, "--set=fc.engine=auto").stderr
    for name in [] if has_gpu else ["cuda", "gpu"]:
        assert engines["cuda"]["detail"] in trestle.run("train", model, "--engine", name, status=2).stderr


def test_a_cpu_run_loads_no_cuda_library(trestle, model):
    loaded = subprocess.run(
        [trestle.path, "train", model],
        cwd=trestle.folder,
        env=os.environ | {"LD_DEBUG": "files"},
        capture_output=True,
        text=True,
        check=True,
    ).stderr
    assert "libtrestle.so" in loaded
    assert not any(name in loaded for name in ("libcuda", "libcublas", "libcudnn", "libnvrtc"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["train", "missing.ini"], "missing.ini"),
        (["train", "{}", "--set", "fc.unti=3"], "did you mean 'unit'?"),
        (["train", "{}", "--set", "fc.unit=2"], "from 0 to 1"),
        (["train", "{}", "--threads", "none"], "whole number"),
        (["train", "{}", "--precision", "fp64"], "fp32"),
        (["train", "{}", "--resume"], "--save"),
        (["train", "{}", "--frobnicate"], "--frobnicate"),
        (["train", "{}", "--set", "test_set.type=npy"], "path"),
        (["eval", "{}", "--weights", "{}"], "m.ini"),
        (["predict", "{}", "--input", "my models/y.npy", "--output", "p.npy"], "1:1:4"),
        (["predict", "{}", "--input", "my models/y.npy", "--output", "my models/y.npy"], "replace"),
        (["predict", "{}", "--input", "my models/données x.npy", "--output", "{}"], "not a .npy"),
        (["train", "{}", "--save", "m.pt"], ".safetensors"),
        (["train", "{}", "--log", "{}"], "cannot create the folder"),
        (["bench", "{}", "--trace", "{}"], "not a .json"),
        (["bench", "{}", "--trace", "missing/t.json"], "does not exist"),
        (["summary", "{}", "--dot", "--json"], "excludes"),
        (["engines", "--plugin", "missing.so"], "missing.so"),
        (["keys", "con2d"], "conv2d"),
        ([], "Usage"),
    ],
)
def test_bad_input_exits_with_2_and_says_why(trestle, model, arguments, words):
    result = trestle.run(*(argument.format(model) for argument in arguments), status=2)
    assert words in result.stderr
    assert result.stdout == ""


def test_other_failures_exit_with_1(trestle, model):
    diverging = [
        "--set=model.loss=mse",
        "--set=fc.activation=",
        "--set=optimizer.type=sgd",
        "--set=optimizer.learning_rate=1e9",
    ]
    assert "NaN" in trestle.run("train", model, *diverging, status=1).stderr
    assert "out of memory" in trestle.run("train", model, "--set=fc.unit=99999999999", status=1).stderr


def test_untrained_weights_are_pointed_out(trestle, model):
    assert "untrained" in trestle.run("eval", model).stderr


@pytest.mark.parametrize(
    ("name", "sample", "classes"),
    [
        ("mnist", (28, 28), 10),
        ("vgg_small", (3, 32, 32), 100),
        ("resnet18", (3, 32, 32), 20),
        ("LogisticRegression", (2,), 1),
    ],
)
def test_nntrainers_own_files_train_unchanged(trestle, shared, name, sample, classes):
    random = np.random.default_rng(0)
    x = random.standard_normal((20, *sample), np.float32).reshape(20, -1)
    labels = (x[:, :1] > 0) if classes == 1 else np.eye(classes)[random.integers(classes, size=20)]
    np.hstack([x, labels]).astype(np.float32).tofile(trestle.folder / "train.dat")
    epochs = trestle.json(
        "train",
        shared / "nntrainer/ini" / f"{name}.ini",
        "--set=train_set.type=file",
        "--set=train_set.path=train.dat",
        "--set=model.epochs=6",
        "--save=m.bin",
    )
    assert epochs[-1]["samples"] == 20
    assert epochs[-1]["loss"] < epochs[0]["loss"]


def test_every_complete_ini_of_nntrainers_takes_a_step(trestle, shared):
    files = sorted((shared / "nntrainer/ini").glob("*.ini"))
    complete = [file for file in files if "[model]" in file.read_text().lower()]
    assert {file.name for file in files} - {file.name for file in complete} == {
        "simple_fc.ini",
        "simple_fc_backbone.ini",
    }
    for file in complete:
        data = "--set=train_set.type=random", "--set=train_set.samples=3"
        [epoch] = trestle.json("train", file, *data, "--set=model.epochs=1", f"--save={file.stem}.bin")
        assert epoch["step"] >= 1, file.name
        assert epoch["loss"] > 0, file.name
