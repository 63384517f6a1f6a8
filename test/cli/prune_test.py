"""trestle prune."""

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

LAYERS = [
    "x input input_shape=3:6:6",
    "stem conv2d filters=8 kernel_size=3,3 padding=same",
    "norm batch_normalization activation=relu",
    "wide conv2d filters=6 kernel_size=1,1",
    "slopes prelu",
    "each conv2d filters=6 groups=6 kernel_size=3,3 padding=same",
    "back conv2d filters=8 kernel_size=1,1",
    "sum addition input_layers=norm,back",
    "side conv2d filters=4 kernel_size=1,1",
    "both concat axis=1 input_layers=x,sum,side",
    "pool pooling2d pooling=max pool_size=2,2 stride=2,2",
    "last permute direction=2,3,1 flatten=true",
    "hidden fully_connected unit=10 activation=tanh",
    "fixed fully_connected unit=6",
    "scale layer_normalization axis=3",
    "head fully_connected unit=4 activation=softmax",
]
TRAINING = """
[model]
loss = cross
batch_size = 4
save_path = own.safetensors
[optimizer]
type = adamw
learning_rate = 0.01
[train_set]
type = npy
path = x.npy
labels = labels.npy
"""


@pytest.fixture
def model(trestle):
    generator = np.random.default_rng(0)
    np.save(trestle.folder / "x.npy", generator.normal(size=(8, 3, 6, 6)).astype("f"))
    np.save(trestle.folder / "labels.npy", generator.integers(4, size=8))
    sections = [[f"[{name}]", f"type={kind}", *keys] for name, kind, *keys in map(str.split, LAYERS)]
    (trestle.folder / "m.ini").write_text(TRAINING + "\n".join("\n".join(lines) for lines in sections))
    trestle.run("train", "m.ini")
    return {
        name: values
        for name, values in load_file(trestle.folder / "own.safetensors").items()
        if name.count(":") == 1
    }


def prune(trestle, *options, source="m.ini", target="out.safetensors"):
    return trestle.json("prune", source, target, "--seconds=0.001", *options)


def outputs(trestle, *model):
    trestle.run("predict", *model, "--input=x.npy", "--output=y.npy")
    return np.load(trestle.folder / "y.npy")


def test_removing_dead_channels_changes_no_output(trestle, model):
    generator = np.random.default_rng(1)
    for size, layers in [(8, "stem norm back"), (6, "wide each"), (4, "side"), (10, "hidden")]:
        dead = generator.permutation(size)[: size // 2]
        for name, values in model.items():
            layer, kind = name.split(":")
            if layer in layers.split() and kind != "moving_variance":
                axis = 0 if kind == "filter" else 3 if layer == "hidden" else 1
                np.moveaxis(values, axis, 0)[dead] = 0
    save_file(model, trestle.folder / "dead.safetensors")
    before, after = prune(trestle, "--weights=dead.safetensors", "--channels=0.5", "--epochs=0")
    shapes = {
        row["name"]: row["shape"][1:] for row in trestle.json("summary", "out.safetensors")[0]["layers"]
    }
    assert [shapes[name][0] for name in ("sum", "each", "both")] == [4, 3, 9]
    assert [shapes[name][2] for name in ("hidden", "fixed", "head")] == [5, 6, 4]
    assert after["parameters"] == sum(map(np.size, load_file(trestle.folder / "out.safetensors").values()))
    assert after["parameters"] < before["parameters"] / 2
    expected = outputs(trestle, "m.ini", "--weights=dead.safetensors")
    np.testing.assert_allclose(outputs(trestle, "out.safetensors"), expected, atol=1e-5)


def test_sparing_a_layer_spares_those_it_is_added_to(trestle, model):
    original = (trestle.folder / "own.safetensors").read_bytes()
    stages = prune(trestle, "--channels=0.99", "--spare=back")
    assert [stage["model"] for stage in stages] == ["original", "pruned", "fine-tuned"]
    weights = load_file(trestle.folder / "out.safetensors")
    assert [len(weights[f"{name}:filter"]) for name in ("stem", "wide", "side")] == [8, 1, 1]
    assert (trestle.folder / "own.safetensors").read_bytes() == original


def test_the_smallest_weights_go_and_stay_gone(trestle, model, engine):
    names = [name for name in model if name.endswith(("filter", "weight"))]

    def joined(weights):
        return np.concatenate([weights[name].ravel() for name in names])

    old = joined(model)
    gone = abs(old) < np.sort(abs(old))[int(0.7 * old.size)]
    prune(trestle, "--magnitude=0.7", "--epochs=0")
    trestle.run("train", "out.safetensors", "--save=more.safetensors", "--engine", engine)
    new = joined(load_file(trestle.folder / "more.safetensors"))
    np.testing.assert_array_equal(new == 0, gone)
    assert np.mean(new[~gone] != old[~gone]) > 0.9
    with safe_open(trestle.folder / "more.safetensors", "np") as file:
        assert "keep_zeros" in file.metadata()["description"]


def test_bad_requests_are_refused(trestle, model):
    for target, options, message in [
        ("own.safetensors", ["--channels=0.5"], "already there"),
        ("out.onnx", ["--channels=0.5"], ".safetensors"),
        ("out.safetensors", ["--channels=50"], "from 0 to below 1"),
        ("out.safetensors", ["--magnitude=nan"], "from 0 to below 1"),
        ("out.safetensors", ["--magnitude=0.5", "--spare=hiden"], "did you mean 'hidden'"),
        (
            "out.safetensors",
            ["--channels=0.5", *(f"--spare={n}" for n in ("both", "each", "hidden"))],
            "no channels",
        ),
    ]:
        assert message in trestle.run("prune", "m.ini", target, *options, status=2).stderr


def test_half_of_the_fashion_cnns_channels_cost_under_a_point(slow, trestle, source):
    trestle.run("train", source / "Applications/FashionMNIST/cnn.ini", "--save=cnn.safetensors")
    original, _, tuned = prune(trestle, "--channels=0.5", source="cnn.safetensors")
    assert tuned["accuracy"] > original["accuracy"] - 0.01
    assert tuned["parameters"] < 0.26 * original["parameters"]
