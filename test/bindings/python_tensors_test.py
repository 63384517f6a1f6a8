"""Tensors from Python, against NumPy and PyTorch."""

import ast
import gc
import re
import subprocess
import weakref

import numpy as np
import pytest
import torch

tr = pytest.importorskip("trestle", reason="this build has no bindings for python")

X = np.random.default_rng(0).uniform(0.1, 0.9, (3, 4)).astype(np.float32)
Y = np.random.default_rng(1).uniform(0.1, 0.9, 4).astype(np.float32)
UNARY = """square abs sign relu floor ceil round sqrt exp expm1 log log1p log2 log10 sin cos tan asin acos
    atan tanh sigmoid erf neg zeros_like ones_like"""
BINARY = "add sub mul div pow maximum minimum eq ne lt le gt ge matmul"


def assert_same(ours, expected):
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else np.asarray(expected)
    np.testing.assert_allclose(ours.numpy(), expected, rtol=2e-5, atol=1e-6, strict=True)


def test_each_name_leads_to_its_op():
    x, y = torch.tensor(X), torch.tensor(Y)
    for name in UNARY.split():
        assert_same(getattr(tr, name)(X), getattr(torch, name)(x))
        assert_same(getattr(tr.tensor(X), name)(), getattr(torch, name)(x))
    for name in BINARY.split():
        assert_same(getattr(tr, name)(X, y=Y), getattr(torch, name)(x, y))
    others = {
        "cube": X**3,
        "cbrt": np.cbrt(X),
        "cot": 1 / np.tan(X),
        "acot": np.arctan(1 / X),
        "is_nan": X < 0,
    }
    for name, expected in (others | {"softmax": x.softmax(-1), "copy": X, "contiguous": X}).items():
        assert_same(getattr(tr, name)(X), expected)


@pytest.mark.parametrize(
    "expression",
    [
        "(2 - x) * y / (1 + y) ** 2 + 2**x + 1 / abs(-x)",
        "Y * x.T.T @ y",
        "((x > 0.5) & ~(x >= y) | (0.2 > x)) ^ (x == x)",
        "x.sum(1) + x.mean(axis=-1) * x.max(1) - x.min(axis=(0, 1))",
        "x.sum(0, keepdims=True)",
        "x.argmax() + x.argmin(1) + (x > 0.8).any(1) + (x > 0.2).all()",
        "x.cumsum(1).clip(0.5, 1).reshape(2, -1)",
        "n.sort(x, 0) * n.where(x > 0.5, x, -1)",
        "n.stack([x, x], 1) + n.concat([x[:1], x[1:]])[:, None]",
        "n.flip(x, 1).argsort()",
        "x[::-1, 1:][..., None, -1]",
        "x[[2, 0], np.array([1, 3])] + x[np.int64(1), 0]",
        "x[x > 0.5]",
        "x[[]]",
        "n.arange(2, 9, 3) + n.full((2, 3), 7)",
    ],
)
def test_expressions_mean_what_they_do_in_numpy(expression):
    ours = eval(expression, globals() | {"n": tr, "x": tr.tensor(X), "y": tr.tensor(Y)})
    assert isinstance(ours, tr.Tensor)
    assert_same(ours, eval(expression, globals() | {"n": np, "x": X, "y": Y}))


def test_writing_and_reading():
    x, expected = tr.tensor(X), X.copy()
    for each in x, expected:
        view = each[1]
        view *= 2
        view -= Y
        each[:, 0] += 1
        each[each > 1.5] = 0
        each /= 2
    assert_same(x, expected)
    assert (x.shape, x.ndim, x.dtype, x.engine, len(x)) == ((3, 4), 2, "f32", "cpu", 3)
    assert [row.to_list() for row in x] == expected.tolist()
    assert (float(x[0, 1]), int(tr.tensor([2**60 + 1])), bool(x[0, 0] < 0)) == (
        expected[0, 1],
        2**60 + 1,
        False,
    )
    assert [tr.tensor(values).dtype for values in ([True], [True, 2], [1, 2.5], [])] == [
        "bool",
        "i64",
        "f32",
        "f32",
    ]
    assert tr.tensor(0.1, "f64").item() == (tr.ones(1, "f64") * [0.1]).item() == 0.1
    assert tr.tensor([-128.9, 127.9], "i8").to_list() == [-128, 127]
    assert repr(tr.tensor([[1, 2]], "u8")) == "[[1, 2]] u8[1, 2] on cpu"
    assert [each.to_list() for each in tr.top_k([3, 9, 4], 2)] == [[9, 4], [1, 2]]
    assert f"{tr.ones(()):.2f}, {tr.ones(1)}" == "1.00, [1] f32[1] on cpu"
    assert x != None  # noqa: E711
    assert {x: 1}[x] == 1


def test_gradients_are_pytorchs():
    results = []
    for n, leaf in (tr, tr.Tensor.require_grad), (torch, torch.Tensor.requires_grad_):
        x, y = leaf(n.tensor(X)), leaf(n.tensor(Y))
        (n.tanh(x[1:] @ y) ** 2).sum().backward()
        (first,) = (tr if n is tr else torch.autograd).grad((y**3).sum(), y, create_graph=True)
        first.sum().backward()
        with n.no_grad():
            x -= x.grad
            assert not (x * 2).requires_grad
        assert (x * 2).requires_grad
        results.append((x, y.grad))
    for ours, expected in zip(*results, strict=True):
        assert_same(ours, expected)


def test_a_gradient_of_ones_own():
    x = tr.tensor(X).require_grad()
    y = tr.with_gradient(
        x, lambda x: np.sinh(x.numpy()), lambda inputs, _, upstream: upstream[0] * np.cosh(inputs[0])
    )
    (3 * y).sum().backward()
    assert_same(x.grad, 3 * np.cosh(X))


def test_a_compiled_step_trains_like_pytorch(engine, request):
    if engine == "opencl":
        request.getfixturevalue("slow")
    with tr.engine(engine):
        x, labels = tr.tensor(X), tr.tensor([0, 1, 1])
    dense, loss, descent = (
        tr.Module("fully_connected", unit=2),
        tr.Module("cross_softmax"),
        tr.Descent("sgd", learning_rate=0.5),
    )
    dense(x)
    weight, bias = (
        torch.tensor(dense.weights()[name].numpy()[0, 0], requires_grad=True) for name in ("weight", "bias")
    )
    traces = []

    @tr.compile
    def step(batch):
        traces.append(batch.shape)
        value = loss.loss(dense(batch), labels)
        value.backward()
        descent.step([dense])
        return value

    optimizer = torch.optim.SGD([weight, bias], 0.5)
    for _ in range(3):
        expected = torch.nn.functional.cross_entropy(torch.tensor(X) @ weight + bias, torch.tensor([0, 1, 1]))
        assert step(x).item() == pytest.approx(expected.item(), rel=1e-4)
        expected.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert traces == [(3, 4)]
    assert tr.zeros(1).engine == "cpu"


def test_an_exception_passes_through_compile():
    compiled = tr.compile(lambda x: [x + 1, {}["missing"] if x.ndim == 2 else x])
    with pytest.raises(KeyError, match="missing"):
        compiled(X)
    assert_same(compiled(Y)[0], Y + 1)


@pytest.mark.parametrize(
    "dtype", ["float32", "float64", "float16", "int64", "int32", "uint32", "int8", "uint8", "bool"]
)
def test_numpy_shares_memory_both_ways(dtype):
    source = np.zeros((4, 6), dtype)
    x = tr.from_dlpack(source[::-1, 1::2].T)
    x[0, 0] = 1
    assert np.argwhere(source).tolist() == [[3, 1]]
    for view in x.numpy(), np.asarray(x), np.from_dlpack(x[:, 0]):
        assert view.dtype == dtype
        assert np.shares_memory(view, source)
    for copy in np.array(x), np.from_dlpack(x, copy=True), tr.tensor(source).numpy():
        assert not np.shares_memory(copy, source)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.float8_e4m3fn])
def test_pytorch_shares_memory_both_ways(device, dtype):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    source = torch.arange(12, device=device).reshape(3, 4).to(dtype).T
    x = tr.from_dlpack(source)
    assert (x.engine, x.to_list()) == (device, source.float().tolist())
    x[1, 2] = 64
    back = torch.from_dlpack(x)
    assert (back.data_ptr(), back.stride(), back.dtype) == (source.data_ptr(), source.stride(), dtype)
    assert source[1, 2].item() == 64
    assert torch.from_dlpack(x[::-1]).float().tolist() == source.float().flip(0).tolist()
    assert np.asarray(x).tolist() == np.from_dlpack(x.cast("f32"), device="cpu").tolist() == x.to_list()


def test_the_gpus_streams_are_ordered():
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    for turn in range(3):
        source = torch.zeros(1 << 24, device="cuda")
        torch.cuda._sleep(50_000_000)
        source += turn
        x = tr.from_dlpack(source)
        for _ in range(100):
            x = x + 1
        assert torch.from_dlpack(x)[-1].item() == turn + 100


def test_shared_memory_lives_as_long_as_any_user():
    source = X.copy()
    alive = weakref.ref(source)
    view = torch.from_dlpack(tr.from_dlpack(source)[1])
    del source
    gc.collect()
    assert alive() is not None
    assert view.tolist() == X[1].tolist()
    del view
    assert alive() is None

    before = tr.memory_in_use()
    array = tr.tensor(np.ones(1 << 16)).numpy()
    assert tr.memory_in_use() >= before + array.nbytes
    del array
    assert tr.memory_in_use() == before


def test_read_only_memory_is_copied():
    source = np.frombuffer(bytes(8), np.float32)
    x = tr.from_dlpack(source)
    x += 1
    assert (x.to_list(), source.tolist()) == ([1, 1], [0, 0])


def cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("expression", "error", "words"),
    [
        ("x @ x", ValueError, "matmul"),
        ("x[7]", ValueError, "7"),
        ("x[0.5]", TypeError, "a whole number"),
        ("x.sum(2**32)", ValueError, "axis"),
        ("x.flip(2**32)", ValueError, "axis"),
        ("x + 2**64", ValueError, "64 bits"),
        ("x + 'a'", TypeError, "unsupported operand"),
        ("x.sum(axes=1)", TypeError, "sum(x, axis, keepdims) cannot take 'axes'"),
        ("x.exp(1)", TypeError, "exp(x) was given 2"),
        ("tr.zeros()", TypeError, "zeros: shape: expected a whole number, not nothing"),
        ("tr.zeros(1 << 50)", RuntimeError, "memory"),
        ("tr.zeros([1] * 9)", ValueError, "8"),
        ("tr.concat([x, None])", TypeError, "nothing"),
        ("x.cast('float32')", ValueError, "use one of: f32"),
        ("tr.tensor([[1, 2], [3]])", ValueError, "ragged"),
        ("tr.tensor([1, 300], 'u8')", ValueError, "300 does not fit u8"),
        ("tr.tensor([np.nan], 'i64')", ValueError, "nan does not fit i64"),
        ("tr.tensor([x, x])", TypeError, "stack"),
        ("tr.tensor(cycle())", TypeError, "nest"),
        ("tr.tensor(np.zeros(2, np.int16))", TypeError, "16-bit"),
        ("tr.tensor(np.array(['a']))", TypeError, "must hold numbers"),
        ("tr.tensor({1, 2})", TypeError, "set"),
        ("x.on('cdua')", ValueError, "no engine 'cdua'"),
        ("bool(x)", ValueError, "not a single value"),
        ("list(x[0, 0])", TypeError, "no axes"),
        ("tr.Tensor()", TypeError, "constructor"),
        ("np.from_dlpack(x[::-1], copy=False)", BufferError, "reversed"),
        ("tr.Module('conv2d', filter=3)", ValueError, "did you mean 'filters'"),
    ],
)
def test_mistakes_are_ordinary_exceptions(expression, error, words):
    with pytest.raises(error) as caught:
        eval(expression, globals() | {"x": tr.tensor(X)})
    assert words in str(caught.value)


def test_the_stubs_have_every_function_and_parameter(source):
    tree = ast.parse((source / "bindings/python/trestle/_core.pyi").read_text())
    (tensor,) = (node for node in tree.body if getattr(node, "name", "") == "Tensor")
    for stub, real in (tree, tr._core), (tensor, tr.Tensor):
        declared = {node.name: node for node in stub.body if hasattr(node, "name")}
        assert {name for name in declared if name[0] != "_"} == {
            name for name in vars(real) if name[0] != "_"
        }
        for name, node in declared.items():
            if f"\n{name}(" in (doc := getattr(real, name).__doc__ or ""):
                parameters = ", ".join("x" if each.arg == "self" else each.arg for each in node.args.args)
                assert doc.endswith(f"\n{name}({parameters})")


def test_the_manuals_examples_pass_mypy(slow, source, tmp_path):
    files = dict(
        re.findall(r"^```python (\S+)\n(.*?)^```", (source / "docs/python.md").read_text(), re.M | re.S)
    )
    files["wrong.py"] = "import trestle\ntrestle.zeros([2], 'float32').exp().sum('all')\n"
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "trestle").symlink_to(source / "bindings/python/trestle")
    report = subprocess.run(["mypy", *files], cwd=tmp_path, capture_output=True, text=True).stdout
    assert re.findall(r"^(\S+):\d+: error", report, re.M) == ["wrong.py"] * 2, report
