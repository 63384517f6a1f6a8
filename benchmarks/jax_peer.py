"""A worker that builds a network in JAX and prepares its step, compiled whole and with its state donated.

Images are channels-last. Where steps are short, ten are compiled into one call, so that dispatch from Python
does not count.
"""

import gc
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_blocks
import worker
from networks import RECURRENT, Layer, Network
from tables import Row

Tree = Any
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "": lambda x: x,
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "softmax": jax.nn.softmax,
}


def weight_shapes(layer: Layer, source: Layer) -> dict[str, tuple[int, ...]]:
    channels, _, width = source.shape
    filters, _, units = layer.shape
    if layer.type in jax_blocks.TYPES:
        return jax_blocks.weight_shapes(layer, width)
    if layer.type == "conv":
        kernel = (*layer.window, channels // layer.groups, filters)
        return {"w": kernel, "b": (filters,)} if layer.bias else {"w": kernel}
    if layer.type in RECURRENT:
        gates = units * (4 if layer.type == "lstm" else 3)
        return {"w": (width, gates), "b": (gates,), "u": (units, gates), "c": (gates,)}
    shapes: dict[str, dict[str, tuple[int, ...]]] = {
        "batch_normalization": {"scale": (channels,), "b": (channels,)},
        "fully_connected": {"w": (width, units), "b": (units,)},
        "embedding": {"w": (layer.ids, units)},
    }
    return shapes.get(layer.type, {})


def first_weights(network: Network, random: np.random.Generator) -> Tree:
    def start(key: str, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 1:
            return np.full(shape, key == "scale", np.float32)
        return (random.random(shape, np.float32) - 0.5) * math.sqrt(12 / math.prod(shape[:-1]))

    return {
        name: {key: start(key, shape) for key, shape in weight_shapes(layer, network.source(layer)).items()}
        for name, layer in network.layers.items()
        if layer.inputs
    }


def recur(layer: Layer, w: Tree, x: jax.Array, most_unrolled: int) -> jax.Array:
    def lstm(state: Tree, projected: jax.Array) -> Tree:
        i, f, g, o = jnp.split(projected + state[0] @ w["u"] + w["c"], 4, -1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    def gru(state: Tree, projected: jax.Array) -> Tree:
        (xz, xr, xn), (hz, hr, hn) = jnp.split(projected, 3, -1), jnp.split(state[0] @ w["u"] + w["c"], 3, -1)
        z = jax.nn.sigmoid(xz + hz)
        h = z * state[0] + (1 - z) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)
        return (h,), h

    cell, states = (lstm, 2) if layer.type == "lstm" else (gru, 1)
    zeros = (jnp.zeros((len(x), layer.shape[2]), x.dtype),) * states
    unroll = max(count for count in range(1, most_unrolled + 1) if x.shape[1] % count == 0)
    last, outputs = lax.scan(cell, zeros, x.swapaxes(0, 1) @ w["w"] + w["b"], unroll=unroll)
    return outputs.swapaxes(0, 1) if layer.sequences else last[0]


def normalise(w: Tree, moving: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    wide = x.astype(jnp.float32)
    mean = wide.mean((0, 1, 2))
    variance = jnp.maximum(jnp.square(wide).mean((0, 1, 2)) - jnp.square(mean), 0)
    y = (wide - mean) * (lax.rsqrt(variance + 1e-5) * w["scale"]) + w["b"]
    return y.astype(x.dtype), 0.9 * moving + 0.1 * jnp.stack([mean, variance])


def apply(layer: Layer, w: Tree, inputs: list[jax.Array], device: str) -> jax.Array:
    if layer.type in jax_blocks.TYPES:
        return jax_blocks.apply(layer, w, inputs[0], device)
    x, padding = inputs[0], [(size, size) for size in layer.padding]
    pool = (1, *layer.window, 1), (1, *layer.stride, 1), [(0, 0), *padding, (0, 0)]

    def convolve() -> jax.Array:
        layouts = ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(
            x, w["w"], layer.stride, padding, dimension_numbers=layouts, feature_group_count=layer.groups
        )
        return y + w["b"] if layer.bias else y

    functions: dict[str, Callable[[], jax.Array]] = {
        "conv": convolve,
        "max": lambda: lax.reduce_window(x, -jnp.inf, lax.max, *pool),
        "average": lambda: lax.reduce_window(x, 0.0, lax.add, *pool) / math.prod(layer.window),
        "global_average": lambda: x.mean((1, 2)),
        "fully_connected": lambda: x @ w["w"] + w["b"],
        "flatten": lambda: x.reshape(len(x), -1),
        "addition": lambda: x + inputs[1],
        "concat": lambda: jnp.concatenate(inputs, -1),
        # On a GPU each turn of a loop is a launch of its own. Unrolling it all takes minutes to compile.
        **dict.fromkeys(RECURRENT, lambda: recur(layer, w, x, 20 if device == "cuda" else 1)),
    }
    return functions[layer.type]()


def dtype_of(row: Row) -> Any:  # noqa: ANN401
    return jnp.bfloat16 if row.precision == "bf16" else jnp.float32


def forward(network: Network, row: Row, weights: Tree, moving: Tree, inputs: Tree) -> tuple[jax.Array, Tree]:
    values: dict[str, jax.Array] = {}
    moved, dtype = {}, dtype_of(row)
    for name, layer in network.layers.items():
        operands = [values[each] for each in layer.inputs]
        if layer.type == "input":
            y = inputs[name] if layer.ids else inputs[name].astype(dtype)
        elif layer.type == "embedding":
            y = weights[name]["w"][operands[0]].astype(dtype)
        elif layer.type == "batch_normalization":
            y, moved[name] = normalise(weights[name], moving[name], operands[0])
        else:
            own = {key: w.astype(dtype) for key, w in weights[layer.tied_to or name].items()}
            y = apply(layer, own, operands, row.device)
        values[name] = ACTIVATIONS[layer.activation](y)
    return y.astype(jnp.float32), moved


def train(network: Network, row: Row, state: Tree, batch: Tree) -> Tree:
    weights, moving, first, second, count = state
    inputs, labels = batch

    def loss(weights: Tree) -> Tree:
        y, moved = forward(network, row, weights, moving, inputs)
        if network.head == "softmax":
            each = jax.nn.logsumexp(y, -1) - jnp.take_along_axis(y, labels[:, None], -1)[:, 0]
        else:
            each = jax.nn.softplus(y) - y * labels if network.head else jnp.square(y - labels)
        return each.mean(), moved

    gradients, moving = jax.grad(loss, has_aux=True)(weights)
    count += 1
    first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, gradients)
    second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, gradients)
    rate = 1e-4 * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
    weights = jax.tree.map(lambda w, m, v: w - rate * m / (jnp.sqrt(v) + 1e-7), weights, first, second)
    return weights, moving, first, second, count


def random_batch(network: Network, batch: int, random: np.random.Generator) -> Tree:
    def make(layer: Layer) -> np.ndarray:
        if layer.ids:
            rows = layer.shape[2:] if network.is_transformer() else ()
            return random.integers(layer.ids, size=(batch, *rows), dtype=np.int32)
        c, h, w = layer.shape
        shape = (h, w, c) if network.has("conv") else [size for size in layer.shape if size > 1]
        return random.random((batch, *shape), np.float32)

    _, rows, width = network.output().shape
    if network.head == "softmax":
        labels = random.integers(width, size=batch * rows, dtype=np.int32)
    else:
        labels = random.random((batch, width), np.float32).round()
    return {layer.name: make(layer) for layer in network.inputs()}, labels


def prepare(network: Network, row: Row, mode: str) -> worker.Step:
    jax.devices()
    worker.enter("free")
    random = np.random.default_rng(0)
    small = len(network.layers) <= 12 and not network.has(*RECURRENT)
    steps = 10 if small and (row.device == "cuda" or row.batch == 1) else 1
    batches = [random_batch(network, row.batch, random) for _ in range(steps)]
    weights = first_weights(network, random)
    facts = {"version": jax.__version__, "parameters": sum(w.size for w in jax.tree.leaves(weights))}

    def train_all(state: Tree, batches: Tree) -> Tree:
        for batch in batches:
            state = train(network, row, state, batch)
        return state

    def predict_all(outputs: Tree, data: Tree) -> Tree:
        weights, batches = data
        outputs = []
        for inputs, _ in batches:
            # Otherwise the steps could overlap, or be merged into one larger batch.
            inputs, outputs = lax.optimization_barrier((inputs, outputs))
            outputs.append(ACTIVATIONS[network.head](forward(network, row, weights, {}, inputs)[0]))
        return outputs

    function: Callable[[Tree, Tree], Tree]
    state: Tree
    data: Tree
    if row.task == "inference":
        function, data = predict_all, (jax.tree.map(lambda w: w.astype(dtype_of(row)), weights), batches)
        state = [np.zeros((row.batch, network.output().shape[2]), np.float32) for _ in batches]
    else:
        function, data = train_all, batches
        moving = {
            name: np.ones((2, w["scale"].size), np.float32)
            for name, w in weights.items()
            if network.layers[name].type == "batch_normalization"
        }
        state = weights, moving, *(jax.tree.map(np.zeros_like, weights) for _ in range(2)), np.float32(0)
    with jax.default_matmul_precision("highest" if row.precision == "fp32" else "default"):
        lowered = jax.jit(function, donate_argnums=0, keep_unused=True).lower(state, data)

    worker.enter("shared")  # XLA times its candidates on the device as it compiles.
    compiled = lowered.compile()
    state, data = jax.device_put((state, data))

    def call() -> None:
        nonlocal state
        state = compiled(state, data)

    for _ in range(2):
        call()
    return worker.Step(call, facts, lambda: jax.tree.leaves(state)[0].block_until_ready(), steps)


def release() -> None:
    jax.clear_caches()
    gc.collect()


if __name__ == "__main__":
    worker.serve(prepare, release)
