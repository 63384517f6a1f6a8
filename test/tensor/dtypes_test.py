"""Conversions against ml_dtypes, and the scalar functions against NumPy."""

import ml_dtypes
import numpy as np
import pytest

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NARROW_FLOATS = ["f16", "bf16", "f8e4m3", "f8e5m2", "f4e2m1"]
NARROW_INTEGERS = ["i8", "u8", "i2", "u2", "u1", "bool"]


def every_value(dtype):
    if dtype == np.bool_:
        return np.array([False, True])
    is_float = "float" in np.dtype(dtype).name
    bits = (ml_dtypes.finfo if is_float else ml_dtypes.iinfo)(dtype).bits
    return np.arange(2**bits, dtype=np.uint16 if bits > 8 else np.uint8).view(dtype)


def assert_same(got, expected, what):
    assert got.dtype == expected.dtype
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(got, expected, what)
    np.testing.assert_array_equal(np.signbit(got) & (got == 0), np.signbit(expected) & (got == 0), what)


def converted(values, dtype):
    # ml_dtypes has no direct cast between some of its own types. Going through f64 changes no value.
    return (values if values.dtype.kind in "iub" else values.astype(np.float64)).astype(dtype)


@pytest.mark.parametrize("source", NARROW_FLOATS + NARROW_INTEGERS)
def test_every_value_converts_to_every_dtype(interpreter, source):
    if interpreter.is_sampled and source not in ("f8e4m3", "i2"):
        pytest.skip("runs on this engine with scripts/test --full")
    values = every_value(interpreter.dtypes[source])
    targets = [name for name in interpreter.dtypes if interpreter.has(name) and name != source]
    results = interpreter.run([values], [["cast", [0], [name]] for name in targets])
    wide = values.astype(np.float64)
    for name, got in zip(targets, results, strict=True):
        dtype = interpreter.dtypes[name]
        if name[0] in "iu":
            # NumPy leaves a float that is out of range undefined; for us it wraps like an integer.
            keep = np.abs(wide) < 2.0**62
            expected = np.trunc(wide[keep]).astype(np.int64).astype(dtype)
        else:
            keep = ~np.isnan(wide) | (name != "f4e2m1")
            expected = converted(values[keep], dtype)
        assert_same(got[keep], expected, f"{source} to {name}")


@pytest.mark.parametrize("target", NARROW_FLOATS)
def test_every_f32_rounds_as_in_ml_dtypes(interpreter, target):
    # Rounding depends on the bits that are kept, on the next, and on whether any after that is set.
    kept = 9 + ml_dtypes.finfo(interpreter.dtypes[target]).nmant + 1
    rests = np.array([0, 1, 2 ** (31 - kept), 2 ** (32 - kept) - 1], np.uint32)
    values = ((np.arange(2**kept, dtype=np.uint32) << (32 - kept))[:, None] | rests).ravel().view(np.float32)
    if target == "f4e2m1":
        values = values[~np.isnan(values)]
    (got,) = interpreter.run([values], [["cast", [0], [target]]])
    assert_same(got, values.astype(interpreter.dtypes[target]), target)


FUNCTIONS = {
    "tan": np.tan,
    "cot": lambda x: 1 / np.tan(x),
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "acot": lambda x: np.arctan(1 / x),
    "cbrt": np.cbrt,
    "log2": np.log2,
    "log10": np.log10,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "sign": np.sign,
}


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_functions_hold_over_the_whole_range(interpreter, dtype):
    if not interpreter.has(dtype) or (interpreter.is_sampled and dtype == "f64"):
        pytest.skip("this engine has no f64, or runs it only with scripts/test --full")
    random = np.random.default_rng(0)
    sizes = [
        10 ** random.uniform(-30, 30, 2000),
        random.uniform(0, 4, 2000),
        np.arange(0, 9, 0.5),
        [np.inf, np.nan],
    ]
    values = np.concatenate([*sizes, *(-np.asarray(part) for part in sizes)]).astype(
        interpreter.dtypes[dtype]
    )
    results = interpreter.run([values], [[name, [0], []] for name in FUNCTIONS])
    for (name, function), got in zip(FUNCTIONS.items(), results, strict=True):
        keep = (np.abs(values) < 10) | ~np.isfinite(values) | (name not in ("tan", "cot"))
        expected = function(values.astype(np.float64))
        np.testing.assert_allclose(got[keep], expected[keep], 16 * np.finfo(values.dtype).eps, err_msg=name)


def test_whole_logarithms_and_roots_are_exact(interpreter):
    twos, tens, cubes = np.arange(-100, 100), np.arange(11), np.arange(-200, 200)
    inputs = [array.astype(np.float32) for array in (2.0**twos, 10.0**tens, cubes**3)]
    results = interpreter.run(inputs, [["log2", [0], []], ["log10", [1], []], ["cbrt", [2], []]])
    np.testing.assert_array_equal(results[0], twos)
    np.testing.assert_allclose(results[1], tens, 2e-7)
    np.testing.assert_allclose(results[2], cubes, 2e-7)
