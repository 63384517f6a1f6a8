"""Seeded random programs over tensors of several dtypes agree with PyTorch, in value and gradient."""

import operator
import os
import random

import numpy as np
import pytest
import torch

TORCH = {
    "f64": torch.float64,
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i64": torch.int64,
    "i32": torch.int32,
    "i8": torch.int8,
    "u8": torch.uint8,
    "bool": torch.bool,
}
NAMES = {dtype: name for name, dtype in TORCH.items()}
# Each with the range that its argument is first clipped to, where it is smooth.
SMOOTH = {
    "exp": (torch.exp, -3.0, 2.0),
    "expm1": (torch.expm1, -3.0, 2.0),
    "sqrt": (torch.sqrt, 0.3, 9.0),
    "cbrt": (lambda x: x ** (1 / 3), 0.3, 9.0),
    "log": (torch.log, 0.3, 9.0),
    "log1p": (torch.log1p, -0.6, 9.0),
    "log2": (torch.log2, 0.3, 9.0),
    "log10": (torch.log10, 0.3, 9.0),
    "tan": (torch.tan, -1.1, 1.1),
    "cot": (lambda x: 1 / torch.tan(x), 0.4, 1.4),
    "asin": (torch.asin, -0.8, 0.8),
    "acos": (torch.acos, -0.8, 0.8),
    "acot": (lambda x: torch.atan(1 / x), 0.1, 9.0),
    "cube": (lambda x: x**3, -1.7, 1.7),
    "square": (torch.square, -2.2, 2.2),
}
TOTAL = [
    "sin",
    "cos",
    "atan",
    "tanh",
    "sigmoid",
    "erf",
    "neg",
    "abs",
    "sign",
    "relu",
    "floor",
    "ceil",
    "round",
]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]


class Unfit(Exception):
    """The step that was drawn does not suit its operands."""


def need(condition):
    if not condition:
        raise Unfit


def select(x, indices):
    """x[indices]. PyTorch has no negative steps, so those slices flip a copy."""
    used = [
        0 if index is None or index is ... else max(1, getattr(index, "ndim", 1) * is_mask(index))
        for index in indices
    ]
    indices = list(indices)
    for number, index in enumerate(indices):
        if isinstance(index, slice) and index.step < 0:
            axis = (
                x.ndim - sum(used[number:]) if any(i is ... for i in indices[:number]) else sum(used[:number])
            )
            x = x.index_select(axis, torch.tensor(range(x.shape[axis])[index], dtype=torch.int64))
            indices[number] = slice(None)
    return x[tuple(indices)]


def is_mask(index):
    return torch.is_tensor(index) and index.dtype == torch.bool


class Program:
    """Draws steps and runs each in PyTorch. A step's operands are named by their values until the end."""

    def __init__(self, seed, floats, compiled):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.floats = floats
        self.compiled = compiled
        self.inputs, self.steps, self.values = [], [], []
        # Rounding differs a little between the two sides, so order and equality are asked only of these.
        self.exact = []
        self.pool = [self.fresh(self.shape(), floats[0]), self.fresh(self.shape())]

    def shape(self):
        return [self.random.choice([1, 2, 3, 4, 5, 7, 33]) for _ in range(self.random.choice([1, 2, 2, 3]))]

    def fresh(self, shape, dtype=None, low=-4, high=5):
        dtype = TORCH[dtype or self.random.choice(self.floats * 3 + ["i64", "i32", "i8", "u8", "bool"])]
        if dtype.is_floating_point:
            x = (torch.randn(shape, generator=self.generator) * 1.5).to(dtype).requires_grad_()
        else:
            low, high = (
                (0, 2) if dtype == torch.bool else (max(low, 0) if dtype == torch.uint8 else low, high)
            )
            x = torch.randint(low, high, shape, generator=self.generator).to(dtype)
        self.inputs.append(x)
        self.exact.append(x)
        return x

    def is_exact(self, *operands):
        return all(not torch.is_tensor(x) or any(x is other for other in self.exact) for x in operands)

    def emit(self, op, operands, settings, y, exact=False):
        need(y.ndim < 7 and y.numel() < 20000 and bool((y.double().abs() < 30).all()))
        need(not y.is_floating_point() or NAMES[y.dtype] in self.floats)
        return self.append(op, operands, settings, y, exact)

    def append(self, op, operands, settings, y, exact=False):
        y = y.view_as(y) if any(y is x for x in self.inputs + self.values) else y
        self.steps.append((op, operands, settings))
        self.values.append(y)
        if not y.is_floating_point() or (exact and self.is_exact(*operands)):
            self.exact.append(y)
        return y

    def partner(self, x, numbers=True):
        """Something that broadcasts with x. In PyTorch a tensor with no axes promotes like a number."""
        if numbers and self.random.random() < 0.3:
            return self.random.choice([2, 3, 0.5, -1.25])
        same = [y for y in self.pool if y.shape == x.shape]
        if x.ndim == 0:
            return self.fresh([], NAMES[x.dtype])
        if self.random.random() < 0.4 and same:
            return self.random.choice(same)
        return self.fresh(
            [self.random.choice([size, size, 1]) for size in x.shape[self.random.randrange(x.ndim) :]]
        )

    def clipped(self, x, low, high):
        need(x.is_floating_point())
        # Bounds that every dtype holds, and that no input hits.
        low, high = (float(torch.tensor(bound).bfloat16()) for bound in (low, high))
        need(
            bool(
                ((x.double() - low).abs() > self.margin(x)).all()
                and ((x.double() - high).abs() > self.margin(x)).all()
            )
        )
        return self.emit("clip", [x, low, high], [], x.clamp(low, high), exact=True)

    def margin(self, x):
        return 0 if self.is_exact(x) else self.tolerance()

    def tolerance(self):
        return {"f64": 1e-9, "f32": 2e-4, "f16": 2e-2, "bf16": 1e-1}[self.floats[-1]]

    def smooth(self, x):
        name = self.random.choice(list(SMOOTH))
        function, low, high = SMOOTH[name]
        x = self.clipped(x, low, high)
        return self.emit(name, [x], [], function(x))

    def total(self, x):
        name = self.random.choice(TOTAL)
        need(x.dtype != torch.bool and (name in TOTAL[:7] or self.is_exact(x)))
        return self.emit(name, [x], [], getattr(torch, name)(x), exact=name in TOTAL[6:])

    def arithmetic(self, x):
        name = self.random.choice(["add", "sub", "mul", "div", "pow"])
        y = self.partner(x)
        if name == "pow":
            base = self.clipped(x, 0.3, 3.0) if x.is_floating_point() else x
            y = self.clipped(y, -2.1, 2.1) if torch.is_tensor(y) else y
            need(x.is_floating_point() or (isinstance(y, int) and x.dtype != torch.bool))
            x, y = (1.5, base) if x.is_floating_point() and self.random.random() < 0.3 else (base, y)
        elif self.random.random() < 0.5:
            x, y = y, x
        need(name != "div" or bool((torch.as_tensor(y).double().abs() > 0.2).all()))
        need(name != "sub" or not (is_mask(x) or is_mask(y)))
        result = getattr(operator, name.replace("div", "truediv"))(x, y)
        need(result.dtype != torch.int16)
        return self.emit(name, [x, y], [], result)

    def choose(self, x):
        y = self.partner(x)
        need(self.is_exact(x, y) and torch.result_type(x, y) != torch.int16)
        name = self.random.choice([*COMPARISONS, "maximum", "minimum"])
        need(name in COMPARISONS or torch.is_tensor(y))
        result = self.emit(name, [x, y], [], getattr(torch, name)(x, y), exact=True)
        if name not in COMPARISONS:
            return result
        return self.emit("where", [result, x, y], [], torch.where(result, x, y), exact=True)

    def cast(self, x):
        name = self.random.choice(self.floats + (["i32", "i64", "bool"] if self.is_exact(x) else []))
        return self.emit("cast", [x], [name], x.to(TORCH[name]), exact=True)

    def indices(self, x, tensors, steps=(1, 1, 2, 3, -1, -2)):
        chosen, axis, count = [], 0, self.random.choice([1, 3])
        while axis < x.ndim and (not chosen or self.random.random() < 0.75):
            size, kind = x.shape[axis], self.random.choice("sssin." + "ttm" * tensors)
            if kind == "s":
                ends = [
                    self.random.choice([None, None, self.random.randint(-size - 1, size + 1)]) for _ in "ab"
                ]
                chosen.append(slice(*ends, self.random.choice(steps)))
            elif kind == "n" or size == 0:
                chosen.append(None)
                continue
            elif kind == "." and not any(index is ... for index in chosen):
                chosen.append(...)
                axis = x.ndim - 1
                chosen.append(slice(None, None, self.random.choice(steps)))
            elif kind == "m" and not self.compiled and not any(map(torch.is_tensor, chosen)):
                return [*chosen, self.fresh(list(x.shape[axis : axis + self.random.choice([1, 2])]), "bool")]
            elif kind == "t":
                chosen.append(self.fresh([count], self.random.choice(["i64", "i32"]), -size, size))
            else:
                chosen.append(self.random.randrange(-size, size))
            axis += 1
        return chosen

    def index(self, x):
        indices = self.indices(x, tensors=self.random.random() < 0.5)
        return self.emit("index", [x], indices, select(x, indices), exact=True)

    def view(self, x):
        kind = self.random.choice(["permute", "reshape", "expand", "unsqueeze", "squeeze", "detach"])
        axes = self.random.sample(range(x.ndim), x.ndim)
        if kind == "permute":
            return self.emit(kind, [x], [axes], x.permute(axes), exact=True)
        if kind == "reshape":
            need(x.numel() > 0)
            shape = [-1, *(x.shape[axis] for axis in axes[2:])]
            return self.emit(kind, [x], [shape], x.reshape(shape), exact=True)
        need(x.ndim < 5)
        if kind == "expand":
            shape = [2, *(3 if size == 1 else -1 for size in x.shape)]
            return self.emit(kind, [x], [shape], x.expand(shape), exact=True)
        settings = [self.random.randint(-x.ndim - 1, x.ndim)] if kind == "unsqueeze" else []
        return self.emit(kind, [x], settings, getattr(x, kind)(*settings), exact=True)

    def reduce(self, x):
        need(x.ndim > 0 and x.numel() > 0)
        name = self.random.choice(["sum", "mean", "var", "max", "min"])
        axes = [
            axis - self.random.choice([0, x.ndim])
            for axis in self.random.sample(range(x.ndim), self.random.randint(1, x.ndim))
        ]
        keep = self.random.random() < 0.5
        need(self.is_exact(x) if name in ("max", "min") else name == "sum" or x.is_floating_point())
        need(name != "var" or np.prod([x.shape[axis] for axis in axes]) > 1)
        y = getattr(x, name.replace("max", "amax").replace("min", "amin"))(axes, keepdim=keep)
        return self.emit(name, [x], [axes, keep], y, exact=name in ("max", "min"))

    def order(self, x):
        need(x.ndim > 0 and x.numel() > 0)
        name = self.random.choice(["cumsum", "softmax", "sort", "argsort", "topk", "argmax", "argmin"])
        axis, descending = self.random.randrange(-x.ndim, x.ndim), self.random.random() < 0.5
        if name == "cumsum":
            return self.emit(name, [x], [axis], x.cumsum(axis))
        if name == "softmax":
            need(x.is_floating_point())
            return self.emit(name, [x], [], x.softmax(-1))
        need(self.is_exact(x) and x.dtype != torch.bool)
        if name in ("argmax", "argmin"):
            return self.emit(name, [x], [axis], getattr(x, name)(axis, keepdim=True))
        values, places = x.sort(dim=axis, descending=descending or name == "topk", stable=True)
        if name == "topk":
            k = self.random.randint(1, x.shape[axis])
            return self.emit(name, [x], [axis, k], values.narrow(axis, 0, k), exact=True)
        return self.emit(name, [x], [axis, descending], values if name == "sort" else places, exact=True)

    def product(self, x):
        need(x.ndim > 0 and x.dtype != torch.bool)
        size = x.shape[-1]
        y = self.fresh(
            self.random.choice([[size], [size, 3], [*x.shape[:-2], size, 2], [1, size, 5]]), NAMES[x.dtype]
        )
        return self.emit("matmul", [x, y], [], x @ y)

    def join(self, x):
        need(0 < x.ndim < 5)
        name, axis = self.random.choice(["concat", "stack"]), self.random.randrange(-x.ndim, x.ndim)
        y = self.fresh(list(x.shape))
        need(torch.result_type(x, y) != torch.int16 and (x.numel() > 0 or x.ndim > 1))
        return self.emit(name, [x, y], [axis], getattr(torch, name)([x, y], axis), exact=True)

    def change(self, x):
        """Writes through a view of a copy, and goes on with the copy."""
        need(x.is_floating_point())
        base = self.emit("copy", [x], [], x.clone())
        indices = self.indices(base, tensors=False, steps=(1, 2))
        part = self.emit("index", [base], indices, base[tuple(indices)])
        name = self.random.choice(["set", "iadd", "imul"])
        indices = self.indices(part, tensors=True, steps=(1, 2)) if name == "set" else []
        # Which of two writes to one place wins is not defined in PyTorch.
        places = torch.arange(part.numel()).reshape(part.shape)[tuple(indices)]
        need(places.unique().numel() == places.numel())
        y = self.fresh(list(places.shape[self.random.randint(0, places.ndim) :]), NAMES[x.dtype])
        y = self.random.choice([y, y, 2.5])
        if name == "set":
            part[tuple(indices)] = y
        else:
            getattr(operator, name)(part, y)
        self.emit(name, [part, y], indices, part.clone())
        return base

    def grow(self, length):
        kinds = [
            self.smooth,
            self.total,
            self.arithmetic,
            self.arithmetic,
            self.choose,
            self.cast,
            self.index,
        ]
        kinds += [self.index, self.view, self.reduce, self.order, self.product, self.join, self.change]
        while len(self.pool) < length:
            sizes = len(self.inputs), len(self.steps)
            try:
                self.pool.append(self.random.choice(kinds)(self.random.choice(self.pool[-3:] + self.pool)))
            except Unfit:
                del self.inputs[sizes[0] :], self.steps[sizes[1] :], self.values[sizes[1] :]

    def finish(self):
        """The loss: a random weighting of the sines of all that has a gradient."""
        loss = None
        for x in [x for x in self.pool if x.requires_grad]:
            weights = self.fresh(list(x.shape), self.floats[0])
            x = self.append("cast", [x], [self.floats[0]], x.to(weights.dtype))
            x = self.append("sin", [x], [], x.sin())
            x = self.append("mul", [x, weights], [], x * weights)
            x = self.append("sum", [x], [list(range(x.ndim)), False], x.sum())
            loss = x if loss is None else self.append("add", [loss, x], [], loss + x)
        return loss

    def as_json(self):
        numbers = {id(x): number for number, x in enumerate(self.inputs + self.values)}

        def setting(given):
            if isinstance(given, slice):
                return [given.start, given.stop, given.step]
            if torch.is_tensor(given):
                return {"tensor": numbers[id(given)]}
            return "..." if given is ... else given

        return [
            [
                op,
                [numbers[id(x)] if torch.is_tensor(x) else [x] for x in operands],
                list(map(setting, settings)),
            ]
            for op, operands, settings in self.steps
        ]


def check(interpreter, seed, floats, compiled, order):
    program = Program(seed, floats, compiled)
    program.grow(10)
    loss = program.finish()
    leaves = [x for x in program.inputs if x.requires_grad]
    expected = list(program.values)
    for remaining in reversed(range(order)):
        slopes = torch.autograd.grad(loss, leaves, create_graph=remaining > 0, materialize_grads=True)
        expected += slopes
        loss = sum(slope.square().sum() for slope in slopes)

    def to_numpy(x):
        return x.detach().double().numpy().astype(interpreter.dtypes[NAMES[x.dtype]])

    steps = program.as_json()
    grads = [number for number, x in enumerate(program.inputs) if x.requires_grad]
    results = interpreter.run(
        list(map(to_numpy, program.inputs)), steps, grads, order=order, compile=compiled
    )
    for number, (got, want) in enumerate(zip(results, map(to_numpy, expected), strict=True)):
        what = f"seed {seed}, result {number} after {len(program.inputs)} inputs, in {steps[: number + 1]}"
        assert (got.dtype, got.shape) == (want.dtype, want.shape), what
        got, want = got.astype(np.float64), want.astype(np.float64)
        scale = max(
            np.abs(want).max(initial=1), np.sqrt(max(x.numel() for x in program.values)) * (want.ndim == 0)
        )
        limit = program.tolerance() * scale if expected[number].is_floating_point() else 0
        np.testing.assert_allclose(got, want, 0, limit, err_msg=what)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("floats", "order"), [("f32", 1), ("f64", 2), ("f64 f32", 1), ("f32 f16", 1), ("f32 bf16", 1)]
)
def test_random_programs(interpreter, floats, order, compiled):
    if not interpreter.has(floats[:3]) or (interpreter.is_sampled and floats != "f32"):
        pytest.skip("this engine has no f64, or runs this only with scripts/test --full")
    count = {"cpu": 60, "reference": 10, "opencl": 1 if interpreter.is_sampled else 2}.get(
        interpreter.engine, 4
    )
    first = 1000 * (2 * len(floats) + order + 100 * compiled)
    for seed in range(first, first + int(os.environ.get("TRESTLE_PROGRAMS", count))):
        check(interpreter, seed, floats.split(), compiled, order)
