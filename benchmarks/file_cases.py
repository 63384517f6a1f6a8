"""Each loader, importer and exporter as a command, with its twin as a user of Python writes it.

A case writes its files into the current folder.
"""

import gzip
import os
import struct
import subprocess
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import safetensors.torch
import torch
from PIL import Image
from torch import nn

import llama_shapes
import networks
import torch_peer

BATCH = 64
CORES = len(os.sched_getaffinity(0))
EXPORTED = "ours.onnx"
PREDICT = "--input x.npy --output y.npy"


@dataclass
class Job:
    command: str
    peer: str
    twin: Callable[[], object]


def write_ini(text: str) -> None:
    Path("m.ini").write_text("\n".join(text.split()))


def scoring(keys: str, shape: str, peer: str, batches: Callable[[], Iterable[Any]]) -> Job:
    """One pass of a linear classifier over a data set, which is mostly reading it."""
    write_ini(f"""[model] loss=cross batch_size={BATCH} [test_set] {keys}
        [in] type=input input_shape={shape} flatten=true
        [out] type=fully_connected unit=2 activation=softmax""")
    layer = nn.Linear(int(np.prod([int(size) for size in shape.split(":")])), 2)

    def twin() -> None:
        for batch in batches():
            x = torch.tensor(batch).flatten(1)
            nn.functional.cross_entropy(layer(x.float()), torch.zeros(len(x), dtype=torch.long))

    return Job("eval m.ini", peer, twin)


def in_batches(rows: Sequence[Any]) -> Iterable[Any]:
    return (rows[first : first + BATCH] for first in range(0, len(rows), BATCH))


def table(number_format: str, rows: int, columns: int, _: Path) -> Job:
    import pandas

    values = np.random.default_rng(0).normal(0, 60, (rows, columns + 1))
    values[:, -1] = np.arange(rows) % 2
    np.savetxt("all.csv", values, [number_format] * columns + ["%d"], ",")

    def read() -> Iterable[Any]:
        return in_batches(pandas.read_csv("all.csv", header=None, dtype=np.float32).to_numpy()[:, :-1])

    return scoring("type=csv path=all.csv", str(columns), "pandas", read)


def arrays(rows: int, columns: int, _: Path) -> Job:
    np.save("x.npy", np.random.default_rng(0).random((rows, columns), np.float32))
    np.save("y.npy", np.arange(rows) % 2)
    keys = "type=npy path=x.npy labels=y.npy"
    return scoring(keys, str(columns), "NumPy", lambda: in_batches(np.load("x.npy")))


def gzipped_idx(rows: int, _: Path) -> Job:
    pixels = np.random.default_rng(0).normal(0, 9, (rows, 900)).clip(0).astype(np.uint8)
    Path("x.gz").write_bytes(gzip.compress(struct.pack(">4I", 0x803, rows, 30, 30) + pixels.tobytes(), 1))
    Path("y.idx").write_bytes(struct.pack(">2I", 0x801, rows) + bytes(row % 2 for row in range(rows)))

    def read() -> Iterable[Any]:
        plain = gzip.decompress(Path("x.gz").read_bytes())
        return in_batches(np.frombuffer(plain, np.uint8, offset=16).reshape(rows, -1))

    return scoring("type=idx path=x.gz labels=y.idx", "1:30:30", "gzip", read)


def images(ending: str, count: int, stored: tuple[int, int], side: int, _: Path) -> Job:
    # Noise at several scales packs about as well as a photo does.
    random = np.random.default_rng(0)
    scales = (Image.fromarray(random.integers(256, size=(n, n, 3), dtype=np.uint8)) for n in (4, 30, 300))
    layers = [np.array(each.resize(stored), np.float32) for each in scales]
    Image.fromarray(np.average(layers, 0, [6, 3, 1]).astype(np.uint8)).save(f"one.{ending}", quality=90)
    files = [Path(f"photos/{number % 2}/{number}.{ending}") for number in range(count)]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.hardlink_to(f"one.{ending}")

    def read(file: Path) -> np.ndarray:
        image = Image.open(file).convert("RGB").resize((side, side), Image.Resampling.BILINEAR)
        return np.asarray(image).transpose(2, 0, 1)

    def batches() -> Iterable[Any]:
        with ThreadPoolExecutor(CORES) as pool:
            # Threads only get in each other's way over the smallest files.
            each = pool.map if stored[0] > 100 else map
            yield from (np.stack(list(each(read, batch))) for batch in in_batches(files))

    return scoring("type=dir path=photos", f"3:{side}:{side}", "Pillow", batches)


def dense(width: int) -> nn.Module:
    layers = {"a": nn.Linear(width, 2 * width), "relu": nn.ReLU(), "b": nn.Linear(2 * width, width + 1)}
    return nn.Sequential(OrderedDict(layers))


def weights(ending: str, width: int, program: Path) -> Job:
    write_ini(f"""[a] type=fully_connected input_shape={width} unit={2 * width} activation=relu
        [b] type=fully_connected unit={width + 1}""")
    np.save("x.npy", np.ones((1, width), np.float32))
    torch.save(dense(width).state_dict(), "w.pt")
    safetensors.torch.save_file(torch.load("w.pt"), "theirs.safetensors")
    subprocess.run([program, *["convert", "m.ini", "w.safetensors"]], check=True, capture_output=True)

    def twin() -> object:
        with torch.device("meta"):
            model = dense(width)
        state = torch.load("w.pt") if ending == "pt" else safetensors.torch.load_file("theirs.safetensors")
        model.load_state_dict(state, assign=True)
        return model(torch.from_numpy(np.load("x.npy")))

    return Job(f"predict m.ini --weights w.{ending} {PREDICT}", "PyTorch", twin)


def keras_file(width: int, _: Path) -> Job:
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    np.save("x.npy", np.ones((1, width), np.float32))
    layers = [keras.Input([width]), keras.layers.Dense(2 * width, "relu"), keras.layers.Dense(width + 1)]
    keras.Sequential(layers).save("m.keras")
    return Job(
        f"predict m.keras {PREDICT}", "Keras", lambda: keras.saving.load_model("m.keras")(np.load("x.npy"))
    )


def onnx_export(name: str, program: Path) -> Job:
    path, network = networks.path_of(name), networks.read(networks.path_of(name))
    subprocess.run([program, "convert", path, "m.safetensors"], check=True, capture_output=True)
    np.save("x.npy", np.ones((1, *network.inputs()[0].shape), np.float32))
    model, x = torch_peer.build(network).eval(), torch.from_numpy(np.load("x.npy"))
    # Of its two exporters, this is the faster.
    export = partial(torch.onnx.export, model, (x,), "theirs.onnx", input_names=["x"], dynamo=False)
    return Job(f"convert m.safetensors {EXPORTED}", "PyTorch", export)


def onnx_import(name: str, program: Path) -> Job:
    onnx_export(name, program).twin()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    return Job(
        f"predict theirs.onnx {PREDICT}",
        "ONNX Runtime",
        lambda: onnxruntime.InferenceSession("theirs.onnx", options).run(None, {"x": np.load("x.npy")}),
    )


def hugging_face(_: Path) -> Job:
    import transformers

    transformers.utils.logging.disable_progress_bar()
    llama_shapes.write("135m", Path("llama"))

    def twin() -> object:
        prompt = transformers.AutoTokenizer.from_pretrained("llama")("a b", return_tensors="pt")
        model = transformers.AutoModelForCausalLM.from_pretrained("llama")
        return model.generate(prompt.input_ids, max_new_tokens=1, pad_token_id=0)

    return Job("generate llama --prompt ab --max-tokens 1", "transformers", twin)


# Each takes the path of the program.
CASES: dict[str, Callable[[Path], Job]] = {
    "csv, 150 rows of 4": partial(table, "%.1f", 150, 4),
    "csv, 20,000 rows of 500 integers": partial(table, "%d", 20_000, 500),
    "csv, 300,000 rows of 20 decimals": partial(table, "%.6g", 300_000, 20),
    "npy, 150 rows of 4": partial(arrays, 150, 4),
    "npy, 200 MB": partial(arrays, 50_000, 1000),
    "idx, gzipped, 45 MB": partial(gzipped_idx, 50_000),
    "JPEG, 32 by 32": partial(images, "jpg", 3000, (32, 32), 32),
    "JPEG, 500 by 375 to 224": partial(images, "jpg", 256, (500, 375), 224),
    "JPEG, 4000 by 3000 to 224": partial(images, "jpg", 8, (4000, 3000), 224),
    "PNG, 32 by 32": partial(images, "png", 3000, (32, 32), 32),
    "PNG, 500 by 375 to 224": partial(images, "png", 128, (500, 375), 224),
    "safetensors, 160 kB": partial(weights, "safetensors", 100),
    "safetensors, 140 MB": partial(weights, "safetensors", 3000),
    "PyTorch weights, 160 kB": partial(weights, "pt", 100),
    "PyTorch weights, 140 MB": partial(weights, "pt", 3000),
    "Keras, 160 kB": partial(keras_file, 100),
    "Keras, 140 MB": partial(keras_file, 3000),
    "ONNX in, lenet": partial(onnx_import, "lenet"),
    "ONNX in, resnet50": partial(onnx_import, "resnet50"),
    "ONNX out, lenet": partial(onnx_export, "lenet"),
    "ONNX out, resnet50": partial(onnx_export, "resnet50"),
    "Hugging Face, 135M": hugging_face,
}
