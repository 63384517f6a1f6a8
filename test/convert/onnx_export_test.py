"""Exported models pass ONNX's checker, and give our outputs in ONNX Runtime and when imported again."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

# Each is an input shape, then layers as "type key=value ...". The input is called x, and layer i li.
CHAINS = {
    "images": """4:9:8
        conv2d filters=6 kernel_size=3,2 stride=2,1 padding=same activation=mish
        batch_normalization activation=leaky_relu
        conv2dtranspose filters=4 kernel_size=3,3 stride=2,2 activation=elu
        conv2d filters=4 kernel_size=3,3 groups=2 dilation=2,1 activation=gelu
        prelu
        zero_padding2d padding=0,1,2,0
        rescale scale=2 offset=-1
        rectifier negative_slope=0.2 max_value=1
        channel_shuffle split_number=2
        upsample2d upsample=bilinear kernel_size=2,3
        pooling2d pooling=max pool_size=3,3 stride=2,2 padding=same
        upsample2d upsample=nearest kernel_size=2,1
        pooling2d pooling=average pool_size=2,3 padding=same
        layer_normalization axis=1,2,3
        preprocess_flip
        dropout dropout_rate=0.5
        pooling2d pooling=global_average flatten=true
        fully_connected unit=5 activation=softmax""",
    "rows": """3:1:10
        conv1d filters=4 kernel_size=3 padding=causal activation=selu
        permute direction=2,1,3
        positional_encoding max_timestep=4
        multi_head_attention num_heads=2 input_layers=l2,l2,l2
        layer_normalization axis=3
        rmsnorm
        attention input_layers=l5,l4
        concat input_layers=l6,l2 axis=3
        split axis=3 split_number=2
        multiply input_layers=l8(0),l8(1) activation=softplus
        reduce_mean axis=2
        preprocess_l2norm""",
    "recurrent": """1:5:3
        lstm unit=4 return_sequences=true bidirectional=true
        gru unit=4 return_sequences=true reset_after=false
        rnn unit=3 return_sequences=true
        gru unit=2""",
    "two outputs": """1:1:4
        fully_connected unit=3 activation=tanh_gelu
        fully_connected unit=2 input_layers=x activation=sigmoid""",
}


def write_chain(path, text):
    shape, *layers = text.splitlines()
    sections = [f"[x]\ntype = input\ninput_shape = {shape}"]
    sections += [f"[l{i}]\ntype = " + "\n".join(layer.split()) for i, layer in enumerate(layers)]
    path.write_text("\n".join(sections))
    return path


def check(trestle, model, *options):
    warnings = trestle.run("convert", model, "out.onnx", *options).stderr
    assert "batches of" not in warnings
    path = trestle.folder / "out.onnx"
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    random = np.random.default_rng(0)
    for batch in 1, 3:
        feeds = {}
        for port in session.get_inputs():
            shape = [batch, *port.shape[1:]]
            is_ids = port.type == "tensor(int64)"
            feeds[port.name] = (
                random.integers(0, 20, shape) if is_ids else random.normal(size=shape).astype("f")
            )
            np.save(trestle.folder / f"{port.name}.npy", feeds[port.name])
        theirs = session.run(None, feeds)
        files = [f"--input={name}.npy" for name in feeds] + [f"--output=y{i}.npy" for i in range(len(theirs))]
        for source in [[model, *options], ["out.onnx"]][: 2 if batch > 1 else 1]:
            trestle.run("predict", *source, *files, f"--set=model.batch_size={batch}")
            for i, y in enumerate(theirs):
                ours = np.load(trestle.folder / f"y{i}.npy").reshape(y.shape)
                np.testing.assert_allclose(y, ours, rtol=1e-3, atol=1e-4 * abs(ours).max())


def shaken(trestle, model, *options):
    """A checkpoint in which no weight is still all zeros or ones."""
    trestle.run("convert", model, "first.safetensors", *options)
    random = np.random.default_rng(1)
    weights = load_file(trestle.folder / "first.safetensors")
    shifts = {
        name: random.uniform(0, 0.1, w.shape).astype("f") * (w.std() == 0) for name, w in weights.items()
    }
    save_file({name: w + shifts[name] for name, w in weights.items()}, trestle.folder / "weights.safetensors")
    return "--weights=weights.safetensors"


@pytest.mark.parametrize("name", CHAINS)
def test_layers(trestle, name):
    model = write_chain(trestle.folder / "m.ini", CHAINS[name])
    check(trestle, model, shaken(trestle, model))


@pytest.mark.parametrize("name", ["lenet", "recommender", "gpt-mini"])
def test_whole_models(request, trestle, source, name):
    if name == "gpt-mini":
        request.getfixturevalue("slow")
    check(trestle, source / f"benchmarks/ini/{name}.ini")


def test_a_language_model(trestle):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=20, num_hidden_layers=1, max_position_embeddings=8, initializer_range=0.3, **sizes
    )
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(trestle.folder / "llama")
    check(trestle, "llama")


def test_a_plugins_layer_needs_nothing_more(trestle, source):
    plugin = trestle.path.parent / "Applications/libsnake.so"
    model = write_chain(trestle.folder / "m.ini", "1:1:4\nfully_connected unit=3\nsnake")
    check(trestle, model, f"--plugin={plugin}")


def test_the_normalisation_of_the_data_goes_along(trestle):
    np.save(trestle.folder / "data.npy", np.random.default_rng(0).normal(5, 3, (8, 4)))
    model = write_chain(trestle.folder / "m.ini", "1:1:4\nfully_connected unit=4")
    settings = [
        "model.loss=mse",
        "optimizer.type=sgd",
        "train_set.type=npy",
        "train_set.path=data.npy",
        "train_set.labels=data.npy",
        "train_set.normalize=true",
    ]
    trestle.run("train", model, "--save=m.safetensors", *(f"--set={text}" for text in settings))
    check(trestle, "m.safetensors")


def test_a_reduced_precision_is_left_out_and_a_file_is_not_replaced(trestle):
    model = write_chain(trestle.folder / "m.ini", CHAINS["two outputs"])
    trestle.run("convert", model, "out.onnx", "--precision=bf16")
    session = onnxruntime.InferenceSession(trestle.folder / "out.onnx")
    assert [y.shape for y in session.run(None, {"x": np.ones((2, 4), "f")})] == [(2, 3), (2, 2)]
    assert "already there" in trestle.run("convert", model, "out.onnx", status=2).stderr
