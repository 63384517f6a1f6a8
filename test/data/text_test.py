"""Training on text through the command."""

import json

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

MODEL = """
[Model]
loss = cross
epochs = 6
batch_size = 8
[Optimizer]
type = adam
learning_rate = 0.05
[train_set]
type = text
path = a.txt
tokenizer_path = t.json
validation_split = 0.2
[in]
type = embedding
input_shape = 1:1:16
in_dim = 300
out_dim = 16
[out]
type = fully_connected
unit = 300
activation = softmax
"""


@pytest.fixture(autouse=True)
def files(trestle, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "m.ini").write_text(MODEL)
    (tmp_path / "a.txt").write_text("one two three four five six seven\n" * 200)
    trestle.run("tokenize", "train", "a.txt", "--output", "t.json", "--vocab-size", 300)


def test_a_model_learns_the_next_token(trestle):
    epochs = trestle.json("train", "m.ini")
    assert epochs[-1]["valid_loss"] < epochs[0]["loss"] / 50


@pytest.mark.parametrize("packing", ["stream", "best_fit"])
def test_a_resumed_run_repeats_the_whole_one(trestle, packing):
    train = ["train", "m.ini", "--set", f"train_set.packing={packing}", "--set", "train_set.documents=line"]
    trestle.run(*train, "--save", "whole.safetensors")
    trestle.run(*train, "--save", "parts.safetensors", "--set", "model.epochs=3")
    trestle.run(*train, "--save", "parts.safetensors", "--resume")
    whole, parts = (load_file(trestle.folder / f"{name}.safetensors") for name in ("whole", "parts"))
    for name in whole:
        assert (whole[name] == parts[name]).all(), name


def test_a_checkpoint_carries_its_tokenizer(trestle):
    last = trestle.json("train", "m.ini", "--save", "m.safetensors")[-1]
    ids = trestle.run("tokenize", "encode", "t.json", "--text", "one two").stdout
    assert safe_open(trestle.folder / "m.safetensors", "np").metadata()["trestle_format"] == "1"

    trestle.run("tokenize", "train", "m.ini", "--output", "t.json", "--vocab-size", 270)
    assert (
        "not the tokenizer that the model was trained with"
        in trestle.run("eval", "m.safetensors", status=2).stderr
    )
    assert "not the tokenizer" in trestle.run("train", "m.ini", "--weights", "m.safetensors").stderr

    (trestle.folder / "t.json").unlink()
    assert trestle.run("tokenize", "encode", "m.safetensors", "--text", "one two").stdout == ids
    assert trestle.json("eval", "m.safetensors")[0]["loss"] == pytest.approx(last["valid_loss"])


def test_other_sets_take_the_training_sets_tokenizer(trestle):
    (trestle.folder / "m.ini").write_text(MODEL + "[test_set]\ntype = text\npath = b.jsonl\n")
    (trestle.folder / "b.jsonl").write_text(json.dumps({"text": "one two three four five six seven\n" * 20}))
    for weights in "m.safetensors", "m.bin":
        first = trestle.json("train", "m.ini", "--save", weights)[0]
        assert trestle.json("eval", "m.ini", "--weights", weights)[0]["loss"] < first["loss"] / 10
