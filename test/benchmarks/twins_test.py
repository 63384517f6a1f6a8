"""Each peer builds the very network that Trestle reads from the INI file."""

import re

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import networks
import tables
import torch_peer

every_network = pytest.mark.parametrize("name", tables.NETWORKS)


def summary(trestle, name):
    return trestle.json("summary", networks.path_of(name), "--set", "model.batch_size=1")[0]


@every_network
def test_pytorch_has_the_same_shapes_and_parameters(trestle, name):
    ours, network = summary(trestle, name), networks.read(networks.path_of(name))
    shapes = {layer["name"]: tuple(layer["shape"][1:]) for layer in ours["layers"]}
    assert {name: layer.shape for name, layer in network.layers.items()} == shapes
    for each in network, network.folded():
        with torch.device("meta"):
            y = torch_peer.build(each)(*torch_peer.random_inputs(each, 2, "meta"))
        assert y.shape == (2, network.output().shape[2])
    with torch.device("meta"):
        assert sum(w.numel() for w in torch_peer.build(network).parameters()) == ours["trainable_parameters"]


@pytest.mark.parametrize("name", ["lenet", "cnn", "lstm", "gru", "conv1d", "narrow_mlp", "mobilenet"])
def test_jax_computes_what_pytorch_does(name):
    pytest.importorskip("jax", reason="JAX is installed only for the benchmarks")
    import jax

    import jax_peer

    network, random = networks.read(networks.path_of(name)), np.random.default_rng(0)
    weights, model = jax_peer.first_weights(network, random), torch_peer.build(network)
    for layer in network.layers.values():
        if w := weights.get(layer.name):
            values = as_in_pytorch(network, layer, w)
            for parameter, value in zip(
                getattr(model, f"layer_{layer.name}").parameters(), values, strict=True
            ):
                parameter.data.copy_(torch.tensor(value))
    inputs, _ = jax_peer.random_batch(network, 3, random)
    row = tables.Row("cpu", name, "fp32", 3, "training")
    moving = dict.fromkeys(weights, 0.0)
    theirs = jax.jit(lambda w, x: jax_peer.forward(network, row, w, moving, x)[0])(weights, inputs)
    x = torch.tensor(inputs["in"])
    expected = model(x.permute(0, 3, 1, 2) if x.dim() == 4 else x).detach().numpy()
    np.testing.assert_allclose(theirs, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize("name", tables.TRANSFORMERS)
@pytest.mark.parametrize("peer", ["torch", "jax"])
def test_the_peers_compute_a_transformers_logits(trestle, peer, name):
    text = re.sub(r"(in_dim|unit) = .*", r"\1 = 50", networks.path_of(name).read_text())
    for key, value in {"repeat": 2, "out_dim": 48, "input_shape": "1:1:9", "weight_std": 0.3}.items():
        text = re.sub(f"{key} = .*", f"{key} = {value}", text)
    (trestle.folder / "m.ini").write_text(text + "[train_set]\ntype = random\nsamples = 2\n")
    trestle.run("train", "m.ini", "--set", "optimizer.learning_rate=0.1", "--save", "w.safetensors")
    saved = load_file(trestle.folder / "w.safetensors")
    saved = {key: values.squeeze() for key, values in saved.items() if key.count(":") == 1}
    ids = np.random.default_rng(0).integers(50, size=(2, 9))
    np.save(trestle.folder / "x.npy", ids)
    trestle.run("predict", "w.safetensors", "--input", "x.npy", "--output", "y.npy")

    logits = {"torch": logits_in_pytorch, "jax": logits_in_jax}[peer]
    theirs = torch.tensor(np.array(logits(networks.read(trestle.folder / "m.ini"), saved, ids)))
    assert not saved
    np.testing.assert_allclose(
        np.load(trestle.folder / "y.npy").reshape(18, 50), theirs.softmax(-1), atol=1e-3
    )


def logits_in_pytorch(network, saved, ids):
    """Takes the weights that it uses out of `saved`, as the next function does."""
    model = torch_peer.build(network)
    roles = ["embedding", "gamma", "beta"]
    for role in "qkv", "query", "key", "value", "output", "up", "down":
        roles += [f"{role}_weight", f"{role}_bias"]
    for name, layer in network.layers.items():
        if layer.type not in ("input", "addition") and not layer.tied_to:
            keys = [f"{name}:{role}" for role in roles if f"{name}:{role}" in saved]
            for weight, key in zip(
                getattr(model, torch_peer.module_name(name)).parameters(), keys, strict=True
            ):
                weight.data = torch.tensor(saved.pop(key).T if key.endswith("_weight") else saved.pop(key))
    return model(torch.tensor(ids)).detach().numpy()


def logits_in_jax(network, saved, ids):
    pytest.importorskip("jax", reason="JAX is installed only for the benchmarks")
    import jax_peer

    weights = jax_peer.first_weights(network, np.random.default_rng(0))
    roles = {"w": "embedding", "scale": "gamma", "b": "beta"}
    for name, own in weights.items():
        for key, first in own.items():
            role = key if key.endswith("_bias") else roles.get(key, f"{key}_weight")
            own[key] = saved.pop(f"{name}:{role}").reshape(first.shape)
    return jax_peer.forward(network, tables.Row("cpu", "", "fp32", 2, "training"), weights, {}, {"in": ids})[
        0
    ]


def as_in_pytorch(network, layer, w):
    source = network.source(layer)
    if layer.type == "conv":
        return [w["w"].transpose(3, 2, 0, 1), *([w["b"]] if layer.bias else [])]
    if layer.type in networks.RECURRENT:
        units = layer.shape[2]
        order = (
            np.r_[units : 2 * units, :units, 2 * units : 3 * units] if layer.type == "gru" else slice(None)
        )
        return [w[key].T[order] for key in "wubc"]
    if source.type == "flatten":  # JAX flattens with the channels last.
        c, h, width = network.source(source).shape
        return [w["w"].reshape(h, width, c, -1).transpose(3, 2, 0, 1).reshape(-1, c * h * width), w["b"]]
    return [value.T for value in w.values()]


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [("unit = 10\n", "unit = 10\ntrainable = false\n", "trainable"), ("flatten", "dropout", "dropout")],
)
def test_what_the_peers_would_ignore_is_refused(tmp_path, old, new, named):
    path = tmp_path / "model.ini"
    path.write_text(networks.path_of("cnn").read_text().replace(old, new))
    with pytest.raises(ValueError, match=named):
        networks.read(path)
