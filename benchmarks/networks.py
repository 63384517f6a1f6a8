"""Reads a benchmark's INI file, so that every peer builds its network from the one description.

Only what the benchmarks use is understood. Any other type or key is refused, because ignoring it would time
a different network.
"""

import configparser
import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
SETTINGS = {"model", "optimizer", "learningratescheduler", "train_set", "valid_set", "test_set"}
RECURRENT = {"lstm", "gru"}
NORMS = {"layer_normalization", "rmsnorm"}

Pair = tuple[int, int]


@dataclass
class Layer:
    name: str
    type: str
    inputs: list[str]
    shape: tuple[int, int, int]  # Of the output: C, H, W.
    activation: str = ""
    window: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    groups: int = 1
    bias: bool = True
    ids: int = 0  # An embedding's rows; also set on the input that feeds it.
    sequences: bool = False
    # Of a transformer's layers.
    epsilon: float = 0
    heads: int = 1  # `groups` is then how many have keys and values.
    joined: bool = True
    rotary: bool = False
    qk_norm: bool = False
    hidden_activation: str = ""
    tied_to: str = ""
    soft_cap: float = 0


@dataclass
class Network:
    layers: dict[str, Layer]  # The last gives the logits: its softmax or sigmoid is in `head`.
    head: str  # softmax or sigmoid under cross-entropy; empty under mean squared error.
    batch: int

    def inputs(self) -> list[Layer]:
        return [layer for layer in self.layers.values() if layer.type == "input"]

    def output(self) -> Layer:
        return next(reversed(self.layers.values()))

    def source(self, layer: Layer) -> Layer:
        return self.layers[layer.inputs[0]]

    def has(self, *types: str) -> bool:
        return any(layer.type in types for layer in self.layers.values())

    def is_transformer(self) -> bool:
        """It then has a label for each row of its output."""
        return self.has("token_head")

    def values_per_sample(self) -> int:
        return sum(math.prod(layer.shape) for layer in self.layers.values())

    def folded(self) -> "Network":
        """For inference: each batch norm becomes the bias of the convolution before it."""
        layers: dict[str, Layer] = {}
        for name, layer in self.layers.items():
            if layer.type == "batch_normalization":
                conv = layers.pop(layer.inputs[0])
                layer = dataclasses.replace(conv, name=name, bias=True, activation=layer.activation)
            layers[name] = layer
        return Network(layers, self.head, self.batch)


def pair(text: str, height: int) -> Pair:
    """A single number is a 1-D convolution's, which is run as a 2-D one of the given height."""
    numbers = [height, *map(int, text.split(","))]
    return numbers[-2], numbers[-1]


def slide(layer: Layer, keys: dict[str, str], size_key: str, channels: int) -> None:
    layer.window = pair(keys.pop(size_key), 1)
    layer.stride = pair(keys.pop("stride", "1"), 1)
    layer.padding = pair(keys.pop("padding", "0"), 0)
    height, width = (
        (layer.shape[1 + i] + 2 * layer.padding[i] - layer.window[i]) // layer.stride[i] + 1 for i in (0, 1)
    )
    layer.shape = (channels, height, width)


def read_transformer_layer(layer: Layer, keys: dict[str, str]) -> bool:
    """Returns False for a layer of another kind."""
    if layer.type in NORMS and keys.pop("axis", "3") == "3":
        layer.epsilon = float(keys.pop("epsilon"))
    elif layer.type == "transformer_attention":
        layer.heads = int(keys.pop("num_heads"))
        layer.groups = int(keys.pop("num_kv_heads", layer.heads))
        layer.joined = keys.pop("joined_weights", "true") == "true"
        layer.qk_norm = keys.pop("qk_norm", "false") == "true"
        layer.rotary = keys.get("rotary") == "halves" and bool(keys.pop("rotary"))
        layer.bias = keys.pop("disable_bias", "false") == "false"
    elif layer.type == "feed_forward":
        layer.hidden_activation = keys.pop("hidden_activation")
        layer.bias = keys.pop("disable_bias", "false") == "false"
    elif layer.type == "token_head":
        layer.shape = (1, layer.shape[1], int(keys.pop("unit")))
        layer.tied_to, layer.soft_cap = keys.pop("shared_from", ""), float(keys.pop("soft_cap", "0"))
    else:
        return layer.type == "position_embedding"
    return True


def read_layer(name: str, keys: dict[str, str], earlier: dict[str, Layer]) -> Layer:
    """Takes what it understands out of `keys`."""
    kind = keys.pop("type")
    keys.pop("weight_std", None)  # It does not change the work.
    if kind == "input":
        c, h, w = map(int, keys.pop("input_shape").split(":"))
        return Layer(name, kind, [], (c, h, w))
    inputs = keys.pop("input_layers", next(reversed(earlier))).replace(",", " ").split()
    c, h, w = earlier[inputs[0]].shape
    layer = Layer(name, kind, inputs, (c, h, w), keys.pop("activation", ""))
    if kind in ("conv1d", "conv2d"):
        layer.type, layer.groups = "conv", int(keys.pop("groups", "1"))
        layer.bias = keys.pop("disable_bias", "false") == "false"
        slide(layer, keys, "kernel_size", int(keys.pop("filters")))
    elif kind == "pooling2d":
        layer.type = keys.pop("pooling")
        if layer.type == "global_average":
            layer.shape = (c, 1, 1)
        else:
            slide(layer, keys, "pool_size", c)
    elif kind == "batch_normalization":
        del keys["epsilon"], keys["momentum"]  # Their values do not change the work.
    elif kind == "fully_connected":
        layer.shape = (c, h, int(keys.pop("unit")))
    elif kind in RECURRENT:
        layer.sequences = keys.pop("return_sequences", "false") == "true"
        layer.shape = (1, h if layer.sequences else 1, int(keys.pop("unit")))
    elif kind == "embedding":
        layer.ids = earlier[inputs[0]].ids = int(keys.pop("in_dim"))
        layer.shape = (1, w, int(keys.pop("out_dim")))
    elif kind == "flatten":
        layer.shape = (1, 1, c * h * w)
    elif kind == "concat" and keys.pop("axis") == "3":
        layer.shape = (c, h, sum(earlier[each].shape[2] for each in inputs))
    elif kind != "addition" and not read_transformer_layer(layer, keys):
        raise ValueError(f"[{name}] is a {kind}, which the peers do not build")
    return layer


def path_of(name: str) -> Path:
    return HERE / "ini" / f"{name}.ini"


def sections(file: configparser.ConfigParser) -> Iterator[tuple[str, dict[str, str]]]:
    """Each layer's name and keys, with repeated blocks written out and implicit inputs added."""
    last = ""
    for section in file.sections():
        keys = dict(file[section])
        if "input_shape" in keys and keys["type"] != "input":
            yield "in", {"type": "input", "input_shape": keys.pop("input_shape")}
        if "repeat" in keys:
            members = [name for name in file.sections() if name.startswith(f"{section}/")]
            for number in range(int(keys["repeat"])):
                names = {section: last} | {name: name.replace("/", f"/{number}/") for name in members}
                for member in members:
                    last, keys = names[member], dict(file[member])
                    if "input_layers" in keys:
                        keys["input_layers"] = " ".join(
                            names[each] for each in keys["input_layers"].split(", ")
                        )
                    yield last, keys
        elif section.lower() not in SETTINGS and "/" not in section:
            last = section
            yield last, keys


def read(path: Path) -> Network:
    file = configparser.ConfigParser()
    file.read_string(path.read_text())
    network = Network({}, "", int(file["Model"]["batch_size"]))
    for name, keys in sections(file):
        if keys == {"type": "cross_tokens"}:
            network.head = "softmax"
            continue
        network.layers[name] = read_layer(name, keys, network.layers)
        if keys:
            raise ValueError(f"{path}: the peers do not know {', '.join(keys)} in [{name}]")
    if file["Model"].get("loss") == "cross":
        network.head, network.output().activation = network.output().activation, ""
    return network
