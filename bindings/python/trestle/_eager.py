"""What a hand-written training loop needs, besides tensors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

from trestle import _core
from trestle._core import Tensor
from trestle._types import DType, Operand, Setting, Shape

Function = TypeVar("Function", bound=Callable[..., Any])


@contextlib.contextmanager
def no_grad() -> Iterator[None]:
    """Turns gradients off in this thread."""
    scope = _core._no_grad()
    try:
        yield
    finally:
        _core._leave(scope)


@contextlib.contextmanager
def engine(name: str, product_dtype: DType = "f32") -> Iterator[None]:
    """Has this thread make its tensors on an engine, and run its f32 products in `product_dtype`."""
    scope = _core._on_engine(name, product_dtype)
    try:
        yield
    finally:
        _core._leave(scope)


def compile(function: Function) -> Function:
    """Traces a function of tensors once for each set of argument types, and then runs one fused plan."""
    compilation = _core._compilation()

    @functools.wraps(function)
    def compiled(*arguments: Operand) -> object:
        return _core._compiled(compilation, function, arguments)

    return cast(Function, compiled)


class Random:
    """A seeded source of tensors. Every engine draws the same numbers."""

    def __init__(self, seed: int) -> None:
        self._handle = _core._random(seed)

    def uniform(self, shape: Shape, dtype: DType = "f32") -> Tensor:
        return cast(Tensor, _core._uniform(self._handle, shape, dtype))

    def normal(self, shape: Shape, dtype: DType = "f32") -> Tensor:
        return cast(Tensor, _core._normal(self._handle, shape, dtype))

    def integers(self, low: int, high: int, shape: Shape) -> Tensor:
        return cast(Tensor, _core._integers(self._handle, low, high, shape))

    def permutation(self, count: int) -> Tensor:
        return cast(Tensor, _core._permutation(self._handle, count))


class Module:
    """Any layer, called on tensors. Its first call makes its weights."""

    def __init__(self, type: str, *, dtype: DType = "f32", seed: int = 0, **keys: Setting) -> None:
        self._handle = _core._module(type, keys, dtype, seed)

    def __call__(self, *inputs: Operand) -> Any:
        """A tensor, or a list if the layer has several outputs."""
        return _core._forward(self._handle, inputs)

    def loss(self, x: Operand, label: Operand) -> Tensor:
        return cast(Tensor, _core._loss(self._handle, x, label))

    def set_training(self, training: bool) -> None:
        _core._set_training(self._handle, training)

    def weights(self) -> dict[str, Tensor]:
        return dict(_core._module_weights(self._handle))


class Descent:
    """Any optimizer, for modules and tensors."""

    def __init__(self, type: str, **keys: Setting) -> None:
        self._handle = _core._descent(type, keys)

    def step(self, parameters: Iterable[Module | Tensor]) -> None:
        """Updates those that have a gradient, and clears it."""
        _core._step(self._handle, [each._handle if isinstance(each, Module) else each for each in parameters])

    def set_rate_factor(self, factor: float) -> None:
        _core._set_rate_factor(self._handle, factor)
