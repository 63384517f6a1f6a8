"""Small copies of the two language models against float64 PyTorch: twenty losses, and then every weight."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.numpy import load_file, save_file

STEPS, BATCH, LENGTH, WIDTH, VOCABULARY, DEPTH = 20, 5, 70, 32, 23, 3
SMALL = [
    f"block.repeat={DEPTH}",
    f"tokens.input_shape={LENGTH}",
    f"tokens.in_dim={VOCABULARY}",
    f"tokens.out_dim={WIDTH}",
    f"head.unit={VOCABULARY}",
    "block/attention.num_heads=4",
    f"block/mlp.unit={4 * WIDTH}",
    # Adam turns a gradient that is only rounding error, such as a key bias's, into a full step.
    "optimizer.epsilon=1e-4",
]


def dense(w, name, x):
    return x @ w[f"{name}_weight"] + w.get(f"{name}_bias", 0)


def heads(x):
    return x.unflatten(-1, (-1, WIDTH // 4)).transpose(1, 2)


def merged(x):
    return x.transpose(1, 2).flatten(2)


def gpt2(w, ids):
    def norm(name, x):
        return F.layer_norm(x, [WIDTH], w[f"{name}:gamma"], w[f"{name}:beta"])

    x = w["tokens:embedding"][ids] + w["positions:embedding"]
    for block in (f"block/{number}/" for number in range(DEPTH)):
        q, k, v = map(heads, dense(w, block + "attention:qkv", norm(block + "norm1", x)).chunk(3, -1))
        x = x + dense(
            w, block + "attention:output", merged(F.scaled_dot_product_attention(q, k, v, is_causal=True))
        )
        hidden = dense(w, block + "mlp:up", norm(block + "norm2", x))
        x = x + dense(w, block + "mlp:down", F.gelu(hidden, approximate="tanh"))
    return norm("norm", x) @ w["tokens:embedding"].T


def rotated(x, halves):
    """As complex numbers."""
    pairs = x.chunk(2, -1) if halves else (x[..., ::2], x[..., 1::2])
    angles = torch.arange(x.shape[-2])[:, None] / 10000 ** (
        torch.arange(0, x.shape[-1], 2).double() / x.shape[-1]
    )
    turned = torch.complex(*pairs) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1) if halves else torch.view_as_real(turned).flatten(-2)


def nanochat(w, ids):
    def norm(x):
        return F.rms_norm(x, x.shape[-1:], eps=1e-6)

    x, first = w["tokens:embedding"][ids], None
    behind = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    for number, window in enumerate([9, LENGTH, 9]):
        block = f"block/{number}/"
        q, k, v = (heads(dense(w, f"{block}attention:{role}", norm(x))) for role in ("query", "key", "value"))
        first, v = (v, v) if first is None else (first, v.lerp(first, w[block + "attention:value_share"]))
        q, k = norm(rotated(q, True)), norm(rotated(k, True))
        y = F.scaled_dot_product_attention(q, k, v, (behind >= 0) & (behind < window), enable_gqa=True)
        x = x + dense(w, block + "attention:output", merged(y))
        x = x + dense(w, block + "mlp:down", dense(w, block + "mlp:up", norm(x)).relu().square())
    return 15 * torch.tanh(norm(x) @ w["head:embedding"].T / 15)


class Muon(torch.optim.Optimizer):
    """torch.optim.Muon iterates in bf16, which would hide small faults."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.005})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            velocity = (
                self.state[weight].setdefault("velocity", torch.zeros_like(weight)).lerp_(weight.grad, 0.05)
            )
            left, values, right = torch.linalg.svd(weight.grad.lerp(velocity, 0.95), full_matrices=False)
            values = values / values.norm()
            for _ in range(5):
                values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
            weight -= group["lr"] * max(1, weight.shape[1] / weight.shape[0]) ** 0.5 * (left * values) @ right


def gpt2_optimizers(w):
    vectors = [x for x in w.values() if x.ndim == 1]
    groups = [{"params": [x for x in w.values() if x.ndim == 2]}, {"params": vectors, "weight_decay": 0}]
    return [torch.optim.AdamW(groups, 0.0006, (0.9, 0.95), 1e-4, 0.1)]


def nanochat_optimizers(w):
    rest = [x for name, x in w.items() if name.endswith("share") or name.startswith("head")]
    groups = [{"params": rest}, {"params": [w["tokens:embedding"]], "lr": 0.02}]
    matrices = [x for name, x in w.items() if name.endswith("_weight")]
    return [torch.optim.AdamW(groups, 0.004, (0.8, 0.95), 1e-4, 0), Muon(matrices)]


MODELS = {
    "gpt2": (gpt2, gpt2_optimizers, 1.0, []),
    "nanochat": (
        nanochat,
        nanochat_optimizers,
        None,
        [
            "block/attention.window={9 | 0}",
            "optimizer/tokens.learning_rate=0.02",
            "optimizer/matrices.learning_rate=0.005",
        ],
    ),
}


def options(settings):
    return [f"--set={setting}" for setting in settings]


def random_weights(trestle, model, settings):
    """Writes start.safetensors, with no weight at zero. Returns the weights without their axes of size 1."""
    trestle.run(
        "train",
        model,
        *options([*settings, "train_set.type=random", "train_set.samples=1"]),
        "--save",
        "shapes.safetensors",
    )
    random, start = np.random.default_rng(1), {}
    for name, values in load_file(trestle.folder / "shapes.safetensors").items():
        if name.count(":") == 1:
            frozen = name.endswith("gamma") and "nanochat" in str(model)
            start[name] = (
                np.ones_like(values) if frozen else random.normal(0, 0.2, values.shape).astype(np.float32)
            )
    save_file(start, trestle.folder / "start.safetensors")
    return {name: torch.tensor(values).double().squeeze().requires_grad_() for name, values in start.items()}


@pytest.mark.parametrize("name", MODELS)
def test_twenty_steps(trestle, source, engine, name, request):
    if engine in ("opencl", "reference"):
        request.getfixturevalue("slow")
    forward, make_optimizers, clip, changes = MODELS[name]
    model = source / f"Applications/Transformer/{name}.ini"
    settings = [*SMALL, *changes]
    w = random_weights(trestle, model, settings)
    random = np.random.default_rng(2)
    ids, labels = random.integers(0, VOCABULARY, (2, BATCH, LENGTH))
    # The first two sequences have 7 tokens that count, and they are batched apart from the others.
    labels[:2, 4:] = -100
    labels[0, 0] = 22
    np.save(trestle.folder / "x.npy", ids)
    np.save(trestle.folder / "y.npy", labels)
    for section in "train_set", "valid_set":
        settings += [
            f"{section}.{key}" for key in ("type=npy", "path=x.npy", "labels=y.npy", "shuffle=false")
        ]
    settings += ["loss.ignore_id=22", "optimizer.warmup_steps=4", f"model.epochs={STEPS}"]
    settings += ["model.batch_size=2", "model.accumulate_batches=3"]
    epochs = trestle.json(
        "train",
        model,
        *options(settings),
        "--engine",
        engine,
        "--weights",
        "start.safetensors",
        "--save",
        "end.safetensors",
    )

    def loss():
        targets = torch.tensor(np.where(labels == 22, -100, labels))
        return F.cross_entropy(forward(w, torch.tensor(ids)).flatten(0, 1), targets.flatten())

    optimizers = make_optimizers(w)
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(each, lambda step: min(1, (step + 1) / 4)) for each in optimizers
    ]
    assert len(epochs) == STEPS
    for epoch in epochs:
        for weight in w.values():
            weight.grad = None
        loss().backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(w.values(), clip)
        for each in optimizers + schedules:
            each.step()
        assert epoch["valid_loss"] == pytest.approx(loss().item(), rel=1e-4)
    end = load_file(trestle.folder / "end.safetensors")
    for key, weight in w.items():
        np.testing.assert_allclose(end[key].squeeze(), weight.detach(), atol=5e-5, err_msg=key)
    # The checkpoint has the groups, and their state.
    again = trestle.json(
        "train", "end.safetensors", "--resume", "--save", "end.safetensors", f"--set=model.epochs={STEPS + 1}"
    )
    assert [epoch["epoch"] for epoch in again] == [STEPS + 1]


def test_cross_attention_with_padding_and_swiglu(trestle, engine):
    (trestle.folder / "m.ini").write_text(
        f"""[model]\nloss=mse\ninput_layers=x,memory,lengths\n[optimizer]\ntype=sgd
        [x]\ntype=input\ninput_shape=6:{WIDTH}\n[memory]\ntype=input\ninput_shape=9:5\n[lengths]\ntype=input\ninput_shape=1
        [a]\ntype=transformer_attention\nnum_heads=4\nnum_kv_heads=1\nrotary=adjacent
        input_layers=x,lengths,memory\nextra_inputs=lengths,memory
        [f]\ntype=feed_forward\nunit=11\ngated=true\nhidden_activation=swish"""
    )
    w = random_weights(trestle, "m.ini", [])
    x, memory, lengths = (
        torch.randn(3, 6, WIDTH).double(),
        torch.randn(3, 9, 5).double(),
        torch.tensor([9, 1, 4]),
    )
    inputs = []
    for name, values in {"x": x, "memory": memory, "lengths": lengths}.items():
        np.save(trestle.folder / f"{name}.npy", values.numpy())
        inputs += ["--input", f"{name}.npy"]
    trestle.run(
        "predict", "m.ini", "--engine", engine, "--weights", "start.safetensors", *inputs, "--output", "y.npy"
    )
    q, k = rotated(heads(dense(w, "a:query", x)), False), rotated(heads(dense(w, "a:key", memory)), False)
    visible = (torch.arange(9) < lengths[:, None])[:, None, None]
    y = dense(
        w,
        "a:output",
        merged(
            F.scaled_dot_product_attention(q, k, heads(dense(w, "a:value", memory)), visible, enable_gqa=True)
        ),
    )
    y = dense(w, "f:down", F.silu(dense(w, "f:gate", y)) * dense(w, "f:up", y))
    np.testing.assert_allclose(np.load(trestle.folder / "y.npy").squeeze(), y.detach(), atol=1e-5)


@pytest.mark.parametrize(("name", "least", "most"), [("gpt2", 124e6, 125e6), ("nanochat", 2.15e9, 2.25e9)])
def test_the_full_models_have_their_sizes(trestle, source, name, least, most):
    (summary,) = trestle.json("summary", source / f"Applications/Transformer/{name}.ini")
    assert least < summary["parameters"] < most


def test_memory_on_the_cpu_grows_with_the_length_and_not_its_square(trestle, source):
    def planned(length):
        settings = [*SMALL, f"tokens.input_shape={length}"]
        return trestle.json("summary", source / "Applications/Transformer/gpt2.ini", *options(settings))[0][
            "memory_bytes"
        ]

    assert planned(4096) < 4.2 * planned(1024)


@pytest.mark.parametrize("name", MODELS)
def test_recomputing_saves_memory_and_changes_no_loss(trestle, source, engine, name, request):
    if engine in ("opencl", "reference"):
        request.getfixturevalue("slow")
    settings = [*SMALL, "model.batch_size=8", "model.deterministic=true", "model.epochs=3"]
    settings += ["train_set.type=random", "train_set.samples=8"]
    memory, losses = [], []
    for recompute in "false", "true":
        model = source / f"Applications/Transformer/{name}.ini"
        arguments = [model, "--engine", engine, *options([*settings, f"model.recompute={recompute}"])]
        # Large enough that a library's workspaces, which vary with the card, do not count.
        large = options(["block.repeat=8", "model.batch_size=64"])
        memory.append(trestle.json("summary", *arguments, *large)[0]["memory_bytes"])
        losses.append([epoch["loss"] for epoch in trestle.json("train", *arguments)])
    assert len(set(losses[0])) == 3
    assert losses[1] == losses[0]
    # The other engines hold the scores of attention, which one block needs all the same.
    assert memory[1] < (0.6 if engine in ("cpu", "cuda") else 0.8) * memory[0]


def test_a_head_in_chunks_learns_what_a_whole_one_does(trestle):
    """Alone, each half of the batch has too few logits to be taken in chunks."""
    (trestle.folder / "m.ini").write_text(
        """[optimizer]\ntype=sgd\nlearning_rate=100\n[train_set]\ntype=random\nsamples=6\nshuffle=false
        [tokens]\ntype=embedding\ninput_shape=700\nin_dim=9001\nout_dim=8\nweight_std=1
        [head]\ntype=token_head\nunit=9001\nshared_from=tokens\nsoft_cap=4\n[loss]\ntype=cross_tokens"""
    )
    losses, tables = [], []
    for batches in 1, 2:
        settings = [
            f"model.batch_size={6 // batches}",
            f"model.accumulate_batches={batches}",
            "model.epochs=2",
        ]
        epochs = trestle.json("train", "m.ini", *options(settings), "--save", "w.safetensors")
        losses.append([epoch["loss"] for epoch in epochs])
        tables.append(load_file(trestle.folder / "w.safetensors")["tokens:embedding"])
    assert losses[0][1] < losses[0][0] - 0.01
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    np.testing.assert_allclose(*tables, atol=1e-4)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("optimizer/matrices.weights=blok/*", ["[optimizer/matrices]", "matches no trained weight"]),
        ("optimizer/matrices.weights=*", ["is for matrices", "1:1:1:1"]),
        ("optimizer/tokens.warmup_steps=5", ["follows the schedule"]),
        ("optimizer.weights=*", ["only a group"]),
        ("block.repeat=many", ["block.repeat=many", "whole number"]),
        ("block.repeat=99999", ["more than 100000 layers"]),
        ("block.unit=3", ["only repeat and input_layers"]),
        ("block/late.type=identity", ["straight after"]),
        ("block/1/mlp.unit=8", ["one copy of [block/mlp]"]),
        ("block/attention.head_dim=5", ["rotary", "must be even"]),
        ("block/mlp.unit={4 | 8", ["closing brace"]),
        ("block/attention.num_kv_heads=3", ["must divide num_heads"]),
        ("head.shared_from=norm", ["another type"]),
    ],
)
def test_mistakes_are_named(trestle, source, setting, words):
    model = source / "Applications/Transformer/nanochat.ini"
    result = trestle.run("bench", model, *options([*SMALL, setting]), status=2)
    for word in words:
        assert word in result.stderr
