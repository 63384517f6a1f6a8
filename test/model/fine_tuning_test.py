"""Loading part of a checkpoint, and files that must not load."""

import resource
import signal

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

MODEL = """[Model]
loss = cross
batch_size = 4
[Optimizer]
type = adam
[train_set]
type = random
samples = 8
[test_set]
type = random
[body]
type = fully_connected
input_shape = 32
unit = 16
[head]
type = fully_connected
unit = 3
activation = softmax
"""


@pytest.fixture(autouse=True)
def base(trestle):
    (trestle.folder / "m.ini").write_text(MODEL)
    trestle.run(
        "train",
        "m.ini",
        "--save=base.safetensors",
        "--set=train_set.mean=0.5",
        "--set=train_set.classes=a,b,c",
    )


def metadata(path):
    with safe_open(path, "np") as file:
        return file.metadata()


def test_what_fits_is_loaded_and_the_rest_reported(trestle):
    changes = ["--set=head.unit=5", "--set=body.lora_rank=2", "--save=new.safetensors"]
    report = trestle.run("train", "m.ini", "--weights=base.safetensors", *changes).stderr
    assert "2 matched, 2 skipped, 4 new\n  matched: body:weight, body:bias\n" in report
    assert "skipped: head:bias (the file has f32[1, 1, 1, 3], the model f32[1, 1, 1, 5])" in report
    assert "new: body:lora_a, body:lora_b, head\n" in report
    old, new = (trestle.folder / f"{name}.safetensors" for name in ("base", "new"))
    assert (load_file(old)["body:weight"] == load_file(new)["body:weight"]).all()
    assert metadata(new)["step"] == "2"
    assert '"mean":[0.5]' in metadata(new)["data"]
    assert "classes" in metadata(old)["data"]
    assert "classes" not in metadata(new)["data"]


@pytest.mark.parametrize("command", [["eval"], ["predict", "--input=x.npy"], ["train", "--resume"]])
def test_nothing_else_runs_on_a_partly_loaded_model(trestle, command):
    result = trestle.run(*command, "m.ini", "--weights=base.safetensors", "--set=head.unit=5", status=2)
    assert "head:weight" in result.stderr


@pytest.mark.parametrize(
    ("name", "verdict"),
    [("fc:weight", "no weight in other.safetensors fits"), ("fc.weight", "0 of the model's 4 weights match")],
)
def test_a_file_that_matches_nothing_is_an_error(trestle, name, verdict):
    save_file({name: np.zeros((16, 32), np.float32)}, trestle.folder / "other.safetensors")
    message = trestle.run("train", "m.ini", "--weights=other.safetensors", status=2).stderr
    assert verdict in message
    assert f"{name} (not in the model)" in message


def test_frozen_weights_that_stay_random_are_pointed_out(trestle):
    changes = ["--set=body.input_shape=9", "--set=body.trainable=false"]
    result = trestle.run("train", "m.ini", "--weights=base.safetensors", *changes)
    assert "neither loaded nor trained: body:weight" in result.stderr


def test_a_bin_file_does_not_lose_the_normalisation_silently(trestle):
    result = trestle.run("train", "m.ini", "--weights=base.safetensors", "--save=m.bin")
    assert "cannot keep the normalisation" in result.stderr


def test_quantised_bin_files_are_refused_by_name(trestle):
    def tensor(rows, columns):  # The scheme, the bytes, a scale, and then the FP32 bias.
        return b"\0\0" + b"\x35" * (rows * columns) + np.ones(1 + columns, np.float32).tobytes()

    (trestle.folder / "q.bin").write_bytes(tensor(32, 16) + tensor(16, 3))
    assert "integer-quantised" in trestle.run("eval", "m.ini", "--weights=q.bin", status=2).stderr


def test_a_full_disk_leaves_the_previous_checkpoint_whole(trestle):
    def fill_the_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    files = {path: path.read_bytes() for path in trestle.folder.iterdir()}
    run = ["train", "base.safetensors", "--resume", "--set=model.epochs=2"]
    result = trestle.run(*run, status=1, preexec_fn=fill_the_disk)
    assert "cannot write 'base.safetensors'" in result.stderr
    assert {path: path.read_bytes() for path in trestle.folder.iterdir()} == files
    assert [line["epoch"] for line in trestle.json(*run) if "epoch" in line] == [2]


def test_resume_says_when_it_takes_the_weights_for_its_own_run(trestle):
    run = ["train", "m.ini", "--weights=base.safetensors", "--save=new.safetensors"]
    assert "start without --resume" in trestle.run(*run, "--resume").stderr
    trestle.run(*run)
    assert "start without --resume" not in trestle.run(*run, "--resume").stderr
