"""Weights from PyTorch and from other programs' safetensors, against PyTorch."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn


def write(trestle, shape, *layers):
    """Each layer is 'NAME TYPE KEY=VALUE...'."""
    text = f"[x]\ntype = input\ninput_shape = {shape}\n"
    for name, kind, *keys in map(str.split, layers):
        text += "\n".join([f"[{name}]", f"type = {kind}", *keys, ""])
    (trestle.folder / "m.ini").write_text(text)


def predict(trestle, x, weights, *options):
    np.save(trestle.folder / "x.npy", x.numpy())
    result = trestle.run(
        "predict", "m.ini", "--weights", weights, "--input=x.npy", "--output=y.npy", *options
    )
    return np.load(trestle.folder / "y.npy").reshape(len(x), -1), result.stderr


def check(trestle, x, expected, weights, *options, tolerance=2e-5):
    y, notes = predict(trestle, x, weights, *options)
    np.testing.assert_allclose(y, expected.detach().reshape(len(x), -1), atol=tolerance, rtol=tolerance)
    return notes


def refusal(trestle, weights, *options):
    return trestle.run("convert", "m.ini", "no.safetensors", "--weights", weights, *options, status=2).stderr


def seeded(**modules):
    torch.manual_seed(0)
    model = nn.ModuleDict(modules).eval()
    for name, values in model.state_dict().items():
        if values.is_floating_point():
            values.uniform_(*((0.5, 1.5) if "var" in name else (-0.5, 0.5)))
    return model


def images(trestle):
    write(
        trestle,
        "4:6:5",
        "conv conv2d filters=4 kernel_size=3,2",
        "norm batch_normalization epsilon=1e-5",
        "act prelu",
        "up conv2dtranspose filters=6 groups=2 kernel_size=2,3 stride=2,1",
        "rows reshape target_shape=6:1:48",
        "line conv1d filters=2 kernel_size=5 stride=9 flatten=true",
        "square fully_connected unit=10",
        "head fully_connected unit=3",
    )
    m = seeded(
        conv=nn.Conv2d(4, 4, (3, 2)),
        norm=nn.BatchNorm2d(4),
        act=nn.PReLU(4),
        up=nn.ConvTranspose2d(4, 6, (2, 3), (2, 1), groups=2),
        line=nn.Conv1d(6, 2, 5, 9),
        square=nn.Linear(10, 10),
        head=nn.Linear(10, 3),
    )
    x = torch.randn(3, 4, 6, 5)
    return m, x, m.head(m.square(m.line(m.up(m.act(m.norm(m.conv(x)))).flatten(2)).flatten(1)))


def sequences(trestle):
    write(
        trestle,
        "5",
        "table embedding in_dim=6 out_dim=6",
        "rnn rnn unit=6 return_sequences=true",
        "gru gru unit=2 return_sequences=true",
        "lstm lstm unit=3 return_sequences=true bidirectional=true",
        "norm layer_normalization axis=3 epsilon=1e-5",
        "own multi_head_attention num_heads=2 input_layers=norm,norm,norm",
        "cross multi_head_attention num_heads=3 input_layers=own,gru,gru",
        "block transformer_attention num_heads=2 causal=false",
        "rms rmsnorm epsilon=1e-5",
    )
    m = seeded(
        table=nn.Embedding(6, 6),
        rnn=nn.RNN(6, 6, batch_first=True),
        gru=nn.GRU(6, 2, batch_first=True),
        lstm=nn.LSTM(2, 3, batch_first=True, bidirectional=True),
        norm=nn.LayerNorm(6),
        own=nn.MultiheadAttention(6, 2, batch_first=True),
        cross=nn.MultiheadAttention(6, 3, kdim=2, vdim=2, batch_first=True),
        block=nn.MultiheadAttention(6, 2, batch_first=True),
        rms=nn.RMSNorm(6, 1e-5),
    )
    x = torch.randint(6, (3, 5))
    early = m.gru(m.rnn(m.table(x))[0])[0]
    y = m.norm(m.lstm(early)[0])
    y = m.cross(m.own(y, y, y)[0], early, early)[0]
    return m, x.float(), m.rms(m.block(y, y, y)[0])


@pytest.mark.parametrize("build", [images, sequences])
def test_a_state_dict_comes_in_and_goes_out(trestle, build):
    model, x, y = build(trestle)
    torch.save(model.state_dict(), trestle.folder / "w.pt")
    assert "warning" not in check(trestle, x, y, "w.pt")
    trestle.run("convert", "m.ini", "back.safetensors", "--weights=w.pt", "--for-torch")
    state = {name: values for name, values in model.state_dict().items() if values.is_floating_point()}
    torch.testing.assert_close(load_file(trestle.folder / "back.safetensors"), state, atol=0, rtol=0)
    trestle.run("convert", "w.pt", "plain.safetensors")
    check(trestle, x, y, "plain.safetensors")


def test_stacked_layers_are_renamed_and_biases_added(trestle):
    write(trestle, "4:3", "low lstm unit=3 return_sequences=true", "high lstm unit=3 integrate_bias=true")
    model = seeded(lstm=nn.LSTM(3, 3, 2, batch_first=True))
    state = {f"module.{name}": values for name, values in model.state_dict().items()}
    torch.save({"model": state, "optimizer": {"m": torch.ones(2)}, "epoch": 3}, trestle.folder / "w.pth")
    (trestle.folder / "map").write_bytes(
        b"\xef\xbb\xbf# Two layers\r\nlstm.*_l1 = high.*_l0\r\nlstm = low\r\n"
    )
    x = torch.randn(2, 4, 3)
    notes = check(trestle, x, model.lstm(x)[0][:, -1], "w.pth", "--rename=map", "--list-weights")
    assert "high:weight_hh from model.module.lstm.weight_hh_l1, transposed" in notes


def test_a_square_matrix_is_never_guessed_in_silence(trestle):
    write(trestle, "3", "a fully_connected unit=3 disable_bias=true")
    a, b, x = torch.randn(3, 3), torch.randn(3, 2), torch.randn(2, 3)
    save_file({"a.weight": a}, trestle.folder / "w.safetensors")
    assert "which way round the square a.weight" in refusal(trestle, "w.safetensors")
    check(trestle, x, x @ a.T, "w.safetensors", "--layout=out-in")
    check(trestle, x, x @ a, "w.safetensors", "--layout=in-out")
    check(trestle, x, x @ a, "w.safetensors", "--rename=*.weight=*.kernel")
    torch.save({"a.weight": a}, trestle.folder / "w.pt")
    assert "which way round" in check(trestle, x, x @ a.T, "w.pt")

    write(trestle, "3", *(f"{name} fully_connected unit={n} disable_bias=true" for name, n in ["a3", "b2"]))
    torch.save({"a.weight": a, "b.weight": b}, trestle.folder / "w.pt")
    check(trestle, x, x @ a @ b, "w.pt")
    assert "needs floats of [2, 3]" in refusal(trestle, "w.pt", "--layout=out-in")


def test_what_is_unmatched_is_an_error_unless_the_load_is_partial(trestle):
    write(trestle, "3", "a fully_connected unit=2", "b fully_connected unit=5")
    model = seeded(a=nn.Linear(3, 2), b=nn.Linear(2, 4), c=nn.Linear(1, 1))
    torch.save(model.state_dict(), trestle.folder / "pytorch_model.bin")
    message = refusal(trestle, "pytorch_model.bin")
    for part in "2 of the model's 4", "b:weight (as b.weight)", "c.bias (not in the model)", "--partial":
        assert part in message
    assert "applies to no tensor" in refusal(trestle, "pytorch_model.bin", "--rename=d=b", "--partial")
    assert "both stand for" in refusal(trestle, "pytorch_model.bin", "--rename=c=b")
    assert "0 of the model's" in refusal(trestle, "pytorch_model.bin", "--rename=a=", "--partial")
    result = trestle.run("convert", "m.ini", "m.safetensors", "--weights=pytorch_model.bin", "--partial")
    assert "2 matched, 4 skipped, 2 new" in result.stderr
    assert torch.equal(load_file(trestle.folder / "m.safetensors")["a:weight"][0, 0], model.a.weight.T)


def test_a_gru_that_pytorch_cannot_compute_takes_none_of_its_weights(trestle):
    write(trestle, "4:3", "g gru unit=2 reset_after=false")
    torch.save(seeded(g=nn.GRU(3, 2)).state_dict(), trestle.folder / "w.pt")
    assert "0 of the model's 4" in refusal(trestle, "w.pt")


@pytest.mark.filterwarnings("ignore")
def test_programs_are_sent_to_onnx(trestle, monkeypatch):
    torch.jit.script(nn.Conv2d(3, 1, 1)).save(trestle.folder / "model.pt")
    command = trestle.run("summary", "model.pt", status=2).stderr.split('"')[1]
    monkeypatch.chdir(trestle.folder)
    exec(command)
    assert trestle.json("summary", "model.onnx")[0]["parameters"] == 4
    (trestle.folder / "saved_model.pb").touch()
    assert "tf2onnx.convert --saved-model" in trestle.run("summary", ".", status=2).stderr


def test_timms_resnet18(slow, trestle):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    state = load_file(path)
    layers = []

    def unit(x, source, conv, norm, stride, activation):
        weight = state[f"{conv}.weight"]
        filters, _, size, _ = weight.shape
        layers.append(
            f"{conv} conv2d filters={filters} kernel_size={size},{size} stride={stride},{stride} "
            f"padding={size // 2} disable_bias=true input_layers={source}"
        )
        layers.append(f"{norm} batch_normalization epsilon=1e-5 activation={activation}")
        values = [state[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias")]
        y = nn.functional.batch_norm(nn.functional.conv2d(x, weight, None, stride, size // 2), *values)
        return y.relu() if activation == "relu" else y

    torch.manual_seed(0)
    x = torch.randn(2, 3, 224, 224)
    y, last = nn.functional.max_pool2d(unit(x, "x", "conv1", "bn1", 2, "relu"), 3, 2, 1), "pool"
    layers.append("pool pooling2d pooling=max pool_size=3,3 stride=2,2 padding=1")
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in state else 1
        z = unit(y, last, f"{block}.conv1", f"{block}.bn1", stride, "relu")
        z = unit(z, f"{block}.bn1", f"{block}.conv2", f"{block}.bn2", 1, "none")
        if stride == 2:
            y = unit(y, last, f"{block}.downsample.0", f"{block}.downsample.1", 2, "none")
            last = f"{block}.downsample.1"
        layers.append(f"{block} addition input_layers={block}.bn2,{last} activation=relu")
        y, last = (y + z).relu(), block
    head = ["mean pooling2d pooling=global_average flatten=true", "fc fully_connected unit=1000"]
    write(trestle, "3:224:224", *layers, *head)
    logits = nn.functional.linear(y.mean((2, 3)), state["fc.weight"], state["fc.bias"])
    assert "102 matched, 0 skipped, 0 new" in check(trestle, x, logits, path, tolerance=1e-4)
