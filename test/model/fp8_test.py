"""precision = fp8 against the same recipe in PyTorch's 8-bit floats."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

BATCH, WIDTH, MEASURED = 64, 80, 8
MODEL = f"""
[Model]
batch_size = {BATCH}
loss = mse
precision = fp8
[Optimizer]
type = sgd
[train_set]
type = npy
path = x.npy
labels = y.npy
shuffle = false
[mlp]
type = feed_forward
input_shape = {WIDTH}
unit = 96
hidden_activation = tanh
disable_bias = true
"""


def bf16(x):
    return x.bfloat16().float()


def trained(start, inputs, labels, rate, fp8):
    up, down, units = (
        torch.tensor(start["mlp:up_weight"])[0, 0],
        torch.tensor(start["mlp:down_weight"])[0, 0],
        {},
    )
    for step, (x, y) in enumerate(zip(inputs.split(BATCH), labels.split(BATCH), strict=True)):
        whole = len(x) == BATCH

        def factor(name, value, step=step, whole=whole):
            dtype, room = (torch.float8_e5m2, 64) if name.startswith("d_") else (torch.float8_e4m3fn, 4)
            largest, unit = torch.finfo(dtype).max, units.get(name, 0)
            units[name] = max(value.abs().max() * (room / largest), unit * 0.9)
            if step < MEASURED or not fp8 or not whole:
                return bf16(value)
            return (value / unit).clamp(-largest, largest).to(dtype).float() * unit

        a, b, c = factor("x", x), factor("up", up), factor("down", down)
        hidden = bf16(torch.tanh(bf16(a @ b)))
        h = factor("hidden", hidden)
        dy = factor("d_y", 2 * (bf16(h @ c) - y) / y.numel())
        dh = factor("d_hidden", bf16(bf16(dy @ c.T) * (1 - hidden**2)))
        up, down = up - rate * bf16(a.T @ dh), down - rate * bf16(h.T @ dy)
    return torch.cat([up.flatten(), down.flatten()])


def prepare(trestle, samples, scale=1):
    """`scale` multiplies the labels and the last weight, and so the gradients behind that twice."""
    random = np.random.default_rng(0)
    x, y = random.normal(size=(2, samples, WIDTH)).astype(np.float32)
    x[9 * BATCH, :5] = 100  # Past the room that the batches before it left.
    start = {
        "mlp:up_weight": random.normal(0, 0.1, (1, 1, WIDTH, 96)).astype(np.float32),
        "mlp:down_weight": random.normal(0, 0.1 * scale, (1, 1, 96, WIDTH)).astype(np.float32),
    }
    np.save(trestle.folder / "x.npy", x)
    np.save(trestle.folder / "y.npy", y * np.float32(scale))
    save_file(start, trestle.folder / "start.safetensors")
    (trestle.folder / "model.ini").write_text(MODEL)
    return start, torch.tensor(x), torch.tensor(y) * scale


@pytest.mark.parametrize("scale", [1, 1e-7])
def test_steps_follow_the_recipe(trestle, engine, scale, request):
    if engine == "opencl":
        request.getfixturevalue("slow")
    start, x, y = prepare(trestle, 12 * BATCH + 16, scale)
    rate = 0.05
    arguments = ["--weights", "start.safetensors", "--save", "end.safetensors", "--engine", engine]
    trestle.run("train", "model.ini", f"--set=optimizer.learning_rate={rate}", *arguments)
    end = load_file(trestle.folder / "end.safetensors")
    got = torch.cat([torch.tensor(end[name]).flatten() for name in start])
    expected = trained(start, x, y, rate, fp8=True)
    # Two sums that differ in the last place can round to different 8-bit floats.
    assert (got - expected).norm() < 0.4 * (trained(start, x, y, rate, fp8=False) - expected).norm()


def test_a_resumed_run_has_the_same_bits(trestle):
    prepare(trestle, 10 * BATCH)
    common = ["train", "model.ini", "--set=optimizer.learning_rate=0.05", "--save"]
    trestle.run(*common, "whole.safetensors", "--set=model.epochs=2")
    trestle.run(*common, "parts.safetensors")
    trestle.run(*common, "parts.safetensors", "--set=model.epochs=2", "--resume")
    whole, parts = (load_file(trestle.folder / f"{name}.safetensors") for name in ("whole", "parts"))
    assert sum(name.startswith("run:fp8:") for name in whole) == 7
    np.testing.assert_equal(parts, whole)


def test_a_run_measures_again_when_it_resumes_with_a_layer_thawed(trestle):
    prepare(trestle, 10 * BATCH)
    # The ReLU leaves zeros in the gradient that is new, and those times a unit never measured are NaN.
    head = f"[head]\ntype = fully_connected\nunit = {WIDTH}\n"
    (trestle.folder / "model.ini").write_text(MODEL.replace("tanh", "relu") + head)
    common = ["train", "model.ini", "--set=optimizer.learning_rate=0.05", "--save", "run.safetensors"]
    trestle.run(*common, "--set=mlp.trainable=false")
    trestle.run(*common, "--set=model.epochs=2", "--resume")
    saved = load_file(trestle.folder / "run.safetensors")
    assert all(np.isfinite(values).all() for values in saved.values())
    assert [values for name, values in saved.items() if name.endswith(":measured")] == [MEASURED] * 2
