"""Keras files, against Keras."""

import json
import os
import random
import shutil
import subprocess
import zipfile

import h5py
import numpy as np
import pytest

os.environ["KERAS_BACKEND"] = "torch"
keras = pytest.importorskip("keras", reason="Keras needs Python 3.11")
L = keras.layers
pytestmark = pytest.mark.filterwarnings("ignore")


def seeded(model):
    generator = np.random.default_rng(0)
    for weight in model.weights:
        if "float" in weight.dtype:
            bounds = (0.5, 1.5) if "variance" in weight.name else (-0.5, 0.5)
            weight.assign(generator.uniform(*bounds, weight.shape).astype("f"))
    return model


def channels_first(x):
    return x.transpose(0, 3, 1, 2) if x.ndim == 4 else x


def check(trestle, model, *arguments, tolerance=1e-4):
    generator = np.random.default_rng(1)
    inputs = [generator.uniform(0, 5, (3, *x.shape[1:])).astype("f") for x in model.inputs]
    expected = keras.tree.flatten(model(inputs if len(inputs) > 1 else inputs[0], training=False))
    for i, x in enumerate(inputs):
        np.save(trestle.folder / f"x{i}.npy", np.ascontiguousarray(channels_first(x)))
    files = [f"--input=x{i}.npy" for i in range(len(inputs))]
    trestle.run("predict", *arguments, *files, *(f"--output=y{i}.npy" for i in range(len(expected))))
    for i, y in enumerate(expected):
        y = channels_first(y.detach().cpu().numpy())
        np.testing.assert_allclose(
            np.load(trestle.folder / f"y{i}.npy").reshape(y.shape), y, tolerance, tolerance
        )


def chain():
    base = keras.Sequential([keras.Input((9, 8, 3)), L.Conv2D(3, 3, 2, "same"), L.BatchNormalization()])
    return keras.Sequential(
        [
            keras.Input((9, 8, 3)),
            L.Rescaling(0.5, -1),
            base,
            L.ZeroPadding2D(((0, 1), (2, 1))),
            L.DepthwiseConv2D((2, 3), depth_multiplier=2),
            L.ReLU(1.0),
            L.SeparableConv2D(4, 2, activation="gelu"),
            L.BatchNormalization(scale=False),
            L.Conv2DTranspose(4, 3, 2, "same"),
            L.PReLU(shared_axes=[1, 2]),
            L.AveragePooling2D(2),
            L.Flatten(),
            L.Dropout(0.5),
            L.Dense(5),
            L.LeakyReLU(0.2),
            L.Dense(5),
        ]
    )


def branches():
    image, extra = keras.Input((6, 4, 2)), keras.Input((3,))
    x = L.Conv2D(4, 3, padding="same", groups=2, use_bias=False)(image)
    x = L.Add()([x, L.Dense(4)(x), L.UpSampling2D()(L.MaxPooling2D()(x))])
    gate = L.Dense(4, "sigmoid")(L.Concatenate()([L.GlobalAveragePooling2D()(x), extra]))
    x = L.LayerNormalization()(L.Concatenate()([image, L.Multiply()([x, gate])]))
    x = L.Concatenate(axis=1)([x, L.Average()([x, L.Activation("tanh")(x)])])
    rows = L.GlobalMaxPooling1D()(L.Reshape((-1, 8))(x))
    return keras.Model([image, extra], [L.Conv2D(3, 1, activation="softmax")(x), rows, gate])


def sequences():
    ids = keras.Input((8,))
    x = L.MaxPooling1D()(L.Conv1D(4, 3, padding="causal")(L.Embedding(5, 4)(ids)))
    early = L.SimpleRNN(4, return_sequences=True)(x)
    x = L.GRU(3, return_sequences=True, reset_after=False)(L.GRU(3, return_sequences=True)(early))
    x = L.TimeDistributed(L.Dense(4, "tanh"))(L.LSTM(4, return_sequences=True)(x))
    x = L.MultiHeadAttention(2, 2, 3)(x, early)
    x = L.MultiHeadAttention(2, 2)(x, value=early, key=x)
    return keras.Model(ids, L.Dense(2, "softmax")(L.Bidirectional(L.LSTM(3))(x)))


@pytest.mark.parametrize("build", [chain, branches, sequences])
def test_models_give_the_outputs_of_keras(trestle, build):
    model = seeded(build())
    for name in "m.keras", "m.h5":
        model.save(trestle.folder / name)
        check(trestle, model, name)
    trestle.run("convert", "m.keras", "m.safetensors")
    check(trestle, model, "m.safetensors")


@pytest.mark.parametrize("name", ["ResNet50", "MobileNetV2", "DenseNet121", "Xception"])
def test_applications_of_keras_as_backbones(slow, trestle, name):
    keras.utils.set_random_seed(0)
    base = getattr(keras.applications, name)(weights=None, include_top=False, input_shape=(72, 72, 3))
    model = keras.Sequential([keras.Input((72, 72, 3)), base, L.Flatten(), L.Dense(7)])
    for layer in base.layers:
        layer.momentum = 0.01
    # Untrained statistics would let the signal die out.
    model(np.random.default_rng(0).uniform(0, 5, (8, 72, 72, 3)).astype("f"), training=True)
    for file in "m.keras", "m.h5":
        model.save(trestle.folder / file)
        check(trestle, model, file, tolerance=5e-3)


def test_operators_work_between_tensors_only(trestle):
    x = keras.Input((3,))
    model = seeded(keras.Model(x, L.Dense(3)(x) - x * x))
    model.save(trestle.folder / "m.keras")
    check(trestle, model, "m.keras")
    keras.Model(x, x * 2).save(trestle.folder / "m.keras")
    assert "with a constant" in trestle.run("summary", "m.keras", status=2).stderr


@pytest.fixture(scope="module")
def small(module_trestle):
    layers = [
        L.Conv2D(3, 2, name="conv"),
        L.Flatten(),
        L.BatchNormalization(name="norm"),
        L.Dense(18, name="fc"),
    ]
    model = seeded(keras.Sequential([keras.Input((4, 3, 2), name="image"), *layers]))
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_weights)
    for name in "m.keras", "m.h5":
        model.save(module_trestle.folder / name)
    model.save_weights(module_trestle.folder / "m.weights.h5")
    return model


@pytest.mark.parametrize("name", ["m.keras", "m.h5", "m.weights.h5"])
def test_weights_by_name_follow_our_order_of_flattening(module_trestle, small, name):
    (module_trestle.folder / "m.ini").write_text(
        "[conv]\ntype = conv2d\ninput_shape = 2:4:3\nfilters = 3\nkernel_size = 2,2\nflatten = true\n"
        "[norm]\ntype = batch_normalization\n[fc]\ntype = fully_connected\nunit = 18\n"
    )
    check(module_trestle, small, "m.ini", "--weights", name)


def test_the_names_and_input_shape_of_older_files(trestle, module_trestle, small):
    with h5py.File(shutil.copy(module_trestle.folder / "m.h5", trestle.folder), "a") as file:
        config = json.loads(file.attrs["model_config"])
        layers = config["config"]["layers"]
        layers[0]["config"]["batch_input_shape"] = layers.pop(0)["config"]["batch_shape"]
        file.attrs["model_config"] = np.bytes_(json.dumps(config | {"config": layers}))
        for name, group in file["model_weights"].items():
            for path in group.attrs["weight_names"]:
                group.move(path, f"{name}_1/{path.split('/')[-1]}:0")
    check(trestle, small, "m.h5")


def test_an_operator_as_keras_2_records_it(trestle):
    x = keras.Input((3,), name="x")
    model = seeded(keras.Model(x, L.Subtract()([L.Dense(3, name="fc")(x), x])))
    model.save(trestle.folder / "m.h5")

    def rewrite(function, other):
        with h5py.File(trestle.folder / "m.h5", "a") as file:
            config = json.loads(file.attrs["model_config"])
            last = config["config"]["layers"][-1]
            last |= {"class_name": "TFOpLambda", "inbound_nodes": [["fc", 0, 0, {"y": other, "name": None}]]}
            last["config"]["function"] = function
            file.attrs["model_config"] = json.dumps(config)

    rewrite("math.subtract", ["x", 0, 0])
    check(trestle, model, "m.h5")
    for function, other, message in ("math.subtract", 2, "a constant"), ("math.pow", ["x", 0, 0], "only +"):
        rewrite(function, other)
        assert message in trestle.run("summary", "m.h5", status=2).stderr


def test_a_tensorflow_checkpoint_is_named(trestle):
    (trestle.folder / "m.ckpt.index").write_bytes(b"\0")
    for name in "m.ckpt", "m.ckpt.index":
        assert "is a TensorFlow checkpoint" in trestle.run("summary", name, status=2).stderr


def test_unsupported_layers_are_listed_and_open_shapes_set(trestle):
    keras.Sequential([keras.Input((4, 4, 1)), L.Cropping2D(1), L.Permute((2, 1, 3))]).save(
        trestle.folder / "a.keras"
    )
    assert "not supported: Cropping2D, Permute" in trestle.run("summary", "a.keras", status=2).stderr
    keras.Sequential([keras.Input((None, 2), name="x"), L.Dense(3)]).save(trestle.folder / "b.keras")
    assert "--set x.input_shape=" in trestle.run("summary", "b.keras", status=2).stderr
    assert trestle.json("summary", "b.keras", "--set=x.input_shape=7:2")[0]["layers"][-1]["shape"][2:] == [
        7,
        3,
    ]


def virtual(file, other):
    layout = h5py.VirtualLayout((3,), "f")
    layout[:] = h5py.VirtualSource(other, "x", (3,))
    file.create_virtual_dataset("x", layout)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file, other: file.update(x=h5py.ExternalLink(other, "x")), "links are not followed"),
        (lambda file, other: file.create_dataset("x", (3,), "f", external=other), "in other files"),
        (virtual, "in other files"),
        (lambda file, other: file.create_dataset("x", data=np.ones(3), compression="lzf"), "filtered"),
        (lambda file, other: file.create_dataset("x", (1 << 40,), "f"), "more than the file holds"),
        (lambda file, other: file.pop("model_weights/fc"), "fc:weight (as fc.kernel)"),
        (lambda file, other: file.attrs.update(model_config="{"), "JSON"),
    ],
)
def test_a_file_stays_within_itself(trestle, module_trestle, small, change, message):
    os.mkfifo(trestle.folder / "other")  # Opening it would never return.
    with h5py.File(shutil.copy(module_trestle.folder / "m.h5", trestle.folder), "a") as file:
        change(file, str(trestle.folder / "other"))
    result = subprocess.run(
        [trestle.path, "summary", trestle.folder / "m.h5"], capture_output=True, timeout=60
    )
    assert (result.returncode, message in result.stderr.decode()) == (2, True), result.stderr


def test_damaged_files_are_refused(trestle, module_trestle, small):
    generator = random.Random(0)
    for name in "m.keras", "m.h5":
        whole = (module_trestle.folder / name).read_bytes()
        for size in 0, 6, len(whole) // 2, len(whole) - 4:
            (trestle.folder / name).write_bytes(whole[:size])
            assert name in trestle.run("summary", name, status=2).stderr
    for _ in range(int(os.environ.get("TRESTLE_MUTATIONS", "20"))):
        damaged = bytearray(whole)
        for place in generator.sample(range(len(whole)), 8):
            damaged[place] = generator.randrange(256)
        (trestle.folder / "m.h5").write_bytes(damaged)
        result = subprocess.run(
            [trestle.path, "summary", "m.h5"], cwd=trestle.folder, capture_output=True, timeout=60
        )
        assert result.returncode in (0, 2), result.stderr


def test_a_configuration_must_agree_with_its_weights(trestle, module_trestle, small):
    with zipfile.ZipFile(module_trestle.folder / "m.keras") as old:
        config = json.loads(old.read("config.json"))
        config["config"]["layers"][-1]["config"]["units"] = 1 << 30
        with zipfile.ZipFile(trestle.folder / "m.keras", "w") as new:
            new.writestr("config.json", json.dumps(config))
            new.writestr("model.weights.h5", old.read("model.weights.h5"))
    assert "fc:weight needs floats of [18, 1073741824]" in trestle.run("summary", "m.keras", status=2).stderr
