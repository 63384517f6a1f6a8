"""trestle quantize, and the quantize_ keys."""

import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

CNN = """x input input_shape=3:8:8
stem conv2d filters=16 kernel_size=3,3 padding=same disable_bias=true
norm batch_normalization activation=relu gamma_initializer=xavier_normal momentum=0.1
pool pooling2d pooling=max pool_size=2,2 stride=2,2
each conv2d filters=16 groups=16 kernel_size=3,3 padding=same activation=relu
back conv2d filters=16 kernel_size=1,1
sum addition input_layers=pool,back activation=relu
last conv2d filters=8 kernel_size=3,3 padding=same activation=relu flatten=true
drop dropout dropout_rate=0.1
hidden fully_connected unit=128 activation=relu
head fully_connected unit=4"""
TRAINING = """[model]
loss = mse
batch_size = 8
[optimizer]
type = sgd
learning_rate = 0.05
[train_set]
type = npy
path = x.npy
labels = y.npy
"""
FP4 = 2 * np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype("f")
# What each pattern of bits stands for, and the relative error that Gaussian weights may be left with.
TYPES = {
    "int8": (np.arange(256, dtype=np.uint8).view(np.int8), 0.007),
    "uint8": (np.arange(256), 0.007),
    "fp8": (np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype("f"), 0.03),
    "int4": (np.r_[0:8, -8:0], 0.11),
    "fp4": (FP4, 0.11),
    "int2": (np.array([-3, -1, 1, 3]), 0.35),
    "int1": (np.array([-1, 1]), 0.61),
}


def write_model(trestle, layers, inputs, outputs):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(16, *inputs)).astype("f") if isinstance(inputs, tuple) else inputs
    np.save(trestle.folder / "x.npy", x)
    np.save(trestle.folder / "y.npy", generator.normal(size=(16, outputs)).astype("f"))
    rows = map(str.split, layers.splitlines())
    sections = ["\n".join([f"[{name}]", f"type={kind}", *keys]) for name, kind, *keys in rows]
    (trestle.folder / "m.ini").write_text(TRAINING + "\n".join(sections))
    trestle.run("train", "m.ini", "--save=float.safetensors")
    return x


@pytest.fixture
def cnn(trestle):
    return write_model(trestle, CNN, (3, 8, 8), 4)


def quantize(trestle, *options, source="float.safetensors", target="q.safetensors"):
    return trestle.json("quantize", source, target, "--seconds=0.001", *options)


def outputs(trestle, *model):
    trestle.run("predict", *model, "--input=x.npy", "--output=out.npy")
    return np.load(trestle.folder / "out.npy").reshape(16, -1)


def distance(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def kernels(trestle, model):
    profile = trestle.json("bench", model, "--inference", "--profile", "--seconds=0.001")[0]["profile"]
    return [row["kernel"] for row in profile]


def decoded(path):
    """The weights of a checkpoint, read as the manual says."""
    tensors = load_file(path)
    weights = {name: values for name, values in tensors.items() if name.count(":") == 1}
    for key, packed in tensors.items():
        name, _, kind = key.rpartition(":")
        if kind not in TYPES:
            continue
        levels = TYPES[kind][0]
        bits = len(levels).bit_length() - 1
        *shape, axis = tensors[f"{name}:layout"]
        patterns = np.unpackbits(packed, bitorder="little").reshape(-1, bits) @ (1 << np.arange(bits))
        scales = tensors[f"{name}:scales"][:, None]
        rows = levels[patterns[: np.prod(shape)]].reshape(len(scales), -1).astype("f")
        rows = (rows - tensors.get(f"{name}:zeros", np.zeros(1, "f"))[:, None]) * scales
        moved = rows.reshape(shape[axis], *np.delete(shape, axis))
        weights[name] = np.ascontiguousarray(np.moveaxis(moved, 0, axis), "f")
    return weights


@pytest.mark.parametrize("kind", TYPES)
def test_weights_shrink_and_keep_their_values(trestle, cnn, kind):
    original = load_file(trestle.folder / "float.safetensors")
    original["hidden:weight"] = np.random.default_rng(1).normal(0, 0.1, (1, 1, 128, 128)).astype("f")
    save_file(original, trestle.folder / "w.safetensors")
    before, after = quantize(trestle, "--weights=w.safetensors", f"--type={kind}", "--activations=none")
    levels, error = TYPES[kind]
    file = trestle.folder / "q.safetensors"
    assert after["bytes"] < before["bytes"] * np.log2(len(levels)) / 32 + 2500
    assert file.stat().st_size < after["bytes"] + 5000
    assert safe_open(file, "np").metadata()["trestle_format"] == "3"
    weights = decoded(file)
    assert distance(weights["hidden:weight"], original["hidden:weight"]) < error
    np.testing.assert_array_equal(weights["hidden:bias"], original["hidden:bias"])

    save_file(weights, trestle.folder / "d.safetensors")
    expected = outputs(trestle, "m.ini", "--weights=d.safetensors")
    keys = f"--set=model.quantize_weights={kind}"
    for model in (
        ["q.safetensors"],
        ["m.ini", "--weights=q.safetensors"],
        ["m.ini", "--weights=w.safetensors", keys],
        ["m.ini", "--weights=d.safetensors", keys],  # Rounding again changes nothing.
    ):
        np.testing.assert_allclose(outputs(trestle, *model), expected, atol=1e-5, err_msg=str(model))


def test_scales_are_for_tensors_channels_or_blocks_with_exceptions(trestle, cnn):
    for per, counts in ("tensor", [1, 1]), ("channel", [8, 128]), ("32", [8 * 4, 128 * 4]):
        options = [f"--per={per}", "--type=int2", "--type=Stem=uint8", "--spare=head"]
        quantize(trestle, *options, target=f"{per}.safetensors")
        tensors = load_file(trestle.folder / f"{per}.safetensors")
        assert [len(tensors[f"{name}:scales"]) for name in ("last:filter", "hidden:weight")] == counts
        assert {"stem:filter:uint8", "last:filter:int2", "head:weight"} <= set(tensors)
        save_file(decoded(trestle.folder / f"{per}.safetensors"), trestle.folder / "d.safetensors")
        expected = outputs(trestle, "m.ini", "--weights=d.safetensors")
        np.testing.assert_allclose(outputs(trestle, f"{per}.safetensors"), expected, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    ["--type=int8", "--type=uint8 --activations=int8 --per=tensor", "--type=fp4 --activations=uint8"],
)
def test_integer_kernels_and_onnx_runtime_give_the_rounded_model(trestle, cnn, options):
    onnx = pytest.importorskip("onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    quantize(trestle, *options.split())
    got = outputs(trestle, "q.safetensors")
    assert distance(got, outputs(trestle, "float.safetensors")) < (0.3 if "fp4" in options else 0.04)
    assert distance(got, outputs(trestle, "q.safetensors", "--engine=reference")) < 2e-3
    used = kernels(trestle, "q.safetensors")
    assert (used.count("integer_conv2d"), used.count("integer_max_pool")) == (6, 1)

    trestle.run("convert", "q.safetensors", "q.onnx")
    onnx.checker.check_model(trestle.folder / "q.onnx", full_check=True)
    assert (trestle.folder / "q.onnx").stat().st_size < (
        trestle.folder / "float.safetensors"
    ).stat().st_size / 2
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.x64quantprecision", "1")
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    settings.optimized_model_filepath = str(trestle.folder / "fused.onnx")
    session = onnxruntime.InferenceSession(trestle.folder / "q.onnx", settings)
    assert distance(session.run(None, {"x": cnn})[0], got) < 0.01
    fused = [node.op_type for node in onnx.load(trestle.folder / "fused.onnx").graph.node]
    # It leaves out the one whose signed input has two readers.
    assert fused.count("QLinearConv") >= (3 if "--activations=int8" in options else 4), fused
    assert distance(outputs(trestle, "q.onnx"), got) < 0.01
    assert kernels(trestle, "q.onnx").count("integer_conv2d") == 6


def test_every_engine_runs_and_trains_it(trestle, cnn, engine):
    if engine == "opencl":
        pytest.skip("kernels compile slowly there")
    quantize(trestle, "--type=int4", "--activations=uint8", "--type=hidden=fp8")
    got = outputs(trestle, "q.safetensors", f"--engine={engine}")
    assert distance(got, outputs(trestle, "q.safetensors")) < 5e-3
    losses = [
        trestle.json("train", "q.safetensors", f"--engine={name}")[0]["loss"] for name in (engine, "cpu")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-2)


def test_calibration_leaves_out_a_rare_value_only_where_that_pays(trestle):
    x = np.random.default_rng(0).laplace(size=(16, 50000)).astype("f")
    write_model(
        trestle, "fc fully_connected input_shape=50000 unit=2 trainable=false\nb fully_connected unit=2", x, 2
    )
    stages = quantize(trestle, "--input=x.npy")
    assert stages[0]["distance"] == 0 < stages[1]["distance"] < 0.04

    def error(low, high):
        step = (high - low) / 255
        return np.mean((np.round(np.clip(x, low, high) / step) * step - x) ** 2)

    low, high, _ = load_file(trestle.folder / "q.safetensors")["fc:weight:input_range"]
    assert error(low, high) < error(x.min(), x.max())
    assert error(low, high) < 1.03 * min(error(-end, end) for end in np.arange(6, 14, 0.25))


def test_training_matches_pytorchs_fake_quantisation(trestle):
    torch = pytest.importorskip("torch")
    x = write_model(
        trestle, "a fully_connected input_shape=12 unit=9 activation=relu\nb fully_connected unit=3", (12,), 3
    )
    keys = ["model.quantize_weights=int8", "model.quantize_activations=uint8", "train_set.shuffle=false"]
    options = ["--weights=float.safetensors", "--save=qat.safetensors", *(f"--set={key}" for key in keys)]
    trestle.run("train", "m.ini", *options)

    start = load_file(trestle.folder / "float.safetensors")
    weights = {name: torch.tensor(values[0, 0], requires_grad=True) for name, values in start.items()}
    ranges = {}

    def dense(name, x):
        seen = np.array([x.min().item(), x.max().item()])
        low, high = ranges[name] = 0.99 * ranges.get(name, seen) + 0.01 * seen
        step = (high - min(low, 0)) / 255
        x = torch.fake_quantize_per_tensor_affine(x, step, round(-min(low, 0) / step), 0, 255)
        w = weights[f"{name}:weight"]
        scales = w.detach().abs().amax(0) / 127
        w = torch.fake_quantize_per_channel_affine(w, scales, torch.zeros(len(scales)).int(), 1, -127, 127)
        return x @ w + weights[f"{name}:bias"]

    optimizer = torch.optim.SGD(weights.values(), 0.05)
    for batch, labels in zip(np.split(x, 2), np.split(np.load(trestle.folder / "y.npy"), 2), strict=True):
        optimizer.zero_grad()
        y = dense("b", dense("a", torch.tensor(batch)).relu())
        torch.nn.functional.mse_loss(y, torch.tensor(labels)).backward()
        optimizer.step()
    trained = load_file(trestle.folder / "qat.safetensors")
    for name, values in weights.items():
        np.testing.assert_allclose(trained[name][0, 0], values.detach(), atol=1e-6)
    for name, ends in ranges.items():
        np.testing.assert_allclose(trained[f"{name}:weight:input_range"], [*ends, 1], atol=1e-5)

    quantize(trestle, source="qat.safetensors")
    np.testing.assert_array_equal(outputs(trestle, "q.safetensors"), outputs(trestle, "qat.safetensors"))


def test_fine_tuning_wins_back_what_one_bit_loses(trestle, cnn):
    scored = ["--set=test_set.type=npy", "--set=test_set.path=x.npy", "--set=test_set.labels=y.npy"]
    trestle.run("train", "m.ini", "--save=float.safetensors", "--set=model.epochs=40")
    stages = quantize(trestle, "--type=int1", "--epochs=60", *scored)
    assert [stage["model"] for stage in stages] == ["original", "quantised", "fine-tuned"]
    assert stages[2]["loss"] < 0.8 * stages[1]["loss"]
    assert trestle.json("eval", "q.safetensors")[0]["loss"] == pytest.approx(stages[2]["loss"], rel=1e-5)


def test_the_batch_size_changes_nothing(trestle, cnn):
    quantize(trestle, "--set=model.batch_size=1", target="one.safetensors")
    quantize(trestle)
    assert (
        load_file(trestle.folder / "one.safetensors").keys()
        == load_file(trestle.folder / "q.safetensors").keys()
    )
    expected = outputs(trestle, "q.safetensors")
    np.testing.assert_allclose(
        outputs(trestle, "q.safetensors", "--set=model.batch_size=1"), expected, atol=1e-6
    )
    assert distance(outputs(trestle, "one.safetensors"), expected) < 2e-3


def test_the_original_is_measured_unrounded(trestle, cnn):
    keys = quantize(trestle, "--input=x.npy", "--set=model.quantize_weights=int2", target="keys.safetensors")
    assert keys[1]["distance"] == quantize(trestle, "--input=x.npy", "--type=int2")[1]["distance"] > 0.05


def test_nan_and_pruned_zeros_are_not_rounded_away(trestle, cnn):
    quantize(trestle)
    cnn[11, 1, 2, 3] = np.nan
    np.save(trestle.folder / "nan.npy", cnn)
    assert "[x] met NaN" in trestle.run("predict", "q.safetensors", "--input=nan.npy", status=2).stderr
    trestle.run(
        "prune", "float.safetensors", "p.safetensors", "--magnitude=0.5", "--epochs=0", "--seconds=0.001"
    )
    assert (
        "no code for 0"
        in trestle.run("quantize", "p.safetensors", "o.safetensors", "--type=int1", status=2).stderr
    )


def test_tables_and_recurrent_layers(trestle):
    layers = """e embedding input_shape=6 in_dim=20 out_dim=16
        r lstm unit=16 return_sequences=true
        a multi_head_attention num_heads=2 input_layers=r,r,r flatten=true
        f fully_connected unit=3"""
    write_model(trestle, layers, np.random.default_rng(0).integers(20, size=(16, 6)).astype("f"), 3)
    quantize(trestle, "--epochs=0")
    tensors = load_file(trestle.folder / "q.safetensors")
    assert not [name for name, values in tensors.items() if values.dtype == "f" and values.size > 64]
    assert distance(outputs(trestle, "q.safetensors"), outputs(trestle, "float.safetensors")) < 0.05
    trestle.run("train", "q.safetensors")


def test_an_onnx_model_keeps_its_graph(trestle, cnn):
    trestle.run("convert", "float.safetensors", "m.onnx")
    stages = quantize(trestle, "--input=x.npy", source="m.onnx")
    expected = outputs(trestle, "m.onnx")
    (trestle.folder / "m.onnx").unlink()
    assert distance(outputs(trestle, "q.safetensors"), expected) == pytest.approx(
        stages[1]["distance"], rel=1e-3
    )
    assert stages[1]["distance"] < 0.04
    assert kernels(trestle, "q.safetensors").count("integer_conv2d") == 6
    trestle.run("convert", "q.safetensors", "again.safetensors")
    first, second = (load_file(trestle.folder / f"{name}.safetensors") for name in ("q", "again"))
    assert first.keys() == second.keys()
    assert all(np.array_equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize(
    "command, message",
    [
        ("quantize float.safetensors q.onnx", "writes a .safetensors"),
        ("quantize float.safetensors float.safetensors", "already there"),
        ("quantize float.safetensors q.safetensors --type=int3", "did you mean"),
        ("quantize float.safetensors q.safetensors --per=0", "tensor, channel"),
        ("quantize float.safetensors q.safetensors --spare=hiden", "did you mean 'hidden'"),
        ("quantize float.safetensors q.safetensors --type=none", "no weight to quantise"),
        ("predict float.safetensors --input=x.npy --set=model.quantize_activations=int8", "quantize_weights"),
        (
            "predict float.safetensors --input=x.npy --set=model.quantize_activations=int8 "
            "--set=model.quantize_weights=int8",
            "no ranges",
        ),
    ],
)
def test_refusals(trestle, cnn, command, message):
    assert message in trestle.run(*command.split(), status=2).stderr
    assert not (trestle.folder / "q.safetensors").exists()


def test_a_damaged_file_is_refused(trestle, cnn):
    quantize(trestle, "--type=int4")
    whole = load_file(trestle.folder / "q.safetensors")
    metadata = safe_open(trestle.folder / "q.safetensors", "np").metadata()
    for part, values in [
        ("int4", whole["last:filter:int4"][:-1]),
        ("scales", np.ones(7, "f")),
        ("scales", np.full(8, np.nan, "f")),
        ("layout", np.array([1 << 20, 1 << 20, 1 << 20, 3, 0])),
        ("layout", np.array([8, 16, 3, 3, 4])),
        ("layout", np.array([16, 8, 3, 3, 0])),
    ]:
        save_file(whole | {f"last:filter:{part}": values}, trestle.folder / "bad.safetensors", metadata)
        assert "last:filter" in trestle.run("predict", "bad.safetensors", "--input=x.npy", status=2).stderr


def test_accuracy_on_fashion_mnist(trestle, source, slow):
    shutil.copy(source / "Applications/FashionMNIST/cnn.ini", trestle.folder)
    trestle.run("train", "cnn.ini", "--save=float.safetensors")
    before, after = quantize(trestle)
    assert after["accuracy"] > before["accuracy"] - 0.005
    schedule = ["--epochs=1", "--set=learningratescheduler.decay_steps=938"]
    *_, tuned = quantize(trestle, "--type=int4", "--activations=uint8", *schedule, target="4.safetensors")
    assert tuned["accuracy"] > before["accuracy"] - 0.01
