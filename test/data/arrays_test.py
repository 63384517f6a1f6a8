"""Arrays as NumPy saves them, through the command."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest


def predicted(trestle, array, shape, status=0):
    (trestle.folder / "id.ini").write_text(f"[in]\ntype = input\ninput_shape = {shape}\n")
    np.save(trestle.folder / "x.npy", array)
    result = trestle.run("predict", "id.ini", "--input=x.npy", "--output=y.npy", status=status)
    return result.stderr if status else np.load(trestle.folder / "y.npy")


@pytest.mark.parametrize("kind", ["b1", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"])
def test_any_type_in_either_byte_order_and_memory_order(trestle, kind):
    values = np.random.default_rng(0).standard_normal((2, 3, 4, 5)) * 1000
    if kind[0] != "f":
        values = np.frombuffer(
            np.random.default_rng(0).bytes(120 * int(kind[1])), f"{kind[0].replace('b', 'u')}{kind[1]}"
        )
        values = values.reshape(2, 3, 4, 5) // {"u8": 2, "b1": 128}.get(kind, 1)
    expected = values.astype(kind).astype(np.float64) / (255 if kind == "u1" else 1)
    for byte_order, memory_order in "<C", ">C", "<F", ">F":
        array = values.astype(byte_order + kind, order=memory_order)
        np.testing.assert_allclose(predicted(trestle, array, "3:4:5"), expected, rtol=2e-7)


@pytest.mark.parametrize("kind", ["c8", "longdouble", "U3", "O", "datetime64[s]", "f4,f4"])
def test_other_types_are_refused_with_a_remedy(trestle, kind):
    assert "astype('float32')" in predicted(trestle, np.zeros((1, 2), kind), "2", status=2)


@pytest.mark.parametrize("depth", ["4", "depth"])
def test_volumes_fit_a_model_with_five_axes(trestle, depth):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 17]>
        main (float[n, 2, {depth}, 5, 6] x) => (float[n, 3, d, 4, 5] y) {{ y = Conv(x, w) }}""")
    random = np.random.default_rng(0)
    weight = random.standard_normal((3, 2, 2, 2, 2), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, trestle.folder / "m.onnx")
    x = random.standard_normal((3, 2, 4, 5, 6), np.float32)
    np.save(trestle.folder / "x.npy", x)
    trestle.run("predict", "m.onnx", "--input=x.npy", "--output=y.npy")
    [expected] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(np.load(trestle.folder / "y.npy"), expected.reshape(3, 9, 4, 5), atol=1e-5)
    assert "do not fit" in predicted(trestle, x, "2:20:6", status=2)
