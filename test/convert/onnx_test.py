"""ONNX files as models and backbones, against ONNX Runtime and PyTorch."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file
from torch import nn

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")


def expected_of(path, inputs):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)})


def predict(trestle, model, inputs, *options, outputs=1, status=0):
    for i, x in enumerate(inputs):
        np.save(trestle.folder / f"x{i}.npy", x)
    files = [f"--input=x{i}.npy" for i in range(len(inputs))] + [f"--output=y{i}.npy" for i in range(outputs)]
    result = trestle.run("predict", model, *files, *options, status=status)
    return result.stderr if status else [np.load(trestle.folder / f"y{i}.npy") for i in range(outputs)]


def check(trestle, path, inputs, *options, tolerance=1e-4):
    expected = expected_of(path, inputs)
    actual = predict(trestle, path, inputs, "--set=model.batch_size=2", *options, outputs=len(expected))
    for y, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(y.reshape(wanted.shape), wanted, rtol=0, atol=tolerance)


def export(model, inputs, path, open_axes=(0,), dynamo=False, **options):
    names = [f"x{i}" for i in range(len(inputs))]
    axes = {axis: f"axis{axis}" for axis in open_axes}
    if dynamo:
        options |= {"dynamic_shapes": (axes,) * len(inputs), "verbose": False}
    else:
        options |= {"dynamic_axes": dict.fromkeys(names, axes)}
    examples = tuple(map(torch.from_numpy, inputs))
    torch.onnx.export(model.eval(), examples, path, input_names=names, dynamo=dynamo, **options)
    return path


def write(path, text, opset=18):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}, "own" : 1]> {text}')
    onnx.save(model, path)
    return path


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def tokens(batch, length, vocabulary=50):
    mask = np.ones((batch, length), np.int64)
    mask[0, length // 2 :] = 0
    mask[1, 1:3] = 0  # Not a length.
    return [np.random.default_rng(length).integers(0, vocabulary, (batch, length)), mask]


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, mask=None):
        return (self.model(x) if mask is None else self.model(x, attention_mask=mask))[0]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 8, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(16, 8, batch_first=True)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])[0]


def seeded(build):
    torch.manual_seed(0)
    model = build()
    with torch.no_grad():
        for values in model.state_dict().values():
            if values.is_floating_point() and values.std() == 0:
                values.add_(torch.rand_like(values) * 0.3)
    return model


def architecture(name):
    """A model, inputs to export it with, other inputs, and how to export it."""
    t = transformers
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
    sizes["initializer_range"] = 0.2
    if name == "resnet":
        config = t.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1], num_labels=5)
        return (
            FirstOutput(t.ResNetForImageClassification(config)),
            [normal(2, 3, 32, 32)],
            [normal(3, 3, 32, 32)],
            {},
        )
    if name == "vit":
        model = t.ViTForImageClassification(t.ViTConfig(image_size=16, patch_size=4, **sizes))
        return FirstOutput(model), [normal(2, 3, 16, 16)], [normal(3, 3, 16, 16)], {}
    if name == "recurrent":
        return Recurrent(), [normal(1, 4, 5)], [normal(3, 6, 5)], {"open_axes": (0, 1)}
    if name == "llama":
        model = t.LlamaModel(t.LlamaConfig(vocab_size=50, use_cache=False, **sizes))
        return FirstOutput(model), tokens(2, 7)[:1], tokens(3, 9)[:1], {"open_axes": (0, 1), "dynamo": True}
    if name == "gpt2":  # A causal mask and a padding mask.
        config = t.GPT2Config(
            vocab_size=50, n_embd=32, n_layer=2, n_head=2, use_cache=False, initializer_range=0.2
        )
        return FirstOutput(t.GPT2Model(config)), tokens(2, 7), tokens(3, 9), {"open_axes": (0, 1)}
    # Before opset 17, layer norm and GELU are written out.
    options = {"dynamo": True} if name == "bert" else {"opset_version": 14}
    model = t.BertModel(t.BertConfig(vocab_size=50, **sizes))
    return FirstOutput(model), tokens(2, 7), tokens(3, 9), options | {"open_axes": (0, 1)}


@pytest.fixture(scope="module", params=["resnet", "vit", "bert", "old_bert", "llama", "gpt2", "recurrent"])
def small(request, module_trestle):
    torch.manual_seed(0)
    model, examples, inputs, options = architecture(request.param)
    path = module_trestle.folder / f"{request.param}.onnx"
    return export(seeded(lambda: model), examples, path, **options), inputs


def test_small_architectures_match_onnx_runtime(trestle, small, engine):
    check(trestle, *small, "--engine", engine)


def test_whole_kernels_run_where_the_file_has_their_parts(trestle, small):
    path, _ = small
    profile = trestle.json("bench", path, "--inference", "--profile", "--seconds=0.001")[0]["profile"]
    kernels = [entry["kernel"].removeprefix("biased_") for entry in profile]
    assert kernels.count("attention") == (0 if path.stem in ("resnet", "recurrent") else 2)


def test_a_checkpoint_and_an_export_need_no_original(trestle, small):
    path, inputs = small
    copy = trestle.folder / "copy.onnx"
    onnx.save(onnx.load(path), copy)
    trestle.run("convert", copy, "open.safetensors")
    shapes = [f"--set=x{i}.input_shape={':'.join(map(str, x.shape[1:]))}" for i, x in enumerate(inputs)]
    trestle.run("convert", copy, "first.safetensors", *shapes)
    copy.unlink()
    trestle.run("convert", "first.safetensors", "second.safetensors")
    (trestle.folder / "first.safetensors").unlink()
    assert "takes batches of" not in trestle.run("convert", "second.safetensors", "again.onnx").stderr
    expected = expected_of(path, inputs)[0]
    again = expected_of(
        trestle.folder / "again.onnx",
        inputs if expected.ndim == 2 else [x if x.ndim == 2 else x[:, None] for x in inputs],
    )
    ours = [predict(trestle, f"{name}.safetensors", inputs)[0] for name in ("second", "open")]
    for actual in *ours, again[0]:
        np.testing.assert_allclose(actual.reshape(expected.shape), expected, atol=1e-4)


@pytest.mark.parametrize(
    "name", ["microsoft/resnet-50", "google/vit-base-patch16-224", "Xenova/all-MiniLM-L6-v2"]
)
def test_real_models_match_onnx_runtime(slow, trestle, name):
    if "MiniLM" in name:
        from huggingface_hub import hf_hub_download

        inputs = tokens(3, 40, 30000)
        check(trestle, hf_hub_download(name, "onnx/model.onnx"), [*inputs, inputs[1]], tolerance=1e-3)
    else:
        model = FirstOutput(transformers.AutoModelForImageClassification.from_pretrained(name))
        path = export(model, [normal(2, 3, 224, 224)], trestle.folder / "model.onnx", dynamo=True)
        check(trestle, path, [normal(3, 3, 224, 224)], tolerance=1e-3)


def step(trestle, x, labels, *options):
    """One step of SGD at rate 1 on body.onnx; gives its weights, and the loss."""
    np.save(trestle.folder / "labels.npy", labels)
    for i, values in enumerate(x):
        np.save(trestle.folder / f"in{i}.npy", values)
    files = ",".join(f"in{i}.npy" for i in range(len(x)))
    shapes = ",".join(":".join(map(str, values.shape[1:])) for values in x)
    (trestle.folder / "tune.ini").write_text(
        f"[Model]\nloss = mse\nbatch_size = {len(labels)}\n[Optimizer]\ntype = sgd\nlearning_rate = 1\n"
        f"[train_set]\ntype = npy\npath = {files}\nlabels = labels.npy\n"
        f"[body]\nbackbone = body.onnx\ninput_shape = {shapes}\n"
    )
    (trestle.folder / "tuned.safetensors").unlink(missing_ok=True)
    trestle.run("train", "tune.ini", "--save", "tuned.safetensors", *options)
    return {
        name.removeprefix("body:"): v for name, v in load_file(trestle.folder / "tuned.safetensors").items()
    }


def convolutional():
    return nn.Sequential(
        nn.BatchNorm2d(2),
        nn.Conv2d(2, 4, 3),
        nn.PReLU(4),
        nn.BatchNorm2d(4),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(16, 3),
    )


@pytest.mark.parametrize("name", ["convolutional", "old_bert"])
def test_fine_tuning_takes_pytorchs_step(trestle, engine, name):
    model = seeded(convolutional if name == "convolutional" else lambda: architecture(name)[0])
    x = [normal(5, 2, 6, 6)] if name == "convolutional" else tokens(5, 7)
    export(model, x, trestle.folder / "body.onnx", opset_version=14, do_constant_folding=False)
    y = model.train(name == "convolutional")(*map(torch.from_numpy, x))
    labels = normal(*y.shape)
    nn.functional.mse_loss(y, torch.from_numpy(labels)).backward()
    tuned = step(trestle, x, labels, "--engine", engine)
    expected = {key: p.detach() - p.grad for key, p in model.named_parameters() if p.grad is not None}
    expected |= {key: values for key, values in model.named_buffers() if key.endswith("running_mean")}
    assert len(expected) >= 11
    for key, values in expected.items():
        if key.endswith("word_embeddings.weight"):  # PyTorch holds the padding token's row still.
            values[0] = torch.from_numpy(tuned[key.lower()][0, 0, 0])
        np.testing.assert_allclose(tuned[key.lower()].reshape(values.shape), values, atol=2e-4, err_msg=key)


@pytest.mark.parametrize(
    ("setting", "kept"),
    [
        ("frozen=0.,1.W", {"0.weight", "0.bias", "1.weight"}),
        ("freeze_statistics=true", {"0.running_mean", "3.running_mean"}),
    ],
)
def test_parts_can_be_frozen(trestle, setting, kept):
    model = seeded(convolutional)
    x = [normal(5, 2, 6, 6)]
    export(model, x, trestle.folder / "body.onnx", do_constant_folding=False)
    tuned = step(trestle, x, normal(5, 3), f"--set=body.{setting}")
    before = {key: v for key, v in model.state_dict().items() if key in tuned and "_var" not in key}
    assert {key for key, v in before.items() if np.array_equal(tuned[key].reshape(v.shape), v)} == kept


def test_a_backbone_is_cut_before_what_is_not_supported(trestle):
    write(
        trestle.folder / "m.onnx",
        """g (float[N, 2] x, float[N, 2] z) => (float[N, 2] y) <float[2] w = {2, 3}> {
            Features = Mul(x, w)  a = Det(Features)  b = Det(a)  y = own.Fancy(b, z) }""",
    )
    assert "not supported: Det (2 times), own.Fancy." in trestle.run("summary", "m.onnx", status=2).stderr
    assert (
        "did you mean 'Features'?"
        in trestle.run("summary", "m.onnx", "--set=onnx.outputs=Feature", status=2).stderr
    )
    (trestle.folder / "m.ini").write_text("[body]\nbackbone = m.onnx\noutputs = Features\ninput_shape = 2\n")
    for model in ["m.ini"], ["m.onnx", "--set=onnx.outputs=Features"]:
        assert predict(trestle, model[0], [np.ones((1, 2))], *model[1:])[0].ravel().tolist() == [2, 3]


@pytest.mark.parametrize(
    "body",
    [
        "y = Reshape(x, shape)",
        "total = ReduceSum(x)  centred = Sub(x, total)  y = Reshape(centred, shape)",
        "turned = Transpose(x)  y = Reshape(turned, shape)",
    ],
)
def test_a_graph_for_one_sample_takes_batches(trestle, body):
    path = write(
        trestle.folder / "m.onnx",
        f"g (float[1, 2, 3] x) => (float[1, 6] y) <int64[2] shape = {{1, -1}}> {{ {body} }}",
    )
    x = normal(5, 2, 3)
    expected = np.concatenate([expected_of(path, [sample[None]])[0] for sample in x])
    np.testing.assert_allclose(
        predict(trestle, path, [x], "--set=model.batch_size=3")[0][:, 0, 0], expected, atol=1e-6
    )


@pytest.mark.parametrize("batch", ["N", "1"])
def test_each_sample_holds_all_of_an_input_with_no_batch_axis(trestle, batch):
    path = write(
        trestle.folder / "m.onnx",
        f"""g (float[{batch}, 3] x, float step, float[3] scales) => (float[{batch}, 3] y) {{
            scaled = Mul(x, scales)  y = Add(scaled, step) }}""",
    )
    x, steps, scales = normal(3, 3), normal(3, 1), normal(3, 3) + 1
    y = predict(trestle, path, [x, steps, scales], "--set=model.batch_size=3")[0]
    np.testing.assert_allclose(y[:, 0, 0], x * scales + steps, atol=1e-6)


@pytest.mark.parametrize(
    "masking",
    [
        "masked = Where(hidden, lowest, scores)",
        "seen = Not(hidden)  kept = Where(seen, scores, lowest)  masked = Add(kept, mask)",
        "biased = Add(mask, scores)  masked = Mul(biased, half)",
    ],
)
def test_any_mask_takes_the_attention_kernel(trestle, masking):
    path = write(
        trestle.folder / "m.onnx",
        f"""g (float[N, 2, 70, 8] x, float[N, 1, 70, 70] mask) => (float[N, 2, 70, 8] y)
            <float lowest = {{-3e38}}, float half = {{0.5}}> {{
            hidden = Less(mask, half)  keys = Transpose <perm = [0, 1, 3, 2]> (x)  scores = MatMul(x, keys)
            {masking}  weights = Softmax(masked)  y = MatMul(weights, x) }}""",
    )
    mask = normal(3, 1, 70, 70)
    mask[0, :, :, 20:] = mask[1, :, 5] = -1  # Padding, and a query that sees nothing.
    check(trestle, path, [normal(3, 2, 70, 8), mask])
    profile = trestle.json("bench", path, "--inference", "--profile", "--seconds=0.001")[0]["profile"]
    assert "biased_attention" in [entry["kernel"] for entry in profile]


def test_functions_branches_and_loops(trestle):
    path = write(
        trestle.folder / "m.onnx",
        """g (float[N, 3] x) => (float[N, 3] y) <int64 three = {3}, bool yes = {1}, float zero = {0}> {
            a = own.Leak <slope = 0.5> (x)
            b = Loop(three, yes, a) <body = body (int64 i, bool on, float[N, 3] v)
                                     => (bool more, float[N, 3] next) {
                more = Identity(on)  step = Cast <to = 1> (i)  next = Sum(v, step, x) }>
            total = ReduceSum <keepdims = 0> (x)
            positive = Greater(total, zero)
            y = If(positive) <then_branch = t () => (float[N, 3] p) { p = own.Leak <slope = 0.25> (b) },
                              else_branch = e () => (float[N, 3] q) { q = Neg(b) }> }
        <domain: "own", opset_import: ["" : 18]>
        Leak <slope> (v) => (w) { u = LeakyRelu <alpha: float = @slope> (v)  w = Add(u, u) }""",
    )
    for sign in 1, -1:
        check(trestle, path, [np.array([[-3, 1, 9], [2, -4, 0]], np.float32) * sign])


def test_a_file_trains_as_it_is_and_its_masks_and_settings_stay(trestle):
    write(
        trestle.folder / "m.onnx",
        """g (float[N, 2] x) => (float[N, 4] y)
            <float[2] scales = {1, 2}, float[4] w = {1, 2, 3, 4}, float[1, 4] mask = {0, 0, -100, 0}> {
            wide = Resize(x, , scales)  a = Mul(wide, w)  b = Add(a, mask)  y = Softmax(b) }""",
    )
    np.save(trestle.folder / "x.npy", normal(6, 2))
    np.save(trestle.folder / "y.npy", np.zeros(6, np.int64))
    data = ["train_set.type=npy", "train_set.path=x.npy", "train_set.labels=y.npy"]
    settings = ["loss.type=cross_softmax", "optimizer.type=adam", "model.epochs=2", *data]
    first, second = trestle.json("train", "m.onnx", "--save=m.safetensors", *(f"--set={s}" for s in settings))
    assert second["loss"] < first["loss"]
    assert [name for name in load_file(trestle.folder / "m.safetensors") if name.count(":") == 1] == [
        "onnx:w"
    ]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_reduced_precision(trestle, small, precision):
    check(trestle, *small, "--precision", precision, tolerance=0.2 if precision == "bf16" else 0.03)


def test_integer_products_are_exact_past_what_a_float_holds(trestle, engine):
    path = write(
        trestle.folder / "m.onnx",
        """g (uint8[N, 2, 1001] a, uint8[N, 1001, 3] b) => (int32[N, 2, 3] y) <int32 unit = {1000}> {
            product = MatMulInteger(a, b)  y = Mod(product, unit) }""",
    )
    random = np.random.default_rng(0)
    a, b = (random.integers(200, 256, shape, np.uint8) for shape in [(2, 2, 1001), (2, 1001, 3)])
    y = predict(trestle, path, [a, b], "--engine", engine, "--precision=bf16")[0]
    np.testing.assert_array_equal(y[:, 0], a.astype(int) @ b % 1000)


def test_an_input_of_bytes_takes_no_image_that_would_be_scaled(trestle):
    write(
        trestle.folder / "m.onnx",
        "g (uint8[N, 1, 2, 2] x) => (float[N, 1, 2, 2] y) { y = Cast <to = 1> (x) }",
    )
    Image.fromarray(np.array([[0, 7], [200, 255]], np.uint8)).save(trestle.folder / "x.png")
    assert "not images" in trestle.run("predict", "m.onnx", "--input=x.png", status=2).stderr


def test_an_empty_result(trestle):
    write(
        trestle.folder / "m.onnx",
        """g (float[N, 1, 8] x) => (float[N, 0, 7] y) <int64[1] one = {1}> {
            none = Slice(x, one, one, one)  y = AveragePool <kernel_shape = [2]> (none) }""",
    )
    assert trestle.json("summary", "m.onnx")[0]["layers"][-1]["shape"] == [1, 1, 0, 7]


def test_a_bad_id_stops_the_run(trestle):
    write(
        trestle.folder / "m.onnx",
        """g (int64[N, 2] a, int64[N, 2] b) => (float[N, 2] y) <float[3] w = {1, 2, 3}, float[2] v = {4, 5}> {
            p = Gather(w, a)  q = Gather(v, b)  y = Add(p, q) }""",
    )
    assert predict(trestle, "m.onnx", [np.array([[2, 0]], np.uint8), np.array([[0, 1]])])[
        0
    ].ravel().tolist() == [7, 6]
    assert "from 0 to 2" in predict(trestle, "m.onnx", [np.array([[3, 0]]), np.array([[0, 1]])], status=2)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add(x, nothing)", "nothing gives the tensor 'nothing' a value"),
        ("a = Add(x, y)  y = Neg(a)", "depends on itself"),
        ("y = Neg(x)  y = Abs(x)", "'y' is given a value twice"),
        ("y = Add(x)", "the Add that gives 'y': input 1 is missing"),
        ("y = MatMul(x, x)", "inner sizes differ"),
        ("y = Softmax <axis = 5> (x)", "has no axis 5"),
        ("y = Softmax <axis = 1.5> (x)", "'axis' is of the wrong kind"),
        ("y = Gather <axis = 1> (x, big)", "is outside an axis of 4"),
        ("y = Tile(x, big)", "more than 2^56 elements"),
        ("y = Conv(x, x)", "does not fit"),
        ("y = NonZero(x)", "depends on the data"),
        ("y = Cast <to = 8> (x)", "(string) is not supported"),
        ("y = ReduceSum <keepdims = 0> (x)", "no axis for the batch"),
        ("y = GridSample(x, x)", "does not fit"),
        ("y = Loop(, , x) <body = b (i, c, v) => (c, v) {}>", "more than 10000 steps"),
    ],
)
def test_an_inconsistent_graph_is_refused(trestle, body, message):
    write(
        trestle.folder / "m.onnx",
        f"g (float[N, 4] x) => (float[N, 4] y) <int64[2] big = {{{2**40}, {2**40}}}> {{ {body} }}",
    )
    assert message in trestle.run("summary", "m.onnx", "--set=model.batch_size=2", status=2).stderr


SCALED = "g (float[N, 2] x) => (float[N, 2] y) <float[2] w = {2, 3}> { y = Mul(x, w) }"


def test_a_graph_is_neither_pruned_nor_written_for_pytorch(trestle):
    path = write(trestle.folder / "m.onnx", SCALED)
    for command, option in (
        ("convert", "--for-torch"),
        ("prune", "--channels=0.5"),
        ("prune", "--magnitude=0.5"),
    ):
        arguments = [option] + ["--epochs=0", "--seconds=0.001"] * (command == "prune")
        assert "ONNX graph" in trestle.run(command, path, "out.safetensors", *arguments, status=2).stderr


def test_a_damaged_file_is_refused(trestle):
    path = write(trestle.folder / "m.onnx", SCALED, opset=99)
    assert "opset 99" in trestle.run("summary", path, status=2).stderr
    whole = write(path, SCALED).read_bytes()
    for size in range(0, len(whole) - 12, 7):
        path.write_bytes(whole[:size])
        assert "cut short" in trestle.run("summary", path, status=2).stderr
    for size, message in (2**40, "but the file has 8"), (-2, "an axis of size -2"):
        model = onnx.load_from_string(whole)
        model.graph.initializer[0].dims[0] = size
        onnx.save(model, path)
        assert message in trestle.run("summary", path, status=2).stderr
    with path.open("wb") as file:
        file.truncate(2**31)
    assert "at most 2 GiB" in trestle.run("summary", path, status=2).stderr


@pytest.mark.parametrize(
    ("location", "offset", "message"),
    [
        ("below/w.bin", 4, None),
        ("below/w.bin", 8, "cut short"),
        ("below/w.bin", -1, "expected a whole number"),
        ("gone.bin", 0, "is missing"),
        ("../outside.bin", 0, "not in the model's folder"),
        ("{}/outside.bin", 0, "not in the model's folder"),
        ("link.bin", 0, "not in the model's folder"),
    ],
)
def test_external_data_stays_in_the_folder(trestle, location, offset, message):
    folder = trestle.folder / "model"
    (folder / "below").mkdir(parents=True)
    for path in folder / "below/w.bin", trestle.folder / "outside.bin":
        np.array([1, 5, 7], np.float32).tofile(path)
    (folder / "link.bin").symlink_to(trestle.folder / "outside.bin")
    model = onnx.load(write(folder / "m.onnx", SCALED))
    weight = model.graph.initializer[0]
    weight.data_location = weight.EXTERNAL
    for key, value in ("location", location.format(trestle.folder)), ("offset", str(offset)):
        weight.external_data.add(key=key, value=value)
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    result = predict(trestle, "model/m.onnx", [np.ones((1, 2))], status=2 if message else 0)
    assert message in result if message else result[0].ravel().tolist() == [5, 7]


@pytest.mark.parametrize("size", ["small", "real"])
def test_face_embeddings(request, trestle, source, size):
    if size == "real":
        request.getfixturevalue("slow")
    path = trestle.folder / "arcface.onnx"
    script = source / "Applications/FaceEmbedding/stand_in.py"
    subprocess.run([sys.executable, "-Wignore", script, path, *["--small"] * (size == "small")], check=True)
    assert {"PRelu", "BatchNormalization"} <= {node.op_type for node in onnx.load(path).graph.node}
    faces = np.random.default_rng(0).integers(0, 256, (2, 112, 112, 3), np.uint8)
    files = [trestle.folder / f"{i}.png" for i in range(2)]
    for face, file in zip(faces, files, strict=True):
        Image.fromarray(face).save(file)
    expected = expected_of(path, [(faces.transpose(0, 3, 1, 2).astype(np.float32) - 127.5) / 127.5])[0]
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)

    def run(*images):
        command = [trestle.path.parent / "Applications/face_embedding", path, *images]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()

    assert expected.shape == (2, 512)
    np.testing.assert_allclose(np.array(run(files[0]), float), expected[0], atol=1e-4)
    assert float(run(*files)[-1]) == pytest.approx(expected[0] @ expected[1], abs=1e-3)
