"""Quantised ONNX files run on integer kernels, and give ONNX Runtime's outputs."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


class Builder:
    """A graph in QDQ form. Its scales are powers of two, so that every order of the sums gives the same."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes, self.constants = [], []
        self.dtype = self.pick(np.uint8, np.int8)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def add(self, kind, *inputs, **attributes):
        names = []
        for x in inputs:
            names.append(x if isinstance(x, str) else f"c{len(self.constants)}")
            if not isinstance(x, str):
                self.constants.append(onnx.numpy_helper.from_array(np.asarray(x), names[-1]))
        self.nodes.append(onnx.helper.make_node(kind, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def codes(self, dtype, shape=(), spread=1.0):
        middle = np.iinfo(dtype).min + 128
        return (middle + spread * self.random.integers(-128, 128, shape)).astype(dtype)

    def rounded(self, x):
        # An even zero point, so that a tie goes the same way before it is added as after.
        grid = np.float32(self.pick(1 / 32, 1 / 16)), self.codes(self.dtype, spread=0.5) // 2 * 2
        return self.add("DequantizeLinear", self.add("QuantizeLinear", x, *grid), *grid)

    def weights(self, shape, axis):
        dtype, each = self.pick(np.int8, np.uint8), self.pick((), (shape[axis],))
        unit = 2.0 ** np.round(-np.log2(64 * np.sqrt(np.prod(shape) / shape[axis])))
        scale = (unit * 2.0 ** self.random.integers(-1, 1, each)).astype("f")
        zero = self.codes(dtype, each, self.pick(0, 0.1))
        return self.add("DequantizeLinear", self.codes(dtype, shape), scale, zero, axis=axis)

    def bias(self, count):
        return (self.random.integers(-16, 16, count) / 16).astype("f")

    def limited(self, x):
        kind = self.pick("Relu", "Clip", None)
        limits = [np.float32(-0.5), np.float32(1.5)] if kind == "Clip" else []
        return self.add(kind, x, *limits) if kind else x

    def convolution(self, x, channels, filters, stride):
        groups = int(self.pick(1, 1, np.gcd(channels, filters)))
        size, gap = self.pick(1, 3), self.pick(1, 1, 2)
        weights = self.weights((filters, channels // groups, size, size), 0)
        window = {"strides": [stride] * 2, "dilations": [gap] * 2, "pads": [size // 2 * gap] * 4}
        return self.add("Conv", x, weights, self.bias(filters), group=groups, **window)

    def model(self):
        channels, width = self.pick(1, 3, 8), self.pick(5, 16, 72)
        shape = (self.pick(1, 3), channels, self.pick(5, 13), self.pick(4, 9))
        x = self.limited(self.convolution(self.rounded("x"), channels, width, self.pick(1, 2)))
        for step in self.random.permutation(["pool", "round"]):
            x = self.rounded(x) if step == "round" else self.add("MaxPool", x, kernel_shape=[2, 2])
        for _ in range(2):
            y = self.convolution(x, width, width, 1)
            y = self.pick(str, self.rounded)(self.pick(str, self.limited)(y))
            x = self.rounded(self.limited(self.add("Add", *self.pick((x, y), (y, x)))))
        rows = self.add("Reshape", self.add("Transpose", x, perm=[0, 2, 3, 1]), np.array([0, -1, width]))
        y = self.add("Add", self.add("MatMul", rows, self.weights((width, 7), 1)), self.bias(7))
        port = onnx.helper.make_tensor_value_info
        ports = (
            [port("x", onnx.TensorProto.FLOAT, ["n", *shape[1:]])],
            [port(y, onnx.TensorProto.FLOAT, None)],
        )
        graph = onnx.helper.make_graph(self.nodes, "g", *ports, self.constants)
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 19)], ir_version=9)
        return model, self.random.normal(size=shape).astype("f")


def as_written(path, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, {"x": x})[0]


def run(trestle, x, *options):
    np.save(trestle.folder / "x.npy", x)
    trestle.run("predict", "m.onnx", "--input=x.npy", "--output=y.npy", *options)
    return np.load(trestle.folder / "y.npy")


def integer_products(trestle):
    profile = trestle.json("bench", "m.onnx", "--inference", "--profile", "--seconds=0.001")[0]["profile"]
    return [row["kernel"] for row in profile].count("integer_conv2d")


@pytest.mark.parametrize("seed", range(30))
def test_random_qdq_graphs(trestle, seed):
    model, x = Builder(seed).model()
    onnx.save(model, trestle.folder / "m.onnx")
    expected = as_written(trestle.folder / "m.onnx", x)
    got = run(trestle, x, f"--threads={1 + seed % 3}", f"--set=model.batch_size={len(x)}")
    np.testing.assert_array_equal(got.reshape(expected.shape), expected)
    assert integer_products(trestle) == 4


def test_every_engine_gives_the_same(trestle, engine):
    model, x = Builder(1).model()
    onnx.save(model, trestle.folder / "m.onnx")
    np.testing.assert_array_equal(run(trestle, x, f"--engine={engine}"), run(trestle, x))


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_what_onnx_runtime_has_quantised(trestle, form):
    quantization = pytest.importorskip("onnxruntime.quantization")
    builder = Builder(0)
    normal = builder.random.normal
    y = builder.add("Conv", "x", normal(size=(8, 3, 3, 3)).astype("f"), normal(size=8).astype("f"))
    y = builder.add("MaxPool", builder.add("Relu", y), kernel_shape=[2, 2], strides=[2, 2])
    y = builder.add("MatMul", builder.add("Flatten", y), normal(size=(72, 5)).astype("f"))
    port = onnx.helper.make_tensor_value_info
    ports = [port("x", onnx.TensorProto.FLOAT, ["n", 3, 8, 8])], [port(y, onnx.TensorProto.FLOAT, ["n", 5])]
    graph = onnx.helper.make_graph(builder.nodes, "g", *ports, builder.constants)
    files = trestle.folder / "float.onnx", trestle.folder / "m.onnx"
    onnx.save(
        onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=9),
        files[0],
    )
    x = normal(size=(4, 3, 8, 8)).astype("f")
    batches = iter([{"x": x}])

    class Samples(quantization.CalibrationDataReader):
        def get_next(self):
            return next(batches, None)

    if form == "dynamic":
        quantization.quantize_dynamic(*files, weight_type=quantization.QuantType.QUInt8)
    else:
        quantization.quantize_static(*files, Samples(), quantization.QuantFormat[form], per_channel=True)
    expected = as_written(files[1], x)
    got = run(trestle, x, "--set=model.batch_size=4").reshape(expected.shape)
    # A code that lies near a tie may come out one apart.
    np.testing.assert_allclose(got, expected, atol=np.ptp(expected) / 200)
    assert integer_products(trestle) == 2
