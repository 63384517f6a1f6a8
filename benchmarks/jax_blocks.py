"""A transformer's layers in JAX. Activations stay in the type of the products, and norms work in fp32."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from networks import NORMS, Layer

Weights = dict[str, jax.Array]
TYPES = {*NORMS, "position_embedding", "transformer_attention", "feed_forward", "token_head"}


def weight_shapes(layer: Layer, width: int) -> dict[str, tuple[int, ...]]:
    def dense(**shapes: tuple[int, int]) -> dict[str, tuple[int, ...]]:
        biases = {f"{name}_bias": shape[1:] for name, shape in shapes.items() if layer.bias}
        return {**shapes, **biases}

    keys = width // layer.heads * layer.groups
    separate = dense(query=(width, width), key=(width, keys), value=(width, keys))
    projections = dense(qkv=(width, width + 2 * keys)) if layer.joined else separate
    shapes: dict[str, dict[str, tuple[int, ...]]] = {
        "layer_normalization": {"scale": (width,), "b": (width,)},
        "rmsnorm": {"scale": (width,)},
        "position_embedding": {"w": layer.shape[1:]},
        "transformer_attention": projections | dense(output=(width, width)),
        "feed_forward": dense(up=(width, 4 * width), down=(4 * width, width)),
        "token_head": {} if layer.tied_to else {"w": (layer.shape[2], width)},
    }
    return shapes[layer.type]


def dense(w: Weights, name: str, x: jax.Array) -> jax.Array:
    y = x @ w[name]
    return y + w[f"{name}_bias"] if f"{name}_bias" in w else y


def unit_square(x: jax.Array, epsilon: float) -> jax.Array:
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)


def attend(layer: Layer, w: Weights, x: jax.Array, device: str) -> jax.Array:
    _, rows, width = layer.shape
    size = width // layer.heads

    def prepared(part: jax.Array) -> jax.Array:
        y = part.astype(jnp.float32)
        if layer.rotary:
            angles = np.arange(rows)[:, None, None] / 10000 ** (np.arange(0, size, 2) / size)
            (a, b), cos, sin = jnp.split(y, 2, -1), np.cos(angles), np.sin(angles)
            y = jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)
        return (unit_square(y, 1e-6) if layer.qk_norm else y).astype(part.dtype)

    if layer.joined:
        parts = jnp.split(dense(w, "qkv", x), [width, width + layer.groups * size], -1)
    else:
        parts = [dense(w, name, x) for name in ("query", "key", "value")]
    q, k, v = (part.reshape(len(x), rows, -1, size) for part in parts)
    kernel = "cudnn" if device == "cuda" else "xla"
    y = jax.nn.dot_product_attention(prepared(q), prepared(k), v, is_causal=True, implementation=kernel)
    return dense(w, "output", y.reshape(x.shape))


def apply(layer: Layer, w: Weights, x: jax.Array, device: str) -> jax.Array:
    if layer.type in NORMS:
        wide = x.astype(jnp.float32)
        centred = wide - wide.mean(-1, keepdims=True) if "b" in w else wide
        return (unit_square(centred, layer.epsilon) * w["scale"] + w.get("b", 0)).astype(x.dtype)
    if layer.type == "position_embedding":
        return x + w["w"]
    if layer.type == "transformer_attention":
        return attend(layer, w, x, device)
    if layer.type == "feed_forward":
        activate = {"tanh_gelu": jax.nn.gelu, "squared_relu": lambda x: jnp.square(jax.nn.relu(x))}
        return dense(w, "down", activate[layer.hidden_activation](dense(w, "up", x)))
    logits = x.reshape(-1, x.shape[-1]) @ w["w"].T
    return layer.soft_cap * jnp.tanh(logits / layer.soft_cap) if layer.soft_cap else logits
