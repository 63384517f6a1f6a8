"""Single layers against float64 PyTorch: outputs, and every gradient under a random loss.

Each input passes through a trained offset, so one sgd step at rate 1 shows every gradient.
"""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.numpy import load_file, save_file
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

BATCH = 3


def linear(x, w, weight, bias):
    return x @ w[weight][0, 0] + w[bias]


def heads(x, w, role):
    return linear(x, w, f"{role}_weight", f"{role}_bias")[:, 0].unflatten(2, (2, -1)).transpose(1, 2)


def multi_head(w, q, k, v, mask):
    y = F.scaled_dot_product_attention(heads(q, w, "query"), heads(k, w, "key"), heads(v, w, "value"), mask)
    return linear(y.transpose(1, 2).flatten(2)[:, None], w, "output_weight", "output_bias")


def mixture(w, query, value, state):
    step, scale, share = (linear(query, w, "fc_w", "fc_bias").tanh() @ w["fc_proj_w"]).chunk(3, -1)
    rows = torch.arange(1, value.shape[2] + 1)[:, None] - (state + step.exp())
    mass = torch.sigmoid((rows + 0.5) / (scale.exp() + 1e-8)) - torch.sigmoid(
        (rows - 0.5) / (scale.exp() + 1e-8)
    )
    return (share.softmax(-1) * mass).sum(-1)[:, :, None] @ value


def cell(function, order):
    """PyTorch's own cell, with the gates moved into its order."""

    def run(w, x, *states):
        parts = [
            torch.cat([w[name][0, 0].chunk(len(order), 1)[i] for i in order], 1)
            for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        ]
        states = [state[:, 0, 0] for state in states]
        y = function(
            x[:, 0, 0],
            states if len(states) > 1 else states[0],
            parts[0].T,
            parts[1].T,
            parts[2][0],
            parts[3][0],
        )
        return (y[0] if len(states) > 1 else y)[:, None, None]

    return run


def sequence(kind, order, directions=("",), last=False, lengths=None, **settings):
    """PyTorch's own recurrent layer. `lengths` are those of the samples, which the test feeds as they are."""

    def run(w, x, *_):
        layer = kind(x.shape[3], 5, batch_first=True, bidirectional=len(directions) > 1, **settings).double()
        own = {
            f"{name}_l0{'_reverse' * bool(prefix)}": torch.cat(
                [w[prefix + name][0, 0].chunk(len(order), 1)[i] for i in order], 1
            ).T.squeeze(1)
            for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            for prefix in directions
        }
        ends = lengths or [x.shape[2]] * BATCH
        packed = pack_padded_sequence(x[:, 0], ends, batch_first=True, enforce_sorted=False)
        y = torch.func.functional_call(layer, own, (packed,))[0]
        y = pad_packed_sequence(y, batch_first=True, total_length=x.shape[2])[0]
        return y[range(BATCH), [end - 1 for end in ends]][:, None, None] if last else y[:, None]

    return run


def gru_reset_before(w, x, lengths=None):
    """With lengths, it gives every step."""
    h, steps = torch.zeros(BATCH, 1, 1, 5).double(), []
    (z_h, r_h, n_h), (z_b, r_b, n_b) = w["weight_hh"].chunk(3, 3), w["bias_hh"].chunk(3, 3)
    for row in linear(x, w, "weight_ih", "bias_ih").split(1, 2):
        z, r, n = row.chunk(3, 3)
        z, r = torch.sigmoid(z + h @ z_h + z_b), torch.sigmoid(r + h @ r_h + r_b)
        h = z * h + (1 - z) * torch.tanh(n + (r * h) @ n_h + n_b)
        steps.append(h)
    return h if lengths is None else torch.cat(steps, 2) * (torch.arange(len(steps))[:, None] < lengths)


def angles(x):
    return torch.arange(x.shape[2])[:, None] * 10000.0 ** (
        -torch.arange(0, x.shape[3], 2).double() / x.shape[3]
    )


def rotary(w, x):
    return torch.view_as_real(
        torch.view_as_complex(x.unflatten(3, (-1, 2))) * torch.exp(1j * angles(x))
    ).flatten(3)


IMAGE, ROW, STEPS, LENGTH = (4, 3, 6), (1, 1, 5), (1, 6, 3), (1, 1, 1)
LENGTHS, BOTH_WAYS = [4, 1, 6], ("", "reverse_")
LAYERS = {
    "conv1d filters=3 kernel_size=3 dilation=2 padding=causal": (
        [(2, 1, 7)],
        lambda w, x: F.conv2d(F.pad(x, (4, 0)), w["filter"], dilation=2) + w["bias"],
    ),
    "conv2dtranspose filters=3 kernel_size=3,2 stride=2,3 padding=1,0": (
        [IMAGE],
        lambda w, x: (
            F.conv_transpose2d(x, w["filter"].transpose(0, 1), stride=(2, 3), padding=(1, 0)) + w["bias"]
        ),
    ),
    "upsample2d upsample=bilinear kernel_size=3,2": (
        [IMAGE],
        lambda w, x: F.interpolate(x, scale_factor=(3, 2), mode="bilinear"),
    ),
    "upsample2d upsample=nearest kernel_size=1,3": ([IMAGE], lambda w, x: x.repeat_interleave(3, 3)),
    "fully_connected unit=4 lora_rank=2 lora_alpha=6": (
        [ROW],
        lambda w, x: x @ w["weight"].detach() + w["bias"].detach() + 3 * x @ w["lora_a"] @ w["lora_b"],
    ),
    "batch_normalization freeze_statistics=true": (
        [IMAGE],
        lambda w, x: (
            (x - w["moving_mean"].detach()) / (w["moving_variance"].detach() + 1e-3).sqrt() * w["gamma"]
            + w["beta"]
        ),
    ),
    "rescale scale=2 offset=-1": ([IMAGE], lambda w, x: 2 * x - 1),
    "rectifier negative_slope=0.2 max_value=0.5": ([IMAGE], lambda w, x: F.leaky_relu(x, 0.2).clamp(max=0.5)),
    "zero_padding2d padding=0,1,2,3": ([IMAGE], lambda w, x: F.pad(x, (2, 3, 0, 1))),
    "prelu": ([IMAGE], lambda w, x: F.prelu(x, w["slope"].flatten())),
    "attention scaled_dot_product=true causal_mask=true": (
        [IMAGE] * 3,
        lambda w, q, v, k: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    ),
    "multi_head_attention num_heads=2 projected_value_dim=5": (
        [(1, 3, 6), (1, 4, 7), (1, 4, 2), (2, 3, 4)],
        multi_head,
    ),
    "mol_attention unit=4 mol_k=2": ([ROW, (1, 6, 5), (1, 1, 2)], mixture),
    "rnncell unit=5": ([(1, 1, 3), ROW], cell(torch.rnn_tanh_cell, [0])),
    "grucell unit=5": ([(1, 1, 3), ROW], cell(torch.gru_cell, [1, 0, 2])),
    "lstmcell unit=5": ([(1, 1, 3), ROW, ROW], cell(torch.lstm_cell, [0, 1, 2, 3])),
    "rnn unit=5 hidden_state_activation=relu": (
        [STEPS],
        sequence(torch.nn.RNN, [0], last=True, nonlinearity="relu"),
    ),
    "gru unit=5 return_sequences=true": ([STEPS], sequence(torch.nn.GRU, [1, 0, 2])),
    "gru unit=5 reset_after=false": ([STEPS], gru_reset_before),
    "gru unit=5 reset_after=false return_sequences=true": ([STEPS, LENGTH], gru_reset_before),
    "gru unit=5": ([STEPS, LENGTH], sequence(torch.nn.GRU, [1, 0, 2], last=True, lengths=LENGTHS)),
    "lstm unit=5": ([STEPS], sequence(torch.nn.LSTM, range(4), last=True)),
    "lstm unit=5 bidirectional=true": ([STEPS], sequence(torch.nn.LSTM, range(4), BOTH_WAYS, last=True)),
    "lstm bidirectional=true unit=5": (
        [STEPS, LENGTH],
        sequence(torch.nn.LSTM, range(4), BOTH_WAYS, last=True, lengths=LENGTHS),
    ),
    "lstm unit=5 bidirectional=true return_sequences=true": (
        [STEPS, LENGTH],
        sequence(torch.nn.LSTM, range(4), BOTH_WAYS, lengths=LENGTHS),
    ),
    "conv2d filters=6 kernel_size=2,3 groups=2 stride=1,2 padding=1": (
        [IMAGE],
        lambda w, x: F.conv2d(x, w["filter"], stride=(1, 2), padding=1, groups=2) + w["bias"],
    ),
    "conv2d filters=4 kernel_size=3,3 groups=4 padding=same": (
        [IMAGE],
        lambda w, x: F.conv2d(x, w["filter"], padding=1, groups=4) + w["bias"],
    ),
    "conv1d filters=6 kernel_size=2 groups=3": (
        [(3, 1, 7)],
        lambda w, x: F.conv2d(x, w["filter"], groups=3) + w["bias"],
    ),
    "conv2dtranspose filters=6 kernel_size=2,2 stride=2,2 groups=2": (
        [IMAGE],
        lambda w, x: (
            F.conv_transpose2d(
                x, w["filter"].unflatten(0, (2, 3)).transpose(1, 2).flatten(0, 1), stride=2, groups=2
            )
            + w["bias"]
        ),
    ),
    "positional_encoding": (
        [IMAGE],
        lambda w, x: x + torch.stack([angles(x).sin(), angles(x).cos()], 2).flatten(1),
    ),
    "rotary_embedding": ([IMAGE], rotary),
    "preprocess_l2norm": ([ROW], lambda w, x: x / (x.norm(dim=3, keepdim=True) + 1e-3)),
    "swiglu": ([IMAGE] * 2, lambda w, a, b: F.silu(a) * b),
    "add": ([IMAGE, (1, 3, 1)], lambda w, a, b: a + b),
    "subtract": ([IMAGE, (4, 1, 1)], lambda w, a, b: a - b),
    "multiply": ([IMAGE, (1, 1, 6)], lambda w, a, b: a * b),
    "divide": ([IMAGE] * 2, lambda w, a, b: a / b),
    "matmul": ([IMAGE, (4, 6, 2)], lambda w, a, b: a @ b),
    "pow exponent=2.5": ([ROW], lambda w, x: x**2.5),
    "sqrt": ([ROW], lambda w, x: x.sqrt()),
    "sin": ([ROW], lambda w, x: x.sin()),
    "cos": ([ROW], lambda w, x: x.cos()),
    "tan": ([ROW], lambda w, x: x.tan()),
    "negative": ([ROW], lambda w, x: -x),
    "cast": ([ROW], lambda w, x: x),
    "identity": ([ROW], lambda w, x: x),
    "reduce_sum axis=2": ([IMAGE], lambda w, x: x.sum(2, keepdim=True)),
    "reduce_mean axis=1": ([IMAGE], lambda w, x: x.mean(1, keepdim=True)),
    "permute direction=3,1,2": ([IMAGE], lambda w, x: x.permute(0, 3, 1, 2)),
    "transpose": ([IMAGE], lambda w, x: x.transpose(1, 2)),
    "split axis=3 split_number=3": ([IMAGE], lambda w, x: x[..., :2]),
    "slice axis=3 start_index=2 end_index=5": ([IMAGE], lambda w, x: x[..., 1:4]),
    "channel_shuffle split_number=2": ([(6, 2, 2)], lambda w, x: F.channel_shuffle(x, 2)),
}
POSITIVE = ("divide", "pow", "sqrt")


@pytest.mark.parametrize("layer", LAYERS)
def test_values_and_gradients_match_pytorch(trestle, layer):
    (shapes, function), folder, random = LAYERS[layer], trestle.folder, np.random.default_rng(1)
    numbers = range(len(shapes))
    sections = [f"[model] loss=mse batch_size={BATCH} input_layers={','.join(f'x{i}' for i in numbers)}"]
    sections += ["[optimizer] type=sgd learning_rate=1"]
    for i, shape in enumerate(shapes):
        dim = ":".join(map(str, shape))
        sections += [f"[x{i}] type=input input_shape={dim}"]
        offset = f"[d{i}] type=weight dim={dim} [s{i}] type=add input_layers=x{i},d{i}"
        sections += [f"[s{i}] type=identity" if shape == LENGTH else offset]
    sections += [f"[it] type={layer} input_layers={','.join(f's{i}' for i in numbers)} [first] type=identity"]
    (folder / "m.ini").write_text("\n".join(" ".join(sections).split()))

    def draw(shape, low):
        return random.uniform(low, 0.6, shape).astype(np.float32)

    trestle.run(
        "train",
        "m.ini",
        "--set=train_set.type=random",
        "--set=optimizer.learning_rate=0",
        "--save=shapes.safetensors",
    )
    low = 0.2 if layer.startswith(POSITIVE) else -0.6
    start = {
        key: draw(value.shape, 0.2 if "variance" in key else low)
        for key, value in load_file(folder / "shapes.safetensors").items()
    }
    inputs = [draw((BATCH, *shape), low) for shape in shapes]
    if shapes[-1] == LENGTH:
        inputs[-1] = np.float32(LENGTHS).reshape(BATCH, *LENGTH)
    save_file(start, folder / "start.safetensors")
    w = {key: torch.tensor(value).double().requires_grad_() for key, value in start.items()}
    own = {key.removeprefix("it:"): value for key, value in w.items()}
    y = function(own, *(torch.tensor(x) + w.get(f"d{i}:weight", 0) for i, x in enumerate(inputs)))
    label = draw(y.shape, -0.6)
    loss = F.mse_loss(y, torch.tensor(label).double())
    loss.backward()

    for name, array in [*((f"x{i}", x) for i, x in enumerate(inputs)), ("t", label)]:
        np.save(folder / f"{name}.npy", array)
    data = ["type=npy", "labels=t.npy", f"path={','.join(f'x{i}.npy' for i in numbers)}"]
    [epoch] = trestle.json(
        "train",
        "m.ini",
        *(f"--set=train_set.{key}" for key in data),
        "--weights=start.safetensors",
        "--save=end.safetensors",
    )
    assert math.isclose(epoch["loss"], loss.item(), rel_tol=1e-5)
    for key, end in load_file(folder / "end.safetensors").items():
        expected = 0 * start[key] if w[key].grad is None else w[key].grad.numpy()
        np.testing.assert_allclose(start[key] - end, expected, atol=2e-6, rtol=1e-4, err_msg=key)


@pytest.mark.parametrize("length", [0, 2.5, -0.5, 7, math.nan])
def test_a_length_is_a_whole_number_from_0_to_the_steps(trestle, engine, length):
    model = """[model] input_layers=x,n [x] type=input input_shape=1:6:3 [n] type=input input_shape=1
        [it] type=lstm unit=2 bidirectional=true bias_initializer=ones input_layers=x,n"""
    (trestle.folder / "m.ini").write_text("\n".join(model.split()))
    np.save(trestle.folder / "x.npy", np.ones((1, 6, 3), np.float32))
    np.save(trestle.folder / "n.npy", np.float32([length]))
    run = "predict", "m.ini", "--engine", engine, "--input=x.npy", "--input=n.npy"
    if length == 0:
        assert trestle.json(*run)[0]["values"] == [0, 0, 0, 0]
    else:
        assert "whole number from 0 to 6" in trestle.run(*run, status=2).stderr
