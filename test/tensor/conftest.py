"""The `interpreter` fixture: test/tensor/interpreter.cpp on one engine, with NumPy arrays in and out."""

import json
import os
import subprocess

import ml_dtypes
import numpy as np
import pytest

DTYPES = {
    "f64": np.float64,
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f8e4m3": ml_dtypes.float8_e4m3fn,
    "f8e5m2": ml_dtypes.float8_e5m2,
    "f4e2m1": ml_dtypes.float4_e2m1fn,
    "i64": np.int64,
    "i32": np.int32,
    "u32": np.uint32,
    "i8": np.int8,
    "u8": np.uint8,
    "i2": ml_dtypes.int2,
    "u2": ml_dtypes.uint2,
    "u1": ml_dtypes.uint1,
    "bool": np.bool_,
}
# ml_dtypes gives each of these a byte.
PACKED_BITS = {"f4e2m1": 4, "i2": 2, "u2": 2, "u1": 1}


def encode(array, grad):
    name = next(name for name, dtype in DTYPES.items() if array.dtype == dtype)
    raw = np.frombuffer(array.tobytes(), np.uint8)
    if name in PACKED_BITS:
        bits = np.unpackbits(raw[:, None], axis=1, count=PACKED_BITS[name], bitorder="little")
        raw = np.packbits(bits.ravel(), bitorder="little")
    return {"dtype": name, "shape": array.shape, "bytes": raw.tobytes().hex(), "grad": grad}


def decode(result):
    raw = np.frombuffer(bytes.fromhex(result["bytes"]), np.uint8)
    if width := PACKED_BITS.get(result["dtype"]):
        bits = np.unpackbits(raw, count=int(np.prod(result["shape"])) * width, bitorder="little")
        raw = np.packbits(bits.reshape(-1, width), axis=1, bitorder="little")
    return raw.ravel().view(DTYPES[result["dtype"]]).reshape(result["shape"])


class Interpreter:
    dtypes = DTYPES

    def __init__(self, process, engine, is_slow):
        self.process = process
        self.engine = engine
        # Where every kernel takes long to compile, only a sample runs without --full.
        self.is_sampled = is_slow and os.environ.get("TRESTLE_FULL") != "1"

    def has(self, dtype):
        return dtype != "f64" or self.engine != "ptx"

    def run(self, inputs, steps, grads=(), **settings):
        arrays = [encode(array, number in grads) for number, array in enumerate(inputs)]
        program = {"engine": self.engine, "inputs": arrays, "steps": steps, **settings}
        print(json.dumps(program), file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer.startswith("{"), f"{answer or 'crashed'} in {steps}"
        return [decode(result) for result in json.loads(answer)["results"]]


@pytest.fixture
def interpreter(trestle, engine):
    program = trestle.path.parent / "test/tensor/interpreter"
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Interpreter(process, engine, engine == "opencl")
