"""Ten training steps against the same maths in float64 PyTorch: every loss, then every weight and output."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.numpy import load_file, save_file

STEPS = 10
BATCH = 12


@dataclass
class Run:
    layers: str
    inputs: list
    labels: list
    forward: Callable  # (weights, inputs, training) -> one tensor per label, before any softmax or sigmoid
    losses: list
    optimizer: Callable = lambda weights: torch.optim.Adam(weights, eps=1e-3)
    rate: Callable = lambda step: 0.01
    settings: str = "[optimizer] type=adam torch_ref=true epsilon=1e-3 learning_rate=0.01"
    clip: float = 0
    batch: int = BATCH  # Ours; PyTorch always takes all the samples at once.
    decay: dict = field(default_factory=dict)
    l2: dict = field(default_factory=dict)


def dense(w, name, x):
    return x @ w[f"{name}:weight"][0, 0] + w[f"{name}:bias"]


def conv(w, name, x, **options):
    return F.conv2d(x, w[f"{name}:filter"], **options) + w.get(f"{name}:bias", 0)


def normalize(w, name, x, axes, training=None, momentum=0.99):
    mean, variance = x.mean(axes, keepdim=True), x.var(axes, keepdim=True, unbiased=False)
    if training:
        for key, value in ("moving_mean", mean), ("moving_variance", variance):
            w[f"{name}:{key}"].lerp_(value.detach(), 1 - momentum)
    elif training is not None:
        mean, variance = w[f"{name}:moving_mean"], w[f"{name}:moving_variance"]
    return (x - mean) / (variance + 1e-3).sqrt() * w[f"{name}:gamma"] + w[f"{name}:beta"]


def flat(x):
    return x.reshape(len(x), 1, 1, -1)


LOSSES = {
    "softmax": (lambda x, t: -(t * x.log_softmax(-1)).sum() / len(x), lambda x: x.softmax(-1)),
    "sigmoid": (F.binary_cross_entropy_with_logits, torch.sigmoid),
    "mse": (F.mse_loss, lambda x: x),
    "huber": (lambda x, t: F.huber_loss(x, t, delta=0.4), lambda x: x),
    "smoothed": (
        lambda x, t: F.cross_entropy(
            x[:, 0, 0], t[:, 0, 0], torch.tensor([1, 3, 0.5]).double(), label_smoothing=0.2
        ),
        lambda x: x.softmax(-1),
    ),
}

ACTIVATIONS = {
    "relu": F.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "leaky_relu": F.leaky_relu,
    "softmax": lambda x: x.softmax(-1),
    "swish": F.silu,
    "gelu": F.gelu,
    "tanh_gelu": lambda x: F.gelu(x, approximate="tanh"),
    "sigmoid_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "softplus": F.softplus,
    "elu": F.elu,
    "selu": F.selu,
    "mish": F.mish,
}


def perceptron(**changes):
    layers = """[model] loss=cross
        [a] type=fully_connected input_shape=7 unit=9 activation=tanh
        [b] type=fully_connected unit=4 activation=softmax"""
    return Run(
        layers,
        [(1, 1, 7)],
        [(1, 1, 4)],
        lambda w, x, _: [dense(w, "b", dense(w, "a", x[0]).tanh())],
        ["softmax"],
        **changes,
    )


def scheduled(keys, rate):
    return perceptron(
        settings=f"[optimizer] type=sgd [learningratescheduler] {keys}", optimizer=torch.optim.SGD, rate=rate
    )


def convolutional(w, x, training):
    stem = F.relu(conv(w, "stem", F.pad(x[0], (0, 1, 0, 1)), stride=2))
    branch = normalize(w, "bn", conv(w, "wide", stem, padding=2, dilation=2), (0, 2, 3), training, 0.9)
    total = F.relu(branch + stem)
    pools = F.max_pool2d(total, 3, 2, 1), F.avg_pool2d(total, 3, 2, 1, count_include_pad=False)
    joined = torch.cat(pools, 1)
    both = torch.cat([joined.amax((2, 3), keepdim=True), joined.mean((2, 3), keepdim=True)], 3)
    return [dense(w, "out", flat(both))]


def normalized(w, x, training):
    y = normalize(w, "bn", dense(w, "a", x[0]).tanh(), (0, 1, 2), training)
    y = normalize(w, "ln", y.reshape(-1, 2, 3, 4), (1, 3))
    return [F.rms_norm(y, [4], w["rms:gamma"].flatten(), 1e-2)]


def twins(w, x, _):
    joined = torch.cat([dense(w, "left", x[0]).tanh(), dense(w, "left", x[1]).tanh()], 3)
    return [dense(w, "same", joined), dense(w, "size", joined)]


def activations(w, x, _):
    return [torch.cat([function(dense(w, name, x[0])) for name, function in ACTIVATIONS.items()], 3)]


class NntrainerAdam(torch.optim.Adam):
    """Epsilon is added before the second moment's bias correction, which is a larger epsilon after it."""

    def step(self):
        self.count = getattr(self, "count", 0) + 1
        self.param_groups[0]["eps"] = 1e-3 / math.sqrt(1 - 0.99**self.count)
        super().step()


RUNS = {
    "convolutional": Run(
        """[model] loss=cross seed=1
        [stem] type=conv2d input_shape=3:10:12 filters=8 kernel_size=3,3 stride=2,2 padding=same
            activation=relu
        [wide] type=conv2d filters=8 kernel_size=3,3 dilation=2,2 padding=2 disable_bias=true
        [bn] type=batch_normalization momentum=0.9
        [sum] type=addition input_layers=bn,stem activation=relu
        [max] type=pooling2d pooling=max pool_size=3,3 stride=2,2 padding=1,1
        [mean] type=pooling2d pooling=average pool_size=3,3 stride=2,2 padding=1,1 input_layers=sum
        [cat] type=concat axis=1 input_layers=max,mean
        [top] type=pooling2d pooling=global_max
        [all] type=pooling2d pooling=global_average input_layers=cat
        [both] type=concat input_layers=top,all flatten=true
        [out] type=fully_connected unit=5 activation=softmax""",
        [(3, 10, 12)],
        [(1, 1, 5)],
        convolutional,
        ["softmax"],
    ),
    "normalized": Run(
        """[a] type=fully_connected input_shape=1:2:5 unit=12 activation=tanh
        [bn] type=batch_normalization
        [cube] type=reshape target_shape=2:3:4
        [ln] type=layer_normalization axis=1,3 gamma_initializer=he_normal
        [rms] type=rmsnorm epsilon=0.01
        [loss] type=mse""",
        [(1, 2, 5)],
        [(2, 3, 4)],
        normalized,
        ["mse"],
    ),
    "shared_weights_and_two_losses": Run(
        """[model] input_layers=left,right label_layers=same_loss,size_loss
        [left] type=fully_connected input_shape=4 unit=6 activation=tanh
        [right] type=fully_connected input_shape=4 unit=6 activation=tanh shared_from=left
        [cat] type=concat axis=3 input_layers=left,right
        [same] type=fully_connected unit=2 [same_loss] type=cross_sigmoid
        [size] type=fully_connected unit=3 input_layers=cat [size_loss] type=mse""",
        [(1, 1, 4), (1, 1, 4)],
        [(1, 1, 2), (1, 1, 3)],
        twins,
        ["sigmoid", "mse"],
    ),
    "activations": Run(
        "[model] loss=mse [in] type=input input_shape=5 "
        + " ".join(
            f"[{name}] type=fully_connected unit=3 activation={name} input_layers=in" for name in ACTIVATIONS
        )
        + f" [cat] type=concat axis=3 input_layers={','.join(ACTIVATIONS)}",
        [(1, 1, 5)],
        [(1, 1, 3 * len(ACTIVATIONS))],
        activations,
        ["mse"],
    ),
    "adam": perceptron(
        settings="[optimizer] type=adam learning_rate=0.01 beta1=0.8 beta2=0.99 epsilon=1e-3",
        optimizer=lambda weights: NntrainerAdam(weights, betas=(0.8, 0.99)),
    ),
    "adamw": perceptron(
        settings="""[optimizer] type=adamw learning_rate=0.01 weight_decay=0.3 beta2=0.99 epsilon=1e-3
            [a] weight_decay=5""",
        optimizer=lambda weights: NntrainerAdam(
            weights, betas=(0.9, 0.99), weight_decay=0.3, decoupled_weight_decay=True
        ),
    ),
    "momentum_clipping_and_decay": perceptron(
        settings="""[optimizer] type=sgd learning_rate=0.1 momentum=0.9 [model] clip_grad_by_norm=0.4
            [a] weight_decay=0.1 bias_decay=0.2
            [b] weight_regularizer=l2norm weight_regularizer_constant=0.05""",
        optimizer=lambda weights: torch.optim.SGD(weights, momentum=0.9),
        rate=lambda step: 0.1,
        clip=0.4,
        decay={"a:weight": 0.1, "a:bias": 0.2},
        l2={"b:weight": 0.05},
    ),
    "rmsprop_with_warm_up": perceptron(
        settings="[optimizer] type=rmsprop learning_rate=0.01 rho=0.8 epsilon=1e-3 warmup_steps=4",
        optimizer=lambda weights: torch.optim.RMSprop(weights, alpha=0.8, eps=1e-3),
        rate=lambda i: 0.01 * min(1, (i + 1) / 4),
    ),
    "adagrad": perceptron(
        settings="[optimizer] type=adagrad epsilon=1e-3",
        optimizer=lambda weights: torch.optim.Adagrad(weights, eps=1e-3),
    ),
    "huber_and_weighted_smoothed_classes": Run(
        """[model] label_layers=huber,classes [in] type=input input_shape=4
        [a] type=fully_connected unit=2 [huber] type=huber delta=0.4
        [b] type=fully_connected unit=3 input_layers=in
        [classes] type=cross_softmax label_smoothing=0.2 class_weights=1,3,0.5""",
        [(1, 1, 4)],
        [(1, 1, 2), (1, 1, 3)],
        lambda w, x, _: [dense(w, "a", x[0]), dense(w, "b", x[0])],
        ["huber", "smoothed"],
    ),
    "accumulated": perceptron(
        settings="""[optimizer] type=adam torch_ref=true epsilon=1e-3 learning_rate=0.01 warmup_steps=3
            [model] accumulate_batches=3 clip_grad_by_norm=0.4""",
        rate=lambda i: 0.01 * min(1, (i + 1) / 3),
        clip=0.4,
        batch=5,
    ),
    "constant": scheduled("type=constant learning_rate=0.2", lambda i: 0.2),
    "exponential": scheduled(
        "type=exponential learning_rate=0.5 decay_rate=0.5 decay_steps=4", lambda i: 0.5 * 0.5 ** (i / 4)
    ),
    "step": scheduled(
        "type=step learning_rate=0.5,0.2,0.05 iteration=2,6",
        lambda i: 0.5 if i <= 2 else 0.2 if i <= 6 else 0.05,
    ),
    "cosine": scheduled(
        "type=cosine max_learning_rate=0.5 min_learning_rate=0.1 decay_steps=6",
        lambda i: 0.1 + 0.2 * (1 + math.cos(math.pi * (i % 6) / 6)),
    ),
    "linear": scheduled(
        "type=linear max_learning_rate=0.5 min_learning_rate=0.1 decay_steps=6",
        lambda i: max(0.1, 0.5 - 0.4 * i / 6),
    ),
}


def train_in_pytorch(run, w, inputs, labels):
    trained = {name: weight.requires_grad_() for name, weight in w.items() if "moving" not in name}
    optimizer = run.optimizer(trained.values())
    for step in range(STEPS):
        optimizer.zero_grad()
        outputs = run.forward(w, inputs, True)
        loss = sum(LOSSES[kind][0](x, t) for kind, x, t in zip(run.losses, outputs, labels, strict=True))
        loss.backward()
        yield loss.item() + sum(0.5 * c * w[name].square().sum().item() for name, c in run.l2.items())
        if run.clip:
            torch.nn.utils.clip_grad_norm_(trained.values(), run.clip)
        for name, pull in (run.decay | run.l2).items():
            w[name].grad += pull * w[name].detach()
        optimizer.param_groups[0]["lr"] = run.rate(step)
        optimizer.step()


def save_arrays(folder, prefix, arrays):
    for number, array in enumerate(arrays):
        np.save(folder / f"{prefix}{number}.npy", array)
    return [f"{prefix}{number}.npy" for number in range(len(arrays))]


@pytest.mark.parametrize("name", RUNS)
def test_ten_steps_match_pytorch(trestle, engine, name):
    run, folder, random = RUNS[name], trestle.folder, np.random.default_rng(0)
    inputs = [random.standard_normal((BATCH, *shape), np.float32) for shape in run.inputs]
    labels = [
        np.eye(shape[-1], dtype=np.float32)[random.integers(shape[-1], size=(BATCH, *shape[:2]))]
        for shape in run.labels
    ]
    input_files, label_files = save_arrays(folder, "x", inputs), save_arrays(folder, "t", labels)
    data = f"[train_set] type=npy path={','.join(input_files)} labels={','.join(label_files)}"
    (folder / "m.ini").write_text(
        "\n".join(f"{run.layers} {run.settings} {data} [model] batch_size={run.batch}".split())
    )

    # One epoch is one step. A run at rate 0 saves the first weights; only moving statistics change in it.
    (folder / "still.ini").write_text(
        "\n".join(f"{run.layers} {data} [optimizer] type=sgd learning_rate=0".split())
    )
    trestle.run("train", "still.ini", "--save", "start.safetensors")
    epochs = trestle.json(
        "train",
        "m.ini",
        "--engine",
        engine,
        "--set",
        f"model.epochs={STEPS}",
        "--weights",
        "start.safetensors",
        "--save",
        "end.safetensors",
    )

    w = {key: torch.tensor(value).double() for key, value in load_file(folder / "start.safetensors").items()}
    inputs, labels = ([torch.tensor(array).double() for array in arrays] for arrays in (inputs, labels))
    np.testing.assert_allclose(
        [epoch["loss"] for epoch in epochs], list(train_in_pytorch(run, w, inputs, labels)), rtol=2e-5
    )
    ours = load_file(folder / "end.safetensors")
    for key, expected in w.items():
        np.testing.assert_allclose(ours[key], expected.detach(), atol=2e-5, err_msg=key)

    files = [f"--input={file}" for file in input_files] + [f"--output=y{i}.npy" for i in range(len(labels))]
    trestle.run("predict", "end.safetensors", "--engine", engine, *files)
    for i, (kind, x) in enumerate(zip(run.losses, run.forward(w, inputs, False), strict=True)):
        np.testing.assert_allclose(np.load(folder / f"y{i}.npy"), LOSSES[kind][1](x).detach(), atol=1e-4)


class Regression:
    """A small network with its data in the command's folder, and the same in PyTorch."""

    def __init__(self, trestle, engine, settings):
        self.trestle, self.engine, random = trestle, engine, np.random.default_rng(0)
        arrays = [random.standard_normal((BATCH, size), np.float32) for size in (7, 2, 7, 2)]
        x, t, valid_x, valid_t = save_arrays(trestle.folder, "a", arrays)
        self.x, self.t, self.valid_x, self.valid_t = map(torch.tensor, arrays)
        self.w = {
            f"{name}:weight": torch.tensor(random.standard_normal(shape, np.float32), requires_grad=True)
            for name, shape in (("a", (7, 9)), ("b", (9, 2)))
        }
        save_file(
            {key: w.detach().numpy() for key, w in self.w.items()}, trestle.folder / "start.safetensors"
        )
        text = f"""[a] type=fully_connected input_shape=7 unit=9 activation=tanh disable_bias=true
            [b] type=fully_connected unit=2 disable_bias=true [model] loss=mse batch_size={BATCH} {settings}
            [train_set] type=npy path={x} labels={t} [valid_set] type=npy path={valid_x} labels={valid_t}"""
        (trestle.folder / "m.ini").write_text("\n".join(text.split()))

    def loss(self, x, t):
        return F.mse_loss(((x @ self.w["a:weight"]).tanh() @ self.w["b:weight"]).float(), t)

    def train(self):
        files = "--weights=start.safetensors", "--save=end.safetensors"
        return self.trestle.json("train", "m.ini", "--engine", self.engine, *files)

    def check_weights(self, tolerance):
        ours = load_file(self.trestle.folder / "end.safetensors")
        for key, expected in self.w.items():
            np.testing.assert_allclose(ours[key][0, 0], expected.detach(), atol=tolerance, err_msg=key)
        return ours


def test_fp16_matches_autocast_with_a_grad_scaler(trestle, engine):
    run = Regression(
        trestle,
        engine,
        """epochs=20 precision=fp16 loss_scale=262144 loss_scale_steps=4 clip_grad_by_norm=1
        [optimizer] type=adam torch_ref=true epsilon=1e-3 learning_rate=0.01""",
    )
    optimizer = torch.optim.Adam(run.w.values(), lr=0.01, eps=1e-3)
    scaler = torch.amp.GradScaler("cpu", init_scale=262144, growth_interval=4)
    skipped = 0
    for epoch in run.train():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = run.loss(run.x, run.t)
        assert epoch["loss"] == pytest.approx(loss.item(), rel=3e-3)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        skipped += not torch.nn.utils.clip_grad_norm_(run.w.values(), 1).isfinite()
        scaler.step(optimizer)
        scaler.update()
    ours = run.check_weights(2e-3)
    assert ours["run:loss_scale:value"] == scaler.get_scale()
    assert ours["run:loss_scale:skipped_steps"] == skipped > 3


def test_plateau_matches_reduce_lr_on_plateau(trestle, engine):
    run = Regression(
        trestle,
        engine,
        """epochs=30 [optimizer] type=sgd [learningratescheduler] type=plateau learning_rate=0.1
        decay_rate=0.6 patience=2 threshold=0.05 min_learning_rate=0.02""",
    )
    optimizer = torch.optim.SGD(run.w.values(), lr=0.1)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=0.6, patience=2, threshold=0.05, min_lr=0.02
    )
    for epoch in run.train():
        assert epoch["learning_rate"] == pytest.approx(optimizer.param_groups[0]["lr"])
        optimizer.zero_grad()
        run.loss(run.x, run.t).backward()
        optimizer.step()
        plateau.step(run.loss(run.valid_x, run.valid_t).item())
    assert epoch["learning_rate"] == pytest.approx(0.02)
    run.check_weights(2e-5)
