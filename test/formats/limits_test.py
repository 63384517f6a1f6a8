"""Files past the limits of docs/limits.md, and headers that claim terabytes, are refused within 1 GB."""

import gzip
import io
import json
import resource
import struct
import zipfile

import numpy as np
import onnx.parser
import pytest
from PIL import Image

CAP = 10**9
TERA = 10**12
MODEL = """[model] loss=mse [optimizer] type=sgd [train_set] type=random
    [in] type=fully_connected input_shape=1:4:4 unit=1"""
SUMMARY = ["summary", "FILE"]
PREDICT = ["predict", "m.ini", "--input", "FILE"]
WEIGHTS = ["train", "m.ini", "--weights", "FILE"]
IDX = ["train", "m.ini", "--set=train_set.type=idx", "--set=train_set.path=FILE"]
ENCODE = ["tokenize", "encode", "FILE", "--text=a"]
LEARN = ["tokenize", "train", "FILE", "--output=t.json"]
CONFIG = ["summary", "folder"]
DEEP = "[" * 30_000_000
WIDE = "[" + "{}," * 10_000_000


def keys(count, value="1"):
    return "".join(f"k{number}={value}\n" for number in range(count))


def doubling(folder, leaf, levels):
    (folder / "0.ini").write_text("[leaf]\n" + leaf)
    for level in range(1, levels):
        (folder / f"{level}.ini").write_text(
            f"[a]\nbackbone={level - 1}.ini\n[b]\nbackbone={level - 1}.ini\n"
        )
    return f"[top]\nbackbone={levels - 1}.ini\n"


def chain(folder, length, end):
    for link in range(length):
        (folder / f"{link}.ini").write_text(f"[a]\nbackbone={link + 1}.ini\n")
    (folder / f"{length}.ini").write_text(end)
    return "[top]\nbackbone=0.ini\n"


def npy(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return file.getvalue()


def idx_of_zeros():
    """Two gigabytes once it is unpacked, of the 16 terabytes that it claims."""
    return gzip.compress(struct.pack(">4i", 0x803, 10**6, 4000, 4000)) + gzip.compress(bytes(1 << 20)) * 2000


def image(kind, side):
    file = io.BytesIO()
    Image.new("RGB", (4, 4)).save(file, kind)
    data = file.getvalue()
    at, layout = {"PNG": (16, ">2I"), "BMP": (18, "<2I"), "JPEG": (data.find(b"\xff\xc0") + 5, ">2H")}[kind]
    return data[:at] + struct.pack(layout, side, side) + data[at + struct.calcsize(layout) :]


def safetensors(header):
    return struct.pack("<Q", len(header)) + header.encode()


def tensor_of(count):
    return json.dumps({"a": {"dtype": "U8", "shape": [count], "data_offsets": [0, count]}})


def gguf(tensors, settings, body=b""):
    return b"GGUF" + struct.pack("<I3Q", 3, tensors, settings, 1) + b"a" + body


def zipped(entries):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return file.getvalue()


def torch_view(count):
    """One float, seen `count` times."""
    storage = b"(U\x07storagectorch\nFloatStorage\nU\x010U\x03cpuK\x01tQ"
    view = storage + b"K\0\x8a\x08" + struct.pack("<q", count) + b"\x85K\0\x85"
    pickle = b"}U\x01actorch._utils\n_rebuild_tensor_v2\n(" + view + b"tRs."
    return zipped({"m/data.pkl": pickle, "m/data/0": bytes(4)})


def onnx_model(body, functions="", claimed=0):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 17, "own": 1]>
        main (float[n, 1] x) => (float[n, 1] y) <float[1] w = {{1}}> {{ {body} }} {functions}""")
    model.graph.initializer[0].dims[0] = claimed or 1
    return model.SerializeToString()


def onnx_doubling(leaf):
    bodies = [leaf, *(f"t = own.F{level}(a) b = own.F{level}(t)" for level in range(40))]
    header = '<domain: "own", opset_import: ["": 17, "own": 1]>'
    return onnx_model(
        "y = own.F40(x)", "".join(f"{header} F{n} (a) => (b) {{ {body} }}" for n, body in enumerate(bodies))
    )


def tokenizer(vocabulary):
    return json.dumps({"model": {"vocab": vocabulary, "merges": []}, "pre_tokenizer": {"type": "ByteLevel"}})


REPEAT = "[in]\ntype=input\n[b]\nrepeat={}\n[b/a]\n"
CASES = [
    ("large.ini", SUMMARY, lambda _: "#" * (17 << 20), "limit of 16777216 bytes"),
    ("line.ini", SUMMARY, lambda _: "[a]\nb=" + "c\\\n" * 10**6, "the limit is 1022"),
    ("sections.ini", SUMMARY, lambda _: "[]\n" * 5_000_000, "more than 100000 layers"),
    ("lines.ini", SUMMARY, lambda _: "[a]\n" + "b=\n" * 5_000_000, "more than 1000000 keys"),
    ("keys.ini", SUMMARY, lambda _: "[a]\n" + keys(257), "more than 256 keys"),
    ("repeats.ini", SUMMARY, lambda _: REPEAT.format(TERA), "from 1 to 100000"),
    ("repeated_keys.ini", SUMMARY, lambda _: REPEAT.format(99_999) + keys(250), "more than 1000000 keys"),
    ("repeated_text.ini", SUMMARY, lambda _: REPEAT.format(99_999) + keys(9, "x" * 999), "bytes of keys"),
    ("doubling.ini", SUMMARY, lambda folder: doubling(folder, "", 30), "more than 100000 layers"),
    ("doubling_keys.ini", SUMMARY, lambda folder: doubling(folder, keys(250), 17), "more than 1000000 keys"),
    ("cycle.ini", SUMMARY, lambda folder: chain(folder, 9, "[a]\nbackbone=0.ini\n"), "includes itself"),
    ("chain.ini", SUMMARY, lambda folder: chain(folder, 40, "[a]\n"), "more than 32 deep"),
    ("wide.csv", PREDICT, lambda _: "1," * 8_000_000, "at most 4194304 cells"),
    ("deep.jsonl", LEARN, lambda _: DEEP, "deep.jsonl:1: its JSON nests more than 256 deep"),
    ("wide.jsonl", LEARN, lambda _: WIDE, "more than 4194304 values"),
    ("tera.npy", PREDICT, lambda _: npy((TERA, 4, 4)), "cut short"),
    ("overflow.npy", PREDICT, lambda _: npy((TERA, TERA)), "2^56"),
    ("axes.npy", PREDICT, lambda _: npy((1,) * 9), "at most 8 axes"),
    ("tera.idx.gz", IDX, lambda _: idx_of_zeros(), "cut short"),
    ("tera.png", PREDICT, lambda _: image("PNG", 10**6), "damaged"),
    ("chunk.png", PREDICT, lambda _: image("PNG", 4)[:33] + b"\x7f\0\0\0IDAT" + bytes(99), "cut short"),
    ("tera.bmp", PREDICT, lambda _: image("BMP", 10**6), "the limit is"),
    *(
        (f"giga.{kind}", PREDICT, lambda _, kind=kind: image(kind, 16_000), "cut short")
        for kind in ("PNG", "JPEG", "BMP")
    ),
    ("header.safetensors", WEIGHTS, lambda _: struct.pack("<Q", TERA) + b"{}", "the limit is 100000000"),
    ("tera.safetensors", WEIGHTS, lambda _: safetensors(tensor_of(TERA)), "cut short"),
    ("deep.safetensors", WEIGHTS, lambda _: safetensors('{"a":' + DEEP), "256 deep"),
    ("wide.safetensors", WEIGHTS, lambda _: safetensors('{"a":' + WIDE), "4194304 values"),
    ("count.gguf", SUMMARY, lambda _: gguf(TERA, 0), "the limit is 131072"),
    ("list.gguf", SUMMARY, lambda _: gguf(0, 1, struct.pack("<2IQ", 9, 8, TERA)), "cut short"),
    ("deep.gguf", SUMMARY, lambda _: gguf(0, 1, b"\x09\0\0\0" + struct.pack("<IQ", 9, 1) * 99), "8 deep"),
    ("tera.gguf", SUMMARY, lambda _: gguf(1, 0, struct.pack("<IQIQ", 1, TERA, 0, 0)), "cut short"),
    ("tera.pt", WEIGHTS, lambda _: torch_view(TERA), "repeats elements"),
    ("long.pt", WEIGHTS, lambda _: zipped({"m/data.pkl": b"N" * 30_000_000}), "4194304 instructions"),
    ("deep.pt", WEIGHTS, lambda _: zipped({"m/data.pkl": b"N" + b"\x85" * 10**6 + b"."}), "32 levels"),
    ("tera.onnx", SUMMARY, lambda _: onnx_model("y = Add(x, w)", claimed=TERA), "needs 4000000000000 bytes"),
    ("calls.onnx", SUMMARY, lambda _: onnx_doubling("b = Neg(a)"), "more than 1000000 operations"),
    (
        "copies.onnx",
        SUMMARY,
        lambda _: onnx_doubling(f"b = Constant<value_floats = {[0.5] * 50_000}>()"),
        "MiB",
    ),
    ("cycle.onnx", SUMMARY, lambda _: onnx_doubling("b = own.F1(a)"), "more than 64 deep"),
    ("id.json", ENCODE, lambda _: tokenizer({"a": 2**24 - 1}), "below 65537"),
    ("deep.json", ENCODE, lambda _: DEEP, "256 deep"),
    ("folder/config.json", CONFIG, lambda _: WIDE, "4194304 values"),
]


@pytest.mark.parametrize(("name", "arguments", "make", "words"), CASES, ids=[case[0] for case in CASES])
def test_it_is_refused_under_the_cap(trestle, name, arguments, make, words):
    (trestle.folder / "m.ini").write_text("\n".join(MODEL.split()))
    file = trestle.folder / name
    file.parent.mkdir(exist_ok=True)
    contents = make(trestle.folder)
    file.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    result = trestle.run(
        *(argument.replace("FILE", name) for argument in arguments),
        status=2,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP)),
    )
    file.unlink()
    assert words in result.stderr
