"""Models from Python, against the command and NumPy."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file, save_file

tr = pytest.importorskip("trestle", reason="this build has no bindings for python")

X = np.random.default_rng(0).normal(size=(100, 6)).astype(np.float32)
Y = (X[:, 0] > 0).astype(np.int64) + (X[:, 1] > 0)


def classifier(**keys):
    layers = [
        tr.layer("fully_connected", name="hidden", input_shape=(1, 1, 6), unit=8, activation="relu"),
        {"type": "fully_connected", "name": "out", "unit": 3, "activation": "softmax"},
    ]
    return tr.Model(layers, optimizer={"learning_rate": 0.05}, **{"loss": "cross", "batch_size": 16} | keys)


def assert_same_weights(model, expected):
    for name, values in model.weights().items():
        np.testing.assert_array_equal(values.ravel(), expected[name].ravel())


@pytest.fixture(autouse=True)
def _in_the_commands_folder(trestle, monkeypatch):
    monkeypatch.chdir(trestle.folder)


def test_training_gives_the_commands_numbers(trestle, train_by_command):
    lines = train_by_command(X, Y)
    from_ini, from_layers, seen = tr.load(trestle.folder / "m.ini"), classifier(), []
    histories = [
        from_ini.fit(on_epoch=seen.append, log="curves"),
        from_layers.fit(
            np.asfortranarray(X, np.float64), Y.tolist(), data={"validation_split": 0.2}, epochs=3
        ),
    ]
    assert seen == histories[0]
    assert list((trestle.folder / "curves").iterdir())
    for model, history in zip((from_ini, from_layers), histories, strict=True):
        assert [(e.epoch, e.loss, e.valid.accuracy) for e in history] == [
            (line["epoch"], line["loss"], line["valid_accuracy"]) for line in lines
        ]
        assert_same_weights(model, load_file("m.safetensors"))
    assert from_ini.evaluate().loss == trestle.json("eval", "m.safetensors")[0]["loss"]


def test_predictions_and_scores_are_numpys():
    model = classifier()
    model.set_weight("out:bias", [1, 2, 3])
    w = {name: values[0, 0] for name, values in model.weights().items()}
    scores = np.exp(np.maximum(X @ w["hidden:weight"] + w["hidden:bias"], 0) @ w["out:weight"] + [1, 2, 3])
    expected = (scores / scores.sum(1, keepdims=True)).astype(np.float32)
    for x in (
        X,
        X.tolist(),
        [X],
        torch.tensor(X),
        tr.tensor(X),
        np.frombuffer(X.tobytes(), X.dtype).reshape(X.shape),
    ):
        np.testing.assert_allclose(model.predict(x), expected, atol=1e-6, strict=True)
    np.testing.assert_allclose(model.predict(X[5]), expected[5:6], atol=1e-6, strict=True)
    assert model.predict(X[:0]).shape == (0, 3)
    score = model.evaluate(X, Y)
    assert score.loss == pytest.approx(-np.log(expected[range(100), Y]).mean(), rel=1e-5)
    assert (score.accuracy, score.samples, score.mae) == (
        pytest.approx(np.mean(expected.argmax(1) == Y)),
        100,
        None,
    )
    assert "83 parameters" in model.summary()


def test_a_model_trains_on_the_gpu_beside_pytorch():
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    x, y = torch.tensor(X, device="cuda"), torch.tensor(Y, device="cuda")
    ours, expected = classifier(engine="cuda", batch_size=20), classifier(batch_size=20)
    assert ours.fit(x, y)[0].loss == pytest.approx(expected.fit(X, Y)[0].loss, rel=1e-4)
    np.testing.assert_allclose(ours.predict(x[:20]), expected.predict(X[:20]), atol=1e-3)


def test_several_inputs_and_outputs():
    layers = [tr.layer("input", name=name, input_shape=(2, 3)) for name in "ab"]
    layers += [tr.layer(kind, input_layers=["a", "b"]) for kind in ("subtract", "multiply")]
    a, b = X[:4].reshape(4, 2, 3), X[4:8].reshape(4, 2, 3)
    np.testing.assert_array_equal(tr.Model(layers, input_layers=["a", "b"]).predict([a, b]), [a - b, a * b])


def test_files_in_every_format_come_back(trestle):
    model = classifier()
    model.fit(X, Y)
    for name in "m.safetensors", "m.onnx":
        model.save(trestle.folder / name)
        np.testing.assert_allclose(tr.load(name).predict(X), model.predict(X), atol=1e-6)
    model.save("m.ini")
    model.save("m.bin")
    assert_same_weights(tr.load("m.ini", weights="m.bin"), model.weights())
    wider = tr.load("m.ini", settings={"out.unit": 4})
    assert wider.load_weights("m.safetensors", partial=True) == ["hidden:weight", "hidden:bias"]

    theirs = torch.nn.Sequential(
        torch.nn.Linear(6, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3), torch.nn.Softmax(1)
    )
    torch.save(theirs.state_dict(), "theirs.pt")
    with pytest.raises(ValueError, match="Pair names with the option rename"):
        tr.Model([tr.layer("fully_connected", input_shape=6, unit=2)]).load_weights("theirs.pt")
    model.load_weights("theirs.pt", rename=["0=hidden", "2=out"])
    np.testing.assert_allclose(model.predict(X), theirs(torch.tensor(X)).detach(), atol=1e-6)


def test_a_layout_settles_square_matrices():
    def square():
        return tr.Model([tr.layer("fully_connected", name="fc", input_shape=6, unit=6)], seed=1)

    ours = tr.Model([tr.layer("fully_connected", name="fc", input_shape=6, unit=6)])
    ours.save("theirs.safetensors", type="torch")
    theirs = load_file("theirs.safetensors")
    np.testing.assert_allclose(ours.predict(X), X @ theirs["fc.weight"].T + theirs["fc.bias"], atol=1e-6)
    save_file(theirs, "bare.safetensors")
    with pytest.raises(ValueError, match="give the layout out-in"):
        square().load_weights("bare.safetensors")
    for layout, matrix in ("out-in", theirs["fc.weight"].T), ("in-out", theirs["fc.weight"]):
        (model := square()).load_weights("bare.safetensors", layout=layout)
        np.testing.assert_array_equal(model.weights()["fc:weight"][0, 0], matrix)


def test_settings_reach_the_layers_of_a_list():
    model = classifier(settings={"Hidden.unit": 5, "optimizer.learning_rate": 0.5})
    assert model.weights()["out:weight"].shape == (1, 1, 5, 3)
    assert model.fit(X, Y)[0].learning_rate == 0.5


def test_images_are_classified_by_name(trestle):
    for name, shade in ("dark", 20), ("light", 230):
        (trestle.folder / name).mkdir()
        Image.new("L", (4, 4), shade).save(f"{name}/1.png")
    layers = [
        tr.layer("flatten", input_shape=(1, 4, 4)),
        tr.layer("fully_connected", unit=2, activation="softmax"),
    ]
    model = tr.Model(layers, optimizer={"learning_rate": 0.1}, loss="cross")
    model.fit(data={"type": "dir", "path": trestle.folder}, epochs=30)
    dark, light = model.classify(["dark/1.png", trestle.folder / "light/1.png"], top=1)
    assert [guess.name for guess in dark + light] == ["dark", "light"]
    assert model.predict("dark/1.png")[0, 0] == dark[0].score > 0.8


def test_a_callback_may_use_the_model_and_stop_the_run():
    model, reference = classifier(), classifier()
    reference.fit(X, Y, epochs=2)

    def on_epoch(epoch):
        assert model.evaluate(X, Y) == epoch.valid
        with pytest.raises(ValueError, match="while fit runs"):
            model.fit(X, Y)
        return epoch.epoch < 2

    assert len(model.fit(X, Y, validation=(X, Y), epochs=9, on_epoch=on_epoch)) == 2
    assert_same_weights(model, reference.weights())
    with pytest.raises(ZeroDivisionError):
        model.fit(X, Y, on_epoch=lambda _: 1 / 0)
    many = np.broadcast_to(X[0], (1 << 22, 6)), np.zeros(1 << 22, np.uint8)
    assert model.fit(*many, batch_size=1, on_progress=lambda so_far: so_far.samples < 1) == []


@pytest.mark.parametrize("make", [np.asarray, np.float32, torch.tensor, tr.tensor])
def test_any_librarys_false_stops_the_run(make):
    assert len(classifier().fit(X, Y, epochs=5, on_epoch=lambda epoch: make(epoch.epoch) < 2)) == 2
    assert len(classifier().fit(X, Y, epochs=3, on_epoch=lambda _: make(0))) == 3


def test_one_ranks_callback_stops_all(trestle, binding):
    if not shutil.which("mpirun") or not (trestle.path.parent / "libtrestle_mpi.so").exists():
        pytest.skip("Open MPI is not installed, or the build has none")
    program = """if True:
        import os, trestle
        model = trestle.Model([trestle.layer("fully_connected", input_shape=1, unit=1)], loss="mse")
        first = os.environ["OMPI_COMM_WORLD_RANK"] == "0"
        assert len(model.fit([1, 2], [1, 2], epochs=5, on_epoch=lambda e: first or e.epoch < 2)) == 2"""
    command = ["mpirun", "-n", "2", sys.executable, "-c", program]
    subprocess.run(command, cwd=binding("python"), stdin=subprocess.DEVNULL, timeout=60, check=True)


def test_a_forked_child_can_multiply(binding):
    """bf16 products use OpenMP, where the processor has them."""
    program = """if True:
        import os, signal, trestle
        def product():
            with trestle.engine("cpu", "bf16"):
                return (trestle.ones([400, 400]) @ trestle.ones([400, 400])).max().item()
        expected = product()
        if os.fork() == 0:
            signal.alarm(30)
            os._exit(int(product() != expected))
        assert (os.wait()[1], product()) == (0, 400)"""
    subprocess.run([sys.executable, "-c", program], cwd=binding("python"), check=True)


@pytest.fixture
def ctrl_c():
    """Starts a thread that sends it soon, for which it needs the GIL."""
    outer = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    yield threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start
    signal.signal(signal.SIGINT, outer)


def test_ctrl_c_saves_a_run_that_then_goes_on_exactly(ctrl_c):
    x, y = np.tile(X, (20, 1)), np.tile(Y, 20)
    model = classifier(batch_size=1, epochs=10**6, save_path="run.safetensors")
    with pytest.raises(KeyboardInterrupt):
        model.fit(x, y, on_epoch=lambda epoch: ctrl_c() if epoch.epoch == 1 else None)
    resumed, whole = tr.load("run.safetensors"), classifier(batch_size=1)
    (epoch,) = resumed.fit(x, y, continue_train=True, save_path="more.safetensors", on_epoch=lambda _: False)
    whole.fit(x, y, epochs=epoch.epoch)
    assert_same_weights(resumed, whole.weights())


@pytest.mark.parametrize("call", ["predict", "evaluate"])
def test_ctrl_c_ends_a_long_pass(call, ctrl_c):
    layers = [
        tr.layer("fully_connected", input_shape=1, unit=1024),
        *[tr.layer("fully_connected", unit=n) for n in (1024, 1)],
    ]
    model, x = (
        tr.Model(layers, loss="mse", engine="reference"),
        np.zeros((10**7, 1), np.float32),
    )  # Hours of work.
    with pytest.raises(KeyboardInterrupt):
        ctrl_c()
        model.predict(x) if call == "predict" else model.evaluate(x, x)
    assert model.predict(x[:2]).shape == (2, 1)


def test_threads_take_turns_on_one_model():
    model, results = classifier(), {}
    expected = model.predict(X)

    def work(number):
        for _ in range(200):
            results[number] = model.predict(X[number:])
            time.sleep(0)

    threads = [threading.Thread(target=work, args=[number]) for number in range(4)]
    for action in "start", "join":
        for thread in threads:
            getattr(thread, action)()
    for number in range(4):
        np.testing.assert_allclose(results[number], expected[number:], atol=1e-6)


def test_python_may_exit_while_daemon_threads_are_at_work(binding):
    program = """if True:
        import threading, trestle
        model = trestle.Model([trestle.layer("fully_connected", input_shape=1, unit=1)], loss="mse")
        begun = threading.Event()
        def train():
            model.fit([1], [1], epochs=10**9, on_epoch=lambda _: begun.set())
        def add():
            while True:
                trestle.ones(9) + 1
        for work in train, add:
            threading.Thread(target=work, daemon=True).start()
        begun.wait()"""
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=binding("python"), capture_output=True, timeout=60
    )
    assert (result.returncode, result.stderr) == (0, b"")


def test_generation_gives_the_commands_text(trestle, source):
    verse = "Über den Wolken, 5 € the café sings.\n"
    (trestle.folder / "text.txt").write_text(verse * 64)
    settings = {
        "block.repeat": 1,
        "tokens.input_shape": 64,
        "tokens.in_dim": 259,
        "tokens.out_dim": 32,
        "head.unit": 259,
    }
    settings |= {"block/attention.num_heads": 2, "optimizer.learning_rate": 0.01}
    model = tr.load(source / "Applications/Transformer/gpt2.ini", settings=settings, batch_size=4)
    model.fit(data={"type": "text", "path": "text.txt"}, epochs=15)
    model.save("m.safetensors")
    pieces = []
    assert (
        model.generate("Über d", temperature=0, stop="café", on_text=pieces.append).text
        == "en Wolken, 5 € the "
    )
    assert "".join(pieces) == "en Wolken, 5 € the "
    assert model.generate("Über d", on_text=lambda _: False).end == "cancelled"
    options = {
        "max_tokens": 12,
        "temperature": 3,
        "top_k": 9,
        "top_p": 0.9,
        "repetition_penalty": 1.2,
        "seed": 4,
    }
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    for prompt, more in ("a", []), ([{"role": "user", "content": "a"}], ["--chat"]):
        (line,) = trestle.json("generate", "m.safetensors", "--prompt=a", *flags, *more)
        assert model.generate(prompt, **options) == (line["text"], line["tokens"], line["end"])
    with pytest.raises(ValueError, match="while generate runs"):
        model.generate("a", on_text=lambda _: model.summary())


def test_warnings_are_pythons():
    with pytest.warns(tr.TrestleWarning, match="fsu is ignored") as caught:
        classifier(fsu=True)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(), pytest.raises(tr.TrestleWarning):
        warnings.simplefilter("error")
        classifier(fsu=True)


@pytest.mark.parametrize(
    ("expression", "error", "words"),
    [
        ("tr.load('missing.ini')", ValueError, "missing.ini"),
        (r"tr.load('\udcff.ini')", ValueError, r"\xff.ini"),
        (r"model.save('a\0b.safetensors')", ValueError, "NUL"),
        ("model.save('m.pt')", ValueError, "with the type 'torch'"),
        ("model.save('m.onnx', type='torch')", ValueError, "must end in .safetensors"),
        ("model.save('m.onnx', type='Q4_0')", ValueError, "type is only for a .gguf"),
        ("model.save('m')", ValueError, "a .safetensors file takes any model"),
        ("model.load_weights('m.pt', layout='io')", ValueError, "use out-in or in-out"),
        ("classifier(epochs='x')", ValueError, "the setting model.epochs=x"),
        ("model.fit(X, Y, on_epoch=3)", TypeError, "must be a function"),
        ("tr.Model([tr.layer('conv2d', filter=1)])", ValueError, "layer 0: "),
        ("tr.Model([])", ValueError, "layer"),
        ("model.fit()", ValueError, "no [train_set]"),
        ("model.fit(X)", ValueError, "label"),
        ("model.fit(X, Y[1:])", ValueError, "x has 100 samples, but y has 99"),
        ("model.fit(X, Y + 1)", ValueError, "the class 3"),
        ("model.fit(X, Y, epoch=2)", ValueError, "did you mean 'epochs'"),
        ("model.fit(X, Y, epochs={})", TypeError, "epochs: expected"),
        ("model.fit(X * np.nan, Y)", RuntimeError, "NaN"),
        ("model.predict(X[:, 1:])", ValueError, "do not fit"),
        ("model.predict(None)", ValueError, "0 arrays were given"),
        ("model.generate('a')", ValueError, "no language model"),
        ("model.translate(['a'])", ValueError, "translation"),
        ("model.set_weight('out:bais', [0])", ValueError, "did you mean 'out:bias'"),
    ],
)
def test_mistakes_are_ordinary_exceptions(expression, error, words):
    with pytest.raises(error) as caught:
        eval(expression, globals() | {"model": classifier()})
    assert words in str(caught.value)
    assert "--" not in str(caught.value)
    assert isinstance(caught.value, tr.Error | TypeError)


def test_a_quantised_model_follows_its_weights(trestle):
    def predictions(path):
        return tr.load(path).predict(X)

    np.save("x.npy", X)
    for seed in 1, 2:
        classifier(seed=seed).save(f"float{seed}.safetensors")
        trestle.run(
            "quantize", f"float{seed}.safetensors", f"q{seed}.safetensors", "--input=x.npy", "--seconds=0.001"
        )
    with pytest.raises(TypeError, match="call load"):
        tr.Model("q1.safetensors")
    model = tr.load("q1.safetensors")
    before = model.predict(X)
    model.load_weights("q2.safetensors")
    np.testing.assert_allclose(model.predict(X), predictions("q2.safetensors"), atol=1e-5)
    assert np.abs(model.predict(X) - before).max() > 0.1
    model.fit(X, Y, epochs=1)
    model.save("trained.safetensors")
    np.testing.assert_array_equal(model.predict(X), predictions("trained.safetensors"))
    assert np.abs(model.predict(X) - predictions("q2.safetensors")).max() > 0.01
